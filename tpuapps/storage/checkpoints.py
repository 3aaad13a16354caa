"""The state of a simulation as one stored array, with the step it has reached and a digest of its setup."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.core.tiles import Region
from tpuapps.runtime import spans
from tpuapps.storage.arrays import drafts, layout
from tpuapps.storage.arrays.stored import current

_VERSION = 1
# Part of the digest's definition, by the number of axes: changing one would orphan every checkpoint.
_DIGEST_BLOCKS = {1: (1 << 18,), 2: (512, 512), 3: (16, 128, 128)}


@dataclass(frozen=True)
class _Field:
    """One of several fields that are stacked along the first axis, so that they are switched together."""

    stack: Any
    index: int
    is_stored = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.stack.tile_shape[1:]

    def __getitem__(self, region: Any) -> np.ndarray:
        return self.stack[self.index, *np.index_exp[region]]

    def __setitem__(self, region: Region, values: Any) -> None:
        self.stack[self.index : self.index + 1, *np.index_exp[region]] = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        return self.stack.scratch(shape, dtype)


@dataclass(frozen=True)
class Checkpoint:
    """Where `count` fields of one shape and dtype are kept. `setup` is a `digest` of what decides them."""

    path: Any
    setup: str
    count: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> tuple[int, tuple[Any, ...]] | None:
        """The step and the fields, which stay on disk; None if there is no checkpoint yet."""
        path = layout.absolute(self.path)
        if (stored := current(path)) is None:
            return None  # writing refuses a path that holds something else
        attributes = stored.attributes
        step = attributes.get("step")
        if attributes.get("checkpoint") != _VERSION or type(step) is not int or step < 0:
            raise ValueError(f"{path} is not a checkpoint that this release can read. Choose another path.")
        if attributes.get("setup") != self.setup:
            raise ValueError(
                f"The checkpoint {path} is of another simulation: its first field, rule, coefficients, "
                "boundary or precision differ. Remove it to start afresh, or choose another path."
            )
        return step, self._fields(stored)

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[tuple[Any, ...]]:
        """Sinks for the fields at `step`, which replace the last checkpoint when the block ends."""
        shape, tiles = self.shape, layout.fit_tiles(self.shape, self.dtype)
        if self.count > 1:
            shape, tiles = (self.count, *shape), (1, *tiles)
        attributes = {"checkpoint": _VERSION, "step": step, "setup": self.setup}
        with drafts.writing(self.path, shape, self.dtype, tile_shape=tiles, attributes=attributes) as draft:
            yield self._fields(draft)

    def _fields(self, stored: Any) -> tuple[Any, ...]:
        return (stored,) if self.count == 1 else tuple(_Field(stored, n) for n in range(self.count))


def digest(description: str, grids: Iterable[Any]) -> str:
    """Equal for equal text and values, whether the grids are in memory, on a device or on disk."""
    total = hashlib.sha256(description.encode())
    for grid in grids:
        total.update(f"{np.dtype(grid.dtype).name}{tuple(grid.shape)}".encode())
        for region in itertools.product(*map(spans, grid.shape, _DIGEST_BLOCKS[len(grid.shape)])):
            total.update(np.asarray(grid[region]).tobytes())
    return total.hexdigest()
