"""Turn dependent joins, whose right side reads columns of the left, into plain ones.

Most often the predicates that read those columns can move up into the join. Otherwise the right side runs
once for all their distinct values, the *domain* (Neumann and Kemper's method). The outermost join goes
first, so a left side never depends on anything. Joins have no keys yet: `push_filters` finds them later.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, column_for, operands_of, substitute
from tpuapps.db.logical.measures import WindowFunction
from tpuapps.db.logical.plan import Aggregate, Join, Node

Columns = dict[Ref, Ref]
Pulled = tuple[Node, list[Expression]]


def decorrelate(root: Node) -> Node:
    @functools.cache
    def visit(node: Node) -> Node:
        if isinstance(node, Join) and free_refs(node.right):
            return visit(_independent(node))
        return plan.with_children(node, map(visit, plan.children(node)))

    return visit(root)


def free_refs(node: Node) -> frozenset[Ref]:
    """The columns of enclosing queries that a plan reads."""
    if (known := vars(node).get("_free")) is None:
        below = plan.children(node)
        known = plan.reads(node).union(*map(free_refs, below)).difference(*map(plan.outputs, below))
        vars(node)["_free"] = known
    return known


def rebound(node: Node, columns: Mapping[Ref, Expression] | Mapping[Expression, Ref]) -> Node:
    """The plan with other expressions in the place of those of enclosing queries."""
    return plan.transformed(
        node, lambda part: substitute(part, columns) if isinstance(part, Ref | Call) else None
    )


def used_twice(node: Node) -> tuple[Node, Node, Columns]:
    """A plan with the same columns, one with new ones, and the new column for each old one."""
    copy, inner = plan.with_new_refs(node)
    given = [ref for ref in inner if ref in plan.outputs(node)]
    if free_refs(node):
        return node, copy, {ref: inner[ref] for ref in given}
    new = {ref: replace(ref) for ref in given}
    first = plan.Shared(copy, {ref: inner[ref] for ref in given})
    return first, plan.Shared(copy, {new[ref]: inner[ref] for ref in given}), new


def _is_one_group(node: Node) -> bool:
    return isinstance(node, Aggregate) and not node.keys


def _independent(join: Join) -> Node:
    left, right, outer = join.left, join.right, free_refs(join.right)
    # ASOF would test a predicate on the nearest row, and not before it looks for that.
    if join.kind != "asof" and (pulled := _pulled(right, outer, is_top=join.kind == "inner")):
        right, predicates = pulled
    else:
        left, copy, copies = used_twice(left)
        keys = {ref: replace(ref) for ref in copies if ref in outer}
        domain = Aggregate(copy, {key: copies[ref] for ref, key in keys.items()}, {})
        right, columns = _pushed(right, domain, keys, is_top=join.kind == "inner")
        predicates = _same(columns)
    if join.kind == "inner" and _is_one_group(join.right):
        return plan.filtered(_with_empty_groups(left, right, predicates), join.conditions)
    return replace(join, left=left, right=right, conditions=(*predicates, *join.conditions))


def _same(columns: Columns) -> list[Expression]:
    return [Call("same", pair, BOOLEAN) for pair in columns.items()]


def _with_empty_groups(left: Node, groups: Node, predicates: Sequence[Expression]) -> Node:
    """An aggregate without GROUP BY has a row even if its input has none, and there a count is 0."""
    assert isinstance(groups, Aggregate)
    counts = {ref: replace(ref) for ref, measure in groups.measures.items() if measure.function == "count"}
    groups = replace(groups, measures={counts.get(ref, ref): one for ref, one in groups.measures.items()})
    join = Join(left, groups, "left", conditions=tuple(predicates))
    zeros = {ref: Call("coalesce", (count, Literal(0, BIGINT)), BIGINT) for ref, count in counts.items()}
    return plan.Compute(join, zeros) if zeros else join


def _pulled(node: Node, outer: frozenset[Ref], *, is_top: bool = False) -> Pulled | None:
    """A plan that reads nothing of `outer`, and predicates that pick the node's rows from it, if there are.

    With `is_top`, the caller adds the row that an aggregate has for an empty input.
    """
    if not free_refs(node) & outer:
        return node, []
    if isinstance(node, plan.Stack) or (_is_one_group(node) and not is_top):
        return None
    if not (first := _pulled(plan.children(node)[0], outer)):
        return None
    child, predicates = first

    def kept(own: Sequence[Expression]) -> list[Expression]:
        own = operands_of("and", *own)
        predicates.extend(one for one in own if one.refs & outer)
        return [one for one in own if not one.refs & outer]

    if isinstance(node, plan.Filter):
        return plan.filtered(child, kept(node.predicates)), predicates
    if isinstance(node, Join) and node.kind == "inner":
        if not (second := _pulled(node.right, outer)):
            return None
        predicates.extend(second[1])
        return replace(node, left=child, right=second[0], conditions=tuple(kept(node.conditions))), predicates
    if plan.reads(node) & outer or (isinstance(node, Join) and free_refs(node.right) & outer):
        return None
    if isinstance(node, Join | plan.Compute | plan.Sort):
        return plan.with_children(node, [child, *plan.children(node)[1:]]), predicates
    # The other nodes look at several rows at once, so a predicate must keep or drop whole partitions.
    own = plan.outputs(child)
    keys = [_inner_side(one, own) for one in predicates if one.refs & own]
    if None in keys:
        return None
    node, columns = _partitioned(node, child, list(dict.fromkeys(filter(None, keys))))
    return node, [substitute(one, columns) for one in predicates]


def _inner_side(predicate: Expression, own: frozenset[Ref]) -> Expression | None:
    """Of an equality between a plan's `own` columns and others."""
    if isinstance(predicate, Call) and predicate.function in ("eq", "same"):
        for one, other in (predicate.arguments, predicate.arguments[::-1]):
            if one.refs <= own and not other.refs & own:
                return one
    return None


