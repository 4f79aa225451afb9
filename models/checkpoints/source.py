"""`Source`: the files behind a `Checkpoint`, in whichever format. folder.py and gguf/ each implement it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias

from ..config import Config
from ..embedders.embedder import Embedder
from ..tensors.weights import Weights
from .stamps import Stamps
from .tokenizer_files import TokenizerFiles

IsWanted: TypeAlias = Callable[[str], bool]  # of a tensor's name


class Source(Protocol):
    """Shows any format as Hugging Face's: a config.json, a tokenizer.json, and tensors under transformers' names."""

    name: str  # as the user gave it
    folder: Path  # that holds the files
    commit: str | None  # None unless the files are the hub's
    stamps: Stamps
    config: Config
    embedder: Embedder | None
    is_quantized: bool
    end_tokens: list[int]  # those that it lists by id

    def tokenizer_files(self, replaced: bool) -> TokenizerFiles:
        """Raises SetupError if it has no tokenizer that we can use, unless that is `replaced` by another."""

    def small_files(self) -> list[str]:
        """The names in `folder` that a copy needs besides the weight files."""

    def fetch(self, names: Sequence[str]) -> None:
        """Download those of these small files that it has, and notice from now on if they change."""

    def tensor_names(self) -> list[str] | None:
        """All tensors' names, or None if they are listed only in a file that has not been downloaded."""

    def weight_files(self, is_wanted: IsWanted, besides_model: bool = False) -> list[Path]:
        """The files that hold these tensors. They are downloaded now if they are not cached.

        `besides_model` is for tensors such as an MTP layer's, which may have a file to themselves.
        """

    def weights(self, files: Sequence[Path], advice: str) -> Weights:
        """The tensors of these weight files. `advice` ends an error about a tensor."""

    def fingerprint(self, is_wanted: IsWanted, also: Sequence[str] = ()) -> str:
        """Tells this model from every other. It names the hub's commit, or is a hash of the files' bytes.

        `also` names further small files that count.
        """
