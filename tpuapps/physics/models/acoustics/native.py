"""Numba kernels for the gradient of two-dimensional acoustic waves on a CPU.

Importing this module imports Numba, so it is imported only when such a gradient is taken. The kernels
release the GIL and the caller spreads bands of rows over threads: Numba's own thread pools are not all safe
under ``fork`` or under calls from several threads.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from tpuapps.physics.stepping.native.floats import FLUSH_SUBNORMALS, kernel, swap_float_mode
from tpuapps.runtime.native import cgutils, data_pointer, ir, numba

WAVE_RADIUS = 4  # lower orders have zeros for their outer weights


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


@kernel
def _wave_rows(
    field: Any, older: Any, medium: Any, start: int, stop: int, kept: Any, replayed: Any, gradient: Any
) -> None:
    """Overwrite some rows of ``older``, the wave a step back, with the wave a step on.

    ``kept`` gets the new values' derivative by the logarithm of the speed, and ``gradient`` gains the
    product of such a record, ``replayed``, with the wave. Each may be None, and then costs nothing.
    """
    vdt2, damping, weights, down_drifts, side_drifts = medium
    down_1, down_2, down_3, down_4 = weights[0, 0], weights[0, 1], weights[0, 2], weights[0, 3]
    side_1, side_2, side_3, side_4 = weights[1, 0], weights[1, 1], weights[1, 2], weights[1, 3]
    # Unsigned indices need no test for counting from the end, and slices would each count references.
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    for row in range(np.uint64(start), np.uint64(stop)):
        i = row + four
        from_above, from_below = down_drifts[0, row], down_drifts[1, row]
        for column in range(np.uint64(vdt2.shape[1])):
            j = column + four
            centre = field[i, j]
            twice = centre + centre
            above, below, left, right = (
                field[i - one, j],
                field[i + one, j],
                field[i, j - one],
                field[i, j + one],
            )
            down = down_1 * (above + below - twice) + down_2 * (field[i - two, j] + field[i + two, j] - twice)
            down += down_3 * (field[i - three, j] + field[i + three, j] - twice)
            down += down_4 * (field[i - four, j] + field[i + four, j] - twice)
            side = side_1 * (left + right - twice) + side_2 * (field[i, j - two] + field[i, j + two] - twice)
            side += side_3 * (field[i, j - three] + field[i, j + three] - twice)
            side += side_4 * (field[i, j - four] + field[i, j + four] - twice)
            down += from_above * above + from_below * below
            side += side_drifts[0, column] * left + side_drifts[1, column] * right
            force, before, share = vdt2[row, column] * (down + side), older[i, j], damping[row, column]
            rate = centre - before
            change = share * (rate + rate + force)
            older[i, j] = before + change
            if kept is not None:
                kept[row, column] = share * (force + force + change) - change
            if gradient is not None:
                gradient[row, column] += centre * replayed[row, column]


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
    for point in range(sources.shape[0]):
        for corner in range(sources.shape[1]):
            if sources[point, corner] >= 0:
                field[sources[point, corner]] += strengths[point, corner] * samples[point]
    for point in range(receivers.shape[0]):
        for corner in range(receivers.shape[1]):
            if receivers[point, corner] >= 0:
                recorded[point] += weights[point, corner] * field[receivers[point, corner]]


@kernel
def wave_band(
    field: Any,
    older: Any,
    medium: Any,
    ghosts: Any,
    survey: Any,
    traces: Any,
    kept: Any,
    replayed: Any,
    gradient: Any,
    signals: Any,
    start: int,
    stop: int,
) -> None:
    """Take a step of rows ``start:stop`` for each row of ``traces``, in step with the other bands.

    ``field`` and ``older`` have four ghost layers, and change places at every step. ``kept`` has a grid for
    each step. With a ``gradient`` this is the adjoint: it reads ``replayed`` from the end, and injects and
    samples before a step. A step is too short to return to Python, so threads meet through ``signals``.
    """
    mode = swap_float_mode(FLUSH_SUBNORMALS, -1)
    sources, strengths, samples, receivers, shares = survey
    rows = len(medium[0])
    for step in range(len(traces)):
        if start == 0:
            if gradient is not None:
                _inject_and_sample(
                    field.reshape(-1), sources, strengths, samples[step], receivers, shares, traces[step]
                )
            _fill_ghosts(field, ghosts[0], ghosts[1], ghosts[2])
        if not _barrier(signals, stop - start, (2 * step + 1) * rows):
            break
        if kept is not None:
            _wave_rows(field, older, medium, start, stop, kept[step], None, None)
        if gradient is not None:
            _wave_rows(field, older, medium, start, stop, None, replayed[len(traces) - 1 - step], gradient)
        if kept is None:  # noqa: SIM102 (Numba drops only a plain test for None)
            if gradient is None:
                _wave_rows(field, older, medium, start, stop, None, None, None)
        if not _barrier(signals, stop - start, (2 * step + 2) * rows):
            break
        field, older = older, field
        if start == 0 and gradient is None:
            _inject_and_sample(
                field.reshape(-1), sources, strengths, samples[step], receivers, shares, traces[step]
            )
    swap_float_mode(mode, 0)
