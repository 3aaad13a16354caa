import io
import subprocess

import numpy as np
import pandas as pd
import pytest
from Bio.Align import substitution_matrices

import tpuapps as ta
from tests.bio.helpers import AMINO_ACIDS, BLOSUM62, aligner, mutated, needs, random_sequence, rescored
from tpuapps import bio
from tpuapps.bio.align import paths
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.search import prefilter
from tpuapps.bio.search.regions import PrefilterProblem
from tpuapps.bio.sequences.database import encode

PROTEIN = {"matrix": "BLOSUM62", "gap_open": 12, "gap_extend": 1}
COLUMNS = [
    "qseqid",
    "sseqid",
    "pident",
    "length",
    "mismatch",
    "gapopen",
    "qstart",
    "qend",
    "sstart",
    "send",
    "evalue",
    "bitscore",
]


@pytest.fixture(scope="module")
def family():
    """Three queries, each with two relatives among unrelated proteins."""
    rng = np.random.default_rng(3)
    queries = {f"q{n}": random_sequence(rng, 55 + n, AMINO_ACIDS) for n in range(3)}
    database = {f"other{n}": random_sequence(rng, 12 * n, AMINO_ACIDS) for n in range(6)}
    for name, query in queries.items():
        database[f"{name}.near"] = mutated(rng, query, 0.1, AMINO_ACIDS) + "*"
        database[f"{name}.far"] = "MKV" + mutated(rng, query[8:], 0.2, AMINO_ACIDS)
    return queries, database


def check_family(hits, queries, database):
    assert hits["sseqid"].tolist() == [f"{name}.{kind}" for name in queries for kind in ("near", "far")]
    for hit in hits.itertuples():
        query, target = queries[hit.qseqid], database[hit.sseqid].rstrip("*")
        parts = query[hit.qstart - 1 : hit.qend], target[hit.sstart - 1 : hit.send]
        assert (
            hit.score
            == aligner("local", **PROTEIN).score(query, target)
            == rescored(hit.cigar, *parts, **PROTEIN)
        )
        assert (hit.slen, hit.gapopen) == (len(target), hit.cigar.count("I") + hit.cigar.count("D"))


@pytest.mark.parametrize(("strategy", "plan"), [("gather", "cpu"), ("auto", "tpu-v5e")])
def test_search_finds_relatives(backend, family, strategy, plan):
    with ta.config(plan_for=plan), ta.profile() as profile:
        hits = bio.search(*family, columns="std score cigar slen", strategy=strategy)
    assert profile.steps[0].strategy == ("conv" if plan != "cpu" else strategy)
    check_family(hits, *family)


def test_native_exhaustive_and_batched_searches_agree(family):
    pytest.importorskip("numba")
    options = {"columns": "std score cigar slen", "strategy": "native"}
    hits = bio.search(*family, **options)
    check_family(hits, *family)
    pd.testing.assert_frame_equal(bio.search(*family, exhaustive=True, **options), hits)
    with ta.config(memory_limit="20kB"):
        pd.testing.assert_frame_equal(bio.search(family[0], bio.Database(family[1]), **options), hits)
    with ta.config(backend="numpy"):
        pd.testing.assert_frame_equal(bio.search(*family, **options | {"strategy": "gather"}), hits)
    with ta.config(memory_limit="3kB"), ta.profile() as profile:
        assert len(bio.search(family[0], ["P" * 3000], strategy="native")) == 0
    assert profile.steps[0].batches > 1


@pytest.mark.parametrize("strategy", ["conv", "gather", "native"])
@pytest.mark.parametrize("limit", ["1GB", "300kB"])
def test_prefilter_keeps_the_pairs_that_a_plain_loop_keeps(backend, strategy, limit):
    if strategy == "native":
        pytest.importorskip("numba")
    rng = np.random.default_rng(5)
    queries = [random_sequence(rng, length, AMINO_ACIDS) for length in (5, 33, 48, 150, 560)]
    targets = [random_sequence(rng, length, AMINO_ACIDS) for length in (1, 31, 64, 90, 1100, 12, 20, 40)]
    matrix = np.pad(np.array(BLOSUM62)[:20, :20], (0, 1))

    def best_window(query, target):
        rows = np.array([AMINO_ACIDS.index(letter) for letter in query] + [20] * 32)
        columns = np.array([20] * 32 + [AMINO_ACIDS.index(letter) for letter in target] + [20] * 32)
        views = np.lib.stride_tricks.sliding_window_view(columns, 32)
        return max(
            matrix[rows[at : at + 32], views].sum(axis=1).max()
            for at in range(0, max(len(query) - 16, 1), 16)
        )

    inputs = [encode(queries, "queries"), encode(targets, "targets")]
    enough = np.array([5, 9, 11, 13, 15])  # all below the thresholds of chance
    problem = PrefilterProblem(
        inputs[0].spans, inputs[1].spans, resolve_scoring("test", inputs), enough, np.full(5, 2000)
    )
    with ta.config(memory_limit=limit):
        regions = prefilter.PREFILTER.run(problem, strategy)
    expected = np.argwhere(
        [[best_window(query, t) >= low for t in targets] for query, low in zip(queries, enough, strict=True)]
    )
    assert 8 < len(expected) < 32
    np.testing.assert_array_equal(np.c_[regions.queries, regions.targets], expected)


