"""The same biology as BLAST's programs give."""

import numpy as np
import pandas as pd
import pytest
from Bio.Data import CodonTable

from tests.bio.helpers import AMINO_ACIDS, mutated, needs, random_sequence
from tests.bio.search.blast import (
    COLUMNS,
    ENDS,
    PLAIN,
    best_of_both,
    blast,
    check_against_blast,
    packaged,
    tandem_repeats,
    written,
)
from tpuapps import bio

pytest.importorskip("numba")
PROTEOME = "sequences/proteins/938293.PRJEB85.HG003687.faa"
QUERIES = "sequences/proteins/mmseqs2_QUERY.fasta"
MORE = "score qlen slen qframe sframe nident positive ppos gaps qcovs qcovhsp qseq sseq btop"


@pytest.fixture(scope="module")
def proteins(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proteins")
    database = written(bio.read(data / PROTEOME), folder / "database.faa")
    return written(bio.read(data / QUERIES)[:14], folder / "queries.faa"), database


@needs("blastp")
@pytest.mark.parametrize("matrix", ["BLOSUM62", "BLOSUM45", "BLOSUM80", "PAM70"])
def test_plain_scores_are_blastps(proteins, tmp_path, matrix):
    pytest.importorskip("scoring_matrices")
    theirs = blast(tmp_path, "blastp", *proteins, "-comp_based_stats", "0", "-matrix", matrix)
    check_against_blast(bio.search(*proteins, 1e-9, columns="std score", matrix=matrix, **PLAIN), theirs)


@needs("blastp")
@pytest.mark.parametrize(("matrix", "error"), [("BLOSUM62", 0.01), ("BLOSUM80", 0.03), ("PAM70", 0.05)])
def test_adjusted_scores_are_near_blastps(proteins, tmp_path, matrix, error):
    pytest.importorskip("scoring_matrices")
    theirs = blast(tmp_path, "blastp", *proteins, "-matrix", matrix)
    both = best_of_both(bio.search(*proteins, columns="std score", matrix=matrix), theirs)
    assert np.median(np.abs(both["score"] / both["score_blast"] - 1)) < error


@needs("blastn")
@pytest.mark.parametrize(
    "costs",
    [
        *[(2, -3, 7, 2), (2, -3, 8, 2), (2, -3, 6, 2), (2, -3, 8, 4), (1, -2, 4, 2)],
        *[(1, -2, 7, 2), (1, -3, 4, 2), (1, -3, 7, 2), (1, -1, 6, 2), (4, -5, 20, 8)],
    ],
)
def test_every_dna_scoring_has_blastns_evalues(data, tmp_path, costs):
    queries = written(bio.read(data / "sequences/dna/lambda_reads_1.fq.gz")[:60], tmp_path / "queries.fa")
    genome = written(bio.read(data / "sequences/dna/lambda_virus.fa"), tmp_path / "genome.fa")
    match, mismatch, gap_open, gap_extend = costs
    options = f"-reward {match} -penalty {mismatch} -gapopen {gap_open - gap_extend} -gapextend {gap_extend}"
    theirs = blast(tmp_path, "blastn", queries, genome, "-task", "blastn", *options.split())
    named = dict(zip(("match", "mismatch", "gap_open", "gap_extend"), costs, strict=True))
    check_against_blast(bio.search(queries, genome, 1e-9, columns="std score", **named), theirs, rtol=0.02)


@pytest.mark.parametrize(
    ("program", "letters", "options"),
    [
        pytest.param("blastp", AMINO_ACIDS, "-comp_based_stats 0", marks=needs("blastp")),
        pytest.param("blastn", "ACGT", "-task blastn", marks=needs("blastn")),
    ],
)
def test_tandem_repeats_have_blasts_overlapping_rows(tmp_path, program, letters, options):
    files = [written(side, tmp_path / name) for side, name in zip(tandem_repeats(letters), "qd", strict=True)]
    ours, theirs = (
        sorted(table[[*ENDS, "score"]].values.tolist())
        for table in (
            bio.search(*files, 1e-10, columns="std score", composition=False, strategy="native"),
            blast(tmp_path, program, *files, *options.split()),
        )
    )
    if program == "blastn":  # it also has rows from inside a better one's rectangle
        theirs = [row for row in theirs if row[:2] == [1, 135]]
    assert ours == theirs
    assert [row[2] for row in ours] == [1, 46, 91]


def coding(rng, protein, code):
    codons = CodonTable.unambiguous_dna_by_id[code].forward_table
    return "".join(rng.choice([c for c in codons if codons[c] == letter]) for letter in protein)


@pytest.mark.parametrize(
    "program", [pytest.param(x, marks=needs(x)) for x in ("blastp", "blastn", "blastx", "tblastn")]
)
def test_every_column_is_blasts(tmp_path, program):
    """Each target holds two changed copies of a query, on every strand and in every frame."""
    rng = np.random.default_rng(1)
    letters = "ACGT" if program == "blastn" else AMINO_ACIDS
    genes = {f"gene{n}": "WC" * (letters != "ACGT") + random_sequence(rng, 120, letters) for n in range(6)}
    holders = {}
    for n, gene in enumerate(genes.values()):
        copies = [gene[:20] + mutated(rng, gene[20:40], 0.2, letters) + gene[40:90], gene[30:70] + gene[73:]]
        if program in ("blastx", "tblastn"):
            copies = [coding(rng, copy, 4) for copy in copies]
        text = (
            ("P" if program == "blastp" else "N") * n
            + copies[0]
            + ("X" if program == "blastp" else "N") * 400
            + copies[1]
        )
        holders[f"holder{n}"] = (
            bio.reverse_complement(text + "NN"[: n - 3]) if n > 2 and program != "blastp" else text
        )
    sides = (holders, genes) if program == "blastx" else (genes, holders)
    files = [written(side, tmp_path / name) for side, name in zip(sides, ("q.fa", "d.fa"), strict=True)]
    options = {
        "blastp": "-comp_based_stats 0",
        "blastn": "-task blastn",
        "blastx": "-comp_based_stats 0 -seg no -query_gencode 4 -sum_stats F",
        "tblastn": "-comp_based_stats 0 -seg no -db_gencode 4 -sum_stats F",
    }[program]
    theirs = blast(tmp_path, program, *files, *options.split(), columns=MORE)
    ours = bio.search(*files, 1e-10, columns=f"6 std {MORE}", composition=False, mask=False, genetic_code=4)
    assert len(ours) == len(theirs) == 12
    np.testing.assert_allclose(ours["evalue"], theirs["evalue"], rtol=0.1)
    np.testing.assert_allclose(ours[["pident", "ppos"]], theirs[["pident", "ppos"]], atol=0.01)
    texts = ["qseq", "sseq", "btop"]
    exact = ours.columns.drop(["evalue", "bitscore", "pident", "ppos", *texts])
    if program == "blastx":  # some versions count this one in codons, over a length in bases
        exact = exact.drop("qcovhsp")
    pd.testing.assert_frame_equal(ours[exact], theirs[exact], check_dtype=False)
    # A gap may have several places that score the same.
    is_same = (ours["qseq"] == theirs["qseq"]) & (ours["sseq"] == theirs["sseq"])
    assert is_same.sum() >= 4
    assert ours["btop"][is_same].tolist() == theirs["btop"][is_same].tolist()


@needs("blastn")
def test_rna_ambiguity_codes_and_nearly_whole_queries_are_shown_as_by_blastn(tmp_path):
    gene = random_sequence(np.random.default_rng(0), 300)
    unsure = f"{gene[:40]}N{gene[41:60]}R{gene[61:90]}"
    queries = {"rna": gene[:70].replace("T", "U"), "unsure": unsure, "nearly": gene[:299] + "N"}
    queries |= {f"{name}.back": bio.reverse_complement(letters) for name, letters in queries.items()}
    files = written(queries, tmp_path / "q.fa"), written({"a": gene, "b": unsure}, tmp_path / "d.fa")
    columns = MORE.removeprefix("score ").replace("ppos ", "")
    ours, theirs = (
        table.sort_values(COLUMNS[:2], ignore_index=True).drop(columns=["pident", "evalue", "bitscore"])
        for table in (
            bio.search(*files, 1e-10, columns=f"std {columns}"),
            blast(tmp_path, "blastn", *files, "-task", "blastn", columns=columns),
        )
    )
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)
    assert 99 in set(ours["qcovs"])


