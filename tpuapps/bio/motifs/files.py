"""Reading motif files: MEME's text and XML, TRANSFAC, JASPAR, and plain tables of counts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tpuapps.bio.motifs.counts import AMINO_ACIDS, BASES, MAX_WIDTH, Motif, from_rows, has_even_sums, order_of
from tpuapps.bio.sequences.textfile import numbered_lines, spaced, text_blocks
from tpuapps.outputs import COMPRESSIONS
from tpuapps.storage.text import Source, source_name

MAX_FILE = 1 << 25
_ROW_LABEL = re.compile(r"([A-Za-z])\s*(?:[:|\[]|\s)")
_MEME = re.compile(r"(MEME version|letter-probability matrix)\b", re.IGNORECASE)
_TRANSFAC = re.compile(r"P[O0]\s", re.IGNORECASE)
_SETTING = re.compile(r"(\w+)\s*=\s*(\S+)")

Lines = list[tuple[int, str]]


class _LineError(ValueError):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number}: {problem}")


@dataclass
class _Block:
    """The rows of one motif. `labels` are the letters before the rows, or else those above the columns."""

    name: str
    line: int
    rows: list[list[float]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    by_position: bool | None = None
    sites: float = 0
    is_numbered: bool = False

    def add_position(self, number: int, counts: list[float] | None, line: str) -> None:
        """The counts follow the position's number, from 0 or 1, in all rows or in none."""
        self.is_numbered |= not self.rows and len(counts or ()) > len(self.labels)
        if counts and self.is_numbered:
            counts = counts[1:] if counts[0] - len(self.rows) in (0, 1) else None
        if not counts or len(counts) != len(self.labels):
            expected = f"{len(self.labels)} counts for position {len(self.rows) + 1}"
            raise _LineError(number, f"expected {expected}, found {line[:30]!r}.")
        self.rows.append(counts)

    def motif(self) -> Motif:
        rows: list[Any] = list(zip(*self.rows, strict=True)) if self.by_position else self.rows
        if self.labels and rows:
            if (order := order_of(self.labels)) is None:
                raise _LineError(
                    self.line,
                    f"motif {self.name!r} has counts for {''.join(self.labels)[:30]}. It needs four rows, "
                    "for A, C, G and T, or one for each of the 20 amino acids.",
                )
            rows = [rows[index] for index in order]
        try:
            return from_rows(self.name, rows, self.sites)
        except ValueError as error:
            raise _LineError(self.line, str(error).removeprefix("bio.scan_motifs: ")) from None


def read_motifs(source: Source) -> list[Motif]:
    """The content decides the format. A motif without a name gets the file's."""
    path = source_name(source)
    name = Path(Path(path).stem if Path(path).suffix in COMPRESSIONS else path).stem
    lines = list(numbered_lines(text_blocks(source, MAX_FILE)))
    first = next((line for _, line in lines if line), "")
    if first.startswith(("HMMER", "<!DOCTYPE HTML", "<!DOCTYPE html")):
        raise ValueError(
            f"bio.scan_motifs: {path} is a hidden Markov model or a web page, not a table of counts. "
            "Pass a JASPAR, MEME (text or XML), TRANSFAC or PFM file."
        )
    parse: Callable[[Lines, str], Iterable[_Block]]
    if first.startswith(("<?xml", "<MEME")):
        parse = _meme_xml
    elif any(_MEME.match(line) for _, line in lines):
        parse = _meme
    else:
        parse = _transfac if any(_TRANSFAC.match(line) for _, line in lines) else _tables
    try:
        motifs = [block.motif() for block in parse(lines, name)]
    except _LineError as error:
        raise ValueError(f"bio.scan_motifs: {path}, {error}") from None
    if not motifs:
        raise ValueError(f"bio.scan_motifs: {path} holds no motif. Is it the right file?")
    return motifs


def _numbers(fields: list[str]) -> list[float] | None:
    try:
        return [float(text) for text in fields]
    except ValueError:
        return None


