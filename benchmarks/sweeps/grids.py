"""Filters, time stepping and direct solves, in float32."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks._files import uniform
from benchmarks.sweeps import Draw, Point
from tpuapps import physics
from tpuapps.bench.jobs.grids import agree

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


def points(draw: Draw) -> Iterator[Point]:
    filters = ("shift", "conv", "matmul", "spectral", "host")
    for _ in range(10):
        axes = draw.choice([1, 2, 2, 3])
        taps = draw.size(3, {1: 200, 2: 25, 3: 7}[axes])
        shape = draw.shape(axes, 1e4, min(2e6, 2e8 / taps**axes))
        yield _point(f"correlation of {taps} taps a side", _filter, shape, taps, among=filters)
    for _ in range(3):
        sigma, shape = draw.size(1, 16), draw.shape(2, 3e4, 2e6)
        yield _point(f"Gaussian filter of σ = {sigma}", _blur, shape, sigma, among=filters)
    for varies in (False, True) * 9:
        shape = draw.shape(draw.choice([1, 2, 2, 3]), 1e4, 2e6)
        steps = draw.size(4, min(1000, 1e8 / math.prod(shape)))
        others = (
            ("native",)
            if varies
            else ("spectral", *["matmul"] * (len(shape) == 1 or (len(shape) == 2 and steps < 100)))
        )
        name = f"{steps} heat steps{', varying' * varies}"
        yield _point(name, _heat, shape, steps, varies, among=(*STEPPED, *others))
    for _ in range(6):
        shape, boundary = draw.shape(2, 1e4, 1e6), draw.choice(["dirichlet", "neumann", "periodic"])
        yield _point(f"Poisson, {boundary}", _poisson, shape, boundary, among=("spectral", "matmul", "host"))
    for _ in range(4):
        shape, steps = draw.shape(2, 4e3, 5e5), draw.size(20, 300)
        yield _point(f"{steps} wave steps", _wave, shape, steps, among=("shift", "native"))
    for _ in range(2):
        side, sweeps = 2 * draw.size(32, 256), draw.size(5, 50)
        yield _point(f"{sweeps} Ising sweeps", _ising, (side, side), sweeps, among=("shift", "matmul"))
