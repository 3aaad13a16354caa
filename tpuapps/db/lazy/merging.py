"""`merge` on lazy frames: pandas' rules for the keys and the names of the result."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

from tpuapps.db.lazy.chain import Chain, on_frames
from tpuapps.db.lazy.joins import NoJoin, joined
from tpuapps.db.lazy.state import Binder, State
from tpuapps.db.pandas.merging import merge
from tpuapps.db.pandas.routing import unrouted

_KINDS = ("inner", "left", "right", "outer", "cross")
_STRATEGIES = {"blocked": "matmul", "scatter": "gather"}


def merged(left: Chain, right: Chain, how: str, keys: dict[str, Any], **options: Any) -> Chain:
    """`keys` holds those of `on`, `left_on` and `right_on` that were given."""
    suffixes = options.pop("suffixes")
    names = _key_names(left, right, how, keys)
    whole = functools.partial(
        _on_whole_frames, left, right, dict(how=how, suffixes=suffixes, **keys, **options)
    )
    if names is None or any(options.values()):
        return whole()
    for pair in names:
        for chain, name in zip((left, right), pair, strict=True):
            chain.column(name, "merge")
    places = [(left.names.index(one), right.names.index(other), one == other) for one, other in names]
    shared = [one for one, other in names if one == other]
    labels = _suffixed(left.names, [name for name in right.names if name not in shared], suffixes)
    built = functools.cache(whole)

    def rows(binder: Binder) -> State:
        try:
            return joined(binder, left.bound(binder), right.bound(binder), how, places).renumbered()
        except NoJoin:
            return built().bound(binder)

    return Chain.of(
        rows, labels, [None], left.columns_name if left.columns_name == right.columns_name else None
    )


def _key_names(left: Chain, right: Chain, how: str, keys: dict[str, Any]) -> list[tuple[Any, Any]] | None:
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
    for chain, names in ((left, left_names), (right, right_names)):
        if not all(isinstance(name, Hashable) and name not in chain.levels for name in names):
            return None
        if len({*names}) < len(names):
            return None
    pairs = list(zip(left_names, right_names, strict=True))
    # pandas fills one key from the other unless their names are two different texts.
    return pairs if all(x == y or (isinstance(x, str) and isinstance(y, str)) for x, y in pairs) else None


def _suffixed(left: Sequence[Any], right: Sequence[Any], suffixes: Sequence[str | None]) -> list[Hashable]:
    overlap = {*left} & {*right}
    if isinstance(suffixes, str | set | dict) or len(suffixes) != 2:
        raise TypeError(f"db.lazy merge: suffixes must be a pair, not {suffixes!r}.")
    if overlap and not any(suffixes):
        raise ValueError(f"db.lazy merge: the columns {sorted(map(str, overlap))} overlap. Give suffixes.")
    names = [
        f"{name}{suffix}" if name in overlap and suffix is not None else name
        for side, suffix in zip((left, right), suffixes, strict=True)
        for name in side
    ]
    if len({*names}) < len({*left}) + len({*right}):
        raise pd.errors.MergeError(
            f"db.lazy merge: the suffixes {suffixes} give two columns one name. Pass others."
        )
    return names


def _on_whole_frames(left: Chain, right: Chain, options: dict[str, Any]) -> Chain:
    for key in ("on", "left_on", "right_on"):
        labels = options.get(key) if isinstance(options.get(key), list | tuple) else [options.get(key)]
        if not all(isinstance(label, Hashable) for label in labels):  # type: ignore[union-attr]
            raise TypeError(f"db.lazy merge: {key} must name columns. Add an array as a column with assign.")
    with unrouted():
        names = pd.merge(left.one_row(), right.one_row(), **options)

    def join(*frames: pd.DataFrame, strategy: str) -> pd.DataFrame:
        return merge(*frames, **options, strategy=_STRATEGIES.get(strategy, strategy))

    return on_frames([left, right], join, "merge whole frames", list(names.columns), names.index.names)
