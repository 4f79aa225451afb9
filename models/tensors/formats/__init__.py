"""How quantized checkpoints are stored. Each format turns a matrix's tensors into a `Matrix`, and knows no family."""

from collections.abc import Callable
from pathlib import Path

from ...config import Config
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .format import Format
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4

GPTQ_FILE = "quantize_config.json"  # older GPTQ checkpoints have their settings only here
_AWQ_FILE = "quant_config.json"  # likewise
_MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = (GPTQ_FILE, _AWQ_FILE, _MODELOPT_FILE)  # read where config.json declares no format
_KEYS = ("quantization_config", "compression_config")  # compressed-tensors began with the second
_METHODS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq.of,
    "compressed-tensors": CompressedTensors.of,
    "fp8": Fp8.of,
    "gptq": Gptq.of,
    "modelopt": ModelOpt.of,
    "mxfp4": lambda settings: Mxfp4(),
}
# These only tell vLLM what to run; other keys give the layout.
_KERNELS = ("awq_marlin", "gptq_marlin", "modelopt_fp4", "modelopt_mixed")
_ADVICE = f"Use a checkpoint in floats, or in one of: {', '.join(_METHODS)}."


def stored_format(config: Config, folder: Path) -> Format | None:
    """The format that a checkpoint declares, in config.json or in its quantizer's own file. Others are refused."""
    levels = (config, config.section("text_config"))
    if settings := next(filter(None, (level.section(key) for level in levels for key in _KEYS)), None):
        return _format(settings, "modelopt" if "quant_algo" in settings else None)
    for file, method in ((GPTQ_FILE, "gptq"), (_AWQ_FILE, "awq")):
        if settings := Config.read(folder / file):
            return _format(settings, method)
    own = Config.read(folder / _MODELOPT_FILE)  # ModelOpt also writes it beside floats, with no algorithm in it
    if any((own.section("quantization") or own).get(key) for key in ("quant_algo", "kv_cache_quant_algo")):
        return ModelOpt.of(own)
    if isinstance(config.get("quantization"), dict) and config["quantization"]:
        config.refuse("quantization", f"That is MLX's format. {_ADVICE}")
    return None


def _format(settings: Config, implied: str | None = None) -> Format:
    if settings.get("quant_method") in _KERNELS:
        return _METHODS[settings["quant_method"].partition("_")[0]](settings)
    return _METHODS[settings.choice("quant_method", list(_METHODS), implied)](settings)
