"""Views and writes, against NumPy."""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp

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
    start = np.arange(24).reshape(2, 3, 4)
    expected, refusals = run(np, program, start.copy())
    base = start if compiled else tnp.asarray(start)
    found, refused = (ta.jit if compiled else lambda f: f)(lambda x: run(tnp, program, x))(base)
    assert refused == refusals
    for ours, theirs in zip([base, *found], [expected[0], *expected], strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


@settings(SEEDED, max_examples=EXAMPLES or 150)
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
