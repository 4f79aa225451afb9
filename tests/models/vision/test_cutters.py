"""Images are resized and cut to the very pixels and text that transformers' Pillow processors give."""

import random

import numpy as np
import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from tests.models.vision.oracle import processor
from tests.towers import PLACEHOLDER, picture, tiny_vision_checkpoint

CUTTERS = ["idefics3", "qwen3_vl", "paddleocr_vl", "gemma3", "gemma4"]
_draw = random.Random(0)
SIZES = [(1, 1), (3, 150), (190, 1), (38, 38), (39, 38), (114, 76), (18, 30), (30, 18), (48, 48)]
SIZES += [(_draw.randint(2, 300), _draw.randint(2, 300)) for _ in range(30)]
EXTREMES = [(1, 3000), (3000, 1), (2, 999)]


def vision_of(folder, family, image_tokens=None, **changes):
    return Checkpoint.open(tiny_vision_checkpoint(folder, family, **changes)).with_vision(image_tokens).vision


def their_patches(family, inputs, tile, number, side):
    """A tile's patches as [rows, columns, side × side × 3], from the layout that the family's processor gives."""
    values = inputs["pixel_values"]
    if family in ("idefics3", "gemma3"):
        image = values.reshape(-1, *values.shape[-3:])[number]
        count = image.shape[-1] // side
        image = image[:, : count * side, : count * side].reshape(3, count, side, count, side)
        return image.transpose(1, 3, 2, 4, 0).reshape(count, count, -1)
    rows, columns = (2 * count for count in tile.grid)
    if family == "gemma4":
        assert inputs["image_position_ids"][0].max(axis=0).tolist() == [columns - 1, rows - 1]
        return 2 * values[0, : rows * columns].reshape(rows, columns, -1) - 1
    assert inputs["image_grid_thw"].tolist() == [[1, rows, columns]]
    values = values.reshape(rows * columns, 3, -1, side, side)[:, :, 0].transpose(0, 2, 3, 1)
    if family == "qwen3_vl":
        values = values.reshape(*tile.grid, 2, 2, -1).swapaxes(1, 2)
    return values.reshape(rows, columns, -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stored", "image_tokens", "theirs"),
    [
        *((family, {}, None, {}) for family in CUTTERS),
        ("idefics3", {"do_image_splitting": False, "resample": 3, "do_normalize": False}, None, {}),
        ("idefics3", {"size": {"longest_edge": 90}, "image_mean": [0.1, 0.2, 0.7], "image_std": 0.3}, None, {}),
        ("idefics3", {}, 17, {"size": {"longest_edge": 38}}),
        ("qwen3_vl", {}, 200, {"max_pixels": 200 * 144}),
        ("gemma4", {}, 279, {"max_soft_tokens": 140}),
    ],
)
def test_tiles_and_their_text_are_those_of_transformers(tmp_path, family, stored, image_tokens, theirs):
    vision, prepare = vision_of(tmp_path, family, image_tokens, processor=stored), processor(tmp_path, **theirs)
    patches = vision.transformer.patches
    for size in SIZES:
        image = picture(*size)
        inputs = prepare(text=[vision.marker], images=[[image]], padding=False, return_tensors="np")
        expected = inputs["input_ids"][0].tolist()
        tiles, text = vision.cut(image)
        if len(tiles) == 1 and expected.count(PLACEHOLDER) > vision.most_tokens:  # transformers breaks its own limit
            continue
        assert prepare.tokenizer.encode(text) == expected, size
        for number, tile in enumerate(tiles):
            rows, columns, _ = patches.arrangement(tile.grid).coordinates.T
            found = their_patches(family, inputs, tile, number, patches.side)[rows, columns]
            np.testing.assert_allclose(patches.pixels(tile), found, atol=1e-6, rtol=1e-6, err_msg=str(size))


@pytest.mark.parametrize(
    ("family", "limit"),
    [("idefics3", 9), ("idefics3", 45), ("idefics3", 70), ("qwen3_vl", 1), ("paddleocr_vl", 5), ("gemma4", 139)],
)
def test_no_image_of_any_shape_has_more_tokens_than_the_limit_and_some_come_close(tmp_path, family, limit):
    vision, counts = vision_of(tmp_path, family, limit), []
    for size in SIZES + EXTREMES:
        tiles, _ = vision.cut(picture(*size))
        assert all(0 < tile.tokens <= vision.most_tokens for tile in tiles)
        counts.append(sum(tile.tokens for tile in tiles))
    assert limit / 2 < max(counts) <= limit


@pytest.mark.parametrize(("family", "least"), [("idefics3", 9), ("gemma3", 16), ("gemma4", 70)])
def test_a_limit_below_what_the_model_needs_is_refused(tmp_path, family, least):
    with pytest.raises(SetupError, match=f"model.image_tokens is {least - 1}, but this model needs {least}"):
        vision_of(tmp_path, family, least - 1)


@pytest.mark.parametrize("family", CUTTERS)
@pytest.mark.parametrize("points", [(612, 792), (842, 595)])
def test_a_page_is_rendered_with_about_the_pixels_that_the_tower_takes(tmp_path, family, points):
    vision = vision_of(tmp_path, family)
    width, height = (round(length * vision.page_dpi(*points) / 72) for length in points)
    tiles, _ = vision.cut(picture(width, height))
    seen = sum(tile.pixels.size // 3 for tile in tiles[:-1] or tiles)
    assert 2 / 3 < width * height / seen < 3 / 2


def test_a_tile_is_known_by_each_pixel_and_by_its_shape(tmp_path):
    vision, image = vision_of(tmp_path, "qwen3_vl"), picture(48, 36)
    changed, red = image.copy(), picture(1, 1).point(lambda _: 200)
    changed.putpixel((47, 35), tuple(value ^ 1 for value in image.getpixel((47, 35))))
    images = [image, image.copy(), changed, red.resize((48, 36)), red.resize((36, 48))]
    first, same, *others = (vision.cut(it)[0][0] for it in images)
    assert first == same and len({first, *others}) == 4
