import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from Bio import SeqIO
from Bio.Align import substitution_matrices
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tests.bio.helpers import (
    AMINO_ACIDS,
    MODES,
    aligner,
    check_alignment,
    mutated,
    random_sequence,
    reference_scores,
    rescored,
)
from tpuapps import bio
from tpuapps.bio.align import lanes, turns
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime import host_memory
from tpuapps.runtime.devices import host_device
from tpuapps.runtime.planning.targets import host_target

DNA = {"match": 2, "mismatch": -3, "gap_open": 5, "gap_extend": 2}
PROTEIN = {"matrix": "BLOSUM62", "gap_open": 12, "gap_extend": 1}
TENSOR = ["wavefront", "gather"]


def quick(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def problems(draw, *, reopens=True):
    letters = draw(st.sampled_from(["AC", "ACGT", "AWC*X", AMINO_ACIDS]))
    pairs = draw(
        st.lists(st.tuples(*[st.text(letters, min_size=1, max_size=10)] * 2), min_size=1, max_size=3)
    )
    gaps = draw(st.tuples(*[st.sampled_from([0, 1, 2, 5, 12, *([0.5] if reopens else [])])] * 2))
    scoring = dict(zip(["gap_open", "gap_extend"], gaps if reopens else sorted(gaps)[::-1], strict=True))
    if letters in ("AC", "ACGT"):
        scoring |= {"match": draw(st.integers(1, 5)), "mismatch": draw(st.integers(-6, 0))}
    else:
        scoring["matrix"] = "BLOSUM62"
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs], scoring


@pytest.fixture
def short_strips(monkeypatch):
    """Short sequences then span several strips, in few steps."""
    monkeypatch.setattr(lanes, "_NUMPY_SHAPES", ((3, 5),))


@pytest.fixture
def eager():
    with ta.config(backend="numpy"):
        yield


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("strategy", TENSOR)
@quick(8)
@given(problem=problems())
def test_random_problems_match_biopython(eager, short_strips, mode, strategy, problem):
    queries, targets, scoring = problem
    found = bio.scores(queries, targets, mode, strategy=strategy, **scoring)
    np.testing.assert_array_equal(found, reference_scores(queries, targets, mode, **scoring))
    alignments = bio.align(queries, targets, mode, pairwise=True, strategy=strategy, **scoring)
    for alignment, query, target in zip(alignments, queries, targets, strict=True):
        check_alignment(alignment, query, target, mode, **scoring)


@quick(150)
@given(problem=problems(reopens=False))
def test_native_scores_match_biopython(problem):
    pytest.importorskip("numba")
    queries, targets, scoring = problem
    expected = reference_scores(queries, targets, "local", **scoring)
    np.testing.assert_array_equal(bio.scores(queries, targets, strategy="native", **scoring), expected)
    in_step = bio.scores(queries, targets, pairwise=True, strategy="native", **scoring)
    np.testing.assert_array_equal(in_step, expected.diagonal())


def relatives(letters, count=9, seed=0):
    rng = np.random.default_rng(seed)
    ancestor = random_sequence(rng, 80, letters)
    return [
        mutated(rng, ancestor[rng.integers(20) : rng.integers(45, 80)], 0.15, letters) for _ in range(count)
    ]


# Each mode meets both alphabets, both strategies and both kinds of plan, without compiling every combination.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("mode", "strategy", "plan", "scoring"),
    [
        ("local", "gather", "cpu", PROTEIN),
        ("local", "wavefront", "tpu-v5e", DNA),
        ("global", "gather", "cpu", DNA | {"gap_open": 1, "gap_extend": 4}),
        ("global", "wavefront", "tpu-v5e", PROTEIN),
        ("infix", "wavefront", "cpu", PROTEIN),
        ("infix", "gather", "tpu-v5e", DNA),
        ("overlap", "gather", "cpu", DNA),
        ("overlap", "wavefront", "tpu-v5e", PROTEIN | {"gap_open": 200.5}),
    ],
)
def test_pairs_over_several_strips(backend, mode, strategy, plan, scoring):
    sequences = relatives(AMINO_ACIDS if "matrix" in scoring else "ACGT")
    options = {"mode": mode, "strategy": strategy, **scoring}
    with ta.config(plan_for=plan):
        found = bio.scores(sequences[:2], sequences, **options)
        alignments = bio.align(sequences, sequences[::-1], pairwise=True, **options)
    np.testing.assert_array_equal(found, reference_scores(sequences[:2], sequences, mode, **scoring))
    for alignment, query, target in zip(alignments, sequences, sequences[::-1], strict=True):
        check_alignment(alignment, query, target, mode, **scoring)


