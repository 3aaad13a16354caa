"""How Numba kernels on grids treat floating-point numbers. Importing this module loads Numba."""

from __future__ import annotations

import platform
from typing import Any

from tpuapps.runtime import native
from tpuapps.runtime.native import cgutils, ir, numba

# Fused multiply-adds only: reordering sums would change how NaN and infinity spread.
kernel = native.kernel(fastmath={"contract"}, error_model="numpy")

FLUSH_SUBNORMALS = 0x8040  # the flush-to-zero and denormals-are-zero bits of x86's MXCSR register


@numba.extending.intrinsic
def swap_float_mode(typing_context: Any, mode: Any, merge: Any) -> Any:
    """Set this thread's MXCSR to ``mode | (old & merge)`` and return the old value; nothing off x86.

    The leading edge of a wave or of a warm spot is a band of subnormal numbers, on which x86 is very slow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return word(0)
        slot = cgutils.alloca_once(builder, word)
        pointer = builder.bitcast(slot, ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type])
        declare = cgutils.get_or_insert_function
        builder.call(declare(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [pointer])
        old = builder.load(slot)
        builder.store(builder.or_(arguments[0], builder.and_(old, arguments[1])), slot)
        builder.call(declare(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [pointer])
        return old

    return numba.int32(numba.int32, numba.int32), generate
