"""pandas' joins as plans: null keys match, the rows have an order, and a missing partner widens dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from tpuapps.db.columns.types import BIGINT, BOOLEAN, TEXT
from tpuapps.db.lazy import kinds
from tpuapps.db.lazy.kinds import OBJECT, Kind
from tpuapps.db.lazy.lowering import FLAGS, rank, widened
from tpuapps.db.lazy.operators import in_one_type
from tpuapps.db.lazy.state import Binder, State, Value, relaxed
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, refs_of, substitute
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.logical.plan import Join, JoinKey
from tpuapps.db.pandas.routing import unrouted

Pair = tuple[int, int, bool]  # a key's place among the columns of each side, and whether they become one


class NoJoin(Exception):
    """The keys' dtypes differ so that pandas' rules for them need the whole frames."""


def joined(binder: Binder, left: State, right: State, how: str, pairs: Sequence[Pair]) -> State:
    """The left columns, then the right ones without the keys that have become one."""
    left, right = (State(side.plan, side.columns, order=side.order) for side in (left, right))
    for one, other, is_shared in pairs:
        ours, theirs = _reconciled(left.columns[one], right.columns[other], how, is_shared)
        left, right = _with_column(left, one, ours), _with_column(right, other, theirs)
    left = left.computed() if how in ("right", "outer") else left
    right = right.computed() if how in ("left", "outer") else right
    ours_, theirs_ = (
        [left.columns[one] for one, _, _ in pairs],
        [right.columns[other] for _, other, _ in pairs],
    )
    keys = tuple(map(_key, ours_, theirs_))
    mirrored = tuple(JoinKey(key.right, key.left, key.nulls_match) for key in keys)

    shared = {
        one: right.columns[other] if how == "right" else left.columns[one] for one, other, x in pairs if x
    }
    dropped = {other for _, other, is_shared in pairs if is_shared}
    own = [
        {place: value for place, value in enumerate(side.columns) if place not in left_out}
        for side, left_out in ((left, shared), (right, dropped))
    ]
    for values, is_optional, unmatched in (
        (own[0], how in ("right", "outer"), Join(right.plan, left.plan, "anti", mirrored)),
        (own[1], how in ("left", "outer"), Join(left.plan, right.plan, "anti", keys)),
    ):
        if (
            is_optional
            and not all(x.kind.holds_nulls for x in values.values())
            and binder.has_rows(unmatched)
        ):
            values.update({place: widened(value) for place, value in values.items()})

    order = None
    if how == "outer":
        node, refs = _outer(left, right, keys, ours_)
        shared = {
            one: Value(key.kind, ref) for (one, _, x), key, ref in zip(pairs, ours_, refs, strict=True) if x
        }
    elif how == "right":
        node, order = Join(right.plan, left.plan, "left", mirrored, is_ordered=True), _order(right, left)
    else:
        node = Join(left.plan, right.plan, "left" if how == "left" else "inner", keys, is_ordered=True)
        order = _order(left, right)
    columns = (*(shared.get(place) or own[0][place] for place in range(len(left.columns))), *own[1].values())
    return State(node, columns, order=order)


def membership(node: plan.Node, value: Value, members: State) -> tuple[plan.Node, Value] | None:
    """The rows with a flag for `value.isin(members)`, unless the dtypes bring in rules of pandas' own."""
    kinds_ = value.kind, (other := members.columns[0]).kind
    are_integers = all(one.is_numpy and one.dtype.kind == "i" for one in kinds_)
    are_texts = all(one.type == TEXT and not one.is_categorical for one in kinds_)
    is_plain = are_texts or (value.kind.is_numpy and value.kind.dtype != OBJECT)
    if any(one.is_opaque for one in kinds_) or not (
        are_integers or (is_plain and kinds_[0].dtype == other.kind.dtype)
    ):
        return None
    key, mark = _key(value, other), Ref("isin", BOOLEAN)
    if value.kind.dtype == OBJECT and (value.kind.null is None) != (other.kind.null is None):
        key = replace(key, nulls_match=False)  # None is not NaN
    return Join(node, members.plan, "mark", (key,), mark=mark, is_ordered=True), Value(FLAGS, mark)


