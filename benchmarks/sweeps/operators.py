"""Every operator, by shape and dtype. One-hot products and comparisons, which are for a TPU, get few rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from benchmarks.sweeps import Draw, Point
from tpuapps import ops

Shape = tuple[int, ...]


def _values(shape: Shape, dtype: str) -> np.ndarray:
    return (np.random.default_rng(0).random(shape) * 100).astype(dtype)


def _close(ours: Any, theirs: Any, roundings: float = 100) -> None:
    ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if ours.dtype.kind in "biu":
        assert np.array_equal(ours, theirs)
    else:
        scale = np.abs(theirs[np.isfinite(theirs)]).max()  # an empty segment's maximum is −inf
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=roundings * np.finfo(ours.dtype).eps * scale)


def _point(
    function: Callable[..., Any], shapes: list[Shape], dtype: str, strategies: str, **options: Any
) -> Point:
    def prepare() -> Callable[..., Any]:
        return functools.partial(function, *(_values(shape, dtype) for shape in shapes), **options)

    details = [dtype, " with ".join("×".join(map(str, shape)) for shape in shapes)]
    details += [f"{name}={value}" for name, value in options.items()]
    return Point(f"{function.__name__}, {', '.join(details)}", prepare, strategies.split(), _close)


def _segment_point(
    function: Callable[..., Any], shape: Shape, count: int, dtype: str, strategies: str
) -> Point:
    def prepare() -> Callable[..., Any]:
        ids = np.random.default_rng(1).integers(count, size=shape[0])
        values = [] if function is ops.segment_count else [_values(shape, dtype)]
        return functools.partial(function, *values, ids, count)

    name = f"{function.__name__}, {dtype}, {'×'.join(map(str, shape))} in {count:,} segments"
    return Point(name, prepare, strategies.split(), _close)


def points(draw: Draw) -> Iterator[Point]:
    for _ in range(10):
        dtype = draw.choice(["float32", "float64", "complex64", "int32", "int64"])
        rows, inner, columns = draw.shape(3, 1e5, 2e8 if dtype[0] == "i" else 4e9, longest=4000)
        yield _point(ops.matmul, [(rows, inner), (inner, columns)], dtype, "host matmul")
    for _ in range(6):
        semiring, dtype = draw.choice([("plus-mul", "float32"), ("or-and", "bool"), ("plus-norm", "int32")])
        side, inner = draw.size(100, 1500), draw.size(2, 400)
        shapes = [(side, inner), (inner, side)]
        yield _point(ops.semiring_matmul, shapes, dtype, "sweep matmul", semiring=semiring)
    for _ in range(14):
        axes, dtype = draw.choice([1, 2, 2, 3]), draw.choice(["float32", "float32", "float64"])
        taps = draw.size(3, {1: 500, 2: 31, 3: 7}[axes])
        grid = tuple(side + taps for side in draw.shape(axes, 5e3, min(2e6, 3e8 / taps**axes)))
        strategies = "shift conv matmul" + " host" * (math.prod(grid) * taps**axes < 2e7)
        yield _point(ops.conv, [grid, (taps,) * axes], dtype, strategies)
    for _ in range(12):
        function = draw.choice([ops.segment_sum, ops.segment_sum, ops.segment_count, ops.segment_max])
        width = () if function is ops.segment_count else draw.choice([(), (), (8,)])
        rows = draw.size(1e4, 4e6 / math.prod(width))
        count, dtype = draw.size(4, rows), draw.choice(["int32", "int64", "float32", "float64"])
        dense = " compare" if function is ops.segment_max else " matmul"
        strategies = "host scatter" + dense * (rows * count * math.prod(width) < 2e6)
        yield _segment_point(function, (rows, *width), count, dtype, strategies)
    for _ in range(4):
        size, dtype = draw.size(1e4, 4e6), draw.choice(["float32", "float64"])
        strategies = "host scatter" + " matmul" * (size < 1e5)
        yield _point(ops.histogram, [(size,)], dtype, strategies, bins=draw.size(10, 1000))
    for _ in range(6):
        shape, dtype = draw.shape(draw.choice([1, 2]), 2e4, 4e6), draw.choice(["float32", "float64", "int64"])
        point = _point(ops.cumsum, [shape], dtype, "host scan matmul", axis=draw.randrange(len(shape)))
        # NumPy adds float64 values one after another, so its error grows as the root of their number.
        roundings = max(100, max(shape) ** 0.5) if dtype == "float64" else 100
        yield dataclasses.replace(point, check=functools.partial(_close, roundings=roundings))
    for _ in range(10):
        shape = draw.shape(draw.choice([1, 2, 2]), 4e3, 1e6)
        shape = tuple(map(next_fast_len, shape)) if draw.random() < 0.7 else shape
        dtype = draw.choice(["float32", "float64", "complex64"])
        yield _point(ops.dft, [shape], dtype, "host spectral matmul", axes=draw.choice([-1, None]))
