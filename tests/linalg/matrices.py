"""Test matrices, and checks that hold for any valid decomposition."""

import numpy as np


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def random_matrix(shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return values.astype(dtype)


def positive_definite(shape, dtype=np.float64, seed=0):
    root = random_matrix(shape, dtype, seed)
    return root @ adjoint(root) + shape[-1] * np.eye(shape[-1], dtype=dtype)


def with_condition(size, condition, seed=0):
    left, right = (np.linalg.qr(random_matrix((size, size), seed=seed + n)).Q for n in range(2))
    return left * np.geomspace(1, 1 / condition, size) @ right


def awkward_stack(shape, dtype):
    """Matrices that break naive decompositions, in one stack so that they share a compiled program."""
    plain = random_matrix(shape, dtype)
    limits = np.finfo(dtype)
    graded = plain * np.geomspace(1, limits.eps**2, shape[1]).astype(limits.dtype)
    rank_one = plain[:, :1] * plain[:1]
    shift = np.roll(np.eye(*shape), 1, axis=1)
    special = [np.zeros(shape), np.eye(*shape), np.ones(shape), np.eye(*shape, k=1), shift]
    huge, tiny = plain * limits.max**0.75, plain * limits.tiny**0.75
    return np.stack([plain, graded, rank_one, huge, tiny, *special]).astype(dtype)


def assert_near(actual, expected, *, scale=None, slack=100):
    """Equal to `slack` roundings of each matrix's largest entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if scale is None:
        scale = np.max(np.abs(expected), axis=tuple(range(expected.ndim))[-2:], keepdims=True, initial=0)
    error = np.abs(actual - expected)
    bound = slack * float(np.finfo(actual.dtype).eps) * np.asarray(scale, np.float64)
    assert np.all(error <= bound), (
        f"errors reach {np.max(error / np.maximum(bound, 1e-320)):.3g} times the bound"
    )


def assert_orthonormal_columns(x, slack=100):
    x = np.asarray(x)
    gram = adjoint(x) @ x
    assert_near(gram, np.broadcast_to(np.eye(x.shape[-1]), gram.shape), slack=slack)


def assert_qr(a, q, r):
    q, r = np.asarray(q), np.asarray(r)
    assert q.dtype == r.dtype == a.dtype
    assert not np.tril(r, -1).any()
    assert_orthonormal_columns(q)
    assert_near(q @ r, a)


def assert_eigh(a, values, vectors, slack=100):
    values, vectors = np.asarray(values), np.asarray(vectors)
    expected = np.linalg.eigvalsh(a)
    assert (values.dtype, vectors.dtype) == (expected.dtype, a.dtype)
    scale = np.abs(expected).max(axis=-1)[..., None, None]
    assert_near(values[..., None], expected[..., None], scale=scale, slack=slack)
    assert_near(a @ vectors, vectors * values[..., None, :], scale=scale, slack=slack)
    assert_orthonormal_columns(vectors, slack)


def assert_svd(a, left, values, right, slack=100):
    left, values, right = map(np.asarray, (left, values, right))
    expected = np.linalg.svdvals(a)
    assert (left.dtype, values.dtype) == (a.dtype, expected.dtype)
    rank, scale = values.shape[-1], expected[..., :1, None]
    assert_near(values[..., None], expected[..., None], slack=slack)
    assert_near(left[..., :rank] * values[..., None, :] @ right[..., :rank, :], a, scale=scale, slack=slack)
    assert_orthonormal_columns(left, slack)
    assert_orthonormal_columns(adjoint(right), slack)
