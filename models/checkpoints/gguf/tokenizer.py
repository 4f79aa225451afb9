"""The tokenizer.json, chat templates and end tokens that a GGUF file's metadata stands for.

A file has the vocabulary, but only names its pre-tokenizer. The ids are those that llama.cpp gives, except that two
keys count which it passes over: Unicode normalization, and a space before the first text alone.
"""

import json
import re
from typing import Any, NamedTuple, TypeAlias

from ...config import Config
from ..tokenizer_files import DEFINITION, SETTINGS

Json: TypeAlias = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # kinds of token
_SPACE = "▁"  # as SentencePiece writes it
_WAY_OUT = "Set model.tokenizer to the hub name or folder of the model that the file was made from."
# A file has room for one end token, where generation_config.json lists several. So the others are known by name.
_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)


class _Split(NamedTuple):
    """How a byte-level BPE cuts text into words."""

    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, whatever the merges give
    starts: bool = False  # a text begins with the start token, unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_GPT4O = rf"(?:{_CASED_WORD}){_CONTRACTION}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
_QWEN2 = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_CONTRACTION}|{_BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
_SPLITS = {
    name: split
    for names, split in {
        "gpt-2 phi-2 granite-docling": _Split((_GPT2,)),
        "smollm refact starcoder": _Split((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _Split((_GPT4,), whole_words=True, starts=True),
        "dbrx smaug-bpe": _Split((_GPT4,)),
        "gpt-4o": _Split((_GPT4O,)),
        "tekken pixtral": _Split((_TEKKEN,), whole_words=True, starts=True),
        "qwen2 deepseek-r1-qwen": _Split((_QWEN2,)),
        "qwen35": _Split((_QWEN35,)),
        "deepseek-coder": _Split(_DEEPSEEK_CODER),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """What a file says about its tokens."""

    def __init__(self, name: str, metadata: dict[str, Any]) -> None:
        self._metadata = Config(metadata, f"The GGUF file {name}")
        self._tokens = self._list("tokens", str) if self._get("tokens") else []
        self._kinds = self._list("token_type", int) if self._get("token_type") else [_NORMAL] * len(self._tokens)
        self._ids = {
            token: id
            for id, (token, kind) in enumerate(zip(self._tokens, self._kinds, strict=True))
            if kind != _UNUSED or not token.startswith("[PAD")  # those only fill the embedding's spare rows
        }
        self._is_gemma4 = "gemma4" in (self._get("model"), self._get("pre"))

    @property
    def end_tokens(self) -> list[int]:
        """The file's own come first. gpt-oss's `<|end|>` ends only a part of a turn, and Qwen's `</s>` is HTML."""
        ids = [id for role in ("eos", "eot", "eom") if (id := self._id(role)) is not None]
        named = [end for end in _ENDS if not (end == "<|end|>" and "<|return|>" in self._ids)]
        ids += [self._ids[end] for end in named if end in self._ids]
        ids += [id for id in [self._ids.get("</s>")] if id is not None and self._kinds[id] == _CONTROL]
        return list(dict.fromkeys(ids))

    def settings(self) -> dict[str, bytes]:
        """tokenizer_config.json, with the chat templates."""
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {f"{name}_token": self._id(role) for name, role in roles.items()}
        settings: Json = {key: self._tokens[id] for key, id in ids.items() if id is not None}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = {name: str(self._metadata[key]) for name, key in keys.items() if self._metadata.get(key)}
        if "default" in templates:
            settings["chat_template"] = [{"name": name, "template": self._begun(it)} for name, it in templates.items()]
        return {SETTINGS: json.dumps(settings).encode()}

    def definition(self) -> dict[str, bytes]:
        """tokenizer.json. Raises SetupError for a kind of tokenizer that is not known here."""
        if self._get("model") not in ("gpt2", "llama", "gemma4"):
            self._metadata.refuse("tokenizer.ggml.model", _WAY_OUT)
        parts = self._byte_level() if self._get("model") == "gpt2" and not self._is_gemma4 else self._sentencepiece()
        parts["model"] |= {"type": "BPE", "vocab": self._ids}
        definition = {"version": "1.0", "added_tokens": self._added_tokens(), "post_processor": self._frame()} | parts
        return {DEFINITION: json.dumps(definition, ensure_ascii=False).encode()}

    def _byte_level(self) -> Json:
        split = _SPLITS.get(str(self._get("pre"))) or self._metadata.refuse("tokenizer.ggml.pre", _WAY_OUT)
        isolate = {"type": "Split", "behavior": "Isolated", "invert": False}
        cuts = [isolate | {"pattern": {"Regex": pattern}} for pattern in split.patterns]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {
            "normalizer": {"type": "NFC"} if self._get("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
            "model": {"merges": self._listed_merges(), "ignore_merges": split.whole_words},
            "decoder": to_bytes,
        }

    def _sentencepiece(self) -> Json:
        """BPE on the whole text's characters, with single bytes for those that the vocabulary lacks."""
        encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decode: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decode += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        first_only = None
        if self._get("add_space_prefix", not self._is_gemma4):
            decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            if self._get("metaspace.prepend_scheme") == "first":
                first_only = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
            else:
                encode.insert(0, {"type": "Prepend", "prepend": _SPACE})
        merges = self._listed_merges() if self._is_gemma4 else self._scored_merges()
        return {
            "normalizer": None if first_only else {"type": "Sequence", "normalizers": encode},
            "pre_tokenizer": first_only,
            "model": {"merges": merges, "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": decode},
        }

    def _listed_merges(self) -> list[str]:
        merges = self._get("merges")
        if not isinstance(merges, list):
            self._metadata.refuse("tokenizer.ggml.merges", _WAY_OUT)
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the best score, however that is cut.

        Among equal scores, as runs of spaces have, it takes the leftmost, so a token grows by its longer left part.
        """
        ids, scores = self._ids, self._list("scores", float, int)
        if len({score for score, kind in zip(scores, self._kinds, strict=True) if kind == _NORMAL}) == 1:
            # The converter had no scores. Ids are in the order of merging, but for runs of spaces, which come last.
            scores = [-id if token.strip(_SPACE) else -len(scores) for id, token in enumerate(self._tokens)]
        ranked = [
            (-scores[id], -cut, id, token[:cut], token[cut:])
            for token, id in ids.items()
            if self._kinds[id] in (_NORMAL, _USER_DEFINED)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        return [merge[-2:] for merge in sorted(ranked)]

    def _added_tokens(self) -> list[Json]:
        """The tokens that are found in a text before it is cut. Phi-3's swallow the white space after them."""
        ends, is_phi3 = self.end_tokens, bool(re.search(r"(?i)phi-?3", str(self._metadata.get("general.name"))))
        return [
            {"id": id, "content": token, "single_word": False, "lstrip": False, "normalized": False}
            | {"special": kind != _USER_DEFINED or id in ends}
            | {"rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, id in self._ids.items()
            if (kind := self._kinds[id]) in (_UNKNOWN, _CONTROL, _USER_DEFINED) or id in ends
        ]

    def _frame(self) -> Json | None:
        """Puts the start token before a text. No end token follows: an ended prompt has no continuation."""
        if (id := self._start()) is None:
            return None
        start = {"SpecialToken": {"id": (token := self._tokens[id]), "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
        }

    def _begun(self, template: str) -> str:
        """llama.cpp puts the start token before a conversation too, so some files' templates leave it out."""
        id = self._start()
        is_missing = id is not None and "bos_token" not in template and self._tokens[id] not in template
        return "{{ bos_token }}" * is_missing + template

    def _start(self) -> int | None:
        """The token that begins every text, if there is one."""
        split = _SPLITS.get(str(self._get("pre")))
        by_default = self._get("model") == "llama" or bool(split and split.starts)
        return self._id("bos") if self._is_gemma4 or self._get("add_bos_token", by_default) else None

    def _id(self, role: str) -> int | None:
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._get("model") == "llama" else {}
        id = self._get(f"{role}_token_id", defaults.get(role))
        return id if type(id) is int and 0 <= id < len(self._tokens) else None

    def _list(self, key: str, *types: type) -> list[Any]:
        """A value for each token."""
        values, tokens = self._get(key), self._get("tokens")
        if not (isinstance(values, list) and values and len(values) == len(tokens) and type(values[0]) in types):
            self._metadata.refuse(f"tokenizer.ggml.{key}", "It must list a value for each token. Convert it again.")
        return values

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)
