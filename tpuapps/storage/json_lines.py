"""JSON Lines, split by Arrow. `csv.scanning` cuts the file into chunks and unites their types."""

from __future__ import annotations

import itertools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.core.optional import require
from tpuapps.storage.csv.chunks import BadRow, Text, unfenced
from tpuapps.storage.csv.values import WHOLE
from tpuapps.storage.files import File
from tpuapps.storage.options import Options

_MAX_DEPTH = 100
_STRING = rb'"(?:[^"\\]++|\\.)*+"'


def by_columns(file: File, text: bytes) -> dict[str, Any] | None:
    """The columns of what `DataFrame.to_json` writes by default: one object of objects with the same keys."""
    if re.match(rb"\s*\{\s*%s\s*:\s*\{" % _STRING, text) and not re.search("jsonl|ndjson", file.path.name):
        with suppress(json.JSONDecodeError, RecursionError):
            first, *others = (found := json.loads(text)).values()
            return (
                found if all(isinstance(one, dict) and one.keys() == first.keys() for one in others) else None
            )
    return None


def as_lines(file: File, options: Options) -> File:
    """The file with a line for each row, also if it holds one array or one object."""
    blocks = unfenced(file, options.encoding)
    first = next(blocks)
    start = re.match(rb'\s*(```.*\n)?\s*(?=(\[|\{\s*\n)|(\{%s: ?\{"\d+":)|)' % _STRING, first)
    if not start or not any(start.groups()):
        return file
    text = b"".join(file.limited(itertools.chain([first[start.end() :]], blocks)))
    try:
        if (columns := by_columns(file, text)) and all(
            map(str.isdecimal, rows := next(iter(columns.values())))
        ):
            found: Any = [{name: column[row] for name, column in columns.items()} for row in rows]
        elif start[2]:
            found = json.loads(text)
        else:
            return File(file.path, file.keys, text)
        lines = map(json.dumps, found if isinstance(found, list) else [found])
        return File(file.path, file.keys, "\n".join(lines).encode())
    except RecursionError:
        raise ValueError("its values are nested too deeply.") from None


@dataclass(frozen=True, eq=False)
class JsonLines(Text):
    """`known` has the types that the whole file has shown."""

    known: tuple[pa.Field, ...] = ()
    readings = ("ISO", "ISO, zoned")

    def parse(self, text: bytes, is_last: bool) -> tuple[pa.Table, list[str]]:
        arrow = require("pyarrow.json")

        def read(schema: pa.Schema) -> pa.Table:
            whole = arrow.ReadOptions(use_threads=False, block_size=len(text) + 1)
            return arrow.read_json(pa.py_buffer(text), whole, arrow.ParseOptions(explicit_schema=schema))

        _refuse_crashes(text)
        if b"NaN" in text:  # Python writes it for a missing number, and only some versions of Arrow read it
            text = re.sub(rb"(%s)|\bNaN\b" % _STRING, lambda found: found[1] or b"null", text)
        try:
            table = read(known := pa.schema(self.known))
            # Arrow takes some texts for times, and drops their zones. The whole file decides that later.
            if (schema := pa.schema(_without_times(pa.struct(table.schema)))) != table.schema:
                table = read(schema)
            for position, column in enumerate(table.schema):
                exact = _unrounded(table[column.name], column.name, text)
                if column.name not in known.names and exact != column.type:
                    with suppress(pa.ArrowInvalid):  # over 38 digits, or fractions in a list
                        table = read(table.schema.set(position, column.with_type(exact)))
        except pa.ArrowInvalid as error:
            cause, _, row = str(error).rpartition(" in row ")
            lines = list(re.finditer(rb"(?m)^[ \t]*\S.*", text))
            wrong = lines[int(row) :] if row.isdecimal() else [one for one in lines if not _is_json(one[0])]
            offset = wrong[0].start() if wrong else 0
            raise BadRow(f"is no JSON object that fits the others ({cause or error}).", offset) from None
        return table, []


def _is_json(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line, parse_constant=int), dict)  # `int` refuses Infinity
    except (ValueError, RecursionError):
        return False


def _without_times(type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type):
        return pa.struct([one.with_type(_without_times(one.type)) for one in type])
    if pa.types.is_list(type):
        return pa.list_(_without_times(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def _unrounded(values: pa.ChunkedArray, name: str, text: bytes) -> pa.DataType:
    """Arrow reads integers as floats if one of them is past 64 bits. This type keeps their digits."""
    if pa.types.is_struct(values.type):
        fields = zip(values.type, values.flatten(), strict=True)
        return pa.struct([one.with_type(_unrounded(own, one.name, text)) for one, own in fields])
    if pa.types.is_list(values.type):
        return pa.list_(_unrounded(pc.list_flatten(values), name, text))
    is_large = values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= 2**63
    fraction = rb'"%s"\s*:\s*(\[[][\d\s,-]*)?-?\d+[.eE]' % re.escape(name.encode())
    return WHOLE if is_large and not re.search(fraction, text) else values.type


def _refuse_crashes(text: bytes) -> None:
    """Arrow ends the process if the first line is null, or a line is nested thousands deep."""
    if other := re.match(rb"\s*null", text):
        raise BadRow("is no JSON object.", other.end() - 1)
    for line in re.finditer(rb"[^\r\n]{1000,}", text):
        brackets = re.sub(rb'%s|[^][{}"]++' % _STRING, b"", line[0])
        for _ in range(_MAX_DEPTH):
            brackets = re.sub(rb"\[]|\{}", b"", brackets)
        if len(brackets) > _MAX_DEPTH:
            raise BadRow(f"is nested over {_MAX_DEPTH} deep, or is cut off.", line.start())
