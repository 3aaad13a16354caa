"""Accelerator kernels, each in a module or a folder. Pallas is imported only to launch one."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax

from tpuapps.backends.base import KernelError, Raw
from tpuapps.backends.jax.internals import enable_x64

_LAST_TO_LOWER_WITHOUT_A_GPU = (0, 10, 2)
# Pallas does not export these classes.
_PALLAS_ERRORS = ("LoweringError", "LoweringException", "MosaicError", "VerificationError")
_launched: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("launched", default=None)


def launch(*operands: Raw, kernel: str, language: str, **options: Any) -> Any:
    """Run a module's `call`. A CPU interprets the same kernel that its accelerator would compile."""
    if (launched := _launched.get()) is not None:
        launched.append(kernel)
    call = functools.partial(
        importlib.import_module(f"{__name__}.{kernel}").call, language=language, **options
    )
    with enable_x64(False):  # The chips index with 32 bits.
        if lacking(language, False):  # so only a CPU gets here
            return call(*operands, interpret=True)
        return jax.lax.platform_dependent(
            *operands,
            cpu=functools.partial(call, interpret=True),
            default=functools.partial(call, interpret=False),
        )


@functools.cache
def lacking(language: str, is_absent: bool) -> str | None:
    """Why this JAX has no kernels in the language, or none for a device that `is_absent`, if it has none."""
    try:
        module = importlib.import_module(
            f"jax.experimental.pallas.{'tpu' if language == 'mosaic' else language}"
        )
    except ImportError:
        module = None
    if not hasattr(module, "CompilerParams"):
        return f"JAX {jax.__version__} has no Pallas for {language}"
    if is_absent and language == "triton" and jax.__version_info__ > _LAST_TO_LOWER_WITHOUT_A_GPU:
        return f"JAX {jax.__version__} lowers Triton only beside a GPU"
    return None


def _is_refusal(error: Exception) -> bool:
    """Whether Pallas or a compiler has declined a kernel. Any other error is a fault of ours.

    A missing operation, a libtpu that is too old and XLA's failures are all a `RuntimeError`. A program that
    is too large for main memory is no kernel's failure, and is tried again in smaller pieces.
    """
    is_ours = type(error).__module__.startswith("tpuapps") or isinstance(error, RecursionError)
    if is_ours or "memory space hbm" in str(error).lower():
        return False
    return isinstance(error, RuntimeError) or type(error).__name__ in _PALLAS_ERRORS


@contextlib.contextmanager
def naming_failures() -> Iterator[None]:
    """Raise `KernelError` if a program with a kernel is refused."""
    token = _launched.set(launched := list[str]())
    try:
        yield
    except Exception as error:
        if not (launched and _is_refusal(error)):
            raise
        raise KernelError(f"the {launched[0]} kernel did not compile: {str(error)[:300]}") from error
    finally:
        _launched.reset(token)
