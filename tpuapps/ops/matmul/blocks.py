"""What matrix products share: NumPy's rules for their shapes, and their blocking past the memory limit."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.core import ALIGNMENT
from tpuapps.core.tiles import Region, Sink
from tpuapps.ops.float_bits import received
from tpuapps.ops.matmul.arithmetic import Arithmetic, without_quantisation
from tpuapps.ops.operands import is_on_disk, loaded, namespace, stays_on_device, transferred, working_dtype
from tpuapps.ops.tiling import Operand, Shape, elements_on_tpu, pads, regions, tile_shape
from tpuapps.runtime import Budget, Outputs, Piece, Strategy, Target, assemble
from tpuapps.runtime.tiling.resident import kept_if_stored

_CPU_BLOCK_BYTES = 8 << 20
_FEWEST_CPU_ROWS, _FEWEST_CPU_COLUMNS = 1024, 512
# So few rows read each element of `b` about once, and copying it into bands would take longer.
_FEW_ROWS = 8
_COLLIDING_BYTES = 8192
# A stack that padding makes larger than this is cut into pieces that, padded, are the size of the whole.
_MOST_PADDING = 2
_FEWEST_MATRICES = 1024
_MOST_VECTORS = 64


@dataclass(frozen=True)
class Product:
    """Two matrices, or two stacks of as many. `c`, which is added, and `out` have the result's shape."""

    a: Any
    b: Any
    arithmetic: Arithmetic
    semiring: str = "plus-mul"
    c: Any = None
    out: Sink | None = None

    @property
    def sizes(self) -> Shape:
        """([stack,] rows, columns, inner)."""
        return (*self.a.shape[:-1], self.b.shape[-1], self.a.shape[-1])

    @property
    def on_device(self) -> bool:
        return self.out is None and stays_on_device(self.a, self.b, self.c)

    @property
    def transferred(self) -> int:
        result = 0 if self.on_device else math.prod(self.sizes[:-1]) * self.arithmetic.dtype.itemsize
        return transferred(self.a, self.b) + result


def elements(sizes: Shape) -> int:
    """The elements of both operands and the result."""
    *stack, rows, columns, inner = sizes
    return math.prod(stack) * (rows * inner + inner * columns + rows * columns)


def as_matrices(operation: str, a: Any, b: Any) -> tuple[Any, Any, Shape]:
    """Operands in the form of a `Product`, and the shape that `np.matmul` gives their result."""
    shapes = f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
    if not a.shape or not b.shape:
        raise ValueError(f"{operation} needs at least one axis on each side, but got {shapes}. Use *.")
    inner = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    if a.shape[-1] != inner:
        raise ValueError(
            f"{operation}: {shapes} do not align: a has {a.shape[-1]} columns and b has {inner} rows."
        )
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{operation}: the leading axes of {shapes} cannot be broadcast together.") from None
    shape = (*stack, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))

    def reshaped(x: Any, new: Shape) -> Any:
        return x if tuple(x.shape) == new else loaded(x).reshape(new)

    def stacked(x: Any) -> Any:
        if tuple(x.shape[:-2]) != stack:
            x = namespace(x).broadcast_to(loaded(x), (*stack, *x.shape[-2:]))
        return reshaped(x, (math.prod(stack), *x.shape[-2:]))

    if len(b.shape) <= 2:
        columns = math.prod(b.shape[1:])
        return reshaped(a, (math.prod(a.shape[:-1]), inner)), reshaped(b, (inner, columns)), shape
    return stacked(reshaped(a, (1, inner)) if len(a.shape) == 1 else a), stacked(b), shape


