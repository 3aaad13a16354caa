import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from Bio.Align import substitution_matrices
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tests.bio.helpers import AMINO_ACIDS, BLOSUM62, aligner, mutated, random_sequence, rescored
from tests.bio.search.blast import COLUMNS, ENDS, PLAIN, tandem_repeats
from tpuapps import bio
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.search import alignments, seeds, traceback
from tpuapps.bio.search import hits as finding
from tpuapps.bio.search.index import SEEDS
from tpuapps.bio.search.masking import masked
from tpuapps.bio.search.regions import PREFILTER, problem_of
from tpuapps.bio.sequences.alphabets import LETTERS
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime.planning import planner

PROTEIN = {"matrix": "BLOSUM62", "gap_open": 12, "gap_extend": 1}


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


def test_plain_hits_are_smith_watermans(backend, family):
    check_family(bio.search(*family, columns="std score cigar slen", strategy="gather", **PLAIN), *family)


@pytest.fixture(scope="module")
def domains():
    """Two domains in either order, a run of one letter beside them, and a target with only the run."""
    rng = np.random.default_rng(8)
    a, b = (f"W{random_sequence(rng, 48, AMINO_ACIDS)}W" for _ in range(2))
    database = {"swapped": f"{b}{a}", "run": "MK" + "Q" * 40, "self": a + b + "Q" * 30}
    with ta.config(backend="numpy"):
        return database["self"], database, bio.search(database["self"], database, strategy="gather")


def test_both_domains_are_found_and_no_run_but_a_copys(domains):
    assert domains[2][["sseqid", "pident"]].values.tolist() == [["self", 100], *[["swapped", 100]] * 2]
    assert sorted(domains[2][ENDS].values.tolist()) == [[1, 50, 51, 100], [1, 130, 1, 130], [51, 100, 1, 50]]
    pytest.importorskip("numba")
    for options in ({"mask": False}, {"composition": False}, {"exhaustive": True}):
        assert set(bio.search(*domains[:2], strategy="native", **options)["sseqid"]) == {"self", "swapped"}
    assert "run" in set(bio.search(*domains[:2], strategy="native", **PLAIN)["sseqid"])


def test_a_tpus_plan_gives_the_same_table(domains):
    """NumPy spares the compiling. `test_registry.py` runs each stage of this plan on the frameworks."""
    with ta.config(plan_for="tpu-v5e", backend="numpy"), ta.profile() as profile:
        pd.testing.assert_frame_equal(bio.search(*domains[:2], max_hsps=1), domains[2][:2])
    assert {step.strategy for step in profile.steps} == {"shift", "conv", "matmul", "wavefront"}


def test_native_exhaustive_and_batched_searches_agree(family, monkeypatch):
    pytest.importorskip("numba")
    options = {"columns": "std score cigar slen", "strategy": "native"}
    check_family(bio.search(*family, **options, **PLAIN), *family)
    hits = bio.search(*family, **options)
    alone = [bio.search({name: query}, family[1], **options) for name, query in family[0].items()]
    pd.testing.assert_frame_equal(pd.concat(alone, ignore_index=True), hits)
    pd.testing.assert_frame_equal(bio.search(*family, exhaustive=True, **options), hits)
    with ta.config(memory_limit="40kB"):
        pd.testing.assert_frame_equal(bio.search(family[0], bio.Database(family[1]), **options), hits)
    with ta.config(backend="numpy"):
        pd.testing.assert_frame_equal(bio.search(*family, **options | {"strategy": "gather"}), hits)
    # As in a large search: threads share the hits and the regions, and tables are made a few at a time.
    monkeypatch.setattr(seeds, "cores", lambda: 5)
    monkeypatch.setattr(seeds, "_LEAST_SHARED_HITS", 1)
    monkeypatch.setattr(finding, "partition_workers", lambda: 2)
    monkeypatch.setattr(finding, "_LEAST_SHARE", 1)
    monkeypatch.setattr(alignments, "_MOST_AT_ONCE", 1)
    pd.testing.assert_frame_equal(bio.search(*family, **options), hits)


@pytest.mark.parametrize("strategy", ["conv", "gather"])
@pytest.mark.parametrize("limit", ["1GB", "300kB"])
def test_windows_keep_the_pairs_that_a_plain_loop_keeps(backend, strategy, limit):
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

    enough = np.array([5, 9, 11, 13, 15])  # all below the thresholds of chance
    with ta.config(memory_limit=limit):
        regions = PREFILTER.run(problem_of(queries, targets, enough), strategy).regions
    expected = np.argwhere(
        [[best_window(query, t) >= low for t in targets] for query, low in zip(queries, enough, strict=True)]
    )
    assert 8 < len(expected) < 32
    np.testing.assert_array_equal(np.unique(np.c_[regions.queries, regions.targets], axis=0), expected)


