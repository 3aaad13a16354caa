"""Databases that are read a part at a time: under a memory limit, and by a cluster's workers."""

import gzip
import io
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tests import processes
from tests.bio.helpers import AMINO_ACIDS, mutated, random_sequence, reference_scores
from tpuapps import bio
from tpuapps.bio.sequences import database as databases
from tpuapps.bio.sequences import partitions
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.bio.sequences.records import join_chunks

pytest.importorskip("numba")

RANDOM = np.random.default_rng(7)
QUERIES = [random_sequence(RANDOM, 60, AMINO_ACIDS) for _ in range(3)]
# Every seventh is a relative, and the last three tie for the best hit of the first query.
TARGETS = [
    mutated(RANDOM, QUERIES[n % 3], 0.2, AMINO_ACIDS) + "*"
    if n % 7 == 0
    else random_sequence(RANDOM, n, AMINO_ACIDS)
    for n in range(150)
] + [QUERIES[0]] * 3
TEXT = "".join(f">t{n} title {n}\n{letters[:50]}\n{letters[50:]}\n" for n, letters in enumerate(TARGETS))
SMALL = {"memory_limit": "32kB"}
OPTIONS = {"columns": "std stitle slen cigar", "max_hits": 4, "strategy": "native"}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "database.faa").write_text(TEXT)
    return tmp_path / "database.faa"


def hits_in_memory(**options):
    hits = bio.search(QUERIES, bio.read(io.StringIO(TEXT)), **OPTIONS | options)
    assert hits["sseqid"][:3].tolist() == ["t150", "t151", "t152"]
    assert len(hits) == 12
    return hits


@pytest.mark.parametrize("exhaustive", [False, True])
def test_search_of_a_file_in_parts(path, exhaustive):
    with ta.config(**SMALL), ta.profile() as profile:
        hits = bio.search(QUERIES, path, exhaustive=exhaustive, **OPTIONS)
    assert sum(step.operation == "bio.search.traceback" for step in profile.steps) > 2
    pd.testing.assert_frame_equal(hits, hits_in_memory(exhaustive=exhaustive))


def test_scores_of_a_file_in_parts(path):
    expected = reference_scores(
        QUERIES, [t or "*" for t in TARGETS], "local", matrix="", gap_open=12, gap_extend=1
    )
    with ta.config(**SMALL):
        np.testing.assert_array_equal(bio.scores(QUERIES, path, strategy="native"), expected)
        paired = bio.scores(QUERIES * 51, path, pairwise=True, strategy="native")
        np.testing.assert_array_equal(paired, expected[np.arange(153) % 3, np.arange(153)])
        assert bio.scores([], path, strategy="native").shape == (0, 153)
        assert bio.search([], path, strategy="native").empty


def test_both_strands_in_parts(tmp_path, monkeypatch):
    gene = random_sequence(RANDOM, 40)
    genome = {"a": "TT" + gene, "b": "ACCA" * 9, "c": bio.reverse_complement(gene) + "G"}
    (tmp_path / "genome.fa").write_text("".join(f">{name}\n{letters}\n" for name, letters in genome.items()))
    monkeypatch.setattr(partitions, "_MOST_BYTES", 70)
    arguments = gene, tmp_path / "genome.fa"
    plan = ta.explain(bio.search, *arguments, plan_for="tpu-v5e")
    assert [step.strategy for step in plan.steps] == ["shift", "conv", "wavefront"]
    hits = bio.search(*arguments, columns="sseqid sstart send", strategy="native")
    assert hits.values.tolist() == [["a", 3, 42], ["c", 40, 1]]


def test_a_database_outlives_its_file_and_its_process(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 999)
    (path := tmp_path / "database.gz").write_bytes(gzip.compress(TEXT.encode()))
    with ta.config(**SMALL):
        database = bio.Database(path)
    path.unlink()
    assert len(database._content.parts) > 2
    assert repr(database) == f"<Database: 153 sequences, {sum(map(len, TARGETS)):,} letters>"
    for same in (database, pickle.loads(pickle.dumps(database))):
        pd.testing.assert_frame_equal(bio.search(QUERIES, same, **OPTIONS), hits_in_memory())
        assert [record.sequence for record in same.sequences] == TARGETS


