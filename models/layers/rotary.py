"""Rotary position encoding (RoPE): the frequencies, their scalings, and the table that backends read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ...ops.backend import Backend, Table
from ...ops.elementary import cos_and_sin, exp, log
from ...ops.matrix import Weight
from ..config import Config

_Rows = TypeVar("_Rows", np.ndarray, Weight)
_POSITIONS_AT_ONCE = 128  # of a table, so that the terms of the series stay in the processor's cache


@dataclass(frozen=True)
class Rotary:
    """Describes RoPE."""

    frequencies: np.ndarray  # float32 [pairs], radians for each position
    max_length: int
    amplitude: float = 1.0  # multiplies the cosines and sines: transformers' attention_factor
    short: "Rotary | None" = None  # LongRoPE's other factors, used if the context fits their `max_length`

    @classmethod
    def of(cls, config: Config, head_dim: int, partial: bool = False) -> "Rotary":
        """Read `rope_theta` with `rope_scaling`, or `rope_parameters`, where newer checkpoints keep both.

        A `partial` family rotates only the first `partial_rotary_factor` of each head.
        """
        length = config.integer("max_position_embeddings", 2048)
        settings = _settings(config).with_defaults(
            rope_theta=config.number("rope_theta", 10_000),
            partial_rotary_factor=config.get("partial_rotary_factor"),
            original_max_position_embeddings=config.get("original_max_position_embeddings") or length,
        )
        for key, value in settings.items():
            if isinstance(value, dict):
                settings.refuse(key, "Use a checkpoint whose layers all rotate alike.")
        kind, share = _kind(settings), settings.number("partial_rotary_factor", 1)
        if share > 1 or (share < 1 and not partial):
            settings.refuse("partial_rotary_factor", "Use a checkpoint that rotates whole heads.")
        width = int(head_dim * share)
        if width % 2 or not width:
            config.with_defaults(head_dim=head_dim).refuse("head_dim", "Rotation needs an even number.")
        # Rounded to float32 where transformers rounds: far into a context, the last bit of a frequency shows.
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        log_theta = log(settings.number("rope_theta"))
        periods = np.array([exp(exponent * log_theta) for exponent in exponents.tolist()], np.float32)
        return _SCALINGS[kind](cls(1 / periods, length), settings)

    def table(self, positions: int) -> np.ndarray:
        """[positions, 2 × pairs]: the cosines, then the sines."""
        if self.short and positions <= self.short.max_length:
            return self.short.table(positions)
        table = np.empty((positions, 2, len(self.frequencies)), np.float32)
        for first in range(0, positions, _POSITIONS_AT_ONCE):
            rows = table[first : first + _POSITIONS_AT_ONCE]
            angles = np.outer(np.arange(first, first + len(rows)).astype(np.float32), self.frequencies)
            rows[:, 0], rows[:, 1] = cos_and_sin(angles)
        table *= self.amplitude
        return table.reshape(positions, -1)


@dataclass(frozen=True)
class QueryScales:
    """Llama 4's sharper attention far into a context: queries are multiplied by 1 + beta × log(1 + position // period).

    That is a second RoPE of the queries alone, which turns nothing and has the factor for its cosines.
    """

    beta: float
    period: int
    head_dim: int

    @classmethod
    def of(cls, config: Config, head_dim: int) -> "QueryScales | None":
        settings = _settings(config)
        if not settings.get("llama_4_scaling_beta"):
            return None
        return cls(
            settings.number("llama_4_scaling_beta"), settings.integer("original_max_position_embeddings"), head_dim
        )

    def table(self, positions: int) -> np.ndarray:
        table = np.zeros((positions, self.head_dim), np.float32)
        for number, first in enumerate(range(0, positions, self.period), 1):
            table[first : first + self.period, : self.head_dim // 2] = 1 + self.beta * log(number)
        return table


class RotaryTables:
    """Loads RoPE tables on a backend, once for all the layers that have the same one."""

    def __init__(self, backend: Backend, positions: int) -> None:
        self._backend, self._positions = backend, positions
        self._tables: dict[tuple[bytes, float] | QueryScales, Table] = {}

    def of(self, rotary: Rotary) -> Table:
        key = (rotary.frequencies.tobytes(), rotary.amplitude)
        if key not in self._tables:
            self._tables[key] = self._backend.load_table(rotary.table(self._positions))
        return self._tables[key]

    def of_scales(self, scales: QueryScales) -> Table | None:
        """None if every position's factor is 1."""
        if self._positions > scales.period and scales not in self._tables:
            self._tables[scales] = self._backend.load_table(scales.table(self._positions))
        return self._tables.get(scales)


