"""A many-to-many join followed by a sum, and a group-by."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from tpuapps import db
from tpuapps.bench.harness import Case, Peer, Reference
from tpuapps.bench.jobs import gpu_peers, portion
from tpuapps.bench.limits import MinimumWork
from tpuapps.core.optional import require

QUERY = "SELECT g, h, SUM(v * w) AS total FROM a JOIN b USING (k) GROUP BY g, h"
KEYS = 1024
# pandas, Polars and cuDF build the joined rows, so they take a few groups at a time, in about a gigabyte.
_PAIRS_AT_ONCE = 1 << 24


def join_tables(rows: int, groups: int, floats: bool = False) -> dict[str, pd.DataFrame]:
    """Values are integers from 0 to 255, as in TCUDB's matrix query, or normal floats."""
    random = np.random.default_rng(0)

    def table(group: str, value: str) -> pd.DataFrame:
        values = random.normal(size=rows) if floats else random.integers(256, size=rows)
        return pd.DataFrame(
            {"k": random.integers(KEYS, size=rows), group: random.integers(groups, size=rows), value: values}
        )

    return {"a": table("g", "v"), "b": table("h", "w")}


def keyed_values(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    keys, integers = random.integers(KEYS, size=rows), random.integers(1000, size=rows)
    return pd.DataFrame({"key": keys, "float64": random.random(rows), "int64": integers})


def connect_duckdb() -> Any:
    connection = require("duckdb", "This benchmark").connect()
    # In a notebook without ipywidgets the bar is off already, and DuckDB refuses to set it at all.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
        connection.execute("SET enable_progress_bar = false")
    return connection


def with_duckdb(query: str, tables: Mapping[str, pd.DataFrame]) -> Callable[[], pd.DataFrame]:
    connection = connect_duckdb()
    for name, table in tables.items():
        connection.register(name, table)
    return lambda: connection.execute(query).df()


def same_totals(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    ours, theirs = (frame.sort_values(["g", "h"]).to_numpy(float) for frame in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)


def _by_sparse_product(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    def product(v: Any, w: Any) -> np.ndarray:
        left = sparse.coo_array((v, (a["g"], a["k"])), (a["g"].max() + 1, KEYS))
        right = sparse.coo_array((w, (b["k"], b["h"])), (KEYS, b["h"].max() + 1))
        return left.toarray() @ right.toarray()

    g, h = np.nonzero(product(np.ones(len(a)), np.ones(len(b))))
    totals = product(a["v"].to_numpy(float), b["w"].to_numpy(float))  # exact for integer sums below 2⁵³
    return pd.DataFrame({"g": g, "h": h, "total": totals[g, h]})


def join(tables: Mapping[str, pd.DataFrame], share: float = 1.0) -> Case:
    """A share is the rows of the first few groups of `a`."""
    whole, b = tables["a"], tables["b"]
    groups = portion(int(whole["g"].max()) + 1, share)
    a = whole if share == 1 else whole[whole["g"] < groups]
    width = max(groups * _PAIRS_AT_ONCE * KEYS // (len(a) * len(b)), 1)
    starts = range(0, groups, width)

    def with_frames(library: Any, left: Any, right: Any) -> Any:
        totals = []
        for start in starts:
            pairs = left[(left["g"] >= start) & (left["g"] < start + width)].merge(right, on="k")
            pairs["total"] = pairs["v"] * pairs["w"]
            totals.append(pairs.groupby(["g", "h"]).agg({"total": "sum"}).reset_index())
        return library.concat(totals, ignore_index=True)

    def with_polars() -> Callable[[], pd.DataFrame]:
        import polars as pl

        left, right = pl.from_pandas(a).lazy(), pl.from_pandas(b).lazy()
        parts = (left.filter(pl.col("g").is_between(start, start + width - 1)) for start in starts)
        total = (pl.col("v") * pl.col("w")).sum()
        queries = [part.join(right, on="k").group_by("g", "h").agg(total=total) for part in parts]
        return lambda: pl.concat([query.collect() for query in queries]).to_pandas()

    peers = [
        Peer("DuckDB", functools.partial(with_duckdb, QUERY, {"a": a, "b": b}), ("duckdb",), is_slow=True),
        Peer("Polars", with_polars, ("polars",), is_slow=True),
        Peer("pandas", lambda: functools.partial(with_frames, pd, a, b), is_slow=True),
        gpu_peers.cudf(
            lambda cudf: with_frames(cudf, cudf.from_pandas(a), cudf.from_pandas(b)), is_slow=True
        ),
    ]
    # Six columns are read and three written, and groups × keys is multiplied by keys × groups.
    cells = groups * (int(b["h"].max()) + 1)
    itemsize = 8 if a["v"].dtype.kind == "f" else 4
    return Case(
        f"Join and sum, {len(a):,} × {len(b):,} rows, {cells:,} groups",
        lambda: db.sql(QUERY, {"a": a, "b": b}),
        peers,
        same_totals,
        work=MinimumWork(24 * (len(a) + len(b) + cells), cells * KEYS, itemsize, is_matrix_product=True),
        reference=Reference("SciPy and NumPy", lambda ours: same_totals(ours, _by_sparse_product(a, b))),
        share=len(a) / len(whole),
    )


def group_sum(whole: pd.DataFrame, column: str, share: float = 1.0) -> Case:
    table = whole if share == 1 else whole[: portion(len(whole), share)]
    query = f"SELECT key, SUM({column}) AS {column} FROM t GROUP BY key ORDER BY key"

    def check(ours: pd.Series, theirs: Any) -> None:
        theirs = theirs if theirs.ndim == 1 else theirs.set_index("key")[column]
        np.testing.assert_array_equal(ours.index, theirs.index)
        np.testing.assert_allclose(ours, theirs, rtol=1e-11)

    def with_pandas() -> pd.Series:
        return table.groupby("key")[column].sum()

    def with_cudf(cudf: Any) -> Any:
        return cudf.from_pandas(table[["key", column]]).groupby("key", sort=True)[column].sum()

    peers = [
        Peer("pandas", lambda: with_pandas),
        Peer("DuckDB", functools.partial(with_duckdb, query, {"t": table}), ("duckdb",)),
        gpu_peers.cudf(with_cudf),
    ]
    return Case(
        f"Group-by sum of {column}, {len(table):,} rows, {KEYS:,} groups",
        lambda: db.groupby(table, "key")[column].sum(),
        peers,
        check,
        work=MinimumWork(nbytes=16 * len(table)),  # each key and each value is read once
        reference=Reference("pandas", lambda ours: check(ours, with_pandas())),
        share=len(table) / len(whole),
    )
