"""`tnp.linalg` against NumPy. TensorFlow, and float64 in a TPU's plan, use the factorisations built here."""

import re

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.linalg.matrices import (
    adjoint,
    assert_eigh,
    assert_near,
    assert_qr,
    assert_svd,
    awkward_stack,
    positive_definite,
    random_matrix,
)
from tpuapps import backends, core
from tpuapps.numpy import linalg
from tpuapps.ops.factor import elimination, factorizations, stacks
from tpuapps.runtime.programs import Call

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
# One narrow and one wide dtype, one real and one complex, keep the number of compilations down.
COMPILED_DTYPES = [np.float64, np.complex64]


@pytest.fixture
def own_factorizations(monkeypatch):
    """The NumPy backend without LAPACK, and with panels so narrow that small matrices have several."""
    missing = frozenset({"lu", "cholesky", "solve_triangular", "qr", "eigh", "eig", "svd"})
    monkeypatch.setattr(backends.load("numpy"), "missing_primitives", missing)
    monkeypatch.setattr(stacks, "PANEL_WIDTH", 3)
    monkeypatch.setattr(elimination, "STRIP_WIDTH", 2)
    with ta.config(backend="numpy"):
        yield


def check_qr(a, mode):
    q, r = linalg.qr(a, mode)
    expected = np.linalg.qr(a, mode)
    assert (q.shape, r.shape) == (expected.Q.shape, expected.R.shape)
    assert_qr(a, q, r)
    assert_near(r[0], expected.R[0], slack=1000)


def check_eigh(a):
    hermitian = a / 2 + adjoint(a) / 2
    assert_eigh(hermitian, *linalg.eigh(np.tril(hermitian)))


def check_svd(a, full):
    result = linalg.svd(a, full_matrices=full)
    assert [part.shape for part in result] == [part.shape for part in np.linalg.svd(a, full_matrices=full)]
    assert_svd(a, *result)


def check_eig(a):
    values, vectors = map(np.asarray, linalg.eig(a))
    assert values.dtype == vectors.dtype == np.result_type(a.dtype, np.complex64)
    scale = a.shape[-1] * np.abs(a).max(axis=(1, 2), keepdims=True)
    assert_near(a @ vectors, vectors * values[:, None], scale=scale)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    distances = np.abs(values[0][:, None] - np.linalg.eigvals(a[0]))
    assert distances.min(axis=0).max() <= 1000 * np.finfo(a.dtype).eps * scale[0].item()


def check_systems(size, dtype):
    a, b = random_matrix((2, size, size), dtype), random_matrix((3, 1, size, 2), dtype, seed=1)
    slack = 20 * np.linalg.cond(a).max()
    assert_near(linalg.solve(a, b), np.linalg.solve(a, b), slack=slack)
    assert_near(linalg.inv(a), np.linalg.inv(a), slack=slack)
    assert_near(linalg.det(a), np.linalg.det(a), slack=slack)
    for ours, theirs in zip(linalg.slogdet(a), np.linalg.slogdet(a), strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, scale=size, slack=slack)
    definite = positive_definite((2, size, size), dtype)
    assert_near(linalg.cholesky(np.triu(definite), upper=True), np.linalg.cholesky(definite, upper=True))


@pytest.mark.parametrize("dtype", COMPILED_DTYPES)
class TestEveryBackend:
    def test_qr(self, backend, dtype):
        check_qr(awkward_stack((7, 5), dtype), "reduced")

    def test_eigh(self, backend, dtype):
        check_eigh(awkward_stack((7, 7), dtype))

    def test_svd(self, backend, dtype):
        check_svd(awkward_stack((5, 7), dtype), True)

    def test_eig(self, backend, dtype):
        check_eig(awkward_stack((5, 5), dtype))

    def test_systems(self, backend, dtype):
        check_systems(5, dtype)


