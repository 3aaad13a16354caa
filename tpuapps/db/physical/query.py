"""A running query: its device, its choices, and the few places where terms become values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tpuapps import core
from tpuapps.core.dispatch import with_room
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Fault
from tpuapps.db.columns.terms import Term
from tpuapps.db.physical import programs
from tpuapps.runtime import (
    Budget,
    Device,
    Outputs,
    Piece,
    Strategy,
    Target,
    Work,
    cores,
    devices,
    fork_join,
    settings,
)
from tpuapps.runtime.planning import planner
from tpuapps.runtime.planning.plans import PlanStep, current_explanation
from tpuapps.runtime.planning.targets import target_of
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report import profiling
from tpuapps.runtime.tiling.resident import make_room

Decision = TypeVar("Decision")

# What plans and profiles give as the strategy of a program, and of an operator that has no choice.
PROGRAM = "program"
# For each strategy of a query, those of its operators that it forces.
STRATEGIES = {
    "auto": (),
    "matmul": ("matmul",),
    "blocked": ("blocked", "matmul"),
    "fused": ("fused", "matmul"),
    "gather": ("gather", "hash", "scatter"),
    "sort": ("sort", "scatter"),
    "host": (),
}
_CACHED_BLOCK_ROWS = 1 << 16
_SHORT_BLOCK_ROWS = 1 << 14
_BLOCK_ROWS = 1 << 22
_FEWEST_BLOCK_ROWS = 2048
_BYTES_PER_BLOCK_ROW = 128
# Each new query takes a second or two to compile. NumPy works through so many values in a twentieth of that.
_FEWEST_COMPILED_VALUES = 1 << 20
_GATHERS_PER_VALUE = 50


class _Programs(Strategy[Work, None]):
    """Stands for all of a query's programs, so that the planner gives them one device."""

    name = PROGRAM

    def work(self, problem: Work, target: Target) -> Work:
        return problem

    def split(self, problem: Work, budget: Budget) -> Sequence[Piece]:
        return []

    def combine(self, problem: Work, outputs: Outputs) -> None:
        """The query launches its programs itself, without waiting for each."""


def budget_for(values: float, strategy: str = "auto") -> Budget:
    """The device and the memory for a query that reads or makes about so many values."""
    if strategy == "fused":  # NumPy has no kernels, so no such query counts as small.
        values = max(values, 64 * _FEWEST_COMPILED_VALUES)
    work = Work(gathered=_GATHERS_PER_VALUE * values * (values >= _FEWEST_COMPILED_VALUES))
    return planner.decide("db.query", {_Programs.name: _Programs()}, work, "auto").budget


def reads_in_place(budget: Budget) -> bool:
    """Whether programs can read the host's arrays where they are."""
    device = budget.device
    return (device.backend, device.kind, device.count) == (
        "jax",
        "cpu",
        1,
    ) and budget.target.shares_host_memory


