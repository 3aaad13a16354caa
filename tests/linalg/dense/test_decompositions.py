"""`tpuapps.linalg`'s decompositions and solvers against SciPy."""

import inspect
import warnings

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.linalg.matrices import (
    adjoint,
    assert_eigh,
    assert_near,
    assert_qr,
    assert_svd,
    positive_definite,
    random_matrix,
    with_condition,
)
from tpuapps import core, linalg
from tpuapps.linalg.dense import triangular
from tpuapps.linalg.dense.batched import Stacks
from tpuapps.linalg.dense.spectral import SVD
from tpuapps.runtime.planning import planner

DTYPES = st.sampled_from([np.float32, np.float64, np.complex64, np.complex128])
STRATEGIES = ["matmul", "host"]
ASSUMPTIONS = [
    None,
    "gen",
    "sym",
    "her",
    "pos",
    "diagonal",
    "tridiagonal",
    "upper triangular",
    "lower triangular",
]


def on_tpu_plan():
    return ta.config(backend="numpy", plan_for="tpu-v5e")


def assert_same(ours, theirs, slack=1000):
    for mine, expected in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert type(mine) is np.ndarray
        assert mine.dtype.kind == expected.dtype.kind
        if expected.dtype.kind == "i":
            np.testing.assert_array_equal(mine, expected)
        else:
            assert mine.dtype == expected.dtype
            assert_near(mine, expected, slack=slack)


@pytest.mark.parametrize("name", ["solve", "inv", "lu", "cholesky", "qr", "eigh", "svd"])
def test_signatures_extend_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (linalg, scipy.linalg))
    assert [(p.name, p.kind, p.default) for p in theirs.values()] == [
        (p.name, p.kind, p.default) for p in list(ours.values())[: len(theirs)]
    ]


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("strategy", STRATEGIES)
class TestOptions:
    @given(st.integers(2, 6), st.integers(2, 6), DTYPES, st.booleans(), st.booleans())
    def test_lu(self, strategy, height, breadth, dtype, permute_l, p_indices):
        a = random_matrix((2, height, breadth), dtype)
        ours = linalg.lu(a, permute_l, p_indices=p_indices, strategy=strategy)
        assert_same(ours, scipy.linalg.lu(a, permute_l, p_indices=p_indices))

    @given(
        st.integers(1, 6),
        st.integers(1, 6),
        DTYPES,
        st.sampled_from(["full", "economic", "r"]),
        st.booleans(),
    )
    def test_qr(self, strategy, height, breadth, dtype, mode, pivoting):
        a = random_matrix((height, breadth), dtype)
        ours = linalg.qr(a, mode=mode, pivoting=pivoting, strategy=strategy)
        assert_same(ours, scipy.linalg.qr(a, mode=mode, pivoting=pivoting))

    @pytest.mark.parametrize("lower", [False, True])
    def test_cholesky_reads_one_triangle(self, strategy, lower):
        a = (np.tril if lower else np.triu)(positive_definite((4, 4), np.complex128))
        assert_same(linalg.cholesky(a, lower, strategy=strategy), scipy.linalg.cholesky(a, lower))

    @pytest.mark.parametrize("assume_a", ASSUMPTIONS)
    @pytest.mark.parametrize("lower", [False, True])
    def test_solve_reads_only_what_is_assumed(self, strategy, assume_a, lower):
        a, b = random_matrix((4, 4), np.complex128) + 9 * np.eye(4), random_matrix((4, 2))
        np.fill_diagonal(a, a.diagonal().real)
        expected = scipy.linalg.solve(a, b, lower, assume_a=assume_a)
        assert_same(linalg.solve(a, b, lower, assume_a=assume_a, strategy=strategy), expected)
        assert_same(linalg.inv(a, assume_a=assume_a, lower=lower, strategy=strategy) @ b, expected)

    @pytest.mark.parametrize(
        ("left", "right"), [((), ()), ((2,), ()), ((), (2, 3, 4, 1)), ((2, 1), (3, 4, 2))]
    )
    def test_solve_broadcasts(self, strategy, left, right):
        a, b = random_matrix((*left, 4, 4), np.float32), np.ones(right or 4, np.int8)
        assert_same(
            linalg.solve(a, b, transposed=True, strategy=strategy), scipy.linalg.solve(a, b, transposed=True)
        )

    @pytest.mark.parametrize("kind", [1, 2, 3])
    def test_generalized_eigh(self, strategy, target, kind):
        a, b = (
            positive_definite((4, 4), np.complex128) - 9 * np.eye(4),
            1e10 * positive_definite((4, 4), seed=1),
        )
        values, vectors = linalg.eigh(a, b, type=kind, subset_by_index=[1, 2], strategy=strategy)
        expected_values, expected = scipy.linalg.eigh(a, b, type=kind, subset_by_index=[1, 2])
        assert_same((values, np.abs(vectors)), (expected_values, np.abs(expected)))

    def test_eigh_by_value(self, strategy):
        values, vectors = linalg.eigh(np.diag([3, 1, 2, 4]), subset_by_value=(1, 3), strategy=strategy)
        assert_same((values, np.abs(vectors)), (np.array([2.0, 3.0]), np.eye(4)[:, [2, 0]]))

    def test_matrix_rank(self, strategy):
        a = np.stack([random_matrix((6, rank)) @ random_matrix((rank, 5), seed=1) for rank in range(6)])
        np.testing.assert_array_equal(linalg.matrix_rank(a, strategy=strategy), range(6))
        for options in ({"tol": 2.0}, {"rtol": 0.3}):
            ours = linalg.matrix_rank(a, strategy=strategy, **options)
            np.testing.assert_array_equal(ours, np.linalg.matrix_rank(a, **options))

    def test_failures_name_the_matrix(self, strategy, target):
        a = np.stack([np.eye(2), [[1, 2], [2, 4]], np.zeros((2, 2))])
        message = r"the matrix at index \[1\] \(like 1 more\) is "
        for call in (
            lambda: linalg.solve(a, np.ones(2), strategy=strategy),
            lambda: linalg.inv(a, strategy=strategy),
        ):
            with pytest.raises(linalg.LinAlgError, match=message + "singular"):
                call()
        with pytest.raises(linalg.LinAlgError, match=message + "not positive definite"):
            linalg.cholesky(a, strategy=strategy)
        with pytest.raises(linalg.LinAlgError, match="argument b: " + message + "not positive definite"):
            linalg.eigh(np.eye(2), a, strategy=strategy)
        with pytest.raises(linalg.LinAlgError, match="not positive definite"):
            linalg.solve([[1.0, 2.0], [2.0, 1.0]], [1, 1], assume_a="pos", strategy=strategy)

    def test_an_ill_conditioned_system_warns(self, strategy, target):
        with pytest.warns(linalg.LinAlgWarning, match="(?i)ill-conditioned"):
            linalg.solve(scipy.linalg.hilbert(14), np.ones(14), strategy=strategy)


