"""Tracing a user's function for one kind of call, or finding out why that cannot be done."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.backends import Device
from tpuapps.core import checks, tree
from tpuapps.core.dispatch import Trace, raw_on, to_device, tracing, wrap
from tpuapps.core.errors import TracedValueError, UnsupportedError
from tpuapps.core.numbers import Numbers, ValueNeeded
from tpuapps.runtime.tracing.arguments import Arguments
from tpuapps.runtime.tracing.graphs import Builder, Untraceable
from tpuapps.runtime.tracing.replay import Replay
from tpuapps.runtime.tracing.rolling import rolled
from tpuapps.runtime.tracing.watching import Watch

DRAWS = "it draws random numbers or reads a clock. Use ta.random with a key, or pass the values in."


@dataclass(frozen=True)
class Graph:
    """A traced function. `replay` gives the arrays among the results, the `written` arguments, and a status.

    Each of `results` is ("output", None), ("argument", its position) or ("constant", its value).
    """

    replay: Replay
    numbers: Numbers
    structure: Hashable
    results: list[tuple[str, Any]]
    written: list[int]
    has_checks: bool

    @property
    def key(self) -> Hashable:
        return self.replay.block.key, self.numbers.key


@dataclass(frozen=True)
class Verdict:
    """A graph, or the reason why there is none. It holds for as long as `watch` sees no change."""

    watch: Watch
    graph: Graph | None = None
    reason: str = ""


def verdict_on(
    function: Callable[..., Any], arguments: Arguments, watch: Watch, device: Device, fixed: set[int]
) -> Verdict:
    """Trace `function(*inputs)`. Numbers whose values it turns out to need are added to `fixed`."""
    integers = {position for position, x in arguments.numbers.items() if isinstance(x, int | np.integer)}
    if not watch.names.isdisjoint(("isinstance", "type", "isscalar")):  # no stand-in passes for a number
        fixed.update(arguments.numbers)
    if watch.has_iterator and "next" in watch.names:
        return Verdict(watch, reason="it takes values from an iterator outside it. Pass them in.")
    guesses: set[int] = set()
    while True:
        try:
            graph = _trace(function, arguments, watch, device, fixed | guesses)
            if watch.may_read_fresh_values:
                watch.undo()
                if _trace(function, arguments, watch, device, fixed | guesses).key != graph.key:
                    raise Untraceable(DRAWS)
            graph.replay.block = rolled(graph.replay.block)
        except ValueNeeded as needed:
            (guesses if guesses else fixed).update(needed.positions)
        except Untraceable as obstacle:
            watch.undo()
            return Verdict(watch, reason=str(obstacle))
        except (TypeError, ValueError, ArithmeticError, UnsupportedError) as error:
            # Code that refuses a traced array may take the number itself. A true mistake comes up again.
            known = fixed | guesses
            if untried := integers - known or arguments.numbers.keys() - known:
                guesses |= untried
            elif isinstance(error, TracedValueError | UnsupportedError) or _follows_tracing(error):
                watch.undo()
                return Verdict(watch, reason=str(error if not _follows_tracing(error) else error.__cause__))
            else:
                raise
        else:
            fixed |= guesses
            return Verdict(watch, graph)
        watch.undo()


def _follows_tracing(error: Exception) -> bool:
    """NumPy reports a traced value that is assigned to one of its elements as a ValueError."""
    return isinstance(error, ValueError) and isinstance(error.__cause__, TracedValueError)


def _trace(
    function: Callable[..., Any], arguments: Arguments, watch: Watch, device: Device, fixed: Collection[int]
) -> Graph:
    builder, numbers = Builder(device), Numbers()
    trace, found = Trace(device, builder=builder), {}

    def program(*values: Any) -> list[Any]:
        leaves = list(arguments.leaves)
        for (position, given), value in zip(arguments.arrays.items(), values, strict=True):
            leaves[position] = wrap(value, device, getattr(given, "weak", False))
            leaves[position].is_scalar = getattr(given, "is_scalar", False)
        for position in arguments.numbers.keys() - fixed:
            leaves[position] = numbers.argument(position, leaves[position])
        inputs = tree.unflatten(arguments.structure, leaves)
        with checks.checking() as status:
            returned, found["structure"] = tree.flatten(function(*inputs))
        _require_no_lost_effect(arguments, leaves, inputs, watch)
        views = {position: leaves[position].view for position in arguments.arrays}
        written = [position for position, view in views.items() if view and view.storage.version]
        results = [
            _result(leaf, {id(leaves[position]): position for position in written}) for leaf in returned
        ]
        found.update(results=results, written=written, has_checks=bool(status))
        outputs = [leaf for leaf, (kind, _) in zip(returned, results, strict=True) if kind == "output"]
        outputs += [*(leaves[position] for position in written), *status]
        return [raw_on(to_device(leaf, device), device) for leaf in outputs]

    with tracing(trace):
        block = builder.block(program, list(arguments.arrays.values()))
    return Graph(Replay(block), numbers, **found)


def _result(leaf: Any, written: dict[int, int]) -> tuple[str, Any]:
    if id(leaf) in written:
        return "argument", written[id(leaf)]
    if isinstance(leaf, str | bytes | np.dtype | type) or (
        type(leaf) is int and not -(2**63) <= leaf < 2**64
    ):
        return "constant", leaf
    if isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__"):
        return "output", None
    raise Untraceable(
        f"it returns a {type(leaf).__name__}. Return arrays, or tuples, lists and dicts of them."
    )


def _require_no_lost_effect(arguments: Arguments, leaves: list[Any], inputs: Any, watch: Watch) -> None:
    """A program changes nothing but the elements of its arguments."""
    if watch.has_drawn():
        raise Untraceable(DRAWS)
    now, structure = tree.flatten(inputs)
    if structure != arguments.structure or any(a is not b for a, b in zip(now, leaves, strict=True)):
        raise Untraceable("it changes a list or a dict among its arguments. Return the new values.")
    if any(leaves[position].shape != x.shape for position, x in arguments.arrays.items()):
        raise Untraceable("it sets the shape of an argument. Use reshape.")
    changes = watch.changes()
    if changes and any(getattr(x, "traced", False) for x in Watch(changes).arrays):
        raise Untraceable("it stores an array outside itself. Return it instead.")
