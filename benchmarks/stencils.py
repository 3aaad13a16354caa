"""Filters, Poisson's equation and a seismic shot, beside SciPy, NumPy and Devito."""

import functools
from collections.abc import Iterator

import numpy as np
from scipy import fft, ndimage

from benchmarks._files import random_grid
from benchmarks._shared import DATA, tpu_estimate
from tpuapps import physics
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.grids import DT, DX, agree, shot, survey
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


def cases() -> Iterator[Case | Figure]:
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
