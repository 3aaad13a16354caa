"""What aggregates and windows compute, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from tpuapps.db.columns.types import BIGINT, DOUBLE, HUGEINT, MOST_DIGITS, Type, decimal
from tpuapps.db.logical.expressions import Expression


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
    | "min", "max" | the least or greatest, of any type |
    | "first", "last" | that of the first or last row; with `by`, among the rows that have it, in its order |
    | "product", "squares" | of DOUBLEs: their product; the sum of their squared distances from their mean |
    | "quantile" | the value whose rank is (count − 1) · `share` rounded down, or with `is_upper` up |
    """

    function: str
    argument: Expression | None = None
    distinct: bool = False
    by: Expression | None = None
    share: float = 0.5
    is_upper: bool = False

    @property
    def type(self) -> Type:
        if self.function == "count" or self.argument is None:
            return BIGINT
        own = self.argument.type
        if self.function == "sum":
            sums = {"decimal": decimal(MOST_DIGITS, own.scale), "float": DOUBLE, "interval": own}
            return sums.get(own.kind, HUGEINT)
        return own

    @property
    def expressions(self) -> list[Expression]:
        return [part for part in (self.argument, self.by) if part is not None]

    @property
    def is_mergeable(self) -> bool:
        """Whether the results for parts of the rows give the result for all of them."""
        return self.function in ("count", "sum", "min", "max") and not self.distinct

    def merged(self, partial: Expression) -> Measure:
        """The measure that merges such results. For a count it is null if there are none."""
        return Measure("sum" if self.function == "count" else self.function, partial)

    def __str__(self) -> str:
        by = f" by {self.by}" if self.by else ""
        return f"{self.function}({'distinct ' * self.distinct}{self.argument or ''}{by})"


@dataclass(frozen=True)
class Frame:
    """A window's rows, as offsets from the current one; None is unbounded. With `peers`, ties are one row."""

    start: int | None = None
    end: int | None = 0
    peers: bool = True


@dataclass(frozen=True)
class WindowFunction:
    """The BIGINT "row_number", "rank" or "dense_rank", or over the `frame`: a `Measure`'s "count", "sum",
    "min" or "max", or "first_value" or "last_value", which may be null. `lag` is a frame of one row.
    """

    function: str
    argument: Expression | None = None
    frame: Frame = Frame()

    @property
    def type(self) -> Type:
        return Measure(self.function, self.argument).type

    def __str__(self) -> str:
        return f"{self.function}({self.argument or ''})"
