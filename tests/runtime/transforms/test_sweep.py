"""The public functions' gradients against central differences, also at special cases of their formulae."""

import os

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS
from tests.gradients import assert_gradient
from tpuapps import core, linalg, ops, physics

rng = np.random.default_rng(0)
V, W = rng.uniform(0.1, 0.9, (2, 5))
M, N = rng.normal(size=(2, 4, 4))
T, G = rng.normal(size=(5, 3)), rng.normal(size=(6, 7))
Z, C = M + 1j * N, T + 1j * T[::-1] ** 2
HOLES = np.where(T > 0.9, np.nan, 0)
IDS = np.array([2, 0, 2, -1, 0])
la = tnp.linalg


def each(names, call, module=tnp):
    """A function that calls several of the module's, so that one program serves all."""
    functions = [getattr(module, name) for name in names.split()]
    return lambda *args: [call(function, *args) for function in functions]


def plain(function, *args):
    return function(*args)


def definite(m):
    return m @ tnp.conj(m.T) + np.eye(len(m))


def projectors(vectors):
    """What does not depend on the sign or phase of a column."""
    return vectors[:, None] * tnp.conj(vectors)


def by_value(values, vectors):
    order = tnp.argsort(tnp.real(values) + 0.1 * tnp.imag(values))
    return values[order], projectors(vectors[:, order])


def rank_one_terms(u, s, vh):
    return s, u[:, None] * vh.T


def triangles(q, r):
    return q[:, None] * r.T


def writes(x, y):
    u = x.copy()
    u[1:3] *= y[:2]
    u[[0, 4]] = y[3:]
    return u, [getattr(x.at[np.array([1, 3, 1, 0, 4])], how)(y) for how in ("add", "multiply", "min", "max")]


def convolved(x, w):
    return core.conv(
        x.reshape(1, 6, 7, 1) * W[:2], w.reshape(2, 2, 2, 2), strides=(2, 3), padding=[(1, 0), (0, 2)]
    )


