"""Running one table of expressions on tpuapps and on a reference library, and listing every difference."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS
from tpuapps import backends
from tpuapps.core import tree
from tpuapps.core.dispatch import Trace, tracing

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]


def combinations(dtypes, *, compiled, eager):
    """Parametrise a test by backend, dtype and `compiled`.

    Compiling is slow, so the frameworks get only the listed dtypes, unless TPUAPPS_TEST_ALL_DTYPES is set.
    """
    chosen = [
        pytest.param(backend, dtype, mode == "jit", id=f"{backend}-{dtype}-{mode}")
        for backend in BACKENDS
        for mode, few in (("eager", eager), ("jit", compiled))
        for dtype in (dtypes if backend == "numpy" or os.environ.get("TPUAPPS_TEST_ALL_DTYPES") else few)
    ]
    return pytest.mark.parametrize(("backend", "dtype", "compiled"), chosen, indirect=["backend"])


def sample(dtype, shape=(3, 4), seed=0):
    """Small values with ties and zeros; negative, fractional and imaginary where the dtype allows."""
    dtype = np.dtype(dtype)
    real, imag = np.random.default_rng(seed).integers(0 if dtype.kind in "bu" else -4, 5, (2, *shape))
    values = {"b": real > 1, "f": real * 0.75, "c": real * 0.75 + 1j * imag}.get(dtype.kind, real)
    return np.asarray(values).astype(dtype)


def difference(ours, theirs, roundings=50):
    """Describe how two results differ in nesting, shape, dtype or value, or give None."""
    ours, theirs = ([np.asarray(leaf) for leaf in tree.flatten(result)[0]] for result in (ours, theirs))
    kinds = [[(leaf.shape, leaf.dtype) for leaf in leaves] for leaves in (ours, theirs)]
    if kinds[0] != kinds[1]:
        return f"got {kinds[0]}, expected {kinds[1]}"
    for got, expected in zip(ours, theirs, strict=True):
        if got.dtype.kind in "fc":
            tolerance = roundings * np.finfo(got.dtype).eps
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            same = np.isclose(got, expected, tolerance, tolerance * scale, equal_nan=True)
        else:
            same = got == expected
        if not same.all():
            return f"got {got[~same][:6]}, expected {expected[~same][:6]}"
    return None


def evaluate(cases, arguments, compiled):
    """Each case's result on tpuapps: one function at a time, or all in one program."""

    def run_all(*arrays):
        results = {}
        for name, case in cases.items():
            try:
                results[name] = case(tnp, *arrays)
            except Exception as error:
                error.add_note(f"in the case {name}")
                raise
        return results

    return ta.jit(run_all)(*arguments) if compiled else run_all(*map(tnp.asarray, arguments))


def assert_same(results, expected):
    differences = {name: difference(results[name], expected[name]) for name in expected}
    report = "\n".join(f"{name}: {text}" for name, text in differences.items() if text)
    assert not report, report


@contextlib.contextmanager
def primitives_for_tpu():
    """Trace a TPU's plan, and give a list that gets each primitive's name and operands."""
    steps, backend = [], backends.load("numpy")
    apply = backend.apply

    def spy(name, operands, *others):
        steps.append((name, operands))
        return apply(name, operands, *others)

    with (
        ta.config(backend="numpy", plan_for="tpu-v5e"),
        tracing(Trace(ta.devices()[0])),
        mock.patch.object(backend, "apply", spy),
    ):
        yield steps
