"""GGML's blocks become matrices with exactly the weights that the gguf package reads from them."""

import gguf
import numpy as np
import pytest

from paddlewheel.models.tensors.ggml import TYPES, from_blocks
from paddlewheel.ops.errors import SetupError
from paddlewheel.ops.matrix import alike, scaled, stacked


def random_blocks(name, outputs, inputs, seed=0):
    """Random bytes, less the blocks whose scales are not finite or make weights near overflow."""
    kind, draw = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = draw.integers(256, size=(3 * outputs * inputs // weights + 8, size), dtype=np.uint8)
    if name == "NVFP4":
        blocks[:, :4] &= 0x7F  # its scales have no sign
    with np.errstate(all="ignore"):
        fine = (np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(axis=1)
    return blocks[fine][: outputs * inputs // weights].reshape(outputs, -1)


@pytest.mark.parametrize("name", TYPES)
def test_every_weight_is_exact(name, monkeypatch):
    monkeypatch.setattr("paddlewheel.models.tensors.ggml._WEIGHTS_AT_ONCE", 10000)
    blocks = random_blocks(name, 100, 768)
    matrix = from_blocks(name, blocks)
    np.testing.assert_array_equal(matrix.dequantized(), gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))
    assert not any(np.shares_memory(array, blocks) for array in vars(matrix).values() if isinstance(array, np.ndarray))


@pytest.mark.parametrize("name", ["Q4_K", "Q5_1", "Q6_K", "IQ4_NL", "NVFP4"])
def test_rows_are_selected_stacked_and_scaled_with_all_their_parts(name):
    matrix = from_blocks(name, random_blocks(name, 6, 512))
    weights = matrix.dequantized()
    np.testing.assert_array_equal(stacked([matrix[4:], matrix[np.array([1, 0])]]).dequantized(), weights[[4, 5, 1, 0]])
    np.testing.assert_array_equal(scaled(matrix, 0.25).dequantized(), weights / 4)


def test_types_with_other_levels_or_scales_are_not_alike():
    names = ["Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "Q5_0", "Q5_K"]
    matrices = [from_blocks(name, random_blocks(name, 2, 256)) for name in names]
    assert [[alike(first, second) for second in matrices] for first in matrices] == np.eye(len(names)).tolist()


def test_another_type_is_refused_by_name():
    with pytest.raises(SetupError, match="Q8_K is not supported"):
        from_blocks("Q8_K", np.zeros((1, 292), np.uint8))
