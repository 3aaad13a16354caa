"""Typed row-wise expressions: columns, constants and calls."""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpuapps.db.columns.types import Type

_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"},
}
_MOST_PRINTED_CALLS = 200


@dataclass(frozen=True, eq=False)
class Ref:
    """A column of a plan. Two columns are the same only if they are one object; the name is for messages."""

    name: str
    type: Type

    @property
    def refs(self) -> frozenset[Ref]:
        return frozenset([self])

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Literal:
    """A constant: None, a float, a text, or else the integer that its `Type` describes."""

    value: Any
    type: Type
    refs: frozenset[Ref] = field(default=frozenset(), repr=False)

    def __eq__(self, other: object) -> bool:
        # Their text tells the two zeros apart, and makes NaN equal to itself.
        return (
            isinstance(other, Literal) and self.type == other.type and repr(self.value) == repr(other.value)
        )

    def __hash__(self) -> int:
        return hash(repr(self.value))

    def to_python(self) -> Any:
        """Decimals and dates as Python's objects, and any other value as it is."""
        if self.value is not None and self.type.kind == "decimal":
            return decimal.Decimal(f"{self.value}e-{self.type.scale}")
        if self.value is not None and self.type.kind == "date" and -719_162 <= self.value <= 2_932_896:
            return datetime.date(1970, 1, 1) + datetime.timedelta(self.value)
        return self.value

    def __str__(self) -> str:
        text = repr(self.value) if isinstance(self.value, str) else str(self.to_python())
        return text if len(text) <= 60 else text[:57] + "..."


@dataclass(frozen=True)
class Call:
    """An entry of `db.functions` on arguments of the types that it takes. `functions.call` makes one."""

    function: str
    arguments: tuple[Expression, ...]
    type: Type
    option: Hashable = None
    refs: frozenset[Ref] = field(init=False, compare=False, repr=False)
    size: int = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        # Subexpressions are shared, so walking them at each use would take exponential time.
        object.__setattr__(self, "refs", refs_of(self.arguments))
        object.__setattr__(self, "size", 1 + sum(getattr(part, "size", 1) for part in self.arguments))
        object.__setattr__(self, "_hash", hash((self.function, self.arguments, self.option)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def label(self) -> str:
        """The function's name in plans and profiles. An option may have a better one."""
        return getattr(self.option, "label", self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        # The stored hash would be wrong in another process.
        return Call, (self.function, self.arguments, self.type, self.option)

    def __str__(self) -> str:
        if self.size > _MOST_PRINTED_CALLS:
            return f"{self.function}(...)"
        parts = [str(argument) for argument in self.arguments]
        if self.function in _SYMBOLS and len(parts) > 1:
            return "(" + f" {_SYMBOLS[self.function]} ".join(parts) + ")"
        if self.function == "cast":
            return f"{parts[0]}::{self.type}"
        return f"{self.label}({', '.join([*parts, self.option] if isinstance(self.option, str) else parts)})"


Expression = Ref | Literal | Call


def refs_of(expressions: Iterable[Expression | None]) -> frozenset[Ref]:
    return frozenset().union(*(expression.refs for expression in expressions if expression is not None))


def unwidened(expression: Expression) -> Expression:
    """Without a cast that leaves the integers as they are, such as one from INTEGER to BIGINT."""
    if isinstance(expression, Call) and expression.function == "cast":
        (inner,), wider = expression.arguments, expression.type
        if inner.type.scale == wider.scale and inner.type.widens_to(wider):
            return unwidened(inner)
    return expression


def column_for(expression: Expression) -> Ref:
    """A new column to hold the values of an expression."""
    return Ref(str(expression)[:60], expression.type)


def rewrite(expression: Expression, replace: Callable[[Expression], Expression | None]) -> Expression:
    """Put `replace(part)`, of the same type, in the place of each outermost part for which it is not None."""
    done: dict[int, Expression] = {}

    def visit(part: Expression) -> Expression:
        if id(part) not in done:
            result = replace(part)
            if result is None and isinstance(part, Call):
                arguments = tuple(map(visit, part.arguments))
                if any(new is not old for new, old in zip(arguments, part.arguments, strict=True)):
                    result = Call(part.function, arguments, part.type, part.option)
            done[id(part)] = part if result is None else result
        return done[id(part)]

    return visit(expression)


def substitute(expression: Expression, replacements: Mapping[Any, Expression]) -> Expression:
    return rewrite(expression, replacements.get)


def calls_in(*expressions: Expression) -> Iterator[Call]:
    """Every distinct call, each after those in its arguments."""
    seen: set[int] = set()
    waiting = [(expression, False) for expression in reversed(expressions)]
    while waiting:
        part, is_opened = waiting.pop()
        if isinstance(part, Call) and is_opened:
            yield part
        elif isinstance(part, Call) and id(part) not in seen:
            seen.add(id(part))
            waiting += [(part, True), *((argument, False) for argument in reversed(part.arguments))]


def operands_of(function: str, *expressions: Expression) -> list[Expression]:
    """The distinct operands of nested calls of "and" or "or", in order."""
    found: dict[Expression, None] = {}
    opened: set[int] = set()
    waiting = list(reversed(expressions))
    while waiting:
        part = waiting.pop()
        if not (isinstance(part, Call) and part.function == function):
            found[part] = None
        elif id(part) not in opened:
            opened.add(id(part))
            waiting.extend(reversed(part.arguments))
    return list(found)
