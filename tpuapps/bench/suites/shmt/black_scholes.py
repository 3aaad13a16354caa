"""Option prices at one rate and volatility."""

from collections.abc import Iterator

from tpuapps.bench.suites.formulae import black_scholes
from tpuapps.bench.workloads import Inputs, Sizes, Workload, written_once

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    options = (inputs.uniform(low, high, n, n) for low, high in ((5, 30), (1, 100), (0.25, 10)))
    yield Workload(f"Black-Scholes, {n}²", (*options, 0.02, 0.3), *written_once(black_scholes))
