import io
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from benchmarks._reads import dna, family, is_misplaced, simulate, with_errors
from tests.bio.helpers import aligner, mutated, needs, random_sequence, rescored
from tpuapps import bio
from tpuapps.bio.mapping import seeding
from tpuapps.runtime.planning.targets import TARGETS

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
    columns = "read mapped target start end strand score mapq cigar supplementary record"
    assert list(table.columns) == columns.split()
    assert table["read"].tolist() == list(reads)
    rows = table.set_index("read").loc[:, :"cigar"]
    assert rows.index[~rows["mapped"]].tolist() == ["nothing", "foreign"]
    assert rows.loc["exact"].tolist() == [True, "one", 100, 150, "+", 100, 60, "50="]
    assert rows.loc["reverse"].tolist() == [True, "two", 250, 300, "-", 100, 60, "4S50="]
    assert rows.loc["overhang", ["end", "cigar"]].tolist() == [450, "40=10S"]
    assert rows.loc["repeat", "mapq"] == 0
    check_cigars(table, list(reads.values()), reference, is_best=True)


def check_cigars(table, reads, reference, is_best=False, costs=DNA):
    for row in table[table["mapped"]].itertuples():
        read = reads[row.record].upper()
        read = read if row.strand == "+" else bio.reverse_complement(read)
        before, cigar, after = re.fullmatch(r"(?:(\d+)S)?(.*?)(?:(\d+)S)?", row.cigar).groups("0")
        parts = read[int(before) : len(read) - int(after)], reference[row.target][row.start : row.end]
        assert row.score == rescored(cigar, *parts, **costs)
        assert not is_best or row.score == aligner("local", **costs).score(read, reference[row.target])


def natively(reads, *arguments, **options):
    pytest.importorskip("numba")
    return bio.map_reads(list(reads), *arguments, strategy="native", **options)


def test_reads_land_where_they_came_from(sample):
    check_sample(bio.map_reads(*sample), *sample)


@pytest.fixture(scope="module")
def mixed():
    """Pairs in a repeat, one that needs a rescue, and a long read in two parts."""
    rng = np.random.default_rng(2)
    genome = family(rng, 4, 200, 0.02, 200)
    reads = list(simulate(rng, genome, 6, 80, 0.02, 0.01, insert=(300, 20))["letters"])
    reads[0] = "".join("N" if index % 9 == 0 else letter for index, letter in enumerate(reads[0]))
    names = [f"pair{index // 2}" for index in range(len(reads))]
    long = with_errors(rng, genome[:500] + genome[2000:2200], 0.02, 0.02)
    inputs = pd.Series([*reads, long], [*names, "long"]), genome
    with ta.config(backend="numpy"):
        table = bio.map_reads(*inputs, strategy="gather")
    assert table["proper"].tolist() == [True] * 12 + [False]
    assert table["supplementary"].notna().tolist() == [False] * 12 + [True]
    return inputs, table


@pytest.mark.exhaustive
def test_a_tpus_plan_gives_the_same_table(framework, mixed):
    with ta.config(plan_for="tpu-v5e"), ta.profile() as profile:
        pd.testing.assert_frame_equal(bio.map_reads(*mixed[0]), mixed[1])
    assert {step.backend for step in profile.steps} == {framework}
    stages = {step.operation.split(".")[-1] for step in profile.steps}
    assert stages == {"index", "seeds", "chain", "align", "scores"}


@pytest.mark.parametrize("strategy", ["auto", "native"])
def test_strategies_give_the_same_table(mixed, strategy):
    pd.testing.assert_frame_equal(bio.map_reads(*mixed[0], strategy=strategy), mixed[1])


def test_the_table_does_not_depend_on_memory_or_on_other_reads(sample, mixed, monkeypatch):
    reads, reference = sample
    reference = {"filler": dna(np.random.default_rng(2), 9000)} | reference
    with ta.config(backend="numpy", memory_limit="60kB"), ta.profile() as profile:
        check_sample(bio.map_reads(reads, reference, strategy="scatter"), reads, reference)
    assert min(step.batches for step in profile.steps[:2]) > 2
    monkeypatch.setattr(seeding, "_MOST_HITS", 1)
    monkeypatch.setattr("tpuapps.bio.mapping.reads._MOST_LETTERS", 500)
    pd.testing.assert_frame_equal(bio.map_reads(*mixed[0], strategy="native"), mixed[1])


