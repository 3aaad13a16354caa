"""Settings: a `config` block overrides `configure`, which overrides the environment."""

import contextlib
import dataclasses
import functools
import math
import numbers
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from tpuapps import backends
from tpuapps.backends.hardware import variable
from tpuapps.core.errors import MissingBackendError
from tpuapps.runtime.planning.targets import TARGETS

_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}
_SWITCHES = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
_ONE_DEVICE = re.compile(r"(cpu|gpu|tpu)(:\d+)?")
_FROM_ENVIRONMENT = ("backend", "device", "memory_limit", "strict")


@dataclasses.dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    device: str | tuple[str, ...] = "auto"
    memory_limit: int | None = None
    precision: str = "highest"
    strict: bool = False
    plan_for: str | None = None
    progress: str | bool = "auto"
    cluster: Any = None


def _one_of(*choices: Any) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(map(repr, choices))}")
        return value

    return parse


def _parse_backend(value: Any) -> str:
    name = _one_of("auto", "numpy", *backends.FRAMEWORKS)(value)
    if name in backends.FRAMEWORKS and not backends.is_installed(name):
        raise MissingBackendError(
            f'backend="{name}" needs {name}, which is not installed. '
            f'Run `pip install {name}`, or use backend="auto".'
        )
    return name


def _parse_device(value: Any) -> str | tuple[str, ...]:
    entries = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    labels = tuple(dict.fromkeys(map(_device_label, entries)))
    if labels not in (("auto",), ("all",)) and not (labels and all(map(_ONE_DEVICE.fullmatch, labels))):
        raise ValueError('must be "auto", "all", "cpu", "gpu", "tpu", one with an index ("gpu:1") or a list')
    return labels[0] if len(labels) == 1 else labels


def _device_label(entry: Any) -> str:
    if isinstance(entry, backends.Device):
        return entry.label if entry.count == 1 else "all"
    return str(entry).strip().lower().removesuffix(":0")


def _parse_bytes(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, str) and (
        match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?)?b?", value.strip().lower())
    ):
        value = float(match[1]) * _UNITS[match[2] or ""]
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1 <= float(value) < math.inf:
        raise ValueError('must be a positive number of bytes, or a size such as "512MB" or "2GiB"')
    return int(float(value))


def _parse_cluster(value: Any) -> Any:
    distributed = sys.modules.get("distributed")
    if value is not None and not (distributed and isinstance(value, distributed.Client)):
        raise ValueError("must be a dask.distributed.Client, such as Client(address), or None")
    return value


def _parse_switch(value: Any) -> bool:
    if str(value).lower() not in _SWITCHES:
        raise ValueError("must be True or False (1 or 0)")
    return _SWITCHES[str(value).lower()]


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _parse_backend,
    "device": _parse_device,
    "memory_limit": _parse_bytes,
    "precision": _one_of("highest", "fast"),
    "strict": _parse_switch,
    "plan_for": _one_of(None, *TARGETS),
    "progress": _one_of("auto", True, False),
    "cluster": _parse_cluster,
}


def _parse(name: str, value: Any, spelled: str) -> Any:
    if name not in _PARSERS:
        raise TypeError(f"There is no setting {name!r}. The settings are {', '.join(_PARSERS)}.")
    try:
        return _PARSERS[name](value)
    except ValueError as error:
        raise ValueError(f"{spelled} {error}; got {value!r}.") from None


def _parse_all(options: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {name: _parse(name, value, name) for name, value in options.items()}
    if isinstance(options.get("device"), backends.Device):
        parsed.setdefault("backend", options["device"].backend)
    return parsed


Overrides = tuple[tuple[str, Any], ...]
_process: Overrides = ()
_process_lock = threading.Lock()
_scoped: ContextVar[Overrides] = ContextVar("tpuapps.config", default=())
_VARIABLES = tuple(f"TPUAPPS_{name.upper()}" for name in _FROM_ENVIRONMENT)


@functools.lru_cache(maxsize=64)
def _merge(environment: tuple[str, ...], overrides: Overrides) -> Settings:
    chosen = dict(overrides)
    for name, spelled, text in zip(_FROM_ENVIRONMENT, _VARIABLES, environment, strict=True):
        if text and name not in chosen:
            chosen[name] = _parse(name, text, spelled)
    return Settings(**chosen)


def settings() -> Settings:
    """The settings in force here and now."""
    return _merge(tuple(map(variable, _VARIABLES)), _process + _scoped.get())


def planned_for() -> str | None:
    """`settings().plan_for`, which no variable sets. Reading the environment would slow every primitive."""
    return dict(_process + _scoped.get()).get("plan_for")


def debug_level() -> int:
    """TPUAPPS_DEBUG: 1 reports each step's device, 2 adds its time, 3 adds the plan."""
    text = variable("TPUAPPS_DEBUG")
    return int(text) if text.isdigit() else int(_SWITCHES.get(text.lower(), False))


@contextlib.contextmanager
def config(**options: Any) -> Iterator[None]:
    """Change settings inside a `with` block, for this thread or task only.

    - `backend`: "auto", "jax", "tensorflow" or "numpy".
    - `device`: "auto", "cpu", "gpu", "tpu", an indexed one such as "gpu:1", or one of `devices()`;
      "all" to shard work over every device of the best kind; or a list of devices that share the pieces.
    - `memory_limit`: bytes, or a size such as "2GB". Larger work runs in batches.
    - `precision`: "highest", or "fast" to let float products round their operands to bf16 or tf32.
    - `strict`: allow only compiled tensor programs; raise `UnsupportedError` where there is none.
    - `plan_for`: run the plan that "cpu", "gpu", "gpu-t4", "gpu-a100", "gpu-h100", "tpu-v5e" or
      "tpu-v6e" would get.
    - `progress`: "auto" (in a terminal or notebook), True or False.
    - `cluster`: a `dask.distributed.Client` whose workers run the pieces.

    >>> import tpuapps as ta, tpuapps.numpy as tnp
    >>> with ta.config(backend="numpy", memory_limit="2GB"):
    ...     tnp.ones(3).device.backend
    'numpy'
    """
    token = _scoped.set(_scoped.get() + tuple(_parse_all(options).items()))
    try:
        yield
    finally:
        _scoped.reset(token)


def configure(**options: Any) -> None:
    """Change settings for the whole process. The keywords are those of `config`.

    >>> import tpuapps as ta
    >>> ta.configure(progress="auto")
    """
    global _process
    parsed = _parse_all(options)
    with _process_lock:
        _process = tuple({**dict(_process), **parsed}.items())
