"""Direct solvers for Poisson's equation and its kin, in the eigenbasis of the second difference."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.operands import is_tracing
from tpuapps.physics.grid import checks, eigenbasis
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.eigenbasis import Axis, Basis
from tpuapps.physics.grid.ghosts import along
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    UnsupportedError,
    Work,
    assemble,
    cores,
    like_inputs,
    spans,
)
from tpuapps.runtime.tiling.windows import cut

# With fewer cells in a row, a Python loop over rows costs more than it saves.
_LEAST_SWEPT = 512


@dataclass(frozen=True, eq=False)
class Elliptic:
    """``(sum(couplings * second differences) + diagonal) (u - level) = field - inflow``.

    ``stage`` counts the axes transformed so far, there and back, when the grid is solved in tiles. If
    the medium ``varies``, these describe only a preconditioner.
    """

    field: Any
    inflow: Any
    edges: Edges
    couplings: tuple[float, ...]
    diagonal: float = 0.0
    level: float = 0.0
    stage: int = 0
    varies: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.field.shape)

    @property
    def dtype(self) -> np.dtype:
        return checks.solver_dtype(self.field.dtype)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(filter(None, map(eigenbasis.axis_of, self.shape, self.edges)))

    def eigenvalues(self, angles: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each axis' part of the eigenvalues. All have one sign, so their sum loses no digits."""
        parts = [-4 * c * np.sin(angle / 2) ** 2 for c, angle in zip(self.couplings, angles, strict=True)]
        parts[0] = parts[0] + self.diagonal
        return [along(part.astype(self.dtype), axis, len(parts)) for axis, part in enumerate(parts)]

    def right_side(self, region: tuple[slice, ...]) -> list[Any]:
        arrays = (self.field, self.inflow)
        return [None if array is None else Tile(array, region, dtype=self.dtype) for array in arrays]


def _divided(amplitudes: Array, parts: Sequence[Array]) -> Array:
    """Each mode over its eigenvalue. A constant that no edge pins down is left out."""
    eigenvalues = sum(parts[1:], parts[0])
    return amplitudes * core.where(eigenvalues == 0, 0, 1 / eigenvalues)


def _require_uniform(problem: Elliptic) -> None:
    if problem.varies:
        raise UnsupportedError("a direct solver needs equal cells of one material, and no mask")


def _require_basis(problem: Elliptic) -> None:
    if max(problem.shape) > eigenbasis.LONGEST_BASIS:
        raise UnsupportedError(f"products take axes of up to {eigenbasis.LONGEST_BASIS} cells")


class Spectral(Strategy[Elliptic, Any]):
    """The whole grid at once, by products with the modes or, where that is cheaper, by FFT."""

    name = "spectral"

    @staticmethod
    def kernel(
        field: Array, inflow: Any, parts: Any, level: Array, *bases: Array, axes: tuple[Axis, ...]
    ) -> Array:
        field = field if inflow is None else field - inflow
        amplitudes = _divided(eigenbasis.to_modes(field, bases, axes), parts)
        return eigenbasis.from_modes(amplitudes, bases, axes) + level

    def _cheapest(self, problem: Elliptic, target: Target) -> tuple[str, Work]:
        """The cheaper way to transform, and the work of one transform."""
        methods = {}
        if all(axis.has_images for axis in problem.axes):
            methods["fft"] = eigenbasis.image_work(problem.axes, problem.dtype, target)
        if not methods or max(problem.shape) <= eigenbasis.LONGEST_BASIS:
            _require_basis(problem)
            methods["products"] = eigenbasis.product_work(problem.shape, problem.shape, problem.dtype)
        return min(methods.items(), key=lambda method: target.seconds(method[1]))

    def work(self, problem: Elliptic, target: Target) -> Work:
        _require_uniform(problem)
        return 2 * self._cheapest(problem, target)[1]

    def transforms(self, problem: Elliptic, target: Target) -> tuple[list[Any], list[np.ndarray], int]:
        """The kernel's bases and its parts of the eigenvalues, and the memory that it needs."""
        axes, dtype = problem.axes, problem.dtype
        if self._cheapest(problem, target)[0] == "fft":
            bases, angles = [], eigenbasis.fft_angles(axes)
            nbytes = 5 * math.prod(axis.period for axis in axes) * dtype.itemsize
        else:
            bases = [Basis(axis, np.arange(axis.size), dtype) for axis in axes]
            angles = [axis.angles() for axis in axes]
            nbytes = sum(basis.nbytes for basis in bases) + 4 * math.prod(problem.shape) * dtype.itemsize
        return bases, problem.eigenvalues(angles), nbytes

    def split(self, problem: Elliptic, budget: Budget) -> Sequence[Piece]:
        bases, parts, nbytes = self.transforms(problem, budget.target)
        budget.require(nbytes)
        whole = (slice(None),) * len(problem.shape)
        inputs = [*problem.right_side(whole), parts, problem.dtype.type(problem.level), *bases]
        return [Piece(inputs, {"axes": problem.axes}, nbytes)]

    def combine(self, problem: Elliptic, outputs: Outputs) -> Any:
        return next(outputs)[1]