@pytest.mark.parametrize(("strategy", "limit"), [("wavefront", "25kB"), ("gather", "10kB")])
def test_batches_under_a_small_limit_give_the_same_answers(eager, strategy, limit):
    sequences = [sequence[:30] for sequence in relatives(AMINO_ACIDS, 3)]
    with ta.config(memory_limit=limit), ta.profile() as profile:
        found = bio.scores(sequences[:1], sequences, "global", strategy=strategy)
        alignments = bio.align(sequences[0], sequences, strategy=strategy)
    assert profile.steps[0].batches > 1
    np.testing.assert_array_equal(found, reference_scores(sequences[:1], sequences, "global", **PROTEIN))
    assert alignments == bio.align(sequences[0], sequences)


def test_a_few_very_long_targets_are_swept_alone():
    inputs = encode(["MKVLAW" * 5000], "test"), encode(["HEAG" * 75] * 190 + ["HEAG" * 2000] * 2, "test")
    pairs = lanes.Pairs(inputs[0].spans, inputs[1].spans, resolve_scoring("test", inputs), crossed=True)
    budget = ta.Budget(1 << 30, host_target(), host_device())
    groups = [members.tolist() for _, members in lanes.Packer(pairs, budget.target, False)._groups(budget)]
    assert groups == [[190], [191], [*range(96)], [*range(96, 190)]]


def test_gap_conventions():
    pair = "AAAACCCC", "AAAAGGCCCC"
    assert bio.scores(*pair, "global", **DNA).item() == 9
    assert bio.scores(*pair, "global", **DNA | {"gap_extend": 0.5}).item() == 10.5
    assert bio.align(*pair, "global", **DNA | {"gap_extend": 0.1}).score == 10.9
    assert bio.scores(*pair, "global", **DNA | {"gap_open": 1, "gap_extend": 4}).item() == 11
    assert bio.scores(*pair, "global").dtype == np.int64


def test_local_coordinates():
    found = bio.align("ACGT", "TTTACGT", **DNA)
    assert (found.score, found.target_start, found.target_end, found.cigar, found.identity) == (
        8,
        3,
        7,
        "4=",
        1,
    )


def test_scores_past_16_bits(framework):
    assert bio.scores("W" * 3000, "W" * 3000).item() == 33000


def test_native_scores_are_promoted():
    pytest.importorskip("numba")
    found = bio.scores("W" * 3000, ["W" * 3000, "W" * 11, "W" * 12, "W" * 2978 + "C"], strategy="native")
    assert found.tolist() == [[33000, 121, 132, 32758]]


def test_costs_past_16_and_32_bits(framework):
    assert bio.scores("ACGT" * 10, "ACGT" * 10, match=999_999, mismatch=-1).item() == 39_999_960
    assert bio.scores("A", "A" * 2200, "global", gap_open=10**6, gap_extend=10**6).item() == 2 - 2199 * 10**6


@pytest.mark.parametrize("strategy", TENSOR)
def test_nothing_to_align(eager, strategy):
    options = DNA | {"strategy": strategy}
    nothing = bio.align("CC", "GG", **options)
    assert (nothing.score, nothing.cigar, nothing.identity) == (0, "", 0)
    assert str(nothing).endswith("no alignment")
    expected = {"local": [0, 0, 0], "global": [-9, -9, 0], "infix": [0, -9, 0], "overlap": [0, 0, 0]}
    for mode, scores in expected.items():
        pairs = ["", "ACG", ""], ["ACG", "", ""]
        assert bio.scores(*pairs, mode, pairwise=True, **options).tolist() == scores
        alignments = bio.align(*pairs, mode, pairwise=True, **options)
        assert [alignment.score for alignment in alignments] == scores
        assert [alignment.cigar for alignment in alignments] == [
            c * bool(s) for c, s in zip(["3D", "3I", ""], scores, strict=True)
        ]
    assert bio.scores([], ["ACG"], **options).shape == (0, 1)
    assert bio.scores(["ACG"], [], **options).shape == (1, 0)
    assert bio.align([], "ACG", **options) == []


def test_letters_and_case():
    assert bio.scores(
        ["MKK", "mkk", "MXK", "MUK", "MOJ"], ["MKK", "MKK", "MXK", "MCK", "MKX"], "global", pairwise=True
    ).tolist() == [15, 15, 9, 19, 9]
    assert bio.scores(["ACGU", "ACNGT"], ["acgt", "ACNGT"], "global", pairwise=True).tolist() == [8, 5]
    assert bio.align("ACNGTA", "ACNGTA", "global").cigar == "2=1X3="
    assert bio.scores("MKL", "MKV", "global", match=1, mismatch=-1, alphabet="protein").item() == 1


