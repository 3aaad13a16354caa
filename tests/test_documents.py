"""Every Python example of every page runs. A page's examples are one program, in a folder of its own."""

import re

import pytest

from tests.processes import ROOT, run_python

PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {
    path.name: "\n".join(blocks)
    for path in PATHS
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE))
}
# What a page takes its reader to have.
FILES = {
    "scale.md": {
        "queries.faa": "sequences/proteins/opal/query/O74807.fasta",
        "proteome.faa": "sequences/proteins/opal/db/uniprot_sprot15.fasta",
    },
}
# What a reader has elsewhere, and its stand-in here.
STAND_INS = {
    'Client("tcp://SCHEDULER:8786")': (
        'Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None)'
    ),
    "from ai_edge_litert.interpreter import Interpreter": "Interpreter = tf.lite.Interpreter",
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[] if page == "README.md" else pytest.mark.exhaustive) for page in PAGES],
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    for name, source in FILES.get(page, {}).items():
        (tmp_path / name).symlink_to((request.getfixturevalue("data") / source).resolve(strict=True))
    program = PAGES[page]
    for written, local in STAND_INS.items():
        program = program.replace(written, local)
    assert "://" not in program
    monkeypatch.chdir(tmp_path)
    run_python(program)


def test_no_example_is_missed():
    text = "".join(path.read_text("utf-8") for path in PATHS)
    assert set(re.findall(r"^ *```(\w+)", text, re.MULTILINE)) <= {"python", "sh", "sql", "text"}
    assert not re.search(r"^ +```python", text, re.MULTILINE)
    assert len(PAGES) > 15
