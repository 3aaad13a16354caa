"""Writing an array a region at a time, as a new generation that nobody sees until it is whole."""

import contextlib
import math
import os
import tempfile
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tpuapps.runtime import TaskGroup, settings
from tpuapps.storage import generations, layout, selections
from tpuapps.storage.layout import Index, Layout
from tpuapps.storage.stored import StoredArray
from tpuapps.storage.tile_files import TileBuffer, buffer_bytes, for_each_tile, sync

# A file system commits the requests that wait at one moment together.
_SYNC_THREADS = 16
_MOST_UNSYNCED = 4096
_MOST_HELD_BYTES = 1 << 26


class UnpublishedArray(StoredArray):
    """Reads the tiles in a writer's workspace."""

    def __init__(self, path: str, layout: Layout, workspace: str) -> None:
        super().__init__(path, layout)
        self._workspace = workspace

    def _folder(self) -> str:
        return os.path.join(self._workspace, generations.TILES)

    def _require_current(self) -> None:
        """Only its own writer changes a workspace."""


class Draft(UnpublishedArray):
    """A sink for any rectangular regions, in any order. A tile can be read once all of it is written."""

    def __init__(self, path: str, layout: Layout, workspace: str, syncer: TaskGroup | None) -> None:
        super().__init__(path, layout, workspace)
        self._syncer = syncer
        self._syncing: deque[Future] = deque()
        self._whole = np.zeros(layout.grid, bool)
        self._parts: dict[Index, list[tuple[slice, ...]]] = {}
        # Some tiles wait in memory for their other parts, so that they are written only once.
        self._held: dict[Index, TileBuffer] = {}
        self._unused: list[TileBuffer] = []
        limit = settings().memory_limit
        self._most_held = min(_MOST_HELD_BYTES, limit // 4 if limit else math.inf) // buffer_bytes(layout)
        self._folders = {self._folder()}
        self._spare_workspaces: dict[Any, list[str]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnpublishedArray, (self._path, self._layout, self._workspace)

    def __setitem__(self, key: Any, values: Any) -> None:
        positions, finish = selections.resolve(key, self.shape)
        is_plain = all(isinstance(entry, slice) or entry is ... for entry in finish)
        if not is_plain or any(along.step != 1 for along in positions):  # type: ignore[union-attr]
            raise IndexError(f"A stored array is written in slices without a step, not at {key!r}.")
        block = np.broadcast_to(values, tuple(map(len, positions)))

        def write_tile(overlap: selections.Overlap, buffer: TileBuffer) -> None:
            self._write_tile(overlap.tile, overlap.in_tile, block[overlap.in_block], buffer)

        with self._lock, self._explained():
            for_each_tile(write_tile, selections.overlaps(positions, self.tile_shape), self._layout)
            while self._syncing and (self._syncing[0].done() or len(self._syncing) > _MOST_UNSYNCED):
                self._syncing.popleft().result()
            if not self._held:
                self._unused.clear()

    def _write_tile(self, index: Index, part: tuple[slice, ...], values: Any, buffer: TileBuffer) -> None:
        file = os.path.join(self._folder(), self._layout.key(index))
        if (folder := os.path.dirname(file)) not in self._folders:
            os.makedirs(folder, exist_ok=True)
            self._folders.add(folder)
        extents = tuple(span.stop - span.start for span in self._layout.region(index))
        is_all = np.shape(values) == extents
        is_new = not self._whole[index] and index not in self._parts
        if is_new and not is_all and len(self._held) < self._most_held:
            self._held[index] = self._unused_buffer()
        held = self._held.get(index)
        buffer = held or buffer
        if extents != self.tile_shape and (is_new or is_all):
            buffer.values[...] = 0
        if self._whole[index] and not is_all:
            buffer.read(file)
        elif not is_all:
            parts = self._parts.setdefault(index, [])
            parts.append(part)
            is_last = _covers(parts, extents)
            rows = slice(None) if is_last else part[0]
            if held is None and not is_new:
                buffer.read_rows(file, rows)
            if not is_last:
                buffer.values[part] = values
                if held is None:
                    buffer.write_rows(file, rows)
                return
        buffer.values[part] = values
        buffer.write(file)
        if held is not None:
            self._unused.append(self._held.pop(index))
        self._parts.pop(index, None)
        self._whole[index] = True
        if self._syncer is not None:
            self._syncing.append(self._syncer.submit(sync, file))

    def _unused_buffer(self) -> TileBuffer:
        try:
            return self._unused.pop()
        except IndexError:
            return TileBuffer(self._layout)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> "Draft":
        """Room for an intermediate result, on the same disk. It goes when this draft does."""
        # Writing over the files of one that is no longer used is cheaper than making new ones.
        spare = self._spare_workspaces.setdefault((shape, dtype), [])
        workspace = spare.pop() if spare else tempfile.mkdtemp(dir=self._workspace)
        os.makedirs(os.path.join(workspace, generations.TILES), exist_ok=True)
        plan = Layout(shape, dtype, layout.fit_tiles(shape, dtype), self._layout.generation)
        draft = Draft(self._path, plan, workspace, None)
        weakref.finalize(draft, spare.append, workspace)
        return draft

    def flush(self) -> None:
        """Return once every tile is safely on disk."""
        if not self._whole.all():
            index = tuple(np.argwhere(~self._whole)[0].tolist())
            tile = self._layout.describe_tile(index)
            raise ValueError(f"{self._path} was left as it was, because tile {tile} was not all written.")
        with self._explained():
            while self._syncing:
                self._syncing.popleft().result()
            if self._syncer is not None:
                for task in [self._syncer.submit(sync, folder) for folder, _, _ in os.walk(self._folder())]:
                    task.result()

    def publish(self) -> None:
        """Switch the array at `path` to this generation. From then on this is a plain `StoredArray`."""
        self.flush()
        published = StoredArray(self._path, generations.switch(self._path, self._workspace, self._layout))
        self.__dict__ = published.__dict__
        self.__class__ = StoredArray  # type: ignore[assignment]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            message = f"Could not write {self._path}: {error.strerror}. What was there before is unchanged."
            raise OSError(error.errno, message) from error


def _covers(parts: Sequence[tuple[slice, ...]], extents: tuple[int, ...]) -> bool:
    if sum(math.prod(span.stop - span.start for span in part) for part in parts) < math.prod(extents):
        return False
    covered = np.zeros(extents, bool)  # parts may overlap
    for part in parts:
        covered[part] = True
    return bool(covered.all())


def absolute(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path of a stored array is a string or a Path, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"A stored array needs a path on a local or mounted file system, not {text!r}.")
    return os.path.realpath(os.path.expanduser(text))


@contextlib.contextmanager
def _drafting(
    path: Any,
    shape: Sequence[int],
    dtype: Any,
    *,
    tile_shape: Sequence[int] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Iterator[Draft]:
    """A draft that is thrown away unless it is published."""
    path, shape, dtype = absolute(path), tuple(map(int, shape)), layout.storable_dtype(dtype)
    tiles = layout.checked_tiles(
        layout.fit_tiles(shape, dtype) if tile_shape is None else tile_shape, shape, dtype
    )
    layout.require_few_tiles(shape, tiles)
    generation = uuid.uuid4().hex
    plan = Layout(shape, dtype, tiles, generation, attributes=layout.storable_attributes(attributes or {}))
    syncer = TaskGroup(_SYNC_THREADS, background=True)
    with generations.workspace(path, generation) as workspace, syncer:
        yield Draft(path, plan, workspace, syncer)


@contextlib.contextmanager
def writing(out: Any, shape: Sequence[int], dtype: Any, **options: Any) -> Iterator[Draft]:
    """A draft that replaces `out` if the block ends without an error.

    `out` is a path, or a stored array, which keeps its dtype, tiles and attributes and shows the new values.
    """
    path = out
    if isinstance(out, StoredArray):
        path, dtype = out.path, out.dtype
        options = {"tile_shape": out.tile_shape, "attributes": out.attributes, **options}
    with _drafting(path, shape, dtype, **options) as draft:
        yield draft
        draft.publish()
    if isinstance(out, StoredArray):
        vars(out).update(vars(draft))
