"""Choosing a backend and a device, with as little imported as possible."""

import functools
import importlib.metadata

from tpuapps import backends
from tpuapps.backends import Device, hardware
from tpuapps.backends.hardware import host_memory
from tpuapps.core import dispatch
from tpuapps.core.errors import DeviceError, MissingBackendError
from tpuapps.runtime import forks
from tpuapps.runtime.configuration import Settings, settings
from tpuapps.runtime.targets import TARGETS, Target, host_target, target_of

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
    if (first := _labels(config)[0]) != "auto":
        return first.partition(":")[0]
    return "cpu" if config.backend == "numpy" else hardware.best_kind()


def _labels(config: Settings) -> tuple[str, ...]:
    return config.device if isinstance(config.device, tuple) else (config.device.replace("all", "auto"),)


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
    if kind == "tpu":
        return _has_distribution("tensorflow-tpu")
    return _has_distribution("tensorflow" if hardware.shows_cuda() else "tensorflow-rocm")


def backend_name(config: Settings) -> str:
    """For "auto": one that reaches an accelerator, else one already imported, else JAX, else TensorFlow."""
    if config.backend != "auto":
        return config.backend
    if inherited := forks.inherited_framework():
        return inherited if config.strict else "numpy"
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
    failure = backends.load(backend).start_failures.get(kind if found else "cpu")
    present = ", ".join(f'"{device.label}"' for device in found) or "no device"
    raise DeviceError(
        f'device="{wanted}" was asked for, but the {backend} backend finds only {present}. '
        f'{_ADVICE.get(kind, "Check its installation")}, or use device="auto".'
        + (f" The backend said: {failure}" if failure else "")
    )


def chosen_devices(config: Settings) -> list[Device]:
    """The separate devices that the settings name. Loads their framework."""
    backend = backend_name(config)
    named = [_find(backend, label) for label in _labels(config)]
    if config.device == "all":
        return [device for device in backends.load(backend).devices() if device.kind == named[0].kind]
    return named


@functools.cache
def _joined(members: tuple[Device, ...]) -> Device:
    return (backends.load(members[0].backend).join(members) if len(members) > 1 else None) or members[0]


def current_device() -> Device:
    """Where new arrays go: the first of the chosen devices, or all of them as one."""
    config = settings()
    chosen = chosen_devices(config)
    return _joined(tuple(chosen)) if config.device == "all" else chosen[0]


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is the configured backend's way of saying that memory ran out."""
    return backends.load(backend_name(settings())).is_out_of_memory(error)


def devices() -> list[Device]:
    """The devices that the configured backend can use, best first.

    >>> import tpuapps as ta
    >>> ta.devices()[-1].kind
    'cpu'
    """
    config = settings()
    return backends.load(backend_name(config)).devices(want_tpu=expected_kind(config) == "tpu")


def target_for(device: Device, config: Settings) -> Target:
    """What to plan for: the target that `plan_for` names, or the nearest to the device itself."""
    if config.plan_for is None:
        return target_of(device)
    return host_target() if config.plan_for == "cpu" else TARGETS[config.plan_for]


def planned_target() -> Target:
    """What plans are made for, as far as one can tell without loading a framework."""
    config = settings()
    return target_for(Device(expected_kind(config), 0, "", config.backend, None), config)


def current_target() -> Target:
    """Inside a kernel, the kind of device that it is being built for."""
    return target_for(dispatch.device_for(), settings())


def memory_limit(device: Device, config: Settings) -> int:
    """The bytes that one operation may hold on the device at a time."""
    if config.memory_limit is not None:
        return config.memory_limit
    planned = target_for(device, config).memory
    known = [
        size
        for size in (device.memory, planned * device.count if planned and config.plan_for else None)
        if size
    ]
    return int(min(known, default=planned or host_memory()) * _DEFAULT_SHARE_OF_MEMORY)


dispatch.ambient.device = current_device
dispatch.ambient.fast_products = lambda: settings().precision == "fast"