def _meme(lines: Lines, name: str) -> Iterator[_Block]:
    """The minimal format, and the text that MEME, DREME and STREME write. Other sections are passed over."""
    letters, title, filled = "", 0, [(number, line) for number, line in lines if line and line[0] != "#"]
    for index, (number, line) in enumerate(filled):
        if line.startswith("ALPHABET"):
            letters = _meme_alphabet(number, line)
        elif line.split()[0] == "MOTIF":
            if title:
                break
            name, title = [*line.split(), name][1], number
        elif line.startswith("letter-probability matrix"):
            settings = {key: value for key, value in _SETTING.findall(line) if key in ("w", "nsites")}
            if (values := _numbers([settings.get("w", "0"), settings.get("nsites", "0")])) is None:
                raise _LineError(number, "w and nsites must be numbers.")
            block, title = _Block(name, number, by_position=True, sites=values[1]), 0
            for place, row in filled[index + 1 : index + 2 + MAX_WIDTH]:
                if row[0] not in "0123456789.":
                    break
                counts = _numbers(spaced(row).split())
                block.labels = block.labels or list(
                    letters or (AMINO_ACIDS if len(counts or ()) > 5 else BASES)
                )
                block.add_position(place, counts, row)
            if len(block.rows) <= MAX_WIDTH and values[0] not in (0, len(block.rows)):
                raise _LineError(number, f"motif {name!r} has w={values[0]:g}, but {len(block.rows)} rows.")
            yield block
    if title:
        raise _LineError(title, f"motif {name!r} has no letter-probability matrix. Is the file cut short?")


def _meme_alphabet(number: int, line: str) -> str:
    """The letters, or nothing for a named alphabet, whose columns MEME puts in alphabetical order."""
    letters = line.partition("=")[2].strip()
    if not (order_of(letters) if letters else re.search("DNA|RNA|PROTEIN", line.upper())):
        raise _LineError(number, f"{line[:40]!r} is not the alphabet of DNA, RNA or protein.")
    return letters


def _meme_xml(lines: Lines, name: str) -> Iterator[_Block]:
    try:
        root = ElementTree.fromstring("\n".join(line for _, line in lines).lstrip())
    except ElementTree.ParseError as error:
        raise _LineError(error.position[0], f"the XML is broken ({error}).") from None
    for motif in root.iterfind("motifs/motif") if root.tag == "MEME" else ():
        sites = _numbers([motif.get("sites", "0")]) or [0]
        block = _Block(motif.get("name", name), 1, by_position=True, sites=sites[0])
        for row in motif.iterfind("probabilities/alphabet_matrix/alphabet_array"):
            block.labels = block.labels or [
                value.get("letter_id", "").removeprefix("letter_") for value in row
            ]
            block.add_position(1, _numbers([value.text or "" for value in row]), block.name)
        yield block


def _transfac(lines: Lines, name: str) -> Iterator[_Block]:
    """A record is named by its accession, else its identifier, else its name."""
    names: dict[str, str] = {}
    blocks: list[_Block] = []
    for number, line in [*lines, (0, "//")]:
        key, *fields = line.split() or [""]
        if key == "//":
            for block in blocks:
                block.name = next((names[key] for key in ("AC", "ID", "NA") if key in names), name)
            yield from blocks
            names, blocks = {}, []
        elif _TRANSFAC.match(line):
            if blocks:
                raise _LineError(number, "a second matrix starts in one record. End each record with '//'.")
            blocks.append(_Block(name, number, labels=fields, by_position=True, is_numbered=True))
        elif key.isdigit():
            if not blocks:
                raise _LineError(number, "these counts have no 'P0' line above them to name their letters.")
            counts = fields[:-1] if fields and fields[-1].isalpha() else fields  # without the consensus
            blocks[0].add_position(number, _numbers([key, *counts]), line)
        elif fields:
            names.setdefault(key, fields[0])


