"""Choosing a backend and a device, with as little imported as possible."""

import functools
import importlib.metadata
import warnings

from tpuapps import backends
from tpuapps.backends import Device, hardware
from tpuapps.backends.hardware import host_memory
from tpuapps.core import dispatch
from tpuapps.core.errors import DeviceError, MissingBackendError
from tpuapps.runtime import forks
from tpuapps.runtime.configuration import Settings, settings
from tpuapps.runtime.planning.targets import TARGETS, Target, host_target, target_of

# Distributions whose presence shows, without an import, that JAX can drive a kind of device.
_JAX_PLUGINS = {
    "tpu": ("libtpu", "libtpu-nightly"),
    "gpu": ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin"),
}
_INSTALL = {
    "tpu": 'Install the extra "tpu": `pip install ".[tpu]"` in a clone, or `pip install "jax[tpu]"`',
    "gpu": 'Install the extra "cuda": `pip install ".[cuda]"` in a clone, or `pip install "jax[cuda13]"`',
}
_CHECK = {
    "tpu": "Check that this is a TPU host (in Colab, a TPU runtime) and that no other process holds the TPU",
    "gpu": "Check the card and its driver with `nvidia-smi` (CUDA 13 needs driver 580 or newer)",
}
_DEFAULT_SHARE_OF_MEMORY = 0.5
# The frameworks that started with only a CPU, although the machine shows an accelerator.
_left_on_cpu: set[str] = set()


def host_device() -> Device:
    """The CPU as NumPy sees it."""
    return _find("numpy", "cpu")


def expected_kind(config: Settings) -> str:
    """The kind of device that work would go to, as far as one can tell without a framework."""
    if (wanted := _wanted_kind(config)) != "auto":
        return wanted
    if config.backend == "numpy" or (_left_on_cpu and backend_name(config) in _left_on_cpu):
        return "cpu"
    return hardware.best_kind()


def _labels(config: Settings) -> tuple[str, ...]:
    return config.device if isinstance(config.device, tuple) else (config.device.replace("all", "auto"),)


def _wanted_kind(config: Settings) -> str:
    return _labels(config)[0].partition(":")[0]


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
    if not hardware.shows_cuda():
        return _has_distribution("tensorflow-rocm")
    # TensorFlow is built for CUDA, but comes without its libraries.
    return _has_distribution("tensorflow") and (
        _has_distribution("nvidia-cudnn-cu12") or hardware.has_system_cudnn()
    )


def backend_name(config: Settings) -> str:
    """For "auto": one that reaches the accelerator, else the first started, else one imported, else JAX.

    Once that one has started, neither a later import nor `device="cpu"` changes the choice.
    """
    if config.backend != "auto":
        return config.backend
    if inherited := forks.inherited_framework():
        return inherited if config.strict else "numpy"
    wanted, first = _wanted_kind(config), backends.started()[:1]
    kind = hardware.best_kind() if wanted in ("auto", "cpu") else wanted
    preferred = sorted(
        backends.FRAMEWORKS,
        key=lambda name: (kind != "cpu" and _reaches(name, kind), name in first, backends.is_imported(name)),
        reverse=True,
    )
    # Looking for a package takes longer than a launch, so only those before the chosen one are looked for.
    if chosen := next(filter(backends.is_installed, preferred), None):
        return chosen
    raise MissingBackendError(
        "This work needs JAX or TensorFlow, and neither is installed. "
        'Run `pip install jax`, or use backend="numpy", which is slower.'
    )


def _remedy(backend: str, kind: str) -> str:
    """What to do about a kind of device that the backend does not find."""
    if kind == "cpu":
        return "Choose one of those"
    if backends.load(backend).is_switched_off(kind):
        return f"Undo the setting that hides it from {backend}, such as JAX_PLATFORMS"
    if kind == "gpu" and hardware.shows_gpu() and not hardware.shows_cuda():
        return "For an AMD card, install ROCm and its build of JAX"
    if backend != "numpy" and _reaches(backend, kind):
        return _CHECK[kind]
    if hardware.best_kind() != kind:
        return (
            f"No {kind.upper()} shows on this machine (in Colab, change the runtime type). {_INSTALL[kind]}"
        )
    if backend == "jax":
        return _INSTALL[kind]
    return 'Use backend="jax"' if _reaches("jax", kind) else f'{_INSTALL[kind]}. Then use backend="jax"'


def _cause(backend: str, kind: str | None = None) -> str:
    """What the backend said when this kind of device, or any, did not start."""
    failures = backends.load(backend).start_failures
    said = [text for failed, text in failures.items() if kind in (failed, None)]
    return f" The backend said: {' '.join(said)}" if said else ""


def _listed(backend: str, wanted: str) -> list[Device]:
    """The backend's devices. Warns, once, if "auto" must leave an accelerator idle."""
    found = backends.load(backend).devices(want_tpu=wanted == "tpu")
    shown = hardware.best_kind()
    is_idle = shown != "cpu" and backend != "numpy" and {device.kind for device in found} == {"cpu"}
    if is_idle and wanted == "auto" and backend not in _left_on_cpu:
        _left_on_cpu.add(backend)
        if not backends.load(backend).is_switched_off(shown):
            warnings.warn(
                f"This machine has a {shown.upper()}, but {backend} cannot use it, so work runs on the CPU. "
                f'{_remedy(backend, shown)}, or choose device="cpu".{_cause(backend, shown)}',
                RuntimeWarning,
                stacklevel=2,
            )
    return found


@functools.cache
def _find(backend: str, wanted: str) -> Device:
    kind, _, index = wanted.partition(":")
    found = _listed(backend, kind)
    for device in found:
        if kind == "auto" or (device.kind, device.index) == (kind, int(index or 0)):
            return device
    if not found:
        raise DeviceError(f"The {backend} backend finds no device at all.{_cause(backend)}")
    present = ", ".join(f'"{device.label}"' for device in found)
    raise DeviceError(
        f'device="{wanted}" was asked for, but the {backend} backend finds only {present}. '
        f'{_remedy(backend, kind)}, or use device="auto".{_cause(backend, kind)}'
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
    return _listed(backend_name(config), _wanted_kind(config))


def target_for(device: Device, config: Settings) -> Target:
    """What to plan for: the target that `plan_for` names, or the nearest to the device itself."""
    if config.plan_for is None:
        return target_of(device)
    return host_target() if config.plan_for == "cpu" else TARGETS[config.plan_for]


def planned_target() -> Target:
    """What plans are made for. Until a framework has started, only the kind of device is known."""
    config = settings()
    kind = expected_kind(config)
    found = []
    if config.plan_for is None and kind != "cpu" and (backend := backend_name(config)) in backends.started():
        found = [device for device in backends.load(backend).devices(kind == "tpu") if device.kind == kind]
    return target_for(found[0] if found else Device(kind, 0, "", config.backend, None), config)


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
