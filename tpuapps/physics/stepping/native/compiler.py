"""Machine code for a rule's loops. It is built from the recorded instructions, and never from text.

Importing this module loads Numba, whose llvmlite does the work.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from tpuapps.physics.stepping.native.loops import Loop, in_3d
from tpuapps.physics.stepping.native.vectors import Vectors, element_type
from tpuapps.runtime.native import binding, cgutils, compiler_lock, ir

Strides = tuple[tuple[int, ...], ...]  # for each array, in values; 0 along an axis where it does not vary

_REGISTER_BYTES = 32
# With more results than this, one cell's values already fill the registers.
_FEW_WRITES = 3
_WORD = ir.IntType(64)


class Compiled(NamedTuple):
    """The addresses of the stages and then of the setup's loops. They are valid while this is kept.

    Each takes the addresses of the buffers before and after it, of the tables of numbers and of this step's
    series, and then a box's start and stop along each axis. The box may not be empty.
    """

    addresses: np.ndarray
    engine: Any


@functools.lru_cache(64)
def compiled(
    loops: tuple[Loop, ...], strides: Strides, dtype: np.dtype, numbers: tuple[str, ...]
) -> Compiled:
    with compiler_lock:
        features = ""
        with contextlib.suppress(RuntimeError):  # LLVM cannot read them on every system
            features = binding.get_host_cpu_features().flatten()
        module = ir.Module()
        module.triple = binding.get_process_triple()
        for number, loop in enumerate(loops):
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * 10), f"loop{number}")
            builder = ir.IRBuilder(function.append_basic_block())
            width, together = _blocking(loop)
            vectors = Vectors(builder, width * _REGISTER_BYTES // dtype.itemsize, "+avx2" in features)
            _Writer(vectors, loop, strides, dtype, numbers).write(together)
        target = binding.Target.from_triple(module.triple)
        machine = target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
        addresses = [engine.get_function_address(f"loop{number}") for number in range(len(loops))]
    return Compiled(np.array(addresses, np.int64), engine)


def _blocking(loop: Loop) -> tuple[int, int]:
    """The registers along a row, and the planes, that go at once. Two keep a core busy during a long sum."""
    if len(loop.writes) > _FEW_WRITES:
        return 1, 1
    return (1, 2) if any(in_3d(offset, 0)[0] for _, offset in loop.program.taps) else (2, 1)


class _Writer:
    """Writes one `Loop` into the function where the builder of ``vectors`` stands."""

    def __init__(
        self, vectors: Vectors, loop: Loop, strides: Strides, dtype: np.dtype, numbers: tuple[str, ...]
    ) -> None:
        self._vectors, self._loop, self._strides, self._dtype = vectors, loop, strides, dtype
        self._builder, self._cell = vectors.builder, element_type(dtype)
        before, after, tables, series, *self._box = vectors.builder.function.args
        self._inputs = {array: self._buffer(before, array) for array, _ in loop.program.taps}
        self._outputs = {array: self._buffer(after, array) for array, _ in loop.writes}
        self._uniform: dict[int, Any] = {}  # the values that are the same in every cell
        for index, (name, operands, parameters) in enumerate(loop.program.instructions):
            at, result = dict(parameters), loop.dtypes[index]
            if name in ("number", "series"):
                # A mask is stored as bytes among the numbers, and elsewhere in the fields' type.
                stored = dtype if name == "series" else np.dtype(np.uint8) if result.kind == "b" else result
                table = series if name == "series" else self._item(tables, numbers.index(at["dtype"]), _WORD)
                value = vectors.splat(self._item(table, at["index"], element_type(stored)))
                self._uniform[index] = vectors.converted(value, stored, result)
            elif name != "tap" and all(operand in self._uniform for operand in operands):
                self._uniform[index] = self._apply(index, self._uniform)

    def write(self, together: int) -> None:
        """So many planes go ``together``, and share what they load."""
        builder, (top, bottom) = self._builder, self._box[:2]
        if together > 1:
            rest = builder.sub(bottom, builder.urem(builder.sub(bottom, top), _WORD(together)))
            self._planes(top, rest, together)
            top = rest
        self._planes(top, bottom, 1)
        builder.ret_void()

    def _item(self, address: Any, index: int, kind: Any) -> Any:
        builder = self._builder
        return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [_WORD(index)]))

    def _buffer(self, addresses: Any, array: int) -> Any:
        return self._builder.inttoptr(self._item(addresses, array, _WORD), self._cell.as_pointer())

    def _moved(self, pointers: dict[int, Any], by_axis: dict[int, Any]) -> dict[int, Any]:
        builder, moved = self._builder, {}
        for array, pointer in pointers.items():
            terms = (builder.mul(cells, _WORD(self._strides[array][axis])) for axis, cells in by_axis.items())
            moved[array] = builder.gep(pointer, [functools.reduce(builder.add, terms)])
        return moved

    def _as_vector(self, pointer: Any) -> Any:
        return self._builder.bitcast(pointer, self._vectors.type_of(self._dtype).as_pointer())

    def _apply(self, index: int, values: dict[int, Any]) -> Any:
        (name, operands, _), dtypes = self._loop.program.instructions[index], self._loop.dtypes
        return self._vectors.apply(
            name, [values[one] for one in operands], dtypes[operands[-1]], dtypes[index]
        )

    def _planes(self, top: Any, bottom: Any, together: int) -> None:
        builder, (_, _, north, south, west, east) = self._builder, self._box
        with (
            cgutils.for_range_slice(builder, top, bottom, _WORD(together)) as (plane, _),
            cgutils.for_range_slice(builder, north, south, _WORD(1)) as (row, _),
        ):
            rows = (
                self._moved(self._inputs, {0: plane, 1: row}),
                self._moved(self._outputs, {0: plane, 1: row}),
            )
            with cgutils.for_range_slice(builder, west, east, _WORD(self._vectors.lanes)) as (column, _):
                inputs, outputs = (self._moved(pointers, {2: column}) for pointers in rows)
                stores = [
                    (values[index], builder.gep(outputs[array], [_WORD(depth * self._strides[array][0])]))
                    for depth, values in enumerate(self._values(inputs, together))
                    for array, index in self._loop.writes
                ]
                self._store(stores, builder.sub(east, column))

    def _store(self, stores: list[tuple[Any, Any]], left: Any) -> None:
        """The last vector of a row has more lanes than there are cells ``left``."""
        builder = self._builder
        is_whole = builder.icmp_signed(">=", left, _WORD(self._vectors.lanes))
        with builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                for value, pointer in stores:
                    builder.store(value, self._as_vector(pointer), align=self._dtype.itemsize)
            with otherwise, cgutils.for_range_slice(builder, _WORD(0), left, _WORD(1)) as (lane, _):
                for value, pointer in stores:
                    builder.store(builder.extract_element(value, lane), builder.gep(pointer, [lane]))

    def _values(self, inputs: dict[int, Any], together: int) -> list[dict[int, Any]]:
        """Every instruction's vector in each of the planes."""
        builder, vectors = self._builder, self._vectors

        @functools.cache
        def load(array: int, distance: int) -> Any:
            pointer = builder.gep(inputs[array], [_WORD(distance)])
            if self._strides[array][2]:
                return builder.load(self._as_vector(pointer), align=self._dtype.itemsize)
            return vectors.splat(builder.load(pointer))

        planes = [dict(self._uniform) for _ in range(together)]
        for index, step in enumerate(self._loop.program.instructions):
            at = dict(step.parameters)
            for depth, values in enumerate(planes):
                if step.name == "tap":
                    steps = self._strides[at["array"]]
                    loaded = load(at["array"], int(np.dot(in_3d(at["offset"], 0), steps)) + depth * steps[0])
                    values[index] = vectors.converted(loaded, self._dtype, self._loop.dtypes[index])
                elif index not in values:
                    values[index] = self._apply(index, values)
        return planes
