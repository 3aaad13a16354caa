"""The program round a fused kernel: padding the arrays, and a launch for each pass over the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.edges import Edge, Edges
from tpuapps.physics.grid.ghosts import even_widths, ghost_tables, pad
from tpuapps.physics.stepping.evolution import Step
from tpuapps.physics.stepping.fused.code import Code, Grid, with_rows
from tpuapps.physics.stepping.fused.layout import Layout, Patches, patches_of, walls_of
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.shifts import SIGNAL_ROWS, reader
from tpuapps.runtime import bucket
from tpuapps.runtime.fused import launch

RING = (Edge("wrap"), Edge("wrap"))


class Emitter(NamedTuple):
    """A source. Each of the `places` in its patches gets a column of `samples`, times a weight."""

    patches: Patches
    places: Any
    columns: Any
    weights: Any
    samples: Any

    @classmethod
    def of(cls, points: Points, samples: np.ndarray, layout: Layout) -> Emitter:
        cells = points.cells.reshape(-1, points.cells.shape[-1])
        patches, rows, places = patches_of(cells, layout, with_halo=True)
        samples = samples if samples.size else np.zeros((len(samples), 1), samples.dtype)
        columns = (rows // max(points.cells.shape[1], 1) % samples.shape[1]).astype(np.int32)
        room = 0, bucket(len(rows), 16) - len(rows)
        parts = (np.pad(part, room) for part in (columns, points.weights.reshape(-1)[rows]))
        return cls(patches, np.pad(places, room, constant_values=-1), *parts, samples)  # type: ignore[call-arg]

    def amounts(self, first: Array, layout: Layout) -> Array:
        """What the pass from that step on adds, as (steps, patches, *patch)."""
        samples = core.dynamic_slice_axis(self.samples, first, layout.depth).T
        shape = len(self.patches.corners), *layout.patch
        added = core.gather(samples, self.columns) * self.weights[:, None]
        dense = core.scatter(
            core.zeros((math.prod(shape), layout.depth), added.dtype), self.places, added, "add"
        )
        return dense.T.reshape(layout.depth, *shape)


class Receiver(NamedTuple):
    """A probe. `places` in its patches and `weights` are (points, k), and -1 is no place."""

    patches: Patches
    places: Any
    weights: Any

    @classmethod
    def of(cls, points: Points, layout: Layout) -> Receiver:
        cells = points.cells.reshape(-1, points.cells.shape[-1])
        patches, rows, found = patches_of(cells, layout, with_halo=False)
        places = np.full(len(cells), -1, np.int32)
        places[rows] = found
        return cls(patches, places.reshape(points.cells.shape[:2]), points.weights)

    def readings(self, patches: Array) -> Array:
        values = core.gather(patches.reshape(len(patches), -1), self.places, 1)
        return core.sum(core.where(self.places < 0, 0, values) * self.weights, axis=2)


def _placed(
    values: Array, edges: Edges, widths: Sequence[int], thin: Sequence[bool], layout: Layout
) -> Array:
    """An array with so many ghosts, and then padded for the windows."""
    sides = even_widths([0 if is_thin else width for width, is_thin in zip(widths, thin, strict=True)])
    if any(map(any, sides)):
        values = pad(values, ghost_tables(edges, values.shape, sides, values.dtype), sides)
    room = [
        (0, 0) if is_thin else (axis.start - low, axis.padded - axis.start - axis.size - high)
        for axis, (low, high), is_thin in zip(layout.axes, sides, thin, strict=True)
    ]
    return core.pad_constant(values, room)


def _grids(
    arrays: Sequence[Array], numbers: Any, step: Step, code: Code, layout: Layout, edges: Sequence[Edges]
) -> list[Array]:
    def own(array: int, offset: Sequence[int]) -> Array | None:
        return None if array < step.fields or any(offset) else arrays[array]

    shape = layout.each("size")
    values = [program.evaluate(reader(own, numbers), shape) for program in step.stages]

    def placed(grid: Grid) -> Array:
        value, sides, widths = (
            values[grid.place[0]][grid.place[1]],
            (RING,) * len(shape),
            layout.each("wrapped"),
        )
        if grid.coefficient is not None:
            value, sides = core.broadcast_to(arrays[grid.coefficient], shape), edges[grid.coefficient]
            radii = [with_rows(one.radius(grid.coefficient, arrays[0].ndim), 0) for one in step.stages]
            widths = tuple((np.max(radii, axis=0) + widths).tolist())
        value = core.astype(value, grid.dtype).reshape(with_rows(value.shape, 1))
        return _placed(value, sides, widths, grid.thin, layout)

    return list(map(placed, code.grids))


def _tables(numbers: Any, series: Sequence[Array], step: Step, code: Code, rows: int) -> list[Array]:
    """The scalars, with a row for each step."""
    values = [program.evaluate(reader(lambda **_: None, numbers, series), ()) for program in step.stages]
    return [
        core.stack(
            [core.broadcast_to(core.astype(values[stage][at], dtype), (rows,)) for stage, at in places], 1
        )
        for dtype, places in code.tables
    ]


def _round_the_rings(state: Array, side: Array, layout: Layout) -> Array:
    for number, axis in enumerate(layout.axes, 1):
        shape = (1, *state.shape[1:number], axis.wrapped, *state.shape[number + 1 :])
        for source, target in ((axis.margin + axis.size, axis.margin), (axis.start, axis.start + axis.size)):
            if axis.wrapped:
                before, after = [side, *[0] * (number - 1)], [0] * (len(shape) - number - 1)
                strip = core.dynamic_slice(state, [*before, source, *after], shape)
                state = core.dynamic_update_slice(state, strip, [*before, target, *after])
    return state


def fused_steps(
    count: Array,
    sources: Sequence[Emitter],
    probes: Sequence[Receiver],
    series: Sequence[Array],
    numbers: Any,
    *arrays: Array,
    step: Step,
    code: Code,
    layout: Layout,
    edges: tuple[Edges, ...],
) -> Any:
    """What `Shift.kernel` gives. Samples and series have `SIGNAL_ROWS` and a pass's rows."""
    depth, shape = layout.depth, layout.each("size")
    grids = _grids(arrays, numbers, step, code, layout, edges)
    tables = _tables(numbers, series, step, code, depth + SIGNAL_ROWS * bool(series))
    walls = tuple(walls_of(stage, layout, edges[: step.fields]) for stage in code.stages)
    points = sum(len(probe.places) for probe in probes)

    def one_pass(index: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        states, traces = loop
        first, side = index * depth, index % 2
        steps = core.minimum(count - first, depth)
        results = launch(
            "stencil",
            core.astype(core.stack([side, steps]), np.int32),
            *(_round_the_rings(state, side, layout) for state in states),
            *grids,
            *(core.dynamic_slice_axis(table, first, depth).reshape(-1) for table in tables),
            *(source.amounts(first, layout) for source in sources),
            *(part for source in sources for part in source.patches),
            *(part for probe in probes for part in probe.patches),
            code=code,
            layout=layout,
            walls=walls,
        )
        if points:
            found = [one.readings(part) for one, part in zip(probes, results[step.fields :], strict=True)]
            taken = core.where(np.arange(depth, dtype=np.int32)[:, None] < steps, core.concat(found, 1), 0)
            traces = core.dynamic_update_axis(traces, taken, first)
        return tuple(results[: step.fields]), traces

    # A pass reads one side of a field's array and writes the other, so that the loop copies nothing.
    room = [(0, 1), *((axis.start, axis.padded - axis.start - axis.size) for axis in layout.axes)]
    states = tuple(core.pad_constant(field.reshape(1, *shape), room) for field in arrays[: step.fields])
    traces = core.zeros((SIGNAL_ROWS + depth, points), code.dtype) if probes else None
    passes = count // depth + core.astype(count % depth > 0, np.int32)
    states, traces = core.fori_loop(0, passes, one_pass, (states, traces))
    corner = [passes % 2, *layout.each("start")]
    fields = (core.dynamic_slice(state, corner, (1, *shape)).reshape(arrays[0].shape) for state in states)
    return tuple(fields), traces
