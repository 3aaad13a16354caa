import json

import pytest

from tests.processes import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_and_draws(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("TPUAPPS_NOTEBOOK_SIZE", "small")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("Device(kind=" in str(output) for output in outputs)


def test_all_install_alike_and_keep_no_outputs():
    notebooks = [code_cells(json.loads(path.read_text())) for path in NOTEBOOKS]
    (install,) = {"".join(cells[0]["source"]) for cells in notebooks}
    assert "--no-deps" in install
    assert [cell for cells in notebooks for cell in cells if cell["outputs"]] == []
