"""Starting JAX's platforms. The first call starts them all, so it may fail for another one's fault."""

import contextlib
import importlib.util
import logging
import re
from typing import Any

import jax

from tpuapps.backends import environment_default, hardware
from tpuapps.backends.jax.internals import PLUGIN_LOG

_KINDS = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu", "gpu": "gpu", "cpu": "cpu"}
_PLATFORM = re.compile(r"(?:[Bb]ackend '|jax_plugins\.xla_)(tpu|cuda|rocm|cpu)")


def start(want_tpu: bool) -> tuple[dict[str, list[Any]], dict[str, str]]:
    """JAX's devices of each kind, best first, and what it said of each kind that did not start."""
    handles: dict[str, list[Any]] = {}
    failures: dict[str, str] = {}

    def note_failure(record: logging.LogRecord) -> bool:
        """A plugin's failure is only logged, followed by a guess that the plugin is not installed."""
        message = record.getMessage()
        if record.exc_info and (kind := _kind_named_in(message)):
            failures.setdefault(kind, str(record.exc_info[1]))
            return False
        return "may be present on this machine" not in message

    with contextlib.ExitStack() as stack:
        # JAX would otherwise take three quarters of a GPU's memory at once.
        stack.enter_context(environment_default("XLA_PYTHON_CLIENT_PREALLOCATE", "false"))
        if importlib.util.find_spec("libtpu") and not (want_tpu or hardware.shows_tpu()):
            # libtpu would ask a cloud metadata service.
            stack.enter_context(environment_default("TPU_SKIP_MDS_QUERY", "1"))
        PLUGIN_LOG.addFilter(note_failure)
        stack.callback(PLUGIN_LOG.removeFilter, note_failure)
        for kind in ("tpu", "gpu", "cpu"):
            try:
                handles[kind] = jax.local_devices(backend=kind)
            except RuntimeError as error:  # how JAX says that it has no such platform, or cannot start one
                if "initialize" in str(error):
                    failures.setdefault(_kind_named_in(str(error)) or kind, str(error))
            except AssertionError:  # how it says that it skipped every platform that it was limited to
                if not jax.config.jax_platforms:
                    raise
                failures["gpu"] = (
                    f"JAX_PLATFORMS={jax.config.jax_platforms} names no platform that is present."
                )
    return handles, failures


def _kind_named_in(message: str) -> str | None:
    match = _PLATFORM.search(message)
    return _KINDS[match[1]] if match else None


def is_switched_off(kind: str) -> bool:
    allowed = jax.config.jax_platforms
    return bool(allowed) and kind not in [_KINDS.get(name.strip()) for name in allowed.split(",")]
