"""The logical plan: a tree of plain data, shared by `db.lazy` and `db.sql`.

Computed columns are not nodes. They stay expressions until something needs their values, so that a filter
or a sum can see through them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tpuapps.db.query.expressions import Call, Expression, Ref, refs_of, substitute
from tpuapps.storage.tables import Source

T = TypeVar("T")
Named = tuple[tuple[Hashable, Expression], ...]


@dataclass(frozen=True, eq=False)
class Scan:
    name: str
    rows: int
    columns: Mapping[Ref, Callable[[], Any]]


@dataclass(frozen=True, eq=False)
class FileScan:
    """A file that is read when the plan runs: some of its columns by name, and its index by level."""

    name: str
    file: Source
    columns: Mapping[Ref, Hashable]
    index: Mapping[Ref, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Filter:
    child: Node
    predicates: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Compute:
    """Add columns here. `pinned` ones must see exactly these rows, as their dtype depends on the values."""

    child: Node
    columns: Mapping[Ref, Expression]
    pinned: bool = False


@dataclass(frozen=True, eq=False)
class Number:
    """Add the row numbers, which pandas uses as a new index."""

    child: Node
    ref: Ref


@dataclass(frozen=True, eq=False)
class Join:
    """`kind` is inner, left, right, outer, semi or anti. With `pandas`, null keys match and order counts.

    `merged` holds the key columns whose values or dtype pandas takes from both sides, each as the position
    of its key and "left" or "right". `shared` says which keys have one name, and so only a left column.
    """

    left: Node
    right: Node
    kind: str
    keys: tuple[tuple[Expression, Expression], ...] = ()
    conditions: tuple[Expression, ...] = ()
    pandas: bool = False
    merged: Mapping[Ref, tuple[int, str]] = field(default_factory=dict)
    shared: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Measure:
    """An aggregate, named as in pandas. `options` are its keyword arguments; `by` ranks rows for idxmax."""

    function: str
    argument: Expression | None = None
    distinct: bool = False
    where: Expression | None = None
    by: Expression | None = None
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def expressions(self) -> list[Expression]:
        return [part for part in (self.argument, self.where, self.by) if part is not None]

    def __str__(self) -> str:
        where = f" where {self.where}" if self.where else ""
        return f"{self.function}({'distinct ' * self.distinct}{self.argument or ''}){where}"


@dataclass(frozen=True, eq=False)
class Aggregate:
    """`pandas` holds `DataFrame.groupby`'s options, or is None under SQL's rules."""

    child: Node
    keys: Mapping[Ref, Expression]
    measures: Mapping[Ref, Measure]
    pandas: Mapping[str, bool] | None = None

    @property
    def reads(self) -> frozenset[Ref]:
        arguments = (part for measure in self.measures.values() for part in measure.expressions)
        return refs_of([*self.keys.values(), *arguments])


@dataclass(frozen=True)
class SortKey:
    expression: Expression
    descending: bool = False
    nulls_first: bool = False

    def __str__(self) -> str:
        return f"{self.expression}{' descending' * self.descending}"


@dataclass(frozen=True)
class Frame:
    """A window's rows, as offsets from the current one; None is unbounded. With `peers`, ties are one row."""

    start: int | None = None
    end: int | None = 0
    peers: bool = True


@dataclass(frozen=True, eq=False)
class Window:
    child: Node
    ref: Ref
    function: str
    arguments: tuple[Expression, ...]
    partition: tuple[Expression, ...]
    order: tuple[SortKey, ...]
    frame: Frame


@dataclass(frozen=True, eq=False)
class Sort:
    child: Node
    keys: tuple[SortKey, ...]


@dataclass(frozen=True, eq=False)
class Limit:
    """Keep `rows[start:stop]`."""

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
    """The rows of several relations, one after the other."""

    inputs: tuple[Relation, ...]
    columns: tuple[Ref, ...]


@dataclass(frozen=True, eq=False)
class FrameCall:
    """A step that needs whole DataFrames. `columns` name its result's columns, then its index levels."""

    inputs: tuple[Relation, ...]
    function: Callable[..., Any]
    columns: tuple[Ref, ...]
    description: str


