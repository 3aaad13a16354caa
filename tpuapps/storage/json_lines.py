"""JSON Lines, split by Arrow. `csv.scanning` cuts the file into chunks and unites their types."""

from __future__ import annotations

import json
import re

import pyarrow as pa

from tpuapps.core.optional import require
from tpuapps.storage.csv.layout import Layout
from tpuapps.storage.csv.records import BadRow, Types, end_of_lines
from tpuapps.storage.files import File

_MAX_DEPTH = 100


def as_lines(file: File, text: bytes) -> File:
    """A file of one array of objects, or of one object, as a line for each."""
    try:
        found = json.loads(text)
        lines = [json.dumps(record) for record in (found if isinstance(found, list) else [found])]
    except RecursionError:
        raise ValueError("its values are nested too deeply.") from None
    return File(file.path, file.keys, "\n".join(lines).encode())


class JsonLines:
    layout, names = Layout("", "", ""), ()
    end_of = staticmethod(end_of_lines)

    def is_blank(self, text: bytes) -> bool:
        return not text or text.isspace()

    def parse(self, text: bytes, is_last: bool, types: Types) -> tuple[pa.Table, list[str]]:
        arrow = require("pyarrow.json")

        def read(schema: pa.Schema) -> pa.Table:
            whole = arrow.ReadOptions(use_threads=False, block_size=len(text) + 1)
            return arrow.read_json(pa.py_buffer(text), whole, arrow.ParseOptions(explicit_schema=schema))

        _refuse_crashes(text)
        try:
            table = read(pa.schema(types))
            # Arrow takes some texts for times, and drops their zones. The whole file decides that later.
            if times := [one.name for one in table.schema if pa.types.is_timestamp(one.type)]:
                table = read(pa.schema({**types, **dict.fromkeys(times, pa.string())})).select(
                    table.column_names
                )
        except pa.ArrowInvalid as error:
            cause, _, row = str(error).rpartition(" in row ")
            lines = [line.start() for line in re.finditer(rb"(?m)^[ \t]*\S", text)]
            offset = lines[min(int(row), len(lines) - 1)] if row.isdecimal() else 0
            raise BadRow(f"is no JSON object that fits the others ({cause or error}).", offset) from None
        return table, []


def _refuse_crashes(text: bytes) -> None:
    """Arrow ends the process if the first line is null, or a line is nested thousands deep."""
    if other := re.match(rb"\s*null", text):
        raise BadRow("is no JSON object.", other.end() - 1)
    for line in re.finditer(rb"[^\r\n]{1000,}", text):
        brackets = re.sub(rb'"(?:[^"\\]++|\\.)*+"|[^][{}"]++', b"", line[0])
        for _ in range(_MAX_DEPTH):
            brackets = re.sub(rb"\[]|\{}", b"", brackets)
        if len(brackets) > _MAX_DEPTH:
            raise BadRow(f"is nested over {_MAX_DEPTH} deep, or is cut off.", line.start())
