"""Group-bys against pandas and DuckDB, and unchanged pandas calls under `db.accelerate()`."""

import functools
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._shared import tpu_estimate
from tpuapps import db
from tpuapps.bench.harness import Case, Figure, Peer, format_seconds
from tpuapps.bench.jobs.tables import KEYS, group_sum, keyed_values

KINDS = ("small", "string", "unique", "sorted", "sparse")


table = functools.lru_cache(maxsize=1)(keyed_values)


@functools.lru_cache(maxsize=1)
def keyed_table(rows: int, kind: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table whose keys are of one of `KINDS`, and one with a row for each key."""
    keys = table(rows)["key"]
    if kind == "string":
        keys = pd.Series([f"name {number}" for number in range(KEYS)]).take(keys).reset_index(drop=True)
    if kind == "unique":
        keys = pd.Series(np.random.default_rng(1).permutation(rows))
    if kind == "sorted":
        keys = pd.Series(np.arange(rows))
    if kind == "sparse":
        keys = keys * max(rows // KEYS, 1)
    distinct = keys.drop_duplicates()
    distinct = distinct if kind == "sorted" else distinct.sample(frac=1, random_state=2, ignore_index=True)
    return table(rows).assign(key=keys), pd.DataFrame({"key": distinct, "weight": np.arange(len(distinct))})


def same(ours: Any, theirs: Any) -> None:
    compare = pd.testing.assert_frame_equal if ours.ndim == 2 else pd.testing.assert_series_equal
    compare(ours, theirs, rtol=1e-11, atol=0)


CALLS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Any]] = {
    "sum": lambda facts, _: facts.groupby("key")["float64"].sum(),
    "agg": lambda facts, _: facts.groupby("key").agg(mean=("float64", "mean"), top=("int64", "max")),
    "median": lambda facts, _: facts.groupby("key")["float64"].median(),
    "value_counts": lambda facts, _: facts["key"].value_counts(),
    "merge": lambda facts, weights: facts.merge(weights, on="key"),
}


_STATISTICS = ["count", "sum", "mean", "std", "min", "max"]
MORE_CALLS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Any]] = {
    "six statistics of two columns": lambda facts, _: facts.groupby("key").agg(_STATISTICS),
    "idxmax": lambda facts, _: facts.groupby("key")["float64"].idxmax(),
    "unsorted size": lambda facts, _: facts.groupby("key", sort=False).size(),
    "transform": lambda facts, _: facts.groupby("key")["float64"].transform("mean"),
    "cumsum": lambda facts, _: facts.groupby("key")["int64"].cumsum(),
    "pivot_table": lambda facts, _: facts.pivot_table("float64", "key"),
    "left merge": lambda facts, weights: facts.merge(weights[::2], "left", on="key"),
}


def under_accelerate(call: Callable[[], Any]) -> Any:
    with db.accelerate():
        return call()


def closest_to_the_limit(rows: int, kind: str) -> str:
    """Of all the calls, the one that takes the largest share of 1.2 times pandas' time and 1 ms."""
    tables, results = keyed_table(rows, kind), []
    for name, call in (CALLS | MORE_CALLS).items():
        plain = functools.partial(call, *tables)
        ours = functools.partial(under_accelerate, plain)
        same(ours(), plain())
        turns = [
            [timeit.timeit(side, number=1) for side in (ours, plain)]
            for _ in range(7 + 200_000 // (rows + 20_000))
        ]
        mine, theirs = np.min(turns, axis=0)
        results.append((mine / (1.2 * theirs + 1e-3), name, mine, theirs))
    share, name, mine, theirs = max(results)
    verdict = "met" if share <= 1 else "MISSED"
    return f"{share:.0%} {verdict}: {name}, {format_seconds(mine)} against {format_seconds(theirs)}"


def accelerated(name: str, rows: int, kind: str) -> Case:
    """The goal is at most 1.2 times pandas' time and 1 ms, which is a ratio only where 1 ms is negligible."""

    def plain() -> Any:
        return CALLS[name](*keyed_table(rows, kind))

    ours, peer = functools.partial(under_accelerate, plain), Peer("pandas", lambda: plain, goal=1 / 1.2)
    return Case(f"accelerate: {rows:,} rows, {kind} keys, {name}", ours, [peer], same)


def cases() -> Iterator[Case | Figure]:
    yield group_sum(table(1000), "float64").against({"pandas": None, "DuckDB": None})
    for column in ("float64", "int64"):
        yield group_sum(table(1 << 24), column).against({"pandas": 2, "DuckDB": 1})
    for rows in (1000, 50_000, 400_000):
        for kind in KINDS:
            name = f"accelerate, closest to its limit: {rows:,} rows, {kind} keys"
            yield Figure(name, functools.partial(closest_to_the_limit, rows, kind))
    for rows in (1_000_000, 10_000_000):
        for kind in KINDS[:3]:
            for name in CALLS:
                if name in ("sum", "merge") or kind != "unique" or rows < 10_000_000:
                    yield accelerated(name, rows, kind)
    narrow = table(1 << 22).astype({"key": "int32", "int64": "int32"}).rename(columns={"int64": "int32"})
    for column in ("int32", "float64"):
        name = f"group-by sum of {column}, {len(narrow):,} rows, {KEYS:,} groups"
        yield tpu_estimate(name, db.groupby(narrow, "key")[column].sum)
