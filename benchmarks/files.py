"""Reading Parquet and clean CSV into Arrow, beside pyarrow's own readers."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks._files import new_path
from tpuapps.bench.harness import Case, Peer
from tpuapps.storage.tables import open_table

ROWS = 2_000_000
GOAL = 1 / 1.2


def numbers(random: np.random.Generator) -> pa.Table:
    counts, prices = random.integers(0, 1000, ROWS), random.integers(1, 10**6, ROWS) / 100
    return pa.table({"id": np.arange(ROWS), "count": counts, "price": prices, "x": random.normal(size=ROWS)})


def orders(random: np.random.Generator) -> pa.Table:
    days = pa.array(random.integers(18_000, 20_000, ROWS, np.int32)).cast(pa.date32())
    cities = pa.array(["Oslo", "Lima", "Washington, DC", "São Paulo"]).take(random.integers(0, 4, ROWS))
    users = pa.array([f"user{number}" for number in range(10**5)]).take(random.integers(0, 10**5, ROWS))
    return pa.table([*numbers(random).columns[:3], days, cities, users], [*"abc", "day", "city", "user"])


@functools.cache
def written(make: object, format: str) -> Path:
    path, table = new_path(f".{format}"), make(np.random.default_rng(0))
    if format == "csv":
        csv.write_csv(table, path)
    else:
        parquet.write_table(table, path, row_group_size=1 << 18)
    return path


def check(ours: pa.Table, theirs: pa.Table) -> None:
    assert ours.equals(theirs)


def cases() -> Iterator[Case]:
    for format, read in {"parquet": parquet.read_table, "csv": csv.read_csv}.items():
        for make in (numbers, orders):
            path = functools.partial(written, make, format)
            yield Case(
                f"Read {ROWS // 10**6}M rows of {make.__name__}, {format}",
                lambda path=path: open_table(path()).table(),
                [Peer("pyarrow", lambda read=read, path=path: functools.partial(read, path()), goal=GOAL)],
                check,
            )
