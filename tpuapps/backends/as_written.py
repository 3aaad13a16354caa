"""Float arithmetic that XLA must be made to do as it is written.

Its simplifier treats floats as real numbers. It divides by multiplying with a reciprocal, turns
`(x * c) * d` into `x * (c * d)`, and turns `x * mask` into a choice that drops NaN. No option stops that in
every framework, or in an exported program. So an operand that one of its rules would match is hidden behind a
choice that is never taken. XLA keeps the choice, and the code generator after it removes it.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps.backends.base import Raw

# For each primitive, the origins of an operand that it would be merged with.
_MERGES_WITH = {
    "multiply": ("scaled", "mask", "exp"),
    "divide": ("divide", "power"),
    "log": ("exp", "power", "sqrt"),
    "power": ("exp", "power"),
    "sqrt": ("multiply",),
}
_MOVES = ("reshape", "transpose", "broadcast_to", "slice", "flip", "negative", "stop_gradient")
_SUMS = ("add", "subtract")


class AsWritten:
    """Applies primitives while a framework traces, and remembers where each result came from."""

    def __init__(self, is_traced: Callable[[Raw], bool], dtype_of: Callable[[Raw], np.dtype]) -> None:
        self._is_traced = is_traced
        self._dtype_of = dtype_of
        self._origins: dict[int, tuple[str, Any]] = {}

    def _origin(self, x: Raw) -> tuple[str, Any]:
        """What made `x`, and the number if that is a constant or a product with one."""
        if self._is_traced(x):
            return self._origins.get(id(x), ("", None))
        return "constant", x.item() if isinstance(x, np.ndarray) and x.size == 1 else None

    def apply(
        self,
        run: Callable[..., Any],
        name: str,
        operands: Sequence[Raw],
        device_kind: str,
        /,
        **parameters: Any,
    ) -> Any:
        """`run(name, *operands, **parameters)`, where `run` applies the framework's own primitives."""
        origins = [self._origin(x) for x in operands]
        guarded = list(operands)
        if (name in _MERGES_WITH or name in _SUMS) and self._dtype_of(operands[0]).kind not in "biu":
            for index in _exposed(name, origins):
                guarded[index] = self._hidden(run, operands[index])
            if name == "divide":
                guarded[1] = self._hidden(run, operands[1], behind=operands[0])
            elif name in _SUMS and ("constant", 0.0) in origins:  # adding zero clears the sign of a zero
                zero = origins.index(("constant", 0.0))
                guarded[zero] = self._hidden(run, operands[zero], behind=operands[1 - zero])
        result = run(name, *guarded, **parameters)
        if name == "divide" and device_kind == "gpu" and self._dtype_of(result) == np.float32:
            result = _refined(run, result, *guarded)
        if not isinstance(result, tuple | list) and self._is_traced(result):
            is_mask = name == "astype" and self._dtype_of(operands[0]).kind == "b"
            self._note(result, ("mask", None) if is_mask else _origin_of(name, origins))
        return result

    def _note(self, x: Raw, origin: tuple[str, Any]) -> None:
        if origin[0] and id(x) not in self._origins:
            self._origins[id(x)] = origin
            weakref.finalize(x, self._origins.pop, id(x), None)

    def _hidden(self, run: Callable[..., Any], x: Raw, behind: Raw = None) -> Raw:
        """`x`. If it is hidden `behind` another operand, XLA no longer sees that it is a broadcast."""
        dtype = self._dtype_of(x)
        keys = [run("real", y) if dtype.kind == "c" else y for y in (x, x if behind is None else behind)]
        never = run("bitwise_and", run("less", *keys), run("greater", *keys))
        return run("where", never, np.asarray(math.nan, dtype), x)


def _exposed(name: str, origins: list[tuple[str, Any]]) -> list[int]:
    """Which operands a rule of XLA's would match."""
    kinds = [kind for kind, _ in origins]
    if name not in _SUMS:
        first_only = name in ("divide", "power")
        return [index for index, kind in enumerate(kinds[: 2 - first_only]) if kind in _MERGES_WITH[name]]
    if "constant" in kinds:
        return [index for index, kind in enumerate(kinds) if kind == "shifted"]
    # a/2 + b/2 would become (a + b)/2, which can overflow.
    factor = origins[0][1]
    is_factored = origins[0] == origins[1] and isinstance(factor, float) and abs(math.frexp(factor)[0]) == 0.5
    return [0] if is_factored else []


def _origin_of(name: str, origins: list[tuple[str, Any]]) -> tuple[str, Any]:
    constants = [origin for origin in origins if origin[0] == "constant"]
    if name in (*_MOVES, "constant"):
        return origins[0]
    if len(constants) == len(origins):
        return "constant", None
    if constants and name == "multiply":
        return "scaled", constants[0][1]
    if constants and name in _SUMS:
        return "shifted", None
    return name if name in ("multiply", "divide", "power", "exp", "sqrt") else "", None


def _halves(run: Callable[..., Any], x: Raw) -> tuple[Raw, Raw]:
    """A float32 as the sum of two of 12 bits each, whose products are exact."""
    bits = run("bitwise_and", run("bitcast", x, dtype=np.dtype(np.int32)), np.int32(-4096))
    high = run("bitcast", bits, dtype=np.dtype(np.float32))
    return high, run("subtract", x, high)


def _refined(run: Callable[..., Any], quotient: Raw, a: Raw, b: Raw) -> Raw:
    """XLA's float32 division on a GPU may be off by two roundings. The remainder tells by how much.

    XLA makes no fused multiply-add there, so the product is taken in parts.
    """
    remainder = a
    for x, y in itertools.product(_halves(run, quotient), _halves(run, b)):
        remainder = run("subtract", remainder, run("multiply", x, y))
    correction = run("divide", remainder, b)
    is_usable = run("bitwise_and", run("isfinite", correction), run("not_equal", correction, np.float32(0)))
    return run("where", is_usable, run("add", quotient, correction), quotient)
