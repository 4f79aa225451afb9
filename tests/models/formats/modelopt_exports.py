"""Quantizes and exports tiny checkpoints with ModelOpt itself, each beside the floats that its dequantizers read back.

ModelOpt patches transformers, so this needs its own process: `python -m tests.models.formats.modelopt_exports DIR`.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

from tests.checkpoints import tiny_checkpoint, write_tokenizer

_FP8 = {"num_bits": (4, 3), "axis": None}
_MIXED = [  # as NVIDIA publishes Qwen3.6
    {"quantizer_name": "*attn*proj*weight_quantizer", "cfg": _FP8},
    {"quantizer_name": "*in_proj_[ab].weight_quantizer", "enable": False},
    {"quantizer_name": "lm_head.weight_quantizer", "enable": True},
]
# Each one's family, keys of its config.json, recipe, and further rules or the recipe for its cache.
EXPORTS = {
    "NVFP4": ("glm4_moe", {}, "NVFP4_DEFAULT_CFG", "FP8_KV_CFG"),
    "FP8": ("granitemoe", {}, "FP8_DEFAULT_CFG", "FP8_AFFINE_KV_CFG"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("llama", {}, "FP8_PER_CHANNEL_PER_TOKEN_CFG", []),
    "FP8_PB_WO": ("llama", {"hidden_size": 256, "intermediate_size": 384}, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", []),
    "MIXED_PRECISION": ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 64}, "W4A16_NVFP4_CFG", _MIXED),
}


def export(folder, family, config, recipe, rules):
    import modelopt.torch.quantization as quantization
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(folder / "source", family, **config), dtype="float32")
    model.config.architectures = [type(model).__name__]
    recipe = copy.deepcopy(getattr(quantization, recipe))
    recipe["quant_cfg"] += getattr(quantization, rules)["quant_cfg"] if isinstance(rules, str) else rules
    quantization.quantize(model.eval(), recipe, lambda model: model(torch.randint(3, 260, (4, 32))))
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    write_tokenizer(folder / "quantized")


def read_back(folder, family):
    import torch
    from safetensors.torch import load_file, save_file

    stored, oracle = load_file(folder / "quantized/model.safetensors"), folder / "oracle"
    added = ("weight_scale", "weight_scale_2", "input_scale", ".k_scale", ".v_scale", ".k_bias", ".v_bias")
    floats = {name: _dequantized(name, stored) for name in stored if not name.endswith(added)}
    if family == "granitemoe":  # transformers reads its experts only as stacks
        for name in [name for name in load_file(folder / "source/model.safetensors") if "put_linear" in name]:
            layer, parts = name.rsplit(".", 2)[0], ("gate", "up") if "input" in name else ("down",)
            experts = [[floats.pop(f"{layer}.experts.{n}.{part}_proj.weight") for part in parts] for n in range(6)]
            floats[name] = torch.stack([torch.cat(expert) for expert in experts])
    shutil.copytree(folder / "source", oracle)
    save_file(floats, oracle / "model.safetensors")
    assert (
        json.loads((folder / "quantized/config.json").read_text())["quantization_config"]["quant_algo"] == folder.name
    )


def _dequantized(name, stored):
    import torch
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = stored[name], stored.get(f"{name}_scale")
    if scale is None:
        return codes
    if codes.dtype == torch.uint8:
        tensor = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16})
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale.reshape(-1, 1))


if __name__ == "__main__":
    for algorithm, settings in EXPORTS.items():
        export(Path(sys.argv[1], algorithm), *settings)
        read_back(Path(sys.argv[1], algorithm), settings[0])
