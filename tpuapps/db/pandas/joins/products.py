"""The join that runs on a matrix unit."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.kernels.expansion import expand
from tpuapps.db.pandas.joins.blocks import BlockJoin, Join
from tpuapps.runtime import (
    Budget,
    Target,
    current_target,
)

_DIGIT_BITS = 6
_MOST_CELLS_IN_A_BLOCK = 1 << 24


class Matmul(BlockJoin):
    """The nonzeros of the product of the two sides' one-hot codes, as in TCUDB.

    A code is written as a few one-hot digits side by side, so that the inner size stays small for any
    number of codes. Two rows match where the product equals the number of digits.
    """

    name = "matmul"
    uses_one_core = False

    def cost(self, problem: Join, target: Target) -> float:
        left, right = len(problem.left), len(problem.right)
        cells, pairs = left * max(right, 128), 0 if problem.is_many_to_one else problem.size
        return target.seconds(
            products=cells * (_digits(problem.count) << _DIGIT_BITS),
            dtype="bfloat16",
            elementwise=8 * cells + 1024 * pairs,
            scattered=cells / 128 if pairs else 0,
            gathered=4 * pairs,
            transferred=12 * left + 4 * right + 24 * pairs,
        )

    def pair_bytes(self, budget: Budget) -> int:
        return 32 + 6 * _chunk(budget.target)

    def right_block(self, problem: Join, budget: Budget) -> int:
        return budget.batch(len(problem.right), 16 * (_digits(problem.count) << _DIGIT_BITS), at_most=1 << 16)

    def left_block(self, problem: Join, budget: Budget, right_size: int) -> tuple[int, int, dict[str, Any]]:
        digits = _digits(problem.count)
        row_bytes = 4 * (digits << _DIGIT_BITS)
        left_bytes = row_bytes + 6 * right_size
        most_rows = _MOST_CELLS_IN_A_BLOCK * (8 if budget.target.has_matrix_unit else 1) // left_bytes * 6
        left_size = budget.batch(len(problem.left), 3 * left_bytes, at_most=most_rows)
        options = {"digits": digits, "chunk": min(_chunk(budget.target), right_size & -right_size)}
        return left_size, right_size * row_bytes + left_size * left_bytes, options

    @staticmethod
    def kernel(
        left: Array, right: Array, start: Array, *, digits: int, chunk: int, window: int | None
    ) -> Any:
        agreeing = core.dot(_one_hot(left, digits), _one_hot(right, digits), (1, 1), dtype=np.float32)
        match = agreeing == digits
        if window is None:
            return core.max(core.where(match, core.iota(len(right))[None, :], -1), axis=1)
        # Matches are counted by chunks of a row, and only the chunks that hold one are searched.
        chunks = core.reshape(match, (-1, chunk))
        matches = core.sum(chunks, axis=1, dtype=np.int32)
        item, rank = expand(matches, core.accumulate(matches, "add"), start, window)
        seen = core.accumulate(core.gather(chunks, item).astype(np.int32), "add", axis=1)
        cell = item * chunk + core.sum(seen <= rank[:, None], axis=1, dtype=np.int32)
        return cell // len(right), cell % len(right)


def _digits(count: int) -> int:
    return max(1, -(-max(count - 1, 1).bit_length() // _DIGIT_BITS))


def _chunk(target: Target) -> int:
    """A TPU pads the last axis of an array to 128."""
    return 128 if target.kind == "tpu" else 16


def _one_hot(codes: Array, digits: int) -> Array:
    """(rows, digits * 64) with a single 1 for each digit, and none at all for the code -1."""
    column = core.iota(digits << _DIGIT_BITS)[None, :]
    mask = (1 << _DIGIT_BITS) - 1
    digit = (codes[:, None] >> (column >> _DIGIT_BITS) * _DIGIT_BITS) & mask
    dtype = core.bfloat16 if current_target().has_matrix_unit else np.float32
    return ((digit == column & mask) & (codes[:, None] >= 0)).astype(dtype)
