"""Comparisons, three-valued logic and choices. A row's fault counts only if its answer depends on it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column, Fault, with_joined_dictionaries, with_one_dictionary
from tpuapps.db.columns.integers import Integers, bits_for, choose, dtype_for
from tpuapps.db.columns.terms import FALSE, TRUE, Term, all_of, or_true, where
from tpuapps.db.columns.types import BOOLEAN, DOUBLE, INTERVAL, MOST_DIGITS, TEXT, Type, decimal
from tpuapps.db.functions import host
from tpuapps.db.functions.binding import (
    call,
    cast,
    common_type,
    decimal_digits,
    is_text,
    literal,
    takes,
    types_of,
    unified,
)
from tpuapps.db.functions.evaluation import faults_of, merged, pairwise
from tpuapps.db.functions.registry import Typed, function, macro
from tpuapps.db.logical.expressions import Call, Expression, Literal, operands_of

# A longer list of literals is searched, so that its program does not grow with it.
_LONGEST_UNROLLED_LIST = 16
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ARROW_ORDERS = {"lt": pc.less, "le": pc.less_equal, "gt": pc.greater, "ge": pc.greater_equal}


def _compared_type(operands: Sequence[Expression], is_ordered: bool) -> Type:
    types = [one for one in dict.fromkeys(types_of(operands)) if one.kind != "null"]
    if TEXT in types and len(types) > 1:
        types.remove(TEXT)
        if is_ordered and types[0].is_number:
            return DOUBLE
    if {one.kind for one in types} == {"interval", "months"}:
        types = [INTERVAL if one.kind == "months" else one for one in types]
    try:
        type_ = common_type(*types)
    except TypeError:
        raise TypeError(
            f"cannot compare {' with '.join(map(str, types))}. Use CAST so that they match."
        ) from None
    if type_.kind != "decimal":
        return type_
    whole, scale = decimal_digits(*types)
    return decimal(min(whole + scale, MOST_DIGITS), scale)


def _is_beyond(operand: Expression, type_: Type) -> bool:
    """Whether it is a literal that the type cannot hold, such as the year 9999 in nanoseconds."""
    return isinstance(operand, Literal) and not isinstance(cast(operand, type_), Literal)


def _comparable(*operands: Expression, is_ordered: bool = False) -> list[Expression]:
    """In one type: if possible that of the only column, which a scan can then test as it is stored."""
    type_ = _compared_type(operands, is_ordered)
    if type_.unit == "ns" and len(operands) == 2 and any(_is_beyond(one, type_) for one in operands):
        type_ = replace(type_, unit="us")
    own, *others = [one.type for one in operands if not isinstance(one, Literal)] or [type_]
    is_exact = type_.is_exact_number or (type_.kind == "timestamp" and own.zone == type_.zone)
    if own != type_ and not others and is_exact and own.kind not in ("text", "null", "boolean"):
        literals = {one: cast(one, type_) for one in operands if isinstance(one, Literal)}
        narrowed = {one: cast(wide, own, is_try=True) for one, wide in literals.items()}
        if all(cast(narrowed[one], type_) == wide for one, wide in literals.items()):
            return [narrowed[one] if isinstance(one, Literal) else one for one in operands]
    # Text that is read as an interval may give months, which the second cast counts as 30 days.
    return [cast(cast(one, type_), type_) if is_text(one) else cast(one, type_) for one in operands]


def _holds(name: str, left: Integers, right: Integers | int) -> Term:
    if name in ("eq", "ne"):
        return left.equals(right) if name == "eq" else ~left.equals(right)
    return getattr(operator, name)(left, right)


def _beside_text(call: Call, name: str, column: Column, text: str) -> Term:
    dictionary, value = column.dictionary, pa.scalar(text, pa.large_string())
    assert dictionary is not None
    if name in ("eq", "ne"):
        if dictionary.is_distinct:
            with host.timed(call, len(dictionary)):
                return _holds(name, column.data, pc.index(dictionary.values, value).as_py())
        is_equal = host.tested(call, column, lambda values: pc.equal(values, value))
        return is_equal if name == "eq" else ~is_equal
    if not dictionary.is_sorted:
        return host.tested(call, column, lambda values: _ARROW_ORDERS[name](values, value))
    before = _ARROW_ORDERS["lt" if name in ("lt", "ge") else "le"](dictionary.values, value).true_count
    return column.data < before if name in ("lt", "le") else column.data >= before


def _compared(call: Call, name: str, left: Column, right: Column) -> Term:
    first, second = call.arguments
    if is_text(second):
        return _beside_text(call, name, left, second.value)  # type: ignore[union-attr]
    if is_text(first):
        return _beside_text(call, _MIRRORED[name], right, first.value)  # type: ignore[union-attr]
    left, right = with_one_dictionary([left, right], is_sorted=name not in ("eq", "ne"))
    return _holds(name, left.key(), right.key())


def _comparison_rule(is_ordered: bool, left: Expression, right: Expression) -> Typed:
    return _comparable(left, right, is_ordered=is_ordered), BOOLEAN


def _comparison(call: Call, left: Column, right: Column) -> Column:
    return Column.of_flags(_compared(call, call.function, left, right))


for _name in _MIRRORED:
    function(_name, functools.partial(_comparison_rule, _name in _ARROW_ORDERS))(_comparison)


@function("same", functools.partial(_comparison_rule, False), is_strict=False)
def _same(call: Call, left: Column, right: Column) -> Column:
    is_same = _compared(call, "eq", left, right)
    if left.valid is not None or right.valid is not None:
        one, other = or_true(left.valid), or_true(right.valid)
        is_same = (is_same & one & other) | ~(one | other)
    return replace(Column.of_flags(is_same), faults=faults_of([left, right]))


@function("is_null", lambda value: ([value], BOOLEAN), is_strict=False)
def _is_null(call: Call, value: Column) -> Column:
    return replace(Column.of_flags(~or_true(value.valid)), faults=value.faults)


@function("not", takes(BOOLEAN, gives=BOOLEAN))
def _not(call: Call, value: Column) -> Column:
    return Column.of_flags(~value.flags)


def _negated(value: Column) -> Column:
    return replace(Column.of_flags(~value.flags, value.valid), faults=value.faults)


def _and_rule(*operands: Expression) -> Typed:
    parts = operands_of("and", *(cast(one, BOOLEAN) for one in operands)) or [literal(True)]
    return (parts, BOOLEAN) if len(parts) > 1 else parts[0]


@function("and", _and_rule, is_strict=False)
def _and(call: Call, *values: Column) -> Column:
    """One false operand settles a row, even if others are null or fail."""
    open_rows = [
        functools.reduce(
            Term.__or__,
            [fault.rows for fault in one.faults],
            one.flags if one.valid is None else one.flags | ~one.valid,
        )
        for one in values
    ]
    possible = pairwise(Term.__and__, open_rows)
    known = [one.valid for one in values if one.valid is not None]
    valid = pairwise(Term.__and__, list(dict.fromkeys(known))) | ~possible if known else None
    return replace(Column.of_flags(possible, valid), faults=faults_of(values, possible))


def _tested_for(condition: Expression) -> tuple[Expression, Literal] | None:
    """The sides of `column = literal`."""
    if isinstance(condition, Call) and condition.function == "eq":
        value, item = condition.arguments
        if isinstance(item, Literal) and item.value is not None:
            return value, item
    return None


def _or_rule(*operands: Expression) -> Typed:
    parts = operands_of("or", *(cast(one, BOOLEAN) for one in operands)) or [literal(False)]
    lists: dict[Expression, list[Literal]] = {}
    for value, item in filter(None, map(_tested_for, parts)):
        lists.setdefault(value, []).append(item)
    long = {value: items for value, items in lists.items() if len(items) > _LONGEST_UNROLLED_LIST}
    parts = [part for part in parts if not (sides := _tested_for(part)) or sides[0] not in long]
    parts += [Call("in", (value, *items), BOOLEAN) for value, items in long.items()]
    return (parts, BOOLEAN) if len(parts) > 1 else parts[0]


@function("or", _or_rule, is_strict=False)
def _or(call: Call, *values: Column) -> Column:
    return _negated(_and(call, *map(_negated, values)))


def _keys(items: Sequence[Literal], type_: Type) -> list[int]:
    """What `Column.key` gives for each."""
    if type_.kind != "float":
        return [int(item.value) for item in items]
    floats = np.array([item.value for item in items], type_.float_dtype)
    bits = np.where(np.isnan(floats), np.inf, abs(floats)).view(f"i{type_.bits // 8}")
    return np.where(floats < 0, -bits, bits + np.isnan(floats)).tolist()


def _searched(value: Column, items: Sequence[Literal]) -> Term:
    """The position of the first item that equals each value, or −1."""
    if value.dictionary is not None:
        listed = pa.array([item.value for item in items], value.type.to_arrow())
        places = pc.index_in(value.dictionary.values, listed).fill_null(-1).to_numpy()
        return terms.array(places).take(value.data.term)
    key, keys = value.key(), _keys(items, value.type)
    low, high = min(key.low, *keys), max(key.high, *keys)
    if bits_for(low, high) > 64:
        matches = [where(key.equals(one), terms.parameter(n), len(keys)) for n, one in enumerate(keys)]
        first = pairwise(lambda one, other: where(one < other, one, other), matches)
        return where(first < len(keys), first, -1)
    ordered, places = np.unique(np.array(keys, dtype_for(low, high)), return_index=True)
    size = terms.padded_size(len(ordered))
    table, positions = (
        terms.array(np.pad(x, (0, size - len(x)), "edge")) for x in (ordered, places.astype("i4"))
    )
    wanted, at = key.words_for(low, high)[0], terms.constant(0, np.int32)
    for bit in reversed(range((size - 1).bit_length())):
        at = where(table.take(at + (1 << bit)) <= wanted, at + (1 << bit), at)
    return where(table.take(at).equals(wanted), positions.take(at), -1)


def _in_rule(value: Expression, *items: Expression) -> Typed:
    return (_comparable(value, *items), BOOLEAN) if items else literal(False)


@function("in", _in_rule, is_strict=False)
def _in(call: Call, value: Column, *items: Column) -> Column:
    """A value that is not found is null, not false, if one of the items is null."""
    subject, *listed = call.arguments
    literals = [item for item in listed if isinstance(item, Literal) and item.value is not None]
    matches = []
    is_long = len(literals) > _LONGEST_UNROLLED_LIST
    if value.type == TEXT and (is_long or not value.dictionary.is_distinct):  # type: ignore[union-attr]
        texts = pa.array([item.value for item in literals], pa.large_string())
        matches.append(host.tested(call, value, lambda values: pc.is_in(values, texts)))
    elif is_long:
        matches.append(_searched(value, literals) >= 0)
    else:
        literals = []
    found = [replace(Column.of_flags(flags, value.valid), faults=value.faults) for flags in matches]
    done = set(literals)
    for item, column in zip(listed, items, strict=True):
        if item not in done:
            flags = _compared(Call("eq", (subject, item), BOOLEAN), "eq", value, column)
            match = Column.of_flags(flags, all_of(value.valid, column.valid))
            found.append(replace(match, faults=faults_of([value, column])))
    if all(one.valid is value.valid and not one.faults for one in found):
        return Column.of_flags(pairwise(Term.__or__, [one.flags for one in found]), value.valid)
    return _or(call, *found)


def either(condition: Term, yes: Column, no: Column) -> Column:
    """For columns of one type and one dictionary. Their faults are left out."""
    data = (
        no.data
        if yes.valid is FALSE
        else yes.data
        if no.valid is FALSE
        else choose(condition, yes.data, no.data)
    )
    valid = yes.valid if yes.valid is no.valid else where(condition, or_true(yes.valid), or_true(no.valid))
    return Column(yes.type, data, valid, yes.dictionary)


class _Branch(NamedTuple):
    is_taken: Term
    value: Column
    faults: tuple[Fault, ...]

    def before(self, later: _Branch) -> _Branch:
        faults = (
            merged([*self.faults, *merged(later.faults, ~self.is_taken)]) if later.faults else self.faults
        )
        return _Branch(self.is_taken | later.is_taken, either(self.is_taken, self.value, later.value), faults)


def _chosen(conditions: Sequence[Column], values: Sequence[Column]) -> Column:
    """The value of the first condition that holds, else the last value."""
    *values, last = with_joined_dictionaries(values)
    branches = []
    for condition, value in zip(conditions, values, strict=True):
        holds = condition.holds
        branches.append(_Branch(holds, value, (*condition.faults, *merged(value.faults, holds))))
    _, value, faults = pairwise(_Branch.before, [*branches, _Branch(TRUE, last, last.faults)])
    return replace(value, faults=faults, statistics=None)


def _case_rule(*arguments: Expression) -> Typed:
    if len(arguments) % 2 == 0:
        arguments += (literal(None),)
    conditions = [cast(one, BOOLEAN) for one in arguments[:-1:2]]
    *values, last = unified([*arguments[1::2], arguments[-1]])
    if len(values) > _LONGEST_UNROLLED_LIST and all(isinstance(value, Literal) for value in values):
        tests = list(filter(None, map(_tested_for, conditions)))
        if len(tests) == len(values) and len({subject for subject, _ in tests}) == 1:
            pairs = [one for (_, item), value in zip(tests, values, strict=True) for one in (item, value)]
            return Call("switch", (tests[0][0], *pairs, last), last.type)
    return [*(one for pair in zip(conditions, values, strict=True) for one in pair), last], last.type


@function("case", _case_rule, is_strict=False)
def _case(call: Call, *operands: Column) -> Column:
    return _chosen(operands[:-1:2], [*operands[1::2], operands[-1]])


@function("switch", is_strict=False)
def _switch(call: Call, subject: Column, *operands: Column) -> Column:
    """A long CASE that maps literals to literals: the subject, each item and its value, and the default."""
    literals: Sequence[Literal] = call.arguments[1:-1]  # type: ignore[assignment]
    places = _searched(subject, literals[::2])
    values = host.encoded(literals[1::2]).map(lambda words: words.take(places))
    is_found = replace(Column.of_flags(places >= 0, subject.valid), faults=subject.faults)
    return _chosen([is_found], [values, operands[-1]])


def _one_type(first: Expression, *others: Expression) -> Typed:
    values = unified([first, *others])
    return values, values[0].type


@function("coalesce ifnull", _one_type, is_strict=False)
def _coalesce(call: Call, *values: Column) -> Column:
    values = values[: next((n + 1 for n, one in enumerate(values) if one.valid is None), None)]
    conditions = [replace(Column.of_flags(or_true(one.valid)), faults=one.faults) for one in values[:-1]]
    result = _chosen(conditions, values)
    return result if values[-1].valid is not None else replace(result, valid=None)


@function("greatest", _one_type, is_strict=False)
@function("least", _one_type, is_strict=False)
def _extreme(call: Call, *values: Column) -> Column:
    """Nulls are passed over."""

    def better(one: Column, other: Column) -> Column:
        wins = _holds("ge" if call.function == "greatest" else "le", one.key(), other.key())
        wins = wins if other.valid is None else wins | ~other.valid
        return either(or_true(all_of(wins, one.valid)), one, other)

    return replace(pairwise(better, with_one_dictionary(values, is_sorted=True)), faults=faults_of(values))


@macro("nullif")
def _nullif(value: Expression, other: Expression) -> Typed:
    return call("case", call("eq", value, other), literal(None), value)


@macro("typeof")
def _typeof(value: Expression) -> Typed:
    name = str(value.type) if value.type.kind != "null" else '"NULL"'
    if value.type.kind == "other" or value.type.enum is not None:
        return None
    is_plain = value.type.kind != "timestamp" or value.type.unit == "us" or value.type.zone
    return literal(name if is_plain else f"{name}_{value.type.unit.upper()}")


@macro("between")
def _between(value: Expression, low: Expression, high: Expression) -> Typed:
    return call("and", call("ge", value, low), call("le", value, high))


@function("error", can_fail=True, folds=False)
def _error(call: Call) -> Column:
    """Fails in every row that reaches it, with the message `option`."""
    return replace(Column.constant(None, call.type), faults=(Fault(TRUE, str(call.option)),))
