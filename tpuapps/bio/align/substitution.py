"""Substitution scores for the wavefront, in the form that suits each device.

A strip has `rows` query letters, and each lane one target. At step d, row r meets target column d - r, so a
form gives the (rows, lanes) scores of one anti-diagonal at a time, from the last row to the first. Targets
start with one `PAD` for column 0, and end with at least `rows` more.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.bio.convolution import one_hot
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, CODES, NO_BASE, PAD, codes_of
from tpuapps.core import Array
from tpuapps.core.dispatch import builds_xla_program
from tpuapps.runtime import current_target

Diagonals = Callable[[Array], Array]
Form = Callable[[Array], Diagonals]
"""Takes a strip's letters, last first: (rows, lanes), or (rows, 1) if all lanes share the query."""


def take_rows(x: Array, start: Any, count: int = 1) -> Array:
    return core.dynamic_slice_axis(x, start, count)


def put_rows(x: Array, start: Any, rows: Array) -> Array:
    return core.dynamic_update_axis(x, rows, start)


def by_product(table: Array, targets: Array, rows: int) -> Form:
    """one_hot(query) @ table on the matrix unit. Each bit of a target letter then halves a row's choices.

    A second product, with the targets, would have to store a score for every cell of the strip.
    """
    exact = current_target().narrow_float if table.dtype == np.int8 else np.float32
    facing = _facing(targets, rows)

    def strip(letters: Array) -> Diagonals:
        hot, entries = one_hot(letters, CODES, exact), core.astype(table, exact)
        if table.ndim == 3:  # each lane has its own
            profile = core.swapaxes(core.dot(hot, entries, (2, 1), (1, 0), dtype=np.float32), 0, 1)
        else:
            profile = core.dot(hot, entries, dtype=np.float32)
        profile = core.moveaxis(core.astype(profile, np.int32), 2, 0)
        if not builds_xla_program():  # NumPy would make a pass for each choice
            return lambda step: core.gather_along_axis(profile, facing(step)[None], 0)[0]
        by_letter = list(profile)

        def diagonal(step: Array) -> Array:
            others, choices = core.astype(facing(step), np.int32), by_letter
            while half := len(choices) // 2:
                is_upper = (others & half) != 0
                choices = [core.where(is_upper, choices[half + low], choices[low]) for low in range(half)]
            return choices[0]

        return diagonal

    return strip


def by_profile(table: Array, targets: Array, rows: int) -> Form:
    """For a shared query on a CPU: score every letter against the targets once, then read whole rows."""
    padded = core.pad_constant(targets, [(rows, 0), (0, 0)], PAD)
    # The rows for one column lie together, since a strip's letters meet it in successive steps.
    profile = core.swapaxes(core.gather(core.transpose(table), padded), 1, 2)
    profile = core.reshape(profile, (-1, targets.shape[1]))

    def strip(letters: Array) -> Diagonals:
        starts = core.astype(letters[:, 0], np.int32) + CODES * (core.iota(rows) + 1)
        return lambda step: core.gather(profile, starts + CODES * step)

    return strip


def _facing(targets: Array, rows: int) -> Diagonals:
    """The target letter that each row meets at a step."""
    padded = core.pad_constant(targets, [(rows, 0), (0, 0)], PAD)
    return lambda step: take_rows(padded, step + 1, rows)


def by_lookup(table: Array, targets: Array, rows: int) -> Form:
    """One gathered entry a cell. It needs no memory beyond the sequences."""
    facing, entries = _facing(targets, rows), core.reshape(table, -1)
    firsts = core.iota(len(table)) * CODES**2 if table.ndim == 3 else 0  # each lane may have its own table

    def strip(letters: Array) -> Diagonals:
        offsets = core.astype(letters, np.int32) * CODES + firsts
        return lambda step: core.gather(entries, offsets + core.astype(facing(step), np.int32))

    return strip


def by_comparison(table: Array, targets: Array, rows: int) -> Form:
    """For DNA that is scored by match and mismatch alone."""
    a, c = map(int, codes_of("AC"))
    match, mismatch = table[a, a], table[a, c]
    # Three different values for padding and for ambiguity codes on each side keep them from matching.
    target_bases = np.where(np.arange(CODES) == PAD, PAD, BASE_OF_CODE + 1).astype(np.uint8)
    query_bases = np.where(BASE_OF_CODE == NO_BASE, NO_BASE + 2, BASE_OF_CODE + 1).astype(np.uint8)
    facing = _facing(core.gather(target_bases, targets), rows)

    def strip(letters: Array) -> Diagonals:
        bases = core.gather(query_bases, letters)

        def diagonal(step: Array) -> Array:
            others = facing(step)
            return core.where(others == PAD, 0, core.where(bases == others, match, mismatch))

        return diagonal

    return strip


FORMS = {"product": by_product, "profile": by_profile, "lookup": by_lookup, "comparison": by_comparison}