def _with_padded_stride(problem: Product, tile: Shape, target: Target) -> Shape:
    """Rows a whole number of pages apart evict each other from a CPU's cache, so they get one more line."""
    itemsize, inner = problem.arithmetic.dtype.itemsize, tile[-1]
    repays_copy = min(tile[:-1]) >= _FEWEST_CPU_COLUMNS and problem.arithmetic.is_plain(target)
    collides = inner >= problem.sizes[-1] and inner * itemsize % _COLLIDING_BYTES == 0
    return (*tile[:-1], inner + ALIGNMENT // itemsize) if repays_copy and collides else tile


class BlockStrategy(Strategy[Product, Any]):
    """Cuts every axis, the summed one too, and merges the blocks' products."""

    @abstractmethod
    def options(self, problem: Product, target: Target) -> Mapping[str, Hashable]: ...

    @abstractmethod
    def footprint(self, problem: Product, sizes: Shape, budget: Budget) -> float:
        """The bytes of one block's product."""

    def fill(self, problem: Product) -> Any:
        """Padding that leaves the result as it is."""
        return 0

    def takes_bits(self, problem: Product, target: Target) -> bool:
        return False

    def merge(self, problem: Product, first: Any, second: Any) -> Any:
        return first + second

    def _cached_block(self, problem: Product) -> Shape | None:
        """A CPU is faster on blocks whose result stays in its cache and reuses freed memory.

        XLA packs the whole of `b` for every block, so a large `b` is cut into bands of columns first.
        """
        *stack, rows, columns, inner = problem.sizes
        if stack or rows <= _FEW_ROWS:
            return None
        block_elements = _CPU_BLOCK_BYTES // problem.arithmetic.dtype.itemsize
        if is_on_disk(problem.a) or is_on_disk(problem.b):
            # Taller blocks leave the allocator holding more than twice the memory limit.
            return (max(block_elements // max(columns, 1), _FEWEST_CPU_ROWS // 2),)
        if inner * columns <= 2 * block_elements:
            return (max(block_elements // max(columns, 1), _FEWEST_CPU_ROWS),)
        band = max(block_elements // inner, _FEWEST_CPU_COLUMNS)
        return max(block_elements // min(band, columns), _FEWEST_CPU_ROWS), band

    def _tile_padding(self, problem: Product, target: Target) -> float:
        """How many times its size a stack of matrices takes in a TPU's tiles."""
        *stack, rows, columns, inner = problem.sizes
        if (
            not stack
            or not target.has_tiled_layout
            or problem.arithmetic.runs_along_lanes(problem.sizes, target)
        ):
            return 1
        stored = sum(elements_on_tpu(*shape) for shape in ((rows, inner), (inner, columns), (rows, columns)))
        return stored / max(elements((rows, columns, inner)), 1)

    def split(self, problem: Product, budget: Budget) -> Sequence[Piece]:
        def footprint(sizes: Shape) -> float:
            # The next blocks of operands on disk are read while these are multiplied.
            is_streamed = is_on_disk(problem.a) or is_on_disk(problem.b)
            return self.footprint(problem, sizes, budget) * (5 / 3 if is_streamed else 1)

        padded = pads(budget, stays_on_device(problem.a, problem.b, problem.c))
        at_most = self._cached_block(problem) if padded and budget.target.prefers_cached_blocks else None
        if (padding := self._tile_padding(problem, budget.target)) > _MOST_PADDING:
            at_most = (max(int(problem.sizes[0] / padding), _FEWEST_MATRICES),)
        tile = tile_shape(problem.sizes, footprint, budget, padded=padded, at_most=at_most)
        if at_most and footprint(wider := _with_padded_stride(problem, tile, budget.target)) <= budget.nbytes:
            tile = wider
        as_bits, dtype = self.takes_bits(problem, budget.target), problem.arithmetic.dtype
        known: dict[Hashable, Any] = {}

        def block(name: str, region: Region, axes: tuple[int, int]) -> Any:
            """Equal blocks are one object, so that they stay on the device from piece to piece."""
            spans = (*region[:-3], *(region[axis] for axis in axes))
            shape = (*tile[:-3], *(tile[axis] for axis in axes))
            new = Operand(getattr(problem, name), spans, shape, self.fill(problem), dtype, as_bits)
            if (key := (name, *(span.start for span in spans))) not in known:
                # Iterative methods multiply one matrix by vector after vector, and mostly wait for its tiles.
                is_repeated = min(problem.sizes[-3:-1]) <= _MOST_VECTORS
                known[key] = kept_if_stored(new, budget, as_bits) if is_repeated else new
            return known[key]

        options, nbytes, pieces = self.options(problem, budget.target), int(footprint(tile)), []
        exact = without_quantisation(options)
        for region in regions(problem.sizes, tile):
            inputs = [block("a", region, (-3, -1)), block("b", region, (-1, -2))]
            if problem.c is not None and region[-1].start == 0:
                inputs.append(block("c", region, (-3, -2)))
            pieces.append(Piece(inputs, options, nbytes, region, exact_options=exact))
        return pieces

    def combine(self, problem: Product, outputs: Outputs) -> Any:
        dtype, on_device = problem.arithmetic.dtype, problem.on_device

        def finished_blocks() -> Iterator[tuple[Region, Any]]:
            total = None
            for piece, output in outputs:
                *region, inner = piece.where
                part = received(output, working_dtype(dtype), on_device)
                with np.errstate(all="ignore"):
                    total = self.merge(problem, total, part) if inner.start else part
                if inner.stop == problem.sizes[-1]:
                    yield tuple(region), total

        return assemble(problem.sizes[:-1], finished_blocks(), out=problem.out, on_device=on_device)
