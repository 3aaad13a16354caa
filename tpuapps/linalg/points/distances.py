"""Distances by matrix products, without their cancellation.

|x - q|² = |x|² - 2 x·q + |q|² loses the digits that the points share. So the points are first centred, and
the product only proposes which are nearest. Those distances are then measured from differences. Each score
is lowered by a bound on its rounding error, which proves that no other point is nearer. Where that proof
fails, all the distances are measured.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor.factorizations import epsilon
from tpuapps.ops.factor.stacks import balancing_scale
from tpuapps.runtime import current_target, spans

_SAMPLE_SIZE = 15
_FOLDED_WIDTH, _MOST_FOLDS = 32, 32
# Sums of squares of such coordinates stay in the range of float32.
FARTHEST = 2.0**40


def _folded(rows: Array, merge: Callable[[Array, Array], Array]) -> Array:
    """Shorter rows with the same sum or minimum. On a CPU, XLA stores a longer row before it reduces it."""
    whole = rows.shape[-1] // _FOLDED_WIDTH
    if not current_target().reduces_rows_slowly or not 1 <= whole <= _MOST_FOLDS:
        return rows
    parts = [rows[..., span] for span in spans(rows.shape[-1], _FOLDED_WIDTH)]
    merged = functools.reduce(merge, parts[:whole])
    return core.concat([merged, parts[-1]], -1) if len(parts) > whole else merged


def row_sums(rows: Array) -> Array:
    return core.sum(_folded(rows, core.add), axis=-1)


def squared_norms(vectors: Array) -> Array:
    return row_sums(vectors * vectors)


def lesser(a: Array, b: Array) -> Array:
    """The minimum in one instruction, which may pass over NaN."""
    return core.minimum(a, b) if a.dtype.kind == "i" else core.where(b < a, b, a)


def row_minima(rows: Array) -> Array:
    """NaN may be passed over."""
    return core.min(_folded(rows, lesser), axis=-1, has_nan=False)


def norms(vectors: Array) -> Array:
    """Each vector has a scale of its own, so nothing underflows. That takes a second pass."""
    scales = balancing_scale(core.max(core.abs(vectors), axis=-1, has_nan=False))
    return core.sqrt(squared_norms(vectors * scales[..., None])) / scales


def relative_error(dimensions: int, dtype: Any) -> float:
    """The error of a squared distance by products is at most this times |x|² + |q|²."""
    return (dimensions + 8) * epsilon(np.dtype(dtype), current_target())


def underflow_limit(dtype: Any) -> float:
    """A sum of squares below this may have lost terms to underflow."""
    return 1e-280 if dtype == np.float64 and current_target().has_native_64_bit else 1e-24


def clamped(coordinates: Array) -> Array:
    """Clamping brings no two points farther apart, so a lower bound on their distance stays one."""
    return core.where(
        coordinates > FARTHEST, FARTHEST, core.where(coordinates < -FARTHEST, -FARTHEST, coordinates)
    )


def _median(values: Array) -> Array:
    """Along the first axis, which is so short that counting is cheaper than sorting."""
    ranks = sum(core.astype(values[row] < values, np.int32) for row in range(len(values)))
    return core.max(core.where(ranks <= len(values) // 2, values, -np.inf), axis=0, has_nan=False)


class Normalization(NamedTuple):
    """An origin among the points and a scale that brings their usual spread near one. Outliers move neither.

    The origin is kept halved, since a difference of halves cannot overflow.
    """

    half_origin: Array
    scale: Array

    @classmethod
    def fit(cls, points: Array, count: Any) -> Normalization:
        """From a sample of the first `count` points."""
        if isinstance(count, int):
            rows = [count * n // _SAMPLE_SIZE for n in range(_SAMPLE_SIZE)]
            halves = 0.5 * core.stack([points[row] for row in rows])
        else:
            fractions = core.iota(_SAMPLE_SIZE, np.float32) / _SAMPLE_SIZE
            halves = 0.5 * core.gather(
                points, core.astype(fractions * core.astype(count, np.float32), np.int32)
            )
        half_origin = _median(halves)
        radii = core.max(core.abs(halves - half_origin), axis=1, has_nan=False)
        usual = _median(radii)
        spread = core.where(usual > 0, usual, core.max(radii, has_nan=False))
        return cls(half_origin, core.where(spread > 0, balancing_scale(spread), 1))

    def apply(self, points: Array) -> Array:
        """The points' normalised coordinates, with NaN for any that is not finite."""
        return clamped((0.5 * points - self.half_origin) * (2 * self.scale)) + 0 * points
