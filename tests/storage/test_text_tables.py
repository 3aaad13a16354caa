"""No row of a text table is dropped, and no value changed, on a guess."""

import datetime
import gzip
import io
import tarfile
from decimal import Decimal

import pandas as pd
import pytest

import tpuapps as ta
from tests.storage.reading import read, saved
from tpuapps import db
from tpuapps.storage.tables import open_table

DAY = datetime.date(2024, 2, 1)


@pytest.fixture
def columns(tmp_path):
    return lambda content, **options: read(saved(tmp_path / "t.csv", content), **options).to_pydict()


@pytest.mark.parametrize("word", ["NA", "N/A", "null", "None", "nan", "-", "\\N"])
def test_a_word_for_null_is_null_only_among_numbers_dates_and_booleans(columns, word):
    content = f"cc,n,d,ok\nUS,1,2024-02-01,true\n{word},{word},{word},{word}\n,2,,\n"
    assert columns(content) == {
        "cc": ["US", word, None],
        "n": [1, None, 2],
        "d": [DAY, None, None],
        "ok": [True, None, None],
    }
    assert columns(content, na_values=[word])["cc"] == ["US", None, None]


def test_namibia_is_found(tmp_path):
    path = saved(tmp_path / "t.csv", "cc,n\nNA,1\nUS,2")
    assert db.sql("SELECT n FROM t WHERE cc = 'NA'", t=path).n.tolist() == [1]


def test_given_nulls_are_the_only_ones(columns):
    assert columns("a,b\n1,1\n-99,NA\n", na_values="-99") == {"a": [1, None], "b": ["1", "NA"]}


@pytest.mark.parametrize("name", ["Total Energies", "Sumitomo", "Totality", "Sum 41"])
def test_a_name_that_begins_like_a_total_is_a_row(columns, name):
    assert columns(f"firm,n\nShell,10\nBP,20\n{name},30")["n"] == [10, 20, 30]


@pytest.mark.parametrize("label", ["Total", "TOTAL:", "Sum", "Grand total", "Summe", "Total (EUR)"])
@pytest.mark.parametrize("rows", [2, 200])
def test_a_row_of_totals_is_neither_dropped_nor_kept_unasked(columns, label, rows):
    content = "firm,n\n" + "BP,1\n" * rows + f"{label},7\n,\n\n"
    with pytest.raises(ValueError, match=rf'line {rows + 2} .*totals="drop" or totals="keep"'):
        columns(content)
    assert sum(columns(content, totals="drop")["n"]) == rows
    assert sum(columns(content, totals="keep")["n"]) == rows + 7


@pytest.mark.parametrize(
    ("early", "late", "first", "last"),
    [
        ("1.234", "1.234,50", 1234, 1234.5),
        ("1,234", "1,234.50", 1234, 1234.5),
        ("1.234", "0.5", 1.234, 0.5),
        ("7", "0.5", 7.0, 0.5),
        ("7", "007", "7", "007"),
        ("7", "+4930", "7", "+4930"),
        ("7", "0x1F", "7", "0x1F"),
        ("1.50", "x", "1.50", "x"),
        ("NA", "US", "NA", "US"),
        ("", "true", None, True),
        ("7", "1" * 25, Decimal(7), Decimal("1" * 25)),
        ("01/02/2024", "13/02/2024", DAY, DAY.replace(day=13)),
        ("02/01/2024", "02/13/2024", DAY, DAY.replace(day=13)),
        (
            "2024-02-01",
            "2024-02-01 10:30",
            datetime.datetime(2024, 2, 1),
            datetime.datetime(2024, 2, 1, 10, 30),
        ),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_last_row_decides_for_the_first(columns, early, late, first, last, pack):
    values = columns(pack(("k;v\n" + f"a;{early}\n" * 300 + f"b;{late}\n").encode()), chunk=256)["v"]
    assert values == [first] * 300 + [last] and type(values[-1]) is type(last)


@pytest.mark.parametrize("limit", [None, "2MB"])
def test_a_sum_does_not_depend_on_the_memory_limit(tmp_path, limit):
    path = saved(tmp_path / "t.csv", "k;v\n" + "a;1.234\n" * 400_000 + "b;1.234,50\n")
    with ta.config(backend="numpy", memory_limit=limit):
        assert db.sql("SELECT SUM(v) AS v FROM t GROUP BY k ORDER BY k", t=path).v.tolist() == [
            493_600_000,
            1234.5,
        ]


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ('id\tt\n1\t"Alpha\n2\tplain\n3\t"Gamma\n4\tx', ['"Alpha', "plain", '"Gamma', "x"]),
        ('id\tt\n1\t"Heroes" live\n2\t12" single\n', ['"Heroes" live', '12" single']),
        ('id\tt\n1\t"a\tb"\n2\t"two\nlines"\n', ["a\tb", "two\nlines"]),
        ('id,t\n1,"say ""hi"", Al"\n2,5" nail\n', ['say "hi", Al', '5" nail']),
        ('id,t\n1,"say \\"hi\\", Al"\n2,C:\\new\n', ['say "hi", Al', "C:\\new"]),
        ('id,t\n1,"C:\\"\n2,x\n', ["C:\\", "x"]),
    ],
)
def test_quotes_are_read_as_their_writer_meant_them(columns, content, titles):
    assert columns(content)["t"] == titles


