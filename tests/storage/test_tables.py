"""Tables as people save them read like clean ones, or the error says what is ambiguous."""

import bz2
import gzip
import io
import lzma
import warnings
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuapps.storage import files, tables
from tpuapps.storage.tables import open_table


def read_table(path, tidy=False, **options):
    source = open_table(path, like_pandas=not tidy, **options)
    nullable = {pa.int64(): pd.Int64Dtype()}
    return source.table().to_pandas(types_mapper=nullable.get) if tidy else source.frame()


CLEAN = """id,name,city,amount,day,ok
1,Zoë,"Paris, FR",1234.5,2024-01-15,true
2,Bob,Köln,20.25,2024-02-03,false
3,Ann,,3000,2024-03-20,true
4,Li,Oslo,-4.125,2024-12-01,false
"""
SEMICOLONS = CLEAN.replace(",", ";").replace("Paris;", "Paris,")
EXPECTED = {
    "id": [1, 2, 3, 4],
    "name": ["Zoë", "Bob", "Ann", "Li"],
    "city": ["Paris, FR", "Köln", None, "Oslo"],
    "amount": [1234.5, 20.25, 3000, -4.125],
    "day": list(pd.to_datetime(["2024-01-15", "2024-02-03", "2024-03-20", "2024-12-01"]).date),
    "ok": [True, False, True, False],
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def zipped(*contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return buffer.getvalue()


def with_days(*days):
    text = CLEAN
    for old, new in zip(("2024-01-15", "2024-02-03", "2024-03-20", "2024-12-01"), days, strict=True):
        text = text.replace(old, new)
    return text


LAYOUTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n\n" + CLEAN.replace("\n3", "\n\n  \n3") + "\n\n",
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "title": "Sales, by city\n\n" + CLEAN,
    "padded title": "Sales;;;;;\n;;;;;\n" + SEMICOLONS,
    "comments": "# exported 2024-05-01\n# by: me\n" + CLEAN,
    "group names": "Who,,,What,,\n" + CLEAN,
    "excel's hint": "sep=;\n" + SEMICOLONS,
    "code fence": f"```csv\n{CLEAN}```\n",
    "rows end in a separator": CLEAN.replace("e\n", "e,\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
}
VALUES = {
    "spaces": CLEAN.replace("amount", " amount ").replace(",3000", ", 3000"),
    "spaces after separators": CLEAN.replace(",", ", ").replace(",  FR", ", FR"),
    "empty rows and column": CLEAN.replace("\n", ",\n") + ",,,,,,\n",
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("3000", '"3,000"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("3000", "3.000"),
    "accounts": CLEAN.replace("-4.125", "($4.125)").replace("20.25", "$20.25"),
    "minus sign": CLEAN.replace("-4", "\u22124"),
    "day first": with_days("15/01/2024", "03/02/2024", "20/03/2024", "01/12/2024"),
    "month first": with_days("1/15/2024", "2/3/2024", "3/20/2024", "12/1/2024"),
    "month names": with_days("15 Jan 2024", "3 Feb 2024", "20 Mar 2024", "1 Dec 2024"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_what_pandas_reads_from_the_clean_file(read, name):
    pd.testing.assert_frame_equal(read(LAYOUTS[name]), pd.read_csv(io.StringIO(CLEAN)))


@pytest.mark.parametrize("name", [*LAYOUTS, *VALUES])
def test_tidy_values_are_the_ones_shown(read, name):
    assert (
        read({**LAYOUTS, **VALUES}[name], tidy=True).astype(object).where(pd.notna, None).to_dict("list")
        == EXPECTED
    )


@pytest.mark.parametrize(
    "text",
    [
        ",a\nx,y\nz,w\n",
        "name\nann\nbob\n",
        "tags\na|b\nc|d\n",
        "a,b\nx;y;z,1\nu;v;w,2\n",
        "a,b,c\n1\n2,3,4\n",
        "a,b\nx,1,2\ny,3,4\n",
        "a,b\n",
        "#,name\n1,ann\n2,bob\n",
        "#order,name\n#1,ann\n#2,bob\n",
        "a,a,,b\nw,x,y,z\n1,2,3,4\n",
        'a,b\n"two\nlines",NA\n"1,000",007\n',
    ],
)
def test_a_file_that_pandas_reads_well_is_read_the_same(read, text):
    pd.testing.assert_frame_equal(read(text), pd.read_csv(io.StringIO(text)))


def test_options_go_to_pandas(read):
    options = {
        "header": None,
        "names": list("abcdef"),
        "skiprows": 1,
        "dtype": {"a": "int8"},
        "index_col": "b",
    }
    pd.testing.assert_frame_equal(read(CLEAN, **options), pd.read_csv(io.StringIO(CLEAN), **options))
    assert read("имя\nДа\n".encode("cp1251"), encoding="cp1251").to_dict("list") == {"имя": ["Да"]}


@pytest.mark.parametrize(
    ("content", "words"),
    [(CLEAN.encode("cp1252"), "read as Windows-1252")],
)
def test_a_guess_is_announced(read, content, words):
    with pytest.warns(UserWarning, match=words):
        assert read(content, tidy=True).astype(object).where(pd.notna, None).to_dict("list") == EXPECTED


def test_a_file_without_a_header_loses_no_row(read):
    with pytest.warns(UserWarning, match="column0"):
        assert read("7|x|0.5|\n8|y|1.5|\n", tidy=True).iloc[:, :3].values.tolist() == [
            [7, "x", 0.5],
            [8, "y", 1.5],
        ]
    assert list(read("land,2019,2020\nx,1,2\n", tidy=True)) == ["land", "2019", "2020"]


@pytest.mark.parametrize("last", ["7,00420\n", '7,"00420"\r\n', "7,00420"])
def test_a_leading_zero_far_down_makes_its_column_text(read, last):
    table = read("Shops\n\nn,zip\n" + "100,10001\n" * 500 + last, tidy=True)
    assert table.tail(2).to_dict("list") == {"n": [100, 7], "zip": ["10001", "00420"]}


def test_a_column_of_zeros_does_not_make_a_row_of_totals(read):
    assert len(read("film,prizes,year\nAlien,0,1979\nUp,0,2009\nTotal Recall,0,1990\n", tidy=True)) == 3


def test_tidy_keeps_codes_large_integers_and_odd_cells(read):
    table = read("zip,n,x\n00420,9007199254740993,1\n10001,,-\n10002,1,#DIV/0!\n", tidy=True)
    assert table.to_dict("list") == {
        "zip": ["00420", "10001", "10002"],
        "n": [2**53 + 1, None, 1],
        "x": [1, None, None],
    }
    with pytest.warns(UserWarning, match="'about 20' stands among its numbers"):
        assert read(CLEAN.replace("20.25", "about 20"), tidy=True).amount[1] == "about 20"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (CLEAN + "5,a,b,1,2024-01-01,true,extra\n", "line 6 has 7 fields"),
        ("Title\n\n" + CLEAN + "5,a,b,1,2024-01-01,true,extra\n", "line 8 has 7 fields"),
        (CLEAN + '5,"cut off', "never closed"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged or cut off"),
        (zipped(CLEAN, CLEAN), "holds 2 files"),
        ("市,区\n東京、大阪,港\n".encode("shift_jis"), "Give the encoding"),
        (bytes(range(1, 128)) * 4, "neither text nor Parquet"),
        (CLEAN.replace("ok\n", "ok\n,,,EUR,,\n"), "row of units"),
        (
            with_days("01/02/2024", "03/02/2024", "04/03/2024", "01/12/2024"),
            "01/02/2024 in column 'day' is ambiguous",
        ),
        (
            with_days("15/01/2024", "02/23/2024", "04/03/2024", "01/12/2024"),
            "mixes day-first and month-first",
        ),
        ('a,b\nx,"1,234"\ny,"5,678"\n', "thousands or decimals"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_errors_name_the_file_and_the_cause(read, content, words):
    with pytest.raises(ValueError, match=f"cannot read .*table.csv: .*{words}"):
        read(content, tidy=True)


def test_options_settle_what_is_ambiguous(read):
    assert read("d\n01/02/2024\n", tidy=True, dayfirst=True).d[0] == pd.Timestamp("2024-02-01").date()
    assert read('a,b\nx,"1,234"\n', tidy=True, decimal=".").b[0] == 1234


def test_parquet_is_known_by_its_content(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(
        {"k": pd.array([2**53 + 1, None]), "s": ["a", None]}, index=pd.Index([5, 6], name="row")
    )
    frame.to_parquet(tmp_path / "table.data")
    pd.testing.assert_frame_equal(
        read_table(tmp_path / "table.data"), pd.read_parquet(tmp_path / "table.data")
    )
    assert read_table(tmp_path / "table.data", tidy=True).iloc[0].tolist() == [5, 2**53 + 1, "a"]
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "table.data").read_bytes()[:50])
    with pytest.raises(ValueError, match=r"cannot read .*cut\.parquet"):
        read_table(tmp_path / "cut.parquet")
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_table(tmp_path / "absent.csv")


def test_openflights_routes(data):
    names = ["airline", "airline_id", "src", "src_id", "dst", "dst_id", "codeshare", "stops", "equipment"]
    routes = read_table(data / "tables" / "openflights" / "routes.dat.gz", tidy=True, names=names)
    expected = pd.read_csv(data / "tables" / "openflights" / "routes.dat.gz", names=names, na_values="\\N")
    assert len(routes) == 67_663 and routes.src_id.sum() == expected.src_id.sum()


PIECES = [
    "a",
    "b",
    "1",
    "02",
    "2.5",
    "1,5",
    ",",
    ";",
    "\t",
    "\n",
    "\n",
    "\r\n",
    '"',
    " ",
    "#",
    "é",
    "Total",
    "1/2/2024",
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.booleans())
def test_any_text_gives_a_table_or_a_value_error(tmp_path_factory, text, tidy):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_bytes(text.encode())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            table = read_table(path, tidy=tidy)
        except ValueError as error:
            assert str(error).startswith("cannot read")
        else:
            assert len(table) <= text.count("\n") + 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: gzip.compress(b"a" * (1 << 20)) * 4000, "a line is longer than 16 MB"),
        (lambda: gzip.compress(b"1,2\n" * (1 << 18)) * 10, "unpacks to over 100 times its size"),
        (lambda: b"a," * 100_000 + b"\n1\n", "over 100,000 fields"),
    ],
    ids=["endless line", "bomb", "wide"],
)
def test_files_past_a_limit_are_refused(read, monkeypatch, content, words):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1 << 22)
    with pytest.raises(ValueError, match=words):
        read(content())


def test_parquet_that_is_damaged_or_declares_too_many_rows_is_refused(read, monkeypatch):
    pytest.importorskip("pyarrow")
    content = pd.DataFrame({"v": range(1000)}).to_parquet()
    with pytest.raises(ValueError, match=r"cannot read .*table\.csv"):
        read(content[:4] + b"\xff" * 40 + content[44:])
    monkeypatch.setattr(tables, "host_memory", lambda: 999)
    with pytest.raises(ValueError, match="1,000 rows do not fit in memory"):
        read(content)


def test_leading_zeros_survive_a_given_header_line_and_many_other_codes(read):
    text = "title\nzip;code\n" + "00420;1\n" * 3000 + "00420;007\n"
    assert read(text, tidy=True, header=2).iloc[-1].tolist() == ["00420", "007"]


@pytest.mark.parametrize("end", ["\r", "~"])
def test_a_given_line_end_does_not_make_a_long_table_wide(read, end):
    assert read(f"a,b,c{end}" + f"1,2,3{end}" * 50_000, lineterminator=end).shape == (50_000, 3)
