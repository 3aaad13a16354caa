"""Mode products, CP and Tucker against TensorLy."""

import numpy as np
import pytest

import tpuapps as ta
from tests.linalg.matrices import assert_orthonormal_columns, random_matrix
from tpuapps import linalg

tensorly = pytest.importorskip("tensorly")
decomposition = pytest.importorskip("tensorly.decomposition")


def low_rank(shape, rank, noise=0.0):
    factors = [random_matrix((size, rank), seed=mode) for mode, size in enumerate(shape)]
    return tensorly.cp_to_tensor((np.ones(rank), factors)) + noise * random_matrix(shape, seed=9)


def error(approximation, tensor):
    return np.linalg.norm(approximation - tensor) / np.linalg.norm(tensor)


@pytest.mark.parametrize("mode", [0, 1, -1])
def test_mode_product(backend, mode):
    tensor = random_matrix((4, 4, 4))
    for matrix in (random_matrix((2, 4)), np.arange(4)):
        expected = tensorly.tenalg.mode_dot(tensor, matrix, mode % 3)
        np.testing.assert_allclose(
            linalg.mode_product(tensor, matrix, mode, strategy="matmul"), expected, atol=1e-13
        )


@pytest.mark.exhaustive
def test_cp_and_tucker_fit_as_well_as_tensorly(backend):
    tensor = low_rank((9, 8, 7), 3, noise=0.05)
    with ta.config(strict=backend != "numpy"):
        cp, tucker = linalg.cp(tensor, 3, tol=1e-12), linalg.tucker(tensor, 3, tol=1e-12)
    theirs = decomposition.parafac(tensor, 3, n_iter_max=500, tol=1e-12, normalize_factors=True)
    assert error(tensorly.cp_to_tensor(cp), tensorly.cp_to_tensor(theirs)) < 1e-5
    np.testing.assert_allclose(cp.weights, np.sort(theirs.weights)[::-1], rtol=1e-4)
    expected = tensorly.tucker_to_tensor(decomposition.tucker(tensor, (3, 3, 3), tol=1e-12))
    assert error(tensorly.tucker_to_tensor(tucker), expected) < 1e-6
    for factor in tucker.factors:
        assert_orthonormal_columns(factor)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("shape", "dtype", "scale"),
    [((6, 5), float, 1e200), ((5, 4, 3, 4), np.float32, 1e-30), ((7, 6, 5), float, 1)],
)
def test_an_exact_model_is_recovered(shape, dtype, scale):
    tensor = low_rank(shape, 2)
    for fit in (linalg.cp, linalg.tucker):
        recovered = fit((tensor * scale).astype(dtype), 2, tol=0).to_tensor()
        assert recovered.dtype == dtype
        assert error(recovered / scale, tensor) < 100 * np.finfo(dtype).eps


def test_on_a_tpu_plan():
    tensor = low_rank((5, 4, 3), 2)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert error(linalg.tucker(tensor, 2).to_tensor(), tensor) < 1e-13
        assert error(linalg.cp(tensor, 2, init="random", tol=1e-5).to_tensor(), tensor) < 1e-3


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("fit", [linalg.cp, linalg.tucker])
def test_slabs_give_the_same_model(fit):
    tensor = low_rank((21, 10, 9), 2, noise=0.1)
    whole = fit(tensor, 2, max_iter=3, tol=0)
    with ta.config(memory_limit="35kB"), ta.profile() as profile:
        in_slabs = fit(tensor, 2, max_iter=3, tol=0)
    assert profile.steps[-1].batches > 30
    assert error(in_slabs.to_tensor(), whole.to_tensor()) < 1e-12


@pytest.mark.usefixtures("eager")
def test_ranks_beyond_what_the_tensor_needs():
    tensor = low_rank((8, 2, 2), 1)
    assert error(linalg.cp(tensor, 5).to_tensor(), tensor) < 1e-6
    model = linalg.tucker(tensor, (6, 1, 2))
    assert model.core.shape == (6, 1, 2)
    assert error(model.to_tensor(), tensor) < 1e-14
    assert not linalg.cp(np.zeros((2, 3, 4)), 2).to_tensor().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.cp(np.ones(3), 1), "two axes"),
        (lambda: linalg.cp(np.full((2, 2), np.nan), 1), "NaNs"),
        (lambda: linalg.tucker(np.ones((2, 3)), (2, 4)), r"rank\[1\] is 4"),
        (lambda: linalg.tucker(np.ones((2, 3)), (1, 1, 1)), "one rank or 2"),
        (lambda: linalg.mode_product(np.ones((2, 3)), np.ones((3, 2)), 1), "3 columns"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
