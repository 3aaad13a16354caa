"""Every strategy of every operation, on its example and on harder problems, against an outside answer."""

import dataclasses
import functools
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
from tpuapps.bench.harness import one_line
from tpuapps.bench.references import REFERENCES
from tpuapps.runtime import operations

_PACKAGES = ("ops", "numpy", "db", "bio", "physics", "linalg", "graph")
# The error allowed, relative to the largest magnitude, by the bytes of a real number. These let pass the
# 49 bits of a TPU's float64, but not the 11 bits of tf32.
_TOLERANCES = {2: 2e-2, 4: 1e-5, 8: 1e-12}
_ON_THE_HOST: dict[str, Any] = {"strict": False, "plan_for": None}
# A label, a maker of the problem, and its answer.
_Trial = tuple[str, Callable[[], Any], Any]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`status` is "ok", "FAILED", or "n/a" where the strategy does not apply to the example or device."""

    operation: str
    strategy: str
    status: str
    detail: str = ""
    seconds: float = 0.0


def library_operations() -> dict[str, ta.Operation]:
    for package in _PACKAGES:
        importlib.import_module(f"tpuapps.{package}")
    prefixes = (*(f"{package}." for package in _PACKAGES), "map_batches")
    return {name: operation for name, operation in sorted(operations().items()) if name.startswith(prefixes)}


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    elif isinstance(result, Mapping):
        result = [result[key] for key in sorted(result, key=repr)]
    elif isinstance(result, pd.DataFrame):
        result = [column for _, column in result.items()]
    if isinstance(result, tuple | list):
        for part in result:
            yield from _arrays(part)
    elif result is not None:
        yield np.asarray(result)


def assert_same(actual: Any, expected: Any) -> None:
    """Integers must be equal, and floats as close as the narrowest of the expected ones allow."""
    actual_parts, expected_parts = list(_arrays(actual)), list(_arrays(expected))
    assert len(actual_parts) == len(expected_parts) > 0, "the results have different parts"
    widths = [part.real.dtype.itemsize for part in expected_parts if part.dtype.kind in "fc"]
    tolerance = _TOLERANCES[min(widths, default=8)]
    for ours, theirs in zip(actual_parts, expected_parts, strict=True):
        assert ours.shape == theirs.shape, f"shape {ours.shape} is not {theirs.shape}"
        if theirs.dtype.kind in "fc":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            # Beside a float, an integer would be rounded before it is compared.
            assert ours.dtype.kind not in "fc", f"{ours.dtype} stands for {theirs.dtype}"
            np.testing.assert_array_equal(ours, theirs)


def reference(operation: ta.Operation) -> Any:
    """The outside answer to the operation's example."""
    assert operation.example is not None, f"{operation.name} has no example"
    return REFERENCES[operation.name].answer(operation.example())


def check(operation: ta.Operation) -> Iterator[Outcome]:
    """Run each strategy of `operation`: tensor programs under the present settings, others on the host."""
    example, known = operation.example, REFERENCES[operation.name]
    assert example is not None
    trials: list[_Trial] = [("the example", example, reference(operation))]
    for number, variant in enumerate(known.variants, 1):
        # A problem may keep values on the device, so each strategy gets a new one.
        make = functools.partial(lambda variant: variant(example()), variant)
        trials.append((f"variant {number}", make, known.answer(make())))
    for name, strategy in operation.strategies.items():
        with ta.config(**({} if strategy.is_tensor_program else _ON_THE_HOST)):
            outcome = _outcome(operation.name, operation.run, name, trials)
        yield outcome


def check_queries() -> Iterator[Outcome]:
    """A filter, a join and sums past 53 bits, in blocks of rows, by each strategy of a query."""
    random = np.random.default_rng(0)
    a, b = (
        pd.DataFrame({name: random.integers(size, size=rows) for name, size in sizes.items()})
        for rows, sizes in ((70_000, {"k": 300, "g": 9, "v": 2**25}), (900, {"k": 300, "h": 7, "w": 2**20}))
    )
    pairs = a[a.v % 5 == 0].merge(b, on="k").eval("total = v * w")
    query = "SELECT g, h, SUM(v * w) FROM a JOIN b USING (k) WHERE v % 5 = 0 GROUP BY g, h ORDER BY g, h"
    trials: list[_Trial] = [
        ("the example", lambda: query, pairs.groupby(["g", "h"]).total.sum().reset_index())
    ]
    for strategy in ("matmul", "gather", "sort"):
        yield _outcome("db.sql", lambda text, how: ta.db.sql(text, a=a, b=b, strategy=how), strategy, trials)


def check_all() -> Iterator[Outcome]:
    for operation in library_operations().values():
        yield from check(operation)
    yield from check_queries()


def _outcome(name: str, run: Callable[[Any, str], Any], strategy: str, trials: list[_Trial]) -> Outcome:
    started, refusals = time.perf_counter(), []
    for label, make, expected in trials:
        try:
            assert_same(run(make(), strategy), expected)
        except ta.UnsupportedError as refusal:
            refusals.append(str(refusal))
        except Exception as error:  # noqa: BLE001 (not a fallback: whatever goes wrong is the report)
            return Outcome(name, strategy, "FAILED", f"{label}: {type(error).__name__}: {one_line(error)}")
    if len(refusals) == len(trials):
        return Outcome(name, strategy, "n/a", refusals[0])
    return Outcome(name, strategy, "ok", seconds=time.perf_counter() - started)
