"""Views and writes, against NumPy."""

import inspect
import itertools
import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import linalg, ops, physics
from tpuapps.core import tree

EXAMPLES = int(os.environ.get("TPUAPPS_TEST_EXAMPLES", "0"))
SEEDED = settings(deadline=None, derandomize=True, phases=[Phase.generate])


def key_for(x, n):
    """A basic key, picked by the digits of `n`."""
    entries = [slice(None), slice(1, None), slice(None, -1), slice(None, None, 2), slice(None, None, -1), -1]
    picked = [entries[n // 6**axis % 6] if length else slice(None) for axis, length in enumerate(x.shape)]
    return (*picked, None) if n % 7 == 0 and x.ndim < 4 else (*picked, ...)


def shape_for(x, n):
    return [(-1,), (1, -1), (2, -1), (-1, 2), (3, -1), (2, -1, 3)][n % 6]


def set_shape(xp, x, y, n):
    view = x[...]
    view.shape = shape_for(x, n)
    return view


def assign(x, key, values):
    x[key] = values


def add_to_part(xp, x, y, n):
    x[key_for(x, n)] += n % 5 + 1


# Each takes the namespace, two arrays made so far and a number, and may give another array.
STEPS = {
    "slice": lambda xp, x, y, n: x[key_for(x, n)],
    "T": lambda xp, x, y, n: x.T,
    "swapaxes": lambda xp, x, y, n: xp.swapaxes(x, 0, -1),
    "flip": lambda xp, x, y, n: xp.flip(x, 0),
    "split": lambda xp, x, y, n: xp.split(x, [1], -1)[n % 2],
    "squeeze": lambda xp, x, y, n: xp.squeeze(xp.expand_dims(x, 0)),
    "reshape": lambda xp, x, y, n: x.reshape(shape_for(x, n)),
    "ravel": lambda xp, x, y, n: x.ravel(),
    "shape": set_shape,
    "broadcast": lambda xp, x, y, n: xp.broadcast_to(x, (2, *x.shape))[1, ...],
    "einsum": lambda xp, x, y, n: xp.einsum("...ii->i..." if n % 2 else "i...->...i", x),
    "flatten": lambda xp, x, y, n: x.flatten(),
    "copy": lambda xp, x, y, n: x.copy(),
    "set": lambda xp, x, y, n: assign(x, key_for(x, n), n),
    "set from": lambda xp, x, y, n: assign(x, ..., y),
    "set rows": lambda xp, x, y, n: assign(x, [0, -1], n),
    "set masked": lambda xp, x, y, n: assign(x, x % 3 == n % 3, -n),
    "+=": add_to_part,
    "*=": lambda xp, x, y, n: x.__imul__(3),
    "-= other": lambda xp, x, y, n: x.__isub__(y),
    "out": lambda xp, x, y, n: xp.add(y, n, out=x),
    "at": lambda xp, x, y, n: xp.add.at(x, [0, 0], n) if x.ndim and x.size and is_writable(xp, x) else None,
}
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9), st.integers(0, 500)),
    min_size=6,
    max_size=14,
)


def is_writable(xp, x):
    """NumPy's `ufunc.at` would write to a read-only view."""
    x[...] = x.copy()
    return True


def run(xp, program, base):
    arrays, refused = [base], []
    for name, first, second, n in program:
        try:
            made = STEPS[name](xp, arrays[~first % len(arrays)], arrays[second % len(arrays)], n)
        except (ValueError, IndexError, AttributeError):
            made = None
            refused.append(name)
        if made is not None and (made.ndim or name != "flip"):
            arrays.append(made)
    return arrays, len(refused)


def compare(program, compiled):
    """The first number of a program also picks the layout of its argument, and where that lies."""
    n, start = program[0][3], np.arange(24).reshape(2, 3, 4)
    whole, ours = start.copy(), start if compiled and n % 2 else tnp.asarray(start)
    argument = (lambda x: x, lambda x: x.T, lambda x: x[:, 1:, ::2])[n % 3]
    expected, refusals = run(np, program, argument(whole))
    with ta.profile() as profile:
        found, refused = (ta.jit if compiled else lambda f: f)(lambda x: run(tnp, program, x))(argument(ours))
    assert refused == refusals
    assert not compiled or profile.steps[-1].strategy == "jit"
    for _ in range(2):  # the second time, after a write that views among the results must show
        for a, b in zip([ours, *found], [whole, *expected], strict=True):
            np.testing.assert_array_equal(np.asarray(a), b, strict=True)
        ours += 1
        whole += 1


@settings(SEEDED, max_examples=EXAMPLES or 100)
@given(programs, st.booleans())
def test_random_views_and_writes_give_what_numpy_does(program, compiled):
    with ta.config(backend="numpy"):
        compare(program, compiled)


