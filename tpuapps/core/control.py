"""Loops and branches that compile. Arguments are in jax.lax's order."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tpuapps import backends
from tpuapps.backends import Backend, Device
from tpuapps.core import activity, checks, tree
from tpuapps.core.array import Array
from tpuapps.core.dispatch import (
    Trace,
    current_trace,
    device_for,
    is_differentiating,
    raw_on,
    to_device,
    tracing,
    wrap,
)
from tpuapps.core.numbers import Number
from tpuapps.core.primitives.conversion import asarray, astype, is_weak, result_type, with_weakness, zeros
from tpuapps.core.primitives.indexing import dynamic_slice_axis, dynamic_update_axis
from tpuapps.core.primitives.shapes import reshape, split_axis
from tpuapps.core.tapes import accepting_foreign


class _Retype(BaseException):
    """A state that began as a Python number turned out to have another dtype, so the loop starts again."""

    def __init__(self, position: int, dtype: np.dtype) -> None:
        self.position = position
        self.dtype = dtype


def _placed(value: Any, device: Device) -> Array:
    if isinstance(value, np.ndarray) and current_trace() is None:
        value = value.copy()  # a state that passes unchanged would share the caller's memory
    return with_weakness(to_device(value, device), is_weak(value))


def _run(device: Device, staged: Callable[[Backend], Sequence[Any]]) -> Sequence[Any]:
    """Run a loop or a branch in a scope of its own, so that a body cannot assign to the arrays around it."""
    backend, outer = backends.load(device.backend), current_trace()
    with tracing(dataclasses.replace(outer or Trace(device, is_checked=True), status=None)):
        if outer:
            return staged(outer.builder or backend)
        start = functools.partial(backend.run_now, lambda: staged(backend), device)
        return activity.launch(start, device, compiles=device.backend != "numpy")


def _with_status(function: Callable[..., Any], status: checks.Status, *arguments: Any) -> tuple[Any, Any]:
    """The status after `function` has run in the present scope, and its result."""
    trace: Any = current_trace()
    trace.status = status
    result = function(*arguments)
    return trace.status, result


def _carrying_status(run: Callable[[checks.Status], tuple[checks.Status, Any]]) -> Any:
    """Run a loop or a branch that holds checks. Its failure goes to the program around it, or is raised."""
    outer = current_trace()
    if outer and outer.status is None:
        raise checks.FirstCheck
    status, result = run(outer.status if outer else checks.PASSED)
    if outer:
        outer.status = status
    else:
        checks.raise_failure(status)
    return result


def _as_predicate(value: Any, caller: str) -> Array:
    predicate = asarray(value)
    if predicate.size != 1:
        raise TypeError(f"{caller} needs one truth value, but got an array of shape {predicate.shape}.")
    return reshape(astype(predicate, bool), ())


def _describe(leaves: Sequence[Array]) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves) or "nothing"


def _conform(result: Any, state: Sequence[Array], structure: Hashable, device: Device) -> list[Any]:
    """The raw arrays of a loop body's result, which must look like the state that it was given."""
    leaves, result_structure = tree.flatten(result)
    leaves = [_placed(leaf, device) for leaf in leaves]
    if result_structure == structure:
        for position, (old, new) in enumerate(zip(state, leaves, strict=True)):
            if new.dtype != old.dtype and (new.weak or old.weak):
                common = result_type(old, new)
                if common != old.dtype and old.weak:
                    raise _Retype(position, common)
                leaves[position] = astype(new, common)
        if all(
            (old.shape, old.dtype) == (new.shape, new.dtype) for old, new in zip(state, leaves, strict=True)
        ):
            return [raw_on(leaf, device) for leaf in leaves]
    raise TypeError(
        "A loop's body must return a state with the nesting, shapes and dtypes of the one it gets. "
        f"It got {_describe(state)} and returned {_describe(leaves)}."
    )


