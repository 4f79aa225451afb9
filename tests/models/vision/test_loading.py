"""A vision tower is fetched, fingerprinted and loaded only for images, and works with the model's other settings."""

import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddlewheel.models.checkpoints import hub
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.folder import FolderSource
from paddlewheel.models.load import load_model
from paddlewheel.models.vision import tower
from paddlewheel.ops import Batch, Capacity, Precision, SetupError, Span
from paddlewheel.ops.devices import open_device
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.embedders import embedder
from tests.models.vision.oracle import our_answers, our_requests
from tests.runners import cpu_backend, make_runner
from tests.towers import VISION_FAMILIES, image_text, picture, tiny_vision_checkpoint

KINDS = ["idefics3", "qwen3_vl", "qwen2_5_vl", "paddleocr_vl", "gemma3", "gemma4"]  # one for each kind of tower
TOWER = r"vis|connector|projector|mlp_AR"


def answers(folder, family, backend=None, sizes=((70, 40), (30, 50)), **settings):
    """The top log-probabilities after each of some images."""
    rows = [(f"See {image_text(family)}.", [picture(*size, seed=sum(size))]) for size in sizes]
    runner = make_runner(folder, backend, sees_images=True, max_length=128, **settings)
    return our_answers(runner, our_requests(folder, rows, steps=1)).top_logprobs


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def with_the_tower_apart(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: "tower.safetensors" if re.search(TOWER, name) else "text.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: values for name, values in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_text_needs_none_of_the_towers_files_and_has_the_same_bits_beside_it(tmp_path, family):
    folder = with_the_tower_apart(tiny_vision_checkpoint(tmp_path, family))
    requests = our_requests(folder, [("A question that is longer than a window?", [])], steps=2)
    beside = our_answers(make_runner(folder, sees_images=True, max_length=64), requests)
    (folder / "tower.safetensors").unlink(), (folder / "preprocessor_config.json").unlink()
    change(folder / "config.json", vision_config={"hidden_size": "nonsense"})
    alone = our_answers(make_runner(folder, max_length=64), requests)
    np.testing.assert_array_equal(beside.top_logprobs, alone.top_logprobs)


def test_the_towers_files_are_downloaded_only_for_images(tmp_path, monkeypatch):
    folder, fetched = with_the_tower_apart(tiny_vision_checkpoint(tmp_path)), set()
    monkeypatch.setattr(hub, "fetch", lambda name, revision, files: fetched.update(files))
    checkpoint = Checkpoint(FolderSource("owner/model", folder, "commit"))
    checkpoint.weight_files()
    assert fetched == {"text.safetensors"}
    checkpoint.with_vision().weight_files()
    assert fetched >= {"tower.safetensors", "preprocessor_config.json", "processor_config.json"}


@pytest.mark.parametrize("file", ["tower.safetensors", "preprocessor_config.json"])
def test_only_a_fingerprint_for_images_covers_the_tower_and_the_processor(tmp_path, file):
    def fingerprints():
        checkpoint = Checkpoint.open(tmp_path)
        return checkpoint.fingerprint, checkpoint.with_vision().fingerprint

    with_the_tower_apart(tiny_vision_checkpoint(tmp_path))
    (text, images), opened = fingerprints(), Checkpoint.open(tmp_path).with_vision()
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes() + b" ")
    assert [now == then for now, then in zip(fingerprints(), (text, images), strict=True)] == [True, False]
    with pytest.raises(SetupError, match="changed"):
        opened.check_unchanged()


def test_the_image_processor_that_transformers_5_nests_in_processor_config_comes_first(tmp_path):
    folder = tiny_vision_checkpoint(tmp_path, "qwen3_vl")
    nested = json.loads((folder / "preprocessor_config.json").read_text()) | {"max_pixels": 7 * 144}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    assert Checkpoint.open(folder).with_vision().vision.most_tokens == 7


