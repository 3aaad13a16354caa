"""``checkpoint=``: a long run in intervals, each of which ends on disk."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.checks import whole_number
from tpuapps.physics.grid.edges import Edge
from tpuapps.physics.stepping.evolution import Evolution, continued
from tpuapps.physics.stepping.signals import Series, Time
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.runtime import Operation, settings
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.storage.checkpoints import Checkpoint, digest

_USUAL_INTERVALS = 10


def run_to_last_checkpoint(
    operation: Operation[Evolution, Solution], problem: Evolution, strategy: str, path: Any, every: Any
) -> Evolution:
    """Run on from the checkpoint at ``path`` to the last one before the end, and give what is left.

    Intervals end at multiples of ``every``, and each starts from what the one before has stored. So a run
    that was interrupted does the same arithmetic as one that was not.
    """
    if path is None:
        if every is not None:
            raise ValueError(f"{operation.name}: checkpoint_every needs a path. Give checkpoint= too.")
        return problem
    if core.dispatch.current_trace() is not None:
        raise TypeError(f"{operation.name}: a compiled function cannot write a checkpoint. Call it directly.")
    if problem.probes or problem.snapshot_every or problem.tolerance is not None:
        raise ValueError(
            f"{operation.name}: a checkpoint keeps only the fields, so it cannot resume probes, snapshots "
            "or a tolerance. Leave out checkpoint, or those."
        )
    usual = max(-(-problem.steps // _USUAL_INTERVALS), 1)
    every = whole_number(usual if every is None else every, "checkpoint_every", operation.name, least=1)
    if current_explanation() is not None:
        return continued(problem, problem.fields, min(every, problem.steps))

    checkpoint = Checkpoint(path, _setup(problem), len(problem.fields), problem.shape, problem.dtype)
    in_memory = all(type(field) is np.ndarray or isinstance(field, Array) for field in problem.fields)
    while True:
        done, fields = checkpoint.read() or (0, problem.fields)
        if done > problem.steps:
            raise ValueError(
                f"{operation.name}: the checkpoint {path} is at step {done}, past steps={problem.steps}. "
                "Remove it to start afresh, or choose another path."
            )
        stop = min(done - done % every + every, problem.steps)
        interval = continued(
            problem, [np.asarray(x) if done and in_memory else x for x in fields], stop - done, done
        )
        if stop == problem.steps:
            return interval
        with checkpoint.writing(stop) as sinks:
            operation.run(dataclasses.replace(interval, out=sinks), strategy)


def _setup(problem: Evolution) -> str:
    """The digest of what decides a run. Its text is part of format 1: see `docs/storage.md`."""
    first, *later = [
        ([(step.name, step.operands, step.parameters) for step in program.instructions], program.results)
        for program in problem.rule.stages
    ]
    description: tuple[Any, ...] = (
        *first,
        {dtype: values.tolist() for dtype, values in problem.rule.numbers.items()},
        problem.edges,
        problem.precision or settings().precision,
    )
    series = [*problem.rule.series, *(samples for _, _, samples in problem.sources)]
    if later or series:
        times = [(item.dt, item.start) if isinstance(item, Time) else None for item in series]
        description += later, times, problem.step.sources
    small = [item.values for item in series if isinstance(item, Series)]
    small += [part for _, points, _ in problem.sources for part in points]
    return digest(_text(description), (*problem.arrays, *small))


def _text(value: Any) -> str:
    """Python's literals, with a fixed spelling for our classes and NumPy's, whose `repr` may change."""
    match value:
        case Edge():
            return f"Edge(mode={_text(value.mode)}, value={_text(value.value)}, loss={_text(value.loss)})"
        case np.dtype():
            return "dtype(bfloat16)" if value.name == "bfloat16" else f"dtype('{value.name}')"
        case np.number():
            return f"np.{value.dtype.name}({str(value).strip('()')})"
        case tuple():
            return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
        case list():
            return f"[{', '.join(map(_text, value))}]"
        case dict():
            return "{" + ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) + "}"
    return repr(value)
