"""The arguments of a call: which are arrays, numbers or built in, and whether they can be used together."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tpuapps.core import Array, tree, views
from tpuapps.core.dispatch import as_host

_NUMBERS = (int, float, complex, np.number)
_UNLABELLED = (np.ndarray, Array, *_NUMBERS)
_BY_VALUE = (bool, np.generic, str, bytes, range, type, np.dtype, enum.Enum, frozenset)


class Identity:
    """A key that stands for one object, and keeps its id from being used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Arguments:
    """`arrays` and `numbers` hold leaves by their position. The other leaves are built into the program."""

    def __init__(self, inputs: Any) -> None:
        self.leaves, self.structure = tree.flatten(inputs)
        self.arrays: dict[int, Array | np.ndarray] = {}
        self.numbers: dict[int, Any] = {}
        self.others: list[Any] = []
        kinds: list[Any] = []
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, _NUMBERS) and not isinstance(leaf, bool | enum.Enum):
                self.numbers[position] = leaf
                kinds.append(type(leaf))
            elif isinstance(leaf, _BY_VALUE):
                kinds.append((type(leaf), leaf))
            elif hasattr(leaf, "__array__"):
                x = self.arrays[position] = leaf if isinstance(leaf, Array) else as_host(leaf)
                flags = (x.weak, x.is_scalar) if isinstance(x, Array) else (False, False)
                kinds.append((x.shape, x.dtype, flags, views.strides_of(x)))
            else:
                self.others.append(leaf)
                kinds.append(repr(leaf) if isinstance(leaf, slice) else Identity(leaf))
        self.key = self.structure, tuple(kinds)
        self.device = next((x.device for x in self.arrays.values() if isinstance(x, Array)), None)

    def values_of(self, positions: Iterable[int]) -> Hashable:
        return tuple(repr(self.numbers[position]) for position in positions)  # tells -0.0 from 0.0

    def overlaps(self, position: int, captured: Iterable[Any]) -> bool:
        """Whether an array shares elements with another argument, or with one that the function captures."""
        others = (x for place, x in self.arrays.items() if place != position)
        return any(_overlap(self.arrays[position], x) for x in itertools.chain(others, captured))


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        return a is b or bool(a.view and b.view and a.view.storage is b.view.storage)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        try:
            return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type, call-arg]
        except np.exceptions.TooHardError:
            return True
    return False


def _labels(x: Any) -> list[tuple[Any, Any]]:
    """The name and the labels of each axis of an xarray or pandas object."""
    if hasattr(type(x), "dims") and hasattr(type(x), "indexes"):
        return [(name, x.indexes.get(name)) for name in x.dims]
    return [(None, axis) for axis in x.axes] if hasattr(type(x), "iloc") else []


def require_aligned(name: str, leaves: Sequence[Any]) -> None:
    """Refuse arguments whose own library would pair their elements otherwise than by position."""
    labelled = [(x, axes) for x in leaves if not isinstance(x, _UNLABELLED) and (axes := _labels(x))]
    for (a, first), (b, second) in itertools.combinations(labelled, 2):
        for axis in range(-min(a.ndim, b.ndim), 0):
            (name_a, labels_a), (name_b, labels_b) = first[axis], second[axis]
            lengths = a.shape[axis], b.shape[axis]
            names_differ = name_a != name_b and None not in (name_a, name_b)
            labels_differ = labels_a is not None and labels_b is not None and not labels_a.equals(labels_b)
            if (lengths[0] == lengths[1] or 1 in lengths) and (names_differ or labels_differ):
                what = (
                    f"dimensions {a.dims} and {b.dims}"
                    if names_differ
                    else f"different labels on axis {axis}"
                )
                raise ValueError(
                    f"{name} pairs elements by position, but two of its arguments have {what}. "
                    "Align them first, or pass their .to_numpy() if position is what you mean."
                )
