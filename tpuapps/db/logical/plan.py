"""The logical plan: a tree of plain, typed data.

Each node keeps the order of its input's rows, except that `Aggregate` promises none, and that a `Join` does
only if it `is_ordered`. Computed columns may stay expressions until something needs their values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpuapps.db.columns.sources import Bound, Source
from tpuapps.db.columns.types import BOOLEAN
from tpuapps.db.logical.expressions import Call, Expression, Literal, Ref, refs_of, substitute
from tpuapps.db.logical.measures import Frame, Measure, SortKey, WindowFunction


@dataclass(frozen=True, eq=False)
class Scan:
    """Columns of a source, by their names there. The source may leave out rows beyond the `bounds`."""

    source: Source
    columns: Mapping[Ref, str]
    bounds: tuple[Bound, ...] = ()


@dataclass(frozen=True, eq=False)
class Shared:
    """One use of a `plan` that runs only once. `columns` gives its columns new names for this use."""

    plan: Node
    columns: Mapping[Ref, Ref]


@dataclass(frozen=True, eq=False)
class Filter:
    """A predicate cannot fail in a row that an earlier one has dropped."""

    child: Node
    predicates: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Compute:
    child: Node
    columns: Mapping[Ref, Expression]


@dataclass(frozen=True, eq=False)
class Number:
    """Add the row numbers, from 0, as a BIGINT."""

    child: Node
    ref: Ref


@dataclass(frozen=True)
class JoinKey:
    """Two expressions of one type that must be equal."""

    left: Expression
    right: Expression
    nulls_match: bool = False

    @property
    def condition(self) -> Call:
        return Call("same" if self.nulls_match else "eq", (self.left, self.right), BOOLEAN)

    def __str__(self) -> str:
        return f"{self.left} {'is' if self.nulls_match else '='} {self.right}"


@dataclass(frozen=True, eq=False)
class Join:
    """Each left row looks for its partners among the right ones.

    `kind` is "inner", "left", "asof", "semi", "anti" or "mark". The last three give the left rows only, and
    "mark" gives them all, with the column `mark` that says whether there is a partner. With `is_ordered` no
    rule may change the sides, and the pairs come in the order of their left rows, then of their right ones.

    "asof" is a left join to one partner: the nearest by the first condition, which is an inequality between
    the sides. Of equally near rows it is the last below, or the first above. It must then meet the others.
    """

    left: Node
    right: Node
    kind: str
    keys: tuple[JoinKey, ...] = ()
    conditions: tuple[Expression, ...] = ()
    mark: Ref | None = None
    is_ordered: bool = False

    @property
    def gives_right(self) -> bool:
        """Whether the right side's columns are among its own."""
        return self.kind in ("inner", "left", "asof")


@dataclass(frozen=True, eq=False)
class Aggregate:
    """Null keys form a group. Without keys there is one group, even of no rows.

    `is_product` is set by the rule that makes a join of two aggregates, followed by sums of products.
    """

    child: Node
    keys: Mapping[Ref, Expression]
    measures: Mapping[Ref, Measure]
    is_product: bool = False


@dataclass(frozen=True, eq=False)
class Window:
    child: Node
    functions: Mapping[Ref, WindowFunction]
    partition: tuple[Expression, ...]
    order: tuple[SortKey, ...]


@dataclass(frozen=True, eq=False)
class Sort:
    """Ties keep their order."""

    child: Node
    keys: tuple[SortKey, ...]


@dataclass(frozen=True, eq=False)
class Limit:
    """Keep `rows[start:stop]`, with Python's meaning of negative numbers."""

    child: Node
    start: int
    stop: int | None


@dataclass(frozen=True, eq=False)
class Unique:
    """Keep the "first" or "last" row of each key, or with False only the keys that occur once."""

    child: Node
    keys: tuple[Expression, ...]
    keep: str | bool = "first"


@dataclass(frozen=True, eq=False)
class Stack:
    """The rows of several plans, one after the other. Each column has an expression of its type in each."""

    inputs: tuple[Node, ...]
    columns: Mapping[Ref, tuple[Expression, ...]]


Node = Scan | Shared | Filter | Compute | Number | Join | Aggregate | Window | Sort | Limit | Unique | Stack
_RECORDS = Node | JoinKey | Measure | SortKey | Frame


def filtered(node: Node, predicates: Sequence[Expression]) -> Node:
    return Filter(node, tuple(predicates)) if predicates else node


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Scan():
            return ()
        case Shared():
            return (node.plan,)
        case Join():
            return node.left, node.right
        case Stack():
            return node.inputs
    return (node.child,)