@pytest.mark.parametrize(
    ("queries", "hint"), [(["data/a.fa"], "not paths"), (">a\nACGT", "StringIO"), ("ACGT\n", "line breaks")]
)
def test_text_that_is_no_sequence_gets_a_hint(queries, hint):
    with pytest.raises(ValueError, match=hint):
        bio.scores(queries, "ACGT")


def test_semi_global_meanings():
    assert [
        bio.scores("GGACGT", "ACGTCC", mode, **DNA).item() for mode in ("overlap", "infix", "global")
    ] == [8, 1, -6]


def test_batching_keeps_order(backend):
    targets = ["ACGATTTT", "ACG", "A"]
    assert bio.scores("ACGA", targets, strategy="gather", **DNA).tolist() == [[8, 6, 2]]
    assert bio.scores("ACGA", targets, "global", strategy="gather", **DNA).tolist() == [[-3, 1, -7]]


@pytest.mark.parametrize("mode", MODES)
def test_asymmetric_matrix_with_more_queries_than_targets(mode):
    values = np.random.default_rng(1).integers(-5, 6, (4, 4)).astype(float)
    queries, targets = ["ACGTTGCA", "GGATC", "TTAC"], ["CGATTGA"]
    matrix = substitution_matrices.Array("ACGT", 2, values)
    expected = reference_scores(queries, targets, mode, matrix=matrix, gap_open=4, gap_extend=1)
    frame = pd.DataFrame(values, list("ACGT"), list("acgt"))[list("tgca")]
    for ours in (frame, matrix):
        np.testing.assert_array_equal(bio.scores(queries, targets, mode, ours, 4, 1), expected)


@pytest.mark.parametrize("name", ["BLOSUM45", "BLOSUM62", "BLOSUM80", "PAM30", "NUC.4.4"])
def test_named_and_file_matrices(data, name):
    pytest.importorskip("scoring_matrices")
    matrix = substitution_matrices.load(name)
    letters = list(matrix.alphabet)
    for ours in (name.lower(), data / "sequences/matrices" / name):
        found = bio.scores(
            ["".join(letters)], ["".join(letters[::-1]), "".join(letters)], "global", ours, 30, 30
        )
        expected = reference_scores(
            ["".join(letters)],
            ["".join(letters[::-1]), "".join(letters)],
            "global",
            matrix=matrix,
            gap_open=30,
            gap_extend=30,
        )
        np.testing.assert_array_equal(found, expected)


def test_both_strands():
    target = "TTTTTGACCGTAAGCTTTTTT"
    query = "CC" + bio.reverse_complement("GACCGTAAGC") + "CCC"
    found = bio.align(query, target, strand="both")
    assert (found.strand, found.cigar, found.query_start, found.query_end, found.target_start) == (
        "-",
        "10=",
        2,
        12,
        5,
    )
    assert "query  12 GACCGTAAGC 2" in str(found)
    assert bio.align("GACCGTAAGC", target, strand="both").strand == "+"


def levenshtein(a, b):
    return -aligner("global", match=0, mismatch=-1, gap_open=1, gap_extend=1).score(a, b)


@pytest.mark.parametrize("strategy", TENSOR)
def test_edit_distance(backend, strategy):
    sequences = relatives("ACGT", 4)
    expected = [[levenshtein(a, b) for b in sequences] for a in sequences]
    found = bio.edit_distance(sequences, sequences, strategy=strategy)
    assert found.dtype == np.int64
    assert found.tolist() == expected


def test_edit_distance_options():
    assert bio.edit_distance(["kitten", ""], ["sitting", "abc"], pairwise=True).tolist() == [3, 3]
    assert bio.edit_distance("ACGT", "TTTACCTTT", mode="infix").item() == 1
    assert bio.edit_distance("ACGN", "ACGN").item() == 1
    assert bio.edit_distance("ACGN", "ACGN", alphabet="protein").item() == 0


