"""Parquet and its folders, JSON Lines, Arrow, workbooks and globs, as their usual writers make them."""

import bz2
import datetime
import gzip
import lzma
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.storage.reading import read, saved
from tpuapps import db
from tpuapps.storage.tables import open_table

DAY = datetime.date(2024, 2, 1)
RICH = pa.table(
    {
        "id": [2**62 + 1, None],
        "price": pa.array([Decimal("0.10"), Decimal("1" * 30)], pa.decimal128(38, 2)),
        "day": [datetime.date(1, 1, 1), None],
        "x": [float("inf"), None],
        "name": ["", None],
        "items": [[1, None], None],
        "pair": [{"a": 1, "b": "x"}, None],
    }
)


def rows(table):
    return sorted(table.select(sorted(table.column_names)).to_pylist(), key=lambda row: row["v"])


def whole(path, like_pandas):
    return open_table(path, like_pandas=True).frame() if like_pandas else open_table(path).table()


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather, write_stream])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_typed_files_keep_every_value(tmp_path, write, pack):
    write(RICH, path := tmp_path / "t.data")
    assert read(saved(path, pack(path.read_bytes()))).to_pydict() == RICH.to_pydict()


def by_polars(table, folder):
    pytest.importorskip("polars").from_arrow(table).write_parquet(folder, partition_by="k")


def by_duckdb(table, folder):
    with pytest.importorskip("duckdb").connect() as connection:
        connection.register("t", table)
        connection.execute(f"COPY t TO '{folder}' (FORMAT parquet, PARTITION_BY k)")


def by_pyarrow(table, folder):
    parquet.write_to_dataset(table, folder, partition_cols=["k"])


def as_spark_does(table, folder):
    by_pyarrow(table, folder)
    for name in ("_SUCCESS", "._SUCCESS.crc", "_temporary/0/part.parquet", "_common_metadata"):
        saved(folder / name, "")


@pytest.mark.parametrize("write", [by_polars, by_duckdb, by_pyarrow, as_spark_does])
@pytest.mark.parametrize(
    "keys",
    [
        ["007", "10"],
        ["1.1", "1.10"],
        ["-007", "1"],
        [2**40, -1, None],
        ["a/b=c", "São 100%", "NA", None],
        [DAY, None],
        [True, False],
    ],
    ids=str,
)
def test_partitioned_folders(tmp_path, write, keys):
    table = pa.table({"k": keys, "v": range(len(keys))})
    write(table, tmp_path / "t")
    assert rows(read(tmp_path / "t")) == rows(table)


def test_only_folders_that_a_bound_allows_are_read(tmp_path):
    by_pyarrow(pa.table({"k": [1, 2, 3], "v": [4, 5, 6]}), tmp_path)
    (part,) = open_table(tmp_path).parts(["v"], [("k", "=", 2)], 1 << 20)
    assert [table.to_pydict() for table in part.read()] == [{"v": [5]}]


def test_the_schemas_of_a_folder_are_united(tmp_path):
    parquet.write_table(pa.table({"v": [1], "n": pa.array([1], "int8")}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"late": ["x"], "n": [2**40], "v": [2.5]}), tmp_path / "1.parquet")
    assert read(tmp_path).to_pydict() == {"v": [1, 2.5], "n": [1, 2**40], "late": [None, "x"]}
    assert db.lazy(tmp_path).collect().late.dropna().tolist() == ["x"]
    parquet.write_table(pa.table({"v": ["text"]}), tmp_path / "2.parquet")
    with pytest.raises(ValueError, match="column 'v' holds int64 and double and string"):
        read(tmp_path)


def test_an_integer_that_no_float_holds_is_not_rounded_to_fit_another_file(tmp_path):
    parquet.write_table(pa.table({"v": [2**53 + 1]}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"v": [2.5]}), tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"0\.parquet.*9007199254740993"):
        read(tmp_path)


