"""Each command writes its output safely."""

import gzip
import os
import re
import resource
import sys
import zipfile
from pathlib import Path

import pytest

from tpuapps.cli import main

GENOME = "CCGATTACAGGCTTAACCGTAGCATTGGCAT"
COMMANDS = [
    "align in.txt genome.fa",
    "search in.txt genome.fa",
    "map in.txt genome.fa",
    "simulate heat grid.txt --steps 1",
    "sql @q.sql t=tables",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text(f">read\n{GENOME[3:28]}\n")
    Path("genome.fa").write_text(f">chr\n{GENOME}\n")
    Path("grid.txt").write_text("1 2 3\n4 5 6\n")
    Path("q.sql").write_text("SELECT * FROM t")
    os.mkdir("tables")
    Path("tables/a.csv").write_text("k,v\na,1\n")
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
        "sql @in.txt t=tables -o hard.txt",
        "sql @q.sql t=- -o in.txt",
        "sql @q.sql t=i*.txt -o in.txt",
        "sql @q.sql t=. -o in.txt",
    ],
)
def test_an_input_is_never_written_over(command, capsys, monkeypatch):
    with open("in.txt") as redirected, open(os.dup(0)) as usual:
        monkeypatch.setattr(sys, "stdin", redirected)
        os.dup2(redirected.fileno(), 0)
        try:
            assert run(command) == 2
        finally:
            os.dup2(usual.fileno(), 0)
    assert re.search("one of the inputs|in the input folder", capsys.readouterr().err)
    assert Path("in.txt").read_text().startswith(">read")


def test_a_zip_member_and_the_format_follow_the_name():
    assert run("sql @q.sql t=tables -o x.tsv.zip") == 0
    assert zipfile.Path("x.tsv.zip", "x.tsv").read_text() == "k\tv\na\t1\n"
