"""GGUF files on disk and on a stand-in hub: finding them, reading them, and refusing those that cannot be run."""

import shutil
from contextlib import suppress

import gguf
import huggingface_hub
import numpy as np
import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.gguf.files import _tagged
from paddlewheel.models.checkpoints.gguf.header import read_header
from paddlewheel.models.load import load_model
from paddlewheel.ops import Precision, SetupError
from tests.checkpoints import tiny_checkpoint
from tests.models.gguf import tools
from tests.models.gguf.tools import tiny_gguf
from tests.models.oracle import BACKENDS, FLOAT32, new_backend, our_answers
from tests.models.test_hub import COMMIT, NAME, downloaded, hub  # noqa: F401
from tests.runners import random_prompt

# Neighbours that share a product, and gate, up and down, all differ.
MIXED = {"attn_q": "Q4_0", "attn_k": "Q5_1", "attn_v": "F16", "gate": "Q4_0", "up": "Q8_0", "down": "Q5_0", "": "Q4_1"}


def answers(path, backend="cpu", precision=FLOAT32):
    forced = np.array([[5, 6]])
    return our_answers(Checkpoint.open(path), new_backend(backend), precision, [random_prompt(9)], forced).top_logprobs


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source", rms_norm_eps=1e-5, rope_theta=300.0)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_file_in_floats_gives_the_bits_of_its_original(source, tmp_path, quantization):
    file, precision = tiny_gguf(tmp_path / "blob", source), Precision("bfloat16", quantization)
    np.testing.assert_array_equal(answers(file, precision=precision), answers(source, precision=precision))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_types_may_differ_between_any_two_matrices(tmp_path, family, backend):
    folder = tools.with_distinct_weights(
        tiny_checkpoint(tmp_path / "source", family, rms_norm_eps=1e-5, rope_theta=300.0)
    )
    plain, mixed = tiny_gguf(tmp_path / "plain.gguf", folder), tiny_gguf(tmp_path / "mixed.gguf", folder, MIXED)
    floats = tools.dequantized(folder, plain, mixed, tmp_path / "floats")
    np.testing.assert_allclose(answers(mixed, backend), answers(floats, backend), rtol=0, atol=1e-4)
    assert np.abs(answers(mixed, backend) - answers(plain, backend)).max() > 0.01


def test_experts_stay_quantized_where_gate_and_up_differ(tmp_path):
    folder, sizes = tiny_checkpoint(tmp_path / "source", "mixtral", num_local_experts=8, intermediate_size=256), []
    for name, types in {"alike": {"": "Q8_0"}, "unlike": {"gate": "Q4_0", "": "Q8_0"}}.items():
        load_model(Checkpoint.open(tiny_gguf(tmp_path / name, folder, types)), backend := new_backend("cpu"), FLOAT32)
        sizes.append(backend.weight_bytes)
    assert sizes[1] < sizes[0]


def test_the_header_is_read_as_the_gguf_package_reads_it(source, tmp_path):
    file = tiny_gguf(tmp_path / "tiny.gguf", source, MIXED, {"nested": [["a"], ["b", "c"]], "flags": [True, False]})
    ours, theirs = read_header(file), gguf.GGUFReader(file)
    assert ours.metadata.pop("nested") == [["a"], ["b", "c"]]
    assert ours.metadata == {
        key: pytest.approx(field.contents()) for key, field in theirs.fields.items() if key[:4] not in ("GGUF", "nest")
    }
    assert {name: (it.type, it.shape, it.offset, it.rows * it.row_bytes) for name, it in ours.tensors.items()} == {
        it.name: (it.tensor_type.name, tuple(it.shape[::-1]), it.data_offset, it.n_bytes) for it in theirs.tensors
    }


