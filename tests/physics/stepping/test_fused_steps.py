"""The fused kernel of stencils: interpreted against SciPy and the plain program, and lowered for chips."""

import dataclasses
import importlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import assert_close, examples, ndimage_loop, noise
from tpuapps import core, physics
from tpuapps.core import tree
from tpuapps.physics.stepping.arguments import evolution_of
from tpuapps.physics.stepping.evolve import EVOLVE
from tpuapps.physics.stepping.fused import code, layout, strategy
from tpuapps.runtime import fused
from tpuapps.runtime.planning.targets import TARGETS

TPU, GPU = "tpu-v5e", "gpu-h100"
# Three of the smallest windows along each axis, the last of them with very few cells.
SHAPES = {TPU: (33, 258), GPU: (121, 113)}
slow = pytest.mark.exhaustive


def plans(quick=None):
    each = [pytest.param(plan, marks=[] if plan == quick else slow) for plan in (TPU, GPU)]
    return pytest.mark.parametrize("plan", each)


@pytest.fixture
def small_windows(with_kernels, monkeypatch):
    monkeypatch.setattr(strategy, "_is_sample", lambda problem: True)


@pytest.fixture
def counts(lowered):
    return importlib.import_module("benchmarks.stencil_kernel")


def grid(shape, seed=0):
    return noise(shape, np.float32, seed)


def check(plan, solver, *args, **options):
    with ta.config(backend="numpy"):
        expected = solver(*args, strategy="shift", **options)
    with ta.config(plan_for=plan):
        found = solver(*args, strategy="fused", **options)
    parts = (vars(one) if dataclasses.is_dataclass(one) else one for one in (found, expected))
    for ours, theirs in zip(*(tree.flatten(one)[0] for one in parts), strict=True):
        if np.asarray(theirs).dtype.kind == "f":
            assert_close(np.asarray(ours), np.asarray(theirs), 200)
        else:
            assert ours == theirs


def conduction(u, k):
    flows = ((k[at] + k[0, 0]) * (u[at] - u[0, 0]) for at in ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1)))
    return u[0, 0] + 0.02 * sum(flows)


@pytest.mark.parametrize(
    ("plan", "modes"),
    [
        pytest.param(plan, modes, marks=[] if (plan, modes[0]) == (TPU, "mirror") else slow)
        for plan in (TPU, GPU)
        for modes in (("mirror", "reflect"), ("wrap", "constant"), ("nearest", "mirror"))
    ],
)
def test_weights_equal_scipys(small_windows, plan, modes):
    field, weights = grid(SHAPES[plan]), noise((5, 3)) / 4
    with ta.config(plan_for=plan):
        found = physics.evolve(field, weights, 5, modes, 0.5, strategy="fused")
    for _ in range(5):  # SciPy takes one mode for all axes, so it gets the ghosts too
        for axis, width in ((1, 1), (0, 2)):
            mode = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}.get(
                modes[axis], modes[axis]
            )
            value = {"constant_values": 0.5} if mode == "constant" else {}
            field = np.pad(field, [(width * (one == axis),) * 2 for one in range(2)], mode, **value)
        field = ndimage_loop(field, weights, 1)[2:-2, 1:-1]
    assert_close(found, field)


@plans(GPU)
def test_sources_and_probes_on_a_torus(small_windows, plan):
    rows, columns = shape = SHAPES[plan]
    cells = [(0, 0), (rows - 0.5, columns - 0.5), (16, 100.25), (16, 100.25)]
    sources = [physics.Source(cells, grid((4, 4), 2)), physics.Source(np.zeros((0, 2)), [1.0])]
    everywhere = np.argwhere(np.ones(shape))[::3]
    probes = [physics.Probe(cells), physics.Probe(everywhere)]
    arguments = {"args": (grid(shape, 1),), "sources": sources, "probes": probes}
    check(plan, physics.evolve, grid(shape), conduction, 5, "wrap", **arguments)


