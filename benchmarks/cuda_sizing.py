"""What each preset's default job allocates on each card, and what it leaves for the driver. It needs no GPU.

    python -m benchmarks.cuda_sizing [PRESET ...] [--cards H100 ...] [--configs FOLDER ...]

The real `load_runner` loads the published config, captures its steps and warms up, on a memory that only counts.
A model with a vision tower is sized again with it. Configs come from FOLDER/owner--name, or else from the hub.
What only a card can show is left out: its graphs and binaries, which a job measures too, and its context, for which
1 GiB is taken. The status is 1 if any job would leave the driver under 1 GiB.
"""

import argparse
import gc
import json
import math
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from loguru import logger

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.presets import preset
from paddlewheel.models.load import load_model
from paddlewheel.models.tensors.weights import Weights
from paddlewheel.ops import SetupError
from paddlewheel.ops.cuda import CudaBackend, Gpu, packing
from paddlewheel.ops.cuda.dry import DryMemory
from paddlewheel.ops.cuda.memory import empty
from paddlewheel.ops.cuda.products import Matrices
from paddlewheel.ops.cuda.tensors import BFLOAT16, FLOAT32, INT8, dtype_of
from paddlewheel.ops.matrix import Matrix
from paddlewheel.runner.engine import load
from paddlewheel.runner.settings.model import ModelSettings
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import write_tokenizer
from tests.runners import make_runner

MIB, GIB = 1 << 20, 1 << 30
CARDS = {  # with the MiB that nvidia-smi shows
    "L4": (Gpu("L4", 89, 58, 99 << 10), 23034),
    "4090": (Gpu("4090", 89, 128, 99 << 10), 24564),
    "5090": (Gpu("5090", 120, 170, 99 << 10), 32607),
    "A100": (Gpu("A100", 80, 108, 163 << 10), 81920),
    "H100": (Gpu("H100", 90, 132, 227 << 10), 81559),
}
_CONTEXT_BYTES = GIB
_PRESETS = Path(__file__).parents[1] / "conf" / "model"


class Sizes(NamedTuple):
    sequences: int
    chunk: int
    cached_tokens: int
    weights: int  # this and the rest are bytes
    workspace: int  # of the steps, a tower's included
    cache: int
    left: int

    def __str__(self):
        sizes = "".join(f"{size // MIB:>11,}" for size in self[3:])
        return f"{self.sequences:>7}{self.chunk:>7}{self.cached_tokens:>12,}{sizes}"


class _Hollow(np.ndarray):
    """Layers reorder and scale some matrices as they load. Here that gives the result's shape, and copies nothing."""

    def __getitem__(self, key):
        if isinstance(key, np.ndarray):
            return self.take(key, axis=0)
        if isinstance(key, tuple) and len(key) == self.ndim == 2 and isinstance(key[1], np.ndarray):
            return self[key[0]].take(key[1], axis=1)
        return super().__getitem__(key)

    def take(self, indices, axis):
        return hollow((*self.shape[:axis], *np.shape(indices), *self.shape[axis + 1 :]), self.dtype).view(_Hollow)

    def astype(self, dtype, **options):
        return hollow(self.shape, dtype).view(_Hollow)

    def __mul__(self, factor):
        return self