def test_the_fingerprint_goes_by_the_bytes_and_not_the_name(source, tmp_path):
    file = tiny_gguf(tmp_path / "tiny.gguf", source)
    before = Checkpoint.open(file)
    assert Checkpoint.open(shutil.copy(file, tmp_path / "renamed")).fingerprint == before.fingerprint
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert Checkpoint.open(file).fingerprint != before.fingerprint
    with pytest.raises(SetupError, match="changed while it was in use"):
        before.check_unchanged()


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_names_a_split_model(source, tmp_path, small_first_shard):
    tiny_gguf(tmp_path / "split.gguf", source, split_max_tensors=8, small_first_shard=small_first_shard)
    first, *_, last = parts = sorted(tmp_path.glob("split-*"))
    np.testing.assert_array_equal(answers(last), answers(source))
    assert Checkpoint.open(first).fingerprint == Checkpoint.open(last).fingerprint
    with pytest.raises(SetupError, match=f"is one of {len(parts)} parts"):
        Checkpoint.open(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(parts[1], last)
    with pytest.raises(SetupError, match="do not belong together"):
        Checkpoint.open(first)
    last.unlink()
    with pytest.raises(SetupError, match=f"{last.name} is not among them"):
        Checkpoint.open(first)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metadata": {"general.architecture": "falcon"}}, 'general.architecture = "falcon".*one of: llama, '),
        ({"metadata": {"general.architecture": "clip"}}, r"a vision tower \(mmproj\)"),
        ({"metadata": {"general.type": "adapter"}}, "a LoRA adapter"),
        ({"metadata": {"llama.pooling_type": 3}}, "pooling_type = 3.*embedding model"),
        ({"metadata": {"llama.attention.causal": False}}, "attention.causal = false"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "rotates whole heads"),
        ({"metadata": {"llama.rope.scaling.type": "other"}}, 'rope.scaling.type = "other"'),
        ({"metadata": {"llama.block_count": None}}, "has no block_count"),
        ({"metadata": {"llama.block_count": 3}}, "lacks the tensor model.layers.2"),
        ({"metadata": {"llama.block_count": 1}}, "has the tensor blk.1|no use for"),
        ({"metadata": {"llama.feed_forward_length": 64}}, r"of shape \[96, 64\], where its metadata implies"),
        ({"metadata": {"prism.hadamard.version": 1}}, "not rotated"),
        ({"extra": {"blk.0.ffn_up.scale": np.ones(1, np.float32)}}, "has the tensor blk.0.ffn_up.scale"),
        ({"extra": {"blk.0.ffn_up.bias": np.ones(96, np.float32)}}, "no use for: model.layers.0.mlp.up_proj.bias"),
        ({"endianess": gguf.GGUFEndian.BIG}, "is big-endian"),
    ],
)
def test_a_file_that_cannot_be_run_right_is_refused_by_name(source, tmp_path, options, words):
    file = tiny_gguf(tmp_path / "tiny.gguf", source, **options)
    with pytest.raises(SetupError, match=words):
        load_model(Checkpoint.open(file), new_backend("cpu"), FLOAT32)


@pytest.mark.parametrize(("number", "words"), [(25, "output.weight as I16"), (200, "type number 200")])
def test_an_unsupported_type_is_refused_by_name(source, tmp_path, number, words):
    file = tiny_gguf(tmp_path / "tiny.gguf", source)
    data = bytearray(file.read_bytes())
    data[data.index(b"\0output.weight") + len(b"\0output.weight") + 4 + 2 * 8] = number  # after the two dimensions
    file.write_bytes(data)
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(file)


def test_a_file_that_is_cut_off_or_damaged_anywhere_gets_a_plain_error(source, tmp_path):
    whole, random = tiny_gguf(tmp_path / "tiny.gguf", source, {"": "Q4_0"}), np.random.default_rng(0)
    data, header = whole.read_bytes(), min(tensor.offset for tensor in read_header(whole).tensors.values())
    for number, end in enumerate([0, 4, 20, *random.integers(header, size=20), header, len(data) - 40]):
        (file := tmp_path / f"cut {number}").write_bytes(data[:end])
        with pytest.raises(SetupError, match=r"cut off|not a GGUF"):
            Checkpoint.open(file)
    for number, at in enumerate([*range(4, 420, 7), *range(header - 200, header, 5)]):
        (file := tmp_path / f"damaged {number}").write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        with suppress(SetupError):  # and no other exception. A few bytes do not matter
            Checkpoint.open(file)


def test_a_mistaken_path_is_explained(source, tmp_path):
    file = tiny_gguf(tmp_path / "tiny.gguf", source)
    with pytest.raises(SetupError, match=f"holds GGUF files. Name one, as in {file}"):
        Checkpoint.open(tmp_path)
    with pytest.raises(SetupError, match=r"There is no file owner/tiny\.gguf"):
        Checkpoint.open("owner/tiny.gguf")
    with pytest.raises(SetupError, match="is a file, which has none"):
        Checkpoint.open(file, "main")
    with pytest.raises(SetupError, match=r"vision tower \(mmproj\) is not supported"):
        Checkpoint.open(file).with_vision()
    with pytest.raises(SetupError, match=r"model\.reranker is set, but .* is a GGUF model"):
        Checkpoint.open(file).as_qwen3_reranker()