@needs("blastx")
def test_translated_reads_have_blastxs_adjusted_scores(proteins, tmp_path):
    rng = np.random.default_rng(2)
    sources = [r.sequence[20:80] for r in bio.read(proteins[1])[:40] if len(r.sequence) > 90]
    reads = {
        f"r{n}": "G" * n + coding(rng, mutated(rng, x, 0.15, AMINO_ACIDS), 1)
        for n, x in enumerate(sources)
        if "X" not in x
    }
    queries = written(reads, tmp_path / "reads.fa")
    both = best_of_both(
        bio.search(queries, proteins[1], columns="std score"), blast(tmp_path, "blastx", queries, proteins[1])
    )
    assert np.median(np.abs(both["score"] / both["score_blast"] - 1)) < 0.015


def test_reversed_proteins_and_runs_of_one_letter_find_nothing(data):
    database = bio.Database(packaged("mmseqs2", "DB.fasta*"))
    queries = [record.sequence[::-1] for record in bio.read(data / QUERIES)[:100]]
    assert len(bio.search(queries, database).drop_duplicates(COLUMNS[:2])) <= 5
    assert bio.search("Q" * 60, database).empty
    assert len(bio.search("Q" * 60, database, **PLAIN)) > 100


def test_all_seven_16s_genes_of_e_coli_are_found():
    genome = bio.Database(packaged("ragout", "MG1655*.fasta*"))
    hits = bio.search(genome.sequences[0].sequence[4033553:4035095], genome, columns="std sstrand")
    assert sorted(hits["sstrand"]) == ["minus"] * 2 + ["plus"] * 5
    assert hits[ENDS].values.tolist()[0] == [1, 1542, 4033554, 4035095]
    assert (hits["length"] >= 1542).all()
