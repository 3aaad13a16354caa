"""k-means: greedy k-means++ seeds, then Lloyd's iteration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps.core import ceil_divide
from tpuapps.core.tiles import Source
from tpuapps.linalg.inputs import as_numbers, as_points, real_dtype, require_finite
from tpuapps.linalg.points.lloyd_kernel import lloyd_step
from tpuapps.linalg.points.seeding import draw_seeds, example_points
from tpuapps.ops.operands import whole_number
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Tile,
    Work,
    cores,
    explainable,
    like_inputs,
    spans,
)
from tpuapps.runtime.labels import require_aligned

_USUAL_ITERATIONS = 20
# The coordinates and scores of one block of points. A CPU keeps them in its cache.
_CACHED_VALUES, _QUICKLY_COMPILED_VALUES, _MOST_VALUES = 1 << 19, 1 << 21, 1 << 24
_BLOCKS_PER_CPU_PIECE = 4, 64
# Coordinates near the end of their dtype's range are scaled by this, so that their sums stay within it.
_SHRINK = 2.0**-32


class Clusters(NamedTuple):
    """`inertia` is the sum of the squared distances from the points to their centres.

    >>> kmeans([[0.0], [2.0]], 1).centers
    array([[1.]])
    """

    centers: Any
    labels: Any
    inertia: float
    iterations: int


@dataclass(frozen=True)
class Clustering:
    """What is left of the iteration. The last round only labels the points.

    `centers` are those of `points * scale`. `checksums` are those of each piece's labels in the round before.
    """

    points: Source
    centers: np.ndarray
    most_iterations: int
    tolerance: float
    iterations: int = 0
    has_converged: bool = False
    scale: float = 1.0
    checksums: tuple[int, ...] = ()
    residents: Residents = field(default_factory=Residents)

    @property
    def is_last(self) -> bool:
        return self.has_converged or self.iterations >= self.most_iterations


class _Layout(NamedTuple):
    """A piece takes `nbytes` for `share` points, padded to `size`, and labels a `block` at a time."""

    share: int
    size: int
    block: int
    nbytes: int


KMEANS: Operation[Clustering, Clusters] = Operation(
    "linalg.kmeans", example=lambda: Clustering(example_points(), example_points()[:3], 5, 0.0)
)


@KMEANS.register
class Lloyd(Strategy[Clustering, Clusters]):
    """Each round is one iteration."""

    name = "matmul"
    uses_one_core = True
    kernel = staticmethod(lloyd_step)

    def _rounds_left(self, problem: Clustering) -> int:
        return (
            1 if problem.is_last else min(problem.most_iterations - problem.iterations, _USUAL_ITERATIONS) + 1
        )

    def work(self, problem: Clustering, target: Target) -> Work:
        (count, dimensions), clusters = problem.points.shape, len(problem.centers)
        scores = Work(products=dimensions * clusters, dtype=problem.centers.dtype, elementwise=20 * clusters)
        return self._rounds_left(problem) * count * (scores + Work(elementwise=600 + 30 * dimensions))

    def rounds(self, problem: Clustering, budget: Budget) -> int:
        return self._rounds_left(problem)

    def loop_steps(self, problem: Clustering) -> float:
        return 8 * self._rounds_left(problem)

    def _layout(self, problem: Clustering, budget: Budget) -> _Layout:
        count, centers = problem.points.shape[0], problem.centers
        clusters, dimensions = centers.shape
        row_bytes = (dimensions + 3) * centers.itemsize
        block_row_bytes = (3 * dimensions + 2 * clusters + 4) * centers.itemsize
        fixed_bytes = 4 * centers.nbytes
        one_round = budget.by_memory_alone()
        values = _QUICKLY_COMPILED_VALUES if budget.target.compiles_slowly else _MOST_VALUES
        cached = max(
            (_CACHED_VALUES if budget.target.prefers_cached_blocks else values) // (dimensions + clusters),
            128,
        )
        block = one_round.batch(
            count, 2 * (row_bytes + block_row_bytes), fixed_bytes=fixed_bytes, at_most=cached
        )
        fixed_bytes += block * block_row_bytes
        fewest, most = (blocks * block for blocks in _BLOCKS_PER_CPU_PIECE)
        is_serial = budget.target.has_serial_kernels
        largest = one_round.batch(
            count, row_bytes, fixed_bytes=fixed_bytes, at_most=most if is_serial else None
        )
        block = math.gcd(largest, block)
        # Cores wait for each other after every round, so each gets the same few, long pieces.
        threads = max(min(cores(), count // fewest), 1) if is_serial else 1
        pieces = threads * ceil_divide(count, threads * largest)
        share = block * ceil_divide(count, pieces * block)
        size = min(budget.bucket(share), largest)
        return _Layout(share, size, math.gcd(size, block), size * row_bytes + fixed_bytes)

    def split(self, problem: Clustering, budget: Budget) -> Sequence[Piece]:
        count, centers = problem.points.shape[0], problem.centers
        share, size, block, nbytes = self._layout(problem, budget)
        options = {"scale": problem.scale, "block": block}
        may_estimate = np.bool_(not problem.is_last)
        pieces = []
        for rows in spans(count, share):
            points = problem.residents.keep(
                "points", Tile(problem.points, (rows,), (size,), 0, centers.dtype)
            )
            step = np.int32(rows.stop - rows.start), centers, may_estimate
            pieces.append(Piece([points, step], options, nbytes, rows, share // block))
        return pieces

    def combine(self, problem: Clustering, outputs: Outputs) -> Clusters:
        """Until `kmeans` squares it, the inertia is held as its root. It is NaN if any sum is not finite.

        Before the last round, checksums stand in for the labels.
        """
        sums, counts = np.zeros(problem.centers.shape), np.zeros(len(problem.centers), np.int64)
        labels = np.empty(problem.points.shape[0] if problem.is_last else 0, np.int32)
        spread, outlier, outlier_distance = 0.0, None, 0.0
        checksums = []
        for piece, output in outputs:
            checksums.append(int(output["checksum"]))
            with np.errstate(over="ignore", invalid="ignore"):
                sums += np.asarray(output["sums"])
            counts += np.asarray(output["counts"])
            spread = math.hypot(spread, float(output["spread"]))
            if (distance := float(output["outlier_distance"])) > outlier_distance:
                outlier, outlier_distance = output["outlier"], distance
            if problem.is_last:
                labels[piece.where] = np.asarray(output["labels"])[: piece.where.stop - piece.where.start]
        centers = problem.centers
        if not (math.isfinite(spread) and np.isfinite(sums).all()):
            return Clusters(centers, labels, math.nan, problem.iterations)
        if problem.is_last:
            return Clusters(centers / problem.scale, labels, spread / problem.scale, problem.iterations)
        centers = (centers + sums / np.maximum(counts, 1)[:, None]).astype(centers.dtype)
        if outlier is not None and not counts.all():
            centers[np.argmin(counts)] = np.asarray(outlier)  # an empty cluster starts again there
        return Clusters(centers, tuple(checksums), spread, problem.iterations)

    def resume(self, problem: Clustering, result: Clusters) -> Clustering | None:
        if math.isnan(result.inertia):
            if problem.scale == 1:
                return replace(problem, centers=problem.centers * _SHRINK, scale=_SHRINK)
            raise ValueError("linalg.kmeans: points must not contain infs or NaNs. Drop or fill those rows.")
        if problem.is_last:
            return None
        with np.errstate(over="ignore"):
            shifts = np.abs(result.centers - problem.centers, dtype=np.float64)
            shift = np.hypot.reduce(shifts.ravel())
        deviation = result.inertia / math.sqrt(math.prod(problem.points.shape))
        # Rounding may keep a centre moving for ever, so even a tolerance of zero allows for that.
        # Far from the origin, though, a move in the last bits can be a good part of a cluster's width.
        epsilon = float(np.finfo(problem.centers.dtype).eps)
        rounding = 2 * epsilon * np.maximum(np.abs(result.centers, dtype=np.float64), deviation)
        # The sums of a wide cluster round by more than that, but their labels then stay as they are.
        is_rounding = result.labels == problem.checksums or np.all(shifts <= rounding)
        is_noise = is_rounding and np.all(shifts <= math.sqrt(epsilon) * deviation)
        return replace(
            problem,
            centers=result.centers,
            iterations=problem.iterations + 1,
            checksums=result.labels,
            has_converged=bool(is_noise or shift <= math.sqrt(problem.tolerance) * deviation),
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
    clusters, or is mere rounding.

    >>> from tpuapps import linalg
    >>> linalg.kmeans([[0.0], [2.0], [10.0], [12.0]], 2, init=[[0.0], [9.0]])[:2]
    (array([[ 1.],
           [11.]]), array([0, 0, 1, 1], dtype=int32))
    """
    require_aligned("linalg.kmeans", {"points": -1, "init": -1}, points=points, init=init)
    points = as_points("linalg.kmeans", "points", points)
    dtype = real_dtype("linalg.kmeans", points)
    k = whole_number("linalg.kmeans", "k", k, most=points.shape[0], of="the number of points")
    tries, max_iter = (
        whole_number("linalg.kmeans", "n_init", n_init),
        whole_number("linalg.kmeans", "max_iter", max_iter),
    )
    if not tol >= 0:
        raise ValueError(f"linalg.kmeans: tol must be zero or more, not {tol!r}.")
    if isinstance(init, str):
        if init != "k-means++":
            raise ValueError(f'linalg.kmeans: init must be "k-means++" or an array of centres, not {init!r}.')
        rng = np.random.default_rng(seed)
        starts: Any = (draw_seeds(points, k, dtype, rng) for _ in range(tries))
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
    return Clusters(like_inputs(centers, points), like_inputs(labels, points), spread * spread, iterations)