@plans(TPU)
def test_stages_components_walls_and_time(small_windows, plan):
    def magnetic(e, h, t, row, column):
        return e, [h[0][0, 0] - 0.5 * (e[0, 1] - e[0, 0]), row[0, 0] * h[1][0, 0] + 0.5 * (e[1, 0] - e[0, 0])]

    def electric(e, h, t, row, column):
        curl = h[1][0, 0] - h[1][-1, 0] - h[0][0, 0] + h[0][0, -1]
        return e[0, 0] + 0.5 * curl + tnp.where(t > 0.7, tnp.sin(t), 0) * column[0, 0], h

    shape = SHAPES[plan]
    sides = {0: (physics.Dirichlet(2), physics.Robin(0.5, 1)), 1: (physics.Neumann(0.3), "nearest")}
    check(
        plan,
        physics.evolve,
        *((grid(shape), grid((2, *shape), 1)), [magnetic, electric], 7),
        args=(physics.Time(0.25), grid((1, shape[1])) / 3, grid((shape[0], 1))),
        ndim=2,
        boundary=[sides, "neumann"],
        walls=[grid(shape, 2) > 1, None],
        sources=physics.Source([(16, 56)], [1, 2, 3], field=1, component=0),
        snapshot_every=3,
    )


@plans()
@pytest.mark.parametrize("shape", [(3001,), (9, 33, 131), (1, 2), (2, 1, 3)])
def test_lines_volumes_and_tiny_grids(small_windows, plan, shape):
    modes = ["wrap", "mirror", "constant"][: len(shape)]
    cells = [[size - 1 for size in shape], [0] * len(shape)]
    points = {"sources": physics.Source(cells, [1, 2]), "probes": physics.Probe(cells)}
    check(plan, physics.evolve, grid(shape), noise((3,) * len(shape)) / 4, 3, modes, 2.0, **points)


@plans()
def test_a_lopsided_rule_spreads_nan_and_infinities_no_further(small_windows, plan):
    field = np.array(grid(SHAPES[plan]))
    field[0, 0], field[16, 112], field[-1, -1] = np.nan, -np.inf, np.inf
    sides = {0: ("constant", physics.Dirichlet(2)), 1: (physics.Robin(0.3, 1), "mirror")}
    with np.errstate(all="ignore"):
        check(plan, physics.evolve, field, lambda u: u[3, 0] / 2 + u[0, -3] / 3 + u[2, -1], 5, boundary=sides)


@plans()
def test_an_automaton_is_exact(small_windows, plan):
    def life(u):
        count = sum(u[i, j] for i in (-1, 0, 1) for j in (-1, 0, 1))
        return tnp.where((count == 3) | ((count == 4) & (u[0, 0] != 0)), 1.0, 0.0)

    check(plan, physics.evolve, (grid(SHAPES[plan]) > 0.4).astype(np.float32), life, 9, "wrap")


@slow
@pytest.mark.parametrize(("plan", "shape"), [(TPU, (2100, 40)), (GPU, (300, 290))])
def test_the_planners_own_windows_with_deep_halos(with_kernels, plan, shape):
    check(plan, physics.evolve, grid(shape), conduction, 37, ["wrap", "mirror"], args=(grid(shape, 1),))


@slow
def test_a_gpu_takes_float64(small_windows, with_triton):
    check(GPU, physics.evolve, noise((70, 70)), conduction, 3, args=(noise((70, 70), seed=1),))


def _medium(shape):
    return 2 + np.tanh(grid(shape)) / 2


SHOT = {"dx": 1, "wavelet": physics.ricker(0.4), "receivers": [(3, 4.5), (20, 9)], "absorb_width": 6}
SOLVERS = {
    "heat": lambda shape, **how: physics.heat(
        grid(shape),
        diffusivity=_medium(shape),
        dx=1,
        steps=5,
        boundary={0: "periodic", 1: physics.Robin(2, 1)},
        **how,
    ),
    "hotspot": lambda shape, **how: physics.hotspot(320 + grid(shape), _medium(shape) / 1e4, steps=5, **how),
    "wave": lambda shape, **how: physics.wave(_medium(shape), duration=4, sources=[(5, 5)], **SHOT, **how),
    "shots": lambda shape, **how: physics.wave(
        _medium(shape),
        density=_medium(shape),
        duration=4,
        order=4,
        sources=[[(5, 5)], [(18, 7)]],
        **SHOT,
        **how,
    ),
    "elastic": lambda shape, **how: physics.elastic(
        _medium(shape), 1, 1, duration=4, sources=[(5, 5)], **SHOT, **how
    ),
    "maxwell": lambda shape, **how: physics.maxwell(
        _medium(shape), dx=1, duration=2e-8, sources=[(5, 5)], wavelet=physics.ricker(1e8), **how
    ),
    "boltzmann": lambda shape, **how: physics.lattice_boltzmann(
        grid((2, *shape)) / 30, viscosity=0.1, steps=5, boundary="wall", solid=grid(shape) > 2, **how
    ),
}


@slow
@pytest.mark.parametrize("plan", [TPU, GPU])
@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers(small_windows, plan, solver):
    check(plan, SOLVERS[solver], (33, 70))


