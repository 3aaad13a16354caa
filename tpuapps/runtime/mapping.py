"""`map_batches`: a user's function on rows, run in batches that fit the memory limit."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, checks, tree
from tpuapps.core.dispatch import current_trace
from tpuapps.runtime import devices
from tpuapps.runtime.compiled import peak_bytes
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.copying import copy_into
from tpuapps.runtime.labels import require_aligned, require_same_labels
from tpuapps.runtime.operation import Operation
from tpuapps.runtime.planning.plans import explainable
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.planning.work import Work
from tpuapps.runtime.programs import BoundedCache, Call
from tpuapps.runtime.strategy import Outputs, Pipelined, Strategy
from tpuapps.runtime.tiling.pieces import Budget, Piece, Tile, as_source, bucket, spans
from tpuapps.runtime.tiling.sinks import open_sinks
from tpuapps.runtime.tracing.watching import Watch

# Larger batches gain nothing, and leave a CPU's caches.
_CACHED_BYTES, _PREFERRED_BYTES = 32 << 20, 1 << 30
_PROBE_ROWS = 8


@dataclass(frozen=True)
class RowMap:
    function: Callable[..., Any]
    arrays: tuple[Any, ...]
    shared: tuple[Any, ...] = ()
    out: tuple[Any, ...] | None = None
    version: int = 0  # of what the function reads from outside itself

    @property
    def options(self) -> dict[str, Hashable]:
        """Python's integers are built in, so that they keep their meaning."""
        integers = tuple((len(self.arrays) + n, x) for n, x in enumerate(self.shared) if type(x) is int)
        return {"function": self.function, "integers": integers, "version": self.version}

    @property
    def inputs(self) -> list[Any]:
        return [None if type(x) is int else x for x in self.shared]

    @property
    def rows(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def on_device(self) -> bool:
        return any(isinstance(leaf, Array) for leaf in (*self.arrays, *tree.flatten(self.shared)[0]))

    def blanks(self, rows: int) -> list[np.ndarray]:
        return [_blank(x, rows) for x in self.arrays]


def _blank(source: Any, rows: int) -> np.ndarray:
    return np.broadcast_to(np.ones((), source.dtype), (rows, *source.shape[1:]))


MAP_BATCHES: Operation[RowMap, Any] = Operation(
    "map_batches",
    example=lambda: RowMap(operator.matmul, (np.arange(60.0).reshape(20, 3),), (np.eye(3) * 2,)),
)
_footprints, _watches = BoundedCache(256), BoundedCache(256)
_versions = itertools.count(1)


@MAP_BATCHES.register
class Batches(Strategy[RowMap, Any], Pipelined):
    """On a CPU, one batch is read or copied out while another is computed."""

    name = "batches"

    @staticmethod
    def kernel(
        *inputs: Any, function: Callable[..., Any], integers: Any, version: int, inline: bool = False
    ) -> tuple[Any, list[Any]]:
        """The function's result, and the status of its checks unless the program around it has that."""
        arguments = [dict(integers).get(place, x) for place, x in enumerate(inputs)]
        checking: Any = contextlib.nullcontext([]) if inline else checks.checking()
        with checking as status:
            result = function(*arguments)
        if result is None:
            raise ValueError(
                "map_batches gives its function copies of the rows, so it must return its results."
            )
        rows = len(inputs[0])
        for leaf in tree.flatten(result)[0]:
            if np.shape(leaf)[:1] != (rows,):
                raise ValueError(
                    f"map_batches needs a function that returns one row for each row, but {rows} rows gave "
                    f"shape {np.shape(leaf)}. Reduce over rows after map_batches, or use ta.jit."
                )
        return result, status

    def work(self, problem: RowMap, target: Target) -> Work:
        return Work(transferred=sum(math.prod(x.shape) * x.dtype.itemsize for x in problem.arrays))

    def loop_steps(self, problem: RowMap) -> float:
        return math.inf  # nothing is known of the function's time, so it is always compiled

    def _array_sizes(self, problem: RowMap, budget: Budget, rows: int) -> list[int]:
        call = Call(self.kernel, [*problem.blanks(rows), *problem.inputs], problem.options)
        key = call.signature, budget.target
        if (sizes := _footprints.get(key)) is None:
            sizes = call.array_sizes(budget.device)
            _footprints.add(key, sizes)
        return sizes

    def split(self, problem: RowMap, budget: Budget) -> Sequence[Piece]:
        options = {**problem.options, "inline": budget.inline}
        if budget.inline or problem.rows == 0:
            return [
                Piece(
                    [*(x[:] for x in problem.arrays), *problem.inputs], options, where=slice(0, problem.rows)
                )
            ]
        # Tracing at two sizes separates what the function needs for each row from what it needs anyway.
        few, many = (self._array_sizes(problem, budget, rows) for rows in (_PROBE_ROWS, 2 * _PROBE_ROWS))
        per_row = [(large - small) // _PROBE_ROWS for small, large in zip(few, many, strict=False)]
        inputs = len(problem.arrays) + len(tree.flatten(problem.inputs)[0])
        row_bytes = max(peak_bytes(per_row, inputs), 1)
        fixed_bytes = peak_bytes(
            [0 if grows else size for size, grows in zip(few, per_row, strict=False)], inputs
        )
        most_bytes = _CACHED_BYTES if budget.target.prefers_cached_blocks else _PREFERRED_BYTES
        # A batch that is shorter than a stored tile would have that tile read again for the next one.
        tile_rows = max((getattr(x, "tile_shape", None) or (1,))[0] for x in problem.arrays)
        preferred = max(int(max(most_bytes, fixed_bytes) / row_bytes), bucket(tile_rows, 1))
        size = budget.batch(problem.rows, row_bytes, fixed_bytes=fixed_bytes, at_most=preferred)
        nbytes = int(fixed_bytes + size * row_bytes)
        # Repeating a real row as padding cannot give the function a value that it does not expect.
        return [
            Piece(
                [*(Tile(x, (rows,), (size,), "edge") for x in problem.arrays), *problem.inputs],
                options,
                nbytes,
                rows,
            )
            for rows in spans(problem.rows, size)
        ]

    def blank_inputs(self, piece: Piece) -> Sequence[Any]:
        """The user's function may need its thread's locks, connections or local values."""
        return [_blank(x.source, x.shape[0]) if isinstance(x, Tile) else x for x in piece.inputs]

    def combine(self, problem: RowMap, outputs: Outputs) -> Any:
        on_device = not problem.out and (problem.on_device or current_trace() is not None)
        columns: list[Any] = list(problem.out or ())
        structure = None
        for piece, (output, status) in outputs:
            checks.raise_failure(status)
            leaves, structure = tree.flatten(output)
            rows = piece.where
            if not columns:
                columns = [
                    [] if on_device else np.empty((problem.rows, *x.shape[1:]), x.dtype) for x in leaves
                ]
            for column, leaf in zip(columns, leaves, strict=True):
                if on_device:
                    column.append(leaf[: rows.stop - rows.start])
                elif type(column) is np.ndarray and rows.stop - rows.start == problem.rows:
                    copy_into(column, np.asarray(leaf)[rows])  # the only batch leaves the other cores idle
                else:
                    column[rows] = np.asarray(leaf)[: rows.stop - rows.start]
        return tree.unflatten(structure, map(core.concat, columns) if on_device else columns)


@explainable
def map_batches(
    function: Callable[..., Any],
    *arrays: Any,
    shared: Sequence[Any] = (),
    out: Any = None,
    strategy: str = "auto",
) -> Any:
    """Compile `function(*batches, *shared)`, run it on batches of the rows of `arrays`, and join the results.

    `function` must treat rows independently, and return one array, or a tuple or dict of them, with a row for
    each row. Batches are padded to a few sizes, so a new number of rows seldom compiles. `arrays` may be
    on disk. `out` is a path, a stored array or a NumPy array to write to, or a tuple or dict of them.
    Variables that `function` reads from outside itself, and integers in `shared`, are built in, and a change
    compiles it again.

    >>> import numpy as np, tpuapps as ta
    >>> ta.map_batches(lambda rows, w: rows @ w, np.ones((3, 2)), shared=(np.array([1.0, 2.0]),))
    array([3., 3., 3.])
    """
    if not callable(function):
        raise TypeError(
            f"map_batches needs a function and then arrays, but got {type(function).__name__} first."
        )
    try:
        hash(function)
    except TypeError:  # programs are kept by their function, so this one is compiled for each call
        function = functools.partial(function)
    if not isinstance(shared, tuple | list):
        raise TypeError(
            "map_batches: `shared` must be a tuple of arguments. For one array, write shared=(b,)."
        )
    require_aligned("map_batches", {"arrays": 0}, arrays=arrays)
    require_same_labels("map_batches", arrays)
    sources = tuple(map(as_source, arrays))
    if len({source.shape[:1] for source in sources}) != 1 or not sources[0].shape:
        shapes = ", ".join(str(source.shape) for source in sources) or "no array"
        raise ValueError(f"map_batches needs arrays with the same number of rows, but got {shapes}.")
    # Every batch needs all of a shared array, so one on disk is read once.
    shared = tree.map_leaves(lambda x: np.asarray(x) if getattr(x, "is_stored", False) else x, tuple(shared))
    known = _watches.get(function)
    is_new = known is None or not known[0].is_current()
    watch, version = (Watch(function), next(_versions)) if is_new else known
    result = _run(RowMap(function, sources, tuple(shared), version=version), out, strategy, watch.arrays)
    if is_new:
        watch.require_no_draws(
            "The function of map_batches", "Pass noise in, or a key of ta.random for each row."
        )
        _watches.add(function, (watch, version))
    return result


def _run(problem: RowMap, out: Any, strategy: str, captured: Sequence[Any]) -> Any:
    if out is None:
        return MAP_BATCHES.run(problem, strategy)
    results, structure = _result_specs(problem)
    places, out_structure = tree.flatten(out)
    if out_structure != structure:
        wanted = tree.unflatten(structure, [f"{dtype}{list(shape)}" for shape, dtype in results])
        raise TypeError(
            f"map_batches: the function returns {wanted}, so out needs a path or an array in each such place."
        )
    inputs = [*problem.arrays, *tree.flatten(problem.shared)[0], *captured]
    with open_sinks("map_batches", places, results, inputs=inputs) as sinks:
        MAP_BATCHES.run(dataclasses.replace(problem, out=sinks), strategy)
    return tree.unflatten(structure, sinks or ())


def _result_specs(problem: RowMap) -> tuple[list[tuple[tuple[int, ...], np.dtype]], Hashable]:
    """The shape and dtype of each whole result, and their nesting, from tracing the function."""
    found = []

    def probe(*inputs: Any) -> Any:
        options: dict[str, Any] = problem.options
        result, _ = Batches.kernel(*inputs, **options)
        leaves, structure = tree.flatten(result)
        arrays = map(core.asarray, leaves)
        found.append(([((problem.rows, *x.shape[1:]), x.dtype) for x in arrays], structure))
        return result

    # A cluster's caller need have neither a framework nor the workers' device.
    is_remote = settings().cluster is not None and not problem.on_device
    device = devices.host_device() if is_remote else devices.current_device()
    Call(probe, [*problem.blanks(_PROBE_ROWS), *problem.inputs], {}).array_sizes(device)
    return found[0]
