"""The tensors of a quantized checkpoint, handed out as matrices."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from ....ops.matrix import Weight
from ..weights import LazyMatrices, Weights
from .format import Format, Parts
from .mxfp4 import Mxfp4

# Scales that were calibrated for activations and the cache. They are ignored: ours are found as each token is computed.
_CALIBRATED = (
    r"[._](input|output|activation)_(scale|global_scale|zero_point)$|attn\.([qkv]|kv|prob)_(scale|zero_point)$"
    r"|\.[qkv]_proj\.[qkv]_(scale|bias)$"
)
_SCALES = (".scales", "_scale", "_scale_inv")  # their endings, in any format


class QuantizedWeights(Weights):
    def __init__(self, name: str, files: Sequence[Path], advice: str, format: Format) -> None:
        super().__init__(name, files, advice)
        self._format = format
        self.ignore(_CALIBRATED)

    def holds(self, weight: str) -> bool:
        return weight in self or self._format.scheme(Parts(self, weight)) is not None

    def form(self, module: str) -> tuple[Hashable, Hashable]:
        parts, ending = Parts(self, f"{module}.weight"), self._format.order_ending
        if not (scheme := self._format.scheme(parts)):
            return None, None
        form = scheme, *(parts.dtype(scales) for scales in _SCALES if scales in parts)
        if ending is None or ending not in parts:
            return form, None
        return form, parts.read(ending, ("I32", "I64"), *parts.shape(ending)).tobytes()

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        parts = Parts(self, f"{module}.weight", outputs, inputs)
        scheme = self._format.scheme(parts)
        return self._format.matrix(parts, scheme) if scheme else super().matrix(module, outputs, inputs)

    def matrices(self, tensor: str, count: int, outputs: int, inputs: int, transposed: bool) -> Sequence[Weight]:
        format, parts = self._format, Parts(self, tensor)
        if not (scheme := format.scheme(parts)):
            return super().matrices(tensor, count, outputs, inputs, transposed)
        if transposed and not isinstance(format, Mxfp4):  # whose blocks have their outputs first in any case
            parts.refuse("", "quantized with its inputs first, which is not supported")

        def matrix(expert: int) -> Weight:
            return format.matrix(Parts(self, tensor, outputs, inputs, (expert, count)), scheme)

        return LazyMatrices(range(count), matrix)


def open_weights(name: str, files: Sequence[Path], advice: str, format: Format | None) -> Weights:
    """The tensors of safetensors files. `name` begins each error, and `advice` ends it."""
    return QuantizedWeights(name, files, advice, format) if format else Weights(name, files, advice)
