"""One level of the CDF 9/7 wavelet transform by lifting, with periodic ends, and its inverse."""

from collections.abc import Iterator
from typing import Any

from tpuapps.bench.workloads import Inputs, Sizes, Workload, written_once

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)
LIFTS = (-1.586134342, -0.05298011854), (0.8829110762, 0.4435068522)
GAIN = 1.149604398


def forward(xp: Any, x: Any) -> Any:
    even, odd = x[0::2], x[1::2]
    for predict, update in LIFTS:
        odd = odd + predict * (even + xp.roll(even, -1, axis=0))
        even = even + update * (odd + xp.roll(odd, 1, axis=0))
    return xp.concat([even * GAIN, odd / GAIN]).T


def inverse(xp: Any, x: Any) -> Any:
    low, high = xp.split(x.T, 2)
    even, odd = low / GAIN, high * GAIN
    for predict, update in reversed(LIFTS):
        even = even - update * (odd + xp.roll(odd, 1, axis=0))
        odd = odd - predict * (even + xp.roll(even, -1, axis=0))
    return xp.stack([even, odd], axis=1).reshape(-1, even.shape[1])


def there_and_back(xp: Any, image: Any) -> tuple[Any, Any]:
    coefficients = forward(xp, forward(xp, image))
    return coefficients, inverse(xp, inverse(xp, coefficients))


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield Workload(f"DWT, {n}²", (inputs.image(n),), *written_once(there_and_back), products=16 * n**2)
