"""Which reads are mates, by their files and their names."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

_ENDINGS = {(f"{mark}1", f"{mark}2") for mark in "/._"}


def fragment_name(name: str) -> str:
    return name[:-2] if name.endswith(("/1", "/2")) else name


def check_in_step(reads: Sequence[str], mates: Sequence[str], operation: str) -> None:
    if len(reads) != len(mates):
        raise ValueError(
            f"{operation}: there are {len(reads):,} reads but {len(mates):,} mates. Pass the two files of "
            "one run, trimmed and filtered as pairs."
        )
    for position, (read, mate) in enumerate(zip(reads, mates, strict=True)):
        if not are_mates(read, mate):
            raise ValueError(
                f"{operation}: read {position + 1:,} is {read!r}, but its mate is {mate!r}. Both files must "
                "list the pairs in the same order, with names that are equal or end in /1 and /2."
            )


def are_mates(read: str, mate: str) -> bool:
    endings = read[-2:], mate[-2:]
    return read == mate or (read[:-2] == mate[:-2] and (endings in _ENDINGS or endings[::-1] in _ENDINGS))


def first_mates(names: Sequence[str], interleaved: bool | None) -> np.ndarray:
    """The reads whose mate comes next. Unless told, those are two neighbours that alone share a name."""
    if interleaved is None:
        stems = [fragment_name(name) for name in names] if "/2\n" in "\n".join([*names, ""]) else names
        is_same = np.r_[False, np.fromiter(map(operator.eq, stems, stems[1:]), bool), False]
        return np.flatnonzero(is_same[1:-1] & ~is_same[:-2] & ~is_same[2:])
    if interleaved and len(names) % 2:
        raise ValueError(
            f"bio.map_reads: {len(names):,} reads cannot all be interleaved pairs. Leave out `interleaved` "
            "to pair the neighbours that share a name."
        )
    return np.arange(0, len(names) * interleaved, 2)
