"""Fixtures for tests whose programs take seconds to compile."""

import pytest

import tpuapps as ta
from tests.conftest import BACKENDS


@pytest.fixture
def planned(framework):
    """Both frameworks and both plans in two runs: JAX with a TPU's plan, and TensorFlow with a CPU's."""
    with ta.config(plan_for="tpu-v5e" if framework == "jax" else "cpu"):
        yield


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"][:1])
def one_framework(request):
    """For a long run that checks the physics, which is the same on both."""
    pytest.importorskip(request.param)
    with ta.config(backend=request.param):
        yield


@pytest.fixture
def on_numpy(request):
    """Keeps a test that asks for no framework from compiling."""
    with ta.config(
        **{} if {"framework", "one_framework"} & set(request.fixturenames) else {"backend": "numpy"}
    ):
        yield
