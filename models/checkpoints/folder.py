"""A checkpoint in Hugging Face's format: a folder, or a commit on the hub whose weights are fetched last."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...ops import SetupError
from ..config import Config
from ..embedders.embedder import Embedder
from ..embedders.pipeline import PIPELINE_FILES, module_files
from ..tensors.formats import GPTQ_FILE, QUANTIZATION_FILES, stored_format
from ..tensors.formats.weights import open_weights
from ..tensors.weights import Weights, tensor_names
from . import hub, wordpiece
from .fingerprint import fingerprint_of
from .gguf.files import models_among
from .presets import PINNED_REVISIONS
from .source import IsWanted
from .stamps import Stamps
from .tokenizer_files import DEFINITION, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TOKENIZER_FILES, TokenizerFiles

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HASHED_FILES = (  # in this order, on which the fingerprints in stored jobs depend
    "config.json",
    "tokenizer.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
    GPTQ_FILE,
    *PIPELINE_FILES,
)
_SMALL_FILES = tuple(dict.fromkeys((*_HASHED_FILES, *TOKENIZER_FILES, *QUANTIZATION_FILES)))
_COPIED_FILES = ("*.json", "*.jinja", "additional_chat_templates/*.jinja")


class FolderSource:
    """A `Source` of config.json, tokenizer.json and safetensors files."""

    def __init__(self, name: str, folder: Path, commit: str | None = None) -> None:
        self.name, self.commit = name, commit
        self.stamps = Stamps(name, folder)
        self.folder = folder = folder.resolve()
        self._watch(_SMALL_FILES)
        if not all((folder / file).is_file() for file in ("config.json", DEFINITION)):
            self._refuse_gguf()
        if not (folder / "config.json").is_file():
            raise SetupError(f"{name} has no config.json. Name a checkpoint in Hugging Face's format.")
        self.config = Config.read(folder / "config.json")
        self.format = stored_format(self.config, folder)
        self.is_quantized = self.format is not None
        self._further_files = module_files(folder)  # of a sentence-transformers checkpoint
        if not (folder / DEFINITION).is_file() and wordpiece.is_used(self.config, folder):
            self._further_files += wordpiece.FILES
        self._fetch(self._further_files)
        self._watch([*self._further_files, _WEIGHTS, *map(str, self._index().values())])
        self.embedder = Embedder.of(self.config, folder)
        configs = self.config, self.config.section("text_config"), Config.read(folder / "generation_config.json")
        self.end_tokens = sorted({end for config in configs for end in config.integers("eos_token_id")})

    @classmethod
    def open(cls, name: str, revision: str | None) -> "FolderSource":
        """For a hub name, download all but the weights."""
        if (folder := Path(name).expanduser()).is_dir():
            return cls(name, folder)
        revision = revision or PINNED_REVISIONS.get(name)
        snapshot = _fetch_small_files(name, revision)
        source = cls(name, snapshot, commit=snapshot.name)
        source.stamps.watch([hub.branch_file(revision)])
        return source

    def tokenizer_files(self, replaced: bool) -> TokenizerFiles:
        files = TokenizerFiles(self.folder)
        if wordpiece.VOCABULARY in self._further_files and (self.folder / wordpiece.VOCABULARY).is_file():
            files = TokenizerFiles(self.folder, contents={**files.contents, DEFINITION: wordpiece.definition(files)})
        if not (replaced or DEFINITION in files.contents):
            raise SetupError(
                f"{self.name} has no tokenizer.json. Name one in model.tokenizer. Or, with the checkpoint in a "
                "folder, and transformers and sentencepiece installed, make one by running this there:\n"
                '  python -c "from transformers import AutoTokenizer as T; '
                "T.from_pretrained('.').save_pretrained('.')\""
            )
        return files

    def small_files(self) -> list[str]:
        found = [file for pattern in _COPIED_FILES for file in self.folder.glob(pattern)]
        found += filter(Path.is_file, (self.folder / name for name in self._further_files))
        return [str(file.relative_to(self.folder)) for file in dict.fromkeys(found)]

    def fetch(self, names: Sequence[str]) -> None:
        self._fetch(names)
        self._watch(names)

    def tensor_names(self) -> list[str] | None:
        lone = self.folder / _WEIGHTS
        return [*self._index(), *(tensor_names(lone) if lone.is_file() else ())] or None

    def weight_files(self, is_wanted: IsWanted, besides_model: bool = False) -> list[Path]:
        shards = [shard for name, shard in self._index().items() if is_wanted(name)]
        is_sharded = shards and (besides_model or not (self.folder / _WEIGHTS).is_file())
        names = sorted(set(map(str, shards))) if is_sharded else [_WEIGHTS]
        self._fetch(names)
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing == [_WEIGHTS]:
            raise SetupError(
                f"{self.name} has no {_WEIGHTS}. Pickled weights (.bin, .pt, .pdparams) can run code, so they are "
                "never read: if you trust them, load them with transformers and call save_pretrained."
            )
        if missing:
            raise SetupError(f"{self.name} lacks {', '.join(missing)}, which {_INDEX} lists. Download it again.")
        return [self.folder / name for name in names]

    def weights(self, files: Sequence[Path], advice: str) -> Weights:
        return open_weights(self.name, files, advice, self.format)

    def fingerprint(self, is_wanted: IsWanted, also: Sequence[str] = ()) -> str:
        if self.commit:
            return self.commit
        small = [self.folder / name for name in (*_HASHED_FILES, *self._further_files, *also)]
        return fingerprint_of(self.name, [*filter(Path.is_file, small), *self.weight_files(is_wanted)])

    def _refuse_gguf(self) -> None:
        """A folder or a repository of GGUF files usually holds several models, so the user must choose."""
        files = hub.known_files(self.folder) if self.commit else [file.name for file in self.folder.glob("*")]
        if (models := models_among(files)) and not any(file.endswith(".safetensors") for file in files):
            example = f"{self.name}:Q4_K_M" if self.commit else Path(self.name, models[0])
            raise SetupError(f"{self.name} holds GGUF files. Name one, as in {example}. It has: {', '.join(models)}.")

    def _index(self) -> Mapping[str, object]:
        """Each tensor's shard. An index beside model.safetensors is stale, and ignored, unless it lists that file."""
        index = Config.read(self.folder / _INDEX).section("weight_map")
        return {} if (self.folder / _WEIGHTS).is_file() and _WEIGHTS not in index.values() else index

    def _watch(self, names: Sequence[str]) -> None:
        """Only a local folder is watched: a hub commit's files never change, though more may be downloaded."""
        if not self.commit:
            self.stamps.watch(dict.fromkeys(names))

    def _fetch(self, names: Sequence[str]) -> None:
        if self.commit and names:
            hub.fetch(self.name, self.commit, names)


def _fetch_small_files(name: str, revision: str | None) -> Path:
    """Fetch all but the weights. Fallback files are fetched only where needed, so a cache need not hold them."""
    snapshot = hub.fetch(name, revision, [*_HASHED_FILES, *NAMED_TEMPLATES.values()])
    fallbacks = [] if TokenizerFiles(snapshot).has_tokenizer_template else [PROCESSOR_TEMPLATE]
    if not stored_format(Config.read(snapshot / "config.json"), snapshot):
        fallbacks += QUANTIZATION_FILES
    return hub.fetch(name, snapshot.name, fallbacks) if fallbacks else snapshot
