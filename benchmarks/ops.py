"""The matrix-unit operators beside NumPy, pandas and DuckDB, and the TPU compiler's estimates for them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._shared import tpu_estimate
from tpuapps import ops
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.products import exact_product, integer_matrices
from tpuapps.bench.limits import MinimumWork

GROUPS = 1024


@functools.cache
def _matrices(size: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return generator.random((size, size)).astype(dtype), generator.random((size, size)).astype(dtype)


@functools.cache
def _rows(count: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return (generator.random(count) * 1000).astype(dtype), generator.integers(GROUPS, size=count)


def _blocked_min_plus(a: np.ndarray, b: np.ndarray, block: int = 64) -> np.ndarray:
    """In place, on blocks of rows that stay in the cache."""
    result = np.full((len(a), b.shape[1]), np.inf, a.dtype)
    terms = np.empty((block, b.shape[1]), a.dtype)
    for start in range(0, len(a), block):
        rows = result[start : start + block]
        for k in range(len(b)):
            np.add(a[start : start + block, k, None], b[k], out=terms)
            np.minimum(rows, terms, out=rows)
    return result


def _product_case(
    name: str, ours: Callable[..., Any], theirs: Callable[..., Any], size: int, dtype: str, goal: float | None
) -> Case:
    def check(mine: np.ndarray, other: np.ndarray) -> None:
        assert mine.dtype == other.dtype
        if theirs is np.matmul and dtype == "float32":
            np.testing.assert_allclose(mine, other, rtol=1e-5)
        else:
            np.testing.assert_array_equal(mine, other)

    peer = Peer("NumPy", lambda: functools.partial(theirs, *_matrices(size, dtype)), goal=goal)
    work = MinimumWork(
        products=size**3, itemsize=np.dtype(dtype).itemsize, is_matrix_product=theirs is np.matmul
    )
    return Case(name, lambda: ours(*_matrices(size, dtype)), [peer], check, work=work)


def _sum_case(count: int, dtype: str) -> Case:
    def frame() -> pd.DataFrame:
        return pd.DataFrame(dict(zip(("v", "k"), _rows(count, dtype), strict=True)))

    def with_pandas() -> Callable[[], Any]:
        table = frame()
        return lambda: table.groupby("k")["v"].sum().to_numpy()

    def with_duckdb() -> Callable[[], Any]:
        import duckdb

        connection = duckdb.connect()
        connection.register("t", frame())
        return lambda: connection.sql("SELECT SUM(v) AS s FROM t GROUP BY k ORDER BY k").fetchnumpy()["s"]

    return Case(
        f"segment_sum, {count >> 20}M {dtype} rows, {GROUPS:,} groups",
        lambda: ops.segment_sum(*_rows(count, dtype), GROUPS),
        [Peer("pandas", with_pandas, goal=2), Peer("DuckDB", with_duckdb, needs=("duckdb",), goal=1)],
        functools.partial(np.testing.assert_allclose, rtol=1e-12),
        work=MinimumWork(nbytes=16 * count),  # each id and each value is read once
    )


def _estimates() -> Iterator[Figure]:
    # A plan depends on shapes and dtypes, so operands that take no memory will do.
    square = np.broadcast_to(0.0, (4096, 4096))
    yield tpu_estimate("float64 product, 4096³", ops.matmul, square, square)
    ids = np.broadcast_to(np.int32(0), 4 << 20)
    for dtype in ("int32", "float64"):
        name = f"segment_sum, 4M {dtype} rows, {GROUPS:,} groups"
        yield tpu_estimate(name, ops.segment_sum, np.broadcast_to(np.zeros((), dtype), len(ids)), ids, GROUPS)
    grid, weights = np.broadcast_to(np.float32(0), (4102, 4102)), np.ones((7, 7), np.float32)
    yield tpu_estimate("float32 conv, 7 × 7 on 4096²", ops.conv, grid, weights)


def cases() -> Iterator[Case | Figure]:
    min_plus = functools.partial(ops.semiring_matmul, semiring="min-plus")
    # The goal is for the tensor program. On a CPU, "auto" hands this product to NumPy, which is faster.
    as_program = functools.partial(ops.matmul, strategy="matmul")
    yield _product_case("float32 product, 4096², tensor program", as_program, np.matmul, 4096, "float32", 0.8)
    yield _product_case("float32 product, 4096², auto", ops.matmul, np.matmul, 4096, "float32", None)
    yield exact_product(*integer_matrices(1024)).against({"NumPy": 20})
    yield _product_case("min-plus product, 1024² float32", min_plus, _blocked_min_plus, 1024, "float32", 5)
    yield _sum_case(16 << 20, "float64")
    yield _sum_case(16 << 20, "int64")
    yield from _estimates()