@pytest.mark.parametrize("strategy", ["seeds", "native"])
@pytest.mark.parametrize(("letters", "limit"), [("ALIKRWX", "1GB"), ("ACGT", "32kB")])
def test_seeds_give_the_hits_that_a_plain_loop_gives(backend, strategy, letters, limit, monkeypatch):
    if strategy == "native":
        pytest.importorskip("numba")
    rng = np.random.default_rng(6)
    queries = [random_sequence(rng, length, letters) for length in (0, 4, 70, 33)]
    targets = [mutated(rng, queries[n % 4], 0.15, letters) for n in range(12)]
    problem, hits = problem_of(queries, targets, 22), []
    seed, table = SEEDS[problem.scoring.alphabet], problem.scoring.table
    group = {LETTERS.index(letter): name for name in seed.groups.split() for letter in name}
    query, text = problem.queries.codes, problem.targets.masked.codes

    def keys(codes):
        found = {at: tuple(group.get(codes[at + o]) for o in seed.shape) for at in range(len(codes) - 16)}
        return {at: key for at, key in found.items() if None not in key}.items()

    expected, seen = [], set()
    for (row, one), (column, other) in itertools.product(keys(query), keys(text)):
        if one == other and (row // 16, column - row) not in seen:
            seen.add((row // 16, column - row))
            scores = table[query[row - 22 : row + 26], text[column - 22 : column + 26]].tolist()
            best = max(itertools.accumulate(scores, lambda run, score: max(run + score, 0), initial=0))
            expected += [[row, column, best]] * (best >= 22)
    monkeypatch.setattr(seeds, "_candidates", lambda _, found: hits.extend(found))
    with ta.config(memory_limit=limit):
        PREFILTER.run(problem, strategy)
    assert len(expected) > 10
    assert sorted(np.hstack(hits).T.tolist()) == expected


@pytest.mark.parametrize("strategy", ["shift", "host"])
def test_masks_do_not_depend_on_pieces_or_neighbours(backend, strategy):
    flank = "GATTACAGGCTTAACCGTAGCATTGGC"
    for alphabet, sequence, expected in (
        ("protein", "MKVLAWHE" + "QQQPQQQ" * 9 + "GFDSTRIC", "MKVLAWHE" + "X" * 63 + "GFDSTRIC"),
        ("dna", flank + "AT" * 40 + flank, flank + "N" * 80 + flank),
    ):
        with ta.config(memory_limit="5kB"):
            found = masked(encode([sequence, "A" * 5, "A" * 5] * 4, "test").spans, alphabet, strategy)
        assert ["".join(LETTERS[c] for c in found.letters(n)) for n in range(12)] == [
            expected,
            "A" * 5,
            "A" * 5,
        ] * 4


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
    pairs = traceback.Tracing(inputs[0].spans, inputs[1].spans, resolve_scoring("test", inputs, **costs))
    for diagonals in (None, np.sort(rng.integers(-30, 30, (140, 2)))):
        pairs = replace(pairs, diagonals=diagonals)
        with ta.config(backend="numpy"):
            expected = traceback.TRACE.run(pairs, "gather")
        assert (expected.moves > 1).sum() > 30
        np.testing.assert_equal(traceback.TRACE.run(pairs, "native"), expected)


def test_native_paths_past_16_bits():
    pytest.importorskip("numba")
    targets = ["W" * 1500 + "PPP" + "W" * 1600, "W" * 30]
    hits = bio.search("W" * 3100, targets, exhaustive=True, columns="score cigar", strategy="native", **PLAIN)
    assert hits.values.tolist() == [[3100 * 11 - 14, "1500=3D1600="], [330, "30="]]


def test_a_cpu_rehearses_a_large_traceback_in_its_own_shapes():
    spans = (encoded := encode([AMINO_ACIDS * 40] * 300, "test")).spans
    pairs = traceback.Tracing(spans, spans, resolve_scoring("test", [encoded]))
    with ta.config(plan_for="gpu-h100", backend="numpy"):
        small, large = (
            {
                piece.options["form"]
                for piece in planner.decide("test", traceback.TRACE.strategies, some, "wavefront").pieces
            }
            for some in (traceback.TRACE.example(), pairs)
        )
    assert (small, large) == ({"product"}, {"lookup"})


def test_large_pairs_are_traced_apart(family, monkeypatch):
    monkeypatch.setattr(traceback, "_MOST_NATIVE_CELLS", 3000)
    with ta.profile() as profile:
        check_family(bio.search(*family, columns="std score cigar slen", **PLAIN), *family)
    assert [step.operation for step in profile.steps].count("bio.search.traceback") == 2


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([0, 7, 900])), min_size=1, max_size=6),
    st.booleans(),
    st.integers(1, 7),
)
def test_every_copy_of_a_gene_is_a_row(copies, exhaustive, most):
    pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    gene, genome, expected = random_sequence(rng, 80), "", []
    for is_reverse, space in copies:
        genome += random_sequence(rng, space) + (bio.reverse_complement(gene) if is_reverse else gene)
        expected.append([1, 80, *[len(genome) - 79, len(genome)][:: -1 if is_reverse else 1]])
    options = {"evalue": 1e-8, "exhaustive": exhaustive, "strategy": "native"}
    hits = bio.search(gene, genome, **options)
    assert sorted(hits[ENDS].values.tolist()) == sorted(expected)
    pd.testing.assert_frame_equal(bio.search(gene, genome, max_hsps=most, **options), hits[:most])


