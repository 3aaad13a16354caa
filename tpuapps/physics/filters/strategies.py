"""The operation behind the filters, and its strategies, which run window by window."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps.core import Array
from tpuapps.ops.operands import stays_on_device
from tpuapps.physics.filters.kernel import GROUP, MOST_UNROLLED, Layout, filter_window, total_widths
from tpuapps.physics.filters.problem import Filter, Pass
from tpuapps.physics.grid.checks import MaxNorm
from tpuapps.physics.grid.correlation import (
    CPU_WINDOW_BYTES,
    correlation_work,
    ndimage_work,
    refuse_int8,
    shift_work,
)
from tpuapps.physics.grid.edges import parse_mode
from tpuapps.physics.grid.ghosts import along, ghost_tables
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    Work,
    assemble,
)
from tpuapps.runtime.ranges import OutOfRangeError
from tpuapps.runtime.tiling.windows import assemble_windows, bucket_shape, cut, held_bytes


def _refill(one: Pass, shape: tuple[int, ...], padded_shape: tuple[int, ...], work: np.dtype) -> Any:
    """Where a line's constant ghosts lie, and their value: earlier passes have filtered them too."""
    axis = int(np.argmax(one.weights.shape))
    low, high = one.widths[axis]
    if one.edges[axis][0].mode != "constant" or not low + high:
        return None
    cells = along(np.arange(-low, padded_shape[axis] + high), axis, len(shape))
    return (cells < 0) | (cells >= shape[axis]), work.type(one.edges[axis][0].value)


def _example() -> Filter:
    from scipy import ndimage

    field, weights = (np.random.default_rng(0).random(shape, np.float32) for shape in ((12, 10), (3, 3)))
    one = Pass(weights.astype(float), (1, 1), parse_mode("reflect", 0.0, 2, ""))
    reference = functools.partial(ndimage.correlate, weights=weights)
    return Filter(
        field, (one,), False, field.dtype, MaxNorm([field], False), reference, is_forced_strategy=True
    )


FILTER: Operation[Filter, Any] = Operation("physics.filter", example=_example)


@FILTER.register
class Shift(Strategy[Filter, Any]):
    """Sums of slices of the padded field."""

    name = "shift"
    kernel = staticmethod(filter_window)
    has_tails = True
    working_arrays = 4

    def work(self, problem: Filter, target: Target) -> Work:
        refuse_int8(problem.precision)
        return _shift_work(problem) + _setup_work(problem)

    def split(self, problem: Filter, budget: Budget) -> Sequence[Piece]:
        work = problem.work_dtype(self.name)
        is_truncated = problem.dtype.kind in "biu" and math.isinf(problem.exact_bound)
        if is_truncated and not budget.target.has_native_64_bit:
            raise OutOfRangeError(f"float64 on {budget.target.name} is too short to truncate as SciPy does")
        widths = total_widths([one.widths for one in problem.passes])
        halo = list(map(max, widths))
        edges = tuple(
            max(problem.passes, key=lambda one: sum(one.widths[axis])).edges[axis]
            for axis in range(len(halo))
        )
        periodic = [low.mode == "wrap" for low, _ in edges]
        point_bytes = self.working_arrays * work.itemsize
        is_resident = isinstance(problem.field, Array)
        in_cache = budget.target.prefers_cached_blocks and not is_resident
        points = min(
            CPU_WINDOW_BYTES / work.itemsize if in_cache else math.inf,
            2 * budget.timely(math.prod(problem.shape)),
        )
        windows = cut(problem.shape, halo, periodic, point_bytes, budget, points)
        shape = windows[0].shape if is_resident else bucket_shape(windows[0].shape, halo, point_bytes, budget)
        layouts, numbers = [], []
        for index, one in enumerate(problem.passes):
            layout, values = self._encode(problem, one)
            layouts.append(layout)
            numbers.append((*values, _refill(one, windows[0].shape, shape, work) if index else None))
        ghosts = ghost_tables(edges, windows[0].shape, widths, work)
        off_centre = np.argwhere(problem.passes[0].weights) != problem.passes[0].centre
        has_corners = bool((off_centre.sum(axis=1) > 1).any()) or (len(layouts) > 1 and not problem.adds)
        precision = problem.precision if problem.dtype.kind in "fc" else "highest"
        options = {"layouts": tuple(layouts), "adds": problem.adds, "dtype": problem.dtype, "work": work}
        options |= {"method": self.name, "precision": precision, "has_corners": has_corners}
        exact = {**options, "precision": "highest"} if precision == "int8" else None
        limits = problem.kept_range() if self.name == "spectral" else None
        nbytes = held_bytes(shape, halo, point_bytes)
        return [
            Piece(
                [window.tile(problem.field, problem.field.dtype, shape), ghosts, numbers, limits],
                options,
                nbytes,
                window,
                exact_options=exact,
            )
            for window in windows
        ]

    def _encode(self, problem: Filter, one: Pass) -> tuple[Layout, tuple[Any, ...]]:
        work = problem.work_dtype(self.name)
        terms, sign = one.terms if self.name == "shift" else ((), 1)
        weights = one.weights if one.traced is None else one.traced
        if self.name == "shift":
            places = [np.ravel_multi_index(term[0], weights.shape) for term in terms]
            weights = weights.reshape(-1)[np.array(places, np.intp)]
        unrolled = len(terms) if len(terms) <= MOST_UNROLLED else (len(terms) - 1) % GROUP + 1
        looped = np.array(terms[unrolled:], np.int32) if unrolled < len(terms) else None
        is_exact = math.isfinite(problem.exact_bound)
        real = np.finfo(work).dtype.type
        numbers = (
            weights.astype(work if weights.dtype.kind == "c" else real),
            looped,
            real(0) if problem.dtype.kind in "biu" and not is_exact else None,
            real(one.divisor) if one.divisor > 1 else None,
            real(one.scale) if is_exact else None,
        )
        return Layout(one.widths, terms[:unrolled], sign), numbers

    def combine(self, problem: Filter, outputs: Outputs) -> Any:
        return assemble_windows(
            problem.shape, outputs, out=problem.out, on_device=stays_on_device(problem.field)
        )

    def loop_steps(self, problem: Filter) -> float:
        return sum(1 + len(one.terms[0]) / 8 for one in problem.passes)


