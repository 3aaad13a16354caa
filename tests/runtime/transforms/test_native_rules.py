"""Derivative rules with kernels on the host, which run between compiled programs."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.runtime import custom_vjp

M = np.random.default_rng(0).normal(size=(5, 3))
calls = []


def host_forward(x, scale):
    calls.append("forward")
    return {"y": np.sin(x) * scale}, lambda: (x, scale)


def host_backward(residuals, seed, wanted):
    calls.append(wanted)
    x, scale = residuals()
    return seed["y"] * np.cos(x) * scale, np.sum(seed["y"] * np.sin(x)) if wanted[1] else None


sine = custom_vjp(lambda x, scale: {"y": tnp.sin(x) * scale}, None, host=(host_forward, host_backward))


def chained(m, scale):
    return tnp.sum(sine(sine(m[0] * 2, scale)["y"] + m[1], 3.0)["y"] ** 2) * scale


def batched(m, scale):
    return tnp.sum(ta.vmap(lambda row: sine(row * m[0], scale)["y"])(m) ** 2)


def scanned(m, scale):
    last, all_rows = ta.scan(lambda u, row: (sine(u + row, scale)["y"], u * 2), m[0], m, reverse=True)
    return tnp.sum(last) + tnp.sum(all_rows**2)


@pytest.mark.parametrize("loss", [chained, batched, scanned])
def test_kernels_give_the_gradient_of_the_tensor_program(framework, loss):
    gradient = ta.value_and_grad(loss, (0, 1))
    calls.clear()
    expected = gradient(M, 0.5)
    assert not calls
    with ta.config(strict=False), ta.profile() as profile:
        value, (of_m, of_scale) = gradient(M, 0.5)
    assert (True, True) in calls and profile.steps[0].strategy == "native"
    np.testing.assert_allclose([value, of_scale], [expected[0], expected[1][1]])
    np.testing.assert_allclose(of_m, expected[1][0])


def test_kernels_serve_first_derivatives_of_checked_values(framework):
    calls.clear()
    with ta.config(strict=False):
        assert ta.grad(ta.grad(lambda x: sine(x, 1.0)["y"]))(1.0) == pytest.approx(-np.sin(1))
        with pytest.raises(IndexError):
            ta.grad(lambda x, i: tnp.sum(sine(x[i], 1.0)["y"]))(M, np.array(7))
    assert not calls
