"""Minima and maxima by segment.

Floats are compared as integers of the same order. Frameworks differ on NaN in a float maximum, and a TPU
would lose the range of float64.
"""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dtypes import kind
from tpuapps.ops.float_bits import flip_order, is_nan
from tpuapps.ops.operands import deliver, working_dtype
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
from tpuapps.ops.segments.totals import MERGES, identity, merge_into
from tpuapps.runtime import HostStrategy, Operation, Target, Work, bucket, current_target, explainable

SEGMENT_EXTREME: Operation[Segments, Columns] = Operation(
    "ops.segment_extreme", example=lambda: example("max")
)


def _to_keys(x: Array, dtype: np.dtype) -> Array:
    if kind(dtype) == "f":
        return flip_order(x if dtype.itemsize == 8 else x.astype(np.float32))
    return x.astype(np.int32) if dtype.itemsize < 4 else x


def _from_keys(keys: Array, dtype: np.dtype) -> Array:
    """The values again, but float64 as its bits."""
    if kind(dtype) == "f":
        return flip_order(keys) if dtype.itemsize == 8 else core.bitcast(flip_order(keys), np.float32)
    return keys.astype(dtype)


def _extremes(
    strategy: str,
    ids: Array,
    columns: Columns,
    segments: int,
    dtypes: tuple[np.dtype, ...],
    how: str,
    skip_nan: bool,
) -> Columns:
    def reduce_one(column: Array, dtype: np.dtype, ids: Array) -> Array:
        start = np.array(identity(how, dtype), dtype)
        empty = _to_keys(core.asarray(start.view(np.int64) if dtype == np.float64 else start), dtype)
        keys = _to_keys(column, dtype)
        if kind(dtype) == "f":
            # The outermost integers are the keys of NaNs.
            winner = np.array(identity("min" if how == "max" else "max", keys.dtype), keys.dtype)
            keys = core.where(is_nan(flip_order(keys)), empty if skip_nan else winner, keys)
        return merge_into(core.full((segments, *keys.shape[1:]), empty), ids, keys, how, strategy)

    def reduce(columns: Columns, ids: Array) -> Columns:
        return tuple(reduce_one(x, dtype, ids) for x, dtype in zip(columns, dtypes, strict=True))

    block = bucket(8 * segments, 8192) if current_target().prefers_cached_blocks else len(ids)
    keys = reduce_in_blocks(reduce, MERGES[how], columns, ids, block)
    return tuple(map(_from_keys, keys, dtypes))


class _Extremes(SegmentStrategy):
    def partial_dtype(self, dtype: np.dtype) -> np.dtype:
        return working_dtype(dtype)


@SEGMENT_EXTREME.register
class Scatter(_Extremes):
    name = "scatter"
    uses_one_core = True

    @staticmethod
    def kernel(ids: Array, *columns: Array, **options: Any) -> Columns:
        return _extremes("scatter", ids, columns, **options)

    def work(self, problem: Segments, target: Target) -> Work:
        return Work(scattered=problem.rows * sum(problem.widths), transferred=problem.transferred)


@SEGMENT_EXTREME.register
class Compare(_Extremes):
    """Compares every row with every segment, which beats a TPU's scatter up to about a thousand segments."""

    name = "compare"

    @staticmethod
    def kernel(ids: Array, *columns: Array, **options: Any) -> Columns:
        return _extremes("reduce", narrow_ids(ids, options["segments"]), columns, **options)

    def scratch_bytes(self, problem: Segments, segments: int) -> int:
        return 10 * segments * sum(problem.widths)

    def work(self, problem: Segments, target: Target) -> Work:
        pairs = problem.rows * max(problem.count, 8) * sum(problem.widths)
        stored = (
            0 if target.fuses_product_operands else problem.rows * self.scratch_bytes(problem, problem.count)
        )
        return Work(elementwise=20 * pairs, bytes_moved=stored, transferred=problem.transferred)


@SEGMENT_EXTREME.register
class Host(HostStrategy[Segments, Columns]):
    def work(self, problem: Segments, target: Target) -> Work:
        return host_work(problem)

    def run(self, problem: Segments) -> Columns:
        ids, columns = host_rows(problem)
        ufuncs = (np.fmin, np.fmax) if problem.skip_nan else (np.minimum, np.maximum)
        results = [
            np.full((problem.count, *x.shape[1:]), identity(problem.how, x.dtype), x.dtype) for x in columns
        ]
        with np.errstate(invalid="ignore"):
            for result, column in zip(results, columns, strict=True):
                ufuncs[problem.how == "max"].at(result, ids, column)
        return tuple(results)


def _backward(column: Array, extremes: Array, seed: Array, ids: Array) -> Array:
    """Rows that tie share the cotangent."""
    is_extreme = column == core.gather(extremes, ids)
    ties = core.scatter(core.zeros(seed.shape, np.int32), ids, is_extreme, "add")
    return core.where(is_extreme, core.gather(seed / core.maximum(ties, 1).astype(seed.dtype), ids), 0)


def _segment_extreme(how: str, values: Any, ids: Any, count: int, skip_nan: bool, strategy: str) -> Any:
    operation = f"ops.segment_{how}"
    problem = encode(operation, how, values, ids, count, skip_nan)
    if any(dtype.kind == "c" for dtype in problem.dtypes):
        raise TypeError(f"{operation}: complex values have no order. Take their real part or magnitude.")

    def stand_in() -> Columns:
        return tuple(np.zeros((problem.count, *x.shape[1:]), x.dtype) for x in problem.columns)

    def solve(given: Segments) -> Columns:
        pairs = zip(SEGMENT_EXTREME.run(given, strategy, stand_in=stand_in), given.dtypes, strict=True)
        return tuple(deliver(x, dtype, given.ids, *given.columns) for x, dtype in pairs)

    results = with_derivative(solve, problem, _backward)
    return results if is_several(values) else results[0]


@explainable
def segment_min(
    values: Any, segment_ids: Any, num_segments: int, *, skip_nan: bool = False, strategy: str = "auto"
) -> Any:
    """The least of the rows that share an id, with the arguments of `segment_sum`.

    An empty segment gives inf, or the dtype's largest integer. NaN wins unless `skip_nan` is set.
    Strategies: "scatter", "compare" and "host".

    >>> from tpuapps import ops
    >>> ops.segment_min([3.0, 2.0, 1.0], [0, 2, 0], 3)
    array([ 1., inf,  2.])
    """
    return _segment_extreme("min", values, segment_ids, num_segments, skip_nan, strategy)


@explainable
def segment_max(
    values: Any, segment_ids: Any, num_segments: int, *, skip_nan: bool = False, strategy: str = "auto"
) -> Any:
    """As `segment_min`, but the greatest. An empty segment gives −inf, or the dtype's smallest integer.

    >>> from tpuapps import ops
    >>> ops.segment_max([3, 2, 1], [0, 1, 0], 2)
    array([3, 2])
    """
    return _segment_extreme("max", values, segment_ids, num_segments, skip_nan, strategy)
