"""Bind one JOIN."""

from __future__ import annotations

from dataclasses import replace

from sqlglot import exp

from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.functions import call, needs_rows
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import (
    Call,
    Expression,
    Literal,
    Ref,
    calls_in,
    column_for,
    operands_of,
    refs_of,
    substitute,
)
from tpuapps.db.logical.inequalities import inequalities
from tpuapps.db.logical.measures import SortKey
from tpuapps.db.logical.plan import Join, Node
from tpuapps.db.logical.rules.decorrelation import free_refs, used_twice
from tpuapps.db.logical.rules.join_order import with_keys
from tpuapps.db.sql.context import Context
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.subqueries import Subqueries, after
from tpuapps.db.sql.scope import Entry, Relation, Side, check_clauses, find, unknown, unsupported, visible

_KINDS = {"": "inner", "INNER": "inner", "CROSS": "inner", "OUTER": "outer", "FULL": "outer"}
_TESTS = ("semi", "anti")


def _computed(node: Node, scope: list[Entry]) -> Side:
    relation = Relation(node, (), [entry.expression for entry in scope]).computed()
    return relation.node, [
        replace(entry, expression=new) for entry, new in zip(scope, relation.values, strict=True)
    ]


def _kind(join: exp.Join) -> str:
    check_clauses(join, "this", "on", "using", "side", "kind", "method")
    if join.method not in ("", "NATURAL", "ASOF", "POSITIONAL"):
        raise unsupported(join, f"{join.method} JOIN")
    word = "FULL" if join.method == "POSITIONAL" else join.side or join.kind
    kind = join.kind.lower() if join.kind in ("SEMI", "ANTI") else _KINDS.get(word, word.lower())
    if kind not in ("inner", "left", "right", "outer", *_TESTS) or (kind in _TESTS and word == "RIGHT"):
        raise unsupported(join, "this kind of JOIN")
    return kind


def bind_join(left: Side, right: Side, join: exp.Join, context: Context) -> Side:
    kind, is_asof = _kind(join), join.method == "ASOF"
    left_node, left_scope = _computed(*left) if kind in ("right", "outer") or is_asof else left
    right_node, right_scope = _computed(*right) if kind in ("left", "outer") or is_asof else right
    read = free_refs(right_node) | refs_of(entry.expression for entry in right_scope)
    if kind in ("right", "outer") and read & plan.outputs(left_node):
        raise ValueError("the table after RIGHT JOIN or FULL JOIN cannot read the tables before it.")
    if join.method == "POSITIONAL":
        return _side_by_side(left_node, right_node, left_scope + right_scope, join)

    shared = [name.name for name in join.args.get("using") or []]
    if join.method == "NATURAL":
        shared = [entry.name for entry in visible(left_scope) if find(right_scope, entry.name)]
    if not (shared or join.args.get("on") or join.kind == "CROSS"):
        raise ValueError(
            f"{join.sql(dialect='duckdb')} has no condition. Add ON or USING, or use CROSS JOIN."
        )
    conditions: list[Expression] = []
    for name in shared:
        one, other = _using(left_scope, name), _using(right_scope, name)
        conditions.append(
            call("ge" if is_asof and name is shared[-1] else "eq", one.expression, other.expression)
        )
        key = other.expression if kind == "right" else one.expression
        key = enums.checked(call("coalesce", key, other.expression)) if kind == "outer" else key
        position = left_scope.index(one)
        merged = [Entry(None, one.name, key), replace(one, hidden=True)]
        left_scope = left_scope[:position] + merged + left_scope[position + 1 :]
        right_scope = [replace(entry, hidden=True) if entry is other else entry for entry in right_scope]
    scope = left_scope + right_scope
    binder = context.binder(scope)
    subqueries, shown = binder.subqueries, left_scope if kind in _TESTS else scope
    if join.args.get("on"):
        conditions.append(binder.condition(join.args["on"]))
    if kind == "inner" and subqueries.steps and not is_asof:
        return subqueries.filtered(Join(left_node, right_node, kind), conditions[-1]), scope
    if kind == "right" and not is_asof:
        left_node, right_node, kind = right_node, left_node, "left"
    left_node, right_node = _with_subqueries(left_node, right_node, conditions, subqueries)
    if kind not in ("right", "outer"):
        pairs = Join(left_node, right_node, kind, (), tuple(conditions))
        return _nearest(pairs) if is_asof else pairs, shown
    if not is_asof and not free_refs(right_node) & plan.outputs(left_node):
        return _full_join(left_node, right_node, conditions, scope)
    return _with_unmatched(Join(left_node, right_node, kind, (), tuple(conditions)), scope, join)


def _using(scope: list[Entry], name: str) -> Entry:
    entry = find(scope, name)
    if entry is None:
        raise unknown("column", name, (entry.name for entry in visible(scope)))
    return entry


