"""Subqueries in expressions. Each is a join, which may depend on its left side until it is decorrelated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tpuapps.db.columns.sources import Table
from tpuapps.db.columns.types import BIGINT, BOOLEAN
from tpuapps.db.functions import call, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Ref, operands_of, substitute
from tpuapps.db.logical.measures import Measure
from tpuapps.db.logical.plan import Join, Node
from tpuapps.db.logical.rules.decorrelation import free_refs, used_twice
from tpuapps.db.sql.scope import ONE_ROW, Relation, one_row

_TOO_MANY_ROWS = "a subquery used as a value gave more than one row. Add an aggregate, or LIMIT 1."


class Subqueries:
    """Those of one SELECT. Each gives columns at once, and is joined where they are first read."""

    def __init__(self) -> None:
        self.steps: list[Node] = []  # each has `one_row()` in the place of the rows that it adds columns to
        # For the result of each IN: the mark of a partner, and the condition that it is unknown without one.
        self._memberships: dict[Expression, tuple[Ref, Expression]] = {}

    def _mark(self, node: Node, *conditions: Expression) -> Ref:
        mark = Ref("exists", BOOLEAN)
        self.steps.append(Join(one_row(), node, "mark", conditions=conditions, mark=mark))
        return mark

    def _measured(self, node: Node, *measures: Measure) -> list[Ref]:
        refs = {measure: Ref(str(measure), measure.type) for measure in measures}
        totals = plan.Aggregate(node, {}, {ref: measure for measure, ref in refs.items()})
        self.steps.append(Join(one_row(), totals, "inner"))
        return [refs[measure] for measure in measures]

    def row_number(self) -> Ref:
        number = Ref("row", BIGINT)
        self.steps.append(plan.Number(one_row(), number))
        return number

    @property
    def row_numbers(self) -> frozenset[Ref]:
        return frozenset(step.ref for step in self.steps if isinstance(step, plan.Number))

    def some(self, condition: Expression, relation: Relation) -> Expression:
        """True if a condition is for some row, else null if it is for some."""
        node, copy, copies = used_twice(relation.node)
        is_unknown = self._mark(copy, call("is_null", substitute(condition, copies)))
        return _three_valued(self._mark(node, condition), is_unknown)

    def exists(self, relation: Relation) -> Expression:
        node = relation.node
        while isinstance(node, plan.Sort) or (isinstance(node, plan.Limit) and node.stop and not node.start):
            node = node.child
        return self._mark(node if free_refs(node) else plan.Limit(node, 0, 1))

    def value(self, relation: Relation) -> Expression:
        node, value = relation.node, _only_value(relation)
        if isinstance(node, plan.Scan) and node.source is ONE_ROW:
            return value
        if isinstance(node, plan.Aggregate) and not node.keys:
            self.steps.append(Join(one_row(), node, "inner"))
            return value
        pick = Measure("first" if value.type.is_coded else "min", value)
        count, picked = self._measured(node, Measure("count"), pick)
        error = Call("error", (), picked.type, _TOO_MANY_ROWS)
        return call("case", call("gt", count, literal(1)), error, picked)

    def contains(self, values: Sequence[Expression], relation: Relation) -> Expression:
        """IN: true if some row is equal, else null if some row may be."""
        if len(values) != len(relation.values):
            raise ValueError(f"IN needs a subquery of {len(values)} column(s), not {len(relation.values)}.")
        # A constant must be a column, for its nulls to be counted.
        relation = relation if all(item.refs for item in relation.values) else relation.computed()
        equal = [call("eq", *pair) for pair in zip(values, relation.values, strict=True)]
        node, copy, copies = used_twice(relation.node)
        found = self._mark(node, *equal)
        if len(values) > 1:
            may_be_equal = call("is_null", substitute(call("and", *equal), copies))
            # Only a pair with a null can be unknown, so only the rows that have one meet all the others.
            own, theirs = (
                call("or", *(call("is_null", substitute(one, copies)) for one in side))
                for side in (values, relation.values)
            )
            copy, third, thirds = used_twice(copy)
            with_nulls = [substitute(one, thirds) for one in (theirs, may_be_equal)]
            is_unknown = call("or", self._mark(copy, own, may_be_equal), self._mark(third, *with_nulls))
        else:
            (item,) = relation.values
            counted = None if _has_no_nulls(relation.node, item) else substitute(item, copies)
            rows, known = self._measured(copy, Measure("count"), Measure("count", counted))
            is_unknown = _is_unknown(values[0], rows, known)
        result = _three_valued(found, is_unknown)
        self._memberships[result] = found, is_unknown
        return result

    def any(self, comparison: str, value: Expression, relation: Relation) -> Expression:
        """For a comparison other than "eq", only the least and the greatest item matter."""
        item = _only_value(relation)
        if isinstance(compared := call(comparison, value, item), Call):
            value, item = compared.arguments
        ends = {"lt": ["max"], "le": ["max"], "ne": ["min", "max"]}.get(comparison, ["min"])
        extremes = self._measured(
            relation.node, Measure("count"), *(Measure(one, item) for one in ("count", *ends))
        )
        found = call("or", *(call(comparison, value, extreme) for extreme in extremes[2:]))
        return _three_valued(found, _is_unknown(value, *extremes[:2]))

    def needed(
        self, node: Node, refs: Iterable[Ref], change: Callable[[Node], Node] | None = None
    ) -> list[Node]:
        """The steps that `node` lacks for some columns, each after those that it reads."""
        wanted, found = set(refs) - plan.outputs(node), []
        for step in reversed(self.steps):
            if wanted & plan.outputs(step):
                found.append(change(step) if change else step)
                wanted |= free_refs(found[-1]) - plan.outputs(node)
        return found[::-1]

    def attached(self, node: Node, refs: Iterable[Ref], change: Callable[[Node], Node] | None = None) -> Node:
        return functools.reduce(after, self.needed(node, refs, change), node)

    def filtered(self, node: Node, predicate: Expression) -> Node:
        """The rows of a WHERE. Its plain terms come first, and EXISTS and IN become semi and anti joins."""
        terms = operands_of("and", predicate)
        late = [term for term in terms if self.needed(node, term.refs)]
        if len(late) < len(terms):
            node = plan.Filter(node, tuple(term for term in terms if term not in late))
        for term in late:
            node = self._tested(node, term)
        return node

    def _tested(self, node: Node, term: Expression) -> Node:
        tested, is_negated = term, False
        while isinstance(tested, Call) and tested.function == "not":
            tested, is_negated = tested.arguments[0], not is_negated
        mark, is_unknown = self._memberships.get(tested, (tested, None))
        last = next(reversed(self.needed(node, mark.refs)), None)
        if not isinstance(last, Join) or last.mark is not mark:
            return plan.Filter(self.attached(node, term.refs), (term,))
        # The select list may read the mark as well, so this test has a copy.
        test, _ = plan.with_new_refs(replace(last, kind="anti" if is_negated else "semi", mark=None))
        node = plan.with_children(test, [self.attached(node, free_refs(test)), plan.children(test)[1]])
        if not is_negated or is_unknown is None or _is_never_unknown(node, is_unknown):
            return node
        return plan.Filter(self.attached(node, is_unknown.refs), (call("not", is_unknown),))


def after(node: Node, step: Node) -> Node:
    return plan.with_children(step, [node, *plan.children(step)[1:]])


def _only_value(relation: Relation) -> Expression:
    if len(relation.values) != 1:
        raise ValueError(f"a subquery used as a value must give one column, not {len(relation.values)}.")
    return relation.values[0]


def _three_valued(found: Expression, is_unknown: Expression) -> Expression:
    return call("case", found, literal(True), is_unknown, literal(None), literal(False))


def _is_unknown(value: Expression, rows: Ref, known: Ref) -> Expression:
    """Whether a comparison is null for some of so many rows, of which `known` are not null."""
    is_null = call("and", call("is_null", value), call("gt", rows, literal(0)))
    return is_null if known is rows else call("or", is_null, call("lt", known, rows))


def _is_never_unknown(node: Node, is_unknown: Expression) -> bool:
    return any(
        isinstance(term, Call) and term.function == "is_null" and _has_no_nulls(node, term.arguments[0])
        for term in operands_of("and", is_unknown)
    )


def _has_no_nulls(node: Node, value: Expression) -> bool:
    """Whether it is a stored column without nulls, and no outer join adds any."""
    match node:
        case plan.Scan(source=Table() as table) if isinstance(value, Ref) and value in node.columns:
            return table.columns[node.columns[value]].valid is None
        case plan.Filter() | plan.Compute() | plan.Sort() | plan.Limit():
            return _has_no_nulls(node.child, value)
        case Join():
            return _has_no_nulls(node.left, value) or (
                node.kind == "inner" and _has_no_nulls(node.right, value)
            )
    return False
