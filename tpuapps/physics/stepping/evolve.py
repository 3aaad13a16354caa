"""``evolve`` and ``trajectory``: repeating weights or a rule on a grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.checks import as_grid, broadcasts_to, is_traced, solver_dtype, whole_number
from tpuapps.physics.grid.correlation import check_precision
from tpuapps.physics.grid.edges import Edge, parse_mode
from tpuapps.physics.stepping.blocking import Blocked
from tpuapps.physics.stepping.checkpoints import run_to_last_checkpoint
from tpuapps.physics.stepping.evolution import Evolution, continued, encode
from tpuapps.physics.stepping.linear import Affine
from tpuapps.physics.stepping.modes import Spectral
from tpuapps.physics.stepping.products import Conv, Matmul
from tpuapps.physics.stepping.shifts import Host, Shift
from tpuapps.physics.stepping.stepper import Solution
from tpuapps.runtime import Operation, as_source, explainable, like_inputs
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.tiling.sinks import open_sinks


def stepping_operation(name: str, example: Callable[[], Evolution]) -> Operation[Evolution, Solution]:
    """An operation that has every tensor program for repeating a rule."""
    operation: Operation[Evolution, Solution] = Operation(name, example=example)
    for strategy in (Shift, Blocked, Conv, Matmul, Spectral):
        operation.register(strategy)
    return operation


def advance(
    operation: Operation[Evolution, Solution],
    problem: Evolution,
    strategy: str,
    out: Any = None,
    checkpoint: Any = None,
    checkpoint_every: int | None = None,
) -> tuple[Any, ...]:
    """The fields after the problem's steps: in the entries of ``out``, or where the caller had them."""
    arrays = (*problem.fields, *problem.coefficients)
    layouts = [(problem.shape, problem.dtype)] * len(problem.fields)
    with open_sinks(operation.name, out, layouts, inputs=arrays) as sinks:
        if problem.points:
            rest = run_to_last_checkpoint(operation, problem, strategy, checkpoint, checkpoint_every)
            fields = operation.run(dataclasses.replace(rest, out=sinks), strategy).fields
        else:
            fields = tuple(np.zeros(*layout) for layout in layouts)
    if sinks is not None:
        return tuple(
            given if isinstance(given, np.ndarray) else sink for given, sink in zip(out, sinks, strict=True)
        )
    results = [like_inputs(field, *arrays) for field in fields]
    # After no steps, or a rule that copies, a result may be the caller's own array or another result.
    taken = [array for array in arrays if isinstance(array, np.ndarray)]
    for index, result in enumerate(results):
        if isinstance(result, np.ndarray):
            is_shared = any(np.may_share_memory(result, other) for other in taken)
            results[index] = np.require(result.copy() if is_shared else result, None, ["C", "W"])
            taken.append(results[index])
    return tuple(results)