def hollow(shape, dtype=BFLOAT16):
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class HollowWeights(Weights):
    """Gives any tensor that is asked for, without data, and notes in `stored` how a checkpoint would hold it."""

    def __init__(self, config, stored):
        super().__init__("hollow weights", [], "")
        self._method = (config.get("quantization_config") or {}).get("quant_method")
        self.stored, self.unread = stored, set(stored)

    def describe(self, tensor):
        return self.stored[tensor]

    def read(self, tensor, *shape):
        in_fp8 = self._method == "fp8" and "_proj" in tensor  # only for `check_fit`: no card holds such a preset
        self.stored[tensor] = ("F8_E4M3" if in_fp8 else "BF16", shape)
        self.ignore_tensor(tensor)
        return hollow(shape).view(_Hollow) if len(shape) > 1 else np.ones(shape, np.float32)

    def matrices(self, tensor, count, outputs, inputs, transposed):
        if self._method != "mxfp4":
            return super().matrices(tensor, count, outputs, inputs, transposed)
        self.stored[tensor] = ("U8", (count, outputs, inputs // 2 + inputs // 32))
        self.ignore_tensor(tensor)
        return [_in_mxfp4(outputs, inputs)] * count


def _in_mxfp4(outputs, inputs):
    return Matrix(hollow((outputs, inputs // 2), np.uint8), "fp4", hollow((outputs, inputs // 32)), None, 32)


@cache
def _one_expert(gpu, shape, matrices, precision, pack=packing.load):
    return pack(DryMemory(gpu), [_in_mxfp4(*shape)] * matrices, matrices, precision)


def _allocate_packed(memory, parts, matrices, precision, bias=None):
    """`packing.load`'s buffers, without reading a weight."""
    offsets = None if bias is None else empty(memory, FLOAT32, bias.size)
    (first, *_), dtype = parts, dtype_of(precision)  # each expert is noted as it is read
    if not isinstance(first, Matrix):
        return Matrices(empty(memory, dtype, len(parts) * math.prod(first.shape)), None, *first.shape, dtype, offsets)
    one = _one_expert(memory.gpu, first.shape, matrices, precision)

    def for_all(pointer):
        size = pointer.lease.buffer.shape[0] * len(parts) // matrices
        return replace(empty(memory, INT8, size), dtype=pointer.dtype)

    return replace(one, values=for_all(one.values), scales=for_all(one.scales), bias=offsets)


@contextmanager
def _without_data(stored):
    def concatenated(parts):
        return hollow((sum(map(len, parts)), *parts[0].shape[1:]))

    with ExitStack() as patches:
        patches.enter_context(patch.object(Checkpoint, "weights", lambda self: HollowWeights(self.config, stored)))
        patches.enter_context(patch.object(packing, "load", _allocate_packed))
        patches.enter_context(patch("paddlewheel.ops.matrix.concatenated", concatenated))
        # A step's padded sizes all share its buffers, and tracing all twenty would take most of the time.
        patches.enter_context(patch("paddlewheel.ops.cuda.program.padded_sizes", lambda most: [most]))
        yield


class Sizer:
    """One checkpoint, on any card."""

    def __init__(self, path, images=False, **settings):
        self._path, self._settings, self._stored = path, settings, {}
        self._checkpoint = Checkpoint.open(path)
        if images:
            self._checkpoint = self._checkpoint.with_vision()
        self._tokenizer = load.Tokenizer(self._checkpoint)
        self._tokenizer.size = self._checkpoint.vocab_size  # it may be a stand-in
        with _without_data(self._stored):  # a first load lists the tensors, which the refusals count
            load_model(self._checkpoint, CudaBackend(DryMemory(CARDS["H100"][0])), ModelSettings("-").precision(), 2)

    def on(self, card) -> Sizes:
        """Raises the SetupError that the job would."""
        gpu, total = CARDS[card]
        memory, marks = DryMemory(gpu, total * MIB - _CONTEXT_BYTES), {}

        def load_and_mark(*arguments):
            model = load_model(*arguments)
            marks["weights"], marks["groups"] = memory.used, model.cache_groups
            return model

        with (
            _without_data(self._stored),
            patch.object(ModelSettings, "open", lambda settings: self._checkpoint),
            patch.multiple(load, load_model=load_and_mark, Tokenizer=lambda checkpoint: self._tokenizer),
        ):
            runner = make_runner(self._path, CudaBackend(memory), SpeculationSettings("suffix"), **self._settings)
        budget, pool, capacity = runner._scheduler.budget, runner._scheduler.pool, runner._executor._batch.capacity
        cache = load.cache_bytes([marks["groups"]], capacity, pool.size)
        sizes = (marks["weights"], memory.used - marks["weights"] - cache, cache, memory.free_bytes())
        return Sizes(budget.sequences, budget.prompt_tokens, pool.size * pool.block_size, *sizes)


def found(name, folders, scratch):
    """A copy of a hub model's small files, with stand-ins if they lack a tokenizer, or else its name."""
    for folder in folders:
        if (source := Path(folder, name.replace("/", "--"))).joinpath("config.json").exists():
            copy = Path(shutil.copytree(source, Path(scratch, source.name), copy_function=shutil.copyfile))
            if not (copy / "tokenizer.json").exists():
                _write_stand_ins(copy)
            return str(copy)
    return name


def _write_stand_ins(folder):
    """A tokenizer that has the config's image tokens, and an image processor that allows an image a whole context."""
    write_tokenizer(folder)
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    ids = [id for key, id in config.items() if re.fullmatch("(image|boi|eoi)_token_(id|index)", key)]
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": id, "content": f"<{id}>"} for id in ids]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if not (processor := folder / "preprocessor_config.json").exists():
        processor.write_text(json.dumps({"max_pixels": 1 << 24}))


def _rows(name, path, cards):
    """Prints a preset's lines, and gives what each job that runs leaves free."""
    for label, images in ((name, False), (f"{name}, images", True)):
        try:
            if images and not Checkpoint.open(path).config.get("vision_config"):
                return
            sizer = Sizer(path, images)
        except SetupError as error:
            print(f"{label:<30}not sized: {str(error).splitlines()[0]}", flush=True)
            return
        for card in cards:
            try:
                yield (line := sizer.on(card)).left
            except SetupError as error:
                line = f"   refused: {str(error).replace(path, name)}"
            print(f"{label:<30}{card:>5}{line}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=sorted(file.stem for file in _PRESETS.glob("*.yaml")))
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--configs", nargs="+", default=[], metavar="FOLDER")
    options, left = parser.parse_args(), []
    if unknown := [name for name in options.presets if not preset(name)]:
        parser.error(f"{unknown[0]} is not a preset of conf/model")
    logger.remove()
    gc.freeze()
    headings = "".join(f"{word:>11}" for word in ("weights", "workspace", "cache", "left"))
    print(f"{'In MiB':<30}{'card':>5}{'batch':>7}{'chunk':>7}{'tokens':>12}{headings}")
    for name in options.presets:
        with tempfile.TemporaryDirectory() as scratch:
            left += _rows(name, found(preset(name)["path"], options.configs, scratch), options.cards)
    print(f"{len(left)} jobs run, and the fullest leaves {min(left, default=0) // MIB:,} MiB.")
    return int(min(left, default=GIB) < GIB)


if __name__ == "__main__":
    sys.exit(main())
