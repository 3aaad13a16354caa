"""Format 1 of a stored array: its folders, its own attributes and the shape of its tiles.

    PATH/zarr.json            a group, because xarray opens nothing else
    PATH/values/zarr.json     the array; replacing this one file switches to a new generation
    PATH/values/c/0/0, ...    the tiles of one generation
    PATH/values/0/0, ...      or those of the next

Zarr has two ways to name tiles, and generations take turns with them. So two can lie side by side, as plain
files that survive any copy, while the metadata names only one.
"""

import json
import math
import operator
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps.core.optional import require
from tpuapps.runtime import settings

FORMAT = 1
ARRAY = "values"
METADATA = "zarr.json"
OWN_PREFIX = "tpuapps_"
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {"tpuapps_format": FORMAT}}

_MATRIX_UNIT = 128
# A tile is read whole, to check it. Small ones waste less of a read; large ones make fewer files, and from
# 1 MiB on the cost of a file is small beside that of its bytes. Each size, and the least array that gets it:
_TILE_BYTES = {1 << 22: 1 << 32, 1 << 21: 1 << 31, 1 << 20: 1 << 24}
_SMALLEST_TILE = 1 << 18
_TILE_LIMIT = 1 << 30
_TILE_COUNT_LIMIT = 1 << 24
_ATTRIBUTES_LIMIT = 1 << 23
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# What zarr raises for metadata that it cannot make sense of.
BAD_METADATA = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError)


class CorruptArrayError(OSError):
    """A tile or the metadata of a stored array is missing or damaged.

    >>> issubclass(CorruptArrayError, OSError)
    True
    """


def metadata_file(path: str) -> Path:
    return Path(path, ARRAY, METADATA)


def create(
    folder: str, shape: tuple[int, ...], dtype: np.dtype, tiles: tuple[int, ...], attributes: Any
) -> Any:
    """A zarr array that has no tiles yet."""
    zarr = require("zarr", "Storage")
    return zarr.create_array(
        Path(folder),
        shape=shape,
        dtype=dtype,
        chunks=tiles,
        filters=None,
        serializer=zarr.codecs.BytesCodec(endian="little"),
        compressors=zarr.codecs.Crc32cCodec(),
        zarr_format=3,
        dimension_names=[f"dim_{axis}" for axis in range(len(shape))],
        attributes=attributes,
    )


def marked(metadata: dict[str, Any], generation: str, encoding: str) -> dict[str, Any]:
    """A new array's metadata, as that of a generation. `encoding` is Zarr's name for how tiles are named."""
    naming = {"name": encoding, "configuration": {"separator": "/"}}
    metadata = metadata | {"chunk_key_encoding": naming, "codecs": _CODECS}
    metadata["attributes"] |= {"tpuapps_format": FORMAT, "tpuapps_generation": generation}
    metadata["attributes"]["tpuapps_checksum"] = _checksum(metadata)
    return metadata


def _checksum(metadata: dict[str, Any]) -> int:
    essentials = [
        metadata["shape"],
        metadata["data_type"],
        metadata["chunk_grid"]["configuration"]["chunk_shape"],
        metadata["attributes"]["tpuapps_generation"],
        metadata["chunk_key_encoding"]["name"],
    ]
    return zlib.crc32(json.dumps(essentials).encode())


def read_metadata(path: str) -> dict[str, Any] | None:
    """That of the current generation at `path`. None if there is none, or another program wrote it."""
    try:
        metadata = json.loads(metadata_file(path).read_bytes())
        version = metadata.get("attributes", {}).get("tpuapps_format")
        if version is None or (version == FORMAT and metadata["codecs"] != _CODECS):
            return None  # a copy that another program made keeps our attributes
        if version == FORMAT and _checksum(metadata) != metadata["attributes"]["tpuapps_checksum"]:
            raise ValueError("its shape, dtype or tiles do not match its checksum")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except BAD_METADATA as error:
        raise damaged(metadata_file(path), error) from error
    if version != FORMAT:
        raise ValueError(
            f"{path} has storage format {version!r:.40}, but this release knows only format {FORMAT}. "
            "Upgrade tpuapps."
        )
    return metadata


