import gzip
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.physics.helpers import examples
from tpuapps import physics

GRID = np.array([[1.5, -2.25, 300.0], [4.0, 0.005, 6.5]])
CLEAN = "1.5,-2.25,300\n4,0.005,6.5\n"


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def read(folder, content, **options):
    path = folder / "grid"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return physics.read_grid(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        npy(GRID),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff" + CLEAN.replace(",", "\t").strip(),
        "Température, run 12\nx,y,z\n".encode("cp1252") + CLEAN.encode() + b",,\n\n",
        "# made by a script\n  1.5D0  −2.25  3.0D+02 # a note\n\n  4.  5e-3  +6.5\n",
        "sep=;\n1,5;-2,25;300;\n4;0,005;6,5;\n",
        "1,5\t-2,25\t300\n4\t0,005\t6,5\n",
        '"1,5","-2,25","300"\n"4","0,005","6,5"\n',
        '"1.5", "-2.25", "300"\n"4", "0.005", "6.5"\n',
        pd.DataFrame(GRID).to_csv(),
        pd.DataFrame(GRID, columns=list("abc")).to_csv(),
    ],
    ids=range(13),
)
def test_files_as_people_save_them(tmp_path, content):
    np.testing.assert_array_equal(read(tmp_path, content), GRID)


def test_numbered_columns_are_a_heading_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="heading"):
        np.testing.assert_array_equal(read(tmp_path, pd.DataFrame(GRID).to_csv(index=False)), GRID)


def test_flat_and_raw_files(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, CLEAN.replace(",", "\n"), shape=(2, 3)), GRID)
    np.testing.assert_array_equal(read(tmp_path, GRID.astype(">f8").tobytes(), shape=(2, 3), raw=">f8"), GRID)
    np.testing.assert_array_equal(read(tmp_path, "1,5\n-2,25\n3\n"), [1.5, -2.25, 3])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no numbers"),
        ("1 2 3\n4 5\n", {}, "line 2 has 2 values, but line 1 has 3"),
        ("1,2,3\n4,,6\n", {}, "line 2, column 2: '' is not a number"),
        ("#VALUE!,2\n4,5\n", {}, "line 1, column 1"),
        ("#N/A\n4\n5\n", {}, "line 1, column 1"),
        ("1 2 x3\n4 5 6\n", {}, "line 1, column 3"),
        ("1,500\t2,250\n3,000\t4,100\n", {}, "decimals or thousands"),
        (CLEAN, {"shape": (3, 2)}, r"shape \(2, 3\), not \(3, 2\)"),
        (CLEAN, {"shape": (4, 4)}, "holds 6 values"),
        (GRID.tobytes(), {}, "binary"),
        (npy(GRID)[:-9], {}, "Cannot read"),
        (npy(np.array([{}])), {}, "Cannot read"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "Cannot read"),
    ],
    ids=range(13),
)
def test_bad_files(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **options)


def test_a_gzip_bomb_is_refused_without_being_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.physics.io.MAX_BYTES", 60 << 20)
    bomb = gzip.compress(b"1\n" * (1 << 20)) * 1000
    tracemalloc.start()
    with pytest.raises(ValueError, match="more than"):
        read(tmp_path, bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20


@pytest.mark.parametrize("start", [b"", b"1 2\n" * 9])
def test_a_flood_of_lines_without_values_is_refused(tmp_path, start):
    with pytest.raises(ValueError, match="lines hold no values"):
        read(tmp_path, gzip.compress(start + b"\n" * (1 << 22)))


@pytest.mark.parametrize("space", " \t")
def test_a_first_row_with_a_stray_word_is_no_title(tmp_path, space):
    rows = "1.5 2 3\n4 5 6\n7 8 9\n".replace(" ", space)
    assert read(tmp_path, "size 3 x 3\n" + rows).shape == (3, 3)
    with pytest.raises(ValueError, match="line 1 has 4"):
        read(tmp_path, "about " + rows)


def test_endless_lines_and_too_many_values_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.physics.io.MAX_LINE_LENGTH", 1 << 20)
    with pytest.raises(ValueError, match="line 2 is past the limit of 1,048,576 characters"):
        read(tmp_path, "1\n" + "1 " * (2 << 20))
    monkeypatch.setattr("tpuapps.physics.io.MAX_BYTES", 4000)
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 100)
    with pytest.raises(ValueError, match="values take more than"):
        read(tmp_path, "1\n" * 1000)


@pytest.mark.parametrize(
    "options",
    [{}, {"index": False, "header": list("abc")}, {"sep": ";", "decimal": ",", "lineterminator": "\r\n"}],
)
def test_long_text_is_read_in_blocks(tmp_path, monkeypatch, options):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 100)
    grid = np.random.default_rng(0).random((50, 3))
    lines = pd.DataFrame(grid).to_csv(**options).splitlines(keepends=True)
    lines.insert(30, "# half way\n")
    np.testing.assert_array_equal(read(tmp_path, "".join(lines)), grid)
    with pytest.raises(ValueError, match=r"line 45 has \d values, but line 2 has 3"):
        read(tmp_path, "".join([*lines[:44], "7\n", *lines[44:]]))


def test_one_decimal_mark_holds_for_all_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 16)
    with pytest.raises(ValueError, match="both commas and points"):
        read(tmp_path, "1,5;2,5\n" * 20 + "1.234;5\n" * 20)


PIECES = [*"0123456789.,;|-+eD \t\n\r\"'#%/x\xe9\xa0\x0c", "nan", "sep=", "#N/A", "\n,0,1\n"]


@given(pieces=st.lists(st.sampled_from(PIECES), max_size=40), block=st.sampled_from([2, 1000]))
@examples(300)
@pytest.mark.filterwarnings("ignore:Line")
def test_any_text_is_a_grid_or_a_clear_error(tmp_path_factory, pieces, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpuapps.storage.text.BLOCK_BYTES", block)
        patch.setattr("tpuapps.physics.io._HEADING_LINES", 1)
        assert_grid_or_clear_error(tmp_path_factory.getbasetemp(), "".join(pieces))


@given(
    content=st.sampled_from([npy(GRID), gzip.compress(npy(GRID), mtime=0), CLEAN.encode("utf-16")]),
    start=st.integers(0, 90),
    removed=st.integers(0, 4),
    added=st.binary(max_size=3) | st.sampled_from([b"(", b"[]", b"-", b"9" * 20, b"'", b",", b"{}", b"()"]),
)
@examples(300)
@pytest.mark.filterwarnings("ignore")
def test_any_damaged_file_is_a_grid_or_a_clear_error(tmp_path_factory, content, start, removed, added):
    damaged = content[:start] + added + content[start + removed :]
    assert_grid_or_clear_error(tmp_path_factory.getbasetemp(), damaged)


def assert_grid_or_clear_error(folder, content):
    try:
        assert read(folder, content).dtype.kind in "biufc"
    except ValueError as error:
        assert str(error).startswith(f"Cannot read a grid from {folder}")
