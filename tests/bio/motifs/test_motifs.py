import itertools

import numpy as np
import pandas as pd
import pytest
from Bio import motifs
from Bio.Seq import Seq
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tests.bio.helpers import random_sequence
from tpuapps import bio

STRATEGIES = ["conv", "shift"]
COUNTS = np.array([[9, 0, 1, 3, 0], [0, 7, 2, 3, 1], [1, 2, 7, 1, 0], [0, 1, 0, 3, 9]])


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("pattern", ["TAT", "trt"])
def test_overlapping_and_last_hits(backend, strategy, pattern):
    hits = bio.scan_motifs("TATATAT", pattern, strategy=strategy)
    assert hits.groupby("strand")["start"].agg(list).to_dict() == {"+": [0, 2, 4], "-": [1, 3]}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_scores_and_pvalues_match_enumeration(backend, target, strategy):
    background = np.array([0.3, 0.15, 0.2, 0.35])
    odds = np.log2((COUNTS + 0.25) / 11 / background[:, None])
    words = list(itertools.product(range(4), repeat=5))
    scores = np.array([odds[word, range(5)].sum() for word in words])
    chances = np.array([background[list(word)].prod() for word in words])
    sequences = ["".join("ACGT"[base] for base in word) for word in words]
    hits = bio.scan_motifs(
        sequences, COUNTS, 0.05, strand="forward", background=background, strategy=strategy
    )

    def tail(margin):
        return np.array([chances[scores >= score + margin].sum() for score in scores])

    rows = hits["sequence"].astype(int).to_numpy()
    low, high = tail(0.005), tail(-0.005)
    assert set(np.flatnonzero(high <= 0.05)) <= set(rows) <= set(np.flatnonzero(low <= 0.05))
    assert len(rows) > 30
    np.testing.assert_allclose(hits["score"], scores[rows])
    assert ((low[rows] - 1e-12 <= hits["pvalue"]) & (hits["pvalue"] <= high[rows] + 1e-12)).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.text("ACTN", max_size=30), max_size=3),
    st.lists(st.text("AWYN", min_size=1, max_size=9), max_size=20),
)
def test_patterns_match_a_plain_loop(strategy, sequences, patterns):
    allowed = {"A": "A", "T": "T", "W": "AT", "Y": "CT", "R": "AG", "N": "ACGT"}
    expected = [
        [str(row), pattern, start, strand]
        for row, sequence in enumerate(sequences)
        for start in range(len(sequence))
        for pattern in patterns
        for strand, letters in (("+", pattern), ("-", str(Seq(pattern).reverse_complement())))
        if start + len(pattern) <= len(sequence)
        and all(sequence[start + at] in allowed[x] for at, x in enumerate(letters))
    ]
    with ta.config(backend="numpy", memory_limit="200kB" if strategy == "conv" else "12kB"):
        hits = bio.scan_motifs(sequences, patterns, strategy=strategy)
    assert hits[["sequence", "motif", "start", "strand"]].values.tolist() == expected


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_jaspar_motifs_match_biopython(data, backend, strategy):
    path = data / "sequences/motifs/jaspar2024_core_10.jaspar"
    genome = bio.read(data / "sequences/dna/lambda_virus.fa")[0].sequence
    with ta.config(memory_limit="30MB" if strategy == "conv" else "600kB"), ta.profile() as profile:
        hits = bio.scan_motifs(genome, path, 3e-4, strategy=strategy)
    assert profile.steps[0].batches > 1
    with path.open() as file:
        references = motifs.parse(file, "jaspar")
    for motif in references:
        ours = hits[hits["motif"] == motif.matrix_id]
        matrix = motif.counts.normalize(0.25).log_odds()
        theirs = {"+": matrix.calculate(genome), "-": matrix.reverse_complement().calculate(genome)}
        for strand, scores in theirs.items():
            found = ours[ours["strand"] == strand]
            np.testing.assert_allclose(found["score"], scores[found["start"]], atol=1e-4)
            assert set(np.flatnonzero(scores > ours["score"].min() + 0.02)) <= set(found["start"])
    assert hits["motif"].nunique() == 10


def test_every_form_of_a_motif_gives_the_same_hits(tmp_path):
    rows = [" ".join(map(str, row)) for row in COUNTS]
    files = {
        "plain.pfm": "\n".join(rows),
        "labelled.jaspar": "\ufeff>id name\r\n"
        + "".join(f"{'ACGT'[n]} [{rows[n]} ]\r\n" for n in (3, 0, 1, 2)),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    by_base = dict(zip("ACGT", COUNTS.tolist(), strict=True))
    forms = [
        COUNTS.T,
        COUNTS.tolist(),
        by_base,
        pd.DataFrame(by_base),
        motifs.Motif(counts=by_base),
        *tmp_path.iterdir(),
    ]
    sequence = random_sequence(np.random.default_rng(0), 300)
    expected = bio.scan_motifs(sequence, {"m": COUNTS}, 0.02)
    assert len(expected)
    for form in forms:
        pd.testing.assert_frame_equal(bio.scan_motifs(sequence, {"m": form}, 0.02), expected)


def test_a_zero_count_without_pseudocounts_never_matches():
    hits = bio.scan_motifs("ACCC", np.array([[3, 0], [1, 4], [0, 0], [0, 0]]), 1, pseudocount=0)
    assert hits[["start", "pvalue"]].values.tolist() == [[0, 1 / 16], [1, 1 / 8], [2, 1 / 8]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"motifs": "TAZ"}, "'Z' at position 2"),
        ({"motifs": "A" * 101}, "101 positions"),
        ({"motifs": -COUNTS}, "not log-odds"),
        ({"seqs": "MKL"}, "'L' at position 2"),
        ({"pvalue": 0}, "pvalue is 0"),
        ({"background": {"A": 1}}, "four positive numbers"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        bio.scan_motifs(**{"seqs": "ACGT", "motifs": "AC"} | options)


@pytest.mark.parametrize(
    ("text", "message"),
    [("1 2\n1 x\n", "line 2"), ("1 2\n1 2\n1\n1 2\n", r"\[2, 2, 1, 2\]"), ("", "holds no motif")],
)
def test_broken_motif_files(tmp_path, text, message):
    (tmp_path / "m.pfm").write_text(text)
    with pytest.raises(ValueError, match=message):
        bio.scan_motifs("ACGT", tmp_path / "m.pfm")
