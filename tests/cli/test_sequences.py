import pytest

from tpuapps.cli import main

PROTEIN = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"
GENOME = "CCGATTACAGGCTTAACCGTAGCATTGGCAT"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "query.faa": f">q\n{PROTEIN}\n",
        "database": f">hit a\ttitle\nGG{PROTEIN}*\n>other\nPPPWWPP\n",
        "genome.fa": f">chr\n{GENOME}\n",
        "reads.fq": f"@r\n{GENOME[3:28]}\n+\n{'I' * 25}\n@n\nNN\n+\n!!\n",
        "broken.fq": "@r\nACGT\n+\nII",
        "empty.fa": "",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)


def test_align_prints_text_or_a_table(capsys):
    assert main(["align", "ACGT", "TTTACGT", "--mismatch", "-1"]) == 0
    assert capsys.readouterr().out.endswith("query  0 ACGT 4\n         ||||\ntarget 3 ACGT 7\n")
    assert main(["align", "query.faa", "database", "--format", "table"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert (len(lines), lines[1]) == (3, ["q", "hit", "160", "0", "33", "2", "35", "+", "1.0000", "33="])


def test_search_writes_blast_columns(tmp_path):
    assert main(["search", "query.faa", "database", "--columns", "std stitle", "-o", "hits.tsv"]) == 0
    fields = (tmp_path / "hits.tsv").read_text().rstrip("\n").split("\t")
    assert fields[:10] == ["q", "hit", "100.000", "33", "0", "0", "1", "33", "3", "35"]
    assert float(fields[10]) < 1e-15
    assert fields[11:] == ["67.1", "hit a title"]


def test_map_writes_sam(capsys):
    assert main(["map", "reads.fq", "genome.fa"]) == 0
    output = capsys.readouterr()
    assert [line.split("\t")[:4] for line in output.out.splitlines()[-2:]] == [
        ["r", "0", "chr", "4"],
        ["n", "4", "*", "0"],
    ]
    assert output.err == "Mapped 1 of 2 reads.\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("align absent.fa genome.fa", "absent.fa: No such file"),
        ("align MK1 MKL", "'1' at position 2"),
        ("search query.faa empty.fa", "holds no sequences"),
        ("search query.faa database -o database", "one of the inputs"),
        ("search query.faa database -o absent/hits.tsv", "folder that exists"),
        ("map broken.fq genome.fa", "line 4, record 1"),
    ],
)
def test_bad_input_gives_one_line(capsys, command, message):
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