def as_zarr(path: str, metadata: dict[str, Any]) -> Any:
    """The generation that `metadata` describes. Its checksum does not show that this package wrote it."""
    zarr = require("zarr", "Storage")
    folder = Path(path, ARRAY)
    try:
        store = zarr.storage.StorePath(zarr.storage.LocalStore(folder, read_only=True))
        array = zarr.Array.from_dict(store, metadata)
        if checked_tiles(array.chunks, array.shape, storable_dtype(array.dtype)) != array.chunks:
            raise ValueError("its tiles are larger than it is")
        if list(array.shape) != metadata["shape"] or not all(
            type(n) is int and n < 2**63 for n in array.shape
        ):
            raise ValueError("its shape is not a list of lengths")
        # Listing very many tiles for a read takes minutes, so first see that they are there.
        grid = tile_grid(array.shape, array.chunks)
        last = array.metadata.encode_chunk_key(tuple(count - 1 for count in grid))
        if math.prod(grid) > _TILE_COUNT_LIMIT and not (folder / last).exists():
            raise ValueError(f"it declares {grid} tiles, but the last is missing")
    except BAD_METADATA as error:
        raise damaged(metadata_file(path), error) from error
    return array


def damaged(file: Any, cause: Exception) -> CorruptArrayError:
    return CorruptArrayError(f"{file} is damaged ({cause}). Restore it from a copy, or save the array again.")


def absolute(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path of a stored array is a string or a Path, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"A stored array needs a path on a local or mounted file system, not {text!r}.")
    return os.path.realpath(os.path.expanduser(text))


def storable_dtype(dtype: Any) -> np.dtype:
    given = np.dtype(dtype)
    if given.kind not in "biufc" or given.itemsize > (16 if given.kind == "c" else 8):
        raise TypeError(
            f"A stored array holds booleans and NumPy's numbers of up to 64 bits, not {given}. "
            "Convert the values with astype."
        )
    return np.dtype(given.name)


def storable_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `attributes` as they will read back."""
    try:
        text = json.dumps(dict(attributes), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"attributes must be a dict of values that JSON can hold: {error}") from None
    if len(text) > _ATTRIBUTES_LIMIT:
        raise ValueError(
            f"attributes take {len(text):,} bytes, over the limit of 8 MiB. Save them as arrays."
        )
    copy = json.loads(text)
    if reserved := [name for name in copy if name.startswith(OWN_PREFIX)]:
        raise ValueError(f"Attribute names that start with {OWN_PREFIX} are reserved. Rename {reserved}.")
    return copy


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} is not one")


def fit_tiles(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Tiles that fill the matrix unit on the last two axes, and are otherwise as near to cubes as can be.

    >>> fit_tiles((16384, 16384), np.dtype("float32")), fit_tiles((1_000_000, 3), np.dtype("float64"))
    ((512, 512), (32768, 3))
    """
    nbytes, room = math.prod(shape) * dtype.itemsize, (settings().memory_limit or math.inf) / 4
    fitting = (size for size, least in _TILE_BYTES.items() if nbytes >= least and size <= room)
    most = next(fitting, _SMALLEST_TILE) // dtype.itemsize
    sizes = [max(size, 1) for size in shape]
    sides = [min(size, _MATRIX_UNIT if axis >= len(shape) - 2 else 1) for axis, size in enumerate(sizes)]
    while growing := [axis for axis, size in enumerate(sizes) if sides[axis] < size]:
        axis = min(reversed(growing), key=sides.__getitem__)
        wider = min(2 * sides[axis], sizes[axis])
        if math.prod(sides) // sides[axis] * wider > most:
            break
        sides[axis] = wider
    return tuple(sides)


def checked_tiles(tile_shape: Sequence[int], shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, tile_shape))
    except TypeError:
        raise TypeError(f"tile_shape must be a tuple of integers, not {tile_shape!r}.") from None
    if len(sides) != len(shape) or min(sides, default=1) < 1:
        raise ValueError(f"tile_shape needs a positive length for each axis of {shape}, but is {sides}.")
    sides = tuple(min(side, max(size, 1)) for side, size in zip(sides, shape, strict=True))
    if math.prod(sides) * dtype.itemsize > _TILE_LIMIT:
        raise ValueError(f"A tile of shape {sides} is over the limit of 1 GiB. Choose a smaller tile_shape.")
    return sides


def tile_grid(shape: tuple[int, ...], sides: tuple[int, ...]) -> tuple[int, ...]:
    """The number of tiles along each axis."""
    return tuple(-(-size // side) for size, side in zip(shape, sides, strict=True))


def require_few_tiles(shape: tuple[int, ...], sides: tuple[int, ...]) -> None:
    """A limit for new arrays only: one that is already stored opens with any number of tiles."""
    if math.prod(tile_grid(shape, sides)) > _TILE_COUNT_LIMIT:
        raise ValueError(
            f"Shape {shape} in tiles of {sides} is over the limit of {_TILE_COUNT_LIMIT:,} tiles. "
            "Choose a larger tile_shape."
        )
