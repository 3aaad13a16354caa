"""A machine that shows an accelerator. The hardware is mocked, and the frameworks are real."""

import logging
import subprocess
import warnings

import numpy as np
import pytest

import tpuapps as ta
from tests.processes import environment, run_python
from tpuapps import backends
from tpuapps.backends import hardware
from tpuapps.runtime import devices
from tpuapps.runtime.planning import compilers


@pytest.fixture
def machine(monkeypatch, framework):
    """An NVIDIA card that no framework has looked for yet. Gives the set of installed distributions."""
    if ta.devices()[0].kind != "cpu":
        pytest.skip("this machine has a real accelerator")
    installed = {"tensorflow"}
    for name, answer in {"shows_tpu": False, "shows_gpu": True, "shows_cuda": True}.items():
        monkeypatch.setattr(hardware, name, lambda answer=answer: answer)
    monkeypatch.setattr(hardware, "has_system_cudnn", lambda: False)
    monkeypatch.setattr(devices, "_has_distribution", installed.__contains__)
    monkeypatch.setattr(devices, "_left_on_cpu", set())
    monkeypatch.setattr(devices, "_find", devices._find.__wrapped__)
    monkeypatch.setitem(backends._loaded, framework, type(backends.load(framework))())
    if framework == "jax":
        monkeypatch.setattr(backends.load("jax"), "is_switched_off", lambda kind: False)
    return installed


def warnings_of_some_work():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert ta.jit(lambda x: x + 1)(np.ones(1)) == 2
            ta.devices()
    return [str(one.message) for one in caught if one.category is RuntimeWarning]


def test_a_default_install_is_told_once_which_extra_it_lacks(machine):
    assert devices.planned_target().kind == "gpu"
    (warning,) = warnings_of_some_work()
    assert 'pip install ".[cuda]"' in warning
    assert devices.planned_target().kind == "cpu"
    with ta.config(device="gpu"), pytest.raises(ta.DeviceError, match=r'pip install "\.\[cuda\]"'):
        ta.numpy.ones(1)


def test_an_idle_tpu_is_reported_too(machine, monkeypatch):
    monkeypatch.setattr(hardware, "best_kind", lambda: "tpu")
    (warning,) = warnings_of_some_work()
    assert 'pip install ".[tpu]"' in warning


def test_with_the_extra_installed_the_advice_is_another(machine, framework):
    machine.add("jax-cuda13-plugin")
    (warning,) = warnings_of_some_work()
    assert "pip install" not in warning
    assert ("nvidia-smi" if framework == "jax" else 'Use backend="jax"') in warning


def test_whoever_chooses_the_cpu_is_not_warned(machine):
    with ta.config(device="cpu"):
        assert warnings_of_some_work() == []


@pytest.mark.parametrize("framework", ["jax"], indirect=True)
@pytest.mark.parametrize("how", ["raised", "logged"])
def test_the_cause_of_a_cuda_failure_is_shown(machine, monkeypatch, caplog, how):
    import jax

    real, calls = jax.local_devices, []

    def local_devices(backend):
        calls.append(backend)
        if len(calls) == 1 and how == "raised":  # whichever platform the first call asks for
            raise RuntimeError("Unable to initialize backend 'cuda': the driver is too old")
        if len(calls) == 1:
            log, plugin = logging.getLogger("jax._src.xla_bridge"), "jax_plugins.xla_cuda13"
            log.error(
                "Exception when calling %s.initialize()", plugin, exc_info=OSError("the driver is too old")
            )
            log.warning(
                "An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed."
            )
        return real(backend=backend)

    monkeypatch.setattr(jax, "local_devices", local_devices)
    (warning,) = warnings_of_some_work()
    assert "the driver is too old" in warning
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    with ta.config(device="gpu"), pytest.raises(ta.DeviceError, match="the driver is too old"):
        ta.numpy.ones(1)
    assert "driver" not in backends.load("jax").start_failures.get("tpu", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["RuntimeWarning: This machine has a GPU", "The backend said: "]),
        ({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}, ["RuntimeWarning", "initialize backend 'cuda'"]),
        ({"JAX_PLATFORMS": "cuda"}, ["DeviceError: The jax backend finds no device", "The backend said: "]),
        ({"JAX_PLATFORMS": "cpu"}, []),
    ],
)
def test_the_real_cuda_plugin_without_a_card(variables, expected):
    if (python := compilers.interpreter("gpu")) is None:
        pytest.skip("the CUDA build of JAX is absent: set TPUAPPS_GPU_PYTHON to a Python that has it")
    script = (
        "import jax._src.hardware_utils as seen, tpuapps as ta; hardware = ta.backends.hardware\n"
        "seen.has_visible_nvidia_gpu = hardware.shows_gpu = hardware.shows_cuda = lambda: True\n"
        "print(ta.numpy.ones(2).sum().device.kind)"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "", "TPUAPPS_BACKEND": "jax", **variables}
    done = subprocess.run([python, "-c", script], env=environment(**hidden), capture_output=True, text=True)
    assert [text for text in expected if text not in done.stderr] == [], done.stderr
    assert done.stdout == ("" if variables.get("JAX_PLATFORMS") == "cuda" else "cpu\n")
    assert expected or "Warning" not in done.stderr
    assert "jaxlib is not installed" not in done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("framework", "is_set"), [("jax", False), ("jax", True), ("tensorflow", False)], indirect=["framework"]
)
def test_a_framework_starts_without_preallocating_and_the_variable_is_put_back(
    framework, is_set, monkeypatch
):
    variable, starter, default = {
        "jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "jax._src.xla_bridge.discover_pjrt_plugins", "false"),
        "tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH", "tensorflow.python.pywrap_tfe.TFE_NewContext", "true"),
    }[framework]
    monkeypatch.delenv(variable, raising=False)
    value = {"true": "false", "false": "true"}[default] if is_set else None
    script = f"""
        import os, pkgutil, tpuapps as ta
        from unittest import mock
        real = pkgutil.resolve_name("{starter}")
        with mock.patch("{starter}", lambda *a: print(os.environ.get("{variable}")) or real(*a)):
            ta.numpy.ones(1)
        print(os.environ.get("{variable}"))
    """
    done = run_python(script, TPUAPPS_BACKEND=framework, **({variable: value} if value else {}))
    assert done.stdout.split() == [value or default, str(value)]
