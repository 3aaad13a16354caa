"""Telling DNA from protein, and translating it."""

import numpy as np
import pytest
from Bio.Data import CodonTable
from Bio.Seq import Seq
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bio.helpers import AMINO_ACIDS, random_sequence
from tpuapps import bio
from tpuapps.bio.sequences.alphabets import LETTERS
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.translation import GENETIC_CODES, six_frames

RANDOM = np.random.default_rng(0)
DNA = [random_sequence(RANDOM, 250) + "X" + random_sequence(RANDOM, 249) for _ in range(2)]
PROTEIN = random_sequence(RANDOM, 80, AMINO_ACIDS)


def test_x_in_dna_is_n():
    assert bio.search(*DNA).empty
    assert bio.scores(DNA, DNA).tolist() == bio.scores(*[[x.replace("X", "N") for x in DNA]] * 2).tolist()
    assert bio.search(DNA[0], DNA[0], columns="score nident").values.tolist() == [[2 * 499 - 3, 500]]


def test_a_stray_letter_does_not_turn_dna_into_protein():
    with pytest.raises(ValueError, match="'E' at position 250, which is not an IUPAC nucleotide"):
        bio.search(DNA[0].replace("X", "E"), DNA[1])


@pytest.mark.parametrize("function", [bio.search, bio.scores, bio.align, bio.edit_distance])
def test_a_protein_in_the_batch_does_not_turn_a_pair_of_dnas_into_proteins(function):
    for sides in (
        [[DNA[0], PROTEIN * 9], DNA[1]],
        [DNA[0], [DNA[1], PROTEIN * 9]],
        [[DNA[0] * 9, PROTEIN]] * 2,
    ):
        with pytest.raises(ValueError, match="look like DNA and others like proteins"):
            function(*sides)


def frames_of(sequences, code):
    frames = six_frames(encode(sequences, "test").spans, code)
    return ["".join(LETTERS[letter] for letter in frames.letters(n)) for n in range(len(frames))]


def test_every_genetic_code_is_biopythons():
    assert set(GENETIC_CODES) == set(CodonTable.unambiguous_dna_by_id)
    codons = list(CodonTable.unambiguous_dna_by_id[27].forward_table)
    assert len(codons) == 64
    for code, table in CodonTable.unambiguous_dna_by_id.items():
        assert frames_of(codons, code)[:64] == [table.forward_table.get(codon, "*") for codon in codons]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("ACGTACGTacgtNRYWM", max_size=20), max_size=4))
def test_six_frames_are_biopythons(sequences):
    strands = [[Seq(x) for x in sequences], [Seq(x).reverse_complement() for x in sequences]]
    parts = [x[skip:] for strand in strands for skip in range(3) for x in strand]
    expected = [str(x[: len(x) // 3 * 3].translate()).translate(str.maketrans("BZJ", "XXX")) for x in parts]
    assert frames_of(sequences, 1) == expected
