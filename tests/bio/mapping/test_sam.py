import io
import subprocess

import numpy as np
import pandas as pd
import pytest

from benchmarks._reads import dna, simulate
from tests.bio.helpers import needs
from tpuapps import bio
from tpuapps.cli import main

GENOME = dna(np.random.default_rng(1), 3000)
REFERENCE = {"one": GENOME[:2000], "empty": "", "two": GENOME[2000:]}


def records(table, reads, **options):
    bio.write_sam(table, reads, REFERENCE, output := io.StringIO(), **options)
    return [line.split("\t") for line in output.getvalue().splitlines() if line[0] != "@"]


def fastq(letters, name="r{}"):
    return "".join(f"@{name.format(n)}\n{text}\n+\n{'I' * len(text)}\n" for n, text in enumerate(letters))


def test_a_selection_with_repeated_names():
    letters = [GENOME[:20], bio.reverse_complement(GENOME[30:50]), "AC"]
    text = "".join(map("@r\n{}\n+\n{}\n".format, letters, ["I" * 20, "#" + "I" * 19, "!!"]))
    reads = bio.read(io.StringIO(text))
    table = bio.map_reads(reads, REFERENCE)
    assert ["\t".join(record).replace("\t", " ") for record in records(table[1:], reads)] == [
        f"r 16 one 31 36 20= * 0 0 {GENOME[30:50]} {'I' * 19}# NM:i:0 AS:i:40",
        "r 4 * 0 0 * * 0 0 AC !!",
    ]
    assert records(table[:0], reads) == []
    with pytest.raises(ValueError, match="cannot find the read 'r'"):
        records(table, {"other": "ACGT"})
    with pytest.raises(ValueError, match="keep the column `record`"):
        records(table.drop(columns="record"), reads)
    with pytest.raises(ValueError, match="no sequence 'one'"):
        bio.write_sam(table, reads, {"other": "ACGT"}, io.StringIO())


@pytest.mark.parametrize("interleaved", [None, False])
def test_mates_keep_their_letters_through_a_sort(interleaved):
    reads = pd.Series([GENOME[500:550], GENOME[100:150]], ["pair", "pair"])
    table = bio.map_reads(reads, REFERENCE, interleaved=interleaved).sort_values("start", ignore_index=True)
    assert [record[9] for record in records(table, reads)] == [GENOME[100:150], GENOME[500:550]]


def test_forgetting_the_mates_is_an_error():
    table = bio.map_reads({"r": GENOME[:50]}, REFERENCE, mates={"r": GENOME[90:140]})
    for rows in (table, table[1:]):
        with pytest.raises(ValueError, match="their `mates`"):
            records(rows, {"r": GENOME[:50]})


def test_names_that_sam_forbids():
    reads = dict.fromkeys(["a@b", "é 1", "", "x" * 300 + "1", "x" * 300 + "2", "50%"], GENOME[:40])
    names = [record[0] for record in records(bio.map_reads(reads, REFERENCE), reads)]
    assert names[:3] + names[5:] == ["a%40b", "%C3%A9%201", "*", "50%"]
    assert len(names[3]) == len(names[4]) == 254
    assert names[3] != names[4]
    for name in ("a,b", "chr(1)", "*", "é"):
        with pytest.raises(ValueError, match="does not allow the reference name"):
            bio.write_sam(bio.map_reads(reads, {name: GENOME}), reads, {name: GENOME}, io.StringIO())


def test_a_split_read_has_a_supplementary_record():
    reads = ["N" + GENOME[1:100] + "NN" + bio.reverse_complement(GENOME[2100:2160])]
    first, second = records(bio.map_reads(reads, REFERENCE), reads)
    assert first[1:6] + first[-1:] == ["0", "one", "2", "60", "1S99=62S", "SA:Z:two,101,-,60M102S,60,0;"]
    assert second[1:6] + second[-1:] == ["2064", "two", "101", "60", "60=102S", "SA:Z:one,2,+,1S99M62S,60,0;"]
    assert second[9] == bio.reverse_complement(reads[0])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(2)
    reads = list(simulate(rng, GENOME[:2000], 30, 70, 0.01, 0.005, insert=(300, 20))["letters"])
    reads += [GENOME[:70], dna(rng, 70), dna(rng, 70), dna(rng, 70), GENOME[:70], GENOME[2500:2570]]
    texts = {
        "ref.fa": f">one\n{REFERENCE['one']}\n>two\n{REFERENCE['two']}\n",
        "r1.fq": fastq(reads[::2], "r{}/1"),
        "r2.fq": fastq(reads[1::2], "r{}/2"),
        "both.fq": "".join(fastq([text], f"r{n // 2}") for n, text in enumerate(reads)),
        "r1.fa": ">a/1\nACGT\n>b/1\nACGT\n",
        "r2.fa": ">a/2\nACGT\n>b/2\nACGT\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@needs("samtools")
def test_samtools_finds_nothing_to_fix_in_pairs(files):
    assert main(["map", "r1.fq", "ref.fa", "--mates", "r2.fq", "-o", "two.sam"]) == 0
    assert main(["makedb", "ref.fa", "-o", "ref.tdb"]) == 0
    assert main(["map", "both.fq", "ref.tdb", "-o", "one.sam"]) == 0
    text = (files / "two.sam").read_text()
    assert text == (files / "one.sam").read_text()
    fixed = subprocess.run(
        ["samtools", "fixmate", "-O", "sam", "two.sam", "-"], capture_output=True, check=True
    )
    ours, theirs = (
        [line.split("\t")[:11] for line in sam.splitlines() if line[0] != "@"]
        for sam in (text, fixed.stdout.decode())
    )
    assert ours == theirs
    assert {int(record[1]) for record in ours[:60]} == {83, 163, 99, 147}
    assert [int(record[1]) for record in ours[60:]] == [73, 133, 77, 141, 65, 129]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ref.fa r1.fq", "Give the reads first"),
        ("r1.fq r2.fq", "--mates"),
        ("ref.fa r1.fq r2.fq", "READS REFERENCE --mates MATES"),
        ("r1.fq ref.fa --mates ./r1.fq", "both the reads and their mates"),
        ("r1.fa r2.fa", "--mates r2.fa"),
        ("r1.fq ref.fa --mates both.fq", "33 reads but 66 mates"),
        ("r1.fq ref.fa --mates r2.fq -o r2.fq", "r2.fq"),
    ],
)
def test_files_in_the_wrong_places(files, capsys, arguments, message):
    assert main(["map", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
