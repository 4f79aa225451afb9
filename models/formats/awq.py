"""AWQ in its `gemm` layout, where a word holds eight outputs of one input, in the order 0 2 4 6 1 3 5 7.

qweight  [inputs, outputs / 8]      qzeros  [groups, outputs / 8]      scales  [groups, outputs]
"""

from dataclasses import dataclass, replace

import numpy as np

from ...ops.matrix import Matrix
from ..config import Config
from ..weights import FLOATS
from .format import Parts, Scheme
from .gptq import Schemes
from .words import transposed, unpacked

_OUTPUTS = np.array([0, 2, 4, 6, 1, 3, 5, 7])  # of each place in a word
_LOW, _HIGH = np.uint32(0x0F0F0F0F), np.uint32(0xF0F0F0F0)


@dataclass(frozen=True)
class Awq:
    schemes: Schemes

    order_ending = None

    @classmethod
    def of(cls, settings: Config) -> "Awq":
        for key in ("version", "format", "checkpoint_format"):
            settings.require(key, "gemm", "GEMM")
        if settings.get("backend") == "llm-awq":
            settings.refuse("backend", "Use a checkpoint in AutoAWQ's gemm layout.")
        return cls(Schemes.of(settings.with_defaults(bits=4, group_size=128), bits=(4,)))

    def scheme(self, parts: Parts) -> Scheme | None:
        scheme = self.schemes.find(parts)
        return scheme and replace(scheme, zeros=True)

    def matrix(self, parts: Parts, scheme: Scheme) -> Matrix:
        groups, width = parts.grid(scheme)[1], -(-parts.outputs // 8)
        words = parts.read(".qweight", ["I32"], parts.inputs, width).view(np.uint32)
        scales = parts.finite(".scales", parts.read(".scales", FLOATS, groups, parts.outputs))
        zeros = unpacked(parts.read(".qzeros", ["I32"], groups, width), 4).reshape(groups, width, 8)
        zeros = zeros[..., np.argsort(_OUTPUTS)].reshape(groups, -1)[:, : parts.outputs]
        return parts.matrix(scheme, _by_output(words)[: parts.outputs], transposed(scales), transposed(zeros))


def _by_output(words: np.ndarray) -> np.ndarray:
    """Two inputs' words exchange half of their codes, after which each byte holds both inputs of one output."""
    pairs, width = len(words) // 2, words.shape[1]
    first, second = words[: 2 * pairs : 2], words[1::2]
    values = np.empty((width, 8, pairs), np.uint8)
    for half, both in enumerate([first & _LOW | (second & _LOW) << 4, first >> 4 & _LOW | second & _HIGH]):
        values[:, _OUTPUTS[half::2]] = transposed(both.view(np.uint8)).reshape(width, 4, pairs)
    return values.reshape(-1, pairs)
