"""Option prices. Rates, volatilities and terms are drawn at random, in place of PARSEC's table."""

from collections.abc import Iterator

from tpuapps.bench.suites.formulae import black_scholes
from tpuapps.bench.workloads import Inputs, Sizes, Workload, written_once

SIZES = Sizes(1 << 12, 1 << 22, 1 << 28, lambda n: 100 * n)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    ranges = (1, 65536), (1, 65536), (0.05, 1), (0.02, 0.1), (0.05, 0.65)
    arguments = tuple(inputs.uniform(low, high, n) for low, high in ranges)
    yield Workload(f"Black-Scholes, {n:,} options", arguments, *written_once(black_scholes))
