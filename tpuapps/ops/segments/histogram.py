"""Histograms: a search for each value's bin, then a sum by segment."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.float_bits import as_values, flip_order, is_nan, to_bits, travels_as_bits
from tpuapps.ops.operands import (
    deliver,
    is_tracing,
    operand,
    stays_on_device,
    transferred,
    whole_number,
    working_dtype,
)
from tpuapps.ops.segments.problem import Segments
from tpuapps.ops.segments.sums import SEGMENT_SUM, segment_sum
from tpuapps.ops.tiling import Operand, pads, unfused_rows
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Work,
    current_target,
    explainable,
    spans,
)

_NAME = "ops.histogram"
# Up to this many edges, a TPU compares a value with all of them sooner than it gathers a few.
_MOST_COMPARED_EDGES = 2048
_CPU_PIECE_ROWS = 1 << 18


@dataclass(frozen=True)
class Binning:
    x: Any
    edges: Any
    weights: Any = None
    is_uniform: bool = False

    @property
    def dtype(self) -> np.dtype:
        """In which values meet edges."""
        return working_dtype(core.result_type(self.x.dtype, self.edges.dtype))

    @property
    def on_device(self) -> bool:
        return stays_on_device(self.x, self.edges, self.weights)


HISTOGRAM: Operation[Binning, Any] = Operation(
    _NAME, example=lambda: Binning(np.arange(300.0) % 17, np.linspace(1, 15, 8), None, True)
)


def _ordered(x: Array) -> Array:
    """float64 values or their bits as integers of the same order, with both zeros equal."""
    keys = flip_order(x)
    return core.where(keys == -1, 0, keys)


def _search(x: Array, edges: Array, is_uniform: bool) -> Array:
    """The last bin whose lower edge is at most x."""
    bins = len(edges) - 1
    if not current_target().has_fast_gather and bins <= _MOST_COMPARED_EDGES:
        return core.sum(x >= edges[1:-1, None], axis=0, dtype=np.int32)
    if is_uniform and x.dtype.kind == "f":
        guess = core.clip(((x - edges[0]) / (edges[-1] - edges[0]) * bins).astype(np.int32), 0, bins - 1)
        guess = core.where(x < core.gather(edges, guess), guess - 1, guess)
        return core.minimum(core.where(x >= core.gather(edges, guess + 1), guess + 1, guess), bins - 1)
    found = core.zeros(len(x), np.int32)
    for bit in reversed(range((bins - 1).bit_length())):
        trial = found + 2**bit
        found = core.where((trial < bins) & (x >= core.gather(edges, trial)), trial, found)
    return found


def _bin_ids(x: Array, edges: Array, dtype: np.dtype, is_uniform: bool) -> Array:
    if travels_as_bits(dtype, current_target()):
        is_number = ~is_nan(x)
        x, edges = _ordered(x), _ordered(edges)
    else:
        x, edges = (as_values(part, dtype).astype(dtype) for part in (x, edges))
        is_number = ~core.isnan(x)
    return core.where(is_number & (x >= edges[0]) & (x <= edges[-1]), _search(x, edges, is_uniform), -1)


@HISTOGRAM.register
class Scatter(Strategy[Binning, Any]):
    name = "scatter"
    uses_one_core = True

    @staticmethod
    def kernel(
        x: Array, weights: Any, edges: Array, rows: Array, *, dtype: np.dtype, is_uniform: bool, strategy: str
    ) -> Array:
        ids = core.where(core.iota(len(x)) < rows, _bin_ids(x, edges, dtype, is_uniform), -1)
        weights = None if weights is None else weights.astype(working_dtype(weights.dtype))
        return segment_sum((weights,), ids, len(edges) - 1, strategy=strategy)[0]

    def _sums(self, problem: Binning) -> tuple[Any, Segments]:
        """The strategy that adds up the bins, and a problem of the size that it gets."""
        ids = np.broadcast_to(np.int32(0), problem.x.shape)
        return SEGMENT_SUM.strategies[self.name], Segments((problem.weights,), ids, len(problem.edges) - 1)

    def work(self, problem: Binning, target: Target) -> Work:
        adder, sums = self._sums(problem)
        if not target.has_fast_gather and sums.count <= _MOST_COMPARED_EDGES:
            search = Work(elementwise=2 * sums.count)
        else:
            search = Work(gathered=1, elementwise=5) * (
                2 if problem.is_uniform else math.log2(len(problem.edges))
            )
        return sums.rows * search + adder.work(sums, target) + Work(transferred=transferred(problem.x) / 2)

    def split(self, problem: Binning, budget: Budget) -> Sequence[Piece]:
        adder, sums = self._sums(problem)
        compared = 0 if budget.target.has_fast_gather else min(sums.count, _MOST_COMPARED_EDGES)
        at_most = unfused_rows(budget, adder.scratch_bytes(sums, sums.count) + 5 * compared)
        if budget.target.prefers_cached_blocks:
            at_most = min(at_most, max(_CPU_PIECE_ROWS, 4 * sums.count))
        row_bytes, fixed_bytes = 64, 32 * sums.count
        size = budget.batch(sums.rows, row_bytes, fixed_bytes=fixed_bytes, at_most=at_most)
        size = size if pads(budget, problem.on_device) else min(size, max(sums.rows, 1))

        as_bits = travels_as_bits(problem.dtype, budget.target)
        # Narrower values are widened on the device, unless they would be mistaken for bits there.
        dtype = problem.dtype if as_bits or problem.x.dtype == np.int64 else None
        edges = problem.edges.astype(problem.dtype)
        edges = to_bits(edges) if as_bits and isinstance(edges, np.ndarray) else edges
        options = {"dtype": problem.dtype, "is_uniform": problem.is_uniform, "strategy": self.name}
        pieces = []
        for rows in spans(sums.rows, size):
            values = Operand(problem.x, (rows,), (size,), 0, dtype, as_bits)
            weights = None if problem.weights is None else Operand(problem.weights, (rows,), (size,))
            inputs = [values, weights, edges, np.int32(rows.stop - rows.start)]
            pieces.append(Piece(inputs, options, fixed_bytes + size * row_bytes))
        return pieces

    def combine(self, problem: Binning, outputs: Outputs) -> Any:
        parts = (output if problem.on_device else core.to_host(output) for _, output in outputs)
        with np.errstate(all="ignore"):
            return sum(parts, next(parts))


@HISTOGRAM.register
class OneHotProduct(Scatter):
    name = "matmul"
    uses_one_core = False


@HISTOGRAM.register
class Host(HostStrategy[Binning, Any]):
    def work(self, problem: Binning, target: Target) -> Work:
        # Without weights, NumPy sorts the values a block at a time.
        return Work(
            host_calls=5,
            host_steps=problem.x.size * (1.5 * problem.dtype.itemsize if problem.weights is None else 30),
        )

    def run(self, problem: Binning) -> np.ndarray:
        x, edges = np.asarray(problem.x), np.asarray(problem.edges)
        if problem.weights is None:
            return np.histogram(x, edges)[0]
        # NumPy takes differences of one running total, in which a large weight drowns every later bin.
        ids = np.where(x == edges[-1], len(edges) - 2, np.searchsorted(edges, x, "right") - 1)
        return SEGMENT_SUM.strategies["host"].kernel(Segments((problem.weights,), ids, len(edges) - 1))[0]


def _traced_edges(x: Array, bins: int) -> Array:
    dtype = core.result_type(x.dtype, 1.0)
    low, high = core.min(x).astype(dtype), core.max(x).astype(dtype)
    low, high = core.where(low == high, low - 0.5, low), core.where(low == high, high + 0.5, high)
    # The cap changes no value. It keeps XLA from fusing the multiply and the add, which NumPy rounds apart.
    steps = core.minimum(core.iota(bins, dtype) * ((high - low) / bins), high - low)
    return core.concat([low + steps, high[None]])


def _edges(x: Any, bins: Any, limits: Any) -> Any:
    if isinstance(bins, Array) and bins.traced and bins.ndim == 1:
        return bins
    sample = x
    if isinstance(x, Array):
        if isinstance(bins, str):
            raise ValueError(f"{_NAME}: the rule {bins!r} needs host data. Give a number of bins, or edges.")
        sample = np.zeros(0, x.dtype)
        if limits is None and np.ndim(bins) == 0 and x.size:
            if is_tracing():
                return _traced_edges(x, whole_number(_NAME, "bins", bins, 1))
            sample = np.asarray(core.stack([core.min(x), core.max(x)]))
    try:
        return np.histogram_bin_edges(sample, np.asarray(bins) if isinstance(bins, Array) else bins, limits)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{_NAME}: {error}") from None


@explainable
def histogram(
    x: Any, bins: Any = 10, range: Any = None, weights: Any = None, *, strategy: str = "auto"
) -> tuple[Any, Any]:
    """`np.histogram`: the counts, or the sums of `weights`, and the edges of the bins.

    Strategies: "matmul", "scatter" and "host", as in `segment_sum`.

    >>> from tpuapps import ops
    >>> ops.histogram([1, 2, 2, 4], bins=3)
    (array([1, 2, 1]), array([1., 2., 3., 4.]))
    """
    x = operand(_NAME, "x", x)
    if x.dtype.kind == "c":
        raise TypeError(f"{_NAME}: complex values have no order. Take their real part or magnitude.")
    if weights is not None:
        weights = operand(_NAME, "weights", weights)
        if weights.shape != x.shape:
            raise ValueError(f"{_NAME}: weights has shape {weights.shape}, but x has shape {x.shape}.")
        weights = weights.reshape(-1)
    x = (x.astype(np.uint8) if x.dtype == bool else x).reshape(-1)
    edges = _edges(x, bins, range)
    if len(edges) < 2:
        raise ValueError(f"{_NAME}: a bin needs two edges, but `bins` has {len(edges)}.")
    problem = Binning(x, edges, weights, np.ndim(bins) == 0)
    counts = HISTOGRAM.run(problem, strategy, stand_in=lambda: np.zeros(len(edges) - 1))
    dtype = np.dtype(np.int64) if weights is None else weights.dtype
    return deliver(counts, dtype, x, weights, bins), deliver(edges, edges.dtype, x, weights, bins)
