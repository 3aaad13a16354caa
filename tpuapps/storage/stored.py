"""`StoredArray`: a reference to one generation of an array on disk."""

import contextlib
import copy
import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.storage import selections
from tpuapps.storage.layout import ARRAY, CorruptArrayError, Layout, read_layout
from tpuapps.storage.tile_files import TileBuffer, for_each_tile

_MAPPED_FROM_BYTES = 1 << 22


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A large block gets pages of its own: malloc would keep freed ones, for each thread that reads."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MAPPED_FROM_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return core.aligned_empty(shape, dtype)
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"No memory for {shape} values of {dtype}. Read a smaller region.") from error
    with contextlib.suppress(OSError):  # the system may have no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


class StaleArrayError(OSError):
    """A stored array was replaced or removed after it had been opened."""


class StoredArray:
    """An array on disk, as `storage.open` gives it.

    Indexing reads the tiles that it needs, checks them and gives a NumPy array; `np.asarray` reads all. It
    holds no open file, and pickles as its path and layout.
    """

    is_stored = True

    def __init__(self, path: str, layout: Layout) -> None:
        self._path = path
        self._layout = layout

    @property
    def path(self) -> Path:
        return Path(self._path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self._layout.dtype

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self._layout.tile_shape

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of what was given to `storage.save`."""
        return copy.deepcopy(dict(self._layout.attributes))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a stored array that has no axes")
        return self.shape[0]

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, dtype={self.dtype}, tile_shape={self.tile_shape}"
        return f"StoredArray({self._path!r}, {fields})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A stored array is on disk, so it cannot become a NumPy array without a copy.")
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> Any:
        positions, finish = selections.resolve(key, self.shape)
        block = _empty(tuple(map(len, positions)), self.dtype)
        folder = self._folder()

        def copy_tile(overlap: selections.Overlap, buffer: TileBuffer) -> None:
            try:
                buffer.read(os.path.join(folder, self._layout.key(overlap.tile)))
            except CorruptArrayError as fault:
                self._require_current()
                raise CorruptArrayError(
                    f"{self._path}: tile {self._layout.describe_tile(overlap.tile)} {fault}. "
                    "Restore that file from a copy, or save the array again."
                ) from None
            block[overlap.in_block] = buffer.values[overlap.in_tile]

        for_each_tile(copy_tile, selections.overlaps(positions, self.tile_shape), self._layout)
        # Tiles change only after the metadata has, so this shows that all of them were of this generation.
        self._require_current()
        return block[finish]

    def __setitem__(self, key: Any, values: Any) -> None:
        raise TypeError(
            f"{self._path} cannot be changed in place. Replace all of it, with storage.save or with out=."
        )

    def _folder(self) -> str:
        return os.path.join(self._path, ARRAY)

    def _require_current(self) -> None:
        try:
            generation = read_layout(self._path).generation
        except FileNotFoundError:
            raise StaleArrayError(
                f"{self._path} is no longer there, or cannot be seen from this machine."
            ) from None
        if generation != self._layout.generation:
            raise StaleArrayError(
                f"{self._path} was replaced after it had been opened. Open it again to read the new array."
            )