@pytest.mark.parametrize(
    ("letters", "costs"),
    [
        ("AC", {"match": 2, "mismatch": -3, "gap_open": 2, "gap_extend": 1}),
        ("ACGTN", {"match": 1, "mismatch": -1, "gap_open": 1, "gap_extend": 0}),
        (AMINO_ACIDS, {}),
    ],
)
def test_native_paths_break_ties_as_the_wavefront_does(letters, costs):
    pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    queries = [random_sequence(rng, length, letters) for length in range(70)]
    # Long gaps cross from one lane's columns into those of the next.
    targets = [
        query[:20] + letters[0] * rng.integers(25) + query[rng.integers(20, 30) :] for query in queries
    ]
    targets = [mutated(rng, target, 0.2, letters) for target in targets]
    inputs = [encode(queries + targets, "queries"), encode(targets + queries, "targets")]
    pairs = Pairs(inputs[0].spans, inputs[1].spans, resolve_scoring("test", inputs, **costs))
    with ta.config(backend="numpy"):
        expected = paths.SEARCH_ALIGN.run(pairs, "gather")
    assert (expected["gaps"] > 0).sum() > 20
    pd.testing.assert_frame_equal(paths.SEARCH_ALIGN.run(pairs, "native"), expected)


@pytest.mark.exhaustive
def test_native_paths_past_16_bits():
    pytest.importorskip("numba")
    hits = bio.search("W" * 3100, "W" * 1500 + "PPP" + "W" * 1600, columns="score cigar", strategy="native")
    assert hits.values.tolist() == [[3100 * 11 - 14, "1500=3D1600="]]


def test_large_pairs_are_traced_apart(family, monkeypatch):
    monkeypatch.setattr(paths, "_MOST_NATIVE_CELLS", 3000)
    with ta.profile() as profile:
        check_family(bio.search(*family, columns="std score cigar slen"), *family)
    assert [step.operation for step in profile.steps].count("bio.search.align") == 2


def test_dna_is_searched_on_both_strands_of_a_long_target():
    rng = np.random.default_rng(0)
    gene = random_sequence(rng, 60)
    genome = (
        random_sequence(rng, 3000) + gene + random_sequence(rng, 2000) + bio.reverse_complement(gene[:40])
    )
    hits = bio.search(gene, {"genome": genome}, columns="qstart qend sstart send sstrand qcovhsp")
    assert hits.values.tolist() == [[1, 60, 3001, 3060, "plus", 100], [1, 40, 5100, 5061, "minus", 67]]


def test_limits_and_empty_results(family):
    assert bio.search(*family, max_hits=1)["sseqid"].tolist() == ["q0.near", "q1.near", "q2.near"]
    for exhaustive in (False, True):
        for arguments in [(*family, 1e-300), ([], family[1]), (family[0], []), ([""], [""])]:
            hits = bio.search(*arguments, exhaustive=exhaustive)
            assert (len(hits), list(hits.columns)) == (0, COLUMNS)


def test_plan_shows_every_stage(family):
    plan = ta.explain(bio.search, *family, plan_for="tpu-v5e")
    assert [step.strategy for step in plan.steps] == ["conv", "wavefront", "wavefront"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap_open": 3}, r"no E-values.*\(12, 1\)"),
        ({"columns": ["qseqid", "colour"]}, "Choose from"),
        ({"evalue": -1}, "evalue is -1"),
        ({"max_hits": 0}, "max_hits is 0"),
        ({"strategy": "fast"}, "no strategy 'fast'"),
        ({"queries": "ACGT" * 10}, "look like dna"),
    ],
)
def test_bad_input(family, options, message):
    with pytest.raises(ValueError, match=message):
        bio.search(**{"queries": family[0], "database": family[1]} | options)


