"""Tracing a user's function for one kind of call, or finding out why that cannot be done."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpuapps.backends import Device
from tpuapps.core import Array, checks, tree, views
from tpuapps.core.dispatch import Trace, raw_on, to_device, tracing, wrap
from tpuapps.core.errors import ForeignValueError, TracedValueError, UnsupportedError
from tpuapps.core.numbers import Number, Numbers, ValueNeeded
from tpuapps.runtime.tracing.arguments import Arguments
from tpuapps.runtime.tracing.graphs import Builder, Untraceable
from tpuapps.runtime.tracing.on_host import is_bound_by_copies
from tpuapps.runtime.tracing.replay import Replay
from tpuapps.runtime.tracing.rolling import rolled
from tpuapps.runtime.tracing.watching import Watch

DRAWS = "it draws random numbers or reads a clock. Use ta.random with a key, or pass the values in."


class Opaque:
    """A result that is made while tracing, and is the same object for every call."""

    def __repr__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Graph:
    """A traced function. `replay` gives the arrays among the results, the `written` arguments, and a status.

    Each of `results` is ("output", whether it is a scalar), ("constant", its value), ("number", its place),
    or a view: "argument" or "result", with the position of its base among those and the steps from there.
    """

    replay: Replay
    numbers: Numbers
    structure: Hashable
    results: list[tuple[str, Any]]
    written: list[int]
    has_checks: bool
    is_bound_by_copies: bool

    @property
    def key(self) -> Hashable:
        return self.replay.block.key, self.numbers.key

    @property
    def constants(self) -> str:
        return repr([x for kind, x in self.results if kind == "constant"])


@dataclass
class Verdict:
    """A graph, or the reason why there is none. It holds for as long as `watch` sees no change.

    If the function `acts` on what is watched, it must run again for every call, traced or on NumPy.
    """

    watch: Watch
    graph: Graph | None = None
    reason: str = ""
    acts: bool = False
    key: Hashable = None  # of the graph before rolling, if the function acts
    program: tuple[Any, ...] | None = None  # its key in the cache, if a call needs nothing but to run that

    def sharing_program_with(self, earlier: Verdict | None) -> Verdict:
        if self.graph and earlier and earlier.graph and self.acts and self.key == earlier.key:
            self.graph = replace(self.graph, replay=earlier.graph.replay)
        return self


def verdict_on(
    function: Callable[..., Any], arguments: Arguments, watch: Watch, device: Device, fixed: set[int]
) -> Verdict:
    """Trace `function(*inputs)`. Numbers whose values it turns out to need are added to `fixed`."""
    integers = {position for position, x in arguments.numbers.items() if isinstance(x, int | np.integer)}
    if not watch.names.isdisjoint(("isinstance", "type", "isscalar")):  # no stand-in passes for a number
        fixed.update(arguments.numbers)
    if kind := arguments.special_kind:
        return Verdict(watch, reason=f"a {kind.__name__} has arithmetic of its own. Pass plain arrays.")
    if watch.has_iterator:
        return Verdict(watch, reason="it takes values from an iterator outside it. Pass them in.")
    guesses: set[int] = set()
    while True:
        try:
            graph = _trace(function, arguments, watch, device, fixed | guesses)
            if watch.may_read_fresh_values:
                watch.undo()
                again = _trace(function, arguments, watch, device, fixed | guesses)
                if (again.key, again.constants) != (graph.key, graph.constants):
                    raise Untraceable(DRAWS)
            acts = not watch.is_current()
            verdict = Verdict(watch, graph, acts=acts, key=acts and graph.key)
            graph.replay.block = rolled(graph.replay.block)
        except ValueNeeded as needed:
            (guesses if guesses else fixed).update(needed.positions)
        except ForeignValueError:
            watch.undo()
            raise
        except Untraceable as obstacle:
            watch.undo()
            return Verdict(watch, reason=str(obstacle))
        except AttributeError as error:
            if not (isinstance(error.obj, Array) and hasattr(np.ndarray, error.name or "")):
                raise
            watch.undo()
            return Verdict(watch, reason=f"it uses .{error.name}, which only NumPy's own arrays have.")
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
            return verdict
        watch.undo()


def _follows_tracing(error: Exception) -> bool:
    """NumPy reports a traced value that is assigned to one of its elements as a ValueError."""
    return isinstance(error, ValueError) and isinstance(error.__cause__, TracedValueError)


def _trace(
    function: Callable[..., Any], arguments: Arguments, watch: Watch, device: Device, fixed: Collection[int]
) -> Graph:
    builder, numbers = Builder(device), Numbers()
    found: dict[str, Any] = {}

    def program(*values: Any) -> list[Any]:
        leaves = list(arguments.leaves)
        for (position, given), value in zip(arguments.arrays.items(), values, strict=True):
            leaves[position] = wrap(value, device, getattr(given, "weak", False))
            leaves[position].is_scalar = getattr(given, "is_scalar", False)
            views.view_of(leaves[position]).storage.strides = views.strides_of(given)
        for position in arguments.numbers.keys() - fixed:
            leaves[position] = numbers.argument(position, leaves[position])
        inputs = tree.unflatten(arguments.structure, leaves)
        with checks.checking() as status:
            returned, found["structure"] = tree.flatten(function(*inputs), as_is=True)
        if builder.refusal and watch.has_handler:  # it went on after an error that NumPy would not raise
            raise Untraceable(builder.refusal)
        _require_no_lost_effect(arguments, leaves, inputs, watch)
        storages = {position: leaves[position].viewing.storage for position in arguments.arrays}
        written = [position for position, storage in storages.items() if storage.version]
        results = _results(returned, storages)
        found.update(results=results, written=written, has_checks=bool(status))
        outputs = [leaf for leaf, (kind, _) in zip(returned, results, strict=True) if kind == "output"]
        outputs += [*(leaves[position] for position in written), *status]
        return [raw_on(to_device(leaf, device), device) for leaf in outputs]

    with tracing(Trace(device, builder=builder)):
        block = builder.block(program, list(arguments.arrays.values()))
    if block.free_values():
        raise Untraceable("it uses an array that another compiled function stored. Return that from there.")
    # NumPy's einsum does not call BLAS unless it is asked to.
    is_bound = "einsum" not in watch.names and is_bound_by_copies(block)
    return Graph(Replay(block), numbers, is_bound_by_copies=is_bound, **found)


def _results(returned: list[Any], arguments: dict[int, views.Storage]) -> list[tuple[str, Any]]:
    """A view of an argument, or of an array that is returned too, stays a view for the caller."""
    bases = {storage: ("argument", position) for position, storage in arguments.items()}
    seen = {n: views.view_of(x) for n, x in enumerate(returned) if isinstance(x, Array) and not x.is_scalar}
    for position, view in seen.items():
        if not view.steps:
            bases.setdefault(view.storage, ("result", position))
    results = list(map(_result, returned))
    for position, view in seen.items():
        kind, base = bases.get(view.storage, ("result", position))
        if (kind, base) != ("result", position) and all(map(_is_fixed, view.steps)):
            results[position] = kind, (base, view.steps)
    return results


def _is_fixed(step: views.Step) -> bool:
    """Whether a view is at the same place in every call. It is once the numbers in its key are built in."""
    entries = step.key if isinstance(step.key, tuple) else (step.key,)
    if any(isinstance(entry, Array) and entry.traced and not isinstance(entry, Number) for entry in entries):
        return False
    for entry in entries:
        if isinstance(entry, Number):
            entry.require_concrete()
    return True


def _result(leaf: Any) -> tuple[str, Any]:
    if isinstance(leaf, Number):
        return "number", leaf.place
    if isinstance(
        leaf, str | bytes | np.dtype | type | int | float | complex | np.number | np.bool_ | Opaque
    ):
        return "constant", leaf
    if not isinstance(leaf, dict) and hasattr(leaf, "__array__"):
        return "output", getattr(leaf, "is_scalar", False)
    raise Untraceable(
        f"it returns a {type(leaf).__name__}. Return arrays, or tuples, lists and dicts of them."
    )


def _require_no_lost_effect(arguments: Arguments, leaves: list[Any], inputs: Any, watch: Watch) -> None:
    """A program changes nothing but the elements of its arguments."""
    if watch.has_drawn():
        raise Untraceable(DRAWS)
    now, structure = tree.flatten(inputs, as_is=True)
    if structure != arguments.structure or any(a is not b for a, b in zip(now, leaves, strict=True)):
        raise Untraceable("it changes a list or a dict among its arguments. Return the new values.")
    if any(leaves[position].shape != x.shape for position, x in arguments.arrays.items()):
        raise Untraceable("it sets the shape of an argument. Use reshape.")
    changes = watch.changes()
    if watch.stale_caches() or (changes and any(getattr(x, "traced", False) for x in Watch(changes).arrays)):
        raise Untraceable("it stores an array outside itself. Return it instead.")