@pytest.fixture
def published(hub, source):  # noqa: F811
    """A repository as quantizers publish them. Only the files that a test may want are real."""
    shutil.rmtree(hub.folder)
    (hub.folder / "Q8_0").mkdir(parents=True)
    others = ("tiny-UD-Q4_K_M", "tiny-BF16", "mmproj-F16", "mmproj-Q4_K_M", "one-Q2_K", "two-Q2_K", "imatrix")
    for name in (".gitattributes", "README.md", *(f"{name}.gguf" for name in others)):
        (hub.folder / name).write_text(name)
    shutil.copy(source / "config.json", hub.folder)
    tiny_gguf(hub.folder / "tiny-Q4_K_M.gguf", source, {"": "Q4_0"})
    tiny_gguf(hub.folder / "tiny.f16.gguf", source, {"": "F16"})
    tiny_gguf(hub.folder / "Q8_0/tiny-Q8_0.gguf", source, {"": "Q8_0"}, split_max_tensors=12)
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("q4_k_m", ["tiny-Q4_K_M.gguf"]),
        ("tiny-Q4_K_M.gguf", ["tiny-Q4_K_M.gguf"]),
        ("F16", ["tiny.f16.gguf"]),
        ("Q8_0", ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_downloads_only_that_model_and_only_once(published, tag, files):
    ours = answers(f"{NAME}:{tag}")
    assert downloaded(published) == {".gitattributes", *files}
    np.testing.assert_array_equal(ours, answers(next(published.folder.rglob(files[0]))))
    published.requests.clear()
    assert Checkpoint.open(f"{NAME}:{tag}").fingerprint == Checkpoint.open(f"{NAME}:{tag}", COMMIT).fingerprint
    assert Checkpoint.open(f"hf.co/{NAME}:{tag}").source.commit == COMMIT
    assert published.requests == []


@pytest.mark.parametrize(
    ("tag", "meant", "others"),
    [
        ("Q4_K_M", "coder-q4_k_m.gguf", ["coder-q4_k_m-00001-of-00002.gguf", "coder-q4_k_m-00002-of-00002.gguf"]),
        ("Q4_0", "gemma-E2B_q4_0-it.gguf", ["gemma-E2B-it-mmproj.gguf"]),
        ("IQ4_XS", "story-IQ4_XS-imatrix.gguf", ["story.imatrix.gguf"]),
        ("Q8_0", "big-mtp-Q8_0.gguf", ["mtp-big-Q8_0.gguf", "big.MMPROJ-Q8_0.gguf"]),
        ("a-00002-of-00002.gguf", "F16/a-00002-of-00002.gguf", ["F16/a-00001-of-00002.gguf"]),
    ],
)
def test_a_tag_finds_its_model_however_the_publisher_names_files(tag, meant, others):
    assert _tagged(NAME, tag, [*others, meant]) == meant


def test_the_types_of_one_commit_have_fingerprints_of_their_own(published):
    assert len({Checkpoint.open(f"{NAME}:{tag}").fingerprint for tag in ("Q4_K_M", "F16", "Q8_0")}) == 3


def test_a_file_that_another_program_has_cached_opens_without_the_network(published, monkeypatch):
    file = huggingface_hub.hf_hub_download(NAME, "tiny-Q4_K_M.gguf", **published.options)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert list(map(str, Checkpoint.open(f"{NAME}:Q4_K_M").weight_files())) == [file]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{NAME}:Q6_K", "no model of the type Q6_K. It has: Q8_0/tiny-Q8_0-00001-of-00002.gguf, one-Q2_K.gguf, tiny"),
        (f"{NAME}:Q4", "no model of the type Q4"),
        (f"{NAME}:Q2_K", "could be one-Q2_K.gguf or two-Q2_K.gguf"),
        (NAME, f"holds GGUF files. Name one, as in {NAME}:Q4_K_M"),
        ("owner/other:Q4_K_M", "neither a folder nor a model on the hub"),
    ],
)
def test_a_name_that_is_not_that_of_one_model_downloads_none(published, name, words):
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(name)
    assert downloaded(published) <= {".gitattributes", "config.json"}
