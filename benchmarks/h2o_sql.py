"""H2O db-benchmark's 15 questions as SQL on persisted tables, beside DuckDB and Polars.

    python -m benchmarks.h2o_sql [--rows 1e6] [--only q7 j2] [--text str] [--profile]

Each program has loaded its tables beforehand, and an answer stays in the program's own form: a temporary
table, a Polars frame, or for tpuapps a pandas frame. Text is categorical, except the joins' unique `id6`.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
from tpuapps import db
from tpuapps.bench import h2o
from tpuapps.bench.harness import Figure

_ALL_KEYS = "id1, id2, id3, id4, id5, id6"
_MEDIUM = "x.*, medium.id1 AS medium_id1, medium.id4 AS medium_id4, medium.id5 AS medium_id5, v2"
GROUP_BYS = {
    "q1": "SELECT id1, sum(v1) AS v1 FROM x GROUP BY id1",
    "q2": "SELECT id1, id2, sum(v1) AS v1 FROM x GROUP BY id1, id2",
    "q3": "SELECT id3, sum(v1) AS v1, avg(v3) AS v3 FROM x GROUP BY id3",
    "q4": "SELECT id4, avg(v1) AS v1, avg(v2) AS v2, avg(v3) AS v3 FROM x GROUP BY id4",
    "q5": "SELECT id6, sum(v1) AS v1, sum(v2) AS v2, sum(v3) AS v3 FROM x GROUP BY id6",
    "q6": "SELECT id4, id5, quantile_cont(v3, 0.5) AS v3, stddev(v3) AS sd FROM x GROUP BY id4, id5",
    "q7": "SELECT id3, max(v1) - min(v2) AS range_v1_v2 FROM x GROUP BY id3",
    "q8": "SELECT id6, v3 FROM (SELECT id6, v3, row_number() OVER (PARTITION BY id6 ORDER BY v3 DESC) AS n "
    "FROM x WHERE v3 IS NOT NULL) WHERE n <= 2",
    "q9": "SELECT id2, id4, pow(corr(v1, v2), 2) AS r2 FROM x GROUP BY id2, id4",
    "q10": f"SELECT {_ALL_KEYS}, sum(v3) AS v3, count(*) AS count FROM x GROUP BY {_ALL_KEYS}",
}
JOINS = {
    "j1": "SELECT x.*, small.id4 AS small_id4, v2 FROM x JOIN small USING (id1)",
    "j2": f"SELECT {_MEDIUM} FROM x JOIN medium USING (id2)",
    "j3": f"SELECT {_MEDIUM} FROM x LEFT JOIN medium USING (id2)",
    "j4": "SELECT x.*, medium.id1 AS medium_id1, medium.id2 AS medium_id2, medium.id4 AS medium_id4, v2 "
    "FROM x JOIN medium USING (id5)",
    "j5": "SELECT x.*, big.id1 AS big_id1, big.id2 AS big_id2, big.id4 AS big_id4, big.id5 AS big_id5, "
    "big.id6 AS big_id6, v2 FROM x JOIN big USING (id3)",
}


def in_polars(name: str, tables: Mapping[str, Any]) -> Any:
    import polars as pl

    x = tables["x"].lazy()
    if name in JOINS:
        sides = [("small", "id1"), ("medium", "id2"), ("medium", "id2"), ("medium", "id5"), ("big", "id3")]
        right, key = dict(zip(JOINS, sides, strict=True))[name]
        return x.join(tables[right].lazy(), on=key, how="left" if name == "j3" else "inner").collect()
    if name == "q8":
        return x.drop_nulls("v3").group_by("id6").agg(pl.col("v3").top_k(2)).explode("v3").collect()
    keys, measures = {
        "q1": (["id1"], [pl.sum("v1")]),
        "q2": (["id1", "id2"], [pl.sum("v1")]),
        "q3": (["id3"], [pl.sum("v1"), pl.mean("v3")]),
        "q4": (["id4"], [pl.mean("v1", "v2", "v3")]),
        "q5": (["id6"], [pl.sum("v1", "v2", "v3")]),
        "q6": (["id4", "id5"], [pl.median("v3"), pl.std("v3").alias("sd")]),
        "q7": (["id3"], [pl.max("v1") - pl.min("v2")]),
        "q9": (["id2", "id4"], [pl.corr("v1", "v2") ** 2]),
        "q10": (_ALL_KEYS.split(", "), [pl.sum("v3"), pl.len()]),
    }[name]
    return x.group_by(keys).agg(measures).collect()


def _check(ours: pd.DataFrame, connection: Any, polars_rows: int) -> None:
    """The row count, the total of each numeric column, and every row, or of a long answer one in 101."""
    numbers = ours.select_dtypes("number")
    totals = ", ".join(f"sum({name})" for name in numbers)
    count, *sums = connection.sql(f"SELECT count(*), {totals} FROM answer").fetchall()[0]
    assert len(ours) == count == polars_rows
    np.testing.assert_allclose([float(numbers[name].sum()) for name in numbers], sums, rtol=1e-10)
    key = next((name for name in ("id3", "id6") if name in numbers), None)
    if key:
        ours = ours[ours[key] % 101 == 0]
    theirs = connection.sql("FROM answer" + (f" WHERE {key} % 101 = 0" if key else "")).df()
    plain = {name: float if name in numbers else object for name in ours}
    both = (one.astype(plain).sort_values(list(plain), ignore_index=True) for one in (ours, theirs))
    pd.testing.assert_frame_equal(*(one.fillna(-1) for one in both), rtol=1e-10)


def _timed(call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The best time after a first run, and the last answer."""
    seconds, answer = [], None
    for _ in range(1 + repeats):
        answer, started = None, time.perf_counter()
        answer = call()
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:]), answer


