"""`tpuapps bench tpch` and `ssb`, and how they compare answers."""

import json
from decimal import Decimal

import pandas as pd
import pytest

from tpuapps import cli, db
from tpuapps.bench import tpch
from tpuapps.bench.answers import Answer

duckdb = pytest.importorskip("duckdb")
needs_generator = pytest.mark.skipif(tpch.generator() is None, reason="tpchgen-cli is not installed")

RANKING = """
    SELECT * FROM (VALUES
        ('a', 2.50, 1e0), ('b', 1.50, 2e0), ('c', 1.50, 3e0), ('d', 1.50, NULL), ('e', 0.50, 5e0)
    ) AS t (name, price, weight)
    ORDER BY price DESC
    LIMIT 3"""
A, B, C, D, E = (
    (name, Decimal(price), weight)
    for name, price, weight in zip(
        "abcde", ["2.50", *["1.50"] * 3, "0.50"], [1.0, 2.0, 3.0, None, 5.0], strict=True
    )
)


def verify(*rows):
    Answer.of(duckdb.connect(), RANKING).verify(pd.DataFrame(rows, columns=["name", "price", "weight"]))


@pytest.mark.parametrize("rows", [(A, B, C), (A, D, B), (A, (*C[:2], 3 + 1e-12), B)])
def test_any_of_the_tied_rows_is_right(rows):
    verify(*rows)


@pytest.mark.parametrize(
    "rows",
    [
        (A, B),
        (B, A, C),
        (A, B, B),
        (A, B, E),
        (A, B, (*C[:2], 3 + 1e-11)),
        (A, B, (*C[:2], None)),
        (A, B, ("c", 1.5, 3.0)),
        (A, B, ("c", Decimal("1.5"), 3.0)),
    ],
)
def test_any_other_difference_is_wrong(rows):
    with pytest.raises(AssertionError, match="row"):
        verify(*rows)


def report_of(folder, *options):
    code = cli.main(["bench", *options, "--backend=numpy", "--repeats=1", "-o", str(folder)])
    return code, json.loads((folder / "report.json").read_text())


@needs_generator
def test_tpch_makes_its_tables_once_and_reports_each_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", str(tmp_path))
    code, report = report_of(tmp_path, "tpch", "--scale=0.01", "--queries", "6", "13")
    assert (code, report["title"]) == (0, "TPC-H at scale 0.01")
    results = {(one["mode"], one["ours"]["case"]): one for one in report["results"]}
    assert len(results) == 8 and {one["ours"]["check"] for one in results.values()} == {"matches DuckDB"}
    assert results["tpu-v5e", "13"]["text_seconds"] > 0 == results["tpu-v5e", "6"]["text_seconds"]
    assert "geometric mean of 2 right answers" in (tmp_path / "report.md").read_text()

    monkeypatch.setattr(tpch, "generator", lambda: None)
    code, report = report_of(tmp_path, "tpch", "--scale=0.01", "--queries=6", "--memory-limit=8MB")
    assert (code, [one["mode"] for one in report["results"]]) == (0, ["files"])


def test_a_wrong_answer_or_an_error_fails_the_run_and_spares_the_other_queries(tmp_path, monkeypatch):
    run = db.sql

    def spoiled(text, tables):
        if "MFGR#12" in text:
            raise RuntimeError("no luck")
        return run(text.replace("1993", "1994"), tables)

    monkeypatch.setattr(db, "sql", spoiled)
    code, report = report_of(tmp_path, "ssb", "--scale=0.01", "--queries", "1.1", "2.1", "3.1")
    assert (code, [one["ours"]["status"] for one in report["results"]]) == (1, ["wrong", "failed", "ok"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["tpch", "headline"], "no other suite"),
        (["tpch", "--scale=0"], "at least 0.001"),
        (["tpch", "--data=."], "lacks region.parquet"),
        (["tpch", "--data=.", "--scale=1"], "Leave out --scale"),
        (["ssb", "--modes=files"], "in memory"),
        (["ssb", "--scale=0.001", "--queries=5"], "no query '5'"),
        (["headline", "--scale=1"], "for the suites tpch and ssb"),
    ],
)
def test_bad_options_are_explained(options, message, capsys):
    assert cli.main(["bench", *options, "--backend=numpy"]) != 0
    assert message in capsys.readouterr().err
