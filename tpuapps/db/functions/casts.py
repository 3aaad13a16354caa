"""Casts among numbers and among times. Those to and from text are in `formats`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tpuapps import core
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import LIMB_BITS, Integers, bits_for, dtype_for, limbs_for
from tpuapps.db.columns.terms import INT64, Term, apply, where
from tpuapps.db.columns.types import DOUBLE, FLOAT, Type
from tpuapps.db.functions.numeric import numbers
from tpuapps.db.functions.registry import function
from tpuapps.db.functions.times import calendar
from tpuapps.db.logical.expressions import Call

_DAYS_PER_MONTH = 30


def _steps(type_: Type) -> int:
    """How many of the type's integers make one, or for times a month."""
    if type_.kind in ("date", "timestamp", "time", "interval"):
        return _DAYS_PER_MONTH * calendar.ticks_per_day(type_)
    return 10**type_.scale


def _can_fail(call: Call) -> bool:
    source, target = call.arguments[0].type, call.type
    if call.option == "try" or target.kind in ("boolean", "time") or target == DOUBLE:
        return False
    if "float" in (source.kind, target.kind):
        return source.kind == "float"
    if source.kind == "date" and target.unit != "ns":
        return False
    low, high = (limit * _steps(target) / _steps(source) for limit in source.limits)
    return not (target.limits[0] - 0.5 < low and high < target.limits[1] + 0.5)


@function("cast", can_fail=_can_fail)
def _cast(call: Call, value: Column) -> Column:
    source, target = value.type, call.type
    beyond = None
    if target.kind == "boolean":
        return Column.of_flags(~value.key().equals(0))
    if target.kind == "float":
        result = Column.of_floats(to_floats(value, target))
        if (source, target) == (DOUBLE, FLOAT):
            beyond = apply(core.isinf, result.floats, dtype=bool) & (abs(value.floats) < np.inf)
    elif source.kind == "float":
        data, beyond = _from_floats(value.floats.astype(np.float64), target)
        result = Column(target, data)
    else:
        data = _rescaled(value, target)
        beyond = data.is_outside(*target.limits)
        if beyond is None and data is value.data and source.kind != "boolean":
            return replace(value, type=target)  # with its statistics, so a key keeps its index
        result = Column(target, data.within(*target.limits))
    if call.option == "try":
        return result.only_where(None if beyond is None else ~beyond)
    return result.failing(beyond, f"a value does not fit in {target}. Use a wider type, or TRY_CAST.")


def to_floats(value: Column, target: Type = DOUBLE) -> Term:
    if value.type.kind == "float":
        return value.floats.astype(target.float_dtype)
    floats = value.data.to_float()
    if value.type.scale:
        floats = numbers.quotient(floats, terms.constant(10.0**value.type.scale, np.float64))
    return floats.astype(target.float_dtype)


def _from_floats(floats: Term, target: Type) -> tuple[Integers, Term]:
    """The nearest integers, and which do not fit. Halves go to the even integer, or the larger decimal."""
    low, high = target.limits
    if target.kind == "decimal":
        floats = numbers.half_away(numbers.product(floats, terms.constant(10.0**target.scale, np.float64)))
        fits = abs(floats) < float(high + 1)
    else:
        floats = apply(core.rint, floats)
        fits = (floats >= float(low)) & (floats < float(high + 1))
    floats = where(fits, floats, 0.0)
    if bits_for(low, high) <= 64:
        return Integers((floats.astype(dtype_for(low, high)),), low, high), ~fits
    limbs: list[Term] = []
    for place in reversed(range(limbs_for(low, high))):
        limb = numbers.toward_zero(floats * 2.0 ** (-LIMB_BITS * place))
        floats = floats - limb * 2.0 ** (LIMB_BITS * place)
        limbs.insert(0, limb.astype(INT64))
    return Integers.from_limbs(limbs, low, high), ~fits


def _rescaled(value: Column, target: Type) -> Integers:
    source = value.type
    data = value.data if target.zone else calendar.local(value)
    if source.kind == "boolean":
        data = Integers((data.term,), 0, 1)
    if target.kind == "time":
        data = numbers.remainder(data, calendar.ticks_per_day(source))
    if _steps(target) >= _steps(source):
        return numbers.times(data, _steps(target) // _steps(source))
    divide = numbers.floored if target.kind in ("date", "time") else numbers.rounded
    return divide(data, _steps(source) // _steps(target))
