"""Each published config is refused by name before any download, or means to us what it does to transformers."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from paddlewheel import LLM
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.load import load_model
from paddlewheel.models.tensors.formats.format import Scheme
from paddlewheel.models.tensors.formats.modelopt import ModelOpt
from paddlewheel.models.tensors.formats.mxfp4 import Mxfp4
from paddlewheel.models.tensors.weights import Weights
from paddlewheel.ops import SetupError
from paddlewheel.runner.settings.model import ModelSettings
from tests.checkpoints import END
from tests.models.conformance.configs import (
    EMBEDDERS,
    NAMES,
    PUBLISHED,
    arithmetic,
    narrowed,
    randomize,
    read,
    shrunk,
    without_weights,
)
from tests.models.conformance.descriptions import assert_described_alike
from tests.models.oracle import FLOAT32, assert_same_greedy_answers, our_answers, transformers_answers
from tests.runners import cpu_backend, random_prompt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not NAMES, reason="there are no published configs in ../shared/published"),
]

REFUSED = {
    "Alibaba-NLP--gte-Qwen2-7B-instruct": "is_causal = false",
    "MiniMaxAI--MiniMax-M2.5": 'model_type = "minimax_m2"',
    "Qwen--Qwen2-VL-AWQ": 'model_type = "qwen2_vl"',
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": 'model_type = "llama4"',
    "SpecForge--qwen3-8b-dflash": 'architectures = ["DFlashDraftModel"]',
    "deepseek-ai--DeepSeek-V3.2": 'model_type = "deepseek_v32"',
    "deepseek-ai--DeepSeek-V4-Flash": 'model_type = "deepseek_v4"',
    "jeevanchaps--Llama-3.1-8B-bnb": 'quant_method = "bitsandbytes"',
    "meta-llama--Llama-3.1-405B-Instruct-FP8": 'quant_method = "fbgemm_fp8"',
    "moonshotai--Kimi-K2-Instruct": 'model_type = "kimi_k2"',
    "openai-community--gpt2": 'model_type = "gpt2"',
    "zai-org--GLM-5-FP8": 'model_type = "glm_moe_dsa"',
}
# EAGLE-3 heads are in test_heads.py.
GENERATORS = [name for name in NAMES if name not in REFUSED | EMBEDDERS and not name.endswith("-eagle3")]
INDEXED = [name for name in GENERATORS if (PUBLISHED / name / "model.safetensors.index.json").exists()]
QUANTIZED = [name for name in GENERATORS if "quantization_config" in read(name) or name.endswith(("FP8", "NVFP4"))]
DISTINCT = list({arithmetic(shrunk(read(name))): name for name in GENERATORS}.values())
PROMPTS, STEPS = [random_prompt(3), random_prompt(29)], 3
PAST_LONGROPE = 4097  # a longer context changes nothing more, and its rotary table is slow to make


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return cache(lambda name: Checkpoint.open(without_weights(name, tmp_path_factory.mktemp("published"))))


@cache
def their_config(folder):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def without_storage(config):
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        return AutoModel.from_config(config, trust_remote_code=False)


def with_random_weights(name, folder, kind):
    """The config.json that transformers saves has its own spellings, so the published ones are put back."""
    config = shrunk(read(name))
    model = randomize(kind.from_config(their_config(without_weights(name, folder, config)), trust_remote_code=False))
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("name", REFUSED)
def test_a_config_that_we_cannot_run_is_refused_by_key_and_value_without_its_weights(opened, name):
    with pytest.raises(SetupError, match=re.escape(REFUSED[name])):
        opened(name)


def test_no_preset_names_a_checkpoint_that_is_refused():
    presets = (Path(__file__).parents[3] / "conf" / "model").glob("*.yaml")
    named = {yaml.safe_load(file.read_text())["path"].replace("/", "--") for file in presets}
    assert named & set(GENERATORS) and named.isdisjoint(REFUSED)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_config_is_described_at_full_size_as_transformers_builds_it(opened, name):
    checkpoint = opened(name)
    config = their_config(checkpoint.folder)
    text = config.get_text_config()
    assert_described_alike(checkpoint.architecture, without_storage(text))
    assert checkpoint.architecture.tied == config.tie_word_embeddings

    is_longrope = getattr(text, "rope_parameters", {}).get("rope_type") == "longrope"
    context = text.original_max_position_embeddings if is_longrope else text.max_position_embeddings
    assert ModelSettings(name).context_length(checkpoint) == context


@pytest.mark.parametrize("name", GENERATORS)
def test_an_answer_ends_where_transformers_ends_it_and_otherwise_only_at_an_end_token_of_the_files(opened, name):
    from transformers import GenerationConfig

    def ids(*configs):
        return {int(id) for it in configs for id in np.ravel(getattr(it, "eos_token_id", None) or [])}

    checkpoint = opened(name)
    config = their_config(checkpoint.folder)
    if (checkpoint.folder / "generation_config.json").exists():
        theirs = ids(GenerationConfig.from_pretrained(checkpoint.folder))
    else:
        theirs = ids(GenerationConfig.from_model_config(config))
    if "eos_token_id" not in json.dumps(read(name)):  # transformers' default is an id of some other vocabulary
        theirs -= ids(type(config)())
    assert theirs <= set(checkpoint.end_tokens) <= theirs | ids(config, config.get_text_config()) | {END}


@pytest.mark.parametrize("name", DISTINCT)
def test_a_shrunk_config_gives_the_answers_of_transformers(tmp_path, name):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    kind = AutoModelForImageTextToText if {"text_config", "vision_config"} & set(read(name)) else AutoModelForCausalLM
    with_random_weights(name, tmp_path, kind)
    expected, checkpoint = transformers_answers(tmp_path, PROMPTS, STEPS), Checkpoint.open(tmp_path)
    length = min(ModelSettings(name).context_length(checkpoint), PAST_LONGROPE)
    ours = our_answers(checkpoint, cpu_backend(), FLOAT32, PROMPTS, expected.tokens, length)
    assert_same_greedy_answers(ours, expected, 2e-4)


def test_an_encoder_is_described_at_full_size_as_transformers_builds_it(opened):
    checkpoint = opened("BAAI--bge-large-en-v1.5")
    ours, theirs = checkpoint.embedder.body, without_storage(their_config(checkpoint.folder))
    tables, layers = theirs.embeddings, theirs.encoder.layer
    assert (ours.vocab_size, ours.width) == tables.word_embeddings.weight.shape
    assert ours.max_length == tables.position_embeddings.num_embeddings
    assert (ours.token_types, ours.epsilon) == (tables.token_type_embeddings.num_embeddings, tables.LayerNorm.eps)
    sizes = [(layer.attention.self.num_attention_heads, layer.output.dense.in_features) for layer in layers]
    assert [(ours.heads, ours.inner)] * ours.layers == sizes


def test_a_decoder_that_embeds_is_described_at_full_size_as_transformers_builds_it(opened):
    checkpoint = opened("intfloat--e5-mistral-7b-instruct")
    assert_described_alike(checkpoint.embedder.body, without_storage(their_config(checkpoint.folder)))


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_shrunk_embedder_gives_the_vector_of_transformers(tmp_path, name):
    import torch
    from transformers import AutoModel

    model, ids = with_random_weights(name, tmp_path, AutoModel).float(), PROMPTS[-1]
    expected = model(torch.tensor([ids])).last_hidden_state[0, 0 if EMBEDDERS[name] == "cls" else -1].detach()
    llm = LLM(str(tmp_path), device="cpu", threads=1, dtype="float32", max_length=64)
    [line] = llm.generate([{"prompt_token_ids": ids}])
    np.testing.assert_allclose(line["embedding"], expected, atol=2e-5)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_config_names_its_format(opened, name):
    settings, format = read(name).get("quantization_config"), opened(name).source.format
    if name.startswith("nvidia--"):  # some declare it only in hf_quant_config.json
        assert isinstance(format, ModelOpt)
    elif settings["quant_method"] == "mxfp4":
        assert isinstance(format, Mxfp4)
    else:
        outputs, inputs = settings["weight_block_size"]
        assert format.usual == Scheme("fp8", group=inputs, rows=outputs)


@pytest.mark.parametrize("name", INDEXED)
def test_every_tensor_of_a_published_index_is_read_or_belongs_to_the_vision_tower(tmp_path, monkeypatch, name):
    """An index has no shapes, so each tensor is stored as one number, and read as zeros of any shape."""
    index, asked = read(name, "model.safetensors.index.json"), set()

    def peek(weights, tensor, dtypes, shape):
        weights.describe(tensor)  # refuses one that the index lacks
        asked.add(tensor)
        return np.zeros(shape, np.uint8 if tensor.endswith(("_blocks", "_scales")) else np.float32)

    monkeypatch.setattr(Weights, "peek", peek)
    without_weights(name, tmp_path, narrowed(read(name)))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    places = index["weight_map"]
    for shard in set(places.values()):
        save_file({tensor: np.zeros(1, np.float32) for tensor in places if places[tensor] == shard}, tmp_path / shard)
    load_model(Checkpoint.open(tmp_path), cpu_backend(), FLOAT32, 16)
    assert len(asked) == sum(not tensor.startswith(("vision_tower.", "multi_modal_projector.")) for tensor in places)
