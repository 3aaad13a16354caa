"""Push an aggregate below a join, where its sums are sums of products with one factor from each side.

Σ v·w over the pairs of a key is (Σ v)·(Σ w). So each side is first summed by its groups and the join's key.
What is left to join are two sparse matrices, and the aggregate above is their product.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tpuapps.db.columns.types import BIGINT, DOUBLE, HUGEINT, Type
from tpuapps.db.functions import can_fail
from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, column_for
from tpuapps.db.logical.measures import Measure
from tpuapps.db.logical.plan import Aggregate, Join, JoinKey, Node

_PAIRS_PER_ROW = 4
_MOST_TERMS = 16
_PRODUCTS = "mul", "product", "factored"
_ONE = Literal(1, BIGINT)
Factors = tuple[Expression, ...]


class _Side:
    """One side of the join. If it is not `summed`, each of its rows is a group by itself."""

    def __init__(self, node: Node, *, summed: bool) -> None:
        self.node, self.summed, self.refs = node, summed, plan.outputs(node)
        self._keys: dict[Expression, Ref] = {}
        self._measures: dict[Measure, Ref] = {}

    def key(self, expression: Expression) -> Expression:
        return self._keys.setdefault(expression, column_for(expression)) if self.summed else expression

    def measure(self, measure: Measure) -> Expression:
        if not self.summed:
            return measure.argument or _ONE
        return self._measures.setdefault(measure, Ref(str(measure), measure.type))

    def total(self, factors: Factors, present: Factors, type_: Type) -> Expression:
        """The sum of the factors' product, over the rows in which none of `present` is null."""
        if not factors and not present:
            return self.measure(Measure("count"))
        factors = factors or (_ONE,)
        present = tuple(one for one in present if one not in factors)
        own = type_ if any(one.type == DOUBLE for one in factors) else HUGEINT
        is_plain = len(factors) == 1 and not present
        return self.measure(
            Measure("sum", factors[0] if is_plain else Call("product", factors + present, own, len(factors)))
        )

    def plan(self) -> Node:
        if not self.summed:
            return self.node
        keys = {ref: key for key, ref in self._keys.items()}
        summed = Aggregate(self.node, keys, {ref: measure for measure, ref in self._measures.items()})
        return plan.with_expressions(
            summed, lambda one: Call("early", (one,), one.type) if can_fail(one) else one
        )


class _Polynomial(NamedTuple):
    """A sum of products of leaves, each of which reads one side. It is null wherever one of them is."""

    terms: list[Factors]
    leaves: Factors


def _expanded(expression: Expression, sides: Sequence[_Side]) -> _Polynomial | None:
    """The expression on the integers that stand for exact numbers. Of floats only products are taken apart,
    since the terms of a difference could cancel.
    """
    if any(expression.refs <= side.refs for side in sides):
        return _Polynomial([(expression,)], (expression,))
    if not isinstance(expression, Call) or expression.size > 100:
        return None
    if expression.function == "early":
        return _expanded(expression.arguments[0], sides)
    function, type_, types = expression.function, expression.type, [one.type for one in expression.arguments]
    parts = [part for argument in expression.arguments if (part := _expanded(argument, sides))]
    is_exact = all(one.is_exact_number for one in (type_, *types))
    if len(parts) < len(types) or not (is_exact or (function in _PRODUCTS and {type_, *types} == {DOUBLE})):
        return None
    leaves = tuple(dict.fromkeys(leaf for part in parts for leaf in part.leaves))
    if function in _PRODUCTS:
        count = expression.option if isinstance(expression.option, int) else None
        factors = [part.terms for part in parts[:count]]
        terms = [
            tuple(itertools.chain(*choice))
            for choice in itertools.islice(itertools.product(*factors), _MOST_TERMS + 1)
        ]
    elif function in ("add", "sub", "neg") or (function == "cast" and types[0].widens_to(type_)):
        signs = {"sub": (1, -1), "neg": (-1,)}.get(function, (1, 1))
        scales = [sign * 10 ** (type_.scale - own.scale) for sign, own in zip(signs, types, strict=False)]
        terms = [
            term if scale == 1 else (*term, Literal(scale, HUGEINT))
            for part, scale in zip(parts, scales, strict=True)
            for term in part.terms
        ]
    else:
        return None
    return _Polynomial(terms, leaves) if len(terms) <= _MOST_TERMS else None


