"""Large results of a CPU's programs, in huge pages as NumPy's are.

XLA writes each result to fresh small pages, whose faults take several times as long as a simple program. So
such a program takes an untouched buffer for each large result, for which Linux has been asked for huge pages.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tpuapps.backends import hardware
from tpuapps.backends.base import Raw, Spec
from tpuapps.backends.jax import internals

_MOST_REUSED_BYTES = 31 << 20


def _nbytes(x: Spec) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def wanted(results: Sequence[Spec], donated: Sequence[Spec]) -> tuple[Spec, ...]:
    """The results that should get a buffer. Some have one already, from a donated argument."""
    # glibc keeps these buffers for each of XLA's threads, which comes to several times a small limit.
    if not hardware.has_huge_pages_on_request() or hardware.spares_memory.get():
        return ()
    large = (x for x in results if _nbytes(x) >= hardware.HUGE_ARRAY_BYTES)
    return tuple((Counter(large) - Counter(donated)).elements())


@functools.lru_cache(maxsize=256)
def allocator(specs: tuple[Spec, ...], handle: Any) -> Callable[[], Sequence[Raw]]:
    """Only XLA's own buffers can be donated, and only a callback's results are left untouched."""
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    untouched = internals.buffer_callback(lambda context, results: None, shapes)
    executable = jax.jit(untouched, out_shardings=internals.on_one_device(handle)).lower().compile()
    # glibc maps fresh memory for any block that is larger than all that it has freed so far.
    np.empty(min(2 * max(map(_nbytes, specs)), _MOST_REUSED_BYTES), np.uint8)

    def allocate() -> Sequence[Raw]:
        # Behind a running program, the callback needs the interpreter's lock, which reading a pointer keeps.
        with jax.debug_nans(False), jax.debug_infs(False):  # untouched memory may hold anything
            buffers = jax.block_until_ready(executable())
        for buffer in buffers:
            hardware.request_huge_pages(buffer.unsafe_buffer_pointer(), buffer.nbytes)
        return buffers

    return allocate
