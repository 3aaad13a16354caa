"""Exact k nearest neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import ceil_divide, checks, round_up
from tpuapps.core.tiles import Sink, Source
from tpuapps.linalg.inputs import as_points, real_dtype
from tpuapps.linalg.points.neighbor_kernel import (
    GROUP,
    POINTS_PER_PRODUCT,
    QUERIES_PER_GATHER,
    nearest,
    shortlist_shape,
)
from tpuapps.ops.operands import is_tracing, whole_number
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    UnsupportedError,
    Work,
    cores,
    explainable,
    like_inputs,
    spans,
)
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.tiling.sinks import open_sinks

_MOST_QUERIES_PER_PIECE = 2048
# On a CPU, pieces that share all the points are smaller: their scores stay in the cache of one core.
_MOST_QUERIES_PER_CORE = 256
_MATRIX_UNIT_SIDE = 128
_MOST_POINTS_PER_PIECE = 1 << 18
# Beyond this, a k-d tree visits most points anyway.
_MOST_TREE_DIMENSIONS = 16
_QUERIES_WORTH_THREADS = 256
_VALUES_PER_SCAN = 1 << 15
# Squares stay finite below 2⁴⁸⁰. A difference in the last bit of 2⁻⁴²⁰ still has a normal square.
_TREE_EXPONENT = 480
_TREE_EXPONENT_RANGE = 900
_LEAST_TREE_DISTANCE = 2.0**-420
# Measuring a distance without squares takes as long as so many of the tree's visits.
_COST_OF_MEASURING = 10


class Neighbors(NamedTuple):
    """Both are shaped (queries, k), nearest first.

    >>> knn([[0.0], [5.0]], [[4.0]]).indices
    array([[1]])
    """

    distances: Any
    indices: Any


@dataclass(frozen=True)
class Search:
    points: Source
    queries: Source
    k: int
    dtype: np.dtype
    out: tuple[Sink, ...] | None = None

    @cached_property
    def exponent_range(self) -> tuple[int, int]:
        """The binary exponents of the least and the greatest coordinate, zeros aside."""
        least, greatest = math.inf, 0.0
        for table in (self.points, self.queries):
            for rows in spans(table.shape[0], _VALUES_PER_SCAN // table.shape[1] + 1):
                magnitudes = np.abs(table[rows], dtype=np.float64)
                if not np.isfinite(largest := magnitudes.max()):
                    _refuse_not_finite()
                magnitudes[magnitudes == 0] = np.inf
                least, greatest = min(least, magnitudes.min()), max(greatest, largest)
        return math.frexp(least)[1], math.frexp(greatest)[1]

    @property
    def may_underflow(self) -> bool:
        """Whether the coordinates differ so much in size that no one scale suits all their squares."""
        return self.dtype == np.float64 and bool(np.ptp(self.exponent_range) > _TREE_EXPONENT_RANGE)

    def destination(self) -> Neighbors:
        shape = self.queries.shape[0], self.k
        return Neighbors(*(self.out or (np.empty(shape, self.dtype), np.empty(shape, np.int64))))


def _example() -> Search:
    points = np.random.default_rng(0).normal(size=(260, 4)).astype(np.float32)
    return Search(points[:256], points[256:], 2, points.dtype)


KNN: Operation[Search, Neighbors] = Operation("linalg.knn", example=_example)


def _refuse_not_finite(_: float = 0) -> NoReturn:
    raise ValueError("linalg.knn: points and queries must not contain infs or NaNs. Drop or fill those rows.")


@KNN.register
class ByProducts(Strategy[Search, Neighbors]):
    name = "matmul"
    uses_one_core = True
    kernel = staticmethod(nearest)

    def work(self, problem: Search, target: Target) -> Work:
        (points, dimensions), queries = problem.points.shape, problem.queries.shape[0]
        shortlisted = queries * math.prod(shortlist_shape(points, dimensions, problem.k))
        return Work(
            products=points * queries * dimensions,
            elementwise=32 * points * queries + 32 * shortlisted * (dimensions + problem.k),
            transferred=(points + queries) * dimensions * problem.dtype.itemsize,
        )

    def loop_steps(self, problem: Search) -> float:
        gathers = problem.queries.shape[0] / QUERIES_PER_GATHER + 1
        return 5 * problem.points.shape[0] / POINTS_PER_PRODUCT + gathers * (5 + problem.k)

    def _bytes(self, problem: Search, points: int, queries: int) -> int:
        row = problem.points.shape[1] * problem.dtype.itemsize
        listed, group = shortlist_shape(points, problem.points.shape[1], problem.k)
        shortlist = listed * group
        scores = 4 * queries * (2 * min(points, POINTS_PER_PRODUCT) + 3 * points // group + 5 * shortlist)
        return (
            2 * (points + queries) * (row + 8)
            + scores
            + points * row * getattr(problem.points, "is_stored", False)  # the block that is read ahead
            + 2 * min(queries, QUERIES_PER_GATHER) * shortlist * (row + 8)
        )

    def _most_queries(self, problem: Search, budget: Budget, points: int) -> int:
        if budget.target.has_tiled_layout:
            # The groups' scores then take half the points' memory, and selecting from them a few times that.
            row_bytes = problem.points.shape[1] * problem.dtype.itemsize
            return min(max(row_bytes * GROUP // 8, _MATRIX_UNIT_SIDE), _MOST_QUERIES_PER_PIECE)
        fits = self._bytes(problem, points, _MOST_QUERIES_PER_CORE) <= budget.nbytes
        shares_points = budget.target.prefers_cached_blocks and points >= problem.points.shape[0] and fits
        return _MOST_QUERIES_PER_CORE if shares_points else _MOST_QUERIES_PER_PIECE

    def _sizes(self, problem: Search, budget: Budget) -> tuple[int, int]:
        """How many points and queries go in one piece."""
        all_points, all_queries = problem.points.shape[0], problem.queries.shape[0]
        if budget.inline:
            step = GROUP if all_points < POINTS_PER_PRODUCT else POINTS_PER_PRODUCT
            return round_up(all_points, step), all_queries

        def evenly(total: int, most: int, least: int) -> int:
            return budget.bucket(ceil_divide(total, ceil_divide(total, most)), least)

        points = evenly(all_points, _MOST_POINTS_PER_PIECE, GROUP)
        # A piece may take some seconds, since each one passes over its points afresh.
        timely = 4 * budget.timely(all_queries) * ceil_divide(all_points, points)
        most = min(self._most_queries(problem, budget, points), timely)
        queries = evenly(all_queries, max(most, QUERIES_PER_GATHER), 1)
        while self._bytes(problem, points, queries) > budget.nbytes and (points > GROUP or queries > 1):
            if points > max(GROUP, 16 * queries) or queries == 1:
                points = budget.bucket(points // 2)
            else:
                queries //= 2
        budget.require(self._bytes(problem, points, queries))
        return points, queries

    def split(self, problem: Search, budget: Budget) -> Sequence[Piece]:
        points, queries = self._sizes(problem, budget)
        options, nbytes = {"k": min(problem.k, points)}, self._bytes(problem, points, queries)

        def tiles(source: Source, size: int, fill: Any) -> list[tuple[slice, Tile]]:
            return [
                (rows, Tile(source, (rows,), (size,), fill, problem.dtype))
                for rows in spans(source.shape[0], size)
            ]

        products = ceil_divide(points, POINTS_PER_PRODUCT)
        blocks = tiles(problem.points, points, 0)
        return [
            Piece(
                [block, np.int32(among.stop - among.start), asked], options, nbytes, (rows, among), products
            )
            for rows, asked in tiles(problem.queries, queries, "edge")
            for among, block in blocks
        ]

    def combine(self, problem: Search, outputs: Outputs) -> Neighbors:
        if is_tracing():
            distances, indices, is_finite = next(outputs)[1]
            checks.require(is_finite, 0.0, _refuse_not_finite)
            return Neighbors(distances, indices.astype(np.int64))
        result = problem.destination()
        best: list[np.ndarray] = []
        for piece, (distances, indices, is_finite) in outputs:
            if not is_finite:
                _refuse_not_finite()
            rows, among = piece.where
            real = slice(rows.stop - rows.start), slice(among.stop - among.start)
            found = [np.asarray(distances)[real], np.asarray(indices)[real].astype(np.int64) + among.start]
            if among.start:
                found = [np.concatenate(pair, axis=1) for pair in zip(best, found, strict=True)]
                order = np.argsort(found[0], axis=1, kind="stable")[:, : problem.k]
                found = [np.take_along_axis(part, order, axis=1) for part in found]
            best = found
            if among.stop == problem.points.shape[0]:
                result.distances[rows], result.indices[rows] = best
        return result


def _tree_threads(problem: Search) -> int:
    return cores() if problem.queries.shape[0] >= _QUERIES_WORTH_THREADS else 1


@KNN.register
class ByTree(HostStrategy[Search, Neighbors]):
    def work(self, problem: Search, target: Target) -> Work:
        if not all(type(x) is np.ndarray for x in (problem.points, problem.queries)):
            raise UnsupportedError("a k-d tree needs all the points in the host's memory")
        (points, dimensions), queries = problem.points.shape, problem.queries.shape[0]
        visited = min(points, (problem.k + 10) * 2.0 ** min(0.8 * dimensions, 2 * _MOST_TREE_DIMENSIONS))
        if problem.may_underflow:
            visited = points * _COST_OF_MEASURING
        # Building the tree passes over the points twice at each level.
        touched = 2 * points * math.log2(points + 1) + queries * visited
        return Work(host_calls=5, host_steps=touched * (10 + dimensions))

    def run(self, problem: Search) -> Neighbors:
        from scipy.spatial import KDTree

        # The tree squares differences as they are, so they are scaled to the middle of float64's range.
        exponent = problem.exponent_range[1] - _TREE_EXPONENT
        points, queries = (np.asarray(x, np.float64) for x in (problem.points, problem.queries))
        scaled, indices = KDTree(np.ldexp(points, -exponent)).query(
            np.ldexp(queries, -exponent), range(1, problem.k + 1), workers=_tree_threads(problem)
        )
        result = problem.destination()
        with np.errstate(over="ignore"):
            distances = np.ldexp(scaled, exponent)
            is_tiny = (scaled < _LEAST_TREE_DISTANCE) & problem.may_underflow
            for row in np.flatnonzero(is_tiny.any(axis=1)):
                if (points[indices[row, is_tiny[row]]] != queries[row]).any():
                    # Squares may have underflowed, so this query is measured against every point.
                    norms = np.hypot.reduce(points - queries[row], axis=1, initial=0)
                    indices[row] = np.argsort(norms)[: problem.k]
                    distances[row] = norms[indices[row]]
            result.distances[:], result.indices[:] = distances, indices
        return result


@explainable
def knn(points: Any, queries: Any, k: int = 1, *, out: Any = None, strategy: str = "auto") -> Neighbors:
    """The Euclidean distances to, and the indices of, the `k` nearest `points` of each of the `queries`.

    Both inputs have a row for each point. The answer is exact, also far from the origin; of points at the
    same distance, any may be given. `out` is a pair of arrays or paths to write to.

    >>> from tpuapps import linalg
    >>> linalg.knn([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]], [[3.0, 4.0]], k=2)
    Neighbors(distances=array([[0., 5.]]), indices=array([[1, 0]]))
    """
    require_aligned("linalg.knn", {"points": -1, "queries": -1}, points=points, queries=queries)
    points, queries = as_points("linalg.knn", "points", points), as_points("linalg.knn", "queries", queries)
    if points.shape[1] != queries.shape[1]:
        raise ValueError(
            f"linalg.knn: points have {points.shape[1]} dimensions, but queries have {queries.shape[1]}."
        )
    k = whole_number("linalg.knn", "k", k, most=points.shape[0], of="the number of points")
    shape = queries.shape[0], k
    dtype = real_dtype("linalg.knn", points, queries)
    with open_sinks(
        "linalg.knn", out, [(shape, dtype), (shape, np.int64)], inputs=(points, queries)
    ) as sinks:
        problem = Search(core.stop_gradient(points), core.stop_gradient(queries), k, dtype, sinks)
        result = KNN.run(problem, strategy) if queries.shape[0] else problem.destination()
    if sinks:
        return result
    distances, indices = (like_inputs(part, points, queries) for part in result)
    if core.is_differentiating():  # at no distance, the slope is taken as zero
        squares = core.sum((core.gather(points, indices) - core.expand_dims(queries, 1)) ** 2, -1, dtype)
        distances = core.with_slope_of(distances, core.where(squares > 0, core.sqrt(squares), 0))
    return Neighbors(distances, indices)
