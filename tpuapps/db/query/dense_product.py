"""The fused join-aggregate as matrix products: (left groups × keys) times (keys × right groups)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tpuapps import ops
from tpuapps.db.query import cells
from tpuapps.db.query.cells import Cells
from tpuapps.db.query.float_product import Sides, float_products
from tpuapps.db.query.limits import CELL_BYTES, refuse_rows, working_bytes
from tpuapps.db.query.steps import or_stand_in
from tpuapps.runtime import spans
from tpuapps.runtime.devices import planned_target
from tpuapps.runtime.planning.plans import current_explanation

KEYS_PER_BLOCK = 256
_BAND_BITS = 10
_FEWEST_CELLS = 1 << 12


def _most_cells(side: Cells) -> int:
    """The cells of one matrix, so that those of all channels, both sides and the result fit."""
    return max(working_bytes() // (3 * CELL_BYTES * max(len(side.channels), 1)), _FEWEST_CELLS)


def _bands_of(side: Cells, axis: int, size: int) -> Iterator[tuple[int, Cells]]:
    """A side cut along an axis into matrices of `size` rows or columns, each with its offset."""
    total = side.shape[axis]
    if total <= size:
        yield 0, side
        return
    name = ("rows", "columns")[axis]
    band = getattr(side, name) // size
    ordered = side.take(np.argsort(band, kind="stable"))
    ends = np.cumsum(np.bincount(band, minlength=len(spans(total, size))))
    for span, start, stop in zip(spans(total, size), [0, *ends], ends, strict=False):
        part = ordered.take(slice(start, stop))
        shape = (
            (span.stop - span.start, side.shape[1]) if axis == 0 else (side.shape[0], span.stop - span.start)
        )
        yield span.start, replace(part, shape=shape, **{name: getattr(part, name) - span.start})


def dense_product(left: Cells, right: Cells, strategy: str) -> Cells:
    """Multiply whole matrices, in tiles if they are larger than the working memory."""
    most = _most_cells(left)
    (height, _), (_, width) = left.shape, right.shape
    tile_width = min(width, max(most // height, int(most**0.5)))
    tile_height = min(height, most // tile_width)
    depth = max(most // max(tile_height, tile_width), 1)
    parts: list[Cells] = []
    rights = [(offset, list(_bands_of(band, 0, depth))) for offset, band in _bands_of(right, 1, tile_width)]
    for row, band in _bands_of(left, 0, tile_height):
        lefts = list(_bands_of(band, 1, depth))
        for column, right_tiles in rights:
            pairs = [(one, other) for (_, one), (_, other) in zip(lefts, right_tiles, strict=True)]
            part = _tile([pair for pair in pairs if len(pair[0]) and len(pair[1])] or pairs[:1], strategy)
            rows, columns = (
                part.rows + row if row else part.rows,
                part.columns + column if column else part.columns,
            )
            parts.append(replace(part, rows=rows, columns=columns, shape=(height, width)))
            refuse_cells(sum(map(len, parts)), left, "the result has at least")
            if current_explanation() is not None:
                return parts[0]
    return cells.joined(parts)


def refuse_cells(count: int, side: Cells, subject: str) -> None:
    # The cells and the frame made from them are held at the same time.
    refuse_rows(count, 2 * CELL_BYTES * (len(side.channels) + 2), subject)


def _tile(pairs: list[tuple[Cells, Cells]], strategy: str) -> Cells:
    """One tile of the result: the sum of the products of some pairs of matrices."""
    left, right = pairs[0]
    shape = left.shape[0], right.shape[1]
    sum_count = len(left.channels) - left.minima
    totals = _products(left, right, strategy)
    for pair in pairs[1:] if current_explanation() is None else []:
        for position, part in enumerate(_products(*pair, strategy)):
            totals[position] = (np.add if position < sum_count else np.minimum)(totals[position], part)

    # A sum that is not zero proves that its group exists, which often spares the product that counts.
    if any(total.all() for total in totals[:sum_count]):
        present = None
    else:
        channels = zip(left.channels[:sum_count], right.channels, totals, strict=False)
        counts = next((total for one, other, total in channels if one is None and other is None), None)
        present = counts > 0 if counts is not None else _linked_groups(pairs, strategy)
    if present is None or present.all():
        rows, columns = np.indices(shape, np.intp).reshape(2, -1)
        return Cells(rows, columns, shape, [total.reshape(-1) for total in totals], left.minima)
    places = np.flatnonzero(present)
    return Cells(*np.divmod(places, shape[1]), shape, [total.take(places) for total in totals], left.minima)


def _linked_groups(pairs: list[tuple[Cells, Cells]], strategy: str) -> np.ndarray:
    """Which pairs of groups share a key. No rounding can make a product of flags zero."""
    linked = np.zeros((pairs[0][0].shape[0], pairs[0][1].shape[1]), bool)
    for pair in pairs:
        flags = [_matrices(replace(side, channels=[None], minima=0), strategy)[0] > 0 for side in pair]
        linked |= _matmul(flags[0].astype(np.float32), flags[1].astype(np.float32), strategy, "fast") > 0
    return linked


def _matrices(side: Cells, strategy: str) -> list[np.ndarray]:
    height, width = side.shape
    places = side.write_places(width, np.empty(len(side), np.int32))
    split = len(side.channels) - side.minima
    strategy = "host" if strategy == "host" else "auto"
    totals = cells.sums(side.channels[:split], places, height * width, strategy)
    totals += cells.minima_of(side.channels[split:], places, height * width, strategy)
    return [total.reshape(height, width) for total in totals]


def _products(left: Cells, right: Cells, strategy: str) -> list[np.ndarray]:
    sides = Sides(left, right)
    is_plain = left.channels and not left.minima and planned_target().has_native_64_bit
    if is_plain and strategy != "host" and sides.nbytes <= working_bytes():
        products = [product for product in float_products(sides) if product is not None]
        if len(products) == len(left.channels):
            return products
    operands = list(zip(_matrices(left, strategy), _matrices(right, strategy), strict=True))
    split = len(operands) - left.minima
    return [_accurate_matmul(*pair, strategy) for pair in operands[:split]] + [
        _min_plus(*pair) for pair in operands[split:]
    ]


def _matmul(left: np.ndarray, right: np.ndarray, strategy: str, precision: str = "highest") -> np.ndarray:
    return or_stand_in(
        lambda: ops.matmul(left, right, precision=precision, strategy=strategy),
        lambda: np.ones((len(left), right.shape[1]), np.result_type(left, right)),
    )


def _min_plus(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    dtype = np.result_type(left, right)
    return or_stand_in(
        lambda: ops.semiring_matmul(left.astype(dtype), right.astype(dtype), "min-plus"),
        lambda: np.zeros((len(left), right.shape[1]), dtype),
    )


def _accurate_matmul(left: np.ndarray, right: np.ndarray, strategy: str) -> np.ndarray:
    """A product in which each entry is accurate by itself, however large the others are.

    A TPU multiplies float64 as integers under one scale for each row, so a small entry beside a large one
    would lose its digits. There, entries of similar size are multiplied together.
    """
    if left.dtype.kind != "f" and right.dtype.kind != "f":
        return _matmul(left, right, strategy)
    left, right = left.astype(np.float64, copy=False), right.astype(np.float64, copy=False)
    if planned_target().has_native_64_bit:
        return _matmul(left, right, strategy)
    total = np.zeros((len(left), right.shape[1]))
    for (one, left_scale), (other, right_scale) in itertools.product(_by_size(left), _by_size(right)):
        total += np.ldexp(_matmul(one, other, strategy), left_scale + right_scale)
    return total


def _by_size(matrix: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Matrices of entries near 1, each with a power of two, that add up to `matrix`."""
    exponents = np.frexp(matrix)[1]
    used = matrix != 0
    top = int(exponents[used].max()) if used.any() else 0
    scales = top - (top - exponents) // _BAND_BITS * _BAND_BITS
    return [
        (np.ldexp(np.where(scales == scale, matrix, 0), -scale), scale)
        for scale in map(int, pd.unique(scales[used]))
    ]


