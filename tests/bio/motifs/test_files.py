import io

import numpy as np
import pandas as pd
import pytest
from Bio import motifs

from tpuapps import bio
from tpuapps.bio.motifs.counts import AMINO_ACIDS
from tpuapps.bio.motifs.models import as_motifs

COUNTS = np.array([[9, 0, 1, 0], [0, 7, 2, 1], [1, 2, 7, 0], [3, 3, 1, 3], [0, 1, 0, 9], [5, 5, 0, 0]])
PROFILE = 8 * np.eye(20)[[AMINO_ACIDS.index(letter) for letter in "WCH"]] + np.eye(20)[[0, 1, 2]] * 2


def table(rows, start=""):
    return "".join(start.format(n + 1) + "\t".join(map(str, row)) + "\n" for n, row in enumerate(rows))


def meme(counts, alphabet="ACGT"):
    head = f"MEME version 4\n\nALPHABET= {alphabet}\n\nBackground letter frequencies\nA 0.25\n\n"
    sizes = f"alength= {len(alphabet)} w= {len(counts)} nsites= 10 E= 0"
    return f"{head}MOTIF m other\nletter-probability matrix: {sizes}\n{table(counts / 10)}\nURL none\n"


def read(text):
    return as_motifs(io.StringIO(text))


def transfac(counts):
    return motifs.write([motifs.Motif(counts=dict(zip("ACGT", counts.T.tolist(), strict=True)))], "transfac")


LAYOUTS = {
    "by base": lambda counts: table(counts.T),
    "by position": table,
    "numbered": lambda counts: table(counts, "{} "),
    "cisbp": lambda counts: "TF Name\tx\nMotif\tm\nPos\tA\tC\tG\tT\n" + table(counts, "{}\t"),
    "other order": lambda counts: "T,G,C,A\n" + table(counts[:, ::-1]).replace("\t", ","),
    "homer": lambda counts: ">m\tname\t6.04\n" + table(counts),
    "meme": meme,
    "rna": lambda counts: meme(counts, "ACGU"),
    "transfac": transfac,
}


@pytest.mark.parametrize("width", [3, 4, 6])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sites(layout, width):
    text, counts = "TTACGTTACGATAACGCTC", COUNTS[:width]
    expected = bio.scan_motifs(text, {"m": pd.DataFrame(counts, columns=list("ACGT"))}, 0.1)
    found = bio.scan_motifs(text, {"m": io.StringIO(LAYOUTS[layout](counts).replace("\n", "\r\n"))}, 0.1)
    assert len(expected)
    pd.testing.assert_frame_equal(found, expected)


def test_several_motifs_keep_their_names():
    records = [f"AC  M{n}\nXX\nID  name\nP0 A C G T\n{table(COUNTS, '0{} ')}XX\n//\n" for n in (1, 2)]
    assert [motif.name for motif in read("".join(records))] == ["M1", "M2"]
    assert [motif.name for motif in read(meme(COUNTS) + meme(COUNTS).replace("MOTIF m", "MOTIF n"))] == [
        "m",
        "n",
    ]


def test_memes_xml():
    rows = (zip("ACGT", row / 10, strict=True) for row in COUNTS)
    values = ("".join(f'<value letter_id="{base}">{share}</value>' for base, share in row) for row in rows)
    matrix = "".join(f"<alphabet_array>{row}</alphabet_array>" for row in values)
    body = f"<probabilities><alphabet_matrix>{matrix}</alphabet_matrix></probabilities>"
    (motif,) = read(
        f'<?xml version="1.0"?>\n<MEME><motifs><motif name="m" sites="10">{body}</motif></motifs></MEME>'
    )
    np.testing.assert_allclose(motif.counts * motif.sites, COUNTS)


def test_a_square_table_is_not_guessed_at():
    square = np.roll(np.eye(4, dtype=int), 1, axis=0)
    with pytest.raises(ValueError, match="could be its bases or its positions"):
        read(table(square))
    np.testing.assert_array_equal(read(f">a\n{table(square)}>b\n{table(COUNTS)}")[0].counts, square)
    np.testing.assert_array_equal(read(f">a\n{table(square)}>b\n{table(COUNTS.T)}")[0].counts, square.T)
    with pytest.raises(ValueError, match="its rows add up as positions do"):
        as_motifs(COUNTS[:4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (meme(COUNTS).replace("w= 6", "w= 7"), "w=7, but 6 rows"),
        (meme(COUNTS) + "MOTIF cut\n", "'cut' has no letter-probability matrix"),
        (meme(COUNTS, "ACGTm"), "not the alphabet"),
        ("P0 A C G T\n01 1 2 3 4\n03 1 2 3 4\n04 1 2 3 4\n", "line 3: expected 4 counts for position 2"),
        ("A 1 2\nC 1 2\nG 1 2\n", "has counts for ACG"),
        (table(COUNTS[:4].T[:3]), "needs four rows"),
        (table(COUNTS) + "1 2 3\n", "needs four rows"),
        (table(PROFILE.T), "Start each with its amino acid"),
        ("Pos\tA\tC\tG\tT\n1\t\t2\t3\t4\n", "line 2: expected 4 counts"),
        ("Pos A C G\n" + table(COUNTS[:, :3], "{} "), "all four bases"),
        ("HMMER3/f\n", "hidden Markov model"),
    ],
)
def test_broken_files(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("strategy", ["conv", "shift"])
def test_protein_profiles_match_enumeration(backend, strategy):
    protein = "MKWCHAXWCDLLACHWC*"
    odds = np.log2((PROFILE + 0.25) / 15 * 20)
    every = (odds[0][:, None, None] + odds[1][:, None] + odds[2]).ravel()
    hits = bio.scan_motifs([protein, "H"], io.StringIO(meme(PROFILE, AMINO_ACIDS)), 0.002, strategy=strategy)
    assert hits[["start", "strand"]].values.tolist() == [[2, "+"], [7, "+"], [12, "+"]]
    for hit in hits.itertuples():
        assert hit.score == pytest.approx(
            odds[range(3), [*map(AMINO_ACIDS.index, protein[hit.start : hit.end])]].sum()
        )
        assert hit.pvalue == pytest.approx((every >= hit.score - 1e-9).mean())


def test_every_form_of_a_protein_profile():
    frame = pd.DataFrame(PROFILE, columns=list(AMINO_ACIDS)).iloc[:, ::-1]
    files = frame.to_csv(), frame.T.to_csv(header=False, sep="\t")
    for form in (PROFILE, PROFILE.T, frame, frame.to_dict("list"), *map(io.StringIO, files)):
        np.testing.assert_array_equal(as_motifs(form)[0].counts, PROFILE)
    with pytest.raises(ValueError, match="the sequences are DNA"):
        bio.scan_motifs("ACGT" * 20, PROFILE)
    with pytest.raises(ValueError, match="Scan for them apart"):
        bio.scan_motifs("ACGT", [PROFILE, COUNTS])
