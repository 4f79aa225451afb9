"""`embed` and `score`, with results in vLLM's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Generic, TypeVar

import numpy as np
from tqdm.auto import tqdm

from ..runner import api
from ..runner.engine.request import Request, SamplingParams
from ..runner.input.embedding import prompter_for, settings_for
from ..runner.input.fitting import Fitter
from ..runner.input.rows import Row
from ..runner.input.settings import InputSettings
from .inputs import tokenized
from .refusal import Refusal, refuse_unless_off

Output = TypeVar("Output")


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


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


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]): ...


def embed(llm: api.LLM, prompts: list[Any], use_tqdm: Any, options: dict[str, Any]) -> list[EmbeddingRequestOutput]:
    rows = [
        {"prompt": it} if isinstance(it, str) else {"prompt_token_ids": tokenized(it, llm.tokenizer, True).tokens}
        for it in prompts
    ]
    results = enumerate(_results(llm, "embedding", rows, use_tqdm, options))
    return [EmbeddingRequestOutput(str(id), EmbeddingOutput(vector), tokens) for id, (vector, tokens) in results]


def score(
    llm: api.LLM, queries: list[Any], documents: list[Any], use_tqdm: Any, options: dict[str, Any]
) -> list[ScoringRequestOutput]:
    """An embedding model's score is the cosine of the two vectors."""
    if len(queries) not in (1, len(documents)):
        raise Refusal(f"There are {len(queries)} queries and {len(documents)} documents. Give one, or one for each.")
    times = len(documents) if len(queries) == 1 else 1
    if llm.checkpoint.pipeline and llm.checkpoint.pipeline.field == "embedding":
        both = embed(llm, queries + documents, use_tqdm, options)
        scores = list(map(_cosine, both[: len(queries)] * times, both[len(queries) :]))
    else:
        if others := [it for it in queries + documents if not isinstance(it, str)]:
            raise Refusal.of("A query or a document", others[0], "Give text.")
        rows = [{"query": query, "document": it} for query, it in zip(queries * times, documents, strict=True)]
        scores = _results(llm, "score", rows, use_tqdm, options)
    return [ScoringRequestOutput(str(id), ScoringOutput(value), tokens) for id, (value, tokens) in enumerate(scores)]


def _cosine(query: EmbeddingRequestOutput, document: EmbeddingRequestOutput) -> tuple[float, list[int]]:
    one, other = query.outputs.embedding, document.outputs.embedding
    cosine = np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)
    return float(cosine), query.prompt_token_ids + document.prompt_token_ids


def _results(
    llm: api.LLM, field: str, rows: list[dict[str, Any]], use_tqdm: Any, options: dict[str, Any]
) -> list[tuple[Any, list[int]]]:
    """Each with its tokens. As in vLLM, the checkpoint's own prompts are not applied."""
    checkpoint = llm.checkpoint
    if not checkpoint.pipeline or checkpoint.pipeline.field != field:
        raise Refusal(f"{checkpoint.name} makes no {field}s. Use a sentence-transformers checkpoint that does.")
    tokenizing: Mapping[str, Any] = options.pop("tokenization_kwargs", None) or {}
    refuse_unless_off({**options, **tokenizing}, {"truncate_prompt_tokens": (-1, llm.context_length)})
    settings = settings_for(checkpoint, InputSettings(prompt_name=""))
    fitter = Fitter(llm.tokenizer, checkpoint, llm.context_length, settings.overlong)
    prompter = prompter_for(checkpoint, fitter, settings, SamplingParams(), date.today(), parse=False)
    results, bar = {}, use_tqdm if callable(use_tqdm) else tqdm
    for line in bar(llm.generate(rows, prompt_name=""), total=len(rows), disable=not use_tqdm):
        if "error" in line:
            raise Refusal(f"Request {line['id']} failed: {line['error'].partition(': ')[2]}")
        request = prompter.task(Row(0, 0, 0, rows[line["id"]]), ()).request
        results[line["id"]] = line[field], request.prompt if isinstance(request, Request) else []
    return [results[id] for id in range(len(rows))]