def _shift_work(problem: Filter) -> Work:
    dtype, points = problem.work_dtype("shift"), math.prod(problem.shape)
    taps = [sum(map(len, one.terms[0])) for one in problem.passes]
    return sum((shift_work(points, 2 * count, 4, dtype) for count in taps), Work())


def _setup_work(problem: Filter) -> Work:
    """Encoding each pass and its ghost cells, and moving the field."""
    nbytes = math.prod(problem.shape) * problem.dtype.itemsize
    return Work(host_calls=20 * len(problem.passes), transferred=2 * nbytes)


@FILTER.register
class Conv(Shift):
    """One convolution of the grid folded into channels."""

    name = "conv"
    working_arrays = 8

    def work(self, problem: Filter, target: Target) -> Work:
        work = problem.work_dtype(self.name)
        if work.kind == "c" or len(problem.shape) > 3:
            raise UnsupportedError("it takes real grids of up to 3 dimensions")
        if problem.dtype.kind in "biu" and math.isinf(problem.exact_bound):
            raise UnsupportedError("another order of summing would change what is truncated to an integer")
        if self.name == "spectral":
            refuse_int8(problem.precision)
        footprints = [one.weights.shape for one in problem.passes]
        passes = sum(
            (correlation_work(problem.shape, taps, self.name, work, target) for taps in footprints), Work()
        )
        must_run = problem.is_forced_strategy or problem.precision == "int8"
        if not must_run and target.seconds(passes) > target.seconds(_shift_work(problem)):
            raise UnsupportedError("slower than shift here")  # which spares the scan below
        problem.max_norm.require_finite(work, target)
        if self.name == "spectral" and not problem.is_forced_strategy and problem.dtype.kind == "f":
            problem.max_norm.require_above_noise(0, work)
        return passes + _setup_work(problem)

    def loop_steps(self, problem: Filter) -> float:
        return 3 * len(problem.passes)


@FILTER.register
class Matmul(Conv):
    """Products with banded matrices."""

    name = "matmul"


@FILTER.register
class Spectral(Conv):
    """A product of Fourier transforms, whose cost does not grow with the weights."""

    name = "spectral"


@FILTER.register
class Host(HostStrategy[Filter, Any]):
    def work(self, problem: Filter, target: Target) -> Work:
        refuse_int8(problem.precision)
        if not isinstance(problem.field, (np.ndarray, Array)):
            raise UnsupportedError("SciPy would load the whole stored array")
        # A uniform filter keeps a running sum, whatever its width. What that once held leaves its rounding.
        if any(one.divisor > 1 for one in problem.passes) and not problem.is_forced_strategy:
            if problem.field.dtype.kind in "fc":
                problem.max_norm.require_finite(np.dtype(float), target)
            if problem.field.dtype.kind == "f":
                problem.max_norm.require_above_noise(0, np.dtype(float))
        taps = (2 if one.divisor > 1 else len(one.terms[0]) for one in problem.passes)
        return sum((ndimage_work(math.prod(problem.shape), count) for count in taps), Work())

    def run(self, problem: Filter) -> Any:
        result = problem.reference(np.asarray(problem.field), output=problem.dtype)
        return assemble(problem.shape, [((slice(None),) * result.ndim, result)], out=problem.out)
