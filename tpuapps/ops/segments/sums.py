"""Sums and counts by segment."""

import math
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dtypes import kind
from tpuapps.ops.float_bits import as_values, is_nan, to_bits
from tpuapps.ops.operands import deliver, working_dtype
from tpuapps.ops.segments import totals, windows
from tpuapps.ops.segments.adders import one_hot_shape
from tpuapps.ops.segments.fixed_point import band_count, word_count
from tpuapps.ops.segments.problem import (
    Columns,
    Segments,
    SegmentStrategy,
    encode,
    example,
    host_rows,
    host_work,
    is_several,
    narrow_ids,
    reduce_in_blocks,
    with_derivative,
)
from tpuapps.runtime import (
    HostStrategy,
    Operation,
    Target,
    UnsupportedError,
    Work,
    bucket,
    current_target,
    explainable,
)
from tpuapps.runtime.fused import FusedStrategy

SEGMENT_SUM: Operation[Segments, Columns] = Operation("ops.segment_sum", example=lambda: example("add"))

_SHORTEST_BLOCK = 2048
# Up to so many segments, a TPU's compiler makes of the plain product what the fused kernel would be.
_MOST_PLAIN_SEGMENTS = 1 << 14
_FEWEST_FUSED_ROWS = 1 << 16
_MOST_FUSED_COLUMNS = 16


def _wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype({"f": np.float64, "c": np.complex128}.get(kind(dtype), np.int64))


def _narrow_sums(
    column: Array | None, dtype: np.dtype, ids: Array, segments: int, strategy: str, skip_nan: bool
) -> Array:
    """One column's sums without 64-bit arithmetic units. Float sums come as the bits of float64s."""
    values = core.ones(len(ids), bool) if column is None else column
    if dtype.kind == "c":
        if values.dtype.kind == "c":
            values = core.stack([core.real(values), core.imag(values)], -1)
        if skip_nan:
            values = core.where(core.any(is_nan(values), axis=-1, keepdims=True), 0, values)
    is_float = kind(dtype) in "fc"
    if is_float:
        values = to_bits(values) if values.dtype.itemsize == 8 else values.astype(np.float32)
    return totals.narrow_sums(values, ids, segments, strategy, is_float=is_float, skip_nan=skip_nan)


def _wide_sums(column: Array | None, ids: Array, segments: int, skip_nan: bool) -> Array:
    """One column's sums by a 64-bit scatter."""
    values = core.ones(len(ids), np.int64) if column is None else column.astype(_wide_dtype(column.dtype))
    if skip_nan and values.dtype.kind in "fc":
        values = core.where(core.isnan(values), 0, values)

    def add(terms: Array) -> Array:
        sums = totals.merge_into(
            core.zeros((segments, *terms.shape[1:]), terms.dtype), ids, terms, "add", "scatter"
        )
        # XLA would turn total + scatter(zeros) into scatter(total), which is one long sum again.
        return core.barrier(sums)[0] if terms.dtype.kind in "fc" else sums

    if column is None or column.dtype != np.float64 or len(ids) <= totals.LONGEST_PLAIN_SUM:
        return add(values)
    return add(totals.leading_half(values)) + add(totals.trailing_half(values))


class _Sums(SegmentStrategy):
    def partial_dtype(self, dtype: np.dtype) -> np.dtype:
        return _wide_dtype(dtype)


@SEGMENT_SUM.register
class Scatter(_Sums):
    name = "scatter"
    uses_one_core = True

    @staticmethod
    def kernel(
        ids: Array, *columns: Any, segments: int, dtypes: tuple[np.dtype, ...], how: str, skip_nan: bool
    ) -> Columns:
        target = current_target()
        if not target.has_native_64_bit:
            ids = narrow_ids(ids, segments)
            return tuple(
                _narrow_sums(column, dtype, ids, segments, "scatter", skip_nan)
                for column, dtype in zip(columns, dtypes, strict=True)
            )

        def reduce(columns: Columns, ids: Array) -> Columns:
            return tuple(_wide_sums(column, ids, segments, skip_nan) for column in columns)

        columns = tuple(
            x if x is None else as_values(x, dtype) for x, dtype in zip(columns, dtypes, strict=True)
        )
        # Short blocks keep a CPU's temporaries in its cache, and float sums short.
        block = bucket(8 * segments, _SHORTEST_BLOCK) if target.prefers_cached_blocks else len(ids)
        return reduce_in_blocks(reduce, core.add, columns, ids, block)

    def work(self, problem: Segments, target: Target) -> Work:
        passes = sum(
            width * (5 if kind(dtype) in "fc" and not target.has_native_64_bit else 1)
            for width, dtype in zip(problem.widths, problem.dtypes, strict=True)
        )
        return Work(
            scattered=problem.rows * passes,
            bytes_moved=24 * problem.count * passes,
            transferred=problem.transferred,
        )


