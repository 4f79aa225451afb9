"""M-RoPE: which of a token's three coordinates (time, row, column) turns each of the decoder's rotary pairs."""

from ..config import Config


def in_sections(config: Config, pairs: int, default: list[int]) -> tuple[int, ...]:
    """Qwen2.5-VL's and PaddleOCR-VL's: a run of pairs for each coordinate."""
    settings, sections = _sections(config, default)
    if sum(sections) != pairs:
        settings.refuse("mrope_section", f"Its sum must be {pairs}, half of a head.")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def interleaved(config: Config, pairs: int, default: list[int]) -> tuple[int, ...]:
    """Qwen3-VL's and Qwen3.5's: the coordinates take turns, and time has the pairs that are left."""
    settings, sections = _sections(config, default)
    settings.require("mrope_interleaved", True)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _sections(config: Config, default: list[int]) -> tuple[Config, list[int]]:
    settings = config.section("rope_scaling") or config.section("rope_parameters")
    settings = settings.with_defaults(mrope_section=default)
    sections = settings.integers("mrope_section")
    if len(sections) != 3 or min(sections) < 0:
        settings.refuse("mrope_section", "It must list three numbers of pairs.")
    return settings, sections