@pytest.mark.exhaustive
def test_compiled(framework):
    a, tall = positive_definite((3, 6, 6)), random_matrix((3, 6, 4), np.float32)
    before = a.copy()
    assert_same(linalg.solve(a, tall), scipy.linalg.solve(a, tall))
    assert_same(linalg.cholesky(a), scipy.linalg.cholesky(a))
    assert_same(linalg.lu(tall), scipy.linalg.lu(tall))
    assert_same(linalg.qr(tall, pivoting=True), scipy.linalg.qr(tall, pivoting=True))
    assert_eigh(a, *linalg.eigh(a))
    assert_svd(tall, *linalg.svd(tall))
    np.testing.assert_array_equal(a, before)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("strategy", ["matmul", "host"])
def test_right_sides_broadcast_on_any_axis(strategy):
    a, b = positive_definite((2, 1, 3, 3)), random_matrix((4, 1, 5, 3, 2))
    assert_same(linalg.solve(a, b, strategy=strategy), np.linalg.solve(a, b))


def test_refinement_reaches_float64(backend):
    a, expected = with_condition(40, 1e5), random_matrix((40, 3))
    with ta.config(plan_for="tpu-v5e"), ta.profile() as profile, warnings.catch_warnings():
        warnings.simplefilter("error")
        solution = linalg.solve(a, a @ expected)
    assert [step.strategy for step in profile.steps] == ["matmul"]
    assert np.abs(solution - expected).max() < 1e-10
    assert np.abs(a @ solution - a @ expected).max() < 1e-14


def test_refinement_says_when_it_cannot():
    a, expected = with_condition(12, 1e11), np.ones(12)
    with (
        on_tpu_plan(),
        pytest.warns(linalg.LinAlgWarning, match="too ill-conditioned to reach float64") as caught,
    ):
        solution = linalg.solve(a, a @ expected)
    assert caught[0].filename == __file__
    assert np.abs(solution - expected).max() < 1e-4


@pytest.mark.parametrize("assume_a", [None, "pos"])
@pytest.mark.filterwarnings("error")
def test_refinement_is_not_hindered_by_scaling(assume_a):
    scales = 10.0 ** np.linspace(-7, 7, 8)
    plain = positive_definite((8, 8))
    with on_tpu_plan():
        inverse = linalg.inv(1e200 * plain * scales * scales[:, None], assume_a=assume_a)
    assert_near(1e200 * inverse * scales * scales[:, None], np.linalg.inv(plain))


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_a_tpu_gets_float64_within_the_range_of_float32(scale):
    a = scale * positive_definite((2, 5, 5), np.complex128)
    with on_tpu_plan():
        decision = planner.decide("svd", SVD.strategies, Stacks((a,)), "auto")
        assert 0.2 < np.abs(decision.pieces[0].load()[0]).max() < 2
        assert_same(linalg.lu(a), scipy.linalg.lu(a))
        assert_same(linalg.cholesky(a), scipy.linalg.cholesky(a))
        assert_qr(a, *linalg.qr(a))
        assert_eigh(a, *linalg.eigh(a))
        assert_svd(a, *linalg.svd(a))


