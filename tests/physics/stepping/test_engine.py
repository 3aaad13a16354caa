"""Stages, components, boundaries, walls, sources, probes and stops, against loops written in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import HEAT_WEIGHTS, assert_close, examples, in_batches, ndimage_loop, noise
from tpuapps import physics
from tpuapps.physics import Dirichlet, Neumann, Probe, Robin, Series, Source, Time

STEPPERS = ["shift", "blocked"]


def magnetic(e, h, speed, t):
    return e, [h[0][0, 0] - 0.5 * (e[0, 1] - e[0, 0]), h[1][0, 0] + 0.5 * (e[1, 0] - e[0, 0])]


def electric(e, h, speed, t):
    curl = h[1][0, 0] - h[1][-1, 0] - h[0][0, 0] + h[0][0, -1]
    return e[0, 0] + speed[0, 0] * curl + 0.01 * tnp.sin(t), None


def cavity(shape=(14, 11), steps=9):
    """The arguments of a run that has every feature, and its answer."""
    e, h, speed = noise(shape), noise((2, *shape), seed=1), 0.4 + 0.02 * noise(shape, seed=2)
    metal, pulse = noise(shape, seed=3) > 1, noise(steps - 2, seed=4)
    options = {
        "steps": steps,
        "args": (speed, Time(0.3, start=1)),
        "ndim": 2,
        "boundary": [
            {0: ("nearest", Dirichlet(2)), 1: "periodic"},
            {0: ("nearest", "constant"), 1: "periodic"},
        ],
        "walls": [metal, None],
        "sources": [Source([(3, 4.25)], pulse), Source([(5, 0)], pulse, field=1, component=1, weights=[3])],
        "probes": [Probe([(0, 0), (6.5, 10)]), Probe([[(1, 2), (13, 3)]], 1, 0, weights=[[2, -1]])],
        "snapshot_every": 4,
    }
    fields, (hx, hy), first, second, snapshots = (e, h), h.copy(), [], [], []
    for n, sample in enumerate([*pulse, 0, 0]):
        hx -= 0.5 * (np.roll(e, -1, 1) - e)
        hy += 0.5 * np.diff(e, axis=0, append=2)
        hy[5, 0] += 3 * sample
        curl = np.diff(hy, axis=0, prepend=hy[:1]) - hx + np.roll(hx, 1, 1)
        e = np.where(metal, e, e + speed * curl + 0.01 * np.sin(1 + 0.3 * n))
        e[3, 4:6] += sample * np.array([0.75, 0.25])
        first.append([e[0, 0], e[6:8, 10].mean()])
        second.append([2 * hx[1, 2] - hx[13, 3]])
        snapshots += [e] * (n % 4 == 3)
    return fields, options, [e, np.array([hx, hy]), np.array(first), np.array(second), np.array(snapshots)]


def assert_cavity(result, expected):
    for ours, theirs in zip([*result.u, *result.traces, result.snapshots], expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("strategy", STEPPERS)
def test_staggered_fields_with_every_feature(backend, strategy):
    fields, options, expected = cavity()
    result = physics.evolve(fields, [magnetic, electric], **options, strategy=strategy)
    assert_cavity(result, expected)
    assert (result.steps, result.converged) == (9, False)


@pytest.mark.parametrize("strategy", [*STEPPERS, "native"])
def test_windows_keep_sources_and_probes(strategy):
    if strategy == "native":
        pytest.importorskip("numba")
    fields, options, expected = cavity((40, 45), steps=5)
    with ta.config(backend="numpy"):
        result = in_batches(
            150_000, physics.evolve, fields, [magnetic, electric], **options, strategy=strategy
        )
    assert_cavity(result, expected)


def test_a_traced_run_gives_the_same_records(backend):
    fields, options, expected = cavity()
    with ta.config(strict=backend != "numpy"):
        result = ta.jit(lambda *fields: physics.evolve(fields, [magnetic, electric], **options))(*fields)
    assert_cavity(result, expected)


SIDES = st.sampled_from(
    ["nearest", "mirror", "reflect", "constant", Dirichlet(1.5), Dirichlet(-1), Neumann(0.5), Robin(0.7, 2)]
)
OFFSETS = st.tuples(st.integers(-2, 2), st.integers(-2, 2))
TERMS = st.lists(st.tuples(st.integers(0, 2), st.just((0, 0)) | OFFSETS), max_size=3)


@examples(20)
@given(
    st.lists(st.tuples(TERMS, TERMS, TERMS), min_size=1, max_size=2),
    st.lists(
        st.fixed_dictionaries({0: st.tuples(SIDES, SIDES), 1: st.tuples(SIDES, SIDES)}),
        min_size=1,
        max_size=3,
    ),
    st.integers(0, 5),
)
def test_overwriting_buffers_gives_the_plain_steps(stages, boundaries, steps):
    """A result is left alone, a copy, a shift, or a sum with a value that the results share."""

    def stage(results):
        def rule(*fields):
            shared = tnp.tanh(fields[0][0, 1] + fields[2][0, 0])
            taps = [[fields[field][offset] for field, offset in terms] for terms in results]
            return [sum(terms, shared) if len(terms) > 1 else next(iter(terms), None) for terms in taps]

        return rule

    options = {"boundary": (boundaries * 3)[:3], "sources": Source([(0, 0)], [1, 2, 3], field=1)}
    with ta.config(backend="numpy"):
        plain, ours = (
            physics.evolve(tuple(noise((3, 5, 6))), list(map(stage, stages)), steps, **options, strategy=name)
            for name in STEPPERS
        )
    assert_close(np.array(ours), np.array(plain))


@pytest.mark.parametrize("strategy", ["auto", "shift", "blocked", "traced"])
def test_a_run_stops_at_its_tolerance(strategy, tmp_path):
    field, weights = noise((6, 7)), 0.9 * HEAT_WEIGHTS
    changes = {
        n: ndimage_loop(field, weights, n) - ndimage_loop(field, weights, n - 1) for n in range(7, 99, 7)
    }
    steps = min(n for n, change in changes.items() if np.abs(change).max() <= 1e-4)

    def run(field, steps, **options):
        return physics.evolve(field, weights, steps, tolerance=1e-4, check_every=7, **options)

    with ta.config(backend="numpy"):
        if strategy == "traced":
            result, short = (ta.jit(run)(field, count) for count in (500, 10))
        else:
            result = run(field, 10**9, strategy=strategy, out=np.empty((6, 7)))
            short = run(field, 10, strategy=strategy)
    assert (result.steps, result.converged, short.steps, short.converged) == (steps, True, 10, False)
    np.testing.assert_allclose(result.u, ndimage_loop(field, weights, steps), atol=1e-13)


def test_series_go_on_across_rounds_frames_and_checkpoints(tmp_path):
    gains, pulse = noise(600), noise(600, seed=1)
    options = {"args": (Series(gains), Time()), "sources": Source([1], pulse)}

    def rule(u, gain, n):
        return u[0] + gain * n

    totals = np.cumsum(gains * np.arange(600))[:, None] + np.cumsum(pulse)[:, None] * [0, 1]
    assert_close(physics.evolve([0, 0], rule, 600, probes=Probe([0, 1]), **options).traces[0], totals)
    frames = [frame for _, frame in physics.trajectory([0, 0], rule, 9, every=3, **options)]
    assert_close(np.array(frames), totals[2:9:3])
    for steps in (7, 11):
        resumed = physics.evolve(
            [0, 0], rule, steps, checkpoint=tmp_path / "run", checkpoint_every=3, **options
        )
        assert_close(resumed, totals[steps - 1])
    with pytest.raises(ValueError, match="checkpoint"):
        physics.evolve(
            [0, 0], rule, 11, checkpoint=tmp_path / "run", **{**options, "sources": Source([0], pulse)}
        )


def test_a_lone_field_with_components_and_its_labels():
    xarray = pytest.importorskip("xarray")
    coords = {"part": ["right", "left"], "x": np.arange(4) / 2}
    field = xarray.DataArray(np.arange(8).reshape(2, 4), coords, name="f", attrs={"units": "kg"})
    gains = np.array([[1.0], [2.0]])
    ours = physics.evolve(
        field,
        lambda f, g: [g[0][0] * f[0][-1], g[1][0] * f[1][1]],
        1,
        ndim=1,
        args=(gains,),
        boundary=[Dirichlet(9), "nearest"],
    )
    xarray.testing.assert_identical(ours, field.copy(data=np.array([[9.0, 0, 1, 2], [10, 12, 14, 14]])))


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "with ndim=1", {"ndim": 1}),
        (ValueError, "list of 1, but there are 2 fields", {"boundary": ["neumann"]}),
        (ValueError, "periodic on both sides of all fields", {"boundary": ["neumann", "periodic"]}),
        (ValueError, "one or the other", {"mode": "wrap"}),
        (ValueError, "boolean array", {"walls": np.ones((14, 11))}),
        (ValueError, r"cells\[1\] is at \(14.0, 0.0\), outside", {"probes": Probe([(0, 0), (14, 0)])}),
        (ValueError, "components 0 to 1", {"probes": Probe([(0, 0)], field=1)}),
        (ValueError, "fields are 0 to 1", {"probes": Probe([(0, 0)], field=2)}),
        (ValueError, "weights has shape", {"probes": Probe([(0, 0)], weights=[1, 2])}),
        (ValueError, r"Give \(steps,\) or \(steps, 1\)", {"sources": Source([(0, 0)], np.ones((9, 2)))}),
        (TypeError, "is complex", {"sources": Source([(0, 0)], [1j])}),
        (TypeError, "list of physics.Source", {"sources": [(0, 0)]}),
        (ValueError, "each of the 9 steps", {"args": (np.ones((14, 11)), Series([1, 2]))}),
        (ValueError, "keeps only the fields", {"checkpoint": "unused"}),
        (ValueError, "a list of 2 components for field 1", {"weights": lambda e, h, *_: (e, h[0][0, 0])}),
    ],
)
def test_bad_input(error, message, changes):
    fields, options, _ = cavity()
    with pytest.raises(error, match=message):
        physics.evolve(fields, **{"weights": [magnetic, electric], **options, **changes})