def with_children(node: Node, new: Iterable[Node]) -> Node:
    new = tuple(new)
    if all(one is old for one, old in zip(new, children(node), strict=True)):
        return node
    if isinstance(node, Stack):
        return replace(node, inputs=new)
    names = {Shared: ("plan",), Join: ("left", "right")}.get(type(node), ("child",))
    changes: dict[str, Any] = dict(zip(names, new, strict=True))
    return replace(node, **changes)


def children_first(root: Node) -> list[Node]:
    """Every distinct node, each after its children."""
    found: dict[Node, None] = {}
    waiting = [root]
    while waiting:
        if missing := [child for child in children(waiting[-1]) if child not in found]:
            waiting += reversed(missing)
        else:
            found[waiting.pop()] = None
    return list(found)


def bottom_up(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Apply `rule` to every node after its children. What was shared stays shared."""
    done: dict[Node, Node] = {}
    for node in children_first(root):
        done[node] = rule(with_children(node, [done[child] for child in children(node)]))
    return done[root]


def nodes_in(root: Node) -> list[Node]:
    """Every distinct node, each before its children."""
    return children_first(root)[::-1]


def first_of_pipeline(node: Node) -> Node:
    """Where the rows come from that filters and lookups pass on to this node."""
    while isinstance(node, Filter | Compute | Join):
        node = children(node)[0]
    return node


def made_by(node: Node) -> list[Ref]:
    """The columns that start at this node."""
    match node:
        case Scan() | Shared() | Compute() | Stack():
            return list(node.columns)
        case Number():
            return [node.ref]
        case Window():
            return list(node.functions)
        case Aggregate():
            return [*node.keys, *node.measures]
        case Join(mark=Ref() as mark):
            return [mark]
    return []


def outputs(node: Node) -> frozenset[Ref]:
    """The columns that a node gives."""
    if (known := vars(node).get("_outputs")) is None:
        passed = () if isinstance(node, Shared | Aggregate | Stack) else children(node)
        if isinstance(node, Join) and not node.gives_right:
            passed = passed[:1]
        known = vars(node)["_outputs"] = frozenset(made_by(node)).union(*map(outputs, passed))
    return known


def expressions_of(node: Node) -> list[Expression]:
    """All that the node itself works out from the rows of its children."""
    match node:
        case Shared() | Compute():
            return list(node.columns.values())
        case Filter():
            return list(node.predicates)
        case Join():
            return [*(side for key in node.keys for side in (key.left, key.right)), *node.conditions]
        case Aggregate():
            return [
                *node.keys.values(),
                *(part for one in node.measures.values() for part in one.expressions),
            ]
        case Window():
            arguments = [part for one in node.functions.values() for part in one.expressions]
            return [*node.partition, *(key.expression for key in node.order), *arguments]
        case Sort():
            return [key.expression for key in node.keys]
        case Unique():
            return list(node.keys)
        case Stack():
            return [part for parts in node.columns.values() for part in parts]
    return []


def reads(node: Node) -> frozenset[Ref]:
    return refs_of(expressions_of(node))


def transformed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a plan with `change(part)` in the place of each outermost part for which it is not None.

    An expression is one part. The plan inside a `Shared` is left as it is.
    """
    result: Any = change(value)
    if result is not None:
        return result
    if type(value) is tuple:
        result = tuple(transformed(part, change) for part in value)
    elif type(value) is dict:
        result = {transformed(key, change): transformed(item, change) for key, item in value.items()}
    elif isinstance(value, Shared):
        result = Shared(value.plan, {transformed(ref, change): inner for ref, inner in value.columns.items()})
    elif isinstance(value, _RECORDS):
        fields = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
        result = type(value)(**{name: transformed(part, change) for name, part in fields.items()})
    return value if result is None else result


def with_expressions(node: Node, change: Callable[[Expression], Expression]) -> Node:
    """The node with each of `expressions_of(node)` changed, and the same children."""
    kept = {*children(node), *made_by(node)}

    def visit(part: Any) -> Any:
        if isinstance(part, Ref | Node) and part in kept:
            return part
        return change(part) if isinstance(part, Ref | Call | Literal) else None

    return transformed(node, visit)


def with_new_refs(node: Node) -> tuple[Node, dict[Ref, Ref]]:
    """A copy of a plan that can be joined to the original, and its column for each old one."""
    renamed = {ref: replace(ref) for part in nodes_in(node) for ref in made_by(part)}
    copy = transformed(node, lambda part: substitute(part, renamed) if isinstance(part, Ref | Call) else None)
    return copy, renamed