@accepting_foreign
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """Replace the state by `body_fun(state)` for as long as `cond_fun(state)` holds.

    The state is an array or nested tuples, lists and dicts of arrays; its shapes and dtypes cannot change.

    >>> import tpuapps as ta
    >>> int(ta.while_loop(lambda n: n < 100, lambda n: n * 2, 1))
    128
    """
    with contextlib.suppress(checks.FirstCheck):
        return _while_loop(cond_fun, body_fun, init_val)

    def trip(loop: tuple[Any, tuple[Any, Any]]) -> tuple[Any, tuple[Any, Any]]:
        """The test is made in the body, since only that can hand a status on."""
        status, (_, state) = loop
        status, state = _with_status(body_fun, status, state)
        status, goes_on = _with_status(test, status, state)
        return status, (goes_on, state)

    def test(state: Any) -> Array:
        return _as_predicate(cond_fun(state), "while_loop's cond_fun")

    device = device_for(*tree.flatten(init_val)[0])
    first = tree.map_leaves(lambda leaf: _placed(leaf, device), init_val)
    start = test(tree.map_leaves(asarray, first)), first
    return _carrying_status(
        lambda status: _while_loop(lambda loop: loop[1][0] & (loop[0][0] == 0), trip, (status, start), device)
    )[1]


def _while_loop(
    cond_fun: Callable[[Any], Any],
    body_fun: Callable[[Any], Any],
    init_val: Any,
    device: Device | None = None,
) -> Any:
    device = device or device_for(*tree.flatten(init_val)[0])

    def stage(backend: Any, as_state: Any, body: Any, state: list[Any]) -> Sequence[Any]:
        def test(*raws: Any) -> Any:
            return raw_on(_as_predicate(cond_fun(as_state(raws)), "while_loop's cond_fun"), device)

        return backend.while_loop(test, body, state, device)

    return _loop(stage, lambda state: (body_fun(state), []), init_val, device)[0]


def _loop(
    stage: Callable[..., Sequence[Any]],
    body_fun: Callable[..., tuple[Any, list[Array]]],
    init_val: Any,
    device: Device,
) -> tuple[Any, list[Array]]:
    """The last state of the loop that `stage` makes, and any further results.

    `body_fun(state, *rows)` gives the next state, and a row of each further result.
    """
    leaves, structure = tree.flatten(init_val)
    state = [_placed(leaf, device) for leaf in leaves]
    stays_weak, count = [True] * len(state), len(state)

    def as_state(raws: Sequence[Any]) -> Any:
        return tree.unflatten(
            structure, (wrap(raw, device, old.weak) for raw, old in zip(raws, state, strict=True))
        )

    def body(*raws: Any) -> Sequence[Any]:
        result, rows = body_fun(as_state(raws[:count]), *(wrap(raw, device) for raw in raws[count:]))
        stays_weak[:] = map(is_weak, tree.flatten(result)[0])
        return _conform(result, state, structure, device) + [raw_on(row, device) for row in rows]

    while True:
        try:
            raws = _run(device, lambda backend: stage(backend, as_state, body, [x.raw for x in state]))
            # A Python number that has met an array must not lose precision to the next one.
            finals = zip(raws[:count], state, stays_weak, strict=True)
            last = (wrap(raw, device, old.weak and weak) for raw, old, weak in finals)
            return tree.unflatten(structure, last), [wrap(raw, device) for raw in raws[count:]]
        except _Retype as retype:
            state[retype.position] = astype(state[retype.position], retype.dtype)


