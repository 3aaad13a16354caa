"""One pass of a stencil: each window of the grid is fetched, takes several steps, and is written back.

A TPU holds the window in VMEM. Triton offers no shared memory, so a GPU's block has buffers of its own in
global memory, which it reuses for window after window and which stay in the caches. On both, a neighbour is a
load at a fixed offset. `physics/stepping/fused/` describes the `code`, the `layout` and the `walls`.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw
from tpuapps.backends.jax.fused import pallas
from tpuapps.backends.jax.internals import enable_x64
from tpuapps.backends.jax.primitives import PRIMITIVES

_SUBLANES, _LANES = 8, 128
_PROCESSORS = 132  # of an H100, where the device does not tell
Load = Callable[[str, int, tuple[int, ...]], Raw]
"""The cells of a chunk's neighbours at an offset, in a "field" or a "grid"."""
Compute = Callable[[Load, tuple[int, ...]], list[Raw]]


def _keeping_nan(choose: Callable[[Raw, Raw], Raw]) -> Callable[[Raw, Raw], Raw]:
    return lambda a, b: (
        jnp.where((a == a) & (b == b), choose(a, b), a + b) if a.dtype.kind == "f" else choose(a, b)
    )


# Pallas treats NaN otherwise than XLA in some of these.
_FUNCTIONS: dict[str, Callable[..., Raw]] = PRIMITIVES | {
    "maximum": _keeping_nan(jnp.maximum),
    "minimum": _keeping_nan(jnp.minimum),
    "not_equal": lambda a, b: ~(a == b),
    "isnan": lambda x: ~(x == x),
    "isfinite": lambda x: jnp.abs(x) < np.inf,
    "sign": lambda x: jnp.where(x > 0, jnp.ones_like(x), jnp.where(x < 0, -jnp.ones_like(x), x)),
    "astype": lambda x, dtype: ~(x == 0) if dtype == bool else lax.convert_element_type(x, dtype),
    "stop_gradient": lambda x: x,
}


class _Arrays(NamedTuple):
    """The operands, or their references. `control` has the side of the states to read, and the steps."""

    control: Any
    states: Sequence[Any]
    grids: Sequence[Any]
    tables: Sequence[Any]
    amounts: Sequence[Any]
    patches: Sequence[Any]  # the bounds and the corners of each source, and then of each probe
    readings: Sequence[Any]

    @classmethod
    def of(cls, items: Sequence[Any], code: Any) -> "_Arrays":
        rest, probes = iter(items), len(code.probes)
        counts = (
            code.fields,
            len(code.grids),
            len(code.tables),
            code.sources,
            2 * (code.sources + probes),
            probes,
        )
        return cls(next(rest), *(list(itertools.islice(rest, count)) for count in counts))

    def flat(self) -> list[Any]:
        return [self.control, *itertools.chain(*self[1:])]


def _loop(start: Any, stop: Any, body: Callable[[Raw], None]) -> None:
    bounds = (np.int32(one) if isinstance(one, int) else one for one in (start, stop))
    lax.fori_loop(*bounds, lambda index, _: body(jnp.int32(index)), None)


