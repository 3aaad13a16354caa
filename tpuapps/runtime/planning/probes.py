"""A small program for each unit of work, whose time is mostly that unit's."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime.planning.work import Work

_TABLE = 1 << 16
_TRIPS = 2048
_CHANNELS, _TAPS = 32, 5


class Probe(NamedTuple):
    """`function(*inputs)` does `work`, and the first unit in that is the one to be measured."""

    work: Work
    function: Callable[..., Any]
    inputs: Callable[[], tuple[Any, ...]]


def _uniform(*shapes: tuple[int, ...], dtype: Any = np.float32) -> Callable[[], tuple[np.ndarray, ...]]:
    random = np.random.default_rng(0)
    return lambda: tuple((4 * random.random(shape, np.float32)).astype(dtype) for shape in shapes)


def _product(dtype: Any, sums: Any, size: int) -> Probe:
    side = 128 * max(math.isqrt(size) // 128, 1)
    multiply = functools.partial(core.dot, dtype=sums)
    return Probe(Work(products=side**3, dtype=dtype), multiply, _uniform(*[(side, side)] * 2, dtype=dtype))


def _arithmetic(dtype: Any, size: int, rounds: int) -> Probe:
    def mixture(x: Array, y: Array) -> Array:
        for step in range(rounds):
            x, y = core.where(x < y, x * y, x - y), core.maximum(y, x + step)
        return x + y

    return Probe(Work.arithmetic(6 * rounds * size, dtype), mixture, _uniform((size,), (size,), dtype=dtype))


def _stencil(size: int, taps: int) -> Probe:
    side = math.isqrt(size)

    def correlate(x: Array, weights: Array) -> Any:
        return sum(weights[i, j] * x[i : i + side, j : j + side] for i, j in np.ndindex(weights.shape))

    return Probe(Work(shifted=2 * (taps * side) ** 2), correlate, _uniform((side + taps,) * 2, (taps, taps)))


def _copy(size: int) -> Probe:
    return Probe(Work(bytes_moved=12 * size), core.add, _uniform((size,), (size,)))


def _convolution(size: int) -> Probe:
    side = math.isqrt(size // _CHANNELS)
    products = (side * _TAPS * _CHANNELS) ** 2
    shapes = (1, side + _TAPS - 1, side + _TAPS - 1, _CHANNELS), (_TAPS, _TAPS, _CHANNELS, _CHANNELS)
    return Probe(Work(convolved=products, products=products), core.conv, _uniform(*shapes))


def _patches(size: int) -> Probe:
    def side_by_side(x: Array) -> Array:
        return core.swapaxes(core.barrier(core.concat([x[:, :-1], x[:, 1:]], -1))[0], 1, 2)

    return Probe(Work(rearranged=8 * size), side_by_side, _uniform((size // 1024, 33, 32)))


def _fft(size: int) -> Probe:
    transform = functools.partial(core.bind, "fft")
    return Probe(
        Work(butterflies=2 * 10 * size), transform, _uniform((size // 1024, 1024), dtype=np.complex64)
    )


def _factorisation(size: int) -> Probe:
    side = 128 * max(math.isqrt(size) // 1024, 1)
    work = Work(factored=3 * side**2, products=3 * side**3)
    return Probe(work, functools.partial(core.bind, "qr", complete=False), _uniform((1, side, side)))


def _scan(size: int) -> Probe:
    return Probe(Work(scanned=size), functools.partial(core.accumulate, how="add"), _uniform((size,)))


def _indexing(unit: str, function: Callable[..., Array], size: int) -> Probe:
    def inputs() -> tuple[np.ndarray, ...]:
        return np.ones(_TABLE), np.random.default_rng(0).integers(_TABLE, size=size, dtype=np.int32)

    return Probe(Work(**{unit: size}), function, inputs)


def _count(table: Array, indices: Array) -> Array:
    return core.scatter(table, indices, indices.astype(table.dtype), "add")


def _sort(size: int) -> Probe:
    return Probe(Work(sorted=size), core.argsort, _uniform((size,)))


def _roll_often(x: Array) -> Array:
    return core.fori_loop(0, _TRIPS, lambda _, x: core.roll(x, 1, 0) / core.max(x), x)


def device_probes(size: int, in_cache: bool) -> Iterator[Probe]:
    """Probes on arrays of about `size` elements. A unit comes after those that its probe also needs.

    Outside a cache, a probe of arithmetic must do more with each value, or memory would set its pace.
    """
    for dtype, rounds in ((np.float32, 128), (np.float64, 32)):
        yield _product(dtype, dtype, size)
        yield _arithmetic(dtype, size, 8 if in_cache else rounds)
    for narrow, sums in ((core.bfloat16, np.float32), (np.float16, np.float32), (np.int8, np.int32)):
        yield _product(narrow, sums, size)
    yield _product(np.int32, np.int32, size)
    yield _stencil(size, 7 if in_cache else 11)
    for make in (_copy, _convolution, _patches, _fft, _factorisation, _scan, _sort):
        yield make(size)
    yield _indexing("gathered", core.gather, size)
    yield _indexing("scattered", _count, size)
    yield Probe(Work(loop_trips=_TRIPS), _roll_often, _uniform((512,)))


def host_probes() -> Iterator[Probe]:
    """NumPy's work."""
    size = 1 << 18
    yield Probe(Work(host_calls=1), functools.partial(np.pad, pad_width=1), _uniform((8, 8)))
    yield Probe(Work(host_steps=size), np.matmul, _uniform((64, 64), (64, 64), dtype=np.int64))
    yield Probe(Work(host_bytes=256 * size), np.copy, _uniform((64 * size,)))
    yield Probe(Work(host_sorted=size), functools.partial(np.argsort, kind="stable"), _uniform((size,)))
