"""Under `ta.jit`, a function does what it does on NumPy: to its results, its arguments and its errors."""

import copy
import math
import random
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import tpuapps as ta
import tpuapps.numpy as tnp
from benchmarks import npbench
from tpuapps import core, physics
from tpuapps.core import tree
from tpuapps.runtime.tracing import graphs, rolling

X = np.array([[0.5, -1.0, 2.0], [3.0, -0.25, 1.5]])
SCALE = 2.0


def on_numpy(function):
    """The same code, with NumPy for `tnp`."""
    return types.FunctionType(
        function.__code__, {**function.__globals__, "tnp": np}, closure=function.__closure__
    )


def compare(function, *arguments, strategy="jit", on_device=False):
    theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    if on_device:
        ours = tree.map_leaves(lambda x: tnp.asarray(x) if isinstance(x, np.ndarray) else x, ours)
    expected = on_numpy(function)(*theirs), theirs
    with ta.profile() as profile:
        found = ta.jit(function)(*ours), ours
    for a, b in zip(tree.flatten(found)[0], tree.flatten(expected)[0], strict=True):
        if isinstance(b, str):
            assert a == b
        else:
            np.testing.assert_allclose(np.asarray(a), b, rtol=1e-6, strict=True)
    assert profile.steps[-1].strategy == strategy
    return profile.steps[-1]


def writes(u, v):
    for field in (u, v):
        field *= 0.5
    u[:], v[:] = v.copy(), u.copy()
    u.T[1:] += 1
    return u, u.sum()


def masks(x):
    x[x > 0] = tnp.sqrt(x[x > 0]) + (2 * x)[x > 0]
    x[x < 0] *= 2
    picked, rows = x[x > 1], x[x[:, 0] > 2]
    return (
        picked.mean(),
        tnp.max(-picked),
        np.sum(picked**2),
        picked.std(ddof=1),
        picked.size,
        rows.sum(axis=0),
    )


def sizes(x, n, k):
    total = tnp.zeros((n, int(tnp.sqrt(k + 7))))
    for i in range(n - 1):
        total[i : i + k] += x[0, :k].sum()
    return total


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (writes, (X, X + 1)),
        (masks, (X,)),
        (sizes, (X, 3, np.int64(2))),
        (lambda x, c, n: (x * c**4, x * 10**-n, x**n), (X, 299792458, 2)),
        (lambda x, dt: (x * math.sqrt(dt), x * tnp.sqrt(dt) if dt > 0 else x), (X.astype("f4"), 2.0)),
        (lambda x, dt, mode: (x * np.isscalar(dt), mode), (X, 2.0, "wrap")),
    ],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_function_compiles_whole(backend, function, arguments, on_device):
    compare(function, *arguments, on_device=on_device)


def relax(u):
    while tnp.abs(u).max() > 0.1:
        u *= 0.5
    return tnp.linalg.norm(u)


def rebind(state):
    state["u"] = state["u"] + 1


def flatten_in_place(u):
    u.shape = (6,)


def forgiving(u):
    try:
        return u * float(u[0, 0])
    except TypeError:
        return u


def shrinking(u):
    for n in range(1, 200):
        u[:n] += u[n]


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (relax, X, "ta.while_loop"),
        (lambda x: x[x > 0], X, "depends on the mask"),
        (lambda x: x[x > 0] + x[x > -0.1], X, "depends on the mask"),
        (lambda x: np.unwrap(x), X, "no version of this call"),
        (forgiving, X, "a number"),
        (lambda x: x + x.flat[1], X, ".flat"),
        (lambda x: [x[:n].sum() for n in range(400)], np.ones(400), "shapes"),
        (rebind, {"u": X}, "changes a list or a dict"),
        (flatten_in_place, X, "sets the shape"),
        (shrinking, np.linspace(0, 1, 200), "do not repeat"),
    ],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_what_cannot_be_compiled_runs_on_numpy(monkeypatch, function, argument, reason, on_device):
    monkeypatch.setattr(rolling, "MOST_COMPILED", 300)
    with ta.config(backend="numpy"):
        assert reason in compare(function, argument, strategy="host", on_device=on_device).reason


