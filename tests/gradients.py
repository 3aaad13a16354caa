"""Comparing gradients with central differences."""

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.core import tree


def random_like(x, rng):
    values = rng.normal(size=np.shape(x))
    return values + 1j * rng.normal(size=np.shape(x)) if tnp.result_type(x).kind == "c" else values


def as_scalar(function):
    """`function`, with all its float results added up under fixed weights."""

    def total(*args):
        rng = np.random.default_rng(1)
        results = [tnp.asarray(x) for x in tree.flatten(function(*args))[0]]
        return sum(tnp.sum(tnp.real(x * random_like(x, rng))) for x in results if x.dtype.kind in "fc")

    return total


def assert_gradient(function, *args, step=1e-5, rtol=1e-6, differenced_on="numpy"):
    """The gradient by each argument must give the slope of the plain function in a random direction."""
    total, rng = as_scalar(function), np.random.default_rng(2)
    value, gradients = ta.value_and_grad(total, range(len(args)))(*args)
    with ta.config(backend=differenced_on, strict=False, plan_for="cpu"):
        np.testing.assert_allclose(value, float(total(*map(tnp.asarray, args))), rtol=1e-9, atol=1e-12)
        for n, gradient in enumerate(gradients):
            direction = random_like(args[n], rng)
            ahead, behind = (
                float(total(*(tnp.asarray(x + h * direction if k == n else x) for k, x in enumerate(args))))
                for h in (step, -step)
            )
            slope = np.sum(gradient * direction).real
            np.testing.assert_allclose(
                slope, (ahead - behind) / (2 * step), rtol, 1e-9, err_msg=f"argument {n}"
            )
