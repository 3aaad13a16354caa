"""How alike two texts are, for fuzzy matching."""

from __future__ import annotations

import operator

from tpuapps.db.columns.types import BIGINT, DOUBLE, TEXT
from tpuapps.db.functions.strings.text import of_each_text


def _levenshtein(one: str, other: str) -> int:
    """Myers' bit vectors: a column of the table is its steps up and down, as the bits of two integers."""
    places: dict[str, int] = {}
    for place, letter in enumerate(one):
        places[letter] = places.get(letter, 0) | 1 << place
    every = (1 << len(one)) - 1
    up, down = every, 0
    for letter in other:
        equal = places.get(letter, 0) | down
        diagonal = ((equal & up) + up ^ up) | equal
        rises, falls = (down | ~(diagonal | up)) << 1 | 1, (diagonal & up) << 1
        up, down = (falls | ~(diagonal | rises)) & every, rises & diagonal & every
    return len(other) + up.bit_count() - down.bit_count()


def _hamming(one: str, other: str) -> int | None:
    return sum(map(operator.ne, one, other)) if len(one) == len(other) > 0 else None


def _jaccard(one: str, other: str) -> float | None:
    first, second = set(one), set(other)
    return len(first & second) / len(first | second) if first and second else None


def _jaro(first: str, second: str) -> float:
    reach = max(max(len(first), len(second)) // 2 - 1, 0)
    free, taken = first, {}
    for place, letter in enumerate(second):
        if (found := free.find(letter, max(place - reach, 0), place + reach + 1)) >= 0:
            free, taken[found] = f"{free[:found]}\ud800{free[found + 1 :]}", letter  # No text has that one.
    if not (count := len(taken)):
        return 0.0
    swapped = sum(first[place] != letter for place, letter in zip(sorted(taken), taken.values(), strict=True))
    return (count / len(first) + count / len(second) + (count - swapped // 2) / count) / 3


def _jaro_winkler(one: str, other: str) -> float:
    likeness, first, second = _jaro(one, other), one[:4], other[:4]
    shared = max(size for size in range(min(len(first), len(second)) + 1) if first[:size] == second[:size])
    return likeness + shared * 0.1 * (1 - likeness) if likeness > 0.7 else likeness


of_each_text("levenshtein editdist3", _levenshtein, TEXT, gives=BIGINT)
of_each_text(
    "hamming mismatches", _hamming, TEXT, gives=BIGINT, needs="texts of one length that are not empty"
)
of_each_text("jaccard", _jaccard, TEXT, gives=DOUBLE, needs="texts that are not empty")
of_each_text("jaro_similarity", _jaro, TEXT, gives=DOUBLE)
of_each_text("jaro_winkler_similarity", _jaro_winkler, TEXT, gives=DOUBLE)