def _ratios(
    queries: Mapping[str, str], frames: Mapping[str, pd.DataFrame], repeats: int, profiles: bool
) -> Iterator[float]:
    import duckdb
    import polars as pl

    connection = duckdb.connect()
    for name, frame in frames.items():
        connection.from_df(frame).create(name)
    ours = {name: db.lazy(frame).persist() for name, frame in frames.items()}
    polars = {name: pl.from_pandas(frame) for name, frame in frames.items()}
    for name, query in queries.items():
        own, answer = _timed(functools.partial(db.sql, query, ours), repeats)
        create = functools.partial(connection.execute, f"CREATE OR REPLACE TEMP TABLE answer AS {query}")
        duck, _ = _timed(create, repeats)
        polar, rows = _timed(lambda name=name: len(in_polars(name, polars)), repeats)
        _check(answer, connection, rows)
        ratio = min(duck, polar) / own
        print(f"{name:4} {own * 1e3:9.1f} {duck * 1e3:9.1f} {polar * 1e3:9.1f} {ratio:6.2f}×", flush=True)
        if profiles:
            with ta.profile() as profile:
                db.sql(query, ours)
            print(profile)
        yield ratio


def _tables(rows: int, text: str, *, for_joins: bool) -> dict[str, pd.DataFrame]:
    if not for_joins:
        return {"x": h2o.groupby_table(rows, text=text)}
    return {
        name: table.astype({column: text for column in ("id4", "id5") if column in table})
        for name, table in h2o.join_tables(rows).items()
    }


def compare(
    rows: int, only: Sequence[str] = (), text: str = "category", repeats: int = 2, profiles: bool = False
) -> str:
    print(f"{'ms':4} {'tpuapps':>9} {'DuckDB':>9} {'Polars':>9}  the faster peer over tpuapps")
    ratios: list[float] = []
    for queries in (GROUP_BYS, JOINS):
        if chosen := {name: query for name, query in queries.items() if name in only or not only}:
            ratios += _ratios(chosen, _tables(rows, text, for_joins=queries is JOINS), repeats, profiles)
    mean = statistics.geometric_mean(ratios)
    return f"geometric mean of {len(ratios)} at {rows:,} rows: {mean:.2f}× (goal 1×)"


def cases() -> Iterator[Figure]:
    yield Figure("H2O db-benchmark as SQL", functools.partial(compare, 10**7))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=float, default=1e7)
    parser.add_argument("--only", nargs="+", default=(), choices=[*GROUP_BYS, *JOINS])
    parser.add_argument("--text", default="category", choices=["category", "str"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--backend", default="jax", choices=["auto", "jax", "tensorflow", "numpy"])
    parser.add_argument("--profile", action="store_true")
    given = parser.parse_args()
    ta.configure(backend=given.backend)
    print(compare(int(given.rows), given.only, given.text, given.repeats, given.profile))
