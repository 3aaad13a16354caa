"""Sequences: exact alignment, database search, read mapping, k-mers and motifs."""

from tpuapps.bio.align.alignment import Alignment, align, edit_distance, scores
from tpuapps.bio.kmers.counting import kmer_counts
from tpuapps.bio.kmers.distances import kmer_distance
from tpuapps.bio.mapping.reads import map_reads
from tpuapps.bio.mapping.sam import write_sam
from tpuapps.bio.motifs.scanning import scan_motifs
from tpuapps.bio.search.searching import search
from tpuapps.bio.sequences.alphabets import reverse_complement
from tpuapps.bio.sequences.database import Database
from tpuapps.bio.sequences.reading import read
from tpuapps.bio.sequences.records import Record, Sequences

__all__ = [
    "Alignment",
    "Database",
    "Record",
    "Sequences",
    "align",
    "edit_distance",
    "kmer_counts",
    "kmer_distance",
    "map_reads",
    "read",
    "reverse_complement",
    "scan_motifs",
    "scores",
    "search",
    "write_sam",
]