@slow
def test_a_grid_beyond_the_memory_limit(with_kernels):
    shape, probes = (400, 300), physics.Probe([(0, 0), (200, 150)])
    with ta.config(memory_limit="3MB"), ta.profile() as profile:
        check(TPU, physics.evolve, grid(shape), conduction, 3, "wrap", args=(grid(shape, 1),), probes=probes)
    assert profile.steps[-1].batches > 1


@examples(60)
@given(st.data())
def test_each_window_gets_the_sources_that_it_computes(data):
    size, stride = data.draw(st.integers(9, 40)), data.draw(st.integers(4, 8))
    axis = layout.Axis(size, stride, data.draw(st.integers(0, 4)), 1, data.draw(st.booleans()))
    plan = layout.Layout((layout.Axis(1, 1, 0, 0, False), axis), 1, (1, 1), 1, (1, 1))
    cell = data.draw(st.integers(0, size - 1))
    (bounds, corners), _, _ = layout.patches_of(np.array([[cell], [-1]]), plan, with_halo=True)
    for window in range(axis.windows):
        held = np.arange(-axis.halo, stride + axis.halo) + window * stride
        wanted = np.flatnonzero((held % size if axis.wrapped else held) == cell) + axis.margin
        assert corners[bounds[window] : bounds[window + 1]].tolist() == wanted.tolist()


