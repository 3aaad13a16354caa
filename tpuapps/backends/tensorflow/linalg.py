"""The matrix decompositions in TensorFlow's terms. `numpy/linalg.py` says what each one means."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# XLA does not compile `lu`, `eig` or a complex `svd`, and its real `svd` is very slow. Its `eigh` stops near
# 1e-8 and is wrong for complex matrices. Its `qr` squares columns unscaled, so it fails where they underflow.
MISSING = frozenset({"lu", "eig", "svd", "eigh", "qr"})

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "cholesky": tf.linalg.cholesky,
    "solve_triangular": lambda stack, right, lower: tf.linalg.triangular_solve(stack, right, lower=lower),
    "top_k": lambda x, count: tuple(tf.math.top_k(x, count)),
}
