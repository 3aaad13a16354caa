"""TensorFlow's differentiation of a graph. Its complex gradients are the conjugates of JAX's cotangents."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpuapps.backends.base import Backward, FlatFunction, Forward, Operator, Raw
from tpuapps.backends.tensorflow import internals
from tpuapps.backends.tensorflow.primitives import XLA_ONLY

# XLA's operations have no gradients. A broadcast's is a sum that YNNPACK may get wrong, a tie's is not
# shared, that of |0| is 0 where formulae count on 1, and the others leave out an operand.
UNDERIVED = frozenset(
    (*XLA_ONLY, "astype", "reduce", "broadcast_to", "absolute", "maximum", "minimum", "pad", "fmod")
)


def _is_inexact(x: Raw) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def _conjugate(x: Any, like: Raw) -> Raw | None:
    """Also makes a tensor of known shape, where a gradient is sparse or has lost its shape."""
    if x is None or not _is_inexact(like):
        return None
    x = tf.convert_to_tensor(x)
    x.set_shape(like.shape)
    return tf.math.conj(x)


def vjp(
    function: FlatFunction, primals: Sequence[Raw], cotangents: Sequence[Raw]
) -> tuple[Sequence[Raw], Sequence[Raw]]:
    # Fresh tensors, or the gradient would follow the function's other ways to the same ones.
    primals = [tf.identity(x) for x in primals]
    results = function(*primals)
    targets = [tf.identity(x) for x in results[: len(cotangents)]]
    seeds = list(map(_conjugate, cotangents, targets))
    found = tf.gradients(targets, primals, seeds) if targets and primals else [None] * len(primals)
    pairs = zip(found, primals, strict=True)
    return results, [tf.zeros(x.shape, x.dtype) if g is None else _conjugate(g, x) for g, x in pairs]


def with_rule(forward: Forward, backward: Backward, operands: Sequence[Raw]) -> Sequence[Raw]:
    results, residuals = forward(*operands)
    tensors = tf.identity_n([*results, *operands])

    def gradient(_: Any, *incoming: Any) -> list[Raw | None]:
        cotangents = backward(residuals, list(map(_conjugate, incoming, tensors[: len(results)])))
        return [*[None] * len(results), *map(_conjugate, cotangents, operands)]

    internals.set_gradient(tensors[0].op, gradient)
    return tensors[: len(results)]


def recorded(run: Callable[..., Sequence[Raw]], operator: Operator, operands: Sequence[Raw]) -> Sequence[Raw]:
    """`run(operator, operands)` as one operation on the user's tapes. Its gradient is another such."""
    is_eager = tf.executing_eagerly()
    wanted = [_is_inexact(x) and (not is_eager or internals.is_on_a_tape(x)) for x in operands]

    @tf.custom_gradient
    def operation(*tensors: Raw) -> tuple[Sequence[Raw], Any]:
        results = run(operator, list(map(tf.stop_gradient, tensors)))

        def gradient(*incoming: Any) -> list[Raw | None]:
            seeds = list(map(_conjugate, incoming, results))
            seeded = [x is not None for x in seeds]
            if not (any(wanted) and any(seeded)):
                return [None] * len(operands)
            given = [*operands, *(x for x in seeds if x is not None)]
            found = iter(recorded(run, operator.pulled_back(wanted, seeded), given))
            return [
                _conjugate(next(found), x) if flag else None for x, flag in zip(operands, wanted, strict=True)
            ]

        return results, gradient

    return operation(*operands)
