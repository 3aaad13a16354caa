"""Numba kernels that take a region of the grid through many steps, a tile at a time.

A *level* is one stage of one step. From each level to the next a tile moves back by the stencil's reach, so
all that it reads has been computed, and no cell is computed twice (time skewing). Importing this loads Numba.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps.physics.stepping.native.floats import FLUSH_SUBNORMALS, kernel, swap_float_mode
from tpuapps.runtime.native import ir, numba

_u = np.uint64  # an index that Numba need not check for being negative


@numba.extending.intrinsic
def _call(typing_context: Any, address: Any, pointers: Any, box: Any) -> Any:
    """Run one of the loops of `compiler.Compiled`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = zip(arguments[1:], signature.args[1:], strict=True)
        words = [builder.extract_value(part, at) for part, kind in parts for at in range(len(kind))]
        function_type = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), words)
        return context.get_dummy_value()

    return numba.void(address, pointers, box), generate


@kernel
def run_loop(address: int, pointers: Any, box: Any) -> None:
    mode = swap_float_mode(FLUSH_SUBNORMALS, -1)
    _call(address, pointers, box)
    swap_float_mode(mode, 0)


@kernel
def push_ghosts(cells: Any, origin: int, box: Any, grid: Any, lines: Any, factors: Any, count: int) -> None:
    """Update the ghost cells that follow from a box of the buffer at ``origin``.

    The first ``count`` of ``lines`` are an axis, a ghost line and the inner line that it follows, by the
    scale and offset in ``factors``. The last axis comes first, since in a corner the first axis decides.
    """
    shape, margins, strides = grid
    top, bottom, north, south, west, east = box
    for line in range(count):
        axis, ghost, inner = lines[line, 0], lines[line, 1], lines[line, 2]
        if not box[2 * axis] <= inner < box[2 * axis + 1]:
            continue
        scale, offset, step = factors[line, 0], factors[line, 1], (ghost - inner) * strides[axis]
        if axis == 2:
            for plane in range(top, bottom):
                start = origin + plane * strides[0] + inner
                for row in range(north, south):
                    at = start + row * strides[1]
                    cells[_u(at + step)] = scale * cells[_u(at)] + offset if scale else offset
            west, east = -margins[2], shape[2] + margins[2]
            continue
        for other in range(top if axis else north, bottom if axis else south):
            start = origin + inner * strides[axis] + other * strides[1 - axis]
            for at in range(start + west, start + east):
                cells[_u(at + step)] = scale * cells[_u(at)] + offset if scale else offset
        if axis == 1:
            north, south = -margins[1], shape[1] + margins[1]


@numba.njit(inline="always")
def _holds(box: Any, points: Any, point: int) -> bool:
    plane, row, column = points[point, 0], points[point, 1], points[point, 2]
    return box[0] <= plane < box[1] and box[2] <= row < box[3] and box[4] <= column < box[5]


@numba.njit(inline="always")
def _span(region: Any, axis: int, tile: int, level: int) -> tuple[int, int]:
    low, low_slope, high, high_slope = region[axis, 0], region[axis, 1], region[axis, 2], region[axis, 3]
    start = low + tile * region[axis, 4] - level * region[axis, 5]
    return max(start, low + level * low_slope), min(start + region[axis, 4], high + level * high_slope)


@numba.njit(inline="always")
def _part(span: tuple[int, int], size: int, wraps: int) -> tuple[int, int]:
    """On a ring, a span may go on past the end: the part before the end, or the part after it."""
    return max(span[0] - wraps * size, 0), min(span[1] - wraps * size, size)


@kernel
def sweep(cells: Any, grid: Any, loops: Any, ghosts: Any, signals: Any, region: Any, levels: Any) -> None:
    """Take the ``levels``, a start and a stop, in a region.

    By axis, ``region`` has its start and how far that moves at each level, the same of its stop, a tile's
    size, how far tiles move back, and their number. `Run.advance` describes the other arguments.
    """
    mode = swap_float_mode(FLUSH_SUBNORMALS, -1)
    shape, _, strides = grid
    addresses, buffers, numbers, written = loops
    lines, factors, counts = ghosts
    series, points, firsts, weights, samples, readings = signals
    leading = int(shape[0] == 1)
    base, stages = np.int64(cells.ctypes.data), len(addresses)
    tables, row_bytes = np.int64(buffers.ctypes.data), buffers.strides[0]
    for tile in range(region[0, 6] * region[1, 6] * region[2, 6]):
        outer, column = divmod(tile, region[2, 6])
        plane, row = divmod(outer, region[1, 6])
        for level in range(levels[0], levels[1]):
            depth = level - levels[0]
            planes, rows = _span(region, 0, plane, depth), _span(region, 1, row, depth)
            columns = _span(region, 2, column, depth)
            if planes[0] >= planes[1] or rows[0] >= rows[1] or columns[0] >= columns[1]:
                continue
            step, stage = divmod(level, stages)
            turn = level % (len(buffers) - 1)
            before = tables + turn * row_bytes
            pointers = (
                before,
                before + row_bytes,
                np.int64(numbers.ctypes.data),
                np.int64(series.ctypes.data) + step * series.strides[0],
            )
            wraps = 4 * (planes[1] > shape[0]) + 2 * (rows[1] > shape[1]) + (columns[1] > shape[2])
            for part in range(wraps + 1):
                box = (
                    _part(planes, shape[0], part >> 2)
                    + _part(rows, shape[1], part >> 1 & 1)
                    + _part(columns, shape[2], part & 1)
                )
                if box[0] >= box[1] or box[2] >= box[3] or box[4] >= box[5]:
                    continue
                _call(addresses[stage], pointers, box)
                # The sources come before the probes in the same cell.
                for point in range(firsts[stage, box[2 * leading]], firsts[stage, box[2 * leading + 1]]):
                    if _holds(box, points, point):
                        at = (buffers[turn + 1, points[point, 3]] - base) // cells.itemsize
                        at += points[point, 0] * strides[0] + points[point, 1] * strides[1] + points[point, 2]
                        if points[point, 4]:
                            readings[step, points[point, 5]] = cells[at]
                        else:
                            cells[at] += weights[point] * samples[step, points[point, 5]]
                for field in range(written.shape[1]):
                    if written[stage, field] and counts[field]:
                        origin = (buffers[turn + 1, field] - base) // cells.itemsize
                        push_ghosts(cells, origin, box, grid, lines[field], factors[field], counts[field])
    swap_float_mode(mode, 0)
