"""A `Loader` that returns LoRA layers for the modules that adapters change, and plain layers for the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ops import Heads
from ...ops.backend import Activation
from ...ops.matrix import Weight, alike
from ..layers.experts import ExpertWeights, Routed, expert_products, unfused_experts
from ..layers.linear import Embedding, Layer, Projection, embedding, projection
from ..layers.loader import HEAD, Loader
from ..layers.lora import (
    AdaptedWeight,
    LoraEmbedding,
    LoraExperts,
    LoraProjection,
    Pair,
    Pairs,
    PerAdapter,
    base_of,
    pairs_of,
    stacked_pairs,
)
from ..tensors.int4 import takes_gains
from ..tensors.weights import FLOATS
from .adapter import EMBEDDING, Adapter
from .adapter_set import EVERY_ROW
from .names import INWARD, OUTWARD, own_name


@dataclass(frozen=True, kw_only=True)
class LoraLoader(Loader):
    adapters: Mapping[int, Adapter]  # by number
    used: set[tuple[str, str]] = field(default_factory=set)  # ("pairs" or "saved", module), shared among its copies

    def check_all_used(self) -> None:
        for adapter in self.adapters.values():
            held = [("pairs", module) for module in adapter.pairs] + [("saved", module) for module in adapter.saved]
            unused = {module for kind, module in held if (kind, module) not in self.used}
            adapter.refuse_any(list(unused), "has tensors for modules that this model lacks, or cannot adapt")

    def norm_weight(self, name: str, width: int) -> np.ndarray:
        """An adapter for every row simply replaces the checkpoint's weight, and so can replace a head's norm too."""
        stored = super().norm_weight(name, width)
        return self._saved(name, width).get(EVERY_ROW, stored)

    def norm(self, name: str, width: int, epsilon: float, divisors: np.ndarray | None = None) -> Layer:
        base, saved = super().norm(name, width, epsilon, divisors), self._saved(name, width)
        others = {n: self._norm(weight, epsilon, divisors) for n, weight in saved.items() if n != EVERY_ROW}
        return PerAdapter(self.backend, base, others) if others else base

    def matrix(self, name: str, outputs: int, inputs: int) -> Any:
        weight, pairs = super().matrix(name, outputs, inputs), self._pairs(name, outputs, inputs)
        if self.gains is not None and takes_gains(name):  # the norm before it has divided by these
            pairs = {number: Pair(down * self.gains.astype(np.float32), up) for number, (down, up) in pairs.items()}
        return AdaptedWeight(weight, pairs) if pairs else weight

    def fused(
        self, weights: Sequence[Weight], biases: Sequence[np.ndarray] = (), heads: Heads | None = None
    ) -> Projection:
        base = super().fused([base_of(weight) for weight in weights], biases, heads)
        pairs = stacked_pairs(list(map(pairs_of, weights)), list(map(len, weights)))
        return LoraProjection.over(base, pairs, self.backend, self.precision)

    def gated(self, gate: Weight, up: Weight, activation: Activation) -> Layer:
        """Adapters come before the activation, so it cannot be fused. `activate` gives the fused operation's bits."""
        if not any(isinstance(weight, AdaptedWeight) for weight in (gate, up)):
            return super().gated(gate, up, activation)
        if not alike(base_of(gate), base_of(up)):
            return self._gated_unfused(gate, up, activation)
        ops, precision, gate_proj, up_proj = self.backend, self.precision, self.fused([gate]), self.fused([up])
        return lambda x, layout: ops.activate(up_proj(x, layout), precision, gate_proj(x, layout), activation)

    def experts(self, name: str, weights: ExpertWeights) -> Routed:
        inward, outward = self._expert_pairs(f"{name}.experts", weights)
        if not any(inward + outward):
            return super().experts(name, weights)
        if weights.scales is not None:
            scaled = zip(outward, weights.scales, strict=True)
            outward = [{n: Pair(down, up * scale) for n, (down, up) in pairs.items()} for pairs, scale in scaled]
        first, second = expert_products(self.backend, weights, self.precision)
        first = LoraExperts.over(first, inward, False, self.backend, self.precision)
        second = LoraExperts.over(second, outward, True, self.backend, self.precision)
        return unfused_experts(self.backend, first, second, weights, self.precision)

    def _expert_pairs(self, experts: str, weights: ExpertWeights) -> tuple[list[Pairs], list[Pairs]]:
        """Each expert's pairs for gate and up together, and for down.

        An adapter has them for the stacked parameters or, if transformers 4 trained it, for each expert's own modules.
        """
        count, width, inner = len(weights.down), weights.width, weights.inner
        order = np.arange(2 * inner).reshape(-1, 2).T.ravel() if weights.transposed else slice(None)
        parts = ("up",) if weights.gate is None else ("gate", "up")
        both = self._stack_pairs(f"{experts}.{INWARD}", (count, len(parts) * inner, width), weights.transposed)
        last = self._stack_pairs(f"{experts}.{OUTWARD}", (count, width, inner), weights.transposed)
        inward: list[Pairs] = []
        outward: list[Pairs] = []
        for expert in range(count):
            halves = [self._pairs(f"{experts}.{expert}.{part}_proj", inner, width) for part in parts]
            whole = {n: Pair(down[expert], up[expert, order]) for n, (down, up) in both.items()}
            inward.append({**stacked_pairs(halves, [inner] * len(parts)), **whole})
            whole = {n: Pair(down[expert], up[expert]) for n, (down, up) in last.items()}
            outward.append({**self._pairs(f"{experts}.{expert}.down_proj", width, inner), **whole})
        return inward, outward

    def embedding_and_head(
        self, names: Sequence[str], vocab_size: int, width: int, tied: bool
    ) -> tuple[Embedding, Projection]:
        """As in PEFT, replacing or adapting one of a tied pair leaves the other as it was."""
        embed, head = super().embedding_and_head(names, vocab_size, width, tied)
        stored, shape = self.weights.find_matrix(*names, HEAD), (vocab_size, width)
        head = self._replaced(head, projection, HEAD, self.weights.find_matrix(HEAD, stored), shape, is_head=True)
        head = LoraProjection.over(head, self._pairs(HEAD, vocab_size, width), self.backend, self.precision)
        if EMBEDDING in names:
            embed = self._replaced(embed, embedding, EMBEDDING, stored, shape, is_head=tied)
            embed = LoraEmbedding.over(embed, self._pairs(EMBEDDING, width, vocab_size), self.backend, self.precision)
        return embed, head

    def _pairs(self, module: str, outputs: int, inputs: int) -> Pairs:
        module = own_name(module)
        return {n: each.pair(module, outputs, inputs) for n, each in self._adapting(module).items()}

    def _stack_pairs(self, parameter: str, shape: tuple[int, int, int], transposed: bool) -> Pairs:
        parameter = own_name(parameter)
        return {n: each.stack_pair(parameter, *shape, transposed) for n, each in self._adapting(parameter).items()}

    def _adapting(self, module: str) -> dict[int, Adapter]:
        self.used.add(("pairs", module))
        for adapter in self.adapters.values():
            adapter.require_if_targeted(module)
        return {n: each for n, each in self.adapters.items() if module in each.pairs}

    def _saved(self, module: str, *shape: int) -> dict[int, np.ndarray]:
        """The weights with which adapters replace this module's."""
        self.used.add(("saved", module := own_name(module)))
        return {n: each.replacement(module, *shape) for n, each in self.adapters.items() if module in each.saved}

    def _replaced(
        self, base: Any, layer: Callable[..., Any], module: str, stored: str, shape: tuple[int, int], is_head: bool
    ) -> Any:
        """An embedding or a head, with the adapters' own. PEFT also saves unchanged copies, which are not loaded."""
        others = {
            n: layer(self.backend, self.backend.load_linear(self._quantized(module, table, is_head), self.precision))
            for n, table in self._saved(module, *shape).items()
            if not self._is_copy(table, stored)
        }
        return others.get(EVERY_ROW) or (PerAdapter(self.backend, base, others) if others else base)

    def _is_copy(self, table: np.ndarray, module: str) -> bool:
        if self.weights.form(module)[0] is not None:
            return False
        own = self.weights.peek(f"{module}.weight", FLOATS, table.shape)
        return all(np.array_equal(*(row.astype(np.float32) for row in rows)) for rows in zip(own, table, strict=True))