def by_heads(order: np.ndarray, size: int) -> np.ndarray:
    """The index that puts each head's elements in this order, where the heads have `size` elements in all."""
    return np.arange(size).reshape(-1, len(order))[:, order].ravel()


def reordered(weights: _Rows, order: np.ndarray) -> _Rows:
    """Put each head's rows in this order, which pairs them as backends expect. Attention scores do not change."""
    return weights[by_heads(order, len(weights))]


def score_sharpening(config: Config) -> float:
    """The factor by which DeepSeek's YaRN (mscale) multiplies whole attention scores, not only their RoPE part."""
    settings = _settings(config)
    if _kind(settings) == "default" or not settings.get("mscale_all_dim"):
        return 1.0
    each = _sharpening(settings.number("factor"), settings.number("mscale_all_dim"))  # of the query and the key
    return each * each


def _settings(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _kind(settings: Config) -> str:
    return settings.choice("rope_type" if "rope_type" in settings else "type", list(_SCALINGS), "default")


def _linear(plain: Rotary, settings: Config) -> Rotary:
    factor = settings.number("factor")
    return Rotary(plain.frequencies / factor, int(plain.max_length * factor))


def _llama3(plain: Rotary, settings: Config) -> Rotary:
    """Pairs that turn less than `low` times in the original context are slowed; those above `high` are kept."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = plain.frequencies * (settings.integer("original_max_position_embeddings") / math.tau)
    slowed = 1 - _ramp(turns, low, high)
    return Rotary(_slow_down(plain.frequencies, slowed, settings.number("factor")), plain.max_length)


def _yarn(plain: Rotary, settings: Config) -> Rotary:
    """Like llama3, but the ramp runs over the pairs' indices, and attention is sharpened (arXiv 2309.00071)."""
    original, pairs = settings.integer("original_max_position_embeddings"), len(plain.frequencies)
    factor = settings.number("factor", plain.max_length / original)

    def pair_with(turns: float) -> float:
        return pairs * log(original / (turns * math.tau)) / log(settings.number("rope_theta"))

    first, last = pair_with(settings.number("beta_fast", 32)), pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(np.arange(pairs, dtype=np.float32), max(first, 0), min(last, 2 * pairs - 1))
    amplitude = _sharpening(factor, 1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        rotated, whole = (_sharpening(factor, settings.number(key)) for key in ("mscale", "mscale_all_dim"))
        amplitude = rotated / whole
    length = max(plain.max_length, int(original * factor))
    return Rotary(_slow_down(plain.frequencies, slowed, factor), length, settings.number("attention_factor", amplitude))


def _longrope(plain: Rotary, settings: Config) -> Rotary:
    """Each pair has a factor for short contexts and one for long ones (arXiv 2402.13753).

    The model's context chooses between them. A sequence's own length must not: its cached keys would go stale.
    """
    for key in settings.keys() & {"short_mscale", "long_mscale"}:
        settings.refuse(key, "Use a checkpoint with one attention_factor.")
    original = settings.integer("original_max_position_embeddings", least=2)
    factor = settings.number("factor", plain.max_length / original)
    amplitude = settings.number("attention_factor", math.sqrt(1 + log(max(factor, 1)) / log(original)))
    short, long = (
        plain.frequencies / np.array(settings.numbers(key, len(plain.frequencies)), np.float32)
        for key in ("short_factor", "long_factor")
    )
    return Rotary(long, plain.max_length, amplitude, Rotary(short, original, amplitude))


def _sharpening(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * log(max(factor, 1))


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    """0 up to `start`, 1 from `end` on, and a straight line between."""
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)


def _slow_down(frequencies: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    return frequencies / factor * share + frequencies * (1 - share)


_SCALINGS: dict[str, Callable[[Rotary, Config], Rotary]] = {
    "default": lambda plain, settings: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