@pytest.mark.parametrize(
    "times",
    [
        pa.array([datetime.datetime(9999, 12, 31, 3), datetime.datetime(1, 1, 1), None]),
        pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
    ],
    ids=["far years", "nanoseconds"],
)
def test_int96_times_are_the_stored_ones(tmp_path, times):
    path = tmp_path / "t.parquet"
    parquet.write_table(
        pa.table({"t": times}), path, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read(path)["t"].combine_chunks() == times
    assert db.sql("SELECT t FROM t", t=path).t[0] == times[0].as_py()
    assert db.lazy(path).collect().t[0] == times[0].as_py()


@pytest.mark.parametrize("like_pandas", [False, True])
def test_a_page_with_a_wrong_checksum_is_refused(tmp_path, like_pandas):
    options = {"compression": None, "write_statistics": False, "write_page_checksum": True}
    parquet.write_table(pa.table({"v": ["value"]}), path := tmp_path / "t.parquet", **options)
    with pytest.raises(ValueError, match=r"t\.parquet.*checksum"):
        whole(saved(path, path.read_bytes().replace(b"value", b"valve")), like_pandas)


def test_text_that_is_not_utf_8_is_refused(tmp_path):
    parquet.write_table(pa.table({"v": pa.array([b"S\xe3o"]).view(pa.string())}), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=r"t\.parquet.*utf-8"):
        read(tmp_path / "t.parquet")


@pytest.mark.parametrize("like_pandas", [False, True])
@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress, gzip.compress])
def test_a_damaged_second_stream_is_refused(tmp_path, pack, like_pandas):
    path = saved(tmp_path / "t.csv", pack(b"v\n" + b"1\n" * 9000) + b"zz" + pack(b"2\n" * 9000)[2:])
    with pytest.raises(ValueError, match=r"t\.csv.*damaged"):
        whole(path, like_pandas)


def test_bgzf_that_is_cut_between_blocks_is_refused(tmp_path):
    with pytest.importorskip("Bio.bgzf").BgzfWriter(path := tmp_path / "t.csv.gz") as writer:
        writer.write(b"v\n1\n")
    with pytest.raises(ValueError, match="BGZF"):
        read(saved(path, path.read_bytes()[:-28]))


def test_json_lines_are_typed_by_the_whole_file(tmp_path):
    early = '{"n": 1, "code": "007", "day": "2024-02-01", "note": "2024-02-01", "pair": {"a": 1}}\n'
    late = '\n{"n": 0.5, "day": null, "note": "NA", "pair": {"b": [2]}, "new": true}'
    first, *_, last = read(saved(tmp_path / "t.txt", early * 20 + late)).to_pylist()
    assert list(first.values()) == [1, "007", DAY, "2024-02-01", {"a": 1, "b": None}, None]
    assert list(last.values()) == [0.5, None, None, "NA", {"a": None, "b": [2]}, True]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[\n {"a": 1},\n {"a": 2}\n]\n', [1, 2]),
        ('{\n "a": 1\n}', [1]),
        ('{"a": 1}\r\n{"a": 2}\r\n'.encode("utf-16"), [1, 2]),
        ('{"a": {"t": "2024-02-01T10:00:00+02:00"}}', [{"t": "2024-02-01T10:00:00+02:00"}]),
        ('{"a": ["2024-02-01"]}\n' * 9 + '{"a": ["x"]}', [["2024-02-01"]] * 9 + [["x"]]),
        ('{"a": "2024-02-01"}\n{"a": ""}', ["2024-02-01", ""]),
        ('{"a": NaN}\n{"a": "NaN"}', [None, "NaN"]),
        ('{"a": 18446744073709551615}\n{"a": 1}', [2**64 - 1, 1]),
        ('{"a": [{"b": 1}, {"b": 18446744073709551615}]}', [[{"b": 1}, {"b": 2**64 - 1}]]),
    ],
)
def test_json_values_stay_as_written(tmp_path, content, expected):
    assert read(saved(tmp_path / "t.json", content)).to_pydict() == {"a": expected}


@pytest.mark.parametrize(
    ("last", "words"),
    [('{"a": ', "line 3"), ('{"a": "x"}', "line 3"), ("[1]", "line 3"), ('{"a":' + "[" * 99_999, "nested")],
    ids=["cut", "other type", "no object", "deep"],
)
def test_a_bad_line_of_json_is_named(tmp_path, last, words):
    with pytest.raises(ValueError, match=words):
        read(saved(tmp_path / "t.jsonl", '{"a": 1}\n\n' + last))


def test_json_with_a_comment_is_not_taken_for_csv(tmp_path):
    with pytest.raises(ValueError, match="line 1 is no JSON object"):
        read(saved(tmp_path / "t.json", '// rows\n{"a": 1, "b": 2}\n{"a": 1, "b": 2}\n'))


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


