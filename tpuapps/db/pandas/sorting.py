"""Stable sorting of rows by numeric keys, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpuapps.core import Array
from tpuapps.db.kernels.sorting import sort_with_rows, starts_run
from tpuapps.db.pandas.order_keys import as_bits, order_key
from tpuapps.db.pandas.routing import host_cost
from tpuapps.runtime import Budget, HostStrategy, Operation, Outputs, Piece, Strategy, Target, Tile

_PIVOT_SAMPLE = 255


@dataclass(frozen=True)
class SortKeys:
    """Key columns as `as_bits` gives them, the most significant first."""

    bits: tuple[np.ndarray, ...]
    kinds: tuple[str, ...]

    @classmethod
    def of(cls, keys: Sequence[np.ndarray]) -> SortKeys:
        bits, kinds = zip(*(as_bits(np.asarray(key)) for key in keys), strict=True)
        return cls(bits, kinds)

    def __len__(self) -> int:
        return len(self.bits[0])

    @property
    def is_narrow(self) -> bool:
        """Whether a row's key and its number fit in one integer of 64 bits, which sorts much faster."""
        return len(self.bits) == 1 and self.bits[0].itemsize <= 4 and len(self) <= 2**31

    def at(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        return [order_key(bits[rows], kind) for bits, kind in zip(self.bits, self.kinds, strict=True)]


@dataclass(frozen=True)
class Ordering:
    """The rows in ascending order, and which of them have other keys than the one before."""

    rows: np.ndarray
    is_new: np.ndarray


SORT: Operation[SortKeys, Ordering] = Operation(
    "db.sort", example=lambda: SortKeys.of([np.arange(40) % 3, np.cos(np.arange(40) % 7)])
)


def order_rows(keys: Sequence[np.ndarray], *, strategy: str = "auto") -> Ordering:
    """Sort rows stably by `keys`, the first of them most significant, with NaN last."""
    problem = SortKeys.of(keys)
    rows = len(problem)
    return SORT.run(problem, strategy, stand_in=lambda: Ordering(np.arange(rows), np.ones(rows, bool)))


def argsort(keys: Sequence[np.ndarray], *, strategy: str = "auto") -> np.ndarray:
    """The rows in the order of `order_rows`.

    >>> argsort([np.array([1, 0, 1]), np.array([np.nan, 5.0, -1.0])]).tolist()
    [1, 2, 0]
    """
    return order_rows(keys, strategy=strategy).rows


def sort_seconds(target: Target, rows: int, keys: int = 1) -> float:
    return target.seconds(sorted=rows * (1 if keys == 1 else 2 + keys), transferred=rows * (8 * keys + 5))


@SORT.register
class Sort(Strategy[SortKeys, Ordering]):
    """Rows that do not fit in one piece are first divided at pivots, so that sorted pieces just line up."""

    name = "sort"
    uses_one_core = True

    def cost(self, problem: SortKeys, target: Target) -> float:
        return sort_seconds(target, len(problem), len(problem.bits) + (not problem.is_narrow))

    def split(self, problem: SortKeys, budget: Budget) -> Sequence[Piece]:
        row_bytes = 3 * (sum(bits.itemsize for bits in problem.bits) + 8)
        size = budget.batch(len(problem), row_bytes)
        pieces = []
        for rows in _divide(problem, np.arange(len(problem)), size):
            padded = min(size, budget.bucket(len(rows)))
            region = (rows if len(rows) < len(problem) else slice(None),)
            # Padding has the largest key, and the sort is stable, so that it comes last.
            tiles = [
                Tile(bits, region, (padded,), fill=-1 if kind == "u" else np.iinfo(bits.dtype).max)  # type: ignore[arg-type]
                for bits, kind in zip(problem.bits, problem.kinds, strict=True)
            ]
            pieces.append(Piece(tiles, {"kinds": problem.kinds}, padded * row_bytes, where=rows))
        return pieces

    @staticmethod
    def kernel(*columns: Array, kinds: tuple[str, ...]) -> tuple[Array, Array]:
        keys = [order_key(bits, kind) for bits, kind in zip(columns, kinds, strict=True)]
        *ordered, order = sort_with_rows(keys)
        return order, starts_run(ordered)

    def combine(self, problem: SortKeys, outputs: Outputs) -> Ordering:
        result = Ordering(np.empty(len(problem), np.int64), np.empty(len(problem), bool))
        start = 0
        for piece, (order, is_new) in outputs:
            stop = start + len(piece.where)
            result.rows[start:stop] = piece.where[np.asarray(order)[: stop - start]]
            result.is_new[start:stop] = np.asarray(is_new)[: stop - start]
            if start > 0:
                neighbours = problem.at(result.rows[start - 1 : start + 1])
                result.is_new[start] = any(before != after for before, after in neighbours)
            start = stop
        return result


def _divide(problem: SortKeys, rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Sets of at most `size` rows, each of which sorts wholly before the next."""
    if len(rows) <= size:
        return [rows]
    sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), _PIVOT_SAMPLE)).astype(np.intp)]
    pivot = sample[np.lexsort(problem.at(sample)[::-1])[len(sample) // 2]]
    # The row number breaks ties, so that neither side is empty even if all keys are equal.
    before = rows < pivot
    for key, bound in zip(problem.at(rows)[::-1], problem.at(np.array([pivot]))[::-1], strict=True):
        before = (key < bound) | ((key == bound) & before)
    return _divide(problem, rows[before], size) + _divide(problem, rows[~before], size)


@SORT.register
class Host(HostStrategy[SortKeys, Ordering]):
    def cost(self, problem: SortKeys, target: Target) -> float:
        return host_cost((2e-8 if problem.is_narrow else 1.2e-7) * len(problem) * len(problem.bits))

    def run(self, problem: SortKeys) -> Ordering:
        keys = problem.at(slice(None))
        if problem.is_narrow:
            packed = np.sort((keys[0].astype(np.int64) << 32) | np.arange(len(problem)))
            rows, ordered = packed & 0x7FFFFFFF, [packed >> 32]
        else:
            rows = np.lexsort(keys[::-1])
            ordered = [key[rows] for key in keys]
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in ordered])
        return Ordering(rows, is_new)
