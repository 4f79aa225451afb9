"""vLLM's offline interface over paddlewheel, so that a script needs only its import changed. See docs/migrating.md.

This folder is installed as `paddlewheel/vllm`. At the top of the repository, it would hide the real `vllm`.
"""

from .inputs import TextPrompt, TokensPrompt
from .llm import LLM
from .outputs import CompletionOutput, RequestOutput
from .sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "TextPrompt", "TokensPrompt"]