def test_strict_refuses_and_leaves_the_arguments(framework, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_TRACED", 100)
    u = np.ones(200)
    for function, reason in ((relax, r"ta\.cond"), (shrinking, "longer than")):
        with pytest.raises(ta.UnsupportedError, match=reason):
            ta.jit(function)(u)
    assert (u == 1).all()


def test_our_own_additions_work_on_numpy_too(backend):
    def function(x):
        x[0] += 1
        return x.at[1].set(tnp.erf(0.0)) if x.sum() > 0 else x

    x = np.ones(2)
    assert (ta.jit(function)(x).tolist(), x.tolist()) == ([2, 0], [2, 1])


@pytest.mark.parametrize("place", [np.array, tnp.asarray])
def test_arguments_that_overlap(backend, place):
    def function(a, b):
        a += 1
        b *= 2

    x = place([1.0, 2.0, 3.0])
    ta.jit(function)(x[:2], x[1:])
    ta.jit(function)(x, x)
    ta.jit(lambda a: function(a, x))(x)
    assert x.tolist() == [14, 30, 30]
    with pytest.raises(ValueError, match="read-only"):
        ta.jit(function)(np.broadcast_to(1.0, 3), np.ones(3))


def test_a_written_device_array_is_updated_in_place_unless_it_is_shared():
    pytest.importorskip("jax")
    step = ta.jit(lambda u: u.fill(u[0] + 1))
    with ta.config(backend="jax"):
        u = tnp.zeros(1024)
        step(u)
        address = u.raw.unsafe_buffer_pointer()
        step(u)
        assert u.raw.unsafe_buffer_pointer() == address
        seen = []
        for share in (np.asarray, np.from_dlpack, tnp.copy):
            seen.append(share(u))
            step(u)
    assert [float(x[0]) for x in (*seen, u)] == [2, 3, 4, 5]


def test_a_new_number_compiles_only_if_python_needs_its_value(framework, monkeypatch):
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", "")
    function = ta.jit(lambda x, t, n: x[:n] + 10 ** (t - 1))
    x = np.ones(3, np.int8)
    with ta.profile() as profile:
        for t, n in ((1, 2), (3, 2), (3, 1), (2, 2), (0, 2)):
            np.testing.assert_array_equal(function(x, t, n), x[:n] + 10 ** (t - 1), strict=True)
    assert [step.compiled for step in profile.steps] == [True, False, True, False, True]
    with pytest.raises(OverflowError):
        function(x, 4, 1)


class Model:
    def __init__(self):
        self.dt, self.total = 1.0, 0.0

    @property
    def rate(self):
        return self.dt

    @ta.jit
    def step(self, x):
        return x * self.rate

    @ta.jit
    def gather(self, x):
        self.total = self.total + x


def test_changes_outside_a_function_are_seen(backend, monkeypatch):
    model, options, weights, bias, shift = Model(), {"gains": [1.0]}, np.ones(1), tnp.zeros(1), 0.0

    def helper(x):
        return x * SCALE * options["gains"][0]

    def function(x):
        return model.step(helper(x)) * weights + bias + shift

    def check():
        expected = SCALE * options["gains"][0] * model.dt * weights[0] + float(bias[0]) + shift
        assert jitted(np.ones(1)) == ta.map_batches(function, np.ones(1)) == expected

    jitted = ta.jit(function)
    check()
    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: options["gains"].insert(0, 5.0),
        lambda: setattr(model, "dt", 7.0),
        lambda: weights.fill(11),
        lambda: bias.fill(13),
    ):
        change()
        check()
    shift = 17.0
    check()


def test_a_function_changes_its_surroundings_once_for_each_call(backend):
    model, calls, counts = Model(), [], iter(range(9))
    counted = ta.jit(lambda x: calls.append(1) or (len(calls) if x > 0 else x * len(calls)))
    for n in (1, 2):
        model.gather(np.ones(1))
        assert (model.total, counted(np.array(1)), len(calls)) == (n, n, n)
    draw = ta.jit(lambda x: x + next(counts))
    assert [draw(1), draw(1)] == [1, 2]