def test_a_database_is_indexed_once(sample, tmp_path):
    reads, kept = sample[0], bio.Database(sample[1])
    ta.explain(bio.map_reads, reads, kept)
    expected = bio.map_reads(reads, kept)
    check_sample(expected, *sample)
    bio.Database(sample[1]).save(tmp_path / "genome.tdb")
    for reference in (kept, tmp_path / "genome.tdb"):
        with ta.profile() as profile:
            pd.testing.assert_frame_equal(bio.map_reads(reads, reference), expected)
        assert profile.steps[0].operation == "bio.map_reads.seeds"


def test_a_plan_shows_the_stages(sample):
    with ta.config(backend="numpy"):
        plan = ta.explain(bio.map_reads, *sample, plan_for="tpu-v5e")
    assert [step.strategy for step in plan.steps] == ["sort", "gather", "gather"]


@pytest.mark.parametrize("costs", [DNA, DNA | {"match": 1.5, "gap_extend": 0.5}, DNA | {"gap_extend": 8}])
def test_scores_are_those_of_the_best_local_alignment(costs):
    rng = np.random.default_rng(4)
    genome = dna(rng, 600)
    reads = simulate(rng, genome, 40, 120, 0.02, 0.01)["letters"]
    table = natively(reads, genome, **costs)
    assert table["mapped"].all()
    check_cigars(table, reads, {"0": genome}, is_best=True, costs=costs)


def test_a_deletion_wider_than_a_band_is_not_cut_short():
    genome = random_sequence(np.random.default_rng(6), 600)
    read = genome[100:160] + genome[200:260]
    table = natively([read, bio.reverse_complement(read)], genome)
    best = aligner("local", **DNA).score(read, genome)
    assert table[["start", "end", "score", "mapq"]].values.tolist() == [[100, 260, best, 60]] * 2


@pytest.mark.parametrize("strategy", ["auto", "scatter", "conv", "native"])
def test_nothing_to_map(sample, strategy):
    with ta.config(backend="numpy"):
        assert len(bio.map_reads([], sample[1], strategy=strategy)) == 0
        assert "proper" in bio.map_reads([], sample[1], mates=[], strategy=strategy)
        assert not bio.map_reads(sample[0], [], strategy=strategy)["mapped"].any()
        assert not bio.map_reads(["ACG", ""], sample[1], interleaved=True, strategy=strategy)["mapped"].any()
        assert not bio.map_reads([""], sample[1], strategy=strategy)["mapped"].any()


@pytest.mark.parametrize("copies", [4, 3000])
@pytest.mark.parametrize("changed", [3, 75, 146])
def test_the_one_copy_that_differs_is_found(copies, changed):
    unit = dna(np.random.default_rng(3), 148)
    odd = unit[:changed] + "CA"[unit[changed] == "C"] + unit[changed + 1 :]
    table = natively([odd, unit], "NN".join([unit] * copies + [odd]))
    assert table["cigar"].tolist() == ["148="] * 2
    assert table["start"][0] == 150 * copies
    assert table["mapq"][0] < 30
    assert table["mapq"][1] == 0


@pytest.mark.parametrize(
    "repeat", [(30, 1000, 0.01, 300), (1500, 200, 0.02, 30), (60, 171, 0.02, 0), (200, 7, 0.02, 0)], ids=str
)
def test_confident_reads_in_repeats_are_right(repeat):
    rng = np.random.default_rng(5)
    genome = family(rng, *repeat)
    clean = simulate(rng, genome, 200)
    table = natively(clean["letters"], genome)
    assert (table["cigar"] == "150=").all()
    assert (table["mapq"][is_misplaced(table, clean, 0)] == 0).all()
    for insert in (None, (400, 40)):
        truth = simulate(rng, genome, 80 if insert else 200, substituted=0.01, gapped=0.002, insert=insert)
        table = natively(truth["letters"], genome, interleaved=bool(insert))
        assert (table["mapq"] >= 30).mean() > 0.25
        assert not is_misplaced(table, truth)[table["mapq"] >= 30].any()


def test_pairs_in_repeats_do_not_depend_on_their_batches():
    rng = np.random.default_rng(12)
    genome = family(rng, 60, 171, 0.005, 0) + dna(rng, 9) * 60
    reads = simulate(rng, genome, 80, substituted=0.02, gapped=0.005, insert=(400, 40))["letters"]
    expected = natively(reads, genome, interleaved=True)
    with ta.config(memory_limit="2MB"), ta.profile() as profile:
        pd.testing.assert_frame_equal(natively(reads, genome, interleaved=True), expected)
    assert sum(step.operation == "bio.map_reads.seeds" for step in profile.steps) > 8