def push_aggregate(node: Node, estimates: Estimates, *, is_forced: bool) -> Node:
    """With `is_forced`, the product is made whatever the estimates say."""
    if not (isinstance(node, Aggregate) and isinstance(join := node.child, Join)):
        return node
    if (
        join.kind not in ("inner", "left")
        or join.conditions
        or not all(one.is_mergeable for one in node.measures.values())
    ):
        return node
    rows = estimates.rows(join.left) + estimates.rows(join.right)
    is_product = is_forced or estimates.rows(join) > _PAIRS_PER_ROW * rows
    # A side that gives no group becomes unique in the key, and so a lookup.
    gives_lookup = all(key.refs <= plan.outputs(join.left) for key in node.keys.values())
    is_unique = estimates.is_unique(join.right, [key.right for key in join.keys])
    if not is_product and (
        is_unique or not gives_lookup or estimates.rows(join) < estimates.rows(join.right) / 2
    ):
        return node
    sides = _Side(join.left, summed=is_product), _Side(join.right, summed=True)
    pushed = _pushed(node, join, sides)
    if pushed is None:
        return node
    keys, measures, results = pushed
    # Without any key, a side would have one group even if it had no rows.
    join_keys = tuple(
        JoinKey(sides[0].key(key.left), sides[1].key(key.right), key.nulls_match)
        for key in join.keys or [JoinKey(_ONE, _ONE)]
    )
    below = [side.plan() for side in sides]
    for side in below:
        estimates.learn(side)
    left, right = (
        push_aggregate(side, estimates, is_forced=is_forced) if one.summed else side
        for side, one in zip(below, sides, strict=True)
    )
    is_matrix = (
        is_product and join.kind == "inner" and all(one.function == "sum" for one in measures.values())
    )
    result = plan.Compute(
        Aggregate(Join(left, right, join.kind, join_keys), keys, measures, is_matrix), results
    )
    estimates.learn(result)
    return result


def _pushed(
    node: Aggregate, join: Join, sides: Sequence[_Side]
) -> tuple[dict[Ref, Expression], dict[Ref, Measure], dict[Ref, Expression]] | None:
    """The keys and measures of the aggregate above the new join, and the old results in terms of those."""
    measures: dict[Measure, Ref] = {}

    def side_of(expression: Expression) -> _Side | None:
        side = next((side for side in sides if expression.refs <= side.refs), None)
        # A left join adds rows in which the right side's columns are null, but not every function of them.
        return None if side is sides[1] and join.kind == "left" and not isinstance(expression, Ref) else side

    def above(measure: Measure) -> Ref:
        return measures.setdefault(measure, Ref(str(measure), measure.type))

    def summed(term: Factors, leaves: Factors, type_: Type) -> Ref:
        def total(side: _Side) -> Expression:
            factors, present = (tuple(one for one in part if side_of(one) is side) for part in (term, leaves))
            return side.total(factors, present, type_)

        left, right = map(total, sides)
        if join.kind == "left" and not any(side_of(one) is sides[1] for one in (*term, *leaves)):
            right = Call("coalesce", (right, _ONE), BIGINT)
        if type_ == DOUBLE and len(set(map(side_of, term))) > 1:
            return above(Measure("sum", Call("factored", (left, right), DOUBLE)))
        return above(
            Measure("sum", Call("product", (left, right), DOUBLE if type_ == DOUBLE else HUGEINT, 2))
        )

    keys: dict[Ref, Expression] = {}
    results: dict[Ref, Expression] = {}
    for ref, key in node.keys.items():
        if (side := side_of(key)) is None:
            return None
        keys[ref] = side.key(key)
    for ref, measure in node.measures.items():
        argument = measure.argument
        polynomial = _Polynomial([], ()) if argument is None else _expanded(argument, sides)
        if polynomial is None or not all(map(side_of, polynomial.leaves)):
            return None
        if measure.function == "count":
            counted = Call("total", (summed((), polynomial.leaves, BIGINT),), BIGINT)
            results[ref] = Call("coalesce", (counted, Literal(0, BIGINT)), BIGINT)
        elif measure.function == "sum":
            results[ref] = Call(
                "total",
                tuple(summed(term, polynomial.leaves, ref.type) for term in polynomial.terms),
                ref.type,
            )
        elif argument is not None and (side := side_of(argument)):
            results[ref] = above(measure.merged(side.measure(measure)))
        else:
            return None
    return keys, {ref: measure for measure, ref in measures.items()}, results
