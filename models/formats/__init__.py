"""How quantized checkpoints are stored. Each format turns a matrix's tensors into a `Matrix`, and knows no family."""

from collections.abc import Callable
from pathlib import Path

from ..config import Config
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .format import Format
from .fp8 import Fp8
from .gptq import Gptq
from .mxfp4 import Mxfp4

GPTQ_FILE = "quantize_config.json"  # older GPTQ checkpoints have their settings only here
_KEYS = ("quantization_config", "compression_config")  # compressed-tensors began with the second
_METHODS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq.of,
    "compressed-tensors": CompressedTensors.of,
    "fp8": Fp8.of,
    "gptq": Gptq.of,
    "mxfp4": Mxfp4.of,
}
_KERNELS = ("awq_marlin", "gptq_marlin")  # these only tell vLLM what to run; other keys give the layout


def stored_format(config: Config, folder: Path) -> Format | None:
    """The format that a checkpoint's config.json declares, if any. What we cannot run is refused."""
    sections = [level.section(key) for level in (config, config.section("text_config")) for key in _KEYS]
    settings = next(filter(None, sections), None) or Config.read(folder / GPTQ_FILE)
    if not settings:
        return None
    implied = None if any(sections) else "gptq"
    if settings.get("quant_method") in _KERNELS:
        return _METHODS[settings["quant_method"].removesuffix("_marlin")](settings)
    return _METHODS[settings.choice("quant_method", list(_METHODS), implied)](settings)
