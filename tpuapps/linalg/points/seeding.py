"""The starting centres of k-means, by greedy k-means++."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.points.distances import Normalization, clamped, squared_norms
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    Work,
    spans,
)

# Seeds are drawn from a sample, so that they do not depend on how the points are cut into batches.
_LEAST_SAMPLE = 2048
_SAMPLE_PER_CLUSTER = 32


@dataclass(frozen=True)
class Seeding:
    """`draws` holds a row of uniform numbers for each centre, one for each candidate that is tried."""

    sample: Any
    draws: np.ndarray


def example_points() -> np.ndarray:
    return (np.random.default_rng(0).normal(size=(30, 2)) + 10 * (np.arange(30) % 3)[:, None]).astype(
        np.float32
    )


SEED: Operation[Seeding, np.ndarray] = Operation(
    "linalg.kmeans_seeds", example=lambda: Seeding(example_points(), np.full((3, 2), 0.3))
)


def greedy_seeds(sample: Array, count: Array, draws: Array) -> Array:
    """Draw candidates in proportion to their squared distance from the centres so far, and keep the best."""
    scale = Normalization.fit(sample, count).scale
    is_real = core.iota(len(sample)) < count

    def choose(state: tuple[Array, Array], uniform: Array) -> tuple[tuple[Array, Array], Array]:
        nearest, weights = state
        cumulative = core.accumulate(weights, "add")
        rows = core.sum(cumulative <= uniform[:, None] * cumulative[-1], axis=1, dtype=np.int32)
        candidates = core.gather(sample, core.minimum(rows, count - 1))
        squares = core.minimum(squared_norms(clamped((sample - candidates[:, None]) * scale)), nearest)
        best = core.argmin(core.sum(squares, axis=1))
        return (squares[best], squares[best]), candidates[best]

    start = core.astype(core.where(is_real, np.inf, 0), sample.dtype), core.astype(is_real, sample.dtype)
    return core.scan(choose, start, core.astype(draws, sample.dtype))[1]


@SEED.register
class GreedySeeds(Strategy[Seeding, np.ndarray]):
    name = "gather"
    kernel = staticmethod(greedy_seeds)

    def work(self, problem: Seeding, target: Target) -> Work:
        return Work(elementwise=24 * problem.draws.size * math.prod(problem.sample.shape))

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


def draw_seeds(points: Any, k: int, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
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
