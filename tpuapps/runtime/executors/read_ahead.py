"""Reading the next piece's input from disk while the device computes this one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tpuapps.core import Array, activity
from tpuapps.runtime.executors.pool import TaskGroup
from tpuapps.runtime.tiling.pieces import Piece


def reads_from_disk(item: Any) -> bool:
    """Whether a piece's input is loaded from a file: it says so itself, or its `source` is not in memory."""
    in_memory = isinstance(getattr(item, "source", None), np.ndarray | Array | None)
    return callable(item) and (not in_memory or getattr(item, "is_stored", False))


@contextlib.contextmanager
def read_ahead(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    """The same pieces, to be loaded in order by one thread. Loading one starts the reads of the next.

    The host so holds the input of one more piece, and the device nothing more. An input that neighbouring
    pieces share is not read ahead again, since an executor keeps it.
    """
    if len(pieces) < 2 or not any(map(reads_from_disk, pieces[0].inputs)):
        yield pieces
        return
    with TaskGroup(1) as tasks, contextlib.closing(_Reader(pieces, tasks)) as reader:
        yield [dataclasses.replace(piece, inputs=reader.inputs(index)) for index, piece in enumerate(pieces)]


class _Reader:
    def __init__(self, pieces: Sequence[Piece], tasks: TaskGroup) -> None:
        self._pieces = pieces
        self._tasks = tasks
        self._loaders: dict[int, Callable[[], Any]] = {}
        self._started: dict[int, Future] = {}
        self._next_piece = 0
        self._fresh: list[list[Any]] = []

    def inputs(self, index: int) -> list[Any]:
        """Loaders for a piece's inputs. Neighbouring pieces that shared an input share its loader."""
        items, earlier = self._pieces[index].inputs, self._loaders
        on_disk = {id(item): item for item in items if reads_from_disk(item)}
        fresh = [item for key, item in on_disk.items() if key not in earlier]
        self._fresh.append(fresh)
        self._loaders = {
            key: earlier.get(key) or functools.partial(self._load, index, item)
            for key, item in on_disk.items()
        }
        return [self._loaders.get(id(item), item) for item in items]

    def _load(self, index: int, item: Callable[[], Any]) -> Any:
        for upcoming in range(max(self._next_piece, index), min(index + 2, len(self._pieces))):
            for other in self._fresh[upcoming]:
                self._started[id(other)] = self._tasks.submit(other)
            self._next_piece = upcoming + 1
        started = self._started.pop(id(item), None)
        return item() if started is None else activity.result_of(started)

    def close(self) -> None:
        self._started.clear()
