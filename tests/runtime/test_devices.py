"""Finding devices. No accelerator is present, so the frameworks' answers about GPUs and TPUs are mocked."""

import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tpuapps as ta
from tests.processes import run_python
from tests.runtime.toy import SQUARES
from tpuapps import backends
from tpuapps.backends import hardware
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import Settings

BOTH = ["jax", "tensorflow"]


@pytest.fixture
def no_tpu(monkeypatch):
    for name in (*hardware._TPU_VARIABLES, "TPU_SKIP_MDS_QUERY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(hardware, "_has_tpu_files", lambda: False)


def test_every_backend_lists_the_cpu(backend):
    cpu = ta.devices()[-1]
    assert (cpu.kind, cpu.backend) == ("cpu", backend)
    assert cpu.memory > 2**20
    with ta.config(backend="auto"), ta.config(device=cpu):
        assert ta.numpy.ones(1).device == cpu


@pytest.mark.parametrize("device", ["gpu:63", "tpu:63", "cpu:63"])
def test_an_absent_device_is_an_error_even_for_small_input(backend, device):
    with ta.config(device=device), pytest.raises(ta.DeviceError, match=f'"{device}".*finds only.*"cpu"'):
        SQUARES(np.arange(3))


@pytest.mark.parametrize(
    ("installed", "imported", "started", "reaching", "chosen"),
    [
        (BOTH, [], [], [], "jax"),
        (["tensorflow"], [], [], [], "tensorflow"),
        (BOTH, ["tensorflow"], [], [], "tensorflow"),
        (BOTH, BOTH, ["tensorflow"], [], "tensorflow"),
        (BOTH, BOTH, ["tensorflow", "jax"], BOTH, "tensorflow"),
        (BOTH, ["jax"], [], ["tensorflow"], "tensorflow"),
        (BOTH, ["tensorflow"], ["tensorflow"], ["jax"], "jax"),
    ],
)
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_the_automatic_backend(monkeypatch, no_tpu, installed, imported, started, reaching, chosen, device):
    monkeypatch.setattr(backends, "is_installed", installed.__contains__)
    monkeypatch.setattr(backends, "is_imported", imported.__contains__)
    monkeypatch.setattr(backends, "started", lambda: started)
    monkeypatch.setattr(hardware, "shows_gpu", lambda: bool(reaching))
    monkeypatch.setattr(devices, "_reaches", lambda name, kind: name in reaching)
    assert devices.backend_name(Settings(device=device)) == chosen


@pytest.mark.exhaustive
def test_a_later_import_does_not_change_the_framework():
    if not all(map(backends.is_installed, BOTH)):
        pytest.skip("needs both frameworks")
    script = """
        import sys, tpuapps as ta, tpuapps.numpy as tnp
        sys.modules["jax"] = None  # some releases of TensorFlow import it
        import tensorflow
        del sys.modules["jax"]
        before = tnp.ones(2)
        import jax
        print(before.device.backend, tnp.ones(2).device.backend, ta.backends.started())
    """
    done = run_python(script, TPUAPPS_BACKEND="auto", CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "tensorflow tensorflow ['tensorflow']\n"


@pytest.mark.parametrize(
    ("files", "libraries", "chosen"),
    [
        (["/dev/dxg"], "pip", "jax"),
        (["/dev/kfd"], "pip", "jax"),
        (["/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"], "pip", "tensorflow"),
        (["/dev/nvidiactl"], "pip", "tensorflow"),
        (["/dev/nvidiactl"], "system", "tensorflow"),
        (["/dev/nvidiactl"], None, "jax"),
    ],
)
def test_tensorflow_is_preferred_only_for_a_gpu_that_it_can_drive(
    monkeypatch, no_tpu, files, libraries, chosen
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(backends, "is_installed", lambda name: True)
    monkeypatch.setattr(backends, "is_imported", lambda name: False)
    monkeypatch.setattr(backends, "started", list)
    present = {"tensorflow", "nvidia-cudnn-cu12"} if libraries == "pip" else {"tensorflow"}
    monkeypatch.setattr(devices, "_has_distribution", present.__contains__)
    monkeypatch.setattr(hardware, "has_system_cudnn", lambda: libraries == "system")
    monkeypatch.setattr(hardware, "shows_gpu", hardware.shows_gpu.__wrapped__)
    with mock.patch("os.path.exists", files.__contains__):
        assert devices.backend_name(Settings()) == chosen


def test_without_a_framework_small_work_runs_and_the_rest_says_what_to_install():
    script = """
        import numpy as np, pytest, tpuapps as ta
        from tests.runtime.toy import SQUARES
        assert SQUARES(np.arange(4), strategy="matmul") == 14
        with pytest.raises(ta.DeviceError, match="pip install tensorflow"):
            ta.configure(backend="tensorflow")
        with pytest.raises(ImportError, match="pip install jax"):
            ta.jit(lambda x: x)(1)
    """
    run_python(script, without=["jax", "tensorflow"])


def test_imports_and_small_input_load_no_framework():
    script = """
        import sys, numpy as np, pandas as pd, tpuapps.numpy, tpuapps.ops
        from tpuapps import bio, db, graph, linalg, physics, storage
        frame = pd.DataFrame({"k": np.arange(1000) % 7, "v": 1.0})
        db.groupby(frame, "k")["v"].sum()
        bio.scores("HEAGAWGHEE", "PAWHEAE")
        physics.heat(np.ones((8, 8)), diffusivity=1, dx=1, boundary="periodic", steps=2)
        heavy = {"jax", "tensorflow", "numba", "sqlglot", "matplotlib", "zarr", "dask", "ml_dtypes"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_python(script).stdout == "[]\n"


def test_a_framework_is_loaded_alone_quietly_and_with_its_settings_unchanged(framework, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # set by an earlier test's `import tensorflow`
    script = """
        import os, sys, numpy as np, tpuapps as ta
        before = dict(os.environ)
        for size in range(1, 7):  # TensorFlow warns when one function is traced five times
            assert ta.jit(lambda x: x + 1)(np.full(size, 2**40))[0] == 2**40 + 1
        if os.environ["TPUAPPS_BACKEND"] == "jax":
            import jax
            assert "tensorflow" not in sys.modules
            assert not jax.config.jax_enable_x64
            assert jax.numpy.ones(1).dtype == np.float32
        assert os.environ.get("TF_CPP_MIN_LOG_LEVEL") in (before.get("TF_CPP_MIN_LOG_LEVEL"), "1")
    """
    # On some processors TensorFlow announces oneDNN at any log level, and only turning it off stops that.
    assert run_python(script, TPUAPPS_BACKEND=framework, TF_ENABLE_ONEDNN_OPTS="0").stderr == ""


@pytest.fixture
def mock_tensorflow(monkeypatch, no_tpu):
    pytest.importorskip("tensorflow")
    from tpuapps.backends.tensorflow import backend as adapter

    tf = mock.MagicMock()
    counts = {"TPU": 4, "GPU": 1, "CPU": 1}

    def logical(kind):
        started = kind != "TPU" or tf.tpu.experimental.initialize_tpu_system.called
        return [SimpleNamespace(name=f"/device:{kind}:{n}") for n in range(counts[kind] * started)]

    tf.config.list_logical_devices = logical
    tf.config.list_physical_devices = lambda kind: [kind] * counts[kind]
    tf.config.experimental.get_device_details = lambda kind: (
        {"device_name": "Tesla T4"} if kind == "GPU" else {}
    )
    monkeypatch.setattr(adapter, "tf", tf)
    return tf, adapter.create()


def test_tensorflow_finds_a_gpu_and_leaves_an_unannounced_tpu_alone(mock_tensorflow):
    tf, backend = mock_tensorflow
    assert [(device.kind, device.name) for device in backend.devices()][:-1] == [("gpu", "Tesla T4")]
    tf.distribute.cluster_resolver.TPUClusterResolver.assert_not_called()


@pytest.mark.parametrize(
    ("variable", "address"), [(None, "local"), ("TPU_NAME", "local"), ("COLAB_TPU_ADDR", "grpc://mock")]
)
def test_tensorflow_starts_a_tpu_once(mock_tensorflow, monkeypatch, variable, address):
    tf, backend = mock_tensorflow
    if variable:
        monkeypatch.setenv(variable, "mock")
    for _ in range(2):
        assert [device.label for device in backend.devices(want_tpu=not variable)][:2] == ["tpu", "tpu:1"]
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver
    resolver.assert_called_once_with(tpu=address)
    tf.tpu.experimental.initialize_tpu_system.assert_called_once_with(resolver.return_value)
    assert tf.config.experimental_connect_to_cluster.called == (address != "local")


@pytest.mark.parametrize("announced", [True, False])
def test_jax_finds_accelerators_and_asks_no_metadata_service_unless_a_tpu_shows(
    monkeypatch, no_tpu, announced
):
    jax = pytest.importorskip("jax")
    from tpuapps.backends.jax import backend as adapter

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)  # importing JAX may set it
    skipped_metadata = []

    def local_devices(backend):
        skipped_metadata.append(os.environ.get("TPU_SKIP_MDS_QUERY"))
        if backend == ("gpu" if announced else "tpu"):
            raise RuntimeError("Unknown backend")
        model = {"tpu": "TPU v6 lite", "gpu": "NVIDIA H100", "cpu": "cpu"}[backend]
        return [SimpleNamespace(device_kind=model, memory_stats=lambda: {"bytes_limit": 2**34})]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu")
    if announced:
        monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-1")
    best, cpu = adapter.create().devices()
    assert (devices.target_for(best, Settings()).name, cpu.kind) == (
        "tpu-v6e" if announced else "gpu-h100",
        "cpu",
    )
    assert devices.memory_limit(best, Settings()) == 2**33
    assert set(skipped_metadata) == {None if announced else "1"}
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


def test_tensorflow_leaves_a_tpu_that_the_user_started(mock_tensorflow, monkeypatch):
    tf, backend = mock_tensorflow
    registry = SimpleNamespace(get_initialized_tpu_systems=lambda: {"local": "topology"})
    monkeypatch.setitem(sys.modules, "tensorflow.python.tpu.tpu_strategy_util", registry)
    backend.devices(want_tpu=True)
    tf.tpu.experimental.initialize_tpu_system.assert_not_called()


@pytest.mark.parametrize(("wanted", "failing"), [("tpu", ["tpu"]), ("auto", ["tpu", "gpu", "cpu"])])
def test_jax_says_why_a_device_did_not_start(monkeypatch, no_tpu, wanted, failing):
    jax = pytest.importorskip("jax")
    from tpuapps.backends.jax import backend as adapter

    def local_devices(backend):
        if backend in failing:
            raise RuntimeError("Unable to initialize backend 'tpu': The TPU is already in use by process 7")
        if backend == "gpu":
            raise RuntimeError("Unknown backend")
        return [SimpleNamespace()]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setitem(backends._loaded, "jax", adapter.create())
    with pytest.raises(ta.DeviceError, match="already in use"):
        devices._find.__wrapped__("jax", wanted)
