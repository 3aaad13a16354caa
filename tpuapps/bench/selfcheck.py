"""Every strategy of every operation, on its example, against a reference computed on the host."""

import contextlib
import dataclasses
import importlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

import tpuapps as ta
from tpuapps.runtime import operations
from tpuapps.runtime.strategy import HOST

_PACKAGES = ("ops", "numpy", "db", "bio", "physics", "linalg", "graph")
# The error allowed, relative to the largest magnitude, by the bytes of a real number.
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}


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
    """Compare two results of an operation: integers exactly, floats as its narrowest ones allow."""
    actual_parts, expected_parts = list(_arrays(actual)), list(_arrays(expected))
    assert len(actual_parts) == len(expected_parts) > 0, "the results have different parts"
    widths = [part.real.dtype.itemsize for part in actual_parts + expected_parts if part.dtype.kind in "fc"]
    tolerance = _TOLERANCES[min(widths, default=8)]
    for ours, theirs in zip(actual_parts, expected_parts, strict=True):
        assert ours.shape == theirs.shape, f"shape {ours.shape} is not {theirs.shape}"
        if theirs.dtype.kind in "fc":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def reference(operation: ta.Operation) -> Any:
    """The example's answer from pandas, SciPy or NumPy, or else from its kernels run by NumPy."""
    assert operation.example is not None, f"{operation.name} has no example"
    with ta.config(
        backend="numpy", device="cpu", strict=False, plan_for=None, cluster=None, precision="highest"
    ):
        if HOST in operation.strategies:
            with contextlib.suppress(ta.UnsupportedError):  # the host has no form of this example
                return operation.run(operation.example(), HOST)
        return operation.run(operation.example())


def check(operation: ta.Operation) -> Iterator[Outcome]:
    """Run each tensor strategy of `operation` under the present settings."""
    assert operation.example is not None
    expected = reference(operation)
    for name, strategy in operation.strategies.items():
        if not strategy.is_tensor_program:
            continue
        started = time.perf_counter()
        try:
            assert_same(operation.run(operation.example(), name), expected)
        except ta.UnsupportedError as refusal:
            yield Outcome(operation.name, name, "n/a", str(refusal))
        except Exception as error:  # noqa: BLE001 (not a fallback: whatever goes wrong is the report)
            yield Outcome(
                operation.name,
                name,
                "FAILED",
                f"{type(error).__name__}: {' '.join(str(error).split())[:300]}",
            )
        else:
            yield Outcome(operation.name, name, "ok", seconds=time.perf_counter() - started)
