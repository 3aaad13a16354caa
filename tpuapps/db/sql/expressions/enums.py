"""A categorical column of text is DuckDB's ENUM: text that sorts in the order of its categories."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tpuapps.db.columns.types import INTEGER, TEXT, Type
from tpuapps.db.logical.expressions import Call, Expression, Literal


def shared_type(values: Sequence[Expression]) -> Type:
    """For a column with the texts of all these: their ENUM if they have the same one, else VARCHAR."""
    types = [one.type for one in values if one.type == TEXT and one != Literal(None, TEXT)]
    if not types or any(one.enum is None for one in types):
        return TEXT
    first = types[0].enum.categories
    return (
        types[0]
        if all(one.enum.categories is first or first.equals(one.enum.categories) for one in types)
        else TEXT
    )


def checked(value: Expression) -> Expression:
    """Functions take an ENUM for VARCHAR, and may hand its type on to values that are not among its own."""
    if value.type.enum is None or not isinstance(value, Call):
        return value
    only_picks = value.function in ("case", "coalesce", "switch")
    type_ = shared_type(value.arguments) if only_picks else TEXT
    return Call(value.function, value.arguments, type_, value.option)


def as_text(value: Expression) -> Expression:
    return value if value.type.enum is None else Call("coalesce", (value,), TEXT)


def _pairs(type_: Type) -> list[tuple[Literal, Literal]]:
    """Each category and its place, unless they are in the order of text anyway."""
    names: Any = None if type_.enum is None else type_.enum.categories
    if names is None or names.is_monotonic_increasing:
        return []
    return [(Literal(name, type_), Literal(place, INTEGER)) for place, name in enumerate(names)]


def _mapped(value: Expression, pairs: Sequence[tuple[Literal, ...]]) -> Expression:
    if not pairs:
        return value
    type_ = pairs[0][1].type
    return Call("switch", (value, *(one for pair in pairs for one in pair), Literal(None, type_)), type_)


def rank(value: Expression) -> Expression:
    """Something that ascends as the values do."""
    return _mapped(value, _pairs(value.type))


def in_order(function: Callable[..., Expression], *values: Expression) -> Expression:
    """Compare values, or pick one of them, in the order of their ENUM if they share one."""
    pairs = _pairs(shared_type(values)) if all(one.type == TEXT for one in values) else []
    result = function(*(_mapped(value, pairs) for value in values))
    return _mapped(result, [pair[::-1] for pair in pairs]) if result.type == INTEGER else result