Node = (
    Scan
    | FileScan
    | Filter
    | Compute
    | Number
    | Join
    | Aggregate
    | Window
    | Sort
    | Limit
    | Unique
    | Stack
    | FrameCall
)


@dataclass(frozen=True, eq=False)
class Relation:
    """A plan with named results. Without `index`, the rows are numbered from 0."""

    plan: Node
    columns: Named
    index: Named = ()
    columns_name: Hashable = None

    @property
    def expressions(self) -> list[Expression]:
        return [expression for _, expression in self.columns + self.index]


def outputs(node: Node) -> frozenset[Ref]:
    """The columns that a node gives."""
    match node:
        case Scan() | Stack() | FrameCall():
            return frozenset(node.columns)
        case FileScan():
            return frozenset([*node.columns, *node.index])
        case Compute():
            return outputs(node.child).union(node.columns)
        case Number() | Window():
            return outputs(node.child) | {node.ref}
        case Join(kind="semi" | "anti"):
            return outputs(node.left)
        case Join():
            return outputs(node.left).union(outputs(node.right), node.merged)
        case Aggregate():
            return frozenset([*node.keys, *node.measures])
    return outputs(node.child)


def children(node: Node) -> list[Node]:
    match node:
        case Scan() | FileScan():
            return []
        case Join():
            return [node.left, node.right]
        case Stack() | FrameCall():
            return [relation.plan for relation in node.inputs]
    return [node.child]


def transformed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a plan with `change(part)` in the place of each outermost part for which it is not None.

    An expression is one part.
    """
    result: Any = change(value)
    if result is not None:
        return result
    if type(value) is tuple:
        result = tuple(transformed(part, change) for part in value)
    elif type(value) is dict:
        result = {transformed(key, change): transformed(item, change) for key, item in value.items()}
    elif isinstance(value, Node | Relation | Measure | SortKey):
        fields = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
        result = type(value)(**{name: transformed(part, change) for name, part in fields.items()})
    return value if result is None else result


def with_new_refs(value: T) -> T:
    """A copy of a plan whose columns are all new, so that it can be joined to the original."""
    renamed: dict[Ref, Ref] = {}

    def rename(part: Any) -> Any:
        if isinstance(part, Ref):
            return renamed.setdefault(part, dataclasses.replace(part))
        return substitute(part, {ref: rename(ref) for ref in part.refs}) if isinstance(part, Call) else None

    return transformed(value, rename)


def describe(node: Node, depth: int = 0) -> str:
    """The tree as indented text, last step first."""
    lines = ["  " * depth + _title(node)]
    return "\n".join(lines + [describe(child, depth + 1) for child in children(node)])


def _listed(items: Any) -> str:
    return ", ".join(map(str, items))


def _title(node: Node) -> str:
    match node:
        case Scan():
            return f"scan {node.name}: {node.rows:,} rows of {_listed(node.columns) or 'no columns'}"
        case FileScan():
            return f"read {node.name}: {_listed(node.columns) or 'no columns'}"
        case Filter():
            return f"filter {_listed(node.predicates)}"
        case Compute():
            return f"compute {_listed(node.columns.values())}"
        case Number():
            return "number the rows"
        case Join():
            terms = [*(f"{left} = {right}" for left, right in node.keys), *node.conditions]
            return f"{node.kind} join on {_listed(terms)}" if terms else "cross join"
        case Aggregate():
            by = f" by {_listed(node.keys.values())}" if node.keys else ""
            return f"aggregate {_listed(node.measures.values()) or 'distinct rows'}{by}"
        case Window():
            return f"window {node.function}({_listed(node.arguments)})"
        case Sort():
            return f"sort by {_listed(node.keys)}"
        case Limit():
            return f"keep rows {node.start}:{'' if node.stop is None else node.stop}"
        case Unique():
            return f"drop duplicates of {_listed(node.keys)}"
        case Stack():
            return "stack"
    return node.description
