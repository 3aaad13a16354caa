"""How many rows each node gives, and which keys are unique or sorted.

No estimate depends on the value of a literal, so neither do the plan and its compiled programs.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tpuapps.db.columns.sources import Table
from tpuapps.db.columns.statistics import Statistics
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, unwidened
from tpuapps.db.logical.inequalities import narrowest
from tpuapps.db.logical.plan import Node

_RANGE = 0.51  # so that one comparison alone is no reason to compact
_BETWEEN = 1 / 8
_UNKNOWN = 1 / 10
_YEARS = 16
_MOST_CHECKED_TEXTS = 1 << 20
_PAIRS_IN_RANGE = 2  # for each row of a join that has bounds at both ends


def _never_repeats(scan: plan.Scan, key: Expression) -> bool:
    if not (isinstance(key, Ref) and key in scan.columns and isinstance(scan.source, Table)):
        return False
    column = scan.source.columns[scan.columns[key]]
    if column.statistics is None or not column.statistics.is_unique:
        return False
    texts = column.dictionary
    if texts is None or texts.is_distinct:
        return True
    # A join that looks the key up needs this dictionary without repeats anyway.
    return (
        key.type.kind == "text" and len(texts) <= _MOST_CHECKED_TEXTS and len(texts.distinct[0]) == len(texts)
    )


class Estimates:
    """For one plan, and for any other that is made from its columns. Only what it says of order and
    uniqueness is certain.
    """

    def __init__(self, root: Node) -> None:
        self._makers: dict[Expression, Node] = {}
        self._rows: dict[Node, float] = {}
        self._unique: dict[tuple[Node, frozenset[Expression]], bool] = {}
        self.learn(root)

    def learn(self, root: Node) -> None:
        self._makers.update((ref, node) for node in plan.nodes_in(root) for ref in plan.made_by(node))

    def _definition(self, ref: Ref) -> Expression | None:
        """The expression whose values a new column has."""
        maker = self._makers.get(ref)
        if isinstance(maker, plan.Aggregate):
            return maker.keys.get(ref)
        return maker.columns[ref] if isinstance(maker, plan.Compute | plan.Shared) else None

    def _statistics(self, expression: Expression) -> Statistics | None:
        scan = self._makers.get(expression)
        if not (
            isinstance(expression, Ref) and isinstance(scan, plan.Scan) and isinstance(scan.source, Table)
        ):
            return None
        column = scan.source.columns[scan.columns[expression]]
        return column.statistics if column.dictionary is None or column.dictionary.is_distinct else None

    def stored_rows(self, expression: Expression) -> float:
        """The rows of the largest table that an expression reads, before any filter."""
        if not isinstance(expression, Ref):
            return max(map(self.stored_rows, expression.refs), default=1)
        definition = self._definition(expression)
        return self.stored_rows(definition) if definition else self.rows(self._makers[expression])

    def known_distinct(self, expression: Expression) -> float | None:
        if isinstance(expression, Literal):
            return 1
        if expression.type.kind == "boolean":
            return 2
        if isinstance(expression, Call):
            if expression.function == "part":
                return _YEARS
            count = math.prod(self.known_distinct(ref) or 0 for ref in expression.refs)
            return min(count, self.stored_rows(expression)) or None
        if definition := self._definition(expression):
            return self.known_distinct(definition)
        statistics = self._statistics(expression)
        return None if statistics is None else statistics.distinct

    def measured(self, expression: Expression) -> float:
        """The values that a sample shows a stored column to have, or 0 for anything else."""
        expression = unwidened(expression)
        if isinstance(expression, Ref) and (definition := self._definition(expression)):
            return self.measured(definition)
        statistics = self._statistics(expression)
        return 0 if statistics is None else statistics.distinct

    def distinct(self, expression: Expression) -> float:
        """About how many values it has before any filter."""
        return self.known_distinct(expression) or max(self.stored_rows(expression), 1)

    def share(self, predicate: Expression) -> float:
        """Of the rows, about how many it keeps."""
        if not isinstance(predicate, Call) or predicate.size > 200:
            return 1 / 2
        parts = predicate.arguments
        match predicate.function:
            case "and":
                return self._shares(parts)
            case "or":
                return 1 - math.prod(1 - self.share(part) for part in parts)
            case "not":
                return 1 - self.share(parts[0]) if predicate.refs else 1
            case "lt" | "le" | "gt" | "ge":
                return _RANGE
            case "eq" | "same" | "ne" | "in":
                counts = [self.known_distinct(part) or 0 for part in parts[:2] if part.refs]
                equal = _UNKNOWN if 0 in counts else 1 / max(counts, default=1)
                return (
                    max(1 - equal, 1 / 2) if predicate.function == "ne" else min(equal * (len(parts) - 1), 1)
                )
        return _UNKNOWN

    def _shares(self, predicates: Sequence[Expression]) -> float:
        """Two comparisons of one column are the ends of a range, which is narrow but has two values."""
        shares = list(map(self.share, predicates))
        compared = Counter(one.refs for one, share in zip(predicates, shares, strict=True) if share == _RANGE)
        values = [
            math.prod(self.known_distinct(ref) or math.inf for ref in refs)
            for refs, count in compared.items()
            if count > 1
        ]
        ranges = [min(max(_BETWEEN, 2 / count), _RANGE) / _RANGE**2 for count in values]
        return math.prod(shares + ranges)

    def _domain(self, keys: Sequence[plan.JoinKey]) -> float:
        """About how many keys both sides draw from. The columns of a compound key are seldom independent."""
        if not keys:
            return 1
        tables = min(max(self.stored_rows(getattr(key, side)) for key in keys) for side in ("left", "right"))
        counts = [
            max(self.known_distinct(key.left) or 0, self.known_distinct(key.right) or 0)
            or min(self.stored_rows(key.left), self.stored_rows(key.right))
            for key in keys
        ]
        return max(min(math.prod(counts), max(tables, *counts)), 1)

    def pairs(self, left: Node, right: Node, keys: Sequence[plan.JoinKey]) -> float:
        pairs = self.rows(left) * self.rows(right) / self._domain(keys)
        return min(pairs, self.rows(left)) if self.is_unique(right, [key.right for key in keys]) else pairs

    def groups(self, node: Node, keys: Collection[Expression]) -> float:
        counts = [self.distinct(key) for key in keys if not self.is_implied(key, keys)]
        return min(math.prod(counts), self.rows(node)) if keys else 1

    def rows(self, node: Node) -> float:
        if node not in self._rows:
            self._rows[node] = max(min(self._count(node), 1e30), 1)
        return self._rows[node]

    def _count(self, node: Node) -> float:
        match node:
            case plan.Scan():
                return node.source.rows
            case plan.Filter():
                return self.rows(node.child) * self._shares(node.predicates)
            case plan.Join():
                left = self.rows(node.left)
                pairs = self.pairs(node.left, node.right, node.keys) * math.prod(
                    map(self.share, node.conditions)
                )
                if len(narrowest(node)) > 1:
                    pairs = min(pairs, _PAIRS_IN_RANGE * (left + self.rows(node.right)))
                kept = {
                    "inner": pairs,
                    "left": max(pairs, left),
                    "semi": min(pairs, left),
                    "anti": max(left - pairs, left / 2),
                }
                return kept.get(node.kind, left)
            case plan.Aggregate():
                return self.groups(node.child, node.keys.values())
            case plan.Unique():
                return self.groups(node.child, node.keys)
            case plan.Limit() if node.stop is not None and node.stop >= 0:
                return min(self.rows(node.child), node.stop)
        return sum(map(self.rows, plan.children(node)))

    def is_implied(self, key: Expression, others: Iterable[Expression]) -> bool:
        """Whether one of the other keys picks the row of the table that this one is a column of."""
        scan = self._makers.get(key)
        picking = (one for one in others if self._makers.get(one) is scan and self._picks_row(one))
        return isinstance(scan, plan.Scan) and next(picking, key) is not key

    def _picks_row(self, expression: Expression) -> bool:
        statistics = self._statistics(expression)
        return statistics is not None and not statistics.has_nulls and statistics.is_unique

    def is_unique(self, node: Node, expressions: Iterable[Expression]) -> bool:
        """Whether it is certain that no two rows agree in all of these."""
        question = node, frozenset(map(unwidened, expressions))
        if question not in self._unique:
            self._unique[question] = self._is_unique(*question)
        return self._unique[question]

    def _is_unique(self, node: Node, keys: frozenset[Expression]) -> bool:
        match node:
            case plan.Scan():
                is_short = isinstance(node.source, Table) and node.source.rows < 2
                return is_short or any(_never_repeats(node, key) for key in keys)
            case plan.Aggregate():
                return keys.issuperset(node.keys)
            case plan.Shared() | plan.Compute():
                inner = [node.columns.get(key, key) if isinstance(key, Ref) else key for key in keys]
                return self.is_unique(plan.children(node)[0], inner)
            case plan.Join():
                adds_none = node.kind not in ("inner", "left") or self.is_unique(
                    node.right, [key.right for key in node.keys]
                )
                return adds_none and self.is_unique(node.left, keys)
            case plan.Stack():
                return False
            case plan.Number() if node.ref in keys:
                return True
            case plan.Unique() if keys.issuperset(map(unwidened, node.keys)):
                return True
            case plan.Limit(start=0, stop=0 | 1):
                return True
        return self.is_unique(node.child, keys)

    def is_sorted(self, node: Node, expression: Expression) -> bool:
        """Whether it is certain that a column's integers ascend."""
        expression = unwidened(expression)
        node, statistics = plan.first_of_pipeline(node), self._statistics(expression)
        return (
            isinstance(node, plan.Scan)
            and expression in node.columns
            and statistics is not None
            and statistics.is_sorted
        )
