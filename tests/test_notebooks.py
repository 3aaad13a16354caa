import json
import zipfile

import pytest

from tests.processes import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("TPUAPPS_NOTEBOOK_SIZE", "small")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def outputs(path, **options):
        notebook = nbformat.read(path, as_version=4)
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=840, **options)
        return [output for cell in code_cells(notebook) for output in cell.outputs]

    return outputs


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_and_draws(path, run):
    outputs = run(path, skip_cells_with_tag="report")
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("Device(kind=" in str(output) for output in outputs)


@pytest.mark.exhaustive
def test_the_quick_start_leaves_a_report(run, tmp_path):
    run(ROOT / "notebooks/quick-start.ipynb")
    with zipfile.ZipFile(tmp_path / "report.zip") as report:
        assert b" agree, 0 failed" in report.read("devices.txt")
        assert b"smith-waterman" in report.read("report.md").lower()


def test_all_install_alike_and_keep_no_outputs():
    notebooks = [code_cells(json.loads(path.read_text())) for path in NOTEBOOKS]
    (install,) = {"".join(cells[0]["source"]) for cells in notebooks}
    assert "--no-deps" in install
    assert [cell for cells in notebooks for cell in cells if cell["outputs"]] == []
