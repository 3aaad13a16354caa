"""Sparse matrices of partial aggregates, and the sums and minima that build and merge them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpuapps import ops
from tpuapps.db import keys
from tpuapps.db.query.limits import working_bytes
from tpuapps.db.query.part_sums import PART_SUMS, Part
from tpuapps.db.query.steps import or_stand_in
from tpuapps.runtime.devices import planned_target

Channels = Sequence[np.ndarray | None]

_FEWEST_PART_ROWS = 1 << 17


@dataclass(frozen=True)
class Cells:
    """Entries of several matrices at the same places. Entries at one place add up.

    A channel of None is all ones. The last `minima` channels are combined by minimum and plus, in the place
    of plus and times, and there None is all zeros.
    """

    rows: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]
    channels: Channels
    minima: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray | slice) -> Cells:
        channels = take_channels(self.channels, chosen)
        return Cells(self.rows[chosen], self.columns[chosen], self.shape, channels, self.minima)

    def write_places(self, width: int, out: np.ndarray) -> np.ndarray:
        """Each entry's place in a flat matrix of this width."""
        np.multiply(self.rows, width, out=out, dtype=out.dtype, casting="unsafe")
        return np.add(out, self.columns, out=out, dtype=out.dtype, casting="unsafe")

    def merged(self, strategy: str) -> Cells:
        """The same matrices with one entry for each place."""
        (rows, columns), channels = collapse([self.rows, self.columns], self.channels, self.minima, strategy)
        return Cells(rows, columns, self.shape, channels, self.minima)


def take_channels(channels: Channels, chosen: np.ndarray | slice) -> list[np.ndarray | None]:
    """Channels that are one array stay one, so that they are summed once."""
    taken = {id(values): values[chosen] for values in distinct(channels) if values is not None}
    return [taken.get(id(values)) for values in channels]


def distinct(channels: Channels) -> list[np.ndarray | None]:
    return list({id(values): values for values in channels}.values())


def joined(parts: Sequence[Cells]) -> Cells:
    """The entries of results that have the same shape."""
    if len(parts) == 1:
        return parts[0]
    channels = [np.concatenate(arrays) for arrays in zip(*(part.channels for part in parts), strict=True)]
    rows, columns = (
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.columns for part in parts]),
    )
    return Cells(rows, columns, parts[0].shape, channels, parts[0].minima)


def sums(
    channels: Channels, codes: np.ndarray, count: int, strategy: str, *, is_part: bool = False
) -> list[np.ndarray]:
    """The sum of each channel for each code, in one pass. `is_part` is that of a `Context`."""
    wanted = distinct(channels)
    if not wanted:
        return []

    def stand_in() -> list[np.ndarray]:
        sizes = np.bincount(codes, minlength=count)
        return [sizes if one is None or one.dtype.kind != "f" else sizes.astype(one.dtype) for one in wanted]

    part = Part(wanted, codes, count)
    is_one_call = is_part and strategy == "auto" and len(codes) >= _FEWEST_PART_ROWS
    if is_one_call and planned_target().kind == "cpu" and part.nbytes <= working_bytes():
        totals = PART_SUMS.run(part, stand_in=stand_in)
    else:
        totals = or_stand_in(
            lambda: list(ops.segment_sum(tuple(wanted), codes, count, strategy=strategy)), stand_in
        )
    by_identity = dict(zip(map(id, wanted), totals, strict=True))
    return [by_identity[id(values)] for values in channels]


def minima_of(channels: Channels, codes: np.ndarray, count: int, strategy: str) -> list[np.ndarray]:
    """The least value of each channel for each code: infinity if it has none."""
    if not channels:
        return []
    filled = tuple(np.zeros(len(codes), np.float32) if values is None else values for values in channels)
    stand_in = lambda: [np.zeros(count, values.dtype) for values in filled]  # noqa: E731
    return or_stand_in(lambda: list(ops.segment_min(filled, codes, count, strategy=strategy)), stand_in)


def collapse(
    codes: Sequence[np.ndarray], channels: Channels, minima: int, strategy: str
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each combination of codes once, with the channels of its rows combined."""
    groups = keys.encode(codes, sort=False)
    split = len(channels) - minima
    count = max(groups.count, 1)
    sizes, *totals = sums([None, *channels[:split]], groups.codes, count, strategy)
    totals += minima_of(channels[split:], groups.codes, count, strategy)
    used = np.flatnonzero(sizes)
    return [index.to_numpy() for index in groups.labels(used)], take_channels(totals, used)  # type: ignore[return-value]
