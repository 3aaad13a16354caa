"""`ta.jit`: a formula beside the same code in NumPy, and the cost of a call beside the framework's own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.harness import Case, Peer
from tpuapps.bench.limits import MinimumWork
from tpuapps.bench.suites.formulae import black_scholes

OPTIONS = 1 << 24
RATE = 0.02
VOLATILITY = 0.3
# With this many calls in a run, its milliseconds are the microseconds of one call.
CALLS = 1000


@functools.lru_cache(maxsize=1)
def options(dtype: str) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.uniform(low, high, OPTIONS).astype(dtype) for low, high in ((5, 30), (1, 100), (0.25, 10))]


def pricing(dtype: str) -> Case:
    compiled = ta.jit(lambda *arrays: black_scholes(tnp, *arrays, RATE, VOLATILITY))

    def check(ours: Any, theirs: Any) -> None:
        for got, expected in zip(ours, theirs, strict=True):
            assert got.dtype == expected.dtype == dtype
            assert np.abs(got - expected).max() < 1000 * np.finfo(dtype).eps  # prices reach 100

    return Case(
        f"Black-Scholes, 16M options, {dtype}",
        lambda: compiled(*options(dtype)),
        [Peer("NumPy", lambda: lambda: black_scholes(np, *options(dtype), RATE, VOLATILITY), goal=3)],
        check,
        # Three arrays are read and two are written.
        work=MinimumWork(nbytes=5 * OPTIONS * np.dtype(dtype).itemsize),
    )


def multiply_add(a: Any, b: Any) -> Any:
    return a * b + a


def repeatedly(function: Callable[[Any, Any], Any], place: Callable[[np.ndarray], Any]) -> Callable[[], Any]:
    a, b = place(np.arange(64, dtype=np.float32)), place(np.full(64, 0.5, np.float32))

    def run() -> np.ndarray:
        for _ in range(CALLS):
            result = function(a, b)
        return np.asarray(result)

    return run


def frameworks_own() -> Callable[[], Any]:
    if ta.devices()[0].backend == "tensorflow":
        import tensorflow as tf

        return repeatedly(tf.function(multiply_add, jit_compile=True), tf.constant)
    import jax

    return repeatedly(jax.jit(multiply_add), jax.numpy.asarray)


def cases() -> Iterator[Case]:
    yield pricing("float32")
    yield pricing("float64")
    yield Case(
        f"{CALLS:,} warm calls on small device arrays (goal: at most 100 ms more)",
        repeatedly(ta.jit(multiply_add), tnp.asarray),
        [Peer("the framework's own jit", frameworks_own)],
        np.testing.assert_array_equal,
    )