def _example() -> Evolution:
    field = np.random.default_rng(0).random((12, 10), np.float32)
    weights = [[0, 0.2, 0], [0.1, 0.4, 0.1], [0, 0.2, 0]]
    return _encode("physics.evolve", field, weights, 5, "reflect", 0.0, (), None, "shift")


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

    ``checkpoint`` is a path where the fields are kept every ``checkpoint_every`` steps (a tenth of the run
    by default). The same call then goes on from there.

    >>> evolve([0, 0, 16, 0, 0], [0.25, 0.5, 0.25], steps=2, mode="wrap")
    array([1., 4., 6., 4., 1.])
    """
    require_aligned("physics.evolve", u=u, out=out)
    problem = _encode("physics.evolve", u, weights, steps, mode, cval, args, precision, strategy)
    if _is_coupled(u, weights):
        return advance(EVOLVE, problem, strategy, out, checkpoint, checkpoint_every)
    return advance(EVOLVE, problem, strategy, None if out is None else (out,), checkpoint, checkpoint_every)[
        0
    ]


def trajectory(
    u: Any,
    weights: Any,
    steps: int = 1000,
    every: int = 1,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    *,
    args: Sequence[Any] = (),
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
    problem = _encode("physics.trajectory", u, weights, steps, mode, cval, args, precision, strategy)
    is_coupled = _is_coupled(u, weights)

    def frames() -> Iterator[tuple[int, Any]]:
        fields = problem.fields
        for start in range(0, problem.steps, every):
            count = min(every, problem.steps - start)
            fields = advance(EVOLVE, continued(problem, fields, count), strategy)
            # The caller may write to what it gets.
            copies = tuple(field.copy() if isinstance(field, np.ndarray) else field for field in fields)
            yield start + count, copies if is_coupled else copies[0]

    return frames()


def _is_coupled(u: Any, weights: Any) -> bool:
    return callable(weights) and isinstance(u, tuple) and not any(map(np.isscalar, u))


def _encode(
    operation: str,
    u: Any,
    weights: Any,
    steps: int,
    mode: str | Sequence[str],
    cval: float,
    args: Sequence[Any],
    precision: str | None,
    strategy: str,
) -> Evolution:
    require_aligned(operation, u=u, weights=weights, args=args)
    is_coupled = _is_coupled(u, weights)
    fields = [as_grid(field, "u", operation, complex_allowed=True) for field in (u if is_coupled else [u])]
    if len({tuple(field.shape) for field in fields}) != 1:
        shapes = ", ".join(str(field.shape) for field in fields) or "no field"
        raise ValueError(f"{operation}: coupled fields must have one shape, but got {shapes}.")
    shape = tuple(fields[0].shape)
    dtype = np.result_type(*(solver_dtype(field.dtype) for field in fields))
    check_precision(precision, operation)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{operation}: args must be a tuple. For one value, write args=(k,).")
    arguments = [_as_argument(value, shape, operation) for value in args]
    function, form = weights, None
    if not callable(weights):
        if args:
            raise TypeError(f"{operation}: args are for a stencil function, but weights were given.")
        function, form, dtype = _weighted_sum(weights, len(shape), dtype, operation)
    edges = parse_mode(mode, cval, len(shape), operation)
    if np.iscomplexobj(cval) and dtype.kind != "c":
        raise ValueError(f"{operation}: cval={cval} is complex, but the field is real.")
    # `cval` is a value of the field, so coefficients continue as they end.
    nearest = (Edge("nearest"), Edge("nearest"))
    coefficient_edges = tuple(nearest if pair[0].mode == "constant" else pair for pair in edges)
    return encode(
        fields,
        function,
        arguments,
        edges,
        coefficient_edges,
        dtype=dtype,
        steps=whole_number(steps, "steps", operation),
        strategy=strategy,
        exact_form=form,
        precision=precision,
    )


def _as_argument(value: Any, shape: tuple[int, ...], operation: str) -> Any:
    if not hasattr(value, "shape"):
        return value
    array = as_source(value)
    if not array.shape:
        # As a Python number, it does not widen a float32 field.
        return array if is_traced(array) else array.item()
    if not broadcasts_to(array, shape):
        raise ValueError(
            f"{operation}: an array in args has shape {array.shape}, but the grid has shape {shape}. "
            "Give it the grid's axes, each of the grid's length or of length 1."
        )
    return array


def _weighted_sum(
    weights: Any, ndim: int, dtype: np.dtype, operation: str
) -> tuple[Callable[..., Any], Affine | None, np.dtype]:
    """The rule that ``ndimage.correlate`` applies, its exact weights, and the dtype of its result."""
    weights = np.asarray(as_grid(weights, "weights", operation, complex_allowed=True))
    if weights.ndim != ndim or weights.size == 0:
        raise ValueError(
            f"{operation}: weights of shape {weights.shape} do not suit a grid of {ndim} dimensions. "
            "Give them as many axes as the grid has."
        )
    is_complex = weights.dtype.kind == "c"
    weights = weights.conj() if is_complex else weights.astype(np.float64)
    centre = np.array(weights.shape) // 2
    used = np.argwhere(~(np.abs(weights) <= np.finfo(np.float64).eps))
    taps = {tuple((index - centre).tolist()): weights[tuple(index)].item() for index in used}

    def weighted_sum(field: Any) -> Any:
        terms = [weight * field[offset] for offset, weight in taps.items()]
        return sum(terms[1:], terms[0]) if terms else core.zeros((), field.dtype)

    if is_complex:
        return weighted_sum, None, np.promote_types(dtype, np.complex64)
    return weighted_sum, Affine(taps, 0.0), dtype