def test_quotes_that_may_join_two_rows_need_a_word(columns):
    content = 'id\tt\n1\t"Alpha\n2\tBeta"\n3\tx\n'
    with pytest.raises(ValueError, match=r'line 2 .*quote="none"'):
        columns(content)
    assert columns(content, quote="none")["t"] == ['"Alpha', 'Beta"', "x"]
    assert columns(content, quote='"')["t"] == ["Alpha\n2\tBeta", "x"]


def test_a_row_of_totals_is_found_above_many_empty_rows(columns):
    assert columns('"k","n"\n"a","1"\n"Total","1"\n' + '"",""\n' * 99, totals="drop") == {
        "k": ["a"],
        "n": [1],
    }


def test_only_a_wholly_empty_row_is_skipped(columns):
    assert columns("a,b\n1,2\nNA,NA\n\n,\n3,4") == {"a": [1, None, 3], "b": [2, None, 4]}
    assert columns("a,b\n" + "1,2\n" * 99 + "NA,NA\n,\n3,4")["a"] == [1] * 99 + [None, 3]


def test_an_empty_text_is_quoted_and_a_null_is_not(columns):
    assert columns('a,b\n"x",y\nx,""\n"x",')["b"] == ["y", "", None]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("name,,\nann,x,y\nbob,p,q", {"name": ["ann", "bob"], "column1": ["x", "p"], "column2": ["y", "q"]}),
        ('"a" "b"\n"r1" 1 "x"\n"r2" 2 "y"\n', {"column0": ["r1", "r2"], "a": [1, 2], "b": ["x", "y"]}),
        ("a\tb\nr1\t1\tx\nr2\t2\ty\n", {"column0": ["r1", "r2"], "a": [1, 2], "b": ["x", "y"]}),
        (",a\n0,x\n1,y\n", {"column0": [0, 1], "a": ["x", "y"]}),
        ("a,a,a_1\n1,2,3\n", {"a": [1], "a_2": [2], "a_1": [3]}),
        ('"net\nweight",b\n1,2\n', {"net\nweight": [1], "b": [2]}),
        ("a,b\n", {"a": [], "b": []}),
    ],
)
def test_headers_as_people_and_programs_write_them(columns, content, expected):
    assert columns(content) == expected


