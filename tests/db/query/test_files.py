"""Queries on files, read whole or in parts, and the `tpuapps sql` command."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import assert_same_frame, assert_same_rows, in_duckdb
from tpuapps import db
from tpuapps.cli import main
from tpuapps.db.columns.sources import File
from tpuapps.storage import files as table_files
from tpuapps.storage import text
from tpuapps.storage.csv import chunks

parquet = pytest.importorskip("pyarrow.parquet")
ROWS = 3000
NAMES = pd.DataFrame({"k": [0, 1, 1, 2], "name": ["a", "b", "c", "a"], "w": [1, 2, 3, 4]})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    random, row = np.random.default_rng(0), np.arange(ROWS)
    frame = pd.DataFrame(
        {
            "id": row,
            "k": random.integers(0, 4, ROWS),
            "late_null": pd.array(np.where(row > 2900, None, row % 7), "Int64"),
            "late_text": np.where(row == 2800, "x", (row % 5).astype(str)),
            "late_start": pd.Series(np.where(row < 1500, None, random.choice(["p", "q"], ROWS)).tolist()),
            "v": random.integers(0, 100, ROWS) / 4,
        }
    )
    for name in ("t.csv", "t.csv.gz"):
        frame.to_csv(folder / name, index=False)
    table = pytest.importorskip("pyarrow").Table.from_pandas(frame).replace_schema_metadata()
    parquet.write_table(table, folder / "t.parquet", row_group_size=500)
    (folder / "parts").mkdir()
    for start in (0, 1500):
        frame[start : start + 1500].set_index("id").assign(id=row[:1500]).rename_axis("row").to_parquet(
            folder / "parts" / f"{start}.parquet"
        )
    return folder


@pytest.fixture
def in_parts(monkeypatch):
    monkeypatch.setattr(table_files, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    with ta.config(backend="numpy", memory_limit="100kB"):
        yield


def read(path):
    if path.is_dir():  # pandas cannot read a folder whose first file has a column of None
        return pd.read_parquet(path, schema=parquet.read_schema(max(path.iterdir())))
    return pd.read_csv(path) if ".csv" in path.name else pd.read_parquet(path)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("typed", [0, 1, 2])
def test_any_file_may_hold_a_column_of_nothing_but_none(tmp_path, request, is_streamed, typed):
    if is_streamed:
        request.getfixturevalue("in_parts")
    full = pd.DataFrame({"k": np.arange(900) % 3, "n": 1, "x": 0.5, "flag": True, "text": "a"})
    full = full.assign(day=pd.Timestamp("2020-01-01"), items=[[1, 2]] * 900, pair=[{"a": 1, "b": 2}] * 900)
    for number in range(3):
        frame = full if number == typed else full.assign(**dict.fromkeys(full.columns[1:]))
        frame.assign(last=number).to_parquet(tmp_path / f"{number}.parquet")
    expected = pd.read_parquet(tmp_path, schema=parquet.read_schema(tmp_path / f"{typed}.parquet"))
    pd.testing.assert_frame_equal(db.lazy(tmp_path).collect(), expected)
    for chain in (lambda t: t.groupby("k")[["n", "x"]].sum(), lambda t: t.query("n > 0 and last < 3")[["n"]]):
        pd.testing.assert_frame_equal(chain(db.lazy(tmp_path)).collect(), chain(expected))
    counts = db.sql("SELECT COUNT(*), COUNT(text), SUM(n) FROM t", t=tmp_path)
    assert counts.to_numpy().tolist() == [[2700, 900, 900]]


def test_row_groups_are_skipped_by_their_own_columns_statistics(tmp_path, in_parts):
    frame = pd.DataFrame({"pair": [{"a": 1, "b": 2}] * 9, "high": 100, "low": 0})
    frame.to_parquet(tmp_path / "0.parquet")
    frame.assign(pair=None).to_parquet(tmp_path / "1.parquet")
    assert db.sql("SELECT COUNT(*) FROM t WHERE high > 50", t=tmp_path).iloc[0, 0] == 18


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("untyped", [0, 1])
@pytest.mark.parametrize("columns", [["level"], ["level", "n"]])
def test_an_untyped_column_takes_pandas_dtype_too(tmp_path, request, is_streamed, untyped, columns):
    if is_streamed:
        request.getfixturevalue("in_parts")
    levels = pd.Categorical(["hi", "lo"], ["lo", "hi"], ordered=True)
    typed = pd.DataFrame({"level": levels, "n": pd.array([2**60 + 1, 2**60 + 3], "Int64")})
    typed = typed[columns]
    typed.to_parquet(tmp_path / f"{1 - untyped}.parquet")
    typed.assign(**dict.fromkeys(columns)).to_parquet(tmp_path / f"{untyped}.parquet")
    expected = typed.reindex([0, 1, 2, 3] if untyped else [2, 3, 0, 1]).reset_index(drop=True)
    for chain in (lambda t: t.sort_values("level", kind="stable"), lambda t: t[t["level"] > "lo"]):
        assert_same_frame(chain(db.lazy(tmp_path)).collect(), chain(expected), check_exact=True)


def test_an_ordered_categorical_is_filtered_and_sorted_in_its_own_order(tmp_path, in_parts):
    levels = ["low", "medium", "high"]
    frame = pd.DataFrame({"level": pd.Categorical(np.repeat([None, *levels], 2048), levels, ordered=True)})
    frame.to_parquet(path := tmp_path / "t.parquet", row_group_size=2048)
    for chain in (
        lambda t: t[t["level"] > "low"],
        lambda t: t[t["level"] <= "high"],
        lambda t: t[t["level"] == "high"],
        lambda t: t.sort_values("level", kind="stable"),
    ):
        assert_same_frame(chain(db.lazy(path)).collect(), chain(frame))


def test_a_damaged_file_of_a_streamed_folder_is_named(tmp_path, in_parts):
    NAMES.to_parquet(tmp_path / "0.parquet")
    (tmp_path / "1.parquet").touch()
    with pytest.raises(ValueError, match=r"1\.parquet is damaged"):
        db.lazy(tmp_path).collect()


def test_a_required_column_may_be_untyped_in_a_later_file(tmp_path, in_parts):
    arrow = pytest.importorskip("pyarrow")
    required = arrow.schema([arrow.field("v", "int64", nullable=False)])
    parquet.write_table(arrow.table({"v": [1, 2]}, required), tmp_path / "0.parquet")
    parquet.write_table(arrow.table({"v": [None]}), tmp_path / "1.parquet")
    assert db.sql("SELECT COUNT(*), SUM(v) FROM t", t=tmp_path).to_numpy().tolist() == [[3, 3]]


def test_subfolders_may_hold_untyped_columns_but_not_other_types(tmp_path):
    (tmp_path / "README.txt").write_text("One folder for each day.")

    def save(day, value):
        (tmp_path / f"day={day}").mkdir()
        pd.DataFrame({"v": [value]}).to_parquet(tmp_path / f"day={day}" / "0.parquet")

    save(0, None)
    save(1, "a")
    rows = db.lazy(tmp_path, ignore_prefixes=["README"]).collect()
    assert rows.dropna().to_dict("list") == {"v": ["a"], "day": [1]} and len(rows) == 2
    save(2, [1, 2])
    with pytest.raises(ValueError, match=r"cannot read .* with one schema"):
        db.lazy(tmp_path, ignore_prefixes=["README"])


CHAINS = {
    "all": lambda t: t,
    "filter": lambda t: t.query("id >= 700 and id < 1300 and v > 20")[["late_null", "v"]],
    "nothing": lambda t: t.query("id < 0")[["v"]],
    "groups": lambda t: t.groupby(["late_start", "late_text"], dropna=False).late_null.agg(
        ["sum", "mean", "max"]
    ),
    "first appearance": lambda t: t.groupby(["late_null", "k"], sort=False).size(),
    "median": lambda t: t.groupby("k").v.median(),
    "join": lambda t: (
        t.merge(NAMES, on="k", how="left").assign(x=lambda t: t.v * t.w).groupby(["k", "name"]).x.sum()
    ),
    "joined rows": lambda t: t.merge(NAMES, on="k", how="left")[["id", "w"]].head(1200),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("file", ["t.csv", "t.parquet", "parts"])
def test_parts_give_what_pandas_gives_for_the_whole_file(files, in_parts, file, name):
    result, expected = CHAINS[name](db.lazy(files / file)).collect(), CHAINS[name](read(files / file))
    assert_same_frame(result, expected)


@pytest.mark.filterwarnings("ignore:.*is read as text")
@pytest.mark.parametrize("file", ["t.csv", "t.csv.gz", "t.parquet"])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT COUNT(*) FROM t",
        """SELECT name, late_text, SUM(late_null * w), MIN(late_start) FROM names JOIN t USING (k)
           GROUP BY ALL""",
        "SELECT k, median(v), COUNT(DISTINCT late_null) FROM t WHERE id BETWEEN 900 AND 2950 GROUP BY k",
        "SELECT a.id, b.late_start FROM t a JOIN t b ON a.id = b.id + 1 WHERE a.v > 24",
    ],
)
def test_sql_on_parts(files, in_parts, file, query):
    _, expected = in_duckdb(query, {"t": read(files / file), "names": NAMES})
    assert_same_rows(db.sql(query, t=files / file, names=NAMES), expected, ordered=False)


def test_only_the_needed_columns_and_row_groups_are_read(files, in_parts, monkeypatch):
    requests = []
    original = parquet.ParquetFile.iter_batches

    def recording(file, *arguments, **options):
        requests.append((options["row_groups"], options["columns"]))
        return original(file, *arguments, **options)

    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", recording)
    result = db.sql("SELECT SUM(k) FROM t WHERE id >= 1000 AND 2000 > id", t=files / "t.parquet")
    assert result.iloc[0, 0] == read(files / "t.parquet").k[1000:2000].sum()
    assert sorted(group for groups, _ in requests for group in groups) == [2, 3]
    assert all(columns == ["id", "k"] for _, columns in requests)


def test_memory_follows_the_limit_and_not_the_file(tmp_path):
    rows = np.arange(600_000)
    pd.DataFrame({"k": rows % 10, "v": rows}).to_csv(tmp_path / "large.csv", index=False)
    query = db.lazy(tmp_path / "large.csv").groupby("k").v.sum()
    tracemalloc.start()
    with ta.config(backend="numpy", memory_limit="2MB"):
        result = query.collect()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.tolist() == rows.reshape(-1, 10).sum(axis=0).tolist() and peak < 4e6


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet"])
def test_what_is_read_from_its_start_is_still_held_in_parts(tmp_path, in_parts, name):
    frame, path = pd.DataFrame({"k": np.arange(30_000) % 10, "v": np.arange(30_000)}), tmp_path / name
    (frame.to_csv if "csv" in name else frame.to_parquet)(path, index=False)
    result = db.sql("SELECT SUM(v) AS v FROM t GROUP BY k ORDER BY k", t=path)
    assert result.v.tolist() == frame.groupby("k").v.sum().tolist()
    assert max(part.rows for part in File.of("t", db.file(path)).split(["k", "v"], (), 1000)) == 1000


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales.csv").write_text(
        "Sales\n\nitem;n;day\ntea;2;01/02/2024\njam;;03/02/2024\ntea;5;04/02/2024\n"
    )
    pd.DataFrame({"item": ["tea", "jam"], "price": [1.5, 4.0]}).to_parquet(tmp_path / "items.parquet")

    def run(*arguments):
        status = main(["sql", *arguments])
        return status, *capsys.readouterr()

    return run


QUERY = (
    "SELECT item, SUM(n) AS n, SUM(n * price) AS total FROM sales JOIN p USING (item) GROUP BY 1 ORDER BY 1"
)
TABLES = ("--dayfirst", "sales=yes", "sales.csv", "p=items.parquet")


def test_the_command_prints_csv(command):
    assert command(QUERY, *TABLES) == (0, "item,n,total\njam,,\ntea,7,10.5\n", "")
    query = "SELECT month(day) AS m FROM sales WHERE item = ? AND n > ?"
    assert command(query, *TABLES, "--param", "tea", "--param", "2", "--format", "json")[1] == '{"m":2}\n'
    assert "db.join_aggregate" in command(QUERY, *TABLES, "--explain", "--strategy", "matmul")[1]


def test_json_keeps_every_digit(command, tmp_path):
    query = (
        "SELECT * FROM (VALUES (1.2345678e-12::double, 'é'), (0.30000000000000004, NULL), (NULL, '')) t(x, s)"
    )
    expected = '{"x":1.2345678e-12,"s":"é"}\n{"x":0.30000000000000004,"s":null}\n{"x":null,"s":""}\n'
    assert command(query, "--format", "json") == (0, expected, "")
    assert command(query, "-o", "out.json.gz") == (0, "", "")
    assert gzip.decompress((tmp_path / "out.json.gz").read_bytes()).decode() == expected


@pytest.mark.parametrize("output", ["out.parquet", "out.csv.gz"])
def test_the_command_writes_files(command, tmp_path, output):
    (tmp_path / "query.sql").write_text(QUERY)
    assert command("@query.sql", *TABLES, "-o", output) == (0, "", "")
    assert read(tmp_path / output).total.tolist()[1] == 10.5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((QUERY, *TABLES[2:]), "01/02/2024 in column 'day' is ambiguous"),
        (("SELECT * FROM t", "t=absent.csv"), "absent.csv: there is no such file"),
        (("SELECT cost FROM items", "items.parquet"), "no column 'cost'"),
        (("SELECT 1", "sales.csv", "--sep", "sale=;"), "names the table 'sale'"),
        (("SELECT 1", "sales.csv", "-o", "sales.csv"), "one of the inputs"),
        (("SELECT 1", "sales.csv", "sales=items.parquet"), "two tables"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(command, arguments, words):
    status, output, error = command(*arguments)
    assert (status, output, error.count("\n")) == (2, "", 1) and words in error


def written(path, header, rows):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


@pytest.mark.parametrize("ending", [".csv", ".csv.gz"])
def test_leading_zeros_are_found_in_any_part(tmp_path, in_parts, ending):
    codes = [str(row) for row in range(ROWS)] + ["007"]
    frame = pd.DataFrame({"zip": "00420", "note": "a,01", "code": codes, "n": 10})
    frame.to_csv(tmp_path / f"t{ending}", index=False)
    result = db.sql("SELECT * FROM t", t=tmp_path / f"t{ending}")
    assert result.to_dict("list") == frame.to_dict("list")


def test_cuts_inside_quoted_line_breaks_lose_nothing(tmp_path, in_parts):
    frame = pd.DataFrame({"k": np.arange(ROWS) % 3, "note": "1,2,3\n" * 9, "v": np.arange(ROWS)})
    frame.to_csv(tmp_path / "t.csv", index=False)
    result = db.lazy(tmp_path / "t.csv").groupby("k").v.sum().collect()
    pd.testing.assert_series_equal(result, frame.groupby("k").v.sum())


def test_an_error_after_a_cut_has_its_line_number(tmp_path, in_parts):
    path = written(tmp_path / "t.csv", "a,b", ["1,2"] * 2900 + ["1,2,3"] + ["1,2"] * 99)
    with pytest.raises(ValueError, match="line 2902 has 3 fields"):
        db.sql("SELECT SUM(a) FROM t", t=path)


def test_a_column_that_is_text_only_later_takes_text_functions(tmp_path, in_parts):
    rows = [f"{row},," for row in range(ROWS)] + ["1,x,y"]
    query = "SELECT COUNT(*) FILTER (b LIKE 'x%') FROM t"
    assert db.sql(query, t=written(tmp_path / "t.csv", "a,b,c", rows)).iloc[0, 0] == 1
    with pytest.raises(TypeError, match="like cannot take"):
        db.sql("SELECT COUNT(*) FILTER (a LIKE 'x%') FROM t", t=tmp_path / "t.csv")


def test_long_parts_find_rare_nulls_and_groups_that_sum_to_zero(tmp_path, backend):
    rows = np.arange(2 << 18)
    frame = pd.DataFrame({"k": rows % 97, "v": rows / 8, "n": rows % 5})
    frame.loc[12_345, "v"] = np.nan
    frame.loc[[7, 300_001], ["k", "v", "n"]] = [[100, 0.0, 0], [101, np.nan, 0]]
    # Arrow would store NaN as null, and such columns are not read in place.
    table = pytest.importorskip("pyarrow").table({name: frame[name].to_numpy() for name in frame})
    parquet.write_table(table, tmp_path / "t.parquet", row_group_size=1 << 18)
    result = db.lazy(tmp_path / "t.parquet").groupby("k")[["v", "n"]].sum().collect()
    pd.testing.assert_frame_equal(result, frame.groupby("k").sum(), check_exact=True)
    query = "SELECT k, SUM(v), SUM(n) FROM t GROUP BY k"
    assert_same_rows(
        db.sql(query, t=tmp_path / "t.parquet"), in_duckdb(query, {"t": table})[1], ordered=False
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t,
        lambda t: t.assign(k=t.index // 700 - 3, j=t.j > 0),
        lambda t: t.assign(k=t.k * 2, v=t.v.astype("float32"), n=t.n.astype("int8")),
        lambda t: t.assign(n=t.n + 2**53),
        lambda t: t.assign(v=t.v.mask(t.index == 2000), k=t.k.mask(t.index == 900, 10**12)),
        lambda t: t.assign(n=t.n + 2**61),
        lambda t: t.assign(n=t.n.astype("Int64").mask(t.n == 1)),
    ],
    ids=["plain", "moving keys", "gaps", "large sums", "late obstacles", "sums past 64 bits", "nulls"],
)
def test_running_totals_of_parts(tmp_path, in_parts, change):
    row = np.arange(ROWS)
    frame = change(pd.DataFrame({"k": row % 7, "j": row % 3 - 1, "v": row % 5 / 4 - 0.5, "n": row % 2}))
    frame.to_parquet(path := tmp_path / "t.parquet", row_group_size=256)
    with ta.config(memory_limit="20kB"):
        for chain in (
            lambda t: t.groupby("k")[["n", "v"]].sum(),
            lambda t: (
                t.query("v != 0").groupby(["k", "j"]).agg(a=("v", "mean"), b=("n", "count"), c=("n", "sum"))
            ),
        ):
            pd.testing.assert_frame_equal(chain(db.lazy(path)).collect(), chain(frame))
        query = "SELECT k, j, COUNT(*), AVG(v * 2), SUM(n)::TEXT FROM t GROUP BY ALL"
        assert_same_rows(db.sql(query, t=path), in_duckdb(query, {"t": frame})[1], ordered=False)


def test_a_long_group_of_a_part_does_not_drift(tmp_path, backend):
    frame = pd.DataFrame({"k": 0, "v": np.full(2 << 18, 0.1)})
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=1 << 18)
    with ta.config(memory_limit="64MB"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_files, "SMALL_FILE_BYTES", 0)
        result = db.lazy(tmp_path / "t.parquet").groupby("k").v.sum().collect()
    assert result[0] == pytest.approx(0.1 * len(frame), rel=3e-13)


@pytest.mark.parametrize("ending", [".csv", ".csv.gz"])
@pytest.mark.parametrize("closing", ["```", "```\n", "```\nSome words, 1\n" + "more, 2\n" * 900, ""], ids=len)
def test_parts_end_at_a_closing_fence(tmp_path, in_parts, ending, closing):
    frame = pd.DataFrame({"n": np.arange(ROWS), "note": "a"})
    frame.loc[[1000, 2000] if closing else [], "note"] = "b ``` c"
    content = f"```csv\n{frame.to_csv(index=False)}{closing}".encode()
    (path := tmp_path / f"t{ending}").write_bytes(content if ending == ".csv" else gzip.compress(content))
    for result in (db.lazy(path).collect(), db.sql("SELECT * FROM t", t=path)):
        pd.testing.assert_frame_equal(result, frame)


@pytest.mark.parametrize(
    "amounts", [['"1,234.5"', "7"] * 4, ["-"] * 1500 + ["2.5"] * 1500], ids=["few", "blank"]
)
def test_parts_without_values_do_not_change_a_type(tmp_path, in_parts, amounts):
    path = written(tmp_path / "t.csv", "k,amount", [f"1,{amount}" for amount in amounts])
    expected = [float(text.strip('"').replace(",", "").replace("-", "nan")) for text in amounts]
    pd.testing.assert_series_equal(
        db.sql("SELECT amount FROM t", t=path).amount, pd.Series(expected, name="amount")
    )


def test_placeholders_stay_in_a_column_that_is_text_later(tmp_path, in_parts):
    path = written(tmp_path / "t.csv", "k,grade", ["1,-"] * 2900 + ["1,x"] * 100)
    assert db.sql("SELECT grade FROM t", t=path).grade.tolist() == ["-"] * 2900 + ["x"] * 100


def test_a_sparse_text_column_is_text_in_every_partition(tmp_path, in_parts):
    path = written(tmp_path / "t.csv", "k,note", ["1,", "1,abc"] + ["1,"] * ROWS)
    assert db.sql("SELECT COUNT(*) FROM t WHERE note = 'abc'", t=path).iloc[0, 0] == 1
    lengths = db.lazy(path).assign(size=lambda t: t.note.str.len()).groupby("k")["size"].sum()
    assert lengths.collect().tolist() == [3]
    with pytest.raises(ValueError, match="cannot read the text 'abc'"):
        db.sql("SELECT COUNT(*) FROM t WHERE k = 'abc'", t=path)


@pytest.mark.parametrize(
    "cells", [["none"] * ROWS, [""] * 2900 + ["true"], ["true"] + ["-"] * ROWS], ids=["only", "late", "early"]
)
def test_parts_of_placeholders_read_as_the_whole_file_does(tmp_path, in_parts, cells):
    path = written(tmp_path / "t.csv", "k,flag", [f"1,{cell}" for cell in cells])
    expected = [{"true": True, "none": "none"}.get(cell) for cell in cells]
    assert db.sql("SELECT * FROM t", t=path).to_dict("list")["flag"] == expected


def test_names_with_leading_zeros_do_not_make_a_column_text(command, tmp_path, in_parts):
    written(tmp_path / "t.csv", "title\nk,01", ["1,2"] * ROWS)
    assert command('SELECT SUM("01") AS n FROM t', "--header", "2", "t.csv") == (0, f"n\n{2 * ROWS}\n", "")
