"""Users' own rules, filters, Poisson's equation and a seismic shot, beside SciPy, NumPy and Devito."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import fft, ndimage

from benchmarks._files import random_grid
from benchmarks._shared import DATA, tpu_estimate
from tpuapps import physics
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.grids import DT, DX, RATE, agree, alloy, devito, plate, shot, survey
from tpuapps.bench.limits import MinimumWork

# The TPU estimates use the same survey.
__all__ = ["DT", "DX", "RECEIVERS", "SOURCE", "WAVELET", "cases"]
(SOURCE,), WAVELET, RECEIVERS = survey(1601).values()
STRICT = {"strict": True}


def _sine_solve(f: np.ndarray) -> np.ndarray:
    line = (-4 * np.sin(np.pi / 2 * np.arange(1, len(f) + 1) / (len(f) + 1)) ** 2).astype(f.dtype)
    return fft.idstn(fft.dstn(f, 1, workers=-1) / (line[:, None] + line), 1, workers=-1)


@functools.cache
def _marmousi() -> np.ndarray:
    return 1000 * physics.read_grid(DATA / "grids/marmousi/vp_marmousi_bi", shape=(1601, 401), raw="<f4")


def _laplacian(u: Any) -> Any:
    return u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0]


@physics.stencil
def diffusion(u: Any, rate: Any) -> Any:
    return u[0, 0] + rate[0, 0] * _laplacian(u)


@physics.stencil
def gray_scott(u: Any, v: Any, of_u: float, of_v: float, feed: float, kill: float) -> Any:
    reaction = u[0, 0] * v[0, 0] ** 2
    return (
        u[0, 0] + of_u * _laplacian(u) - reaction + feed * (1 - u[0, 0]),
        v[0, 0] + of_v * _laplacian(v) + reaction - (feed + kill) * v[0, 0],
    )


@physics.stencil
def leapfrog(u: Any, older: Any, travel: Any) -> Any:
    """Of eighth order in space, so it reads 25 points."""
    laplacian = -205 / 24 * u[0, 0, 0]
    for k, weight in enumerate((8 / 5, -1 / 5, 8 / 315, -1 / 560), 1):
        laplacian += weight * (u[k, 0, 0] + u[-k, 0, 0] + u[0, k, 0] + u[0, -k, 0] + u[0, 0, k] + u[0, 0, -k])
    return 2 * u[0, 0, 0] - older[0, 0, 0] + travel[0, 0, 0] * laplacian, u[0, 0, 0]


def _rules() -> Iterator[Case]:
    """Rules that no eigenbasis serves, so that both programs take every step."""

    def case(
        name: str, run: Any, problem: str, shape: tuple[int, ...], tolerance: float = 1e-5, **inputs: Any
    ) -> Case:
        peers = [devito(problem, shape, tolerance, **inputs)]
        return Case(f"Own rule: {name}, {inputs['steps']:,} steps", run, peers).against({"Devito": 2})

    u, rate = plate(2048), RATE * alloy(2048)
    run = functools.partial(physics.evolve, u, diffusion, 1000, "constant", args=(rate,))
    yield case(
        "5 points and a coefficient grid, 2048²", run, "diffusion", u.shape, u=u, rate=rate, steps=1000
    )

    v, constants = np.float32(0.4) * (u > 0.6), (0.16, 0.08, 0.06, 0.062)
    start = 1 - v, v
    yield case(
        "Gray-Scott, 2048²",
        lambda: physics.evolve(start, gray_scott, 500, "wrap", args=constants)[0],
        *("gray-scott", u.shape),
        tolerance=1e-2,  # the pattern grows from an instability, which amplifies rounding too
        start=start,
        constants=constants,
        steps=500,
    )

    x, y, z = np.ix_(*[np.linspace(-1, 1, 256, dtype=np.float32)] * 3)
    pulse, travel = np.exp(-200 * (x**2 + y**2 + z**2)), 0.1 + 0.05 * np.tanh(9 * x + 2 * y + z)
    yield case(
        "25-point wave, 256³",
        lambda: physics.evolve((pulse, pulse), leapfrog, 200, "constant", args=(travel,))[0],
        *("leapfrog", pulse.shape),
        u=pulse,
        travel=travel,
        order=8,
        steps=200,
    )


def cases() -> Iterator[Case | Figure]:
    yield from _rules()
    weights = random_grid(7, seed=1)
    peer = Peer("ndimage", lambda: lambda: ndimage.correlate(random_grid(4096), weights), goal=5)
    yield Case(
        "7 × 7 correlation, 4096²",
        lambda: physics.correlate(random_grid(4096), weights),
        [peer],
        agree(1e-6),
        STRICT,
        MinimumWork(nbytes=8 * 4096**2, products=49 * 4096**2),  # the grid in and out, and a product a tap
    )
    peer = Peer("ndimage", lambda: lambda: ndimage.gaussian_filter(random_grid(4096), 3))
    yield Case(
        "Gaussian filter, σ = 3, 4096²",
        lambda: physics.gaussian_filter(random_grid(4096), 3),
        [peer],
        agree(1e-6),
        STRICT,
    )
    peer = Peer("SciPy's sine transforms", lambda: lambda: _sine_solve(random_grid(2048)), goal=1 / 1.2)
    yield Case(
        "Poisson 2048²",
        lambda: physics.poisson(random_grid(2048), dx=1, boundary="dirichlet"),
        [peer],
        agree(1e-5),
    )
    if DATA.is_dir():
        yield shot(_marmousi(), 2500).against({"Devito": 1.2}, name="Marmousi shot, 2,500 steps")
        name = "Marmousi shot, 500 steps, tensor program"
        yield shot(_marmousi(), 500).against({"NumPy loop": 5}, name=name, config=STRICT)
    yield tpu_estimate("49-point stencil, 4096²", physics.correlate, random_grid(4096), weights)