ANALYTIC = "acos asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 sin sinh sqrt tan tanh"
OTHER_UNARY = "abs angle conj imag negative positive real reciprocal sign square"
SEMIRINGS = [name for name in ops.SEMIRINGS if name != "or-and"]
MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
CASES = {
    "unary": (each(f"{ANALYTIC} {OTHER_UNARY} erf erfc ceil floor rint round trunc", plain), V),
    "acosh": (each("acosh", lambda f, x, z: (f(x + 1), f(z))), V, Z),
    "complex": (each(f"{ANALYTIC} {OTHER_UNARY}", plain), Z),
    "complex on the real axis": (each(ANALYTIC, plain), V + 0j),
    "at zero": (each("asin atan cos erf erfc exp expm1 log1p sin square tanh", plain), np.zeros(2)),
    "whole logarithms": (each("log2 log10", plain), np.array([1.0, 8.0, 100.0])),
    "binary": (
        each("add atan2 copysign divide floor_divide hypot logaddexp maximum minimum multiply", plain),
        V,
        -W,
    ),
    "more binary": (
        each("pow remainder subtract", plain),
        V,
        W,
    ),
    "complex binary": (each("divide multiply pow", plain), Z, Z.T),
    "equal operands": (each("hypot logaddexp atan2 pow", plain), V, V),
    "one operand of zero": (
        lambda x, y: (tnp.hypot(x, y), y**x, x**2, tnp.logaddexp(x, y), (y + 1j) ** x),
        0 * V,
        W,
    ),
    "choices": (each("clip where", lambda f, x, y: f(x > y if f is tnp.where else x, y / 2, 0.7)), V, W),
    "reductions": (
        each("sum prod mean var std max min median cumsum cumprod sort diff", lambda f, x: f(x, axis=0)),
        T,
    ),
    "products with a zero": (each("prod cumprod cumulative_prod cumulative_sum", plain), V * (IDS != -1)),
    "skipping NaN": (
        each(
            "nansum nanprod nancumsum nancumprod nanmax nanmin nanmean nanvar nanstd nanmedian",
            lambda f, x: f(x + HOLES, axis=0),
        ),
        T,
    ),
    "quantiles": (
        each("quantile percentile nanquantile nanpercentile", lambda f, x, q: f(x, q, axis=0)),
        T,
        W,
    ),
    "covariance": (each("cov corrcoef", plain), T),
    "samples": (each("gradient trapezoid", lambda f, y, x: f(y, tnp.cumsum(x))), V, W),
    "interpolation": (each("interp", lambda f, x, p, y: f(4 * x, tnp.cumsum(p), y)), V, W, V),
    "level interpolation": (lambda x, y: tnp.interp(x, np.linspace(0, 1, 5), y), V, np.zeros(5)),
    "polynomials": (
        each("polyfit polyval", lambda f, x, y: f(x, y, 2) if f is tnp.polyfit else f(x, y)),
        V,
        W,
    ),
    "products": (each("matmul dot outer kron tensordot vecdot", plain), Z, N),
    "cross": (each("cross", plain), T, T**2),
    "einsum": (each("einsum", lambda f, a, b: (f("ij,ik,ik->kj", a, b, b), f("ii", a @ b.T))), T, T**2),
    "convolution": (each("convolve correlate", lambda f, x, y: f(x, y[:3], "full")), V, W),
    "strided convolution": (convolved, G, M),
    "shapes": (
        each("flip ravel squeeze tril triu diag diagonal trace permute_dims matrix_transpose unstack", plain),
        M,
    ),
    "joins": (each("concat stack hstack vstack", lambda f, a, b: f([a, b])), M, N),
    "repeats": (each("roll repeat tile", lambda f, x: f(x, 2)), T),
    "padding": (
        each(
            "pad",
            lambda f, x, c: [f(x, 2, constant_values=c), *(f(x, 2, m) for m in ("edge", "reflect", "wrap"))],
        ),
        T,
        V[0],
    ),
    "gathers": (each("take take_along_axis", lambda f, x: f(x, IDS, 0)), V),
    "creation": (
        each("linspace", lambda f, a, b: (f(a, b, 4), tnp.full(2, a), tnp.meshgrid(a * V, W))),
        V[0],
        W[0],
    ),
    "writes": (writes, V, W),
    "weighted counts": (each("bincount", lambda f, w: f(abs(IDS), w, length=3)), V),
    "complex transforms": (
        each("fft ifft fft2 ifft2 fftn ifftn irfft irfft2 irfftn hfft fftshift ifftshift", plain, tnp.fft),
        C,
    ),
    "real transforms": (each("rfft rfft2 rfftn ihfft", lambda f, x: (f(x), f(x.T)), tnp.fft), G),
    "odd inverse transform": (lambda z: tnp.fft.irfft(z, 5), C),
    "norms": (each("norm", lambda f, x: [f(x, order) for order in (None, 1, 2, "nuc", np.inf)], la), T),
    "systems": (each("inv det slogdet pinv", plain, la), Z),
    "solve": (each("solve lstsq", plain, la), M, N),
    "least squares": (lambda a, b: (la.lstsq(a, b), la.pinv(a.T)), T, V),
    "equal singular values": (lambda a: (la.pinv(a), la.lstsq(a, V[:3])[0], la.eigvalsh(a).sum()), np.eye(3)),
    "singular determinants": (la.det, np.array([[[1.0, 2], [2, 4]], [[0, 1], [0, 3]], [[0, 0], [0, 0]]])),
    "matrix power": (each("matrix_power", lambda f, x: f(x, -2), la), M),
    "cholesky": (each("cholesky", lambda f, x: f(definite(x)), la), Z),
    "qr": (each("qr", lambda f, z, x: [triangles(*f(z)), triangles(*f(x.T))], la), C, T),
    "eigh": (each("eigh", lambda f, z: by_value(*f(z)), la), Z),
    "eig": (each("eig", lambda f, x: by_value(*f(x)), la), M),
    "svd": (
        each("svd", lambda f, z, x: [rank_one_terms(*f(y, False)) for y in (z, x.T)] + [f(x).S], la),
        C,
        T,
    ),
    "ops.matmul": (lambda a, b: (ops.matmul(a, b), ops.matmul(M, b)), Z, N),
    "ops.semiring_matmul": (
        lambda a, b: [ops.semiring_matmul(a, b, name, a / 2) for name in SEMIRINGS],
        M,
        N,
    ),
    "ops.segment_sum": (
        lambda x, z: [
            ops.segment_sum((x + HOLES, z, None), IDS, 4, skip_nan=True, strategy=s)
            for s in ("scatter", "matmul")
        ],
        T,
        C,
    ),
    "ops.segment_max": (lambda x: [f(x, IDS, 3)[::2] for f in (ops.segment_min, ops.segment_max)], T),
    "ops.histogram": (lambda x, w: ops.histogram(x, 3, (0, 1), w), V, W),
    "ops.cumsum": (lambda z: [ops.cumsum(z, 0, strategy=s) for s in ("scan", "matmul")], C),
    "ops.dft": (lambda z: ops.dft(z, None, strategy="matmul"), C),
    "ops.conv": (
        lambda x, w: [ops.conv(x, w, mode="same", stride=2, strategy=s) for s in ("shift", "conv", "matmul")],
        G,
        T,
    ),
    "linalg.solve": (
        lambda a, b: [linalg.solve(definite(a), b, assume_a="pos"), linalg.solve(a, b), linalg.inv(a)],
        Z,
        N,
    ),
    "linalg.lu": (lambda x: [linalg.lu(x), linalg.lu(x.T)], T),
    "linalg.qr": (lambda x: triangles(*linalg.qr(x, mode="economic", pivoting=True)[:2]), T),
    "linalg.eigh": (lambda a, b: by_value(*linalg.eigh(a, definite(b))), M, N),
    "linalg.svd": (lambda x: (linalg.svd(x, compute_uv=False), linalg.cholesky(x.T @ x)), T),
    "linalg.knn": (lambda p, q: linalg.knn(p, q, 2), T, M[:, :3]),
    "linalg.mode_product": (lambda x, m: linalg.mode_product(x, m, 0), M, N),
    "tensor fields": (
        lambda x: (linalg.invariants(x), linalg.principal_values(x), projectors(linalg.principal_axes(x)[1])),
        T[:3],
    ),
    "pure shear": (linalg.principal_values, np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 0]])),
    "filters": (each("laplace sobel uniform_filter gradient", plain, physics), G),
    "vector calculus": (each("divergence curl", lambda f, x: f([x, x**2], boundary="periodic"), physics), G),
    "filter modes": (lambda x: [physics.gaussian_filter(x, 0.7, mode=mode, cval=2) for mode in MODES], G),
    "filter weights": (each("correlate convolve", plain, physics), G, T),
    "line weights": (each("correlate1d convolve1d", plain, physics), G, np.zeros(3)),
    "filter strategies": (
        lambda x, w: [physics.correlate(x, w, strategy=s) for s in ("conv", "matmul", "spectral")],
        G,
        T,
    ),
}
# All cases take many minutes to compile. These guard the rules and the special values, each where it matters.
SAMPLE = {
    ("jax", "cpu"): (
        "whole logarithms",
        "level interpolation",
        "singular determinants",
        "line weights",
        "svd",
    ),
    ("jax", "tpu-v5e"): ("ops.matmul", "ops.segment_max", "ops.histogram"),
    ("tensorflow", "cpu"): (
        "writes",
        "strided convolution",
        "reductions",
        "einsum",
        "one operand of zero",
        "solve",
    ),
}


