"""vLLM's offline interface over paddlewheel, so that a script needs only its import changed. See docs/python.md.

This folder is installed as `paddlewheel/vllm`. At the top of the repository, it would hide the real `vllm`.
"""

from .inputs import TextPrompt, TokensPrompt
from .llm import LLM
from .outputs import CompletionOutput, RequestOutput
from .pooling import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from .sampling_params import SamplingParams

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]
