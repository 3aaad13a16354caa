"""One step of speckle-reducing anisotropic diffusion."""

from collections.abc import Iterator
from typing import Any

from tpuapps.bench.workloads import Inputs, Sizes, Workload, written_once

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)


def neighbours(xp: Any, grid: Any) -> tuple[Any, ...]:
    """North, south, west and east, with the edge repeated."""
    padded = xp.pad(grid, 1, mode="edge")
    return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]


def diffuse(xp: Any, image: Any) -> Any:
    level = xp.exp(image / 255)
    speckle = xp.var(level) / xp.mean(level) ** 2
    north, south, west, east = (neighbour - level for neighbour in neighbours(xp, level))
    gradient = (north**2 + south**2 + west**2 + east**2) / level**2
    laplacian = (north + south + west + east) / level
    local = (gradient / 2 - laplacian**2 / 16) / (1 + laplacian / 4) ** 2
    rate = xp.clip(1 / (1 + (local - speckle) / (speckle * (1 + speckle))), 0, 1)
    _, rate_south, _, rate_east = neighbours(xp, rate)
    return xp.log(level + (rate * (north + west) + rate_south * south + rate_east * east) / 8)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield Workload(f"SRAD, {n}²", (inputs.image(n),), *written_once(diffuse))
