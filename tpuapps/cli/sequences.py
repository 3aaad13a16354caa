"""What the commands on sequences share: their inputs and their options."""

import argparse
import sys
from pathlib import Path
from typing import IO, Any

from tpuapps import bio
from tpuapps.bio.sequences.reading import read_chunks
from tpuapps.bio.sequences.stored import is_stored

_COSTS = {
    "match": "score of equal letters (DNA: 2)",
    "mismatch": "score of other letters (DNA: -3)",
    "gap_open": "cost of a gap's first letter (protein: 12, DNA: 7); BLAST's 11/1 is 12/1 here",
    "gap_extend": "cost of each further letter (protein: 1, DNA: 2)",
}


def add_common_arguments(
    parser: argparse.ArgumentParser, *, proteins: bool = True, translates: bool = False
) -> None:
    parser.add_argument("-o", "--output", help="write the result here, and not to standard output")
    parser.add_argument("--strategy", default="auto", help="force a strategy (default: auto)")
    scoring = parser.add_argument_group("scoring")
    for name, meaning in _COSTS.items():
        scoring.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="N", help=meaning)
    if proteins:
        scoring.add_argument("--matrix", help="a name or an NCBI-format file (protein: BLOSUM62)")
        translated = ["dna:protein", "protein:dna"] if translates else []
        scoring.add_argument("--alphabet", choices=["auto", "dna", "protein", *translated], default="auto")


def common_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = (*_COSTS, "matrix", "alphabet", "strategy")
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def read(path: str) -> bio.Sequences:
    source = _source(path)
    sequences = bio.Database(source).sequences if is_stored(source) else bio.read(source)
    _check_any(path, len(sequences) > 0)
    return sequences


def database(path: str) -> Path | bio.Database:
    """A file is left to be read in parts. A pipe can be read only once."""
    source = _source(path)
    if isinstance(source, Path) and source.is_file() and not is_stored(source):
        _check_any(path, any(read_chunks(source)))
        return source
    stored = bio.Database(source)
    _check_any(path, len(stored) > 0)
    return stored


def _source(path: str) -> Path | IO[bytes]:
    return sys.stdin.buffer if path == "-" else Path(path)


def _check_any(path: str, has_sequences: bool) -> None:
    if not has_sequences:
        raise ValueError(f"{'standard input' if path == '-' else path} holds no sequences.")
