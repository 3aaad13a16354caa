import io
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.bio.helpers import aligner, mutated, needs, random_sequence, rescored
from tpuapps import bio
from tpuapps.bio.mapping import reads as mapping

DNA = {"match": 2, "mismatch": -3, "gap_open": 7, "gap_extend": 2}


@pytest.fixture(scope="module")
def sample():
    rng = np.random.default_rng(1)
    repeat, first, second = (random_sequence(rng, length) for length in (50, 500, 400))
    reference = {"one": first + repeat, "empty": "", "two": repeat + second}
    reads = {
        "exact": first[100:150],
        "reverse": bio.reverse_complement(second[200:250]) + "NNNN",
        "gapped": first[300:325] + first[328:355],
        "repeat": repeat,
        "nothing": "",
        "overhang": second[-40:] + "NNNNNNNNNN",
        "foreign": random_sequence(rng, 50),
        "noisy": mutated(rng, second[20:75], 0.03).lower(),
    }
    return reads, reference


def check_sample(table, reads, reference):
    assert list(table.columns) == [
        "read",
        "mapped",
        "target",
        "start",
        "end",
        "strand",
        "score",
        "mapq",
        "cigar",
    ]
    assert table["read"].tolist() == list(reads)
    rows = table.set_index("read")
    assert rows.index[~rows["mapped"]].tolist() == ["nothing", "foreign"]
    assert rows.loc["exact"].tolist() == [True, "one", 100, 150, "+", 100, 60, "50="]
    assert rows.loc["reverse"].tolist() == [True, "two", 250, 300, "-", 100, 60, "4S50="]
    assert rows.loc["overhang", ["end", "cigar"]].tolist() == [450, "40=10S"]
    assert rows.loc["repeat", "mapq"] == 0
    for row in table[table["mapped"]].itertuples():
        read = reads[row.read].upper()
        read = read if row.strand == "+" else bio.reverse_complement(read)
        before, cigar, after = re.fullmatch(r"(?:(\d+)S)?(.*?)(?:(\d+)S)?", row.cigar).groups("0")
        parts = read[int(before) : len(read) - int(after)], reference[row.target][row.start : row.end]
        assert (
            row.score
            == rescored(cigar, *parts, **DNA)
            == aligner("local", **DNA).score(read, reference[row.target])
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("strategy", "plan"), [("scatter", "cpu"), ("gather", "cpu"), ("conv", "tpu-v5e")])
def test_reads_land_where_they_came_from(backend, sample, strategy, plan):
    with ta.config(plan_for=plan):
        check_sample(bio.map_reads(*sample, strategy=strategy), *sample)


@pytest.mark.exhaustive
@pytest.mark.parametrize("costs", [{}, {"gap_open": 1, "gap_extend": 3}, {"match": 1.5, "mismatch": 0}])
def test_sparing_gapless_reads_the_traceback_changes_nothing(monkeypatch, costs):
    rng = np.random.default_rng(4)
    genome = random_sequence(rng, 300) + "CA" * 15 + random_sequence(rng, 200, "AAAC")
    reads = [genome[start : start + rng.integers(20, 70)] for start in range(0, 500, 8)]
    reads = [mutated(rng, read, 0.04, "ACGTN") for read in reads]
    tables = []
    for longest in (0, 45, 500):
        monkeypatch.setattr(mapping, "_LONGEST_SHORT_READ", longest)
        with ta.config(backend="numpy"):
            tables.append(bio.map_reads(reads, genome, strategy="scatter", **costs))
    assert 5 < tables[0]["cigar"].str.contains("I|D").sum() < tables[0]["mapped"].sum() - 5
    pd.testing.assert_frame_equal(tables[1], tables[0])
    pd.testing.assert_frame_equal(tables[2], tables[0])


@pytest.mark.parametrize("strategy", ["scatter", "gather"])
def test_a_deletion_longer_than_the_margin_is_not_cut_short(strategy):
    genome = random_sequence(np.random.default_rng(6), 600)
    read = genome[100:160] + genome[200:260]
    with ta.config(backend="numpy"):
        table = bio.map_reads([read, bio.reverse_complement(read)], genome, strategy=strategy)
    best = aligner("local", **DNA).score(read, genome)
    assert table[["start", "end", "score", "mapq"]].values.tolist() == [[100, 260, best, 60]] * 2


def test_gapless_reads_take_one_pass(sample):
    with ta.profile() as profile:
        table = bio.map_reads([sample[0]["exact"], sample[0]["overhang"]], sample[1])
    assert table["cigar"].tolist() == ["50=", "40=10S"]
    assert [step.operation for step in profile.steps] == ["bio.map_reads.places", "bio.align"]


