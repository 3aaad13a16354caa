"""DNA as proteins, in six frames."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from tpuapps.bio.sequences.alphabets import CODES, Spans, codes_of, translate

FRAMES = (1, 2, 3, -1, -2, -3)
_STANDARD = "FFLLSSSSYY**CC*WLLLLPPPPHHQQRRRRIIIMTTTTNNKKSSRRVVVVAAAADDEEGGGG"  # TTT, TTC, TTA, TTG, TCT...
# NCBI's genetic codes by number, as the codons in which each differs from the standard one.
GENETIC_CODES = {
    1: "",
    2: "TGA=W ATA=M AGA=* AGG=*",
    3: "TGA=W CTT=T CTC=T CTA=T CTG=T ATA=M",
    4: "TGA=W",
    5: "TGA=W ATA=M AGA=S AGG=S",
    6: "TAA=Q TAG=Q",
    9: "TGA=W AAA=N AGA=S AGG=S",
    10: "TGA=C",
    11: "",
    12: "CTG=S",
    13: "TGA=W ATA=M AGA=G AGG=G",
    14: "TAA=Y TGA=W AAA=N AGA=S AGG=S",
    15: "TAG=Q",
    16: "TAG=L",
    21: "TGA=W ATA=M AAA=N AGA=S AGG=S",
    22: "TCA=* TAG=L",
    23: "TTA=*",
    24: "TGA=W AGA=S AGG=K",
    25: "TGA=G",
    26: "CTG=A",
    27: "TAA=Q TAG=Q TGA=W",
    28: "TAA=Q TAG=Q TGA=W",
    29: "TAA=Y TAG=Y",
    30: "TAA=E TAG=E",
    31: "TAA=E TAG=E TGA=W",
    32: "TAG=W",
    33: "TAA=Y TGA=W AGA=S AGG=K",
}
_SYMBOLS = "TCAGRYSWKMBDHVN"
_MEANINGS = "T C A G AG CT CG AT GT AC CGT AGT ACT ACG ACGT"
_SYMBOL_OF_CODE = np.full(CODES, _SYMBOLS.index("N"), np.uint8)
_SYMBOL_OF_CODE[codes_of(_SYMBOLS + "U")] = [*range(len(_SYMBOLS)), 0]


@cache
def _amino_acids(genetic_code: int) -> np.ndarray:
    """For three symbols, the amino acid on which all the codons that they stand for agree, or X."""
    plain = dict(zip(map("".join, itertools.product("TCAG", repeat=3)), _STANDARD, strict=True))
    plain |= dict(change.split("=") for change in GENETIC_CODES[genetic_code].split())
    table = codes_of("".join(plain.values())).reshape(4, 4, 4)
    for axis in range(3):
        choices = [table.take([*map(_SYMBOLS.index, bases)], axis) for bases in _MEANINGS.split()]
        table = np.stack([np.where(np.ptp(x, axis), codes_of("X"), x.max(axis)) for x in choices], axis)
    return table.ravel()


def six_frames(spans: Spans, genetic_code: int) -> Spans:
    """All the spans in the first of `FRAMES`, then all in the second, and so on."""
    strands, base = spans.on_both_strands(), len(_SYMBOLS)
    count = len(strands.codes) // 3 + 1
    symbols = np.pad(translate(strands.codes, _SYMBOL_OF_CODE), (0, 6))
    # Phase p holds the codons that start at p, p + 3 and so on, whichever sequence they are in.
    phases = []
    for phase in range(3):
        first, second, third = (symbols[phase + place :: 3][:count] for place in range(3))
        phases.append(_amino_acids(genetic_code)[(first * base + second).astype(np.uint16) * base + third])
    skipped = np.arange(3)[:, None]
    codons, phase = np.divmod(strands.starts.reshape(2, 1, -1) + skipped, 3)
    lengths = np.maximum(strands.lengths.reshape(2, 1, -1) - skipped, 0) // 3
    return Spans(np.concatenate(phases), (phase * count + codons).ravel(), lengths.ravel())
