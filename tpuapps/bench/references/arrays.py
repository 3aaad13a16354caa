"""The operators and `map_batches`, by NumPy and SciPy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import fft, signal

from tpuapps.bench.references.known import Known, noise, widened


def _product(problem: Any) -> np.ndarray:
    a, b = widened(problem.a), widened(problem.b)
    if problem.semiring == "plus-norm":
        return ((a[:, :, None] - b) ** 2).sum(axis=1).astype(problem.a.dtype)
    return (a @ b).astype(problem.a.dtype)


def _operands(dtype: Any, side: int) -> Callable[[Any], Any]:
    def variant(problem: Any) -> Any:
        a, b = noise(dtype, 2, side, side)
        return replace(problem, a=a, b=b, arithmetic=replace(problem.arithmetic, dtype=a.dtype))

    return variant


def _correlation(problem: Any) -> np.ndarray:
    padded = np.pad(widened(problem.x), [(0, 0), *problem.padding])
    return signal.correlate(padded, widened(problem.weights)[None], "valid", "direct").astype(problem.x.dtype)


def _image(dtype: Any) -> Callable[[Any], Any]:
    def variant(problem: Any) -> Any:
        x, weights = noise(dtype, 1, 64, 128), noise(dtype, 3, 3)
        return replace(problem, x=x, weights=weights, arithmetic=replace(problem.arithmetic, dtype=x.dtype))

    return variant


def _values(dtype: Any, *shape: int) -> Callable[[Any], Any]:
    return lambda problem: replace(problem, x=noise(dtype, *shape))


def _by_segment(reduce: Callable[..., Any]) -> Known:
    def answer(problem: Any) -> list[np.ndarray]:
        members = [problem.ids == segment for segment in range(problem.count)]
        return [np.array([reduce(column[rows]) for rows in members]) for column in problem.columns]

    def variant(problem: Any) -> Any:
        return replace(problem, columns=tuple(noise(x.dtype, len(x)) for x in problem.columns))

    return Known(answer, variant)


def _beside_the_edges(problem: Any) -> Any:
    """Only the last bits tell which bin these belong to."""
    return replace(problem, x=np.resize(problem.edges * (1 - 1e-12), len(problem.x)))


REFERENCES = {
    "map_batches": Known(
        lambda problem: problem.function(*problem.arrays, *problem.shared),
        lambda problem: replace(problem, arrays=(noise("f8", 20, 3),)),
        lambda problem: replace(problem, arrays=(noise("f4", 256, 128),), shared=(noise("f4", 128, 128),)),
    ),
    "ops.conv": Known(_correlation, _image("f4"), _image("f8"), _image("i4")),
    "ops.cumsum": Known(
        lambda problem: np.cumsum(widened(problem.x), 1).astype(problem.x.dtype),
        *(_values(dtype, 2, 300, 1) for dtype in ("i8", "f4", "f8")),
    ),
    "ops.dft": Known(
        lambda problem: fft.fftn(problem.x, axes=problem.axes), _values("f4", 128, 128), _values("f8", 4, 12)
    ),
    "ops.histogram": Known(lambda problem: np.histogram(problem.x, problem.edges)[0], _beside_the_edges),
    "ops.matmul": Known(_product, *(_operands(dtype, 256) for dtype in ("f4", "f8", "i4", "i8"))),
    "ops.segment_extreme": _by_segment(np.max),
    "ops.segment_sum": _by_segment(np.sum),
    "ops.semiring_matmul": Known(_product, _operands("f4", 64), _operands("i8", 64)),
}
