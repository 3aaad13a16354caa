"""Running Arrow's kernels: once for each entry of a dictionary where that will do, and else for each row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.core import ceil_divide
from tpuapps.db.columns import chunks, terms
from tpuapps.db.columns.column import Column, Fault
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.sources import on_threads
from tpuapps.db.columns.terms import Term
from tpuapps.db.functions.registry import FUNCTIONS
from tpuapps.db.logical.expressions import Call, Expression, Literal
from tpuapps.runtime import cores, spans
from tpuapps.runtime.report import profiling

_FEWEST_SHARED_VALUES = 1 << 16
_FEWEST_ROWS_PER_RUN = 64
_FEWEST_LISTED_VALUES = 1 << 10  # a profile would only be cluttered by the time for fewer


def _varying(call: Call) -> list[Expression]:
    return list(dict.fromkeys(one for one in call.arguments if not isinstance(one, Literal)))


def needs_rows(call: Call) -> bool:
    """Whether the host must see each row, as no one dictionary holds all the arguments that occur."""
    if FUNCTIONS[call.function].kernel is None:
        return False
    varying = _varying(call)
    return len(varying) > 1 or any(not one.type.is_coded for one in varying)


def to_flags(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _to_arrow(literals: Sequence[Literal]) -> pa.Array:
    type_ = literals[0].type
    if type_.kind in ("date", "timestamp", "time", "interval"):
        return pa.array([one.value for one in literals], f"int{type_.bits}").view(type_.to_arrow())
    return pa.array([one.to_python() for one in literals], type_.to_arrow())


def encoded(literals: Sequence[Literal]) -> Column:
    """Literals of one type as the rows of a column."""
    return chunks.encode(_to_arrow(literals), literals[0].type)


def _on_cores(kernel: Callable[..., pa.Array], arrays: Sequence[pa.Array]) -> pa.Array:
    count = len(arrays[0])
    if count < _FEWEST_SHARED_VALUES or cores() < 2:
        return kernel(*arrays)
    parts = list(spans(count, ceil_divide(count, cores())))
    return pa.concat_arrays(on_threads(lambda part: kernel(*(one[part] for one in arrays)), parts, count))


def _run(call: Call, given: Sequence[pa.Array | None], count: int) -> pa.Array:
    """`given` has None for a literal."""
    entry = FUNCTIONS[call.function]
    split = len(given) if entry.arrays is None else entry.arrays
    arguments: list[Literal] = list(call.arguments)  # type: ignore[arg-type]
    arrays = [
        pa.repeat(_to_arrow([one])[0], count) if own is None else own
        for one, own in zip(arguments, given[:split], strict=False)
    ]
    if not count:
        return pa.nulls(0, call.type.to_arrow())

    def apply(own: Sequence[pa.Array], found: Sequence[object]) -> pa.Array:
        values = iter(found)
        constants = [
            one.value if array is None else next(values)
            for one, array in zip(arguments[split:], given[split:], strict=True)
        ]
        if None in constants:
            return pa.nulls(len(own[0]), call.type.to_arrow())
        assert entry.kernel is not None
        kernel = entry.kernel
        return _on_cores(lambda *parts: kernel(call, *parts, *constants).cast(call.type.to_arrow()), own)

    varying = {str(place): array for place, array in enumerate(given[split:]) if array is not None}
    if not varying:
        return apply(arrays, ())
    # Arrow takes patterns and positions as options, so each distinct set of them is one run.
    groups = (
        pa.table({**varying, "rows": np.arange(count)}).group_by(list(varying)).aggregate([("rows", "list")])
    )
    if entry.of_row and len(groups) * _FEWEST_ROWS_PER_RUN > count and len(varying) == len(given) - split:
        columns = zip(*(array.to_pylist() for array in (*arrays, *varying.values())), strict=True)
        return pa.array(
            [None if None in row else entry.of_row(*row) for row in columns], call.type.to_arrow()
        )
    rows = groups["rows_list"].combine_chunks()
    keys = zip(*(groups[name].to_pylist() for name in varying), strict=True)
    results = [
        apply([one.take(own.values) for one in arrays], key) for own, key in zip(rows, keys, strict=True)
    ]
    return pa.concat_arrays(results).take(np.argsort(rows.flatten().to_numpy()))


def _failures(
    call: Call, given: Sequence[pa.Array | None], result: pa.Array
) -> tuple[np.ndarray, str] | None:
    failure = FUNCTIONS[call.function].failure
    if failure is None or call.option == "try" or not result.null_count:
        return None
    failed = to_flags(result.is_null())
    for argument, array in zip(call.arguments, given, strict=True):
        failed = failed & (argument.value is not None if array is None else to_flags(array.is_valid()))  # type: ignore[union-attr]
    if not failed.any():
        return None
    if given[0] is None:
        return failed, failure(call, str(call.arguments[0]))
    # Which of them the query keeps is not known yet.
    examples = pc.unique(given[0].filter(pa.array(failed)))
    others = f" (or one of {len(examples) - 1:,} others)" if len(examples) > 1 else ""
    return failed, failure(call, repr(examples[0].as_py())[:60] + others)


def on_host(call: Call, arrays: Sequence[pa.Array]) -> Column:
    """A call's column, from all the rows of its arguments."""
    given = [
        None if isinstance(one, Literal) else own for one, own in zip(call.arguments, arrays, strict=True)
    ]
    result = _run(call, given, len(arrays[0]))
    column = chunks.encode(result, call.type)
    failures = _failures(call, given, result)
    return replace(column, faults=(Fault(terms.array(failures[0]), failures[1]),)) if failures else column


@contextlib.contextmanager
def timed(call: Call, count: int) -> Iterator[None]:
    with profiling.step() as step:
        yield
        if step and count >= _FEWEST_LISTED_VALUES:
            step.describe("db.text", "host", f"{call.label} on {count:,} texts")


def on_dictionary(call: Call, *operands: Column) -> Column:
    """A call on one coded column and literals."""
    assert not needs_rows(call), f"the rows have no column {call}"
    are_literals = [isinstance(argument, Literal) for argument in call.arguments]
    if all(are_literals):
        codes, values, count = terms.constant(0, np.int32), None, 1
    else:
        coded = operands[are_literals.index(False)]
        assert coded.dictionary is not None
        codes, values, count = coded.data.term, coded.dictionary.values, len(coded.dictionary)
    given = [None if is_literal else values for is_literal in are_literals]
    with timed(call, count):
        result = _run(call, given, count)
        valid = terms.look_up(to_flags(result.is_valid()), codes) if result.null_count else None
        if call.type.is_coded:
            column = Column.of_codes(call.type, codes, Dictionary(result), valid)
        elif call.type.kind == "boolean":
            column = Column.of_flags(terms.look_up(to_flags(result), codes), valid)
        else:
            column = Column(
                call.type, chunks.encode(result, call.type).data.map(lambda x: x.take(codes)), valid
            )
        failures = _failures(call, given, result)
    if failures:
        return replace(column, faults=(Fault(terms.look_up(failures[0], codes), failures[1]),))
    return column


def tested(call: Call, column: Column, test: Callable[[pa.Array], pa.Array]) -> Term:
    """Which rows of a coded column have a value that passes the test."""
    assert column.dictionary is not None
    with timed(call, len(column.dictionary)):
        return terms.look_up(to_flags(_on_cores(test, [column.dictionary.values])), column.data.term)
