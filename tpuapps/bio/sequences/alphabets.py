"""Letters as small codes. One coding serves DNA and protein, and every scoring."""

from __future__ import annotations

import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from tpuapps.bio.sequences.inputs import SequenceInput, as_sequences, is_single
from tpuapps.bio.sequences.records import Sequences, Spool, collect
from tpuapps.runtime import Residents

LETTERS = " " + string.ascii_uppercase + "*"
PAD = 0  # fills lanes beyond a sequence's end, and scores zero against everything
CODES = 32
INVALID = CODES - 1
NUCLEOTIDES = "ACGTURYSWKMBDHVNX"  # masking programs write X for N
_COMPLEMENTS = "TGCAAYRSWMKVHDBNX"
# Shorter records do not show their alphabet: "GAT" and "MKV" are each valid in both.
TELLING_LENGTH = 10
_CHUNK = 1 << 15
_WIDEST_WINDOW = 1024
TRANSPOSED_AT_ONCE = 128
_HINTS = {
    "-.": "Remove the gaps from aligned sequences first.",
    "/\\": "A list holds sequences, not paths: pass one file.",
    ">@": "To read the text of a FASTA or FASTQ file, wrap it in io.StringIO.",
    " \t\r\n": "Remove spaces and line breaks first.",
}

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


def complement(codes: np.ndarray) -> np.ndarray:
    return translate(codes, _COMPLEMENT_OF_CODE)


NO_BASE = 4
BASE_OF_CODE = np.full(CODES, NO_BASE, np.uint8)
BASE_OF_CODE[codes_of("ACGTU")] = [0, 1, 2, 3, 3]


