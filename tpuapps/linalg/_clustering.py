"""k-means: greedy k-means++ seeds, then Lloyd's iteration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.core.tiles import Source
from tpuapps.linalg._distances import nearest_center
from tpuapps.linalg._inputs import (
    as_count,
    as_numbers,
    as_points,
    cast,
    distance_dtype,
    real_dtype,
    require_finite,
)
from tpuapps.linalg.resident import Residents, by_memory_alone
from tpuapps.numpy.linalg._stacks import balancing_scale
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    explainable,
    like_inputs,
    spans,
)

# Seeds are drawn from a sample, so that they do not depend on how the points are cut into batches.
_LEAST_SAMPLE = 2048
_SAMPLE_PER_CLUSTER = 32
_USUAL_ITERATIONS = 20
_CPU_PIECE_BYTES = 16 << 20


class Clusters(NamedTuple):
    """`inertia` is the sum of the squared distances from the points to their centres."""

    centers: Any
    labels: Any
    inertia: float
    iterations: int


@dataclass(frozen=True)
class Seeding:
    """`draws` holds a row of uniform numbers for each centre, one for each candidate that is tried."""

    sample: Any
    draws: np.ndarray


@dataclass(frozen=True)
class Clustering:
    """What is left of the iteration. The last round only labels the points."""

    points: Source
    centers: np.ndarray
    most_iterations: int
    tolerance: float
    iterations: int = 0
    is_settled: bool = False
    residents: Residents = field(default_factory=Residents)

    @property
    def is_last(self) -> bool:
        return self.is_settled or self.iterations >= self.most_iterations


def _example_points() -> np.ndarray:
    return (np.random.default_rng(0).normal(size=(30, 2)) + 10 * (np.arange(30) % 3)[:, None]).astype(
        np.float32
    )


SEED: Operation[Seeding, np.ndarray] = Operation(
    "linalg.kmeans_seeds", example=lambda: Seeding(_example_points(), np.full((3, 2), 0.3))
)
KMEANS: Operation[Clustering, Clusters] = Operation(
    "linalg.kmeans", example=lambda: Clustering(_example_points(), _example_points()[:3], 5, 0.0)
)


@SEED.register
class GreedySeeds(Strategy[Seeding, np.ndarray]):
    """Draws candidates in proportion to their squared distance from the centres so far; keeps the best."""

    name = "gather"

    @staticmethod
    def kernel(sample: Array, count: Array, draws: Array) -> Array:
        scale = balancing_scale(core.max(core.abs(0.5 * sample - 0.5 * sample[:1])))
        is_real = core.iota(len(sample)) < count

        def choose(state: tuple[Array, Array], uniform: Array) -> tuple[tuple[Array, Array], Array]:
            nearest, weights = state
            cumulative = core.accumulate(weights, "add")
            rows = core.sum(cumulative <= uniform[:, None] * cumulative[-1], axis=1, dtype=np.int32)
            candidates = core.gather(sample, core.minimum(rows, count - 1))
            differences = (sample - candidates[:, None]) * scale
            squares = core.minimum(core.sum(differences * differences, axis=2), nearest)
            best = core.argmin(core.sum(squares, axis=1))
            return (squares[best], squares[best]), candidates[best]

        start = core.astype(core.where(is_real, np.inf, 0), sample.dtype), core.astype(is_real, sample.dtype)
        return core.scan(choose, start, core.astype(draws, sample.dtype))[1]

    def cost(self, problem: Seeding, target: Target) -> float:
        return target.seconds(elementwise=4 * problem.draws.size * math.prod(problem.sample.shape))

    def loop_steps(self, problem: Seeding) -> float:
        return 3 * len(problem.draws)

    def split(self, problem: Seeding, budget: Budget) -> Sequence[Piece]:
        count, dimensions = problem.sample.shape
        size = budget.bucket(count)
        nbytes = size * (dimensions + 3 * problem.draws.shape[1]) * problem.sample.dtype.itemsize
        budget.require(nbytes)
        sample = Tile(problem.sample, (slice(count),), (size,), "edge")
        return [Piece([sample, np.int32(count), problem.draws], nbytes=nbytes)]

    def combine(self, problem: Seeding, outputs: Outputs) -> np.ndarray:
        return core.to_host(next(outputs)[1])


@KMEANS.register
class Lloyd(Strategy[Clustering, Clusters]):
    """Each round is one iteration. It sums the points' offsets from their centres: those keep all their
    digits.
    """

    name = "matmul"
    uses_one_core = True

    @staticmethod
    def kernel(points: Array, count: Array, centers: Array) -> dict[str, Array]:
        is_real = core.iota(len(points)) < count
        labels = nearest_center(points, centers)
        offsets = points - core.gather(centers, labels)
        scale = balancing_scale(core.max(core.abs(offsets)))
        squares = core.where(is_real, core.sum((offsets * scale) ** 2, axis=1), 0)
        sums, counts = ops.segment_sum((offsets, None), core.where(is_real, labels, -1), len(centers))
        return {
            "labels": labels,
            "sums": sums,
            "counts": counts,
            "spread": core.sqrt(core.sum(squares)) / scale,
            "outlier": points[core.argmax(squares)],
            "outlier_distance": core.sqrt(core.max(squares)) / scale,
        }

    def _rounds_left(self, problem: Clustering) -> int:
        return (
            1 if problem.is_last else min(problem.most_iterations - problem.iterations, _USUAL_ITERATIONS) + 1
        )

    def cost(self, problem: Clustering, target: Target) -> float:
        (count, dimensions), clusters = problem.points.shape, len(problem.centers)
        return self._rounds_left(problem) * target.seconds(
            products=count * dimensions * clusters,
            dtype=problem.centers.dtype,
            elementwise=30 * count * (clusters + dimensions),
        )

    def rounds(self, problem: Clustering, budget: Budget) -> int:
        return self._rounds_left(problem)

    def loop_steps(self, problem: Clustering) -> float:
        return 8 * self._rounds_left(problem)

    def split(self, problem: Clustering, budget: Budget) -> Sequence[Piece]:
        (count, dimensions), centers = problem.points.shape, problem.centers
        row_bytes = (4 * dimensions + 2 * len(centers) + 6) * centers.itemsize
        at_most = max(_CPU_PIECE_BYTES // row_bytes, 256) if budget.target.kind == "cpu" else None
        one_round = by_memory_alone(budget)
        size = one_round.batch(count, row_bytes, fixed_bytes=4 * centers.nbytes, at_most=at_most)
        nbytes = size * row_bytes + 4 * centers.nbytes
        keep = problem.residents.keeper(budget, size, nbytes + count * dimensions * centers.itemsize)
        pieces = []
        for rows in spans(count, size):
            points = keep(rows.start, Tile(problem.points, (rows,), (size,), "edge", centers.dtype))
            pieces.append(
                Piece([points, np.int32(rows.stop - rows.start), centers], nbytes=nbytes, where=rows)
            )
        return pieces

    def combine(self, problem: Clustering, outputs: Outputs) -> Clusters:
        sums, counts = np.zeros(problem.centers.shape), np.zeros(len(problem.centers), np.int64)
        labels = np.empty(problem.points.shape[0] if problem.is_last else 0, np.int32)
        spread, outlier, outlier_distance = 0.0, None, 0.0
        for piece, output in outputs:
            sums += np.asarray(output["sums"])
            counts += np.asarray(output["counts"])
            spread = math.hypot(spread, float(output["spread"]))
            if float(output["outlier_distance"]) > outlier_distance:
                outlier, outlier_distance = output["outlier"], float(output["outlier_distance"])
            if problem.is_last:
                labels[piece.where] = np.asarray(output["labels"])[: piece.where.stop - piece.where.start]
        if not math.isfinite(spread):
            raise ValueError("linalg.kmeans: points must not contain infs or NaNs. Drop or fill those rows.")
        centers = problem.centers
        if not problem.is_last:
            centers = (centers + sums / np.maximum(counts, 1)[:, None]).astype(centers.dtype)
            if (
                outlier is not None and not counts.all()
            ):  # an empty cluster starts again at the farthest point
                centers[np.argmin(counts)] = np.asarray(outlier)
        # Until `kmeans` squares it, the inertia is held as its root, which stays in range.
        return Clusters(centers, labels, spread, problem.iterations)

    def resume(self, problem: Clustering, result: Clusters) -> Clustering | None:
        if problem.is_last:
            return None
        shift = np.hypot.reduce((result.centers - problem.centers).ravel(), dtype=np.float64)
        allowed = math.sqrt(problem.tolerance / math.prod(problem.points.shape)) * result.inertia
        return replace(
            problem,
            centers=result.centers,
            iterations=problem.iterations + 1,
            is_settled=abs(shift) <= allowed,
        )


def _seeds(points: Any, k: int, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    count = points.shape[0]
    rows = np.sort(rng.choice(count, min(count, max(_LEAST_SAMPLE, _SAMPLE_PER_CLUSTER * k)), replace=False))
    if isinstance(points, np.ndarray | Array):
        sample = points[rows]
    else:  # an array on disk gives only rectangles
        blocks = spans(count, max(len(rows), 1))
        sample = np.concatenate(
            [
                points[block][rows[(rows >= block.start) & (rows < block.stop)] - block.start]
                for block in blocks
            ]
        )
    draws = rng.random((k, 2 + int(math.log(k))))
    draws[0] = draws[0, 0]  # the first centre is uniform, with no choice among candidates
    return SEED.run(
        Seeding(sample.astype(dtype), draws), stand_in=lambda: np.zeros((k, points.shape[1]), dtype)
    )


@explainable
def kmeans(
    points: Any,
    k: int,
    *,
    init: Any = "k-means++",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    seed: int | None = 0,
    strategy: str = "auto",
) -> Clusters:
    """Group the rows of `points` into `k` clusters, and give their centres and each point's label.

    `init` is "k-means++", which is tried `n_init` times for the least inertia, or the `k` starting centres.
    The iteration ends when the centres' squared movement is at most `tol` times the variance within the
    clusters.

    >>> from tpuapps import linalg
    >>> linalg.kmeans([[0.0], [2.0], [10.0], [12.0]], 2, init=[[0.0], [9.0]])[:2]
    (array([[ 1.],
           [11.]]), array([0, 0, 1, 1], dtype=int32))
    """
    points = as_points("linalg.kmeans", "points", points)
    result_dtype = real_dtype("linalg.kmeans", points)
    dtype = distance_dtype(result_dtype, points)
    k = as_count("linalg.kmeans", "k", k, most=points.shape[0], of="the number of points")
    tries, max_iter = (
        as_count("linalg.kmeans", "n_init", n_init),
        as_count("linalg.kmeans", "max_iter", max_iter),
    )
    if not tol >= 0:
        raise ValueError(f"linalg.kmeans: tol must be zero or more, not {tol!r}.")
    if isinstance(init, str):
        if init != "k-means++":
            raise ValueError(f'linalg.kmeans: init must be "k-means++" or an array of centres, not {init!r}.')
        rng = np.random.default_rng(seed)
        starts: Any = (_seeds(points, k, dtype, rng) for _ in range(tries))
    else:
        starts = [np.array(as_numbers("linalg.kmeans", "init", init), dtype)]
        if starts[0].shape != (k, points.shape[1]):
            raise ValueError(
                f"linalg.kmeans: init must have shape {(k, points.shape[1])}, not {starts[0].shape}."
            )
        require_finite("linalg.kmeans", "init", starts[0])
    residents = Residents()
    runs = (
        KMEANS.run(Clustering(points, start, max_iter, tol, residents=residents), strategy)
        for start in starts
    )
    centers, labels, spread, iterations = min(runs, key=lambda run: run.inertia)
    centers = cast(centers, result_dtype)
    return Clusters(like_inputs(centers, points), like_inputs(labels, points), spread * spread, iterations)
