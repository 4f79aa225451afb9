"""A GGUF model as a `Source`."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ....ops import SetupError
from ...config import Config
from ...embedders.embedder import Embedder
from ...tensors.weights import FLOATS, Weights
from .. import hub
from ..fingerprint import fingerprint_of
from ..source import IsWanted
from ..stamps import Stamps
from ..tokenizer_files import TokenizerFiles
from .architectures import config_of
from .files import find_files
from .header import Header, read_header
from .layout import views_of
from .tokenizer import Vocabulary
from .weights import GgufWeights, View

_ADVICE = "Check that llama.cpp can load the file, or use the model in Hugging Face's format."


class _Contents(NamedTuple):
    config: Config
    views: dict[str, View]
    end_tokens: list[int]
    tokenizer: dict[str, bytes]  # by the names of Hugging Face's files
    tokenizer_fault: str | None  # why there is no tokenizer.json among them


class GgufSource:
    """One GGUF file, or the parts of a split one."""

    embedder: Embedder | None = None

    def __init__(self, name: str, revision: str | None) -> None:
        folder, self._names, self.commit = find_files(name, revision)
        self.name, self.folder, self.stamps = name, folder.resolve(), Stamps(name, folder)
        self.stamps.watch([hub.branch_file(revision)] if self.commit else self._names)
        self._files = tuple(self.folder / part for part in self._names)
        self._version = self.commit or self.stamps.seen
        self._contents = contents = _read(name, self._files, self._version)
        self.config, self.end_tokens = contents.config, contents.end_tokens
        self.is_quantized = any(view.stored.type not in FLOATS for view in contents.views.values())

    def tokenizer_files(self, replaced: bool) -> TokenizerFiles:
        if self._contents.tokenizer_fault and not replaced:
            raise SetupError(self._contents.tokenizer_fault)
        return TokenizerFiles(self._files[0], contents=self._contents.tokenizer)

    def fetch(self, names: Sequence[str]) -> None:
        """It has no small files."""

    def small_files(self) -> list[str]:
        return []

    def tensor_names(self) -> list[str]:
        return list(self._contents.views)

    def weight_files(self, is_wanted: IsWanted, besides_model: bool = False) -> list[Path]:
        return list(self._files)

    def weights(self, files: Sequence[Path], advice: str) -> Weights:
        return GgufWeights(self.name, self._contents.views, _ADVICE)

    def fingerprint(self, is_wanted: IsWanted, also: Sequence[str] = ()) -> str:
        """A commit holds many types of one model. A local file's name does not count, so it may be renamed."""
        if self.commit:
            return f"{self.commit}:{self._names[0]}"
        return _hash(self.name, self._files, self._version)


# A job opens its checkpoint several times. `version` makes a file that was saved again count as another.


@lru_cache(maxsize=4)
def _hash(name: str, files: tuple[Path, ...], version: Hashable) -> str:
    return fingerprint_of(name, files, with_names=False)


@lru_cache(maxsize=4)
def _read(name: str, files: tuple[Path, ...], version: Hashable) -> _Contents:
    header = _joined(name, [read_header(file) for file in files])
    config = config_of(name, header)
    _require_known_types(name, header)
    vocabulary, fault = Vocabulary(name, header.metadata), None
    tokenizer = vocabulary.settings()
    try:
        tokenizer |= vocabulary.definition()
    except SetupError as error:
        fault = str(error)
    return _Contents(config, views_of(name, header.tensors, config), vocabulary.end_tokens, tokenizer, fault)


def _joined(name: str, parts: Sequence[Header]) -> Header:
    """The first part has the metadata, and each has some of the tensors."""
    metadata, tensors = parts[0].metadata, {key: tensor for part in parts for key, tensor in part.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{name} is one of {count} parts. Keep them in one folder, with the names that they were published under, "
            "such as model-00001-of-00002.gguf."
        )
    places = [part.metadata.get("split.no", 0) for part in parts]
    if places != list(range(count)) or metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise SetupError(f"The parts of {name} do not belong together. Download them again.")
    return Header(metadata, tensors)


def _require_known_types(name: str, header: Header) -> None:
    from ...tensors.ggml import TYPES  # too slow to import for `--help`

    for key, tensor in header.tensors.items():
        if tensor.type not in (*FLOATS, *TYPES):
            raise SetupError(
                f"{name} stores {key} as {tensor.type}, which is not supported. Use a file of another type, such as "
                "Q4_K_M."
            )
