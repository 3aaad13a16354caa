"""Seeded damage to sequence, motif, matrix and grid files gives a clear error or a right result.

TPUAPPS_FUZZ multiplies the number of cases.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import random

import numpy as np
import pytest
from Bio import SeqIO, bgzf, motifs
from Bio.Align import substitution_matrices

from tpuapps import bio, physics
from tpuapps.bio.motifs.models import as_motifs
from tpuapps.bio.scoring.matrices import load_matrix

pytestmark = pytest.mark.filterwarnings("ignore")

SCALE = int(os.environ.get("TPUAPPS_FUZZ", 1))
PIECES = [
    *(letter.encode() for letter in 'ACGTI>@+-.,;#[]"019e \t\n\r\0\x0c\x85é\ufeff\u2212１'),
    *(b"\xff", b"\x81", b"nan", b"1e999", b"\n\n", b"\n>", b"\n@", b"\n+\n", b"9" * 30),
]


def sequences(path):
    return [(record.id, record.sequence, record.quality) for record in bio.read(path)]


def their_sequences(path):
    kind = {b">": "fasta", b"@": "fastq"}[path.read_bytes()[:1]]
    found = [(r.id, str(r.seq), r.letter_annotations.get("phred_quality")) for r in SeqIO.parse(path, kind)]
    return None if any(">" in record[1] for record in found) else found  # they miss an indented title


def their_motifs(path):
    found = motifs.parse(io.StringIO(path.read_text()), "jaspar")
    return [[list(map(float, motif.counts[base])) for base in "ACGT"] for motif in found]


def their_matrix(path):
    matrix = substitution_matrices.read(path)
    return {b: {a: float(matrix[a, b]) for a in matrix.alphabet} for b in matrix.alphabet}


# A sample, our reader, someone else's, and the characters with which the two differ on purpose.
READERS = {
    "fasta": (b">a first\nACGT\nAC\n>b\n\n>c\nGGT\n", sequences, their_sequences, b";#"),
    "fastq": (b"@a x\nACGT\n+\n@I+I\n@b\nAC\nGT\n+b\nII\n+I\n@c\nA\n+\n5\n", sequences, their_sequences, b""),
    "motif": (
        b">m one\nA [ 4 19 0 ]\nC [16 0 20 ]\nG [ 0 1 0.5 ]\nT [ 0 0 3 ]\n",
        lambda path: [motif.counts.T.tolist() for motif in as_motifs(path)],
        their_motifs,
        b"[];#",
    ),
    "matrix": (b"  A C\nA 5 -1.5\nC -4 3\n", lambda path: load_matrix(path).to_dict(), their_matrix, b"\x0c"),
    "grid": (
        b"1.5 -2.25 300\n4 5e-3 6.5\n7 8 9\n",
        lambda path: physics.read_grid(path).tolist(),
        lambda path: np.loadtxt(path).tolist(),
        b"",
    ),
}


def outcome(read, path, content):
    """The result as text, in which NaN equals itself, or None after an error that names the file."""
    path.write_bytes(content)
    try:
        return repr(read(path))
    except ValueError as error:
        assert path.stem in str(error), content
        return None


@pytest.mark.parametrize("kind", READERS)
def test_edited_text_reads_as_others_read_it_or_is_refused(kind, tmp_path, monkeypatch):
    sample, read, theirs, disputed = READERS[kind]
    draw, path, compared = random.Random(0), tmp_path / "sample.txt", 0
    for _ in range(100 * SCALE):
        content = sample
        for _ in range(draw.randint(1, 3)):
            place = draw.randrange(len(content) + 1)
            added = b"".join(draw.choices(PIECES, k=draw.randint(0, 2)))
            content = content[:place] + added + content[place + draw.choice([0, 0, 1, 1, 5]) :]
        ours, expected = outcome(read, path, content), None
        if ours is None or not content.isascii() or b"\0" in content:
            continue
        with monkeypatch.context() as patch:
            patch.setattr("tpuapps.storage.text.BLOCK_BYTES", draw.randint(4, 20))
            assert outcome(read, path, content) == ours, content
        if all(content.count(letter) == sample.count(letter) for letter in disputed):
            with contextlib.suppress(Exception):  # they refuse more, and in many ways
                expected = theirs(path)
        if expected:
            assert ours == repr(expected), content
            compared += 1
    assert compared


def in_bgzf_blocks(content):
    with bgzf.BgzfWriter(fileobj=(file := io.BytesIO())) as writer:
        writer.write(content)
        writer.flush()
        return file.getvalue()


@pytest.mark.parametrize("kind", [*READERS, "npy"])
def test_damage_to_a_second_stream_is_never_passed_over(kind, tmp_path):
    sample, read = READERS.get(kind, READERS["grid"])[:2]
    if kind == "npy":
        np.save(file := io.BytesIO(), np.eye(3))
        sample = file.getvalue()
    draw, path, half = random.Random(0), tmp_path / "sample.txt", sample.rindex(b"\n", 0, -1) + 1
    expected = outcome(read, path, sample)
    assert expected is not None
    for pack in (gzip.compress, bz2.compress, lzma.compress):
        first, second = pack(sample[:half]), pack(sample[half:])
        assert outcome(read, path, first + second) == expected
        for place in [0, *draw.choices(range(len(second)), k=4 * SCALE)]:
            flipped = second[:place] + bytes([second[place] ^ 1 << draw.randrange(8)]) + second[place + 1 :]
            assert outcome(read, path, first + flipped) in (None, expected)
            assert outcome(read, path, first + second[: place or 1]) is None
    assert outcome(read, path, in_bgzf_blocks(sample[:half])) is None
