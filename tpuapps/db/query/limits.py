"""How much a query may hold at once, and the refusal of results that cannot fit."""

from __future__ import annotations

from tpuapps.runtime import MemoryLimitError, format_bytes, host_memory, settings

CELL_BYTES = 8
_WORKING_BYTES = 1 << 28
_BYTES_PER_PAIR = 64
_FEWEST_PAIRS = 1024


def working_bytes() -> int:
    """The memory for one batch of row pairs or one matrix. More would not be faster."""
    return min(settings().memory_limit or _WORKING_BYTES, _WORKING_BYTES)


def pairs_per_batch() -> int:
    return max(working_bytes() // _BYTES_PER_PAIR, _FEWEST_PAIRS)


def refuse_rows(rows: int, row_bytes: int, subject: str) -> None:
    """Raise unless so many rows fit in the host's memory, where every result ends up."""
    memory = host_memory()
    if rows * row_bytes > memory:
        raise MemoryLimitError(
            f"{subject} {rows:,} rows, which need {format_bytes(rows * row_bytes)}, and this machine has "
            f"{format_bytes(memory)}. Filter first, group by fewer keys, or take only the first rows."
        )
