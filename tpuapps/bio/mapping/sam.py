"""Write mapped reads as SAM."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pandas as pd

import tpuapps
from tpuapps.bio.sequences.alphabets import other_strand
from tpuapps.bio.sequences.inputs import SequenceInput, as_sequences
from tpuapps.bio.sequences.records import Sequences
from tpuapps.outputs import open_output

_COLUMNS = ("read", "mapped", "target", "start", "strand", "score", "mapq", "cigar")
_UNMAPPED, _REVERSE = 4, 16
_PHRED_TO_TEXT = bytes(min(value, 93) + 33 for value in range(256))
_EDITS = re.compile(r"(\d+)[XID]")


def write_sam(
    mappings: pd.DataFrame,
    reads: SequenceInput,
    reference: SequenceInput,
    file: str | os.PathLike[str] | IO[str],
) -> None:
    r"""Write the rows of `map_reads`, or any selection of them, to a path or an open text file.

    `reads` gives the letters and qualities, and `reference` the header. Mapped reads get the tags NM and AS.

    >>> import io
    >>> from tpuapps import bio
    >>> reads, reference = {"r": "GATTACAGGCTTAACCGTAG"}, {"chr": "CCGATTACAGGCTTAACCGTAGCATT"}
    >>> write_sam(bio.map_reads(reads, reference), reads, reference, text := io.StringIO())
    >>> text.getvalue().splitlines()[-1].split("\t")[:6]
    ['r', '0', 'chr', '3', '36', '20=']
    """
    if not isinstance(mappings, pd.DataFrame) or not set(_COLUMNS) <= set(mappings.columns):
        raise TypeError(
            f"bio.write_sam: the first argument must be map_reads' table, with columns {_COLUMNS}."
        )
    inputs = reads, reference
    reads = as_sequences(reads, "bio.write_sam, reads")
    reference = as_sequences(reference, "bio.write_sam, reference")
    _check_names(mappings, reference)
    lines = _lines(mappings, _read_positions(mappings, reads), reads, reference)
    if isinstance(file, str | os.PathLike):
        with open_output(file, inputs=inputs) as stream:
            stream.writelines(lines)
    else:
        file.writelines(lines)


def _check_names(mappings: pd.DataFrame, reference: Sequences) -> None:
    names = pd.Index(reference.ids)
    if names.has_duplicates:
        raise ValueError(
            f"bio.write_sam: the reference has several sequences named {names[names.duplicated()][0]!r}. "
            "SAM needs distinct names, so rename them."
        )
    if unknown := set(mappings["target"][mappings["mapped"]]) - set(names):
        raise ValueError(
            f"bio.write_sam: the reference has no sequence {min(unknown)!r}. Pass the one that was mapped to."
        )
    for name in names:
        if not re.fullmatch(r"[^\s*=]\S*", name):
            raise ValueError(f"bio.write_sam: SAM does not allow the reference name {name!r}. Rename it.")
    for name in mappings["read"]:
        if not re.fullmatch(r"([^\s@]\S{0,253})?", name):
            raise ValueError(f"bio.write_sam: SAM does not allow the read name {name[:40]!r}. Rename it.")


def _read_positions(mappings: pd.DataFrame, reads: Sequences) -> np.ndarray:
    """Each row's read: by name, or by the table's index where names repeat, as those of mates do."""
    names = pd.Index(reads.ids, dtype=object)
    if names.is_unique:
        positions = names.get_indexer(mappings["read"])
    else:
        positions = pd.RangeIndex(len(names)).get_indexer(mappings.index)
    is_wrong = (positions < 0) | (np.array([*names, None])[positions] != mappings["read"].to_numpy())
    if is_wrong.any():
        raise ValueError(
            f"bio.write_sam: cannot find the read {mappings['read'][is_wrong].iloc[0]!r}. Pass the reads "
            "that were mapped and, if their names repeat, keep the table's index."
        )
    return positions


def _lines(
    mappings: pd.DataFrame, positions: np.ndarray, reads: Sequences, reference: Sequences
) -> Iterator[str]:
    yield "@HD\tVN:1.6\tSO:unsorted\n"
    for name, length in zip(reference.ids, reference.lengths, strict=True):
        if length:
            yield f"@SQ\tSN:{name}\tLN:{length}\n"
    yield f"@PG\tID:tpuapps\tPN:tpuapps\tVN:{tpuapps.__version__}\n"
    row: Any
    for row, position in zip(mappings[list(_COLUMNS)].itertuples(), positions, strict=True):
        _, _, letters, quality = reads._entry(position)
        letters, quality = letters.upper().replace(b"U", b"T"), (quality or b"").translate(_PHRED_TO_TEXT)
        place, tags = f"{_UNMAPPED}\t*\t0\t0\t*", ""
        if row.mapped:
            if row.strand == "-":
                letters, quality = other_strand(letters), quality[::-1]
            place = (
                f"{_REVERSE * (row.strand == '-')}\t{row.target}\t{row.start + 1}\t{row.mapq}\t{row.cigar}"
            )
            tags = f"\tNM:i:{sum(map(int, _EDITS.findall(row.cigar)))}\tAS:i:{round(row.score)}"
        text = f"{letters.decode() or '*'}\t{quality.decode() or '*'}"
        yield f"{row.read or '*'}\t{place}\t*\t0\t0\t{text}{tags}\n"
