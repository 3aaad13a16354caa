"""Slips on the command line are named, with their remedy."""

import pytest

from tpuapps.cli import main

READ = "TGCTACGGTTAAGCCTGTAATC"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("k,v\n1,2\n")
    (tmp_path / "query.sql").write_text("SELECT v FROM t")
    (tmp_path / "read.fa").write_text(f">read\n{READ}\n")
    (tmp_path / "genome.fa").write_text(f">chr\nCC{READ}GG\n")


def test_an_extra_argument_points_to_the_commands_own_help(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["search", "first.fa", "second.fa", "genome.fa"])
    assert "unrecognized arguments: genome.fa. See `tpuapps search --help`" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["query.sql", "t.csv"], ["t.csv", "SELECT v FROM t"], ["t=t.csv", "SELECT v FROM t"]]
)
def test_a_file_in_place_of_the_query(arguments, capsys):
    assert main(["sql", *arguments]) == 2
    assert "Give the query first and then the tables, or write @FILE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "warns"), [(["out.ods"], True), (["out.txt"], False), (["out.xls", "--format=csv"], False)]
)
def test_csv_under_the_name_of_another_format(options, warns, tmp_path, capsys):
    assert main(["sql", "@query.sql", "t.csv", "-o", *options]) == 0
    assert ("will hold CSV" in capsys.readouterr().err) == warns
    assert (tmp_path / options[0]).read_text() == "v\n2\n"


@pytest.mark.parametrize(("name", "warns"), [("out.bam", True), ("out.sam", False)])
def test_sam_under_the_name_of_another_format(name, warns, tmp_path, capsys):
    assert main(["map", "read.fa", "genome.fa", "-o", name]) == 0
    assert ("will hold SAM" in capsys.readouterr().err) == warns
    assert (tmp_path / name).read_text().startswith("@HD")
