"""Partitions of what can be read only from its start: compressed text, or one long row group."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tpuapps.core import ceil_divide
from tpuapps.storage.parts import Load, Part


def cut(part: Part, rows: int) -> list[Part]:
    """Into stretches of one length near `rows`, since a short last one would cost a launch of its own."""
    rows = ceil_divide(part.rows, max(round(part.rows / rows), 1))
    cursor = _Cursor(part.load, rows)
    return [
        replace(part, start=part.start + start, rows=min(rows, part.rows - start), load=_Turn(cursor, start))
        for start in range(0, part.rows, rows)
    ]


class _Cursor:
    """Cuts one pass over a file into stretches of so many rows, which threads may ask for out of turn."""

    def __init__(self, load: Load, rows: int) -> None:
        self._load, self._tables, self._rows, self._read = load, load(), rows, 0
        self._waiting: dict[int, list[pa.Table]] = {}
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def stretch(self, start: int) -> list[pa.Table]:
        with self._lock:
            if start < self._read and start not in self._waiting:  # asked for a second time
                self._tables, self._read, self._waiting = self._load(), 0, {}
            while self._read < start + self._rows:
                if self._error:
                    raise self._error
                try:
                    table = next(self._tables)
                except StopIteration:
                    break
                except Exception as error:  # the other threads must not take it for the file's end
                    self._error = error
                    raise
                while len(table):
                    before = self._read % self._rows
                    piece, table = table[: self._rows - before], table[self._rows - before :]
                    self._waiting.setdefault(self._read - before, []).append(piece)
                    self._read += len(piece)
            return self._waiting.pop(start)


@dataclass(frozen=True)
class _Turn:
    cursor: _Cursor
    start: int

    def __call__(self) -> Iterator[pa.Table]:
        return iter(self.cursor.stretch(self.start))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A worker is sent the rows themselves."""
        return functools.partial, (iter, list(self()))
