"""A request line of OpenAI's batch format as one of our rows."""

from typing import Any

from .records import RowError, shown
from .settings import SAMPLING_KEYS, InputSettings

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices"}
# These do not bear on the answer.
_IGNORED = {"model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
# We lack these features, so each is accepted only with a value that leaves it off.
_SWITCHED_OFF: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "store": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none",),
    "modalities": (["text"],),
}


def is_batch_line(fields: dict[str, Any], settings: InputSettings) -> bool:
    return "custom_id" in fields and "body" in fields and not settings.prompt_columns


def row_fields(line: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the row that means the same, and its variables for the chat template."""
    url, body = line.get("url"), line["body"]
    if url not in (CHAT_URL, COMPLETIONS_URL):
        raise RowError(f"url is {shown(url)}: use {CHAT_URL} or {COMPLETIONS_URL}")
    if line.get("method") not in (None, "POST"):
        raise RowError(f"method is {shown(line['method'])}: use POST")
    if not isinstance(body, dict):
        raise RowError(f"body is {shown(body)}: use a JSON object")
    body = {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
    variables = body.pop("chat_template_kwargs", {}) if url == CHAT_URL else {}
    if not isinstance(variables, dict):
        raise RowError(f"body.chat_template_kwargs is {shown(variables)}: use a JSON object")

    row = {"temperature": 1.0, **(_take_chat(body) if url == CHAT_URL else _take_completion(body))}
    if "max_completion_tokens" in body:
        body.pop("max_tokens", None)
    for key, value in body.items():
        name = _RENAMED.get(key, key)
        if name == "response_format" or (name in SAMPLING_KEYS and name != "prompt_logprobs"):
            row[name] = value
        elif name == "structured_outputs" and isinstance(value, dict) and value.keys() <= _STRUCTURED.keys():
            row.update({_STRUCTURED[kind]: constraint for kind, constraint in value.items()})
        elif value not in _SWITCHED_OFF.get(name, ()):
            raise RowError(f"body.{key} is {shown(value)}, which paddlewheel cannot honour: remove it")
    return row, variables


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


def response_schema(response_format: Any) -> dict[str, Any] | None:
    """The JSON schema that a `response_format` asks for. Plain text has none."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise RowError(
        f"response_format is {shown(response_format)}: use the type text, json_object, "
        "or json_schema with the schema under json_schema.schema"
    )
