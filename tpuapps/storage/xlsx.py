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
from typing import Any

from tpuapps.core.optional import require
from tpuapps.storage.files import MAX_EXPANSION, MAX_UNPACKED_BYTES, File
from tpuapps.storage.options import Options

# A result that is an empty text has the type "str".
_NO_RESULT = re.compile(rb'<c r="(\w+)"(?![^>]*"str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')


@contextmanager
def opened(file: File) -> Iterator[io.BytesIO]:
    """The workbook's bytes, for openpyxl, which reports damage by whatever error it runs into."""
    require("openpyxl", "Reading a workbook")
    content = io.BytesIO(file.content or file.path.read_bytes())
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(content).infolist())
        if unpacked > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * file.size):
            raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size. Save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            yield content
    except (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, RuntimeError) as error:
        raise ValueError(f"the workbook is damaged ({error}). Save it again.") from error


def sheet_as_csv(file: File, options: Options) -> File:
    with opened(file) as content:
        book = require("openpyxl").load_workbook(content, read_only=True, data_only=True)
        sheets = {one.title: one for one in book.worksheets}
        shown = [name for name, one in sheets.items() if one.sheet_state == "visible"]
        filled = [name for name in shown if any(line.strip(b',"\r\n') for line in _lines(sheets[name], "."))]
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
        return File(file.path, file.keys, b"".join(file.limited(_lines(sheet, options.decimal or "."))))


def _lines(sheet: Any, decimal: str) -> Iterator[bytes]:
    width = min(sheet.max_column or 0, 256)
    sheet.reset_dimensions()  # some writers understate them, and openpyxl would stop there
    for row in sheet.iter_rows(values_only=True):
        cells = [_shown(cell, decimal) for cell in row]
        csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells + [""] * (width - len(cells)))
        yield line.getvalue().encode()


def _shown(cell: Any, decimal: str) -> Any:
    if isinstance(cell, float):
        return str(cell).replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date()
    return require("openpyxl.utils.escape").unescape(cell) if isinstance(cell, str) and "_x" in cell else cell
