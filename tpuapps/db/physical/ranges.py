"""Watching float64 arithmetic on a device that has only float32's range for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.terms import Term
from tpuapps.db.columns.types import DOUBLE
from tpuapps.db.logical.expressions import Call
from tpuapps.db.physical.query import BeyondDevice

# A product or quotient of two numbers within 2^±62 neither overflows nor vanishes, so it too can be checked.
_EXPONENTS = 1023 - 62, 1023 + 62
_ON_BITS = {
    "early",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "same",
    "in",
    "is_null",
    "case",
    "switch",
    "coalesce",
    "greatest",
    "least",
    "nan_as_null",
}
_MAY_VANISH = {"exp", "pow"}
_REASON = "float64 values beyond the range of the device's arithmetic"


def beyond(rows: Term) -> Fault:
    return Fault(rows, _REASON, BeyondDevice)


def in_range(column: Column, *, allows_zero: bool = True) -> Column:
    if column.type != DOUBLE:
        return column
    exponent = (column.data.term >> 52) & 0x7FF
    is_beyond = (exponent < _EXPONENTS[0]) | (exponent > _EXPONENTS[1])
    return column.failing(
        is_beyond & ~(column.data.term << 1).equals(0) if allows_zero else is_beyond, _REASON, BeyondDevice
    )


def guarded(call: Call, operands: Sequence[Column], result: Column) -> Column:
    """A call's result, with a fault wherever it or an operand is out of range."""
    if call.function in _ON_BITS:
        return result
    faults = [fault for one in operands for fault in in_range(replace(one, faults=())).faults]
    return in_range(
        replace(result, faults=(*result.faults, *faults)), allows_zero=call.function not in _MAY_VANISH
    )