def test_an_effect_is_repeated_after_the_caller_takes_it_back(framework, monkeypatch):
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", "")
    flags = np.zeros(1)
    function = ta.jit(lambda x: flags.fill(1) or x + 1)
    with ta.profile() as profile:
        for _ in range(3):
            flags[0] = 0
            assert (function(np.ones(1)), flags) == (2, 1)
    assert [step.compiled for step in profile.steps] == [True, False, False]


def test_a_write_through_a_view_reaches_a_captured_array(backend):
    grid = np.zeros((1, 2))
    ta.jit(lambda x: tnp.ravel(grid).fill(x.sum()))(np.ones(3))
    assert grid.tolist() == [[3, 3]]


def test_indirect_reads_are_seen(backend, monkeypatch):
    def function(x):
        import run_settings

        return x * run_settings.gain * globals()["SCALE"]

    settings, jitted = types.ModuleType("run_settings"), ta.jit(function)
    monkeypatch.setitem(sys.modules, "run_settings", settings)
    for settings.gain, scale in ((1, 1), (2, 1), (2, 3)):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert jitted(1) == settings.gain * scale


def test_changes_inside_other_libraries_objects_are_seen(backend):
    matrix, frame = scipy.sparse.eye(1, format="csr"), pd.DataFrame({"a": [1.0], "b": [2.0]})
    function = ta.jit(lambda x: x * matrix.toarray() * frame["a"].to_numpy())
    assert function(1.0) == 1
    matrix.data *= 3
    assert function(1.0) == 3
    frame.columns = ["b", "a"]
    assert function(1.0) == 6


@pytest.mark.parametrize("place", [np.array, tnp.asarray])
def test_results_that_are_views_stay_views(backend, place):
    def function(x, i):
        y = x + 0
        return x[i], y, y.T, x.copy()

    x, jitted = place(np.zeros((2, 2))), ta.jit(function)
    for i in (0, 1):
        row, y, turned, copied = jitted(x, i)
        row[0], turned[0, 1], copied[1, 1] = i + 1, 7, 9
        assert y[1, 0] == 7
    assert x.tolist() == [[1, 0], [2, 0]]


def test_little_work_on_large_numpy_arrays_stays_on_numpy(framework):
    a, x = np.ones((1024, 1024)), np.ones(1024)
    with ta.config(strict=False):
        assert "copying" in compare(lambda a, x: (a @ x) @ a, a, x, strategy="host").reason
        compare(lambda a, x: (a @ x) @ a, a, x, on_device=True)
        compare(lambda a, x: (a * a + a) @ x, a, x)
        compare(lambda a: a[1:] - a[:-1], a, strategy="host")
        compare(lambda a: a + 1, a)
    compare(lambda a, x: (a @ x) @ a, a, x)


def test_random_numbers_are_drawn_at_each_call(backend):
    generator, normal = np.random.default_rng(3), np.random.normal
    draw = ta.jit(lambda x: x + generator.normal())
    assert [draw(0), draw(0)] == np.random.default_rng(3).normal(size=2).tolist()
    for function in (
        lambda x: x + np.random.normal(),
        lambda x: x + normal(),
        lambda x: x + random.random(),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x + time.perf_counter(),
    ):
        draw = ta.jit(function)
        assert draw(0) != draw(0)
    compare(lambda x: x + np.random.default_rng(0).normal(), X)
    with pytest.raises(TypeError, match="draws random numbers"):
        physics.evolve(X, lambda u: u[0, 0] + generator.normal(), steps=2)
    with pytest.raises(TypeError, match="draws random numbers"):
        ta.map_batches(lambda x: x + generator.normal(), X)


def test_a_rule_adds_to_a_cell_as_to_a_number():
    def rule(u):
        total = here = u[0]
        total += u[1]
        return total - here

    assert physics.evolve([1.0, 2.0], rule, steps=1, mode="wrap").tolist() == [2, 1]


def leapfrog(u, steps, dt):
    older, t, energy = u.copy(), 0.0, []
    for _ in range(steps):
        t += dt
        older[1:-1] = 2 * u[1:-1] - older[1:-1] + dt * (u[2:] - 2 * u[1:-1] + u[:-2]) + t * dt
        u, older = older, u
        energy.append(u @ u)
    return u, tnp.stack(energy)[::7] if steps < 100 else energy[-1]