@pytest.mark.usefixtures("own_factorizations")
class TestOwnFactorizations:
    @settings(max_examples=10)
    @given(st.integers(1, 10), st.integers(1, 10), st.sampled_from(DTYPES), st.booleans())
    def test_rectangles(self, height, breadth, dtype, complete):
        a = awkward_stack((height, breadth), dtype)
        check_qr(a, "complete" if complete else "reduced")
        check_svd(a, complete)

    @settings(max_examples=6)
    @given(st.integers(1, 8), st.sampled_from(DTYPES))
    def test_squares(self, size, dtype):
        a = awkward_stack((size, size), dtype)
        check_eigh(a)
        check_eig(a)
        check_systems(size, dtype)

    @pytest.mark.parametrize("shape", [(13, 2), (3, 14)])
    @pytest.mark.parametrize("full", [False, True])
    def test_svd_of_long_matrices(self, shape, full):
        a = awkward_stack(shape, np.complex128)
        check_svd(a, full)
        assert_near(np.asarray(linalg.svdvals(a))[..., None], np.linalg.svdvals(a)[..., None])

    @pytest.mark.parametrize("shape", [(11, 11), (13, 6), (5, 10)])
    def test_lu_takes_lapacks_pivots(self, shape):
        plain, tied, singular = random_matrix((3, *shape))
        tied = np.eye(*shape) - np.tri(*shape, -1)
        singular[:, 2] = 0
        stack = np.stack([plain, tied, singular, plain * 1e300, plain * 1e-300])
        packed, order, swaps = map(np.asarray, factorizations.lu(tnp.asarray(stack)))
        for index, matrix in enumerate(stack):
            expected, pivots, _ = scipy.linalg.lapack.dgetrf(matrix)
            np.testing.assert_allclose(packed[index], expected, rtol=1e-10)
            np.testing.assert_array_equal(
                np.argsort(order[index]), scipy.linalg.lu(matrix, p_indices=True)[0]
            )
            assert swaps[index] == np.sum(pivots != np.arange(len(pivots)))

    def test_eig_balances_a_badly_scaled_matrix(self):
        scales = 10.0 ** np.arange(0, 20, 5)
        plain = random_matrix((4, 4))
        values = np.asarray(linalg.eigvals(plain * scales[:, None] / scales))
        assert np.abs(values[:, None] - np.linalg.eigvals(plain)).min(axis=0).max() < 1e-12


def test_a_tpu_plan_reaches_float64():
    a = awkward_stack((6, 6), np.float64)[[0, 1, 2, 5, 6, 7]]
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        check_eigh(a)
        check_svd(a, False)
        check_qr(a, "reduced")
        check_systems(6, np.float64)


def test_a_tpu_factors_2048_columns_in_528_loop_trips(monkeypatch):
    pytest.importorskip("jax")
    trips = [0]

    def counted(start, stop, body, state):
        trips.append(1)
        state = core.fori_loop(start, stop, body, state)  # which traces its body once
        inner = trips.pop()
        trips[-1] += (stop - start) * inner
        return state

    monkeypatch.setattr(elimination, "fori_loop", counted)
    with ta.config(backend="jax", plan_for="tpu-v5e"):
        stack = np.broadcast_to(np.float32(1), (1, 2048, 2048))
        Call(factorizations.lu, [stack], {}).result_specs(ta.devices()[0])
    assert trips == [528]


@pytest.mark.exhaustive
def test_matrices_of_several_panels(framework):
    a = random_matrix((150, 150))
    assert_near(linalg.inv(a), np.linalg.inv(a), slack=np.linalg.cond(a))
    assert_qr(a, *linalg.qr(a))
    # A hundred and fifty eigenvalues within 1e-9 of two numbers.
    clustered = scipy.linalg.block_diag(np.eye(75), -np.eye(75)) + 1e-10 * (a + a.T)
    basis = np.linalg.qr(a).Q
    check_eigh(basis @ clustered @ basis.T)


def test_singular_and_indefinite_matrices_raise(backend):
    a = random_matrix((2, 5, 5))
    a[1, 3] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"linalg.inv: the matrix at index \[1\] is singular"):
        linalg.inv(a)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        linalg.solve(a, np.ones((3, 1, 5, 2)))
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        linalg.cholesky(a, upper=True)
    assert [float(part[1]) for part in (linalg.det(a), *linalg.slogdet(a))] == [0, 0, -np.inf]


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_compiled_code_names_the_failed_matrix(backend, function):
    a, compiled = np.array([[[4.0, 0], [0, 1]], [[1, 1], [1, 1]]]), ta.jit(lambda a: function(a))
    assert_near(np.asarray(compiled(a + np.eye(2))), getattr(np.linalg, function.__name__)(a + np.eye(2)))
    with pytest.raises(np.linalg.LinAlgError, match=r"at index \[1\]"):
        compiled(a)


