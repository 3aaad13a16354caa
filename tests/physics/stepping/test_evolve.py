import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import (
    HEAT_WEIGHTS,
    MODES,
    STRATEGIES,
    assert_close,
    examples,
    in_batches,
    ndimage_loop,
    noise,
)
from tpuapps import physics

CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])


@physics.stencil
def diffuse(u, k):
    return u[0, 0] + k[0, 0] * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


def laplacian(u):
    return u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0]


@st.composite
def runs(draw):
    shape = draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    weights = rng.random([draw(st.sampled_from([1, 2, 3, 3, 5] if size > 1 else [1, 3])) for size in shape])
    weights -= draw(st.sampled_from([0, 0.2]))
    if draw(st.booleans()):
        offsets = np.indices(weights.shape).T - np.array(weights.shape) // 2
        weights *= (np.count_nonzero(offsets, axis=-1) < 2).T
    if draw(st.integers(0, 3)):
        for axis in range(len(shape)):
            weights = weights + np.flip(weights, axis)
    field = rng.standard_normal(shape).astype(draw(st.sampled_from(["float32", "float64"])))
    mode, cval = draw(st.sampled_from(MODES)), draw(st.sampled_from([0.0, 1.5]))
    return field, weights / np.abs(weights).sum(), draw(st.sampled_from([0, 1, 2, 7, 19])), mode, cval


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", [*STRATEGIES, "blocked", "auto"])
@given(run=runs())
@examples(70)
def test_weights_match_an_ndimage_loop(strategy, run):
    with ta.config(backend="numpy"):
        ours = physics.evolve(*run, strategy=strategy)
    theirs = ndimage_loop(*run)
    assert ours.dtype == theirs.dtype
    assert not np.shares_memory(ours, run[0])
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=100 * np.finfo(theirs.dtype).eps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_mode_on_the_frameworks_and_plans(framework, target, strategy):
    field = noise((12, 18), np.float32)
    for mode in MODES:
        ours = physics.evolve(field, HEAT_WEIGHTS, 11, mode, 0.5, strategy=strategy)
        assert_close(ours, ndimage_loop(field, HEAT_WEIGHTS, 11, mode, 0.5))


@pytest.mark.parametrize("strategy", ["matmul", "spectral"])
def test_float64_on_a_tpu_plan(strategy):
    field, weights = noise(40), [0.3, 0.4, 0.3]
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert_close(physics.evolve(field, weights, 9, strategy=strategy), ndimage_loop(field, weights, 9))


