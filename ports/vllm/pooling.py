"""`embed`, `classify` and `score`, with results in vLLM's shapes."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..ops import SetupError
from ..runner import api
from ..runner.engine.request import Request
from ..runner.engine.requests.pooling import shortened
from ..runner.prompts.embedding import settings_for
from ..runner.prompts.prompter import prompter_for
from ..runner.prompts.row_spec import RowParser
from ..runner.readers.records import Record
from ..runner.readers.rows import make_row
from ..runner.settings.input import InputSettings
from ..runner.settings.sampling import SamplingParams
from ..runner.store.lines import shortest
from .inputs import tokenized
from .refusal import Refusal, refuse_unless_off

Output = TypeVar("Output")


class PoolingParams:
    """vLLM's `PoolingParams`. `dimensions` shortens an embedding, and normalizes it again."""

    def __init__(self, *, dimensions: int | None = None, task: str | None = None, **others: Any) -> None:
        refuse_unless_off(others, dict.fromkeys(("use_activation", "activation", "normalize", "softmax"), (True,)))
        self.dimensions, self.task = dimensions, task


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]): ...


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]): ...


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]): ...


def embed(llm: api.LLM, prompts: list[Any], use_tqdm: Any, options: dict[str, Any]) -> list[EmbeddingRequestOutput]:
    rows, sizes = [_row(it, llm) for it in prompts], _dimensions(llm, options.pop("pooling_params", None), len(prompts))
    outputs = []
    for id, (vector, tokens) in enumerate(_results(llm, "embedding", rows, use_tqdm, options)):
        kept = shortest(shortened(np.array(vector, np.float32), size)) if (size := sizes[id]) else vector
        outputs.append(EmbeddingRequestOutput(str(id), EmbeddingOutput(kept), tokens))
    return outputs


def classify(
    llm: api.LLM, prompts: list[Any], use_tqdm: Any, options: dict[str, Any]
) -> list[ClassificationRequestOutput]:
    results = enumerate(_results(llm, "choice_probs", [_row(it, llm) for it in prompts], use_tqdm, options))
    return [
        ClassificationRequestOutput(str(id), ClassificationOutput(list(shares.values())), tokens)
        for id, (shares, tokens) in results
    ]


def score(
    llm: api.LLM, queries: list[Any], documents: list[Any], use_tqdm: Any, options: dict[str, Any]
) -> list[ScoringRequestOutput]:
    """A cross-encoder's score for each pair, or the cosine of an embedding model's two vectors."""
    if len(queries) not in (1, len(documents)):
        raise Refusal(f"There are {len(queries)} queries and {len(documents)} documents. Give one, or one for each.")
    times = len(documents) if len(queries) == 1 else 1
    if llm.checkpoint.pipeline and llm.checkpoint.pipeline.field == "embedding":
        both = embed(llm, queries + documents, use_tqdm, options)
        scores = list(map(_cosine, both[: len(queries)] * times, both[len(queries) :]))
    else:
        if others := [it for it in queries + documents if not isinstance(it, str)]:
            raise Refusal.of("A query or a document", others[0], "Give text.")
        if (template := options.pop("chat_template", None)) and llm.checkpoint.pipeline:
            if llm.tokenizer.encode(""):  # vLLM would add those around the template, and we would not
                raise Refusal.of("chat_template", template, "Remove it: this model's tokenizer adds special tokens.")
            llm = copy.copy(llm)  # the same engine
            llm.checkpoint = llm.checkpoint.with_pair_template(template)
        rows = [{"query": query, "document": it} for query, it in zip(queries * times, documents, strict=True)]
        scores = _results(llm, "score", rows, use_tqdm, options)
    return [ScoringRequestOutput(str(id), ScoringOutput(value), tokens) for id, (value, tokens) in enumerate(scores)]


def _dimensions(llm: api.LLM, given: PoolingParams | Sequence[PoolingParams] | None, count: int) -> list[int | None]:
    """How many dimensions each prompt's embedding keeps, or None for all."""
    each = given if isinstance(given, Sequence) else [given or PoolingParams()] * count
    if len(each) != count:
        raise Refusal(f"There are {count} prompts and {len(each)} PoolingParams. Give one, or one for each.")
    pipeline = llm.checkpoint.pipeline
    width = pipeline.width if pipeline and pipeline.field == "embedding" else 0
    for size in (params.dimensions for params in each):
        if size is not None and not (isinstance(size, Integral) and 1 <= size <= width):
            raise Refusal.of("dimensions", size, f"Use 1 to {width}." if width else "It is for embedding models.")
    return [params.dimensions for params in each]