def _with_subqueries(
    left: Node, right: Node, conditions: list[Expression], subqueries: Subqueries
) -> tuple[Node, Node]:
    for step in subqueries.needed(left, refs_of(conditions)):
        if free_refs(step) & plan.outputs(right):
            right = after(right, step)
        else:
            left = after(left, step)
    return left, right


def _nearest(pairs: Join) -> Node:
    """ASOF: of the right rows that meet all the conditions, the nearest by the only inequality."""
    pairs = replace(pairs, conditions=tuple(operands_of("and", *pairs.conditions)))
    if len(bounds := inequalities(pairs)) != 1:
        raise ValueError(
            f"ASOF JOIN needs one inequality between its sides, such as a.time >= b.time, not {len(bounds)}."
        )
    (bound,), found = bounds, Ref("found", BOOLEAN)
    others = [one for one in pairs.conditions if one is not bound.condition]
    right = plan.filtered(pairs.right, [one for one in others if one.refs <= plan.outputs(pairs.right)])
    others = [one for one in others if not one.refs <= plan.outputs(pairs.right)]
    right = plan.Compute(right, {found: Literal(True, BOOLEAN)})
    node: Node = Join(pairs.left, right, "asof", (), (bound.condition, *others))
    assert isinstance(node, Join)
    tests = with_keys(node).conditions[1:]
    is_plain = bound.right.refs <= plan.outputs(right) and not any(map(needs_rows, calls_in(*tests)))
    if not is_plain or refs_of(tests) & plan.outputs(right):
        # No search finds the nearest row that meets such a condition, so all the pairs are made.
        number = Ref("row", BIGINT)
        node = replace(node, left=plan.Number(pairs.left, number), kind="left")
        order = SortKey(number), SortKey(bound.right, descending=not bound.is_above)
        node = plan.Unique(plan.Sort(node, order), (number,))
    is_lone = Call("is_null", (found,), BOOLEAN)
    return plan.filtered(node, {"left": [], "anti": [is_lone]}.get(pairs.kind, [call("not", is_lone)]))


def _stacked(matched: Node, rest: Node, rights: dict[Ref, Ref], scope: list[Entry]) -> Side:
    """The `rest` has a copy of each of the `rights`, and nulls for the other columns."""
    unmatched = {ref: rights.get(ref) or Literal(None, ref.type) for ref in plan.outputs(matched)}
    refs = {entry.expression: column_for(entry.expression) for entry in scope}
    columns = {ref: (value, substitute(value, unmatched)) for value, ref in refs.items()}
    scope = [replace(entry, expression=refs[entry.expression]) for entry in scope]
    return plan.Stack((matched, rest), columns), scope


def _full_join(left: Node, right: Node, conditions: list[Expression], scope: list[Entry]) -> Side:
    """The rows of a left join, and then the right rows without a partner."""
    (left, left_copy, lefts), (right, right_copy, rights) = used_twice(left), used_twice(right)
    rest = Join(
        right_copy, left_copy, "anti", (), tuple(substitute(one, lefts | rights) for one in conditions)
    )
    return _stacked(Join(left, right, "left", (), tuple(conditions)), rest, rights, scope)


def _with_unmatched(pairs: Join, scope: list[Entry], syntax: exp.Join) -> Side:
    """A RIGHT or FULL JOIN whose sides cannot change places. Numbers tell which right rows had a partner."""
    number, steps, table = Ref("row", BIGINT), [], pairs.right
    while isinstance(table, Join) and free_refs(table) & plan.outputs(pairs.left):
        steps.append(table)
        table = table.left
    if free_refs(table):
        raise unsupported(syntax, "such a join inside a correlated subquery")
    right, copy, rights = used_twice(plan.Number(table, number))
    for step in reversed(steps):
        right = after(right, step)
    pairs = replace(pairs, right=right, kind="left" if pairs.kind == "outer" else "inner")
    matched, again, copies = used_twice(_nearest(pairs) if syntax.method == "ASOF" else pairs)
    rest = Join(copy, again, "anti", (), (call("eq", rights[number], copies[number]),))
    return _stacked(matched, rest, rights, scope)


def _side_by_side(left: Node, right: Node, scope: list[Entry], syntax: exp.Join) -> Side:
    if free_refs(left) or free_refs(right):
        raise unsupported(syntax, "POSITIONAL JOIN inside a correlated subquery")
    one, other = Ref("row", BIGINT), Ref("row", BIGINT)
    place = Entry(None, "row", call("coalesce", one, other))
    sides = plan.Number(left, one), plan.Number(right, other)
    node, (*scope, place) = _full_join(*sides, [call("eq", one, other)], [*scope, place])
    return plan.Sort(node, (SortKey(place.expression),)), scope
