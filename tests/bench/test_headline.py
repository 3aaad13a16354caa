import dataclasses
import json
import signal
import subprocess
import sys
import time
import types
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.runtime.toy import SQUARES, squares_below
from tpuapps.bench import harness, headline, limits
from tpuapps.bench.harness import Case, Peer, Reference
from tpuapps.bench.jobs import devito_peer, gpu_peers, portion, proteins, sequences
from tpuapps.bench.report import HeadlineReport
from tpuapps.cli import main

JOBS = {job.name: job for job in headline.jobs("small")}
T4 = ta.Device("gpu", 0, "Tesla T4", "jax", None)


def bench(folder, *options, status=0):
    assert (
        main(["bench", "headline", "--size", "small", "--repeats", "1", "-o", str(folder), *options])
        == status
    )
    return json.loads((folder / "report.json").read_text())


def small(name):
    return JOBS[name].case(*JOBS[name].inputs())


@pytest.mark.exhaustive
def test_every_job_is_checked_and_timed_beside_its_peers(backend, tmp_path, monkeypatch):
    if backend != "numpy":  # it compiles for seconds, and is the same peer on every backend
        monkeypatch.setattr(devito_peer, "interpreter", lambda: None)
    report = bench(tmp_path)
    assert (report["version"], report["running"], report["hardware"]["backend"]) == (1, "", backend)
    assert report["versions"]["numpy"] == np.__version__
    ours = [row for row in report["rows"] if row["contender"].startswith("tpuapps")]
    assert len({row["case"] for row in ours}) == len(JOBS)
    for row in ours:
        assert row["check"].startswith("matches") and "tpuapps" not in row["check"]
        assert min(row["first_call"], row["seconds"], row["roofline"]) > 0
        assert 0 < row["host_share"] <= 1
    assert len({row["case"] for row in ours if f"({backend})" in row["strategy"]}) == len(JOBS)
    for row in report["rows"][len(ours) :]:
        assert row["ratio"] > 0 if row["status"] == "ok" else row["status"] == "skipped" and row["note"]
    assert "the run is not on a GPU" in (tmp_path / "report.html").read_text()


