"""The modes of a grid axis under its boundary conditions, and transforms to and from them.

Under periodic, reflecting, zero and Robin edges alike, the modes are ``cos(j * angle + phase)``, and summing
the two neighbours at distance ``a`` multiplies one by ``2 cos(a * angle)``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.matmul.operation import normwise_matmul
from tpuapps.ops.tiling import LANES
from tpuapps.physics.grid.correlation import fft_work
from tpuapps.physics.grid.edges import Edge
from tpuapps.runtime import Target, Work, current_target, spans

# A longer axis would make a basis matrix of gigabytes.
LONGEST_BASIS = 1 << 14
_LARGEST_KEPT_BYTES = 1 << 26
_LEAST_LOOPED_ROWS = 4 * LANES
_WALL_DISTANCE = {"mirror": 0.0, "reflect": 0.5, "odd": 1.0}


@dataclass(frozen=True)
class Axis:
    """An axis whose edges are ``"wrap"``, ``"mirror"``, ``"odd"`` or ``"reflect"``, with no values."""

    size: int
    low: Edge
    high: Edge

    @property
    def has_images(self) -> bool:
        """Whether the field continues beyond the edges as copies of itself, which a Robin edge prevents."""
        return not (self.low.loss or self.high.loss)

    @property
    def period(self) -> int:
        """The length after which the field and its images repeat."""
        if self.low.mode == "wrap":
            return self.size
        between_walls = self.size - 1 + _WALL_DISTANCE[self.low.mode] + _WALL_DISTANCE[self.high.mode]
        return int(between_walls * (2 if self.low == self.high else 4))

    def angles(self) -> np.ndarray:
        """Each mode's change of phase from cell to cell, from the smoothest mode up."""
        order = np.arange(self.size)
        if self.low.mode == "wrap":
            return 2 * np.pi / self.size * ((order + 1) // 2) * np.where(order % 2, -1, 1)
        if not self.has_images:
            return _robin_angles(self)
        zeros = (self.low.mode == "odd") + (self.high.mode == "odd")
        return (order + zeros / 2) * 2 * np.pi / self.period * (1 if self.low == self.high else 2)

    def weights(self, dtype: Any) -> np.ndarray:
        """The cells' weights in the inner product under which the modes are orthogonal."""
        weights = np.ones(self.size, dtype)
        if self.low.mode == "mirror":
            weights[[0, -1]] = 0.5
        return weights


def _phase(edge: Edge, angles: np.ndarray) -> Any:
    if edge.mode in ("wrap", "mirror"):
        return -np.pi / 4 if edge.mode == "wrap" else 0.0  # Hartley's basis, if periodic
    if edge.mode == "odd":
        return angles - np.pi / 2
    # The ghost is (2 - loss) / (2 + loss) times the edge cell.
    return angles / 2 - np.arctan2(edge.loss * np.cos(angles / 2), 2 * np.sin(angles / 2))


@functools.lru_cache(16)
def _robin_angles(axis: Axis) -> np.ndarray:
    """Bisect for the angles at which a mode that starts right at one edge also ends right at the other."""
    turns = np.pi * np.arange(axis.size)
    low, high = np.zeros(axis.size), np.full(axis.size, np.pi)
    for _ in range(80):
        middle = (low + high) / 2
        short = (axis.size - 1) * middle + _phase(axis.low, middle) + _phase(axis.high, middle) < turns
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return high


def _build_basis(axis: Axis, modes: bytes, first: int, stop: int, dtype: np.dtype) -> np.ndarray:
    angles = axis.angles()[np.frombuffer(modes, np.int64)][:, None]
    phases = _phase(axis.low, angles) + np.zeros_like(angles)
    # The sum of cos² over the cells is a geometric series, whose terms are equal at angles of 0 and pi.
    last = (axis.size - 1) * angles + phases
    is_flat = np.abs(np.sin(angles)) < 1e-13
    series = np.sin(axis.size * angles) * np.cos(last + phases) / np.where(is_flat, 1, np.sin(angles))
    squares = np.where(is_flat, axis.size * np.cos(phases) ** 2, (axis.size + series) / 2)
    scales = (squares - (axis.low.mode == "mirror")) ** -0.5
    basis = core.aligned_empty((len(angles), stop - first), dtype)
    for rows in spans(len(angles), 64):
        basis[rows] = scales[rows] * np.cos(angles[rows] * np.arange(first, stop) + phases[rows])
    return basis


_kept_basis = functools.lru_cache(4)(_build_basis)


@dataclass(frozen=True, eq=False)
class Basis:
    """An input that gives the chosen orthonormal ``modes`` of ``axis`` as rows, at these ``cells``.

    Like an FFT's table of factors it depends on the grid alone, so the last few are kept.
    """

    axis: Axis
    modes: np.ndarray
    dtype: np.dtype
    cells: slice | None = None

    @property
    def nbytes(self) -> int:
        return self.axis.size * len(self.modes) * self.dtype.itemsize

    def __call__(self) -> np.ndarray:
        build = _kept_basis if self.nbytes <= _LARGEST_KEPT_BYTES else _build_basis
        cells = self.cells or slice(0, self.axis.size)
        return build(self.axis, self.modes.astype(np.int64).tobytes(), cells.start, cells.stop, self.dtype)


def _product(left: Array, right: Array, precision: str | None) -> Array:
    """A TPU's compiler takes a quarter of the time over a loop of float32 products with few rows."""

    def multiply(rows: Array) -> Array:
        return normwise_matmul(rows, right, precision)

    loops = current_target().compiles_slowly and left.dtype == np.float32 and len(left) >= _LEAST_LOOPED_ROWS
    return core.map_row_blocks(multiply, LANES, left) if loops else multiply(left)


def multiply_axis(field: Array, matrix: Array, axis: int, precision: str | None = None) -> Array:
    """Apply ``matrix`` to every line of ``field`` along ``axis``."""
    before, size, after = field.shape[:axis], field.shape[axis], field.shape[axis + 1 :]
    if not after:
        product = _product(field.reshape(-1, size), matrix.T, precision)
    elif not before:
        product = _product(matrix, field.reshape(size, -1), precision)
    else:
        return core.moveaxis(multiply_axis(core.moveaxis(field, axis, 0), matrix, 0, precision), 0, axis)
    return product.reshape(*before, len(matrix), *after)


def to_modes(
    field: Array, bases: Sequence[Array], axes: Sequence[Axis], precision: str | None = None
) -> Array:
    """The amplitudes of the modes in ``bases``, or without any, those of an FFT of the field's images."""
    if not bases:
        return tnp.fft.rfftn(_with_images(field, axes))
    for index, (basis, axis) in enumerate(zip(bases, axes, strict=True)):
        weighted = basis * axis.weights(basis.dtype) if axis.low.mode == "mirror" else basis
        field = multiply_axis(field, weighted, index, precision)
    return field


def from_modes(
    amplitudes: Array, bases: Sequence[Array], axes: Sequence[Axis], precision: str | None = None
) -> Array:
    if not bases:
        periodic = tnp.fft.irfftn(amplitudes, [axis.period for axis in axes], tuple(range(len(axes))))
        return periodic[tuple(slice(axis.size) for axis in axes)]
    for index in reversed(range(len(bases))):
        amplitudes = multiply_axis(amplitudes, bases[index].T, index, precision)
    return amplitudes


def product_work(shape: Sequence[int], kept: Sequence[int], dtype: np.dtype) -> Work:
    """One transform by products, when only so many modes of each axis are ``kept``."""
    products = sum(math.prod([*kept[: axis + 1], *shape[axis:]]) for axis in range(len(shape)))
    # Reading a basis is what a long thin grid pays for, and so is a share of making it.
    entries = sum(size * count for size, count in zip(shape, kept, strict=True))
    passes = sum(math.prod([*kept[:axis], *shape[axis:]]) for axis in range(len(shape)))
    moved = (2 * passes + entries) * dtype.itemsize
    return Work(products=products, dtype=dtype, bytes_moved=moved, transferred=entries * dtype.itemsize)


def _with_images(field: Array, axes: Sequence[Axis]) -> Array:
    """One period of the field and its mirror images, on which an FFT sees the right boundary."""
    for index, axis in enumerate(axes):
        if axis.low.mode == "wrap":
            continue
        # A mirror at the high edge makes both edges of the low one's kind; unlike ones need a second mirror.
        for edge in [axis.high] if axis.low == axis.high else [axis.high, axis.low]:
            image = core.flip(field, index)
            wall = core.zeros_like(core.slice_axis(field, 0, 1, index))
            if edge.mode == "mirror":
                field = core.concat([field, core.slice_axis(image, 1, -1, index)], index)
            else:
                field = core.concat([field, wall, -image] if edge.mode == "odd" else [field, image], index)
        if axis.low.mode == "odd":
            field = core.concat([field, core.zeros_like(core.slice_axis(field, 0, 1, index))], index)
    return field


def fft_angles(axes: Sequence[Axis]) -> list[np.ndarray]:
    """The angles of the modes of a real FFT of the field and its images."""
    frequencies = [np.fft.fftfreq(axis.period) for axis in axes[:-1]] + [np.fft.rfftfreq(axes[-1].period)]
    return [2 * np.pi * frequency for frequency in frequencies]


def image_work(axes: Sequence[Axis], dtype: np.dtype, target: Target) -> Work:
    """One transform by FFT, of axes that have images."""
    return fft_work([axis.period for axis in axes], dtype, target)


def axis_of(size: int, edges: tuple[Edge, Edge], radius: int = 1) -> Axis | None:
    """The axis whose modes a symmetric stencil of this radius keeps apart, or ``None`` if there is none."""
    if radius == 0 or edges[0].mode == "wrap":
        return Axis(size, Edge("wrap"), Edge("wrap"))
    # One cell out, the nearest cell is also the reflected one, and a constant is the wall of an odd image.
    same_near = {"nearest": "reflect", "constant": "odd"}
    if radius > 1 and any(edge.mode in same_near or edge.loss for edge in edges):
        return None
    modes = ["reflect" if size == 1 and edge.mode == "mirror" else edge.mode for edge in edges]
    low, high = (
        Edge(same_near.get(mode, mode), loss=edge.loss) for mode, edge in zip(modes, edges, strict=True)
    )
    return Axis(size, low, high)