@pytest.mark.parametrize("opener", [open, partial(gzip.open, compresslevel=1)], ids=["plain", "gzip"])
def test_memory_stays_near_the_limit(tmp_path, opener, monkeypatch):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 1 << 15)  # to scale with so small a limit
    limit, letters = 3 << 19, random_sequence(RANDOM, 8000, AMINO_ACIDS)
    with opener(tmp_path / "large.faa", "wt") as file:
        file.writelines([f">decoy\n{letters}\n"] * (3 * limit // 8000) + [TEXT])
    hits_in_memory()  # loads the kernels
    tracemalloc.start()
    try:
        with ta.config(memory_limit=limit):
            hits = bio.search(QUERIES[:1], tmp_path / "large.faa", **OPTIONS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert hits["sseqid"][:3].tolist() == ["t150", "t151", "t152"]
    assert peak < 2 * limit


@pytest.mark.parametrize(
    ("ending", "message"),
    [(">x\nMK\nA>y\n", r"line 462, record 154 \('x'\)"), (">x\nMK1\n", "record 'x' has '1' at position 2")],
)
def test_errors_in_a_late_part_count_from_the_top(path, ending, message):
    path.write_text(TEXT + ending)
    with ta.config(**SMALL), pytest.raises(ValueError, match=message):
        bio.scores(QUERIES, path)


def test_a_file_in_parts_has_one_encoding(path):
    path.write_bytes(
        TEXT.replace(">t150", ">Ã©").replace(">t1\n", ">São\n").replace(">t1 ", ">São ").encode("cp1252")
    )
    with ta.config(**SMALL), pytest.warns(UserWarning, match="Windows-1252"):
        assert bio.search(QUERIES[:1], path, **OPTIONS)["sseqid"][0] == "Ã©"


def test_a_file_that_changes_is_refused(path):
    first = partitions.byte_ranges(path, len(TEXT), 1000)[0]
    path.write_text(TEXT + TEXT)
    with pytest.raises(ValueError, match="must not change"):
        list(first())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["\n>b >c\n", "\r\n>\r\n", "\n >d\n", "\n; >e\n", "AC", "\n"])),
    st.integers(1, 20),
)
def test_byte_ranges_hold_every_record_once(tmp_path_factory, parts, step):
    content = (">a\n" + "".join(parts)).encode()
    (path := tmp_path_factory.getbasetemp() / "ranges.fa").write_bytes(content)
    chunks = [chunk for part in partitions.byte_ranges(path, len(content), step) for chunk in part()]
    assert list(join_chunks(chunks)) == list(bio.read(path))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9))))
def test_spans_travel_with_only_their_letters(places):
    starts, lengths = np.array(places, np.int64).reshape(-1, 2).T
    sent = pickle.loads(pickle.dumps(Spans(np.arange(40, dtype=np.uint8), starts, lengths)))
    expected = [list(range(start, start + length)) for start, length in places]
    assert [sent.letters(index).tolist() for index in range(len(sent))] == expected
    assert len(sent.codes) == len(set().union(*expected))


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "env": {"PYTHONPATH": str(processes.ROOT)},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_clusters_workers_read_the_file(client, path, monkeypatch):
    hits, scores = hits_in_memory(), bio.scores(QUERIES, TARGETS, strategy="native")
    monkeypatch.setattr(databases, "_LEAST_TASK_CELLS", 1)  # so that the queries are cut as well
    with ta.config(cluster=client, **SMALL):
        with monkeypatch.context() as here, ta.profile() as profile:
            # The worker is another process, and keeps its reader.
            here.setattr(partitions, "read_chunks", None)
            here.setattr(databases, "read_chunks", None)
            pd.testing.assert_frame_equal(bio.search(QUERIES, path, **OPTIONS), hits)
            np.testing.assert_array_equal(bio.scores(QUERIES, path, strategy="native"), scores)
        assert {step.device for step in profile.steps} == {"cluster"}
        batches = {step.operation: step.batches for step in profile.steps}
        assert batches["bio.search"] > batches["bio.read"] > 2

        # Workers that do not have the file are sent its records.
        ranges = partitions.byte_ranges
        monkeypatch.setattr(
            partitions, "byte_ranges", lambda _, *rest: ranges(path.with_name("absent"), *rest)
        )
        monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 999)
        pd.testing.assert_frame_equal(bio.search(QUERIES, path, **OPTIONS), hits)