@pytest.mark.skipif(not os.environ.get("TPUAPPS_TEST_GRADIENTS"), reason="set TPUAPPS_TEST_GRADIENTS=1")
@pytest.mark.parametrize("name", CASES)
def test_against_central_differences(framework, target, name):
    assert_gradient(*CASES[name])


@pytest.mark.parametrize(
    ("backend", "plan", "name"),
    [(*place, name) for place in SAMPLE for name in SAMPLE[place] if place[0] in BACKENDS],
)
def test_a_sample(backend, plan, name):
    pytest.importorskip(backend)
    with ta.config(backend=backend, plan_for=plan, strict=True):
        assert_gradient(*CASES[name])


def test_slopes_where_a_formula_has_a_special_case(framework):
    def total(x, z):
        powers = np.arange(3.0)
        return tnp.sum(x**powers + tnp.real(z**powers)) + tnp.remainder(x, -2)

    assert ta.grad(total, (0, 1))(0.0, 0j) == (2, 1)


def test_second_derivatives_at_equal_operands(framework):
    curvature = ta.grad(ta.grad(lambda x: tnp.logaddexp(x, 1.0) + tnp.hypot(x, 1.0)))
    assert curvature(1.0) == pytest.approx(0.25 + 2**-1.5)


def test_a_quantised_product_has_the_slope_of_the_exact_one(framework):
    gradient = ta.grad(lambda a: tnp.sum(ops.matmul(a, N, precision="int8") * M))(M)
    np.testing.assert_allclose(gradient, M @ N.T, atol=0.02 * np.abs(M @ N.T).max())


WITHOUT_DERIVATIVE = {
    "completed basis": lambda x: la.svd(x).U,
    "kmeans": lambda x: linalg.kmeans(x, 2)[0],
    "cp": lambda x: linalg.cp(x, 1).weights,
    "tucker": lambda x: linalg.tucker(x, 1)[0],
    "sigma": lambda x: physics.gaussian_filter(G, x[0, 0]),
    "cval": lambda x: physics.laplace(G, mode="constant", cval=x[0, 0]),
    "dx": lambda x: physics.gradient(G, x[0, 0]),
}


@pytest.mark.skipif("jax" not in BACKENDS, reason="JAX is not being tested")
@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_what_has_no_derivative_raises(name):
    pytest.importorskip("jax")
    with ta.config(backend="jax"), pytest.raises((TypeError, ta.UnsupportedError)):
        ta.grad(lambda x: tnp.sum(WITHOUT_DERIVATIVE[name](x)))(abs(T))
