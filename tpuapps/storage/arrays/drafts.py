"""Writing an array a region at a time, as a new generation that nobody sees until it is whole."""

import contextlib
import itertools
import math
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from tpuapps import runtime
from tpuapps.outputs import sync
from tpuapps.storage.arrays import generations, layout, tiles
from tpuapps.storage.arrays.stored import StoredArray

_BLOCK_BYTES = 32 << 20
# A file system commits the requests that wait at one moment together.
_SYNC_THREADS, _MOST_SYNCING = 16, 4096


class UnpublishedArray(StoredArray):
    def _owner(self) -> None:
        """Its tiles may still change."""

    def _require_current(self) -> None:
        """Only its own writer changes a workspace."""


class Draft(UnpublishedArray):
    """A sink for rectangular regions, in any order, in a folder of its own inside `workspace`.

    `syncer` sends finished tiles to the disk while later ones are made. Scratch space has none.
    """

    def __init__(self, path: str, workspace: str, syncer: Executor | None, *description: Any) -> None:
        self._path, self._workspace, self._syncer = path, workspace, syncer
        with _explained(path):
            self._zarr = layout.create(tempfile.mkdtemp(dir=workspace), *description)
        self._written = 0
        self._syncing: deque[Future] = deque()
        self._unsynced: set[str] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnpublishedArray, (self._path, self._zarr)

    def __setitem__(self, key: Any, values: Any) -> None:
        positions, finish = tiles.resolve(key, self.shape)
        is_plain = all(entry is ... or (isinstance(entry, slice) and entry.step == 1) for entry in finish)
        if not is_plain or any(along.step != 1 for along in positions):  # type: ignore[union-attr]
            raise IndexError(f"A stored array is written in slices without a step, not at {key!r}.")
        block = np.broadcast_to(values, tuple(map(len, positions)))
        if block.size:
            with self._lock, _explained(self._path):
                tiles.TileFiles(self._zarr).write(positions, block, self._sync_soon)
                self._written += block.size
                self._await_syncs(_MOST_SYNCING)

    def _sync_soon(self, file: str, is_finished: bool) -> None:
        if self._syncer is not None and is_finished:
            self._syncing.append(self._syncer.submit(sync, file))
        elif self._syncer is not None:
            self._unsynced.add(file)

    def _await_syncs(self, left: int) -> None:
        while len(self._syncing) > left:
            self._syncing.popleft().result()

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> "Draft":
        """Room for an intermediate result, on the same disk, for as long as it is in use."""
        draft = Draft(self._path, self._workspace, None, shape, dtype, layout.fit_tiles(shape, dtype), {})
        weakref.finalize(draft, shutil.rmtree, draft._zarr.store.root, ignore_errors=True)
        return draft

    def flush(self) -> None:
        """Return once every tile is safely on disk."""
        if self._written < self.size:
            raise ValueError(f"{self._path} was left as it was, because the new array was not all written.")
        folders = (folder for folder, _, _ in os.walk(self._zarr.store.root))
        with _explained(self._path):
            for entry in itertools.chain(self._unsynced, folders):
                self._sync_soon(entry, True)
                self._await_syncs(_MOST_SYNCING)
            self._await_syncs(0)
        self._unsynced.clear()

    def publish(self, generation: str) -> None:
        """Switch the array at `path` to this one. From then on this is a plain `StoredArray`."""
        self.flush()
        metadata = generations.switch(self._path, self._zarr.store.root, generation)
        self.__dict__ = vars(StoredArray(self._path, layout.as_zarr(self._path, metadata)))
        self.__class__ = StoredArray  # type: ignore[assignment]


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        message = f"Could not write {path}: {error.strerror}. What was there before is unchanged."
        raise OSError(error.errno, message) from error


@contextlib.contextmanager
def writing(
    out: Any,
    shape: Sequence[int],
    dtype: Any,
    *,
    tile_shape: Sequence[int] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Iterator[Draft]:
    """A draft that replaces `out` if the block ends without an error.

    `out` is a path, or a stored array, which keeps its dtype, tiles and attributes and shows the new values.
    """
    path = out
    if isinstance(out, StoredArray):
        path, dtype, tile_shape, attributes = out.path, out.dtype, out.tile_shape, out.attributes
    path, shape, dtype = layout.absolute(path), tuple(map(int, shape)), layout.storable_dtype(dtype)
    sides = layout.checked_tiles(
        layout.fit_tiles(shape, dtype) if tile_shape is None else tile_shape, shape, dtype
    )
    layout.require_few_tiles(shape, sides)
    attributes, generation = layout.storable_attributes(attributes or {}), uuid.uuid4().hex
    with generations.workspace(path, generation) as workspace, contextlib.ExitStack() as stack:
        # So many threads in the library's pool would take turns at reading, and malloc keeps memory for each.
        syncer = ThreadPoolExecutor(_SYNC_THREADS, "tpuapps-sync")
        stack.callback(syncer.shutdown, cancel_futures=True)
        draft = Draft(path, workspace, syncer, shape, dtype, sides, attributes)
        yield draft
        draft.publish(generation)
    if isinstance(out, StoredArray):
        vars(out).update(vars(draft))


def save(
    path: str | os.PathLike[str],
    array: Any,
    *,
    tile_shape: Sequence[int] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> StoredArray:
    """Write `array` to the folder `path` as Zarr 3 tiles with checksums, and give it as a stored array.

    An array that is already there stays whole until the new one is. `array` is read a block at a time, so it
    may be a memory map, or a Zarr, HDF5 or stored array, of any size. Tiles fit the matrix unit unless
    `tile_shape` is given. `attributes` are kept as JSON.

    >>> import tempfile, numpy as np
    >>> from tpuapps import storage
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     stored = storage.save(f"{folder}/a.zarr", np.arange(6).reshape(2, 3))
    ...     stored[:, 1]
    array([1, 4])
    """
    path = layout.absolute(path)
    source = runtime.as_source(array)
    with writing(path, source.shape, source.dtype, tile_shape=tile_shape, attributes=attributes) as draft:
        for region in itertools.product(*map(runtime.spans, draft.shape, _block_shape(draft))):
            draft[region] = np.asarray(source[region])
    return draft


def _block_shape(array: StoredArray) -> tuple[int, ...]:
    """Whole tiles, along the rows as far as the memory allows."""
    limit = runtime.settings().memory_limit
    most = (min(_BLOCK_BYTES, limit // 4) if limit else _BLOCK_BYTES) // array.dtype.itemsize
    sides = list(array.tile_shape)
    for axis in reversed(range(array.ndim)):
        sides[axis] = max(min(sides[axis] * max(most // math.prod(sides), 1), array.shape[axis]), 1)
    return tuple(sides)