def _reversible_scan(
    f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, count: int, reverse: bool, device: Device
) -> tuple[Any, Any]:
    """A scan that stays one in the graph, so that a gradient can go back through its trips."""
    stacks, structure = tree.flatten(xs)
    structures: list[Hashable] = []

    def stage(builder: Any, _: Any, body: Any, state: list[Any]) -> Sequence[Any]:
        return builder.scan(body, state, [x.raw for x in stacks], count, reverse)

    def trip(carry: Any, *rows: Array) -> tuple[Any, list[Array]]:
        carry, y = f(carry, tree.unflatten(structure, rows))
        outputs, nesting = tree.flatten(y)
        structures.append(nesting)
        return carry, [to_device(x, device) for x in outputs]

    def checked_trip(loop: tuple[Any, Any], *rows: Array) -> tuple[Any, list[Array]]:
        status, (carry, outputs) = _with_status(trip, *loop, *rows)
        return (status, carry), outputs

    def checked(status: checks.Status) -> tuple[checks.Status, Any]:
        (status, carry), ys = _loop(stage, checked_trip, (status, init), device)
        return status, (carry, ys)

    try:
        carry, ys = _loop(stage, trip, init, device)
    except checks.FirstCheck:
        carry, ys = _carrying_status(checked)
    return carry, tree.unflatten(structures[-1], ys)


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Array, Any], Any], init_val: Any) -> Any:
    """Replace the state by `body_fun(i, state)` for each `i` in [lower, upper).

    The bounds may be traced, unless a gradient must pass through the loop.
    """
    device = device_for(lower, upper, *tree.flatten(init_val)[0])
    first, stop = (
        astype(bound, np.int32) if isinstance(bound, Array) else np.int32(bound) for bound in (lower, upper)
    )

    def step(loop: tuple[Array, Any]) -> tuple[Array, Any]:
        index, state = loop
        return index + 1, body_fun(with_weakness(index, True), state)

    start = to_device(first, device), init_val
    if is_differentiating() and not any(
        type(x) is not Number and getattr(x, "traced", 0) for x in (lower, upper)
    ):
        count = max(operator.index(upper) - operator.index(lower), 0)
        return scan(lambda loop, _: (step(loop), None), start, length=count)[0][1]
    return while_loop(lambda loop: loop[0] < stop, step, start)[1]


def in_one_kernel(function: Callable[[], Any]) -> Any:
    """`function()`, which a CPU should run as one piece of code on one thread. It changes no result.

    XLA otherwise hands each fused step of a loop to its threads, which costs more than a step of a few
    thousand elements. `function` may hold no check, product, scatter, sort, FFT or call of LAPACK.
    """
    trace, structures = current_trace(), []
    if trace is None or trace.builder or trace.device.kind != "cpu" or trace.device.count > 1:
        return function()

    def staged() -> Sequence[Any]:
        leaves, structure = tree.flatten(function())
        structures.append(structure)
        return [raw_on(leaf, trace.device) for leaf in leaves]

    raws = backends.load(trace.device.backend).in_one_kernel(staged)
    return tree.unflatten(structures[0], (wrap(raw, trace.device) for raw in raws))


