"""The problem of repeating an update rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps.ops.operands import stays_on_device
from tpuapps.physics.grid.checks import MaxNorm, Range
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.linear import Affine, Linear, affine_form
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.rules import Program, Rule, coefficient_dtype, record
from tpuapps.physics.stepping.signals import Series
from tpuapps.physics.stepping.stepper import InitialValueProblem
from tpuapps.runtime.tiling.windows import Window


@dataclass(frozen=True)
class Walls:
    """The edges of a solver that passes their data as its last coefficient, and not in ghost cells."""

    levels: tuple[float, ...]  # what they draw the field towards
    flux: Range | None  # the part of that coefficient that no level explains; None without the coefficient


@dataclass(frozen=True)
class Step:
    """What a step does, without its data. Every kernel is generated from this.

    1. Each stage in turn replaces all fields by its results. Taps beyond the grid follow the array's edges.
    2. A source is added to its field after the last stage that updates that field, or else after the last.
    3. The probes read their fields.
    """

    stages: tuple[Program, ...]
    sources: tuple[int, ...] = ()  # the field of each
    probes: tuple[int, ...] = ()

    @property
    def fields(self) -> int:
        return len(self.stages[0].results)

    def sources_after(self, stage: int) -> list[tuple[int, int]]:
        """The place and the field of each source that follows this stage."""

        def last_update(field: int) -> int:
            updating = [index for index, program in enumerate(self.stages) if program.updates(field)]
            return max(updating, default=len(self.stages) - 1)

        return [(place, field) for place, field in enumerate(self.sources) if last_update(field) == stage]

    def reach(self, ndim: int) -> tuple[int, ...]:
        """How far a change spreads along each axis. Stages that look opposite ways share a cell."""
        offsets = [np.array([(0,) * ndim, *(offset for _, offset in stage.taps)]) for stage in self.stages]
        back, ahead = (sum((sign * taps).max(axis=0) for taps in offsets) for sign in (-1, 1))
        return tuple(np.maximum(back, ahead).tolist())


class Signals(NamedTuple):
    """A kernel's data for the sources and probes of a `Step`. ``rows`` have a row for each step."""

    sources: tuple[Points, ...]
    probes: tuple[Points, ...]
    rows: tuple[tuple[Any, ...], tuple[Any, ...]]  # the rule's series, and the sources' samples


@dataclass(frozen=True, eq=False, kw_only=True)
class Evolution(InitialValueProblem):
    """``edges`` has an entry for each field and then for each of the rule's coefficients."""

    rule: Rule
    coefficients: tuple[Any, ...]
    edges: tuple[Edges, ...]
    linear: Linear | None
    max_norm: MaxNorm
    precision: str | None = None
    is_forced_strategy: bool = False
    details: Any = None  # a strategy's note on a problem that it made itself
    walls: Walls | None = None
    start: Evolution | None = None  # the run that this is a part of
    first_step: int = 0  # of that run
    sources: tuple[tuple[int, Points, Series], ...] = ()  # each with its field
    probes: tuple[tuple[int, Points], ...] = ()

    @property
    def step(self) -> Step:
        sources, probes = (tuple(item[0] for item in items) for items in (self.sources, self.probes))
        return Step(self.rule.stages, sources, probes)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return *self.fields, *self.coefficients

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """What a kernel gets each of the arrays as."""
        others = (coefficient_dtype(array, self.dtype) for array in self.coefficients)
        return *[self.dtype] * len(self.fields), *others

    @property
    def has_signals(self) -> bool:
        return bool(self.sources or self.probes or self.rule.series)

    def signals(self, rows: int, window: Window | None = None) -> Signals:
        """For so many steps from here, in a window or on the whole grid."""

        def placed(points: Points, with_halo: bool) -> Points:
            points = Points(points.cells, points.weights.astype(self.dtype))
            is_cut = window is not None and window.shape != self.shape
            return points.within(window, self.shape, with_halo=with_halo) if window and is_cut else points

        first = self.first_step + self.past.done
        series = tuple(
            item.rows(first, rows, coefficient_dtype(item, self.dtype)) for item in self.rule.series
        )
        return Signals(
            tuple(placed(points, True) for _, points, _ in self.sources),
            tuple(placed(points, False) for _, points in self.probes),
            (series, tuple(samples.rows(first, rows, self.dtype) for _, _, samples in self.sources)),
        )


def encode(
    fields: Sequence[Any],
    function: Callable[..., Any] | Sequence[Callable[..., Any]],
    args: Sequence[Any],
    edges: Edges | list[Edges],
    coefficient_edges: Edges,
    *,
    dtype: np.dtype,
    steps: int,
    strategy: str,
    exact_form: Affine | None = None,
    components: Sequence[int | None] = (),
    masks: Sequence[Any] = (),
    **others: Any,
) -> Evolution:
    """Record a rule, or its stages, for these grids. ``edges`` are for all of them, or a list for each.

    ``exact_form`` gives weights that the field's dtype would round.
    """
    shape = tuple(fields[0].shape)
    functions = [function] if callable(function) else function
    rule = record(functions, components or [None] * len(fields), args, shape, dtype, masks)
    field_edges = edges if isinstance(edges, list) else [edges] * len(fields)
    arrays = (*fields, *rule.coefficients)
    numbers = [*rule.numbers.values(), *(edge.value for pair in field_edges[0] for edge in pair)]
    problem = Evolution(
        fields=tuple(fields),
        dtype=dtype,
        steps=steps,
        radius=Step(rule.stages).reach(len(shape)),
        periodic=tuple(pair[0].mode == "wrap" for pair in field_edges[0]),
        on_device=stays_on_device(*arrays),
        rule=rule,
        coefficients=rule.coefficients,
        edges=(*field_edges, *[coefficient_edges] * len(rule.coefficients)),
        linear=None,
        max_norm=MaxNorm([*arrays, *numbers], trusts_traced=strategy != "auto"),
        is_forced_strategy=strategy != "auto",
        **others,
    )
    is_real = all(dtype.kind != "c" for dtype in problem.dtypes)
    is_plain = is_real and len(rule.stages) == 1 and not problem.has_signals and not masks
    if is_plain and (form := exact_form or affine_form(rule)) is not None:
        linear = Linear.of(form, rule.program.radius(0, len(shape)), field_edges[0])
        return dataclasses.replace(problem, linear=linear)
    return problem


def continued(problem: Evolution, fields: Sequence[Any], steps: int, first_step: int = 0) -> Evolution:
    """The same rule, from the fields that it has reached after ``first_step`` steps."""
    changes: dict[str, Any] = {
        "max_norm": problem.max_norm.starting_with(fields),
        "start": problem.start or problem,
    }
    return dataclasses.replace(problem, fields=tuple(fields), steps=steps, first_step=first_step, **changes)
