"""vLLM's `LLM`: whole lists in, and ordered results out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import cache, cached_property, partial
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..models.checkpoints.checkpoint import Checkpoint
from ..models.checkpoints.gguf.files import is_gguf
from ..models.config import Config
from ..runner import api
from ..runner.text.chat_format import ChatFormat
from ..runner.text.template import ChatTemplate
from . import pooling
from .engine_args import our_keywords, sampling_defaults, take_reasoning_parser
from .images import Images, taken_out
from .inputs import Prompt, tokenized
from .lora.model import AdaptedModel
from .lora.request import LoRARequest
from .outputs import Line, RequestOutput, Translator
from .refusal import Refusal, refuse_unless_off
from .sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
# Makes the prompt of what the caller gave, and tells whether a structured output waits for the model to think.
WritePrompt = Callable[[Any, SamplingParams, Checkpoint], tuple[Any, bool]]


class _Request(NamedTuple):
    id: int
    prompt: Prompt
    params: SamplingParams
    lora: LoRARequest | None
    checkpoint: Checkpoint  # with the adapter's tokenizer
    parse: bool


class LLM:
    """vLLM's `LLM`. A request without its own seed samples by `seed` and by how many requests came before it."""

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
        self._parse, self._images = take_reasoning_parser(options), Images(options)
        self._model = AdaptedModel(partial(api.LLM, model, **our_keywords(model, options)))
        self._seed, self._chat_template, self._requests = seed or 0, chat_template, 0
        self._translator = cache(Translator)  # one for each tokenizer
        if generation_config == "auto":  # a GGUF file has none, whatever lies beside it
            generation_config = "vllm" if is_gguf(str(model)) else str(self._model.base.folder)
        stored = {} if generation_config == "vllm" else Config.read(Path(generation_config, "generation_config.json"))
        self._defaults = sampling_defaults({**stored, **(override_generation_config or {})})

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: Any = True,
        lora_request: Loras = None,
        priority: object = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Complete each prompt as it is, with no chat template."""
        refuse_unless_off(others, {})

        def write(prompt: Any, params: SamplingParams, checkpoint: Checkpoint) -> tuple[Any, bool]:
            return prompt, self._parse

        requests = self._prepared(_listed(prompts), write, sampling_params, lora_request, tokenization_kwargs or {})
        return self._answered(requests, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: Any = True,
        *,
        lora_request: Loras = None,
        priority: object = None,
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
        refuse_unless_off(
            {"content_format": chat_template_content_format}, {"content_format": ("auto", "string", "openai")}
        )
        refuse_unless_off(others, {})
        chat_format = cache(partial(_chat_format, chat_template or self._chat_template))
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }

        def write(conversation: Any, params: SamplingParams, checkpoint: Checkpoint) -> tuple[Any, bool]:
            """As for a job's row, a structured output starts the answer at once unless thinking was asked for."""
            marked, images = taken_out(list(conversation))
            chat, today = chat_format(self._images.seeing(checkpoint) if images else checkpoint), date.today()
            turns = chat.turns(marked)
            chat.refuse_omissions(turns, variables, today)
            waits = self._parse or bool(params.structure and chat.wants_thinking(turns, variables))
            at_once = bool(params.structure) and not waits and params.thinking_token_budget in (None, -1)
            text = chat.render(turns, variables, today, at_once)
            return {"prompt": text, "multi_modal_data": {"image": images}} if images else text, waits

        conversations = [messages] if len(messages) and isinstance(messages[0], Mapping) else list(messages)
        tokenizing = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        return self._answered(self._prepared(conversations, write, sampling_params, lora_request, tokenizing), use_tqdm)

    def embed(self, prompts: Any, *, use_tqdm: Any = True, **others: Any) -> list[pooling.EmbeddingRequestOutput]:
        return pooling.embed(self._model.loaded(self._model.base), _listed(prompts), use_tqdm, others)

    def classify(
        self, prompts: Any, *, use_tqdm: Any = True, **others: Any
    ) -> list[pooling.ClassificationRequestOutput]:
        """Each label's probability, in the order of the checkpoint's `id2label`."""
        return pooling.classify(self._model.loaded(self._model.base), _listed(prompts), use_tqdm, others)

    def score(
        self, queries: Any, documents: Any, /, *, use_tqdm: Any = True, **others: Any
    ) -> list[pooling.ScoringRequestOutput]:
        """Score documents against one query, or against one each."""
        return pooling.score(
            self._model.loaded(self._model.base), _listed(queries), _listed(documents), use_tqdm, others
        )

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._defaults)

    def get_tokenizer(self) -> Any:
        """The tokenizer of transformers, which must be installed."""
        return self._transformers_tokenizer

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        base = self._model.base
        if base.own_tokenizer_files.folder == base.folder:
            return AutoTokenizer.from_pretrained(base.folder)
        with TemporaryDirectory() as folder:  # it is in a GGUF file, or in part another's
            base.own_tokenizer_files.save(Path(folder))
            return PreTrainedTokenizerFast.from_pretrained(folder)

    def _prepared(
        self, given: list[Any], write: WritePrompt, asked: Params, lora_request: Loras, tokenizing: Mapping[str, Any]
    ) -> list[_Request]:
        """Tokenize all the prompts first, so that one which is too long stops the call before the model has run."""
        if self._model.base.pipeline:
            raise Refusal(f"{self._model.base.name} generates no text: call embed, classify or score.")
        all_params = _one_each(asked or self.get_default_sampling_params(), SamplingParams, len(given))
        loras = _one_each(lora_request or [None] * len(given), LoRARequest, len(given))
        each = zip(given, all_params, loras, self._model.checkpoints_for(loras), strict=True)
        requests = []
        for id, (one, params, lora, checkpoint) in enumerate(each, self._requests):
            written, parse = write(one, params, checkpoint)
            prompt = self._fitted(written, params, checkpoint, dict(tokenizing))
            requests.append(_Request(id, prompt, params, lora, checkpoint, parse))
        return requests

    def _fitted(self, given: Any, params: SamplingParams, checkpoint: Checkpoint, tokenizing: dict[str, Any]) -> Prompt:
        tokenizer = self._translator(checkpoint).tokenizer
        expanded = partial(self._images.expanded, checkpoint=checkpoint, tokenizer=tokenizer)
        prompt = tokenized(given, tokenizer, tokenizing.pop("add_special_tokens", True), expanded)
        keep = tokenizing.pop("truncate_prompt_tokens", params.truncate_prompt_tokens)
        refuse_unless_off(tokenizing, {})
        context = self._model.context_length
        if prompt.images and (keep or params.prompt_logprobs is not None):
            raise Refusal(f"{'truncate_prompt_tokens' if keep else 'prompt_logprobs'} cannot be used with an image.")
        if keep:
            prompt = prompt._replace(tokens=prompt.tokens[-(context - 1 if keep == -1 else keep) :])
        if not 0 < len(prompt.tokens) < context:
            raise Refusal(f"A prompt has {len(prompt.tokens)} tokens, where max_model_len allows 1 to {context - 1}.")
        return prompt

    def _answered(self, requests: list[_Request], use_tqdm: Any) -> list[RequestOutput]:
        batches: dict[tuple[Checkpoint, bool], list[Line]] = defaultdict(list)
        for request in requests:
            batches[request.checkpoint, request.parse] += self._rows(request)
        total = sum(row.get("n", 1) for rows in batches.values() for row in rows)
        self._requests += len(requests)

        def results() -> Iterator[Line]:
            for (checkpoint, parse), rows in batches.items():
                numbers = {row["adapter"] for row in rows} - {None}
                yield from self._model.loaded(checkpoint, numbers).generate(
                    rows, seed=self._seed, parse=parse, ordered=False, **self._images.keywords
                )

        lines: dict[object, list[Line]] = defaultdict(list)
        for line in (use_tqdm if callable(use_tqdm) else tqdm)(results(), total=total, disable=not use_tqdm):
            if "error" in line:
                raise Refusal(f"Request {line['id']} failed: {line['error'].partition(': ')[2]}")
            lines[line["id"]].append(line)
        return [self._output(request, lines) for request in requests]

    def _rows(self, request: _Request) -> Iterator[Line]:
        id, tokens, params = request.id, request.prompt.tokens, request.params
        adapter = {"adapter": request.lora and request.lora.lora_int_id}
        images = {"multi_modal_data": request.prompt.images} if request.prompt.images else {}
        yield {
            "id": id,
            "prompt_token_ids": tokens,
            **images,
            **params.row_fields(self._model.context_length),
            **adapter,
        }
        if params.prompt_logprobs is not None and len(tokens) > 1:  # only a continuation has top tokens
            scored = {"prompt_token_ids": tokens[:1], "continuation": tokens[1:], **adapter}
            yield {"id": f"{id}'s prompt", **scored, "logprobs": True, "top_logprobs": int(params.prompt_logprobs)}

    def _output(self, request: _Request, lines: dict[object, list[Line]]) -> RequestOutput:
        id, prompt, params = request.id, request.prompt, request.params
        translator, samples = self._translator(request.checkpoint), sorted(lines[id], key=lambda line: line["sample"])
        outputs = [translator.completion(line, prompt.tokens, params) for line in samples]
        scores = [None, *(score for line in lines[f"{id}'s prompt"] for score in translator.logprobs(line))]
        prompt_logprobs = None if params.prompt_logprobs is None else scores
        return RequestOutput(str(id), prompt.text, prompt.tokens, prompt_logprobs, outputs, lora_request=request.lora)


def _chat_format(given: str | Path | None, checkpoint: Checkpoint) -> ChatFormat:
    """`given` is a template or its file, to use in place of the checkpoint's."""
    if given is None:
        template = ChatTemplate.of(checkpoint, for_images=checkpoint.vision is not None)
    else:
        source = given if isinstance(given, str) and "{" in given else Path(given).read_text("utf-8-sig")
        template = ChatTemplate(source, checkpoint.tokenizer_files.special_tokens)
    if (chat := ChatFormat.of(checkpoint, template)) is None:
        raise Refusal(f"{checkpoint.name} has no chat template. Give chat_template, or call generate.")
    return chat


def _listed(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(next(iter(prompts)), Integral))
    return [prompts] if is_one else list(prompts)


def _one_each(given: Any, kind: type, count: int) -> list[Any]:
    if isinstance(given, kind):
        return [given] * count
    if len(given) != count:
        raise Refusal(f"There are {count} prompts and {len(given)} {kind.__name__}. Give one, or one for each.")
    return list(given)
