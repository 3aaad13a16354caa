"""Stencils and physics solvers on grids of 1 to 3 dimensions."""

from tpuapps.physics.boundaries import Dirichlet, Neumann, Robin
from tpuapps.physics.calculus import curl, divergence, gradient
from tpuapps.physics.chips import hotspot, hotspot_steady
from tpuapps.physics.diffusion import heat
from tpuapps.physics.elliptic import poisson
from tpuapps.physics.files import read_grid
from tpuapps.physics.filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    laplace,
    sobel,
    uniform_filter,
)
from tpuapps.physics.fluids import FlowResult, flow
from tpuapps.physics.pictures import animate, plot
from tpuapps.physics.rules import stencil
from tpuapps.physics.spins import IsingResult, ising
from tpuapps.physics.stepping import evolve, trajectory
from tpuapps.physics.waves import WaveResult, ricker, wave

__all__ = [
    "Dirichlet",
    "FlowResult",
    "IsingResult",
    "Neumann",
    "Robin",
    "WaveResult",
    "animate",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "curl",
    "divergence",
    "evolve",
    "flow",
    "gaussian_filter",
    "gradient",
    "heat",
    "hotspot",
    "hotspot_steady",
    "ising",
    "laplace",
    "plot",
    "poisson",
    "read_grid",
    "ricker",
    "sobel",
    "stencil",
    "trajectory",
    "uniform_filter",
    "wave",
]
