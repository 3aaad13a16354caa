"""Checks of the models' materials, vectors and sides. A traced array raises when its program returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.ops.operands import loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Sides, parse_boundary
from tpuapps.runtime import as_source


def _refuse(name: str, operation: str, or_zero: bool, found: float) -> None:
    wanted = "not negative" if or_zero else "positive"
    raise ValueError(f"{operation}: the {name} must be finite and {wanted}, but it holds {found}.")


def require_material(values: Any, name: str, operation: str, *, or_zero: bool = False) -> tuple[Any, Any]:
    """The least and the greatest of a number or an array that must be finite and positive."""
    least: Any
    most: Any
    if checks.is_traced(values):
        least, most = (core.astype(reduce(values), np.float64) for reduce in (core.min, core.max))
        is_allowed = least >= 0 if or_zero else least > 0
        found = core.where(is_allowed, most, least)
        core.checks.require(is_allowed & (most < math.inf), found, _refuse, name, operation, or_zero)
        return least, most
    least, most = checks.value_range(values)
    is_allowed = least >= 0 if or_zero else least > 0
    if not (is_allowed and most < math.inf):
        _refuse(name, operation, or_zero, most if is_allowed else least)
    return least, most


def as_mask(values: Any, name: str, shape: tuple[int, ...], operation: str) -> Any:
    """Booleans that broadcast to ``shape`` and have as many axes."""
    mask = checks.as_grid(values, name, operation)
    if mask.dtype != bool:
        raise TypeError(f"{operation}: {name} must hold booleans, not {mask.dtype}. Pass {name} != 0.")
    return checks.as_coefficient(mask, name, shape, operation)


def as_vector(values: Any, name: str, count: int, shape: tuple[int, ...], operation: str) -> list[Any]:
    """The components of a vector, each a number or an array over the grid."""
    values = values if isinstance(values, tuple | list) else as_source(values)
    if len(getattr(values, "shape", (1,))) == 0 or len(values) != count:
        raise ValueError(f"{operation}: {name} must have {count} components along its first axis.")
    parts = (checks.as_coefficient(values[n], f"{name}[{n}]", shape, operation) for n in range(count))
    return [part if isinstance(part, float) else loaded(part) for part in parts]


def as_directions(values: Any, sources: int, count: int, operation: str) -> np.ndarray:
    """A row of ``count`` components for each source."""
    given = np.asarray(values)
    if given.dtype.kind not in "iuf" or given.shape not in ((count,), (sources, count)):
        raise ValueError(
            f"{operation}: direction is {values!r}. Give {count} components, or such a row for each source."
        )
    if not np.isfinite(given).all():
        raise ValueError(f"{operation}: direction must be finite, but it is {values!r}.")
    return np.broadcast_to(given.astype(np.float64), (sources, count))


def stacked(arrays: Sequence[Any], axis: int = 0) -> Any:
    """On the host, unless one is on a device."""
    return namespace(*arrays).stack(list(arrays), axis)


def named_sides(boundary: Any, ndim: int, operation: str, names: tuple[str, ...], kind: Any = ()) -> Sides:
    """For a model that takes only ``"periodic"``, its own ``names``, and conditions of this ``kind``."""
    for pair in boundary.values() if isinstance(boundary, Mapping) else [boundary]:
        for side in pair if isinstance(pair, tuple | list) else [pair]:
            if not (isinstance(side, kind) or (isinstance(side, str) and side in ("periodic", *names))):
                known = [*map(repr, names), *([f"{kind.__name__}(velocity)"] if kind else [])]
                raise ValueError(
                    f"{operation}: unknown boundary {side!r}. Use {', '.join(known)} or 'periodic'."
                )
    return parse_boundary(boundary, ndim, operation, names)
