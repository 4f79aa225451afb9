"""compressed-tensors, which LLM Compressor writes. Integers are signed, and packed ones are stored as unsigned.

weight_packed  [outputs, words], or weight  [outputs, inputs]      weight_scale  [blocks of outputs, groups]
weight_zero_point, like the scales or packed along the outputs      weight_g_idx  [inputs], each one's group
weight_global_scale, which divides NVFP4's scales
"""

import re
from dataclasses import dataclass

import numpy as np

from ....ops.matrix import Encoding, Weight
from ...config import Config
from ..weights import FLOATS, spellings
from .format import NVFP4, Parts, Scheme, checked_block, checked_group, checked_pattern
from .packing import in_order, transposed, unpacked, words_for

_LAYOUTS = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")]
_ENCODINGS: dict[tuple[str, int], Encoding] = {
    ("int", 4): "int4",
    ("int", 8): "int8",
    ("float", 4): "fp4",
    ("float", 8): "fp8",
}
_CLASS = re.compile(r"[A-Z]\w*")  # a target such as Linear
_EMBEDDING = re.compile(r"embed_tokens|^shared$")


@dataclass(frozen=True)
class CompressedTensors:
    named: tuple[tuple[re.Pattern[str], Scheme], ...]  # whole names before patterns; the first that matches counts
    classes: tuple[tuple[str, Scheme], ...]  # for the modules that match none

    order_ending = "_g_idx"

    @classmethod
    def of(cls, settings: Config) -> "CompressedTensors":
        if settings.get("transform_config"):
            settings.refuse("transform_config", "Use a checkpoint that was quantized without rotations.")
        settings.section("sparsity_config").require("format", "dense")
        groups = settings.section("config_groups")
        targets: dict[str, Scheme] = {}
        for group in map(groups.section, groups):
            if group.get("weights"):  # others quantize only activations
                (group if group.get("format") else settings).choice("format", [*_LAYOUTS, "mixed-precision"])
                targets |= dict.fromkeys(_targets(group), _scheme(group.section("weights")))

        def pattern(target: str) -> re.Pattern[str]:
            text = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
            return checked_pattern(settings, "config_groups", text)

        ranked = sorted(targets, key=lambda target: (target.startswith("re:"), target))
        return cls(
            tuple((pattern(target), targets[target]) for target in ranked if not _CLASS.fullmatch(target)),
            tuple((target, targets[target]) for target in ranked if _CLASS.fullmatch(target)),
        )

    def scheme(self, parts: Parts) -> Scheme | None:
        if "_scale" not in parts and "_packed" not in parts:
            return None
        names, embedding = spellings(parts.module), bool(_EMBEDDING.search(parts.module))
        found = [scheme for pattern, scheme in self.named if any(map(pattern.match, names))]
        found += [scheme for kind, scheme in self.classes if kind.endswith("Embedding") == embedding]
        # Modules are often renamed between the tool's memory and its files. With one scheme, that leaves no doubt.
        found = found[:1] or list({scheme for _, scheme in self.named + self.classes})
        if len(found) != 1:
            parts.refuse("", "quantized, though no targets of its config_groups name it")
        return found[0]

    def matrix(self, parts: Parts, scheme: Scheme) -> Weight:
        order = parts.input_order(self.order_ending, scheme)
        if "_shape" in parts:  # what it says follows from config.json
            parts.weights.ignore_tensor(parts.tensor("_shape"))
        values = _packed(parts, scheme, order) if "_packed" in parts else _bytes(parts, scheme, order)
        zeros = _zeros(parts, scheme)
        if scheme == NVFP4:
            with np.errstate(divide="ignore", over="ignore"):
                inverse = 1 / parts.global_scale("_global_scale")
            return parts.nvfp4(values, parts.finite("_global_scale", inverse), order)
        return parts.matrix(scheme, values, parts.scales("_scale", scheme), zeros, order)


def _targets(group: Config) -> list[str]:
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        group.refuse("targets", "It must list names of modules.")
    return targets


def _scheme(weights: Config) -> Scheme:
    kind, bits = weights.choice("type", ["int", "float"], "int"), weights.integer("num_bits", 8)
    if (kind, bits) not in _ENCODINGS:
        weights.refuse("num_bits", "Use a checkpoint of 4 or 8 bits.")
    encoding, zeros, size = _ENCODINGS[kind, bits], not weights.flag("symmetric", True), weights.get("group_size")
    if zeros and kind == "float":
        weights.refuse("symmetric", "Only integers may have zero points.")
    weights.require("dynamic", False)
    if encoding == "fp4" and weights.get("strategy") == "tensor_group":
        weights.require("group_size", NVFP4.group)
        return NVFP4
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if strategy == "block":
        return Scheme(encoding, *checked_block(weights, "block_structure"), zeros=zeros)
    group = checked_group(weights, "group_size", size) if strategy == "group" else None
    return Scheme(encoding, group, None if strategy == "tensor" else 1, zeros)


def _packed(parts: Parts, scheme: Scheme, order: np.ndarray | None) -> np.ndarray:
    if scheme.encoding == "fp4":
        values = parts.read("_packed", ["U8"], parts.outputs, parts.inputs // 2)
    else:
        values = parts.read("_packed", ["I32"], parts.outputs, words_for(parts.inputs, scheme.bits))
    return values if order is None else transposed(in_order(transposed(values.view(np.uint32)), scheme.bits, order))


def _bytes(parts: Parts, scheme: Scheme, order: np.ndarray | None) -> np.ndarray:
    """The codes of a matrix that is stored with a byte for each weight, even at 4 bits."""
    codes = parts.read("", ["F8_E4M3" if scheme.encoding == "fp8" else "I8"], parts.outputs, parts.inputs)
    if scheme.encoding != "fp8":
        codes = _unsigned(parts, "", codes, scheme)
    codes = codes if order is None else codes.take(order, axis=1)
    return codes if scheme.bits == 8 else codes[:, :-1:2] | codes[:, 1::2] << 4


def _zeros(parts: Parts, scheme: Scheme) -> np.ndarray | None:
    ending = "_zero_point"
    if not scheme.zeros:  # older versions store them even so
        if ending in parts and parts.by_block(ending, ["I8", "F8_E4M3", *FLOATS], scheme).any():
            parts.refuse(ending, "with zero points, though its scheme is symmetric")
        return None
    if parts.dtype(ending) != "I32":
        return _unsigned(parts, ending, parts.by_block(ending, ["I8"], scheme), scheme)
    words = parts.read(ending, ["I32"], words_for(parts.outputs, scheme.bits), parts.grid(scheme)[1])
    return transposed(unpacked(words.T, scheme.bits)[:, : parts.outputs])


def _unsigned(parts: Parts, ending: str, signed: np.ndarray, scheme: Scheme) -> np.ndarray:
    codes = signed.view(np.uint8) + np.uint8(1 << scheme.bits - 1)
    if scheme.bits == 4 and codes.max() > 15:
        parts.refuse(ending, "with values that do not fit 4 bits")
    return codes
