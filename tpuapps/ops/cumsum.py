"""Running totals."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.tiles import Region
from tpuapps.ops.matmul.arithmetic import Arithmetic, bound_bits
from tpuapps.ops.operands import deliver, operand, stays_on_device, transferred, working_dtype
from tpuapps.ops.tiling import Operand, Shape, pads, regions, tile_shape
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Work,
    assemble,
    current_target,
    explainable,
)

_NAME = "ops.cumsum"
_BLOCK = 128


@dataclass(frozen=True)
class Lines:
    """`x` has three axes, and is summed along the middle one."""

    x: Any

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(core.sum_dtype(self.x.dtype))


CUMSUM: Operation[Lines, Any] = Operation(
    _NAME, example=lambda: Lines(np.arange(600).reshape(2, 300, 1) - 99)
)


def _widest(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


class _Tiled(Strategy[Lines, Any]):
    """Tiles are summed on their own, and then raised by the totals of those before them."""

    def arithmetic(self, problem: Lines) -> Arithmetic:
        return Arithmetic(problem.dtype)

    def split(self, problem: Lines, budget: Budget) -> Sequence[Piece]:
        arithmetic = self.arithmetic(problem)

        def footprint(tile: Shape) -> int:
            return 4 * math.prod(tile) * arithmetic.bytes_per_element(budget.target)

        tile = tile_shape(problem.x.shape, footprint, budget, padded=pads(budget, stays_on_device(problem.x)))
        return [
            Piece([Operand(problem.x, region, tile)], {"arithmetic": arithmetic}, footprint(tile), region)
            for region in regions(problem.x.shape, tile)
        ]

    def combine(self, problem: Lines, outputs: Outputs) -> Any:
        on_device = stays_on_device(problem.x)

        def raised() -> Iterator[tuple[Region, Any]]:
            totals: dict[int, Any] = {}
            for piece, output in outputs:
                _, along, after = piece.where
                part = output if on_device else core.to_host(output)
                with np.errstate(all="ignore"):
                    part = part + totals[after.start] if along.start else part
                if along.stop < problem.x.shape[1]:
                    totals[after.start] = part[:, -1:].astype(_widest(problem.dtype))
                yield piece.where, part.astype(problem.dtype) if along.start else part

        return assemble(problem.x.shape, raised(), on_device=on_device)


@CUMSUM.register
class Scan(_Tiled):
    name = "scan"

    @staticmethod
    def kernel(x: Array, *, arithmetic: Arithmetic) -> Array:
        # A serial kernel may add one value after another, which drifts in float32.
        dtype = _widest(arithmetic.dtype) if current_target().has_serial_kernels else arithmetic.dtype
        return core.accumulate(x.astype(dtype), "add", 1).astype(arithmetic.dtype)

    def work(self, problem: Lines, target: Target) -> Work:
        return Work(scanned=problem.x.size, transferred=2 * transferred(problem.x))


def _by_triangles(x: Array, arithmetic: Arithmetic) -> Array:
    """Running totals along the last axis: within blocks by a triangle of ones, then over blocks."""
    length = x.shape[-1]
    size = min(length, _BLOCK)
    blocks = core.split_axis(x, size)
    triangle = core.iota(size)[:, None] <= core.iota(size)
    sums = arithmetic.product(blocks.reshape(-1, size), triangle).reshape(blocks.shape)
    if length > size:
        wider = replace(arithmetic, bits=(min(arithmetic.bits[0] + 7, 64), 1))
        before = _by_triangles(sums[:, :-1, -1], wider)
        sums = sums + core.pad_constant(before, [(0, 0), (1, 0)])[..., None]
    return sums.reshape(len(x), -1)[:, :length]


def _real_totals(x: Array, arithmetic: Arithmetic) -> Array:
    if x.dtype.kind != "f":
        return _by_triangles(x, arithmetic)
    # The triangle's zeros would carry an infinity or NaN back to earlier totals.
    sums = _by_triangles(core.where(core.isfinite(x), x, 0), arithmetic)
    position = core.iota(x.shape[-1])
    rises, falls = (
        position
        >= core.min(core.where((x == sign) | core.isnan(x), position, len(position)), -1, keepdims=True)
        for sign in (np.inf, -np.inf)
    )
    return core.where(rises & falls, np.nan, core.where(rises, np.inf, core.where(falls, -np.inf, sums)))


@CUMSUM.register
class Triangles(_Tiled):
    name = "matmul"

    @staticmethod
    def kernel(x: Array, *, arithmetic: Arithmetic) -> Array:
        x = core.swapaxes(x.astype(arithmetic.dtype), 1, 2)
        lines = x.reshape(-1, x.shape[-1])
        if x.dtype.kind == "c":
            parts = core.concat([core.real(lines), core.imag(lines)])
            both = _real_totals(parts, Arithmetic(parts.dtype))
            sums = core.complex(both[: len(lines)], both[len(lines) :])
        else:
            sums = _real_totals(lines, arithmetic)
        return core.swapaxes(sums.reshape(x.shape), 1, 2)

    def arithmetic(self, problem: Lines) -> Arithmetic:
        return Arithmetic(problem.dtype, bits=(bound_bits(problem.x), 1))

    def work(self, problem: Lines, target: Target) -> Work:
        size, arithmetic = problem.x.size, Arithmetic(problem.dtype, bits=(8 * problem.x.dtype.itemsize, 1))
        work = arithmetic.work(target, size * _BLOCK, _BLOCK, 4 * size)
        # Lines are padded, cut into blocks, and turned there and back.
        work += Work(
            elementwise=30 * size, rearranged=6 * problem.x.nbytes, transferred=2 * transferred(problem.x)
        )
        # Split floats share one scale in each block, so small totals before a large value are summed again.
        return work * (2 if arithmetic.splits_floats(target) else 1)


@CUMSUM.register
class Host(HostStrategy[Lines, Any]):
    def work(self, problem: Lines, target: Target) -> Work:
        return Work(host_steps=problem.x.size * (5 if problem.dtype.kind in "fc" else 1))

    def run(self, problem: Lines) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.cumsum(np.asarray(problem.x), 1, _widest(problem.dtype))


@explainable
def cumsum(x: Any, axis: int | None = None, *, strategy: str = "auto") -> Any:
    """`np.cumsum`: integers are exact in 64 bits, and float32 does not drift.

    Strategies: "scan", "matmul" (products with a triangle of ones) and "host".

    >>> from tpuapps import ops
    >>> ops.cumsum([1, 2, 3], strategy="matmul")
    array([1, 3, 6])
    """
    x = operand(_NAME, "x", x)
    shape = (x.size,) if axis is None or x.ndim == 0 else x.shape
    axis = normalize_axis_index(0 if axis is None else operator.index(axis), len(shape), _NAME)
    result = np.zeros(shape, np.int8)
    if x.size:
        problem = Lines(x.reshape(math.prod(shape[:axis]), shape[axis], -1))
        result = CUMSUM.run(problem, strategy, stand_in=lambda: np.zeros(shape, np.int8))
    return deliver(result.reshape(shape), core.sum_dtype(x.dtype), x)
