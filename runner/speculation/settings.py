"""The `speculation` section of the config: opens the draft models that it names, and builds the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.gguf.files import is_gguf
from ...models.checkpoints.presets import DRAFT_MODELS
from ...models.decoder import DecoderModel
from ...models.draft_heads.eagle import Eagle
from ...models.draft_heads.mtp import MTP, Mtp
from ...models.load import load_model
from ...models.model import Model
from ...ops import Backend, Precision, SetupError
from ..settings.speculation import SpeculationKeys
from ..text.tokenizer import Tokenizer
from .cascade import Cascade, DraftPolicy
from .controller import Controller
from .draft_model import DraftModel
from .heads import HeadDrafter
from .model_drafter import ModelDrafter
from .ngrams import MaxGram, Suffix

WITH_MODELS = ("draft", "cascade", "heads")

_MAXGRAM_TOKENS = 10
_SUFFIX_TOKENS = 16
_ADAPTIVE_MODEL_TOKENS = 10  # only a ceiling, since the controller stops a draft model when it is unsure
_FIXED_MODEL_TOKENS = 3  # for `adaptive=false`, unless the target is listed below
_TUNED_MODEL_TOKENS = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": 4}


@dataclass
class SpeculationSettings(SpeculationKeys):
    """The section's keys, which are declared in settings/speculation.py, and the drafter that they describe."""

    def check(self, target: Checkpoint) -> None:
        """Refuse draft models that cannot serve the target. Loads no weights."""
        drafts = [draft for draft in self._open(target) if isinstance(draft, Checkpoint)]
        tokenizer = Tokenizer(target.adapted(target.own_tokenizer_files, ())) if drafts else None
        for draft in drafts:
            if tokenizer and not tokenizer.same_tokens(Tokenizer(draft)):
                raise SetupError(
                    f"speculation.models: the tokenizer of {draft.name} differs from that of {target.name}. "
                    "Name a model of the same family, or use speculation=suffix, which needs none."
                )
            if draft.is_encoder_decoder != target.is_encoder_decoder:
                raise SetupError(
                    f"speculation.models: only one of {draft.name} and {target.name} has an encoder. "
                    "Name a model of the same family, or use speculation=suffix, which needs none."
                )

    def load(self, backend: Backend, target: Checkpoint, model: Model, precision: Precision) -> Cascade | None:
        """Load any draft models, and build the drafter."""
        own = Precision(precision.dtype if self.dtype == "auto" else self.dtype, self.quantization, precision.cache)
        models: list[ModelDrafter] = []
        for draft in self._open(target):
            if isinstance(draft, Checkpoint):
                loaded = load_model(draft, backend, own, model.max_length)
                models.append(DraftModel(draft.name, backend, loaded))
            else:
                assert isinstance(model, DecoderModel)
                model.tap = head = draft.load(replace(own, dtype=precision.dtype), model)
                models.append(HeadDrafter(draft.name, backend, head))
        return self.drafter(
            target.name, models, Controller(models, target.end_tokens) if self.adaptive else DraftPolicy()
        )

    def drafter(self, target: str, models: list[ModelDrafter], policy: DraftPolicy) -> Cascade | None:
        """The method's drafter over these loaded models. Each method is a cascade, and `none` has no drafter."""
        fixed = _TUNED_MODEL_TOKENS.get(target, _FIXED_MODEL_TOKENS)
        length = _ADAPTIVE_MODEL_TOKENS if self.adaptive else fixed
        match self.method:
            case "maxgram":
                return Cascade([], MaxGram(self.tokens or _MAXGRAM_TOKENS), [[1]], policy=policy)
            case "suffix":
                return Cascade([], Suffix(self.tokens or _SUFFIX_TOKENS), [[1]], policy=policy)
            case "draft" | "heads":
                return Cascade(models, None, [[self.tokens or length, 0], [0, 0]], policy=policy)
            case "cascade":
                k_matrix = self.k_matrix or _default_k_matrix(len(models), length, tail=int(self.adaptive))
                return Cascade(models, MaxGram(_MAXGRAM_TOKENS), k_matrix, self.leniency, self.tokens, policy)
        return None

    def mtp_files(self, target: Checkpoint) -> list[str]:
        """The names of the target's files that hold the MTP layer, if this method uses one."""
        drafts = () if target.embedder else self._open(target)
        return [file.name for draft in drafts if isinstance(draft, Mtp) for file in draft.files()]

    def _open(self, target: Checkpoint) -> Sequence[Checkpoint | Eagle | Mtp]:
        """The drafters in use: for `draft` the smallest, and for `cascade` one for each inner row of its matrix."""
        if self.method == "heads":
            return self._opened(self.models or [], target) or [self._own_head(target)]
        if self.method not in WITH_MODELS:
            return []
        paths = self.models or DRAFT_MODELS.get(target.name)
        if not paths:
            raise SetupError(
                f"speculation={self.method} needs a draft model, and {target.name} has no smaller sibling among the "
                "presets. Name one in speculation.models=[...], or use speculation=suffix, which needs none."
            )
        count = 1
        if self.method == "cascade" and self.k_matrix:
            count = len(self.k_matrix) - 1
            fits = count == len(paths) if self.models else 1 <= count <= len(paths)
            size = len(paths) + 1
            self.require(fits, "k_matrix", f"{size} rows of {size}, for the target and {', '.join(paths)}")
        elif self.method == "cascade" and self.models:
            count = len(paths)
        return self._opened(paths[-count:], target)

    def _opened(self, paths: Sequence[str], target: Checkpoint) -> list[Checkpoint | Eagle | Mtp]:
        """Open each path. `heads` skips whole models, so that one list can serve a sweep over methods."""
        drafts: list[Checkpoint | Eagle | Mtp] = []
        try:
            for path in paths:
                head = Mtp.of(target) if path == MTP else None if is_gguf(path) else Eagle.open(path, target)
                if head or self.method != "heads":
                    drafts.append(head or Checkpoint.open(path))
        except SetupError as error:
            raise SetupError(f"speculation.models: {error}") from error
        if len(names := [draft.name for draft in drafts if not isinstance(draft, Checkpoint)]) > 1:
            raise SetupError(f"speculation.models names the heads {' and '.join(names)}. Keep one.")
        return drafts

    def _own_head(self, target: Checkpoint) -> Mtp:
        try:
            return Mtp.of(target)
        except SetupError as error:
            if not self.models:
                raise
            named = ", ".join(self.models)
            raise SetupError(f"speculation.models: there is no EAGLE-3 head in {named}, and {error}") from error


def _default_k_matrix(models: int, length: int, tail: int) -> list[list[int]]:
    """Each reviewer calls only the drafter just below it: the target for `length` tokens, and a model for a few.

    The n-grams then add `tail` tokens at least to the target's draft.
    """
    rows = [[0] * (models + 1) for _ in range(models + 1)]
    for reviewer, row in enumerate(rows):
        row[reviewer] = 1 if reviewer == models else 3 if reviewer else length
    rows[0][-1] = tail
    return rows
