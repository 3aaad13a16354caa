"""What aggregates and windows compute, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import pyarrow as pa

from tpuapps.db.columns.types import BIGINT, DOUBLE, HUGEINT, INTERVAL, MOST_DIGITS, TEXT, Type, decimal
from tpuapps.db.logical.expressions import Expression

# For each central moment, the powers of the argument's and the other's distances from their means.
MOMENTS = {"squares": (2,), "cubes": (3,), "fourths": (4,), "products": (1, 1)}
RANKINGS = ("row_number", "rank", "dense_rank", "last_rank")
KEEPING_NULLS = ("first_value", "last_value", "nth_value", "lead", "list")


@dataclass(frozen=True)
class SortKey:
    expression: Expression
    descending: bool = False
    nulls_first: bool = False

    def __str__(self) -> str:
        return f"{self.expression}{' descending' * self.descending}"


@dataclass(frozen=True)
class Measure:
    """An aggregate of the values that are not null. Without any it is null, or for "count" 0.

    | `function` | Gives |
    |---|---|
    | "count" | their number, or without an `argument` that of the rows |
    | "sum" | the exact sum of integers, decimals or intervals, or the sum of DOUBLEs |
    | "precise_sum" | that of DOUBLEs, which a group adds in fixed point and a frame in pairs |
    | "product" | that of DOUBLEs, or of BIGINTs in 64 bits that wrap |
    | "min", "max" | the least or greatest, of any type |
    | "bit_and", "bit_or", "bit_xor" | of integers |
    | "first", "last" | that of the first or last row; with `by`, of the first with the least or greatest |
    | "first_value", "last_value" | the same, where a null counts as a value |
    | one of `MOMENTS` | the sum of those powers, of exact numbers or DOUBLEs |
    | "quantile" | the value whose rank is (count − 1) · `share` rounded down, or with `is_upper` up |
    | "deviation" | that quantile of the distances from the median, for a `share` of a half |
    | "mode", "entropy" | the first of the most frequent; the entropy in bits |
    | "list", "string_agg" | all of them, with the nulls; the texts with `separator` between them |

    Only the rows count for which `where` holds, and they come in `order`. With `distinct`, only the first of
    those that are equal in the argument and the expressions `beside` it does. A negative `share` counts from
    the greatest value.
    """

    function: str
    argument: Expression | None = None
    _: KW_ONLY
    other: Expression | None = None
    where: Expression | None = None
    by: Expression | None = None
    order: tuple[SortKey, ...] = ()
    distinct: bool = False
    beside: tuple[Expression, ...] = ()
    share: float = 0.5
    is_upper: bool = False
    separator: str = ","

    @property
    def type(self) -> Type:
        if self.function == "count" or self.argument is None:
            return BIGINT
        own = self.argument.type
        match self.function:
            case "sum" if own.kind in ("interval", "months"):
                return own
            case "sum":
                return {"decimal": decimal(MOST_DIGITS, own.scale), "float": DOUBLE}.get(own.kind, HUGEINT)
            case "deviation" if not own.is_number:
                return replace(INTERVAL, unit=own.unit)
            case "list":
                return Type("other", other=pa.large_list(own.to_arrow()))
            case "string_agg":
                return TEXT
        return DOUBLE if self.function in (*MOMENTS, "entropy") else own

    @property
    def expressions(self) -> list[Expression]:
        parts = self.argument, self.other, self.where, self.by, *self.beside
        return [part for part in (*parts, *(key.expression for key in self.order)) if part is not None]

    def mapped(self, change: Callable[[Expression], Expression]) -> Self:
        """With each of its `expressions` changed."""
        return _mapped(self, change)

    @property
    def is_mergeable(self) -> bool:
        """Whether the results for parts of the rows give the result for all of them."""
        return self.function in ("count", "sum", "min", "max") and not self.distinct and self.where is None

    def merged(self, partial: Expression) -> Measure:
        """The measure that merges such results. For a count it is null if there are none."""
        return Measure("sum" if self.function == "count" else self.function, partial)

    def __str__(self) -> str:
        arguments = ", ".join(str(one) for one in (self.argument, self.other) if one)
        by = f" by {', '.join(map(str, keys))}" if (keys := [self.by] if self.by else self.order) else ""
        return f"{self.function}({'distinct ' * self.distinct}{arguments}{by})"


@dataclass(frozen=True)
class Frame:
    """A window's rows, as offsets from the current one; None is unbounded. With `peers`, ties are one row.

    With a `key`, which ascends as the window's only sort key does, an expression is instead the value of the
    key at that end. A null one stands for 0. `exclude` is "current row", "group" or "ties".
    """

    start: int | Expression | None = None
    end: int | Expression | None = 0
    peers: bool = True
    key: Expression | None = None
    exclude: str = ""

    @property
    def expressions(self) -> list[Expression]:
        return [part for part in (self.start, self.end, self.key) if isinstance(part, Expression)]


@dataclass(frozen=True)
class WindowFunction(Measure):
    """A measure of each row's `frame`, or one of these.

    | `function` | Gives |
    |---|---|
    | one of `RANKINGS` | a BIGINT in the partition, or with `order` the frame; "last_rank" counts ties too |
    | "nth_value" | the value of the frame's row number `other`, from 1 |
    | "lead" | the value `other` of the frame's rows after this one, or if that is negative before it |

    Rows whose rank is beyond `limit` may be left out.
    """

    frame: Frame = Frame()
    limit: int | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [*super().expressions, *self.frame.expressions]


def _mapped(part: Any, change: Callable[[Expression], Expression]) -> Any:
    if isinstance(part, Measure | Frame | SortKey):
        return replace(part, **{one.name: _mapped(getattr(part, one.name), change) for one in fields(part)})
    if isinstance(part, tuple):
        return tuple(_mapped(one, change) for one in part)
    return change(part) if isinstance(part, Expression) else part
