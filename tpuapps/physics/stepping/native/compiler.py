"""Machine code for a rule's loops. It is built from the recorded instructions, and never from text.

Importing this module loads Numba, whose llvmlite does the work.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps.physics.stepping.native.loops import Code, Loop, in_3d
from tpuapps.physics.stepping.native.vectors import Vectors, element_type
from tpuapps.runtime.native import binding, cgutils, compiler_lock, ir

Strides = tuple[tuple[int, ...], ...]  # for each array, in values; 0 along an axis where it does not vary

# Two of AVX2's registers at once keep a core busy while one waits for a long sum.
VECTOR_BYTES = 64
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
            vectors = Vectors(builder, VECTOR_BYTES // dtype.itemsize, "+avx2" in features)
            _write_loop(vectors, loop, strides, dtype, numbers)
        target = binding.Target.from_triple(module.triple)
        machine = target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
        addresses = [engine.get_function_address(f"loop{number}") for number in range(len(loops))]
    return Compiled(np.array(addresses, np.int64), engine)


def compiled_code(code: Code, strides: Strides) -> Compiled:
    return compiled(code.stages + code.setup, strides, code.dtype, code.numbers)


def _write_loop(
    vectors: Vectors, loop: Loop, strides: Strides, dtype: np.dtype, numbers: tuple[str, ...]
) -> None:
    builder, cell, instructions = vectors.builder, element_type(dtype), loop.program.instructions
    before, after, tables, series, *box = builder.function.args
    values: dict[int, Any] = {}

    def item(address: Any, index: int, kind: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [_WORD(index)]))

    def buffer(addresses: Any, array: int) -> Any:
        return builder.inttoptr(item(addresses, array, _WORD), cell.as_pointer())

    def place(origin: Any, array: int, position: Sequence[Any]) -> Any:
        terms = (builder.mul(at, _WORD(stride)) for at, stride in zip(position, strides[array], strict=False))
        return builder.gep(origin, [functools.reduce(builder.add, terms)])

    def whole(pointer: Any) -> Any:
        return builder.bitcast(pointer, vectors.type_of(dtype).as_pointer())

    def compute(index: int, rows: dict[int, Any], column: Any) -> Any:
        (name, operands, parameters), result = instructions[index], loop.dtypes[index]
        at = dict(parameters)
        if operands:
            return vectors.apply(name, [values[one] for one in operands], loop.dtypes[operands[-1]], result)
        if name == "number":
            stored = np.dtype(np.uint8) if result.kind == "b" else result
            number = item(item(tables, numbers.index(at["dtype"]), _WORD), at["index"], element_type(stored))
            return vectors.converted(vectors.splat(number), stored, result)
        # Masks are stored as ones and zeros of the fields' type.
        if name == "series":
            return vectors.converted(vectors.splat(item(series, at["index"], cell)), dtype, result)
        steps = strides[at["array"]]
        pointer = builder.gep(rows[at["array"]], [_WORD(int(np.dot(in_3d(at["offset"], 0), steps)))])
        if steps[2]:
            loaded = builder.load(whole(builder.gep(pointer, [column])), align=dtype.itemsize)
        else:
            loaded = vectors.splat(builder.load(pointer))
        return vectors.converted(loaded, dtype, result)

    for index, step in enumerate(instructions):
        if step.name != "tap" and all(operand in values for operand in step.operands):
            values[index] = compute(index, {}, None)
    inputs = {array: buffer(before, array) for array, _ in loop.program.taps}
    outputs = {array: buffer(after, array) for array, _ in loop.writes}
    one, lanes = _WORD(1), _WORD(vectors.lanes)
    with (
        cgutils.for_range_slice(builder, *box[0:2], one) as (plane, _),
        cgutils.for_range_slice(builder, *box[2:4], one) as (row, _),
    ):
        rows, targets = (
            {array: place(origin, array, (plane, row)) for array, origin in origins.items()}
            for origins in (inputs, outputs)
        )
        with cgutils.for_range_slice(builder, *box[4:6], lanes) as (column, _):
            for index in range(len(instructions)):
                if index not in values:
                    values[index] = compute(index, rows, column)
            stores = [(values[index], builder.gep(targets[array], [column])) for array, index in loop.writes]
            is_whole = builder.icmp_signed("<=", column, builder.sub(box[5], lanes))
            with builder.if_else(is_whole, likely=True) as (then, otherwise):
                with then:
                    for value, pointer in stores:
                        builder.store(value, whole(pointer), align=dtype.itemsize)
                with (
                    otherwise,
                    cgutils.for_range_slice(builder, _WORD(0), builder.sub(box[5], column), one) as (lane, _),
                ):
                    for value, pointer in stores:
                        builder.store(builder.extract_element(value, lane), builder.gep(pointer, [lane]))
    builder.ret_void()