def _partitioned(
    node: Node, child: Node, keys: Sequence[Expression]
) -> tuple[Node, Mapping[Expression, Ref]]:
    """The node's work on `child`, done apart for each value of the keys, and their new columns if any."""
    match node:
        case Aggregate():
            columns = {key: column_for(key) for key in keys}
            new = {ref: key for key, ref in columns.items()}
            return Aggregate(child, {**node.keys, **new}, node.measures), columns
        case plan.Window():
            return replace(node, child=child, partition=(*keys, *node.partition)), {}
        case plan.Unique():
            return replace(node, child=child, keys=(*keys, *node.keys)), {}
        case plan.Limit():
            child, order = (child.child, child.keys) if isinstance(child, plan.Sort) else (child, ())
            row = Ref("row", BIGINT)
            numbered = plan.Window(child, {row: WindowFunction("row_number")}, tuple(keys), order)
            ends = (("gt", node.start or None), ("le", node.stop))
            within = [
                Call(name, (row, Literal(end, BIGINT)), BOOLEAN) for name, end in ends if end is not None
            ]
            kept = plan.filtered(numbered, within)
            return plan.Sort(kept, order) if order else kept, {}
    return plan.with_children(node, [child]), {}


def _pushed(node: Node, domain: Node, keys: Columns, *, is_top: bool = False) -> tuple[Node, Columns]:
    """The node's rows for every row of the domain, and the column that holds each outer one's value.

    `keys` has the domain's column for each outer one.
    """

    def use() -> tuple[Node, Columns]:
        columns = {ref: replace(ref) for ref in keys}
        return plan.Shared(domain, {columns[ref]: key for ref, key in keys.items()}), columns

    # Row numbers seed random numbers, which each row of the domain draws anew.
    if not free_refs(node) and not isinstance(node, plan.Number):
        values, columns = use()
        return Join(values, node, "inner"), columns
    if isinstance(node, plan.Stack):
        inputs, own = zip(*(_pushed(part, domain, keys) for part in node.inputs), strict=True)
        stacked = {ref: tuple(map(substitute, parts, own)) for ref, parts in node.columns.items()}
        columns = {ref: replace(ref) for ref in keys}
        stacked |= {new: tuple(one[ref] for one in own) for ref, new in columns.items()}
        return plan.Stack(inputs, stacked), columns
    child, columns = _pushed(plan.children(node)[0], domain, keys)
    node = plan.with_expressions(node, lambda one: substitute(one, columns))
    if isinstance(node, Join):
        # The right side now depends on the left alone, and has its own turn.
        return plan.with_children(node, [child, rebound(node.right, columns)]), columns
    result, new = _partitioned(node, child, list(columns.values()))
    columns = {ref: new.get(column, column) for ref, column in columns.items()}
    if _is_one_group(node) and not is_top:
        values, own_columns = use()
        same = _same({own_columns[ref]: column for ref, column in columns.items()})
        return _with_empty_groups(values, result, same), own_columns
    return result, columns
