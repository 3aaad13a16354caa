import numpy as np
import pytest

import tpuapps as ta
from tests.physics.helpers import assert_close, in_batches, noise
from tpuapps import physics
from tpuapps.bench.jobs import devito_peer
from tpuapps.physics import Dirichlet, Neumann, Robin

SHOT = {
    "dx": (10, 12),
    "duration": 0.08,
    "sources": [(103, 151), (5, 20)],
    "wavelet": physics.ricker(30),
    "receivers": [(0, 0), (155.5, 200), (290, 468)],
    "absorb_width": 6,
    "boundary": {0: (Dirichlet(), "absorbing"), 1: "periodic"},
    "snapshot_every": 7,
}


@pytest.fixture(params=["shift", "blocked", "native"])
def strategy(request):
    if request.param == "native":
        pytest.importorskip("numba")
    with ta.config(backend="numpy"):
        yield request.param


def model(dtype=np.float32):
    return (2000 + 200 * noise((30, 40))).astype(dtype)


def assert_same_shot(ours, theirs):
    for name in ("u", "traces", "snapshots"):
        assert_close(getattr(ours, name), getattr(theirs, name), roundings=100)


def standing_wave_error(cells, order, dt, duration, strategy, push=0):
    """Axis 0 has a fixed wall a cell outside and a free one half a cell outside; axis 1 is a ring."""
    dx = 1 / (cells + 0.5), 1 / cells
    mode = np.sin(3.5 * np.pi * dx[0] * np.arange(1, cells + 1))[:, None] * np.cos(
        4 * np.pi * dx[1] * np.arange(cells)
    )
    frequency = 2 * np.pi * np.hypot(3.5, 4)
    boundary = {0: ("dirichlet", "neumann"), 1: "periodic"}
    options = {
        "dx": dx,
        "duration": duration,
        "dt": dt,
        "order": order,
        "boundary": boundary,
        "strategy": strategy,
    }
    ours = physics.wave(
        np.full(mode.shape, 2.0), initial=mode, initial_rate=push * frequency * mode, **options
    )
    angle = frequency * ours.times[-1]
    return np.abs(ours.u - mode * (np.cos(angle) + push * np.sin(angle))).max()


@pytest.mark.parametrize("order", [2, 4, 6, 8])
def test_standing_waves_converge_at_their_order_in_space(strategy, order):
    coarse, fine = (standing_wave_error(cells, order, 1e-5, 1e-4, strategy) for cells in (16, 32))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.4)


def test_standing_waves_converge_at_second_order_in_time(strategy):
    coarse, fine = (standing_wave_error(48, 8, dt, 0.1, strategy, push=1) for dt in (0.004, 0.002))
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.15)


def test_a_point_source_in_three_dimensions_has_the_greens_amplitude(framework):
    wavelet, source, receiver = physics.ricker(0.1, delay=12), np.array([9.0, 9, 9]), np.array([19.0, 9, 11])
    options = {"sources": source, "wavelet": wavelet, "receivers": receiver, "absorb_width": 15, "dt": 0.2}
    shot = physics.wave(np.ones((24, 19, 19), np.float32), dx=1, duration=32, **options)
    distance = np.linalg.norm(receiver - source)
    exact = wavelet(shot.times - distance) / (4 * np.pi * distance)
    np.testing.assert_allclose(shot.traces[:, 0], exact, atol=0.02 * exact.max())


def test_positions_are_interpolated():
    ramp = np.add.outer(3 * np.arange(5.0), np.arange(6.0))
    shot = physics.wave(
        np.ones((5, 6)), dx=(2, 0.5), duration=0, initial=ramp, receivers=[(3, 0.6), (8, 2.5)]
    )
    np.testing.assert_allclose(shot.traces, [[3 * 1.5 + 1.2, 17]])


def test_absorbing_layers_act_as_open_space(strategy):
    def record(margin, boundary, strategy):
        positions = np.array([(15, 15), (25, 15), (27, 27)]) + margin
        options = {
            "sources": positions[0],
            "receivers": positions[1:],
            "boundary": boundary,
            "strategy": strategy,
        }
        velocity = np.ones((30 + 2 * margin,) * 2, np.float32)
        return physics.wave(
            velocity, dx=1, duration=130, wavelet=physics.ricker(0.07), order=4, **options
        ).traces

    open_space = record(60, "dirichlet", "auto")
    assert np.abs(record(0, "absorbing", strategy) - open_space).max() < 0.005 * np.abs(open_space).max()


