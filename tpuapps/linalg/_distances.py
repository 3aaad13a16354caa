"""Finding nearest points by matrix products, without their cancellation.

|x - q|² = |x|² - 2 x·q + |q|² loses the digits that the points share. So the points are first centred, and
the product only makes a shortlist. Distances are then measured from differences. Each score is lowered by a
bound on its rounding error, which proves that nothing off the shortlist is nearer. Where that proof fails,
all the distances are measured.
"""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy.linalg._stacks import balancing_scale, matmul
from tpuapps.numpy.linalg.factorizations import epsilon
from tpuapps.runtime import current_target

# Points are shortlisted in groups, by the best score of each, which leaves far fewer scores to select from.
GROUP = 16
SPARE_GROUPS = 6
# Scores of so many points at a time stay in the cache until their groups' best are known.
POINTS_PER_PRODUCT = 1024
QUERIES_PER_GATHER = 32
# Selecting by repeated passes is faster than sorting up to so many.
_MOST_PASSES = 32


def _squares(x: Array) -> Array:
    return core.sum(x * x, axis=-1)


def _rounding(dimensions: int, dtype: np.dtype) -> float:
    """The error of a squared distance by products is at most this times |x|² + |q|²."""
    return (dimensions + 8) * epsilon(dtype, current_target())


def _frame(points: Array) -> tuple[Array, Array]:
    """The middle of the points' bounding box, and a scale that brings its size near one."""
    low, high = 0.5 * core.min(points, axis=0), 0.5 * core.max(points, axis=0)
    size = core.max(high - low)
    return low + high, core.where(size > 0, balancing_scale(size), 1)


def _rows(x: Array, start: Array, count: int) -> Array:
    return core.dynamic_slice(x, (start, 0), (count, x.shape[1]))


def _smallest(values: Array, count: int) -> tuple[Array, Array]:
    """The smallest values of each row, ascending, and their columns."""
    if values.dtype == np.float32:
        negated, columns = core.bind("top_k", -values, count=count)
        return -negated, columns
    columns = core.broadcast_to(core.iota(values.shape[1]), values.shape)
    if count > _MOST_PASSES:
        ordered, order = core.sort_together(values, columns)
        return ordered[:, :count], order[:, :count]

    def take_next(remaining: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = core.argmin(remaining, axis=1)
        return core.where(columns == best[:, None], np.inf, remaining), (
            core.min(remaining, axis=1, has_nan=False),
            best,
        )

    _, (found, places) = core.scan(take_next, values, length=count)
    return found.T, places.T


def _best_of_groups(points: Array, count: Array, queries: Array, middle: Array, scale: Array) -> Array:
    """For each query and group, a lower bound on the scaled squared distances."""
    size = math.gcd(len(points), POINTS_PER_PRODUCT)
    kept = 1 - _rounding(points.shape[1], np.dtype(np.float32))
    queries = core.astype((queries - middle) * scale, np.float32)
    doubled = (2 * queries).T

    def score(number: Array, all_best: Array) -> Array:
        start = number * size
        block = core.astype((_rows(points, start, size) - middle) * scale, np.float32)
        lengths = core.where(start + core.iota(size) < count, kept * _squares(block), np.inf)
        scores = core.reshape(lengths[:, None] - matmul(block, doubled), (-1, GROUP, len(queries)))
        best = scores[:, 0]
        for member in range(1, GROUP):
            best = core.where(scores[:, member] < best, scores[:, member], best)
        return core.dynamic_update_slice(all_best, best, (start // GROUP, 0))

    unscored = core.full((len(points) // GROUP, len(queries)), np.inf, np.float32)
    best = core.fori_loop(0, (count + size - 1) // size, score, unscored)
    # The last term allows for products too small for float32.
    return best.T + (kept * _squares(queries) - 1e-30)[:, None]


def nearest(points: Array, count: Array, queries: Array, *, k: int) -> tuple[Array, Array, Array]:
    """The distances to, and rows of, each query's `k` nearest among the first `count` points; and whether all
    is finite.

    The rows from `count` on must repeat earlier ones, up to a multiple of `GROUP`.
    """
    middle, scale = _frame(points)
    is_finite = core.isfinite(core.sum(middle * 0)) & core.all(core.isfinite(queries))
    bounds = _best_of_groups(points, count, queries, middle, scale)
    shortlist_size = min(k + SPARE_GROUPS, bounds.shape[1])
    bounds, groups = _smallest(bounds, shortlist_size)
    # Distant queries have their own scale, so that their squares stay in range.
    reach = core.max(core.abs(queries - middle), axis=1, keepdims=True)
    scales = core.where(reach * scale > 256, balancing_scale(reach), scale)

    def measure(candidates: Array, rows: Array, start: Array, size: int) -> Array:
        differences = (candidates - _rows(queries, start, size)[:, None]) * _rows(scales, start, size)[
            :, None
        ]
        return core.where(rows < count, _squares(differences), np.inf)

    size = math.gcd(len(queries), QUERIES_PER_GATHER)
    grouped = core.reshape(points, (-1, GROUP, points.shape[1]))

    def check_shortlist(start: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        chosen = _rows(groups, start, size)
        rows = core.reshape(chosen[:, :, None] * GROUP + core.iota(GROUP), (size, -1))
        candidates = core.reshape(core.gather(grouped, chosen), (size, -1, points.shape[1]))
        squares, places = _smallest(measure(candidates, rows, start, size), k)
        return start + size, (squares, core.gather_along_axis(rows, places))

    _, found = core.scan(check_shortlist, np.int32(0), length=len(queries) // size)
    squares, rows = (core.reshape(part, (-1, k)) for part in found)
    if shortlist_size < len(grouped):
        proven = (squares[:, -1] == 0) | ((squares[:, -1] <= bounds[:, -1]) & (scales[:, 0] == scale))
        doubtful_first = core.argsort(core.astype(proven, np.int32))

        def measure_all(number: Array, found: tuple[Array, Array]) -> tuple[Array, ...]:
            query = doubtful_first[number]
            exact = _smallest(measure(points[None], core.iota(len(points)), query, 1), k)
            return tuple(
                core.dynamic_update_slice(old, new, (query, 0)) for old, new in zip(found, exact, strict=True)
            )

        doubtful = core.where(is_finite, core.sum(~proven, dtype=np.int32), 0)
        squares, rows = core.fori_loop(0, doubtful, measure_all, (squares, rows))
    return core.sqrt(squares) / scales, rows, is_finite


def nearest_center(points: Array, centers: Array) -> Array:
    """Each point's nearest centre, or one whose squared distance is within √ε of the least."""
    middle, scale = _frame(centers)
    moved_points, moved_centers = (points - middle) * scale, (centers - middle) * scale
    kept = 1 - _rounding(points.shape[1], points.dtype)
    scores = kept * _squares(moved_centers) - matmul(moved_points, 2 * moved_centers.T)
    labels = core.argmin(scores, axis=1)
    others = core.where(core.iota(len(centers)) == labels[:, None], np.inf, scores)
    rival = core.min(others, axis=1, has_nan=False) + kept * _squares(moved_points)
    own = _squares((points - core.gather(centers, labels)) * scale)
    proven = own <= rival * (1 + math.sqrt(epsilon(points.dtype, current_target())))

    def measure_all() -> Array:
        def try_center(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            squares = _squares((points - _rows(centers, number, 1)) * scale)
            return core.minimum(squares, best[0]), core.where(squares < best[0], number, best[1])

        return core.fori_loop(0, len(centers), try_center, (own, labels))[1]

    return core.cond(core.all(proven), lambda: labels, measure_all)
