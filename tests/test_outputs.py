"""Every file is written one way: whole or not at all, compressed as named, and never over an input."""

import bz2
import errno
import gzip
import lzma
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tpuapps as ta
from tests import processes
from tpuapps import bio, physics
from tpuapps.outputs import open_output


def write(target, text="São\n", **options):
    with open_output(target, **options) as stream:
        stream.write(text)


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("x.csv", open),
        ("x" * 250 + ".csv", open),
        ("x.csv.GZ", gzip.open),
        ("x.csv.bz2", bz2.open),
        ("x.csv.xz", lzma.open),
        ("x.csv.zst", lambda name, _: pa.input_stream(name, "zstd")),
        ("x.csv.zip", lambda name, _: zipfile.Path(name, "x.csv").open("rb")),
    ],
    ids=["plain", "long", "gz", "bz2", "xz", "zst", "zip"],
)
def test_compresses_as_named(name, read):
    for mode, content in (("w", "São\n"), ("wb", "São\n".encode())):
        write(name, content, mode=mode)
        with read(name, "rb") as stream:
            assert stream.read() == "São\n".encode()
    assert os.listdir() == [name]


def test_a_failure_leaves_the_old_file_and_names_it():
    write("old.txt", "old")
    with pytest.raises(OSError, match=r"No space left.*'old\.txt'"), open_output("old.txt") as stream:
        print("new", file=stream, flush=True)
        assert Path("old.txt").read_text() == "old"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert (os.listdir(), Path("old.txt").read_text()) == (["old.txt"], "old")


def test_keeps_permissions_and_links():
    Path("usual").touch()
    write("real")
    assert os.stat("real").st_mode == os.stat("usual").st_mode
    os.chmod("real", 0o640)
    os.utime("real", (0, 0))
    os.symlink("real", "link")
    write("link", "new")
    assert os.path.islink("link") and Path("real").read_text() == "new"
    assert os.stat("real").st_mode & 0o777 == 0o640 and os.stat("real").st_mtime > 0


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("in/a.csv", "in/../in/a.csv"),
        ("hard", "in/a.csv"),
        ("soft", "in/a.csv"),
        ("in/a.csv", "soft"),
        ("in/a.csv", "in"),
        ("in/new.csv", "in"),
        ("hard", "in"),
        ("in/a.csv", "in/*.csv"),
        ("in/a.csv", "-"),
        (None, "hard"),
    ],
)
def test_refuses_an_input(target, source, monkeypatch):
    os.mkdir("in")
    Path("in/a.csv").write_text("input")
    os.link("in/a.csv", "hard")
    os.symlink("in/a.csv", "soft")
    with open("in/a.csv", "a+") as redirected, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin" if target else "stdout", redirected)
        with pytest.raises(ValueError, match=r"cannot write .* input"):
            write(target, inputs=[None, "ACGT" * 2000, source])
    assert (os.listdir("in"), Path("hard").read_text()) == (["a.csv"], "input")


@pytest.mark.parametrize("target", [".", "absent/x", "x.csv.tar.gz"])
def test_refuses_what_it_cannot_write(target):
    with pytest.raises((OSError, ValueError), match=f"cannot write {target}"):
        write(target)
    assert not os.listdir()


def test_writes_devices_pipes_and_descriptors_directly(capfd):
    write(os.devnull, inputs=[os.devnull])
    write("/dev/stdout")
    assert capfd.readouterr().out == "São\n"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write("pipe")
        assert pipe.read() == "São\n".encode()
    with open("log", "a") as log:
        print("first", file=log, flush=True)
        write(f"/dev/fd/{log.fileno()}", "second")
    assert Path("log").read_text() == "first\nsecond"


def sam(path):
    genome = "CCGATTACAGGCTTAACCGTAGCATTGGCAT"
    reads, reference = {"r": genome[3:28]}, {"chr": genome}
    bio.write_sam(bio.map_reads(reads, reference), reads, reference, path)


def trace(path):
    with ta.profile() as profile:
        ta.ops.matmul(np.eye(2), np.eye(2))
    profile.write_trace(path)


WRITERS = {
    "x.sam": sam,
    "x.json": trace,
    "x.png": lambda path: physics.plot(np.eye(2), path),
    "x.gif": lambda path: physics.animate([np.eye(2), -np.eye(2)], path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer_replaces_in_one_step(name):
    write(name, "old")
    os.chmod(name, 0o640)
    with open(name) as old, ta.config(backend="numpy"):
        WRITERS[name](name)
        assert old.read() == "old"
    assert os.listdir() == [name] and os.stat(name).st_size > 50 and os.stat(name).st_mode & 0o777 == 0o640


def test_a_killed_writer_leaves_the_old_file():
    write("old.txt", "old")
    script = f"""
        import os, signal
        from tpuapps.outputs import open_output
        with open_output({os.path.abspath("old.txt")!r}) as stream:
            print("new", file=stream, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert (
        subprocess.run(processes.command(script), env=processes.environment()).returncode == -signal.SIGKILL
    )
    assert Path("old.txt").read_text() == "old"


def test_a_name_that_ends_like_a_folders_makes_no_file(tmp_path):
    with pytest.raises(ValueError, match="names a folder"):
        write("new/")
    assert not any(tmp_path.iterdir())
