"""Checkerboard Metropolis sweeps below the critical temperature. Two random runs agree only statistically."""

from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(128, 1024, 8192, lambda n: 60 * n**2)
TEMPERATURE, SWEEPS = 2.0, 60


def with_tpuapps(spins: np.ndarray) -> float:
    run = physics.ising(spins.shape, temperature=TEMPERATURE, sweeps=SWEEPS, seed=0, spins=spins)
    return run.magnetization[SWEEPS // 2 :].mean()


def with_numpy(spins: np.ndarray) -> float:
    random, colours, means = np.random.default_rng(0), np.indices(spins.shape).sum(axis=0) % 2, []
    for _ in range(SWEEPS):
        draws = random.random(spins.shape, np.float32)
        for colour in (0, 1):
            near = sum(np.roll(spins, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            flips = (colours == colour) & (draws < np.exp(spins * near * np.float32(-2 / TEMPERATURE)))
            spins = np.where(flips, -spins, spins)
        means.append(spins.mean())
    return float(np.mean(means[SWEEPS // 2 :]))


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    start, baseline = np.ones((n, n), np.int8), Baseline("NumPy", with_numpy)
    yield Workload(f"Ising, {n}², {SWEEPS} sweeps", (start,), with_tpuapps, baseline, tolerance=2 / n)
