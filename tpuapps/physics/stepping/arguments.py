"""From the arguments of ``evolve`` to an `Evolution`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import parse_boundary
from tpuapps.physics.grid.checks import as_grid, broadcasts_to, is_traced, solver_dtype, whole_number
from tpuapps.physics.grid.correlation import check_precision
from tpuapps.physics.grid.edges import MODES, Edge, Edges, edges_of, parse_mode
from tpuapps.physics.stepping.evolution import Evolution, encode
from tpuapps.physics.stepping.linear import Affine
from tpuapps.physics.stepping.points import Points, Probe, Source, points_of
from tpuapps.physics.stepping.rules import Components, grouped
from tpuapps.physics.stepping.signals import Series, as_numbers
from tpuapps.runtime import as_source
from tpuapps.runtime.labels import require_aligned

Layout = tuple[int | None, ...]  # for each of the caller's fields, its number of components if it has any


def _is_rule(weights: Any) -> bool:
    is_several = isinstance(weights, list | tuple) and len(weights) > 0
    return callable(weights) or (is_several and all(map(callable, weights)))


def is_coupled(u: Any, weights: Any) -> bool:
    return _is_rule(weights) and isinstance(u, tuple) and not any(map(np.isscalar, u))


def evolution_of(
    operation: str,
    u: Any,
    weights: Any,
    steps: int,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    *,
    args: Sequence[Any] = (),
    ndim: int | None = None,
    boundary: Any = None,
    walls: Any = None,
    sources: Any = (),
    probes: Any = (),
    snapshot_every: int | None = None,
    tolerance: float | None = None,
    check_every: int = 100,
    precision: str | None = None,
    strategy: str = "auto",
) -> tuple[Evolution, Layout]:
    require_aligned(operation, u=u, weights=weights, args=args, walls=walls)
    if ndim is not None:
        ndim = whole_number(ndim, "ndim", operation, least=1)
    fields = [_as_field(field, ndim, operation) for field in (u if is_coupled(u, weights) else [u])]
    layout = tuple(len(field) if isinstance(field, Components) else None for field in fields)
    grids = [grid for field in fields for grid in (field if isinstance(field, Components) else [field])]
    if len({tuple(grid.shape) for grid in grids}) != 1:
        shapes = ", ".join(str(grid.shape) for grid in grids) or "no field"
        raise ValueError(f"{operation}: coupled fields must have one shape, but got {shapes}.")
    shape = tuple(grids[0].shape)
    dtype = np.result_type(*(solver_dtype(grid.dtype) for grid in grids))
    steps = whole_number(steps, "steps", operation)
    check_precision(precision, operation)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{operation}: args must be a tuple. For one value, write args=(k,).")
    arguments = [_as_argument(value, shape, steps, ndim is not None, operation) for value in args]
    function, form = weights, None
    if not _is_rule(weights):
        if args or layout[0]:
            raise TypeError(
                f"{operation}: args and components are for a stencil function, but weights were given."
            )
        function, form, dtype = _weighted_sum(weights, len(shape), dtype, operation)
    if np.iscomplexobj(cval) and dtype.kind != "c":
        raise ValueError(f"{operation}: cval={cval} is complex, but the field is real.")
    edges, coefficient_edges = _edges(mode, cval, boundary, layout, len(shape), operation)
    periodic = [pair[0].mode == "wrap" for pair in edges[0]]

    def placed(given: Any, kind: type, name: str) -> list[tuple[Any, str, int, Points]]:
        items = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(item, kind) for item in items):
            raise TypeError(f"{operation}: {name} must be a list of physics.{kind.__name__}.")
        found = []
        for index, item in enumerate(items):
            label = f"{name}[{index}]"
            points = points_of(item, label, shape, periodic, operation)
            _require_real(points.weights, dtype, f"{label}.weights", operation)
            found.append((item, label, _grid_of(item, layout, label, operation), points))
        return found

    problem = encode(
        grids,
        function,
        arguments,
        edges,
        coefficient_edges,
        dtype=dtype,
        steps=steps,
        strategy=strategy,
        exact_form=form,
        components=layout,
        masks=_masks(walls, layout, shape, operation),
        precision=precision,
        sources=tuple(
            (grid, points, _samples(item.series, len(points.cells), dtype, f"{label}.series", operation))
            for item, label, grid, points in placed(sources, Source, "sources")
        ),
        probes=tuple(found[2:] for found in placed(probes, Probe, "probes")),
        snapshot_every=None
        if snapshot_every is None
        else whole_number(snapshot_every, "snapshot_every", operation, least=1),
        snapshot_fields=layout[0] or 1,
        tolerance=None
        if tolerance is None
        else checks.positive_number(tolerance, "tolerance", operation, or_zero=True),
        check_every=whole_number(check_every, "check_every", operation, least=1),
    )
    return problem, layout


def _as_field(values: Any, ndim: int | None, operation: str) -> Any:
    if ndim is not None and len((values := as_source(values)).shape) != ndim:
        if len(values.shape) != ndim + 1 or not values.shape[0]:
            raise ValueError(
                f"{operation}: with ndim={ndim}, a field has {ndim} axes, or its components and then those. "
                f"One has shape {values.shape}."
            )
        return Components(as_grid(part, "u", operation, complex_allowed=True) for part in _parts(values))
    return as_grid(values, "u", operation, complex_allowed=True)


def _parts(array: Any) -> list[Any]:
    whole = array if isinstance(array, core.Array) else np.asarray(array)
    return [whole[index] for index in range(len(whole))]


def _as_argument(
    value: Any, shape: tuple[int, ...], steps: int, may_have_components: bool, operation: str
) -> Any:
    if isinstance(value, Series):
        values = as_numbers(value.values, "a Series", operation)
        if values.ndim != 1 or len(values) < steps:
            raise ValueError(
                f"{operation}: a Series in args has shape {values.shape}. "
                f"Give a number for each of the {steps} steps."
            )
        return Series(values)
    if not hasattr(value, "shape"):
        return value
    array = as_source(value)
    if not array.shape:
        # As a Python number, it does not widen a float32 field.
        return array if is_traced(array) else array.item()
    if may_have_components and len(array.shape) == len(shape) + 1:
        return Components(_as_argument(part, shape, steps, False, operation) for part in _parts(array))
    if not broadcasts_to(array, shape):
        raise ValueError(
            f"{operation}: an array in args has shape {array.shape}, but the grid has shape {shape}. "
            "Give it the grid's axes, each of the grid's length or of length 1."
        )
    return array


def _by_grid(given: Any, layout: Layout, name: str, operation: str) -> list[Any]:
    """An item for each grid. A list is by field, and a list in it, or for a lone field, is by component."""

    def each(value: Any, count: int, what: str) -> list[Any]:
        if isinstance(value, list) and len(value) != count:
            raise ValueError(f"{operation}: {name} is a list of {len(value)}, but there are {count} {what}.")
        return value if isinstance(value, list) else [value] * count

    is_by_component = len(layout) == 1 and layout[0] and isinstance(given, list) and len(given) != 1
    items = zip(each([given] if is_by_component else given, len(layout), "fields"), layout, strict=True)
    return [part for item, size in items for part in (each(item, size, "components") if size else [item])]


def _edges(
    mode: Any, cval: Any, boundary: Any, layout: Layout, ndim: int, operation: str
) -> tuple[list[Edges], Edges]:
    """The edges of each grid, and those of the coefficients."""
    nearest = (Edge("nearest"), Edge("nearest"))
    if boundary is None:
        edges = parse_mode(mode, cval, ndim, operation)
        # `cval` is a value of the field, so coefficients continue as they end.
        others = tuple(nearest if pair[0].mode == "constant" else pair for pair in edges)
        return _by_grid(edges, layout, "mode", operation), others
    if not isinstance(mode, str) or mode != "reflect" or cval != 0:
        raise ValueError(f"{operation}: boundary takes the place of mode and cval. Give one or the other.")
    each = [
        edges_of(parse_boundary(given, ndim, operation, tuple(MODES)), [1.0] * ndim, operation)
        for given in _by_grid(boundary, layout, "boundary", operation)
    ]
    for axis in range(ndim):
        if len({edge.mode == "wrap" for edges in each for edge in edges[axis]}) > 1:
            raise ValueError(
                f"{operation}: axis {axis} must be periodic on both sides of all fields, or of none."
            )
    return each, tuple(pair if pair[0].mode == "wrap" else nearest for pair in each[0])


def _masks(walls: Any, layout: Layout, shape: tuple[int, ...], operation: str) -> list[Any]:
    if walls is None:
        return []
    leaves = core.tree.flatten(walls)[0]
    is_one_mask = not isinstance(walls, list) or (bool(leaves) and all(map(np.isscalar, leaves)))
    given = _by_grid(as_source(walls) if is_one_mask else walls, layout, "walls", operation)
    masks = {id(mask): as_source(mask) for mask in given if mask is not None}
    for mask in masks.values():
        if mask.dtype != bool or not broadcasts_to(mask, shape):
            raise ValueError(
                f"{operation}: walls must be a boolean array of the grid's shape, {shape}, "
                f"but it is {mask.dtype} of shape {mask.shape}."
            )
    return [masks.get(id(mask)) for mask in given]


def _grid_of(item: Source | Probe, layout: Layout, name: str, operation: str) -> int:
    """Which of all the fields' grids a source or a probe is on."""
    places = grouped(range(sum(size or 1 for size in layout)), layout, list)
    if not isinstance(item.field, numbers.Integral) or not 0 <= item.field < len(layout):
        raise ValueError(
            f"{operation}: {name} has field={item.field!r}, but the fields are 0 to {len(layout) - 1}."
        )
    size = layout[item.field]
    if item.component not in (range(size) if size else [None]):
        known = f"components 0 to {size - 1}" if size else "no components"
        raise ValueError(f"{operation}: {name} has component={item.component!r}, but its field has {known}.")
    return places[item.field][item.component] if size else places[item.field]


