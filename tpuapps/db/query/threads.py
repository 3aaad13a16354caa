"""Host loops that wait for memory, and that several cores therefore do faster."""

from __future__ import annotations

from collections.abc import Callable

from tpuapps.runtime import cores, fork_join, spans


def share_rows(work: Callable[[slice], object], rows: int, fewest: int) -> None:
    """Call `work` on slices that cover the rows, each on a core of its own that gets at least `fewest`."""
    threads = min(cores(), rows // fewest)
    if threads < 2:
        work(slice(0, rows))
        return
    fork_join(work, spans(rows, -(-rows // threads)))
