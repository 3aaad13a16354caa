"""Workbooks, through openpyxl. A sheet becomes CSV text, so that its titles and totals get the same care."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tpuapps.core.optional import require
from tpuapps.storage.csv.layout import find_layout
from tpuapps.storage.files import MAX_EXPANSION, MAX_UNPACKED_BYTES, File
from tpuapps.storage.options import Options
from tpuapps.storage.parts import unique_names

# A result that is an empty text has the type "str".
_NO_RESULT = re.compile(rb'<c r="(\w+)"(?![^>]*"str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')


@contextmanager
def opened(file: File) -> Iterator[io.BytesIO]:
    """The workbook's bytes, for openpyxl, which reports damage by whatever error it runs into."""
    require("openpyxl", "Reading a workbook")
    content = io.BytesIO(file.unpacked().content or file.path.read_bytes())
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(content).infolist())
        if unpacked > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * file.size):
            raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size. Save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            yield content
    except (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, RuntimeError) as error:
        raise ValueError(f"the workbook is damaged ({error}). Save it again.") from error


def dialect(options: Options) -> Options:
    return replace(options, sep=",", quote='"', escape="", encoding="utf-8", decimal=options.decimal or ".")


def sheet_as_csv(file: File, options: Options) -> tuple[File, list[str]]:
    """The text, and the columns that have only cells of text, unless options say how to convert such."""
    with opened(file) as content:
        book = require("openpyxl").load_workbook(content, read_only=True, data_only=True)
        sheets = {one.title: one for one in book.worksheets}
        shown = [name for name, one in sheets.items() if one.sheet_state == "visible"]
        filled = [name for name in shown if any(_rows(sheets[name]))]
        if options.sheet not in sheets and (options.sheet or len(filled) > 1):
            raise ValueError(f"its sheets are {', '.join(map(repr, sheets))}. Name one of them (sheet).")
        if not (options.sheet or filled):
            raise ValueError("the workbook is empty.")
        sheet = sheets[options.sheet or filled[0]]
        if formula := _NO_RESULT.search(zipfile.ZipFile(content).read(sheet._worksheet_path)):
            raise ValueError(
                f"cell {formula[1].decode()} holds a formula without its result. "
                "Open the workbook in a spreadsheet, and save it."
            )
        rows, width = [], 0
        for row in _rows(sheet):
            rows.append(row)
            if (width := max(width, len(row))) * len(rows) > max(
                MAX_UNPACKED_BYTES // 16, MAX_EXPANSION * file.size
            ):
                raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size. Save the sheet as CSV.")
    text, last_text, last_other = bytearray(), dict[int, int](), dict[int, int]()
    for row in rows:
        for position, cell in enumerate(row):
            if cell not in (None, ""):
                (last_text if isinstance(cell, str) else last_other)[position] = len(text)
        cells = [_shown(cell, options.decimal or ".") for cell in row] + [""] * (width - len(row))
        csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
        text += line.getvalue().encode()
    layout = find_layout(bytes(text), dialect(options))
    names = [] if options.decimal or options.dayfirst is not None else unique_names(layout.names)
    texts = [
        name
        for at, name in enumerate(names)
        if last_other.get(at, -1) < layout.start <= last_text.get(at, -1)
    ]
    return File(file.path, file.keys, bytes(text)), texts


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some writers understate them, and openpyxl would stop there
    for row in map(list, sheet.iter_rows(values_only=True)):
        while row and row[-1] in (None, ""):
            row.pop()
        yield row


def _shown(cell: Any, decimal: str) -> Any:
    if isinstance(cell, float):
        return str(cell).replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date()
    return require("openpyxl.utils.escape").unescape(cell) if isinstance(cell, str) and "_x" in cell else cell
