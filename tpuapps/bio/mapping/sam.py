"""Write mapped reads as SAM."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import tpuapps
from tpuapps.bio.mapping.groups import changes
from tpuapps.bio.mapping.mates import are_mates, check_in_step
from tpuapps.bio.sequences.alphabets import NUCLEOTIDES, other_strand
from tpuapps.bio.sequences.inputs import SequenceInput, as_sequences
from tpuapps.bio.sequences.records import Sequences
from tpuapps.outputs import open_output

_COLUMNS = ("read", "mapped", "target", "start", "strand", "score", "mapq", "cigar")
_PAIR_COLUMNS = ("record", "mate", "proper", "mate_target", "mate_start", "mate_strand", "insert_size")
_PAIRED, _PROPER, _UNMAPPED, _MATE_UNMAPPED, _REVERSE, _MATE_REVERSE, _FIRST = (1 << bit for bit in range(7))
_SUPPLEMENTARY = 2048
_LETTERS_AT_ONCE = 1 << 21
_LONGEST_NAME = 254

_PHRED_TO_TEXT = bytes(min(value, 93) + 33 for value in range(256))
_AS_DNA = bytes(range(256)).upper().replace(b"U", b"T")
_COMPLEMENT = bytes.maketrans(NUCLEOTIDES.encode(), other_strand(NUCLEOTIDES.encode())[::-1])
_REFERENCE_NAME = re.compile(r"(?![*=])[0-9A-Za-z!#$%&*+./:;=?@^_|~-]+")
_NAME_LETTERS = bytes(range(33, 127)).replace(b"@", b"")
_PART = re.compile(r"(.*?),(\d+),\d+,([+-]),([\d.e+]+),(\d+),([\dSXID=]+);")


def write_sam(
    mappings: pd.DataFrame,
    reads: SequenceInput,
    reference: SequenceInput,
    file: str | os.PathLike[str] | IO[str],
    *,
    mates: SequenceInput | None = None,
) -> None:
    r"""Write the rows of `map_reads`, or any selection of them, to a path or an open text file.

    `reads` and `mates` give the letters and qualities, and `reference` the header. Mapped reads get the tags
    NM and AS. Further parts of a read follow it as supplementary records, and all its records get SA.

    >>> import io
    >>> from tpuapps import bio
    >>> reads, reference = {"r": "GATTACAGGCTTAACCGTAG"}, {"chr": "CCGATTACAGGCTTAACCGTAGCATT"}
    >>> write_sam(bio.map_reads(reads, reference), reads, reference, text := io.StringIO())
    >>> text.getvalue().splitlines()[-1].split("\t")[:6]
    ['r', '0', 'chr', '3', '36', '20=']
    """
    needed = _COLUMNS + _PAIR_COLUMNS * (mates is not None or "mate" in getattr(mappings, "columns", ()))
    if not isinstance(mappings, pd.DataFrame) or not set(needed) <= set(mappings.columns):
        raise TypeError(f"bio.write_sam: the first argument must be map_reads' table, with columns {needed}.")
    inputs = reads, reference, mates
    files = [as_sequences(reads, "bio.write_sam, reads")]
    if mates is not None:
        files.append(as_sequences(mates, "bio.write_sam, mates"))
        check_in_step(files[0].ids, files[1].ids, "bio.write_sam")
    reference = as_sequences(reference, "bio.write_sam, reference")
    check_reference_names(reference.ids)
    if unknown := set(mappings["target"][mappings["mapped"]].unique()) - set(reference.ids):
        raise ValueError(
            f"bio.write_sam: the reference has no sequence {min(unknown)!r}. Pass the one that was mapped to."
        )
    names = np.array([sequences.ids for sequences in files], object).T.ravel()
    text = _text(mappings.assign(record=_records(mappings, names)), names, files, reference)
    if isinstance(file, str | os.PathLike):
        with open_output(file, inputs=inputs) as stream:
            stream.writelines(text)
    else:
        file.writelines(text)


def check_reference_names(names: Sequence[str]) -> None:
    """They are refused and not changed, because other programs look them up in the reference's file."""
    if (index := pd.Index(names)).has_duplicates:
        raise ValueError(
            f"bio.write_sam: the reference has several sequences named {index[index.duplicated()][0]!r}. "
            "SAM needs distinct names, so rename them."
        )
    for name in names:
        if not _REFERENCE_NAME.fullmatch(name):
            raise ValueError(
                f"bio.write_sam: SAM does not allow the reference name {name[:80]!r}. Rename it in ASCII, "
                "without spaces, commas, quotes, brackets or backslashes."
            )


