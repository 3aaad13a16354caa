"""Simulations that are cut short and go on from their checkpoints."""

import signal
import subprocess

import numpy as np
import pytest
from scipy import ndimage

import tpuapps as ta
from tests import processes
from tpuapps import core, physics, storage
from tpuapps.storage.arrays import generations

pytest.importorskip("google_crc32c")

FIELD = np.random.default_rng(0).random((60, 50))
STAR = np.array([[0, 0.1, 0], [0.1, 0.6, 0.1], [0, 0.1, 0]])


def repeated(steps):
    field = FIELD
    for _ in range(steps):
        field = ndimage.correlate(field, STAR)
    return field


def interrupted(monkeypatch, call, checkpoints):
    """Press Ctrl-C in `call` just before it would write one more than so many checkpoints."""
    switch, allowed = generations.switch, list(range(checkpoints))

    def limited(*args):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()
        return switch(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generations, "switch", limited)
        call()


@pytest.mark.parametrize("strategy", ["shift", "spectral", "host"])
def test_a_resumed_run_gives_the_same_bits(backend, tmp_path, monkeypatch, strategy):
    def run(name):
        return physics.evolve(
            FIELD, STAR, 22, checkpoint=tmp_path / name, checkpoint_every=5, strategy=strategy
        )

    interrupted(monkeypatch, lambda: run("cut"), 2)
    kept = storage.open(tmp_path / "cut")
    assert kept.attributes["step"] == 10
    np.testing.assert_allclose(np.asarray(kept), repeated(10))
    with ta.profile() as profile:
        resumed = run("cut")
    assert len(profile.steps) == 3
    np.testing.assert_array_equal(resumed, run("whole"), strict=True)
    np.testing.assert_allclose(resumed, repeated(22))


def test_a_killed_process_is_resumed_by_another(tmp_path):
    stored = storage.save(tmp_path / "u", FIELD)
    script = f"""
        import os, signal, tpuapps as ta
        from tpuapps import physics, storage
        from tpuapps.storage.arrays import generations
        import zarr

        def switch(path, folder, generation, real=generations.switch):
            if zarr.open_array(folder).attrs["step"] == 12:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(path, folder, generation)

        generations.switch = switch
        os.chdir({str(tmp_path)!r})
        with ta.config(backend="numpy", memory_limit=40_000):
            physics.heat(
                storage.open("u"), diffusivity=0.1, dx=1, dt=1, steps=30, boundary="neumann",
                out="v", checkpoint="c",
            )
    """
    killed = subprocess.run(processes.command(script), env=processes.environment(), timeout=600)
    assert killed.returncode == -signal.SIGKILL
    assert storage.open(tmp_path / "c").attributes["step"] == 9
    options = {"diffusivity": 0.1, "dx": 1, "dt": 1, "steps": 30, "boundary": "neumann"}
    with ta.config(backend="numpy", memory_limit=40_000):
        with ta.profile() as profile:
            resumed = physics.heat(stored, **options, out=tmp_path / "v", checkpoint=tmp_path / "c")
        whole = physics.heat(stored, **options, checkpoint=tmp_path / "other")
    assert len(profile.steps) == 7
    np.testing.assert_array_equal(np.asarray(resumed), whole)
    np.testing.assert_allclose(whole, repeated(30))


@physics.stencil
def rotate(u, v, rate):
    return u[0, 0] + rate[0, 0] * v[0, 1], v[0, 0] - rate[0, 0] * u[1, 0]


@pytest.mark.parametrize("on_disk", [False, True])
def test_coupled_fields_share_one_checkpoint(tmp_path, monkeypatch, on_disk):
    u, v, rate = FIELD, FIELD[::-1], FIELD / 10
    fields = (storage.save(tmp_path / "u", u), storage.save(tmp_path / "v", v)) if on_disk else (u, v)

    def run():
        options = {"checkpoint": tmp_path / "c", "checkpoint_every": 6}
        return physics.evolve(fields, rotate, 20, "wrap", args=(rate,), **options)

    with ta.config(backend="numpy", memory_limit=100_000):
        interrupted(monkeypatch, run, 1)
        result = run()
    for _ in range(20):
        u, v = u + rate * np.roll(v, -1, 1), v - rate * np.roll(u, -1, 0)
    np.testing.assert_allclose(result, (u, v))
    assert storage.open(tmp_path / "c").shape == (2, 60, 50)


def test_a_longer_run_goes_on_from_a_shorter_one_wherever_its_field_lies(backend, tmp_path):
    physics.evolve(FIELD, STAR, 10, checkpoint=tmp_path / "c")
    with ta.profile() as profile:
        result = physics.evolve(core.asarray(FIELD), STAR, 14, checkpoint=tmp_path / "c", checkpoint_every=20)
    assert len(profile.steps) == 1
    assert isinstance(result, ta.Array)
    np.testing.assert_allclose(np.asarray(result), repeated(14))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"u": np.minimum(FIELD, FIELD.max() - 1e-9)}, "another simulation"),
        ({"u": FIELD.astype(np.float32)}, "another simulation"),
        ({"weights": STAR * 0.99}, "another simulation"),
        ({"mode": "wrap"}, "another simulation"),
        ({"cval": 1.0}, "another simulation"),
        ({"steps": 3}, "at step 9, past steps=3"),
        ({"checkpoint_every": 0}, "at least 1"),
        ({"checkpoint": None, "checkpoint_every": 2}, "needs a path"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path, change, text):
    call = {"u": FIELD, "weights": STAR, "steps": 10, "mode": "constant", "checkpoint": tmp_path}
    with ta.config(backend="numpy"):
        physics.evolve(**call)
        with pytest.raises(ValueError, match=text):
            physics.evolve(**{**call, **change})
    assert storage.open(tmp_path).attributes["step"] == 9


def test_other_data_is_not_taken_for_a_checkpoint(tmp_path):
    storage.save(tmp_path / "u", FIELD)
    with pytest.raises(ValueError, match="not a checkpoint"):
        physics.evolve(FIELD, STAR, 10, checkpoint=tmp_path / "u")
    with pytest.raises(FileExistsError):
        physics.evolve(FIELD, STAR, 10, checkpoint=tmp_path)


def test_explain_writes_no_checkpoint(tmp_path):
    assert ta.explain(physics.evolve, FIELD, STAR, 100, checkpoint=tmp_path / "c").steps
    assert not list(tmp_path.iterdir())