def test_advection_round_a_ring(framework, target):
    field = noise((12, 18), np.float32)
    weights = np.array([[0, 0, 0], [0, 0, 0], [0, 0, 1]])
    assert_close(physics.evolve(field, weights, 1001, "wrap"), np.roll(field, (-1001, -1001), (0, 1)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rate", [0.2, 0.25])
def test_leaving_out_faded_modes_changes_nothing(mode, rate):
    field, weights = noise((200, 140), np.float32), rate * CROSS + np.pad([[1]], 1)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        ours = physics.evolve(field, weights, 400, mode, strategy="spectral")
    np.testing.assert_allclose(ours, ndimage_loop(field.astype(float), weights, 400, mode), rtol=0, atol=3e-7)


def test_a_billion_steps_cost_no_more():
    field = noise((20, 30))
    np.testing.assert_allclose(
        physics.evolve(field, np.full((3, 3), 1 / 8) * (CROSS != -4), 10**9 + 1), field.mean(), atol=1e-9
    )


def test_the_planner_never_fuses_across_a_nan(framework, target):
    field = noise((64, 64), np.float32).copy()
    assert ta.explain(physics.evolve, field, HEAT_WEIGHTS, 5000).steps[0].strategy == "spectral"
    field[5, 7] = np.nan
    step = ta.explain(physics.evolve, field, HEAT_WEIGHTS, 5000).steps[0]
    assert step.strategy in ("shift", "blocked", "native")
    assert "NaN" in step.reason
    assert_close(physics.evolve(field, HEAT_WEIGHTS, 20), ndimage_loop(field, HEAT_WEIGHTS, 20))


@pytest.mark.parametrize("weights", [[0.5, 0.3, 0.2], [0.6, -0.2, 0.6]], ids=["drift at a wall", "growth"])
def test_the_planner_steps_where_modes_would_mislead(weights):
    step = ta.explain(physics.evolve, noise(4096), weights, 5000, plan_for="cpu").steps[0]
    assert step.strategy in ("shift", "blocked", "native")


def test_varying_coefficients(backend, target):
    field, k = noise((12, 18), np.float32), 0.05 + 0.2 * np.random.default_rng(0).random((12, 18))
    theirs = field
    for _ in range(10):
        theirs = theirs + k.astype(np.float32) * ndimage.laplace(theirs, mode="nearest")
    assert_close(
        physics.evolve(field, diffuse, steps=10, mode="nearest", args=(k,), strategy="shift"), theirs
    )
    captured = physics.evolve(field, lambda u: u[0, 0] + k * laplacian(u), 10, "nearest", strategy="shift")
    assert_close(captured, theirs)
    with pytest.raises(ta.UnsupportedError, match="not linear"):
        physics.evolve(field, diffuse, steps=10, args=(k,), strategy="spectral")


def test_coupled_nonlinear_fields(backend):
    @physics.stencil
    def gray_scott(u, v, feed):
        reaction = u[0, 0] * v[0, 0] ** 2
        return (
            u[0, 0] + 0.16 * laplacian(u) - reaction + feed * (1 - u[0, 0]),
            tnp.where(v[0, 0] > 0.5, 0.5, v[0, 0]) + 0.08 * laplacian(v) + tnp.tanh(reaction),
        )

    u, v = start = np.abs(noise((12, 18))) / 4, np.abs(noise((12, 18), seed=1)) / 4
    for _ in range(8):
        reaction = u * v**2
        u, v = (
            u + 0.16 * ndimage.laplace(u, mode="wrap") - reaction + 0.04 * (1 - u),
            np.minimum(v, 0.5) + 0.08 * ndimage.laplace(v, mode="wrap") + np.tanh(reaction),
        )
    ours = physics.evolve(start, gray_scott, 8, "wrap", args=(0.04,))
    assert_close(ours[0], u)
    assert_close(ours[1], v)


def test_game_of_life(backend):
    @physics.stencil
    def life(cell):
        alive = sum(cell[i, j] for i in (-1, 0, 1) for j in (-1, 0, 1))
        return (alive == 3) | ((cell[0, 0] == 1) & (alive == 4))

    glider = np.pad([[0, 1, 0], [0, 0, 1], [1, 1, 1]], (0, 5))
    np.testing.assert_array_equal(physics.evolve(glider, life, 28, "wrap"), np.roll(glider, (7, 7), (0, 1)))


def test_complex_fields():
    field, weights = noise(16) + 1j * noise(16, seed=1), np.array([0.1j, 0.9, 0.2])
    assert_close(physics.evolve(field, weights, 5, "wrap"), ndimage_loop(field, weights, 5, "wrap"))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_linear_rule_is_recognised_with_its_source(strategy):
    @physics.stencil
    def rule(u, source, rate):
        return u[0, 0] - (-laplacian(u)) / (1 / rate) + 0.5 * source[0, 1] + 0.125

    theirs = field = noise((12, 18))
    source = noise((12, 18), seed=1)
    for _ in range(21):
        theirs = theirs + 0.2 * ndimage.laplace(theirs, mode="wrap") + 0.5 * np.roll(source, -1, 1) + 0.125
    assert_close(physics.evolve(field, rule, 21, "wrap", args=(source, 0.2), strategy=strategy), theirs)


def test_a_rule_is_called_once_and_new_numbers_compile_nothing(backend):
    calls = []

    def rule(u):
        calls.append(rate)
        return u[0] + rate * tnp.sin(u[1])

    with ta.profile() as profile:
        for rate in (0.25, 0.5):
            (*_, (_, ours)) = physics.trajectory(
                [0.0, 1.0], rule, steps=2, every=1, mode="nearest", strategy="shift"
            )
            once = 1 + rate * np.sin(1)
            np.testing.assert_allclose(ours, [rate * np.sin(1), once] + rate * np.sin(once))
    assert calls == [0.25, 0.5]
    assert not any(step.compiled for step in profile.steps[1:])


def test_trajectory_is_lazy_and_its_frames_are_the_callers():
    field = noise((12, 18))
    frames = physics.trajectory(field, HEAT_WEIGHTS, steps=10**12, every=4)
    for expected in (4, 8):
        step, frame = next(frames)
        assert step == expected
        assert_close(frame, ndimage_loop(field, HEAT_WEIGHTS, step))
        frame[:] = 0
    assert [step for step, _ in physics.trajectory(field, HEAT_WEIGHTS, steps=10, every=4)] == [4, 8, 10]


def test_blocks_of_coupled_fields(backend, monkeypatch):
    def rule(u, v, k):
        return 0.5 * u[0, 0] + k[0, 1] * v[-1, 1], 0.9 * v[0, 0] + 0.1 * u[0, -2]

    for name, value in {"_WINDOW_BYTES": 1 << 18, "_POINTS_PER_LAUNCH": 0, "_STEPS_PER_COPY": 0.4}.items():
        monkeypatch.setattr(f"tpuapps.physics.stepping.blocking.{name}", value)
    u, v, k = (noise((150, 260), np.float32, seed) for seed in range(3))
    with ta.profile() as profile:
        ours = physics.evolve((u, v), rule, 11, ("wrap", "mirror"), args=(k,), strategy="blocked")
    for _ in range(11):
        wide_u, wide_v, wide_k = (np.pad(x, ((0, 0), (2, 2)), "reflect") for x in (u, v, k))
        u, v = 0.5 * u + wide_k[:, 3:-1] * np.roll(wide_v, 1, 0)[:, 3:-1], 0.9 * v + 0.1 * wide_u[:, :-4]
    assert profile.steps[0].batches > 8
    assert_close(np.array(ours), np.array([u, v]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", [*STRATEGIES, "blocked"])
@pytest.mark.parametrize("mode", MODES)
def test_windows_give_the_same_answer(strategy, mode):
    field = noise((60, 75))
    with ta.config(backend="numpy"):
        ours = in_batches(100_000, physics.evolve, field, HEAT_WEIGHTS, 9, mode, 0.5, strategy=strategy)
    assert_close(ours, ndimage_loop(field, HEAT_WEIGHTS, 9, mode, 0.5))


def test_a_grid_on_disk_is_read_in_windows_with_several_steps_a_pass(backend, tmp_path):
    class Stored:
        shape, dtype = (150, 170), np.dtype(np.float32)

        def __getitem__(self, region):
            reads.append(field[region].size)
            return field[region]

    reads, field, k = [], noise(Stored.shape, np.float32), np.full((1, 170), 0.2)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, field.shape)
    assert in_batches(200_000, physics.evolve, Stored(), diffuse, 12, "wrap", args=(k,), out=out) is out
    assert_close(np.asarray(out), ndimage_loop(field, 0.2 * CROSS + np.pad([[1]], 1), 12, "wrap"))
    assert max(reads) * 4 < 200_000 / 4
    with ta.config(memory_limit=200_000):
        few, many = (
            ta.explain(physics.evolve, field, diffuse, steps, args=(k,)).steps[0] for steps in (1, 100)
        )
    assert many.batches < 60 * few.batches


def test_long_runs_go_in_rounds_of_constant_memory(backend, monkeypatch):
    monkeypatch.setattr("tpuapps.runtime.tiling.pieces.SECONDS_PER_PIECE", 1e-5)
    field = noise((12, 18), np.float32)
    with ta.profile() as profile:
        ours = physics.evolve(field, HEAT_WEIGHTS, 23, strategy="shift")
    assert profile.steps[0].batches > 1
    assert_close(ours, ndimage_loop(field, HEAT_WEIGHTS, 23))
    plans = [
        ta.explain(physics.evolve, field, HEAT_WEIGHTS, steps, strategy="shift") for steps in (10, 10**9)
    ]
    assert plans[0].steps[0].peak_bytes == plans[1].steps[0].peak_bytes


def test_device_arrays_stay_and_trace(framework):
    field = noise((12, 18), np.float32)
    theirs = ndimage_loop(field, 0.2 * CROSS + np.pad([[1]], 1), 5)
    ours = physics.evolve(tnp.asarray(field), lambda u: u[0, 0] + 0.2 * laplacian(u), 5)
    assert isinstance(ours, ta.Array)
    assert_close(np.asarray(ours), theirs)
    compiled = ta.jit(
        lambda u, rate: physics.evolve(u, lambda u, r: u[0, 0] + r * laplacian(u), 5, args=(rate,))
    )
    assert_close(compiled(field, 0.2), theirs)


def test_small_work_loads_no_framework():
    script = """
import sys, numpy as np
from tpuapps import physics
u = np.ones((16, 16))
physics.heat(u, diffusivity=u, dx=1, steps=10, boundary="neumann")
physics.evolve(u, lambda u: u[0, 1] ** 2, steps=10)
physics.hotspot(u, u, steps=1000)
physics.poisson(physics.gaussian_filter(u, 1), dx=1, boundary="dirichlet")
print(*{"jax", "tensorflow", "numba", "matplotlib", "pandas"} & set(sys.modules))
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


@pytest.mark.parametrize(
    ("error", "message", "rule", "options"),
    [
        (TypeError, "tnp.where", lambda u: u[0, 0] if u[0, 0] > 0 else 0, {}),
        (TypeError, r"write u\[0, 0\]", lambda u: 2 * u, {}),
        (TypeError, r"write u\[0, 0\]", lambda u: tnp.where(u == 1, 0, u[0, 0]), {}),
        (TypeError, r"write u\[0, 0\]", lambda u, wall: u[0, 0] * (wall != 1), {"args": (np.eye(3),)}),
        (TypeError, r"write u\[0, 0\]", lambda u, wall: 0 if wall else u[0, 0], {"args": (np.eye(3),)}),
        (ValueError, "needs 2 whole-number offsets", lambda u: u[1], {}),
        (TypeError, "not elementwise", lambda u: u[0, 0] - tnp.mean(u[0, 0]), {}),
        (ValueError, "one value for each", lambda u: None, {}),
        (TypeError, "complex", lambda u: 1j * u[0, 0], {}),
        (ValueError, r"shape \(2, 2\)", diffuse, {"args": (np.eye(2),)}),
        (TypeError, r"args=\(k,\)", diffuse, {"args": np.eye(3)}),
        (ValueError, "as many axes", [1, 2, 1], {}),
        (ValueError, "steps must be at least 0", CROSS, {"steps": -1}),
        (TypeError, "whole number", CROSS, {"steps": 2.5}),
        (ValueError, "unknown mode", CROSS, {"mode": "periodic"}),
        (ValueError, "out has shape", CROSS, {"out": np.eye(2)}),
    ],
)
def test_bad_input(error, message, rule, options):
    with pytest.raises(error, match=message):
        physics.evolve(np.eye(3), rule, **options)


@pytest.mark.parametrize(("steps", "mode"), [(1, "wrap"), (1, "constant"), (3, "mirror")])
def test_a_brief_run_on_a_large_grid_goes_in_bands(monkeypatch, steps, mode):
    monkeypatch.setattr("tpuapps.physics.stepping.shifts.CPU_WINDOW_BYTES", 16_000)
    field = noise((200, 40))
    with ta.config(backend="numpy"), ta.profile() as profile:
        ours = physics.evolve(field, HEAT_WEIGHTS, steps, mode, strategy="shift")
    assert profile.steps[0].batches > 1
    assert_close(ours, ndimage_loop(field, HEAT_WEIGHTS, steps, mode))
