"""Fixtures that run one test on every backend and plan."""

import importlib.util
import os
from pathlib import Path

import pytest

import tpuapps as ta
from tpuapps import backends
from tpuapps.runtime.planning import compilers

BACKENDS = os.environ.get("TPUAPPS_TEST_BACKENDS", "numpy,jax,tensorflow").split(",")
DATA = Path(os.environ.get("TPUAPPS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _use(name, **options):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    with ta.config(backend=name, **options):
        yield name


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend in turn. Small input may still go to the host, unless the test forces a strategy."""
    yield from _use(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name != "numpy"])
def framework(request):
    """JAX and TensorFlow in turn, under `strict`, so that all work runs as compiled tensor programs."""
    yield from _use(request.param, strict=True)


@pytest.fixture(params=["cpu", "tpu-v5e"])
def target(request):
    """Runs the plan of a CPU, then that of a TPU."""
    with ta.config(plan_for=request.param):
        yield request.param


@pytest.fixture
def tpu_compiler_present():
    if compilers.interpreter("tpu") is None:
        pytest.skip("the TPU compiler is absent: set TPUAPPS_TPU_PYTHON to a Python that has jax[tpu]")


@pytest.fixture
def gpu_compiler_present(monkeypatch):
    if compilers.interpreter("gpu") is None:
        pytest.skip("the GPU compiler is absent: set TPUAPPS_GPU_PYTHON to a Python that has jax[cuda13]")
    monkeypatch.setenv("TPUAPPS_EMULATE_BF16", "0")  # so that it gets the programs that a card would


def _need_pallas(language):
    if lacking := backends.load("jax").lacks_kernels(language):
        pytest.skip(lacking)


@pytest.fixture
def with_kernels(request):
    """JAX, if it has Pallas. A test that has an H100 among its parameters needs Triton too."""
    if "jax" not in BACKENDS:
        pytest.skip("fused kernels need JAX")
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    for _ in _use("jax"):
        _need_pallas("triton" if "gpu-h100" in map(str, parameters) else "mosaic")
        yield


@pytest.fixture
def with_triton(with_kernels):
    _need_pallas("triton")


@pytest.fixture
def lowered(with_kernels):
    """The readers of a fused kernel's lowered code."""
    return importlib.import_module("benchmarks._lowered")


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    if not DATA.is_dir():
        pytest.skip(f"no real data at {DATA}: set TPUAPPS_DATA")
    return DATA
