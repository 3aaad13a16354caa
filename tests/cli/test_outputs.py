"""Each command writes its output safely."""

import gzip
import os
import resource
import sys
from pathlib import Path

import pytest

from tpuapps.cli import main

GENOME = "CCGATTACAGGCTTAACCGTAGCATTGGCAT"
COMMANDS = [
    "align in.txt genome.fa",
    "search in.txt genome.fa",
    "map in.txt genome.fa",
    "simulate heat grid.txt --steps 1",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text(f">read\n{GENOME[3:28]}\n")
    Path("genome.fa").write_text(f">chr\n{GENOME}\n")
    Path("grid.txt").write_text("1 2 3\n4 5 6\n")
    os.link("in.txt", "hard.txt")


def run(line):
    return main([*line.split(), "--backend", "numpy"])


@pytest.mark.parametrize("command", COMMANDS)
def test_the_output_is_compressed_as_named_and_outlasts_a_full_disk(command, capsys):
    assert run(command) == run(f"{command} -o out.txt.gz") == 0
    printed = capsys.readouterr().out
    before, limits = sorted(os.listdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        status = run(f"{command} -o out.txt.gz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "out.txt.gz: File too large" in capsys.readouterr().err
    assert printed and gzip.decompress(Path("out.txt.gz").read_bytes()).decode() == printed
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "command",
    [
        "align in.txt genome.fa -o hard.txt",
        "align ACGT ACGT --matrix in.txt -o in.txt",
        "search genome.fa genome.fa --matrix in.txt -o hard.txt",
        "map - genome.fa -o in.txt",
        "simulate hotspot grid.txt --power in.txt -o hard.txt",
        "simulate wave in.txt --traces hard.txt",
    ],
)
def test_an_input_is_never_written_over(command, capsys, monkeypatch):
    with open("in.txt") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        assert run(command) == 2
    assert "one of the inputs" in capsys.readouterr().err
    assert Path("in.txt").read_text().startswith(">read")
