"""The kernel of k-means: one step of Lloyd's iteration."""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.points.distances import (
    FARTHEST,
    Normalization,
    norms,
    relative_error,
    row_minima,
    squared_norms,
    underflow_limit,
)
from tpuapps.ops.factor.factorizations import epsilon
from tpuapps.ops.factor.stacks import matmul
from tpuapps.runtime import current_target

# Coordinates whose squares are at most so many times those of their offsets sum about as exactly.
_MOST_CANCELLATION = 16
# Unlike offsets, a cluster's coordinates do not cancel, so their sum drifts if more are added one by one.
_LONGEST_SUM = 512


def _least_of_rows(scores: Array) -> tuple[Array, Array]:
    """Each row's minimum and its column. Two plain minima are vector instructions, and `argmin` is not."""
    least = row_minima(scores)
    # The test for NaN also keeps XLA from writing the minima out at the size of the scores.
    is_worse = scores > core.where(core.isnan(least), np.inf, least)[:, None]
    # A compiler may round the scores anew for that, so that none is least. The last then stands in.
    columns = core.where(is_worse, scores.shape[1] - 1, core.iota(scores.shape[1]))
    return least, row_minima(columns)


def _labels_by_differences(points: Array, centers: Array) -> Array:
    def try_center(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        distances = norms(points - core.dynamic_slice_axis(centers, number, 1))
        return core.minimum(distances, best[0]), core.where(distances < best[0], number, best[1])

    start = core.full(len(points), np.inf, points.dtype), core.zeros(len(points), np.int32)
    return core.fori_loop(0, len(centers), try_center, start)[1]


def _own_centers(centers: Array, labels: Array) -> Array:
    """By a one-hot product, where that is quicker than a gather. It is exact in float32, or not finite."""
    target = current_target()
    pays = target.seconds(products=centers.size, dtype="float32") < target.seconds(gathered=1)
    if target.has_fast_gather or centers.dtype != np.float32 or not pays:
        return core.gather(centers, labels)
    return matmul(core.astype(labels[:, None] == core.iota(len(centers)), centers.dtype), centers)


def _counts_by_label(labels: Array, clusters: int) -> Array:
    if current_target().has_matrix_unit:
        return core.sum(core.iota(clusters)[:, None] == labels, 1, np.int32)
    return core.scatter(core.zeros(clusters, np.int32), labels, 1, "add")


def _sums_by_label(offsets: Array, labels: Array, clusters: int) -> Array:
    """The label -1 drops a row."""
    if current_target().has_matrix_unit:
        return matmul(core.astype(core.iota(clusters)[:, None] == labels, offsets.dtype), offsets)
    sums = core.scatter(core.zeros((clusters, offsets.shape[1]), offsets.dtype), labels, offsets, "add")
    # XLA would turn total + scatter(zeros) into scatter(total), which is one long sum that drifts.
    return core.barrier(sums)[0]


def lloyd_step(
    points: Array, step: tuple[Array, Array, Array], *, scale: float, block: int
) -> dict[str, Array]:
    """Label the first `count` of `points * scale`, and sum their offsets from their centres.

    A label names the nearest centre, or one whose squared distance is within √ε of the least. Each block
    takes the first of three ways that proves this. The first gives distances only to within √ε too, so it
    needs `may_estimate`. The others measure offsets, which keep all their digits far from the origin.
    """
    count, centers, may_estimate = step
    normalization = Normalization.fit(centers, len(centers))
    normalized_centers, unit = normalization.apply(centers), normalization.scale
    center_squares, doubled = squared_norms(normalized_centers), 2 * normalized_centers.T
    largest_center = core.max(center_squares, has_nan=False)
    error, tiny = relative_error(points.shape[1], points.dtype), underflow_limit(points.dtype)
    slack = math.sqrt(epsilon(points.dtype, current_target()))
    cancellation = min(slack / (2 * error), _MOST_CANCELLATION)

    def add_block(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        all_labels, all_distances, all_sums, all_counts = state
        start = number * block
        is_real = start + core.iota(block) < count

        def rows() -> Array:
            """Read afresh at each use, which spares a copy."""
            return core.dynamic_slice_axis(points, start, block) * scale

        def scores() -> Array:
            return (1 - error) * center_squares - products

        def counted(labels: Array) -> Array:
            return _counts_by_label(core.where(is_real, labels, -1), len(centers))

        def summed(labels: Array, offsets: Array) -> Array:
            return _sums_by_label(offsets, core.where(is_real, labels, -1), len(centers))

        def by_products_alone() -> tuple[Array, ...]:
            sums = summed(labels, normalized) - core.astype(sizes, points.dtype)[:, None] * normalized_centers
            return labels, core.sqrt(estimates) / unit, sums / unit, sizes

        def by_own_centers() -> tuple[Array, ...]:
            others = core.where(core.iota(len(centers)) == labels[:, None], np.inf, scores())
            second_nearest = row_minima(others) + (1 - error) * lengths
            offsets = rows() - _own_centers(centers, labels)
            squares = core.where(is_real, squared_norms(offsets * unit), 0)
            sums = summed(labels, offsets)
            # A square that may have underflowed counts as the largest that could have.
            is_proven = (core.maximum(squares, tiny) <= second_nearest * (1 + slack)) & (squares < np.inf)
            return core.cond(
                core.all(is_proven | ~is_real) & core.any(squares >= tiny),
                lambda: (labels, core.sqrt(squares) / unit, sums, sizes),
                by_all_centers,
            )

        def by_all_centers() -> tuple[Array, ...]:
            exact = _labels_by_differences(rows(), centers)
            offsets = rows() - core.gather(centers, exact)
            return exact, norms(offsets), summed(exact, offsets), counted(exact)

        normalized = normalization.apply(rows())
        products, lengths = matmul(normalized, doubled), squared_norms(normalized)
        least, labels = _least_of_rows(scores())
        estimates, sizes = least + lengths, counted(labels)
        # A product's rounding is small beside a distance that is not much less than the lengths in it.
        own_center = core.minimum(largest_center, 2 * (lengths + estimates))
        is_clear = (lengths + own_center + tiny <= cancellation * estimates) & (estimates < FARTHEST)
        is_short = current_target().has_matrix_unit or core.max(sizes) <= _LONGEST_SUM
        chosen, distances, sums, counts = core.cond(
            may_estimate & is_short & core.all(is_clear | ~is_real), by_products_alone, by_own_centers
        )
        return (
            core.dynamic_update_axis(all_labels, chosen, start),
            core.dynamic_update_axis(all_distances, core.where(is_real, distances, 0), start),
            all_sums + sums,
            all_counts + counts,
        )

    empty = (
        core.zeros(len(points), np.int32),
        core.zeros(len(points), points.dtype),
        core.zeros_like(centers),
        core.zeros(len(centers), np.int32),
    )
    labels, distances, sums, counts = core.fori_loop(0, (count + block - 1) // block, add_block, empty)
    farthest = core.argmax(distances)
    return {
        "labels": labels,
        "checksum": core.sum(labels * (core.iota(len(points)) + 1), dtype=np.int32),
        "sums": sums,
        "counts": counts,
        "spread": norms(distances),
        "outlier": core.dynamic_slice_axis(points, farthest, 1)[0] * scale,
        "outlier_distance": distances[farthest],
    }