@pytest.mark.parametrize("letters", [AMINO_ACIDS, "ACGT"])
def test_overlapping_alignments_are_the_same_on_every_strategy(backend, letters):
    pytest.importorskip("numba")
    repeats, options = tandem_repeats(letters), {"evalue": 1e-8, "columns": "std score cigar"}
    hits = bio.search(*repeats, strategy="native", **options)
    assert len(hits) == 3
    pd.testing.assert_frame_equal(bio.search(*repeats, strategy="seeds", **options), hits)
    if backend == "numpy":
        pd.testing.assert_frame_equal(bio.search(*repeats, strategy="conv", **options), hits)
        options["strategy"] = "native"
        pd.testing.assert_frame_equal(bio.search(*repeats, exhaustive=True, **options), hits)
        for most in (1, 2):
            pd.testing.assert_frame_equal(bio.search(*repeats, max_hsps=most, **options), hits[:most])


def test_periodic_sequences_take_few_rounds():
    pytest.importorskip("numba")
    unit = random_sequence(np.random.default_rng(0), 23)
    with ta.profile() as profile:
        hits = bio.search(unit * 60, unit * 100, strategy="native")
    assert hits[ENDS].values.tolist()[0] == [1, 1380, 1, 1380]
    assert hits["send"].max() == 2300
    assert [step.operation for step in profile.steps].count("bio.search.traceback") < 20  # for 41 full shifts


def test_a_later_alignment_goes_on_far_beyond_its_seeds():
    pytest.importorskip("numba")
    gene = random_sequence(np.random.default_rng(0), 700)
    seedless = "".join("N" if place % 6 == 0 else base for place, base in enumerate(gene[60:]))
    hits = bio.search(gene, gene + gene[:60] + seedless, strategy="native")
    assert hits[ENDS].values.tolist() == [[1, 700, 1, 700], [1, 700, 701, 1400]]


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


def test_plan_shows_every_stage_and_leaves_no_made_up_mask(domains):
    database = bio.Database(domains[1])
    plan = ta.explain(bio.search, domains[0], database, plan_for="tpu-v5e", strategy="conv")
    assert [step.strategy for step in plan.steps] == [
        "shift",
        "shift",
        "conv",
        "matmul",
        "wavefront",
    ]
    pd.testing.assert_frame_equal(bio.search(domains[0], database), domains[2])


@pytest.mark.parametrize(("plan", "strategy"), [("gpu-h100", "seeds"), ("tpu-v5e", "conv")])
def test_the_planner_chooses_the_prefilter(plan, strategy):
    problem = problem_of(["MKVL" * 100] * 500, ["HEAG" * 100] * 2000, 70)
    assert ta.explain(PREFILTER, problem, plan_for=plan).steps[0].strategy == strategy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap_open": 3}, r"no E-values.*\(12, 1\)"),
        ({"columns": ["qseqid", "colour"]}, "Choose from"),
        ({"evalue": -1}, "evalue is -1"),
        ({"max_hits": 0}, "max_hits is 0"),
        ({"strategy": "fast"}, "no strategy 'fast'"),
        ({"max_hsps": 0}, "max_hsps is 0"),
        ({"mask": "no"}, "mask is 'no'"),
        ({"genetic_code": 7}, "genetic_code is 7"),
        ({"alphabet": "dna:protein"}, "not an IUPAC nucleotide"),
        ({"matrix": substitution_matrices.load("BLOSUM80")}, "half bits"),
    ],
)
def test_bad_input(family, options, message):
    with pytest.raises(ValueError, match=message):
        bio.search(**{"queries": family[0], "database": family[1]} | options)


def test_a_mixed_database_names_the_alphabet_that_would_translate(family):
    with pytest.raises(ValueError, match="alphabet='dna:protein'"):
        bio.search("ACGT" * 10, family[1] | {"silk": "GAGAGS" * 6})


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
    options = {"matrix": "BLOSUM45", "exhaustive": True, "strategy": "gather", **PLAIN}
    with ta.config(backend="numpy"):
        hits = bio.search("MKWCHAYWCKW", "MKWCHGGAYWCKW", **options, **given, columns="score cigar")
    scoring = {"matrix": substitution_matrices.load("BLOSUM45"), "gap_open": 16, "gap_extend": 2}
    assert hits.values.tolist() == [
        [aligner("local", **scoring).score("MKWCHAYWCKW", "MKWCHGGAYWCKW"), "5=2D6="]
    ]
