"""Stencils and physics solvers on grids of 1 to 3 dimensions."""

from tpuapps.physics.filters.calculus import curl, divergence, gradient
from tpuapps.physics.filters.ndimage import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    laplace,
    sobel,
    uniform_filter,
)
from tpuapps.physics.grid.boundaries import Dirichlet, Neumann, Robin
from tpuapps.physics.io import read_grid
from tpuapps.physics.models.acoustics.wave import WaveResult, ricker, wave
from tpuapps.physics.models.diffusion.heat import heat
from tpuapps.physics.models.diffusion.hotspot import hotspot, hotspot_steady
from tpuapps.physics.models.fluids.boltzmann import LatticeBoltzmannResult, lattice_boltzmann
from tpuapps.physics.models.fluids.flow import FlowResult, flow
from tpuapps.physics.models.ising import IsingResult, ising
from tpuapps.physics.models.potentials.poisson import poisson
from tpuapps.physics.models.staggered.elastic import ElasticResult, elastic
from tpuapps.physics.models.staggered.maxwell import MaxwellResult, maxwell
from tpuapps.physics.plot import animate, plot
from tpuapps.physics.stepping.evolve import EvolveResult, evolve, trajectory
from tpuapps.physics.stepping.points import Probe, Source
from tpuapps.physics.stepping.rules import stencil
from tpuapps.physics.stepping.signals import Series, Time

__all__ = [
    "Dirichlet",
    "ElasticResult",
    "EvolveResult",
    "FlowResult",
    "IsingResult",
    "LatticeBoltzmannResult",
    "MaxwellResult",
    "Neumann",
    "Probe",
    "Robin",
    "Series",
    "Source",
    "Time",
    "WaveResult",
    "animate",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "curl",
    "divergence",
    "elastic",
    "evolve",
    "flow",
    "gaussian_filter",
    "gradient",
    "heat",
    "hotspot",
    "hotspot_steady",
    "ising",
    "laplace",
    "lattice_boltzmann",
    "maxwell",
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
