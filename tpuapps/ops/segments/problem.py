"""What reductions by segment share: their arguments, their batches, and the merging of partial results."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, ceil_divide, tree
from tpuapps.ops.float_bits import received, travels_as_bits
from tpuapps.ops.operands import namespace, operand, stays_on_device, transferred, whole_number
from tpuapps.ops.tiling import Operand, pads, unfused_rows
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Strategy,
    Target,
    Work,
    aligned_spans,
    bucket,
    custom_vjp,
    spans,
)
from tpuapps.runtime.planning.targets import target_of

Columns = tuple[Any, ...]
MAX_SEGMENTS = 2**31 - 1
# Kernels number a column's slots in int32, and may give a segment a dozen of them.
_MAX_SLOTS_PER_PIECE = 2**27
_CPU_PIECE_ROWS = 1 << 20  # shorter pieces lose more to dispatch than they gain from a second core
_SHORT_BATCH = 64


@dataclass(frozen=True)
class Segments:
    """Columns to reduce with `how`: "add", "min" or "max". A column that is None counts rows."""

    columns: Columns
    ids: Any
    count: int
    how: str = "add"
    skip_nan: bool = False

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(np.dtype(bool) if column is None else column.dtype for column in self.columns)

    @property
    def widths(self) -> tuple[int, ...]:
        """The real numbers in one row of each column."""
        return tuple(
            1 if column is None else math.prod(column.shape[1:]) * (2 if column.dtype.kind == "c" else 1)
            for column in self.columns
        )

    @property
    def on_device(self) -> bool:
        return stays_on_device(self.ids, *self.columns)

    @property
    def transferred(self) -> int:
        return transferred(self.ids, *self.columns)


def is_several(values: Any) -> bool:
    """A tuple or list of arrays is several columns; one of numbers or of lists is a single array."""
    return (
        isinstance(values, tuple | list)
        and len(values) > 0
        and all(item is None or len(getattr(item, "shape", ())) > 0 for item in values)
    )


def encode(operation: str, how: str, values: Any, ids: Any, count: Any, skip_nan: bool) -> Segments:
    count = whole_number(operation, "num_segments", count, 0)
    if count > MAX_SEGMENTS:
        raise ValueError(
            f"{operation}: num_segments is {count}, over the limit of {MAX_SEGMENTS}. "
            "Renumber the ids densely."
        )
    is_empty_list = isinstance(ids, list | tuple) and not ids
    ids = operand(operation, "segment_ids", np.zeros(0, int) if is_empty_list else ids, streamed=True)
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"{operation}: segment_ids must be integers, not {ids.dtype}. Number the keys first, "
            "as np.unique(keys, return_inverse=True) does."
        )
    if len(ids.shape) != 1:
        raise ValueError(f"{operation}: segment_ids must have one axis, not shape {ids.shape}. Flatten it.")
    columns = tuple(
        None if column is None and how == "add" else operand(operation, "values", column, streamed=True)
        for column in (values if is_several(values) else [values])
    )
    for column in columns:
        if column is not None and column.shape[:1] != ids.shape:
            raise ValueError(
                f"{operation}: values has shape {column.shape}, but there are {ids.shape[0]} segment_ids. "
                "Give one id for each row."
            )
    return Segments(columns, ids, count, how, bool(skip_nan))


def with_derivative(
    solve: Callable[[Segments], Columns], problem: Segments, backward: Callable[..., Array]
) -> Columns:
    """`solve(problem)`, which works on bits. `backward(column, result, cotangent, ids)` is its rule."""
    if not core.is_differentiating():
        return solve(problem)

    def pull_back(residuals: Any, seeds: Columns, wanted: Any) -> tuple[Any, ...]:
        (columns, ids), results = residuals
        ids, found = narrow_ids(ids, problem.count), list[Any]()
        for column, result, seed, is_wanted in zip(columns, results, seeds, wanted[0], strict=True):
            if not is_wanted:
                found.append(None)
                continue
            counts = (ids >= 0).reshape(-1, *[1] * (column.ndim - 1))
            counts = counts & ~core.isnan(column) if problem.skip_nan else counts
            found.append(core.where(counts, backward(column, result, seed, ids), 0))
        return found, None

    def reduce(columns: Columns, ids: Array) -> Columns:
        return solve(replace(problem, columns=columns, ids=ids))

    return custom_vjp(reduce, pull_back)(problem.columns, problem.ids)


def example(how: str) -> Segments:
    rows = np.arange(300)
    return Segments((rows * 2**40 - 7, rows / 8), rows % 23 - 1, 20, how)


def host_rows(problem: Segments) -> tuple[np.ndarray, list[Any]]:
    """The ids that are in range and their rows, as NumPy arrays."""
    ids = np.asarray(problem.ids[:])
    inside: Any = (ids >= 0) & (ids < problem.count)
    inside = slice(None) if inside.all() else inside
    columns = [None if column is None else np.asarray(column[:])[inside] for column in problem.columns]
    return ids[inside].astype(np.intp, copy=False), columns


def host_work(problem: Segments) -> Work:
    """`ufunc.at` has a quick loop only for single values of a machine type, and floats add in long double."""
    steps = 3.0
    for width, dtype in zip(problem.widths, problem.dtypes, strict=True):
        steps += width * (28 if width > 1 else 14 if problem.how == "add" and dtype.kind == "f" else 2)
    return Work(host_steps=problem.rows * steps, host_bytes=32 * problem.count * sum(problem.widths))


def narrow_ids(ids: Array, segments: int) -> Array:
    """Ids as int32, with −1 for all that are out of range."""
    ids = ids.astype(np.int32 if np.can_cast(ids.dtype, np.int32) else np.int64)
    return core.where((ids >= 0) & (ids < segments), ids, -1).astype(np.int32)


def reduce_in_blocks(
    reduce: Callable[[Columns, Array], Columns],
    merge: Callable[[Array, Array], Array],
    columns: Columns,
    ids: Array,
    block: int,
) -> Columns:
    """Apply `reduce` to `block` rows at a time, in a loop, and merge the results."""
    if len(ids) <= block:
        return reduce(columns, ids)
    first = len(ids) % block or block

    def step(index: Array, totals: Columns) -> Columns:
        rows = tree.map_leaves(
            lambda x: core.dynamic_slice_axis(x, first + index * block, block, 0), (columns, ids)
        )
        return tuple(map(merge, totals, reduce(*rows)))

    totals = reduce(*tree.map_leaves(lambda x: x[:first], (columns, ids)))
    return core.fori_loop(0, (len(ids) - first) // block, step, totals)


def cpu_piece_rows(segments: int) -> int:
    """The most rows for a piece on a CPU. They should outweigh the table that they fill."""
    return max(_CPU_PIECE_ROWS, 4 * segments)


def row_batches(rows: int, size: int, arrays: Sequence[Any], *, repeatable: bool) -> list[tuple[slice, int]]:
    """Batches that a CPU can read from `arrays` in place, and the length to pad each to."""
    if 2 * size < _CPU_PIECE_ROWS or not arrays:
        return [(batch, size) for batch in spans(rows, size)]
    first, *later = aligned_spans(rows, size, arrays, repeatable=repeatable)
    return [
        (first, _SHORT_BATCH if first.stop <= _SHORT_BATCH else size),
        *((batch, size) for batch in later),
    ]


@dataclass(frozen=True, eq=False)
class _Ids(Operand):
    """Ids counted from the first segment of a piece."""

    first: int = 0

    def __call__(self) -> Any:
        ids = super().__call__()
        return ids.astype(np.int64) - self.first if self.first else ids


class SegmentStrategy(Strategy[Segments, Columns]):
    """Cuts the rows into batches, and the segments into ranges if even the result is too large.

    A kernel takes `(ids, *columns, segments, dtypes, how, skip_nan)` and gives an array for each column.
    """

    @abstractmethod
    def partial_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which the results for a column of `dtype` are merged."""

    def scratch_bytes(self, problem: Segments, segments: int) -> int:
        """The bytes for each row that a CPU or a GPU stores, but that a TPU's fused program does not."""
        return 0

    def split(self, problem: Segments, budget: Budget) -> Sequence[Piece]:
        target, width = budget.target, max(sum(problem.widths), 1)
        padded = pads(budget, problem.on_device)
        segment_bytes = width * (32 if target.has_native_64_bit else 128)
        segments = bucket(problem.count) if padded else problem.count
        if not budget.inline:
            segments = min(segments, budget.nbytes // (2 * segment_bytes), _MAX_SLOTS_PER_PIECE // width)
        segments = max(segments, 1)

        row_bytes = 16 + 24 * width
        at_most = unfused_rows(budget, self.scratch_bytes(problem, segments))
        if target.has_serial_kernels:
            at_most = min(at_most, cpu_piece_rows(segments))
        size = budget.batch(problem.rows, row_bytes, fixed_bytes=segments * segment_bytes, at_most=at_most)
        size = size if padded else min(size, max(problem.rows, 1))

        options = {
            "segments": segments,
            "dtypes": problem.dtypes,
            "how": problem.how,
            "skip_nan": problem.skip_nan,
        }
        nbytes = segments * segment_bytes + size * row_bytes
        rounds = problem.how == "add" and any(dtype.kind not in "biu" for dtype in problem.dtypes)
        in_place = padded and target_of(budget.device).shares_host_memory
        arrays = (problem.ids, *problem.columns) if in_place else ()
        batches = row_batches(problem.rows, size, arrays, repeatable=rounds)
        return [
            Piece(self._inputs(problem, rows, length, window.start, target), options, nbytes, window)
            for window in spans(problem.count, segments)
            for rows, length in batches
        ]

    def _inputs(self, problem: Segments, rows: slice, size: int, first: int, target: Target) -> list[Any]:
        # Padding has the id −1, which an unsigned type lacks.
        signed = np.dtype(f"i{min(2 * problem.ids.dtype.itemsize, 8)}")
        dtype = signed if problem.ids.dtype.kind == "u" else None
        columns = [
            None if x is None else Operand(x, (rows,), (size,), as_bits=travels_as_bits(x.dtype, target))
            for x in problem.columns
        ]
        return [_Ids(problem.ids, (rows,), (size,), -1, dtype, first=first), *columns]

    def loop_steps(self, problem: Segments) -> float:
        return len(problem.columns) * ceil_divide(problem.rows, 8192)

    def combine(self, problem: Segments, outputs: Outputs) -> Columns:
        on_device = problem.on_device
        dtypes = [self.partial_dtype(dtype) for dtype in problem.dtypes]
        merge = {"add": "add", "min": "minimum", "max": "maximum"}[problem.how]
        windows: dict[int, list[Any]] = {}
        for piece, output in outputs:
            window = piece.where
            parts = [
                received(part, dtype, on_device)[: window.stop - window.start]
                for part, dtype in zip(output, dtypes, strict=True)
            ]
            if window.start in windows:
                with np.errstate(all="ignore"):
                    parts = list(map(getattr(namespace(parts[0]), merge), windows[window.start], parts))
            windows[window.start] = parts
        return tuple(
            parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)
            for parts in zip(*windows.values(), strict=True)
        )
