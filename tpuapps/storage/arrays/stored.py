"""`open`, and `StoredArray`: a reference to one generation of an array on disk."""

import math
import os
import zlib
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps.core.optional import require
from tpuapps.runtime import Residents
from tpuapps.storage.arrays import generations, layout, tiles


class StaleArrayError(OSError):
    """A stored array was replaced or removed after it had been opened.

    >>> import tempfile
    >>> from tpuapps import storage
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     stored = storage.save(folder, [1, 2])
    >>> try:
    ...     stored[0]
    ... except storage.StaleArrayError:
    ...     print("gone")
    gone
    """


class StoredArray:
    """An array on disk, as `storage.open` gives it.

    Indexing reads the tiles that it needs, checks them and gives a NumPy array; `np.asarray` reads all. It
    holds no open file, and pickles as its path and metadata.

    >>> import tempfile
    >>> from tpuapps import storage
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     stored = storage.save(folder, np.eye(4), tile_shape=(2, 2))
    ...     stored.shape, stored.tile_shape, stored[1, :2]
    ((4, 4), (2, 2), array([0., 1.]))
    """

    is_stored = True

    def __init__(self, path: str, array: Any) -> None:
        self._path = path
        self._zarr = array
        self._residents = Residents()

    @property
    def path(self) -> Path:
        """The folder that holds the array."""
        return Path(self._path)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._zarr.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return np.dtype(self._zarr.dtype.name)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The shape of the part that is read at once."""
        return self._zarr.chunks

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of what was given to `storage.save`."""
        given = deepcopy(self._zarr.metadata.attributes)
        return {name: value for name, value in given.items() if not name.startswith(layout.OWN_PREFIX)}

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that all the values would take."""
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
        positions, finish = tiles.resolve(key, self.shape)
        block = tiles.empty(tuple(map(len, positions)), self.dtype)
        if block.size:
            self._read(positions, block)
        return block[finish]

    def __setitem__(self, key: Any, values: Any) -> None:
        raise TypeError(
            f"{self._path} cannot be changed in place. Replace all of it, with storage.save or with out=."
        )

    def _read(self, positions: Sequence[tiles.Positions], block: np.ndarray) -> None:
        try:
            tiles.TileFiles(self._zarr).read(positions, block)
        except layout.CorruptArrayError:
            self._require_current()
            raise
        # Tiles change only after the metadata has, so this shows that all of them were of this generation.
        self._require_current()

    def _owner(self) -> Residents | None:
        """What keeps parts of this array on devices. The tiles of one generation never change."""
        self._require_current()
        return self._residents

    def _require_current(self) -> None:
        current = layout.read_metadata(self._path)
        if current is None:
            raise StaleArrayError(f"{self._path} is no longer there, or cannot be seen from this machine.")
        if current["attributes"]["tpuapps_generation"] != self._zarr.attrs["tpuapps_generation"]:
            raise StaleArrayError(
                f"{self._path} was replaced after it had been opened. Open it again to read the new array."
            )


class _OrdinaryArray(StoredArray):
    """One that another program wrote. There a missing tile stands for the fill value."""

    def _owner(self) -> None:
        """That program may change it in place."""

    def _read(self, positions: Sequence[tiles.Positions], block: np.ndarray) -> None:
        try:
            block[...] = (
                self._zarr.oindex[tuple(map(tiles.as_index, positions))] if positions else self._zarr[()]
            )
        except (ValueError, RuntimeError, EOFError, OSError, zlib.error) as error:
            if getattr(error, "errno", None) is not None:  # the system's failure, and not a codec's
                raise
            raise layout.damaged(f"A tile of {self._path}", error) from error
        if not _is_zarr(self._path):
            raise StaleArrayError(f"{self._path} is no longer there, or cannot be seen from this machine.")


def _is_zarr(path: str) -> bool:
    return any(Path(path, name).exists() for name in (layout.METADATA, ".zarray", ".zgroup"))


def current(path: str) -> StoredArray | None:
    """The array of format 1 at `path`, if there is one."""
    metadata = layout.read_metadata(path)
    return None if metadata is None else StoredArray(path, layout.as_zarr(path, metadata))


def open(path: str | os.PathLike[str]) -> StoredArray:
    """Give the array that `save` or `out=` wrote to `path`, or any Zarr array of numbers. Reads no tile yet.

    >>> import tempfile, numpy as np
    >>> from tpuapps import storage
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = storage.save(f"{folder}/a.zarr", np.eye(2))
    ...     np.asarray(storage.open(f"{folder}/a.zarr"))
    array([[1., 0.],
           [0., 1.]])
    """
    path = layout.absolute(path)
    parent, name = os.path.split(path)
    if (stored := current(path)) is not None or (
        name == layout.ARRAY and (stored := current(parent)) is not None
    ):
        return stored
    if not os.path.exists(path):
        raise FileNotFoundError(f"storage.open: there is no array at {path}.")
    if Path(path, layout.ARRAY, generations.WORK).is_dir() and not layout.metadata_file(path).exists():
        raise FileNotFoundError(
            f"storage.open: {layout.metadata_file(path)} is missing. The first write of this array is "
            "still running, or was cut short. Wait for it, or write the array again."
        )
    return _open_ordinary(path)


def _open_ordinary(path: str) -> StoredArray:
    zarr = require("zarr", "Storage")
    if not _is_zarr(path):
        raise ValueError(
            f"{path} is not a Zarr array. Open a .npy file with np.load(..., mmap_mode='r'); operations and "
            "storage.save accept that."
        )
    try:
        found = zarr.open(Path(path), mode="r")
        names = sorted(found.keys()) if isinstance(found, zarr.Group) else None
        if names is None and 0 in found.chunks and found.size:
            raise ValueError("its tiles are empty")
    except layout.BAD_METADATA as error:
        raise layout.damaged(f"The metadata of {path}", error) from error
    if names is not None:
        raise ValueError(f"{path} is a Zarr group that holds {names}. Add the name of one array to the path.")
    layout.storable_dtype(found.dtype)
    return _OrdinaryArray(path, found)
