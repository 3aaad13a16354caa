"""Sequences: exact alignment, database search, read mapping, k-mers and motifs."""

from tpuapps.bio.alignment import Alignment, align, edit_distance, scores
from tpuapps.bio.alphabets import Database, reverse_complement
from tpuapps.bio.reading import read
from tpuapps.bio.records import Record, Sequences

__all__ = [
    "Alignment",
    "Database",
    "Record",
    "Sequences",
    "align",
    "edit_distance",
    "read",
    "reverse_complement",
    "scores",
]
