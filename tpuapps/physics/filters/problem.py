"""A filter as a few correlations, with ``scipy.ndimage``'s arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.physics.filters.kernel import Term
from tpuapps.physics.grid.checks import MaxNorm, as_limits, hull, is_traced
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.ghosts import Widths

_EPSILON = np.finfo(np.float64).eps


@dataclass(frozen=True, eq=False)
class Pass:
    """One correlation, whose weight at ``centre`` meets the cell itself. A line has weights on one axis."""

    weights: np.ndarray
    centre: tuple[int, ...]
    edges: Edges
    is_line: bool = False
    divisor: int = 1
    traced: Any = None  # weights that have no values yet, for which `weights` then only stand

    @property
    def widths(self) -> Widths:
        return tuple((low, size - 1 - low) for low, size in zip(self.centre, self.weights.shape, strict=True))

    @functools.cached_property
    def terms(self) -> tuple[tuple[Term, ...], int]:
        """The terms in SciPy's order, which truncation to integers shows, and the sign between pairs."""
        taps = list(np.ndindex(self.weights.shape))
        line = self.weights.ravel()
        if not self.is_line:
            return tuple(
                (tap,) for tap, weight in zip(taps, line, strict=True) if not abs(weight) <= _EPSILON
            ), 1
        middle = len(line) // 2
        for sign in (1, -1) if len(line) % 2 else ():
            if (np.abs(line[:middle] - sign * line[:middle:-1]) <= _EPSILON).all():
                return ((taps[middle],), *zip(taps[:middle], taps[:middle:-1], strict=True)), sign
        return tuple((tap,) for tap in [taps[-1], *taps[:-1]]), 1

    @functools.cached_property
    def scale(self) -> float | None:
        """A power of two that makes whole numbers of the weights, if a small one does."""
        values = [edge.value for pair in self.edges for edge in pair]
        if self.weights.dtype.kind == "c" or not all(float(value.real).is_integer() for value in values):
            return None
        return next((2.0**bits for bits in range(17) if not np.any(self.weights * 2.0**bits % 1)), None)


@dataclass(frozen=True, eq=False)
class Filter:
    """Passes that follow each other or, if ``adds``, are summed. Each one's result is cast to ``dtype``."""

    field: Any
    passes: tuple[Pass, ...]
    adds: bool
    dtype: np.dtype
    max_norm: MaxNorm
    reference: Callable[..., np.ndarray]
    precision: str | None = None
    is_forced_strategy: bool = False
    out: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.field.shape)

    @functools.cached_property
    def exact_bound(self) -> float:
        """For integers in and out, the most that a scaled sum holds; infinite if sums get rounded."""
        scales = [one.scale or math.inf for one in self.passes]
        if self.field.dtype.kind not in "biu" or self.dtype.kind not in "biu" or math.inf in scales:
            return math.inf
        is_unscanned = self.field.dtype.itemsize <= 2 or is_traced(self.field)
        bound = 256.0**self.field.dtype.itemsize if is_unscanned else self.max_norm.largest()
        bound = max([bound, *(abs(edge.value) for one in self.passes for pair in one.edges for edge in pair)])
        for index, (one, scale) in enumerate(zip(self.passes, scales, strict=True)):
            if index and not self.adds and self.dtype.kind == "u":
                bound = 256.0**self.dtype.itemsize  # a negative result has wrapped round
            bound *= max(np.abs(one.weights).sum() * scale, 1)
        return bound if bound < 2**44 else math.inf

    def kept_range(self) -> tuple[Any, Any] | None:
        """The range of a float result if no weight is negative, which an FFT's rounding must not leave."""
        if self.adds or self.dtype.kind != "f" or any(one.weights.min() < 0 for one in self.passes):
            return None
        ends = self.max_norm.ranges()[0]
        for one in self.passes:
            walls = [pair[0].value.real for pair in one.edges if pair[0].mode == "constant"]
            ends = hull([end * one.weights.sum() / one.divisor for end in (*ends, *walls)])
        return as_limits(ends, self.dtype)

    def work_dtype(self, method: str) -> np.dtype:
        if self.dtype.kind in "biu":
            return np.dtype(np.float32 if self.exact_bound < 2**20 and method != "spectral" else np.float64)
        return np.result_type(self.field.dtype, self.dtype)
