"""Cutting arrays into tiles that fit the budget, and padding them so that similar shapes share a program."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tpuapps.core import Array, ceil_divide, round_up
from tpuapps.core.tiles import Region
from tpuapps.ops.float_bits import to_bits
from tpuapps.ops.operands import loaded
from tpuapps.runtime import Budget, Tile, bucket, spans
from tpuapps.runtime.planning.targets import target_of

Shape = tuple[int, ...]
# A TPU stores the last two axes of an array in tiles of this shape.
_SUBLANES, LANES = 8, 128
_COARSE_UP_TO = 128
_MOST_ROWS = 2**30
_MOST_SCRATCH_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Operand(Tile):
    """A tile that may travel as its bits."""

    as_bits: bool = False

    def __call__(self) -> Any:
        part = loaded(super().__call__())
        return to_bits(part) if self.as_bits and not isinstance(part, Array) else part


def padded_length(length: int) -> int:
    """Finer steps than `bucket`, since a product pays for the padding of three axes."""
    if length <= _COARSE_UP_TO:
        return bucket(length, minimum=1)
    step = 1 << ((length - 1).bit_length() - 4)
    return round_up(length, step)


def elements_on_tpu(rows: int, columns: int) -> int:
    """The elements that a TPU stores for one matrix."""
    return round_up(rows, _SUBLANES) * round_up(columns, LANES)


def pads(budget: Budget, on_device: bool) -> bool:
    """Padding saves compilations only for host arrays on their way to a framework."""
    return not (budget.inline or on_device or budget.device.backend == "numpy")


def unfused_rows(budget: Budget, scratch_bytes: int) -> int:
    """The most rows for a piece whose scratch, so many bytes a row, only a TPU's compiler fuses away."""
    if target_of(budget.device).fuses_product_operands or not scratch_bytes:
        return _MOST_ROWS
    return max(min(budget.nbytes // 2, _MOST_SCRATCH_BYTES) // scratch_bytes, 1)


def tile_shape(
    shape: Shape,
    footprint: Callable[[Shape], float],
    budget: Budget,
    *,
    padded: bool,
    whole: Sequence[int] = (),
    at_most: Shape | None = None,
    most_elements: float = math.inf,
) -> Shape:
    """Halve the longest axis of `shape` until a tile fits the memory and takes about half a second.

    `footprint` gives a tile's bytes. The axes in `whole` are neither cut nor padded. `at_most` caps the
    leading axes, and `most_elements` the whole tile.
    """
    if budget.inline:
        return shape
    free = [axis for axis in range(len(shape)) if axis not in whole]
    sizes = [padded_length(n) if padded and axis in free else n for axis, n in enumerate(shape)]
    # A CPU that stands in for an accelerator runs that device's tiles, however long it takes over them.
    stands_in = budget.target.kind != budget.device.kind and budget.workers == 1
    timely = math.inf if stands_in else budget.timely(math.prod(sizes))
    for axis, limit in enumerate(at_most or ()):
        if sizes[axis] > limit:
            sizes[axis] = ceil_divide(sizes[axis], ceil_divide(sizes[axis], limit))
    while footprint(tuple(sizes)) > budget.nbytes or math.prod(sizes) > min(timely, most_elements):
        longest = max(free, key=lambda axis: sizes[axis], default=None)
        if longest is None or sizes[longest] <= 1:
            budget.require(footprint(tuple(sizes)))
            break
        sizes[longest] = ceil_divide(sizes[longest], 2)
    return tuple(sizes)


def regions(shape: Shape, tile: Shape) -> list[Region]:
    """The tiles that cover `shape`, in row-major order."""
    return list(itertools.product(*(spans(n, max(size, 1)) for n, size in zip(shape, tile, strict=True))))
