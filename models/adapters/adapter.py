"""An adapter in PEFT's format, found by hub name or folder, and checked before the model's weights are read."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import NoReturn

import numpy as np

from ...ops import SetupError
from ..checkpoints import hub
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.stamps import Stamps
from ..checkpoints.tokenizer_files import TOKENIZER_FILES, TokenizerFiles
from ..config import Config
from ..layers.loader import HEAD
from ..layers.lora import Pair
from ..tensors.weights import FLOATS, Weights
from ..vision.vision import TOWER_TENSORS
from .names import INWARD, OUTWARD, own_name
from .peft_config import PeftConfig, Target
from .tokenizer import differences, undefined_tokens

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
FILES = (CONFIG, TENSORS, *TOKENIZER_FILES)
EMBEDDING = "model.embed_tokens"

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:lora_(?:embedding_)?([AB])(?:\.weight)?|(?:base_layer\.|modules_to_save\.)?weight)"
)
_UNUSED = re.compile(r"\.original_module\.weight$")  # what a saved module replaces, which peft may save beside it
_NUMBER = re.compile(r"\.\d+(?=\.)")  # of a layer or an expert
_HEAD_NORM = re.compile(r"\.([qk]_|linear_attn\.)norm$")  # these are part of a larger operation
_ADVICE = "Check that the adapter was made for this model."


class Adapter:
    """One adapter. Its modules, and the parameters that it adapts, go by their `own_name`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.stamps = Stamps(f"The adapter {name}", folder)
        self.stamps.watch(FILES)
        self.name, self.folder = name, (folder := folder.resolve())
        self.tokenizer_files: TokenizerFiles | None = None  # set by `check_against`, if they are not the base's
        if not (folder / CONFIG).is_file():
            raise SetupError(f"The adapter {name} has no {CONFIG}. Name what peft's save_pretrained wrote.")
        self._config = PeftConfig(Config.read(folder / CONFIG))
        if not (folder / TENSORS).is_file():
            raise SetupError(
                f"The adapter {name} has no {TENSORS}. Pickled weights (.bin) can run code, so they are never read: "
                "if you trust them, load them with peft and call save_pretrained."
            )
        self.tensors = Weights(f"The adapter {name}", [folder / TENSORS], _ADVICE)
        self.pairs: dict[str, dict[str, str]] = {}  # the tensors A and B of each module
        self.saved: dict[str, str] = {}  # the tensor that replaces each module's weight
        self._targets: dict[str, Target] = {}  # what its configuration calls each of `pairs`
        self._unknown_tensors: list[str] = []
        for tensor in filterfalse(_UNUSED.search, self.tensors):
            if not (parts := _TENSOR.fullmatch(tensor)):
                self._unknown_tensors.append(tensor)
            elif parts[2]:
                target = self._config.target(parts[1])
                module = own_name(target.name.removesuffix(".weight"))
                self.pairs.setdefault(module, {})[parts[2]], self._targets[module] = tensor, target
            else:
                self.saved[own_name(parts[1])] = tensor

    @classmethod
    def open(cls, path: str) -> "Adapter":
        folder = Path(path).expanduser()
        if folder.is_file():
            raise SetupError(f"The adapter {path} is a file. Name the folder that holds {CONFIG} and {TENSORS}.")
        if folder.is_dir():
            return cls(path, folder)
        adapter = cls(path, hub.fetch(path, None, FILES))
        adapter.stamps.watch([hub.branch_file(None)])
        return adapter

    @property
    def files(self) -> list[str]:
        """The files in its folder that affect the answers."""
        return [name for name in FILES if (self.folder / name).is_file()]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its configuration and tensors, wherever they came from."""
        digest = hashlib.sha256()
        try:
            for name in (CONFIG, TENSORS):
                with (self.folder / name).open("rb") as stream:
                    while piece := stream.read(1 << 20):
                        digest.update(piece)
        except OSError as error:
            raise SetupError(f"The adapter {self.name} cannot be read: {error}. Check its files.") from error
        return digest.hexdigest()

    def check_against(self, checkpoint: Checkpoint, shared: bool) -> None:
        """Drop what belongs to parts of the checkpoint that never run, and refuse what cannot be run.

        `shared` says that rows with other adapters, or with none, may be in the same batch.
        """
        never_run = [*checkpoint.architecture.skipped, checkpoint.architecture.unused]
        for module in (*self.pairs, *self.saved):
            if any(re.search(pattern, module) for pattern in never_run):
                self.pairs.pop(module, None)
                self.saved.pop(module, None)
        self.refuse_any(self._unknown_tensors, "has tensors that are beyond plain LoRA")
        if not self.pairs and not self.saved:
            self.refuse("has no tensors for the text model")
        self.refuse_any([module for module in self.pairs if module.endswith(".kv_b_proj")], "adapts absorbed matrices")
        self.refuse_any([module for module, both in self.pairs.items() if len(both) < 2], "lacks lora_A or lora_B for")
        untargeted = [module for module in self.pairs if not self._config.adapts(self._targets[module])]
        self.refuse_any(
            [module for module in untargeted if module not in (EMBEDDING, HEAD)],
            "has tensors that its configuration does not target",
        )
        others = [module for module in self.saved if module not in (EMBEDDING, HEAD) and "norm" not in module]
        self.refuse_any(others, "has modules_to_save other than lm_head, embed_tokens and norms")
        if shared and (inside := sorted(filter(_HEAD_NORM.search, self.saved))):
            raise SetupError(
                f"The adapter {self.name} replaces {inside[0]}, and rows that share a batch cannot differ in a head's "
                "norm. Give it as model.adapter, in a job of its own."
            )
        if shared and (seeing := [module for module in (*self.pairs, *self.saved) if re.search(TOWER_TENSORS, module)]):
            raise SetupError(
                f"The adapter {self.name} changes {min(seeing)}, in the vision tower, which encodes an image once for "
                "all rows. Give it as model.adapter, in a job of its own."
            )
        self.tokenizer_files = self.own_tokenizer(checkpoint)

    def own_tokenizer(self, checkpoint: Checkpoint) -> TokenizerFiles | None:
        """The adapter's tokenizer, or None if its folder holds none, or only a copy of the base's."""
        base = checkpoint.own_tokenizer_files
        own = TokenizerFiles(self.folder, base)
        if not own.contents or not differences(own, base):
            return None
        if tokens := undefined_tokens(own, base):
            raise SetupError(
                f"The adapter {self.name} adds {tokens[0]} in tokenizer_config.json, and has no tokenizer.json with "
                "that token. Load its tokenizer with transformers' AutoTokenizer, and call save_pretrained there."
            )
        return own

    def other_base(self, checkpoint: Checkpoint) -> str | None:
        """The base that it was trained on, unless that has this model's name, under any owner or in any folder."""
        base, own = self._config.base, (Path(checkpoint.name).name.lower(), checkpoint.folder.name.lower())
        return base if base and Path(base).name.lower() not in own else None

    def require_if_targeted(self, module: str) -> None:
        """Refuse an adapter that targets this module and has its tensors in other layers or experts, but not here."""
        if module in self.pairs or (twin := self._kinds.get(_NUMBER.sub(".#", module))) is None:
            return
        numbers = iter(_NUMBER.findall(module))
        if self._config.adapts(twin._replace(name=_NUMBER.sub(lambda _: next(numbers), twin.name))):
            raise SetupError(
                f"The adapter {self.name} has no tensors for {module}, which its configuration targets. It was made "
                "for a model with fewer layers or experts, or saved in part. Give the model that it was trained on as "
                f"model.path. If it is meant for some layers only, list them under layers_to_transform in {CONFIG}."
            )

    @cached_property
    def _kinds(self) -> dict[str, Target]:
        """For each module name without its numbers, one adapted module of that name."""
        return {_NUMBER.sub(".#", module): self._targets[module] for module in self.pairs}

    def pair(self, module: str, outputs: int, inputs: int, experts: int = 1) -> Pair:
        name = self._targets[module].name
        rank, tensors = experts * self._config.rank(name), self.pairs[module]
        down, up = self._read(tensors["A"], rank, inputs), self._read(tensors["B"], outputs, rank)
        return Pair(down.astype(np.float32), up.astype(np.float32) * np.float32(self._config.scale(name)))

    def stack_pair(self, parameter: str, experts: int, outputs: int, inputs: int, transposed: bool) -> Pair:
        """The pair of a parameter that stacks experts: [experts, rank, inputs] and [experts, outputs, rank].

        PEFT flattens A expert by expert, and B rank by rank.
        """
        swapped = self._is_swapped(parameter, outputs, inputs, transposed)
        a, b = self.pair(parameter, *((inputs, outputs) if swapped else (outputs, inputs)), experts)
        a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
        return Pair(b.swapaxes(1, 2), a.swapaxes(1, 2)) if swapped else Pair(a, b)

    def _is_swapped(self, parameter: str, outputs: int, inputs: int, transposed: bool) -> bool:
        """Whether A reads a stack's outputs and B makes its inputs, as some versions of PEFT have it.

        The shapes show it. If the matrices are square, the layer's other stack does, or else PEFT's version.
        """
        if outputs != inputs:
            return self._width_of_a(parameter) == outputs
        layer, _, own = parameter.rpartition(".")
        if (other := f"{layer}.{OUTWARD if own == INWARD else INWARD}") in self.pairs:
            a, b = self._width_of_a(other), self.tensors.describe(self.pairs[other]["B"])[1][0]
            if a != b:  # only one of its sides is the model's width: down's outputs, or the inputs of gate and up
                return (a if own == INWARD else b) == inputs
        return self._config.swaps_stacks(transposed)

    def _width_of_a(self, module: str) -> int:
        return self.tensors.describe(self.pairs[module]["A"])[1][-1]

    def replacement(self, module: str, *shape: int) -> np.ndarray:
        """The weight of one of its `modules_to_save`."""
        return self._read(self.saved[module], *shape)

    def refuse_any(self, names: Sequence[str], fault: str) -> None:
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            self.refuse(f"{fault}: {', '.join(sorted(names)[:3])}{more}")

    def refuse(self, fault: str) -> NoReturn:
        raise SetupError(
            f"The adapter {self.name} {fault}. {_ADVICE} If so, merge it with peft's merge_and_unload, and give the "
            "result as model.path."
        )

    def _read(self, tensor: str, *shape: int) -> np.ndarray:
        if (found := self.tensors.describe(tensor)[1]) != list(shape):
            self.refuse(f"has {tensor} of shape {found}, where the model and {CONFIG} imply {list(shape)}")
        values = self.tensors.peek(tensor, FLOATS, shape)
        if not np.isfinite(values).all():
            raise SetupError(f"The adapter {self.name} has values in {tensor} that are not finite. Train it again.")
        return values
