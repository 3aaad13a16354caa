"""Time loops inside a traced function, nested so that their gradients keep few states.

The gradient of a scan keeps the state before each trip, and computes the trip again. So a scan over blocks of
steps keeps a checkpoint for each block, and the states of one block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import Array, tree
from tpuapps.core.dispatch import device_for, library_kernel
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.shifts import Advance, Shift, plain_step, rule_ghosts
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.runtime import MemoryLimitError, format_bytes, settings
from tpuapps.runtime.devices import memory_limit
from tpuapps.runtime.programs import as_traced

_SHORT_LOOP = 16
_MOST_LEVELS = 5


def kept_states(steps: int, levels: int) -> int:
    """About how many states the gradient of so many nested loops keeps."""
    return min(steps, math.ceil(1.25 * levels * steps ** (1 / levels)))


def fitting_levels(steps: int, state_bytes: float, fixed_bytes: float) -> int | None:
    """The fewest nested loops, and at least two, whose gradient fits the memory limit."""
    room = memory_limit(device_for(), settings()) - fixed_bytes
    fitting = (n for n in range(2, _MOST_LEVELS + 1) if kept_states(steps, n) * state_bytes <= room)
    return next(fitting, None)


def loop_levels(steps: int, state_bytes: float, fixed_bytes: float, operation: str) -> int:
    if not core.is_differentiating():
        return 1
    least = min(kept_states(steps, n) for n in range(2, _MOST_LEVELS + 1)) * state_bytes + fixed_bytes
    return fitting_levels(steps, state_bytes, fixed_bytes) or refuse_gradient(operation, steps, least)


def refuse_gradient(operation: str, steps: int, nbytes: float) -> NoReturn:
    raise MemoryLimitError(
        f"{operation}: the gradient of {steps:,} steps needs {format_bytes(nbytes)} even with the fewest "
        "checkpoints. Raise memory_limit, or use a smaller grid."
    )


def repeat(step: Advance, state: Any, rows: Any, count: int, levels: int) -> tuple[Any, Any]:
    """``core.scan`` of so many steps, as ``levels`` nested loops."""
    if levels == 1 or count <= 4 or (levels == 2 and count <= _SHORT_LOOP):
        return core.scan(step, state, rows, count)
    ideal = count ** (1 / levels)
    # Blocks that divide the steps leave no rest, which would be a second copy of the program.
    near = sorted(range(math.ceil(ideal / 2), int(2 * ideal) + 1), key=lambda n: abs(math.log(n / ideal)))
    blocks = next((n for n in near if n > 1 and count % n == 0), max(near[0], 2))

    def block(state: Any, rows: Any, length: int) -> tuple[Any, Any, None]:
        return *repeat(step, state, rows, length, levels - 1), None

    return _in_blocks(block, state, rows, count, count // blocks)[:2]


def _in_blocks(
    block: Callable[..., Any], state: Any, rows: Any, count: int, length: int, levels: int = 1
) -> tuple[Any, Any, Any]:
    """Take ``count`` steps by ``state, readings, note = block(state, rows, length)``.

    Gives the state, the readings of all steps, and the notes of the blocks that have the full ``length``.
    Those blocks are ``levels`` nested loops.
    """
    blocks, rest = divmod(count, length)
    whole = blocks * length

    def trip(state: Any, rows: Any) -> tuple[Any, Any]:
        state, *outputs = block(state, rows, length)
        return state, outputs

    parts, notes = [], None
    if blocks:
        folded = tree.map_leaves(lambda x: x[:whole].reshape(blocks, length, *x.shape[1:]), rows)
        state, (readings, notes) = repeat(trip, state, folded, blocks, levels)
        parts.append(tree.map_leaves(lambda x: x.reshape(whole, *x.shape[2:]), readings))
    if rest or not blocks:
        state, readings, _ = block(state, tree.map_leaves(lambda x: x[whole:], rows), rest)
        parts.append(readings)
    leaves, structures = zip(*map(tree.flatten, parts), strict=True)
    return state, tree.unflatten(structures[0], map(core.concat, zip(*leaves, strict=True))), notes


def memory_of(problem: Evolution) -> tuple[float, float]:
    """The bytes of one state, and of all else that the gradient of a step holds."""
    state = problem.points * len(problem.fields) * problem.dtype.itemsize
    return state, 2 * problem.points * Shift().point_bytes(problem)


def traced_run(problem: Evolution, operation: str, members: int = 1) -> Solution:
    """The whole run, as part of the program being traced, in which so many ``members`` run side by side."""
    steps, step = problem.steps, problem.step
    state_bytes, fixed_bytes = (members * nbytes for nbytes in memory_of(problem))
    if problem.tolerance is not None and (problem.probes or problem.snapshot_every):
        raise ValueError(
            f"{operation}: in a traced function the number of records cannot depend on values. "
            "Leave out tolerance, or the probes and snapshots."
        )
    levels = loop_levels(steps, state_bytes, fixed_bytes, operation)
    with library_kernel():
        arrays = [
            _on_device(array, dtype) for array, dtype in zip(problem.arrays, problem.dtypes, strict=True)
        ]
        ghosts = rule_ghosts(step.stages, problem.edges, problem.shape, problem.dtypes)
        signals, ghosts, numbers = as_traced((problem.signals(steps), ghosts, problem.rule.numbers))
        advance = plain_step(step, signals, ghosts, numbers, arrays)
        start = tuple(arrays[: step.fields])
        if problem.tolerance is not None:
            return _until_steady(advance, start, signals.rows, problem, levels)
        if not problem.snapshot_every:
            fields, readings = repeat(advance, start, signals.rows, steps, levels)
            return Solution(fields, steps, () if readings is None else (readings,))

        def block(fields: Any, rows: Any, length: int) -> tuple[Any, Any, Array]:
            fields, readings = repeat(advance, fields, rows, length, levels)
            return (
                fields,
                readings,
                core.stack([x[problem.snapshot_region] for x in fields[: problem.snapshot_fields]]),
            )

        # A snapshot holds only the first field, so a whole state for each may be far more than was planned.
        every = problem.snapshot_every
        outer = levels if steps // every > kept_states(steps, levels) else 1
        fields, readings, snapshots = _in_blocks(block, start, signals.rows, steps, every, outer)
        return Solution(
            fields, steps, () if readings is None else (readings,), () if snapshots is None else snapshots
        )


def _on_device(array: Any, dtype: np.dtype) -> Array:
    return core.astype(core.asarray(array if isinstance(array, Array) else np.asarray(array)), dtype)


def _until_steady(advance: Advance, start: Any, rows: Any, problem: Evolution, levels: int) -> Solution:
    """Blocks of steps that are skipped once a check has passed. Unlike a while loop, they have a gradient."""

    def step(state: Any, row: Any) -> tuple[Any, None]:
        return (advance(state[0], row)[0], state[0]), None

    def block(state: Any, rows: Any, length: int) -> tuple[Any, None]:
        def go_on(state: Any, rows: Any) -> Any:
            fields, done, _ = state
            (fields, before), _ = repeat(step, (fields, fields), rows, length, levels)
            pairs = zip(*core.stop_gradient((fields, before)), strict=True)
            is_close = [core.all(core.abs(new - old) <= problem.tolerance) for new, old in pairs]
            return fields, done + length, core.all(core.stack(is_close))

        return core.cond(state[2], lambda state, _: state, go_on, state, rows), None

    every = problem.check_every
    blocks, rest = divmod(problem.steps, every)
    state = start, core.asarray(np.int64(0)), core.asarray(False)
    if blocks:
        folded = tree.map_leaves(lambda x: x[: blocks * every].reshape(blocks, every, *x.shape[1:]), rows)
        state, _ = repeat(lambda state, rows: block(state, rows, every), state, folded, blocks, levels)
    if rest:
        state, _ = block(state, tree.map_leaves(lambda x: x[blocks * every :], rows), rest)
    return Solution(state[0], state[1], converged=state[2])
