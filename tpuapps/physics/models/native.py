"""Numba kernels for two-dimensional diffusion and acoustic waves on a CPU.

Importing this module imports Numba, so it is imported only when the ``native`` strategy runs. The kernels
release the GIL and the caller spreads bands of rows over threads: Numba's own thread pools are not all safe
under ``fork`` or under calls from several threads.
"""

from __future__ import annotations

import os
import platform
from typing import Any

import numpy as np

from tpuapps.runtime import native
from tpuapps.runtime.native import cgutils, data_pointer, ir, numba

# Fused multiply-adds only: reordering sums would change how NaN and infinity spread.
kernel = native.kernel(fastmath={"contract"}, error_model="numpy")
inlined = numba.njit(inline="always", fastmath={"contract"}, error_model="numpy")

FLUSH_SUBNORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits of x86's MXCSR register
WAVE_RADIUS = 4  # lower orders have zeros for their outer weights


@numba.extending.intrinsic
def _swap_float_mode(typing_context: Any, mode: Any, merge: Any) -> Any:
    """Set this thread's MXCSR to ``mode | (old & merge)`` and return the old value; nothing off x86.

    The leading edge of a wave or of a warm spot is a band of subnormal numbers, on which x86 is very slow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return word(0)
        slot = cgutils.alloca_once(builder, word)
        pointer = builder.bitcast(slot, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type])
        declare = cgutils.get_or_insert_function
        builder.call(declare(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [pointer])
        old = builder.load(slot)
        builder.store(builder.or_(arguments[0], builder.and_(old, arguments[1])), slot)
        builder.call(declare(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [pointer])
        return old

    return numba.int32(numba.int32, numba.int32), generate


@numba.extending.intrinsic
def _add_atomically(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to ``counters[index]``, an int64 that other threads use too, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = data_pointer(context, builder, signature.args[0], arguments[0])
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), arguments[2], "seq_cst")

    return numba.int64(counters, numba.int64, numba.int64), generate


@numba.extending.intrinsic
def _yield_core(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if os.name == "posix":
            function_type = ir.FunctionType(ir.IntType(32), [])
            builder.call(cgutils.get_or_insert_function(builder.module, function_type, "sched_yield"), [])
        return context.get_dummy_value()

    return numba.void(), generate


@kernel
def _barrier(signals: Any, rows: int, total: int) -> bool:
    """Report so many more ``rows`` done, and wait until ``total`` are. False if the run was called off."""
    _add_atomically(signals, 0, rows)
    while _add_atomically(signals, 0, 0) < total:
        if _add_atomically(signals, 1, 0):
            return False
        _yield_core()
    return True


@inlined
def _harmonic_mean(first: Any, second: Any) -> Any:
    total = first + second
    return (first + first) * (second / total) if total > 0 else total


@kernel
def face_rates(
    diffusivity: Any, outside: Any, periodic: Any, factors: Any, vertical: Any, horizontal: Any
) -> None:
    """Fill the rate of exchange through each face; ``vertical[i, j]`` is between rows ``i - 1`` and ``i``.

    ``outside[axis, side]`` is the diffusivity beyond an edge, or negative where the edge cell's applies.
    """
    rows, columns = diffusivity.shape
    for i in range(rows + 1):
        above = diffusivity[(i - 1) % rows if periodic[0] else max(i - 1, 0)]
        below = diffusivity[i % rows if periodic[0] else min(i, rows - 1)]
        beyond = outside[0, 0] if i == 0 else outside[0, 1]
        if (i == 0 or i == rows) and beyond >= 0:
            for j in range(columns):
                vertical[i, j] = factors[0] * _harmonic_mean(below[j], beyond)
        else:
            for j in range(columns):
                vertical[i, j] = factors[0] * _harmonic_mean(above[j], below[j])
    for i in range(rows):
        row = diffusivity[i]
        for j in range(columns - 1):
            horizontal[i, j + 1] = factors[1] * _harmonic_mean(row[j], row[j + 1])
        for side in range(2):
            edge = row[side * (columns - 1)]
            beyond = row[(1 - side) * (columns - 1)] if periodic[1] else outside[1, side]
            horizontal[i, side * columns] = factors[1] * _harmonic_mean(edge, beyond if beyond >= 0 else edge)


@kernel
def _diffuse_row(
    above: Any, row: Any, below: Any, up: Any, down: Any, across: Any, source: Any, out: Any
) -> None:
    """One step of one row. ``above``, ``row`` and ``below`` have a ghost cell at each end."""
    for j in range(out.size):
        centre = row[j + 1]
        change = up[j] * (above[j + 1] - centre) + down[j] * (below[j + 1] - centre)
        change += across[j] * (row[j] - centre) + across[j + 1] * (row[j + 2] - centre)
        out[j] = centre + (change + source[j])


@kernel
def diffuse_band(
    field: Any,
    out: Any,
    vertical: Any,
    horizontal: Any,
    source: Any,
    periodic: Any,
    steps: int,
    start: int,
    stop: int,
) -> None:
    """Write rows ``start:stop`` of ``field`` after ``steps`` steps to ``out``.

    The steps advance down the band together, each one row behind the last, so only three rows of each are
    alive and all stay in the cache. Cells beyond an edge that is not periodic are zero. ``source`` may be a
    single row that stands for all.
    """
    mode = _swap_float_mode(FLUSH_SUBNORMALS, -1)
    rows, columns = field.shape
    ring = np.zeros((steps, 3, columns + 2), field.dtype)
    for front in range(start - steps, stop + steps):
        for step in range(steps + 1):
            position = front - step
            if position < start - steps + step:
                break
            inside = periodic[0] or 0 <= position < rows
            i = position % rows
            target = out[i] if step == steps else ring[step, position % 3, 1:-1]
            if not inside:
                target[:] = 0
            elif step == 0:
                loaded = field[i]
                for j in range(columns):
                    target[j] = loaded[j]
            else:
                earlier = ring[step - 1]
                _diffuse_row(
                    earlier[(position - 1) % 3],
                    earlier[position % 3],
                    earlier[(position + 1) % 3],
                    vertical[i],
                    vertical[i + 1],
                    horizontal[i],
                    source[i % source.shape[0]],
                    target,
                )
            if periodic[1] and step < steps:
                ring[step, position % 3, 0] = target[columns - 1]
                ring[step, position % 3, columns + 1] = target[0]
    _swap_float_mode(mode, 0)


@kernel
def _wave_row(
    field: Any, i: int, older: Any, vdt2: Any, damping: Any, weights: Any, down_drift: Any, side_drift: Any
) -> None:
    """Overwrite ``older``, row ``i`` one step back, with that row one step on."""
    down_1, down_2, down_3, down_4 = weights[0, 0], weights[0, 1], weights[0, 2], weights[0, 3]
    side_1, side_2, side_3, side_4 = weights[1, 0], weights[1, 1], weights[1, 2], weights[1, 3]
    row = field[i + 4]
    above_1, above_2, above_3, above_4 = field[i + 3], field[i + 2], field[i + 1], field[i]
    below_1, below_2, below_3, below_4 = field[i + 5], field[i + 6], field[i + 7], field[i + 8]
    for j in range(older.size):
        k = j + 4
        twice = row[k] + row[k]
        down = down_1 * (above_1[k] + below_1[k] - twice) + down_2 * (above_2[k] + below_2[k] - twice)
        down += down_3 * (above_3[k] + below_3[k] - twice) + down_4 * (above_4[k] + below_4[k] - twice)
        side = side_1 * (row[j + 3] + row[j + 5] - twice) + side_2 * (row[j + 2] + row[j + 6] - twice)
        side += side_3 * (row[j + 1] + row[j + 7] - twice) + side_4 * (row[j] + row[j + 8] - twice)
        down += down_drift * (below_1[k] - above_1[k])
        side += side_drift[j] * (row[j + 5] - row[j + 3])
        change = row[k] - older[j]
        older[j] += damping[j] * (change + change + vdt2[j] * (down + side))


@kernel
def _fill_ghosts(field: Any, indices: Any, scales: Any, offsets: Any) -> None:
    """Set each ghost line, ``[axis, line]`` with the low side first, from the inner line that it follows."""
    rows = field.shape[0] - 2 * WAVE_RADIUS
    columns = field.shape[1] - 2 * WAVE_RADIUS
    for line in range(2 * WAVE_RADIUS):
        beyond = line >= WAVE_RADIUS
        # A line of zeros was zero from the start.
        if scales[0, line] != 0 or offsets[0, line] != 0:
            for j in range(WAVE_RADIUS, columns + WAVE_RADIUS):
                inner = field[indices[0, line] + WAVE_RADIUS, j]
                field[line + beyond * rows, j] = scales[0, line] * inner + offsets[0, line]
        if scales[1, line] != 0 or offsets[1, line] != 0:
            for i in range(WAVE_RADIUS, rows + WAVE_RADIUS):
                inner = field[i, indices[1, line] + WAVE_RADIUS]
                field[i, line + beyond * columns] = scales[1, line] * inner + offsets[1, line]


@kernel
def _inject_and_sample(
    field: Any, sources: Any, strengths: Any, samples: Any, receivers: Any, weights: Any, recorded: Any
) -> None:
    """Add one step's ``samples`` at the sources' corners of the flat field, and read it at the receivers'."""
    for point, corner in np.ndindex(sources.shape):
        field[sources[point, corner]] += strengths[point, corner] * samples[point]
    for point, corner in np.ndindex(receivers.shape):
        recorded[point] += weights[point, corner] * field[receivers[point, corner]]