def test_a_sheet_gets_the_care_of_a_text_table(tmp_path):
    lines = [
        ["Sales"],
        [],
        ["cc", "zip", "day", "x"],
        ["NA", "007", DAY, 1.234],
        ["US", "1", None, 2],
        ["Total"],
    ]
    path = workbook(tmp_path / "t.xlsx", sales=lines)
    with pytest.raises(ValueError, match=r"line 6 .*totals"):
        read(path)
    expected = {"cc": ["NA", "US"], "zip": ["007", "1"], "day": [DAY, None], "x": [1.234, 2]}
    assert read(path, totals="drop").to_pydict() == expected


def test_a_sheets_numbers_do_not_depend_on_the_marks_in_its_text(tmp_path):
    path = workbook(tmp_path / "t.xlsx", s=[["typed", "x"], ["2,5", 1.234]])
    assert read(path)["x"].to_pylist() == read(path, decimal=",")["x"].to_pylist() == [1.234]


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "t.xlsx", old=[["v"], [1]], new=[["v"], [2]])
    with pytest.raises(ValueError, match=r"'old', 'new'.*\(sheet\)"):
        read(path)
    assert read(path, sheet="new").to_pydict() == {"v": [2]}
    pd.testing.assert_frame_equal(db.lazy(path, sheet_name="old").collect(), pd.read_excel(path, "old"))


def test_a_formula_that_was_never_computed_is_not_null(tmp_path):
    with pytest.raises(ValueError, match="B2 holds a formula"):
        read(workbook(tmp_path / "t.xlsx", s=[["a", "b"], [1, "=A2*2"]]))


def test_text_files_of_a_folder_or_a_glob_are_typed_together(tmp_path):
    saved(tmp_path / "y=1" / "a.csv", "v,day,zip\n1,01/02/2024,10\n")
    saved(tmp_path / "y=2" / "b.csv.gz", gzip.compress(b"zip;v;day;new\n007;2.5;13/02/2024;x\n"))
    saved(tmp_path / "README.md", "Notes")
    expected = {"v": [1, 2.5], "day": [DAY, DAY.replace(day=13)], "zip": ["10", "007"], "new": [None, "x"]}
    for path in (tmp_path, tmp_path / "*" / "*.csv*", tmp_path / "**"):
        assert read(path).to_pydict() == {**expected, "y": [1, 2]}
    with pytest.raises(FileNotFoundError, match="no file matches"):
        read(tmp_path / "*.tsv")
    parquet.write_table(RICH, tmp_path / "other.parquet")
    with pytest.raises(ValueError, match=r"mixes Parquet .* and CSV"):
        read(tmp_path)


def test_files_that_differ_in_their_decimal_mark_are_not_read_as_numbers(tmp_path):
    saved(tmp_path / "a.csv", "k,v\na,1.5\n")
    saved(tmp_path / "b.csv", "k;v\nb;2,5\n")
    with pytest.warns(UserWarning, match="'v' is read as text"):
        assert open_table(tmp_path).table()["v"].to_pylist() == ["1.5", "2,5"]


def test_polars_keeps_text_in_views_at_any_depth(tmp_path):
    polars = pytest.importorskip("polars")
    columns = {"kind": ["b", "a"], "tags": [["x", None], None], "pair": [{"s": "y"}, {"s": None}]}
    columns["one"] = [["p"], ["q"]]
    types = {"kind": polars.Enum(["b", "a"]), "one": polars.Array(polars.String, 1)}
    frame = polars.DataFrame(columns, schema_overrides=types)
    frame.write_ipc(tmp_path / "t.arrow")
    assert read(frame).to_pydict() == read(tmp_path / "t.arrow").to_pydict() == columns


@pytest.mark.parametrize("maker", ["table", "reader", "polars", "duckdb"])
def test_anything_with_an_arrow_stream_is_a_table(maker):
    table = pa.table({"k": ["a", "b", "a", None], "v": [1, 2, 3, 4]})
    make = {
        "table": lambda: table,
        "reader": table.to_reader,
        "polars": lambda: pytest.importorskip("polars").from_arrow(table),
        "duckdb": lambda: pytest.importorskip("duckdb").from_arrow(table),
    }[maker]
    assert db.sql("SELECT SUM(v) AS v FROM t WHERE k = 'a'", t=make()).v.tolist() == [4]
    assert db.lazy(make()).groupby("k").v.sum().collect().to_dict() == {"a": 4, "b": 2}


