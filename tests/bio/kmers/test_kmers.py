import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from Bio.Seq import reverse_complement
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform

import tpuapps as ta
from benchmarks._reads import dna, with_errors
from tests.bio.helpers import AMINO_ACIDS, mutated, random_sequence
from tpuapps import bio


def counted(sequences, k, canonical=False, letters="ACGT"):
    windows = [text[at : at + k] for text in sequences for at in range(len(text) - k + 1)]
    windows = [window for window in windows if set(window) <= set(letters)]
    return Counter(min(window, reverse_complement(window)) if canonical else window for window in windows)


def relatives(count, letters="ACGT"):
    rng = np.random.default_rng(0)
    ancestor = random_sequence(rng, 150, letters)
    return [mutated(rng, ancestor, 0.01, letters + "N" * (letters == "ACGT")) for _ in range(count)]


@pytest.mark.parametrize("strategy", ["scatter", "matmul", "sort", "host"])
def test_ambiguity_case_and_palindromes(backend, strategy):
    assert bio.kmer_counts("ACgtNAC", 2, strategy=strategy).to_dict() == {"AC": 2, "CG": 1, "GT": 1}
    assert bio.kmer_counts("ACgtNAC", 2, True, strategy=strategy).to_dict() == {"AC": 3, "CG": 1}


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.lists(st.text("AAACGTTTN", max_size=90), max_size=4),
    st.integers(1, 64) | st.integers(1, 6),
    st.booleans(),
    st.sampled_from(["cpu", "tpu-v5e"]),
)
def test_counts_match_a_counter(sequences, k, canonical, plan):
    sequences += [text.replace("N", "C") * 3 for text in sequences]
    expected = sorted(counted(sequences, k, canonical).items())
    for strategy in ["host", "sort", *["scatter", "matmul"] * (k <= 4)]:
        with ta.config(backend="numpy", plan_for=plan, memory_limit="1GB" if strategy == "host" else "30kB"):
            assert (
                list(bio.kmer_counts(sequences, k, canonical, alphabet="dna", strategy=strategy).items())
                == expected
            )


@pytest.mark.parametrize("k", [5, 64])
def test_compiled_counts(framework, target, k):
    sequences = relatives(4)
    assert bio.kmer_counts(sequences, k, canonical=True).to_dict() == counted(sequences, k, True)


@pytest.mark.parametrize("k", [1, 3, 13, 64])
def test_protein_counts(k):
    sequences = [*relatives(3, AMINO_ACIDS), "MKXLL*"]
    assert bio.kmer_counts(sequences, k).to_dict() == counted(sequences, k, letters=AMINO_ACIDS)


def reference_distances(sequences, k, metric):
    counts = pd.DataFrame([counted([text], k) for text in sequences]).fillna(0).to_numpy()
    if metric == "cosine":
        return squareform(pdist(counts, "cosine"))
    jaccard = squareform(pdist(counts > 0, "jaccard"))
    return jaccard if metric == "jaccard" else -np.log(2 * (1 - jaccard) / (2 - jaccard)) / k


@pytest.mark.parametrize(("k", "metric"), [(3, "cosine"), (4, "jaccard"), (12, "mash"), (40, "cosine")])
def test_distances_match_scipy(backend, target, k, metric):
    sequences = relatives(11)
    expected = reference_distances(sequences, k, metric)
    np.testing.assert_allclose(
        bio.kmer_distance(sequences, k, metric, canonical=False, strategy="matmul"), expected, atol=1e-12
    )
    np.testing.assert_allclose(
        bio.kmer_distance(sequences, k, metric, canonical=False, strategy="host"), expected, atol=1e-12
    )


@pytest.mark.parametrize("metric", ["jaccard", "cosine"])
def test_distances_in_tiles(metric):
    sequences = relatives(21)
    with ta.config(backend="numpy", memory_limit="20kB"), ta.profile() as profile:
        found = bio.kmer_distance(sequences, 8, metric, strategy="matmul")
    assert profile.steps[0].batches > 10
    np.testing.assert_allclose(found, reference_distances(sequences, 8, metric), atol=1e-12)


