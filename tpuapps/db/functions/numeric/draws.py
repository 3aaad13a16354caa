"""Random numbers as a hash of row numbers, so that a seed gives the same ones on every device."""

from __future__ import annotations

import numpy as np

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.terms import INT64, Term
from tpuapps.db.functions.registry import function
from tpuapps.db.logical.expressions import Call

# SplitMix64's constants, as signed integers.
_STEP, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def _high(word: Term, shift: int) -> Term:
    return (word >> shift) & ((1 << 64 - shift) - 1)


def _mixed(word: Term) -> Term:
    word = (word ^ _high(word, 30)) * _FIRST
    word = (word ^ _high(word, 27)) * _SECOND
    return word ^ _high(word, 31)


@function("_draw", folds=False)
def _draw(call: Call, row: Column, seed: Column) -> Column:
    """48 bits, which a TPU's float64 holds too."""
    state = row.data.term.astype(INT64) * _STEP + _mixed(seed.data.term.astype(INT64))
    return Column.of_floats(_high(_mixed(state), 16).astype(np.float64) * 2.0**-48)