def test_only_what_is_no_data_is_left_out_of_a_folder(tmp_path):
    for name in (
        "license-plates.csv",
        "_2024.csv",
        "license=a/0.csv",
        "license=b/0.csv",
        "LICENSE",
        "_SUCCESS",
    ):
        saved(tmp_path / name, "v\n1\n")
    saved(tmp_path / "part-0.csv", "")
    (tmp_path / "license=latest").symlink_to("license=b")
    assert [len(read(tmp_path / name)) for name in ("", "*", "*.csv", "license=*")] == [4, 4, 2, 2]
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        read(tmp_path / "*.csv")


def test_a_folder_name_gives_what_a_file_lacks(tmp_path):
    saved(tmp_path / "k=1" / "a.parquet", pd.DataFrame({"v": [5], "k": [1]}).to_parquet())
    saved(tmp_path / "k=2" / "a.parquet", pd.DataFrame({"v": [6]}).to_parquet())
    assert (
        read(tmp_path).to_pydict()
        == db.lazy(tmp_path).collect().to_dict("list")
        == {"v": [5, 6], "k": [1, 2]}
    )
    saved(tmp_path / "text" / "year=2020" / "a.csv", "v\n1\n")
    assert db.lazy(tmp_path / "text").collect().year.tolist() == [2020]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("k;v\na;1,5\n", "k,v\nb,1.234\n", "separators differ"),
        ("k;v\na;1,234\n", 'k,v\nb,"1,234"\nc,5\n', "separators differ"),
        ("ID\n1\n", "id\n2\n", "'ID' and another 'id'"),
    ],
)
def test_files_that_disagree_are_refused(tmp_path, first, second, words):
    saved(tmp_path / "a.csv", first)
    saved(tmp_path / "b.csv", second)
    with pytest.raises(ValueError, match=words):
        read(tmp_path)


def test_integers_unite_with_decimals(tmp_path):
    parquet.write_table(pa.table({"x": [Decimal("1.10")]}), tmp_path / "0.parquet")
    parquet.write_table(pa.table({"x": [5]}), tmp_path / "1.parquet")
    assert read(tmp_path)["x"].to_pylist() == [Decimal("1.10"), 5]


def test_json_as_pandas_writes_it_by_default(tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    frame.to_json(path := tmp_path / "t.json")
    assert read(path).to_pydict() == frame.to_dict("list")
    pd.testing.assert_frame_equal(db.lazy(path).collect(), pd.read_json(path))
    with pytest.raises(ValueError, match="no columns"):
        read(saved(path, "{}\n{}\n"))


def test_cells_keep_their_types(tmp_path):
    lines = [["mixed", "code"], [1.234, "1.10"], ["2,5", "12E3"], [None, "1", None, "note"]]
    expected = {
        "mixed": ["1.234", "2,5", None],
        "code": ["1.10", "12E3", "1"],
        "column3": [None, None, "note"],
    }
    assert read(workbook(tmp_path / "t.xlsx", s=lines)).to_pydict() == expected
    assert open_table(workbook(tmp_path / "t.xlsx", s=[["a", "b"], [1, 2], [3]])).rows == 2  # with no warning


def test_arrow_streams_are_read_to_their_end(tmp_path):
    write_stream(pa.table({"v": [1]}), path := tmp_path / "t.arrows")
    stream = path.read_bytes()
    assert read(saved(path, 2 * stream)).to_pydict() == {"v": [1, 1]}
    with pytest.raises(ValueError, match="cut off"):
        read(saved(path, stream[:-8]))


def test_nested_integers_beside_nulls_are_not_rounded():
    large = 2**53 + 1
    result = db.sql("FROM t", t=pa.table({"l": [[large, None], [1]], "s": [{"a": large}, {"a": None}]}))
    assert int(result.l[0][0]) == int(result.s[0]["a"]) == large


def test_a_chain_takes_one_sheet():
    with pytest.raises(ValueError, match="one sheet"):
        db.lazy("t.xlsx", sheet_name=None)
