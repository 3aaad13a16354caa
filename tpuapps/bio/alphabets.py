"""Letters as small codes. One coding serves DNA and protein, and every scoring."""

from __future__ import annotations

import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.inputs import SequenceInput, as_sequences, is_single
from tpuapps.bio.records import Sequences, Spool, collect

LETTERS = " " + string.ascii_uppercase + "*"
PAD = 0  # fills lanes beyond a sequence's end, and scores zero against everything
CODES = 32
INVALID = CODES - 1
NUCLEOTIDES = "ACGTURYSWKMBDHVN"
_COMPLEMENTS = "TGCAAYRSWMKVHDBN"
_CHUNK = 1 << 20

_CODE_OF_BYTE = np.full(256, INVALID, np.uint8)
for _code, _letter in enumerate(LETTERS[1:], 1):
    _CODE_OF_BYTE[[ord(_letter), ord(_letter.lower())]] = _code


def codes_of(letters: str) -> np.ndarray:
    return _CODE_OF_BYTE[np.frombuffer(letters.encode("ascii"), np.uint8)]


def translate(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[codes]` for bytes, without the 8-byte indices that NumPy would make."""
    translated = codes.tobytes().translate(table.tobytes().ljust(256, b"\0"))
    return np.frombuffer(translated, table.dtype).reshape(codes.shape)


_COMPLEMENT_OF_CODE = np.arange(CODES, dtype=np.uint8)
_COMPLEMENT_OF_CODE[codes_of(NUCLEOTIDES)] = codes_of(_COMPLEMENTS)

NO_BASE = 4
BASE_OF_CODE = np.full(CODES, NO_BASE, np.uint8)
BASE_OF_CODE[codes_of("ACGTU")] = [0, 1, 2, 3, 3]


@dataclass(frozen=True, eq=False)
class Spans:
    """Stretches of one array of codes. Choosing or narrowing them copies no letter."""

    codes: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: np.ndarray | slice) -> Spans:
        return Spans(self.codes, self.starts[chosen], self.lengths[chosen])

    def letters(self, index: int) -> np.ndarray:
        return self.codes[self.starts[index] : self.starts[index] + self.lengths[index]]

    def narrowed(self, starts: np.ndarray | int, ends: np.ndarray) -> Spans:
        return Spans(self.codes, self.starts + starts, ends - starts)

    def padded(self, width: int, rows: int) -> np.ndarray:
        """A (rows, width) array with one span a row, and `PAD` elsewhere."""
        block = np.zeros((rows, width), np.uint8)
        for row, (start, length) in enumerate(zip(self.starts.tolist(), self.lengths.tolist(), strict=True)):
            block[row, :length] = self.codes[start : start + length]
        return block

    def on_both_strands(self) -> Spans:
        """These spans, followed by their reverse complements in the same order."""
        codes = np.concatenate([self.codes, translate(self.codes[::-1], _COMPLEMENT_OF_CODE)])
        mirrored = len(codes) - self.starts - self.lengths
        return Spans(codes, np.concatenate([self.starts, mirrored]), np.tile(self.lengths, 2))


class Database:
    """Sequences encoded once, to be searched or aligned against many times.

    It is accepted wherever sequences are, and suits any scoring. Letters beyond 256 MB are kept in a
    temporary file and streamed from there.

    >>> Database(["MKVLA", "MKILA"])
    <Database: 2 sequences, 10 letters>
    """

    def __init__(self, sequences: SequenceInput) -> None:
        self.sequences = as_sequences(sequences, "bio.Database")
        self._counts = np.zeros(CODES, np.int64)
        letters, spool = self.sequences._letters, Spool()
        for start in range(0, len(letters), _CHUNK):
            codes = translate(letters[start : start + _CHUNK], _CODE_OF_BYTE)
            self._counts += np.bincount(codes, minlength=CODES)
            spool.write(codes.tobytes())
        self._spans = Spans(spool.finish(), self.sequences._starts, self.sequences.lengths)

    def __len__(self) -> int:
        return len(self.sequences)

    def __repr__(self) -> str:
        return f"<Database: {len(self):,} sequences, {len(self._spans.codes):,} letters>"


@dataclass(frozen=True)
class Encoded:
    """One argument of a public function: its names, its codes, and how to call it in an error."""

    sequences: Sequences
    spans: Spans
    counts: np.ndarray
    where: str

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.sequences.ids, object)

    def text(self, index: int, start: int, end: int) -> bytes:
        """Part of a sequence as it was given."""
        first = self.spans.starts[index]
        return self.sequences._letters[first + start : first + end].tobytes()

    def check_letters(self, allowed: str, outside: str) -> None:
        """Raise on the first letter that is not allowed. `outside` completes "which is not ..."."""
        refused = np.ones(CODES, bool)
        refused[codes_of(allowed)] = False
        if not self.counts[refused].any():
            return
        offset = int(np.argmax(translate(self.spans.codes, refused)))
        index = int(np.searchsorted(self.spans.starts, offset, "right")) - 1
        letter = chr(self.sequences._letters[offset])
        hint = " Remove the gaps from aligned sequences first." if letter in "-." else ""
        raise ValueError(
            f"{self.where}: record {self.sequences.ids[index]!r} has {letter!r} at position "
            f"{offset - self.spans.starts[index]}, which is not {outside}.{hint}"
        )

    def check_alphabet(self, alphabet: str) -> None:
        if alphabet == "dna":
            self.check_letters(NUCLEOTIDES, "an IUPAC nucleotide")
        else:
            self.check_letters(LETTERS[1:], "an amino acid")


def encode(value: SequenceInput, where: str) -> Encoded:
    database = value if isinstance(value, Database) else Database(as_sequences(value, where))
    return Encoded(database.sequences, database._spans, database._counts, where)


def choose_alphabet(alphabet: str, inputs: Iterable[Encoded], operation: str) -> str:
    """Settle on "dna" or "protein". "auto" is DNA if all letters are IUPAC nucleotides and 75% are ACGTUN."""
    if alphabet in ("dna", "protein"):
        return alphabet
    if alphabet != "auto":
        raise ValueError(f"{operation}: alphabet is {alphabet!r}. Use 'auto', 'dna' or 'protein'.")
    counts = np.sum([encoded.counts for encoded in inputs], axis=0)
    total = counts[:INVALID].sum()
    nucleotides_only = counts[codes_of(NUCLEOTIDES)].sum() == total
    return "dna" if nucleotides_only and counts[codes_of("ACGTUN")].sum() >= 0.75 * total else "protein"


_DNA_COMPLEMENT = bytes.maketrans(
    (NUCLEOTIDES + NUCLEOTIDES.lower()).encode(), (_COMPLEMENTS + _COMPLEMENTS.lower()).encode()
)
_AS_RNA = bytes.maketrans(b"Tt", b"Uu")


def other_strand(letters: bytes) -> bytes:
    complement = letters[::-1].translate(_DNA_COMPLEMENT)
    upper = letters.upper()
    return complement.translate(_AS_RNA) if b"U" in upper and b"T" not in upper else complement


def reverse_complement(seqs: SequenceInput) -> Any:
    """The other strand of each sequence, with case, ambiguity codes and gaps kept, and qualities reversed.

    A string gives a string, a Series a Series, and a list of strings a list. Records and files give
    `Sequences`. A sequence with U and no T stays RNA.

    >>> reverse_complement("AACGn")
    'nCGTT'
    """
    sequences = as_sequences(seqs, "bio.reverse_complement")
    entries = [sequences._entry(index) for index in range(len(sequences))]
    for name, _, letters, _ in entries:
        if stray := letters.upper().translate(None, NUCLEOTIDES.encode() + b"-"):
            position = letters.upper().index(stray[:1])
            raise ValueError(
                f"bio.reverse_complement: record {name!r} has {chr(letters[position])!r} at position "
                f"{position}, which is not an IUPAC nucleotide."
            )
    result = collect(
        (name, description, other_strand(letters), quality and quality[::-1])
        for name, description, letters, quality in entries
    )
    if is_single(seqs):
        return result[0] if hasattr(seqs, "description") else result[0].sequence
    if isinstance(seqs, pd.Series):
        dtype = seqs.dtype if isinstance(seqs.dtype, pd.StringDtype) else object
        return pd.Series(
            [record.sequence for record in result], index=seqs.index, name=seqs.name, dtype=dtype
        )
    if isinstance(seqs, list | tuple | np.ndarray) and all(isinstance(item, str) for item in seqs):
        return [record.sequence for record in result]
    return result
