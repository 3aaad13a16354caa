"""Arrays are paired by position, so labels of pandas or xarray that say otherwise are refused."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class _Axis(NamedTuple):
    name: Any
    labels: Any


def _axes(value: Any) -> list[_Axis]:
    if hasattr(value, "iloc"):
        return [_Axis(None, labels) for labels in value.axes]
    if hasattr(value, "dims") and hasattr(value, "indexes"):
        return [_Axis(name, value.indexes.get(name)) for name in value.dims]
    return []


def _labelled(arrays: Mapping[str, Any]) -> Iterator[tuple[str, list[_Axis]]]:
    for name, value in arrays.items():
        is_several = isinstance(value, tuple | list) and len(value) <= 64  # a longer one holds numbers
        for index, item in enumerate(value if is_several else [value]):
            if axes := _axes(item):
                yield f"{name}[{index}]" if is_several else name, axes


def _differ(first: Any, second: Any) -> bool:
    """Other lengths are left to the check of shapes, and mere row numbers claim nothing against names."""
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return False
    is_numbered = "RangeIndex" in (type(first).__name__, type(second).__name__)
    return not is_numbered or bool(first.isin(second).any())


def require_aligned(operation: str, paired: Mapping[str, int] | None = None, /, **arrays: Any) -> None:
    """Raise unless the labels of the axes that meet agree. An argument may be a tuple of arrays.

    Axes meet as in broadcasting, unless `paired` gives the one axis of each argument that does.
    """

    def meeting(name: str, axes: list[_Axis]) -> list[_Axis]:
        if paired is None:
            return axes[::-1]
        return [axes[max(paired[name.partition("[")[0]], -len(axes))]]

    for (left, ours), (right, theirs) in itertools.combinations(_labelled(arrays), 2):
        names = [axis.name for axis in ours], [axis.name for axis in theirs]
        for a, b in zip(meeting(left, ours), meeting(right, theirs), strict=False):
            if a.name != b.name and (a.name in names[1] or b.name in names[0]):
                found = f"dimension {a.name!r} of {left} with {b.name!r} of {right}"
            elif _differ(a.labels, b.labels):
                at = next((i for i, (x, y) in enumerate(zip(a.labels, b.labels, strict=True)) if x != y), 0)
                found = f"label {a.labels[at]!r} of {left} with {b.labels[at]!r} of {right}"
            else:
                continue
            raise ValueError(
                f"{operation} pairs values by position, which would pair {found}. Put the labels in one "
                "order, with transpose or reindex, or drop them with to_numpy()."
            )
