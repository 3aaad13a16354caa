"""Complex functions on branch cuts, at extreme sizes and at infinity, against NumPy."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import physics

ANGULAR = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
NAMES = ["exp", "expm1", "log", "log1p", "sqrt", "sign", "abs", *ANGULAR, *("a" + name for name in ANGULAR)]


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.exhaustive)])
def test_special_points(framework, dtype):
    sizes = np.array([0, 1e-30, 0.5, 1, 2, 4, 40, np.inf])
    parts = np.array([*sizes, *-sizes, np.nan])
    z = np.array([complex(x, y) for x in parts for y in parts], dtype)
    results = ta.jit(lambda z: {name: getattr(tnp, name)(z) for name in NAMES})(z)
    for name, ours in results.items():
        with np.errstate(all="ignore"):
            theirs = np.exp(z) - 1 if name == "expm1" else getattr(np, name)(z)
        least = name in ("log1p", "expm1")  # the references lose small arguments
        slack = 30 * np.finfo(dtype).eps * (np.nan_to_num(abs(theirs), posinf=0) + least)
        # C99 leaves the sign of an infinity beside NaN open.
        ours, theirs = (np.where(np.isnan(w), abs(w.real) + 0j, w) for w in (ours, theirs))
        for a, b in ((ours.real, theirs.real), (ours.imag, theirs.imag)):
            with np.errstate(invalid="ignore"):
                agree = (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= slack)
            assert agree.all(), (name, z[~agree])


def test_a_rule_may_use_them(backend):
    u = np.exp(1j * np.arange(5))
    turned = physics.evolve(u, lambda u: u[0] * tnp.exp(0.5j * abs(u[0])), 2)
    np.testing.assert_allclose(turned, u * np.exp(1j))
