"""Row-wise arithmetic as one fused tensor program.

A `Term` is a graph of NumPy's elementwise functions over columns. Its constants are inputs of the compiled
program, so a query with other parameters reuses it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.runtime import Budget, HostStrategy, Operation, Outputs, Piece, Strategy, Target, Tile, spans

_CPU_BATCH_ROWS = 1 << 18  # enough to hide the dispatch, while the host works on the batch before
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Term:
    """`function` of `operands`, or an input: a "column", a "constant" or a "table" to look values up in."""

    function: str
    dtype: np.dtype
    operands: tuple[Term, ...] = ()
    data: Any = None

    def astype(self, dtype: Any) -> Term:
        return self if self.dtype == dtype else _term("astype", np.dtype(dtype), self)

    def __and__(self, other: Term) -> Term:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Term) -> Term:
        return apply("bitwise_or", self, other)

    def __invert__(self) -> Term:
        return apply("invert", self)


def column(values: np.ndarray) -> Term:
    return Term("column", values.dtype, data=values)


def constant(value: Any, dtype: Any = None) -> Term:
    with np.errstate(over="ignore"):
        data = np.asarray(value, dtype)
    return Term("constant", data.dtype, data=data)


def lookup(table: np.ndarray, positions: Term) -> Term:
    """`table[positions]`, where positions beyond either end read that end."""
    return _term("lookup", table.dtype, Term("table", table.dtype, data=table), positions)


def apply(function: str, *operands: Any) -> Term:
    """A NumPy ufunc, with NumPy's promotion. Operands are terms or Python numbers."""
    kinds = [one.dtype if isinstance(one, Term) else _weak_type(one) for one in operands]
    *inputs, output = getattr(np, function).resolve_dtypes((*kinds, None))
    return _term(function, output, *map(_as_term, operands, inputs))


def where(condition: Term, chosen: Any, other: Any) -> Term:
    dtype = np.result_type(*(one.dtype if isinstance(one, Term) else one for one in (chosen, other)))
    return _term("where", dtype, condition, _as_term(chosen, dtype), _as_term(other, dtype))


def _weak_type(number: Any) -> Any:
    return np.dtype(bool) if isinstance(number, bool) else type(number)


def _as_term(operand: Any, dtype: np.dtype) -> Term:
    return operand.astype(dtype) if isinstance(operand, Term) else constant(operand, dtype)


def _term(function: str, dtype: np.dtype, *operands: Term) -> Term:
    if all(operand.function in ("constant", "table") for operand in operands):
        with np.errstate(all="ignore"):
            return constant(_step(np, function, dtype.name, [operand.data for operand in operands]), dtype)
    return Term(function, dtype, operands)


def _step(library: Any, function: str, dtype: str, operands: list[Any]) -> Any:
    if function == "astype":
        return operands[0].astype(dtype)
    if function == "lookup":
        table, positions = operands
        return np.take(table, positions, mode="clip") if library is np else core.gather(table, positions)
    return getattr(library, function)(*operands)


Step = tuple[str, str, tuple[int, ...]]


@dataclass(frozen=True)
class Rows:
    """Values are numbered: first the columns, then the shared inputs, then the result of each step."""

    size: int
    columns: Sequence[np.ndarray]
    shared: Sequence[np.ndarray]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    selects: bool = False  # the results are flags, and only the rows where they are set are wanted

    @property
    def row_bytes(self) -> int:
        return sum(values.itemsize for values in self.columns) + 8 * len(self.results)


def _interpret(
    library: Any, values: list[Any], steps: tuple[Step, ...], results: tuple[int, ...]
) -> list[Any]:
    for function, dtype, operands in steps:
        values.append(_step(library, function, dtype, [values[number] for number in operands]))
    return [values[number] for number in results]


def _program(terms: Sequence[Term], size: int) -> Rows:
    ordered: dict[Term, None] = {}
    waiting = list(terms)
    while waiting:
        term = waiting[-1]
        missing = [operand for operand in term.operands if operand not in ordered]
        waiting.extend(missing)
        if not missing:
            ordered[waiting.pop()] = None
    columns = {id(term.data): term.data for term in ordered if term.function == "column"}
    shared = [term for term in ordered if term.function in ("constant", "table")]
    computed = [term for term in ordered if term.operands]
    numbers = {term: number for number, term in enumerate(shared + computed, start=len(columns))}
    numbers.update(
        {term: list(columns).index(id(term.data)) for term in ordered if term.function == "column"}
    )
    steps = tuple(
        (term.function, term.dtype.name, tuple(map(numbers.__getitem__, term.operands))) for term in computed
    )
    results = tuple(map(numbers.__getitem__, terms))
    return Rows(size, list(columns.values()), [term.data for term in shared], steps, results)


