"""Every operator, by shape and dtype. One-hot products and comparisons, which are for a TPU, get few rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.sweeps import Point
from tpuapps import ops

Shape = tuple[int, ...]


def _values(shape: Shape, dtype: str) -> np.ndarray:
    return (np.random.default_rng(0).random(shape) * 100).astype(dtype)


def _close(ours: Any, theirs: Any) -> None:
    ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if ours.dtype.kind in "biu":
        assert np.array_equal(ours, theirs)
    else:
        assert np.abs(ours - theirs).max() <= 100 * np.finfo(ours.dtype).eps * np.abs(theirs).max()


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


def points() -> Iterator[Point]:
    for rows, inner, columns, dtype in [
        (256, 256, 256, "float32"),
        (1500, 1500, 1500, "float32"),
        (3000, 3000, 3000, "float32"),
        (1000, 1000, 1000, "float64"),
        (2048, 2048, 2048, "complex64"),
        (100_000, 64, 16, "float32"),
        (4000, 4000, 1, "float32"),
        (100, 100, 100, "int64"),
        (400, 400, 400, "int32"),
        (3000, 3000, 1, "int64"),
    ]:
        yield _point(ops.matmul, [(rows, inner), (inner, columns)], dtype, "host matmul")
    for semiring, side, inner, dtype in [
        ("plus-mul", 500, 500, "float32"),
        ("or-and", 500, 500, "bool"),
        ("plus-norm", 2000, 3, "int32"),
        ("plus-norm", 500, 128, "int32"),
    ]:
        shapes = [(side, inner), (inner, side)]
        yield _point(ops.semiring_matmul, shapes, dtype, "sweep matmul", semiring=semiring)
    for grid, window, dtype, strategies in [
        ((64, 64), (3, 3), "float32", "host shift"),
        ((1500, 1500), (3, 3), "float32", "shift conv matmul"),
        ((1000, 1000), (9, 9), "float64", "shift conv matmul"),
        ((500, 500), (21, 21), "float32", "shift conv matmul"),
        ((1_000_000,), (101,), "float32", "shift conv matmul"),
        ((400, 400), (41, 41), "float32", "shift conv matmul"),
        ((300_000,), (501,), "float64", "shift conv matmul"),
        ((64, 64, 64), (7, 7, 7), "float32", "shift conv matmul"),
        ((100, 100, 100), (3, 3, 3), "int32", "shift matmul"),
    ]:
        yield _point(ops.conv, [grid, window], dtype, strategies)
    yield _point(ops.conv, [(8, 64, 64, 32), (3, 3, 32, 32)], "float32", "conv matmul", channels=True)
    for function, shape, count, dtype, strategies in [
        (ops.segment_sum, (20_000,), 16, "int32", "host scatter matmul"),
        (ops.segment_sum, (500_000,), 1000, "float64", "host scatter"),
        (ops.segment_sum, (2_000_000,), 1_000_000, "int64", "host scatter"),
        (ops.segment_sum, (100_000, 16), 1000, "float32", "host scatter"),
        (ops.segment_count, (3_000_000,), 1000, "int64", "host scatter"),
        (ops.segment_min, (200_000,), 4, "int32", "host scatter compare"),
        (ops.segment_max, (2_000_000,), 10_000, "float64", "host scatter"),
    ]:
        yield _segment_point(function, shape, count, dtype, strategies)
    yield _point(ops.histogram, [(50_000,)], "float32", "host scatter matmul")
    yield _point(ops.histogram, [(2_000_000,)], "float64", "host scatter", bins=1000)
    for shape, dtype, axis in [
        ((100_000,), "float32", 0),
        ((3_000_000,), "float32", 0),
        ((2_000_000,), "int64", 0),
        ((1500, 1500), "float64", 0),
        ((1500, 1500), "float32", 1),
    ]:
        yield _point(ops.cumsum, [shape], dtype, "host scan matmul", axis=axis)
    for shape, dtype, axes in [
        ((4096,), "float32", -1),
        ((1 << 20,), "complex64", -1),
        ((100_003,), "float64", -1),
        ((30_000, 32), "complex64", -1),
        ((1000, 1000), "float64", None),
        ((2000, 1000), "float32", -1),
        ((200_000, 8), "float64", -1),
    ]:
        yield _point(ops.dft, [shape], dtype, "host spectral matmul", axes=axes)
