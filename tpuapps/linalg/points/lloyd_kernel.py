"""The kernel of k-means: one step of Lloyd's iteration."""

from __future__ import annotations

import math

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.points.distances import (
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


def _row_argmin(scores: Array) -> Array:
    """`argmin` of each row. On a CPU, two plain minima of floats are faster: they are vector instructions."""
    if not current_target().reduces_rows_slowly:
        return core.argmin(scores, axis=1)
    least = row_minima(scores)[:, None]
    # The test for NaN also keeps XLA from writing the minima out at the size of the scores.
    is_worse = scores > core.where(core.isnan(least), np.inf, least)
    # A compiler may round the scores anew for that, so that none is least. The last then stands in.
    columns = core.where(is_worse, scores.shape[1] - 1, core.iota(scores.shape[1], np.float32))
    return core.astype(row_minima(columns), np.int32)


def _labels_by_products(points: Array, centers: Array) -> tuple[Array, Array]:
    """For normalised points: the centre of each, and a lower bound on the squared distance to any other."""
    kept = 1 - relative_error(points.shape[1], points.dtype)
    scores = kept * squared_norms(centers) - matmul(points, 2 * centers.T)
    labels = _row_argmin(scores)
    others = core.where(core.iota(len(centers)) == labels[:, None], np.inf, scores)
    return labels, row_minima(others) + kept * squared_norms(points)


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


def _sums_by_label(offsets: Array, labels: Array, clusters: int) -> tuple[Array, Array]:
    """Each cluster's sum and count. The label -1 drops a row."""
    if current_target().has_matrix_unit:
        is_member = core.iota(clusters)[:, None] == labels
        return matmul(core.astype(is_member, offsets.dtype), offsets), core.sum(is_member, 1, np.int32)
    sums = core.scatter(core.zeros((clusters, offsets.shape[1]), offsets.dtype), labels, offsets, "add")
    # XLA would turn total + scatter(zeros) into scatter(total), which is one long sum that drifts.
    return core.barrier(sums)[0], core.scatter(core.zeros(clusters, np.int32), labels, 1, "add")


def lloyd_step(points: Array, count: Array, centers: Array, *, scale: float, block: int) -> dict[str, Array]:
    """Label the first `count` of `points * scale`, and sum their offsets from their centres.

    A label names the nearest centre, or one whose squared distance is within √ε of the least. Offsets keep
    all their digits far from the origin, as coordinates would not.
    """
    normalization = Normalization.fit(centers, len(centers))
    normalized_centers = normalization.apply(centers)
    least = underflow_limit(points.dtype)
    slack = 1 + math.sqrt(epsilon(points.dtype, current_target()))

    def are_proven(distances: Array, second_nearest: Array) -> Array:
        squares = (distances * normalization.scale) ** 2
        return core.all(core.maximum(squares, least) <= second_nearest * slack)

    def add_block(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        all_labels, all_distances, all_sums, all_counts = state
        start = number * block
        is_real = start + core.iota(block) < count

        def rows() -> Array:
            """Read afresh at each use, which spares a copy."""
            return core.dynamic_slice_axis(points, start, block) * scale

        def summed(labels: Array, offsets: Array) -> tuple[Array, Array]:
            return _sums_by_label(offsets, core.where(is_real, labels, -1), len(centers))

        def recheck() -> tuple[Array, ...]:
            exact = core.cond(
                are_proven(norms(rows() - core.gather(centers, labels)), second_nearest),
                lambda: labels,
                lambda: _labels_by_differences(rows(), centers),
            )
            offsets = rows() - core.gather(centers, exact)
            return exact, norms(offsets), *summed(exact, offsets)

        labels, second_nearest = _labels_by_products(normalization.apply(rows()), normalized_centers)
        second_nearest = core.where(is_real, second_nearest, np.inf)
        offsets = rows() - _own_centers(centers, labels)
        squares = core.where(is_real, squared_norms(offsets), 0)
        usual = labels, core.sqrt(squares), *summed(labels, offsets)
        # A square that may have underflowed counts as the largest that could have.
        is_sound = are_proven(core.sqrt(core.maximum(squares, least)), second_nearest)
        in_range = core.any(squares >= least) & core.all(squares < np.inf)
        chosen, distances, sums, counts = core.cond(is_sound & in_range, lambda: usual, recheck)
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
        "sums": sums,
        "counts": counts,
        "spread": norms(distances),
        "outlier": core.dynamic_slice_axis(points, farthest, 1)[0] * scale,
        "outlier_distance": distances[farthest],
    }