@pytest.mark.parametrize("family", KINDS)
def test_vision_can_be_sent_to_another_process(tmp_path, family):
    vision = Checkpoint.open(tiny_vision_checkpoint(tmp_path, family)).with_vision().vision
    assert pickle.loads(pickle.dumps(vision)).cut(picture(50, 20)) == vision.cut(picture(50, 20))


def test_a_model_that_cannot_see_is_refused_with_the_cause(tmp_path):
    unsupported = tiny_vision_checkpoint(tmp_path / "unified", "gemma4")
    change(unsupported / "config.json", model_type="gemma4_unified")
    unprocessed = tiny_vision_checkpoint(tmp_path / "bare")
    (unprocessed / "preprocessor_config.json").unlink()
    causes = {
        tiny_checkpoint(tmp_path / "text"): "has no vision tower.*idefics3, paddleocr_vl",
        embedder(tmp_path / "embedder"): "is an embedding model",
        unsupported: "gemma4_unified, whose vision tower is not supported",
        unprocessed: "has no preprocessor_config.json",
    }
    for folder, cause in causes.items():
        with pytest.raises(SetupError, match=cause):
            Checkpoint.open(folder).with_vision()


@pytest.mark.parametrize(
    ("family", "part", "key", "value"),
    [
        ("idefics3", "processor", "do_resize", False),
        ("idefics3", "processor", "resample", 9),
        ("idefics3", "processor", "image_std", [1, 0, 1]),
        ("idefics3", "processor", "max_image_size", {"longest_edge": 48}),
        ("idefics3", "tower", "hidden_act", "quick_gelu"),
        ("qwen3_vl", "processor", "patch_size", 14),
        ("qwen3_vl", "tower", "deepstack_visual_indexes", [1, 7]),
        ("qwen3_5", "tower", "in_channels", 4),
        ("gemma3", "processor", "do_pan_and_scan", True),
        ("gemma4", "tower", "position_embedding_size", 100),
    ],
)
def test_a_setting_that_we_would_not_follow_is_refused_by_name(tmp_path, family, part, key, value):
    with pytest.raises(SetupError, match=re.escape(f"{key} = {json.dumps(value)}")):
        Checkpoint.open(tiny_vision_checkpoint(tmp_path, family, **{part: {key: value}})).with_vision()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_a_tile_has_the_same_bits_however_the_towers_steps_are_cut(tmp_path, monkeypatch, family):
    folder, sizes = tiny_vision_checkpoint(tmp_path, family), [(70, 40), (40, 70), (20, 20), (69, 41), (90, 90)]
    together = answers(folder, family, sizes=sizes)
    np.testing.assert_array_equal(answers(folder, family, sizes=sizes, max_batch_size=1), together)
    monkeypatch.setattr(tower, "_STEP_TILES", 2), monkeypatch.setattr(tower, "_STEP_TOKENS", 5)
    np.testing.assert_array_equal(answers(folder, family, sizes=sizes), together)


@pytest.mark.slow
def test_a_device_that_pads_its_steps_gives_the_same_answers(tmp_path):
    from paddlewheel.ops.portable import PortableBackend
    from paddlewheel.ops.portable.buckets import Buckets

    folder, padding = tiny_vision_checkpoint(tmp_path, "qwen2_5_vl"), Buckets(tokens=[80], sequences=[8], blocks=[8])
    padded = answers(folder, "qwen2_5_vl", PortableBackend(threads=1, buckets=padding), dtype="float32")
    np.testing.assert_allclose(padded, answers(folder, "qwen2_5_vl", dtype="float32"), atol=2e-4)


def test_a_limit_that_would_crowd_an_accelerator_is_refused_with_one_that_fits(tmp_path):
    folder = tiny_vision_checkpoint(tmp_path, "qwen3_vl", max_position_embeddings=16_384)
    backend = cpu_backend()
    backend.info, backend.free_memory = replace(backend.info, on_host=False), lambda: 64 << 20

    def allocate(image_tokens):
        checkpoint = Checkpoint.open(folder).with_vision(image_tokens)
        load_model(checkpoint, backend, Precision()).tower.allocate(2 * image_tokens)

    with pytest.raises(SetupError, match="An image of 16,384 tokens needs about") as refusal:
        allocate(16_384)
    advised = int(re.search(r"model.image_tokens to (\d+)", str(refusal.value))[1])
    assert advised > 1024
    allocate(advised)