def test_counts_past_what_bfloat16_holds(framework, target):
    sequences = ["A" * 5001 + "C" * 300, "A" * 257 + "C" * 4099]
    np.testing.assert_allclose(
        bio.kmer_distance(sequences, 1, "cosine"), reference_distances(sequences, 1, "cosine")
    )


@pytest.mark.parametrize("metric", ["jaccard", "cosine", "mash"])
@pytest.mark.parametrize("strategy", ["matmul", "host"])
@pytest.mark.parametrize("k", [3, 9])
def test_sequences_with_nothing_in_common(metric, strategy, k):
    with ta.config(backend="numpy"):
        found = bio.kmer_distance(
            {"a": "A" * 9, "b": "C" * 9, "c": "", "d": "NN"}, k, metric, strategy=strategy
        )
        assert bio.kmer_distance([], k, metric, strategy=strategy).shape == (0, 0)
    assert list(found.index) == list(found.columns) == ["a", "b", "c", "d"]
    np.testing.assert_array_equal(found, [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, np.nan], [1, 1, np.nan, 0]])


def test_mash_takes_either_strand_of_dna():
    genome = random_sequence(np.random.default_rng(0), 500)
    both = [genome, bio.reverse_complement(genome)]
    assert bio.kmer_distance(both, 21, "mash").iloc[0, 1] == 0
    assert bio.kmer_distance(both, 21, "mash", canonical=False).iloc[0, 1] == 1
    assert bio.kmer_distance(["MKVLAW", "MKVLAW"], 3, "mash").iloc[0, 1] == 0


def test_a_row_for_each_genome_file(tmp_path):
    contigs = relatives(5)
    genomes = {tmp_path / "a.fa": contigs[:2], tmp_path / "b.fa": contigs[1:], tmp_path / "c.fa": contigs[:1]}
    for path, records in genomes.items():
        path.write_text("".join(f">contig\n{record}\n" for record in records))
    found = bio.kmer_distance(list(genomes), 9)
    assert list(found.index) == list(map(str, genomes))
    np.testing.assert_allclose(
        found, reference_distances(list(map("N".join, genomes.values())), 9, "jaccard")
    )
    named = bio.kmer_distance(dict(zip("abc", map(str, genomes), strict=True)), 9)
    pd.testing.assert_frame_equal(named, pd.DataFrame(found.to_numpy(), named.index, list("abc")))
    assert set(bio.kmer_distance(set(genomes), 9).index) == set(found.index)
    with pytest.raises(ValueError, match=r"a\.fa is a file, but other items are not"):
        bio.kmer_distance([*map(str, genomes), "genome"], 9)


@pytest.mark.parametrize(
    ("k", "metric", "strategy"), [(21, "mash", "auto"), (40, "cosine", "host"), (5, "cosine", "matmul")]
)
def test_long_sequences_stay_within_the_memory_limit(k, metric, strategy):
    rng = np.random.default_rng(1)
    genome = dna(rng, 150_000) + "A" * 100_000
    sequences = [genome, "", with_errors(rng, genome, 0.02), genome[::-1]]
    with ta.config(backend="numpy"):
        expected = bio.kmer_distance(sequences, k, metric, strategy="host")
        tracemalloc.start()
        with ta.config(memory_limit="16MB"):
            found = bio.kmer_distance(sequences, k, metric, strategy=strategy)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 16e6
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_bad_input():
    with pytest.raises(ValueError, match="k is 65"):
        bio.kmer_counts("ACGT", 65)
    with pytest.raises(ValueError, match="'L' at position 2"):
        bio.kmer_counts("MKL", 2, canonical=True)
    with pytest.raises(ValueError, match="metric is 'hamming'"):
        bio.kmer_distance("ACGT", 2, "hamming")
