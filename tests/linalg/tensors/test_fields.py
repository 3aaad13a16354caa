"""Invariants and principal axes against NumPy's eigenvalues."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.linalg.matrices import adjoint, assert_eigh, assert_near, random_matrix
from tpuapps import linalg


def awkward_field(size, dtype):
    """Every pattern of equal and nearly equal values, along the axes and turned, at ordinary and extreme
    scales.
    """
    limits = np.finfo(dtype)
    values = [0, 1, -1, 1 + 4 * limits.eps, 1 + limits.eps**0.5, 2]
    diagonals = np.array(list(itertools.product(values, repeat=size)))[:, :, None] * np.eye(size)
    turns = np.linalg.qr(random_matrix(diagonals.shape)).Q
    turned = turns @ diagonals @ adjoint(turns)
    turned = turned / 2 + adjoint(turned) / 2
    pressed = turned + np.eye(size) / limits.eps**0.5
    return np.stack(
        [diagonals, turned, pressed, turned * limits.max**0.75, turned * limits.tiny**0.6]
    ).astype(dtype)


def check_axes(field):
    values, directions = linalg.principal_axes(field)
    assert_eigh(field, values, directions, slack=20)
    assert np.all(np.diff(values) >= 0)
    np.testing.assert_allclose(np.linalg.det(directions), 1, rtol=1e-5)


@pytest.mark.parametrize(("size", "dtype"), [(3, np.float64), (2, np.float32)])
def test_repeated_values_keep_all_their_digits(backend, size, dtype):
    with ta.config(strict=backend != "numpy"):
        check_axes(awkward_field(size, dtype))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("size", "dtype"), [(3, np.float32), (3, np.float64), (2, np.float64)])
def test_each_plan(target, size, dtype):
    check_axes(awkward_field(size, dtype))


@pytest.mark.usefixtures("eager")
@given(st.sampled_from([2, 3]), st.integers(0, 1000))
def test_small_integer_tensors(size, seed):
    field = np.random.default_rng(seed).integers(-2, 3, (200, size, size))
    check_axes((field + adjoint(field)).astype(float))
    assert_near(linalg.principal_values(field), np.linalg.eigvalsh((field + adjoint(field)) / 2))


@pytest.mark.parametrize("size", [2, 3])
def test_invariants_of_any_tensor(backend, target, size):
    field = 1e20 * random_matrix((4, 5, size, size))
    with ta.config(strict=backend != "numpy"):
        primary, principal = linalg.invariants(field)
    powers = [np.trace(np.linalg.matrix_power(field, n + 1), axis1=-2, axis2=-1) for n in range(size)]
    coefficients = np.array([np.poly(tensor)[1:] for tensor in field.reshape(-1, size, size)]).real
    np.testing.assert_allclose(primary, np.stack(powers, axis=-1), rtol=1e-11)
    np.testing.assert_allclose(principal, coefficients.reshape(4, 5, size) * [-1, 1, -1][:size], rtol=1e-11)


@pytest.mark.usefixtures("eager")
def test_batches_and_gaps_in_the_field():
    field = awkward_field(3, np.float64)[1]
    expected = np.linalg.eigvalsh(field)
    field[3, 0, 1], field[70, 2, 2] = np.nan, np.inf
    expected[[3, 70]] = np.nan
    with ta.config(memory_limit="30kB"), ta.profile() as profile:
        np.testing.assert_allclose(linalg.principal_values(field), expected, atol=1e-14)
    assert profile.steps[0].batches > 3


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_many_batches_at_any_address(offset):
    field = random_matrix((1400, 3, 3))[offset:]
    with ta.config(memory_limit="60kB"):
        np.testing.assert_allclose(linalg.invariants(field).principal[:, 2], np.linalg.det(field), atol=1e-13)


def test_empty_field():
    assert linalg.invariants(np.zeros((0, 3, 3))).principal.shape == (0, 3)
    assert linalg.principal_axes(np.zeros((4, 0, 2, 2))).directions.shape == (4, 0, 2, 2)


def test_bad_input():
    with pytest.raises(ValueError, match="moveaxis"):
        linalg.invariants(np.zeros((3, 3, 10, 10)))
    with pytest.raises(TypeError, match="real values"):
        linalg.principal_values(np.eye(3) * 1j)