def test_several_panels_on_a_tpu_plan():
    a = random_matrix((140, 131))
    with on_tpu_plan():
        assert_same(linalg.lu(a), scipy.linalg.lu(a))
        assert_qr(a, *linalg.qr(a, mode="economic"))
        assert_same(linalg.cholesky(adjoint(a) @ a), scipy.linalg.cholesky(adjoint(a) @ a))


@pytest.mark.usefixtures("eager")
def test_batches_under_a_memory_limit():
    a = positive_definite((5, 7, 6, 6))
    with ta.config(memory_limit="30kB"), ta.profile() as profile:
        assert_same(linalg.inv(a, strategy="matmul"), np.linalg.inv(a))
    assert profile.steps[0].batches > 3


def test_device_arrays_stay_and_trace(backend):
    a = positive_definite((4, 4))
    factor = linalg.cholesky(tnp.asarray(a), lower=True)
    assert isinstance(factor, ta.Array)
    assert_near(factor, np.linalg.cholesky(a))
    assert_near(ta.jit(lambda a: linalg.solve(a, a[0]))(a), np.eye(4)[0])


def test_a_cpu_leaves_one_large_matrix_to_scipy_and_a_tpu_does_not():
    a = np.eye(600)
    assert [ta.explain(linalg.svd, a, plan_for=name).steps[0].strategy for name in ("cpu", "tpu-v5e")] == [
        "host",
        "matmul",
    ]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty(shape):
    a = np.zeros(shape)
    results = [
        linalg.inv(a),
        linalg.solve(a, a),
        linalg.cholesky(a),
        *linalg.lu(a),
        *linalg.qr(a),
        linalg.eigh(a)[1],
        linalg.svd(a)[0],
    ]
    assert [result.shape for result in results] == [shape] * len(results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.inv(np.ones((2, 3))), ValueError, r"linalg.inv: a must be a square matrix.*\(2, 3\)"),
        (lambda: linalg.svd([[1, np.nan]]), ValueError, r"infs or NaNs.*\[0, 1\]"),
        (lambda: linalg.solve(np.eye(2), [1, np.inf]), ValueError, "b must not contain"),
        (lambda: linalg.solve(np.eye(2), np.ones(3)), ValueError, r"b must be \(2,\)"),
        (lambda: linalg.solve(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "do not broadcast"),
        (lambda: linalg.solve(np.eye(2), np.ones(2), assume_a="nice"), ValueError, "assume_a"),
        (lambda: linalg.lu([["a"]]), TypeError, "array of numbers"),
        (lambda: linalg.qr(scipy.sparse.eye_array(2)), ValueError, "toarray"),
        (lambda: linalg.qr(np.eye(2), mode="reduced"), ValueError, "economic"),
        (lambda: linalg.eigh(np.eye(2), np.eye(3)), ValueError, "but b has"),
        (lambda: linalg.eigh(np.eye(2), subset_by_index=[1, 2]), ValueError, r"within \[0, 1\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_long_batch_of_tiny_matrices(backend):
    a = random_matrix((1500, 3, 3))
    np.testing.assert_allclose(linalg.inv(a, strategy="matmul"), np.linalg.inv(a), rtol=1e-7, atol=1e-10)
    a[1200, :, 1] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[1200\]"):
        linalg.inv(a, strategy="matmul")


def test_cores_share_a_batch_of_small_decompositions(monkeypatch, backend):
    monkeypatch.setattr("tpuapps.linalg.dense.batched.cores", lambda: 2)
    a = random_matrix((900, 4, 4))
    with ta.profile() as profile:
        values = linalg.svd(a, compute_uv=False, strategy="matmul")
    assert profile.steps[0].batches == 2
    np.testing.assert_allclose(values, np.linalg.svd(a, compute_uv=False), atol=1e-13)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("lower", [False, True])
def test_cholesky_never_chooses_between_two_matrices(monkeypatch, lower):
    """XLA on a CPU takes minutes to compile a choice between a large matrix and its transpose."""
    matrices_offered, where = [], core.where

    def recording(condition, *branches):
        matrices_offered.append(sum(np.shape(branch)[-2:] == (7, 7) for branch in branches))
        return where(condition, *branches)

    monkeypatch.setattr(core, "where", recording)
    linalg.cholesky(np.eye(7), lower, strategy="matmul")
    assert max(matrices_offered) == 1


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 6)])
@pytest.mark.parametrize("permute_l", [False, True])
def test_large_factors_come_back_by_columns(monkeypatch, shape, permute_l):
    monkeypatch.setattr(triangular, "_LARGE_SIDE", 3)
    a = random_matrix(shape, np.complex64)
    assert_same(linalg.lu(a, permute_l, strategy="matmul"), scipy.linalg.lu(a, permute_l))
