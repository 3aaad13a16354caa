"""Fixtures for tests whose programs take seconds to compile."""

import pytest

import tpuapps as ta


@pytest.fixture
def planned(framework):
    """Both frameworks and both plans in two runs: JAX with a TPU's plan, and TensorFlow with a CPU's."""
    with ta.config(plan_for="tpu-v5e" if framework == "jax" else "cpu"):
        yield


@pytest.fixture
def on_numpy(request):
    """Keeps a test that asks for no framework from compiling."""
    with ta.config(**{} if "framework" in request.fixturenames else {"backend": "numpy"}):
        yield