def test_kinds_of_input(tmp_path):
    path = tmp_path / "targets.fa"
    path.write_text(">a\nACGATTTT\n>b\nACG\n")
    records = list(SeqIO.parse(path, "fasta"))
    series = pd.Series(["ACGATTTT", "ACG"], index=[7, 3])
    kinds = [
        path,
        str(path),
        records,
        iter(records),
        [r.seq for r in records],
        series,
        series.to_numpy(),
        bio.read(path),
        list(bio.read(path)),
        bio.Database(path),
    ]
    for targets in kinds:
        assert bio.scores("ACGA", targets).tolist() == [[8, 6]]
    assert [found.target_id for found in bio.align(records[1], series)] == ["7", "3"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"queries": ["MKL", "MK1L"]}, ValueError, "queries: record '1' has '1' at position 2"),
        ({"queries": ["", "-MKL"]}, ValueError, "record '1' has '-' at position 0.*Remove the gaps"),
        ({"queries": "MKé"}, ValueError, "'é' at position 2"),
        ({"match": 2}, ValueError, "'L' at position 2.*alphabet='protein'"),
        ({"queries": pd.Series(["MKL", None])}, TypeError, "record '1' is .*not a sequence"),
        ({"queries": 5}, TypeError, "got a int"),
        ({"queries": "absent.fa"}, FileNotFoundError, "absent.fa"),
        ({"mode": "semi"}, ValueError, "mode is 'semi'"),
        ({"gap_open": -11}, ValueError, "so pass 11"),
        ({"gap_extend": 1 / 3}, ValueError, "more than three decimals"),
        ({"gap_open": float("inf")}, ValueError, "finite"),
        ({"gap_open": 1e9}, ValueError, "past the limit"),
        ({"match": 1, "mismatch": 3}, ValueError, "so pass -3"),
        ({"match": 1, "matrix": "BLOSUM62"}, ValueError, "not both"),
        ({"matrix": pd.DataFrame([[1, 2]], ["M"], ["M", "K"])}, ValueError, "the same letters"),
        ({"queries": ["MK", "KL"], "pairwise": True}, ValueError, "got 2 and 1"),
        ({"mode": "global", "strategy": "native"}, ta.UnsupportedError, "only local"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        bio.scores(**{"queries": "MKL", "targets": "MKL"} | arguments)


def test_small_input_needs_no_framework_and_no_optional_package():
    script = """
import sys
sys.modules.update(numba=None, scoring_matrices=None)
import math
from tpuapps import bio
from tpuapps.runtime import host_memory
from tpuapps.bio.align import turns
assert bio.scores("MKVLAW" * 30, "MKVLAW" * 30).item() == 33 * 30
assert bio.align("MKVLAW" * 30, "MKVLAW" * 30).cigar == "180="
assert len(bio.search("MKVLAW" * 30, "MKVLAW" * 30)) == 1
assert not {"jax", "tensorflow", "scipy.special"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_real_queries_against_the_proteome(data, framework):
    queries = bio.read(data / "sequences/proteins/cudasw_allqueries.fasta")[:2]
    targets = bio.read(data / "sequences/proteins/938293.PRJEB85.HG003687.faa")
    targets = targets[targets.lengths < 180][:100]
    expected = reference_scores(
        *([record.sequence for record in side] for side in (queries, targets)), "local", **PROTEIN
    )
    np.testing.assert_array_equal(bio.scores(queries, targets), expected)
    with ta.config(strict=False):
        np.testing.assert_array_equal(bio.scores(queries, targets), expected)


@pytest.mark.exhaustive
def test_mitochondrial_genomes_align_within_a_memory_limit(data):
    pytest.importorskip("jax")
    paths = [data / "sequences/dna" / name for name in ("MT-human.fa", "MT-orang.fa")]
    with ta.config(backend="jax", memory_limit="300MB"):
        found = bio.align(*paths, "global")
    human, orang = (bio.read(path)[0].sequence.upper() for path in paths)
    scoring = DNA | {"gap_open": 7}
    assert (
        found.score
        == rescored(found.cigar, human, orang, **scoring)
        == aligner("global", **scoring).score(human, orang)
    )


@pytest.mark.parametrize("mode", ["local", "global"])
def test_long_sweeps_run_in_turns(monkeypatch, mode):
    rng = np.random.default_rng(7)
    target = random_sequence(rng, 30)
    queries = [mutated(rng, target, 0.1), target[5:18] + random_sequence(rng, 15), "ACG"]
    with ta.config(backend="numpy", memory_limit="8kB"):
        expected = bio.align(queries, target, mode, strategy="gather")
        monkeypatch.setattr(turns, "SECONDS_PER_PIECE", 1e-9)
        with ta.profile() as profile:
            assert bio.align(queries, target, mode, strategy="gather") == expected
            scores = bio.scores(queries, [target] * 3, mode, pairwise=True, strategy="gather")
    assert scores.tolist() == [found.score for found in expected]
    assert min(step.batches for step in profile.steps) > 3


@pytest.mark.parametrize("function", [bio.scores, bio.edit_distance, bio.align])
def test_a_result_larger_than_memory_is_refused_at_once(function):
    many = bio.Database(["A"] * (math.isqrt(host_memory() // 8) + 1))
    with pytest.raises(MemoryError, match="sequences would take"):
        function(many, many)
