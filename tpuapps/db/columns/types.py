"""The types of columns, with DuckDB's names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

MOST_DIGITS = 38
_INTEGER_NAMES = {8: "TINYINT", 16: "SMALLINT", 32: "INTEGER", 64: "BIGINT", 128: "HUGEINT"}


@dataclass(frozen=True)
class Type:
    """What a column's integers mean.

    | `kind` | The integers are |
    |---|---|
    | "null", "boolean", "integer" | themselves |
    | "float" | the bits of a float of `bits` bits |
    | "decimal" | the value times 10^`scale` |
    | "date" | days since 1970 |
    | "timestamp" | ticks of `unit` since 1970, in UTC if there is a `zone` |
    | "time", "interval" | ticks of `unit`, since midnight or in all |
    | "months" | an interval's months, which have no fixed length |
    | "text", "other" | codes into a dictionary. Lists, structs and bytes are "other" |
    """

    kind: str
    bits: int = 64
    is_signed: bool = True
    precision: int = 0
    scale: int = 0
    unit: str = "us"
    zone: str | None = None
    other: pa.DataType | None = None
    enum: Any = field(default=None, compare=False)  # the categorical dtype of text, which only SQL reads

    @property
    def is_exact_number(self) -> bool:
        return self.kind in ("integer", "decimal")

    @property
    def is_number(self) -> bool:
        return self.kind in ("integer", "decimal", "float")

    @property
    def is_coded(self) -> bool:
        return self.kind in ("text", "other")

    @property
    def float_dtype(self) -> np.dtype:
        return np.dtype(f"f{self.bits // 8}")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer that the type holds."""
        if self.kind == "decimal":
            return 1 - 10**self.precision, 10**self.precision - 1
        if self.kind == "boolean":
            return 0, 1
        return (
            (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)
        )

    def widens_to(self, other: Type) -> bool:
        """Whether both are exact numbers, and the other type holds every value of this one."""
        if not (self.is_exact_number and other.is_exact_number and other.scale >= self.scale):
            return False
        low, high = (limit * 10 ** (other.scale - self.scale) for limit in self.limits)
        return other.limits[0] <= low and high <= other.limits[1]

    def to_arrow(self) -> pa.DataType:
        match self.kind:
            case "integer" if self.bits > 64:
                return pa.decimal256(MOST_DIGITS + 1, 0)
            case "integer" | "months":
                return pa.type_for_alias(f"{'' if self.is_signed else 'u'}int{self.bits}")
            case "float":
                return pa.from_numpy_dtype(self.float_dtype)
            case "decimal":
                return pa.decimal128(self.precision, self.scale)
            case "timestamp":
                return pa.timestamp(self.unit, self.zone)
            case "time":
                return pa.time64(self.unit)
            case "interval":
                return pa.duration(self.unit)
        plain = {"null": pa.null(), "boolean": pa.bool_(), "date": pa.date32(), "text": pa.large_string()}
        return plain.get(self.kind, self.other)

    @staticmethod
    def from_arrow(arrow: pa.DataType) -> Type:
        types = pa.types
        if types.is_dictionary(arrow):
            return Type.from_arrow(arrow.value_type)
        if types.is_integer(arrow):
            return Type("integer", arrow.bit_width, types.is_signed_integer(arrow))
        if types.is_floating(arrow):
            return DOUBLE if arrow.bit_width == 64 else FLOAT
        if types.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision <= MOST_DIGITS:
            return decimal(arrow.precision, arrow.scale)
        if types.is_timestamp(arrow):
            return Type("timestamp", unit=arrow.unit, zone=arrow.tz)
        if types.is_time(arrow):
            return Type("time", unit="ns" if arrow.unit == "ns" else "us")
        if types.is_duration(arrow):
            return Type("interval", unit=arrow.unit)
        if types.is_string(arrow) or types.is_large_string(arrow) or types.is_string_view(arrow):
            return TEXT
        if types.is_date(arrow):
            return DATE
        return {pa.null(): NULL, pa.bool_(): BOOLEAN}.get(arrow) or Type("other", other=arrow)

    def __str__(self) -> str:
        match self.kind:
            case "integer":
                return "U" * (not self.is_signed) + _INTEGER_NAMES[self.bits]
            case "float":
                return "DOUBLE" if self.bits == 64 else "FLOAT"
            case "decimal":
                return f"DECIMAL({self.precision},{self.scale})"
            case "timestamp" if self.zone:
                return "TIMESTAMP WITH TIME ZONE"
            case "other":
                return str(self.other)
        return {"text": "VARCHAR", "months": "INTERVAL"}.get(self.kind, self.kind.upper())


def decimal(precision: int, scale: int) -> Type:
    return Type("decimal", precision=precision, scale=scale)


NULL, BOOLEAN, TEXT = Type("null"), Type("boolean"), Type("text")
INTEGER, BIGINT, HUGEINT = Type("integer", 32), Type("integer", 64), Type("integer", 128)
FLOAT, DOUBLE = Type("float", 32), Type("float", 64)
DATE, MONTHS = Type("date", 32), Type("months", 32)
TIME, TIMESTAMP, INTERVAL = Type("time"), Type("timestamp"), Type("interval")
