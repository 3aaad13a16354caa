"""Saving, opening and indexing, against NumPy, zarr and xarray."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tpuapps as ta
from tests.processes import run_python
from tpuapps import core, storage
from tpuapps.storage.arrays import drafts, layout

FIXTURE = Path(__file__).parent / "format1"
DTYPES = "bool int8 uint8 int16 uint32 int64 uint64 float16 float32 float64 complex64 complex128 >f8 >i2"


def counting(*shape, dtype=np.float64):
    return (np.arange(int(np.prod(shape))) + 1).reshape(shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_reads_back_here_and_in_zarr(tmp_path, dtype):
    values = counting(5, 7, dtype=dtype)
    expected = values.astype(values.dtype.newbyteorder("="))
    storage.save(tmp_path / "a", values, tile_shape=(2, 4))
    assert_same(np.asarray(storage.open(tmp_path / "a")), expected)
    assert_same(zarr.open_group(tmp_path / "a", mode="r")["values"][...], expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (300,), (130, 257), (3, 4, 5, 6)])
def test_every_generation_reads_in_zarr_and_xarray(tmp_path, shape):
    xarray = pytest.importorskip("xarray")
    for generation in range(3):
        values = counting(*shape) + generation
        tiles = None if generation == 2 else tuple(size // 2 + 1 for size in shape)
        stored = storage.save(tmp_path / "a", values, tile_shape=tiles, attributes={"units": "K"})
        assert_same(np.asarray(stored), values)
        assert_same(zarr.open_array(tmp_path / "a" / "values", mode="r")[...], values)
        labelled = xarray.open_zarr(tmp_path / "a", consolidated=False, chunks=None)["values"]
        assert_same(labelled.to_numpy(), values)
        assert labelled.attrs["units"] == "K"
        assert labelled.attrs["tpuapps_format"] == 1


def test_special_values_keep_their_bits(tmp_path):
    values = np.array([0.0, -0.0, np.nan, np.inf, 5e-324, 1e300])
    assert np.asarray(storage.save(tmp_path / "a", values)).tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((4096, 4096), "float32", (512, 512)),
        ((65536, 65536), "float32", (1024, 1024)),
        ((1000, 1000), "float64", (128, 256)),
        ((2048, 2048, 2048), "float32", (64, 128, 128)),
        ((10**6, 100), "float32", (2048, 100)),
        ((10**6,), "int8", (262144,)),
        ((0, 5), "int8", (1, 5)),
    ],
)
def test_tiles_fit_the_matrix_unit(shape, dtype, expected):
    assert layout.fit_tiles(shape, np.dtype(dtype)) == expected


@pytest.fixture(scope="module", params=["ours", 2, 3])
def cube(tmp_path_factory, request):
    """Ordinary arrays are compressed, and leave out tiles that hold only the fill value."""
    values, path = counting(7, 9, 5), tmp_path_factory.mktemp("cube")
    values[:3, :4] = -1
    if request.param == "ours":
        return values, storage.save(path, values, tile_shape=(3, 4, 2))
    options = {2: {"order": "F", "dtype": ">f8"}, 3: {"shards": (6, 8, 4), "dtype": "<f8"}}[request.param]
    zarr.create_array(
        path, shape=values.shape, chunks=(3, 4, 2), fill_value=-1, zarr_format=request.param, **options
    )[...] = values  # with data=, zarr 3.1.0 loses parts of a shard
    return values, storage.open(path)


@settings(max_examples=60)
@given(key=hnp.basic_indices((7, 9, 5), allow_newaxis=True))
def test_basic_indices_match_numpy(cube, key):
    values, stored = cube
    assert_same(stored[key], values[key])
    assert type(stored[key]) is type(values[key])


@pytest.mark.parametrize(
    "key",
    [
        [6, 0, -1, 3, 3],
        [],
        np.array([[1, 5], [0, 6]], np.uint8),
        (slice(None, None, -2), [8, 0]),
        (2, slice(1, 7), [4, 0, 1]),
        (..., np.array([True, False, False, True, True])),
        np.int64(-7),
    ],
)
def test_an_array_of_indices_matches_numpy(cube, key):
    values, stored = cube
    assert_same(stored[key], values[key])


@pytest.mark.parametrize("key", [7, -8, [0, 7], (0, 0, 0, 0), (..., ...), 1.5, "a", ([0], [0]), [True], True])
def test_bad_indices_are_refused(cube, key):
    with pytest.raises(IndexError):
        cube[1][key]


@settings(max_examples=10)
@given(st.data())
def test_regions_may_overlap_and_come_in_any_order(tmp_path_factory, data):
    shape = data.draw(hnp.array_shapes(max_dims=3, max_side=7))
    tiles = [data.draw(st.integers(2, 5)) for _ in shape]
    corners = st.tuples(*(st.lists(st.integers(0, size), min_size=2, max_size=2) for size in shape))
    regions = [
        tuple(slice(*sorted(ends)) for ends in box) for box in data.draw(st.lists(corners, max_size=6))
    ]
    regions += [(..., slice(n, n + 1)) for n in range(shape[-1])]
    expected, path = np.zeros(shape), tmp_path_factory.mktemp("regions")
    with drafts.writing(path, shape, float, tile_shape=tiles) as draft:
        for number, region in enumerate(data.draw(st.permutations(regions))):
            draft[region] = expected[region] = counting(*shape)[region] + 1000 * number
    assert_same(np.asarray(draft), expected)
    assert_same(zarr.open_group(path, mode="r")["values"][...], expected)


def test_many_tiles_are_moved_on_several_threads(tmp_path, backend):
    values = np.random.default_rng(0).random((1500, 1100))
    stored = storage.save(tmp_path / "a", values)
    assert_same(stored[3:, 100:-1], values[3:, 100:-1])
    # Memory is used again only when nothing shows it any more, whether a view or a framework's array.
    view, placed = stored[:600][::2].T, core.to_device(stored[300:900])
    for _ in range(3):
        assert_same(stored[900:], values[900:])
    assert_same(view, values[:600:2].T)
    assert_same(np.asarray(placed), values[300:900])


def test_other_kinds_of_array_are_saved(tmp_path, backend):
    values = counting(6, 4)
    compressed = zarr.create_array(tmp_path / "theirs", data=values, chunks=(4, 3))
    first = storage.save(tmp_path / "a", values)
    for source in (compressed, core.asarray(values), values.tolist(), np.asfortranarray(values), first):
        assert_same(np.asarray(storage.save(tmp_path / "b", source, tile_shape=(5, 2))), values)
    assert_same(np.asarray(storage.save(tmp_path / "a", first, tile_shape=(1, 1))), values)


def test_a_large_source_is_saved_a_block_at_a_time(tmp_path):
    source = storage.save(tmp_path / "a", np.ones((2048, 1024)))
    tracemalloc.start()
    with ta.config(memory_limit=1 << 20):
        storage.save(tmp_path / "b", source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_it_pickles_as_a_reference_that_works_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = storage.save("données à moi.zarr", counting(300, 300))
    assert type(stored) is storage.StoredArray
    message = pickle.dumps(stored)
    assert len(message) < 3000
    monkeypatch.chdir(tmp_path.parent)
    script = f"""
        import pickle, sys
        print(pickle.loads({message!r})[299, 299], {{"jax", "tensorflow"}} & set(sys.modules))
    """
    assert run_python(script).stdout.split() == ["90000.0", "set()"]


def test_attributes_read_back(tmp_path):
    storage.save(tmp_path / "a", [1], attributes={"dx": np.float32(0.5), "axes": ("x", "é")})
    assert storage.open(tmp_path / "a").attributes == {"dx": 0.5, "axes": ["x", "é"]}


@pytest.mark.parametrize(
    ("array", "options", "error", "text"),
    [
        (["a"], {}, TypeError, "astype"),
        (np.ones(2, core.bfloat16), {}, TypeError, "bfloat16"),
        (np.ma.masked_array([1, 2], [0, 1]), {}, TypeError, "mask"),
        ([1], {"tile_shape": (1, 1)}, ValueError, "each axis"),
        ([1], {"tile_shape": (0,)}, ValueError, "positive"),
        ([1], {"tile_shape": 4}, TypeError, "tuple of integers"),
        (np.broadcast_to(0.0, (1 << 28,)), {"tile_shape": (1 << 28,)}, ValueError, "1 GiB"),
        ([1], {"attributes": {"a": object()}}, TypeError, "JSON"),
        ([1], {"attributes": {"tpuapps_format": 2}}, ValueError, "reserved"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, array, options, error, text):
    with pytest.raises(error, match=text):
        storage.save(tmp_path / "a", array, **options)
    assert not list(tmp_path.iterdir())


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(TypeError, match="not ndarray"):
        storage.save(np.ones(3), tmp_path / "a")
    with pytest.raises(ValueError, match="local or mounted"):
        storage.save("memory://a", [1])
    with pytest.raises(FileNotFoundError, match="no array at"):
        storage.open(tmp_path / "absent")
    with pytest.raises(TypeError, match="in place"):
        storage.save(tmp_path / "a", [1])[0] = 2


def test_an_ordinary_array_is_an_operand_and_reports_damage(tmp_path):
    values = counting(6, 6)
    zarr.create_array(tmp_path / "a", data=values, chunks=(4, 3), attributes={"units": "K"})
    zarr.create_array(tmp_path / "scalar", data=np.array(7))
    stored = pickle.loads(pickle.dumps(storage.open(tmp_path / "a")))
    assert (stored.tile_shape, stored.attributes) == ((4, 3), {"units": "K"})
    assert storage.open(tmp_path / "scalar")[()] == 7
    assert_same(ta.ops.matmul(stored, stored), values @ values)
    (tmp_path / "a/c/0/0").write_bytes(b"other")
    with pytest.raises(storage.CorruptArrayError, match=r"A tile of .* is damaged"):
        stored[0]
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(storage.StaleArrayError):
        stored[0]


def test_what_others_wrote_is_never_replaced(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    zarr.create_array(tmp_path / "array", data=np.ones(3))
    zarr.open_group(tmp_path / "group").create_array("values", data=np.ones(3))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for name, text in (("a.npy", "not a Zarr array"), ("group", r"holds \['values'\]"), (".", "not a Zarr")):
        with pytest.raises(ValueError, match=text):
            storage.open(tmp_path / name)
    for name in ("a.npy", "array", "group", "group/values", "."):
        with pytest.raises(FileExistsError):
            storage.save(tmp_path / name, [2])
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_a_later_format_is_neither_opened_nor_replaced(tmp_path):
    storage.save(tmp_path, [1])
    file = tmp_path / "values" / "zarr.json"
    metadata = json.loads(file.read_text())
    metadata["attributes"]["tpuapps_format"] = 2
    file.write_text(json.dumps(metadata))
    for call in (storage.open, lambda path: storage.save(path, [2])):
        with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
            call(tmp_path)


@pytest.mark.parametrize("name", ["first.zarr", "second.zarr"])
def test_files_of_format_1_still_open(tmp_path, name):
    """The files were written by release 0.1, once and twice over. Never make them again."""
    stored = storage.open(FIXTURE / name)
    assert_same(np.asarray(stored), counting(3, 5, dtype=np.float32) / 4)
    assert (stored.tile_shape, stored.attributes) == ((2, 4), {"units": "K"})
    copy = shutil.copytree(FIXTURE / name, tmp_path / name)
    assert_same(np.asarray(storage.save(copy, np.eye(2))), np.eye(2))
