"""The dense join-aggregate as a single program, for devices that multiply float64 themselves.

Both matrices are built and multiplied without leaving the device. Integers go through floats too, and the
program reports whether that was exact. Counts and small integers that are not negative take float32, which
is twice as fast: their sums only grow, so a result below 2²⁴ proves that nothing was rounded on the way.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core, ops
from tpuapps.db import keys
from tpuapps.db.query.cells import Cells, distinct
from tpuapps.db.query.threads import share_rows
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, bucket

_FINE_BUCKETS = 4096
_CACHE_LINE_ROWS = 16
_ROWS_PER_THREAD = 1 << 18
_FLOAT32_FROM_PRODUCTS = 1 << 22
_FLOAT32_MARGIN = 1.5
_MOST_BANDS = 8
_NARROWEST_BAND = 64

Products = list[np.ndarray | None]


@dataclass(frozen=True)
class Sides:
    """With `bands`, integers are multiplied in float32, over so many ranges of keys apart.

    `is_crowded` says that one place may have so many entries that a plain float sum of them would drift.
    """

    left: Cells
    right: Cells
    bands: int = 0
    is_crowded: bool = True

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

    @property
    def dtypes(self) -> list[str]:
        """That of each channel's product."""
        pairs = zip(self.left.channels, self.right.channels, strict=True)
        return [
            "float64" if any(one is not None and one.dtype.kind == "f" for one in pair) else "int64"
            for pair in pairs
        ]


def _example() -> Sides:
    rows = np.arange(24)
    return Sides(Cells(rows % 3, rows % 5, (3, 5), [rows]), Cells(rows % 5, rows % 4, (5, 4), [rows % 7]))


FLOAT_PRODUCT: Operation[Sides, Products] = Operation("db.dense_product", example=_example)


def float_products(sides: Sides) -> Products:
    """The product of each channel, or None where float64 could not hold its integers."""
    shape = sides.left.shape[0], sides.right.shape[1]

    def run(problem: Sides) -> Products:
        return FLOAT_PRODUCT.run(problem, stand_in=lambda: [np.ones(shape, dtype) for dtype in sides.dtypes])

    fitted = _fitted(sides)
    products = run(fitted)
    guessed_wrong = fitted.bands and any(product is None for product in products)
    return run(replace(fitted, bands=0)) if guessed_wrong else products


