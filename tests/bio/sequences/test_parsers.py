"""Whatever the parsers are given, they give a result or a clear error, and they stop at their limits."""

import contextlib
import gzip
import io
import tempfile

import numpy as np
import pandas as pd
import pytest
from Bio import SeqIO
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuapps import bio
from tpuapps.bio.motifs.models import as_motifs
from tpuapps.bio.motifs.weights import weigh
from tpuapps.bio.scoring.matrices import load_matrix
from tpuapps.bio.sequences import reading, records, textfile
from tpuapps.cli import main

NUMBERS = ["0", "1", "7", "-2", "0.5", "1e15", "1e-320", "1e308", "nan", "inf", "9" * 400, "x", ""]


def lines_of(*lines):
    return st.lists(st.one_of(*lines), max_size=9).map("\n".join)


def row_of(labels, count):
    numbers = st.sampled_from(NUMBERS[:3] * 6 + NUMBERS)
    return st.tuples(st.sampled_from(labels), *[numbers] * count).map(" ".join)


class Endless(io.RawIOBase):
    def __init__(self, first, repeated):
        self.stream, self.repeated = io.BytesIO(first), repeated * 1000

    def readinto(self, buffer):
        if self.stream.tell() == len(self.stream.getvalue()):
            self.stream = io.BytesIO(self.repeated)
        return self.stream.readinto(buffer)


def outcome(text):
    try:
        return list(bio.read(io.StringIO(text)))
    except ValueError as error:
        return str(error)


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(
            [">a b\nAC\n", "@r\nAC\n+\n@I\n", "@r\nA\n+r\n+\n", *">@+;I \r\ufeff", "AC\n", "\n", "\r\n"]
        )
    ).map("".join),
    st.integers(1, 9),
)
def test_the_size_of_a_block_changes_no_record_and_no_error(monkeypatch, text, size):
    whole = outcome(text)
    with monkeypatch.context() as patch:
        patch.setattr("tpuapps.storage.text.BLOCK_BYTES", size)
        assert outcome(text) == whole
    assert isinstance(whole, list) or "line" in whole


def test_fastq_may_change_its_layout_late(monkeypatch):
    monkeypatch.setattr("tpuapps.storage.text.BLOCK_BYTES", 50)
    text = "@plain x\nACGT\n+\n@I+I\n" * 20 + "@wrapped\nAC\nGT\n+\nII\n!!\n" + "@plain\nA\n+plain\n5\n" * 3
    expected = [
        (r.id, r.letter_annotations["phred_quality"]) for r in SeqIO.parse(io.StringIO(text), "fastq")
    ]
    assert [(record.id, record.quality) for record in outcome(text)] == expected
    assert "line 102, record 25 ('cut')" in outcome(text + "@cut\nAC\n+\nI")


@settings(max_examples=60)
@given(
    st.lists(row_of(["", "", "", "A [", "C:", "g |", "T", ">m"], 2), min_size=4, max_size=4).map("\n".join),
    lines_of(st.text(max_size=4), row_of([""], 2)),
    st.sampled_from([0, 0.25]),
)
def test_any_motif_file_is_weighed_or_refused(rows, more, pseudocount):
    for text in (rows, f"{rows}\n{more}"):
        try:
            found = [weigh(m, 0.1, pseudocount, np.full(4, 0.25)) for m in as_motifs(io.StringIO(text))]
        except ValueError as error:
            assert "bio.scan_motifs" in str(error)
        else:
            assert all((weights.losses >= 0).all() and (weights.pvalues <= 0.11).all() for weights in found)


@settings(max_examples=60)
@given(
    st.sampled_from(["A C", "a C", "A A", "A é", "AC", "1 2"]),
    row_of(["A", "A", "", "C"], 2),
    row_of(["C", "C", "", "*"], 2),
    st.just("") | lines_of(st.text(max_size=4)),
)
def test_any_matrix_file_is_read_or_refused(header, first, second, more):
    try:
        table = load_matrix(io.StringIO("\n".join([header, first, second, more])))
    except ValueError as error:
        assert "Matrix input" in str(error)
    else:
        assert list(table.index) == list(table.columns)
        assert np.isfinite(table.to_numpy()).all()


