"""Workbooks, through openpyxl. A sheet becomes CSV text, so that its titles and totals get the same care."""

from __future__ import annotations

import csv
import datetime
import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from tpuapps.core.optional import require
from tpuapps.storage.files import MAX_EXPANSION, MAX_UNPACKED_BYTES, File

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    SyntaxError,
    KeyError,
    IndexError,
    TypeError,
    RuntimeError,
)


def sheet_as_csv(file: File, sheet: str | None) -> File:
    openpyxl = require("openpyxl", "Reading a workbook")
    content = io.BytesIO(file.content or file.path.read_bytes())
    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(content).infolist())
        if unpacked > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * file.size):
            raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size. Save the sheet as CSV.")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            sheets = {
                one.title: one for one in openpyxl.load_workbook(content, True, data_only=True).worksheets
            }
            shown = [name for name, one in sheets.items() if one.sheet_state == "visible"]
            filled = [name for name in shown if any(line.strip(b',"\r\n') for line in _lines(sheets[name]))]
            if sheet not in sheets and (sheet is not None or len(filled) > 1):
                raise ValueError(f"its sheets are {', '.join(map(repr, sheets))}. Name one of them (sheet).")
            lines = _lines(sheets[sheet or filled[0]]) if sheet or filled else iter([])
            return File(file.path, file.keys, b"".join(file.limited(lines)))
    except _DAMAGE as error:
        raise ValueError(f"the workbook is damaged ({error}). Save it again.") from error


def _lines(sheet: Any) -> Iterator[bytes]:
    width = min(sheet.max_column or 0, 256)
    sheet.reset_dimensions()  # some writers understate them, and openpyxl would stop there
    for row in sheet.iter_rows(values_only=True):
        cells = [_shown(cell) for cell in row]
        csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells + [""] * (width - len(cells)))
        yield line.getvalue().encode()


def _shown(cell: Any) -> Any:
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date()
    return require("openpyxl.utils.escape").unescape(cell) if isinstance(cell, str) and "_x" in cell else cell
