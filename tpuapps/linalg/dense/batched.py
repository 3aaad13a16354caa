"""Strategies for work that treats each matrix of a stack by itself."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor.batches import Parts, over_batches
from tpuapps.ops.factor.stacks import is_emulated
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    Work,
    bucket,
    cores,
    like_inputs,
    spans,
)

# For the results that scale with the inputs, the power of each input.
Degrees = Mapping[str, tuple[Any, ...]]

# Up to this size, padding a batch to a shared length costs less than compiling for its own.
_SMALL_MATRIX_BYTES = 4096
# LAPACK uses one core for a matrix up to this side.
_SERIAL_SIDE = 32
_LAUNCHES_WORTH_SHARING = 5


@dataclass(frozen=True)
class Stacks:
    """Arrays shaped (batch, rows, columns), of one dtype and batch size, and the options for every matrix."""

    arrays: tuple[Any, ...]
    options: Mapping[str, Hashable] = field(default_factory=dict)

    @property
    def batch(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def bytes_per_item(self) -> int:
        return sum(math.prod(array.shape[1:]) for array in self.arrays) * self.dtype.itemsize

    @property
    def entries(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def multiply_adds(self) -> float:
        """Those of a product of such matrices, as a unit for the work of factoring them."""
        return self.entries * min(self.arrays[0].shape[1:])


def _scaled(x: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        if x.dtype.kind != "c":
            return np.ldexp(x, exponents)
        return np.ldexp(np.ascontiguousarray(x).view(x.real.dtype), exponents).view(x.dtype)


def _load_scaled(tile: Tile, exponents: Tile) -> np.ndarray:
    return _scaled(tile(), -exponents()[:, None, None])


def _unscaled(part: np.ndarray, degrees: tuple[Any, ...], exponents: Sequence[np.ndarray]) -> np.ndarray:
    if not exponents or not degrees:
        return part
    per_item = (exponent.reshape(-1, *[1] * (part.ndim - 1)) for exponent in exponents)
    total = sum(np.multiply(degree, x) for degree, x in zip(degrees, per_item, strict=False))
    return _scaled(part, np.asarray(total, np.int32))


def _exponents(stack: np.ndarray) -> np.ndarray:
    """Even ones, so that square roots scale exactly too."""
    return np.frexp(np.abs(stack).max(axis=(1, 2), initial=0))[1] // 2 * 2


class Batched(Strategy[Stacks, Parts]):
    """Runs a kernel, which gives `Parts`, on batches of the matrices.

    A TPU's float64 has only the range of float32, so there each matrix is scaled to about one on the host, by
    a power of two. `degrees` says how each result scales with each input.
    """

    name = "matmul"
    effort = 1.0
    """The time of one decomposition, in matrix products of its size."""
    copies = 8
    """The kernel's memory, in multiples of its input."""

    @abstractmethod
    def degrees(self, problem: Stacks) -> Degrees: ...

    def _shares_cores(self, problem: Stacks) -> bool:
        """Whether a CPU's cores each take a part of the batch. Light work gains nothing from that."""
        return self.uses_one_core and min(problem.arrays[0].shape[1:]) <= _SERIAL_SIDE

    def work(self, problem: Stacks, target: Target) -> Work:
        # Three times LAPACK's products: the factorisations built here multiply masked matrices of full size.
        work = Work(
            products=3 * self.effort * problem.multiply_adds,
            dtype=problem.dtype,
            rearranged=6 * problem.entries * problem.dtype.itemsize,  # masking, scaling and transposing
            transferred=2 * problem.batch * problem.bytes_per_item,
        )
        factoring = Work(factored=self.effort * problem.entries)
        if target.has_serial_kernels:
            return work + factoring * (1 / cores() if self._shares_cores(problem) else 1)
        return work + factoring + Work(loop_trips=self.effort * min(problem.arrays[0].shape[1:]))

    def loop_steps(self, problem: Stacks) -> float:
        return 5 + problem.batch / 50

    def options(self, problem: Stacks, budget: Budget) -> Mapping[str, Hashable]:
        return {name: x for name, x in problem.options.items() if name != "driver"}  # that is LAPACK's

    def bytes_per_item(self, problem: Stacks) -> int:
        is_complete = problem.options.get("complete")
        square = max(problem.arrays[0].shape[1:]) ** 2 * problem.dtype.itemsize if is_complete else 0
        return self.copies * max(problem.bytes_per_item, square // 2)

    def largest_batch(self, problem: Stacks, budget: Budget) -> int | None:
        is_worthwhile = budget.seconds > budget.target.seconds(launches=_LAUNCHES_WORTH_SHARING)
        is_shared = is_worthwhile and budget.target.has_serial_kernels and self._shares_cores(problem)
        return max(bucket(problem.batch, 1) // cores(), 1) if is_shared else None

    def cuts(self, problem: Stacks, size: int) -> list[slice]:
        return spans(problem.batch, size)

    def split(self, problem: Stacks, budget: Budget) -> Sequence[Piece]:
        item_bytes = self.bytes_per_item(problem)
        size = budget.batch(problem.batch, item_bytes, at_most=self.largest_batch(problem, budget))
        if problem.bytes_per_item > _SMALL_MATRIX_BYTES:
            size = min(size, problem.batch)
        on_host = not budget.inline and all(isinstance(array, np.ndarray) for array in problem.arrays)
        is_scaled = on_host and is_emulated(problem.dtype, budget.target)
        exponents = [_exponents(array) for array in problem.arrays] if is_scaled else []
        pieces = []
        for rows in self.cuts(problem, size):
            inputs: list[Any] = [Tile(array, (rows,), (size,), "edge") for array in problem.arrays]
            for position, exponent in enumerate(exponents):
                exponent_tile = Tile(exponent, (rows,), (size,), "edge")
                inputs[position] = functools.partial(_load_scaled, inputs[position], exponent_tile)
            where = rows, [exponent[rows] for exponent in exponents]
            pieces.append(Piece(inputs, self.options(problem, budget), size * item_bytes, where))
        return pieces

    def combine(self, problem: Stacks, outputs: Outputs) -> Parts:
        on_device = any(isinstance(array, Array) for array in problem.arrays)
        degrees = self.degrees(problem)
        results: Parts = {}
        for piece, parts in outputs:
            rows, exponents = piece.where
            count = rows.stop - rows.start
            for name, part in parts.items():
                if on_device or part.traced:
                    results.setdefault(name, []).append(part[:count])
                elif count == problem.batch:
                    results[name] = _unscaled(core.to_host(part)[:count], degrees.get(name, ()), exponents)
                else:
                    if name not in results:
                        results[name] = np.empty((problem.batch, *part.shape[1:]), part.dtype)
                    results[name][rows] = _unscaled(
                        np.asarray(part)[:count], degrees.get(name, ()), exponents
                    )
        return {name: core.concat(x) if isinstance(x, list) else x for name, x in results.items()}


class BySciPy(HostStrategy[Stacks, Parts]):
    """Calls `for_one(*matrices, **options)`, which gives `Parts`, on each matrix."""

    for_one: Callable[..., Parts]
    effort = 1.0

    def work(self, problem: Stacks, target: Target) -> Work:
        once = Work(products=problem.multiply_adds, dtype=problem.dtype, factored=problem.entries)
        return self.effort * once + Work(host_calls=problem.batch)

    def run(self, problem: Stacks) -> Parts:
        stacks = [np.asarray(array) for array in problem.arrays]
        if problem.batch == 0:  # one made-up item tells the shapes of the results
            stacks = [np.eye(*stack.shape[1:], dtype=stack.dtype)[None] for stack in stacks]
        items = (self.for_one(*matrices, **problem.options) for matrices in zip(*stacks, strict=True))
        first = {name: np.asarray(part) for name, part in next(items).items()}
        if problem.batch <= 1:
            return {name: part[None][: problem.batch] for name, part in first.items()}
        # Each item is copied while it is in the cache, and its memory then serves the next.
        results = {name: np.empty((problem.batch, *part.shape), part.dtype) for name, part in first.items()}
        for index, item in enumerate(itertools.chain([first], items)):
            for name, part in item.items():
                results[name][index] = part
        return results


def run_on_matrices(
    operation: Operation[Stacks, Parts], strategy: str, *arrays: Any, **options: Hashable
) -> Parts:
    """Run an operation on batches of matrices. The results have their leading axes and their device."""

    def run(*stacks: Any) -> Parts:
        host = operation.strategies.get("host")
        if isinstance(host, BySciPy) and any(stack.size == 0 for stack in stacks):
            # There is nothing to compute; SciPy knows the shapes of the empty results.
            blanks = tuple(np.broadcast_to(np.eye(*x.shape[1:], dtype=x.dtype), x.shape) for x in stacks)
            return host.run(Stacks(blanks, options))
        return operation.run(Stacks(stacks, options), strategy)

    return {name: like_inputs(x, *arrays) for name, x in over_batches(operation.name, run, *arrays).items()}


def example_stack(batch: int, size: int, dtype: Any = np.float32) -> np.ndarray:
    """Symmetric positive definite matrices, which every decomposition accepts."""
    roots = np.random.default_rng(0).normal(size=(batch, size, size))
    return (roots @ roots.swapaxes(1, 2) + size * np.eye(size)).astype(dtype)
