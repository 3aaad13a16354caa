"""Rewrite a plan: drop the columns that nothing reads, and move filters below joins.

Aggregates move below joins while the plan runs (see `aggregation`), since that depends on the values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tpuapps.db.query import plan
from tpuapps.db.query.expressions import Call, Expression, Ref, conjuncts, refs_of, substitute
from tpuapps.db.query.plan import Node, Relation

T = TypeVar("T")

# Functions that give null when any argument is null.
_STRICT = {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "neg", "like", "cast", "part"}


def optimize(relation: Relation) -> Relation:
    # Pruning comes first: row numbers that nothing reads would stop filters.
    pruned = _prune(relation.plan, refs_of(relation.expressions))
    return replace(relation, plan=_push(pruned, []))


def _kept(columns: Mapping[Ref, T], needed: frozenset[Ref]) -> dict[Ref, T]:
    return {ref: value for ref, value in columns.items() if ref in needed}


def _prune(node: Node, needed: frozenset[Ref]) -> Node:
    reads: Sequence[Expression] = ()
    match node:
        case plan.Scan():
            return replace(node, columns=_kept(node.columns, needed))
        case plan.FileScan():
            return replace(node, columns=_kept(node.columns, needed), index=_kept(node.index, needed))
        case plan.Stack() | plan.FrameCall():
            return replace(node, inputs=tuple(map(optimize, node.inputs)))
        case plan.Join():
            below = needed | refs_of([*node.conditions, *(key for pair in node.keys for key in pair)])
            left, right = _prune(node.left, below), _prune(node.right, below)
            return replace(node, left=left, right=right, merged=_kept(node.merged, needed))
        case plan.Aggregate():
            node = replace(node, measures=_kept(node.measures, needed))
            return _count_groups(replace(node, child=_prune(node.child, node.reads)))
        case plan.Number() | plan.Window() if node.ref not in needed:
            return _prune(node.child, needed)
        case plan.Compute():
            node = replace(node, columns=_kept(node.columns, needed))
            if not node.columns:
                return _prune(node.child, needed)
            reads = list(node.columns.values())
        case plan.Filter():
            reads = node.predicates
        case plan.Window():
            reads = [*node.arguments, *node.partition, *(key.expression for key in node.order)]
        case plan.Sort():
            reads = [key.expression for key in node.keys]
        case plan.Unique():
            reads = node.keys
    return replace(node, child=_prune(node.child, needed | refs_of(reads)))


def _count_groups(node: plan.Aggregate) -> Node:
    """Aggregate the distinct values of x by first grouping on x, which a join need not be built for."""
    measures = node.measures.values()
    arguments = {measure.argument for measure in measures}
    if len(arguments) != 1 or not all(measure.distinct and measure.where is None for measure in measures):
        return node
    (argument,) = arguments
    assert argument is not None
    value = Ref(str(argument))
    inner = {ref: Ref(ref.name) for ref in node.keys}
    keys = {inner[ref]: expression for ref, expression in node.keys.items()}
    plain = {ref: replace(one, argument=value, distinct=False) for ref, one in node.measures.items()}
    return plan.Aggregate(plan.Aggregate(node.child, {**keys, value: argument}, {}), inner, plain)


def _filtered(node: Node, predicates: Sequence[Expression]) -> Node:
    return plan.Filter(node, tuple(predicates)) if predicates else node


def _push(node: Node, predicates: list[Expression]) -> Node:
    """`node` filtered by `predicates`, each as far down as it keeps the answer."""
    match node:
        case plan.Scan() | plan.FileScan() | plan.Stack() | plan.FrameCall():
            return _filtered(node, predicates)
        case plan.Filter():
            own = [part for predicate in node.predicates for part in conjuncts(predicate)]
            return _push(node.child, own + predicates)
        case plan.Join():
            return _push_into_join(node, predicates)
        case plan.Sort():
            return replace(node, child=_push(node.child, predicates))
        case plan.Compute(pinned=False):
            inlined = [substitute(predicate, node.columns) for predicate in predicates]
            return replace(node, child=_push(node.child, inlined))
        case plan.Aggregate(pandas=None) if node.keys:
            on_keys, others = _split(predicates, frozenset(node.keys))
            inlined = [substitute(predicate, node.keys) for predicate in on_keys]
            return _filtered(replace(node, child=_push(node.child, inlined)), others)
    return _filtered(replace(node, child=_push(node.child, [])), predicates)


def _split(
    predicates: Sequence[Expression], refs: frozenset[Ref]
) -> tuple[list[Expression], list[Expression]]:
    """The predicates that read only `refs`, and the others."""
    inside = [predicate for predicate in predicates if predicate.refs <= refs]
    return inside, [predicate for predicate in predicates if not predicate.refs <= refs]


def _push_into_join(node: plan.Join, predicates: list[Expression]) -> Node:
    left_refs, right_refs = plan.outputs(node.left), plan.outputs(node.right)
    kind = node.kind
    if node.pandas and (kind != "inner" or node.merged):
        # pandas' dtypes depend on whether any row goes unmatched, so these joins must see every row.
        return _filtered(replace(node, left=_push(node.left, []), right=_push(node.right, [])), predicates)
    if kind in ("left", "right", "outer"):
        keeps_left = kind != "right" and not any(_rejects_nulls(one, right_refs) for one in predicates)
        keeps_right = kind != "left" and not any(_rejects_nulls(one, left_refs) for one in predicates)
        kind = ("inner", "left", "right", "outer")[keeps_left + 2 * keeps_right]

    conditions = [part for condition in node.conditions for part in conjuncts(condition)]
    to_left: list[Expression] = []
    to_right: list[Expression] = []
    if kind == "inner":
        conditions, predicates = conditions + predicates, []
    elif kind == "right":
        to_right, predicates = _split(predicates, right_refs)
    elif kind != "outer":
        to_left, predicates = _split(predicates, left_refs)
    # A condition of the join may filter only a side whose unmatched rows are dropped.
    if kind in ("inner", "right", "semi"):
        own, conditions = _split(conditions, left_refs)
        to_left += own
    if kind not in ("right", "outer"):
        own, conditions = _split(conditions, right_refs)
        to_right += own

    keys = list(node.keys)
    remaining = []
    for condition in conditions:
        pair = _as_keys(condition, left_refs, right_refs)
        if pair is None:
            remaining.append(condition)
        else:
            keys.append(pair)
    left, right = _push(node.left, to_left), _push(node.right, to_right)
    joined = replace(node, left=left, right=right, kind=kind, keys=tuple(keys), conditions=tuple(remaining))
    return _filtered(joined, predicates)


def _as_keys(
    condition: Expression, left_refs: frozenset[Ref], right_refs: frozenset[Ref]
) -> tuple[Expression, Expression] | None:
    if not (isinstance(condition, Call) and condition.function == "eq"):
        return None
    for one, other in (condition.arguments, condition.arguments[::-1]):
        if one.refs and other.refs and one.refs <= left_refs and other.refs <= right_refs:
            return one, other
    return None


def _rejects_nulls(predicate: Expression, refs: frozenset[Ref]) -> bool:
    """Whether `predicate` cannot be true in a row where all of `refs` are null."""
    if isinstance(predicate, Call):
        if predicate.function == "in":
            return _rejects_nulls(predicate.arguments[0], refs)
        return predicate.function in _STRICT and any(_rejects_nulls(one, refs) for one in predicate.arguments)
    return predicate in refs
