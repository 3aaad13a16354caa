"""Pictures, and the ``simulate`` command."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.physics.helpers import assert_close, examples, noise
from tpuapps import physics
from tpuapps.cli import main

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(line):
    return main(["simulate", *line.split(), "--backend", "numpy"])


def test_plot_shows_the_field_to_scale():
    field = noise((10, 30))
    image = physics.plot(field, "field.png", dx=(2, 1)).axes[0].images[0]
    np.testing.assert_array_equal(image.get_array(), field)
    assert list(image.get_extent()) == [-0.5, 29.5, 19, -1]
    assert image.norm.vmin == -image.norm.vmax
    assert Image.open("field.png").format == "PNG"
    np.testing.assert_array_equal(
        physics.plot([1, 3, 2], dx=2).axes[0].lines[0].get_xydata(), [[0, 1], [2, 3], [4, 2]]
    )
    volume = np.arange(24.0).reshape(2, 4, 3)
    np.testing.assert_array_equal(physics.plot(volume).axes[0].images[0].get_array(), volume[..., 1])


def test_animate_writes_a_frame_for_each_step():
    physics.animate(physics.trajectory(np.eye(8), [[0, 0, 1]], steps=3, mode="wrap"), "drift.gif")
    assert Image.open("drift.gif").n_frames == 3
    with pytest.raises(ValueError, match="no frames"):
        physics.animate([])
    with pytest.raises(ValueError, match="differs in shape"):
        physics.animate([np.eye(3), np.eye(4)])


@pytest.mark.parametrize(
    "line",
    [
        *("heat --steps 9", "hotspot", "wave --duration 0.1", "ising --steps 4", "flow --duration 0.05"),
        *("elastic --duration 0.02", "maxwell --duration 2e-11", "lattice-boltzmann --steps 9"),
    ],
)
def test_built_in_cases(line):
    assert simulate(f"{line} --shape 16,24 --frames 2 -o a.gif -o a.npy --transpose") == 0
    assert simulate(f"{line} --shape 16,24 -o b.npy") == 0
    assert Image.open("a.gif").n_frames >= 2
    assert np.load("b.npy").shape == (16, 24)
    np.testing.assert_allclose(np.load("a.npy"), np.load("b.npy"), atol=1e-3)
    assert np.ptp(np.load("b.npy")) > 0


def test_heat_on_a_users_grid_is_printed(capsys):
    field = noise((5, 6))
    np.savetxt("u.csv", field, delimiter=",")
    np.save("d.npy", 1 + field**2)
    assert (
        simulate(
            "heat u.csv --diffusivity d.npy --dx 1,2 --duration 0.5 --boundary periodic,dirichlet:3/robin:2:1"
        )
        == 0
    )
    boundary = {0: "periodic", 1: (physics.Dirichlet(3), physics.Robin(2, 1))}
    theirs = physics.heat(field, diffusivity=1 + field**2, dx=(1, 2), duration=0.5, boundary=boundary)
    assert_close(np.loadtxt(io.StringIO(capsys.readouterr().out)), theirs)


def test_models_read_their_materials_from_files():
    model, mask = 2 + noise((6, 7)) ** 2, np.eye(6, 7, 2, bool)
    np.save("model.npy", model)
    np.save("mask.npy", mask)
    shot = {"dx": 1, "sources": [(2, 3)], "receivers": [(1, 1)], "boundary": "periodic"}
    flags = "--dx 1 --source 2,3 --receiver 1,1 --boundary periodic --traces t.npy"
    cavity = "--boundary wall,wall/velocity:0.1:0"
    lid = {0: "wall", 1: ("wall", physics.Dirichlet((0.1, 0)))}
    for line, theirs in {
        "poisson model.npy --dx 2 --coefficient model.npy --mask mask.npy --mask-value 3": physics.poisson(
            model, dx=2, boundary="dirichlet", coefficient=model, mask=mask, mask_value=3
        ),
        f"wave model.npy --density model.npy --duration 1 --frequency 1 {flags}": physics.wave(
            model, density=model, duration=1, wavelet=physics.ricker(1), **shot
        ).u,
        f"elastic model.npy --vs 1 --density model.npy --direction 0,1 --duration 1 --frequency 1 {flags}": (
            physics.elastic(
                model, 1, model, direction=(0, 1), duration=1, wavelet=physics.ricker(1), **shot
            ).velocity[0]
        ),
        f"maxwell model.npy --mask mask.npy --direction 0,1,0 --duration 1e-8 --frequency 1e8 {flags}": (
            physics.maxwell(
                model, metal=mask, direction="y", duration=1e-8, wavelet=physics.ricker(1e8), **shot
            ).E[1]
        ),
        f"lattice-boltzmann mask.npy --viscosity 0.1 --steps 5 {cavity} --component 1": (
            physics.lattice_boltzmann(
                np.zeros((2, 6, 7), "f4"), viscosity=0.1, steps=5, boundary=lid, solid=mask
            ).velocity[1]
        ),
    }.items():
        assert simulate(f"{line} -o out.npy") == 0
        assert_close(np.load("out.npy"), theirs, 4000)
    assert simulate("poisson model.npy --dx 1 --mask mask.npy -o mask.npy") != 0
    assert simulate("poisson --shape 16,24 -o out.npy") == 0


def test_a_shot_through_a_raw_model():
    velocity = np.full((20, 14), 1500, np.float32)
    velocity.tofile("model.bin")
    line = "wave model.bin --raw float32 --shape 20,14 --dx 10 --duration 0.1 --source 50,20 --frequency 25"
    assert simulate(f"{line} --transpose --traces traces.npy -o u.png") == 0
    receivers = [(x, 20) for x in range(0, 200, 10)]
    shot = physics.wave(
        velocity, dx=10, duration=0.1, sources=[(50, 20)], wavelet=physics.ricker(25), receivers=receivers
    )
    assert_close(np.load("traces.npy"), shot.traces)


def test_rodinias_files(data):
    temp, power = (data / "grids/hotspot" / f"{name}_64" for name in ("temp", "power"))
    assert simulate(f"hotspot {temp} --power {power} --steps 50 --strategy shift -o out.txt") == 0
    grids = (np.loadtxt(path).reshape(64, 64) for path in (temp, power))
    assert_close(np.loadtxt("out.txt"), physics.hotspot(*grids, steps=50, strategy="shift"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("heat absent.npy", "No such file"),
        ("heat --dt 5", "largest stable step is 0.25"),
        ("heat --shape 99999,99999", "over the limit"),
        ("flow --frames 99999999999 -o out.gif", "--frames must be from 1"),
        ("heat u.txt --raw f4,(", "must name a dtype"),
        ("heat --dx 0", "must be positive"),
        ("heat --boundary robin", "cannot read the boundary"),
        ("heat --viscosity 1", "does not apply"),
        ("heat -o out.jpeg", "must end in"),
        ("heat -o absent/out.npy", "folder that exists"),
        ("heat u.txt -o u.txt", "one of the inputs"),
        ("flow u.txt", "make no square"),
        ("wave u.txt", "needs --dx"),
        ("hotspot u.txt", "--power"),
        ("heat number.npy", "1 to 3 dimensions"),
        ("heat empty.npy", "shape (0, 4)"),
        ("wave nan.npy --dx 1", "holds nan"),
        ("wave inf.npy --dx 1", "holds inf"),
        ("wave --source 100 --traces record.npy", "--source needs one coordinate for each"),
    ],
)
def test_bad_input_is_one_line(line, message, capsys):
    np.savetxt("u.txt", [1, 2, 3])
    grids = {"number": 3.0, "empty": np.ones((0, 4)), "nan": [1, np.nan], "inf": [1, np.inf]}
    for name, grid in grids.items():
        np.save(name, grid)
    assert simulate(line) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


NUMBERS = st.sampled_from(["0", "-1", "1", "2", "0.5", "nan", "inf", "1e300", "1e-300", "", "x"])
LISTS = st.lists(NUMBERS, min_size=1, max_size=3).map(",".join)
BOUNDARIES = st.lists(
    st.sampled_from(["robin", "dirichlet", "neumann", "periodic", "absorbing", ":", ":1", ",", "/"]),
    max_size=5,
).map("".join)
TYPED = {
    "heat --steps=2": {"dx": LISTS, "dt": NUMBERS, "diffusivity": NUMBERS, "boundary": BOUNDARIES},
    "wave --duration=0.001 --traces=t.npy": {
        **dict.fromkeys(["dx", "source", "receiver"], LISTS),
        **{"frequency": NUMBERS, "boundary": BOUNDARIES},
    },
    "hotspot --steps=2": dict.fromkeys(["steps", "dt", "ambient"], NUMBERS),
    "ising --steps=1": {"shape": LISTS, **dict.fromkeys(["steps", "temperature", "seed"], NUMBERS)},
    "flow --duration=0.001": {"dx": LISTS, **dict.fromkeys(["dt", "viscosity"], NUMBERS)},
}


@given(data=st.data(), start=st.sampled_from(list(TYPED)))
@examples(150)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_options_give_a_result_or_one_clear_line(data, start, capsys):
    names = data.draw(st.lists(st.sampled_from(list(TYPED[start])), min_size=1, max_size=2))
    options = [f"--{name}={data.draw(TYPED[start][name])}" for name in names]
    try:
        status = simulate(" ".join([start, "--shape=8,8", *options]))
    except SystemExit as stop:  # how argparse refuses a value of the wrong type
        status = stop.code
    printed = capsys.readouterr()
    assert (status, bool(printed.out)) in ((0, True), (2, False))
