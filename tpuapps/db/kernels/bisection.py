"""Searching stretches of sorted rows, each for a key of its own."""

from __future__ import annotations

from collections.abc import Sequence

from tpuapps import core
from tpuapps.core import Array


def first_after(
    ordered: Sequence[Array], start: Array, stop: Array, keys: Sequence[Array], *, skips_equal: bool
) -> Array:
    """The first place in [start, stop) whose words are not below the key's, or with `skips_equal` above.

    That is `stop` if there is none. The longest stretch decides the number of steps.
    """

    def narrow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, place = state
        further = place + step
        is_before = core.full(place.shape, skips_equal, bool)
        for words, key in zip(ordered[::-1], keys[::-1], strict=True):
            word = core.gather(words, further - 1)
            is_before = (word < key) | ((word == key) & is_before)
        return step >> 1, core.where(is_before & (further <= stop), further, place)

    longest = core.max(stop - start)
    for shift in (1, 2, 4, 8, 16):
        longest = longest | (longest >> shift)
    return core.while_loop(lambda state: state[0] > 0, narrow, (longest - (longest >> 1), start))[1]
