"""What a predicate implies: its common terms, its part on one table, and bounds on a column."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tpuapps.db import functions
from tpuapps.db.columns.sources import Bound
from tpuapps.db.columns.types import BOOLEAN, DATE, TIMESTAMP
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, operands_of

_SIGNS = {"eq": "=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# These are null if any operand is.
_STRICT = {*_SIGNS, "ne", "not", "add", "sub", "mul", "truediv", "neg", "cast", "like", "part"}
_MICROSECONDS_PER_DAY = 86_400_000_000
_TRUE = Literal(1, BOOLEAN), Literal(True, BOOLEAN)


def _joined(function: str, parts: Sequence[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Call(function, tuple(parts), BOOLEAN)


def conjuncts(predicates: Iterable[Expression]) -> list[Expression]:
    """The terms that must all hold. (a and b) or (a and c) gives a, and b or c."""
    found: list[Expression] = []
    for predicate in operands_of("and", *predicates):
        branches = [dict.fromkeys(operands_of("and", one)) for one in operands_of("or", predicate)]
        common = [
            term
            for place, term in enumerate(branches[0])
            if all(term in other for other in branches) and not (place and functions.can_fail(term))
        ]
        rests = [[term for term in branch if term not in common] for branch in branches]
        found += common or [predicate]
        if common and all(rests):
            found.append(_joined("or", [_joined("and", rest) for rest in rests]))
    return [term for term in dict.fromkeys(found) if term not in _TRUE]


def implied(predicate: Expression, refs: frozenset[Ref]) -> list[Expression]:
    """What a disjunction says of these columns alone, if each of its branches says something."""
    branches = [
        [
            term
            for term in operands_of("and", branch)
            if term.refs and term.refs <= refs and not functions.can_fail(term)
        ]
        for branch in operands_of("or", predicate)
    ]
    return [_joined("or", [_joined("and", terms) for terms in branches])] if all(branches) else []


def rejects_nulls(predicate: Expression, refs: frozenset[Ref]) -> bool:
    """Whether the predicate is certain to be null where all these columns are."""
    if not isinstance(predicate, Call):
        return predicate in refs
    is_strict = predicate.function in _STRICT and predicate.size <= 64
    return is_strict and any(rejects_nulls(part, refs) for part in predicate.arguments)


def bounds(predicates: Iterable[Expression], names: Mapping[Ref, str]) -> Iterator[Bound]:
    """The comparisons of a stored column with a constant, by which a file can skip rows."""
    for predicate in predicates:
        if not (isinstance(predicate, Call) and predicate.function in _SIGNS):
            continue
        function, (column, limit) = predicate.function, predicate.arguments
        if isinstance(column, Literal):
            function, column, limit = _MIRRORED[function], limit, column
        if not isinstance(limit, Literal) or limit.value is None:
            continue
        if isinstance(column, Call) and column.function == "cast":
            (column,), wider = column.arguments, column.type
            if (column.type, wider) == (DATE, TIMESTAMP) and not limit.value % _MICROSECONDS_PER_DAY:
                limit = Literal(limit.value // _MICROSECONDS_PER_DAY, DATE)
            elif not column.type.widens_to(wider):
                continue
        value = limit.to_python()
        if limit.type.kind == "timestamp" and limit.type.zone is None:
            value = np.array(value, f"M8[{limit.type.unit}]")[()]
        is_plain = limit.type.is_number or limit.type.kind == "text"
        if isinstance(column, Ref) and (is_plain or isinstance(value, datetime.date | np.datetime64)):
            yield names[column], _SIGNS[function], value