def test_equal_copies_share_their_reads():
    rng = np.random.default_rng(6)
    unit = dna(rng, 400)
    table = natively(simulate(rng, unit, 200, 100)["letters"], {"a": unit, "b": unit})
    assert 70 < (table["target"] == "a").sum() < 130


def test_foreign_reads_stay_unmapped_where_chance_would_place_them():
    rng = np.random.default_rng(7)
    genome, reads = dna(rng, 400_000), [dna(rng, 150) for _ in range(300)]
    assert not natively(reads, genome)["mapped"].any()
    table = natively(reads, genome, 30)
    assert table["mapped"].sum() > 10
    assert table["mapq"].max() < 30


@pytest.mark.parametrize(("substituted", "gapped"), [(0, 0), (0.04, 0.08)])
def test_long_reads_are_aligned_whole(substituted, gapped):
    rng = np.random.default_rng(8)
    genome = family(rng, 5, 1000, 0.01, 2000)
    truth = simulate(rng, genome, 6, 4000, substituted, gapped)
    table = natively(truth["letters"], genome)
    assert not is_misplaced(table, truth, 10).any()
    assert table["supplementary"].isna().all()
    assert (table["mapq"] == 60).all()
    check_cigars(table, truth["letters"], {"0": genome})


def test_cutting_a_long_read_costs_it_no_score():
    """A few points lost at one copy of a repeat would give another copy a high quality."""
    rng = np.random.default_rng(13)
    genome = dna(rng, 720)
    reads = simulate(rng, genome, 30, 700, 0.04, 0.06)["letters"]
    check_cigars(natively(reads, genome), reads, {"0": genome}, is_best=True)


def test_noisy_long_reads_within_a_satellite_are_not_confidently_wrong():
    rng = np.random.default_rng(3)
    genome = family(rng, 400, 5, 0.01, 0)
    truth = simulate(rng, genome, 1500, 700, 0.04, 0.06).query("origin in (523, 625)").reset_index()
    table = natively(truth["letters"], genome)
    assert len(table) >= 2
    assert not is_misplaced(table, truth)[table["mapq"] >= 30].any()


def test_an_inversion_splits_a_long_read_and_a_short_deletion_does_not():
    rng = np.random.default_rng(9)
    genome = dna(rng, 8000)
    inverted = genome[:2500] + bio.reverse_complement(genome[2500:3000]) + genome[3000:5000]
    table = natively([inverted, genome[:2000] + genome[2300:4000]], genome)
    parts = [part.split(",") for part in table["supplementary"][0].split(";")[:-1]]
    found = [table.loc[0, ["start", "end"]].tolist(), *([int(part[1]), int(part[2])] for part in parts)]
    np.testing.assert_allclose(found, [[0, 2500], [3000, 5000], [2500, 3000]], atol=12)
    assert [part[3::2] for part in parts] == [["+", "60"], ["-", "60"]]
    assert re.fullmatch(r"\d+=300D\d+=", table["cigar"][1])


def test_a_mate_settles_which_copy_a_read_is_from():
    rng = np.random.default_rng(10)
    unit, unique = dna(rng, 100), dna(rng, 300)
    genome = "".join(dna(rng, 1200) + unit for _ in range(40)) + unique
    table = natively([unit], genome, mates=[bio.reverse_complement(unique[200:])])
    assert table["start"].tolist() == [len(genome) - 400, len(genome) - 100]
    assert table["insert_size"].tolist() == [400, -400]
    assert table["proper"].all()
    assert table["mapq"].min() >= 30


def test_an_accelerator_scores_mates_before_it_rescues_them(monkeypatch):
    rng = np.random.default_rng(14)
    genome = dna(rng, 900)
    reads = list(simulate(rng, genome, 40, 60, insert=(300, 90))["letters"])
    reads[1::2] = [re.sub("(.{8}).", r"\1N", read) for read in reads[1::2]]  # without a seed
    reads[1::8] = [dna(rng, 60) for _ in reads[1::8]]
    options = {"interleaved": True, "insert_size": (200, 400)}
    expected = natively(reads, genome, **options)
    assert 15 < expected["mapped"][1::2].sum() <= 30
    monkeypatch.setattr("tpuapps.bio.mapping.pairs.planned_target", lambda: TARGETS["gpu-h100"])
    with ta.config(backend="numpy"), ta.profile() as profile:
        pd.testing.assert_frame_equal(bio.map_reads(reads, genome, **options), expected)
    assert "bio.scores" in {step.operation for step in profile.steps}


