"""What a lazy frame knows between two steps: its names, and how to make its plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.columns.frames import array_of
from tpuapps.db.lazy import joins, tables
from tpuapps.db.lazy.lowering import NeedsPandas, lowered
from tpuapps.db.lazy.recording import Field, Method, Recorded, folding
from tpuapps.db.lazy.state import Binder, NeedsRows, State, Value, frame_of
from tpuapps.runtime import fall_back

Rows = Callable[[Binder], State]


class MissingColumnError(KeyError, AttributeError):
    """A column is missing, whether it was asked for as `t["x"]` or as `t.x`."""


@dataclass(frozen=True, eq=False)
class Chain:
    """Each call of `rows` gives a new plan. Chains with the same `rows` can use one another's columns."""

    rows: Rows
    columns: tuple[tuple[Hashable, Recorded], ...]
    levels: tuple[Hashable, ...] = (None,)
    columns_name: Hashable = None

    @staticmethod
    def of(rows: Rows, names: Sequence[Hashable], levels: Sequence[Hashable], title: Hashable) -> Chain:
        return Chain(rows, tuple((name, Field(at)) for at, name in enumerate(names)), tuple(levels), title)

    @property
    def names(self) -> list[Hashable]:
        return [name for name, _ in self.columns]

    @property
    def index(self) -> tuple[tuple[Hashable, Recorded], ...]:
        return tuple((name, Field(at)) for at, name in enumerate(self.levels, -len(self.levels)))

    def column(self, name: Hashable, operation: str, *, or_index: bool = False) -> Recorded:
        levels = [level for level in self.index if or_index and level[0] is not None]
        found = [recorded for label, recorded in (*self.columns, *levels) if label == name]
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

    def label(self, name: Hashable) -> Hashable:
        """A new column's name, padded as pandas pads it among columns of several levels."""
        depths = {len(label) if isinstance(label, tuple) else 0 for label in self.names}
        if isinstance(name, tuple) or len(depths) != 1 or 0 in depths:
            return name
        return (name, *[""] * (depths.pop() - 1))

    def with_column(self, name: Hashable, recorded: Recorded) -> Chain:
        name = self.label(name)
        columns = tuple((label, recorded if label == name else old) for label, old in self.columns)
        return replace(self, columns=columns if name in self.names else (*columns, (name, recorded)))

    def then(self, step: Callable[..., State], *read: Recorded) -> Chain:
        """Other rows of the same columns, from `step(state, *values)` with the values of what it reads."""
        width = len(self.columns)

        def rows(binder: Binder) -> State:
            state = self.bound(binder, *read)
            return step(replace(state, columns=state.columns[:width]), *state.columns[width:])

        return Chain.of(rows, self.names, self.levels, self.columns_name)

    def renumbered(self) -> Chain:
        return replace(self.then(State.renumbered), levels=(None,))

    def bound(self, binder: Binder, *more: Recorded) -> State:
        """The plan, with these columns after the chain's own."""
        state, wanted = self.rows(binder), [*(recorded for _, recorded in self.columns), *more]
        fields = (*state.columns, *state.index)
        node = state.plan

        def apply(method: Method, *operands: Any) -> Value:
            nonlocal node
            if isinstance(operands[-1], Chain) and (
                found := joins.membership(node, operands[0], operands[-1].bound(binder))
            ):
                node = found[0]
                return found[1]
            return lowered(binder, node, method, *_with_members(binder, operands))

        try:
            columns = tuple(map(folding(lambda field: fields[field.place], apply), wanted))
            return replace(state, plan=node, columns=columns)
        except NeedsPandas as need:
            reason = str(need)
        work = functools.partial(_in_pandas, binder, state, wanted, reason)
        return through_frame(binder, (self, *more), reason, work)

    def collect(self, binder: Binder) -> pd.DataFrame:
        frame = binder.frame(self.bound(binder))
        frame.index = frame.index.set_names(list(self.levels))
        frame.columns = pd.Index(self.names) if self.columns else pd.Index([], dtype=str)
        if frame.columns.nlevels == 1:
            frame.columns.name = self.columns_name
        return frame

    def one_row(self) -> pd.DataFrame:
        """A frame with these names, to ask pandas what a step would call its results."""
        index = pd.MultiIndex.from_arrays([np.zeros(1, np.int64)] * len(self.levels), names=self.levels)
        flat = index if index.nlevels > 1 else index.get_level_values(0)
        return pd.DataFrame(np.zeros((1, len(self.columns)), np.int64), flat, pd.Index(self.names))


def through_frame(binder: Binder, key: Hashable, step: str, work: Callable[[], pd.DataFrame]) -> State:
    """A scan of what a step on whole frames gives. It runs once, however often the plan is made."""
    if binder.is_dry:
        raise NeedsRows(step)
    return binder.once(key, lambda: tables.FrameTable(work())).scan(binder)


def on_frames(
    inputs: Sequence[Chain],
    function: Callable[..., pd.DataFrame],
    step: str,
    names: Sequence[Hashable],
    levels: Sequence[Hashable],
) -> Chain:
    """The result of `function(*frames, strategy=...)`, given the names that it will have."""

    def work(binder: Binder) -> pd.DataFrame:
        frame = function(*(chain.collect(binder) for chain in inputs), strategy=binder.strategy)
        if not isinstance(frame, pd.DataFrame) or (frame.shape[1], frame.index.nlevels) != (
            len(names),
            len(levels),
        ):
            raise TypeError(f"the step '{step}' changed the frame's shape. Call collect() before it.")
        return frame

    def rows(binder: Binder) -> State:
        return through_frame(binder, work, step, functools.partial(work, binder))

    return Chain.of(rows, names, levels, inputs[0].columns_name)


def _with_members(binder: Binder, operands: Sequence[Any]) -> Sequence[Any]:
    """With the values of a lazy column that `isin` was given."""
    if not isinstance(members := operands[-1], Chain):
        return operands
    if binder.is_dry:
        raise NeedsRows("isin of a column of another dtype")
    return *operands[:-1], binder.once(members, lambda: members.collect(binder).iloc[:, 0].drop_duplicates())


def _in_pandas(binder: Binder, state: State, wanted: Sequence[Recorded], reason: str) -> pd.DataFrame:
    read: dict[Field, int] = {}
    list(map(folding(lambda field: read.setdefault(field, len(read)), lambda *_: None), wanted))
    fields = (*state.columns, *state.index)
    frame = binder.frame(replace(state, columns=tuple(fields[field.place] for field in read)))
    value = folding(
        lambda field: frame[read[field]].reset_index(drop=True),
        lambda method, *operands: method(*_with_members(binder, operands)),
    )
    arrays = fall_back("db.lazy", reason, lambda: [array_of(value(one)) for one in wanted])
    return frame_of(arrays, len(frame)).set_axis(frame.index)


def as_list(labels: Any) -> list[Any]:
    """A tuple is one label, as in pandas."""
    return list(labels) if pd.api.types.is_list_like(labels) and not isinstance(labels, tuple) else [labels]
