"""The nearest points to each query: a float32 product makes a shortlist, and differences decide."""

from __future__ import annotations

import functools
import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide
from tpuapps.linalg.points.distances import (
    Normalization,
    lesser,
    norms,
    relative_error,
    row_minima,
    row_sums,
    squared_norms,
    underflow_limit,
)
from tpuapps.ops.factor.stacks import matmul
from tpuapps.runtime import current_target

# Points are shortlisted in groups, by the best score of each, which leaves far fewer scores to select from.
GROUP = 16
SPARE_GROUPS = 6
# Scores of so many points at a time stay in the cache until their groups' best are known.
POINTS_PER_PRODUCT = 1024
QUERIES_PER_GATHER = 32
_CACHED_VALUES = 1 << 18
_VALUES_PER_GROUP = 2048
# Selecting by repeated passes is faster than sorting up to so many.
_MOST_PASSES, _MOST_PASSES_ON_A_TPU = 32, 256


def shortlist_shape(points: int, dimensions: int, k: int) -> tuple[int, int]:
    """How many groups a query's shortlist has, and how many points are in each."""
    # The bound on a product's rounding grows with the dimensions, so more points come within it.
    groups, size = k + SPARE_GROUPS + dimensions // 256, GROUP
    # Long rows cost more to measure than their scores cost to select from.
    while size > 1 and size * dimensions > max(_VALUES_PER_GROUP, GROUP * points / (size * groups)):
        size //= 2
    return min(groups, ceil_divide(points, size)), size


def _cached_rows(count: int, width: int, most: int) -> int:
    """A divisor of `count`, up to `most`. On a CPU, so many rows of `width` values stay in the cache."""
    while current_target().prefers_cached_blocks and most > 1 and most * width > _CACHED_VALUES:
        most //= 2
    return math.gcd(count, most)


def _smallest(values: Array, count: int, names: Array | None = None) -> tuple[Array, Array]:
    """The smallest values of each row, ascending, with their columns or their distinct `names`."""
    is_tpu = not current_target().has_fast_gather  # where `top_k` sorts whole rows
    uses_passes = count <= (_MOST_PASSES_ON_A_TPU if is_tpu else _MOST_PASSES)
    if values.dtype == np.float32 and not (is_tpu and uses_passes):
        negated, columns = core.bind("top_k", -values, count=count)
        return -negated, columns if names is None else core.gather_along_axis(names, columns)
    keys = core.broadcast_to(core.iota(values.shape[1]) if names is None else names, values.shape)
    if not uses_passes:
        ordered, order = core.sort_together(values, keys)
        return ordered[:, :count], order[:, :count]

    def take_next(last: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """The values are only read: what is left of them follows from the last that was taken."""
        value, key = last[0][:, None], last[1][:, None]
        is_left = (values > value) | ((values == value) & (keys > key))
        least = row_minima(core.where(is_left, values, np.inf))
        first = row_minima(core.where(is_left & (values == least[:, None]), keys, np.iinfo(np.int32).max))
        return (least, first), (least, first)

    start = core.full(len(values), -np.inf, values.dtype), core.full(len(values), -1, np.int32)
    _, (found, places) = core.scan(take_next, start, length=count)
    return found.T, places.T


def _best_of_groups(
    points: Array, count: Array, queries: Array, normalization: Normalization, group: int
) -> tuple[Array, Array]:
    """For each query and group, a lower bound on the scaled squared distances; and whether all is finite."""
    # A product of fewer points than queries would spend its time on reading those.
    width = min(points.shape[1], _CACHED_VALUES // max(len(queries), 4 * GROUP))
    size = _cached_rows(len(points), width, POINTS_PER_PRODUCT)
    kept = 1 - relative_error(points.shape[1], np.float32)
    queries = core.astype(normalization.apply(queries), np.float32)
    doubled, query_squares = (2 * queries).T, squared_norms(queries)

    def score(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        all_best, total = state
        start = number * size
        block = core.astype(normalization.apply(core.dynamic_slice_axis(points, start, size)), np.float32)
        squares = squared_norms(block)
        offsets = core.where(start + core.iota(size) < count, kept * squares, np.inf)
        scores = core.reshape(offsets[:, None] - matmul(block, doubled), (-1, group, len(queries)))
        if current_target().reduces_rows_slowly:
            best = functools.reduce(lesser, [scores[:, member] for member in range(group)])
        else:
            best = core.min(scores, axis=1, has_nan=False)
        return core.dynamic_update_axis(all_best, best, start // group), total + core.sum(squares)

    unscored = core.full((len(points) // group, len(queries)), np.inf, np.float32)
    best, total = core.fori_loop(0, (count + size - 1) // size, score, (unscored, core.sum(query_squares)))
    return best.T + (kept * query_squares - underflow_limit(np.float32))[:, None], ~core.isnan(total)


def _measured(grouped: Array, queries: Array, groups: Array, scale: Array) -> Array:
    """The scaled squared distances to the points of each query's `groups`. Only an equal point gives zero."""
    size = _cached_rows(len(queries), groups.shape[1] * math.prod(grouped.shape[1:]), QUERIES_PER_GATHER)
    least_square = underflow_limit(grouped.dtype) * 1e-13

    def measure(chosen: Array, asked: Array) -> Array:
        candidates = core.reshape(core.gather(grouped, chosen), (size, -1, asked.shape[1]))
        differences = (candidates - asked[:, None]) * scale
        squares = differences * differences
        return row_sums(core.where(candidates == asked[:, None], squares, squares + least_square))

    return core.map_row_blocks(measure, size, groups, queries)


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
    listed, group = shortlist_shape(len(points), points.shape[1], k)
    bounds, is_finite = _best_of_groups(points, count, queries, normalization, group)
    is_complete = listed == bounds.shape[1]
    bounds, groups = _smallest(bounds, listed)
    grouped = core.reshape(points, (-1, group, points.shape[1]))
    rows = core.reshape(groups[:, :, None] * group + core.iota(group), (len(queries), -1))
    squares = core.where(rows < count, _measured(grouped, queries, groups, normalization.scale), np.inf)
    squares, rows = _smallest(squares, k, rows)
    in_range = ((squares == 0) | (squares >= underflow_limit(points.dtype))) & (squares < np.inf)
    proven = core.all(in_range | (core.iota(k) >= count), axis=1)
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
