"""``evolve`` and ``trajectory``: repeating weights or a rule on a grid."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.checks import is_traced, whole_number, with_labels
from tpuapps.physics.stepping.arguments import Layout, evolution_of, is_coupled
from tpuapps.physics.stepping.blocking import Blocked
from tpuapps.physics.stepping.checkpoints import run_to_last_checkpoint
from tpuapps.physics.stepping.evolution import Evolution, continued
from tpuapps.physics.stepping.fused.strategy import Fused
from tpuapps.physics.stepping.modes import Spectral
from tpuapps.physics.stepping.native.strategy import Native
from tpuapps.physics.stepping.points import Probe, Source
from tpuapps.physics.stepping.products import Conv, Matmul
from tpuapps.physics.stepping.rules import grouped
from tpuapps.physics.stepping.shifts import Host, Shift
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.physics.stepping.traced import traced_run
from tpuapps.runtime import Operation, UnsupportedError, explainable, like_inputs
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.tiling.sinks import open_sinks


def stepping_operation(name: str, example: Callable[[], Evolution]) -> Operation[Evolution, Solution]:
    """An operation that has every general strategy for repeating a rule."""
    operation: Operation[Evolution, Solution] = Operation(name, example=example)
    for strategy in (Shift, Blocked, Fused, Conv, Matmul, Spectral, Native):
        operation.register(strategy)
    return operation


def solve(
    operation: Operation[Evolution, Solution], problem: Evolution, strategy: str, name: str = ""
) -> Solution:
    """Run a problem, or add the run to the program being traced. ``name`` is the caller's, for errors."""
    name, has_traced_input = name or operation.name, any(map(is_traced, problem.arrays))
    has_stops = problem.snapshot_every or problem.tolerance is not None
    if strategy == "fused" and core.is_differentiating():
        strategy = "shift"  # the same arithmetic, with a gradient
    is_plain = strategy == "shift" or (
        strategy == "auto" and (problem.linear is None or has_stops or has_traced_input)
    )
    if core.dispatch.current_trace() is not None and is_plain and problem.precision != "int8":
        return traced_run(problem, name)
    if core.is_differentiating() and has_traced_input and strategy in ("auto", *operation.strategies):
        raise UnsupportedError(
            f'{name}: only strategy="shift" has a gradient, and not with precision="int8". Leave both out.'
        )
    return operation.run(problem, strategy)


def advance(
    operation: Operation[Evolution, Solution],
    problem: Evolution,
    strategy: str,
    out: Any = None,
    checkpoint: Any = None,
    checkpoint_every: int | None = None,
) -> tuple[Any, ...]:
    """The fields after the problem's steps: in the entries of ``out``, or where the caller had them."""
    return _advance(operation, problem, strategy, out, checkpoint, checkpoint_every).fields


def _advance(
    operation: Operation[Evolution, Solution],
    problem: Evolution,
    strategy: str,
    out: Any,
    checkpoint: Any,
    checkpoint_every: int | None,
    name: str = "",
) -> Solution:
    arrays = problem.arrays
    layouts = [(problem.shape, problem.dtype)] * len(problem.fields)
    with open_sinks(name or operation.name, out, layouts, inputs=arrays) as sinks:
        if problem.points:
            rest = run_to_last_checkpoint(operation, problem, strategy, checkpoint, checkpoint_every)
            solution = solve(operation, dataclasses.replace(rest, out=sinks), strategy, name)
        else:
            solution = Solution(tuple(np.zeros(*layout) for layout in layouts), problem.steps)
    if sinks is not None:
        filled = (x if isinstance(x, np.ndarray) else sink for x, sink in zip(out, sinks, strict=True))
        return dataclasses.replace(solution, fields=tuple(filled))
    results = [like_inputs(field, *arrays) for field in solution.fields]
    # After no steps, or a rule that copies, a result may be the caller's own array or another result.
    taken = [array for array in arrays if isinstance(array, np.ndarray)]
    for index, result in enumerate(results):
        if isinstance(result, np.ndarray):
            is_shared = any(np.may_share_memory(result, other) for other in taken)
            results[index] = np.require(result.copy() if is_shared else result, None, ["C", "W"])
            taken.append(results[index])
    return dataclasses.replace(solution, fields=tuple(results))


class EvolveResult(NamedTuple):
    """What :func:`evolve` gives with probes, snapshots or a tolerance.

    ``u`` is the final field or fields. ``traces[i][n]`` holds the points of probe ``i`` after step ``n``,
    and ``snapshots[k]`` the first field after ``(k + 1) * snapshot_every`` steps. ``steps`` were taken, and
    ``converged`` tells whether the last one met the tolerance.

    >>> evolve([8.0], [0.5], tolerance=1, check_every=1)[3:]
    (3, True)
    """

    u: Any
    traces: tuple[Any, ...]
    snapshots: Any
    steps: Any
    converged: Any


def _example() -> Evolution:
    field = np.random.default_rng(0).random((12, 10), np.float32)
    weights = [[0, 0.2, 0], [0.1, 0.4, 0.1], [0, 0.2, 0]]
    return evolution_of("physics.evolve", field, weights, 5, strategy="shift")[0]


EVOLVE = stepping_operation("physics.evolve", _example)
EVOLVE.register(Host)