def test_a_non_finite_matrix_gives_nan_and_spoils_no_other(backend):
    a = awkward_stack((5, 7), np.float64)
    a[1, 0, 0], a[2, 4, 4] = np.inf, np.nan
    values = np.asarray(linalg.svd(a).S)
    assert np.isnan(values[1:3]).all()
    assert_near(values[0], np.linalg.svdvals(a[0]))


def test_determinant_whose_partial_products_overflow():
    with ta.config(backend="numpy"):
        assert float(linalg.det(np.diag([1e200, 1e200, -1e-300]))) == pytest.approx(-1e100)


TALL = random_matrix((2, 4, 3))
LOW_RANK = TALL[:, :, :2] @ TALL[:, :2, :]
COUNTS = np.arange(18, dtype=np.int8).reshape(2, 3, 3)
CALLS = [
    *(
        ("vector_norm", (TALL * 1j,), {"ord": ord, "axis": (0, 2)})
        for ord in (2, 1, 0, 3, -1, np.inf, -np.inf)
    ),
    *(("matrix_norm", (TALL,), {"ord": ord, "keepdims": True}) for ord in ("fro", "nuc", 1, -2, 2, np.inf)),
    ("norm", (COUNTS,), {}),
    ("norm", (TALL, -1, (2, 0), True), {}),
    ("norm", (TALL, 1, 1), {}),
    *(("diagonal", (TALL,), {"offset": offset}) for offset in (0, 1, -2, 5)),
    ("trace", (COUNTS,), {"offset": -1}),
    ("trace", (COUNTS,), {"dtype": np.float32}),
    ("outer", (COUNTS[0, 1], TALL[0, 0]), {}),
    ("cross", (COUNTS, COUNTS[0, :, :1]), {"axis": -2}),
    *(("matrix_power", (COUNTS, n), {}) for n in (0, 1, 6)),
    ("matrix_power", (TALL[:, :3], -3), {}),
    ("matrix_rank", (LOW_RANK,), {}),
    ("matrix_rank", (TALL,), {"rtol": np.array([0.9, 1e-3])}),
    ("matrix_rank", (TALL, 1.0), {}),
    ("matrix_rank", (np.zeros(3),), {}),
    ("pinv", (LOW_RANK,), {}),
    ("pinv", (TALL,), {"rtol": 0.6}),
    ("lstsq", (TALL[0], TALL[1]), {}),
    ("lstsq", (TALL[0].T, np.ones(3)), {}),
    ("solve", (np.eye(3, dtype=np.float32), COUNTS[0, 1]), {}),
    ("solve", (random_matrix((2, 1, 3, 3)), random_matrix((4, 1, 5, 3, 2))), {}),
    ("qr", (TALL, "r"), {}),
    ("eigvalsh", (TALL[:, :3], "U"), {}),
]
EMPTY_CALLS = [
    *(
        (name, (np.zeros(shape),), {})
        for name in ("det", "slogdet", "inv", "cholesky", "eigh", "pinv")
        for shape in [(2, 0, 0), (0, 2, 2)]
    ),
    *((name, (np.zeros(shape),), {}) for name in ("svd", "qr", "matrix_norm") for shape in [(3, 0), (0, 3)]),
    ("qr", (np.zeros((3, 0)), "complete"), {}),
    ("solve", (np.eye(2), np.zeros((2, 0))), {}),
    ("solve", (np.eye(2), np.zeros((0, 2, 1))), {}),
    ("eig", (np.zeros((2, 0, 0), complex),), {}),
    ("svd", (np.zeros((0, 2, 3)), False), {}),
]


@pytest.mark.parametrize(("name", "args", "options"), CALLS + EMPTY_CALLS)
def test_matches_numpy(name, args, options):
    with ta.config(backend="numpy"):
        assert_same(getattr(linalg, name)(*args, **options), getattr(np.linalg, name)(*args, **options))


@pytest.mark.exhaustive
def test_matches_numpy_when_compiled(framework):
    # One program holds them all. The SVD has been compiled above, so one of its users is enough.
    uses_svd = ("matrix_norm", "matrix_rank", "pinv", "lstsq")
    calls = [call for call in CALLS if call[0] not in uses_svd] + [("pinv", (LOW_RANK,), {})] + EMPTY_CALLS

    @ta.jit
    def call_all(firsts):
        pairs = zip(firsts, calls, strict=True)
        return [getattr(linalg, name)(first, *args[1:], **options) for first, (name, args, options) in pairs]

    results = call_all([tnp.asarray(args[0]) for _, args, _ in calls])
    for ours, (name, args, options) in zip(results, calls, strict=True):
        assert_same(ours, getattr(np.linalg, name)(*args, **options))


