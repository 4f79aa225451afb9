"""Opening a folder: what its configuration says, and what is refused before any weight is read."""

import json
import shutil

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from tests.checkpoints import END, VOCABULARY, tiny_checkpoint


def rewrite_config(folder, dropped=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in dropped}))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"model_type": "gpt2"}, 'model_type = "gpt2".*ernie4_5, .*qwen3_moe, .*t5'),
        ("llama", {"model_type": "..config"}, "model_type"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.*"dynamic".*llama3, yarn'),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.*no short_factor"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "no low_freq_factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"head_dim": 15}, "head_dim = 15"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act.*relu2"),
        ("llama", {"mlp_bias": True}, "mlp_bias = true"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads = 3.*divide"),
        ("llama", {"hidden_size": "64"}, 'hidden_size = "64".*whole number'),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps.*positive number"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("mistral", {"layer_types": ["linear_attention"] * 2}, "layer_types.*linear_attention"),
        ("granitemoe", {"num_experts_per_tok": 7}, "num_experts_per_tok = 7.*num_local_experts, which is 6"),
        ("granitemoe", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal = false"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "An encoder needs a modules.json"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3_text", {"model_type": "gemma3"}, "no text_config.*gemma3_text"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention = "all"'),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers = 3"),
        ("gemma4_text", {"per_layer_config": {"01": {"sliding_window": 3}}}, "sliding_window = 3"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_theta = 5.*full_attention"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor.*6 positive numbers"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func.*softmax.*sigmoid"),
        ("glm4_moe", {"n_group": 3}, "n_group = 3"),
        ("glm4_moe", {"topk_group": 1}, "topk_group = 1"),
        ("t5", {"dense_act_fn": "relu"}, "dense_act_fn.*relu"),
        ("t5", {"feed_forward_proj": "gelu"}, "feed_forward_proj.*gated-gelu"),
        ("t5", {"decoder_start_token_id": 272}, "decoder_start_token_id = 272"),
    ],
)
def test_a_config_that_cannot_be_run_right_is_refused_by_key_and_value(tmp_path, family, changes, words):
    rewrite_config(tiny_checkpoint(tmp_path, family), **changes)
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(tmp_path)


def test_a_missing_key_is_named(tmp_path):
    rewrite_config(tiny_checkpoint(tmp_path), dropped=["vocab_size"])
    with pytest.raises(SetupError, match=r"config\.json has no vocab_size"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", '{"model_type": "llama",}', "config.json cannot be read as JSON.*line 1"),
        ("generation_config.json", "[2]", "generation_config.json must hold a JSON object"),
        ("tokenizer.json", None, "(?s)has no tokenizer.json.*save_pretrained"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, file, content, words):
    path = tiny_checkpoint(tmp_path) / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(tmp_path)


def test_a_config_saved_with_a_byte_order_mark_is_read(tmp_path):
    file = tiny_checkpoint(tmp_path) / "config.json"
    file.write_text(file.read_text(), "utf-8-sig")
    assert Checkpoint.open(tmp_path).max_length == 512


def test_a_file_in_place_of_a_folder_is_explained(tmp_path):
    with pytest.raises(SetupError, match=r"is a file, and not a GGUF one. Name a GGUF file, or the folder"):
        Checkpoint.open(tiny_checkpoint(tmp_path) / "model.safetensors")


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(SetupError, match=r"model.revision is 'main'.*folder"):
        Checkpoint.open(tiny_checkpoint(tmp_path), "main")


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tiny_checkpoint(tmp_path / "my model")
    assert Checkpoint.open("~/my model").folder == folder.resolve()


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [(2, None, (2,)), ([9, 2], 5, (2, 5, 9)), (0, [7, 0], (0, 7)), (None, 4, (4,)), (None, None, ())],
)
def test_end_tokens_are_gathered_from_both_files(tmp_path, config, generation, expected):
    (tiny_checkpoint(tmp_path, eos_token_id=config) / "tokenizer_config.json").unlink()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation, "temperature": 0.6}))
    assert Checkpoint.open(tmp_path).end_tokens == expected


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize(
    ("config", "named", "expected"),
    [
        ({"eos_token_id": 9}, "<|end|>", (9, END)),
        ({"eos_token_id": None}, {"content": "<|end|>"}, (END,)),
        ({"eos_token_id": [9, END]}, "<|end|>", (END, 9)),
        ({"eos_token_id": 9}, "on", (9, VOCABULARY - 1)),
        ({"eos_token_id": 9, "vocab_size": VOCABULARY - 1}, "on", (9,)),
        ({"eos_token_id": 9}, "</s>", (9,)),
    ],
)
def test_the_tokenizers_end_token_follows_the_configs_if_the_model_has_it(tmp_path, file, config, named, expected):
    (tiny_checkpoint(tmp_path, **config) / "tokenizer_config.json").unlink()
    (tmp_path / file).write_text(json.dumps({"eos_token": named}))
    assert Checkpoint.open(tmp_path).end_tokens == expected


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (None, 512),
        ({"type": "linear", "factor": 2}, 1024),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 400}, 1600),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}, 512),
    ],
)
def test_rotary_scaling_lengthens_the_context(tmp_path, scaling, expected):
    assert Checkpoint.open(tiny_checkpoint(tmp_path, rope_scaling=scaling)).max_length == expected


def test_a_folder_keeps_its_fingerprint_when_it_is_copied_or_annotated(tmp_path):
    original = tiny_checkpoint(tmp_path / "original")
    copy = shutil.copytree(original, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "README.md").write_text("Notes.")
    assert Checkpoint.open(copy).fingerprint == Checkpoint.open(original).fingerprint


def test_the_fingerprint_notices_any_changed_weight_setting_or_template(tmp_path):
    weights = tiny_checkpoint(tmp_path, vocab_size=20_000) / "model.safetensors"
    seen = [Checkpoint.open(tmp_path).fingerprint]
    for offset in (100_003, 5_000_011, -1):
        content = bytearray(weights.read_bytes())
        content[offset] ^= 1
        weights.write_bytes(content)
        seen.append(Checkpoint.open(tmp_path).fingerprint)
    rewrite_config(tmp_path, rope_theta=5)
    seen.append(Checkpoint.open(tmp_path).fingerprint)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    seen.append(Checkpoint.open(tmp_path).fingerprint)
    assert len(set(seen)) == 6
