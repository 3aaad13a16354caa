"""Killed writes, full disks, damaged files and writers that meet."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import processes
from tpuapps import storage
from tpuapps.storage.arrays import drafts

OLD, NEW = np.arange(12.0).reshape(3, 4), -np.arange(1.0, 7.0).reshape(3, 2)
CHANGES = ("fsync", "mkdir", "rename", "replace", "unlink", "rmdir")


def saved(path, times=1):
    for _ in range(times):
        stored = storage.save(path, OLD, tile_shape=(2, 2))
    return stored


def which(path):
    """Whether the old or the new array is there. It must be all of one, to zarr as well."""
    values = np.asarray(storage.open(path))
    np.testing.assert_array_equal(zarr.open_group(path, mode="r")["values"][...], values)
    np.testing.assert_array_equal(values, OLD if values.shape == OLD.shape else NEW)
    return "old" if values.shape == OLD.shape else "new"


def tile_files(path):
    return [file for file in path.rglob("*") if file.is_file() and file.name.isdecimal()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("earlier_saves", [0, 1, 2])
def test_a_write_killed_at_any_point_leaves_one_whole_array(tmp_path, earlier_saves):
    script = f"""
        import itertools, os, signal, numpy as np, zarr
        from tpuapps import storage

        def kill_at_change(number):
            count = itertools.count()
            for name in {CHANGES!r}:
                def change(*args, real=getattr(os, name), **kwargs):
                    if next(count) == number:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args, **kwargs)
                setattr(os, name, change)

        for number in itertools.count():
            path = os.path.join({str(tmp_path)!r}, str(number))
            for _ in range({earlier_saves}):
                storage.save(path, {OLD.tolist()}, tile_shape=(2, 2))
            if (child := os.fork()) == 0:
                kill_at_change(number)
                storage.save(path, {NEW.tolist()}, tile_shape=(2, 2))
                os._exit(0)
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
                break
    """
    processes.run_python(script)
    outcomes = []
    for path in sorted(tmp_path.iterdir(), key=lambda path: int(path.name)):
        if earlier_saves == 0 and not (path / "values" / "zarr.json").exists():
            with pytest.raises((FileNotFoundError, ValueError)):
                storage.open(path)
            outcomes.append("old")
        else:
            outcomes.append(which(path))
        saved(path)
        assert len(tile_files(path)) == 4, "the next write clears what was left behind"
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "new"]
    assert outcomes.count("old") > 10


def test_a_running_writer_is_invisible_and_keeps_its_tiles(tmp_path):
    saved(tmp_path)
    script = f"""
        from tpuapps.storage.arrays import drafts
        with drafts.writing({str(tmp_path)!r}, (3, 2), float, tile_shape=(2, 2)) as draft:
            draft[...] = {NEW.tolist()}
            input("written\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(processes.command(script), env=processes.environment(), **pipes) as writer:
        assert writer.stdout.readline() == "written\n"
        assert which(tmp_path) == "old"
        saved(tmp_path)
        writer.communicate("\n", timeout=60)
    assert (writer.returncode, which(tmp_path)) == (0, "new")


@pytest.mark.parametrize("call", ["fsync", "mkdir", "rename", "replace"])
def test_a_disk_that_fills_at_any_point_leaves_one_whole_array(tmp_path, monkeypatch, call):
    real = getattr(os, call)
    for allowed in itertools.count():
        path, count = tmp_path / str(allowed), itertools.count()
        saved(path)

        def limited(*args, count=count, allowed=allowed):
            if next(count) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, limited)
            try:
                storage.save(path, NEW, tile_shape=(2, 2))
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        # Only the very last request, which makes the switch itself durable, comes after it.
        assert which(path) == "old" or call == "fsync"
        assert len(tile_files(path)) == {"old": 4, "new": 2}[which(path)]
    assert allowed > 0
    assert which(path) == "new"


def test_a_write_that_the_system_cuts_short_leaves_the_old_array_or_nothing(tmp_path):
    saved(tmp_path / "a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for name in "ab":
        with pytest.raises(OSError, match=r"Could not write .* unchanged"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            try:
                storage.save(tmp_path / name, np.ones((512, 512)))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert which(tmp_path / "a") == "old"
    assert os.listdir(tmp_path) == ["a"]


def test_an_unfinished_or_interrupted_draft_is_not_published(tmp_path):
    saved(tmp_path)
    with pytest.raises(ValueError, match="not all written"), drafts.writing(tmp_path, (3, 2), float) as draft:
        draft[:2] = 1
    with pytest.raises(KeyboardInterrupt), drafts.writing(tmp_path, (3, 2), float) as draft:
        draft[...] = NEW
        raise KeyboardInterrupt
    assert which(tmp_path) == "old"
    assert len(tile_files(tmp_path)) == 4


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(b""), "has 0 bytes instead of 36"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "has 35 bytes"),
        (lambda file: file.write_bytes(file.read_bytes() + b"\n"), "has 37 bytes"),
        (lambda file: file.write_bytes(bytes(36)), "does not match its checksum"),
    ],
)
def test_a_damaged_tile_is_named(tmp_path, damage, text):
    stored = saved(tmp_path)
    damage(tmp_path / "values/c/1/0")
    with pytest.raises(storage.CorruptArrayError, match=rf"values/c/1/0, which holds \[2:3, 0:2\], {text}"):
        np.asarray(stored)
    with pytest.raises(storage.CorruptArrayError):
        storage.open(tmp_path / "values")[2]
    np.testing.assert_array_equal(stored[:2], OLD[:2])
    saved(tmp_path)
    assert which(tmp_path) == "old"