@accepting_foreign
def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if `pred`, else `false_fun(*operands)`. Their shapes and dtypes must match.

    >>> import tpuapps as ta
    >>> float(ta.cond(True, lambda x: x + 1, lambda x: x - 1, 2.0))
    3.0
    """
    with contextlib.suppress(checks.FirstCheck):
        return _cond(pred, true_fun, false_fun, *operands)
    return _carrying_status(
        lambda status: _cond(
            pred, *(functools.partial(_with_status, f, status) for f in (true_fun, false_fun)), *operands
        )
    )


def _cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    device = device_for(pred, *tree.flatten(operands)[0])
    predicate = _as_predicate(to_device(pred, device), "cond")
    arguments = tree.map_leaves(lambda leaf: _placed(leaf, device), operands)
    seen: list[tuple[Hashable, str]] = []

    def branch(function: Callable[..., Any]) -> Callable[[], Sequence[Any]]:
        def run() -> Sequence[Any]:
            leaves, structure = tree.flatten(function(*tree.map_leaves(asarray, arguments)))
            leaves = [to_device(leaf, device) for leaf in leaves]
            seen.append((structure, _describe(leaves)))
            if seen[0] != seen[-1]:
                raise TypeError(
                    "cond's branches must return the same nesting, shapes and dtypes, "
                    f"but one gives {seen[0][1]} and the other {seen[-1][1]}."
                )
            return [raw_on(leaf, device) for leaf in leaves]

        return run

    branches = branch(true_fun), branch(false_fun)
    raws = _run(device, lambda backend: backend.cond(predicate.raw, *branches, device))
    return tree.unflatten(seen[0][0], (wrap(raw, device) for raw in raws))


def _settled(f: Callable[[Any, Any], tuple[Any, Any]], init: Any, x: Any, device: Device) -> tuple[Any, Any]:
    """`init` in the dtypes that a scan's carry ends up with, and an output of a step from there.

    These steps outside the loop only tell shapes and dtypes. The compiler drops them as unused.
    """
    state, structure = tree.flatten(init)
    while True:
        carry, output = f(tree.unflatten(structure, map(asarray, state)), tree.map_leaves(asarray, x))
        try:
            _conform(carry, state, structure, device)
            return tree.unflatten(structure, state), output
        except _Retype as retype:
            state[retype.position] = astype(state[retype.position], retype.dtype)


@accepting_foreign
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`; give the last carry and all `y`, stacked.

    >>> import numpy as np, tpuapps as ta
    >>> total, running = ta.scan(lambda carry, x: (carry + x, carry + x), 0, np.array([1, 2, 3]))
    >>> np.asarray(running)
    array([1, 3, 6])
    """
    device = device_for(*tree.flatten((init, xs))[0])
    init, xs = tree.map_leaves(lambda leaf: _placed(leaf, device), (init, xs))
    lengths = {len(leaf) for leaf in tree.flatten(xs)[0]} | ({length} if length is not None else set())
    if len(lengths) != 1:
        raise ValueError(
            f"scan needs one length, from `length` or the first axis of `xs`; got {sorted(lengths)}."
        )
    count = lengths.pop()
    if count and is_differentiating():
        return _reversible_scan(f, init, xs, operator.index(count), reverse, device)

    def row(x: Array, index: Any) -> Array:
        if count == 0:
            return zeros(x.shape[1:], x.dtype)
        return reshape(dynamic_slice_axis(x, index, 1), x.shape[1:])

    init, sample = _settled(
        f, init, tree.map_leaves(lambda x: row(x, count - 1 if reverse else 0), xs), device
    )
    samples, structure = tree.flatten(tree.map_leaves(lambda leaf: to_device(leaf, device), sample))
    stacks = [zeros((count, *y.shape), y.dtype) for y in samples]

    def step(counter: Array, state: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
        index = count - 1 - counter if reverse else counter
        carry, y = f(state[0], tree.map_leaves(lambda x: row(x, index), xs))
        outputs = zip(state[1], map(asarray, tree.flatten(y)[0]), strict=True)
        return carry, [dynamic_update_axis(ys, y[None], index) for ys, y in outputs]

    carry, stacks = (
        fori_loop(0, count, step, (init, stacks)) if count else (tree.map_leaves(asarray, init), stacks)
    )
    return carry, tree.unflatten(structure, stacks)


def map_row_blocks(function: Callable[..., Any], size: int, *arrays: Array) -> Any:
    """`function(*arrays)`, which must treat rows independently, as a loop over blocks of `size` rows.

    The last block is filled up with zeros, whose results are dropped.
    """
    _, results = scan(
        lambda _, blocks: (None, function(*blocks)), None, [split_axis(x, size, 0) for x in arrays]
    )
    return tree.map_leaves(lambda x: reshape(x, (len(x) * size, *x.shape[2:]))[: len(arrays[0])], results)


def block_until_ready(x: Any) -> Any:
    """Wait until every Array in `x` has been computed, and return `x`.

    >>> import tpuapps as ta, tpuapps.numpy as tnp
    >>> ta.block_until_ready(tnp.ones(3) * 2).shape
    (3,)
    """
    activity.wait_for([leaf for leaf in tree.flatten(x)[0] if isinstance(leaf, Array) and not leaf.traced])
    return x
