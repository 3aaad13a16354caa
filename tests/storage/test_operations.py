"""Operations that read stored arrays and write with `out=`, against NumPy and SciPy."""

import functools
import mmap
import threading
import tracemalloc

import numpy as np
import pytest
import zarr
from scipy import ndimage
from scipy.spatial import KDTree

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import linalg, ops, physics, storage
from tpuapps.runtime import Piece, Tile, spans
from tpuapps.runtime.executors.read_ahead import read_ahead


def random(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).random(shape).astype(dtype)


@pytest.fixture
def store(tmp_path):
    def save(name, values):
        return storage.save(tmp_path / name, values, tile_shape=(48,) * values.ndim)

    return save


def assert_stored(result, expected, **tolerance):
    assert type(result) is storage.StoredArray
    for array in (result, storage.open(result.path)):
        np.testing.assert_allclose(np.asarray(array), expected, **tolerance, strict=True)


def project(rows, weights):
    return tnp.tanh(rows @ weights)


def test_map_batches_streams(backend, store, tmp_path):
    rows, weights = random(700, 50), random(50, 3)
    with ta.config(memory_limit=rows.nbytes // 10), ta.profile() as profile:
        result = ta.map_batches(project, store("x", rows), shared=(store("w", weights),), out=tmp_path / "y")
    assert profile.steps[0].batches >= 10
    assert_stored(result, np.tanh(rows @ weights))


def test_map_batches_writes_each_result_where_it_is_told(backend, store, tmp_path):
    rows = random(100, 4)
    old, in_memory = store("old", np.zeros(100, np.float32)), np.zeros((100, 4))
    out = {"sum": old, "pair": (in_memory, str(tmp_path / "new"))}
    result = ta.map_batches(lambda x: {"sum": x.sum(axis=1), "pair": (-x, x > 0.5)}, rows, out=out)
    assert result["pair"][0] is in_memory
    np.testing.assert_array_equal(in_memory, -rows)
    np.testing.assert_array_equal(np.asarray(result["pair"][1]), rows > 0.5, strict=True)
    for array in (old, result["sum"]):
        assert_stored(array, rows.sum(axis=1).astype(np.float32), rtol=1e-6)
        assert array.tile_shape == (48,)


@pytest.mark.parametrize("rows", [0, 300])
def test_out_may_be_an_input(store, rows):
    values = random(rows, 8)
    stored, in_memory = store("x", values), values.copy()
    with ta.config(backend="numpy", memory_limit=4096):
        ta.map_batches(tnp.negative, stored, out=stored)
        ta.map_batches(tnp.negative, in_memory[::-1], out=in_memory)
    assert_stored(stored, -values)
    np.testing.assert_array_equal(in_memory, -values[::-1])


def test_a_run_that_fails_leaves_out_as_it_was(store):
    source, old = store("x", random(300, 8)), store("y", np.ones((300, 8)))
    (source.path / "values/c/5/0").unlink()
    with ta.config(backend="numpy", memory_limit=4096):
        with pytest.raises(storage.CorruptArrayError, match="values/c/5/0"):
            ta.map_batches(tnp.negative, source, out=old)
        plan = ta.explain(ta.map_batches, tnp.negative, source, out=old.path.with_name("z"))
    assert plan.steps[0].batches > 1
    assert sorted(path.name for path in old.path.parent.iterdir()) == ["x", "y"]
    assert_stored(old, np.ones((300, 8)))


@pytest.mark.parametrize(
    ("out", "error", "text"),
    [
        (np.zeros((4, 3)), ValueError, r"shape \(4, 2\), but out has shape \(4, 3\)"),
        (np.zeros((4, 2), int), TypeError, "cannot hold"),
        (np.broadcast_to(0.0, (4, 2)), ValueError, "read-only"),
        (7, TypeError, "not int"),
        ((np.zeros((4, 2)),) * 2, TypeError, r"returns float64\[4, 2\]"),
    ],
)
def test_a_bad_out_is_refused(out, error, text):
    with ta.config(backend="numpy"), pytest.raises(error, match=text):
        ta.map_batches(tnp.negative, np.ones((4, 2)), out=out)


def test_two_results_cannot_share_a_place(store):
    stored = store("x", np.ones(4))
    with ta.config(backend="numpy"), pytest.raises(ValueError, match="same array twice"):
        ta.map_batches(lambda x: (x, -x), np.ones(4), out=(stored, str(stored.path)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_a_product_streams(backend, target, store, tmp_path, dtype):
    a, b = ((100 * random(*shape)).astype(dtype) for shape in [(150, 130), (130, 170)])
    with ta.config(memory_limit=(a.nbytes + b.nbytes) // 2), ta.profile() as profile:
        result = ops.matmul(store("a", a), store("b", b), out=tmp_path / "c")
    assert profile.steps[0].batches >= 4
    assert_stored(result, a @ b, rtol={np.float32: 1e-5, np.float64: 1e-12, np.int32: 0}[dtype])


@pytest.mark.parametrize(
    "shapes", [((60, 50), (50,)), ((50,), (50, 60)), ((3, 20, 50), (50, 7)), ((50,), (50,))]
)
def test_products_of_other_shapes_are_stored(store, tmp_path, shapes):
    a, b = (random(*shape) for shape in shapes)
    with ta.config(backend="numpy", memory_limit=10_000):
        assert_stored(ops.matmul(store("a", a), store("b", b), out=tmp_path / "c"), np.asarray(a @ b))


@pytest.mark.parametrize("product", [ops.matmul, functools.partial(ops.semiring_matmul, semiring="plus-mul")])
def test_a_matrix_with_room_is_read_once_for_many_vectors(backend, store, product):
    a, vector = random(64, 64), random(64)
    stored, tile = store("a", a), "values/c/0/0"
    product(vector, stored)
    (stored.path / tile).unlink()
    np.testing.assert_allclose(product(-vector, stored), -vector @ a)
    with ta.config(memory_limit=3 * a.nbytes), pytest.raises(storage.CorruptArrayError, match=tile):
        product(vector, stored)
    replaced = store("a", 2 * a)
    with pytest.raises(storage.StaleArrayError):
        product(vector, stored)
    product(vector, replaced)
    ta.map_batches(tnp.negative, replaced, out=replaced)
    np.testing.assert_allclose(product(vector, replaced), vector @ (-2 * a))


def test_a_matrix_that_another_program_changes_is_read_again(tmp_path):
    theirs = zarr.create_array(tmp_path, data=np.eye(4))
    stored = storage.open(tmp_path)
    with ta.config(backend="numpy"):
        for scale in (2, 3):
            theirs[...] = scale * np.eye(4)
            np.testing.assert_array_equal(ops.matmul(stored, np.ones(4)), np.full(4, scale))


def test_a_stored_matrix_is_squared_in_place(store):
    a = random(100, 100)
    stored = store("a", a)
    with ta.config(backend="numpy", memory_limit=40_000):
        ops.matmul(stored, stored, out=stored)
    assert_stored(stored, a @ a)


def two_handles(kind, values, folder):
    """An input and an output that hold the same values."""
    np.save(file := folder / "a.npy", values)
    stored = storage.save(folder / "a", values)
    match kind:
        case "maps":
            (folder / "link.npy").hardlink_to(file)
            return np.asarray(np.load(file, "r")), np.load(folder / "link.npy", "r+")
        case "nameless maps":
            with open(file, "r+b") as stream:
                maps = [mmap.mmap(stream.fileno(), 0) for _ in range(2)]
            return [np.ndarray(values.shape, float, one, len(one) - values.nbytes) for one in maps]
        case "zarr":
            zarr.create_array(folder / "group", name="z", data=values, chunks=(20, 20))
            return zarr.open_group(folder / "group")["z"], zarr.open_array(folder / "group/z")
        case "stored":
            return stored, zarr.open_array(stored.path / "values")
        case "hdf5":
            group = pytest.importorskip("h5py").File(folder / "a.h5", "w")
            return group.create_dataset("a", data=values), group["a"]
    return pytest.importorskip("xarray").DataArray(copy := values.copy()), copy


@pytest.mark.parametrize("kind", ["maps", "nameless maps", "zarr", "stored", "hdf5", "wrapper"])
def test_out_may_share_a_file_or_memory_with_an_input(tmp_path, kind):
    values = random(40, 40)
    source, out = two_handles(kind, values, tmp_path)
    with ta.config(backend="numpy", memory_limit=10_000):
        ops.matmul(values if kind == "wrapper" else source, source, out=out)  # labels would not match
    np.testing.assert_allclose(out[...], values @ values)


def test_out_may_be_captured_by_the_function():
    rows, out = random(300, 8), random(300, 8, seed=1)
    first = out[0]
    expected = rows + first
    with ta.config(backend="numpy", memory_limit=4096):
        ta.map_batches(lambda x: x + first, rows, out=out)
    np.testing.assert_array_equal(out, expected)


def test_two_results_may_share_a_file_but_not_its_bytes(tmp_path):
    np.zeros(8).tofile(tmp_path / "a")
    halves = [np.memmap(tmp_path / "a", float, "r+", offset, (4,)) for offset in (0, 32, 24)]
    with ta.config(backend="numpy"):
        ta.map_batches(lambda x: (x, -x), np.ones(4), out=(halves[0], halves[1]))
        with pytest.raises(ValueError, match="same array twice"):
            ta.map_batches(lambda x: (x, x), np.ones(4), out=(halves[0], halves[2]))
    assert np.fromfile(tmp_path / "a").tolist() == [1] * 4 + [-1] * 4


STAR = np.array([[0, 0.1, 0], [0.1, 0.6, 0.1], [0, 0.1, 0]])


def repeated(field, steps, mode):
    for _ in range(steps):
        field = ndimage.correlate(field, STAR, mode=mode)
    return field


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mode", "boundary"), [("wrap", "periodic"), ("reflect", "neumann")])
def test_a_stencil_streams_in_several_passes(backend, store, tmp_path, mode, boundary):
    field = random(200, 150)
    stored = store("u", field)
    with ta.config(memory_limit=field.nbytes), ta.profile() as profile:
        evolved = physics.evolve(stored, STAR, steps=25, mode=mode, out=tmp_path / "v")
        physics.heat(stored, diffusivity=0.1, dx=1, dt=1, steps=25, boundary=boundary, out=stored)
    assert min(step.batches for step in profile.steps) >= 12
    for result in (evolved, stored):
        assert_stored(result, repeated(field, 25, mode), atol=1e-12)
        assert [path.name for path in (result.path / "values/.tpuapps").iterdir()] == ["lock"]


@pytest.mark.parametrize("shape", [(3000,), (70, 60), (20, 22, 24)])
def test_stored_coefficients_and_forced_boundaries_stream(store, tmp_path, shape):
    field, diffusivity = random(*shape), random(*shape, seed=1)
    sides = physics.Dirichlet(random(*shape[1:]) if shape[1:] else 2.0), physics.Robin(2.0, 5.0)
    boundary = {0: sides, **dict.fromkeys(range(1, len(shape)), physics.Neumann(1.0))}
    options = {"dx": 1, "steps": 3, "boundary": boundary, "strategy": "shift"}
    with ta.config(backend="numpy"):
        expected = physics.heat(field, diffusivity=diffusivity, **options)
        with ta.config(memory_limit=4 * field.nbytes):
            result = physics.heat(
                store("u", field), diffusivity=store("d", diffusivity), **options, out=tmp_path / "v"
            )
    assert_stored(result, expected)


def test_neighbours_stream(backend, store, tmp_path):
    points, queries = random(3000, 8), random(20, 8, seed=1)
    with ta.config(memory_limit=points.nbytes), ta.profile() as profile:
        found = linalg.knn(store("p", points), store("q", queries), k=3, out=(tmp_path / "d", tmp_path / "i"))
    assert profile.steps[0].batches >= 4
    for result, expected in zip(found, KDTree(points).query(queries, 3), strict=True):
        assert_stored(result, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "work",
    [
        lambda u, out: ops.matmul(u, np.ones((2048, 8), np.float32), out=out),
        lambda u, out: physics.heat(u, diffusivity=1, dx=1, steps=1, boundary=physics.Dirichlet(3), out=out),
        lambda u, out: physics.evolve(u, STAR, steps=2, out=out, checkpoint=f"{out}.c", checkpoint_every=1),
        lambda u, out: linalg.knn(u, np.ones((1, 2048), np.float32)),
        lambda u, out: ta.map_batches(tnp.negative, u, out=out),
    ],
)
def test_data_ten_times_the_limit_takes_at_most_a_few_times_the_limit(tmp_path, work):
    """The NumPy backend keeps the temporaries that a compiler fuses away. Hence the slack."""
    stored = storage.save(tmp_path / "u", random(2560, 2048, dtype=np.float32))
    limit = stored.nbytes // 10
    with ta.config(backend="numpy", memory_limit=limit):
        work(storage.save(tmp_path / "small", stored[:2]), tmp_path / "warm")
        tracemalloc.start()
        work(stored, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 * limit


class Watched:
    """An array on disk that tells which rows have been read."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.starts = []
        self._changed = threading.Condition()

    def __getitem__(self, region):
        with self._changed:
            self.starts.append(region[0].start)
            self._changed.notify_all()
        return self.values[region]

    def wait_for(self, reads):
        with self._changed:
            return self._changed.wait_for(lambda: len(self.starts) >= reads, timeout=30)


def test_the_next_piece_is_read_ahead_and_no_more():
    source, shared = Watched(np.arange(40.0)), Watched(np.ones(3))
    common = Tile(shared, (slice(0, 3),))
    pieces = [Piece([Tile(source, (rows,)), common, 7], where=rows) for rows in spans(40, 10)]
    with read_ahead(pieces) as ahead:
        np.testing.assert_array_equal(ahead[0].inputs[1](), np.ones(3))
        for number, piece in enumerate(ahead):
            assert piece.inputs[1:] == ahead[0].inputs[1:]
            np.testing.assert_array_equal(piece.inputs[0](), source.values[piece.where])
            assert source.wait_for(min(number + 2, 4))
            assert source.starts == [0, 10, 20, 30][: number + 2]
    assert shared.starts == [0]