@dataclass(frozen=True)
class Blocks:
    """Both sides cut into blocks of keys, with keys that touch the same groups close together."""

    pairs: list[tuple[Cells, Cells]]
    shape: tuple[int, int]

    @classmethod
    def of(cls, left: Cells, right: Cells) -> Blocks:
        count = left.shape[1]
        lowest_group = np.full(count, left.shape[0])
        np.minimum.at(lowest_group, left.columns, left.rows)
        rank = np.empty(count, np.int64)
        rank[np.argsort(lowest_group, kind="stable")] = np.arange(count)
        lefts = _bands_of(replace(left, columns=rank[left.columns]), 1, KEYS_PER_BLOCK)
        rights = _bands_of(replace(right, rows=rank[right.rows]), 0, KEYS_PER_BLOCK)
        pairs = [(one, other) for (_, one), (_, other) in zip(lefts, rights, strict=True)]
        return cls(
            [pair for pair in pairs if len(pair[0]) and len(pair[1])] or pairs[:1],
            (left.shape[0], right.shape[1]),
        )

    def result_cells(self) -> int:
        """The cells of all the blocks' products together."""
        return sum(len(pd.unique(left.rows)) * len(pd.unique(right.columns)) for left, right in self.pairs)

    def products(self, strategy: str) -> Iterator[Cells]:
        """Multiply each block over only the groups that it touches."""
        for left, right in self.pairs:
            rows, left_groups = pd.factorize(left.rows)
            columns, right_groups = pd.factorize(right.columns)
            left = replace(left, rows=rows, shape=(max(len(left_groups), 1), left.shape[1]))
            right = replace(right, columns=columns, shape=(right.shape[0], max(len(right_groups), 1)))
            part = dense_product(left, right, strategy)
            yield replace(
                part, rows=left_groups[part.rows], columns=right_groups[part.columns], shape=self.shape
            )
            if current_explanation() is not None:
                return
