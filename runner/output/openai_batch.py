"""Our results as a line of OpenAI's batch output."""

from collections.abc import Callable
from typing import Any

from ..input.openai_batch import COMPLETIONS_URL


def response_line(
    number: int, url: Any, results: list[dict[str, Any]], model: str, created: int, spell: Callable[[int], str]
) -> dict[str, Any]:
    """The line of `batch_output.jsonl` for one row's results. `spell` gives a token's text."""
    line = {"id": f"batch_req_{number}", "custom_id": str(results[0]["id"])}
    if failure := next((result for result in results if "error" in result), None):
        return line | {"response": None, "error": {"code": "invalid_request", "message": failure["error"]}}
    chat = url != COMPLETIONS_URL
    prompt_tokens, new_tokens = results[0]["prompt_tokens"], sum(len(result["token_ids"]) for result in results)
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{number}",
        "object": "chat.completion" if chat else "text_completion",
        "created": created,
        "model": model,
        "choices": [_choice(result, chat, spell) for result in results],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
        },
    }
    return line | {"response": {"status_code": 200, "request_id": f"req_{number}", "body": body}, "error": None}


def _choice(result: dict[str, Any], chat: bool, spell: Callable[[int], str]) -> dict[str, Any]:
    answer = {"message": {"role": "assistant", "content": result["text"]}} if chat else {"text": result["text"]}
    logprobs = None
    if "logprobs" in result:
        tokens = [spell(token) for token in result["token_ids"]]
        tops = result.get("top_logprobs") or [[] for _ in tokens]
        logprobs = (_chat_logprobs if chat else _completion_logprobs)(tokens, result["logprobs"], tops)
    return {"index": result["sample"], **answer, "logprobs": logprobs, "finish_reason": result["finish_reason"]}


def _chat_logprobs(tokens: list[str], values: list[float], tops: list[list[dict[str, Any]]]) -> dict[str, Any]:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        whole = "\ufffd" not in token  # otherwise the token is part of a character, and its text is not its bytes
        return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if whole else None}

    content = [
        entry(token, value) | {"top_logprobs": [entry(other["token"], other["logprob"]) for other in top]}
        for token, value, top in zip(tokens, values, tops, strict=False)
    ]
    return {"content": content}


def _completion_logprobs(tokens: list[str], values: list[float], tops: list[list[dict[str, Any]]]) -> dict[str, Any]:
    offsets = [0]
    for token in tokens:
        offsets.append(offsets[-1] + len(token))
    # Where two tokens read the same, the likelier one is written last and stays.
    likeliest = [{other["token"]: other["logprob"] for other in reversed(top)} for top in tops]
    return {"tokens": tokens, "token_logprobs": values, "top_logprobs": likeliest, "text_offset": offsets[:-1]}
