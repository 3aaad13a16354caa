"""Terms as a flat program, which is the key to its own compiled code, and loops of terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.terms import Term

# A step's operand is the number of an earlier step, ~n for the nth input, or a number with its text.
Step = tuple[Callable[..., Any], tuple[Any, ...], tuple[Any, ...]]


class Program:
    """Equal programs compute the same function of their inputs."""

    __slots__ = ("_hash", "results", "steps")

    def __init__(self, steps: tuple[Step, ...], results: tuple[int, ...]) -> None:
        self.steps, self.results = steps, results
        self._hash = hash((steps, results))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.steps, self.results) == (other.steps, other.results)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        values: list[Any] = [*[None] * len(self.steps), *reversed(inputs)]
        for place, (function, operands, options) in enumerate(self.steps):
            values[place] = function(*[values[x] if type(x) is int else x[0] for x in operands], *options)
        return [values[place] for place in self.results]


Flat = tuple[Program, list[Term], list[Term]]


def flatten(
    results: Sequence[Term], depth: int = 0, inputs: Sequence[Term] = (), *, keeps: bool = False
) -> Flat:
    """The program at some depth of loops, with its inputs and its results.

    The inputs are those given, then any other values and terms from outside the loop. With `keeps`, the
    results also include whatever may still be wanted of the functions that give several arrays.
    """
    results, inputs = list(results), list(inputs)
    places = {term: ~number for number, term in enumerate(inputs)}
    steps: list[Step] = []
    waiting = results[::-1]
    while waiting:
        term = waiting[-1]
        if term in places:
            waiting.pop()
        elif term.function is None or 0 <= term.depth < depth:
            places[waiting.pop()] = ~len(inputs)
            inputs.append(term)
        elif missing := [x for x in term.operands if type(x) is Term and x not in places]:
            waiting += missing
        else:
            places[waiting.pop()] = len(steps)
            operands = tuple([places[x] if type(x) is Term else (x, repr(x)) for x in term.operands])
            steps.append((term.function, operands, term.options))
            if keeps and term.dtype is None:
                items = [
                    item for item in (one() for one in term.value) if item is not None and item not in results
                ]
                results += items
                waiting[:0] = items
    return _interned(Program(tuple(steps), tuple([places[term] for term in results]))), inputs, results


@functools.lru_cache(maxsize=1024)
def _interned(program: Program) -> Program:
    """The first of its equals, which caches then recognise without comparing its steps."""
    return program


def run(numbers: Array, *arrays: Array, program: Program, dtypes: tuple[np.dtype | None, ...]) -> list[Array]:
    """The kernel of every query. An input with a dtype is the next of `numbers`, any other of `arrays`."""
    next_number, next_array = iter(range(len(dtypes))), iter(arrays)
    return program([next(next_array) if x is None else numbers[next(next_number)].astype(x) for x in dtypes])


def variable(dtype: np.dtype, depth: int) -> Term:
    """What a loop gives its body."""
    term = Term(None, (), dtype)
    term.depth = depth
    return term


@dataclass(frozen=True, eq=False)
class Loop:
    """`trip` counts up to `trips`, which only the device may know. The loop draws on an array of `rows`."""

    trip: Term
    trips: Term | int
    rows: int


class Fold:
    """A loop whose body `step` makes each state from the one before."""

    def __init__(
        self, loop: Loop, initial: Sequence[Term], step: Callable[[list[Term]], Sequence[Term]]
    ) -> None:
        self._initial = initial
        state = [variable(term.dtype, loop.trip.depth) for term in initial]
        self._body, inputs, _ = flatten(step(state), loop.trip.depth, [loop.trip, *state])
        self.reads = inputs[1 + len(state) :]

    def over(self, first: int, stop: Term | int, most: Term | None) -> list[Term]:
        """The state after these trips. They end early once the state's first array is more than `most`."""
        start, stop = terms.parameter(first), terms.parameter(stop) if isinstance(stop, int) else stop
        operands = start, stop, start if most is None else most, *self._initial, *self.reads
        dtypes = [term.dtype for term in self._initial]
        return terms.several(_fold, operands, dtypes, self._body, most is not None)


def _fold(first: Array, stop: Array, most: Array, *rest: Any) -> list[Array]:
    *arrays, body, has_most = rest
    initial, reads = arrays[: len(body.results)], arrays[len(body.results) :]

    def goes_on(state: list[Array]) -> Array:
        return (state[0] < stop) & (state[1] <= most) if has_most else state[0] < stop

    return core.while_loop(goes_on, lambda state: [state[0] + 1, *body([*state, *reads])], [first, *initial])[
        1:
    ]