def _row(prompt: Any, llm: api.LLM) -> dict[str, Any]:
    """A prompt as an input row. Text stays text, so that it is lower-cased and truncated as a job's is."""
    if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is None:
        refuse_unless_off({key: prompt[key] for key in prompt.keys() - {"prompt", "cache_salt"}}, {})
        prompt = prompt["prompt"] if isinstance(prompt.get("prompt"), str) else prompt
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"prompt_token_ids": tokenized(prompt, llm.tokenizer, True).tokens}


def _cosine(query: EmbeddingRequestOutput, document: EmbeddingRequestOutput) -> tuple[float, list[int]]:
    one, other = query.outputs.embedding, document.outputs.embedding
    cosine = np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)
    return float(cosine), query.prompt_token_ids + document.prompt_token_ids


def _results(
    llm: api.LLM, field: str, rows: list[dict[str, Any]], use_tqdm: Any, options: dict[str, Any]
) -> list[tuple[Any, list[int]]]:
    """Each row's result under `field`, with its tokens. As in vLLM, the checkpoint's own prompts are not applied."""
    checkpoint = llm.checkpoint
    if not checkpoint.pipeline or checkpoint.pipeline.field != field:
        wanted = "labels" if field == "choice_probs" else f"{field}s"
        raise Refusal(f"{checkpoint.name} makes no {wanted}. Use a checkpoint that does.")
    _dimensions(llm, options.pop("pooling_params", None), len(rows))  # refuses any that `embed` has not taken
    limit = _truncation(dict(options.pop("tokenization_kwargs", None) or {}), options, llm.context_length)
    llm = copy.copy(llm)  # the same engine, with this call's limit
    llm.context_length = limit or llm.context_length
    tokens = _tokens(llm, rows, may_cut=limit is not None)
    lines, bar = llm.generate(rows, prompt_name="", overlong="truncate"), use_tqdm if callable(use_tqdm) else tqdm
    values = []
    for line in bar(lines, total=len(rows), disable=not use_tqdm):
        if "error" in line:
            raise Refusal(f"Request {line['id']} failed: {line['error'].partition(': ')[2]}")
        values.append(line[field])
    return list(zip(values, tokens, strict=True))


def _truncation(tokenizing: dict[str, Any], options: dict[str, Any], context: int) -> int | None:
    """How many tokens a longer prompt is cut to. None if it is refused."""
    name, limit = "truncate_prompt_tokens", options.pop("truncate_prompt_tokens", None)
    limit = tokenizing.pop(name, limit)
    if tokenizing.get("truncation") in (True, "longest_first"):  # as transformers spells it
        del tokenizing["truncation"]
        name, limit = "max_length", tokenizing.pop("max_length", None) or context
    refuse_unless_off(options | tokenizing, {"truncation": (False, "do_not_truncate"), "add_special_tokens": (True,)})
    if limit not in (None, -1) and limit not in range(1, context + 1):
        raise Refusal.of(name, limit, f"Use 1 to max_model_len, which is {context}, or -1 for that.")
    return context if limit == -1 else limit and int(limit)


def _tokens(llm: api.LLM, rows: list[dict[str, Any]], may_cut: bool) -> list[list[int]]:
    """Each row's tokens. A bad row stops the call here, before the model has run on any other."""
    checkpoint, length = llm.checkpoint, llm.context_length
    settings = settings_for(checkpoint, InputSettings(prompt_name="", overlong="truncate"))
    parser = RowParser(checkpoint, settings, SamplingParams())
    try:
        prompter = prompter_for(parser, llm.tokenizer, context=length, today=date.today())
    except SetupError as error:
        if checkpoint.pipeline and checkpoint.pipeline.templated:
            raise Refusal(str(error)) from error
        raise Refusal(f"The special tokens alone fill {length} tokens. Keep more.") from error
    tokens = []
    for id, row in enumerate(rows):
        task = prompter.task(parser.parse(make_row(id, Record(id, row), settings)), ())
        if not isinstance(task.request, Request):
            raise Refusal(f"Request {id} failed: {task.request}")
        if task.truncated and not may_cut:
            raise Refusal(
                f"Request {id} is longer than max_model_len, which is {length} tokens. Split it, or drop the rest with "
                'tokenization_kwargs={"truncate_prompt_tokens": -1}.'
            )
        tokens.append(task.request.prompt)
    return tokens
