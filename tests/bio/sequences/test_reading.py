import bz2
import gzip
import io
import lzma

import numpy as np
import pandas as pd
import pytest
from Bio import SeqIO
from Bio.Seq import Seq
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
from tpuapps import bio

FASTA = ">a first é\nACgt\nAC\n>empty\n>b\nGG\n"
RECORDS = [("a", "a first é", "ACgtAC", None), ("empty", "empty", "", None), ("b", "b", "GG", None)]


def read_bytes(content):
    return bio.read(io.BytesIO(content))


def opened(path):
    return gzip.open(path, "rt") if path.suffix in (".gz", ".bgz") else path.open()


def test_fastq_conformance(data):
    paths = sorted((data / "sequences/formats/fastq").iterdir())
    broken = [path for path in paths if path.name.startswith("error_")]
    assert (len(paths), len(broken)) == (62, 22)
    for path in paths:
        if path in broken:
            with pytest.raises(ValueError, match=r"line \d+, record \d+"):
                bio.read(path)
            continue
        with opened(path) as file:
            expected = [
                (r.id, r.description, str(r.seq), r.letter_annotations["phred_quality"])
                for r in SeqIO.parse(file, "fastq")
            ]
        assert list(bio.read(path)) == expected, path.name


@pytest.mark.parametrize("encoding", ["illumina", "solexa"])
def test_old_quality_encodings(data, encoding):
    folder = data / "sequences/formats/fastq"
    found = bio.read(folder / f"{encoding}_full_range_original_{encoding}.fastq", quality_encoding=encoding)
    assert list(found) == list(bio.read(folder / f"{encoding}_full_range_as_sanger.fastq"))


def test_fasta_conformance(data):
    paths = sorted((data / "sequences/formats/fasta").iterdir())
    assert len(paths) == 22
    for path in paths:
        with opened(path) as file:
            dialect = {"aster_pearson": "fasta-pearson", "aster_blast": "fasta-blast"}.get(path.stem, "fasta")
            expected = [(r.id, r.description, str(r.seq), None) for r in SeqIO.parse(file, dialect)]
        assert list(bio.read(path)) == expected, path.name


@pytest.mark.parametrize(
    "content",
    [
        FASTA.encode(),
        FASTA.encode("utf-8-sig"),
        FASTA.encode("utf-16"),
        FASTA.encode("cp1252"),
        FASTA.replace("\n", "\r\n").encode(),
        FASTA.replace("\n", "\r").encode(),
        FASTA.replace("\n", " \t\n\n; note\n").encode(),
        FASTA.replace("ACgt", "AC gt").strip().encode(),
        gzip.compress(FASTA[:9].encode()) + gzip.compress(FASTA[9:].encode()),
        bz2.compress(FASTA.encode()),
        lzma.compress(FASTA.encode()),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(content):
    assert list(read_bytes(content)) == RECORDS


@pytest.mark.parametrize("content", [b"@r\nAC\nGT\n+\n@I\n+I\n", b"@r\r\nAC\r\nGT\r\n+\r\n@I\r\n+I"])
def test_wrapped_fastq(content):
    assert list(read_bytes(content)) == [("r", "r", "ACGT", [31, 40, 10, 40])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"@r\nACGT\n+\nII", r"line 4, record 1 \('r'\).*2 of 4 qualities"),
        (b"@r\nACGT\n+\nII\n@next\nAC\n+\nII\n", "record 1.*only 2 qualities"),
        (b"ACGTACGT\n>a\nAC\n", "line 1.*no title line"),
        (b"name,sequence\na,ACGT\n", "no title line"),
        (b">a\nAC\n>b\nACGT>c\nAC\n", "line 4, record 2.*new line"),
        (gzip.compress(b">a\nACGT\n" * 50)[:-9], "cut off"),
        (b"BAM\x01\x09\0\0\0", "not a text file"),
        (bz2.compress(b">a\nACGT\n")[:10] + bytes(40), "damaged"),
    ],
    ids=range(8),
)
def test_broken_files(content, message):
    with pytest.raises(ValueError, match=message):
        read_bytes(content)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([b">", b"@", b"+", b"\n", b"\n", b"\r", b"AC", b"I", b" ", b";", b"\xff", b"\0"])
    )
)
def test_any_bytes_are_read_or_refused(parts):
    try:
        found = read_bytes(b"".join(parts))
    except ValueError as error:
        assert "input" in str(error)
    else:
        assert all(record.quality is None or len(record.quality) == len(record.sequence) for record in found)


def test_sequences_index_like_a_list():
    sequences = read_bytes(FASTA.encode())
    assert (len(sequences), sequences.ids, sequences[-1].sequence) == (3, ["a", "empty", "b"], "GG")
    assert sequences[::-1].ids == ["b", "empty", "a"]
    assert list(sequences[sequences.lengths > 0]) == RECORDS[::2]
    assert len(read_bytes(b"")) == 0


def test_letters_past_the_memory_limit_are_kept_on_disk():
    with ta.config(memory_limit="1MB"):
        sequences = read_bytes(b">long\n" + b"ACGTT\n" * 300_000 + FASTA.encode())
    assert isinstance(sequences._letters.base, np.memmap)
    assert list(sequences) == [("long", "long", "ACGTT" * 300_000, None), *RECORDS]


def test_a_stream_that_gives_one_byte_at_a_time():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 1))

    assert list(bio.read(Trickle(gzip.compress(FASTA.encode())))) == RECORDS


def test_reverse_complement():
    letters = "ACGTRYSWKMBDHVNacgtn-"
    assert bio.reverse_complement(letters) == str(Seq(letters).reverse_complement())
    assert bio.reverse_complement(["AACU", ""]) == ["AGUU", ""]
    series = pd.Series(["AAC", "G"], index=[5, 2], name="dna")
    pd.testing.assert_series_equal(
        bio.reverse_complement(series), pd.Series(["GTT", "C"], [5, 2], name="dna")
    )
    assert list(bio.reverse_complement(read_bytes(b"@r\nAAC\n+\n!#I\n"))) == [("r", "r", "GTT", [40, 2, 0])]
    with pytest.raises(ValueError, match="'L' at position 2"):
        bio.reverse_complement("MKL")
