"""`tpuapps sql` has every reading option, and reads back what it writes."""

import dataclasses
import datetime
import subprocess
import sys
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests import processes
from tests.storage.reading import read
from tpuapps.cli import main
from tpuapps.storage.options import Options

TABLE = pa.table(
    {
        "id": [7, 8, None],
        "text": ["=1+1", 'NA, "é"\nx', "_x0041_\r\x01"],
        "x": [0.1 + 0.2, None, -1e-300],
        "time": [datetime.datetime(2024, 2, 1, 10, 30), None, datetime.datetime(1999, 1, 1)],
        "ok": [True, None, False],
    }
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet.write_table(TABLE, "t.parquet")


@pytest.mark.parametrize(
    "ending", ["csv", "tsv", "json", "jsonl.gz", "csv.zip", "parquet", "arrow", "xlsx", "xlsx.gz"]
)
def test_a_result_reads_back_equal(tmp_path, ending):
    if "xlsx" in ending:
        pytest.importorskip("openpyxl")
    assert main(["sql", "SELECT * FROM t", "t.parquet", "-o", f"out.{ending}"]) == 0
    assert read(tmp_path / f"out.{ending}").to_pydict() == TABLE.to_pydict()


def test_text_in_a_workbook_is_no_formula():
    openpyxl = pytest.importorskip("openpyxl")
    assert (
        main(["sql", 'SELECT text AS "=2+2", 9007199254740993 AS n FROM t', "t.parquet", "-o", "x.xlsx"]) == 0
    )
    sheet = openpyxl.load_workbook("x.xlsx").active
    cells = [(sheet[place].value, sheet[place].data_type) for place in ("A1", "A2", "B2")]
    assert cells == [("=2+2", "s"), ("=1+1", "s"), ("9007199254740993", "s")]


def test_the_command_has_the_options_of_db_file(capsys):
    with pytest.raises(SystemExit):
        main(["sql", "--help"])
    printed = capsys.readouterr().out
    assert all(f"--{one.name.replace('_', '-')} " in printed for one in dataclasses.fields(Options))


def test_an_option_may_be_for_one_table(tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("k,v\nx,1\nTotal,1\n")
    line = ["sql", "SELECT COUNT(*) AS n FROM a, b", "a.csv", "b.csv"]
    assert main(line) == 2 and "--totals" in capsys.readouterr().err
    assert main([*line, "--totals", "keep", "--totals", "b=drop"]) == 0
    assert capsys.readouterr().out == "n\n2\n"


def test_the_output_may_not_be_among_a_globs_files(tmp_path, capsys):
    (tmp_path / "p1.csv").write_text("v\n1\n")
    assert main(["sql", "SELECT v + 1 AS v FROM t", "t=p*.csv", "-o", "p1.csv"]) == 2
    assert "input" in capsys.readouterr().err and (tmp_path / "p1.csv").read_text() == "v\n1\n"


def test_standard_input_may_be_a_pipe_of_any_format():
    command = [
        sys.executable,
        "-m",
        "tpuapps",
        "sql",
        "SELECT SUM(v) AS v FROM t",
        "t=-",
        "--backend",
        "numpy",
    ]
    content = pd.DataFrame({"v": [1, 2]}).to_parquet()
    assert subprocess.run(command, input=content, capture_output=True, cwd=processes.ROOT).stdout == b"v\n3\n"


def test_nested_values_bytes_and_decimals_are_written_exactly(capsys):
    large, pairs = 2**62 + 1, pa.map_(pa.string(), pa.int64())
    columns = {"l": [[large, None], None], "s": [{"a": large}, {"a": None}], "b": [b"a\xff", None]}
    table = pa.table({**columns, "d": [Decimal("0E-8"), None], "m": pa.array([[("k", 1)], None], pairs)})
    parquet.write_table(table, "n.parquet")
    assert main(["sql", "FROM n", "n.parquet", "-o", "out.parquet"]) == 0
    assert parquet.read_table("out.parquet").to_pylist() == table.to_pylist()
    assert len(pd.read_parquet("out.parquet")) == 2
    assert main(["sql", "SELECT l, b, d FROM n", "n.parquet", "-o", "-"]) == 0
    assert capsys.readouterr().out == f'l,b,d\n"[{large},null]",a\\xFF,0.00000000\n,,\n'
    assert main(["sql", "SELECT s FROM n", "n.parquet", "--format", "json"]) == 0
    assert capsys.readouterr().out == '{"s":{"a":%d}}\n{"s":{"a":null}}\n' % large  # noqa: UP031


def test_only_the_last_ending_names_the_format(tmp_path):
    assert main(["sql", "SELECT 1 AS n", "-o", "a.json.txt"]) == 0
    assert (tmp_path / "a.json.txt").read_text() == "n\n1\n"


def test_an_output_that_names_a_folder_is_refused(tmp_path, capsys):
    assert main(["sql", "SELECT * FROM t", "t.parquet", "-o", "missing/"]) != 0
    assert "names a folder" in capsys.readouterr().err
    assert not (tmp_path / "missing").exists()