def test_seeds_in_batches(sample):
    pytest.importorskip("jax")
    reads, reference = sample
    reference = {"filler": random_sequence(np.random.default_rng(2), 1000)} | reference
    with ta.config(backend="jax", memory_limit="60kB"), ta.profile() as profile:
        check_sample(bio.map_reads(reads, reference, strategy="scatter"), reads, reference)
    assert profile.steps[0].batches > 4


@pytest.mark.parametrize("strategy", ["auto", "scatter", "conv"])
def test_nothing_to_map(sample, strategy):
    with ta.config(backend="numpy"):
        assert len(bio.map_reads([], sample[1], strategy=strategy)) == 0
        assert not bio.map_reads(sample[0], [], strategy=strategy)["mapped"].any()
        assert not bio.map_reads(["ACG", ""], sample[1], strategy=strategy)["mapped"].any()


def test_sam_of_a_selection_with_repeated_names(sample):
    genome = sample[1]["one"]
    letters = [genome[:20], bio.reverse_complement(genome[30:50]), "AC"]
    qualities = ["I" * 20, "#" + "I" * 19, "!!"]
    text = "".join(map("@r\n{}\n+\n{}\n".format, letters, qualities))
    reads = bio.read(io.StringIO(text))
    table = bio.map_reads(reads, sample[1])
    bio.write_sam(table[1:], reads, sample[1], output := io.StringIO())
    lines = [line.split("\t") for line in output.getvalue().splitlines()]
    assert lines[1:3] == [["@SQ", "SN:one", "LN:550"], ["@SQ", "SN:two", "LN:450"]]
    assert lines[4:] == [
        [
            "r",
            "16",
            "one",
            "31",
            "36",
            "20=",
            "*",
            "0",
            "0",
            genome[30:50],
            "I" * 19 + "#",
            "NM:i:0",
            "AS:i:40",
        ],
        ["r", "4", "*", "0", "0", "*", "*", "0", "0", "AC", "!!"],
    ]
    with pytest.raises(ValueError, match="cannot find the read 'r'"):
        bio.write_sam(table, sample[0], sample[1], output)
    with pytest.raises(ValueError, match="no sequence 'one'"):
        bio.write_sam(table, reads, {"other": "ACGT"}, output)


def test_bad_input(sample):
    with pytest.raises(ValueError, match="reads: record '0' has 'L'"):
        bio.map_reads("MKL", sample[1])
    with pytest.raises(ValueError, match="min_score is 0"):
        bio.map_reads(*sample, 0)


@pytest.mark.exhaustive
@needs("minimap2")
@needs("samtools")
def test_lambda_reads_land_where_minimap2_puts_them(data, tmp_path):
    pytest.importorskip("jax")
    reads, genome = data / "sequences/dna/lambda_reads_1.fq.gz", tmp_path / "lambda.fa"
    genome.write_bytes(
        (data / "sequences/dna/lambda_virus.fa").read_bytes()
    )  # samtools writes an index beside it
    with ta.config(backend="jax", strict=True):
        table = bio.map_reads(reads, genome)
    output = subprocess.run(["minimap2", "-cx", "sr", genome, reads], check=True, capture_output=True).stdout
    theirs = pd.read_csv(
        io.BytesIO(output), sep="\t", usecols=[0, 4, 7, 8], names=["read", "strand", "start", "end"]
    )
    both = theirs.drop_duplicates("read").merge(table, on="read", suffixes=("_peer", ""))
    agrees = (
        (both["strand"] == both["strand_peer"])
        & (both["start"] < both["end_peer"])
        & (both["end"] > both["start_peer"])
    )
    assert len(both) > 4000
    assert agrees.mean() >= 0.98

    # samtools recomputes NM from the reference, and complains wherever it differs.
    bio.write_sam(table, reads, genome, tmp_path / "out.sam")
    checked = subprocess.run(
        ["samtools", "calmd", tmp_path / "out.sam", genome], check=True, capture_output=True
    )
    assert checked.stderr == b""
    assert checked.stdout.count(b"MD:Z:") == table["mapped"].sum()


@pytest.mark.parametrize("strategy", ["gather", "scatter"])
def test_reads_in_tandem_repeats_have_no_mapping_quality(strategy):
    unit, single = "GATTACAGGCTTAACCGTAG", "TTGACCATGCGTCAAGTCCT"
    reference = {"tandem": f"CC{unit}{unit}CC", "satellite": "TT" + "CA" * 14 + "TT", "single": single}
    with ta.config(backend="numpy"):
        table = bio.map_reads([unit, "CA" * 10, single], reference, strategy=strategy)
    assert table["target"].tolist() == list(reference)
    assert table["mapq"].tolist() == [0, 0, 36]
