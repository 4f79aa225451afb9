"""Repeats a check with every kernel that autotuning may choose on a GPU, which must give the default kernels' bits."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ..backend import Backend, Rows
from ..cuda import CudaBackend
from .case import Case, expect, expect_same


def with_variants(case: Case, backend: Backend) -> Iterator[Case]:
    """The case on the default kernels, then with each candidate that it was offered. Check each before the next."""
    if not isinstance(backend, CudaBackend):
        yield case
        return
    variants = backend.variants
    expected: list[np.ndarray] = []

    def by_default(backend: Backend, reference: Backend) -> float:
        watched: Any = _Watched(backend)
        variants.offered.clear()
        with variants.forcing({}):
            error = case.check(watched, reference)
        expected.extend(watched.results)
        return error

    def again(names: dict[str, str] | None, backend: Backend, reference: Backend) -> float:
        watched: Any = _Watched(backend)
        with nullcontext() if names is None else variants.forcing(names):
            case.check(watched, reference)
        expect(len(watched.results) == len(expected), "it gave another number of results")
        for actual, wanted in zip(watched.results, expected, strict=True):
            expect_same(actual, wanted)
        return 0.0

    yield Case(case.operation, case.detail, by_default, case.promise)
    offered = [pair for pair in variants.offered if expected and re.match(case.variants, pair[0])]
    for operation, name in offered:
        yield Case(f"variants of {operation}", f"{name}, in {case}", partial(again, {operation: name}), promise=True)
    if len(firsts := dict(reversed(offered))) > 1:  # fusions build on one another
        yield Case("variants together", str(case), partial(again, firsts), promise=True)
    if offered and (variants.tune or variants.proved):
        yield Case("variants as the card chooses", str(case), partial(again, None), promise=True)


class _Watched:
    """A backend that keeps the bits of all the rows that are read from it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.results: list[np.ndarray] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def get(self, rows: Rows) -> np.ndarray:
        values = self._backend.get(rows)
        self.results.append(np.where(np.isnan(values), np.float32("nan"), values).view(np.int32))
        return values