@pytest.mark.parametrize("wall", ["absorbing", Robin(0.7), Robin(50), "dirichlet", "neumann"], ids=str)
def test_the_largest_stable_step_is_stable(wall):
    pytest.importorskip("numba")
    options = {"dx": 1, "duration": 1000, "initial": noise((12, 10)), "boundary": wall, "absorb_width": 5}
    with pytest.raises(ValueError, match=r"largest stable step is 0\.554632"):
        physics.wave(np.ones((12, 10)), dt=0.56, **options)
    assert np.abs(physics.wave(np.ones((12, 10)), dt=0.554632, **options, strategy="native").u).max() < 30


def test_a_slope_that_meets_its_walls_stays_at_rest(strategy):
    ramp = np.add.outer(0.5 * np.arange(1.0, 9), np.zeros(7))
    for walls in [(Dirichlet(0), Neumann(1)), (Robin(2, -0.25), Dirichlet(4.5))]:
        options = {"dx": 0.5, "duration": 3, "boundary": {0: walls, 1: "neumann"}, "strategy": strategy}
        assert_close(physics.wave(np.ones(ramp.shape), initial=ramp, **options).u, ramp, roundings=200)


@pytest.mark.exhaustive
def test_the_frameworks_and_plans_agree(framework, target):
    with ta.config(backend="numpy", strict=False):
        theirs = physics.wave(model(), **SHOT, strategy="shift")
    ours = physics.wave(model(), **SHOT)
    assert_same_shot(ours, theirs)
    assert ours.traces.shape == (len(ours.times), 3)
    assert ours.times[-1] == pytest.approx(0.08)
    np.testing.assert_allclose(ours.snapshots[:, 0, 0], ours.traces[7::7, 0])
    np.testing.assert_array_equal(ours.snapshot_times, ours.times[7::7])


def test_windows_give_the_same_shot(strategy):
    whole = physics.wave(model(), **SHOT, order=4, strategy="shift")
    assert_same_shot(in_batches(45_000, physics.wave, model(), **SHOT, order=4, strategy=strategy), whole)


def test_sampled_wavelets_add_up():
    samples = noise((12, 2))
    options = {**SHOT, "dt": 0.002, "duration": 0.04}
    both = physics.wave(model(float), **{**options, "wavelet": samples})
    each = [
        physics.wave(model(float), **{**options, "sources": SHOT["sources"][i], "wavelet": samples[:, i]})
        for i in (0, 1)
    ]
    assert_close(both.u, each[0].u + each[1].u)


