"""The steps that choose or reorder a frame's rows. Each takes a state, and the values that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from tpuapps.db.columns.types import BIGINT, BOOLEAN, INTEGER, NULL
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.lazy.lowering import comparable, presence, rank
from tpuapps.db.lazy.operators import predicates
from tpuapps.db.lazy.state import State, Value
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.logical.measures import SortKey, WindowFunction


def filtered(state: State, condition: Value) -> State:
    if condition.expression.type not in (BOOLEAN, NULL):
        raise TypeError(f"a condition must give booleans, not {condition.kind.dtype}.")
    return replace(
        state, plan=plan.Filter(state.plan, tuple(predicates(cast(condition.expression, BOOLEAN))))
    )


def without_nulls(state: State, *values: Value, fewest: int) -> State:
    """The rows in which at least so many of the values are present."""
    flags = [call("not", call("is_null", presence(value))) for value in values]
    if fewest != len(values):
        count: Expression = literal(0)
        for flag in flags:
            count = call("add", count, cast(flag, INTEGER))
        flags = [call("ge", count, literal(fewest))]
    return replace(state, plan=plan.Filter(state.plan, tuple(flags))) if flags else state


def without_duplicates(state: State, *keys: Value, keep: str | bool) -> State:
    expressions = tuple(comparable(key).expression for key in keys)
    return replace(state, plan=plan.Unique(state.plan, expressions, keep)) if keys else state


def in_order(state: State, *keys: Value, ascending: Sequence[bool], nulls_first: bool) -> State:
    ranks = tuple(SortKey(rank(key), not up, nulls_first) for key, up in zip(keys, ascending, strict=True))
    return replace(state, plan=plan.Sort(state.plan, ranks), order=None) if keys else state


def best_first(state: State, *keys: Value, method: str) -> State:
    """In the order of "nlargest" or "nsmallest"."""
    for key in keys:
        if key.kind.dtype.kind not in "biufmM" and not isinstance(key.kind.dtype, pd.PeriodDtype):
            raise TypeError(
                f"{method} needs numbers or times, not {key.kind.dtype}. Use sort_values and head."
            )
    return in_order(state, *keys, ascending=[method == "nsmallest"] * len(keys), nulls_first=False)


def group_heads(state: State, *keys: Value, most: int, dropna: bool) -> State:
    """The first rows of each group."""
    state = without_nulls(state, *keys, fewest=len(keys)) if dropna else state
    number, groups = Ref("number", BIGINT), tuple(comparable(key).expression for key in keys)
    node = plan.Window(state.plan, {number: WindowFunction("row_number")}, groups, ())
    return replace(state, plan=plan.Filter(node, (call("le", number, literal(most)),)))


def sliced(state: State, *, start: int, stop: int | None) -> State:
    if isinstance(node := state.plan, plan.Number) and start == 0:
        # The first rows have the same numbers without the others, which then need not be made.
        return replace(state, plan=replace(node, child=plan.Limit(node.child, start, stop)))
    return replace(state, plan=plan.Limit(node, start, stop))
