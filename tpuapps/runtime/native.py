"""Compiling the kernels of "native" strategies. Importing this module imports Numba.

All that kernels take from Numba's private parts, and from llvmlite, comes through here.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from tpuapps.core.optional import require

numba = require("numba", 'The "native" strategy')
ir = require("llvmlite.ir")
binding = require("llvmlite.binding")
compiler_lock = require("numba.core.compiler_lock").global_compiler_lock  # LLVM is for one thread at a time
cgutils = require("numba.core.cgutils")
FunctionCache: Any = require("numba.core.caching").FunctionCache


class _OptionalCache(FunctionCache):
    """Numba's own cache raises on a full disk or another user's files, which need only cost a compilation."""

    def load_overload(self, *arguments: Any) -> Any:
        with contextlib.suppress(OSError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(*arguments)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` without the GIL. The machine code is kept on disk, if Numba finds a folder to write to."""

    def compiled(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        try:
            dispatcher._cache = _OptionalCache(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):  # a read-only install and no home folder
                raise
        return dispatcher

    return compiled


def data_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """In an intrinsic: the address of an array's first element."""
    return context.make_array(array_type)(context, builder, array).data


def cpu_features(context: Any) -> str:
    """In an intrinsic: what the processor that is compiled for has and lacks, such as "+avx2,-avx512f"."""
    return context.codegen().magic_tuple()[2]
