"""`save` and `open`."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import runtime
from tpuapps.core.tiles import Region
from tpuapps.storage import drafts, generations, layout
from tpuapps.storage.stored import StoredArray

_BLOCK_BYTES = 32 << 20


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
    path = drafts.absolute(path)
    source = runtime.as_source(array)
    with drafts.writing(
        path, source.shape, source.dtype, tile_shape=tile_shape, attributes=attributes
    ) as draft:
        for region in _blocks(draft):
            draft[region] = np.asarray(source[region])
    return draft


def _blocks(array: StoredArray) -> Iterator[Region]:
    """Regions of whole tiles that cover the array, and run along its rows as far as the memory allows."""
    most = min(_BLOCK_BYTES, runtime.settings().memory_limit or _BLOCK_BYTES) // array.dtype.itemsize
    sides = list(array.tile_shape)
    for axis in reversed(range(array.ndim)):
        sides[axis] = max(min(sides[axis] * max(most // math.prod(sides), 1), array.shape[axis]), 1)
    return itertools.product(*map(runtime.spans, array.shape, sides))


def open(path: str | os.PathLike[str]) -> StoredArray:
    """Give the array that `save` or `out=` wrote to `path`. No tile is read until it is needed.

    >>> import tempfile, numpy as np
    >>> from tpuapps import storage
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = storage.save(f"{folder}/a.zarr", np.eye(2))
    ...     np.asarray(storage.open(f"{folder}/a.zarr"))
    array([[1., 0.],
           [0., 1.]])
    """
    path = drafts.absolute(path)
    try:
        return StoredArray(path, layout.read_layout(path))
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.exists(path):
            raise FileNotFoundError(f"storage.open: there is no array at {path}.") from None
        if os.path.isdir(os.path.join(path, layout.ARRAY, generations.WORK)):
            raise FileNotFoundError(
                f"storage.open: {layout.metadata_file(path)} is missing. The first write of this array is "
                "still running, or was cut short. Wait for it, or write the array again."
            ) from None
        raise layout.foreign_error(path) from None
