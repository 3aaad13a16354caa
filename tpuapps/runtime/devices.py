"""Choosing a backend and a device, with as little imported as possible."""

import functools
import importlib.metadata

from tpuapps import backends
from tpuapps.backends import Device, hardware
from tpuapps.backends.hardware import host_memory
from tpuapps.core import dispatch
from tpuapps.core.errors import DeviceError, MissingBackendError
from tpuapps.runtime.configuration import Settings, settings
from tpuapps.runtime.targets import TARGETS, Target

# Distributions whose presence shows, without an import, that JAX can drive a kind of device.
_JAX_PLUGINS = {
    "tpu": ("libtpu", "libtpu-nightly"),
    "gpu": ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin"),
}
_ADVICE = {
    "tpu": 'On a TPU host, run `pip install "jax[tpu]"`; in Colab, choose a TPU runtime',
    "gpu": 'Check the driver, and install a framework with GPU support (`pip install "jax[cuda12]"`)',
    "cpu": "Choose one of those",
}
_DEFAULT_SHARE_OF_MEMORY = 0.5


def host_device() -> Device:
    """The CPU as NumPy sees it."""
    return _find("numpy", "cpu")


def expected_kind(config: Settings) -> str:
    """The kind of device that work would go to, as far as one can tell without a framework."""
    if config.device != "auto":
        return config.device.partition(":")[0]
    if config.backend == "numpy":
        return "cpu"
    return "tpu" if hardware.shows_tpu() else "gpu" if hardware.shows_gpu() else "cpu"


@functools.cache
def _has_distribution(name: str) -> bool:
    try:
        importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _reaches(framework: str, kind: str) -> bool:
    if framework == "jax":
        return any(map(_has_distribution, _JAX_PLUGINS[kind]))
    return _has_distribution("tensorflow-tpu" if kind == "tpu" else "tensorflow")


def backend_name(config: Settings) -> str:
    """For "auto": one that reaches an accelerator, else one already imported, else JAX, else TensorFlow."""
    if config.backend != "auto":
        return config.backend
    installed = [name for name in backends.FRAMEWORKS if backends.is_installed(name)]
    if not installed:
        raise MissingBackendError(
            "This work needs JAX or TensorFlow, and neither is installed. "
            'Run `pip install jax`, or use backend="numpy", which is slower.'
        )
    kind = expected_kind(config)
    return max(
        installed, key=lambda name: (kind != "cpu" and _reaches(name, kind), backends.is_imported(name))
    )


@functools.cache
def _find(backend: str, wanted: str) -> Device:
    kind, _, index = wanted.partition(":")
    found = backends.load(backend).devices(want_tpu=kind == "tpu")
    for device in found:
        if kind == "auto" or (device.kind, device.index) == (kind, int(index or 0)):
            return device
    present = ", ".join(f'"{device.label}"' for device in found) or "no device"
    raise DeviceError(
        f'device="{wanted}" was asked for, but the {backend} backend finds only {present}. '
        f'{_ADVICE.get(kind, "Check its installation")}, or use device="auto".'
    )


def current_device() -> Device:
    """The device that the settings name. Loads its framework."""
    config = settings()
    return _find(backend_name(config), config.device)


def devices() -> list[Device]:
    """The devices that the configured backend can use, best first.

    >>> import tpuapps as ta
    >>> ta.devices()[-1].kind
    'cpu'
    """
    config = settings()
    return backends.load(backend_name(config)).devices(want_tpu=config.device.startswith("tpu"))


def target_for(device: Device, config: Settings) -> Target:
    """What to plan for: the target that `plan_for` names, or the nearest to the device itself."""
    if config.plan_for is not None:
        return TARGETS[config.plan_for]
    if device.kind == "tpu":
        return TARGETS["tpu-v6e" if any(model in device.name for model in ("v6", "7")) else "tpu-v5e"]
    return TARGETS[device.kind]


def current_target() -> Target:
    """Inside a kernel, the kind of device that it is being built for."""
    return target_for(dispatch.device_for(), settings())


def memory_limit(device: Device, config: Settings) -> int:
    """The bytes that one operation may hold on the device at a time."""
    if config.memory_limit is not None:
        return config.memory_limit
    planned = target_for(device, config).memory
    known = [size for size in (device.memory, planned if config.plan_for else None) if size]
    return int(min(known, default=planned or host_memory()) * _DEFAULT_SHARE_OF_MEMORY)


dispatch.ambient.device = current_device
dispatch.ambient.fast_products = lambda: settings().precision == "fast"
