"""A progress bar that appears once work has run for a while, in a terminal or a notebook."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from tpuapps.runtime.configuration import settings

DELAY_SECONDS = 1.0
_is_showing: ContextVar[bool] = ContextVar("tpuapps.progress", default=False)


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Give a function to call after each of `total` batches. Only the outermost of nested bars shows."""
    wanted = settings().progress
    if total < 2 or _is_showing.get() or not (_is_watched() if wanted == "auto" else wanted):
        yield lambda: None
        return
    started = time.perf_counter()
    done = 0
    bar: Any = None

    def advance() -> None:
        nonlocal done, bar
        done += 1
        if bar is not None:
            bar.update()
        elif time.perf_counter() - started >= DELAY_SECONDS:
            from tqdm.auto import tqdm

            bar = tqdm(desc=label, total=total, initial=done, unit="batch", leave=False)

    token = _is_showing.set(True)
    try:
        yield advance
    finally:
        _is_showing.reset(token)
        if bar is not None:
            bar.close()
