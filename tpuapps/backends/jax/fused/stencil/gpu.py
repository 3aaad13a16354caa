"""A GPU's window.

Triton offers no shared memory, so a block has buffers of its own in global memory. It reuses them for window
after window, so that they stay in the caches.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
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
    strides_of,
    unravel,
)


def _dot(cells: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(cell * stride for cell, stride in zip(cells, strides, strict=True))


class GpuWindow(Window):
    """All arrays are flat, and every value has one element for each thread, so none changes hands.

    Each method ends with a barrier. Within one, no thread reads a cell that another writes.
    """

    def __init__(self, scratch: Any, block: Raw, *arguments: Any) -> None:
        super().__init__(*arguments)
        layout = self.layout
        self.scratch, self.block = scratch, block
        self.threads = math.prod(layout.chunk) // layout.rows
        self.thread = lax.iota(np.int32, self.threads)
        first, *rest = unravel(self.thread, (layout.chunk[0] // layout.rows, *layout.chunk[1:]))
        self.cell = [first * layout.rows, *rest]
        self.near, self.far = strides_of(layout.each("buffer")), strides_of(layout.each("padded"))

    def apply(self, name: str, operands: Sequence[Raw], options: dict[str, Any]) -> Raw:
        """Triton's own float32 division may be off by two roundings."""
        if self.interpret or name != "divide" or operands[0].dtype != np.float32:
            return super().apply(name, operands, options)
        like = jax.ShapeDtypeStruct(operands[0].shape, np.float32)
        return pallas.triton().elementwise_inline_asm(
            "div.rn.f32 $0, $1, $2;", args=operands, constraints="=f,f,f", pack=1, result_shape_dtypes=[like]
        )[0]

    def _barrier(self) -> None:
        if not self.interpret:
            pallas.triton().debug_barrier()

    def _store(self, array: Any, cells: Raw, value: Raw, mask: Raw) -> None:
        if not self.interpret:
            pallas.triton().store(array.at[cells], value, mask=mask)
        else:  # A CPU takes the blocks in turn, and so needs nothing of Triton.
            array[cells] = jnp.where(mask, value, array[cells])

    def _start(self, buffer: Any) -> Raw:
        return (self.block * self.code.buffers + buffer) * self.layout.total("buffer")

    def _cells(
        self, start: Any, corner: Sequence[Raw], strides: Sequence[int], bits: int = 30
    ) -> Callable[..., Raw]:
        """From a thread's row and an offset, to its index. The mask lets them all share one address."""
        first = (_dot(self.cell, strides) + (start + _dot(corner, strides))) & (1 << bits) - 1
        margin = _dot(self.layout.each("margin"), strides)
        here = (0,) * len(strides)
        return lambda row, offset=here: first + (margin + row * strides[0] + _dot(offset, strides))

    def _in_state(self, side: Raw, corner: Sequence[Raw]) -> Callable[..., Raw]:
        return self._cells(
            side * self.layout.total("padded") + _dot(self.origin, self.far), corner, self.far, 31
        )

    def fetch(self, side: Raw) -> None:
        def chunk(corner: list[Raw]) -> None:
            cells, rows = self._in_state(side, corner), range(self.layout.rows)
            values = [[state[cells(row)] for row in rows] for state in self.refs.states]
            for field, row in itertools.product(range(self.code.fields), rows):
                self.scratch[self._cells(self._start(field), corner, self.near)(row)] = values[field][row]

        self.each_chunk(chunk)
        self._barrier()

    def put(self, side: Raw, buffers: Sequence[Raw]) -> None:
        def chunk(corner: list[Raw]) -> None:
            cells, rows = self._in_state(side, corner), range(self.layout.rows)
            starts = [self._cells(self._start(buffer), corner, self.near) for buffer in buffers]
            for row, values in enumerate([[self.scratch[own(row)] for own in starts] for row in rows]):
                at = [
                    first + cell
                    for first, cell in zip([corner[0] + row, *corner[1:]], self.cell, strict=True)
                ]
                inside = [
                    (one >= x.halo) & (one < x.halo + x.stride)
                    for one, x in zip(at, self.layout.axes, strict=True)
                ]
                for state, value in zip(self.refs.states, values, strict=True):
                    self._store(state, cells(row), value, functools.reduce(jnp.logical_and, inside))

        self.each_chunk(chunk)
        self._barrier()

    def _each_thread(self, start: Any, stop: Any, body: Callable[[Raw, Raw], None]) -> None:
        """Give `body` an item for each thread. Threads beyond the end repeat the last, and are told so."""

        def trip(index: Raw) -> None:
            items = start + index * self.threads + self.thread
            body(jnp.minimum(items, stop - 1), items < stop)

        loop(0, (stop - start + self.threads - 1) // self.threads, trip)
        self._barrier()

    def fill(self, wall: Any, buffers: Sequence[Raw]) -> None:
        face = [1 if axis == wall.axis else size for axis, size in enumerate(self.layout.each("buffer"))]

        def lines(items: Raw, _: Raw) -> None:
            cells, stride = _dot(unravel(items, face), self.near), self.near[wall.axis]
            for field, line, source, scale, offset in wall.ghosts:
                first = self._start(buffers[field]) + cells
                read = functools.partial(self.scratch.__getitem__, first + source * stride)
                self.scratch[first + line * stride] = ghost(read, scale, offset, items.shape, self.code.dtype)

        self._each_thread(0, math.prod(face), lines)

    def sweep(self, compute: Compute, buffers: Sequence[Raw], targets: Sequence[Raw]) -> None:
        def chunk(corner: list[Raw]) -> None:
            @functools.cache
            def array(name: str, index: int) -> tuple[Any, Callable[..., Raw]]:
                if name == "field":
                    return self.scratch, self._cells(self._start(buffers[index]), corner, self.near)
                thin = self.code.grids[index].thin
                shape = np.where(thin, 1, self.layout.each("padded")).tolist()
                strides = np.where(thin, 0, strides_of(shape)).tolist()
                return self.refs.grids[index], self._cells(_dot(self.origin, strides), corner, strides)

            @functools.cache  # A thread's rows are each other's neighbours.
            def load(name: str, index: int, row: int, across: tuple[int, ...]) -> Raw:
                ref, cells = array(name, index)
                return ref[cells(row, (0, *across))]

            def of_row(row: int) -> list[Raw]:
                return compute(
                    lambda name, index, at: load(name, index, row + at[0], at[1:]), (self.threads,)
                )

            results = list(map(of_row, range(self.layout.rows)))
            for target, values in zip(targets, zip(*results, strict=True), strict=True):
                cells = self._cells(self._start(target), corner, self.near)
                for row, value in enumerate(values):
                    self.scratch[cells(row)] = value

        self.each_chunk(chunk)
        self._barrier()

    def inject(self, buffer: Raw, amounts: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def add(patches: Raw, is_due: Raw) -> None:
            # The last cell of the scratch is nobody's.
            cells = jnp.where(
                is_due, self._start(buffer) + corners[patches], np.int32(self.scratch.shape[0] - 1)
            )
            self.scratch[cells] += amounts[row * corners.shape[0] + patches]

        pl.when(start < stop)(lambda: self._each_thread(start, stop, add))

    def probe(self, buffer: Raw, readings: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def read(patches: Raw, _: Raw) -> None:
            readings[row * corners.shape[0] + patches] = self.scratch[self._start(buffer) + corners[patches]]

        pl.when(start < stop)(lambda: self._each_thread(start, stop, read))


def launch_of(
    arrays: Arrays, shapes: list[Shape], code: Any, layout: Any, walls: Any, interpret: Any
) -> Launch:
    """One block for each processor. With more, their buffers would push each other out of the cache."""
    windows = layout.total("windows")
    blocks = min(layout.blocks, 2 if interpret else getattr(jax.devices()[0], "core_count", layout.blocks))

    def body(refs: Arrays, scratch: Sequence[Any], block: Raw) -> None:
        def window(turn: Raw) -> None:
            number = turn * blocks + block
            arguments = refs, code, layout, interpret, number
            pl.when(number < windows)(lambda: GpuWindow(scratch[0], block, *arguments).run(walls))

        loop(0, -(-windows // blocks), window)

    sizes = [*map(math.prod, shapes), blocks * code.buffers * layout.total("buffer") + 1]
    options = {"grid": (blocks,), "warps": math.prod(layout.chunk) // layout.rows // 32}
    return Launch(body, [one.reshape(-1) for one in arrays.flat()], [(size,) for size in sizes], options)