def sweeps(a, steps, dt):
    kept = []
    for step in range(steps // 10):
        for i in range(1, 40):
            a[i] = (a[i] + a[i - 1] * (step + i) / 99 + a[i * i % 40]) * dt
            a[i % 3 : i % 3 + 6 : 2] += 1
        if step == 4:
            kept.append(a.copy())
    return kept


def inner_loop(a, steps, dt):
    for step in range(steps):
        a[step % 40] = (
            ta.cond(a[0] > 3, lambda: a[1], lambda: a.sum() * dt)
            if tnp is not np
            else a[1]
            if a[0] > 3
            else a.sum() * dt
        )


@pytest.mark.parametrize("function", [leapfrog, sweeps, inner_loop])
def test_long_loops_are_rolled(backend, monkeypatch, function):
    monkeypatch.setattr(rolling, "MOST_COMPILED", 200)
    for steps in (61, 120):
        compare(function, np.sin(np.arange(40.0)), steps, 0.1)


def in_a_loop(x, i):
    return ta.scan(lambda total, n: (total + ta.cond(n > 0, lambda: x[n], lambda: x[0]), None), 0.0, i)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.at[i[1]].set(0),
        lambda x, i: tnp.add.at(x, i, 1),
        lambda x, i: tnp.take(x, i),
        in_a_loop,
    ],
)
def test_a_traced_index_out_of_range_raises(backend, function):
    x, jitted = np.arange(3.0), ta.jit(function)
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 with size 3"):
        jitted(x, np.array([1, 7, 0]))
    assert x.tolist() == [0, 1, 2]
    jitted(x, np.array([1, 2, -3]))


def test_checks_outside_jit_and_in_the_library(backend):
    x = tnp.arange(3.0)
    for call in (
        lambda: in_a_loop(x, np.array([1, 7])),
        lambda: ta.while_loop(lambda n: x[n] < 9, lambda n: n + 7, 0),
        lambda: ta.map_batches(lambda i, x: x[i], np.array([1, 7]), shared=(x,)),
    ):
        with pytest.raises(IndexError, match="index 7"):
            call()
    assert ta.jit(core.gather)(x, np.array(7)) == 2
    with pytest.raises(ValueError, match="zero-size"):
        ta.jit(lambda x: x[x > 9].max())(x)


@pytest.mark.parametrize("diffusivity", [0.6, -1.0, np.full(4, 0.7, "f4")])
def test_heat_raises_what_the_eager_call_does(backend, diffusivity):
    def function(u, diffusivity):
        return physics.heat(u, diffusivity=diffusivity, dx=1, dt=1, steps=3, boundary="periodic")

    u, jitted, errors = np.array([1.0, -1, 1, -1]), ta.jit(function), []
    for call in (function, jitted):
        with pytest.raises(ValueError, match=r"physics\.heat") as caught:
            call(u, diffusivity)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    np.testing.assert_allclose(jitted(u, 0 * diffusivity + 0.5), -u)


def test_labels_that_disagree_are_refused():
    xarray = pytest.importorskip("xarray")
    a, frame = xarray.DataArray(np.eye(2, k=1), dims=("x", "y")), pd.DataFrame(X, columns=[*"abc"])
    subtract = ta.jit(lambda a, b: a - b)
    with ta.config(backend="numpy"):
        for pair in ((a, a.T), (a, a[:, 0]), (frame, frame[[*"cba"]])):
            with pytest.raises(ValueError, match="position"):
                subtract(*pair)
        assert not subtract(a, a).any()


@pytest.mark.skipif(not npbench.CHECKOUT, reason="set TPUAPPS_NPBENCH to a checkout of spcl/npbench")
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_npbench(backend, mode):
    wrong = [
        name
        for name in npbench.names()
        if npbench.outcome(npbench.Kernel.load(name, "small"), mode) != "right"
    ]
    assert len(npbench.names()) >= 54
    assert not wrong