def _unravel(index: Raw, shape: Sequence[int]) -> list[Raw]:
    parts = [lax.div(index, np.int32(stride)) for stride in _strides(shape)]
    return [
        parts[0],
        *(lax.rem(part, np.int32(size)) for part, size in zip(parts[1:], shape[1:], strict=True)),
    ]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _dot(cells: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(cell * stride for cell, stride in zip(cells, strides, strict=True))


def _ghost(
    read: Callable[[], Raw], scale: float, offset: float, shape: Sequence[int], dtype: np.dtype
) -> Raw:
    """A constant ghost must not inherit the NaN of the cell beside it."""
    if not scale:
        return jnp.full(shape, offset, dtype)
    return read() if (scale, offset) == (1, 0) else read() * scale + offset


class _Window:
    """The steps of window `number`. A subclass moves the data."""

    def __init__(self, refs: _Arrays, code: Any, layout: Any, number: Raw) -> None:
        self.refs, self.code, self.layout, self.number = refs, code, layout, number
        self.place = _unravel(number, layout.each("windows"))
        self.origin = [at * axis.stride for at, axis in zip(self.place, layout.axes, strict=True)]

    fetch: Callable[[Raw], None]
    put: Callable[[Raw, Sequence[Raw]], None]
    fill: Callable[[Any, Sequence[Raw]], None]
    sweep: Callable[[Compute, Sequence[Raw], Sequence[Raw]], None]
    inject: Callable[..., None]
    probe: Callable[..., None]

    def run(self, walls: Any) -> None:
        refs, code = self.refs, self.code

        def patches(index: int) -> tuple[Raw, Raw, Any]:
            bounds, corners = refs.patches[2 * index : 2 * index + 2]
            return bounds[self.number], bounds[self.number + 1], corners

        def step(row: Raw, buffers: list[Raw]) -> list[Raw]:
            for stage, own_walls in zip(code.stages, walls, strict=True):
                for wall in own_walls:
                    pl.when(self.place[wall.axis] == wall.window)(functools.partial(self.fill, wall, buffers))
                if stage.writes:
                    self.sweep(self._formula(stage, row), buffers, [buffers[at] for at, _ in stage.writes])
                buffers = [buffers[at] for at in stage.order]
                for source, field in stage.sources:
                    self.inject(buffers[field], refs.amounts[source], row, *patches(source))
            for index, (field, readings) in enumerate(
                zip(code.probes, refs.readings, strict=True), code.sources
            ):
                self.probe(buffers[field], readings, row, *patches(index))
            return buffers

        self.fetch(refs.control[0])
        steps = jnp.minimum(refs.control[1], self.layout.depth)
        buffers = lax.fori_loop(np.int32(0), steps, step, list(map(jnp.int32, range(code.buffers))))
        self.put(1 - refs.control[0], buffers[: code.fields])

    def _formula(self, stage: Any, row: Raw) -> Compute:
        inputs = [dict(step.parameters) for step in stage.instructions if step.name == "scalar"]
        scalars = {
            (index, at): self.refs.tables[index][row * len(self.code.tables[index][1]) + at]
            for index, at in ((one["index"], one["at"]) for one in inputs)
        }

        def compute(load: Load, shape: tuple[int, ...]) -> list[Raw]:
            values: list[Raw] = []
            for name, operands, parameters in stage.instructions:
                options = dict(parameters)
                if operands:
                    values.append(_FUNCTIONS[name](*(values[one] for one in operands), **options))
                else:
                    key = options["index"], options["at"]
                    values.append(
                        jnp.broadcast_to(scalars[key] if name == "scalar" else load(name, *key), shape)
                    )
            return [values[at] for _, at in stage.writes]

        return compute

    def each_chunk(self, body: Callable[[list[Raw]], None]) -> None:
        """Call `body` with the first cell of each chunk, not counting the margins."""
        chunk = self.layout.chunk
        counts = [extent // size for extent, size in zip(self.layout.each("extent"), chunk, strict=True)]
        _loop(
            0,
            math.prod(counts),
            lambda n: body([at * size for at, size in zip(_unravel(n, counts), chunk, strict=True)]),
        )


class _TpuWindow(_Window):
    """Addresses that are not constants are those of whole registers."""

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
                self.buffers[at(field, line)] = _ghost(
                    read, scale, offset, shape[len(plane) :], self.code.dtype
                )

        if len(self.layout.axes) == 3 and wall.axis:
            _loop(0, self.buffers.shape[1], lines)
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
        return self._box(_unravel(corner, self.layout.each("buffer")), self.layout.patch)

    def inject(self, buffer: Raw, amounts: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def add(patch: Raw) -> None:
            self._move([(amounts.at[row, patch], self.added)])
            self.buffers[buffer, *self._patch(corners[patch])] += self.added[...]

        _loop(start, stop, add)

    def probe(self, buffer: Raw, readings: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        def copy(patch: Raw) -> Any:
            return self._copy(self.buffers.at[buffer, *self._patch(corners[patch])], readings.at[row, patch])

        _loop(start, stop, lambda patch: copy(patch).start())
        _loop(start, stop, lambda patch: copy(patch).wait())


class _GpuWindow(_Window):
    """All arrays are flat, and every value has one element for each thread, so none changes hands.

    Each method ends with a barrier. Within one, no thread reads a cell that another writes.
    """

    def __init__(self, scratch: Any, block: Raw, barrier: Callable[[], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        layout = self.layout
        self.scratch, self.block, self.barrier = scratch, block, barrier
        self.threads = math.prod(layout.chunk) // layout.rows
        self.thread = lax.iota(np.int32, self.threads)
        first, *rest = _unravel(self.thread, (layout.chunk[0] // layout.rows, *layout.chunk[1:]))
        self.cell = [first * layout.rows, *rest]
        self.near, self.far = _strides(layout.each("buffer")), _strides(layout.each("padded"))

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
        self.barrier()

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
                    _triton().store(
                        state.at[cells(row)], value, mask=functools.reduce(jnp.logical_and, inside)
                    )

        self.each_chunk(chunk)
        self.barrier()

    def _each_thread(self, start: Any, stop: Any, body: Callable[[Raw, Raw], None]) -> None:
        """Give `body` an item for each thread. Threads beyond the end repeat the last, and are told so."""

        def trip(index: Raw) -> None:
            items = start + index * self.threads + self.thread
            body(jnp.minimum(items, stop - 1), items < stop)

        _loop(0, (stop - start + self.threads - 1) // self.threads, trip)
        self.barrier()

    def fill(self, wall: Any, buffers: Sequence[Raw]) -> None:
        face = [1 if axis == wall.axis else size for axis, size in enumerate(self.layout.each("buffer"))]

        def lines(items: Raw, _: Raw) -> None:
            cells, stride = _dot(_unravel(items, face), self.near), self.near[wall.axis]
            for field, line, source, scale, offset in wall.ghosts:
                first = self._start(buffers[field]) + cells
                read = functools.partial(self.scratch.__getitem__, first + source * stride)
                self.scratch[first + line * stride] = _ghost(
                    read, scale, offset, items.shape, self.code.dtype
                )

        self._each_thread(0, math.prod(face), lines)

    def sweep(self, compute: Compute, buffers: Sequence[Raw], targets: Sequence[Raw]) -> None:
        def chunk(corner: list[Raw]) -> None:
            @functools.cache
            def array(name: str, index: int) -> tuple[Any, Callable[..., Raw]]:
                if name == "field":
                    return self.scratch, self._cells(self._start(buffers[index]), corner, self.near)
                thin = self.code.grids[index].thin
                shape = np.where(thin, 1, self.layout.each("padded")).tolist()
                strides = np.where(thin, 0, _strides(shape)).tolist()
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
        self.barrier()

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


def _triton() -> Any:
    return importlib.import_module("jax.experimental.pallas.triton")


def call(
    *operands: Raw, code: Any, layout: Any, walls: Any, language: str, interpret: Any
) -> tuple[Raw, ...]:
    """The states, each (2, *padded), with their other side advanced, and then the probes' patches."""
    arrays, windows = _Arrays.of(operands, code), layout.total("windows")
    shapes = [state.shape for state in arrays.states]
    shapes += [
        (layout.depth, len(corners), *layout.patch) for corners in arrays.patches[2 * code.sources + 1 :: 2]
    ]

    def body(*refs: Any) -> None:
        results, scratch = refs[len(operands) :][: len(shapes)], refs[len(operands) + len(shapes) :]
        own = _Arrays.of([*refs[: len(operands)], *results[code.fields :]], code)
        own = own._replace(states=results[: code.fields])
        block = jnp.int32(pl.program_id(0))
        if language == "mosaic":
            _TpuWindow(scratch, own, code, layout, block).run(walls)
            return

        def window(turn: Raw) -> None:
            number = turn * blocks + block
            barrier = (lambda: None) if interpret else _triton().debug_barrier
            pl.when(number < windows)(
                lambda: _GpuWindow(scratch[0], block, barrier, own, code, layout, number).run(walls)
            )

        _loop(0, -(-windows // blocks), window)

    options: dict[str, Any]
    if language == "mosaic":
        tpu, far, blocks, results = pallas.tpu(), pl.BlockSpec(memory_space=pl.ANY), windows, shapes
        # Along an axis on which a grid does not vary, it has just what a chunk reads.
        least = (*layout.chunk[:-1], _LANES)
        spread = [np.where(grid.thin, least, layout.each("padded")).tolist() for grid in code.grids]
        arrays = arrays._replace(grids=list(map(jnp.broadcast_to, arrays.grids, spread)))
        small = [arrays.control, *arrays.tables, *arrays.patches]
        options = {
            "in_specs": [
                pallas.scalars(one, language) if any(one is x for x in small) else far
                for one in arrays.flat()
            ],
            "out_specs": [far] * len(shapes),
            "scratch_shapes": [
                tpu.VMEM((code.buffers, *layout.each("buffer")), code.dtype),
                *(
                    tpu.VMEM(tuple(np.where(x.thin, least, layout.each("buffer")).tolist()), x.dtype)
                    for x in code.grids
                ),
                tpu.VMEM(layout.patch, code.dtype),
                tpu.SemaphoreType.DMA,
            ],
        }
    else:
        # One block for each processor. With more, their buffers would push each other out of the cache.
        blocks = min(windows, 2 if interpret else getattr(jax.devices()[0], "core_count", _PROCESSORS))
        results = [
            (math.prod(shape),) for shape in (*shapes, [blocks * code.buffers * layout.total("buffer") + 1])
        ]
        options = {"warps": math.prod(layout.chunk) // layout.rows // 32}
    # Primitives are traced with `jit` disabled, under which JAX would unroll every loop of a fixed length.
    with enable_x64(language != "mosaic"), jax.disable_jit(False):
        outputs = pallas.kernel_call(
            body,
            [jax.ShapeDtypeStruct(shape, code.dtype) for shape in results],
            language=language,
            interpret=interpret,
            grid=(blocks,),
            input_output_aliases={1 + field: field for field in range(code.fields)},
            name="stencil",
            **options,
        )(*(one if language == "mosaic" else one.reshape(-1) for one in arrays.flat()))
        return tuple(output.reshape(shape) for output, shape in zip(outputs, shapes, strict=False))