@pytest.mark.parametrize(
    "texts",
    [
        ["+4900000001", "+4900000002"],
        ["00420", "10001"],
        ["a ", " b"],
        ["192.168.100.200", "10.100.100.100"],
        ["1" * 40, "2" * 40],
        ["$5", "€6"],
        ["12E45", "3A"],
    ],
)
def test_text_stays_as_written(columns, texts):
    assert columns("k,v\n" + "".join(f'1,"{text}"\n' for text in texts))["v"] == texts


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a:b\n1:2\n", {"sep": ":"}, {"a": [1], "b": [2]}),
        ("a   b\n 1  2\n", {"sep": r"\s+"}, {"a": [1], "b": [2]}),
        ("a,b\n'x,y',2\n", {"quote": "'"}, {"a": ["x,y"], "b": [2]}),
        ("a,b\nx^,y,2\n", {"escape": "^"}, {"a": ["x,y"], "b": [2]}),
        ("a\nДа\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": ["Да"]}),
        ("a;b\n1.234;x\n", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ("a\n02/01/2024\n", {"dayfirst": False}, {"a": [DAY]}),
        ("x,y\na,b\n1,2\n", {"header": 2}, {"a": [1], "b": [2]}),
        ("x,y\n", {"header": False}, {"column0": ["x"], "column1": ["y"]}),
        ("x,y\n", {"names": ["a", "b"]}, {"a": ["x"], "b": ["y"]}),
        ("a,b\n1.10,1.10\n", {"text": ["a"]}, {"a": ["1.10"], "b": [1.1]}),
        ("a,b\nkg,m\n1,2\n3,4\n", {"units": "drop"}, {"a": [1, 3], "b": [2, 4]}),
        ("a\nkg\n1\n3\n", {"units": "keep"}, {"a": ["kg", "1", "3"]}),
    ],
)
def test_each_option(columns, content, options, expected):
    assert columns(content, **options) == expected


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"delimiter": ";"}, TypeError, "no option 'delimiter'. The options are sep"),
        ({"totals": "yes"}, ValueError, "totals must be drop or keep"),
        ({"header": 0}, ValueError, "a line from 1"),
        ({"sep": "(("}, ValueError, "sep must be"),
        ({"sep": "\n"}, ValueError, "sep must be"),
    ],
)
def test_a_wrong_option_is_named_at_once(options, error, words):
    with pytest.raises(error, match=f"db.file: .*{words}"):
        db.file("absent.csv", **options)


def test_a_file_is_a_table_for_sql_and_for_chains(tmp_path):
    table = db.file(saved(tmp_path / "t.csv", "k;v\nNA;1,5\nUS;2\nTotal;3,5\n"), totals="drop")
    assert db.sql("SELECT SUM(v) AS v FROM t", t=table).v.tolist() == [3.5]
    assert db.lazy(table).collect().to_dict("list") == {"k": ["NA", "US"], "v": [1.5, 2]}
    saved(tmp_path / "t.csv", "k;v\na;10\n")
    assert db.sql("SELECT SUM(v) AS v FROM t", t=table).v.tolist() == [10]


def test_a_chain_on_a_bare_path_has_what_pandas_reads(tmp_path):
    path = saved(tmp_path / "t.csv", "cc,zip,day\nNA,007,2024-01-02\nUS,+49,\nTotal,1,\n")
    pd.testing.assert_frame_equal(db.lazy(path).collect(), pd.read_csv(path))


def test_a_file_that_changes_under_a_query_is_refused(tmp_path):
    path = saved(tmp_path / "t.csv", "a,b\n" + "1,2\n" * 1000)
    with ta.config(memory_limit=1024):
        (part,) = open_table(path).parts(["a"], [], 1 << 20)
    saved(path, "a,b\n" + "30,40\n" * 1000)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        list(part.read())


@pytest.mark.parametrize(
    "content",
    [
        "name,,\nann,x,y\nbob,p,2\n",
        ",name\nr1,ann\nr2,5\nr3,6\n",
        ",,v\nk,j,\na,b,1\nc,d,2\n",
        "#id,name\n#1,a\n#2,b\nx3,c\nx4,d\n",
        "#,name\n#1,a\n#2,b\n3,c\n",
        "name,2024-01-01,2024-01-02\nann,1,2\n",
        ",0,1\n0,5,6\n1,7,8\n",
        "price,2024\nann,x\n",
        "tags\na|b\nc|d\n1|f\n",
    ],
)
def test_the_first_line_is_the_header(tmp_path, content):
    path = saved(tmp_path / "t.csv", content)
    assert len(read(path, units="keep")) == content.count("\n") - 1
    pd.testing.assert_frame_equal(db.lazy(path).collect(), pd.read_csv(path))


