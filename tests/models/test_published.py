"""Checkpoints that hold more than the text model, and the caches that each kind of layer asks for."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddlewheel.models.checkpoints import hub
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.folder import FolderSource
from paddlewheel.models.load import load_model
from paddlewheel.models.model import CacheGroups
from paddlewheel.ops import SetupError
from paddlewheel.ops.cpu import CpuBackend
from tests.checkpoints import END, tiny_checkpoint
from tests.models.oracle import FLOAT32, our_answers

PROMPTS, FORCED = [list(range(3, 40))], np.full((1, 2), 9)
UNREADABLE = np.zeros(3, np.int64)


def answers(checkpoint):
    return [field.tobytes() for field in our_answers(checkpoint, CpuBackend(threads=1), FLOAT32, PROMPTS, FORCED)]


def reshard(folder, tensors, elsewhere):
    """The index also lists tensors in a shard that is not there."""
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "here.safetensors")
    places = dict.fromkeys(tensors, "here.safetensors") | dict.fromkeys(elsewhere, "absent.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def wrap(folder, **outer):
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text} | outer
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "body", "head", "others"),
    [
        ("gemma3_text", "language_model.model.", "language_model.", ["vision_tower.a", "multi_modal_projector.a"]),
        ("gemma3_text", "model.language_model.", "", ["model.vision_tower.a", "model.multi_modal_projector.a"]),
        ("gemma4_text", "model.language_model.", "", ["model.audio_tower.a", "model.embed_vision.a"]),
        ("qwen3_5_text", "model.language_model.", "", ["model.visual.a", "mtp.layers.0.a"]),
        ("qwen3_5_moe_text", "model.language_model.", "", ["mtp.fc.weight", "model.visual.a"]),
    ],
)
def test_only_the_text_model_of_a_multimodal_checkpoint_is_fetched_and_read(
    tmp_path, monkeypatch, family, body, head, others
):
    expected = answers(Checkpoint.open(tiny_checkpoint(tmp_path, family)))
    tensors = {
        body + name.removeprefix("model.") if name.startswith("model.") else head + name: values
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    reshard(tmp_path, tensors | {others[0]: UNREADABLE}, others[1:])
    wrap(tmp_path)
    fetched = []
    monkeypatch.setattr(hub, "fetch", lambda name, revision, files: fetched.extend(files))
    assert answers(Checkpoint(FolderSource("owner/model", tmp_path, "commit"))) == expected
    assert fetched == ["here.safetensors"]


def test_end_tokens_and_quantization_count_at_both_levels(tmp_path):
    wrap(tiny_checkpoint(tmp_path, "gemma3_text", eos_token_id=7), eos_token_id=[END, 9])
    assert Checkpoint.open(tmp_path).end_tokens == (END, 7, 9)
    wrap(tiny_checkpoint(tmp_path, "gemma3_text", quantization_config={"quant_method": "hqq"}))
    with pytest.raises(SetupError, match=r"text_config.*hqq"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_layers_that_predict_further_tokens_are_skipped_but_no_others(tmp_path, family):
    expected = answers(Checkpoint.open(tiny_checkpoint(tmp_path, family, num_nextn_predict_layers=1)))
    tensors = load_file(tmp_path / "model.safetensors")
    reshard(tmp_path, tensors | {"model.layers.2.enorm.weight": UNREADABLE}, ["model.layers.2.eh_proj.weight"])
    assert answers(Checkpoint.open(tmp_path)) == expected
    save_file(tensors | {"model.layers.20.enorm.weight": UNREADABLE}, tmp_path / "here.safetensors")
    with pytest.raises(SetupError, match=r"no use for: model\.layers\.20"):
        answers(Checkpoint.open(tmp_path))


def test_keys_and_values_stored_for_layers_that_share_a_cache_are_left_unread(tmp_path):
    expected = answers(Checkpoint.open(tiny_checkpoint(tmp_path, "gemma4_text")))
    spare = {f"model.layers.2.self_attn.{name}.weight": UNREADABLE for name in ("k_proj", "v_proj", "k_norm")}
    reshard(tmp_path, load_file(tmp_path / "model.safetensors") | spare, [])
    assert answers(Checkpoint.open(tmp_path)) == expected


def test_gemmas_context_already_counts_its_rotary_scaling(tmp_path):
    tiny_checkpoint(tmp_path, "gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8})
    assert Checkpoint.open(tmp_path).max_length == 512


LAYER = 2 * 2 * 16 * 4  # keys and values, of two heads of 16 floats


@pytest.mark.parametrize(
    ("family", "context", "expected"),
    [
        ("llama", 64, CacheGroups(2 * LAYER)),
        ("mistral", 64, CacheGroups(0, 2 * LAYER, 24)),
        ("mistral", 24, CacheGroups(2 * LAYER)),
        ("gemma3_text", 64, CacheGroups(LAYER, 2 * LAYER, 24)),
        ("gemma4_text", 64, CacheGroups(2 * 32 * 4, LAYER, 24)),
        ("qwen3_5_text", 64, CacheGroups(2 * LAYER, recurrent=2 * 4 * (4 * 16 * 16 + 3 * 128))),
        ("deepseek_v3", 64, CacheGroups(2 * (32 + 16) * 4)),
        ("t5", 64, CacheGroups(2 * 2 * 3 * 16 * 4)),
    ],
)
def test_a_model_counts_the_bytes_of_each_kind_of_cache(tmp_path, family, context, expected):
    model = load_model(Checkpoint.open(tiny_checkpoint(tmp_path, family)), CpuBackend(threads=1), FLOAT32, context)
    assert model.cache_groups == expected
    assert model.cache_groups.bytes_per_token == expected.paged + expected.windowed


def test_a_window_gives_the_same_bits_through_its_own_block_table_and_through_the_full_one(tmp_path):
    class FullTables(CpuBackend):
        def new_cache(self, *sizes, windowed, latent):
            return super().new_cache(*sizes, latent=latent)

    checkpoint = Checkpoint.open(tiny_checkpoint(tmp_path, "mistral"))
    ours = our_answers(checkpoint, FullTables(threads=1), FLOAT32, PROMPTS, FORCED)
    assert [field.tobytes() for field in ours] == answers(checkpoint)


def test_one_set_of_rotary_settings_scales_only_the_full_layers_of_olmo_3(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 900}
    yarn = plain | {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 64}

    def answers_with(settings):
        return answers(Checkpoint.open(tiny_checkpoint(tmp_path, "olmo3", rope_parameters=settings)))

    expected = answers_with({"full_attention": yarn, "sliding_attention": plain})
    assert answers_with(yarn) == expected != answers_with({"full_attention": yarn, "sliding_attention": yarn})