@settings(SEEDED, max_examples=EXAMPLES // 50 or 4)
@given(programs, st.booleans())
def test_random_views_and_writes_on_a_framework(framework, program, compiled):
    compare(program, compiled)


def scalars_are_replaced(xp):
    x = xp.arange(3)
    first, total, cell = x[0], x.sum(), x[1, ...]
    kept, box = total, xp.zeros(())
    same = box
    first += 0.5
    total += 1
    cell += 10
    box += 2
    return x, first, kept, total, same


def dtypes_stay(xp):
    x = xp.ones(2, "float32")
    x += xp.asarray([0.1, 0.2])
    return [x]


def parts_of_complex(xp):
    z = xp.asarray([1 + 2j, 3 + 4j])
    real = z.real
    z.imag[0] = 7
    z *= 2
    z.real += 1
    return z, real


def diagonals_follow(xp):
    x = xp.ones((2, 2))
    diagonal = xp.diag(x)
    x @= x
    return x, diagonal


def numpys_own_functions(xp):
    u = xp.arange(4.0)
    kept = u.copy()
    np.add.at(u, [0, 0], 1)
    np.divide.at(u, [1, 1], 2)
    np.multiply(u, 2, out=u, where=u > 1)
    np.hypot.accumulate(u[:2], out=u[2:])
    np.copyto(u[:1], 9)
    xp.cumsum(kept[:2], out=kept[2:])
    xp.negative(u, u)
    return u, kept, np.subtract.outer(u, kept), xp.add.outer([1, 2], u)


def grids(xp):
    return *xp.ogrid[:2, 1:2:3j], xp.mgrid[:2, 1:6:2], xp.mgrid[0:1:0.25], 0 * xp.ndarray((2, 0), "int8")


@pytest.mark.parametrize(
    "program",
    [scalars_are_replaced, dtypes_stay, parts_of_complex, diagonals_follow, numpys_own_functions, grids],
)
def test_a_program_gives_numpys_arrays(backend, program):
    for ours, theirs in zip(program(tnp), program(np), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-14, strict=True)


def sharing(xp, function, values, extra):
    """For each result, whether a write to the argument shows in it, and whether it can be written."""
    x = xp.asarray(values.copy())
    results = [y for y in tree.flatten(function(x, *(x if e is ... else e for e in extra)))[0] if np.ndim(y)]
    np.testing.assert_array_equal(np.asarray(x), values)
    before = [np.array(y) for y in results]
    x += 1
    follows = [not np.array_equal(y, old, equal_nan=True) for y, old in zip(results, before, strict=True)]
    return follows, [not refuses_writes(y) for y in results]


def refuses_writes(x):
    try:
        x[...] = 0
    except ValueError:
        return True
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("ours", "theirs"), [(tnp, np), (tnp.linalg, np.linalg), (tnp.fft, np.fft)])
def test_a_function_gives_a_view_only_where_numpy_does(ours, theirs):
    # For some arguments NumPy hands an input back, though it does not promise to. We give a new array.
    unpromised = {"diff", "histogram", "matrix_power", "fftn", "ifftn", "broadcast_arrays", "round"}
    compared = set()
    for name in set(ours.__all__) & set(dir(theirs)) - {"empty", "empty_like", "from_dlpack"}:
        for values, extra in itertools.product((np.eye(2) + 1, np.ones(1, int)), ((), (0,), (1,), (...,))):
            function = getattr(theirs, name)
            if not inspect.isfunction(getattr(ours, name)) or getattr(function, "nin", 9) == len(extra):
                continue
            try:
                with ta.config(backend="numpy"):
                    found = sharing(tnp, getattr(ours, name), values, extra)
                expected = sharing(np, function, values, extra)
            except (TypeError, ValueError, IndexError, ZeroDivisionError, ta.UnsupportedError):
                continue
            assert found == expected or name in unpromised, (name, values, extra)
            compared.add(name)
    assert len(compared) > 0.7 * len(ours.__all__)


