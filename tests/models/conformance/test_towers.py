"""Each published config with a vision tower describes, at full size, the tower that transformers builds."""

import re

import numpy as np
import pytest

from paddlewheel.models import families
from paddlewheel.models.config import Config
from paddlewheel.models.layers.loader import Loader
from paddlewheel.models.tensors.weights import Weights, unwrapped
from paddlewheel.models.vision.vision import TOWER_TENSORS, VisionSource
from tests.models.conformance.configs import NAMES, PUBLISHED, read
from tests.models.oracle import FLOAT32
from tests.runners import cpu_backend

SEEING = [name for name in NAMES if read(name).get("vision_config") and families.sees_images(read(name)["model_type"])]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not NAMES, reason="there are no published configs in ../shared/published"),
]


class Shapes(Weights):
    """Notes the shape in which each tensor is asked for, and has no files."""

    def __init__(self):
        super().__init__("no files", [], "")
        self.asked = {}

    def peek(self, tensor, dtypes, shape):
        self.asked[tensor] = tuple(shape)
        return np.broadcast_to(np.float32(0), shape)


class Nowhere(Loader):
    """Packs no matrix."""

    def fused(self, weights, biases=(), heads=None):
        return None


def described(name):
    """The copies have no tokenizer and no image processor, so those are transformers' defaults."""
    config = Config(read(name), name)
    tokens = {id: f"<{key}>" for key, id in config.items() if re.search("token_(id|index)$", key) and type(id) is int}
    return families.with_vision(families.describe(config), VisionSource(config, Config({}, ""), tokens, None))


def tensors_asked_for(decoder):
    weights = Shapes()
    decoder.vision.transformer.load(Nowhere(weights, cpu_backend(), FLOAT32), decoder.width, 1)
    return weights.asked


@pytest.mark.parametrize("name", SEEING)
def test_a_tower_has_the_tensors_heads_and_rotations_of_transformers(name):
    import torch
    from transformers import AutoConfig, AutoModel

    decoder, config = described(name), AutoConfig.from_pretrained(PUBLISHED / name)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    theirs = {unwrapped(f"model.{tensor}"): tuple(values.shape) for tensor, values in model.state_dict().items()}
    assert tensors_asked_for(decoder) == {
        tensor: it for tensor, it in theirs.items() if re.search(TOWER_TENSORS, tensor)
    }

    vision, tower = decoder.vision, getattr(model, "visual", None) or model.vision_tower
    assert vision.placeholder == config.image_token_id
    assert {vision.transformer.shape.head_dim} == {it.head_dim for it in tower.modules() if hasattr(it, "head_dim")}
    for rotary in (type(it)(it.config) for it in tower.modules() if hasattr(it, "inv_freq")):
        np.testing.assert_allclose(vision.transformer.rotary.frequencies, rotary.inv_freq, rtol=1e-6)
    if "qwen" in config.model_type:
        coordinates = torch.arange(3).reshape(3, 1, 1, 1).repeat(1, 1, 1, len(decoder.rotary.frequencies))
        axes = model.language_model.rotary_emb.recomposition_frequencies(coordinates)
        assert list(vision.axes) * 2 == axes.ravel().tolist()


def test_a_tower_reads_the_very_tensors_of_a_published_index():
    name = "google--medgemma-27b-it"
    stored = {
        unwrapped(tensor)
        for tensor in read(name, "model.safetensors.index.json")["weight_map"]
        if re.search(TOWER_TENSORS, tensor)
    }
    assert tensors_asked_for(described(name)).keys() == stored