@pytest.mark.exhaustive
@pytest.mark.skipif(devito_peer.interpreter() is None, reason=devito_peer.MISSING)
def test_a_marmousi_shot_agrees_with_devito(data):
    velocity = 1000 * physics.read_grid(data / "grids/marmousi/vp_marmousi_bi", shape=(1601, 401), raw="<f4")
    velocity = velocity[600:1000, :200]
    source, receivers = (1503.0, 20.0), [(x, 22.0) for x in np.arange(10.0, 2990, 25)]
    options = {"dx": 7.5, "duration": 1.2, "dt": 0.0008, "sources": [source], "receivers": receivers}
    ours = physics.wave(velocity, wavelet=physics.ricker(12), **options)
    inputs = {
        "velocity": velocity,
        "dx": 7.5,
        "dt": ours.dt,
        "samples": physics.ricker(12)(ours.times),
        "width": 40,
    }
    with devito_peer.peer("shot", ours.traces.shape, source=source, receivers=receivers, **inputs) as solve:
        theirs = solve()
    # Trace by trace, so that the loud ones by the source do not hide the others.
    assert (np.linalg.norm(ours.traces - theirs, axis=0) < 5e-3 * np.linalg.norm(theirs, axis=0)).all()


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"sources\[0\] is at \(400.0, 0.0\), outside", {"sources": [(400, 0)]}),
        (ValueError, "one row of 2 coordinates", {"receivers": [1, 2, 3]}),
        (ValueError, "order must be", {"order": 3}),
        (ValueError, "go together", {"wavelet": None}),
        (ValueError, "needs their interval", {"wavelet": [0, 1, 0]}),
        (ValueError, "spacing dx must be positive", {"dx": -1}),
        (ValueError, "velocity must be finite and positive", {"velocity": np.zeros((30, 40))}),
        (ValueError, "density must be finite and positive", {"density": -model()}),
        (ValueError, "the same shots", {"sources": np.ones((2, 1, 2)), "receivers": np.ones((3, 1, 2))}),
        (MemoryError, "matching units", {"duration": 1e11}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        physics.wave(**{"velocity": model(), **SHOT, **changes})


def test_a_constant_density_changes_nothing():
    with ta.config(backend="numpy"):
        assert_same_shot(physics.wave(model(float), density=2200, **SHOT), physics.wave(model(float), **SHOT))


@pytest.mark.parametrize("order", [2, 8])
def test_a_step_in_density_reflects_by_its_impedance(order):
    cells = np.arange(240.0)
    pulse = np.exp(-(((cells - 60) / 10) ** 2))
    options = {"initial": pulse, "initial_rate": -np.gradient(pulse), "receivers": [80, 160], "order": order}
    shot = physics.wave(np.ones(240), density=np.where(cells < 120, 1, 3), dx=1, duration=115, **options)
    np.testing.assert_allclose(shot.traces[shot.times > 70].max(axis=0), [1 / 2, 3 / 2], rtol=0.02)


def test_a_smooth_density_converges_at_second_order():
    """With a density of exp(2x), exp(x) sin(πx) is a mode of frequency sqrt(1 + π²)."""

    def error(cells):
        x = np.arange(1, cells) / cells
        mode, options = np.exp(x) * np.sin(np.pi * x), {"dx": 1 / cells, "order": 2, "boundary": "dirichlet"}
        shot = physics.wave(np.ones(cells - 1), density=np.exp(2 * x), duration=0.4, initial=mode, **options)
        return np.abs(shot.u - mode * np.cos(0.4 * np.hypot(1, np.pi))).max()

    assert np.log2(error(40) / error(80)) == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize("wall", ["dirichlet", "neumann", "periodic", "absorbing"])
def test_the_largest_step_is_stable_among_wild_densities(wall):
    options = {"density": 10 ** (1.5 * noise(14)), "initial": noise(14, seed=1), "boundary": wall, "dx": 1}
    step = physics.wave(np.ones(14), duration=1000, **options).dt / 0.8
    assert np.abs(physics.wave(np.ones(14), duration=1000, dt=0.995 * step, **options).u).max() < 100


SHOTS = {**SHOT, "sources": [[(103, 151)], [(5, 20)], [(200, 400)]], "order": 2, "duration": 0.025}


def assert_each_shot(ours, **changes):
    for index, sources in enumerate(SHOTS["sources"]):
        own = {name: value[index] for name, value in changes.items()}
        with ta.config(backend="numpy", strict=False, cluster=None, device="cpu"):
            alone = physics.wave(model(), **{**SHOTS, "sources": sources, **own}, strategy="shift")
        for name in ("u", "traces", "snapshots"):
            assert_close(getattr(ours, name)[index], getattr(alone, name), roundings=100)


@pytest.mark.parametrize("limit", [None, 100_000])
def test_shots_are_independent(strategy, limit):
    receivers = 140 + 40 * noise((3, 4, 2))
    with ta.config(memory_limit=limit):
        ours = physics.wave(model(), **{**SHOTS, "receivers": receivers}, strategy=strategy)
    assert_each_shot(ours, receivers=receivers)


@pytest.mark.exhaustive
def test_shots_go_to_a_cluster():
    pytest.importorskip("numba")
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    survey = {**SHOTS, "dt": 0.002, "snapshot_every": None}
    gradient = ta.grad(lambda velocity: (physics.wave(velocity, **survey).traces ** 2).sum())
    with distributed.Client(**options) as client, ta.config(cluster=client):
        with ta.profile() as profile:
            ours = physics.wave(model(), **SHOTS)
        with distributed.get_task_stream(client) as stream:
            remote = gradient(model())
    assert len(stream.data) >= 6
    assert_close(remote, gradient(model()))
    assert profile.steps[0].device == "cluster"
    assert_each_shot(ours)
