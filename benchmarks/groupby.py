"""Group-bys against pandas and DuckDB, and unchanged pandas calls under `db.accelerate()`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._shared import tpu_estimate
from tpuapps import db
from tpuapps.bench.harness import Case, Figure, Peer

GROUPS = 1024


@functools.lru_cache(maxsize=1)
def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    keys, integers = random.integers(GROUPS, size=rows), random.integers(1000, size=rows)
    return pd.DataFrame({"key": keys, "float64": random.random(rows), "int64": integers})


@functools.lru_cache(maxsize=1)
def keyed_table(rows: int, kind: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table whose keys are "small" integers, "string"s or all "unique", and one with a row for each key."""
    keys = table(rows)["key"]
    if kind == "string":
        keys = pd.Series([f"name {number}" for number in range(GROUPS)]).take(keys).reset_index(drop=True)
    if kind == "unique":
        keys = pd.Series(np.random.default_rng(1).permutation(rows))
    distinct = keys.drop_duplicates().sample(frac=1, random_state=2, ignore_index=True)
    return table(rows).assign(key=keys), pd.DataFrame({"key": distinct, "weight": np.arange(len(distinct))})


def same(ours: Any, theirs: Any) -> None:
    compare = pd.testing.assert_frame_equal if ours.ndim == 2 else pd.testing.assert_series_equal
    compare(ours, theirs, rtol=1e-11, atol=0)


def duckdb_sum(rows: int, column: str) -> Callable[[], Any]:
    import duckdb

    connection = duckdb.connect()
    connection.register("t", table(rows))
    return lambda: connection.sql(f"SELECT key, SUM({column}) AS total FROM t GROUP BY key ORDER BY key").df()


def group_sum(rows: int, column: str, pandas_goal: float | None, duckdb_goal: float | None) -> Case:
    def same_as_duckdb(ours: pd.Series, theirs: pd.DataFrame) -> None:
        np.testing.assert_array_equal(ours.index, theirs["key"])
        np.testing.assert_allclose(ours, theirs["total"], rtol=1e-11)

    peers = [
        Peer("pandas", lambda: lambda: table(rows).groupby("key")[column].sum(), goal=pandas_goal),
        Peer("duckdb", lambda: duckdb_sum(rows, column), ("duckdb",), duckdb_goal, check=same_as_duckdb),
    ]
    name = f"group-by sum of {column}, {rows:,} rows, {GROUPS:,} groups"
    return Case(name, lambda: db.groupby(table(rows), "key")[column].sum(), peers, same)


CALLS: dict[str, Callable[[pd.DataFrame, pd.DataFrame], Any]] = {
    "sum": lambda facts, _: facts.groupby("key")["float64"].sum(),
    "agg": lambda facts, _: facts.groupby("key").agg(mean=("float64", "mean"), top=("int64", "max")),
    "median": lambda facts, _: facts.groupby("key")["float64"].median(),
    "value_counts": lambda facts, _: facts["key"].value_counts(),
    "merge": lambda facts, weights: facts.merge(weights, on="key"),
}


def accelerated(name: str, rows: int, kind: str) -> Case:
    """The goal is at most 1.2 times pandas' time and 1 ms, which is a ratio only where 1 ms is negligible."""

    def plain() -> Any:
        return CALLS[name](*keyed_table(rows, kind))

    def ours() -> Any:
        with db.accelerate():
            return plain()

    peer = Peer("pandas", lambda: plain, goal=1 / 1.2 if rows >= 1_000_000 else None)
    return Case(f"accelerate: {rows:,} rows, {kind} keys, {name}", ours, [peer], same)


def cases() -> Iterator[Case | Figure]:
    yield group_sum(1000, "float64", None, None)
    for column in ("float64", "int64"):
        yield group_sum(1 << 24, column, 2, 1)
    for rows in (1000, 100_000, 1_000_000, 10_000_000):
        for kind in ("small", "string", "unique"):
            for name in CALLS:
                if name in ("sum", "merge") or kind != "unique" or rows < 10_000_000:
                    yield accelerated(name, rows, kind)
    narrow = table(1 << 22).astype({"key": "int32", "int64": "int32"}).rename(columns={"int64": "int32"})
    for column in ("int32", "float64"):
        name = f"v5e: group-by sum of {column}, {len(narrow):,} rows, {GROUPS:,} groups"
        yield tpu_estimate(name, db.groupby(narrow, "key")[column].sum)
