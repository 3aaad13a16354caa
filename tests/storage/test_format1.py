"""What the first release stored still opens, resumes and can be replaced. Never make these files again."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.storage.format1 import cases
from tpuapps import physics, storage

U = np.arange(30.0).reshape(5, 6) % 7 / 8
MASK, NARROW = U > 0.4, U.astype(np.float32)


def rule(function, *fields, **options):
    return functools.partial(
        physics.evolve, fields if fields[1:] else fields[0], physics.stencil(function), **options
    )


def heat(u, **options):
    return functools.partial(physics.heat, u, dx=1, dt=0.0625, **options)


RUNS = {
    "arithmetic": rule(lambda u: (u[0, 1] - u[-1, 0]) / 3 + u[0, 0] ** 2 - u[1, 1] ** 0.5 + u[0, 0] % 2, U),
    "functions": rule(lambda u: tnp.tanh(u[0, 0]) + tnp.maximum(tnp.exp(-u[1, 0]), abs(u[0, -1])), NARROW),
    "choices": rule(lambda u, m: tnp.where(m[0, 0] & (u[0, 1] > 0.5), u[0, 0], -0.0), U, args=(MASK,)),
    "conversions": rule(
        lambda u: u[0, 0].astype(np.float32) * (u[1, 0] * 8).astype(np.int32), U, mode="wrap"
    ),
    "captured array": rule(lambda u: u[0, 0] * U + np.float64(1e-300), NARROW, mode="constant", cval=2),
    "complex": rule(lambda u: u[0, 0] * (0.5 - 0.25j) + tnp.conj(u[0, 1]), U + 0j, mode="constant", cval=1j),
    "two fields": rule(lambda u, v: (v[0, 1], u[0, 0] * v[0, 0]), U, U / 2, mode="mirror"),
    "weights": functools.partial(physics.evolve, U, np.eye(3) / 3, precision="fast"),
    "walls": heat(
        U, diffusivity=1, boundary={0: physics.Dirichlet(300), 1: physics.Neumann(np.float32(0.5))}
    ),
    "cooling": heat(NARROW, diffusivity=1 + U, source=U, boundary=physics.Robin(0.25, 20)),
}
# The start of the digest that the first release gave each of those runs.
DIGESTS = {
    "arithmetic": "fd50a80d0b65e9c0",
    "functions": "8bb0d7c5d8a668c4",
    "choices": "3b73eecb20c79ff6",
    "conversions": "aeb31ef714573e11",
    "captured array": "4ae50f713216f7fe",
    "complex": "c92f4977dab395d9",
    "two fields": "058b3524ed4d12c5",
    "weights": "30786878f885b16c",
    "walls": "d85755de6dbe5260",
    "cooling": "a8dad62b88452fe2",
}


@pytest.fixture
def stores(tmp_path):
    shutil.unpack_archive(Path(cases.__file__).with_name("data.tar.gz"), tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", cases.ARRAYS)
def test_an_array_opens_in_every_reader_and_can_be_replaced(stores, name):
    zarr, xarray = pytest.importorskip("zarr"), pytest.importorskip("xarray")
    dtype, shape, _, _ = cases.ARRAYS[name]
    path, expected = stores / f"{name}.zarr", cases.values(name, dtype, shape)
    assert storage.open(path).attributes == cases.ATTRIBUTES
    for array in (
        storage.open(path),
        zarr.open_group(path, mode="r")["values"][...],
        xarray.open_zarr(path, consolidated=False, chunks=None)["values"],
    ):
        read = np.asarray(array)
        assert (read.dtype, read.shape, read.tobytes()) == (dtype, shape, expected.tobytes())
    assert np.asarray(storage.save(path, np.arange(3))).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["heat", "coupled"])
def test_a_checkpoint_resumes(backend, stores, name):
    run, expected = getattr(cases, f"run_{name}"), getattr(cases, f"expected_{name}")
    stored = storage.open(path := stores / f"{name}_checkpoint.zarr")
    assert stored.attributes["step"] == cases.STORED_STEP
    np.testing.assert_allclose(run(path), expected(cases.STEPS), atol=1e-12)
    # Had the run started afresh, it would have replaced the checkpoint, and this read would be stale.
    np.testing.assert_allclose(np.asarray(stored), expected(cases.STORED_STEP), atol=1e-12)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_digest(tmp_path, name):
    """A change to how a rule is recorded must not orphan the checkpoints of that rule."""
    with ta.config(backend="numpy"):
        RUNS[name](steps=2, checkpoint=tmp_path / "run.zarr", checkpoint_every=1)
    assert storage.open(tmp_path / "run.zarr").attributes["setup"][:16] == DIGESTS[name]
