"""Filters, time stepping and direct solves, in float32."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks._files import uniform
from benchmarks._grids import agree
from benchmarks.sweeps import Point
from tpuapps import physics

Call = Callable[..., Any]
Shape = tuple[int, ...]
STEPPED = ("shift", "blocked")


def _filter(shape: Shape, taps: int) -> Call:
    return functools.partial(physics.correlate, uniform(*shape), uniform(*[taps] * len(shape), seed=1))


def _blur(shape: Shape, sigma: float) -> Call:
    return functools.partial(physics.gaussian_filter, uniform(*shape), sigma)


def _heat(shape: Shape, steps: int, varies: bool) -> Call:
    diffusivity = 0.2 + uniform(*shape, seed=1) if varies else 1.0
    options = {"diffusivity": diffusivity, "dx": 1, "steps": steps, "boundary": "neumann"}
    return functools.partial(physics.heat, uniform(*shape), **options)


def _poisson(shape: Shape, boundary: str) -> Call:
    field = uniform(*shape)
    return functools.partial(physics.poisson, field - field.mean(), dx=1, boundary=boundary)


def _wave(shape: Shape, steps: int) -> Call:
    options = {"dx": 1, "dt": 0.25, "duration": steps / 4, "initial": uniform(*shape, seed=1)}
    velocity = 1 + uniform(*shape)
    return lambda strategy: physics.wave(velocity, **options, strategy=strategy).u


def _ising(shape: Shape, sweeps: int) -> Call:
    return lambda strategy: (
        physics.ising(shape, temperature=2.3, sweeps=sweeps, seed=0, strategy=strategy).spins
    )


def _point(
    name: str, make: Callable[..., Call], shape: Shape, *details: Any, among: tuple[str, ...]
) -> Point:
    size = " × ".join(map(str, shape))
    return Point(f"{name}, {size}", functools.partial(make, shape, *details), among, agree(1e-4))


def points() -> Iterator[Point]:
    filters = ("shift", "conv", "matmul", "spectral", "host")
    for shape, taps in [
        ((128, 128), 3),
        ((2048, 2048), 3),
        ((512, 512), 21),
        ((1 << 20,), 129),
        ((64,) * 3, 5),
    ]:
        yield _point(f"correlation of {taps} taps a side", _filter, shape, taps, among=filters)
    yield _point("Gaussian filter of σ = 12", _blur, (1024, 1024), 12, among=filters)
    for shape, steps in [((1024, 1024), 4), ((1024, 1024), 40), ((256, 256), 400)]:
        yield _point(
            f"{steps} heat steps", _heat, shape, steps, False, among=(*STEPPED, "matmul", "spectral")
        )
    for shape, steps in [((100,) * 3, 10), ((200_000,), 200)]:
        yield _point(f"{steps} heat steps", _heat, shape, steps, False, among=(*STEPPED, "spectral"))
    for shape, steps in [
        ((256, 256), 100),
        ((600, 600), 30),
        ((1536, 1536), 6),
        ((1536, 1536), 60),
        ((96,) * 3, 20),
    ]:
        yield _point(f"{steps} heat steps, varying", _heat, shape, steps, True, among=(*STEPPED, "native"))
    for shape, boundary in [
        ((256, 256), "dirichlet"),
        ((1024, 1024), "dirichlet"),
        ((1024, 1024), "periodic"),
    ]:
        yield _point(f"Poisson, {boundary}", _poisson, shape, boundary, among=("spectral", "matmul", "host"))
    for shape, steps in [((64, 64), 100), ((700, 700), 150)]:
        yield _point(f"{steps} wave steps", _wave, shape, steps, among=("shift", "native"))
    yield _point("20 Ising sweeps", _ising, (256, 256), 20, among=("shift", "matmul"))