def assert_same(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True) if isinstance(theirs, tuple) else [(ours, theirs)]:
        assert isinstance(mine, ta.Array)
        assert mine.shape == np.shape(expected)
        assert mine.dtype == np.asarray(expected).dtype or (np.ndim(expected) == 0 and mine.dtype == np.int64)
        np.testing.assert_allclose(np.asarray(mine), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("inv", (np.ones((2, 3)),), np.linalg.LinAlgError, r"square matrix.*shape \(2, 3\)"),
        ("svd", (np.ones(3),), np.linalg.LinAlgError, r"must be a matrix.*shape \(3,\)"),
        ("det", (np.eye(2, dtype=np.float16),), TypeError, "float16"),
        ("solve", (np.eye(2), np.ones(3)), ValueError, r"b must be \(2,\)"),
        ("qr", (np.eye(2), "raw"), ValueError, "mode must be"),
        ("eigh", (np.eye(2), "X"), ValueError, "UPLO"),
        ("matrix_power", (np.eye(2), 0.5), TypeError, "integer"),
        ("solve", (np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "do not broadcast"),
        ("cross", (np.ones(2), np.ones(2)), ValueError, "3 elements"),
        ("outer", (np.eye(2), np.ones(2)), ValueError, "two vectors"),
        ("norm", (np.eye(2), 3), ValueError, "ord must be"),
    ],
)
def test_bad_input(name, args, error, message):
    with ta.config(backend="numpy"), pytest.raises(error, match=message):
        getattr(linalg, name)(*args)


def test_has_every_name_of_the_standard():
    import array_api_strict

    for name in {*array_api_strict.linalg.__all__, "eig", "eigvals"}:
        assert callable(getattr(tnp.linalg, name))


def test_a_square_svd_compiles_for_a_tpu(tpu_compiler_present):
    plan = ta.explain(ta.jit(tnp.linalg.svd), np.eye(4, dtype=np.float32), plan_for="tpu-v5e", compile=True)
    assert plan.estimated_cycles > 0


def test_jax_never_gets_a_batch_that_it_would_share_among_threads(tmp_path, framework):
    """Two such calls at once, from one program or from two threads, would hang on two cores."""
    if framework != "jax":
        pytest.skip("only JAX calls LAPACK from a thread pool")
    a = random_matrix((53, 20, 20))

    def decompose(x):
        return linalg.inv(x), linalg.svdvals(x)

    for function, x in (
        (ta.jit(decompose), a),
        (ta.vmap(ta.vmap(decompose)), a[:52].reshape(2, 2, 13, 20, 20)),
    ):
        ta.export(function, x, path=tmp_path / "program.mlir")
        calls = re.findall(
            r"@lapack_d(\w+?)_ffi.* : \(tensor<(\S*)x20x20x", (tmp_path / "program.mlir").read_text()
        )
        assert set(calls) == {("getrf", "18"), ("trsm", "18"), ("gesdd", "2")}
        inverse, singular_values = function(x)
        np.testing.assert_allclose(inverse, np.linalg.inv(x), atol=1e-9)
        np.testing.assert_allclose(singular_values, np.linalg.svd(x, compute_uv=False), atol=1e-12)


def test_a_tpu_plan_eliminates_in_a_large_matrix_itself(monkeypatch, backend):
    monkeypatch.setattr(factorizations, "_LONGEST_UNROLLED_SIDE", 16)
    names, bind = set(), core.bind
    monkeypatch.setattr(core, "bind", lambda name, *a, **k: names.add(name) or bind(name, *a, **k))
    a = (random_matrix((20, 20)) + 9 * np.eye(20)).astype(np.float32)
    with ta.config(plan_for="tpu-v5e"):
        determinant = ta.jit(linalg.det)(a)
    assert "lu" not in names
    np.testing.assert_allclose(determinant, np.linalg.det(a.astype(float)), rtol=1e-5)


def test_an_empty_batch_has_no_singular_matrix(backend):
    a, b = np.zeros((2, 2)), np.zeros((0, 2, 1))
    assert tnp.linalg.solve(a, b).shape == np.linalg.solve(a, b).shape
