"""Devito as a peer of ``tpuapps.physics``, for benchmarks and tests.

Devito pins NumPy, so it lives in an environment of its own, named by ``TPUAPPS_DEVITO_PYTHON``, and runs this
file as a child process. The operator is built once; each call then copies the input in, runs, and copies the
answer to memory that both processes map.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

MISSING = "Devito is absent: set TPUAPPS_DEVITO_PYTHON to the Python of an environment that has it"


def interpreter() -> str | None:
    """A Python that has Devito, if there is one."""
    return os.environ.get("TPUAPPS_DEVITO_PYTHON") or (
        sys.executable if importlib.util.find_spec("devito") else None
    )


@contextlib.contextmanager
def peer(problem: str, answer_shape: tuple[int, ...], **inputs: Any) -> Iterator[Callable[[], np.ndarray]]:
    """Give a function that solves one of the `_PROBLEMS` in float32, on all cores."""
    python = interpreter()
    if python is None:
        raise RuntimeError(MISSING)
    environment = {**os.environ, "DEVITO_LANGUAGE": "openmp", "DEVITO_LOGGING": "ERROR"}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **inputs)
        answer = np.lib.format.open_memmap(Path(folder, "answer.npy"), "w+", np.float32, answer_shape)
        command = [python, "-P", __file__, problem, folder]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as child:

            def solve() -> np.ndarray:
                assert child.stdin is not None and child.stdout is not None
                print("run", file=child.stdin, flush=True)
                if "done\n" not in iter(child.stdout.readline, ""):
                    raise RuntimeError("Devito stopped; its message is above.")
                return np.array(answer)

            try:
                yield solve
            finally:
                child.kill()  # it may be in the middle of a run that was given up


def _heat(
    devito: Any, u: np.ndarray, rate: np.ndarray, steps: Any, periodic: Any = False
) -> Callable[[], Any]:
    """Explicit heat steps with zeros outside, or periodic. ``rate`` is D dt / dx², a number or a grid."""
    grid = _unit_grid(devito, u.shape)
    field = devito.TimeFunction(name="u", grid=grid, space_order=2)
    if rate.ndim == 0:
        change = float(rate) * field.laplace
    else:
        # The rates of the faces are prepared once, outside the time that is measured.
        padded = np.pad(rate, 1, mode="edge")
        change = 0
        for axis, dimension in enumerate(grid.dimensions):
            face = devito.Function(name=f"face{axis}", grid=grid, space_order=1)
            face.data_with_halo[:] = 2 / (1 / padded + 1 / np.roll(padded, -1, axis))
            change += face * (field.subs(dimension, dimension + dimension.spacing) - field)
            back = (dimension, dimension - dimension.spacing)
            change += face.subs(*back) * (field.subs(*back) - field)
    return _stepped(devito, {field: field + change}, {field: u}, steps, periodic)


def _unit_grid(devito: Any, shape: tuple[int, ...]) -> Any:
    return devito.Grid(shape, extent=tuple(size - 1.0 for size in shape))


def _stepped(
    devito: Any, updates: dict[Any, Any], inputs: dict[Any, np.ndarray], steps: Any, periodic: Any = False
) -> Callable[[], Any]:
    """Take the ``updates`` from the ``inputs``, and give the first field. A periodic grid has two axes."""
    first = next(iter(updates))
    grid, equations = first.grid, [devito.Eq(field.forward, value) for field, value in updates.items()]
    if periodic:
        (x, y), (rows, columns), t = grid.dimensions, grid.shape, grid.stepping_dim
        copies = [
            ((-1, y), (rows - 1, y)),
            ((rows, y), (0, y)),
            ((x, -1), (x, columns - 1)),
            ((x, columns), (x, 0)),
        ]
        equations[:0] = [devito.Eq(f[t, *ghost], f[t, *inner]) for ghost, inner in copies for f in updates]
    operator = devito.Operator(equations, subs=grid.spacing_map)
    start = first.time_order - 1

    def solve() -> Any:
        for function, values in inputs.items():
            function.data[slice(start + 1) if function in updates else slice(None)] = values
        operator(time_m=start, time_M=start + int(steps) - 1)
        return first.data[(start + int(steps)) % (start + 2)]

    return solve


def _diffusion(devito: Any, u: np.ndarray, rate: np.ndarray, steps: Any) -> Callable[[], Any]:
    """The five-point Laplacian times a rate for each cell, with zeros outside."""
    grid = _unit_grid(devito, u.shape)
    field, k = devito.TimeFunction(name="u", grid=grid, space_order=2), devito.Function(name="k", grid=grid)
    return _stepped(devito, {field: field + k * field.laplace}, {field: u, k: rate}, steps)


def _gray_scott(devito: Any, start: np.ndarray, constants: np.ndarray, steps: Any) -> Callable[[], Any]:
    """On a periodic grid. The constants are the two diffusivities, and the rates of feed and kill."""
    grid = _unit_grid(devito, start.shape[1:])
    u, v = (devito.TimeFunction(name=name, grid=grid, space_order=2) for name in "uv")
    of_u, of_v, feed, kill = constants.tolist()
    updates = {
        u: u + of_u * u.laplace - u * v**2 + feed * (1 - u),
        v: v + of_v * v.laplace + u * v**2 - (feed + kill) * v,
    }
    return _stepped(devito, updates, {u: start[0], v: start[1]}, steps, periodic=True)


def _leapfrog(devito: Any, u: np.ndarray, travel: np.ndarray, order: Any, steps: Any) -> Callable[[], Any]:
    """A wave that starts at rest, with zeros outside. ``travel`` is (v dt / dx)² for each cell."""
    grid = _unit_grid(devito, u.shape)
    field = devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=int(order))
    c = devito.Function(name="c", grid=grid)
    return _stepped(
        devito, {field: 2 * field - field.backward + c * field.laplace}, {field: u, c: travel}, steps
    )


def _shot(
    devito: Any,
    velocity: np.ndarray,
    dx: Any,
    dt: Any,
    samples: Any,
    source: Any,
    receivers: Any,
    width: Any,
    with_gradient: bool = False,
) -> Callable[[], Any]:
    """An eighth-order acoustic shot record, with the absorbing layers that ``docs/grids.md`` describes.

    ``with_gradient`` gives that of half the record's squared norm instead, without the model's edge cells.
    The forward operator then keeps the whole wavefield, so the adjoint one computes nothing again.
    """
    dx, dt, width = float(dx), float(dt), int(width)
    shape = tuple(size + 2 * width for size in velocity.shape)
    grid = devito.Grid(shape, extent=tuple((size - 1) * dx for size in shape), origin=(-width * dx,) * 2)
    last, samples = len(samples) - 1, np.append(samples, [0] * with_gradient)
    kept = len(samples) if with_gradient else None
    u = devito.TimeFunction(name="u", grid=grid, time_order=2, space_order=8, save=kept)
    back = devito.TimeFunction(name="back", grid=grid, time_order=2, space_order=8)
    speed = devito.Function(name="speed", grid=grid, space_order=1)
    equation = u.dt2 / speed**2 - u.laplace
    adjoint = back.dt2 / speed**2 - back.laplace
    for dimension, size in zip(grid.dimensions, shape, strict=True):
        position = np.arange(size)
        depth = (position - np.clip(position, width, size - 1 - width)) / width
        loss = devito.Function(name=f"loss_{dimension}", dimensions=(dimension,), shape=(size,), grid=grid)
        outward = devito.Function(
            name=f"out_{dimension}", dimensions=(dimension,), shape=(size,), grid=grid, space_order=2
        )
        loss.data[:] = 7.5 * depth**2 / (width * dx)
        outward.data[:] = np.sign(depth) * loss.data
        equation += 2 * loss * u.dtc / speed + 2 * outward * devito.Derivative(u, dimension, fd_order=2)
        adjoint -= 2 * loss * back.dtc / speed + 2 * devito.Derivative(outward * back, dimension, fd_order=2)
    shot = devito.SparseTimeFunction(name="shot", grid=grid, npoint=1, nt=len(samples), coordinates=[source])
    shot.data[:, 0] = samples
    record = devito.SparseTimeFunction(
        name="record", grid=grid, npoint=len(receivers), nt=len(samples), coordinates=receivers
    )
    update = devito.Eq(u.forward, devito.solve(equation, u.forward))
    injection = shot.inject(field=u.forward, expr=shot * (speed * dt / dx) ** 2)
    operator = devito.Operator([update, injection, record.interpolate(expr=u)], subs=grid.spacing_map)

    def solve() -> Any:
        u.data[:] = 0
        speed.data[:] = np.pad(velocity, width, mode="edge")
        operator(time_m=0, time_M=last, dt=dt)
        return record.data

    if not with_gradient:
        return solve
    gradient = devito.Function(name="gradient", grid=grid)
    steps = [
        devito.Eq(back.backward, devito.solve(adjoint, back.backward)),
        record.inject(field=back.backward, expr=record * (speed * dt) ** 2),
        devito.Inc(gradient, back * u.dt2),
    ]
    backward = devito.Operator(steps, subs=grid.spacing_map)
    inner = (slice(width + 1, -width - 1),) * 2

    def differentiate() -> Any:
        u.data[:2] = back.data[:] = gradient.data[:] = 0
        speed.data[:] = np.pad(velocity, width, mode="edge")
        # A kept wavefield has no step before the first, so the first sample must be zero.
        operator(time_m=1, time_M=last, dt=dt)
        backward(time_m=1, time_M=last, dt=dt)
        return 2 * np.asarray(gradient.data[inner]) / velocity[1:-1, 1:-1] ** 3

    return differentiate


_PROBLEMS: dict[str, Callable[..., Callable[[], Any]]] = {
    "heat": _heat,
    "diffusion": _diffusion,
    "gray-scott": _gray_scott,
    "leapfrog": _leapfrog,
    "shot": _shot,
    "gradient": functools.partial(_shot, with_gradient=True),
}


def _serve(problem: str, folder: str) -> None:
    solve = _PROBLEMS[problem](importlib.import_module("devito"), **np.load(Path(folder, "inputs.npz")))
    answer = np.load(Path(folder, "answer.npy"), mmap_mode="r+")
    for _ in sys.stdin:
        answer[...] = solve()
        print("done", flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
