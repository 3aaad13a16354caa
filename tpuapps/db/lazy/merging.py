"""`merge` on lazy frames: pandas' rules for the keys and the names of the result."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

from tpuapps.db.merging import merge
from tpuapps.db.query import plan
from tpuapps.db.query.context import Context
from tpuapps.db.query.expressions import Expression, Ref
from tpuapps.db.lazy.state import State, frame_call

_KINDS = ("inner", "left", "right", "outer", "cross")


def merge_states(left: State, right: State, how: str, keys: dict[str, Any], **options: Any) -> State:
    """`keys` holds those of `on`, `left_on` and `right_on` that were given."""
    suffixes = options.pop("suffixes")
    names = _key_names(left, right, how, keys)
    if names is None or any(options.values()):
        return _merge_whole_frames(left, right, dict(how=how, suffixes=suffixes, **keys, **options))
    right = right.unshared(left)
    if how in ("right", "outer"):
        left = left.with_plain_columns()
    if how in ("left", "outer"):
        right = right.with_plain_columns()
    pairs = tuple((left.column(one, "merge"), right.column(other, "merge")) for one, other in names)

    merged: dict[Ref, tuple[int, str]] = {}
    left_columns, right_columns = list(left.columns), list(right.columns)
    for position, ((left_name, right_name), (one, other)) in enumerate(zip(names, pairs, strict=True)):
        same_dtype = left.dtype(one) is not None and right.dtype(other) is not None
        same_dtype = same_dtype and left.dtype(one) == right.dtype(other)
        shared = left_name == right_name
        if shared:
            right_columns = [column for column in right_columns if column[0] != right_name]
        if not same_dtype or (shared and how in ("right", "outer")):
            left_columns = _with_merged_key(left_columns, left_name, merged, (position, "left"))
            right_columns = _with_merged_key(right_columns, right_name, merged, (position, "right"))

    kind = "inner" if how == "cross" else how
    shared_keys = tuple(one == other for one, other in names)
    node = plan.Join(left.plan, right.plan, kind, pairs, pandas=True, merged=merged, shared=shared_keys)
    sources = {
        **(left.sources if kind in ("inner", "left") else {}),
        **(right.sources if kind in ("inner", "right") else {}),
    }
    columns = _suffixed(left_columns, right_columns, suffixes)
    columns_name = left.columns_name if left.columns_name == right.columns_name else None
    return left.but(columns=columns, sources=sources, columns_name=columns_name).renumbered(node)


def _key_names(left: State, right: State, how: str, keys: dict[str, Any]) -> list[tuple[Any, Any]] | None:
    """The pairs of key columns, or None where pandas must decide: index levels, arrays and mistakes."""
    if how not in _KINDS or any(isinstance(name, tuple) for name in left.names + right.names):
        return None
    if how == "cross":
        return None if keys else []
    if not keys:
        common = [name for name in left.names if name in right.names]
        return [(name, name) for name in common] or None
    if keys.keys() not in ({"on"}, {"left_on", "right_on"}):
        return None
    sides = [keys.get("on", keys.get(side)) for side in ("left_on", "right_on")]
    left_names, right_names = (list(side) if isinstance(side, list | tuple) else [side] for side in sides)
    if not left_names or len(left_names) != len(right_names):
        return None
    for state, names in ((left, left_names), (right, right_names)):
        levels = [level for level, _ in state.index]
        if any(not isinstance(name, Hashable) or name in levels for name in names) or len(set(names)) < len(
            names
        ):
            return None
    return list(zip(left_names, right_names, strict=True))


def _with_merged_key(
    columns: list[tuple[Hashable, Expression]], name: Hashable, merged: dict[Ref, Any], place: tuple[int, str]
) -> list[tuple[Hashable, Expression]]:
    if all(label != name for label, _ in columns):
        return columns
    ref = Ref(str(name))
    merged[ref] = place
    return [(label, ref if label == name else expression) for label, expression in columns]


def _suffixed(left: Sequence[Any], right: Sequence[Any], suffixes: Sequence[str | None]) -> plan.Named:
    overlap = {name for name, _ in left} & {name for name, _ in right}
    if isinstance(suffixes, str | set | dict) or len(suffixes) != 2:
        raise TypeError(f"db.lazy merge: suffixes must be a pair, not {suffixes!r}.")
    if overlap and not any(suffixes):
        raise ValueError(f"db.lazy merge: the columns {sorted(map(str, overlap))} overlap. Give suffixes.")
    columns = tuple(
        (f"{name}{suffix}" if name in overlap and suffix is not None else name, expression)
        for side, suffix in zip((left, right), suffixes, strict=True)
        for name, expression in side
    )
    before = len({name for name, _ in left}) + len({name for name, _ in right})
    if len({name for name, _ in columns}) < before:
        raise pd.errors.MergeError(
            f"db.lazy merge: the suffixes {suffixes} give two columns one name. Pass others."
        )
    return columns


def _merge_whole_frames(left: State, right: State, options: dict[str, Any]) -> State:
    for key in ("on", "left_on", "right_on"):
        labels = options.get(key) if isinstance(options.get(key), list | tuple) else [options.get(key)]
        if not all(isinstance(label, Hashable) for label in labels):  # type: ignore[union-attr]
            raise TypeError(f"db.lazy merge: {key} must name columns. Add an array as a column with assign.")
    names = pd.merge(left.one_row(), right.one_row(), **options)
    function = functools.partial(_merge, options)
    return frame_call([left, right], function, "merge whole frames", list(names.columns), names.index.names)


def _merge(
    options: dict[str, Any], left: pd.DataFrame, right: pd.DataFrame, *, context: Context
) -> pd.DataFrame:
    return merge(left, right, **options, strategy=context.pairs)
