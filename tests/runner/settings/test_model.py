"""The `model` section and its presets."""

import subprocess
import sys
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from paddlewheel.models.checkpoints.presets import DRAFT_MODELS, PINNED_REVISIONS
from paddlewheel.ops import Precision, SetupError
from paddlewheel.runner.settings.model import ModelSettings
from tests.checkpoints import tiny_checkpoint

CONF = Path(__file__).parents[3] / "conf"


@pytest.fixture(scope="module")
def presets():
    with initialize_config_dir(str(CONF), version_base=None):
        return {file.stem: dict(compose(f"model/{file.stem}").model) for file in (CONF / "model").glob("*.yaml")}


@pytest.mark.slow
def test_every_preset_has_every_key_and_differs_from_the_defaults_only_in_its_path(presets):
    assert len({preset["path"] for preset in presets.values()}) == len(presets) >= 12
    for name, preset in presets.items():
        reranker = "qwen3" if name.startswith("qwen3-reranker") else None  # its files may not say so
        assert preset == ModelSettings(preset["path"], reranker=reranker).values()


@pytest.mark.slow
def test_every_draft_model_is_a_preset(presets):
    paths = {preset["path"] for preset in presets.values()}
    assert {draft for path in paths for draft in DRAFT_MODELS.get(path, ())} < paths
    smaller = [presets["smollm2-360m"]["path"], presets["smollm2-135m"]["path"]]
    assert DRAFT_MODELS[presets["smollm2-1.7b"]["path"]] == smaller


def test_another_path_inherits_no_revision_and_no_draft_model():
    assert "owner/other" not in PINNED_REVISIONS | DRAFT_MODELS


@pytest.mark.parametrize(
    ("key", "value"),
    [("path", ""), ("dtype", "float16"), ("quantization", "int3"), ("max_length", 0), ("moe_subbatch_rows", 0)],
)
def test_a_wrong_value_is_refused_by_its_key(key, value):
    with pytest.raises(SetupError, match=f"model.{key} is .*{value}"):
        ModelSettings(**{"path": "owner/model", key: value})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, Precision("bfloat16")),
        ({"dtype": "float32"}, Precision("float32")),
        ({"quantization": "int8"}, Precision("bfloat16", "int8")),
        ({"quantization": "int4", "dtype": "float32"}, Precision("float32", "int4")),
        ({"quantization": "fp8"}, Precision("bfloat16", "fp8")),
    ],
)
def test_the_precision_follows_dtype_and_quantization(tmp_path, keys, expected):
    settings = ModelSettings(str(tiny_checkpoint(tmp_path)), **keys)
    assert settings.precision() == expected


@pytest.mark.parametrize(
    ("family", "asked", "expected"), [("llama", None, 512), ("llama", 64, 64), ("t5", None, 2048), ("t5", 5000, 5000)]
)
def test_the_context_is_the_models_own_unless_it_is_set(tmp_path, family, asked, expected):
    settings = ModelSettings(str(tiny_checkpoint(tmp_path, family)), max_length=asked)
    assert settings.context_length(settings.open()) == expected


def test_a_context_beyond_the_rotary_positions_is_refused(tmp_path):
    settings = ModelSettings(str(tiny_checkpoint(tmp_path)), max_length=513)
    with pytest.raises(SetupError, match=r"model.max_length is 513.*made for 512"):
        settings.context_length(settings.open())


@pytest.mark.slow
def test_opening_a_folder_imports_nothing_slow(tmp_path):
    script = "import sys, paddlewheel.runner.settings.model as m; m.ModelSettings(sys.argv[1]).open()"
    script += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_checkpoint(tmp_path)], text=True).split()
    assert "paddlewheel.models.families.llama" in modules
    assert {"ml_dtypes", "huggingface_hub", "paddle", "torch"}.isdisjoint(modules)
