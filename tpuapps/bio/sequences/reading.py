"""Read FASTA and FASTQ."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Iterator

from tpuapps.bio.sequences.archive import is_archive
from tpuapps.bio.sequences.records import Chunk, Entry, Sequences, as_chunks, join_chunks
from tpuapps.bio.sequences.textfile import MAX_LINE, WHITE_SPACE, Blocks, numbered_lines, text_blocks
from tpuapps.storage.text import Source, source_name

Lines = Iterator[tuple[int, str]]

MAX_LINES_ABOVE = 100_000
_COMMENT_MARKS = ";#!"
_USUAL_LETTERS = (string.ascii_letters + "*-.").encode()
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


def read(source: Source, *, quality_encoding: str = "sanger", encoding: str | None = None) -> Sequences:
    r"""Read a FASTA or FASTQ file: plain, gzip, BGZF, bzip2, xz, zstd or zip. The content decides.

    Args:
        source: A path or an open file.
        quality_encoding: "sanger" (Phred+33, as all current instruments write), "illumina" (Phred+64) or
            "solexa". Qualities come back as Phred integers in each case.
        encoding: That of the text, if it is not UTF-8, UTF-16 or Windows-1252.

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
    return join_chunks(read_chunks(source, quality_encoding, encoding))


def read_chunks(source: Source, qualities: str = "sanger", encoding: str | None = None) -> Iterator[Chunk]:
    """The records, a few at a time. The mark of the first one chooses the format."""
    if is_archive(source):
        raise ValueError(f"{source} is a stored database. Its records are `bio.Database(path).sequences`.")
    file, blocks = source_name(source), text_blocks(source, encoding=encoding)
    if first := _first_record(blocks, file):
        rest = itertools.chain([first], blocks)
        yield from _fasta(rest, file) if first[1][0] == ">" else _fastq(rest, file, qualities)


def _first_record(blocks: Blocks, file: str) -> tuple[int, str] | None:
    """Skip what stands above the first record, and give the rest of its block."""
    stray = None

    def untitled(number: int, line: str) -> ValueError:
        return ValueError(
            f"bio.read: {file}, line {number}: {line[:30]!r} has no title line above it. "
            "A FASTA record starts with '>name' and a FASTQ record with '@name'."
        )

    for first, text in blocks:
        for number, line in numbered_lines([(first, text)]):
            if line.startswith((">", "@")):
                return number, text.split("\n", number - first)[-1].lstrip(WHITE_SPACE)
            if _BARE_SEQUENCE.fullmatch(line) or number > MAX_LINES_ABOVE:
                raise untitled(number, line)
            if line and line[0] not in _COMMENT_MARKS:
                stray = stray or untitled(number, line)
    if stray:
        raise stray
    return None


def _identifiers(titles: list[str]) -> list[str]:
    return [title and title.split(None, 1)[0] for title in titles]


def _broken(file: str, line: int, record: int, title: str, problem: str) -> ValueError:
    (name,) = _identifiers([title])
    return ValueError(f"bio.read: {file}, line {line}, record {record} ({name[:80]!r}): {problem}")


def _usual(letters: list[str]) -> bytes | None:
    """The letters end to end, unless they hold something that needs a closer look."""
    joined = "".join(letters).encode("ascii", "replace")
    return None if joined.translate(None, _USUAL_LETTERS) else joined


def _fasta(blocks: Blocks, file: str) -> Iterator[Chunk]:
    """Most blocks are cut up whole. The others are first checked and tidied line by line."""
    title, record = "", 0
    for block in blocks:
        titles, bodies = _titles_and_bodies(block[1])
        if (letters := _usual(bodies)) is None:
            tidy = _tidy_fasta(numbered_lines([block]), file, record, title)
            titles, bodies = _titles_and_bodies("\n".join(tidy))
            letters = "".join(bodies).encode("ascii")
        continued, *lengths = map(len, bodies)
        if continued:
            yield Chunk([], [], [], letters[:continued])
        if titles:
            yield Chunk(_identifiers(titles), titles, lengths, letters[continued:])
            title, record = titles[-1], record + len(titles)


def _titles_and_bodies(text: str) -> tuple[list[str], list[str]]:
    """The first body is what stands above the first title."""
    parts = [record.partition("\n") for record in ("\n\n" + text).split("\n>")]
    titles = [part[0].rstrip(WHITE_SPACE).strip() for part in parts[1:]]
    return titles, [part[2].replace("\n", "") for part in parts]


def _tidy_fasta(lines: Lines, file: str, record: int, title: str) -> Iterator[str]:
    """The titles and the letters, without comments and blanks. The lines start inside `record`."""
    for number, line in lines:
        if not line or line[0] in _COMMENT_MARKS:
            continue
        if line[0] == ">":
            title, record = line[1:].strip(), record + 1
        elif not (line.isascii() and line.isalpha()):
            line = line.translate(_BLANKS)
            if stray := _NOT_A_LETTER.search(line):
                hint = "Start each title on a new line." if stray[0] == ">" else "Remove it."
                raise _broken(file, number, record, title, f"{stray[0]!r} cannot be in a sequence. {hint}")
        yield line


def _fastq(blocks: Blocks, file: str, encoding: str) -> Iterator[Chunk]:
    """Records of four plain lines are cut up a block at a time. From any other, lines are read singly."""
    title, record, number = "", 0, 0
    lines: list[str] = []
    for first, text in blocks:
        number = first - len(lines)
        lines += text.split("\n")
        if not (whole := len(lines) // 4 * 4):
            continue
        if (chunk := _four_line_records(lines[:whole], encoding)) is None:
            break
        yield chunk
        title, record = chunk.descriptions[-1], record + len(chunk.ids)
        number, lines = number + whole, lines[whole:]
    rest = numbered_lines(itertools.chain([(number, "\n".join(lines))], blocks))
    yield from as_chunks(_any_fastq(rest, file, encoding, record, title))


def _four_line_records(lines: list[str], encoding: str) -> Chunk | None:
    not_a_quality, to_phred = _ENCODINGS[encoding]
    heads, sequences, pluses, qualities = (lines[offset::4] for offset in range(4))
    lengths, letters, quality = list(map(len, sequences)), _usual(sequences), "".join(qualities)
    if letters is None or lengths != list(map(len, qualities)) or not_a_quality.search(quality):
        return None
    pairs = zip(heads, pluses, strict=True)
    if not all(head[:1] == "@" and (plus == "+" or plus == "+" + head[1:]) for head, plus in pairs):
        return None
    titles = [head[1:].rstrip(WHITE_SPACE).strip() for head in heads]
    return Chunk(_identifiers(titles), titles, lengths, letters, quality.encode("ascii").translate(to_phred))


def _any_fastq(lines: Lines, file: str, encoding: str, record: int, title: str) -> Iterator[Entry]:
    """The lines start after `record`."""
    not_a_quality, to_phred = _ENCODINGS[encoding]
    number = 0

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
            if len(sequence) > MAX_LINE:
                raise broken(f"the read is past the limit of {MAX_LINE:,} letters. Is the '+' line missing?")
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
        phred = quality.encode("ascii").translate(to_phred)
        yield _identifiers([title])[0], title, sequence.encode("ascii"), phred
