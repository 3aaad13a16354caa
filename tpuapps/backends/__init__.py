"""The same primitives on TensorFlow, JAX and NumPy. Backends translate and decide nothing."""

import contextlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tpuapps import versions
from tpuapps.backends import hardware
from tpuapps.backends.base import Backend, Device, Spec

__all__ = ["FRAMEWORKS", "Backend", "Device", "Spec", "is_imported", "is_installed", "load", "started"]

FRAMEWORKS = ("jax", "tensorflow")

_loaded: dict[str, Backend] = {}
_loading = threading.RLock()


def is_imported(name: str) -> bool:
    return sys.modules.get(name) is not None


def is_installed(name: str) -> bool:
    return is_imported(name) or importlib.util.find_spec(name) is not None


def load(name: str) -> Backend:
    """Return the named backend, importing its framework on first use."""
    if name not in _loaded:
        versions.check(name)
        # Without a GPU, TensorFlow would log its failure to start one as an error.
        log_level = "2" if hardware.shows_gpu() else "3"
        with _loading, environment_default("TF_CPP_MIN_LOG_LEVEL", log_level):
            if name not in _loaded:
                module = "export.litert" if name == "litert" else f"{name}.backend"
                _loaded[name] = importlib.import_module(f"tpuapps.backends.{module}").create()
    return _loaded[name]


def started() -> list[str]:
    """The frameworks that have been loaded here, earliest first."""
    return [name for name in list(_loaded) if name in FRAMEWORKS]


def replace_frameworks(proxy: Callable[[Backend], Any]) -> list[str]:
    """In a forked child: put a proxy in the place of each framework that was loaded, and name those."""
    global _loading
    _loading = threading.RLock()
    _loaded.update({name: proxy(_loaded[name]) for name in started()})
    return started()


@contextlib.contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    """Give an unset environment variable a value while a framework starts, then unset it again."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