def _tables(lines: Lines, name: str) -> list[_Block]:
    """Tables with a line for each letter, as JASPAR's, or for each position, with or without labels."""
    blocks: list[_Block] = []
    is_open, after_break, given = False, True, ""

    def start(number: int) -> _Block:
        blocks.append(_Block(given or name + f"_{len(blocks) + 1}" * bool(blocks), number))
        return blocks[-1]

    for number, line in lines:
        if line[:1] == ">":
            given = (line[1:].split() or [name])[0]
            start(number)
            is_open, after_break, given = True, True, ""
            continue
        if not line or line[0] in "#;" or not (line := spaced(line)):
            after_break = True
            continue
        label = _ROW_LABEL.match(line)
        fields = re.sub(r"[\[\]]", " ", line[label.end() if label else 0 :]).split()
        counts, words = _numbers(fields), line.split()
        heading = next((part for part in (words, words[1:]) if order_of(part)), None)
        has_rows = is_open and bool(blocks[-1].rows)
        if not counts and not heading:
            is_numbering = _numbers(words[1:]) == list(range(1, len(words))) and after_break
            if sum(word in BASES for word in words) > 2:
                raise _LineError(
                    number, f"the heading {line[:30]!r} must end in all four bases, or all 20 residues."
                )
            if not is_numbering and (not after_break or _numbers(words[:1]) or _numbers(words[-1:])):
                raise _LineError(number, f"expected a '>' title or a row of counts, found {line[:30]!r}.")
            if words[0] in ("Motif", "Gene") or (not given and len(words) < 3 and re.search(r"\d", words[0])):
                given = words[-1] if words[0] in ("Motif", "Gene") else words[0]
            is_open &= not has_rows
            continue
        is_repeated = has_rows and label and after_break and order_of(blocks[-1].labels)
        block = start(number) if not is_open or (has_rows and heading) or is_repeated else blocks[-1]
        is_open, after_break, given = True, False, ""
        if heading:
            block.labels, block.by_position, block.is_numbered = heading, True, heading != words
        elif block.by_position:
            block.add_position(number, counts, line)
        else:
            block.rows.append(counts or [])
            if label:
                block.labels, block.by_position = [*block.labels, label[1]], False
    _settle_layouts(blocks)
    return blocks


def _settle_layouts(blocks: list[_Block]) -> None:
    """Tables without labels are of DNA. Their shape tells the layout, else their sums, else the others."""
    for block in blocks:
        if block.labels and not block.by_position and len(block.labels) != len(block.rows):
            block.labels = [*block.labels, *"?" * (len(block.rows) - len(block.labels))]
        if block.by_position is not None:
            continue
        if len({len(row) for row in block.rows}) != 1:
            block.by_position = False
            continue
        table = np.array(block.rows)
        is_numbered = table.shape[1] == 5 and np.array_equal(
            table[:, 0] - (table[0, 0] == 1), range(len(table))
        )
        if is_numbered and (len(table) != 4 or (has_even_sums(table[:, 1:]) and not has_even_sums(table.T))):
            block.rows, block.by_position = table[:, 1:].tolist(), True
        elif table.shape != (4, 4):
            block.by_position = table.shape[1] == 4 and (len(table) > 4 or has_even_sums(table))
            if len(table) == len(AMINO_ACIDS) and not block.by_position:
                raise _LineError(
                    block.line, f"motif {block.name!r} has 20 rows. Start each with its amino acid."
                )
        elif has_even_sums(table) != has_even_sums(table.T) or np.array_equal(table, table.T):
            block.by_position = has_even_sums(table)
    others = (block for block in blocks if not block.labels and [*map(len, block.rows)] != [4] * 4)
    layouts = {block.by_position for block in others}
    for block in blocks:
        if block.by_position is None:
            if len(layouts) != 1:
                raise _LineError(
                    block.line,
                    f"the four lines of motif {block.name!r} could be its bases or its positions. Start each "
                    "line with its base, or put the line 'A C G T' above them.",
                )
            (block.by_position,) = layouts