_OPTIONS = {
    "align": ["--match", "--mismatch", "--gap-open", "--gap-extend", "--matrix", "--mode"],
    "search": ["--evalue", "--max-hits", "--columns", "--gap-open", "--strategy"],
    "map": ["--min-score", "--match", "--mismatch", "--gap-extend"],
}


@pytest.mark.parametrize("command", _OPTIONS)
@settings(max_examples=15)
@given(draws=st.data())
def test_any_option_gives_a_result_or_one_line(tmp_path, capsys, command, draws):
    (path := tmp_path / "tiny.fa").write_text(">a\nACGT\n")
    options = draws.draw(
        st.dictionaries(st.sampled_from(_OPTIONS[command]), st.sampled_from(NUMBERS), max_size=2)
    )
    status = 2
    with contextlib.suppress(SystemExit):  # argparse's own refusal
        status = main([command, str(path), str(path), *map("=".join, options.items())])
    message = capsys.readouterr().err
    assert status == 0 or (status, message.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("call", "first", "repeated", "message"),
    [
        (bio.read, b">a\n", b"A", "line 2 is past the limit"),
        (bio.read, b"", gzip.compress(b"A" * 99), "line 1 is past the limit"),
        (bio.read, b"", b"\n", "no title line"),
        (bio.read, b"@r\n", b"ACGT\n", "read is past the limit"),
        (bio.read, b"", b">\n", "names of more than"),
        (bio.read, gzip.compress(b">"), gzip.compress(b"x" * 9999), "title is past the limit"),
        (bio.read, gzip.compress(b">a\n"), gzip.compress(b"#\n" * (1 << 18)), "short lines"),
        (load_matrix, b"", b"# note\n", "limit of 262,144"),
        (as_motifs, b"", b"#" * 999 + b"\n", "limit of 33,554,432"),
    ],
    ids=range(9),
)
def test_endless_input_is_refused(monkeypatch, call, first, repeated, message):
    monkeypatch.setattr(textfile, "MAX_LINE", 100_000)
    monkeypatch.setattr(textfile, "MAX_TITLE", 50_000)
    monkeypatch.setattr(textfile, "MAX_SHORT_LINES", 1000)
    monkeypatch.setattr(reading, "MAX_LINE", 100_000)
    monkeypatch.setattr(records, "host_memory", lambda: 10**7)
    with pytest.raises((ValueError, MemoryError), match=message):
        call(Endless(first, repeated))


@pytest.mark.parametrize(("separator", "decimal", "quoting"), [(",", ".", 0), (";", ",", 0), ("\t", ".", 1)])
def test_matrices_and_motifs_from_a_spreadsheet(separator, decimal, quoting):
    table = pd.DataFrame(np.arange(16).reshape(4, 4) / 2, list("ACGT"), list("ACGT"))
    options = {"sep": separator, "decimal": decimal, "quoting": quoting}
    pd.testing.assert_frame_equal(load_matrix(io.StringIO(table.to_csv(**options))), table)
    (motif,) = as_motifs(io.StringIO(table.to_csv(header=False, **options)))
    np.testing.assert_array_equal(motif.counts, table.T)
    with pytest.raises(ValueError, match="line 1"):
        as_motifs(io.StringIO("1,,3\n" * 4))


def test_motifs_past_their_limits_are_refused():
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="nested over 16"):
        bio.scan_motifs("ACGT", loop)
    with pytest.raises(ValueError, match="more than 64 bits"):
        bio.scan_motifs("ACGT", np.eye(4), pseudocount=1e-300)


def test_open_files_are_read_wherever_paths_are():
    with tempfile.NamedTemporaryFile("w+") as text:
        text.write(">t\nTTTACGT\n")
        text.seek(0)
        found = bio.align(io.BytesIO(gzip.compress(b">q\nACGT\n")), text)
        assert not text.closed
    assert (found.query_id, found.target_id, found.score) == ("q", "t", 8)
    matrix = io.StringIO("  A C\nA 5 -1\nC -1 3\n")
    assert bio.scores("AC", io.StringIO(">t\nCAC\n"), matrix=matrix).tolist() == [[8]]
    sites = bio.scan_motifs("CAC", io.StringIO(">m\n9\n0\n0\n0\n"), 0.3)
    assert sites[["motif", "start"]].values.tolist() == [["m", 1]]