def _require_real(values: Any, dtype: np.dtype, name: str, operation: str) -> None:
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{operation}: {name} is complex, but the field is real. Make the field complex.")


def _samples(series: Any, points: int, dtype: np.dtype, name: str, operation: str) -> Series:
    values = as_numbers(series, name, operation)
    if values.ndim not in (1, 2) or values.shape[1:] not in ((), (1,), (points,)):
        raise ValueError(f"{operation}: {name} has shape {values.shape}. Give (steps,) or (steps, {points}).")
    _require_real(values, dtype, name, operation)
    return Series(values if values.ndim == 2 else values[:, None])


def _weighted_sum(
    weights: Any, ndim: int, dtype: np.dtype, operation: str
) -> tuple[Callable[..., Any], Affine | None, np.dtype]:
    """The rule that ``ndimage.correlate`` applies, its exact weights, and the dtype of its result."""
    weights = as_grid(weights, "weights", operation, complex_allowed=True)
    is_variable = is_traced(weights) and core.is_differentiating()
    weights = weights if is_variable else np.asarray(weights)
    if weights.ndim != ndim or weights.size == 0:
        raise ValueError(
            f"{operation}: weights of shape {weights.shape} do not suit a grid of {ndim} dimensions. "
            "Give them as many axes as the grid has."
        )
    is_complex = weights.dtype.kind == "c"
    dtype = np.promote_types(dtype, np.complex64) if is_complex else dtype
    weights = weights.conj() if is_complex else weights.astype(np.float64)
    if is_variable:  # a weight of zero has a derivative too
        used = {index: weights[index].astype(dtype) for index in np.ndindex(weights.shape)}
    else:
        places = np.argwhere(~(np.abs(weights) <= np.finfo(np.float64).eps))
        used = {tuple(index): weights[tuple(index)].item() for index in places}
    centre = np.array(weights.shape) // 2
    taps = {tuple((index - centre).tolist()): weight for index, weight in used.items()}

    def weighted_sum(field: Any) -> Any:
        terms = [weight * field[offset] for offset, weight in taps.items()]
        return sum(terms[1:], terms[0]) if terms else core.zeros((), field.dtype)

    return weighted_sum, None if is_complex or is_variable else Affine(taps, 0.0), dtype
