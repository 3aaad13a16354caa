import dataclasses
import json
import re

import numpy as np
import pytest

from tpuapps import backends
from tpuapps.bench import metrics, reproduction
from tpuapps.bench.suites import PAPERS
from tpuapps.bench.suites.gptpu import gemm
from tpuapps.bench.suites.simd2.shared import weights
from tpuapps.bench.workloads import Inputs
from tpuapps.cli import main

ROWS = {
    "gptpu": 7,
    "tcudb": 29,
    "simd2": 8,
    "shmt": 10,
    "nds": 10,
    "stencils": 9,
    "alignment": 1,
    "tensor-calculus": 9,
}


def bench(folder, *options, status=0):
    assert main(["bench", *options, "--repeats", "1", "-o", str(folder)]) == status
    return json.loads((folder / "report.json").read_text())["results"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("suite", PAPERS)
def test_every_suite_is_right_as_compiled_programs(suite, tmp_path):
    results = bench(tmp_path, suite, "--size", "small")
    if skipped := [result["note"] for result in results if result["status"] == "skipped"]:
        assert all("not installed" in note for note in skipped), skipped
        pytest.skip(skipped[0])
    assert len(results) == ROWS[suite]
    for result in results:
        assert re.search(r"\((jax|tensorflow)\)", result["ours"]["note"]), result
        assert "(numpy)" not in result["ours"]["note"].replace("encode on cpu (numpy)", "")
        assert set(result["error"]) == set(PAPERS[suite].metrics)
        assert all(error < 10 for error in result["int8_error"].values()), result


def test_the_report_sets_the_claim_beside_the_measurement(tmp_path):
    (result,) = bench(
        tmp_path, "gptpu", "--size", "small", "--only", "gemm", "--backend", "numpy", "--watts", "65"
    )
    assert result["error"]["RMSE %"] < 1e-4 < result["int8_error"]["RMSE %"] < 1
    page = (tmp_path / "report.html").read_text()
    for text in (page, (tmp_path / "report.md").read_text()):
        assert all(
            words in text for words in ("2.46×", "Edge TPU", "CPU run, so it does not reproduce", "GEMM")
        )
        assert re.search("estimated from a rated 65 W|RAPL|NVML", text)
    assert "<svg" in page
    assert not re.search(r'(src|href)="(?!#)', page)


def test_a_wrong_answer_fails_the_run(tmp_path, monkeypatch):
    workloads = gemm.workloads
    wrong = lambda *args: (dataclasses.replace(w, run=lambda a, b: b @ a) for w in workloads(*args))  # noqa: E731
    monkeypatch.setattr(gemm, "workloads", wrong)
    (result,) = bench(tmp_path, "gptpu", "--size", "small", "--only", "gemm", "--backend", "numpy", status=1)
    assert result["status"] == "wrong"


def test_what_cannot_run_is_skipped_with_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(reproduction, "host_memory", lambda: 10**9)
    monkeypatch.setattr(reproduction, "is_available", lambda package: False)
    (too_large,) = bench(tmp_path, "gptpu", "--size", "paper", "--only", "gemm", "--backend", "numpy")
    (no_peer,) = bench(tmp_path, "alignment", "--size", "small", "--backend", "numpy")
    assert "needs 12.9 GB" in too_large["note"]
    assert "skipped: pyopal is not installed" in (tmp_path / "report.md").read_text()
    assert too_large["status"] == no_peer["status"] == "skipped"


@pytest.mark.parametrize(
    ("suite", "only", "name"),
    [
        ("tcudb", "micro", "4,096 rows"),
        ("tcudb", "matrix", "256²"),
        ("simd2", "spanning", "1024"),
        ("shmt", "hotspot", "512²"),
    ],
)
def test_the_authors_files_take_the_generators_place(data, tmp_path, suite, only, name):
    results = bench(
        tmp_path, suite, "--size", "small", "--only", only, "--data", str(data), "--backend", "numpy"
    )
    assert all(name in result["application"] for result in results)


def test_the_target_adds_labelled_estimates(tpu_compiler_present, tmp_path):
    (result,) = bench(tmp_path, "gptpu", "--size", "small", "--only", "gemm", "--target", "tpu-v5e")
    assert 0 < result["estimate"]["roofline"] <= 1
    assert "estimate, not a measurement" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("options", [["gpt"], ["--data", "no/such/folder"], ["gptpu", "--only", "nothing"]])
def test_bad_options_are_refused(options, capsys):
    assert main(["bench", *options, "--backend", "numpy"]) == 2
    assert options[-1] in capsys.readouterr().err


def test_the_papers_metrics():
    reference, result = np.array([1.0, 3.0]), np.array([2.0, 3.0])
    assert metrics.measure("error rate %", result, reference) == 25
    assert metrics.measure("RMSE %", result, reference) == pytest.approx(100 * 0.5**0.5 / 2)
    image = np.random.default_rng(0).random((32, 32))
    assert metrics.measure("1 − SSIM", image, image) < 1e-12
    assert metrics.measure("1 − SSIM", image[::-1], image) > 0.8


def test_a_device_that_runs_out_of_memory_skips_the_row(tmp_path, monkeypatch):
    def exhaust(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED:\nno room")

    monkeypatch.setattr(gemm, "workloads", exhaust)
    options = "gptpu", "--size", "small", "--only", "gemm", "--backend", "numpy"
    assert bench(tmp_path, *options, status=1)[0]["status"] == "failed"
    monkeypatch.setattr(type(backends.load("numpy")), "is_out_of_memory", lambda *_: True)
    (result,) = bench(tmp_path, *options)
    assert (result["status"], result["note"]) == ("skipped", "RESOURCE_EXHAUSTED: no room")


@pytest.mark.parametrize(
    ("error", "status", "last"), [(KeyError, 1, "failed"), (KeyboardInterrupt, 130, "ok")]
)
def test_an_error_or_ctrl_c_keeps_the_finished_rows(tmp_path, monkeypatch, error, status, last):
    def one_then_error(*args, workloads=gemm.workloads):
        yield from workloads(*args)
        raise error

    monkeypatch.setattr(gemm, "workloads", one_then_error)
    results = bench(
        tmp_path, "gptpu", "--size", "small", "--only", "gemm", "--backend", "numpy", status=status
    )
    assert (results[0]["status"], results[-1]["status"]) == ("ok", last)


def test_a_stray_table_of_edges_is_not_taken_for_the_authors(tmp_path):
    (tmp_path / "edges.tbl").write_text("5000|1|\n")
    options = "--size", "small", "--only", "pagerank", "--backend", "numpy"
    assert len(bench(tmp_path, "tcudb", *options, "--data", str(tmp_path))) == 3
    assert "used: none. Not found in the data folder: outdegree_4096" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("header", "nodes"), [("8 2", 8), ("WeightedEdgeArray", 3)])
def test_a_graph_file_keeps_its_nodes_without_edges(tmp_path, header, nodes):
    (tmp_path / "graph.txt").write_text(f"{header}\n0 1 0.5\n1 2 2\n")
    matrix = weights(Inputs(np.random.default_rng(0), tmp_path, tmp_path), "graph.txt", 64, 0.1, 0, 1)
    assert (matrix.shape, np.nansum(matrix)) == ((nodes, nodes), 2.5)