def test_insert_sizes_are_learned_or_given():
    rng = np.random.default_rng(11)
    genome = dna(rng, 9000)
    reads = list(simulate(rng, genome, 60, 60, insert=(2000, 50))["letters"])
    reads += [genome[:60], bio.reverse_complement(genome[440:500]), genome[:60], genome[1940:2000]]
    assert natively(reads, genome, interleaved=True)["proper"].tolist() == [True] * 120 + [False] * 4
    table = natively(reads, genome, interleaved=True, insert_size=(400, 600))
    assert np.flatnonzero(table["proper"]).tolist() == [120, 121]


def test_neighbours_that_share_a_name_are_mates(sample):
    names = ["a/1", "a/2", "single", "b", "b", "run.1", "run.2", "c", "c", "c"]
    reads = pd.Series(sample[0]["exact"], names)
    assert bio.map_reads(reads, sample[1])["mate"].tolist() == [1, 2, 0, 1, 2, 0, 0, 0, 0, 0]
    assert "mate" not in bio.map_reads(reads, sample[1], interleaved=False)


def test_bad_input(sample):
    with pytest.raises(ValueError, match="reads: record '0' has 'L'"):
        bio.map_reads("MKL", sample[1])
    with pytest.raises(ValueError, match="min_score is 0"):
        bio.map_reads(*sample, 0)
    with pytest.raises(ValueError, match="8 reads but 1 mates"):
        bio.map_reads(*sample, mates=["ACGT"])
    with pytest.raises(ValueError, match="read 1 is 'a', but its mate is 'b'"):
        bio.map_reads({"a": "ACGT"}, sample[1], mates={"b": "ACGT"})
    with pytest.raises(ValueError, match="insert_size is 300"):
        bio.map_reads(*sample, insert_size=300)
    with pytest.raises(ValueError, match="1 reads cannot all be interleaved"):
        bio.map_reads("ACGT", sample[1], interleaved=True)


@needs("minimap2")
@needs("samtools")
@pytest.mark.parametrize(
    ("name", "preset", "count"), [("reads_1", "sr", 4000), ("longreads", "map-ont", 1000)]
)
def test_lambda_reads_land_where_minimap2_puts_them(data, tmp_path, name, preset, count):
    reads, genome = data / f"sequences/dna/lambda_{name}.fq.gz", tmp_path / "lambda.fa"
    genome.write_bytes(
        (data / "sequences/dna/lambda_virus.fa").read_bytes()
    )  # samtools writes an index beside it
    table = bio.map_reads(reads, genome)
    output = subprocess.run(
        ["minimap2", "-cx", preset, genome, reads], check=True, capture_output=True
    ).stdout
    theirs = pd.read_csv(
        io.BytesIO(output), sep="\t", usecols=[0, 4, 7, 8], names=["read", "strand", "start", "end"]
    )
    both = theirs.drop_duplicates("read").merge(table, on="read", suffixes=("_peer", ""))
    agrees = (
        (both["strand"] == both["strand_peer"])
        & (both["start"] < both["end_peer"])
        & (both["end"] > both["start_peer"])
    )
    assert len(both) > count
    assert agrees.mean() >= 0.995

    # samtools recomputes NM from the reference, and complains wherever it differs.
    bio.write_sam(table, reads, genome, tmp_path / "out.sam")
    checked = subprocess.run(
        ["samtools", "calmd", tmp_path / "out.sam", genome], check=True, capture_output=True
    )
    assert checked.stderr == b""
    assert (
        checked.stdout.count(b"MD:Z:")
        == table["mapped"].sum() + table["supplementary"].dropna().str.count(";").sum()
    )


@pytest.mark.parametrize("strategy", ["gather", "native"])
def test_reads_in_tandem_repeats_have_no_mapping_quality(strategy):
    unit, single = "GATTACAGGCTTAACCGTAG", "TTGACCATGCGTCAAGTCCT"
    reference = {"tandem": f"CC{unit}{unit}CC", "satellite": "TT" + "CA" * 14 + "TT", "single": single}
    with ta.config(backend="numpy"):
        table = bio.map_reads([unit, "CA" * 10, single], reference, strategy=strategy)
    assert table["target"].tolist() == list(reference)
    assert table["mapq"].tolist() == [0, 0, 36]
