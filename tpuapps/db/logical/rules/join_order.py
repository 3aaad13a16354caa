"""Order inner joins by statistics, greedily: the pair with the fewest rows comes first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Call, Expression
from tpuapps.db.logical.plan import Join, JoinKey, Node


def is_free(node: Node) -> bool:
    return isinstance(node, Join) and node.kind == "inner" and not node.is_ordered


def order_joins(node: Node, estimates: Estimates, done: dict[Node, Node] | None = None) -> Node:
    done = {} if done is None else done
    if node not in done:
        tables, predicates = _flattened(node) if is_free(node) else (list(plan.children(node)), [])
        tables = [order_joins(table, estimates, done) for table in tables]
        done[node] = (
            _ordered(tables, predicates, estimates) if is_free(node) else plan.with_children(node, tables)
        )
    return done[node]


def _flattened(node: Node) -> tuple[list[Node], list[Expression]]:
    tables: list[Node] = []
    predicates: list[Expression] = []
    waiting = [node]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Join) and is_free(part):
            predicates[:0] = [*(key.condition for key in part.keys), *part.conditions]
            waiting += [part.right, part.left]
        else:
            tables.append(part)
    return tables, predicates


def with_keys(node: Join) -> Join:
    """The join with a key for each condition that equates a value of one side with one of the other."""
    keys, conditions = list(node.keys), []
    for condition in node.conditions:
        if key := _as_key(condition, node):
            keys.append(key)
        else:
            conditions.append(condition)
    return replace(node, keys=tuple(keys), conditions=tuple(conditions))


def _as_key(condition: Expression, node: Join) -> JoinKey | None:
    if not (isinstance(condition, Call) and condition.function in ("eq", "same")):
        return None
    left, right = map(plan.outputs, plan.children(node))
    for one, other in itertools.permutations(condition.arguments, 2):
        if one.refs and other.refs and one.type == other.type and one.refs <= left and other.refs <= right:
            return JoinKey(one, other, condition.function == "same")
    return None


def _best_sides(one: Node, other: Node, predicates: Sequence[Expression], estimates: Estimates) -> Join:
    """The side that is looked up has a unique key, or else is the smaller."""

    def cost(join: Join) -> tuple[bool, float]:
        is_unique = estimates.is_unique(join.right, [key.right for key in join.keys])
        return not is_unique, estimates.rows(plan.first_of_pipeline(join.right)) + estimates.rows(join.right)

    sides = (one, other), (other, one)
    return min((with_keys(Join(*pair, "inner", (), tuple(predicates))) for pair in sides), key=cost)


def _ordered(tables: list[Node], predicates: list[Expression], estimates: Estimates) -> Node:
    while len(tables) > 1:
        owners = {ref: place for place, table in enumerate(tables) for ref in plan.outputs(table)}
        reached = [(one, frozenset(owners[ref] for ref in one.refs)) for one in predicates]
        pairs = {tuple(sorted(places)) for _, places in reached if len(places) == 2}
        smallest = tuple(
            sorted(sorted(range(len(tables)), key=lambda place: estimates.rows(tables[place]))[:2])
        )
        joins = {
            pair: _best_sides(
                tables[pair[0]], tables[pair[1]], [one for one, at in reached if at <= {*pair}], estimates
            )
            for pair in sorted(pairs) or [smallest]
        }
        pair = min(joins, key=lambda pair: (not joins[pair].keys, estimates.rows(joins[pair])))
        predicates = [one for one, places in reached if not places <= {*pair}]
        tables = [*(table for place, table in enumerate(tables) if place not in pair), joins[pair]]
    return tables[0]
