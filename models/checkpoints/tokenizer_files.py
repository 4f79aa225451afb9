"""The files of a tokenizer and its chat templates. They are read once, so that saving over them changes nothing."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ...ops import SetupError
from ..config import Config

DEFINITION, SETTINGS, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
TOKENIZER_FILES = (DEFINITION, SETTINGS, SPECIAL_TOKENS, TEMPLATE, PROCESSOR_TEMPLATE, *NAMED_TEMPLATES.values())


class TokenizerFiles:
    """One folder's tokenizer. What it lacks comes from `base`: an adapter may bring only a chat template, say."""

    def __init__(
        self, folder: Path, base: "TokenizerFiles | None" = None, contents: Mapping[str, bytes] | None = None
    ) -> None:
        """`contents` stand in for the files where there are none, as in GGUF."""
        self.folder, self._base = folder, base
        self.contents = _read(folder) if contents is None else dict(contents)

    @property
    def definition_file(self) -> Path:
        """Where `definition` was read, for messages."""
        return self._holder(DEFINITION).folder / DEFINITION

    @property
    def definition(self) -> bytes:
        """The bytes of tokenizer.json."""
        return self._holder(DEFINITION).contents[DEFINITION]

    def parsed_definition(self) -> Config:
        """tokenizer.json, parsed anew at each call: it is too large to keep."""
        return self._holder(DEFINITION)._json(DEFINITION)

    @cached_property
    def settings(self) -> Config:
        """tokenizer_config.json."""
        return self._holder(SETTINGS)._json(SETTINGS)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The special tokens, under keys such as `bos_token`. A file has each as text, or as an object's `content`."""
        entries = [entry for name in (SPECIAL_TOKENS, SETTINGS) for entry in self._json(name).items()]
        texts = [(key, value.get("content") if isinstance(value, dict) else value) for key, value in entries]
        own = {key: text for key, text in texts if key.endswith("_token") and isinstance(text, str)}
        inherited = self._base.special_tokens if self._base else {}
        return {key: text for key, text in inherited.items() if key not in dict(entries)} | own

    @cached_property
    def templates(self) -> dict[str, str]:
        """The chat template under `default`, and any other for conversations with tools under `tool_use`.

        As in transformers, files of their own take the place of those in tokenizer_config.json. A multimodal
        checkpoint may have only its processor's.
        """
        files = [("default", TEMPLATE), *NAMED_TEMPLATES.items()]
        templates = {name: self._text(file) for name, file in files if file in self.contents}
        for file in (SETTINGS, PROCESSOR_TEMPLATE):
            if "default" not in templates:
                templates = _listed_templates(self._json(file)) | templates
        return templates or (self._base.templates if self._base else {})

    @property
    def has_tokenizer_template(self) -> bool:
        """Whether there is a chat template elsewhere than in the processor's file, which is then never read."""
        return bool(self.contents.keys() & {TEMPLATE, NAMED_TEMPLATES["default"]} or self.settings.get("chat_template"))

    def save(self, folder: Path) -> None:
        """Write what transformers needs to load this tokenizer, wherever its parts came from."""
        templates = [{"name": name, "template": text} for name, text in self.templates.items()]
        (folder / DEFINITION).write_bytes(self.definition)
        (folder / SETTINGS).write_text(json.dumps(self.special_tokens | {"chat_template": templates or None}))

    def _holder(self, name: str) -> "TokenizerFiles":
        return self._base._holder(name) if self._base and name not in self.contents else self

    def _json(self, name: str) -> Config:
        return Config.parse(self.contents.get(name, b"{}"), self.folder / name)

    def _text(self, name: str) -> str:
        try:
            return self.contents[name].decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError as error:
            raise SetupError(
                f"The chat template {self.folder / name} cannot be read: {error}. Repair it, or set input.chat=false."
            ) from error


def _read(folder: Path) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()}
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error


def _listed_templates(file: Config) -> dict[str, str]:
    """`chat_template` is a string, or a list of named ones."""
    given = file.get("chat_template")
    named = {"default": given}
    if isinstance(given, list):
        named |= {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    if given and not isinstance(named["default"], str):
        file.refuse("chat_template", "Name one of the templates default, or set input.chat=false.")
    return {name: text for name in NAMED_TEMPLATES if isinstance(text := named.get(name), str) and text}
