"""Loops on the NumPy backend. On small arrays, checking and wrapping take ten times what NumPy does, so one
trip through a loop's body is recorded, and the later ones repeat only its NumPy calls.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tpuapps.backends.base import FlatFunction, Raw

_PLAIN_TRIPS = 3
# A tape keeps every array of its trip alive. With more than this, NumPy's own work counts most anyway.
_MOST_BYTES = 1 << 21

_OVERWRITERS: set[Callable[..., Any]] = set()


def can_overwrite(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a primitive that changes a copy of its first operand, or with `overwrite=True` the operand."""
    _OVERWRITERS.add(primitive)
    return primitive


class _Tape:
    """Calls on numbered arrays: first the state, then constants and results as they appear."""

    def __init__(self, state: Sequence[Raw]) -> None:
        self.is_whole = True
        self._arrays: list[Raw] = []
        self._numbers: dict[int, int] = {}
        self._calls: list[tuple[Callable[..., Any], list[int], Mapping[str, Any], list[int]]] = []
        self._nbytes = 0
        # Views tell apart arrays that are one object now, but need not be on a later trip.
        self.state = [raw.view() for raw in state]
        self._number(self.state)

    def _number(self, raws: Sequence[Raw]) -> list[int]:
        for raw in raws:
            if id(raw) not in self._numbers:
                self._numbers[id(raw)] = len(self._arrays)
                self._arrays.append(raw)
        return [self._numbers[id(raw)] for raw in raws]

    def add(
        self, primitive: Callable[..., Any], operands: Sequence[Raw], options: Mapping[str, Any], result: Any
    ) -> Any:
        made = [raw.view() for raw in (result if isinstance(result, tuple) else (result,))]
        self._calls.append((primitive, self._number(operands), options, self._number(made)))
        if primitive not in _OVERWRITERS or self._numbers[id(operands[0])] >= len(self.state):
            self._nbytes += sum(raw.nbytes for raw in made if raw.flags.c_contiguous)
        self.is_whole = self._nbytes <= _MOST_BYTES
        return tuple(made) if isinstance(result, tuple) else made[0]

    def player(self, results: Sequence[Raw]) -> FlatFunction:
        outputs, arrays, calls = self._number(results), self._arrays, self._calls
        uses = Counter([*outputs, *(number for call in calls for number in call[1])])
        for index, (primitive, operands, options, made) in enumerate(calls):
            # An array that only passes through one update is the copy that the recorded trip made.
            is_carried = primitive in _OVERWRITERS and outputs[operands[0] :][:1] == made
            if is_carried and uses[operands[0]] == uses[made[0]] == 1:
                calls[index] = primitive, operands, {**options, "overwrite": True}, made

        def play(*state: Raw) -> list[Raw]:
            arrays[: len(state)] = state
            with np.errstate(all="ignore"):
                for primitive, operands, options, made in calls:
                    result = primitive(*[arrays[number] for number in operands], **options)
                    for number, raw in zip(
                        made, result if isinstance(result, tuple) else (result,), strict=True
                    ):
                        arrays[number] = np.asarray(raw)
            return [arrays[number] for number in outputs]

        return play


_tape: ContextVar[_Tape | None] = ContextVar("tpuapps.tape", default=None)


def recorded(
    primitive: Callable[..., Any], operands: Sequence[Raw], options: Mapping[str, Any], result: Any
) -> Any:
    """`result`, once its call is on the tape, if a trip is being recorded."""
    tape = _tape.get()
    return tape.add(primitive, operands, options, result) if tape and tape.is_whole else result


def spoil_tape() -> None:
    """A trip that holds a loop or a branch may take another course next time, so it cannot be repeated."""
    if tape := _tape.get():
        tape.is_whole = False


def _record(function: FlatFunction, state: Sequence[Raw]) -> tuple[Sequence[Raw], FlatFunction]:
    """The function's results, and the fastest way to call it again."""
    tape = _Tape(state)
    token = _tape.set(tape)
    try:
        results = function(*tape.state)
    finally:
        _tape.reset(token)
    return results, tape.player(results) if tape.is_whole else function


def while_loop(test: Callable[..., Raw], body: FlatFunction, state: Sequence[Raw]) -> Sequence[Raw]:
    spoil_tape()
    for _ in range(_PLAIN_TRIPS):
        if not test(*state):
            return state
        state = body(*state)
    (goes_on,), tests = _record(lambda *now: [test(*now)], state)
    if goes_on:
        state, body = _record(body, state)
        while tests(*state)[0]:
            state = body(*state)
    return state
