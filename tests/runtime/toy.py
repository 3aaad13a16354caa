"""A small operation, written as a user would write one."""

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp

SQUARES = ta.Operation("test.squares", encode=np.asarray, decode=lambda problem, total: int(total))


@SQUARES.register
class Elementwise(ta.Strategy):
    name = "elementwise"

    @staticmethod
    def kernel(x):
        return tnp.sum(x * x)

    def cost(self, x, target):
        return 1e-5 + x.size * 1e-8

    def split(self, x, budget):
        size = budget.batch(len(x), 2 * x.itemsize)
        return [
            ta.Piece([ta.Tile(x, (rows,), (size,))], nbytes=2 * size * x.itemsize)
            for rows in ta.spans(len(x), size)
        ]

    def combine(self, x, outputs):
        return sum(int(output) for _, output in outputs)


@SQUARES.register
class Product(Elementwise):
    name = "matmul"

    @staticmethod
    def kernel(x):
        return x @ x

    def cost(self, x, target):
        if x.size == 13:
            raise ta.UnsupportedError("thirteen values")
        return x.size * (1e-10 if target.has_matrix_unit else 1e-7)


@SQUARES.register
class Host(ta.HostStrategy):
    def cost(self, x, target):
        return x.size * 2e-8

    def run(self, x):
        return (x * x).sum()


def squares_below(n):
    return (n - 1) * n * (2 * n - 1) // 6
