"""Arrays are paired by position, so labels of pandas or xarray that say otherwise are refused."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps.core import Array

_UNLABELLED = (np.ndarray, Array, int, float, complex, np.number)


class _Axis(NamedTuple):
    name: Any
    labels: Any
    length: int


def _axes(value: Any) -> list[_Axis]:
    kind = type(value)
    if hasattr(kind, "iloc"):
        return [_Axis(None, labels, len(labels)) for labels in value.axes]
    if hasattr(kind, "dims") and hasattr(kind, "indexes"):
        return [_Axis(name, value.indexes.get(name), length) for name, length in value.sizes.items()]
    return []


def _labelled(arrays: Mapping[str, Any]) -> Iterator[tuple[str, list[_Axis]]]:
    for name, value in arrays.items():
        is_several = isinstance(value, tuple | list) and len(value) <= 64  # a longer one holds numbers
        for index, item in enumerate(value if is_several else [value]):
            if axes := _axes(item):
                yield f"{name}[{index}]" if is_several else name, axes


def _differ(a: _Axis, b: _Axis, is_exact: bool) -> bool:
    """Other lengths are left to the check of shapes, and mere row numbers claim nothing against names."""
    if a.labels is None or b.labels is None or a.labels.equals(b.labels):
        return False
    if a.length != b.length:
        return is_exact and 1 in (a.length, b.length)
    is_numbered = "RangeIndex" in (type(a.labels).__name__, type(b.labels).__name__)
    return is_exact or not is_numbered or bool(a.labels.isin(b.labels).any())


def _require(
    operation: str, arrays: Mapping[str, Any], paired: Mapping[str, int] | None, is_exact: bool
) -> None:
    def meeting(name: str, axes: list[_Axis]) -> list[_Axis]:
        if paired is None:
            return axes[::-1]
        return [axes[max(paired[name.partition("[")[0]], -len(axes))]]

    for (left, ours), (right, theirs) in itertools.combinations(_labelled(arrays), 2):
        names = [axis.name for axis in ours], [axis.name for axis in theirs]
        for a, b in zip(meeting(left, ours), meeting(right, theirs), strict=False):
            if is_exact:
                fits = a.length == b.length or 1 in (a.length, b.length)
                names_count = fits and None not in (a.name, b.name)
            else:
                names_count = a.name in names[1] or b.name in names[0]
            if a.name != b.name and names_count:
                found = f"dimension {a.name!r} of {left} with {b.name!r} of {right}"
            elif _differ(a, b, is_exact):
                pairs = itertools.zip_longest(a.labels, b.labels)
                x, y = next(((x, y) for x, y in pairs if x != y), (a.labels[0], b.labels[0]))
                found = f"label {x!r} of {left} with {y!r} of {right}"
            else:
                continue
            raise ValueError(
                f"{operation} pairs values by position, which would pair {found}. Put the labels in one "
                "order, with transpose or reindex, or drop them with to_numpy()."
            )


def require_aligned(operation: str, paired: Mapping[str, int] | None = None, /, **arrays: Any) -> None:
    """Raise unless the labels of the axes that meet agree. An argument may be a tuple of arrays.

    Axes meet as in broadcasting, unless `paired` gives the one axis of each argument that does.
    """
    _require(operation, arrays, paired, is_exact=False)


def require_same_labels(operation: str, arguments: Sequence[Any]) -> None:
    """The same for arithmetic that pandas and xarray would do by label, so that any difference counts."""
    labelled = {f"argument {n + 1}": x for n, x in enumerate(arguments) if not isinstance(x, _UNLABELLED)}
    if len(labelled) > 1:
        _require(operation, labelled, None, is_exact=True)
