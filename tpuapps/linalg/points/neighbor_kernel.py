"""The nearest points to each query: a float32 product makes a shortlist, and differences decide."""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.points.distances import (
    Normalization,
    norms,
    relative_error,
    squared_norms,
    underflow_limit,
)
from tpuapps.ops.factor.stacks import matmul

# Points are shortlisted in groups, by the best score of each, which leaves far fewer scores to select from.
GROUP = 16
SPARE_GROUPS = 6
# Scores of so many points at a time stay in the cache until their groups' best are known.
POINTS_PER_PRODUCT = 1024
QUERIES_PER_GATHER = 32
# Selecting by repeated passes is faster than sorting up to so many.
_MOST_PASSES = 32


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


def _best_of_groups(
    points: Array, count: Array, queries: Array, normalization: Normalization
) -> tuple[Array, Array]:
    """For each query and group, a lower bound on the scaled squared distances; and whether all is finite."""
    size = math.gcd(len(points), POINTS_PER_PRODUCT)
    kept = 1 - relative_error(points.shape[1], np.float32)
    queries = core.astype(normalization.apply(queries), np.float32)
    doubled, query_squares = (2 * queries).T, squared_norms(queries)

    def score(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        all_best, total = state
        start = number * size
        block = core.astype(normalization.apply(core.dynamic_slice_axis(points, start, size)), np.float32)
        squares = squared_norms(block)
        offsets = core.where(start + core.iota(size) < count, kept * squares, np.inf)
        scores = core.reshape(offsets[:, None] - matmul(block, doubled), (-1, GROUP, len(queries)))
        best = scores[:, 0]
        for member in range(1, GROUP):
            best = core.where(scores[:, member] < best, scores[:, member], best)
        return core.dynamic_update_axis(all_best, best, start // GROUP), total + core.sum(squares)

    unscored = core.full((len(points) // GROUP, len(queries)), np.inf, np.float32)
    best, total = core.fori_loop(0, (count + size - 1) // size, score, (unscored, core.sum(query_squares)))
    return best.T + (kept * query_squares - underflow_limit(np.float32))[:, None], ~core.isnan(total)


def _best_of_shortlists(
    points: Array, count: Array, queries: Array, groups: Array, scale: Array, k: int
) -> tuple[Array, Array, Array]:
    """The `k` least scaled squared distances to the points of each query's `groups`, and their rows.

    Also tells for each query whether those squares are in range.
    """
    size = math.gcd(len(queries), QUERIES_PER_GATHER)
    grouped = core.reshape(points, (-1, GROUP, points.shape[1]))

    def measure(start: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
        chosen, asked = (
            core.dynamic_slice_axis(groups, start, size),
            core.dynamic_slice_axis(queries, start, size)[:, None],
        )
        rows = core.reshape(chosen[:, :, None] * GROUP + core.iota(GROUP), (size, -1))
        candidates = core.reshape(core.gather(grouped, chosen), (size, -1, points.shape[1]))
        squares = core.where(rows < count, squared_norms((candidates - asked) * scale), np.inf)
        squares, places = _smallest(squares, k)
        rows = core.gather_along_axis(rows, places)
        is_equal = core.all(core.gather(points, rows) == asked, axis=2)
        in_range = ((is_equal | (squares >= underflow_limit(points.dtype))) & (squares < np.inf)) | (
            core.iota(k) >= count
        )
        return start + size, (squares, rows, core.all(in_range, axis=1))

    _, (squares, rows, in_range) = core.scan(measure, np.int32(0), length=len(queries) // size)
    return core.reshape(squares, (-1, k)), core.reshape(rows, (-1, k)), core.reshape(in_range, -1)


def _brute_force(points: Array, count: Array, query: Array, k: int) -> tuple[Array, Array]:
    # A distance beyond the dtype's range must still come before the padding.
    largest = float(np.finfo(points.dtype).max)
    distances = core.minimum(norms(points - query), largest)
    distances, rows = _smallest(core.where(core.iota(len(points)) < count, distances, np.inf)[None], k)
    return core.where(distances < largest, distances, np.inf), rows


def nearest(points: Array, count: Array, queries: Array, *, k: int) -> tuple[Array, Array, Array]:
    """The distances and rows of each query's `k` nearest among `count` points, and whether all is finite.

    The points are padded with finite rows, up to a multiple of `GROUP`.
    """
    normalization = Normalization.fit(points, count)
    bounds, is_finite = _best_of_groups(points, count, queries, normalization)
    is_complete = k + SPARE_GROUPS >= bounds.shape[1]
    bounds, groups = _smallest(bounds, min(k + SPARE_GROUPS, bounds.shape[1]))
    squares, rows, proven = _best_of_shortlists(points, count, queries, groups, normalization.scale, k)
    if not is_complete:
        proven = proven & ((squares[:, -1] == 0) | (squares[:, -1] <= bounds[:, -1]))

    def brute_force_one(state: tuple[Array, ...]) -> tuple[Array, ...]:
        distances, rows, proven = state
        query = core.argmin(proven)
        exact_distances, exact_rows = _brute_force(
            points, count, core.dynamic_slice_axis(queries, query, 1), k
        )
        return (
            core.dynamic_update_axis(distances, exact_distances, query),
            core.dynamic_update_axis(rows, exact_rows, query),
            proven | (core.iota(len(queries)) == query),
        )

    start = core.sqrt(squares) / normalization.scale, rows, proven | ~is_finite
    distances, rows, _ = core.while_loop(lambda state: ~core.all(state[2]), brute_force_one, start)
    return distances, rows, is_finite