class Query:
    """Under `explain` nothing runs: programs are only listed, and sizes are the planner's estimates."""

    def __init__(self, strategy: str, budget: Budget) -> None:
        self.strategy, self.budget = strategy, budget
        self.device, self.target, self.memory = budget.device, budget.target, budget.nbytes
        self.explanation = current_explanation()
        self.runs_on = self.target if self.explanation else target_of(self.device)
        fitting = 1 << max(self.memory // _BYTES_PER_BLOCK_ROW, _FEWEST_BLOCK_ROWS).bit_length() - 1
        self.block_rows = min(
            fitting, _CACHED_BLOCK_ROWS if self.runs_on.prefers_cached_blocks else _BLOCK_ROWS
        )
        # Kernels on the NumPy backend hold the interpreter's lock.
        is_serial = self.target.has_serial_kernels and self.device.backend != "numpy"
        self.threads = cores() if is_serial else 1
        # A compiled loop of few steps can afford so short a block that it stays in a core's own cache.
        is_compiled = self.runs_on.prefers_cached_blocks and self.device.backend != "numpy"
        self.short_block_rows = min(self.block_rows, _SHORT_BLOCK_ROWS) if is_compiled else self.block_rows
        self._faults: list[Fault] = []
        self._operators = 0

    def choose(self, operation: str, subject: Any, options: Mapping[str, Work]) -> str:
        """The option that the query's strategy forces, else the cheapest. Plans and profiles list it."""
        forced = [name for name in STRATEGIES[self.strategy] if name in options]
        seconds = {name: self.target.seconds(work) for name, work in options.items()}
        name = forced[0] if forced else min(seconds, key=seconds.__getitem__)
        if self.explanation or profiling.is_recording():
            times = ", ".join(f"{one} {time * 1e3:.3g} ms" for one, time in seconds.items())
            why = "; requested" if forced else f"; estimated {times}" if len(options) > 1 else ""
            self.note(operation, name, f"{subject()}{why}")
        return name

    def note(self, operation: str, strategy: str, reason: Any) -> None:
        """List an operator. Its time is in the next program's step. `reason` may be a function."""
        self._operators += 1
        if self.explanation:
            self._plan_step(operation, strategy, reason() if callable(reason) else reason)
        elif profiling.is_recording():
            self.record_step(operation, strategy, reason() if callable(reason) else reason)

    def record_step(self, operation: str, strategy: str, reason: str) -> None:
        with profiling.step() as step:
            assert step is not None
            step.describe(operation, strategy, reason, self.device.label, self.device.backend)

    def _plan_step(
        self, operation: str, strategy: str, reason: str, batches: int = 1, nbytes: int = 0
    ) -> None:
        assert self.explanation is not None
        device = "cpu" if strategy == "host" else settings().plan_for or self.device.label
        step = PlanStep(operation, strategy, device, reason, batches, nbytes, self.explanation.after_stand_in)
        self.explanation.plan.steps.append(step)

    def watch(self, fault: Fault) -> None:
        """Raise at the next fetch if the fault's one flag is set."""
        self._faults.append(fault)

    def compute(self, *shares: Sequence[Term], keeps: bool = True, device: Device | None = None) -> None:
        """Start a program that gives some terms their values. Several `shares` take a thread each."""
        device = device or self.device
        wanted = [[term for term in dict.fromkeys(share) if term.function is not None] for share in shares]
        flat = [programs.flatten(share, keeps=keeps) for share in wanted if share]
        if not flat:
            return
        reason = f"{self._operators} operators" if self._operators else "the rest of the last operator"
        self._operators = 0
        if self.explanation:
            self._describe(flat, reason)
        else:
            self.launch(flat, device, reason)

    def launch(self, flat: Sequence[programs.Flat], device: Device, reason: str) -> None:
        with profiling.step() as step:
            make_room(
                device, self.memory, in_use=[_resident(x) for x in flat[0][1] if x.residents is not None]
            )
            compiled: list[bool] = []
            launch = functools.partial(_launch, device, compiled, len(flat) > 1)
            for first in range(0, len(flat), self.threads):
                fork_join(launch, flat[first : first + self.threads])
            if step:
                step.describe(
                    "db.program", PROGRAM, reason, device.label, device.backend, any(compiled), len(flat)
                )

    def _describe(self, flat: Sequence[programs.Flat], reason: str) -> None:
        assert self.explanation is not None
        program, inputs, _ = flat[0]
        nbytes = sum(term.value.nbytes for term in inputs if isinstance(term.value, np.ndarray))
        self._plan_step("db.program", PROGRAM, reason, len(flat), nbytes)
        specs: list[Any] = []
        if self.explanation.compile:
            call = _call(program, inputs, None)
            self.explanation.add_programs([(call, 1)], len(flat))
            specs = call.result_specs(self.device)
        for _, _, results in flat:
            for term, (shape, dtype) in zip(results, specs or [((), x.dtype) for x in results], strict=True):
                _settle(term, np.broadcast_to(np.zeros((), dtype), shape))

    def wait(self, wanted: Sequence[Term], flags: Sequence[Term]) -> list[np.ndarray]:
        """The values of computed terms, and then those of the faults' flags."""
        values = core.block_until_ready([term.value for term in (*wanted, *flags)])
        return [np.asarray(value, term.dtype) for value, term in zip(values, (*wanted, *flags), strict=True)]

    def _fetch(self, wanted: Sequence[Term], *, keeps: bool) -> list[np.ndarray]:
        faults, self._faults = self._faults, []
        fetched = [
            terms.apply(core.asarray, term) if term.is_shared else term
            for term in (*wanted, *(fault.rows for fault in faults))
        ]
        self.compute(fetched, keeps=keeps)
        if self.explanation:
            self.explanation.after_stand_in = True
        arrays = self.wait(fetched[: len(wanted)], fetched[len(wanted) :])
        failed = [fault for fault, flag in zip(faults, arrays[len(wanted) :], strict=True) if flag]
        if failed:
            # What a device could not compute may have caused the other faults.
            first = next((fault for fault in failed if fault.error is BeyondDevice), failed[0])
            raise first.error(first.message)
        return arrays[: len(wanted)]

    def fetch(self, wanted: Sequence[Term], *, is_last: bool = False) -> list[np.ndarray]:
        """Wait for some terms and bring them to the host."""
        return self._fetch(wanted, keeps=not is_last)

    def decide(self, wanted: Sequence[Term], decide: Callable[[list[np.ndarray]], Decision]) -> Decision:
        """As `fetch`, where the rest of the plan depends only on a function of the values.

        A recording keeps that function, so it must not refer to any term.
        """
        return decide(self._fetch(wanted, keeps=True))

    def sizes(self, wanted: Sequence[Term], estimates: Sequence[float]) -> list[int]:
        """Wait for some numbers that later shapes depend on."""
        found = self.decide(wanted, _integers)
        return _integers(estimates) if self.explanation else list(found)

    def on_host(self, wanted: Sequence[Term], inputs: Sequence[Term]) -> None:
        """Compute terms from `inputs` with NumPy, on a device that shares the host's memory."""
        self.decide(inputs, len)
        self.compute(wanted, device=devices.host_device())

    def kept(self, wanted: Sequence[Term]) -> list[Term]:
        """Arrays for later queries. The host has a copy, so the device can drop them when memory is short."""
        return [terms.array(values) for values in self.fetch(wanted)]


class BeyondDevice(BaseException):
    """A float64 has left the range of the planned device's arithmetic. The query starts again on the CPU."""


def _integers(numbers: Sequence[Any]) -> list[int]:
    return list(map(int, numbers))


def _resident(term: Term) -> Any:
    assert term.residents is not None
    return term.residents.keep(None, lambda: term.value)


def _call(program: programs.Program, inputs: Sequence[Term], device: Device | None) -> Call:
    numbers, arrays, dtypes = [], [], []
    for term in inputs:
        is_number = type(term.value) is int
        dtypes.append(term.dtype if is_number else None)
        if is_number:
            numbers.append(term.value)
        else:
            arrays.append(_resident(term).on(device) if device and term.residents is not None else term.value)
    return Call(
        programs.run,
        [np.array([*numbers, 0], np.int64), *arrays],
        {"program": program, "dtypes": tuple(dtypes)},
    )


def _settle(term: Term, value: Any) -> None:
    term.function, term.operands, term.options, term.value, term.depth = None, (), (), value, 0


def _launch(device: Device, compiled: list[bool], to_the_end: bool, flat: programs.Flat) -> None:
    program, inputs, results = flat
    arrays, is_new = with_room(
        lambda: _call(program, inputs, device).run(device, to_the_end=to_the_end), device
    )
    compiled.append(is_new)
    for term, array in zip(results, arrays, strict=True):
        _settle(term, array)
