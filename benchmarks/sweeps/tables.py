"""Group-bys and merges, by rows, groups and kinds of key.

Sorting and one-hot products are far behind on a CPU, so only short tables get them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.groupby import same
from benchmarks.sweeps import Draw, Point
from tpuapps import db

_SHORT = 20_000
_NEED_ORDER = ("median", "nunique", "cumsum")


def _keys(codes: np.ndarray, kind: str) -> dict[str, Any]:
    if kind == "pair":
        return {"major": codes // 32, "minor": codes % 32}
    if kind == "int":
        return {"key": codes}
    names = pd.Series([f"name {number}" for number in range(codes.max() + 1)])
    return {"key": names.array.take(codes) if kind == "string" else pd.Categorical.from_codes(codes, names)}


def _group_by(method: str, rows: int, groups: int, kind: str, dtype: str) -> Callable[..., Any]:
    random = np.random.default_rng(0)
    keys = _keys(random.integers(groups, size=rows), kind)
    table = pd.DataFrame({**keys, "value": random.integers(1000, size=rows).astype(dtype)})
    return lambda strategy: getattr(db.groupby(table, list(keys), observed=True)["value"], method)(
        strategy=strategy
    )


def _merge(how: str, left_rows: int, right_rows: int, distinct: int, kind: str) -> Callable[..., Any]:
    random = np.random.default_rng(0)
    left = pd.DataFrame({**_keys(random.integers(distinct, size=left_rows), kind), "value": 1.0})
    right = pd.DataFrame({**_keys(random.permutation(right_rows) % distinct, kind), "row": range(right_rows)})
    return functools.partial(db.merge, left, right, how, on="key")


def points(draw: Draw) -> Iterator[Point]:
    for method in ["sum", "sum", "sum", "sum", "mean", "mean", "max", "std", "size", *_NEED_ORDER]:
        rows = draw.size(1e4, 5e5 if method in _NEED_ORDER else 4e6)
        kind = draw.choice(["int", "int", "string", "category", "pair"])
        groups, dtype = draw.size(4, min(rows, 2e5)), draw.choice(["int32", "int64", "float64"])
        strategies = ["sort"] if method in _NEED_ORDER else ["scatter"] + ["matmul", "sort"] * (rows < _SHORT)
        yield Point(
            f"{method} of {dtype}, {rows:,} rows, {groups:,} {kind} keys",
            functools.partial(_group_by, method, rows, groups, kind, dtype),
            ["host", *strategies],
            same,
        )
    for _ in range(7):
        how, kind = draw.choice(["inner", "inner", "left", "outer"]), draw.choice(["int", "int", "string"])
        left = draw.size(5e3, 1e6)
        distinct = draw.size(100, min(left, 2e5))
        right = distinct * draw.choice([1, 1, 3])
        yield Point(
            f"{how} merge, {left:,} × {right:,} rows, {distinct:,} {kind} keys",
            functools.partial(_merge, how, left, right, distinct, kind),
            ["host", "gather"] + ["matmul", "sort"] * (left < _SHORT),
            same,
        )
