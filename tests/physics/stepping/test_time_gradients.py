"""Gradients through time loops, against central differences in float64."""

import tracemalloc

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import as_scalar, assert_gradient
from tests.physics.helpers import HEAT_WEIGHTS, assert_close, noise
from tests.physics.stepping.test_engine import cavity, electric, magnetic
from tpuapps import core, physics
from tpuapps.physics import Dirichlet, Neumann, Probe, Robin, Series, Source

VELOCITY = 2 + 0.1 * noise((9, 11))
SURVEY = {"dx": (1, 1.2), "dt": 0.2, "duration": 4.6, "absorb_width": 3, "receivers": [(0, 0), (6.5, 7.1)]}
SOURCES = np.array([[(2.3, 4.1), (0.4, 11.5)], [(7.5, 0.3), (3.3, 3.3)]])


@pytest.mark.exhaustive
def test_evolve_with_every_feature(planned):
    (e, h), options, _ = cavity(steps=6)

    def run(e, h, speed, pulse, weights):
        sources = [Source([(3, 4.25)], pulse), Source([(5, 0)], pulse, 1, 1, weights)]
        changes = {"args": (speed, options["args"][1]), "sources": sources}
        return physics.evolve((e, h), [magnetic, electric], **{**options, **changes})[:3]

    assert_gradient(run, e, h, options["args"][0], noise(5), np.array([3.0]))


def test_evolve_by_numbers_series_and_positions(framework):
    """The steps make nested loops, and leave a rest."""

    def run(rate, gains, place):
        def rule(u, gain):
            return u[0] + rate * (u[1] - u[0]) + gain * tnp.sin(u[-1])

        options = {"args": (Series(gains),), "sources": Source(place, [1, 2]), "probes": Probe(place + 1)}
        return physics.evolve(noise(7), rule, 19, "wrap", **options)[:2]

    assert_gradient(run, np.float64(0.3), 0.1 * noise(19), np.array([2.4]))


def test_evolve_by_its_weights(one_framework):
    weights = np.array([0.2, 0, -0.4, 0.3])
    assert_gradient(lambda u, weights: physics.evolve(u, weights, 3, "mirror"), noise(7), weights)


def test_a_point_on_the_last_cell_has_the_slope_before_it(one_framework):
    def reading(places):
        return physics.evolve([5.0, 0, 1, 3], lambda u: u[0], 1, probes=Probe(places)).traces[0].sum()

    np.testing.assert_allclose(ta.grad(reading)(np.array([0.0, 3.0])), [-5, 2])


def test_a_run_that_stops_at_a_tolerance(framework):
    def steady(source):
        def rule(u, source):
            return (u[1] + u[-1]) / 4 + source[0]

        return physics.evolve(np.zeros(6), rule, 63, args=(source,), tolerance=1e-3, check_every=5).u

    assert_gradient(steady, noise(6))


@pytest.mark.exhaustive
def test_hotspot(planned):
    def run(temp, power, ambient, conductivity):
        options = {"ambient": ambient, "conductivity": 100 * conductivity}
        return physics.hotspot(temp, power, steps=4, dt=1e-3, **options), physics.hotspot_steady(
            power, **options
        )

    assert_gradient(run, 3 + noise((6, 5)), noise((6, 5), seed=1), np.float64(2), np.float64(1.1))


@pytest.mark.exhaustive
def test_flow(planned):
    def run(vorticity, viscosity):
        result = physics.flow(vorticity, viscosity=viscosity, dx=(1, 0.8), duration=0.6, dt=0.2)
        return result.vorticity, result.velocity

    assert_gradient(run, noise((8, 10)), np.float64(0.05))


def test_the_gradient_of_a_linear_solver(one_framework):
    assert_gradient(lambda *x: physics.hotspot(*x, steps=5, dt=1e-3, ambient=1), *noise((2, 6, 5)))


def records(velocity, wavelet, initial, rate, sources, **options):
    options = {
        **SURVEY,
        "sources": sources,
        "wavelet": wavelet,
        "initial": initial,
        "initial_rate": rate,
        **options,
    }
    shot = physics.wave(velocity, **options)
    return shot.u, shot.traces, shot.snapshots


WAVE_INPUTS = VELOCITY, noise((15, 2)), noise((9, 11), seed=1), noise((9, 11), seed=2)


@pytest.mark.exhaustive
def test_wave_with_density_and_shots(planned):
    def run(density, *inputs):
        boundary = {0: (Robin(0.7, 1), "absorbing"), 1: "periodic"}
        return records(*inputs, density=density, order=2, boundary=boundary, duration=1, snapshot_every=5)

    assert_gradient(run, 2 + 0.1 * noise((9, 11), seed=3), *WAVE_INPUTS, SOURCES)


@pytest.mark.parametrize(
    ("boundary", "order", "limit", "sources"),
    [
        ({0: (Dirichlet(1), "absorbing"), 1: "periodic"}, 8, None, SOURCES[0]),
        ({0: ("absorbing", Neumann(0.5)), 1: ("neumann", "dirichlet")}, 6, None, SOURCES[0]),
        ("absorbing", 4, 150_000, SOURCES),
    ],
)
def test_the_native_adjoint(one_framework, monkeypatch, boundary, order, limit, sources):
    pytest.importorskip("numba")
    from tpuapps.physics.models.acoustics.adjoint import Adjoint

    calls, backward = [], Adjoint.backward
    monkeypatch.setattr(Adjoint, "backward", lambda *args: calls.append(1) or backward(*args))
    with ta.config(memory_limit=limit):
        assert_gradient(lambda *x: records(*x, boundary=boundary, order=order), *WAVE_INPUTS, sources)
    assert calls