def repeated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index `counts[index]` times, and beside it 0, 1, 2 and so on."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def run_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sums of consecutive runs of `values`, which may be empty."""
    sums, is_filled = np.zeros(len(lengths), np.int64), lengths > 0
    sums[is_filled] = np.add.reduceat(values, (np.cumsum(lengths) - lengths)[is_filled], dtype=np.int64)
    return sums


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

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process is sent only the letters that the spans cover."""
        compact = self.compacted()
        return Spans, (compact.codes, compact.starts, compact.lengths)

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    def flattened(self) -> np.ndarray:
        """The letters of each span in turn."""
        codes, letters = np.ascontiguousarray(self.codes).data, bytearray()  # faster to slice than arrays
        for start, end in zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True):
            letters += codes[start:end]
        return np.frombuffer(letters, self.codes.dtype)

    def cut(self, width: int) -> tuple[Spans, np.ndarray]:
        """Each span in parts of at most `width` letters, and the span that each part is from."""
        owners, ranks = repeated(-(-self.lengths // width))
        return self[owners].narrowed(
            ranks * width, np.minimum((ranks + 1) * width, self.lengths[owners])
        ), owners

    def letters(self, index: int) -> np.ndarray:
        return self.codes[self.starts[index] : self.starts[index] + self.lengths[index]]

    def narrowed(self, starts: np.ndarray | int, ends: np.ndarray) -> Spans:
        return Spans(self.codes, self.starts + starts, ends - starts)

    def without_stops(self) -> Spans:
        """Without a trailing `*`."""
        if not len(self.codes):
            return self
        stops = (self.lengths > 0) & (self.codes[self.starts + self.lengths - 1] == LETTERS.index("*"))
        return self.narrowed(0, self.lengths - stops)

    def compacted(self) -> Spans:
        """The same spans in a copy of only the letters that they cover. Those that overlap still do."""
        order = np.argsort(self.starts, kind="stable")
        starts = self.starts[order]
        reach = np.r_[0, np.maximum.accumulate(starts + self.lengths[order])]
        skipped = np.maximum(starts - reach[:-1], 0)
        gaps = np.flatnonzero(skipped)
        kept = zip([0, *starts[gaps].tolist()], [*reach[gaps].tolist(), reach[-1]], strict=True)
        moved = np.empty_like(starts)
        moved[order] = starts - np.cumsum(skipped)
        return Spans(np.concatenate([self.codes[start:end] for start, end in kept]), moved, self.lengths)

    @staticmethod
    def joined(parts: Sequence[Spans]) -> Spans:
        offsets = np.cumsum([0, *(len(part.codes) for part in parts)])
        return Spans(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.starts + offset for part, offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.lengths for part in parts]),
        )

    def padded(self, width: int, rows: int) -> np.ndarray:
        """A (rows, width) array with one span a row, and `PAD` elsewhere."""
        block = np.zeros((rows, width), np.uint8)
        # Short spans are copied together as windows, except where a window would pass the end of the codes.
        is_window = (self.starts + width <= len(self.codes)) & (width <= _WIDEST_WINDOW)
        if is_window.any():
            windows = sliding_window_view(self.codes, width)[np.where(is_window, self.starts, 0)]
            is_inside = (
                np.arange(width, dtype=np.int16) < (self.lengths * is_window).astype(np.int16)[:, None]
            )
            np.multiply(windows, is_inside.view(np.uint8), out=block[: len(self)])
        for row in np.flatnonzero(~is_window).tolist():
            block[row, : self.lengths[row]] = self.letters(row)
        return block

    def in_columns(self, height: int, columns: int, top: int = 0) -> np.ndarray:
        """`padded`, transposed, from row `top` on. That is far faster for a few columns at a time."""
        block = np.zeros((height, columns), np.uint8)
        for first in range(0, len(self), TRANSPOSED_AT_ONCE):
            some = self[first : first + TRANSPOSED_AT_ONCE]
            reach = int(some.lengths.max()) | 1  # rows 2**n apart would share cache sets
            letters = some.padded(reach, len(some)).T[: height - top]
            block[top : top + reach, first : first + len(some)] = letters
        return block

    def on_both_strands(self) -> Spans:
        """These spans, followed by their reverse complements in the same order."""
        codes = np.concatenate([self.codes, complement(self.codes[::-1])])
        mirrored = len(codes) - self.starts - self.lengths
        return Spans(codes, np.concatenate([self.starts, mirrored]), np.tile(self.lengths, 2))


def spans_of(sequences: Sequences) -> Spans:
    letters, spool = sequences._letters, Spool()
    for start in range(0, len(letters), _CHUNK):
        spool.write(translate(letters[start : start + _CHUNK], _CODE_OF_BYTE).tobytes())
    return Spans(spool.finish(), sequences._starts, sequences.lengths)


def count_codes(codes: np.ndarray) -> np.ndarray:
    """Letters are counted in twos, which halves the work."""
    pairs = codes[: len(codes) // 2 * 2].view(np.uint16)
    table = np.zeros((CODES, 256), np.int64)
    for start in range(0, len(pairs), _CHUNK):
        table += np.bincount(pairs[start : start + _CHUNK], minlength=table.size).reshape(table.shape)
    odd = np.bincount(codes[2 * len(pairs) :], minlength=CODES)
    return table.sum(axis=1) + table.sum(axis=0)[:CODES] + odd


class Counted(ABC):
    """One argument of a public function, with how often each code occurs in it."""

    counts: np.ndarray

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def longest(self) -> np.ndarray:
        """The lengths of the longest records that, taken alone, are DNA and are protein."""

    @abstractmethod
    def check_letters(self, allowed: str, outside: str) -> None:
        """Raise on the first letter that is not allowed. `outside` completes "which is not ..."."""

    def check_alphabet(self, alphabet: str) -> None:
        if alphabet == "dna":
            self.check_letters(NUCLEOTIDES, "an IUPAC nucleotide")
        else:
            self.check_letters(LETTERS[1:], "an amino acid")

    @staticmethod
    def refused_codes(allowed: str) -> np.ndarray:
        refused = np.ones(CODES, bool)
        refused[codes_of(allowed)] = False
        return refused


@dataclass(frozen=True)
class Encoded(Counted):
    """Sequences that are held whole: their names, their codes, and how to call them in an error.

    `arrays` keeps what has been derived from them, such as indexes. A `Database` shares it between calls,
    and stores it.
    """

    sequences: Sequences
    spans: Spans
    counts: np.ndarray
    where: str
    residents: Residents = field(default_factory=Residents, compare=False)
    arrays: dict[str, np.ndarray] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def longest(self) -> np.ndarray:
        if "longest" not in self.arrays:
            self.arrays["longest"] = longest_records(self.spans)
        return self.arrays["longest"]

    @property
    def letters_without_stops(self) -> int:
        return self.spans.without_stops().total

    @property
    def ids(self) -> np.ndarray:
        return np.array(self.sequences.ids, object)

    def text(self, index: int, start: int, end: int) -> bytes:
        """Part of a sequence as it was given."""
        first = self.spans.starts[index]
        return self.sequences._letters[first + start : first + end].tobytes()

    def check_letters(self, allowed: str, outside: str) -> None:
        refused = self.refused_codes(allowed)
        if not self.counts[refused].any():
            return
        offset = int(np.argmax(translate(self.spans.codes, refused)))
        index = int(np.searchsorted(self.spans.starts, offset, "right")) - 1
        letter = chr(self.sequences._letters[offset])
        hint = next((f" {hint}" for letters, hint in _HINTS.items() if letter in letters), "")
        raise ValueError(
            f"{self.where}: record {self.sequences.ids[index]!r} has {letter!r} at position "
            f"{offset - self.spans.starts[index]}, which is not {outside}.{hint}"
        )


# What a letter says of the alphabet. X, and what is no letter, say nothing.
_SILENT, _BASE, _EITHER, _AMINO_ACID = range(4)
_KIND_OF_CODE = np.full(CODES, _SILENT, np.uint8)
for _letters, _kind in (
    (LETTERS[1:], _AMINO_ACID),
    (NUCLEOTIDES, _EITHER),
    ("ACGTUN", _BASE),
    ("X", _SILENT),
):
    _KIND_OF_CODE[codes_of(_letters)] = _kind


def _is_dna(bases: Any, either: Any, amino_acids: Any) -> Any:
    """Mostly bases with a stray letter are DNA too, so that the letter is reported."""
    return bases >= np.where(amino_acids > 0, 0.95, 0.75) * (bases + either + amino_acids)


def longest_records(spans: Spans) -> np.ndarray:
    """`Counted.longest` for spans that lie end to end. Only the letters that say something count."""
    parts, owners = spans.cut(_CHUNK)
    counts = np.zeros((3, len(spans)), np.int64)
    for chosen in np.split(np.arange(len(parts)), np.flatnonzero(np.diff(parts.starts // _CHUNK)) + 1):
        kinds = translate(parts[chosen].flattened(), _KIND_OF_CODE)
        for row, kind in zip(counts, (_BASE, _EITHER, _AMINO_ACID), strict=True):
            np.add.at(row, owners[chosen], run_sums(kinds == kind, parts.lengths[chosen]))
    is_dna, lengths = _is_dna(*counts), counts.sum(axis=0)
    return np.array([lengths[is_dna].max(initial=0), lengths[~is_dna].max(initial=0)])


def likely_alphabet(counts: np.ndarray) -> str:
    """For the counts of each code: DNA if all letters are IUPAC nucleotides and 75% are ACGTUN."""
    return "dna" if _is_dna(*np.bincount(_KIND_OF_CODE, counts)[_BASE:]) else "protein"


def choose_alphabet(alphabet: str, inputs: Sequence[Counted], operation: str) -> str:
    """Settle on "dna" or "protein". "auto" refuses a batch of which a pair, taken alone, has the other."""
    if alphabet in ("dna", "protein"):
        return alphabet
    if alphabet != "auto":
        raise ValueError(f"{operation}: alphabet is {alphabet!r}. Use 'auto', 'dna' or 'protein'.")
    alphabet = likely_alphabet(np.sum([encoded.counts for encoded in inputs], axis=0))
    if all(encoded.longest[int(alphabet == "dna")] >= TELLING_LENGTH for encoded in inputs):
        raise mixed_alphabets(operation)
    return alphabet


def mixed_alphabets(where: str, remedy: str = "alphabet='dna' or alphabet='protein'") -> ValueError:
    return ValueError(
        f"{where}: some sequences look like DNA and others like proteins. Pass the two kinds in separate "
        f"calls, or name the alphabet of all with {remedy}."
    )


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
