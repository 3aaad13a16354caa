"""Conversions that XLA must be made to round.

Its compilers allow themselves excess precision: they delete a narrowing conversion whose result is widened
again, whether by the program or by a device that lacks the narrow type. They keep a `reduce_precision`, which
changes nothing in a value that is already narrow and fuses with its neighbours.
"""

import numpy as np

_EXPONENT_AND_MANTISSA = {"float32": (8, 23), "bfloat16": (8, 7), "float16": (5, 10)}


def rounding_bits(source: np.dtype, target: np.dtype) -> tuple[int, int] | None:
    """The arguments of the `reduce_precision` that must follow a conversion, if it needs one."""
    bits = _EXPONENT_AND_MANTISSA.get(target.name)
    # Every other type that is at least as wide has values that the target lacks.
    return bits if source != target and source.itemsize >= target.itemsize else None