@explainable
def evolve(
    u: Any,
    weights: Any,
    steps: int = 1000,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    *,
    args: Sequence[Any] = (),
    ndim: int | None = None,
    boundary: Any = None,
    walls: Any = None,
    sources: Source | Sequence[Source] = (),
    probes: Probe | Sequence[Probe] = (),
    snapshot_every: int | None = None,
    tolerance: float | None = None,
    check_every: int = 100,
    out: Any = None,
    checkpoint: Any = None,
    checkpoint_every: int | None = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """The field after ``steps`` correlations with ``weights``, or ``steps`` updates by a :func:`stencil`.

    ``u`` is a grid of 1 to 3 dimensions, or for a rule a tuple of coupled grids; integers become float64.
    ``mode`` and ``cval`` are those of ``scipy.ndimage``, and ``mode`` may differ by axis. A rule gets
    ``args`` after the fields: arrays with the grid's axes are read by offset as the fields are, and other
    values are passed as they are. ``out`` takes the result, and may be on disk.

    A list of rules is applied in turn in each step. With ``ndim``, the number of the grid's axes, an array
    that has one more has its components first, and a rule gets them as a tuple. ``boundary`` replaces
    ``mode``: it is that of :func:`heat` on cells of size 1, or a list of those by field. Cells where the mask
    ``walls`` is true keep their values. ``sources`` and ``probes`` are lists of :class:`Source` and
    :class:`Probe`. Every ``check_every`` steps, the run ends if that step changed no value by more than
    ``tolerance``. Probes, snapshots or a tolerance make the result an :class:`EvolveResult`.

    ``checkpoint`` is a path where the fields are kept every ``checkpoint_every`` steps (a tenth of the run
    by default). The same call then goes on from there.

    >>> evolve([0, 0, 16, 0, 0], [0.25, 0.5, 0.25], steps=2, mode="wrap")
    array([1., 4., 6., 4., 1.])
    """
    result = run(
        "physics.evolve",
        *(u, weights, steps, mode, cval),
        args=args,
        ndim=ndim,
        boundary=boundary,
        walls=walls,
        sources=sources,
        probes=probes,
        snapshot_every=snapshot_every,
        tolerance=tolerance,
        check_every=check_every,
        out=out,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        precision=precision,
        strategy=strategy,
    )
    return result if result.traces or snapshot_every is not None or tolerance is not None else result.u


def run(
    name: str,
    u: Any,
    weights: Any,
    *arguments: Any,
    out: Any = None,
    checkpoint: Any = None,
    checkpoint_every: int | None = None,
    strategy: str = "auto",
    **options: Any,
) -> EvolveResult:
    """:func:`evolve` for a solver of this ``name``."""
    require_aligned(name, u=u, out=out)
    problem, layout = evolution_of(name, u, weights, *arguments, strategy=strategy, **options)
    coupled = is_coupled(u, weights)
    if out is not None and any(layout):
        raise TypeError(
            f"{name}: out takes no components. Pass them as a tuple of fields, each with its own."
        )
    sinks = out if coupled or out is None else (out,)
    solution = _advance(EVOLVE, problem, strategy, sinks, checkpoint, checkpoint_every, name)
    fields = (
        solution.fields if out is not None else _as_given(solution.fields, layout, u if coupled else (u,))
    )
    ends = np.cumsum([0, *(len(points.cells) for _, points in problem.probes)]).tolist()
    readings = solution.series[0] if solution.series else np.zeros((0, ends[-1]), problem.dtype)
    traces = tuple(readings[:, start:stop] for start, stop in itertools.pairwise(ends))
    snapshots = stacked_snapshots(solution, (*filter(None, layout[:1]), *problem.shape), problem.dtype)
    return EvolveResult(
        fields if coupled else fields[0], traces, snapshots, solution.done, solution.converged
    )


def stacked_snapshots(solution: Solution, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    snapshots = solution.snapshots if is_traced(solution.snapshots) else np.array(solution.snapshots, dtype)
    return snapshots.reshape(len(snapshots), *shape)


def _as_given(grids: Sequence[Any], layout: Layout, given: Sequence[Any]) -> tuple[Any, ...]:
    """The grids as fields that have the components and the labels of the ``given`` ones."""
    fields = grouped(grids, layout, core.stack if isinstance(grids[0], core.Array) else np.stack)
    return tuple(map(with_labels, fields, given))


def trajectory(
    u: Any,
    weights: Any,
    steps: int = 1000,
    every: int = 1,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    *,
    args: Sequence[Any] = (),
    ndim: int | None = None,
    boundary: Any = None,
    walls: Any = None,
    sources: Source | Sequence[Source] = (),
    precision: str | None = None,
    strategy: str = "auto",
) -> Iterator[tuple[int, Any]]:
    """Yield ``(step, field)`` after every ``every`` steps of :func:`evolve`, and after the last.

    Steps are taken only as the fields are asked for, so leaving the loop stops the run.

    >>> for step, field in trajectory([8, 0], [0.5], steps=3, every=2):
    ...     print(step, field)
    2 [2. 0.]
    3 [1. 0.]
    """
    every = whole_number(every, "every", "physics.trajectory", least=1)
    problem, layout = evolution_of(
        "physics.trajectory",
        *(u, weights, steps, mode, cval),
        args=args,
        ndim=ndim,
        boundary=boundary,
        walls=walls,
        sources=sources,
        precision=precision,
        strategy=strategy,
    )
    coupled = is_coupled(u, weights)

    def frames() -> Iterator[tuple[int, Any]]:
        grids = problem.fields
        for start in range(0, problem.steps, every):
            count = min(every, problem.steps - start)
            grids = advance(EVOLVE, continued(problem, grids, count, start), strategy)
            # The caller may write to what it gets.
            copies = [grid.copy() if isinstance(grid, np.ndarray) else grid for grid in grids]
            fields = _as_given(copies, layout, u if coupled else (u,))
            yield start + count, fields if coupled else fields[0]

    return frames()
