"""A rule as loops over boxes of padded buffers: what each computes, and which buffers it overwrites.

Every grid is given three axes here, by putting axes of one cell in front.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.stepping.evolution import Evolution, Step
from tpuapps.physics.stepping.hoisting import Derived, hoisted, series_dtypes
from tpuapps.physics.stepping.rules import CHEAP, Program
from tpuapps.runtime import UnsupportedError

# In units of a cheap instruction. Any other is a call of the C library.
_COSTS = dict.fromkeys(CHEAP, 1) | {"number": 0, "series": 0, "divide": 8, "sqrt": 10}
_COSTS |= dict.fromkeys(("sign", "floor", "ceil", "rint", "bitcast", "stop_gradient"), 2)
_CALL_COST = 50
# Starting a row takes as long as so many of its cells.
_CELLS_PER_ROW = 32


class Loop(NamedTuple):
    """Computes ``program`` for each cell of a box. A write is an array and the instruction that it gets."""

    program: Program
    dtypes: tuple[np.dtype, ...]  # of the instructions
    writes: tuple[tuple[int, int], ...]


class Code(NamedTuple):
    """The arrays are the fields, the coefficients, the derived arrays and then the spare buffers."""

    stages: tuple[Loop, ...]
    orders: tuple[tuple[int, ...], ...]  # after a stage, array i has the buffer that array order[i] had
    setup: tuple[Loop, ...]  # one for each of the derived arrays
    derived: tuple[Derived, ...]
    like: tuple[int | None, ...]  # for each array, the given one whose ghost cells it has, if it needs any
    margins: tuple[int, ...]
    dtype: np.dtype
    numbers: tuple[str, ...]  # the dtypes of the rule's tables of numbers

    def step_cost(self, shape: tuple[int, ...]) -> float:
        """Of a step of the whole grid, in cheap instructions on one cell."""
        names = (step.name for loop in self.stages for step in loop.program.instructions)
        return math.prod(shape) * row_padding(shape) * (sum(_COSTS.get(x, _CALL_COST) for x in names) + 4)


def row_padding(shape: tuple[int, ...]) -> float:
    return 1 + _CELLS_PER_ROW / max(shape[-1], 1)


def in_3d(by_axis: tuple, first: object) -> tuple:
    return (first,) * (3 - len(by_axis)) + tuple(by_axis)


def code_of(problem: Evolution) -> Code:
    """Raises `UnsupportedError` for a rule that has no such code."""
    stages, derived = hoisted(problem)
    step = Step(stages, problem.step.sources)
    inputs = problem.dtypes, series_dtypes(problem), tuple(problem.rule.numbers)
    return _code(step, derived, problem.edges, *inputs)


@functools.lru_cache(32)
def _code(
    step: Step,
    derived: tuple[Derived, ...],
    edges: tuple[Edges, ...],
    given: tuple[np.dtype, ...],
    series: tuple[np.dtype, ...],
    numbers: tuple[str, ...],
) -> Code:
    dtype = given[0]
    arrays = given + (dtype,) * len(derived)

    def loop(program: Program, writes: list[tuple[int, int]]) -> Loop:
        dtypes = program.dtypes(arrays, series)
        for kind in {*arrays, *series, *dtypes}:
            if kind.kind not in "biu" and kind not in (np.float32, np.float64):
                raise UnsupportedError(f"its kernel has no {kind}")
        return Loop(program, dtypes, tuple(writes))

    taps = [tap for stage in step.stages for tap in stage.taps] + [tap for one in derived for tap in one.taps]
    shifted = {array for array, offset in taps if any(offset)}
    # A buffer passes only among fields with the same edges, so that its ghost cells keep their meaning.
    families = [edges.index(sides) for sides in edges[: step.fields]]
    ghosted = {families[field] for field in shifted if field < step.fields}
    spares: list[int] = []
    orders = [_order(step, stage, families, spares, len(arrays)) for stage in range(len(step.stages))]
    owners = dict(enumerate(families)) | dict(enumerate(spares, len(arrays)))
    like = [
        (owners[array] if owners[array] in ghosted else None)
        if array in owners
        else (array if array in shifted and array < len(given) else None)
        for array in range(len(arrays) + len(spares))
    ]
    reach = np.abs([(0,) * len(edges[0]), *(offset for _, offset in taps)]).max(axis=0)
    return Code(
        tuple(
            loop(program, [(field, program.results[field]) for field in written])
            for program, (_, written) in zip(step.stages, orders, strict=True)
        ),
        tuple(_permutation(order, owners, len(like)) for order, _ in orders),
        tuple(
            loop(one.program, [(array, one.program.results[0])])
            for array, one in enumerate(derived, len(given))
        ),
        derived,
        tuple(like),
        in_3d(tuple(reach.tolist()), 0),
        dtype,
        numbers,
    )


def _order(
    step: Step, stage: int, families: list[int], spares: list[int], first_spare: int
) -> tuple[dict[int, int], list[int]]:
    """Whose buffer each field has after a stage, and which fields are written. This adds to ``spares``."""
    program, fields = step.stages[stage], range(step.fields)
    # A source may not change a buffer that the next tile has yet to read.
    fed = {field for _, field in step.sources_after(stage)}
    order = {field: field for field in fields if not program.updates(field) and field not in fed}
    for field, copied in enumerate(program.copied):
        if copied is not None and field not in fed and copied not in order.values():
            order.update({field: copied} if families[field] == families[copied] else {})
    # A cell is read before it is written, so only a neighbour's read keeps a buffer from being overwritten.
    busy = {field for field, offset in program.field_taps.values() if any(offset)}
    written = [field for field in fields if field not in order]
    for field in written:
        buffers = [(field, families[field]), *enumerate(families), *enumerate(spares, first_spare)]
        free = (one for one, family in buffers if family == families[field])
        order[field] = next((one for one in free if one not in busy and one not in order.values()), -1)
        if order[field] < 0:
            order[field] = first_spare + len(spares)
            spares.append(families[field])
    return order, written


def _permutation(order: dict[int, int], owners: dict[int, int], count: int) -> tuple[int, ...]:
    """The fields' ``order`` for all arrays. The buffers that the fields gave up become their spares."""
    whole = dict(order)
    for spare in (array for array in owners if array not in order):
        unused = (one for one in (spare, *owners) if one not in whole.values())
        whole[spare] = next(one for one in unused if owners[one] == owners[spare])
    return tuple(whole.get(array, array) for array in range(count))
