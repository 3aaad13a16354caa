"""``linalg.cg``, against SciPy and dense solves."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg as scipy_linalg

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tpuapps import linalg, physics


def system(size=12, dtype=np.float64):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((size + 1, size)) + 1j * rng.standard_normal((size + 1, size))
    values = (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)
    return values[1:] @ values[1:].conj().T + size * np.eye(size, dtype=dtype), values[0]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda a: lambda x: a @ x])
def test_each_kind_of_operator(backend, form, dtype):
    a, b = system(dtype=dtype)
    tolerance = 100 * np.finfo(dtype).eps
    x, info = linalg.cg(form(a), b, rtol=tolerance, M=form(np.diag(1 / np.diag(a))))
    assert (info, type(x), x.dtype) == (0, np.ndarray, dtype)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=tolerance)


@pytest.mark.parametrize(
    "options", [{"maxiter": 3}, {"atol": 0.3}, {"x0": np.ones(12)}, {"rtol": 0, "atol": 1e-3}, {"atol": 100}]
)
def test_it_stops_where_scipy_does(options):
    a, b = system()
    with ta.config(backend="numpy"):
        ours, theirs = linalg.cg(a, b[:, None], **options), scipy_linalg.cg(a, b[:, None], **options)
        assert linalg.cg(scipy_linalg.aslinearoperator(a), b, **options)[1] == ours[1] == theirs[1]
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-12)


def test_right_sides_that_are_zero_or_tiny():
    a, b = system(dtype=np.float32)
    with ta.config(backend="numpy"):
        x, info = linalg.cg(a, 0 * b, x0=b)
        assert (x.any(), info) == (False, 0)
        np.testing.assert_allclose(linalg.cg(a, b * 1e-30)[0] * 1e30, np.linalg.solve(a, b), atol=1e-5)


def test_a_stencil_as_the_operator_sees_the_current_value_of_what_it_reads(backend):
    b, state = np.random.default_rng(0).random((6, 7)), {}

    def screened(u):
        return state["mass"] * u - physics.laplace(u)

    for state["mass"] in (1.0, 3.0):
        np.testing.assert_allclose(screened(linalg.cg(screened, b, rtol=1e-12)[0]), b, atol=1e-10)


def test_gradients_reach_the_matrix_and_what_a_function_reads(framework):
    def loss(root, b, shift):
        a = root @ root.T
        x, _ = linalg.cg(a, b, rtol=1e-13)
        y, _ = linalg.cg(lambda v: a @ v + shift * v, x, rtol=1e-13, M=lambda v: v / shift)
        return tnp.sum(y**2)

    assert_gradient(loss, *system(5), np.float64(30))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("square matrix and a vector", (np.ones((2, 3)), [1, 2])),
        ("infs or NaNs", (np.eye(2), [1, np.nan])),
        ("x0 has shape", (np.eye(2), [1, 2], [1, 2, 3])),
        ("must give an array like b", (lambda x: x[1:], [1, 2])),
        ("must give an array like b", (lambda x: 1j * x, [1, 2])),
    ],
)
def test_bad_input(message, arguments):
    with pytest.raises(ValueError, match=message), ta.config(backend="numpy"):
        linalg.cg(*arguments)
