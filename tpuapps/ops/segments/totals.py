"""Merging values into a total for each segment, inside a program.

This is the one kernel behind `ops.segment_sum` and its kin, the pandas calls and queries. `ids` has one
segment for each row of `values`, and −1 drops a row. The strategies are "scatter", "matmul", which only adds,
"fused", which adds rows that are `windows.ordered`, and "reduce", which makes a masked pass over the rows for
each segment.
"""

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dtypes import kind
from tpuapps.ops.segments.adders import Adder, OneHotAdder, ScatterAdder
from tpuapps.ops.segments.fixed_point import add_bits, float_sums
from tpuapps.ops.segments.windows import WindowAdder

MERGES = {"add": core.add, "mul": core.multiply, "min": core.minimum, "max": core.maximum}
# A float64 sum of more terms than this can drift by more than 3e-13, unless it adds their halves apart.
LONGEST_PLAIN_SUM = 16384


def identity(how: str, dtype: np.dtype) -> float:
    """What one of `MERGES` gives for no values."""
    if how in ("add", "mul"):
        return int(how == "mul")
    if kind(dtype) == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if how == "min" else low


def merge_into(totals: Array, ids: Array, values: Array, how: str, strategy: str) -> Array:
    """`totals` after merging each value into its segment. A value without axes serves every row.

    `how` is one of `MERGES`, or "add bits" for float64s that are held as their bits, as `totals` then is too.
    "matmul" and "fused" take only integers and bits.
    """
    values = core.broadcast_to(values, (*ids.shape, *totals.shape[1:]))
    if how == "add bits" and strategy == "fused":  # More rows would spoil the order.
        return add_bits(totals, narrow_sums(values, ids, len(totals), strategy, is_float=True))
    if how == "add bits":
        ids, values = core.concat([ids, core.iota(len(totals))]), core.concat([values, totals])
        return narrow_sums(values, ids, len(totals), strategy, is_float=True)
    if strategy in ("matmul", "fused"):
        return totals + narrow_sums(values, ids, len(totals), strategy, is_float=False).astype(totals.dtype)
    values = values.astype(totals.dtype)
    if strategy == "scatter":
        return core.scatter(totals, ids, values, how)
    # With rows last, a TPU's tiles hold no padding.
    belongs = ids == core.iota(len(totals)).reshape(-1, *[1] * totals.ndim)
    own = core.where(
        belongs, core.moveaxis(values, 0, -1), np.array(identity(how, totals.dtype), totals.dtype)
    )
    if how in ("min", "max"):
        return MERGES[how](totals, getattr(core, how)(own, axis=-1))
    return MERGES[how](totals, (core.sum if how == "add" else core.prod)(own, axis=-1, dtype=totals.dtype))


def narrow_sums(
    values: Array, ids: Array, segments: int, strategy: str, *, is_float: bool, skip_nan: bool = False
) -> Array:
    """Sums that need no 64-bit arithmetic unit, by "scatter", "matmul" or "fused".

    Integers give int64. Floats, or the bits of float64s, give the bits of float64s.
    """
    shape = (segments, *values.shape[1:])
    if values.size == 0:
        return core.zeros(shape, np.int64)
    adders: dict[str, Adder] = {"matmul": OneHotAdder(), "fused": WindowAdder(segments)}
    adder = adders.get(strategy, ScatterAdder())
    values = values.reshape(len(ids), -1).T
    ids = core.broadcast_to(ids, values.shape)
    if is_float:
        return float_sums(values, ids, segments, adder, skip_nan).T.reshape(shape)
    return adder.add_integers(values, ids, segments).T.reshape(shape)


def leading_half(values: Array) -> Array:
    """The leading halves of float64s of like size add up without any rounding."""
    return core.bitcast(core.bitcast(values, np.int64) & -(2**27), np.float64)


def trailing_half(values: Array) -> Array:
    return core.where(core.isfinite(values), values - leading_half(values), values)
