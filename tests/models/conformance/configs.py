"""The published configs beside the checkout, and tiny checkpoints that keep all of their keys but the sizes."""

import json
import shutil

from tests.checkpoints import END, PAD, PUBLISHED, START, write_tokenizer

NAMES = sorted(file.parent.name for file in PUBLISHED.glob("*/config.json"))
# Their repositories have sentence-transformers' files, which were not copied. Each with its pooling.
EMBEDDERS = {"BAAI--bge-large-en-v1.5": "cls", "intfloat--e5-mistral-7b-instruct": "lasttoken"}
VOCABULARY = 272

_SIZES = {
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 24,
    "mamba_num_heads": 16,
    "mamba_head_dim": 8,
    "ssm_state_size": 16,
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "draft_vocab_size": 200,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "sliding_window": 9,
    "max_window_layers": 1,
}
_TOWER = dict.fromkeys(("depth", "num_hidden_layers"), 1)
_TOWER |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2)
_TOWER |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "output_proj_dims"), 16)
_TOWER |= dict.fromkeys(("head_dim", "global_head_dim", "position_embedding_size"), 8)
_TOKENS = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
_NO_ARITHMETIC = ("_name_or_path", "transformers_version", "initializer_range", "use_cache", "dtype", "torch_dtype")


def read(name, file="config.json"):
    values = json.loads((PUBLISHED / name / file).read_text())
    is_mislabelled = values.get("model_type") == "ministral3" and "text_config" in values  # by whoever copied it
    return values | {"model_type": "mistral3"} if is_mislabelled else values


def without_weights(name, folder, config=None):
    """The files that are fetched before any weight, with a byte-level tokenizer. `config` replaces the real one."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config or read(name)))
    for file in () if config else ("generation_config.json", "hf_quant_config.json"):
        if (PUBLISHED / name / file).exists():
            shutil.copyfile(PUBLISHED / name / file, folder / file)
    if name in EMBEDDERS:
        _write_modules(folder, EMBEDDERS[name], (config or read(name))["hidden_size"])
    return folder


def narrowed(config):
    """With narrow layers, but as many layers and experts. Heads keep their size, and so their rotary frequencies."""
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    return _at_each_level(config, lambda text: _resized(text) | {key: text[key] for key in counts if key in text})


def shrunk(config):
    """Also with few experts, only the layers that show each kind, and in floats."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    return _at_each_level(config, lambda text: _shallow(_resized(text)))


def arithmetic(config):
    """A text that is the same for configs that differ only in how they were saved."""
    kept = {key: value for key, value in config.items() if key not in _NO_ARITHMETIC}
    return json.dumps({key: arithmetic(it) if isinstance(it, dict) else it for key, it in kept.items()}, sort_keys=True)


def randomize(model):
    """As transformers initializes them, norms and biases change nothing, and attention is flat."""
    import torch

    torch.manual_seed(0)
    stored = {name: values for name, values in model.named_buffers() if name.endswith(("scalar", "correction_bias"))}
    for name, values in (dict(model.named_parameters()) | stored).items():
        if "norm" in name.lower() or "scal" in name:
            values.data += 0.2 * torch.randn_like(values)
        elif values.ndim > 1:
            values.data.normal_(0, values.shape[-1] ** -0.5)
        else:
            values.data.normal_(-2 * name.endswith("A_log"), 0.1)
    for module in model.modules():  # Gemma 4 leaves it to the norms to scale scores, which would magnify rounding
        if getattr(module, "scaling", None) == 1:
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model.eval()


def _at_each_level(config, change):
    towers = {key: _replaced(config[key], _TOWER) for key in ("vision_config", "audio_config") if config.get(key)}
    if "text_config" not in config:
        return change(config) | towers
    return _replaced(config, _TOKENS) | towers | {"text_config": change(config["text_config"])}


def _replaced(config, values):
    """An absent key stays absent, and a null or a size of 0 stays so."""
    return config | {key: value for key, value in values.items() if config.get(key)}


def _resized(config):
    heads = config.get("num_attention_heads")
    grouped = {"num_key_value_heads": 4 if config.get("num_key_value_heads") == heads else 2}
    sizes = _SIZES | _TOKENS | grouped | {"num_attention_heads": 4, "num_global_key_value_heads": 1}
    implies_head_dim = heads and config.keys().isdisjoint(("head_dim", "v_head_dim"))
    sizes["hidden_size"] = 4 * (config["hidden_size"] // heads) if implies_head_dim else 64
    return _replaced(config, sizes) | {"vocab_size": VOCABULARY}


def _shallow(config):
    kinds = config.get("layer_types")
    period = kinds.index("full_attention") + 1 if kinds else 6 if config["model_type"] == "gemma3_text" else 1
    if pattern := config.get("hybrid_override_pattern", "")[:7]:
        return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    period = max(period, config.get("full_attention_interval", 0))
    least = (2, period, config.get("no_rope_layer_interval", 0), config.get("first_k_dense_replace", 0) + 1)
    shared = period if config.get("num_kv_shared_layers") else 0
    layers = min(max(least) + shared, config["num_hidden_layers"])
    lists = {key: config[key][:layers] for key in ("layer_types", "no_rope_layers") if config.get(key)}
    return _replaced(config, {"num_hidden_layers": layers, "num_kv_shared_layers": shared}) | lists


def _write_modules(folder, pooling, width):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    settings = {"word_embedding_dimension": width, "pooling_mode": pooling}
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
