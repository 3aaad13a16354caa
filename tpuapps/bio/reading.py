"""Read FASTA and FASTQ."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

from tpuapps.bio.records import Entry, Sequences, collect
from tpuapps.bio.textfile import Source, numbered_lines, source_name

Lines = Iterator[tuple[int, str]]

_COMMENT_MARKS = ";#!"
_NOT_A_LETTER = re.compile(r"[^!-=?-~]")  # anything but printable ASCII, and ">"
_NOT_A_READ_LETTER = re.compile(r"[^A-Za-z.*=~-]")
_BARE_SEQUENCE = re.compile(r"[A-Z*-]{20,}|[acgtun]{20,}|[ACGTUN]{4,}")
_BLANKS = str.maketrans("", "", " \t\xa0")


def _phred_table(offset: int, *, odds: bool = False) -> bytes:
    values = [min(max(code - offset, -5 if odds else 0), 93) for code in range(256)]
    return bytes(round(10 * math.log10(1 + 10 ** (value / 10))) if odds else value for value in values)


# For each encoding, the characters that it does not use, and a table from character to Phred value.
_ENCODINGS = {
    "sanger": (re.compile("[^!-~]"), _phred_table(33)),
    "illumina": (re.compile("[^@-~]"), _phred_table(64)),
    "solexa": (re.compile("[^;-~]"), _phred_table(64, odds=True)),
}


def read(source: Source, *, quality_encoding: str = "sanger") -> Sequences:
    r"""Read a FASTA or FASTQ file: plain, gzip, BGZF, bzip2 or xz. The content decides, not the name.

    Args:
        source: A path or an open file.
        quality_encoding: "sanger" (Phred+33, as all current instruments write), "illumina" (Phred+64) or
            "solexa". Qualities come back as Phred integers in each case.

    Raises:
        ValueError: The file is broken. The message gives the record and the line.

    >>> import io
    >>> read(io.StringIO("@r first\nACGT\n+\n@I+I\n"))[0]
    Record(id='r', description='r first', sequence='ACGT', quality=[31, 40, 10, 40])
    """
    if quality_encoding not in _ENCODINGS:
        raise ValueError(
            f"bio.read: quality_encoding is {quality_encoding!r}. Use one of {list(_ENCODINGS)}."
        )
    return collect(_entries(numbered_lines(source), source_name(source), quality_encoding))


def _entries(lines: Lines, file: str, encoding: str) -> Iterator[Entry]:
    """Skip what stands above the first record, and let that record's mark choose the format."""
    first_text = None
    for number, line in lines:
        if line.startswith((">", "@")):
            rest = itertools.chain([(number, line)], lines)
            yield from _fasta(rest, file) if line[0] == ">" else _fastq(rest, file, encoding)
            return
        if line and line[0] not in _COMMENT_MARKS:
            first_text = first_text or (number, line)
            if _BARE_SEQUENCE.fullmatch(line):
                first_text = (number, line)
                break
    if first_text:
        raise ValueError(
            f"bio.read: {file}, line {first_text[0]}: {first_text[1][:30]!r} has no title line above it. "
            "A FASTA record starts with '>name' and a FASTQ record with '@name'."
        )


def _identifier(title: str) -> str:
    return title.split(None, 1)[0] if title else ""


def _broken(file: str, line: int, record: int, title: str, problem: str) -> ValueError:
    return ValueError(f"bio.read: {file}, line {line}, record {record} ({_identifier(title)!r}): {problem}")


def _fasta(lines: Lines, file: str) -> Iterator[Entry]:
    title, record = "", 0
    parts: list[str] = []
    for number, line in itertools.chain(lines, [(0, ">")]):
        if not line or line[0] in _COMMENT_MARKS:
            continue
        if line[0] == ">":
            if record:
                yield _identifier(title), title, "".join(parts).encode("ascii"), None
            title, parts = line[1:].strip(), []
            record += 1
            continue
        if not (line.isascii() and line.isalpha()):
            line = line.translate(_BLANKS)
            if stray := _NOT_A_LETTER.search(line):
                hint = "Start each title on a new line." if stray[0] == ">" else "Remove it."
                raise _broken(file, number, record, title, f"{stray[0]!r} cannot be in a sequence. {hint}")
        parts.append(line)


def _fastq(lines: Lines, file: str, encoding: str) -> Iterator[Entry]:
    not_a_quality, to_phred = _ENCODINGS[encoding]
    title, record, number = "", 0, 0

    def broken(problem: str) -> ValueError:
        return _broken(file, number, record, title, problem)

    for number, line in lines:
        if not line or (line[0] == "#" and " " in line):
            continue
        if line[0] != "@":
            raise broken(f"expected the next record's '@' title after the qualities, found {line[:30]!r}.")
        title = line[1:].strip()
        record += 1

        sequence = ""
        for number, line in lines:  # noqa: B007 (`broken` reads the number)
            if line.startswith("+"):
                break
            if stray := _NOT_A_READ_LETTER.search(line):
                raise broken(f"{stray[0]!r} cannot be in a sequence. Is the '+' line missing?")
            sequence += line
        else:
            raise broken("the file ends before the '+' line. Was it cut off?")
        if line[1:].strip() not in ("", title):
            raise broken(f"the '+' line names another record, {line[1:40]!r}.")

        # A line of qualities may begin with "@" or "+", so only their number says where they end.
        quality = ""
        while len(quality) < len(sequence):
            number, line = next(lines, (number, "\n"))
            if line == "\n":
                raise broken(
                    f"the file ends after {len(quality)} of {len(sequence)} qualities. Was it cut off?"
                )
            stray = not_a_quality.search(line)
            too_long = len(quality) + len(line) > len(sequence)
            if quality and line.startswith("@") and (stray or too_long):
                raise broken(f"{len(sequence)} letters have only {len(quality)} qualities.")
            if stray:
                raise broken(f"{stray[0]!r} is not a quality in the {encoding} encoding.")
            quality += line
        if len(quality) > len(sequence):
            raise broken(f"{len(sequence)} letters have {len(quality)} qualities.")
        yield _identifier(title), title, sequence.encode("ascii"), quality.encode("ascii").translate(to_phred)
