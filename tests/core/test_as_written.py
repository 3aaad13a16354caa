"""Float arithmetic that XLA would regroup, against NumPy's bits."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import physics
from tpuapps.backends.as_written import AsWritten
from tpuapps.backends.numpy.backend import PRIMITIVES

SPREAD = np.random.default_rng(0).uniform(0.5, 1.5, (8, 8))
# A function, and the values of its two float32 arguments.
CASES = {
    "by a number": (lambda xp, a, b: a / 41, SPREAD * 41, 1),
    "by a row": (lambda xp, a, b: a / b[0], SPREAD, SPREAD),
    "a constant by a row": (lambda xp, a, b: SPREAD.astype("f") / b[0], 1, SPREAD),
    "by a huge element": (lambda xp, a, b: a / b[0, 0], 1e38, 2e38),
    "by a root": (lambda xp, a, b: a / xp.sqrt(b), SPREAD, SPREAD.T),
    "by two numbers": (lambda xp, a, b: a / 1.05e-34 / 1.05e-34, 1e-37, 1),
    "by two arrays": (lambda xp, a, b: a / b / b, 1e-37, 1e-34),
    "by a quotient": (lambda xp, a, b: a / (a / b), 1e30, 1e30),
    "by a huge power": (lambda xp, a, b: xp.rint(a / xp.exp(b)), 1e38, 88),
    "two factors": (lambda xp, a, b: a * 1e30 * xp.full(a.shape, 1e30, "f"), 1e-37, 1),
    "a factor and a row": (lambda xp, a, b: a * 1e30 * b[0], 1e-37, 1e30),
    "two terms": (lambda xp, a, b: (a + 2.0**23) - 2.0**23, SPREAD, 1),
    "a difference and a term": (lambda xp, a, b: (1e8 - a) - 1e8, SPREAD, 1),
    "halves": (lambda xp, a, b: a * 0.5 + b * 0.5, 3e38, 3e38),
    "a mask": (lambda xp, a, b: a * (b > 1), np.nan, SPREAD),
    "inverse functions": (lambda xp, a, b: xp.log(xp.exp(a)) + xp.sqrt(b * b), 100, 1),
    "a root of a square": (lambda xp, a, b: xp.sqrt(a * a), 1e30, 1),
    "a logarithm of a power": (lambda xp, a, b: xp.log(a**b), -2, 3),
    "signed zeros": (lambda xp, a, b: 1 / (a + 0) + 1 / xp.sign(a), -0.0, 1),
    "complex powers of zero": (lambda xp, a, b: (a * 0j) ** (b + 2j * b), 1, np.arange(-4, 4)),
}


def test_compiled_arithmetic_has_numpys_bits(backend):
    arguments = {name: [np.full((8, 8), x, np.float32) for x in case[1:]] for name, case in CASES.items()}
    results = ta.jit(lambda given: {name: CASES[name][0](tnp, *given[name]) for name in CASES})(arguments)
    for name, (function, *_) in CASES.items():
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(results[name], function(np, *arguments[name]), name, strict=True)


def test_single_functions_and_rules_divide_exactly(backend):
    multiples = np.array([49.0, 98.0])
    assert tnp.floor(tnp.asarray(multiples) / 49).tolist() == [1, 2]
    assert (tnp.asarray([1e38, 1e38], "float32") / 2e38).tolist() == [0.5, 0.5]
    assert complex(tnp.asarray(0j) ** (1 + 2j)) == 0
    assert physics.evolve(multiples, lambda u: tnp.floor(u[0] / 49), 1, strategy="shift").tolist() == [1, 2]


@pytest.mark.parametrize("error", [-2, 1])
def test_a_gpus_rough_quotients_are_corrected(error):
    a, b = np.random.default_rng(0).uniform(-9, 9, (2, 200)).astype(np.float32)

    def run(name, *operands, **parameters):
        result = PRIMITIVES[name](*operands, **parameters)
        return (
            (result.view(np.int32) + error * (result != 0)).astype("i").view("f")
            if name == "divide"
            else result
        )

    quotients = AsWritten(lambda x: False, lambda x: x.dtype).apply(run, "divide", [a, b], "gpu")
    np.testing.assert_array_equal(quotients, a / b, strict=True)
