"""Dividing rows on the host, for work that the device cannot hold at once. Each part is of row numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tpuapps.db.pandas.plans import Numbers

_SAMPLES_PER_PIVOT = 8


def by_number(numbers: np.ndarray) -> list[np.ndarray]:
    """The rows that have each of the numbers, from the least.

    >>> [rows.tolist() for rows in by_number(np.array([7, 2, 7]))]
    [[1], [0, 2]]
    """
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def longest_group(codes: np.ndarray) -> int:
    """Codes start at -1."""
    return int(np.bincount(codes.astype(np.intp) + 1).max(initial=0))


def by_key(
    keys: Sequence[Numbers | np.ndarray],
    most: int,
    ascending: Sequence[bool] | None = None,
    nulls_first: bool = False,
) -> Iterator[np.ndarray]:
    """Parts that follow one another in the order of the keys. Rows with equal keys stay together, in order.

    A part has at most `most` rows, or else only one key.
    """
    columns = [(key if isinstance(key, Numbers) else Numbers(key)).without_nan() for key in keys]
    random = np.random.default_rng(0)

    def divided(rows: np.ndarray, place: int) -> Iterator[np.ndarray]:
        if len(rows) <= most or place == len(columns):
            yield rows
            return
        values, valid = columns[place].take(rows)
        present = values if valid is None else values[valid]
        count = _SAMPLES_PER_PIVOT * (4 * len(present) // most)
        pivots = np.unique(np.sort(random.choice(present, count))[::_SAMPLES_PER_PIVOT])
        pivots = pivots if len(pivots) else present[:1]
        # An odd bucket has one value: a pivot, or null.
        buckets = np.searchsorted(pivots, values, "left") + np.searchsorted(pivots, values, "right")
        buckets = buckets if ascending is None or ascending[place] else 2 * len(pivots) - buckets
        if valid is not None:
            buckets[~valid] = -1 if nulls_first else 2 * len(pivots) + 1
        for own in by_number(buckets):
            yield from divided(rows[own], place + int(buckets[own[0]]) % 2)

    held: list[np.ndarray] = []
    size = 0
    for rows in divided(np.arange(len(columns[0].values)), 0):
        if held and size + len(rows) > most:
            yield np.concatenate(held)
            held, size = [], 0
        held.append(rows)
        size += len(rows)
    yield np.concatenate(held)
