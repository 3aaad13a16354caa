"""A hash table of rows, with open addressing. All rows probe at once, in rounds, until each is placed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array

EMPTY = 2**31 - 1
_ODD = -0x61C8864680B583EB  # 2⁶⁴ divided by the golden ratio


def _probes(keys: Sequence[Array], slots: int, seed: int = 0) -> tuple[Array, Array]:
    """The first slot of each key and an odd stride, which visits all of a power of two of slots."""
    mixed: Any = seed << 40
    for key in keys:
        mixed = (key.astype(np.int64) + mixed) * _ODD
        mixed = (mixed ^ (mixed >> 32)) * _ODD
    return (mixed >> 33).astype(np.int32) & (slots - 1), (mixed >> 12).astype(np.int32) | 1


def _is_equal(stored: Sequence[Array], rows: Array, keys: Sequence[Array]) -> Array:
    pairs = zip(stored, keys, strict=True)
    return functools.reduce(core.logical_and, [core.gather(words, rows) == key for words, key in pairs])


def insert(mask: Array, stored: Sequence[Array], slots: int, block: int) -> tuple[Array, Array]:
    """The table, and for each row the first row with its key, or −1 outside the mask.

    Rows go in by blocks, since a block takes as many rounds as its unluckiest row.
    """

    def add_block(trip: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, *keys = (core.dynamic_slice(x, [trip * block], [block]) for x in (mask, *stored))
        rows, (first, stride) = core.iota(block) + trip * block, _probes(keys, slots)

        def probe(state: tuple[Array, ...]) -> tuple[Array, ...]:
            table, slot, claimed, pending, leader = state
            table = core.scatter(table, claimed, rows, "min")
            owner = core.gather(table, slot)
            is_found = pending & _is_equal(stored, owner, keys)
            pending = pending & ~is_found
            slot = core.where(pending, (slot + stride) & (slots - 1), slot)
            return table, slot, claim(table, slot, pending), pending, core.where(is_found, owner, leader)

        def claim(table: Array, slot: Array, pending: Array) -> Array:
            return core.where(pending & (core.gather(table, slot) == EMPTY), slot, -1)

        start = state[0], first, claim(state[0], first, pending), pending, core.full((block,), -1, np.int32)
        table, *_, leader = core.while_loop(lambda state: core.any(state[3]), probe, start)
        return table, core.dynamic_update_slice(state[1], leader, [trip * block])

    nothing = core.full((slots,), EMPTY, np.int32), core.zeros(mask.shape, np.int32)
    return core.fori_loop(0, len(mask) // block, add_block, nothing)


def probe_once(mask: Array, keys: Sequence[Array], slots: int, seed: int) -> Array:
    """For each row the first row with its key, or −1 outside the mask and where another key has the slot."""
    slot = core.where(mask, _probes(keys, slots, seed)[0], -1)
    owner = core.gather(
        core.scatter(core.full((slots,), EMPTY, np.int32), slot, core.iota(len(mask)), "min"), slot
    )
    return core.where(mask & _is_equal(keys, owner, keys), owner, -1)


def find(table: Array, stored: Sequence[Array], mask: Array, keys: Sequence[Array]) -> Array:
    """The first stored row with each key, or −1."""
    first, stride = _probes(keys, len(table))

    def probe(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slot, pending, found = state
        owner = core.gather(table, slot)
        pending = pending & (owner != EMPTY)
        is_found = pending & _is_equal(stored, owner, keys)
        pending = pending & ~is_found
        return (
            core.where(pending, (slot + stride) & (len(table) - 1), 0),
            pending,
            core.where(is_found, owner, found),
        )

    start = first, mask, core.full(mask.shape, -1, np.int32)
    return core.while_loop(lambda state: core.any(state[1]), probe, start)[2]