ONE = np.ones((1, 1))
LIBRARY_CALLS = {
    "conv": lambda x: ops.conv(x, ONE),
    "cumsum": lambda x: ops.cumsum(x[None], axis=0),
    "dft": lambda x: ops.dft(x[..., None]),
    "histogram": lambda x: ops.histogram(x, x[0, 1:3].cumsum()),
    "matmul": lambda x: ops.matmul(x, x),
    "semiring": lambda x: ops.semiring_matmul(x, x, "min-plus"),
    "segments": lambda x: [f(x, np.arange(3), 3) for f in (ops.segment_sum, ops.segment_max)],
    "factors": lambda x: [f(x) for f in (linalg.cholesky, linalg.eigh, linalg.lu, linalg.qr, linalg.svd)],
    "solve": lambda x: (linalg.inv(x), linalg.solve(x, x)),
    "tensors": lambda x: (linalg.principal_axes(x), linalg.invariants(x), linalg.mode_product(x, x, 0)),
    "points": lambda x: (linalg.knn(x, x, k=1), linalg.kmeans(x, 3, init=x)),
    "no steps": lambda x: (physics.evolve(x, ONE, steps=0), physics.evolve(x, lambda u: u[0, 0], steps=1)),
    "frames": lambda x: list(physics.trajectory(x, ONE, steps=2)),
    "heat": lambda x: [
        physics.heat(x, diffusivity=x, dx=9, dt=1, boundary="periodic", steps=n) for n in (0, 2)
    ],
    "no filter": lambda x: (physics.gaussian_filter(x, 0), physics.uniform_filter(x, 1)),
    "filters": lambda x: (physics.correlate(x, ONE), physics.laplace(x), physics.gradient(x)),
    "poisson": lambda x: physics.poisson(x, dx=1, boundary="dirichlet"),
    "random": lambda x: (
        ta.random.split(ta.random.key(0)),
        ta.random.uniform(ta.random.key(0), (3, 3), minval=x),
    ),
    "batches": lambda x: ta.map_batches(lambda rows: rows.__imul__(1), x),
    "loops": lambda x: (
        ta.while_loop(lambda u: u[0, 0] < 0, lambda u: u, x),
        ta.scan(lambda u, _: (u, u), x, length=0),
        ta.cond(True, lambda u: u, lambda u: u, x),
    ),
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
@pytest.mark.parametrize(("place", "compiled"), [(np.array, False), (tnp.asarray, False), (np.array, True)])
def test_the_library_neither_writes_to_its_input_nor_shares_its_results(backend, name, place, compiled):
    def results():
        return [y for y in tree.flatten(call(x))[0] if np.ndim(y)]

    x, call = place(np.eye(3) + 1), ta.jit(LIBRARY_CALLS[name]) if compiled else LIBRARY_CALLS[name]
    first = results()
    expected = [np.array(y) for y in first]
    for y, values in zip(first, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(y), values)
        y[...] = 7
    np.testing.assert_array_equal(np.asarray(x), np.eye(3) + 1)
    for y, values in zip(results(), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(y), values)


def test_writes_that_numpy_refuses(backend):
    x = tnp.arange(6).reshape(2, 3)
    with pytest.raises(TypeError, match="same_kind"):
        x += 0.5
    with pytest.raises(TypeError, match="float64 values in a int64 array"):
        x.at[0].add(0.5)
    with pytest.raises(ValueError, match="does not fit"):
        x[0] += x
    with pytest.raises(ValueError, match="copy"):
        tnp.reshape(x.T, -1, copy=False)
    with pytest.raises(TypeError, match="from outside"):
        ta.while_loop(lambda n: n < 2, lambda n: assign(x[0], 0, n) or n + 1, 0)
    with pytest.raises(ValueError, match="would not reach"):
        tnp.ravel(np.ones((2, 2)))[0] = 9
    with pytest.raises(ValueError, match="must return"):
        ta.map_batches(lambda rows: rows.fill(9), x)
    tnp.reshape(x, -1, copy=True)[0] = 9
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_update_reuses_only_a_buffer_that_nothing_else_can_see(backend):
    def address(raw):
        return raw.ctypes.data if backend == "numpy" else raw.unsafe_buffer_pointer()

    host = ta.core.aligned_empty((1024,), float)
    host[:] = 0
    x = tnp.from_dlpack(host, copy=False)
    x[0] = 1
    if backend != "tensorflow":
        before = address(x.raw)
        x[0] = 1
        x[1:3] += 0
        assert address(x.raw) == before
    seen = [host]
    for share in (
        np.asarray,
        np.from_dlpack,
        tnp.copy,
        lambda x: np.asarray(x.copy()),
        lambda x: x[:2].copy(),
    ):
        seen.append(share(x))
        x[0] += 1
    assert [float(array[0]) for array in [*seen, x]] == [*range(7)]


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_numpy_s_shuffle_keeps_every_row(backend, generator):
    expected = np.arange(24).reshape(12, 2)
    x = tnp.asarray(expected)
    for _ in range(20):  # Python specialises a call that it has made often
        for rows in (x, expected):
            generator(0).shuffle(rows)
    np.testing.assert_array_equal(x, expected)
    for rows in (x, expected):
        rows[0], rows[1] = rows[1], rows[0]
    np.testing.assert_array_equal(x, expected)
