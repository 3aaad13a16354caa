"""The table of functions, and the three ways to add to it.

    @function("sqrt", takes(DOUBLE, gives=DOUBLE))      # on the device: columns to a column
    def _sqrt(call, x): return Column.of_floats(apply(core.sqrt, x.floats))

    @host_function("upper", takes(TEXT, gives=TEXT))    # on the host: Arrow arrays to an array
    def _upper(call, texts): return pc.utf8_upper(texts)

    @macro("nullif")                                    # other calls
    def _nullif(value, other): return call("case", call("eq", value, other), literal(None), value)

An entry with a rule can be called from SQL, under each of the names that it lists: "lower lcase". A name that
starts with _ is left out.

A *rule* takes the arguments as expressions, and the keyword `option` if the caller gave one. It gives the
arguments after their casts with the result's type, or a whole expression, or None if the types do not fit.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.types import Type
from tpuapps.db.logical.expressions import Call, Expression

Typed = tuple[Sequence[Expression], Type] | Expression | None
Rule = Callable[..., Typed]
Decorated = TypeVar("Decorated", bound=Callable[..., Any])


@dataclass(frozen=True)
class Function:
    """An entry without a rule is called only by the `Call`s that other rules build."""

    rule: Rule | None
    compute: Callable[..., Column] | None = None
    kernel: Callable[..., pa.Array] | None = None
    is_strict: bool = True
    can_fail: bool | Callable[[Call], bool] = False
    folds: bool = True
    arrays: int | None = 1
    failure: Callable[[Call, str], str] | None = None
    of_row: Callable[..., object] | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        assert self.rule is not None
        return inspect.signature(self.rule)


FUNCTIONS: dict[str, Function] = {}
SQL_NAMES: dict[str, str] = {}  # each spelling, with its entry's name
# SQL has operators and keywords for these.
_SYNTAX = {
    *(
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "neg",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "same",
        "is_null",
        "not",
    ),
    *("and", "or", "in", "case", "between", "like", "ilike", "interval", "part", "to_text"),
}


def _adding(names: str, entry: Callable[[Any], Function]) -> Callable[[Decorated], Decorated]:
    def add(body: Decorated) -> Decorated:
        name = names.split()[0]
        assert name not in FUNCTIONS, name
        FUNCTIONS[name] = entry(body)
        if FUNCTIONS[name].rule and name not in _SYNTAX and name[0].isalpha():
            SQL_NAMES.update(dict.fromkeys(names.split(), name))
        return body

    return add


def function(
    name: str,
    rule: Rule | None = None,
    *,
    is_strict: bool = True,
    can_fail: bool | Callable[[Call], bool] = False,
    folds: bool = True,
) -> Callable[[Decorated], Decorated]:
    """Add `compute(call, *columns)`.

    A strict function need not think of its operands' nulls and faults: the evaluator passes them on.
    """
    return _adding(name, lambda compute: Function(rule, compute, None, is_strict, can_fail, folds))


def host_function(
    name: str,
    rule: Rule | None = None,
    *,
    arrays: int | None = 1,
    failure: Callable[[Call, str], str] | None = None,
    of_row: Callable[..., object] | None = None,
) -> Callable[[Decorated], Decorated]:
    """Add `kernel(call, *arrays, *constants)`, which is strict.

    The first `arrays` arguments, or with None all, come as Arrow arrays, and the others as Python's values.
    With `failure(call, example)` for its message, a null from arguments that are not null is a fault.
    `of_row` is the same function on one row's Python values, for when the constants hardly repeat.
    """
    fails = False if failure is None else lambda call: call.option != "try"
    return _adding(
        name, lambda kernel: Function(rule, None, kernel, True, fails, True, arrays, failure, of_row)
    )


def macro(name: str) -> Callable[[Decorated], Decorated]:
    """Add a rule that gives a whole expression."""
    return _adding(name, Function)
