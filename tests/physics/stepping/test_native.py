"""Rules as machine code, against the same rules in NumPy."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import assert_close, examples, noise
from tpuapps import core, physics
from tpuapps.physics import Dirichlet, Neumann, Probe, Robin, Series, Source
from tpuapps.physics.stepping.native import strategy, tiles

pytest.importorskip("numba")
pytestmark = pytest.mark.usefixtures("on_numpy")

SIDES = st.sampled_from(
    ["nearest", "mirror", "reflect", "constant", Dirichlet(1.5), Neumann(0.5), Robin(0.7, 2)]
)


def drawn_run(draw):
    """Three fields, each left alone, copied, shifted or summed in each stage, with points anywhere."""
    shape = draw(st.sampled_from([(700,), (61, 75), (1, 90), (50, 2), (36, 21, 37), (3, 1, 2)]))
    offsets = st.just((0,) * len(shape)) | st.tuples(*[st.integers(-2, 2)] * len(shape))
    terms = st.lists(st.tuples(st.integers(0, 2), offsets), max_size=3)
    rings = [draw(st.booleans()) for _ in shape]
    sides = {
        axis: st.just("periodic") if ring else st.tuples(SIDES, SIDES) for axis, ring in enumerate(rings)
    }
    boundaries = draw(st.lists(st.fixed_dictionaries(sides), min_size=1, max_size=2))

    def stage(results, near, far):
        def rule(*arguments):
            *fields, grid, line, gain = arguments
            shared = gain * line[(0,) * len(shape)] + 1 / (2 + grid[near] ** 2) - 1 / (2 + grid[far] ** 2)
            taps = [[fields[field][offset] for field, offset in terms] for terms in results]
            return [sum(terms, shared) / 3 if len(terms) > 1 else next(iter(terms), None) for terms in taps]

        return rule

    stages = draw(
        st.lists(st.tuples(st.tuples(terms, terms, terms), offsets, offsets), min_size=1, max_size=2)
    )
    random, thin = np.random.default_rng(0), [draw(st.sampled_from([1, size])) for size in shape]
    cells = np.vstack([random.random((20, len(shape))), np.eye(len(shape))]) * np.subtract(shape, 1)
    return {
        "u": tuple(noise((3, *shape))),
        "weights": [stage(*parts) for parts in stages],
        "steps": draw(st.sampled_from([0, 1, 8, 13])),
        "args": (noise(shape, seed=1), noise(thin, seed=2), Series(noise(13))),
        "boundary": (boundaries * 3)[:3],
        "sources": Source(cells, noise((9, len(cells))), field=draw(st.integers(0, 2))),
        "probes": [Probe(cells, field=field) for field in range(3)],
    }


@examples(15)
@given(st.data(), st.integers(1, 3))
def test_tiles_bands_and_wedges_give_the_plain_steps(data, cores):
    options = drawn_run(data.draw)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strategy, "cores", lambda: cores)
        for name, value in (("_POINTS_PER_THREAD", 1), ("_TILE_BYTES", 512), ("_ROW_BYTES", 128)):
            patch.setattr(tiles, name, value)
        plain, *others = (physics.evolve(**options, strategy=name) for name in ("shift", "native", "blocked"))
    for ours in others:
        assert_close(np.array(ours.u), np.array(plain.u))
        assert_close(np.array(ours.traces), np.array(plain.traces))


@pytest.mark.parametrize("mode", [("mirror", "wrap", "nearest"), "reflect"])
def test_two_cores_share_the_wedge_of_a_volume(monkeypatch, mode):
    monkeypatch.setattr(strategy, "cores", lambda: 2)
    field, weights = noise((24, 96, 64)), np.abs(noise((3, 3, 3))) / 20
    ours = physics.evolve(field, weights, 12, mode, strategy="native")
    assert_close(ours, physics.evolve(field, weights, 12, mode, strategy="shift"))


UNARY = [
    *(
        "negative",
        "abs",
        "sign",
        "floor",
        "ceil",
        "rint",
        "sqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
    ),
    *("tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
    *("isnan", "isinf", "isfinite", "logical_not", "conjugate"),
]
COMPARISONS = ["maximum", "minimum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
OF_FLOATS = [*COMPARISONS, "divide", "remainder", "power", "arctan2", "logical_xor"]
OF_MASKS = [*COMPARISONS, "add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"]
OF_INTEGERS = [*OF_MASKS, "subtract", "floor_divide", "remainder", "left_shift", "right_shift"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_gives_numpys_values(dtype):
    hard = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-9, 30, 1e30], dtype)
    whole = np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 40, 127, -128], dtype)
    arrays = [part.ravel() for values in (hard, whole) for part in np.meshgrid(values, values)]

    def values(xp, special, x, y, i, j):
        found = [getattr(xp, name)(x) for name in UNARY] + [getattr(xp, name)(x, y) for name in OF_FLOATS]
        for kind, names in ((np.int32, OF_INTEGERS), (np.uint8, OF_INTEGERS), (bool, OF_MASKS)):
            a, b = (part.astype(np.int64).astype(kind) for part in (i, j))
            found += [*(getattr(xp, name)(a, b) for name in names), ~a, abs(a)]
        return [*found, special.erf(x), special.erfc(x), xp.where(x > y, 1.0, 2.0)]

    with np.errstate(all="ignore"):
        expected = np.array([part.astype(dtype) for part in values(np, scipy.special, *arrays)])
    ours = physics.evolve(
        tuple(np.zeros_like(expected)[4:]) + tuple(arrays),
        lambda *fields: values(tnp, core, *(field[0] for field in fields[-4:])),
        steps=1,
        strategy="native",
    )
    np.testing.assert_allclose(ours, expected, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_a_constant_edge_takes_no_nan_from_the_cell_beside_it():
    ours = physics.evolve([np.nan, 1, np.inf], lambda u: u[-1], 1, "constant", 5, strategy="native")
    np.testing.assert_array_equal(ours, [5, np.nan, 1])


def test_a_float_out_of_range_converts_to_the_nearest_integer():
    ours = physics.evolve([-1, 2.9, 300, np.nan], lambda u: u[0].astype(np.uint8), 1, strategy="native")
    np.testing.assert_array_equal(ours, [0, 2, 255, 0])


def test_a_costly_rule_returns_to_python_more_often(monkeypatch):
    from tpuapps.physics.stepping.native import sweep

    passes = []
    monkeypatch.setattr(sweep, "sweep", lambda *arguments: passes.append(arguments[-1]))
    monkeypatch.setattr(tiles, "_COST_PER_PASS", 1 << 16)
    physics.evolve(np.ones(32), lambda u: -u[0], 100, strategy="native")
    assert passes == [(0, 100)]
    physics.evolve(np.ones(32), lambda u: tnp.tanh(tnp.sin(u[0])), 100, strategy="native")
    assert len(passes) > 10


def test_it_is_chosen_for_a_long_run_of_real_numbers():
    def plan(dtype, **options):
        field = np.ones((512, 512), dtype)
        return ta.explain(physics.evolve, field, lambda u: u[0, 1] * u[1, 0], 500, **options).steps[0]

    with ta.config(backend="auto"):
        assert plan(np.float32).strategy == "native"
    with pytest.raises(ta.UnsupportedError, match="its kernel has no complex64"):
        plan(np.complex64, strategy="native")