@kernel
def wave_band(
    fields: Any,
    medium: Any,
    weights: Any,
    ghosts: Any,
    survey: Any,
    traces: Any,
    signals: Any,
    start: int,
    stop: int,
) -> None:
    """Take a step of rows ``start:stop`` for each row of ``traces``, in step with the other bands.

    ``fields`` holds the wave now and a step ago, with four ghost layers; they change places at every step.
    A step is too short to return to Python between steps, so the threads synchronise through ``signals``.
    """
    mode = _swap_float_mode(FLUSH_SUBNORMALS, -1)
    first_vdt2, later_vdt2, damping, down_drift, side_drift = medium
    sources, strengths, samples, receivers, shares = survey
    rows = len(damping)
    for step in range(len(traces)):
        field, older = fields[step % 2], fields[1 - step % 2]
        vdt2 = later_vdt2 if step else first_vdt2
        if start == 0:
            _fill_ghosts(field, ghosts[0], ghosts[1], ghosts[2])
        if not _barrier(signals, stop - start, (2 * step + 1) * rows):
            break
        for i in range(start, stop):
            row = older[i + WAVE_RADIUS, WAVE_RADIUS:-WAVE_RADIUS]
            _wave_row(field, i, row, vdt2[i], damping[i], weights, down_drift[i], side_drift)
        if not _barrier(signals, stop - start, (2 * step + 2) * rows):
            break
        if start == 0:
            _inject_and_sample(
                older.reshape(-1), sources, strengths, samples[step], receivers, shares, traces[step]
            )
    _swap_float_mode(mode, 0)
