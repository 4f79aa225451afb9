"""Keeps `quantization=fp8`, which only the CUDA backend makes, from the other devices."""

from .errors import SetupError


def require_cuda_for_fp8(device: str, **sections: object) -> None:
    """`device` is a kind or a backend's name, and `auto` while that is not known. Sections go by their names."""
    kind = device.partition("/")[0]
    for name, section in sections.items():
        if getattr(section, "quantization", None) == "fp8" and kind not in ("auto", "cuda"):
            raise SetupError(
                f"{name}.quantization=fp8 needs device=cuda, and the device is {kind}. Use int8 or int4 there."
                " A checkpoint that is stored in FP8 runs on any device, with no setting."
            )
