"""BLAST's answers, and data to ask it about."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.bio.helpers import random_sequence

COLUMNS = "qseqid sseqid pident length mismatch gapopen qstart qend sstart send evalue bitscore".split()  # noqa: SIM905
ENDS = COLUMNS[6:10]
PLAIN = {"mask": False, "composition": False, "max_hsps": 1}


def packaged(package, name):
    """A file of one of Debian's packages of examples, or of the folder that TPUAPPS_BIO_DATA names."""
    folders = filter(None, [os.environ.get("TPUAPPS_BIO_DATA"), *Path("/usr/share/doc").glob(f"{package}*")])
    found = [path for folder in folders for path in Path(folder).rglob(name)]
    return found[0] if found else pytest.skip(f"Debian's {package}-examples is not installed")


def tandem_repeats(letters):
    """Three copies of a unit, and five. Each has two letters changed."""
    rng = np.random.default_rng(4)
    copies = np.tile(list(random_sequence(rng, 45, letters)), (8, 1))
    for copy in copies:
        copy[rng.integers(10, 35, 2)] = rng.choice(list(letters), 2)
    return {"three": "".join(copies[:3].flat)}, {"five": "".join(copies[3:].flat)}


def written(sequences, path):
    items = sequences.items() if isinstance(sequences, dict) else ((r.id, r.sequence) for r in sequences)
    path.write_text("".join(f">{name}\n{letters.rstrip('*')}\n" for name, letters in items))
    return path


def blast(tmp_path, program, queries, database, *options, columns="score"):
    kind = "prot" if program in ("blastp", "blastx") else "nucl"
    command = ["makeblastdb", "-in", database, "-dbtype", kind, "-out", tmp_path / "db"]
    subprocess.run(command, check=True, capture_output=True)
    command = [program, "-query", queries, "-db", tmp_path / "db", "-evalue", "1e-10", *options]
    output = subprocess.check_output([*command, "-outfmt", f"6 std {columns}"])
    return pd.read_csv(io.BytesIO(output), sep="\t", names=[*COLUMNS, *columns.split()], dtype={"btop": str})


def best_of_both(ours, theirs):
    """Each pair's best row from both. Nearly all of BLAST's pairs must be there."""
    ours, theirs = (table.drop_duplicates(COLUMNS[:2]) for table in (ours, theirs))
    both = theirs.merge(ours, on=COLUMNS[:2], suffixes=("_blast", ""))
    assert len(both) >= 0.98 * len(theirs) > 5
    return both


def check_against_blast(ours, theirs, rtol=0.1):
    both = best_of_both(ours, theirs)
    same = both[(both["score"] == both["score_blast"]) & (both["evalue_blast"] > 0)]
    assert len(same) > 5
    np.testing.assert_allclose(same["evalue"], same["evalue_blast"], rtol=rtol)
    np.testing.assert_allclose(same["bitscore"], same["bitscore_blast"], atol=1)
    assert (same[ENDS].to_numpy() == same[[f"{end}_blast" for end in ENDS]].to_numpy()).mean() > 0.9