def written(sequences, path):
    path.write_text("".join(f">{record.id}\n{record.sequence.rstrip('*')}\n" for record in sequences))
    return path


def blast(tmp_path, program, queries, database, *options):
    kind = "prot" if program == "blastp" else "nucl"
    subprocess.run(
        ["makeblastdb", "-in", database, "-dbtype", kind, "-out", tmp_path / "db"],
        check=True,
        capture_output=True,
    )
    command = [
        program,
        "-query",
        queries,
        "-db",
        tmp_path / "db",
        "-evalue",
        "1e-10",
        "-outfmt",
        "6 std score",
        *options,
    ]
    table = pd.read_csv(io.BytesIO(subprocess.check_output(command)), sep="\t", names=[*COLUMNS, "score"])
    return table.drop_duplicates(["qseqid", "sseqid"])


def check_against_blast(ours, theirs):
    both = theirs.merge(
        ours.drop_duplicates(["qseqid", "sseqid"]), on=["qseqid", "sseqid"], suffixes=("_blast", "")
    )
    assert len(both) >= 0.98 * len(theirs) > 5
    same = both[(both["score"] == both["score_blast"]) & (both["evalue_blast"] > 0)]
    assert len(same) > 5
    np.testing.assert_allclose(same["evalue"], same["evalue_blast"], rtol=0.1)
    np.testing.assert_allclose(same["bitscore"], same["bitscore_blast"], atol=1)
    ends = ["qstart", "qend", "sstart", "send"]
    assert (same[ends].to_numpy() == same[[f"{end}_blast" for end in ends]].to_numpy()).mean() > 0.9


@needs("blastp")
@pytest.mark.parametrize("matrix", ["BLOSUM62", "BLOSUM45", "PAM70"])
def test_proteins_match_blastp(data, tmp_path, matrix):
    pytest.importorskip("numba")
    pytest.importorskip("scoring_matrices")
    queries = written(
        bio.read(data / "sequences/proteins/mmseqs2_QUERY.fasta")[:14], tmp_path / "queries.faa"
    )
    database = written(
        bio.read(data / "sequences/proteins/938293.PRJEB85.HG003687.faa"), tmp_path / "database.faa"
    )
    theirs = blast(tmp_path, "blastp", queries, database, "-comp_based_stats", "0", "-matrix", matrix)
    check_against_blast(bio.search(queries, database, 1e-9, columns="std score", matrix=matrix), theirs)


@needs("blastn")
def test_dna_matches_blastn(data, tmp_path):
    pytest.importorskip("numba")
    queries = written(bio.read(data / "sequences/dna/lambda_reads_1.fq.gz")[:100], tmp_path / "queries.fa")
    genome = written(bio.read(data / "sequences/dna/lambda_virus.fa"), tmp_path / "genome.fa")
    theirs = blast(tmp_path, "blastn", queries, genome, "-task", "blastn", "-dust", "no")
    check_against_blast(bio.search(queries, genome, 1e-9, columns="std score", strategy="native"), theirs)


def test_recall_on_the_proteome(data):
    pytest.importorskip("numba")
    proteome = bio.Database(data / "sequences/proteins/938293.PRJEB85.HG003687.faa")
    found, wanted = (
        {
            pair
            for pair in bio.search(
                proteome.sequences[::40], proteome, 1e-10, exhaustive=flag, columns="qseqid sseqid"
            ).itertuples(False)
            if pair[0] != pair[1]
        }
        for flag in (False, True)
    )
    assert found <= wanted
    assert len(found) >= 0.98 * len(wanted) > 50


@pytest.mark.parametrize("given", [{"gap_open": 16}, {"gap_extend": 2}])
def test_each_gap_cost_defaults_to_the_matrixs_own(given):
    options = {"matrix": "BLOSUM45", "exhaustive": True, "strategy": "gather"}
    with ta.config(backend="numpy"):
        hits = bio.search("MKWCHAYWCKW", "MKWCHGGAYWCKW", **options, **given, columns="score cigar")
    scoring = {"matrix": substitution_matrices.load("BLOSUM45"), "gap_open": 16, "gap_extend": 2}
    assert hits.values.tolist() == [
        [aligner("local", **scoring).score("MKWCHAYWCKW", "MKWCHGGAYWCKW"), "5=2D6="]
    ]