def _fitted(sides: Sides) -> Sides:
    """Choose the cheapest arithmetic that a sample of the entries allows."""
    sizes = len(sides.left), len(sides.right)
    if min(sizes) == 0:
        return sides
    left, right = (side.take(keys.random_rows(len(side))) for side in (sides.left, sides.right))
    if "float64" in sides.dtypes:
        # A place has no more entries than its row or its column has.
        is_crowded = any(
            keys.seems_crowded(one.rows, size) and keys.seems_crowded(one.columns, size)
            for one, size in zip((left, right), sizes, strict=True)
        )
        sides = replace(sides, is_crowded=is_crowded)
    if "int64" not in sides.dtypes or math.prod(sides.shape) < _FLOAT32_FROM_PRODUCTS:
        return sides
    bands = 1
    scale = math.prod(sizes) / len(left) ** 2 * _top_share(left.rows) * _top_share(right.columns)
    for *pair, dtype in zip(left.channels, right.channels, sides.dtypes, strict=True):
        if dtype == "int64":
            one, other = (np.ones(len(left)) if values is None else values.astype(float) for values in pair)
            if min(one.min(), other.min()) < 0 or one.max() * other.max() > 2**22:
                return sides
            depth = left.shape[1]
            largest = scale * np.bincount(left.columns, one, depth) @ np.bincount(right.rows, other, depth)
            bands = max(bands, math.ceil(_FLOAT32_MARGIN * largest / 2**24))
    bands = bucket(bands, 1)
    return (
        replace(sides, bands=bands)
        if bands <= min(_MOST_BANDS, max(sides.shape[1] // _NARROWEST_BAND, 1))
        else sides
    )


def _top_share(groups: np.ndarray) -> float:
    """The share of the rows that the largest group has, from a sample, less what chance adds to it."""
    counts = np.bincount(groups)
    mean = len(groups) / len(counts)
    return max(mean, counts.max() - 5 * math.sqrt(mean) - 3) / len(groups)


@FLOAT_PRODUCT.register
class Matmul(Strategy[Sides, Products]):
    name = "matmul"

    def cost(self, problem: Sides, target: Target) -> float:
        height, depth, width = problem.shape
        channels, entries = len(problem.left.channels), len(problem.left) + len(problem.right)
        return target.seconds(
            products=channels * height * depth * width,
            dtype="float32" if problem.bands else "float64",
            scattered=channels * entries,
            transferred=problem.nbytes / 2,
        )

    def split(self, problem: Sides, budget: Budget) -> list[Piece]:
        budget.require(problem.nbytes)
        positions = [_positions(side) for side in (problem.left, problem.right)]
        options = {
            "shape": problem.shape,
            "products": tuple(zip(*positions, problem.dtypes, strict=True)),
            "bands": problem.bands,
            "is_crowded": problem.is_crowded and "float64" in problem.dtypes,
        }
        return [Piece([functools.partial(_packed, problem)], options, problem.nbytes)]

    @staticmethod
    def kernel(
        packed: Any, *, shape: tuple[int, int, int], products: Any, bands: int, is_crowded: bool
    ) -> list[Any]:
        """Each product, and whether it can be trusted."""
        height, depth, width = shape
        sides = {"left": (packed[0], (height, depth)), "right": (packed[1], (depth, width))}

        @functools.cache
        def matrix(name: str, position: int, dtype: str, may_drift: bool) -> tuple[Any, Any]:
            (places, arrays), (rows, columns) = sides[name]
            values = arrays[position].astype(dtype) if position >= 0 else tnp.ones(places.shape, dtype)
            if may_drift:
                return ops.segment_sum(values, places, rows * columns).reshape(rows, columns), values
            # With constant zeros, XLA would fill one matrix and copy it for each scatter.
            zeros = tnp.full(rows * columns, (places[0] < -1).astype(dtype))
            return core.scatter(zeros, places, values, "add").reshape(rows, columns), values

        results = []
        for one, other, dtype in products:
            working = "float32" if bands and dtype == "int64" else "float64"
            may_drift = is_crowded and dtype == "float64"
            (a, a_values), (b, b_values) = (
                matrix("left", one, working, may_drift),
                matrix("right", other, working, may_drift),
            )
            if working == "float32":
                product, is_small = _in_bands(a, b, bands)
                results.append((product, is_small & (_least(a_values) >= 0) & (_least(b_values) >= 0)))
                continue
            product, is_exact = ops.matmul(a, b, precision="highest").astype(dtype), tnp.ones((), bool)
            if dtype == "int64":
                sums = tnp.maximum(_largest(a_values) * len(a_values), _largest(b_values) * len(b_values))
                is_exact = tnp.maximum(_largest(a) * _largest(b) * depth, sums) < 2.0**53
            results.append((product, is_exact))
        return results

    def combine(self, problem: Sides, outputs: Outputs) -> Products:
        height, width = problem.left.shape[0], problem.right.shape[1]
        _, results = next(outputs)
        return [
            core.to_host(product)[:height, :width].astype(dtype, copy=False) if bool(is_exact) else None
            for (product, is_exact), dtype in zip(results, problem.dtypes, strict=True)
        ]


def _in_bands(left: Any, right: Any, bands: int) -> tuple[Any, Any]:
    """A product of float32 integers as int32, and whether every band's part of it is below 2²⁴."""
    step = -(-len(right) // bands)
    parts = [
        ops.matmul(left[:, start : start + step], right[start : start + step], precision="highest")
        for start in range(0, len(right), step)
    ]
    # A part that is too large makes the total negative, so that one pass over one array checks them all.
    marked = [tnp.where(part < 2.0**24, part, -(2.0**27)).astype(np.int32) for part in parts]
    total = functools.reduce(tnp.add, marked)
    return total, _least(total) >= 0


def _positions(side: Cells) -> list[int]:
    """Where each channel is among the side's distinct arrays. Channels of ones come last."""
    arrays = [id(values) for values in distinct(side.channels) if values is not None]
    return [-1 if values is None else arrays.index(id(values)) for values in side.channels]


def _packed(problem: Sides) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """Each side's places and its distinct arrays, each in the widest dtype that its products work in."""
    itemsizes = [4 if problem.bands and dtype == "int64" else 8 for dtype in problem.dtypes]
    layouts = []
    for side in (problem.left, problem.right):
        arrays = [values for values in distinct(side.channels) if values is not None]
        uses = list(zip(side.channels, itemsizes, strict=True))
        sizes = [max(size for channel, size in uses if channel is values) for values in arrays]
        layouts.append((side, bucket(len(side), _CACHE_LINE_ROWS), arrays, sizes))
    # The allocator keeps one large block for the next call, but gives several smaller ones back.
    free = core.aligned_empty((sum(rows * (4 + sum(sizes)) for _, rows, _, sizes in layouts),), np.uint8)
    packed = []
    for (side, rows, arrays, sizes), width in zip(layouts, problem.shape[1:], strict=True):
        *blocks, free = np.split(free, np.cumsum([4, *sizes]) * rows)
        places = blocks[0].view(np.int32)
        floats = [block.view(f"f{size}") for block, size in zip(blocks[1:], sizes, strict=True)]
        fill = functools.partial(_fill, replace(side, channels=arrays), width, places, floats)
        share_rows(fill, len(side), _ROWS_PER_THREAD)
        places[len(side) :] = -1
        for padded in floats:
            padded[len(side) :] = 0
        packed.append((places, floats))
    return packed


def _fill(side: Cells, width: int, places: np.ndarray, floats: list[np.ndarray], rows: slice) -> None:
    part = side.take(rows)
    part.write_places(width, places[rows])
    for padded, values in zip(floats, part.channels, strict=True):
        padded[rows] = values


def _largest(values: Any) -> Any:
    return core.max(abs(values), has_nan=False)


def _least(values: Any) -> Any:
    return core.min(values, has_nan=False)
