"""A device's limits, and how near to them a piece of work comes."""

import dataclasses
import functools
import timeit

import numpy as np

from tpuapps.runtime import Target, cores, fork_join

_SIDE = 1024  # many short trials find an idle moment on a shared machine
_BYTES = 1 << 29  # far more than a cache holds


@dataclasses.dataclass(frozen=True)
class MinimumWork:
    """What an algorithm cannot avoid: `nbytes` read or written, and `products` on values of `itemsize` bytes.

    A product is a multiply-add, or any other two arithmetic operations. Only those of a matrix product can
    use a matrix unit. Unlike the planner's `Work`, this does not depend on the strategy or the device.
    """

    nbytes: float = 0
    products: float = 0
    itemsize: int = 4
    is_matrix_product: bool = False


@functools.cache
def product_rate() -> float:
    """float32 multiply-adds a second, as BLAS reaches them on all cores."""
    square = np.ones((_SIDE, _SIDE), np.float32)
    return _SIDE**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=40))


@functools.cache
def bandwidth() -> float:
    """Bytes a second that all cores together read from memory."""
    parts = np.array_split(np.ones(_BYTES, np.uint8), cores())
    return _BYTES / min(timeit.repeat(lambda: fork_join(np.max, parts), number=1, repeat=5))


def roofline(work: MinimumWork, accelerator: Target | None = None) -> tuple[float, str]:
    """The least time that the tighter limit allows, and that limit: an accelerator's peaks, or this CPU's."""
    if accelerator is None:
        # A vector register holds more of a narrower type.
        rate, speed = product_rate() * 4 / work.itemsize, bandwidth()
    elif work.is_matrix_product:
        rate, speed = max(accelerator.product_rates.values()), accelerator.bandwidth
    else:
        rate, speed = accelerator.elementwise_rate, accelerator.bandwidth
    computing = work.products / rate, f"{rate / 1e9:,.0f} G products/s"
    return max(computing, (work.nbytes / speed, f"{speed / 1e9:,.0f} GB/s"))
