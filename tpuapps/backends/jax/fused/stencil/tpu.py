"""A TPU's window, which is in VMEM."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw
from tpuapps.backends.jax.fused import pallas
from tpuapps.backends.jax.fused.stencil.window import (
    Arrays,
    Compute,
    Launch,
    Shape,
    Window,
    ghost,
    loop,
    unravel,
)

_SUBLANES, _LANES = 8, 128


class TpuWindow(Window):
    """Mosaic loads from any constant offset, but a computed one must be that of a whole register."""

    def __init__(self, scratch: Sequence[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.buffers, *self.grids, self.added, self.semaphore = scratch

    def _box(self, corner: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
        return tuple(
            pl.ds(at if isinstance(at, int) else pl.multiple_of(at, unit), size)
            for at, size, unit in zip(corner, shape, self.layout.patch, strict=True)
        )

    def _copy(self, source: Any, target: Any) -> Any:
        return pallas.tpu().make_async_copy(source, target, self.semaphore)

    def _move(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        copies = list(itertools.starmap(self._copy, pairs))
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()

    def fetch(self, side: Raw) -> None:
        box = self._box(self.origin, self.layout.each("buffer"))
        pairs = [
            (state.at[side, *box], self.buffers.at[field]) for field, state in enumerate(self.refs.states)
        ]
        for grid, whole, own in zip(self.code.grids, self.refs.grids, self.grids, strict=True):
            corner = [0 if is_thin else at for at, is_thin in zip(self.origin, grid.thin, strict=True)]
            pairs.append((whole.at[self._box(corner, own.shape)], own))
        self._move(pairs)

    def put(self, side: Raw, buffers: Sequence[Raw]) -> None:
        starts, shape = self.layout.each("start"), self.layout.each("stride")
        own = self._box(starts, shape)
        box = self._box([at + start for at, start in zip(self.origin, starts, strict=True)], shape)
        pairs = zip(buffers, self.refs.states, strict=True)
        self._move([(self.buffers.at[buffer, *own], state.at[side, *box]) for buffer, state in pairs])

    def fill(self, wall: Any, buffers: Sequence[Raw]) -> None:
        def lines(*plane: Raw) -> None:
            shape = [1 if axis == wall.axis else size for axis, size in enumerate(self.buffers.shape[1:])]

            def at(field: int, line: int) -> tuple[Any, ...]:
                return (
                    buffers[field],
                    *plane,
                    *[slice(None)] * (wall.axis - len(plane)),
                    slice(line, line + 1),
                )

            for field, line, source, scale, offset in wall.ghosts:
                read = functools.partial(self.buffers.__getitem__, at(field, source))
                self.buffers[at(field, line)] = ghost(
                    read, scale, offset, shape[len(plane) :], self.code.dtype
                )

        if len(self.layout.axes) == 3 and wall.axis:
            loop(0, self.buffers.shape[1], lines)
        else:
            lines()

    def sweep(self, compute: Compute, buffers: Sequence[Raw], targets: Sequence[Raw]) -> None:
        margins, (*_, rows, lanes) = self.layout.each("margin"), self.layout.chunk
        nowhere = (False,) * len(margins)

        def chunk(corner: list[Raw]) -> None:
            def cells(offset: Sequence[int], thin: Sequence[bool] = nowhere) -> tuple[tuple[Any, ...], int]:
                """An index that starts with a register's first row, and the rows that it has too many."""
                *planes, row, lane = (margin + step for margin, step in zip(margins, offset, strict=True))
                skip = row % _SUBLANES
                first = pl.multiple_of(corner[-2] + (row - skip), _SUBLANES)
                index = (
                    *(0 if thin[0] else corner[0] + plane for plane in planes),
                    slice(0, rows) if thin[-2] else pl.ds(first, rows + (skip and _SUBLANES)),
                    slice(0, 1) if thin[-1] else slice(lane, lane + lanes),
                )
                return index, skip

            def load(name: str, index: int, offset: tuple[int, ...]) -> Raw:
                at, skip = cells(offset, self.code.grids[index].thin if name == "grid" else nowhere)
                value = self.grids[index][at] if name == "grid" else self.buffers[buffers[index], *at]
                return value[skip : skip + rows] if skip else value

            for target, value in zip(targets, compute(load, (rows, lanes)), strict=True):
                self.buffers[target, *cells((0,) * len(margins))[0]] = value

        self.each_chunk(chunk)

    def _patch(self, corner: Raw) -> tuple[Any, ...]:
        return self._box(unravel(corner, self.layout.each("buffer")), self.layout.patch)

    def inject(self, buffer: Raw, amounts: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def add(patch: Raw) -> None:
            self._move([(amounts.at[row, patch], self.added)])
            self.buffers[buffer, *self._patch(corners[patch])] += self.added[...]

        loop(start, stop, add)

    def probe(self, buffer: Raw, readings: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def copy(patch: Raw) -> Any:
            return self._copy(self.buffers.at[buffer, *self._patch(corners[patch])], readings.at[row, patch])

        loop(start, stop, lambda patch: copy(patch).start())
        loop(start, stop, lambda patch: copy(patch).wait())


def launch_of(
    arrays: Arrays, shapes: list[Shape], code: Any, layout: Any, walls: Any, interpret: Any
) -> Launch:
    """The grid has a place for each window."""
    tpu, far = pallas.tpu(), pl.BlockSpec(memory_space=pl.ANY)

    def spread(grid: Any, name: str) -> Shape:
        """Along an axis on which a grid does not vary, it has just what a chunk reads."""
        return tuple(np.where(grid.thin, (*layout.chunk[:-1], _LANES), layout.each(name)).tolist())

    def body(refs: Arrays, scratch: Sequence[Any], block: Raw) -> None:
        TpuWindow(scratch, refs, code, layout, interpret, block).run(walls)

    grids = zip(arrays.grids, code.grids, strict=True)
    operands = arrays._replace(
        grids=[jnp.broadcast_to(x, spread(grid, "padded")) for x, grid in grids]
    ).flat()
    small = [arrays.control, *arrays.tables, *arrays.patches]
    options = {
        "grid": (layout.total("windows"),),
        "in_specs": [
            pallas.scalars(one, "mosaic") if any(one is x for x in small) else far for one in operands
        ],
        "out_specs": [far] * len(shapes),
        "scratch_shapes": [
            tpu.VMEM((code.buffers, *layout.each("buffer")), code.dtype),
            *(tpu.VMEM(spread(grid, "buffer"), grid.dtype) for grid in code.grids),
            tpu.VMEM(layout.patch, code.dtype),
            tpu.SemaphoreType.DMA,
        ],
    }
    return Launch(body, operands, shapes, options)
