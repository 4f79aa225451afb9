"""vLLM's `LLM`: whole lists in, and ordered results out."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..models.config import Config
from ..ops import SetupError
from ..runner import api
from ..runner.text.template import ChatTemplate
from . import pooling
from .engine_args import our_keywords, sampling_defaults, take_reasoning_parser
from .inputs import Prompt, tokenized
from .lora.request import LoRARequest
from .outputs import Line, RequestOutput, Translator
from .refusal import Refusal, refuse_unless_off
from .sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Without a seed of its own, a request's noise follows from `seed` and from how many requests came before it."""

    def __init__(
        self,
        model: str,
        *,
        seed: int | None = 0,
        chat_template: str | Path | None = None,
        generation_config: str = "auto",
        override_generation_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._parse = take_reasoning_parser(options)
        self._load = partial(api.LLM, model, **our_keywords(model, options))
        self._llm = self._load()
        self._adapters: dict[str, str] = {}
        self._seed, self._chat_template, self._requests = seed or 0, chat_template, 0
        checkpoint, tokenizer = self._llm.checkpoint, self._llm.tokenizer
        folder = checkpoint.folder if generation_config == "auto" else Path(generation_config)
        stored = {} if generation_config == "vllm" else Config.read(folder / "generation_config.json")
        self._defaults = sampling_defaults({**stored, **(override_generation_config or {})})
        end = checkpoint.special_tokens.get("eos_token")
        self._translator = Translator(tokenizer, tokenizer.raw.token_to_id(end) if end else None)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: Any = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """No chat template is applied."""
        refuse_unless_off(others, {})
        if self._llm.checkpoint.pipeline:
            raise Refusal(f"{self._llm.checkpoint.name} generates no text: call embed or score.")
        given = _listed(prompts)
        params = _one_each(sampling_params or self.get_default_sampling_params(), SamplingParams, len(given))
        fitted = [self._fitted(*each, dict(tokenization_kwargs or {})) for each in zip(given, params, strict=True)]
        loras = _one_each(lora_request or [None] * len(given), LoRARequest, len(given))
        self._load_adapters([lora for lora in loras if lora])
        ids = range(self._requests, self._requests + len(given))
        self._requests += len(given)

        rows = [
            row | {"adapter": lora and lora.lora_int_id}
            for lora, request in zip(loras, zip(ids, fitted, params, strict=True), strict=True)
            for row in self._rows(*request)
        ]
        lines: dict[object, list[Line]] = defaultdict(list)
        total, bar = sum(row.get("n", 1) for row in rows), use_tqdm if callable(use_tqdm) else tqdm
        for line in bar(
            self._llm.generate(rows, seed=self._seed, parse=self._parse), total=total, disable=not use_tqdm
        ):
            if "error" in line:
                raise Refusal(f"Request {line['id']} failed: {line['error'].partition(': ')[2]}")
            lines[line["id"]].append(line)
        outputs = [self._output(*request, lines) for request in zip(ids, fitted, params, strict=True)]
        for output, lora in zip(outputs, loras, strict=True):
            output.lora_request = lora
        return outputs

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: Any = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """`messages` is one conversation, or a list of them."""
        refuse_unless_off({"content_format": chat_template_content_format}, {"content_format": ("auto", "string")})
        template = self._template(chat_template or self._chat_template)
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        conversations = [messages] if len(messages) and isinstance(messages[0], Mapping) else messages
        texts = [template.render(list(turns), variables, date.today()) for turns in conversations]
        tokenizing = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        return self.generate(texts, sampling_params, use_tqdm=use_tqdm, tokenization_kwargs=tokenizing, **others)

    def embed(self, prompts: Any, *, use_tqdm: Any = True, **others: Any) -> list[pooling.EmbeddingRequestOutput]:
        return pooling.embed(self._llm, _listed(prompts), use_tqdm, others)

    def score(
        self, queries: Any, documents: Any, /, *, use_tqdm: Any = True, **others: Any
    ) -> list[pooling.ScoringRequestOutput]:
        """One query for all the documents, or one for each."""
        return pooling.score(self._llm, _listed(queries), _listed(documents), use_tqdm, others)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._defaults)

    def get_tokenizer(self) -> Any:
        """transformers', which must be installed."""
        return self._their_tokenizer

    @cached_property
    def _their_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._llm.checkpoint.folder)

    def _load_adapters(self, loras: list[LoRARequest]) -> None:
        """New ones load the model again. Two need not fit the device, and a refusal leaves the earlier adapters."""
        wanted = self._adapters | {str(lora.lora_int_id): str(lora.lora_path) for lora in loras}
        if wanted == self._adapters and not any(lora.load_inplace for lora in loras):
            return
        del self._llm
        gc.collect()
        try:
            self._llm, self._adapters = self._load(adapters=wanted), wanted
        except SetupError as error:
            self._llm = self._load(adapters=self._adapters)
            raise Refusal(str(error)) from None

    def _template(self, given: str | Path | None) -> ChatTemplate:
        """`given` is a template, or its file."""
        checkpoint = self._llm.checkpoint
        if given is not None:
            source = given if isinstance(given, str) and "{" in given else Path(given).read_text("utf-8-sig")
            return ChatTemplate(source, checkpoint.special_tokens)
        if (template := ChatTemplate.of(checkpoint)) is None:
            raise Refusal(f"{checkpoint.name} has no chat template. Give chat_template, or call generate.")
        return template

    def _fitted(self, given: Any, params: SamplingParams, tokenizing: dict[str, Any]) -> Prompt:
        """A prompt that is too long stops the call now, before any other has been paid for."""
        prompt = tokenized(given, self._llm.tokenizer, tokenizing.pop("add_special_tokens", True))
        keep = tokenizing.pop("truncate_prompt_tokens", params.truncate_prompt_tokens)
        refuse_unless_off(tokenizing, {})
        context = self._llm.context_length
        if keep:
            prompt = prompt._replace(tokens=prompt.tokens[-(context - 1 if keep == -1 else keep) :])
        if not 0 < len(prompt.tokens) < context:
            raise Refusal(f"A prompt has {len(prompt.tokens)} tokens, where max_model_len allows 1 to {context - 1}.")
        return prompt

    def _rows(self, id: int, prompt: Prompt, params: SamplingParams) -> Iterator[Line]:
        yield {"id": id, "prompt_token_ids": prompt.tokens, **params.row_fields(self._llm.context_length)}
        if params.prompt_logprobs is not None and len(prompt.tokens) > 1:  # only a continuation has top tokens
            scored = {"prompt_token_ids": prompt.tokens[:1], "continuation": prompt.tokens[1:]}
            yield {"id": f"{id}'s prompt", **scored, "logprobs": True, "top_logprobs": int(params.prompt_logprobs)}

    def _output(
        self, id: int, prompt: Prompt, params: SamplingParams, lines: dict[object, list[Line]]
    ) -> RequestOutput:
        samples = sorted(lines[id], key=lambda line: line["sample"])
        outputs = [self._translator.completion(line, prompt.tokens, params) for line in samples]
        scores = [None, *(score for line in lines[f"{id}'s prompt"] for score in self._translator.logprobs(line))]
        return RequestOutput(str(id), *prompt, None if params.prompt_logprobs is None else scores, outputs)


def _listed(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(next(iter(prompts)), Integral))
    return [prompts] if is_one else list(prompts)


def _one_each(given: Any, kind: type, count: int) -> list[Any]:
    if isinstance(given, kind):
        return [given] * count
    if len(given) != count:
        raise Refusal(f"There are {count} prompts and {len(given)} {kind.__name__}. Give one, or one for each.")
    return list(given)
