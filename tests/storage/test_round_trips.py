"""What pandas, Polars, DuckDB and the csv module write reads back equal, and damage gives a clear error."""

import csv
import datetime
import io
import random
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from tests.storage.reading import outcome, read, saved
from tpuapps.storage.tables import open_table

duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")

PIECES = ["a", "é", "東", "NA", "007", "1.5", ",", ";", "|", "\t", "\n", "\r\n", '"', "'", "\\", " ", "#"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
VALUES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9),
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([1.234, 0.5]),
    pa.bool_(): st.booleans(),
    pa.date32(): st.dates(datetime.date(1000, 1, 1)),
    pa.timestamp("us"): st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)),
    pa.string(): TEXTS,
}


@st.composite
def tables(draw):
    """Text shows no types. So no row is empty, and each column of text has a word that can only be text."""
    count = draw(st.integers(1, 8))
    columns = {"id": pa.array(range(10, 10 + count))}
    for name in "abc"[: draw(st.integers(1, 3))]:
        type = draw(st.sampled_from([*VALUES, pa.string(), pa.string()]))
        values = draw(st.lists(st.none() | VALUES[type], min_size=count, max_size=count))
        sure = TEXTS.map("x".__add__) if type == pa.string() else VALUES[type]
        values[draw(st.integers(0, count - 1))] = draw(sure)
        columns[name] = pa.array(values, type)
    return pa.table({name: columns[name] for name in draw(st.permutations(list(columns)))})


def by_csv(table, path, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([table.column_names, *map(dict.values, table.to_pylist())])


def by_duckdb(table, path, options):
    with duckdb.cursor() as connection:
        connection.register("t", table)
        connection.execute(f"COPY t TO '{path}' ({options})")


def in_pandas(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


WRITERS = {
    "csv": by_csv,
    "csv, all quoted": lambda table, path: by_csv(table, path, quoting=csv.QUOTE_ALL),
    "csv, tabs": lambda table, path: by_csv(table, path, dialect="excel-tab"),
    "pandas": lambda table, path: in_pandas(table).to_csv(path, index=False),
    "pandas, semicolons": lambda table, path: in_pandas(table).to_csv(
        path, index=False, sep=";", decimal=","
    ),
    "pandas, Parquet": lambda table, path: in_pandas(table).to_parquet(path),
    "Polars": lambda table, path: polars.from_arrow(table).write_csv(path),
    "Polars, JSON": lambda table, path: polars.from_arrow(table).write_ndjson(path),
    "Polars, Arrow": lambda table, path: polars.from_arrow(table).write_ipc(path),
    "Polars, Parquet": lambda table, path: polars.from_arrow(table).write_parquet(path, row_group_size=3),
    "DuckDB": lambda table, path: by_duckdb(table, path, "FORMAT csv"),
    "DuckDB, bars": lambda table, path: by_duckdb(table, path, "FORMAT csv, DELIMITER '|'"),
    "DuckDB, JSON": lambda table, path: by_duckdb(table, path, "FORMAT json"),
    "DuckDB, Parquet": lambda table, path: by_duckdb(table, path, "FORMAT parquet"),
}


@pytest.mark.parametrize("writer", WRITERS)
@settings(
    max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(tables(), st.sampled_from([16, 64, 256]))
def test_a_written_table_reads_back_equal(tmp_path, writer, table, chunk):
    WRITERS[writer](table, path := tmp_path / "t")
    try:
        found = read(path, chunk=chunk)
    except ValueError as error:
        # These two have a second meaning, and the reader asks.
        assert "--units" in str(error) or "--quote" in str(error)
        found = read(path, chunk=chunk, units="keep", quote='"')
    assert found.column_names == table.column_names
    for ours, written in zip(found.columns, table.columns, strict=True):
        assert ("string" in str(ours.type)) == (written.type == pa.string())
        assert ours.cast(written.type).to_pylist() == written.to_pylist()


SAMPLE = pa.table({"id": [1, 2, None], "name": ['a "b", c', "é\nx", None], "x": [1.5, None, -2e3]})
TOKENS = [
    *PIECES,
    "\r",
    "\0",
    "1",
    "-",
    "1.234",
    "1/2/2024",
    "2024-01-02",
    "Total",
    "```",
    "sep=",
    "{",
    "}",
    "[",
    "null",
]


def sample_bytes(format):
    file = io.BytesIO()
    if format == "xlsx":
        pytest.importorskip("openpyxl")
        SAMPLE.to_pandas().to_excel(file, index=False)
    elif format in ("Parquet", "Arrow"):
        (parquet.write_table if format == "Parquet" else feather.write_feather)(SAMPLE, file)
    elif format == "JSON":
        SAMPLE.to_pandas().to_json(file, orient="records", lines=True)
    else:
        SAMPLE.to_pandas().to_csv(file, index=False, sep=format)
    return file.getvalue()


@pytest.mark.parametrize("format", [",", ";", "\t", "JSON", "Parquet", "Arrow", "xlsx"])
def test_a_damaged_file_gives_one_table_or_a_clear_error(tmp_path, format, rounds=150, seed=0):
    chance, sample, is_text = random.Random(seed), sample_bytes(format), len(format) == 1 or format == "JSON"
    for _ in range(rounds):
        content = bytearray(sample)
        for _ in range(chance.randint(1, 5)):
            at = chance.randrange(len(content) + 1)
            if is_text:
                content[at : at + chance.choice([0, 0, 1, 9])] = chance.choice(TOKENS).encode()
            else:
                content[at : at + 1] = chance.randbytes(1)
        path = saved(tmp_path / "t", content)
        for found in map(outcome, [partial(read, path, chunk=16), open_table(path, like_pandas=True).frame]):
            if isinstance(found, str):
                assert found.startswith(f"cannot read {path}"), found
            elif is_text:
                assert len(found) <= len(content.splitlines()), content
