"""Stored databases."""

import pickle

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.bio.helpers import AMINO_ACIDS, mutated, random_sequence
from tests.bio.search.blast import written
from tpuapps import bio
from tpuapps.bio.search import index, targets
from tpuapps.cli import main

RANDOM = np.random.default_rng(4)
PROTEINS = {f"é{n}": random_sequence(RANDOM, 3 * n, AMINO_ACIDS) + "qqqqqqqq" for n in range(60)}
QUERIES = [mutated(RANDOM, PROTEINS[f"é{n}"].upper(), 0.2, AMINO_ACIDS) for n in (20, 59)]


@pytest.mark.parametrize("limit", [None, "32kB"])
def test_a_stored_database_needs_no_masking_and_no_indexing(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 999)
    source, path = written(PROTEINS, tmp_path / "db.faa"), tmp_path / "db"
    expected = bio.search(QUERIES, source, columns="std stitle sseq")
    with ta.config(memory_limit=limit):
        bio.Database(source).save(path)
    stored = bio.Database(path)
    assert hasattr(stored._content, "parts") == (limit is not None)
    assert list(stored.sequences) == list(bio.read(source))
    np.testing.assert_array_equal(bio.scores(path, path)[:9], bio.scores(source, source)[:9])
    pd.testing.assert_frame_equal(
        bio.search(QUERIES, pickle.loads(pickle.dumps(stored)), columns="std stitle sseq"), expected
    )
    pd.testing.assert_frame_equal(
        bio.search(QUERIES, stored, mask=False), bio.search(QUERIES, source, mask=False)
    )

    masked, sizes = targets.masked, []
    monkeypatch.setattr(
        targets, "masked", lambda spans, *rest: sizes.append(len(spans)) or masked(spans, *rest)
    )
    monkeypatch.setattr(index.Seed, "indexed", lambda *_: pytest.fail("indexed again"))
    pd.testing.assert_frame_equal(bio.search(QUERIES, path, columns="std stitle sseq"), expected)
    assert (len(expected), set(sizes)) == (2, {len(QUERIES)})
    pytest.importorskip("numba")
    with ta.config(memory_limit="256kB"):
        hits = bio.search(QUERIES, path, columns="std stitle sseq", strategy="native")
    pd.testing.assert_frame_equal(hits, expected)


@pytest.mark.parametrize("sequences", [[], [""], [bio.Record("r", "r one", "ACGT", [1, 2, 3, 4])]])
def test_odd_databases_come_back_and_can_replace_themselves(tmp_path, sequences):
    bio.Database(sequences).save(path := tmp_path / "db.tdb")
    bio.Database(path).save(path)
    assert list(bio.Database(path).sequences) == list(bio.Database(sequences).sequences)
    assert bio.search("ACGT" * 9, path).empty
    with pytest.raises(ValueError, match="is a stored database"):
        bio.read(path)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    written(PROTEINS, tmp_path / "db.faa"), written({"q": QUERIES[0]}, tmp_path / "q.faa")
    assert main(["makedb", "db.faa", "-o", "db.faa"]) == 2
    assert main(["makedb", "db.faa", "-o", "db.tdb"]) == 0
    assert (
        main(["search", "q.faa", "db.tdb", "--outfmt", "6 qaccver saccver", "--no-mask", "--max-hsps", "1"])
        == 0
    )
    assert capsys.readouterr().out == "q\té20\n"
    content = (tmp_path / "db.tdb").read_bytes()
    for damaged in (content[:-9], b"", b">" + content[1:], content[:999] + b"?" + content[1000:]):
        (tmp_path / "db.tdb").write_bytes(damaged)
        assert main(["search", "q.faa", "db.tdb"]) == 2
        assert "damaged" in capsys.readouterr().err
