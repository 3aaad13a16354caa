import contextlib
import gzip
import io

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


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.physics.files.MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="more than"):
        read(tmp_path, gzip.compress(b"1\n" * 1000))


@given(text=st.text('0123456789.,;-e \t\n"#xé', max_size=40))
@examples(300)
@pytest.mark.filterwarnings("ignore:Line")
def test_any_text_is_a_grid_or_a_clear_error(tmp_path_factory, text):
    with contextlib.suppress(ValueError):
        assert read(tmp_path_factory.getbasetemp(), text).size