def compute(terms: Sequence[Term], size: int, strategy: str, *, selects: bool = False) -> list[np.ndarray]:
    """The values of some terms, in one pass over their columns; with `selects`, the rows where they hold."""
    pending = [term for term in terms if term.operands] if size else []
    results = {}
    if pending:
        problem = replace(_program(pending, size), selects=selects)
        arrays = EVALUATE.run(problem, strategy, stand_in=lambda: OnHost().run(problem))
        results = dict(zip(pending, arrays, strict=True))

    def values(term: Term) -> np.ndarray:
        if term.function == "constant":
            return np.full(size, term.data)
        return term.data if term.function == "column" else np.empty(0, term.dtype)

    finish: Any = np.flatnonzero if selects else np.asarray
    return [results[term] if term in results else finish(values(term)) for term in terms]


def sample(terms: Sequence[Term], size: int) -> list[np.ndarray]:
    """The values of terms on a few rows, as statistics for planning. No device is involved."""
    return [np.broadcast_to(values, size) for values in OnHost().run(_program(terms, size))]


def _example() -> Rows:
    numbers = column(np.arange(100, dtype=np.int32))
    chosen = apply("greater", numbers, 40) & lookup(np.arange(64) % 3 == 0, numbers)
    return _program([chosen, where(chosen, apply("multiply", numbers, numbers), 0)], 100)


EVALUATE: Operation[Rows, list[np.ndarray]] = Operation("db.evaluate", example=_example)


@EVALUATE.register
class Fused(Strategy[Rows, list[np.ndarray]]):
    name = "elementwise"

    def cost(self, problem: Rows, target: Target) -> float:
        lookups = sum(function == "lookup" for function, _, _ in problem.steps)
        moved = problem.size * problem.row_bytes
        return target.seconds(
            elementwise=problem.size * len(problem.steps),
            bytes_moved=moved,
            gathered=problem.size * lookups / 4,
            transferred=moved * target.has_matrix_unit,
        )

    def split(self, problem: Rows, budget: Budget) -> list[Piece]:
        tables = tuple(_padded(table, budget) for table in problem.shared)
        fixed = sum(table.nbytes for table in tables)
        at_most = None if budget.device.kind != "cpu" else _CPU_BATCH_ROWS
        size = budget.batch(problem.size, 2 * problem.row_bytes, fixed_bytes=fixed, at_most=at_most)
        options = {"steps": problem.steps, "results": problem.results}
        nbytes = fixed + 2 * size * problem.row_bytes
        # XLA on a CPU reads a batch in place only if it starts on a cache line. So batches start at the first
        # row that does, and the last one, which is copied anyway, wraps round to the rows before that.
        widest = max(problem.columns, key=lambda values: values.itemsize)
        lead = -widest.ctypes.data % _ALIGNMENT // widest.itemsize if problem.size > size else 0
        batches = [slice(lead + rows.start, lead + rows.stop) for rows in spans(problem.size, size)]
        pieces = []
        for rows in batches:
            wrapped = slice(max(rows.start - problem.size, 0), max(rows.stop - problem.size, 0))
            inputs = [
                functools.partial(_batch, values[rows], values[wrapped], size) for values in problem.columns
            ]
            pieces.append(Piece([tables, *inputs], options, nbytes, rows))
        return pieces

    @staticmethod
    def kernel(shared: Any, *columns: Any, steps: tuple[Step, ...], results: tuple[int, ...]) -> list[Any]:
        return _interpret(tnp, [*columns, *shared], steps, results)

    def combine(self, problem: Rows, outputs: Outputs) -> list[np.ndarray]:
        leading: list[list[np.ndarray]] = [[] for _ in problem.results]
        following: list[list[np.ndarray]] = [[] for _ in problem.results]
        for piece, parts in outputs:
            start, stop = piece.where.start, piece.where.stop
            for first, rest, part in zip(leading, following, parts, strict=True):
                before, after = np.split(np.asarray(part)[: stop - start], [max(problem.size - start, 0)])
                rest.append(np.flatnonzero(before) + start if problem.selects else before)
                first.append(
                    np.flatnonzero(after) + max(start - problem.size, 0) if problem.selects else after
                )
        return [np.concatenate(first + rest) for first, rest in zip(leading, following, strict=True)]


def _padded(table: np.ndarray, budget: Budget) -> np.ndarray:
    """Tables of similar lengths share a program. Repeating the last entry keeps what lookups read."""
    return Tile(table, (slice(None),), (budget.bucket(len(table)),), "edge")() if table.ndim else table


def _batch(values: np.ndarray, wrapped: np.ndarray, size: int) -> np.ndarray:
    batch = Tile(values, (slice(None),), (size,))()
    if len(wrapped):
        batch[len(values) : len(values) + len(wrapped)] = wrapped
    return batch


@EVALUATE.register
class OnHost(HostStrategy[Rows, list[np.ndarray]]):
    def cost(self, problem: Rows, target: Target) -> float:
        return target.seconds(bytes_moved=problem.size * (problem.row_bytes + 12 * len(problem.steps)))

    def run(self, problem: Rows) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            results = _interpret(np, [*problem.columns, *problem.shared], problem.steps, problem.results)
        return [np.flatnonzero(flags) for flags in results] if problem.selects else results