@pytest.mark.parametrize(
    ("content", "rows", "words"),
    [
        ("name,,\nann,x,y\nbob,1,2\ncat,3,4\n", 2, "line 1 is taken for a title"),
        ("Report,,\na,b,c\nx,y,z\n", 2, "line 1 is taken for the header"),
        ("0,1,2\n3,4,5\n6,7,8\n", 2, "line 1 is taken for the header"),
        ("ann,1990,2015\nbob,1985,2012\ncat,1970,2001\n", 3, "holds values"),
        ("#ff0000,1\n#00ff00,2\nred,3\nblue,4\n", 4, "holds values"),
        ("cat,3\n", 1, "holds values"),
        ('a,b\n"1,2",x\n"3,10",y\n', 2, "decimal commas"),
        ("a,b\n1,2\na,b\n3,4\n", 3, "stands among its numbers"),
    ],
)
def test_a_doubtful_reading_is_announced(tmp_path, content, rows, words):
    with pytest.warns(UserWarning, match=words):
        assert open_table(saved(tmp_path / "t.csv", content)).rows == rows


def test_totals_are_found_above_footnotes(columns, tmp_path):
    content = "co,v\nShell,10\nBP,20\nTotal,30\n,\n" + '"Source: ONS, 2024",\n' * 5
    with pytest.raises(ValueError, match=r"line 4 .*totals"):
        columns(content, chunk=16)
    assert columns(content, chunk=16, totals="drop")["v"] == [10, 20] + [None] * 5
    with pytest.warns(UserWarning, match="no row is dropped"):
        assert open_table(saved(tmp_path / "t.csv", "k,v\na,1\nTotal sales,1\n"), totals="drop").rows == 2


@pytest.mark.parametrize(
    "content",
    ['id|t\n1|"Alpha\n2|plain\n3|Gamma"\n4|x', 'id\tt\tz\n1\t"Alpha\t1\n2\tplain\t2\n3\tGamma 5"\t3\n4\tx\n'],
)
def test_each_quote_that_joins_whole_rows_is_refused(columns, content):
    with pytest.raises(ValueError, match=r'line 2 .*quote="none"'):
        columns(content)


@pytest.mark.parametrize("text", ["Market 1 2024", "2024.1.10", "2024-01-01 13:00 AM", "-007"])
def test_what_only_looks_like_a_value_is_text(columns, text):
    assert columns(f"k,v\na,{text}\n")["v"] == [text]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('a,b\n1, "x, y"\n2, "z"\n', {}, ["x, y", "z"]),
        ('"x, y",b\n"a, b", c \nd, e\n', {}, [" c ", " e"]),
        ('a, b, c\n1, x,"y, z"\n', {}, ["x"]),
        ("a,b\nx,00.5\ny,-01.5\n", {}, [0.5, -1.5]),
        ("a,b\nx,-999.0\ny,1.5\n", {"na_values": "-999"}, [None, 1.5]),
        ("имя,b\nx,1\n".encode("utf-16-le"), {}, [1]),
    ],
)
def test_padding_and_other_spellings(columns, content, options, expected):
    assert columns(content, **options)["b"] == expected


def test_a_tar_archive_is_no_table(columns):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("t.csv")
        member.size = 8
        archive.addfile(member, io.BytesIO(b"a,b\n1,2\n"))
    with pytest.raises(ValueError, match="tar archive"):
        columns(packed.getvalue(), chunk=1024)


def test_pandas_takes_names_as_an_array(tmp_path):
    path = saved(tmp_path / "t.csv", "1,2\n")
    assert list(db.lazy(path, names=pd.Index(["x", "y"])).collect()) == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Artikel;Preis, EUR\ntea;1,5\n", {"Artikel": ["tea"], "Preis, EUR": [1.5]}),
        ("Name, first\tage\nA, b\t1\n", {"Name, first": ["A, b"], "age": [1]}),
        ("Name, first|age\nA, b|1\n", {"Name, first": ["A, b"], "age": [1]}),
        ("#\tname\n1\tSmith, A\n2\tDoe, B\n", {"#": [1, 2], "name": ["Smith, A", "Doe, B"]}),
        ('id,"a;b"\n1,"c;d"\n', {"id": [1], "a;b": ["c;d"]}),
    ],
)
def test_commas_in_every_line_need_not_separate(columns, content, expected):
    assert columns(content) == expected


def test_commas_and_bars_in_every_line_need_a_word(columns):
    with pytest.raises(ValueError, match="separator is ambiguous"):
        columns("1,a|b|c\n2,d|e|f\n")