def _records(mappings: pd.DataFrame, names: np.ndarray) -> np.ndarray:
    """Each row's read: by its `record`, or by name if the reads have been selected or reordered since."""

    def is_wrong(records: np.ndarray) -> np.ndarray:
        found = np.r_[names, [None]][np.where(records < len(names), records, -1)]
        return found != mappings["read"].to_numpy(object)

    records = mappings["record"].to_numpy() if "record" in mappings else np.full(len(mappings), -1)
    if (wrong := is_wrong(records)).any() and "mate" not in mappings and pd.Index(names).is_unique:
        wrong = is_wrong(records := pd.Index(names, dtype=object).get_indexer(mappings["read"]))
    if "mate" in mappings:
        partners = records + np.array([0, 1, -1])[mappings["mate"].to_numpy()]
        wrong |= (partners < 0) | (partners >= len(names))
    if wrong.any():
        raise ValueError(
            f"bio.write_sam: cannot find the read {mappings['read'][wrong].iloc[0]!r}. Pass the reads that "
            "were mapped, and their `mates` if there were any. If names repeat, keep the column `record`."
        )
    return records


def _text(
    mappings: pd.DataFrame, names: np.ndarray, files: list[Sequences], reference: Sequences
) -> Iterator[str]:
    yield "@HD\tVN:1.6\tSO:unsorted\n"
    for name, length in zip(reference.ids, reference.lengths, strict=True):
        if length:
            yield f"@SQ\tSN:{name}\tLN:{length}\n"
    yield f"@PG\tID:tpuapps\tPN:tpuapps\tVN:{tpuapps.__version__}\n"
    table = _with_further_parts(mappings.reset_index(drop=True))
    fields, records = _fields(table, names), table["record"].to_numpy()
    is_reverse = (fields[1].to_numpy() & _REVERSE) > 0
    lengths = np.stack([sequences.lengths for sequences in files], axis=1).ravel()[records]
    firsts = np.flatnonzero(changes(np.cumsum(lengths + 64) // _LETTERS_AT_ONCE))
    for rows in map(slice, firsts, [*firsts[1:], None]):
        columns = [field[rows].cast(pa.large_string()) for field in fields]
        columns[9:9] = _letters_and_qualities(files, records[rows], is_reverse[rows])
        lines = pc.binary_join_element_wise(*columns, _scalar("\t"), null_handling="skip")
        yield str(_data(pc.binary_join_element_wise(lines, _scalar(""), _scalar("\n"))), "utf-8")


def _scalar(text: str) -> Any:
    return pa.scalar(text, pa.large_string())


def _strings(values: Any) -> Any:
    array = pa.array(values, pa.large_string(), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _data(array: Any) -> Any:
    """The bytes of all the strings."""
    _, offsets, data = array.buffers()
    first, last = np.frombuffer(offsets, np.int64)[[array.offset, array.offset + len(array)]]
    return data[first:last]


def _edits(cigars: Any) -> np.ndarray:
    """The letters that each CIGAR changes, inserts or deletes."""
    cigars = _strings(cigars).fill_null("")
    text = np.frombuffer(_data(cigars), np.uint8)
    is_digit = (text >= ord("0")) & (text <= ord("9"))
    places = np.flatnonzero(np.isin(text, list(b"XID")))
    rows = np.searchsorted(np.cumsum(pc.binary_length(cigars).to_numpy()), places, "right")
    totals, unit = np.zeros(len(cigars), np.int64), 1
    while len(rows := rows[is_digit[places - 1]]):
        places = places[is_digit[places - 1]] - 1
        np.add.at(totals, rows, unit * (text[places].astype(np.int64) - ord("0")))
        unit *= 10
    return totals


def _with_further_parts(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each record. The column `others` holds SA."""
    table = table.assign(is_further=False, others=None)
    if "supplementary" not in table or not len(split := table[table["supplementary"].notna()]):
        return table
    rows = []
    for label, *first, text in split[[*_COLUMNS[2:], "supplementary"]].itertuples():
        parts = [first] + [
            [target, int(start), strand, float(score), int(mapq), cigar]
            for target, start, strand, score, mapq, cigar in _PART.findall(text)
        ]
        edits = _edits([part[-1] for part in parts])
        entries = [
            f"{target},{start + 1},{strand},{_with_m(cigar)},{mapq},{count};"
            for (target, start, strand, _, mapq, cigar), count in zip(parts, edits, strict=True)
        ]
        for number, part in enumerate(parts):
            rows.append(
                [label, *part, number > 0, "SA:Z:" + "".join(entries[:number] + entries[number + 1 :])]
            )
    records = pd.DataFrame(rows, columns=["label", *_COLUMNS[2:], "is_further", "others"]).set_index("label")
    records = split.loc[records.index].assign(**{name: records[name].to_numpy() for name in records})
    return pd.concat([table.drop(split.index), records]).sort_index(kind="stable")


def _with_m(cigar: str) -> str:
    return re.sub(r"(\d+[=X])+", lambda run: f"{sum(map(int, re.findall('[0-9]+', run[0])))}M", cigar)


def _fields(table: pd.DataFrame, names: np.ndarray) -> list[Any]:
    """All but the letters and the qualities. An absent tag is null."""
    mapped, own = table["mapped"].to_numpy(bool), names[table["record"].to_numpy()]
    targets, starts = _strings(table["target"]), table["start"].to_numpy() + 1
    flags = _UNMAPPED * ~mapped + _REVERSE * (table["strand"] == "-") + _SUPPLEMENTARY * table["is_further"]
    other_targets, other_starts = pa.nulls(len(table), pa.large_string()), np.zeros_like(starts)
    sizes = other_starts
    if "mate" in table:
        mate = table["mate"].to_numpy()
        own = list(
            map(_shared_name, own, names[table["record"].to_numpy() + np.array([0, 1, -1])[mate]], mate)
        )
        other_targets, other_starts = _strings(table["mate_target"]), table["mate_start"].to_numpy() + 1
        of_mate = _MATE_UNMAPPED * (other_starts == 0) + _MATE_REVERSE * (table["mate_strand"] == "-")
        flags += (mate > 0) * (_PAIRED + _FIRST * mate + _PROPER * table["proper"] + of_mate)
        sizes = table["insert_size"].to_numpy() * ~table["is_further"].to_numpy()
        # An unmapped mate is filed at the place of the mapped one.
        targets, starts = pc.coalesce(targets, other_targets), np.where(mapped, starts, other_starts)
        other_targets = pc.if_else(mate > 0, pc.coalesce(other_targets, targets), other_targets)
        other_targets = pc.if_else(pc.equal(other_targets, targets), _scalar("="), other_targets)
        other_starts = np.where(other_starts > 0, other_starts, starts * (mate > 0))
    cigars = _strings(table["cigar"])

    def tag(name: str, values: np.ndarray) -> Any:
        numbers = pa.array(values.astype(np.int64), mask=~mapped).cast(pa.large_string())
        return pc.binary_join_element_wise(_scalar(name), numbers, _scalar(":i:"))

    return [
        _allowed_names(own),
        pa.array(flags.to_numpy(np.int64)),
        targets.fill_null("*"),
        pa.array(starts),
        pa.array(table["mapq"].to_numpy(np.int64)),
        cigars.fill_null("*"),
        other_targets.fill_null("*"),
        pa.array(other_starts),
        pa.array(sizes),
        tag("NM", _edits(cigars)),
        tag("AS", np.rint(table["score"].to_numpy(float))),
        _strings(table["others"]),
    ]


def _shared_name(name: str, partner: str, mate: int) -> str:
    """SAM has one name for both mates."""
    if name == partner:
        return name
    return name[:-2] if are_mates(name, partner) else (name, partner)[mate - 1]


def _allowed_names(names: Any) -> Any:
    """What SAM forbids is escaped as in a URL. A name that is too long ends in a checksum of the whole."""

    def escaped(name: str) -> str:
        name = quote(name, _NAME_LETTERS) or "*"
        checksum = f"~{zlib.crc32(name.encode()):08x}"
        return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - len(checksum)] + checksum

    array = _strings(names)
    is_forbidden = pc.invert(pc.match_substring_regex(array, f"^[!-?A-~]{{1,{_LONGEST_NAME}}}$"))
    replacements = _strings(list(map(escaped, array.filter(is_forbidden).to_pylist())))
    return pc.replace_with_mask(array, is_forbidden, replacements)


def _letters_and_qualities(files: list[Sequences], records: np.ndarray, is_reverse: np.ndarray) -> list[Any]:
    positions, sides = np.divmod(records, len(files))
    order = np.argsort(np.argsort(sides, kind="stable"))

    def chosen(field: str) -> Any:
        parts = [
            _of_each_read(x, getattr(x, field)).take(positions[sides == side]) for side, x in enumerate(files)
        ]
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts).take(order)

    letters = _translated(chosen("_letters"), _AS_DNA)
    qualities = _translated(chosen("_qualities"), _PHRED_TO_TEXT)
    columns, mask = [], pa.array(is_reverse)
    for column, table in ((letters, _COMPLEMENT), (qualities, None)):
        reverse = _translated(pc.binary_reverse(column.filter(mask)), table)
        text = pc.replace_with_mask(column, mask, reverse).view(pa.large_string())
        is_empty = pc.equal(pc.binary_length(text), 0)
        columns.append(pc.if_else(is_empty, _scalar("*"), text) if is_empty.true_count else text)
    return columns


def _of_each_read(reads: Sequences, values: np.ndarray | None) -> Any:
    """The bytes of each read, in place."""
    offsets = np.zeros(len(reads) + 1, np.int64) if values is None else np.append(reads._starts, len(values))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"" if values is None else values)]
    return pa.Array.from_buffers(pa.large_binary(), len(reads), buffers)


def _translated(array: Any, table: bytes | None) -> Any:
    data = pa.py_buffer(_data(array).to_pybytes().translate(table))
    return pa.Array.from_buffers(array.type, len(array), [None, array.buffers()[1], data])