@pytest.mark.exhaustive
def test_no_optional_package_is_needed(tmp_path):
    hidden = ["tensorflow", "duckdb", "polars", "Bio", "pyopal", "psutil"]
    command = ["bench", "headline", "--size", "small", "--repeats", "1", "--backend", "numpy"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    script += f"from tpuapps.cli import main; sys.exit(main({command}))"
    with mock.patch.dict("os.environ", PATH=str(tmp_path), TPUAPPS_DEVITO_PYTHON=""):
        printed = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout
    assert all(
        words in printed for words in ("duckdb is not installed", "blastp is not on", "The run finished")
    )


def spoiled(answer):
    if isinstance(answer, pd.DataFrame):
        column = answer.columns[-1]
        return answer.assign(**{column: answer[column] + 1})
    return answer + 1 if answer.dtype.kind == "i" else answer * 1.001


@pytest.mark.parametrize("name", JOBS)
def test_each_reference_refuses_a_slightly_wrong_answer(name):
    with ta.config(backend="numpy"):
        case = small(name)
        answer = case.run()
    case.reference.verify(answer)
    with pytest.raises(AssertionError):
        case.reference.verify(spoiled(answer))


def test_a_search_that_loses_relatives_is_refused():
    with ta.config(backend="numpy"):
        case = small("search")
        hits = case.run()
    with pytest.raises(AssertionError, match="close relatives"):
        case.reference.verify(hits.drop(hits["score"].idxmax()))


def test_the_plain_smith_waterman_is_biopythons():
    pytest.importorskip("Bio")
    database, _, _ = proteins.proteome(np.random.default_rng(3), 8)
    (peer,) = sequences.smith_waterman(database, database).against({"Biopython": None}).peers
    assert peer.prepare()() == [[proteins.local_score(a, b) for b in database] for a in database]


def squares(*peers, run=lambda: SQUARES(np.arange(10)), name="squares"):
    reference = Reference("a formula", lambda ours: np.testing.assert_equal(ours, squares_below(10)))
    case = Case(name, run, peers, np.testing.assert_equal, reference=reference)
    return headline.Job(name, lambda share=1: case, tuple)


def peer(name, call):
    return Peer(name, lambda: call)


def test_the_summary_takes_the_fastest_peer_even_if_it_wins():
    ratios = {"tpuapps": None, "tpuapps, tensor program": 0.1, "slow": 40, "quick": 0.5, "absent": None}
    rows = [harness.Row("job", name, ratio=ratio) for name, ratio in ratios.items()]
    finished = HeadlineReport({}, {}, "default", rows, running="")
    assert "| job | quick | 0.50× |" in finished.markdown() and "<svg" in finished.html()
    assert "Summary" not in dataclasses.replace(finished, running="job: another").markdown()


def toy_run(monkeypatch, folder, *jobs, status):
    monkeypatch.setattr(headline, "jobs", lambda *_: jobs)
    rows = bench(folder, "--backend", "numpy", status=status)["rows"]
    return {(row["case"], row["contender"]): row for row in rows}


def test_a_failure_is_reported_in_its_row_and_loses_no_other(monkeypatch, tmp_path):
    right = peer("right", lambda: 285)
    rows = toy_run(
        monkeypatch,
        tmp_path,
        squares(right, run=lambda: 1 / 0, name="raises"),
        squares(right, run=lambda: 284, name="wrong"),
        squares(peer("raises", lambda: {}["key"]), peer("wrong", lambda: 0), right),
        status=1,
    )
    assert {key: row["status"] for key, row in rows.items()} == {
        ("raises", "tpuapps"): "failed",
        ("raises", "right"): "skipped",
        ("wrong", "tpuapps"): "wrong",
        ("wrong", "right"): "skipped",
        ("squares", "tpuapps"): "ok",
        ("squares", "raises"): "failed",
        ("squares", "wrong"): "wrong",
        ("squares", "right"): "ok",
    }
    assert "ZeroDivisionError" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("answers", [(284, 285), (285, 284)], ids=["cold", "warm"])
def test_both_the_cold_and_the_warm_answer_are_checked(monkeypatch, tmp_path, answers):
    rows = toy_run(monkeypatch, tmp_path, squares(run=iter(answers).__next__), status=1)
    assert rows["squares", "tpuapps"]["status"] == "wrong"


def test_the_report_is_on_disk_while_the_run_goes_on(monkeypatch, tmp_path):
    seen = []

    def look_and_stop():
        seen.extend((tmp_path / f"report.{suffix}").read_text() for suffix in ("md", "html", "json"))
        raise KeyboardInterrupt

    toy_run(monkeypatch, tmp_path, squares(peer("stopper", look_and_stop)), status=130)
    assert all("matches a formula" in text and "squares: stopper" in text for text in seen)
    assert "UNFINISHED" in seen[0]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs Unix timers")
def test_a_row_that_hangs_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(headline, "SECONDS", 4)
    hangs, right = peer("hangs", lambda: time.sleep(600)), peer("right", lambda: 285)
    rows = toy_run(monkeypatch, tmp_path, squares(hangs, right), status=0)
    assert [row["status"] for row in rows.values()] == ["ok", "timed out", "ok"]


def test_a_job_of_ours_without_time_fails_the_run(monkeypatch, tmp_path):
    monkeypatch.setattr(headline, "SECONDS", 0)
    assert toy_run(monkeypatch, tmp_path, squares(), status=1)["squares", "tpuapps"]["status"] == "timed out"


@pytest.mark.parametrize(("whole_seconds", "share"), [(1, 1), (600, 0.01), (1e6, 0.004)])
def test_a_slow_peer_gets_a_labelled_sample(monkeypatch, tmp_path, whole_seconds, share):
    def job(share=1):
        n = portion(1000, share)
        slow = Peer("slow", lambda: lambda: squares_below(n), is_slow=True)
        counts.append(n)
        reference = Reference("a formula", lambda ours: np.testing.assert_equal(ours, squares_below(n)))
        case = Case("squares", lambda: SQUARES(np.arange(n)), [slow], np.testing.assert_equal)
        return dataclasses.replace(case, reference=reference, share=n / 1000)

    counts = []
    monkeypatch.setattr(headline.timeit, "repeat", lambda *_, **__: [whole_seconds * counts[-1] / 1000])
    row = toy_run(monkeypatch, tmp_path, headline.Job("squares", job, tuple), status=0)["squares", "slow"]
    assert (row["status"], row["share"], "scaled up" in row["note"]) == ("ok", share, share != 1)


def test_no_repeat_starts_after_the_deadline():
    row, _, _ = harness.time_ours(squares().case(), harness.Timing(deadline=0))
    assert (row.note, row.host_share) == ("timed once", None)


@pytest.mark.parametrize(
    ("work", "limit", "seconds"),
    [
        (limits.MinimumWork(products=4e12), "4,000 G products/s", 1),
        (limits.MinimumWork(products=6.5e13, is_matrix_product=True), "65,000 G products/s", 1),
        (limits.MinimumWork(6.4e11, 4e12), "320 GB/s", 2),
    ],
)
def test_an_accelerators_roofline_comes_from_its_published_peaks(monkeypatch, work, limit, seconds):
    monkeypatch.setattr(harness, "current_device", lambda: T4)
    profile = types.SimpleNamespace(steps=[types.SimpleNamespace(device="gpu")])
    assert harness._roofline(work, profile) == (seconds, limit)


def test_pytorch_without_cuda_is_skipped(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", mock.Mock(**{"cuda.is_available.return_value": False}))
    monkeypatch.setattr(gpu_peers, "current_device", lambda: T4)
    job = squares(dataclasses.replace(gpu_peers.pytorch(lambda put: None), needs=()))
    assert "finds no GPU" in toy_run(monkeypatch, tmp_path, job, status=0)["squares", "PyTorch"]["note"]


@pytest.mark.parametrize("options", [["gptpu"], ["--size", "paper"], ["--only", "nothing"]])
def test_bad_options_are_refused(options, capsys):
    assert main(["bench", "headline", *options, "--backend", "numpy"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


class OnDevice(np.ndarray):
    """Stands for a CuPy array or a PyTorch tensor. Like them, it does not mix with host arrays."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=(), **options):
        assert not any(type(x) is np.ndarray for x in inputs), "a host array meets one on the device"
        inputs, out = (
            [x.view(np.ndarray) if isinstance(x, OnDevice) else x for x in xs] for xs in (inputs, out)
        )
        return getattr(ufunc, method)(*inputs, out=tuple(out) or None, **options).view(OnDevice)

    def double(self):
        return self.astype(np.float64)

    def long(self):
        return self.astype(np.int64)

    def cpu(self):
        return types.SimpleNamespace(numpy=lambda: np.array(self))


@pytest.mark.parametrize("name", ["join", "group-by", "heat", "varying-heat", "wave", "product"])
def test_gpu_peers_go_from_host_data_to_a_host_result(name, monkeypatch):
    events = []

    def noted(event, function=lambda *_: None):
        return lambda *args, **_: events.append(event) or function(*args)

    upload, wait = noted("upload", lambda x: np.array(x).view(OnDevice)), noted("wait")
    device = mock.MagicMock()
    device.__enter__.return_value.synchronize = wait
    device.__exit__.return_value = False
    space = types.SimpleNamespace
    libraries = {
        "cupy": space(array=upload, asnumpy=np.array, cuda=space(Device=lambda index: device)),
        "torch": space(tensor=upload, cuda=space(synchronize=wait, is_available=lambda: True)),
        "cudf": space(from_pandas=noted("upload", pd.DataFrame.copy), concat=pd.concat),
    }
    for package, library in libraries.items():
        monkeypatch.setitem(sys.modules, package, library)
    monkeypatch.setattr(pd.core.generic.NDFrame, "to_pandas", noted("wait", lambda x: x), raising=False)
    monkeypatch.setattr(gpu_peers, "current_device", lambda: T4)
    with ta.config(backend="numpy"):
        case = small(name)
        ours = case.run()
    peers = [peer for peer in case.peers if set(peer.needs) & set(libraries)]
    assert peers and not any(peer.absent for peer in peers)
    for peer in peers:
        call = peer.prepare()
        for _ in range(2):
            events.clear()
            theirs = call()
            assert (events[0], events[-1]) == ("upload", "wait")
            assert not isinstance(theirs, OnDevice)
            case.check(ours, theirs)
