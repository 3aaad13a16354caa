import dataclasses

import numpy as np
import pytest

import tpuapps as ta
from tpuapps.bench import selfcheck
from tpuapps.bench.jobs import demo
from tpuapps.cli import demo as demo_command
from tpuapps.cli import main


def test_the_demo_checks_three_compiled_jobs(framework, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    for words in ("matches pandas", "matches known scores", "matches SciPy", "× pandas", "matmul on "):
        assert words in printed
    assert printed.count(f"({framework})\n") == 3
    assert "host" not in printed


def test_the_demo_fails_on_a_wrong_answer(monkeypatch, capsys):
    def wrong(random):
        case = demo.heat_case(random, side=16, steps=2)
        return dataclasses.replace(case, run=lambda: case.run() + 1e-3)

    monkeypatch.setattr(demo_command, "JOBS", [(wrong, "SciPy")])
    assert main(["demo", "--backend", "numpy"]) == 1
    assert "wrong answer" in capsys.readouterr().err


def test_the_known_scores_are_biopythons():
    pytest.importorskip("Bio")
    (peer,) = demo.alignment_case(np.random.default_rng(0), 2, 2).peers
    assert peer.prepare()() == demo.KNOWN_SCORES


def test_devices_marks_the_chosen_one(backend, capsys):
    assert main(["devices", "--device", "cpu"]) == 0
    (chosen,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("*")]
    assert all(word in chosen for word in ("cpu", backend, ta.devices()[-1].name))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--device", "tpu:63", "--backend", "numpy"], "finds only"),
        (["--backend", "torch"], "backend must be"),
        (["--memory-limit", "lots"], "2GiB"),
    ],
)
def test_bad_input_is_one_line_and_status_2(capsys, options, words):
    assert main(["devices", *options]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert words in printed.err


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["devices", "--colour"]])
def test_a_wrong_command_line_points_to_the_help(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "--help" in capsys.readouterr().err


def test_the_device_check_reports_versions_and_failures(monkeypatch, capsys, tmp_path):
    (tmp_path / "broken-1.dist-info").mkdir()  # as an interrupted pip leaves it
    monkeypatch.syspath_prepend(tmp_path)
    operation = selfcheck.library_operations()["map_batches"]
    monkeypatch.setattr(selfcheck, "library_operations", lambda: {"map_batches": operation})
    assert main(["devices", "--check", "--backend", "numpy"]) == 0
    printed = capsys.readouterr().out
    assert f"numpy {np.__version__}" in printed
    assert "4 agree, 0 failed" in printed
    monkeypatch.setattr(selfcheck, "reference", lambda _: np.zeros((20, 3)))
    assert main(["devices", "--check", "--backend", "numpy"]) == 1
    assert "3 agree, 1 failed" in capsys.readouterr().out


def test_calibrate_prints_what_was_measured(monkeypatch, capsys):
    monkeypatch.setattr("tpuapps.runtime.planning.calibration.calibrate", lambda: "the measured rates")
    assert main(["devices", "--calibrate", "--backend", "numpy"]) == 0
    assert capsys.readouterr().out.endswith("the measured rates\n")


def test_calibrate_needs_a_framework(capsys):
    assert main(["devices", "--calibrate", "--backend", "numpy"]) == 2
    assert "times compiled programs" in capsys.readouterr().err
