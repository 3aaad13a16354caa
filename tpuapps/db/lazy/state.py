"""What a lazy frame knows between two steps: its plan, its columns and its index."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.query import plan
from tpuapps.db.query.expressions import Expression, Ref
from tpuapps.db.query.plan import Named, Node, Relation
from tpuapps.db.query.table import column_values
from tpuapps.storage.tables import Source


class MissingColumnError(KeyError, AttributeError):
    """A column is missing, whether it was asked for as `t["x"]` or as `t.x`."""


@dataclass(frozen=True, eq=False)
class State(Relation):
    """`sources` gives, for the columns that still hold only values of an input column, that column."""

    sources: Mapping[Expression, Callable[[], Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def scan(cls, frame: pd.DataFrame, name: str) -> State:
        frame = frame.copy(deep=False)
        columns = tuple((label, Ref(str(label))) for label in frame.columns)
        index = tuple((label, Ref("index" if label is None else str(label))) for label in frame.index.names)
        loaders: dict[Any, Callable[[], Any]] = {}
        for position, (_, ref) in enumerate(columns):
            loaders[ref] = functools.cache(functools.partial(column_values, frame, position))
        sources = dict(loaders)
        for position, (_, ref) in enumerate(index):
            loaders[ref] = functools.partial(frame.index.get_level_values, position)
        return cls(plan.Scan(name, len(frame), loaders), columns, index, frame.columns.name, sources)

    @classmethod
    def read(cls, file: Source) -> State:
        if file.is_small:
            return cls.scan(file.frame(), file.name)
        state = cls.scan(file.header, file.name)
        columns: Any = {ref: name for name, ref in state.columns}
        index: Any = {ref: level for level, (_, ref) in enumerate(state.index)}
        return state.but(plan=plan.FileScan(file.name, file, columns, index), sources={})

    def but(self, **changes: Any) -> State:
        return dataclasses.replace(self, **changes)

    @property
    def names(self) -> list[Hashable]:
        return [name for name, _ in self.columns]

    def column(self, name: Hashable, operation: str, *, or_index: bool = False) -> Expression:
        levels = [level for level in self.index if or_index and level[0] is not None]
        found = [expression for label, expression in (*self.columns, *levels) if label == name]
        if not found:
            listed = ", ".join(map(repr, self.names[:20])) + (", ..." if len(self.names) > 20 else "")
            raise MissingColumnError(
                f"db.lazy {operation}: there is no column {name!r}. The columns are {listed}."
            )
        if len(found) > 1:
            raise ValueError(
                f"db.lazy {operation}: the name {name!r} is ambiguous. Rename one of its columns."
            )
        return found[0]

    def dtype(self, expression: Expression) -> Any:
        """The dtype of a column, or None if only running the plan would tell."""
        return self.sources[expression]().dtype if expression in self.sources else None

    def label(self, name: Hashable) -> Hashable:
        """A new column's name, padded as pandas pads it among columns of several levels."""
        depths = {len(label) if isinstance(label, tuple) else 0 for label in self.names}
        if isinstance(name, tuple) or len(depths) != 1 or 0 in depths:
            return name
        return (name, *[""] * (depths.pop() - 1))

    def with_column(self, name: Hashable, expression: Expression) -> State:
        name = self.label(name)
        if name not in self.names:
            return self.but(columns=(*self.columns, (name, expression)))
        return self.but(
            columns=tuple((label, expression if label == name else old) for label, old in self.columns)
        )

    def renumbered(self, node: Node | None = None) -> State:
        numbers = Ref("index")
        return self.but(plan=plan.Number(node or self.plan, numbers), index=((None, numbers),))

    def computed(self, expression: Expression, *, pinned: bool) -> tuple[State, Ref]:
        ref = Ref(str(expression))
        return self.but(plan=plan.Compute(self.plan, {ref: expression}, pinned)), ref

    def with_plain_columns(self) -> State:
        """Compute every expression now, since none may see the null rows that an outer join adds."""
        refs: dict[Any, Any] = {
            value: Ref(str(name)) for name, value in self.columns if not isinstance(value, Ref)
        }
        if not refs:
            return self
        node = plan.Compute(self.plan, {ref: value for value, ref in refs.items()}, pinned=True)
        return self.but(
            plan=node, columns=tuple((name, refs.get(value, value)) for name, value in self.columns)
        )

    def unshared(self, other: State) -> State:
        """This state with columns of its own, if it has any in common with `other`."""
        if not _scans(self.plan) & _scans(other.plan):
            return self
        return plan.with_new_refs(self.but(sources=dict(self.sources)))

    def one_row(self) -> pd.DataFrame:
        """A frame with these names, to ask pandas what a step would call its results."""
        levels = [np.zeros(1, np.int64)] * len(self.index)
        index = pd.MultiIndex.from_arrays(levels, names=[name for name, _ in self.index])
        flat = index if index.nlevels > 1 else index.get_level_values(0)
        return pd.DataFrame(
            np.zeros((1, len(self.columns)), np.int64), index=flat, columns=pd.Index(self.names)
        )


def frame_call(
    inputs: Sequence[State],
    function: Callable[..., pd.DataFrame],
    description: str,
    columns: Sequence[Hashable],
    index: Sequence[Hashable],
) -> State:
    """The result of calling `function` on whole frames, given the names that it will have."""
    named: Named = tuple((name, Ref(str(name))) for name in (*columns, *index))
    refs: Any = tuple(ref for _, ref in named)
    node = plan.FrameCall(tuple(inputs), function, refs, description)
    return State(node, named[: len(columns)], named[len(columns) :], inputs[0].columns_name)


def as_list(labels: Any) -> list[Any]:
    """A tuple is one label, as in pandas."""
    return list(labels) if pd.api.types.is_list_like(labels) and not isinstance(labels, tuple) else [labels]


def _scans(node: Node) -> set[Ref]:
    if isinstance(node, plan.Scan | plan.FileScan):
        return set(plan.outputs(node))
    return set().union(*map(_scans, plan.children(node)))