def test_damage_is_reported_from_any_thread(tmp_path):
    stored = storage.save(tmp_path, np.zeros((1024, 1024)))
    for file in sorted(tile_files(tmp_path))[::5]:
        content = file.read_bytes()
        file.unlink()
        with pytest.raises(storage.CorruptArrayError, match=str(file.relative_to(tmp_path))):
            np.asarray(stored)
        file.write_bytes(content)


@pytest.mark.parametrize("name", ["values/c/0/1", "values/zarr.json"])
def test_no_flipped_bit_changes_the_values_silently(tmp_path, name):
    saved(tmp_path)
    file = tmp_path / name
    content = file.read_bytes()
    refused = 0
    for place, bit in itertools.product(range(len(content)), (1, 128)):
        file.write_bytes(content[:place] + bytes([content[place] ^ bit]) + content[place + 1 :])
        try:
            np.testing.assert_array_equal(np.asarray(storage.open(tmp_path)), OLD, strict=True)
        except (storage.CorruptArrayError, ValueError) as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert refused == 2 * len(content) or name.endswith("json")


ODD_SIZES = st.sampled_from([-1, 0, 1, 2, 3, 4, 2**31, 2**62, 10**30, 2.0, True, None, "2"])
ODD_VALUES = st.lists(ODD_SIZES, max_size=3) | ODD_SIZES | st.sampled_from([{}, "v2", "O", "f4,(", "int64"])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(changes=st.dictionaries(st.integers(0, 4), ODD_VALUES, min_size=1, max_size=2))
def test_any_metadata_with_a_right_checksum_reads_or_is_refused(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "odd metadata"
    if not path.exists():
        saved(path)
    file = path / "values/zarr.json"
    metadata = json.loads(file.read_text())
    fields = [changes.get(n, usual) for n, usual in enumerate([[3, 4], "float64", [2, 2], "g", "default"])]
    metadata["shape"], metadata["data_type"] = fields[:2]
    metadata["chunk_grid"]["configuration"]["chunk_shape"] = fields[2]
    metadata["chunk_key_encoding"]["name"] = fields[4]
    metadata["attributes"]["tpuapps_generation"] = fields[3]
    metadata["attributes"]["tpuapps_checksum"] = zlib.crc32(json.dumps(fields).encode())
    file.write_text(json.dumps(metadata))
    try:
        assert list(np.asarray(storage.open(path)).shape) == list(fields[0])
    except storage.CorruptArrayError as error:
        assert str(path) in str(error)


def test_sizes_and_nesting_past_the_limits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="limit of 16,777,216 tiles"):
        storage.save(tmp_path, np.broadcast_to(0.0, (1 << 20, 1 << 20)), tile_shape=(2, 2))
    looped = []
    looped += [looped, looped]
    with pytest.raises(TypeError, match="JSON can hold"):
        storage.save(tmp_path, OLD, attributes={"a": looped})
    saved(tmp_path)
    (tmp_path / "values/zarr.json").write_text("[" * 10**6)
    with pytest.raises(storage.CorruptArrayError, match="is damaged"):
        storage.open(tmp_path)


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="direct reads need Linux")
@pytest.mark.parametrize("is_refused", [False, True])
def test_tiles_outside_the_file_cache_are_read_directly_and_checked(tmp_path, monkeypatch, is_refused):
    values = np.random.default_rng(0).random((400, 401))
    stored, read, tried = storage.save(tmp_path, values, tile_shape=(200, 401)), os.preadv, []

    def uncached(descriptor, buffers, offset, flags=0):
        if flags:
            raise BlockingIOError(errno.EAGAIN, "not cached")
        tried.append(descriptor)
        if is_refused:
            raise OSError(errno.EINVAL, "no direct reads here")
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", uncached)
    np.testing.assert_array_equal(np.asarray(stored), values)
    assert len(tried) == 2
    file = tmp_path / "values/c/1/0"
    file.write_bytes(bytes(8) + file.read_bytes()[8:])
    with pytest.raises(storage.CorruptArrayError, match="checksum"):
        np.asarray(stored)


def test_an_array_with_damaged_metadata_can_be_saved_again(tmp_path):
    saved(tmp_path, times=2)
    (tmp_path / "values/zarr.json").write_text("{")
    with pytest.raises(storage.CorruptArrayError, match=r"zarr\.json is damaged"):
        storage.open(tmp_path)
    saved(tmp_path)
    assert which(tmp_path) == "old"
    assert len(tile_files(tmp_path)) == 4


@pytest.mark.parametrize("replacements", [1, 2])
def test_a_replaced_array_is_never_mixed_with_its_successor(tmp_path, replacements):
    stored = saved(tmp_path)
    for _ in range(replacements):
        storage.save(tmp_path, OLD + 1, tile_shape=(2, 2))
    with pytest.raises(storage.StaleArrayError, match="Open it again"):
        stored[0]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_consolidated_metadata_does_not_outlive_its_generation(tmp_path):
    saved(tmp_path)
    zarr.consolidate_metadata(tmp_path)
    storage.save(tmp_path, NEW)
    assert which(tmp_path) == "new"


def test_writers_that_meet_leave_one_whole_array(tmp_path):
    def write(number):
        storage.save(tmp_path / "a", np.full((4, 4), number), tile_shape=(2, 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(16)))
    assert len(np.unique(np.asarray(storage.open(tmp_path / "a")))) == 1
    assert len(tile_files(tmp_path)) == 4


def test_an_array_past_the_limit_of_tiles_still_opens(tmp_path, monkeypatch):
    values = np.arange(12.0).reshape(3, 4)
    storage.save(tmp_path / "many", values, tile_shape=(1, 1))
    monkeypatch.setattr("tpuapps.storage.arrays.layout._TILE_COUNT_LIMIT", 4)
    np.testing.assert_array_equal(storage.open(tmp_path / "many"), values)
