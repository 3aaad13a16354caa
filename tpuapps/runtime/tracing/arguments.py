"""The arguments of a call: which are arrays, numbers or built in, and whether they can be used together."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tpuapps.backends import Device
from tpuapps.core import Array, tree, views
from tpuapps.core.dispatch import as_host

_NUMBERS = (int, float, complex, np.number)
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
        self.leaves, self.structure = tree.flatten(inputs, as_is=True)
        self.arrays: dict[int, Array | np.ndarray] = {}
        self.numbers: dict[int, Any] = {}
        self.others: list[Any] = []
        self.device: Device | None = None
        kinds: list[Any] = []
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, Array):
                self.arrays[position], self.device = leaf, self.device or leaf.device
                kinds.append((leaf.shape, leaf.dtype, (leaf.weak, leaf.is_scalar), views.strides_of(leaf)))
            elif isinstance(leaf, _NUMBERS) and not isinstance(leaf, bool | enum.Enum):
                self.numbers[position] = leaf
                kinds.append(type(leaf))
            elif isinstance(leaf, _BY_VALUE):
                kinds.append((type(leaf), leaf))
                self.others += [leaf] if isinstance(leaf, type | enum.Enum) else []  # they have attributes
            elif not isinstance(leaf, dict) and hasattr(leaf, "__array__"):
                x = self.arrays[position] = as_host(leaf)
                kinds.append((x.shape, x.dtype, _own_arithmetic(leaf), views.strides_of(x)))
            else:
                self.others.append(leaf)
                kinds.append(repr(leaf) if isinstance(leaf, slice) else Identity(leaf))
        self.key = self.structure, tuple(kinds)

    @property
    def special_kind(self) -> type | None:
        """The type of an argument whose arithmetic is not that of its values."""
        return next(filter(None, (_own_arithmetic(self.leaves[place]) for place in self.arrays)), None)

    def values_of(self, positions: Iterable[int]) -> Hashable:
        return tuple(repr(self.numbers[position]) for position in positions)  # tells -0.0 from 0.0

    def overlap_any(self, values: Sequence[Any]) -> bool:
        return any(_overlap(x, value) for x in self.arrays.values() for value in values)

    def overlaps(self, position: int, captured: Iterable[Any]) -> bool:
        """Whether an array shares elements with another argument, or with one that the function captures."""
        others = (x for place, x in self.arrays.items() if place != position)
        return any(_overlap(self.arrays[position], x) for x in itertools.chain(others, captured))


def _own_arithmetic(x: Any) -> type | None:
    """Such as np.matrix, or an array with units. A masked array gets this far only if nothing is masked."""
    kind: Any = type(x)
    if kind is np.ndarray or not isinstance(x, np.ndarray) or kind is np.ma.MaskedArray:
        return None
    is_plain = kind.__mul__ is np.ndarray.__mul__ and kind.__array_ufunc__ is np.ndarray.__array_ufunc__
    return None if is_plain else kind


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        return a is b or bool(a.viewing and b.viewing and a.viewing.storage is b.viewing.storage)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        try:
            return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type, call-arg]
        except np.exceptions.TooHardError:
            return True
    return False
