"""A step as the code of a fused kernel: what it computes for a cell, and which buffers it reads and writes.

What depends only on numbers and time, or on the cell's own coefficients, is worked out before the kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps.core.recording import Instruction
from tpuapps.physics.stepping.evolution import Evolution, Step
from tpuapps.physics.stepping.hoisting import series_dtypes
from tpuapps.physics.stepping.rules import TESTS, Program
from tpuapps.runtime import UnsupportedError

_COMMON = TESTS | {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "sign", "maximum", "minimum"),
    *("floor", "ceil", "sqrt", "power", "exp", "log", "log1p", "sin", "cos", "tan", "tanh"),
    *("invert", "bitwise_and", "bitwise_or", "bitwise_xor", "where", "astype", "stop_gradient"),
}
FUNCTIONS = {
    "mosaic": _COMMON | {"rint"},
    "triton": _COMMON
    | {"expm1", "sinh", "cosh", "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"},
}
_DTYPES = {
    "mosaic": ("bool", "int32", "float32"),
    "triton": ("bool", "int32", "float32", "int64", "float64"),
}
Place = tuple[int, int]  # a stage of the rule, and one of its instructions


class Grid(NamedTuple):
    """An array that the kernel only reads: the value at `place`, or a `coefficient` read by offset."""

    place: Place
    coefficient: int | None
    thin: tuple[bool, ...]  # along which axes it does not vary
    dtype: np.dtype


class Stage(NamedTuple):
    """Its inputs are a "field" or a "grid" at an offset, and a "scalar" of this step.

    The fields are in the first buffers. Buffer `i` is afterwards the one that was `order[i]`.
    """

    instructions: tuple[Instruction, ...]
    writes: tuple[tuple[int, int], ...]  # a buffer, and the instruction whose value it gets
    order: tuple[int, ...]
    sources: tuple[tuple[int, int], ...]  # as in `Step.sources_after`

    def count(self, *names: str) -> int:
        return sum(step.name in names for step in self.instructions)


class Code(NamedTuple):
    """All that a kernel knows of a rule. A line of cells has the offsets of a grid with one row."""

    stages: tuple[Stage, ...]
    fields: int
    dtype: np.dtype
    grids: tuple[Grid, ...]
    tables: tuple[tuple[np.dtype, tuple[Place, ...]], ...]  # of the scalars
    sources: int
    probes: tuple[int, ...]

    @property
    def buffers(self) -> int:
        return len(self.stages[0].order)


class _Value(NamedTuple):
    identity: int  # the same in all stages
    dtype: np.dtype
    needs: frozenset[str]  # of "time", "own" coefficients, and all that only the "kernel" has
    thin: tuple[bool, ...]

    @property
    def is_ready(self) -> bool:
        return len(self.needs) < 2 and "kernel" not in self.needs


def code_of(problem: Evolution, language: str) -> Code:
    """Raises `UnsupportedError` for a rule that the language cannot express."""
    thin = tuple(tuple(size == 1 for size in with_rows(array.shape, 1)) for array in problem.arrays)
    return _code(problem.step, problem.dtypes, thin, series_dtypes(problem), language)


def with_rows(by_axis: Sequence[Any], first: Any) -> tuple[Any, ...]:
    """The kernel has at least two axes."""
    return (first,) * (2 - len(by_axis)) + tuple(by_axis)


@functools.lru_cache(32)
def _code(
    step: Step,
    dtypes: tuple[np.dtype, ...],
    thin: tuple[tuple[bool, ...], ...],
    series: tuple[np.dtype, ...],
    language: str,
) -> Code:
    if dtypes[0].name not in _DTYPES[language]:
        raise UnsupportedError(f"its kernel for this device has no {dtypes[0]}")
    grids: dict[Any, Grid] = {}
    tables: dict[np.dtype, list[Place]] = {}
    here, stages = (0,) * len(thin[0]), []
    buffers = step.fields + max(_spares(program) for program in step.stages)

    def read(place: Place, value: _Value, at: dict[str, Any]) -> Instruction:
        offset, dtype = with_rows(at.get("offset", here), 0), _stored(value.dtype, language)
        if value.is_ready and "own" not in value.needs:
            tables.setdefault(dtype, []).append(place)
            return Instruction(
                "scalar", (), (("index", list(tables).index(dtype)), ("at", len(tables[dtype]) - 1))
            )
        if not value.is_ready and at["array"] < step.fields:
            return Instruction("field", (), (("index", at["array"]), ("at", offset)))
        coefficient = None if value.is_ready else at["array"]
        key = coefficient, value.is_ready and value.identity
        grids.setdefault(key, Grid(place, coefficient, value.thin, dtype))
        return Instruction("grid", (), (("index", list(grids).index(key)), ("at", offset)))

    for number, (program, values) in enumerate(
        zip(step.stages, _values(step, dtypes, thin, series), strict=True)
    ):
        order, written = _buffers(program, buffers)
        needed = {program.results[field] for field in written}
        for index in reversed(range(len(values))):
            if index in needed and not values[index].is_ready:
                needed.update(program.instructions[index].operands)
        instructions: list[Instruction] = []
        places: dict[int, int] = {}
        for index in sorted(needed):
            (name, operands, parameters), value = program.instructions[index], values[index]
            if value.is_ready or name == "tap":
                instructions.append(read((number, index), value, dict(parameters)))
                if value.dtype == bool:
                    instructions.append(
                        Instruction("astype", (len(instructions) - 1,), (("dtype", value.dtype),))
                    )
            else:
                _require(name, value.dtype, [values[one].dtype for one in operands], language)
                instructions.append(Instruction(name, tuple(places[one] for one in operands), parameters))
            places[index] = len(instructions) - 1
        writes = tuple((order[field], places[program.results[field]]) for field in written)
        stages.append(Stage(tuple(instructions), writes, order, tuple(step.sources_after(number))))
    scalars = tuple((dtype, tuple(members)) for dtype, members in tables.items())
    return Code(
        tuple(stages), step.fields, dtypes[0], tuple(grids.values()), scalars, len(step.sources), step.probes
    )


def _values(
    step: Step, dtypes: Sequence[np.dtype], thin: Sequence[tuple[bool, ...]], series: Sequence[np.dtype]
) -> list[list[_Value]]:
    """What is known of each instruction of each stage."""
    shifted = {array for program in step.stages for array, offset in program.taps if any(offset)}
    identities: dict[Instruction, int] = {}
    stages: list[list[_Value]] = [[] for _ in step.stages]
    for program, values in zip(step.stages, stages, strict=True):
        for (name, operands, parameters), dtype in zip(
            program.instructions, program.dtypes(dtypes, series), strict=True
        ):
            at, parts = dict(parameters), [values[one] for one in operands]
            needs = frozenset[str]().union(*(part.needs for part in parts))
            axes = tuple(all(part.thin[axis] for part in parts) for axis in range(len(thin[0])))
            if name == "tap":
                is_own = at["array"] >= step.fields and at["array"] not in shifted
                needs = frozenset(["own" if is_own else "kernel"])
                axes = thin[at["array"]] if is_own else (False,) * len(axes)
            elif name == "series":
                needs = frozenset(["time"])
            if dtype.kind == "c":
                raise UnsupportedError("its kernel has no complex numbers")
            key = Instruction(name, tuple(part.identity for part in parts), parameters)
            values.append(_Value(identities.setdefault(key, len(identities)), dtype, needs, axes))
    return stages


def _stored(dtype: np.dtype, language: str) -> np.dtype:
    """Masks take whole words. `_require` lets a wider type through only on its way to float32."""
    return np.dtype("int32" if dtype == bool else dtype if dtype.name in _DTYPES[language] else "float32")


def _require(name: str, result: np.dtype, operands: Sequence[np.dtype], language: str) -> None:
    if name not in FUNCTIONS[language]:
        raise UnsupportedError(f"its kernel for this device has no {name}")
    # Rounding before a choice is the same as rounding after it.
    if name != "where" and not (name == "astype" and result == np.float32):
        for dtype in (result, *operands):
            if dtype.name not in _DTYPES[language]:
                raise UnsupportedError(
                    f"the rule computes in {dtype}, which its kernel for this device cannot"
                )


def _spares(program: Program) -> int:
    fields = len(program.results)
    return sum(buffer >= fields for buffer in _buffers(program, 2 * fields)[0][:fields])


def _buffers(program: Program, count: int) -> tuple[tuple[int, ...], list[int]]:
    """The `order` of a `Stage`, and the fields that it writes. One that copies another takes its buffer."""
    fields = range(len(program.results))
    order = {field: field for field in fields if not program.updates(field)}
    for field, copied in enumerate(program.copied):
        if copied is not None and copied not in order.values():
            order[field] = copied
    # A cell is read before it is written, so only a neighbour's read keeps a buffer from being reused.
    shifted = {field for field, offset in program.field_taps.values() if any(offset)}
    written = [field for field in fields if field not in order]
    free = [buffer for buffer in range(count) if buffer not in shifted and buffer not in order.values()]
    order.update(zip(written, free, strict=False))
    rest = [buffer for buffer in range(count) if buffer not in order.values()]
    return (*(order[field] for field in fields), *rest), written