def _one_hot_products(dtype: np.dtype, segments: int) -> list[tuple[int, int]]:
    """The rows and columns of each product that one column of values needs."""
    if kind(dtype) in "fc":
        size = working_dtype(dtype).itemsize // (2 if dtype.kind == "c" else 1)
        passes = [(segments * band_count(size), 1), (segments, 1), *[(segments, 4)] * word_count(size)]
    else:
        passes = [(segments, min(dtype.itemsize, 4))] * (2 if dtype.itemsize == 8 else 1)
    shapes = [(*one_hot_shape(max(slots, 1), limbs), limbs) for slots, limbs in passes]
    return [(high, low * limbs) for high, low, limbs in shapes]


@SEGMENT_SUM.register
class OneHotProduct(_Sums):
    name = "matmul"

    @staticmethod
    def kernel(
        ids: Array, *columns: Any, segments: int, dtypes: tuple[np.dtype, ...], how: str, skip_nan: bool
    ) -> Columns:
        ids = narrow_ids(ids, segments)
        return tuple(
            _narrow_sums(column, dtype, ids, segments, "matmul", skip_nan)
            for column, dtype in zip(columns, dtypes, strict=True)
        )

    def _per_row(self, problem: Segments, segments: int) -> tuple[int, int]:
        """The multiply-adds and the one-hot entries of one row. Padding to a whole unit costs a quarter."""
        products = entries = 0
        for width, dtype in zip(problem.widths, problem.dtypes, strict=True):
            for shape in _one_hot_products(dtype, segments):
                products += width * max(math.prod(shape), math.prod(max(side, 128) for side in shape) // 4)
                entries += width * sum(shape)
        return products, entries

    def scratch_bytes(self, problem: Segments, segments: int) -> int:
        return 6 * self._per_row(problem, segments)[1]

    def work(self, problem: Segments, target: Target) -> Work:
        products, entries = self._per_row(problem, problem.count)
        return Work(
            products=problem.rows * products,
            dtype="bfloat16",
            elementwise=problem.rows * entries,
            bytes_moved=0 if target.fuses_product_operands else problem.rows * entries * 4,
            transferred=problem.transferred,
        )


def _planes(dtype: np.dtype) -> list[int]:
    """Those of each call of the fused kernel that one column of values needs."""
    if kind(dtype) not in "fc":
        return [min(dtype.itemsize, 4)] * (2 if dtype.itemsize == 8 else 1)
    size = working_dtype(dtype).itemsize // (2 if dtype.kind == "c" else 1)
    return [band_count(size), 1, *[4] * word_count(size)]


@SEGMENT_SUM.register
class FusedSums(_Sums, FusedStrategy[Segments, Columns]):
    plain = "scatter"

    @staticmethod
    def kernel(
        ids: Array, *columns: Any, segments: int, dtypes: tuple[np.dtype, ...], how: str, skip_nan: bool
    ) -> Columns:
        given = [core.ones((), bool) if column is None else column for column in columns]
        ids, *given = windows.ordered(narrow_ids(ids, segments), given, segments)
        return tuple(
            _narrow_sums(column if column.ndim else None, dtype, ids, segments, "fused", skip_nan)
            for column, dtype in zip(given, dtypes, strict=True)
        )

    def language(self, target: Target) -> str:
        if target.has_matrix_unit and target.has_fast_gather:
            raise UnsupportedError("only a TPU has this kernel, since a GPU adds atomically")
        return windows.LANGUAGE

    def work(self, problem: Segments, target: Target) -> Work:
        self.language(target)
        rows, count = problem.rows, problem.count
        work = windows.ordering_work(rows, count, sum(problem.widths)) + Work(transferred=problem.transferred)
        for width, dtype in zip(problem.widths, problem.dtypes, strict=True):
            for planes in _planes(dtype):
                work += windows.adding_work(rows, count, planes) * width
        return work

    def is_worthwhile(self, problem: Segments) -> bool:
        is_large = problem.rows >= _FEWEST_FUSED_ROWS and problem.count > _MOST_PLAIN_SEGMENTS
        return is_large and sum(problem.widths) <= _MOST_FUSED_COLUMNS

    def variant(self, problem: Segments) -> str:
        return "sums"

    def sample(self, problem: Segments, target: Target) -> Segments:
        """A crowded window, an empty one and two sparse ones. Every sum of these floats is exact."""
        random, rows, window = np.random.default_rng(0), 5 * windows.BLOCK_ROWS + 37, windows.WINDOW
        crowded, sparse = random.integers(-9, 300, rows), random.integers(2 * window, 4 * window, rows)
        ids = np.where(np.arange(rows) % 3, crowded, sparse)
        floats = np.ldexp(random.integers(-(2**40), 2**40, rows), ids % 1800 - 900)
        floats[:30] = np.resize([np.inf, -np.inf, np.nan, np.inf], 30)
        return Segments((random.integers(-(2**62), 2**62, rows), floats, None), ids, 4 * window - 77)

    def agrees(self, found: Columns, expected: Columns) -> bool:
        return all(np.array_equal(*pair, equal_nan=True) for pair in zip(found, expected, strict=True))


FUSED_SUMS = FusedSums()


@SEGMENT_SUM.register
class Host(HostStrategy[Segments, Columns]):
    def work(self, problem: Segments, target: Target) -> Work:
        return host_work(problem)

    def run(self, problem: Segments) -> Columns:
        ids, columns = host_rows(problem)
        return tuple(self._sums(column, ids, problem) for column in columns)

    def _sums(self, column: np.ndarray | None, ids: np.ndarray, problem: Segments) -> np.ndarray:
        if column is None:
            return np.bincount(ids, minlength=problem.count)
        wide = _wide_dtype(column.dtype)
        is_long = column.dtype.itemsize == wide.itemsize and len(ids) > _SHORTEST_BLOCK
        terms = column.astype(np.result_type(wide, np.longdouble) if is_long and wide.kind != "i" else wide)
        if problem.skip_nan and wide.kind != "i":
            terms[np.isnan(column)] = 0
        sums = np.zeros((problem.count, *column.shape[1:]), terms.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, ids, terms)
            return sums.astype(wide, copy=False)


def solve(problem: Segments, strategy: str) -> Columns:
    def stand_in() -> Columns:
        shapes = [() if column is None else column.shape[1:] for column in problem.columns]
        return tuple(np.ones((problem.count, *shape)) for shape in shapes)

    sums = SEGMENT_SUM.run(problem, strategy, stand_in=stand_in)
    inputs = problem.ids, *problem.columns
    return tuple(
        deliver(x, core.sum_dtype(dtype), *inputs) for x, dtype in zip(sums, problem.dtypes, strict=True)
    )


def _backward(column: Array, sums: Array, seed: Array, ids: Array) -> Array:
    return core.gather(seed, ids)


@explainable
def segment_sum(
    values: Any, segment_ids: Any, num_segments: int, *, skip_nan: bool = False, strategy: str = "auto"
) -> Any:
    """Sum the rows of `values` that share an id. Rows whose id is outside [0, num_segments) are dropped.

    Integers and booleans sum exactly in 64 bits, as in `np.sum`. Floats keep their dtype and do not drift;
    an infinity or NaN affects only its own segment, and `skip_nan` leaves NaN out. `values` may be a tuple
    of arrays, which gives a tuple; None in it counts rows. Strategies: "matmul", "fused", "scatter", "host".

    >>> from tpuapps import ops
    >>> ops.segment_sum([1, 2, 4, 8], [0, 2, 0, -1], 3)
    array([5, 0, 2])
    """
    problem = encode("ops.segment_sum", "add", values, segment_ids, num_segments, skip_nan)
    sums = with_derivative(lambda given: solve(given, strategy), problem, _backward)
    return sums if is_several(values) else sums[0]


@explainable
def segment_count(segment_ids: Any, num_segments: int, *, strategy: str = "auto") -> Any:
    """How often each id in [0, num_segments) occurs, as int64. The strategies are those of `segment_sum`.

    >>> from tpuapps import ops
    >>> ops.segment_count([0, 2, 0, -1], 3)
    array([2, 0, 1])
    """
    return solve(encode("ops.segment_count", "add", None, segment_ids, num_segments, False), strategy)[0]
