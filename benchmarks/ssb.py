"""The Star Schema Benchmark at scale 1, against DuckDB and pandas on the same DataFrames."""

import functools
from collections.abc import Iterator

import pandas as pd

from tpuapps import db
from tpuapps.bench import ssb
from tpuapps.bench.harness import Case, Peer
from tpuapps.bench.jobs.tables import with_duckdb
from tpuapps.bench.limits import MinimumWork

tables = functools.cache(ssb.generate)
# Without an index, every query must read at least one whole column of the six million lines.
LEAST_WORK = MinimumWork(nbytes=8 * 6_000_000)


def check(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, check_exact=True)


def cases() -> Iterator[Case]:
    for name, query in ssb.QUERIES.items():
        peers = [
            Peer("DuckDB", lambda query=query: with_duckdb(query.sql, tables()), ("duckdb",)),
            Peer("pandas", lambda query=query: functools.partial(query.in_pandas, tables())),
        ]
        yield Case(
            f"SSB Q{name}", lambda query=query: db.sql(query.sql, tables()), peers, check, work=LEAST_WORK
        )
