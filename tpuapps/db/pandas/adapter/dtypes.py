"""pandas' arrays as plain numbers for the kernels, and the kernels' numbers in pandas' result dtypes.

A *block* is what pandas hands to its own kernels: one column, or a (columns, rows) array of one dtype.
pandas narrows a result per block and by its values, so results are restored per block too.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.core.dtypes.cast import maybe_downcast_to_dtype

from tpuapps.core.optional import require
from tpuapps.db.pandas import keys
from tpuapps.db.pandas.plans import Numbers

PANDAS_VERSION = tuple(int(part) for part in pd.__version__.split(".")[:2])

Block = Any
Family = Literal["plain", "nullable", "time", "arrow", "other"]

_NULLABLE = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_TIMES = (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.PeriodArray)
_ARROW_NUMBERS = ("bool", "int", "uint", "float", "double", "timestamp", "duration")
_NOT_A_TIME = np.iinfo(np.int64).min

_ORDERING = frozenset({"min", "max", "idxmin", "idxmax"})
_ANY_DTYPE = frozenset({"count", "nunique", "first", "last"})
_ON_INSTANTS = _ANY_DTYPE | _ORDERING | {"mean", "median", "quantile", "rank"}
_ON_DURATIONS = _ON_INSTANTS | {"sum", "cumsum"}
_TOTALS = frozenset({"sum", "prod", "cumsum"})
_AVERAGES = frozenset({"mean", "median", "var", "std"})


def family(block: Block) -> Family:
    dtype = block.dtype
    if isinstance(block, np.ndarray):
        return "plain" if dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative else "other"
    if isinstance(block, _NULLABLE):
        return "nullable"
    if isinstance(block, _TIMES):
        return "time"
    if isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith(_ARROW_NUMBERS):
        return "arrow"
    return "other"


def columns_of(block: Block) -> list[Block]:
    return [block] if block.ndim == 1 else [block[position] for position in range(len(block))]


def why_unsupported(how: str, block: Block) -> str | None:
    """The reason why `how` cannot run on this block as a tensor program, if there is one."""
    kind = family(block)
    if how == "rank" and kind in ("nullable", "arrow"):
        return f"rank of {block.dtype} values has no tensor program"
    if kind == "arrow" and how == "quantile" and PANDAS_VERSION < (3, 1):
        return "this pandas takes quantiles of Arrow columns outside Arrow's types"
    if kind == "arrow":
        return why_unsupported(how, from_arrow(block))
    if kind == "time":
        supported = how in (_ON_DURATIONS if block.dtype.kind == "m" else _ON_INSTANTS)
    elif kind == "other":
        supported = _is_label_like(block) and (how in _ANY_DTYPE or (how in _ORDERING and _is_ordered(block)))
    elif block.dtype == np.float16:
        # pandas' own rounding of these decides their values and dtypes.
        supported = how not in ("sum", "prod", "mean")
    else:
        supported = not (how == "quantile" and block.dtype.kind == "b")
    if not supported:
        return f"{how} of {block.dtype} values has no tensor program"
    if kind == "time" and how in _TOTALS and _may_overflow(block.asi8):
        return f"{how} of these {block.dtype} values may overflow, which pandas checks for"
    if kind == "nullable" and block.dtype.kind == "f" and (np.isnan(block._data) & ~block._mask).any():
        return f"a {block.dtype} column holds NaN as a value, apart from its missing values"
    return None


def _may_overflow(ticks: np.ndarray) -> bool:
    magnitudes = np.abs(ticks).sum(axis=-1, dtype=np.float64, where=ticks != _NOT_A_TIME)
    return bool(np.any(magnitudes > 0.999 * 2.0**63))


def _is_label_like(block: Block) -> bool:
    return block.dtype == object or isinstance(block.dtype, pd.CategoricalDtype) or keys.is_text(block)


def _is_ordered(block: Block) -> bool:
    if block.dtype == object:
        # pandas refuses to compare a string with a null.
        return all(pd.api.types.infer_dtype(column, skipna=False) == "string" for column in columns_of(block))
    return keys.is_text(block) or bool(block.dtype.ordered)


def from_arrow(block: Block) -> Block:
    """The nullable or time array that holds the same values."""
    if block.dtype.kind == "M":
        return block._to_datetimearray()
    return block._to_timedeltaarray() if block.dtype.kind == "m" else block._to_masked()


def to_arrow(result: Block) -> Block:
    if isinstance(result, np.ndarray):
        return result
    return pd.arrays.ArrowExtensionArray(require("pyarrow").array(result))


def to_numbers(how: str, column: Block) -> Numbers:
    """The numbers that `how` needs from one column. Labels are their ranks, or else their rows."""
    kind = family(column)
    if kind == "arrow":
        return to_numbers(how, from_arrow(column))
    if kind == "plain":
        return Numbers(column.astype(np.float32) if column.dtype == np.float16 else column)
    if kind == "nullable":
        return _where(column._data, ~column._mask)
    if kind == "time":
        ticks = column.asi8
        return _where(_as_float_would_hold(ticks) if how == "mean" else ticks, ticks != _NOT_A_TIME)
    if how in ("count", "first", "last"):
        return _where(np.arange(len(column)), np.asarray(pd.notna(column)))
    if isinstance(column, pd.Categorical):
        return _where(column.codes, column.codes >= 0)
    found = keys.repeats(column)
    ranks, _ = pd.factorize(column if found is None else found.all_labels, sort=how != "nunique")
    ranks = ranks if found is None else keys.taken(ranks.astype(found.codes.dtype), found.codes)
    return _where(ranks, ranks >= 0)


def _where(values: np.ndarray, valid: np.ndarray) -> Numbers:
    return Numbers(values, None if valid.all() else valid)


def _as_float_would_hold(ticks: np.ndarray) -> np.ndarray:
    """pandas averages times as float64, and times are compared exactly: so round each one as it does."""
    return np.minimum(ticks.astype(np.float64), np.nextafter(2.0**63, 0)).astype(np.int64)


def restore(how: str, block: Block, values: np.ndarray, missing: np.ndarray) -> Block:
    """The result of `how` on a block, in pandas' dtype. For labels, `values` are the chosen rows."""
    kind = family(block)
    if how in ("idxmin", "idxmax"):
        return np.where(missing, -1, values).astype(np.intp)
    if how == "nunique":
        return values
    if how == "count":
        return _restore_count(block, values)
    if kind == "other":
        return _take_labels(how, block, np.where(missing, -1, values))
    if kind == "time":
        ticks = np.where(missing, 0, values).astype(np.int64)
        ticks[missing] = _NOT_A_TIME
        return block._from_backing_data(ticks.view(block._ndarray.dtype))
    if kind == "nullable":
        numbers = _narrowed(how, np.where(missing, values.dtype.type(0), values), block.dtype.numpy_dtype)
        return block._maybe_mask_result(numbers, missing)
    if missing.any():
        values = np.where(missing, np.nan, values if values.dtype.kind == "f" else values.astype(np.float64))
    return _narrowed(how, values, block.dtype)


