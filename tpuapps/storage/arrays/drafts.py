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
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import runtime
from tpuapps.outputs import sync
from tpuapps.storage.arrays import generations, layout, tiles
from tpuapps.storage.arrays.stored import StoredArray

_BLOCK_BYTES = 32 << 20
# A file system commits the requests that wait at one moment together.
_SYNC_THREADS = 16


class UnpublishedArray(StoredArray):
    def _require_current(self) -> None:
        """Only its own writer changes a workspace."""


class Draft(UnpublishedArray):
    """A sink for rectangular regions, in any order, in a folder of its own inside `workspace`."""

    def __init__(self, path: str, workspace: str, *description: Any) -> None:
        self._path, self._workspace = path, workspace
        with _explained(path):
            self._zarr = layout.create(tempfile.mkdtemp(dir=workspace), *description)
        self._written = self._synced = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnpublishedArray, (self._path, self._zarr)

    def __setitem__(self, key: Any, values: Any) -> None:
        positions, finish = tiles.resolve(key, self.shape)
        is_plain = all(entry is ... or (isinstance(entry, slice) and entry.step == 1) for entry in finish)
        if not is_plain or any(along.step != 1 for along in positions):  # type: ignore[union-attr]
            raise IndexError(f"A stored array is written in slices without a step, not at {key!r}.")
        block = np.broadcast_to(values, tuple(map(len, positions)))
        with self._lock, _explained(self._path):
            try:
                for _, _, part in tiles.overlaps(positions, _block_shape(self)):
                    spans = (along[span] for along, span in zip(positions, part, strict=True))
                    self._zarr[tuple(map(tiles.as_index, spans))] = block[part]
            except KeyboardInterrupt:
                self._zarr.store.has_failed = True
                raise
            self._written += block.size

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> "Draft":
        """Room for an intermediate result, on the same disk, for as long as it is in use."""
        draft = Draft(self._path, self._workspace, shape, dtype, layout.fit_tiles(shape, dtype), {})
        weakref.finalize(draft, shutil.rmtree, draft._zarr.store.root, ignore_errors=True)
        return draft

    def flush(self) -> None:
        """Return once every tile is safely on disk."""
        if self._written < self.size:
            raise ValueError(f"{self._path} was left as it was, because the new array was not all written.")
        if self._synced < self._written:
            with _explained(self._path), runtime.TaskGroup(_SYNC_THREADS, background=True) as group:
                entries = self._zarr.store.root.rglob("*")
                while tasks := [group.submit(sync, entry) for entry in itertools.islice(entries, 4096)]:
                    for task in tasks:
                        task.result()
            self._synced = self._written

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
    with generations.workspace(path, generation) as workspace:
        draft = Draft(path, workspace, shape, dtype, sides, attributes)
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
    """Whole tiles, along the rows as far as the memory allows. zarr makes a few copies of what it writes."""
    limit = runtime.settings().memory_limit
    most = (min(_BLOCK_BYTES, limit // 4) if limit else _BLOCK_BYTES) // array.dtype.itemsize
    sides = list(array.tile_shape)
    for axis in reversed(range(array.ndim)):
        sides[axis] = max(min(sides[axis] * max(most // math.prod(sides), 1), array.shape[axis]), 1)
    return tuple(sides)
