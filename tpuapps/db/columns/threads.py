"""The host's work on one long column, on all cores. NumPy and Arrow work without Python's lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tpuapps.core import ceil_divide
from tpuapps.runtime import cores, fork_join, spans

Result = TypeVar("Result")

_SHORTEST_SHARE = 1 << 18
_CACHED_ROWS = 1 << 16


def by_shares(function: Callable[[slice], Result], rows: int, shortest: float = 0) -> list[Result]:
    """`function` of a stretch of the rows for each core, in order. None is far shorter than `shortest`."""
    count = min(cores(), int(rows // max(shortest, _SHORTEST_SHARE))) if rows >= 2 * _SHORTEST_SHARE else 1
    if count < 2:
        return [function(slice(0, rows))]
    shares = list(spans(rows, ceil_divide(rows, count)))
    results: list[Any] = [None] * len(shares)
    fork_join(lambda place: results.__setitem__(place, function(shares[place])), range(len(shares)))
    return results


def by_blocks(function: Callable[[slice], Result], rows: int) -> list[Result]:
    """As `by_shares`, in stretches that stay in the cache from one pass to the next. No rows make none."""

    def blocks(share: slice) -> list[Result]:
        starts = range(share.start, share.stop, _CACHED_ROWS)
        return [function(slice(start, min(start + _CACHED_ROWS, share.stop))) for start in starts]

    return [result for share in by_shares(blocks, rows) for result in share]
