"""Translates a request line of OpenAI's batch format into the fields of a plain row."""

from typing import Any

from ...models.embedders.pipeline import Pipeline
from ..quoting import shown
from ..readers.records import RowError, as_whole
from ..readers.splitting import EMBEDDINGS_URL
from .row_settings import cannot_honour, normalized

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
LINE_FIELDS = ("custom_id", "method", "url", "body")  # a line's other fields are data

# These do not bear on the answer.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt", "request_id", "priority"),
}
# A row may ask for these, but a response has no place for what they give.
_ROWS_ONLY: dict[str, tuple[Any, ...]] = {"prompt_logprobs": (False,), "continuation": ()}
_SCHEMA_LABELS = {"type", "name", "description", "strict"}


def row_fields(line: dict[str, Any], pipeline: Pipeline | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the row that means the same, and its variables for the chat template.

    `pipeline` is that of a model which generates nothing.
    """
    url, body = line.get("url"), line["body"]
    if pipeline is not None and pipeline.field == "score":
        raise RowError("this is a line of an OpenAI batch, which cannot rerank: give rows with query and document")
    if pipeline is not None and pipeline.labels:
        raise RowError("this is a line of an OpenAI batch, which cannot classify: give rows with a prompt")
    if pipeline is None and url not in (CHAT_URL, COMPLETIONS_URL):
        or_embed = ", or an embedding model" * (url == EMBEDDINGS_URL)
        raise RowError(f"url is {shown(url)}: use {CHAT_URL} or {COMPLETIONS_URL}{or_embed}")
    if pipeline is not None and url != EMBEDDINGS_URL:
        raise RowError(f"url is {shown(url)}, but the model makes embeddings and no text: use {EMBEDDINGS_URL}")
    if line.get("method") not in (None, "POST"):
        raise RowError(f"method is {shown(line['method'])}: use POST")
    if not isinstance(body, dict):
        raise RowError(f"body is {shown(body)}: use a JSON object")
    body = {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
    if pipeline is not None:
        return _embedding_fields(body, pipeline.width), {}
    variables = body.pop("chat_template_kwargs", {}) if url == CHAT_URL else {}
    if not isinstance(variables, dict):
        raise RowError(f"body.chat_template_kwargs is {shown(variables)}: use a JSON object")

    row = {"temperature": 1.0, **(_take_chat(body) if url == CHAT_URL else _take_completion(body))}
    for key, switched_off in _ROWS_ONLY.items():
        if key in body and (value := body.pop(key)) not in switched_off:
            raise cannot_honour(f"body.{key}", value)
    return row | normalized(body, "body."), variables


def _take_chat(body: dict[str, Any]) -> dict[str, Any]:
    if "messages" not in body:
        raise RowError(f"body.messages is missing, and {CHAT_URL} needs it")
    if body.get("top_logprobs") and not body.get("logprobs"):
        raise RowError("body.top_logprobs needs body.logprobs to be true")
    return {"messages": body.pop("messages")}


def _take_completion(body: dict[str, Any]) -> dict[str, Any]:
    prompt = body.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], (str, list)):
        prompt = prompt[0]
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(type(id) is int for id in prompt)):
        raise RowError(f"body.prompt is {shown(prompt)}: use one text or one list of token ids for each line")
    row = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "max_tokens": 16}
    if type(body.get("logprobs")) is int:  # here it is a count
        row |= {"logprobs": True, "top_logprobs": body.pop("logprobs")}
    return row


def _embedding_fields(body: dict[str, Any], width: int) -> dict[str, Any]:
    """A request with a list of inputs has become a line for each by now: see `readers/splitting.py`."""
    given = body.pop("input", None)
    if not given or not (isinstance(given, str) or (isinstance(given, list) and all(type(id) is int for id in given))):
        raise RowError(f"body.input has {shown(given)}: use a text, token ids or a list of either, and none empty")
    if (encoding := body.pop("encoding_format", "float")) not in ("float", "base64"):
        raise RowError(f"body.encoding_format is {shown(encoding)}: use float or base64")
    if type(dimensions := as_whole(body.pop("dimensions", width))) is not int or not 1 <= dimensions <= width:
        raise RowError(f"body.dimensions is {shown(dimensions)}, and the embeddings have {width}: use 1 to {width}")
    for key, value in body.items():
        raise cannot_honour(f"body.{key}", value)
    shorter = {"dimensions": dimensions} if dimensions < width else {}
    return {"prompt" if isinstance(given, str) else "prompt_token_ids": given} | shorter


def response_schema(response_format: Any) -> dict[str, Any] | None:
    """The JSON schema that a `response_format` asks for, wherever it holds it. Plain text has none."""
    kind = response_format.get("type") if isinstance(response_format, dict) else None
    match kind, _contents(response_format):
        case "text", []:
            return None
        case "json_object", []:
            return {"type": "object"}
        case "json_object", [("schema", dict(schema))]:
            return schema or {"type": "object"}
        case "json_schema", [("schema", dict(schema))]:
            return schema
    raise RowError(
        f"response_format is {shown(response_format)}: use the type text, json_object, "
        "or json_schema with the schema under json_schema.schema"
    )


def _contents(holder: Any) -> list[tuple[str, Any]]:
    """All that a `response_format` holds beside its labels, at the top or under `json_schema`."""
    contents = []
    for key, value in holder.items() if isinstance(holder, dict) else ():
        if key == "json_schema" and isinstance(value, dict) and ("schema" in value or "type" not in value):
            contents += _contents(value)
        elif key not in _SCHEMA_LABELS and value is not None:
            contents.append((key, value))
    return contents