def _with_column(state: State, place: int, value: Value) -> State:
    return replace(state, columns=(*state.columns[:place], value, *state.columns[place + 1 :]))


def _reconciled(left: Value, right: Value, how: str, is_shared: bool) -> tuple[Value, Value]:
    """Two keys, with the dtypes that they have in the result."""
    dtypes, types = (left.kind.dtype, right.kind.dtype), {left.kind.type, right.kind.type}
    if left.kind.is_opaque or right.kind.is_opaque or any(one.kind in ("other", "null") for one in types):
        raise NoJoin
    if dtypes[0] == dtypes[1] and len({one.kind for one in types}) == 1:
        return left, right
    if how == "outer" or (how == "right" and is_shared):
        raise NoJoin
    is_plain = all(one.kind in "iuf" and not isinstance(one, pd.ArrowDtype) for one in dtypes)
    if is_plain and all(one.is_signed or one.bits < 64 for one in types):
        return left, right
    if types != {TEXT}:
        raise NoJoin
    names = "x", "x" if is_shared else "y"
    samples = (
        kinds.sample(one.kind, 1).to_frame(name) for one, name in zip((left, right), names, strict=True)
    )
    with unrouted():
        found = pd.merge(*samples, left_on=names[0], right_on=names[1]).dtypes
    return _retyped(left, found.iloc[0]), _retyped(right, found.iloc[-1])


def _retyped(text: Value, dtype: Any) -> Value:
    if dtype == text.kind.dtype:
        return text
    null = getattr(text.kind.dtype, "na_value", text.kind.null)
    return Value(Kind(dtype, TEXT, null), text.expression)


def _key(left: Value, right: Value) -> JoinKey:
    ours, theirs = in_one_type([left.expression, right.expression])
    return JoinKey(ours, theirs, left.kind.holds_nulls and right.kind.holds_nulls)


def _order(first: State, second: State) -> tuple[Expression, int] | None:
    if (
        not (first.order and second.order)
        or (bound := first.order[1] * max(second.order[1], 1)) > BIGINT.limits[1]
    ):
        return None
    major = Call("product", (first.order[0], Literal(max(second.order[1], 1), BIGINT)), BIGINT, 2)
    return Call(
        "add", (major, Call("coalesce", (second.order[0], Literal(0, BIGINT)), BIGINT)), BIGINT
    ), bound


def _outer(
    left: State, right: State, keys: Sequence[JoinKey], values: Sequence[Value]
) -> tuple[Join, list[Ref]]:
    """All the keys in order, each joined to its rows on both sides; and the columns of those keys."""
    uses, copies, parts = [], [], []
    for side, own in ((left, [key.left for key in keys]), (right, [key.right for key in keys])):
        refs = refs_of(side.expressions())
        node, renamed = relaxed(side.plan, refs), {ref: replace(ref) for ref in refs_of(own)}
        uses.append((plan.Shared(node, {ref: ref for ref in _ordered(side)}), own))
        copies.append(plan.Shared(node, {new: old for old, new in renamed.items()}))
        parts.append([substitute(one, renamed) for one in own])
    stacked = {Ref("key", one.type): (one, other) for one, other in zip(*parts, strict=True)}
    distinct = {replace(ref): ref for ref in stacked}
    ranks = tuple(
        SortKey(rank(Value(key.kind, ref)), nulls_first=_has_least_null(key.kind))
        for key, ref in zip(values, distinct, strict=True)
    )
    rows: plan.Node = plan.Sort(plan.Aggregate(plan.Stack(tuple(copies), stacked), distinct, {}), ranks)  # type: ignore[arg-type]
    for use, own in uses:
        matches = tuple(JoinKey(x, y, key.nulls_match) for x, y, key in zip(distinct, own, keys, strict=True))
        rows = Join(rows, use, "left", matches, is_ordered=True)
    assert isinstance(rows, Join)
    return rows, list(distinct)


def _has_least_null(kind: Kind) -> bool:
    """pandas sorts the keys of such a dtype by the integers that stand for them."""
    return kind.is_categorical or (kind.dtype.kind in "Mm" and not isinstance(kind.dtype, pd.ArrowDtype))


def _ordered(state: State) -> list[Ref]:
    return [one for one in state.expressions() if isinstance(one, Ref)]
