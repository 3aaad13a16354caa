"""Best paths between all nodes by blocked Floyd-Warshall, whose work is semiring matrix products.

A step pivots on a block of nodes, which allows them as intermediate nodes. It first finds the best paths from
those nodes, then one product joins them to the paths that lead into the block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array, ceil_divide
from tpuapps.graph.graph import DenseMatrix
from tpuapps.graph.paths.problem import NO_PREDECESSOR, Paths, PathSearch
from tpuapps.graph.paths.semirings import PathSemiring
from tpuapps.ops.factor.factorizations import epsilon
from tpuapps.ops.factor.stacks import get_rows
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    Work,
    assemble,
    bucket,
    current_target,
    spans,
)

# A product over so few terms is one fused pass over the matrix, with no search for NaN as in `ops`.
_BLOCK = 16
# Only reachability is a sum of products, which a matrix unit takes in blocks of its own size.
_MATRIX_UNIT_BLOCK = 128
# A CPU takes the matrix in strips of so many columns, since a block's rows then stay in its first cache.
_CPU_STRIP = 128


@dataclass(frozen=True)
class _Progress:
    """The best paths whose intermediate nodes are all below `pivoted`."""

    matrix: Any
    pivoted: int


def _keep_better(semiring: PathSemiring, old: Array, new: Array) -> Array:
    # Unlike `minimum`, a comparison need not look for NaN, so it is one vector instruction.
    return core.where(semiring.is_better(new, old), new, old)


def _in_strips(rows: Array) -> Array:
    """(rows, columns) as (strips, rows, columns of a strip)."""
    width = min(_CPU_STRIP, rows.shape[1]) if current_target().prefers_cached_blocks else rows.shape[1]
    return core.swapaxes(core.reshape(rows, (len(rows), -1, width)), 0, 1)


def _from_strips(strips: Array) -> Array:
    return core.reshape(core.swapaxes(strips, 0, 1), (strips.shape[1], -1))


def _columns(strips: Array, first: Array, count: int) -> Array:
    _, height, width = strips.shape
    return core.dynamic_slice(strips, (first // width, 0, first % width), (1, height, count))


def _pivot_on(strips: Array, block_rows: Array, first: Array, semiring: PathSemiring) -> Array:
    """`strips` with the nodes from `first` on, whose own rows are `block_rows`, as intermediate nodes."""
    block = block_rows.shape[1]

    def pivot_on_node(index: Array, paths: Array) -> Array:
        return _keep_better(
            semiring, paths, semiring.extend(_columns(paths, first + index, 1), get_rows(paths, index, 1))
        )

    leaving = core.fori_loop(0, block, pivot_on_node, block_rows)
    entering, leaving = core.barrier(_columns(strips, first, block), leaving)
    if block > _BLOCK:  # on a matrix unit, where there is one strip
        product = ops.semiring_matmul(entering[0], leaving[0], semiring.name, strips[0])
        return core.astype(product, strips.dtype)[None]
    for index in range(block):
        strips = _keep_better(
            semiring, strips, semiring.extend(entering[:, :, index, None], leaving[:, None, index])
        )
    return strips


def _tight_parents(reached: Array, weights: Array, bound: Array) -> Array:
    """For each (i, j), some k with `reached[i, k] + weights[k, j] <= bound[i, j]`, or -1."""
    strips, bound = _in_strips(weights), _in_strips(bound)

    def try_block(number: Array, parents: Array) -> Array:
        first = number * _BLOCK
        entering = core.dynamic_slice_axis(reached, first, _BLOCK, 1)
        entering, leaving = core.barrier(entering, get_rows(strips, first, _BLOCK))
        for index in range(_BLOCK):
            is_tight = entering[:, index, None] + leaving[:, None, index] <= bound
            parents = core.where(is_tight, first + index, parents)
        return parents

    none = core.full(bound.shape, -1, np.int32)
    return _from_strips(core.fori_loop(0, len(weights) // _BLOCK, try_block, none))


def _predecessors(distances: Array, weights: Array, starts: Array) -> Array:
    """A tree of shortest paths for each row of distances.

    Any edge that a shortest path could end with will do, unless such edges form a cycle of zero length. So
    each pass checks which nodes lead back to their start, and the others choose again among only those.
    """
    nodes = core.iota(len(weights))
    weights = core.where(nodes[:, None] == nodes, np.inf, weights)
    reachable, is_start = distances < np.inf, nodes == starts[:, None]
    # Sums in another order round otherwise. With negative weights, the largest partial sum sets the error.
    sizes = core.where(reachable, core.abs(distances), 0)
    sizes = core.where(core.any(weights < 0), core.max(sizes, axis=1, keepdims=True), sizes)
    rounding = 0 if distances.dtype == np.float32 else 16 * epsilon(distances.dtype, current_target())

    def choose(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        parents, rooted, allowed, slack = state
        bound = core.where(reachable, distances + slack * sizes, -np.inf)
        found = _tight_parents(core.where(allowed, distances, np.inf), weights, bound)
        parents = core.where(rooted | (found < 0), parents, found)
        ancestors = core.fori_loop(
            0, math.ceil(math.log2(len(weights))), lambda _, up: core.gather_along_axis(up, up), parents
        )
        now_rooted = ancestors == starts[:, None]
        return parents, now_rooted, now_rooted, core.where(core.any(now_rooted != rooted), slack, 8 * slack)

    start = (
        core.broadcast_to(nodes, distances.shape),
        is_start,
        reachable,
        core.full((), rounding, distances.dtype),
    )
    parents, *_ = core.while_loop(lambda s: core.any(reachable & ~s[1]) & (s[3] < 1), choose, start)
    return core.where(reachable & ~is_start, parents, NO_PREDECESSOR)


class FloydWarshall(Strategy[PathSearch, Paths]):
    """The matrix stays on the device if it fits. If not, each round pivots its slabs on one block."""

    name = "matmul"

    @staticmethod
    def kernel(rows: Array, *inputs: Array, step: str, semiring: PathSemiring, block: int) -> Array:
        if step == "predecessors":
            return _predecessors(rows, *inputs)
        if step == "slab":
            return _from_strips(_pivot_on(_in_strips(rows), _in_strips(inputs[0]), inputs[1], semiring))

        def pivot_on_block(number: Array, strips: Array) -> Array:
            return _pivot_on(strips, get_rows(strips, number * block, block), number * block, semiring)

        return _from_strips(core.fori_loop(inputs[0], inputs[1], pivot_on_block, _in_strips(rows)))

    def _size(self, problem: PathSearch) -> int:
        nodes = problem.graph.node_count
        return (
            bucket(nodes, _BLOCK) if nodes <= _MATRIX_UNIT_BLOCK else core.round_up(nodes, _MATRIX_UNIT_BLOCK)
        )

    def _uses_matrix_unit(self, problem: PathSearch, target: Target) -> bool:
        return target.has_matrix_unit and problem.semiring.name == "or-and"

    def _block(self, problem: PathSearch, budget: Budget) -> int:
        size = self._size(problem)
        is_roomy = 8 * _MATRIX_UNIT_BLOCK * size * problem.dtype.itemsize <= budget.nbytes
        is_aligned = problem.progress is None or problem.progress.pivoted % _MATRIX_UNIT_BLOCK == 0
        return (
            min(_MATRIX_UNIT_BLOCK, size)
            if self._uses_matrix_unit(problem, budget.target) and is_roomy and is_aligned
            else _BLOCK
        )

    def work(self, problem: PathSearch, target: Target) -> Work:
        size, itemsize = self._size(problem), problem.dtype.itemsize
        terms = size**2 * (problem.graph.node_count + 3 * problem.wants_predecessors * problem.start_count)
        by_products = self._uses_matrix_unit(problem, target)
        work = (
            Work(products=terms, dtype="int8") if by_products else Work.arithmetic(2 * terms, problem.dtype)
        )
        # Filling the matrix on the host counts too: it is what rules out large sparse graphs.
        return work + size**2 * Work(transferred=2 * itemsize, host_steps=10)

    def loop_steps(self, problem: PathSearch) -> float:
        return problem.graph.node_count * (1 + problem.wants_predecessors)

    def rounds(self, problem: PathSearch, budget: Budget) -> int:
        blocks = ceil_divide(problem.graph.node_count, self._block(problem, budget))
        return ceil_divide(blocks, budget.timely(blocks) if self._fits(problem, budget) else 1)

    def _fits(self, problem: PathSearch, budget: Budget) -> bool:
        return 3 * self._size(problem) ** 2 * problem.dtype.itemsize <= budget.nbytes

    def _edges(self, problem: PathSearch) -> DenseMatrix:
        semiring = problem.semiring
        return DenseMatrix(
            problem.graph, semiring.zero, semiring.plus, semiring.one, self._size(problem), problem.dtype
        )

    def split(self, problem: PathSearch, budget: Budget) -> Sequence[Piece]:
        nodes, size, block = problem.graph.node_count, self._size(problem), self._block(problem, budget)
        row_bytes = size * problem.dtype.itemsize
        pivoted = problem.progress.pivoted if problem.progress else 0
        if problem.wants_predecessors:
            budget.require((size + 8) * row_bytes)
        if pivoted >= nodes:
            return self._split_predecessors(problem, budget)
        options = {"semiring": problem.semiring, "block": block}
        matrix = problem.progress.matrix if problem.progress else self._edges(problem)
        if self._fits(problem, budget):
            blocks = ceil_divide(nodes, block)
            first, stop = pivoted // block, min(pivoted // block + budget.timely(blocks), blocks)
            inputs = [Tile(matrix, (slice(size),)), np.int32(first), np.int32(stop)]
            return [
                Piece(inputs, {**options, "step": "whole"}, 3 * size * row_bytes, stop * block, stop - first)
            ]
        height = budget.by_memory_alone().batch(size, 3 * row_bytes, fixed_bytes=3 * block * row_bytes)
        block_rows = Tile(matrix, (slice(pivoted, pivoted + block),))
        return [
            Piece(
                [Tile(matrix, (rows,), (height,), problem.semiring.zero), block_rows, np.int32(pivoted)],
                {**options, "step": "slab"},
                3 * (height + block) * row_bytes,
                rows,
            )
            for rows in spans(size, height)
        ]

    def _split_predecessors(self, problem: PathSearch, budget: Budget) -> Sequence[Piece]:
        size = self._size(problem)
        row_bytes = size * problem.dtype.itemsize
        starts = np.arange(problem.graph.node_count) if problem.starts is None else problem.starts
        height = budget.batch(len(starts), 8 * row_bytes, fixed_bytes=size * row_bytes, at_most=256)
        distances = problem.progress.matrix[starts]
        weights = Tile(self._edges(problem), (slice(size),))
        options = {"semiring": problem.semiring, "block": 0, "step": "predecessors"}
        return [
            Piece(
                [
                    Tile(distances, (rows,), (height,), "edge"),
                    weights,
                    Tile(starts, (rows,), (height,), "edge", np.int32),
                ],
                options,
                (size + 8 * height) * row_bytes,
                rows,
            )
            for rows in spans(len(starts), height)
        ]

    def combine(self, problem: PathSearch, outputs: Outputs) -> Paths:
        nodes = problem.graph.node_count
        piece, output = next(outputs)
        if piece.options["step"] == "whole":
            progress = _Progress(output, piece.where)
        else:
            parts = itertools.chain([(piece, output)], outputs)
            height = problem.start_count if piece.options["step"] == "predecessors" else self._size(problem)
            joined = assemble((height, self._size(problem)), (((part.where,), rows) for part, rows in parts))
            if piece.options["step"] == "predecessors":
                return Paths(self._values(problem, problem.progress), np.ascontiguousarray(joined[:, :nodes]))
            pivoted = problem.progress.pivoted if problem.progress else 0
            progress = _Progress(joined, pivoted + cast(int, piece.options["block"]))
        if progress.pivoted < nodes:
            return Paths(None, progress=progress)
        progress = replace(progress, matrix=core.to_host(progress.matrix))
        if np.any(progress.matrix.diagonal() != problem.semiring.one):
            raise problem.semiring.cycle_error()
        if problem.wants_predecessors:
            return Paths(None, progress=progress)
        return Paths(self._values(problem, progress))

    def _values(self, problem: PathSearch, progress: _Progress) -> np.ndarray:
        nodes = problem.graph.node_count
        return np.ascontiguousarray(
            progress.matrix[slice(nodes) if problem.starts is None else problem.starts, :nodes], np.float64
        )

    def resume(self, problem: PathSearch, result: Paths) -> PathSearch | None:
        return result.progress and replace(problem, progress=result.progress)
