"""The dense join-aggregate as a single program, for devices that multiply float64 themselves.

Both matrices are built and multiplied without leaving the device. Integers go through float64 too, and the
program reports whether that was exact.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core, ops
from tpuapps.db.query.cells import Cells, distinct
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Tile, bucket

_EXACT_BELOW = 2.0**53
_FINE_BUCKETS = 4096

Products = list[np.ndarray | None]


@dataclass(frozen=True)
class Sides:
    left: Cells
    right: Cells

    @property
    def shape(self) -> tuple[int, int, int]:
        """Left groups, keys and right groups, rounded up in quarter steps so that programs are shared."""
        sizes = (*self.left.shape, self.right.shape[1])
        height, depth, width = (bucket(max(size, 8) * _FINE_BUCKETS) // _FINE_BUCKETS for size in sizes)
        return height, depth, width

    @property
    def nbytes(self) -> int:
        height, depth, width = self.shape
        entries = bucket(len(self.left)) + bucket(len(self.right))
        return 4 * entries + 8 * len(self.left.channels) * (
            entries + height * depth + depth * width + 2 * height * width
        )


def _example() -> Sides:
    rows = np.arange(24)
    return Sides(Cells(rows % 3, rows % 5, (3, 5), [rows]), Cells(rows % 5, rows % 4, (5, 4), [rows % 7]))


FLOAT_PRODUCT: Operation[Sides, Products] = Operation("db.dense_product", example=_example)


def float_products(sides: Sides) -> Products:
    """The product of each channel, or None where float64 could not hold its integers."""
    shape = sides.left.shape[0], sides.right.shape[1]
    return FLOAT_PRODUCT.run(sides, stand_in=lambda: [np.ones(shape, dtype) for dtype in _dtypes(sides)])


def _dtypes(sides: Sides) -> list[str]:
    pairs = zip(sides.left.channels, sides.right.channels, strict=True)
    return [
        "float64" if any(one is not None and one.dtype.kind == "f" for one in pair) else "int64"
        for pair in pairs
    ]


@FLOAT_PRODUCT.register
class Matmul(Strategy[Sides, Products]):
    name = "matmul"

    def cost(self, problem: Sides, target: Target) -> float:
        height, depth, width = problem.shape
        channels, entries = len(problem.left.channels), len(problem.left) + len(problem.right)
        return target.seconds(
            products=channels * height * depth * width,
            dtype="float64",
            scattered=channels * entries,
            transferred=problem.nbytes / 2,
        )

    def split(self, problem: Sides, budget: Budget) -> list[Piece]:
        budget.require(problem.nbytes)
        height, depth, width = problem.shape
        inputs = [
            functools.partial(_packed, *side) for side in ((problem.left, depth), (problem.right, width))
        ]
        positions = [_positions(side) for side in (problem.left, problem.right)]
        products = tuple(zip(*positions, _dtypes(problem), strict=True))
        return [Piece(inputs, {"shape": (height, depth, width), "products": products}, problem.nbytes)]

    @staticmethod
    def kernel(left: Any, right: Any, *, shape: tuple[int, int, int], products: Any) -> list[Any]:
        lefts = {one: _matrix(left, one, shape[:2]) for one in {one for one, _, _ in products}}
        rights = {one: _matrix(right, one, shape[1:]) for one in {one for _, one, _ in products}}
        results = []
        for one, other, dtype in products:
            (a, a_bound), (b, b_bound) = lefts[one], rights[other]
            product = ops.matmul(a, b, precision="highest").astype(dtype)
            largest = tnp.maximum(_largest(a) * _largest(b) * shape[1], tnp.maximum(a_bound, b_bound))
            results.append((product, largest if dtype == "int64" else tnp.zeros((), np.float64)))
        return results

    def combine(self, problem: Sides, outputs: Outputs) -> Products:
        height, width = problem.left.shape[0], problem.right.shape[1]
        _, results = next(outputs)
        return [
            core.to_host(product)[:height, :width] if float(largest) < _EXACT_BELOW else None
            for product, largest in results
        ]


def _positions(side: Cells) -> list[int]:
    """Where each channel is among the side's distinct arrays. Channels of ones come last."""
    arrays = [id(values) for values in distinct(side.channels) if values is not None]
    return [-1 if values is None else arrays.index(id(values)) for values in side.channels]


def _packed(side: Cells, width: int) -> tuple[np.ndarray, list[np.ndarray]]:
    size = bucket(len(side))
    places = core.aligned_empty((size,), np.int32)
    side.write_places(width, places[: len(side)])
    places[len(side) :] = -1
    arrays = (values for values in distinct(side.channels) if values is not None)
    return places, [Tile(values, (slice(None),), (size,))() for values in arrays]


def _largest(values: Any) -> Any:
    return core.max(abs(values.astype(np.float64)), has_nan=False)


def _matrix(side: Any, position: int, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A channel's matrix, and a bound on its entries that holds even if their integer sums wrapped round."""
    places, arrays = side
    values = arrays[position] if position >= 0 else tnp.ones(places.shape, bool)
    matrix = ops.segment_sum(values, places, shape[0] * shape[1]).reshape(shape)
    return matrix.astype(np.float64), _largest(values) * len(values)
