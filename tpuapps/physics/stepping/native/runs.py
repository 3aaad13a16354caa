"""One run of a rule's machine code: its buffers, and the tables that `sweep.sweep` reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps.core import ceil_divide, round_up
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.evolution import Signals, Step
from tpuapps.physics.stepping.native import sweep
from tpuapps.physics.stepping.native.compiler import compiled
from tpuapps.physics.stepping.native.loops import Code, in_3d
from tpuapps.physics.stepping.native.tiles import LINE_BYTES, leading_axis, passes_of, thread_count
from tpuapps.runtime import fork_join, spans


def _staggered(count: int, lanes: int) -> int:
    """At least so many values, as an odd number of cache lines, so that rows fall in different cache sets."""
    return (ceil_divide(count, lanes) | 1) * lanes


class Run:
    """All arrays lie in one block of ``cells``, each with room for its ghost cells."""

    def __init__(self, code: Code, edges: Sequence[Edges], arrays: Sequence[np.ndarray], cores: int) -> None:
        self._code, self._edges, self._cores = code, edges, cores
        self._shape = shape = in_3d(arrays[0].shape, 1)
        self._lanes = lanes = LINE_BYTES // code.dtype.itemsize
        # A coefficient that is read only at the cell itself is not repeated along its axes of length 1.
        shapes = [
            in_3d(arrays[array].shape, 1) if array < len(arrays) and like is None else shape
            for array, like in enumerate(code.like)
        ]
        strides, self._origins, size = [], [], 0
        for own in shapes:
            margins = code.margins if own == shape else (0, 0, 0)
            row = _staggered(own[2] + 2 * margins[2], lanes) if own[2] == shape[2] else 1
            plane = _staggered((own[1] + 2 * margins[1]) * row, lanes)
            strides.append(tuple(s * (n == m) for s, n, m in zip((plane, row, 1), own, shape, strict=True)))
            start = size + margins[0] * plane + margins[1] * row + margins[2]
            self._origins.append(round_up(start, lanes))
            size += _staggered((own[0] + 2 * margins[0]) * plane + 7 * lanes, lanes)
        block = np.zeros(size + lanes, code.dtype)
        self._cells = block[-block.ctypes.data % LINE_BYTES // block.itemsize :]
        self._strides, self._grid = strides, (shape, code.margins, strides[0])
        self._compiled = compiled(code.stages + code.setup, tuple(strides), code.dtype, code.numbers)
        self._bands = self._in_bands(shape)
        fork_join(functools.partial(self._copy_in, arrays, shapes), self._bands)

    def _in_bands(self, shape: tuple[int, ...]) -> list[tuple[slice, ...]]:
        axis, threads = leading_axis(shape), thread_count(shape, self._code.margins, self._cores)
        whole = [slice(0, size) for size in shape]
        return [
            (*whole[:axis], band, *whole[axis + 1 :])
            for band in spans(shape[axis], ceil_divide(shape[axis], threads))
        ]

    def _view(self, array: int) -> np.ndarray:
        strides = [stride * self._cells.itemsize for stride in self._strides[array]]
        return np.lib.stride_tricks.as_strided(self._cells[self._origins[array] :], self._shape, strides)

    def _copy_in(self, arrays: Sequence[np.ndarray], shapes: Sequence[Any], band: tuple[slice, ...]) -> None:
        for array, values in enumerate(arrays):
            part = tuple(cut if size > 1 else slice(1) for cut, size in zip(band, shapes[array], strict=True))
            self._view(array)[part] = np.broadcast_to(values, shapes[array])[part]

    def _ghost_lines(self, like: int | None, is_first: bool) -> tuple[np.ndarray, np.ndarray, int]:
        """The last arguments of `sweep.push_ghosts`. Constant ghost cells need to be set only at first."""
        margins = self._code.margins
        lines, factors = np.zeros((2 * sum(margins), 3), np.int64), np.zeros((2 * sum(margins), 2))
        count = 0
        for axis, pair in reversed(list(enumerate(in_3d(() if like is None else self._edges[like], ())))):
            for side, edge in enumerate(pair):
                size, width = self._shape[axis], margins[axis]
                ghosts = range(size, size + width) if side else range(-width, 0)
                for ghost, inner, scale, offset in zip(ghosts, *edge.ghosts(size, width, side), strict=True):
                    if scale or is_first:
                        lines[count], factors[count] = (axis, ghost, inner), (scale, offset)
                        count += 1
        return lines, factors.astype(self._code.dtype), count

    def _prepare(self, addresses: np.ndarray, numbers: int) -> None:
        """Set the ghost cells, and work out the derived arrays."""
        code, whole = self._code, tuple(end for size in self._shape for end in (0, size))
        for origin, like in zip(self._origins, code.like, strict=True):
            sweep.push_ghosts(self._cells, origin, whole, self._grid, *self._ghost_lines(like, True))
        pointers = addresses.ctypes.data, addresses.ctypes.data, numbers, 0

        def derive(band: tuple[slice, ...]) -> None:
            for address, one in zip(self._compiled.addresses[len(code.stages) :], code.derived, strict=True):
                box: list[int] = []
                for cut, size, *more in zip(
                    band, self._shape, in_3d(one.before, 0), in_3d(one.after, 0), strict=True
                ):
                    box += cut.start or -more[0], cut.stop + more[1] * (cut.stop == size)
                sweep.run_loop(address, pointers, tuple(box))

        if code.derived:
            fork_join(derive, self._bands)

    def _turns(self, levels: int) -> np.ndarray:
        """Which buffer each array has before each level, until that repeats."""
        orders, turns = self._code.orders, [list(range(len(self._origins)))]
        while len(turns) == 1 or (len(turns) <= levels + 1 and turns[-1] != turns[0]):
            for order in orders:
                turns.append([turns[-1][array] for array in order])
        return np.array(turns)

    def _points(self, step: Step, signals: Signals) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cells of the sources and probes, where those of each stage and line start, and their weights.

        A row has a cell, a field, whether it is a probe's, and its column of the samples or readings.
        """
        stages, axis = len(step.stages), int(self._shape[0] == 1)
        stage_of = {place: stage for stage in range(stages) for place, _ in step.sources_after(stage)}
        rows, weights, columns = [np.zeros((0, 7), np.int64)], [np.zeros(0, self._code.dtype)], [0, 0]
        for is_probe, group in enumerate(((signals.sources, step.sources), (signals.probes, step.probes))):
            for place, (points, field) in enumerate(zip(*group, strict=True)):
                count, spread, ndim = points.cells.shape
                part = np.zeros((count * spread, 7), np.int64)
                part[:, 3 - ndim : 3] = points.cells.reshape(-1, ndim)
                part[:, 3:5], part[:, 6] = (field, is_probe), stages - 1 if is_probe else stage_of[place]
                part[:, 5] = columns[is_probe] + np.arange(len(part)) // (1 if is_probe else max(spread, 1))
                columns[is_probe] += len(part) if is_probe else count
                rows.append(part[part[:, 2] >= 0])
                weights.append(points.weights.reshape(-1)[part[:, 2] >= 0])
        table = np.concatenate(rows)
        lines = self._shape[axis] + 1
        keys = table[:, 6] * lines + table[:, axis]
        order = np.argsort(keys, kind="stable")
        firsts = np.searchsorted(keys[order], np.arange(stages * lines)).reshape(stages, lines)
        return table[order], firsts, np.concatenate(weights)[order]

    def advance(
        self, count: int, step: Step, signals: Signals, numbers: dict[str, np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """The fields after so many steps, and the probes' readings.

        The sweep gets the grid's shape, margins and strides; for the loops, their addresses, those of the
        buffers at each turn and of the numbers, and which fields each writes; each field's ghost lines; and
        the series, the points, the sources' samples and room for the readings.
        """
        code, cells, dtype = self._code, self._cells, self._code.dtype
        levels, fields = count * len(code.stages), range(step.fields)
        turns = self._turns(levels)
        buffers = cells.ctypes.data + cells.itemsize * np.array(self._origins, np.int64)[turns]
        tables = np.array([numbers[name].ctypes.data for name in code.numbers], np.int64)
        self._prepare(buffers, tables.ctypes.data)

        written = np.array([[field in dict(loop.writes) for field in fields] for loop in code.stages])
        # The tables go as an array, so that they outlive a thread that a second Ctrl-C has left running.
        loops = self._compiled.addresses[: len(code.stages)], buffers, tables, written
        lines = (self._ghost_lines(code.like[field], False) for field in fields)
        ghosts = tuple(map(np.array, zip(*lines, strict=True)))
        series = _side_by_side([rows[:, None] for rows in signals.rows[0]], dtype)
        pairs = zip(signals.rows[1], signals.sources, strict=True)
        samples = _side_by_side([np.broadcast_to(rows, (count, len(x.cells))) for rows, x in pairs], dtype)
        readings = np.zeros((count, sum(points.weights.size for points in signals.probes)), dtype)
        records = series, *self._points(step, signals), samples, readings

        periodic = in_3d(tuple(low.mode == "wrap" for low, _ in self._edges[0]), False)
        used = {array for loop in code.stages for array, _ in loop.program.taps} | set(turns[:, fields].flat)
        point_bytes = dtype.itemsize * sum(all(self._strides[array]) for array in used)
        cost = code.step_cost(self._shape) / len(code.stages)
        plan = passes_of(
            self._shape, code.margins, periodic, max(levels, 1), cost, point_bytes, self._lanes, self._cores
        )
        take = functools.partial(sweep.sweep, cells, self._grid, loops, ghosts, records)
        for part in spans(levels, plan.depth):
            for regions in plan.phases:
                fork_join(lambda region: take(region, (part.start, part.stop)), regions)  # noqa: B023

        results = [np.empty(self._shape, dtype) for _ in fields]

        def copy_out(band: tuple[slice, ...]) -> None:
            for result, buffer in zip(results, turns[levels % (len(turns) - 1)], strict=False):
                result[band] = self._view(buffer)[band]

        fork_join(copy_out, self._bands)
        return results, _weighed(readings, signals) if signals.probes else None


def _side_by_side(columns: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(np.hstack(columns), dtype) if columns else np.zeros((0, 0), dtype)


def _weighed(readings: np.ndarray, signals: Signals) -> np.ndarray:
    """The probes' points, from their cells."""
    ends = np.cumsum([points.weights.size for points in signals.probes])
    pairs = zip(np.split(readings, ends[:-1], axis=1), signals.probes, strict=True)
    return np.hstack(
        [np.einsum("npk,pk->np", x.reshape(len(x), *p.weights.shape), p.weights) for x, p in pairs]
    )