class Matmul(Strategy[Elliptic, Any]):
    """One axis a round, a few lines and a few modes at a time, for a grid that does not fit in memory."""

    name = "matmul"

    @staticmethod
    def kernel(
        lines: Array, inflow: Any, basis: Array, parts: Any, level: Array, *, axis: int, back: bool
    ) -> Array:
        lines = lines if inflow is None else lines - inflow
        result = eigenbasis.multiply_axis(lines, basis.T if back else basis, axis)
        return result + level if parts is None else _divided(result, parts)

    def work(self, problem: Elliptic, target: Target) -> Work:
        _require_uniform(problem)
        _require_basis(problem)
        trips = len(problem.shape) * Work(
            launches=1, transferred=2 * math.prod(problem.shape) * problem.dtype.itemsize
        )
        return 2 * (eigenbasis.product_work(problem.shape, problem.shape, problem.dtype) + trips)

    def split(self, problem: Elliptic, budget: Budget) -> Sequence[Piece]:
        shape, dtype = problem.shape, problem.dtype
        back, index = divmod(problem.stage, len(shape))
        axis = problem.axes[index]
        line_bytes = axis.size * dtype.itemsize
        budget.require(8 * line_bytes)
        # Half the memory goes to the lines, and the rest to a block of the basis.
        across = (*shape[:index], 1, *shape[index + 1 :])
        half = dataclasses.replace(budget, nbytes=budget.nbytes // 2)
        windows = cut(across, [0] * len(shape), [False] * len(shape), 4 * line_bytes, half)
        block = min(axis.size, budget.batch(axis.size, 2 * line_bytes))
        parts = problem.eigenvalues([each.angles() for each in problem.axes])
        level = dtype.type(problem.level if problem.stage == 2 * len(shape) - 1 else 0)
        nbytes = (block + 4 * math.prod(windows[0].shape)) * line_bytes
        pieces = []
        for outputs in spans(axis.size, block):
            modes = np.arange(axis.size)
            basis = Basis(axis, modes, dtype, outputs) if back else Basis(axis, modes[outputs], dtype)
            for window in windows:
                lines, region = (
                    (*window.region[:index], span, *window.region[index + 1 :])
                    for span in (slice(None), outputs)
                )
                mine = [part[(slice(None),) * n + (region[n],)] for n, part in enumerate(parts)]
                inputs = [
                    *problem.right_side(lines),
                    basis,
                    mine if problem.stage == len(shape) - 1 else None,
                    level,
                ]
                pieces.append(Piece(inputs, {"axis": index, "back": bool(back)}, nbytes, region))
        return pieces

    def combine(self, problem: Elliptic, outputs: Outputs) -> Any:
        parts = ((piece.where, output) for piece, output in outputs)
        return assemble(problem.shape, parts, on_device=is_tracing())

    def resume(self, problem: Elliptic, result: Any) -> Elliptic | None:
        stage = problem.stage + 1
        is_done = stage == 2 * len(problem.shape)
        return None if is_done else dataclasses.replace(problem, field=result, inflow=None, stage=stage)

    def rounds(self, problem: Elliptic, budget: Budget) -> int:
        return 2 * len(problem.shape)


def _transform_steps(axis: Axis) -> float:
    """For each byte, there and back. An FFT is slower the larger the prime factors of its length are."""
    return 1 if 30**20 % axis.period == 0 else 4 if math.factorial(64) % axis.period == 0 else 14


def _eliminate(values: np.ndarray, eigenvalues: np.ndarray, coupling: float) -> None:
    """Solve ``(coupling * second differences along axis 0 + eigenvalues) u = values`` in place.

    This is Thomas' algorithm, with zeros beyond both ends. What it carries from row to row is in 64 bits.
    """
    diagonal = 2 - eigenvalues.astype(np.float64) / coupling
    shares = np.empty(values.shape)
    share = carried = np.zeros(values.shape[1:])
    for row, kept in zip(values, shares, strict=True):
        share = np.divide(1, diagonal - share, out=kept)
        row[...] = carried = (carried - row / coupling) * share
    carried = np.zeros(values.shape[1:])
    for row, share in zip(values[::-1], shares[::-1], strict=True):
        row[...] = carried = row + share * carried


class Host(HostStrategy[Elliptic, Any]):
    """SciPy's sine, cosine and Fourier transforms."""

    def work(self, problem: Elliptic, target: Target) -> Work:
        _require_uniform(problem)
        if any(axis.low != axis.high or not axis.has_images for axis in problem.axes):
            raise UnsupportedError("SciPy has no transform for Robin edges, or for unlike edges on one axis")
        is_swept = self._sweeps(problem)
        steps = sum(map(_transform_steps, problem.axes[is_swept:])) + 1.5 * is_swept
        return Work(host_calls=30, host_steps=math.prod(problem.shape) * problem.dtype.itemsize * steps / 2)

    def _sweeps(self, problem: Elliptic) -> bool:
        """Whether elimination beats a transform along axis 0. Fixed ends keep its pivots away from zero."""
        first = problem.axes[0]
        return (
            first.low.mode == "odd"
            and _transform_steps(first) > 1
            and math.prod(problem.shape[1:]) >= _LEAST_SWEPT
        )

    def run(self, problem: Elliptic) -> np.ndarray:
        from scipy import fft

        axes = problem.axes
        values = np.array(problem.field[(slice(None),) * len(axes)], problem.dtype)
        if problem.inflow is not None:
            values -= problem.inflow
        periodic = [index for index, axis in enumerate(axes) if axis.low.mode == "wrap"]
        walls = {index: axis.low.mode == "odd" for index, axis in enumerate(axes) if index not in periodic}
        angles = [axis.angles() for axis in axes]
        if is_swept := self._sweeps(problem):
            del walls[0]
            angles[0] = np.zeros(1)
        with fft.set_workers(cores() if values.size > 1 << 16 else 1):
            for index, is_odd in walls.items():
                values = (fft.dst if is_odd else fft.dct)(
                    values, 1 if is_odd else 2, axis=index, overwrite_x=True
                )
            if periodic:
                values = fft.rfftn(values, axes=periodic)
                for index, angle in zip(
                    periodic, eigenbasis.fft_angles([axes[i] for i in periodic]), strict=True
                ):
                    angles[index] = angle
            parts = problem.eigenvalues(angles)
            eigenvalues = sum(parts[1:], parts[0])
            if is_swept:
                _eliminate(values, eigenvalues[0], problem.couplings[0])
            else:
                eigenvalues.flat[0] = eigenvalues.flat[0] or np.inf
                values /= eigenvalues
            if periodic:
                values = fft.irfftn(values, [axes[index].size for index in periodic], periodic)
            for index, is_odd in walls.items():
                values = (fft.idst if is_odd else fft.idct)(
                    values, 1 if is_odd else 2, axis=index, overwrite_x=True
                )
        return values + problem.dtype.type(problem.level) if problem.level else values


def elliptic_operation(name: str, example: Callable[[], Elliptic]) -> Operation[Elliptic, Any]:
    operation: Operation[Elliptic, Any] = Operation(name, example=example)
    for strategy in (Spectral, Matmul, Host):
        operation.register(strategy)
    return operation


def solve(operation: Operation[Elliptic, Any], problem: Elliptic, strategy: str, *others: Any) -> Any:
    """The solution, on a device if the field or one of the caller's ``others`` is."""
    if 0 in problem.shape:
        return like_inputs(np.zeros(problem.shape, problem.dtype), problem.field, *others)
    return like_inputs(operation.run(problem, strategy), problem.field, *others)