def every_function(language):
    """A rule that uses all that the language has."""
    binary = {"add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "arctan2"}
    binary |= {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}

    def rule(u, k):
        x, y = u[0, 0], u[0, 1]
        special = {"invert": [x > 0], "where": [x > 0, x, y]}
        special |= {f"bitwise_{name}": [x > 0, y > 0] for name in ("and", "or", "xor")}
        terms = []
        for name in sorted(code.FUNCTIONS[language] - {"astype"}):
            value = core.bind(name, *special.get(name, [x, y] if name in binary else [x])).astype(np.float32)
            terms.append(tnp.where(tnp.isfinite(value), tnp.tanh(value), 2))
        return sum(terms) + tnp.where(x.astype(bool), 1.0, 0.0).astype(np.float32)

    return rule


@plans()
def test_every_function_treats_nan_as_numpy_does(with_kernels, plan):
    values = np.array([np.nan, np.inf, -np.inf, 0, 0.5, -1.5, 2], np.float32)
    field = np.random.default_rng(0).choice(values, (8, 60))
    with np.errstate(all="ignore"):
        check(plan, physics.evolve, field, every_function(TARGETS[plan].kernel_language), 1, args=(1,))


@pytest.mark.parametrize("plan", ["cpu", pytest.param(TPU, marks=slow)])
def test_quotients_and_the_signs_of_zeros_are_numpys(with_kernels, plan):
    def rule(u, mask):
        return tnp.floor(u[1] / 41) + tnp.maximum(mask[0], 1 / -u[0] < 0)

    field = np.arange(0, 41 * 50, 41, dtype=np.float32)
    with np.errstate(all="ignore"):
        check(plan, physics.evolve, field, rule, 1, args=(field < 0,))


def _sample():
    points = {"sources": physics.Source([(1, 1)], [1]), "probes": physics.Probe([(1, 1)])}
    field = grid((9, 9))
    problem, _ = evolution_of("test", field, conduction, 5, ["mirror", "wrap"], args=(field,), **points)
    return strategy.Fused().sample(problem, TARGETS[TPU])


@slow
def test_a_tpus_kernel_has_no_race(lowered):
    problem = dataclasses.replace(_sample(), steps=3)
    found = lowered.with_race_detector(EVOLVE, problem)
    assert strategy.Fused().agrees(found, EVOLVE.run(problem, "shift"))


@pytest.mark.parametrize("chip", [TPU, pytest.param("tpu-v6e", marks=slow)])
def test_a_tpu_moves_under_3_bytes_for_a_point_and_step(counts, lowered, chip):
    problem = counts.PROBLEMS["5 points, 8192²"]()
    (program,) = lowered.programs(EVOLVE, problem, chip)
    traffic = counts.tpu_traffic(program, problem.points)
    assert 12 / traffic.steps < traffic.main <= 3
    assert 20 << 20 < lowered.mosaic(program).vmem_bytes <= TARGETS[chip].on_chip_bytes


@slow
def test_an_h100_moves_under_3_bytes_for_a_point_and_step(counts, lowered, with_triton, gpu_compiler_present):
    problem = counts.PROBLEMS["5 points, 8192²"]()
    (program,) = lowered.programs(EVOLVE, problem, GPU)
    traffic = counts.gpu_traffic(program, problem.points)
    assert 12 / traffic.steps < traffic.main <= 3
    assert traffic.buffer_bytes < 30 << 20
    assert lowered.cubin(program, "stencil").spilled_bytes == 0


@slow
@pytest.mark.parametrize("plan", [TPU, GPU])
@pytest.mark.parametrize("case", [*SOLVERS, "functions", "volume", "float64"])
def test_large_runs_lower_and_fit(lowered, request, monkeypatch, plan, case):
    if plan == GPU:
        request.getfixturevalue("gpu_compiler_present")

    def catch(operation, problem, *_, **__):
        raise LookupError(operation, problem)

    field = np.ones((600, 700), float if (plan, case) == (GPU, "float64") else np.float32)
    with monkeypatch.context() as patch, pytest.raises(LookupError) as caught:
        patch.setattr(ta.Operation, "run", catch)
        if case in SOLVERS:
            SOLVERS[case](field.shape, strategy="fused")
        elif case == "volume":
            physics.evolve(field.reshape(60, 70, 100), np.ones((3, 3, 3)), probes=physics.Probe([(1, 2, 3)]))
        else:
            rule = every_function(TARGETS[plan].kernel_language) if case == "functions" else conduction
            physics.evolve(field, rule, args=(field,))
    program = lowered.programs(*caught.value.args, plan)[0]
    if plan == GPU:
        assert lowered.cubin(program, "stencil").spilled_bytes == 0
    else:
        assert 0 < lowered.mosaic(program).vmem_bytes <= TARGETS[plan].on_chip_bytes


@pytest.mark.parametrize(("plan", "chosen"), [(TPU, "fused"), (GPU, "fused"), ("gpu-t4", "shift")])
def test_it_is_an_accelerators_default(with_kernels, plan, chosen):
    field = np.ones((1024, 1024), np.float32)
    (step,) = ta.explain(physics.evolve, field, conduction, args=(field,), plan_for=plan).steps
    assert step.strategy == chosen
    shot = {**SHOT, "duration": 200, "sources": [(5, 5)]}
    assert ta.explain(physics.wave, field, **shot, plan_for=plan).steps[0].strategy == chosen


@plans(TPU)
def test_a_rule_is_tried_on_a_sample_first(with_kernels, monkeypatch, tmp_path, plan):
    monkeypatch.setattr(fused, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(fused, "_outcomes", {})
    monkeypatch.setattr(strategy, "_FEWEST_UPDATES", 0)
    rest, options = np.zeros((40, 30), np.float32), {"sources": physics.Source([(3, 4)], [1])}
    with ta.config(plan_for=plan), ta.profile() as profile:
        found = physics.evolve(rest, conduction, 50, args=(rest + 1,), **options)
    assert [step.strategy for step in profile.steps] == ["fused", "shift", "fused"]
    with ta.config(backend="numpy"):
        assert_close(found, physics.evolve(rest, conduction, 50, args=(rest + 1,), **options))


def test_the_sample_shows_one_wrong_cell():
    with ta.config(backend="numpy"):
        right = EVOLVE.run(_sample(), "shift")
    wrong = np.array(right.fields[0])
    wrong[-1, -1] = wrong[-1, -2]
    assert not strategy.Fused().agrees(dataclasses.replace(right, fields=(wrong,)), right)


def test_the_gradient_is_the_plain_programs(with_kernels):
    def loss(k, name):
        return tnp.sum(physics.evolve(grid((6, 5)), conduction, 3, args=(k,), strategy=name) ** 2)

    with ta.config(plan_for=TPU):
        found, expected = (
            ta.grad(lambda k, name=name: loss(k, name))(grid((6, 5), 1)) for name in ("fused", "shift")
        )
    assert np.any(expected)
    assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("dtype", "rule", "reason"),
    [
        (np.float64, lambda u: u[1], "has no float64"),
        (np.complex64, lambda u: u[1], "has no complex64"),
        (np.float32, lambda u: tnp.arcsin(u[1]), "has no arcsin"),
        (np.float32, lambda u: np.float64(0.1) * u[1], "computes in float64"),
        (np.float32, lambda u: u[100_000], "fits on the chip"),
    ],
)
def test_what_it_cannot_do_is_refused(with_kernels, dtype, rule, reason):
    with pytest.raises(ta.UnsupportedError, match=reason), ta.config(plan_for=TPU):
        physics.evolve(np.ones(1 << 20, dtype), rule, 2, strategy="fused")