@pytest.mark.parametrize("family", KINDS)
def test_a_tower_in_fewer_bits_stays_close_and_takes_int8_for_int4(tmp_path, family):
    """Only the tower's rows are compared, as a tiny decoder magnifies its own rounding."""
    checkpoint = Checkpoint.open(tiny_vision_checkpoint(tmp_path, family)).with_vision()
    tile = checkpoint.vision.cut(picture(70, 40))[0][0]

    def rows(precision):
        backend, slots = cpu_backend(), np.arange(1, tile.tokens + 1)
        seeing, batch = load_model(checkpoint, backend, precision).tower, Batch(Capacity(80, 1, 1, 80, 16, 1))
        seeing.allocate(100), seeing.encode([(tile, slots)])
        step = backend.capture(batch, lambda: seeing.splice(None, batch))
        batch.fill([Span([0] * len(slots), 0, len(slots), [0] * 5, gather_slots=slots.tolist())])
        return backend.get(step())

    exact, halved, int8 = map(rows, (Precision("float32"), Precision(), Precision(quantization="int8")))
    errors = [np.linalg.norm(it - exact) / np.linalg.norm(exact) for it in (halved, int8)]
    assert 0 < errors[0] < errors[1] < 0.1
    np.testing.assert_array_equal(rows(Precision(quantization="int4", cache="int8")), int8)


@pytest.mark.parametrize("family", KINDS)
def test_an_adapter_on_the_tower_gives_the_answers_of_merged_weights(tmp_path, family):
    folder, merged = (tiny_vision_checkpoint(tmp_path / name, family) for name in ("base", "merged"))
    targets = r"(vis.*(_proj|fc\d|qkv|attn\.proj|\.linear|mlp\.\d)|projection(\.proj)?|linear_\d)$"
    adapter = tiny_adapter(tmp_path / "adapter", folder, targets=rf"^(?=.*({TOWER})).*{targets}")
    tensors, pairs = load_file(merged / "model.safetensors"), load_file(f"{adapter}/adapter_model.safetensors")
    for name in filter(re.compile("lora_A").search, pairs):
        tensors[name.removeprefix("base_model.model.").replace(".lora_A", "")] += (
            pairs[name.replace("lora_A", "lora_B")] @ pairs[name]
        )
    save_file(tensors, merged / "model.safetensors")
    base, adapted = (answers(folder, family, dtype="float32", adapter=it) for it in (None, adapter))
    np.testing.assert_allclose(adapted, answers(merged, family, dtype="float32"), atol=2e-4)
    assert np.abs(adapted - base).max() > 0.02


def test_adapters_that_share_a_job_may_not_change_its_tower(tmp_path):
    folder = tiny_vision_checkpoint(tmp_path / "base")
    named = {"a": tiny_adapter(tmp_path / "adapter", folder, targets="q_proj$")}
    with pytest.raises(SetupError, match=r"changes model\.vision_model\..*Give it as model\.adapter"):
        make_runner(folder, sees_images=True, adapters=named)
    make_runner(folder, adapters=named)  # for text, the tower never runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "quantization"),
    [("idefics3", 2, "int8"), ("qwen3_vl", 2, None), ("qwen2_5_vl", 3, None), ("gemma4", 2, None)],
)
def test_several_ranks_give_one_devices_bits(tmp_path, family, ranks, quantization):
    folder = tiny_vision_checkpoint(tmp_path, family)
    shared = answers(folder, family, open_device("cpu", parallel=ranks), quantization=quantization)
    np.testing.assert_array_equal(shared, answers(folder, family, quantization=quantization))
