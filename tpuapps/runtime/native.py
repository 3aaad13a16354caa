"""Compiling the kernels of "native" strategies. Importing this module imports Numba."""

import contextlib
from collections.abc import Callable
from typing import Any

from tpuapps.core.optional import require

numba = require("numba", 'The "native" strategy')
_FunctionCache: Any = require("numba.core.caching").FunctionCache


class _OptionalCache(_FunctionCache):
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