def test_shots_that_do_not_fit_together_have_the_native_gradient_in_turn(framework):
    pytest.importorskip("numba")
    options = {**SURVEY, "duration": 1, "order": 2, "sources": SOURCES, "wavelet": noise(5)}
    gradient = ta.grad(as_scalar(lambda velocity: physics.wave(velocity, **options).traces))
    with ta.config(strict=False):
        native = gradient(VELOCITY)
    with ta.config(memory_limit=100_000):
        assert_close(gradient(VELOCITY), native)


@pytest.mark.parametrize(("limit", "most_grids"), [(None, 300), (4_000_000, 110)])
def test_the_native_adjoint_keeps_few_grids(limit, most_grids):
    pytest.importorskip("numba")
    pytest.importorskip("jax")
    velocity = 1 + 0.01 * noise((92, 92), np.float32)
    options = {"dx": 1, "dt": 0.4, "duration": 1000, "absorb_width": 0, "wavelet": physics.ricker(0.1)}

    def misfit(velocity):
        return tnp.sum(physics.wave(velocity, sources=[(9, 9)], receivers=[(50, 50)], **options).traces ** 2)

    with ta.config(backend="jax"):
        gradient = ta.grad(misfit)
        expected = gradient(velocity)
        with ta.config(memory_limit=limit):
            gradient(velocity)
            tracemalloc.start()
            try:
                ours, peak = gradient(velocity), tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert peak < most_grids * 40_000
    assert_close(ours, expected)


def test_checkpoints_follow_the_memory_limit(one_framework):
    field = noise((16, 16))
    total = as_scalar(lambda u: physics.evolve(u, lambda u: tnp.sin(u[1, 0]) + 0.1 * u[0, 0], 1000))
    expected = ta.grad(total)(field)
    with ta.config(memory_limit=50 * field.nbytes):
        assert_close(ta.grad(total)(field), expected, roundings=1000)
    with ta.config(memory_limit=20 * field.nbytes), pytest.raises(MemoryError, match="fewest checkpoints"):
        ta.grad(total)(field)


def test_frequent_snapshots_keep_no_state_each(one_framework, monkeypatch):
    trips, scan = [], core.scan
    monkeypatch.setattr(core, "scan", lambda *args: trips.append(args[3]) or scan(*args))
    options = {"probes": Probe([1]), "sources": Source([2], noise(47)), "snapshot_every": 2}
    assert_gradient(lambda u: physics.evolve(u, lambda u: tnp.sin(u[1]), 47, **options)[:3], noise(4))
    assert max(trips) <= 8


def test_an_ensemble_is_one_batch(framework):
    members = noise((3, 6, 7))
    ours = ta.vmap(lambda u: physics.evolve(u, HEAT_WEIGHTS, 20))(members)
    assert_close(ours, np.array([physics.evolve(u, HEAT_WEIGHTS, 20) for u in members]))


@pytest.mark.parametrize(
    ("error", "message", "function"),
    [
        (
            ta.UnsupportedError,
            "no derivative",
            lambda v: physics.ising((4, 4), temperature=v[0, 0], sweeps=1, seed=0).energy,
        ),
        (
            ta.UnsupportedError,
            "has a gradient",
            lambda v: physics.evolve(v, HEAT_WEIGHTS, 3, strategy="conv"),
        ),
        (ValueError, "Give dt", lambda v: physics.wave(v, dx=1, duration=1).u),
        (ValueError, "Give dt", lambda v: physics.flow(v, viscosity=1, dx=1, duration=1).vorticity),
        (ValueError, "unstable", lambda v: physics.wave(v, dx=1, duration=1, dt=0.5, order=2).u),
        (
            ValueError,
            "unstable",
            lambda v: physics.flow(99 * v, viscosity=0, dx=1, duration=2, dt=1).vorticity,
        ),
        (ValueError, "and positive", lambda v: physics.wave(-v, dx=1, duration=1, dt=0.1, order=2).u),
    ],
)
def test_what_has_no_gradient_raises(one_framework, error, message, function):
    with pytest.raises(error, match=message):
        ta.grad(lambda v: tnp.sum(function(v)))(VELOCITY)


def test_the_callers_tracers_are_found_in_sources_and_series():
    jax = pytest.importorskip("jax")

    def total(pulse):
        options = {"args": (Series(pulse),), "sources": Source([0], pulse)}
        return physics.evolve(np.zeros(2, np.float32), lambda u, x: 2 * u[0] + x, 3, **options).sum()

    np.testing.assert_array_equal(jax.grad(total)(np.ones(3, np.float32)), [12, 6, 3])


def test_a_rule_may_read_the_callers_tracers():
    jax = pytest.importorskip("jax")
    slope = jax.grad(lambda k: physics.evolve(np.ones(4, np.float32), lambda u: k * u[0], 2).sum())
    assert slope(2.0) == 16
