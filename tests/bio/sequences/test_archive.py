import numpy as np
import pytest

from tpuapps.bio.sequences.archive import open_archive, pack_texts, unpack_texts, write_archive

ARRAYS = {"a": np.arange(6).reshape(2, 3).T, "none": np.zeros(0, np.int32), "names": pack_texts(["é\n", ""])}


@pytest.fixture
def path(tmp_path):
    write_archive(tmp_path / "x.tdb", "test index", 2, ARRAYS.items(), {"k": 3})
    return tmp_path / "x.tdb"


def test_arrays_come_back_mapped(path):
    arrays, facts = open_archive(path, "test index", 2)
    np.testing.assert_equal(arrays, ARRAYS)
    assert (facts, unpack_texts(arrays["names"])) == ({"k": 3}, ["é\n", ""])
    assert not arrays["a"].flags.writeable


def test_any_changed_or_missing_byte_is_an_error(path):
    content = path.read_bytes()
    for place in range(len(content)):
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :],
        ):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                open_archive(path, "test index", 2)


def test_other_kinds_versions_and_compression_are_refused(path):
    with pytest.raises(ValueError, match="is a test index, not a database"):
        open_archive(path, "database", 2)
    with pytest.raises(ValueError, match=r"has format 2.*reads 1"):
        open_archive(path, "test index", 1)
    with pytest.raises(ValueError, match="cannot be compressed"):
        write_archive(path.with_suffix(".gz"), "test index", 2, [])