def _restore_count(block: Block, counts: np.ndarray) -> Block:
    if isinstance(block, _NULLABLE):
        return pd.array(counts, dtype="Int64")
    return pd.array(counts, dtype="int64[pyarrow]") if isinstance(block.dtype, pd.ArrowDtype) else counts


def _take_labels(how: str, block: Block, rows: np.ndarray) -> Block:
    if not isinstance(block, np.ndarray):
        return block.take(rows, allow_fill=True)
    taken = np.full(rows.shape, np.nan if how in _ORDERING else None, dtype=object)
    found = rows >= 0
    taken[found] = block[(*np.nonzero(found)[:-1], rows[found])]
    if how in _ORDERING and block.ndim == 1 and (inferred := pd.Series(block[:1]).dtype) != object:
        return pd.array(taken, dtype=inferred)  # pandas 3 turns these objects into its string type
    return taken


def _narrowed(how: str, values: np.ndarray, source: np.dtype) -> np.ndarray:
    """pandas gives a result the dtype of its source whenever all the values fit."""
    if how in ("any", "all", "quantile"):
        return values
    if source.kind == "f":
        values = values.astype(
            np.float64 if how in ("median", "std") else np.promote_types(source, np.float32)
        )
    if how in _TOTALS and source.kind == "b":
        source = np.dtype(np.int64)
    if how in _AVERAGES and source.kind != "f":
        source = np.dtype(np.float64)
    return maybe_downcast_to_dtype(values, source)


def quantile_values(block: Block, values: np.ndarray, missing: np.ndarray, interpolation: str) -> np.ndarray:
    """Quantiles are float64, but for nullable floats and for integers that are not interpolated."""
    picks = interpolation not in ("linear", "midpoint")
    if family(block) == "nullable" and (picks or block.dtype.kind == "f"):
        dtype = block.dtype.numpy_dtype
    elif picks and block.dtype.kind in "iu":
        dtype = np.dtype(np.int64)
    else:
        return values
    with np.errstate(invalid="ignore"):
        return np.where(missing, 0, values).astype(dtype)
