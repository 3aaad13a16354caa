"""Expressions as columns of terms, and constant ones as literals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tpuapps import core
from tpuapps.core import dispatch
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.integers import LIMB_BITS
from tpuapps.db.columns.terms import Term, all_of, or_true
from tpuapps.db.functions import host
from tpuapps.db.functions.registry import FUNCTIONS
from tpuapps.db.logical.expressions import Call, Expression, Literal, calls_in
from tpuapps.runtime import devices

Guard = Callable[[Call, Sequence[Column], Column], Column]
Item = TypeVar("Item")


def pairwise(merge: Callable[[Item, Item], Item], items: Sequence[Item]) -> Item:
    """`reduce` as a balanced tree, since compilers take quadratic time over a long chain."""
    half = len(items) // 2
    return merge(pairwise(merge, items[:half]), pairwise(merge, items[half:])) if half else items[0]


def merged(faults: Iterable[Fault], rows: Term | None = None) -> tuple[Fault, ...]:
    """One fault for each message, and only in `rows`."""
    kinds: dict[tuple[str, type[BaseException]], dict[Term, None]] = {}
    for fault in faults:
        kinds.setdefault((fault.message, fault.error), {})[fault.rows] = None
    return tuple(
        Fault(or_true(all_of(pairwise(Term.__or__, list(flags)), rows)), *kind)
        for kind, flags in kinds.items()
    )


def faults_of(columns: Iterable[Column], rows: Term | None = None) -> tuple[Fault, ...]:
    return merged((fault for column in columns for fault in column.faults), rows)


class Evaluator:
    """`stored` gives the column of an expression that the rows hold. `guard` may add faults to a result."""

    def __init__(self, stored: Callable[[Expression], Column | None], guard: Guard | None = None) -> None:
        self._stored, self._guard = stored, guard
        self._columns: dict[Expression, Column] = {}

    def value(self, expression: Expression) -> Column:
        columns, waiting = self._columns, [(expression, False)]
        while waiting:
            part, is_opened = waiting.pop()
            if part in columns:
                continue
            if isinstance(part, Literal):
                columns[part] = Column.constant(part.value, part.type)
            elif is_opened:
                assert isinstance(part, Call)
                columns[part] = self._computed(part, [columns[argument] for argument in part.arguments])
            elif (column := self._stored(part)) is not None:
                columns[part] = column
            else:
                assert isinstance(part, Call), f"the rows have no column {part}"
                waiting += [(part, True), *((argument, False) for argument in part.arguments)]
        return columns[expression]

    def _computed(self, call: Call, operands: list[Column]) -> Column:
        entry = FUNCTIONS[call.function]
        inherited = faults_of(operands) if entry.is_strict else ()
        if inherited:
            operands = [replace(operand, faults=()) for operand in operands]
        result = (entry.compute or host.on_dictionary)(call, *operands)
        if entry.is_strict:
            present = all_of(*(operand.valid for operand in operands))
            if present is not result.valid:
                result = result.only_where(present)
            if inherited or result.faults:
                result = replace(result, faults=merged([*inherited, *merged(result.faults, present)]))
        return self._guard(call, operands, result) if self._guard and entry.compute else result


def can_fail(expression: Expression) -> bool:
    """Whether some row may have a fault."""
    answers = ((FUNCTIONS[call.function].can_fail, call) for call in calls_in(expression))
    return any(answer if isinstance(answer, bool) else answer(call) for answer, call in answers)


def folded(expression: Expression) -> Expression:
    """A call on literals as a literal. One that faults stays, since no row may ever reach it."""
    if not isinstance(expression, Call) or not FUNCTIONS[expression.function].folds:
        return expression
    literals = [argument for argument in expression.arguments if isinstance(argument, Literal)]
    if FUNCTIONS[expression.function].is_strict and any(one.value is None for one in literals):
        return Literal(None, expression.type)
    if len(literals) < len(expression.arguments) or expression.type.kind == "other":
        return expression
    column = Evaluator(lambda _: None).value(expression)
    type_, value = expression.type, column.data.low
    # The bounds of exact arithmetic on literals are its result already.
    if column.data.high != value or column.valid is not None or column.faults:
        count = len(column.data.words)
        numbers = _numbers([*column.data.words, or_true(column.valid), *(one.rows for one in column.faults)])
        if any(numbers[count + 1 :]):
            return expression
        if not numbers[count]:
            return Literal(None, type_)
        value = sum(word << LIMB_BITS * place for place, word in enumerate(numbers[:count]))
    if column.dictionary is not None:
        return Literal(column.dictionary.values[value].as_py(), type_)
    if type_.kind == "float":
        return Literal(np.array(value, f"i{type_.bits // 8}").view(type_.float_dtype).item(), type_)
    return Literal(bool(value) if type_.kind == "boolean" else value, type_)


def _numbers(wanted: Sequence[Term]) -> list[int]:
    """Work out terms without an axis on NumPy, apart from any query, plan or profile."""

    @functools.cache
    def array(term: Term) -> Any:
        if term.function is None:
            return core.asarray(np.asarray(term.value, term.dtype))
        return term.function(*[array(x) if type(x) is Term else x for x in term.operands], *term.options)

    device = devices.host_device()
    with dispatch.placing(device), dispatch.tracing(dispatch.Trace(device)), np.errstate(all="ignore"):
        return [int(np.asarray(array(term).raw)) for term in wanted]
