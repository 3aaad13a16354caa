"""The elementwise primitives as LLVM's operations on vectors. Importing this module loads Numba."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps.runtime.native import binding, cgutils, ir

_FLOAT_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_INTEGER_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul"}
_LOGIC = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"}
_LOGIC_OF_MASKS = {"add": "or_", "maximum": "or_", "multiply": "and_", "minimum": "and_"}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "greater": ">"}
_COMPARISONS |= {"less_equal": "<=", "greater_equal": ">="}
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}
_LANE = ir.IntType(32)


def element_type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


@functools.cache
def _vector_library_has(symbol: str) -> bool:
    """glibc has forms of the C library's functions for AVX2's registers."""
    with contextlib.suppress(RuntimeError):  # another C library
        binding.load_library_permanently("libmvec.so.1")
    return bool(binding.address_of_symbol(symbol))


class Vectors:
    """Writes operations on so many ``lanes`` where the ``builder`` stands."""

    def __init__(self, builder: Any, lanes: int, has_avx2: bool) -> None:
        self.builder, self.lanes, self._has_avx2 = builder, lanes, has_avx2

    def type_of(self, dtype: np.dtype) -> Any:
        return ir.VectorType(element_type(dtype), self.lanes)

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self._picked([0] * self.lanes, self.builder.insert_element(empty, scalar, _LANE(0)))

    def _picked(self, lanes: Sequence[int], first: Any, second: Any = None) -> Any:
        mask = ir.VectorType(_LANE, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, first if second is None else second, mask)

    def _full(self, dtype: np.dtype, value: float) -> Any:
        return self.type_of(dtype)([element_type(dtype)(value)] * self.lanes)

    def _call(self, name: str, result: Any, operands: Sequence[Any]) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, operands)

    def _mangled(self, dtype: np.dtype) -> str:
        return f"v{self.lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"

    def apply(self, name: str, operands: Sequence[Any], dtype: np.dtype, result: np.dtype) -> Any:
        """A primitive whose last operand has this ``dtype``."""
        builder, x = self.builder, operands[0]
        if name == "where":
            return builder.select(*operands)
        if name in ("astype", "stop_gradient", "conjugate"):
            return self.converted(x, dtype, result)
        if name == "bitcast":
            return builder.bitcast(x, self.type_of(result))
        if name in _COMPARISONS:
            return self._compare(_COMPARISONS[name], dtype, *operands)
        if name == "sign":
            above, below = (self._compare(sign, dtype, x, self._full(dtype, 0)) for sign in "><")
            return builder.select(
                above, self._full(dtype, 1), builder.select(below, self._full(dtype, -1), x)
            )
        return (self._of_floats if dtype.kind == "f" else self._of_integers)(name, operands, dtype)

    def _compare(self, sign: str, dtype: np.dtype, x: Any, y: Any) -> Any:
        builder = self.builder
        if dtype.kind == "f":
            return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, x, y)
        return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(sign, x, y)

    def converted(self, x: Any, dtype: np.dtype, result: np.dtype) -> Any:
        builder, wanted = self.builder, self.type_of(result)
        if x.type == wanted:
            return x
        if result.kind == "b":
            return self._compare("!=", dtype, x, self._full(dtype, 0))
        if dtype.kind == "f" and result.kind == "f":
            return (builder.fpext if result.itemsize == 8 else builder.fptrunc)(x, wanted)
        if dtype.kind == "f":
            name = f"llvm.fpto{'s' if result.kind == 'i' else 'u'}i.sat"
            return self._call(f"{name}.{self._mangled(result)}.{self._mangled(dtype)}", wanted, [x])
        if result.kind == "f":
            return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(x, wanted)
        if x.type.element.width > wanted.element.width:
            return builder.trunc(x, wanted)
        return (builder.sext if dtype.kind == "i" else builder.zext)(x, wanted)

    def _of_floats(self, name: str, operands: Sequence[Any], dtype: np.dtype) -> Any:
        builder, x, y = self.builder, operands[0], operands[-1]
        if name in _FLOAT_ARITHMETIC:
            # Fused multiply-adds only: reordering sums would change how NaN and infinity spread.
            return getattr(builder, _FLOAT_ARITHMETIC[name])(x, y, flags=["contract"])
        if name == "negative":
            return builder.fneg(x)
        if name in _INTRINSICS:
            return self._call(f"llvm.{_INTRINSICS[name]}.{self._mangled(dtype)}", x.type, [x])
        if name == "isnan":
            return self._compare("!=", dtype, x, x)
        if name in ("isinf", "isfinite"):
            size = self._of_floats("absolute", operands, dtype)
            return self._compare("==" if name == "isinf" else "<", dtype, size, self._full(dtype, np.inf))
        if name in ("maximum", "minimum"):
            chosen = builder.select(self._compare(">" if name == "maximum" else "<", dtype, x, y), x, y)
            return builder.select(self._compare("!=", dtype, x, x), x, chosen)
        return self._from_c_library(name.replace("arc", "a").replace("power", "pow"), operands, dtype)

    def _from_c_library(self, name: str, operands: Sequence[Any], dtype: np.dtype) -> Any:
        builder, name = self.builder, name + "f" * (dtype.itemsize == 4)
        width = 32 // dtype.itemsize
        symbol = f"_ZGVdN{width}{'v' * len(operands)}_{name}"
        if self._has_avx2 and self.lanes % width == 0 and _vector_library_has(symbol):
            parts = []
            for start in range(0, self.lanes, width):
                pieces = [self._picked(range(start, start + width), operand) for operand in operands]
                parts.append(self._call(symbol, pieces[0].type, pieces))
            while len(parts) > 1:
                both = range(2 * parts[0].type.count)
                parts = [self._picked(both, *parts[at : at + 2]) for at in range(0, len(parts), 2)]
            return parts[0]
        result = operands[0]
        for lane in map(_LANE, range(self.lanes)):
            scalars = [builder.extract_element(operand, lane) for operand in operands]
            result = builder.insert_element(result, self._call(name, scalars[0].type, scalars), lane)
        return result

    def _of_integers(self, name: str, operands: Sequence[Any], dtype: np.dtype) -> Any:
        builder, x, y = self.builder, operands[0], operands[-1]
        methods = _INTEGER_ARITHMETIC | _LOGIC | (_LOGIC_OF_MASKS if dtype.kind == "b" else {})
        zero = self._full(dtype, 0)
        if name in methods:
            return getattr(builder, methods[name])(x, y)
        if name in ("negative", "invert"):
            return builder.sub(zero, x) if name == "negative" else builder.xor(x, self._full(dtype, -1))
        if name == "absolute":
            return builder.select(self._compare("<", dtype, x, zero), builder.sub(zero, x), x)
        if name in ("maximum", "minimum"):
            return builder.select(self._compare(">" if name == "maximum" else "<", dtype, x, y), x, y)
        if name in ("left_shift", "right_shift"):
            last = self._full(dtype, 8 * dtype.itemsize - 1)
            is_within = builder.icmp_unsigned("<=", y, last)
            if name == "right_shift" and dtype.kind == "i":
                return builder.ashr(x, builder.select(is_within, y, last))
            return builder.select(
                is_within, (builder.shl if name == "left_shift" else builder.lshr)(x, y), zero
            )
        return self._divided(x, y, dtype)[name]

    def _divided(self, x: Any, y: Any, dtype: np.dtype) -> dict[str, Any]:
        builder = self.builder
        zero, one, minus_one = (self._full(dtype, value) for value in (0, 1, -1))
        # The processor traps on some divisors, which may also lie in the lanes beyond a row.
        y = builder.select(self._compare("==", dtype, y, zero), one, y)
        if dtype.kind != "i":
            rest = builder.urem(x, y)
            return {"floor_divide": builder.udiv(x, y), "remainder": rest, "fmod": rest}
        negates = self._compare("==", dtype, y, minus_one)
        x, y = builder.select(negates, builder.sub(zero, x), x), builder.select(negates, one, y)
        whole, rest = builder.sdiv(x, y), builder.srem(x, y)
        differ = self._compare("<", dtype, builder.xor(rest, y), zero)
        is_over = builder.and_(differ, self._compare("!=", dtype, rest, zero))
        return {
            "floor_divide": builder.select(is_over, builder.sub(whole, one), whole),
            "remainder": builder.select(is_over, builder.add(rest, y), rest),
            "fmod": rest,
        }
