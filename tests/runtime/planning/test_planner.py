import numpy as np
import pytest

import tpuapps as ta
from tests.runtime.toy import SQUARES, Elementwise, squares_below
from tpuapps.runtime import fall_back


def run(n, **options):
    with ta.profile() as profile:
        assert SQUARES(np.arange(n), **options) == squares_below(n)
    (step,) = profile.steps
    return step


def test_small_input_goes_to_the_host_with_its_reason(backend):
    step = run(100)
    assert (step.operation, step.strategy, step.device, step.compiled) == (
        "test.squares",
        "host",
        "cpu",
        False,
    )
    assert "estimated" in step.reason


def test_large_input_gets_the_cheapest_program_for_the_device(framework, target):
    step = run(10**6)
    assert (step.strategy, step.backend) == ({"cpu": "elementwise", "tpu-v5e": "matmul"}[target], framework)


@pytest.mark.parametrize("strategy", ["elementwise", "matmul"])
def test_a_forced_strategy_runs_at_any_size(backend, strategy):
    assert {(step.strategy, step.backend) for step in (run(n, strategy=strategy) for n in (0, 5))} == {
        (strategy, backend)
    }


def test_a_forced_strategy_that_does_not_apply_raises():
    with pytest.raises(ta.UnsupportedError, match="thirteen values"):
        run(13, strategy="matmul")


def test_a_strategy_that_steps_aside_is_named_in_the_reason():
    with ta.config(plan_for="tpu-v5e", backend="numpy"):
        step = run(13)
    assert step.strategy == "elementwise"
    assert "not matmul: thirteen values" in step.reason


def test_an_unknown_strategy_lists_the_known_ones():
    with pytest.raises(ValueError, match='"auto", "elementwise", "matmul", "host"'):
        run(5, strategy="fastest")


def test_strict_compiles_even_small_input(framework):
    step = run(5)
    assert step.strategy != "host"
    assert step.backend == framework


@pytest.mark.parametrize(("options", "strategy"), [({}, "host"), ({"backend": "numpy"}, "auto")])
def test_strict_rules_out_the_host_and_numpy(options, strategy):
    with ta.config(strict=True, **options), pytest.raises(ta.UnsupportedError, match="strict"):
        run(5, strategy=strategy)


def test_a_fallback_is_recorded_and_strict_refuses_it():
    with ta.profile() as profile:
        assert fall_back("test.odd", "a Python callable", lambda: 7) == 7
    assert [(step.strategy, step.reason) for step in profile.steps] == [("host", "a Python callable")]
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match="a Python callable"):
        fall_back("test.odd", "a Python callable", lambda: 7)


def test_the_run_follows_the_plan_and_keeps_to_the_memory_limit(framework):
    with ta.config(memory_limit="20kB"):
        (planned,) = ta.explain(SQUARES, np.arange(10_000)).steps
        ran = run(10_000)
    assert (planned.strategy, planned.device, planned.reason) == (ran.strategy, ran.device, ran.reason)
    assert planned.batches == ran.batches == 10
    assert 10_000 < planned.peak_bytes <= 20_000


def test_a_limit_below_one_piece_is_refused():
    with ta.config(memory_limit=8), pytest.raises(MemoryError, match="Raise memory_limit"):
        run(100, strategy="elementwise")


def test_explain_runs_no_kernel(monkeypatch):
    monkeypatch.setattr(Elementwise, "kernel", staticmethod(pytest.fail))
    plan = ta.explain(SQUARES, np.arange(100), strategy="elementwise", plan_for="tpu-v6e")
    assert all(word in str(plan) for word in ("test.squares", "elementwise", "tpu-v6e", "requested"))
    assert plan.estimated_cycles is None


def test_steps_after_a_stand_in_are_marked_as_estimates():
    def twice(x):
        return SQUARES.run(np.arange(SQUARES.run(x, stand_in=lambda: 10)))

    plan = ta.explain(ta.runtime.explainable(twice), np.arange(4))
    assert [step.is_estimate for step in plan.steps] == [False, True]
    assert "~" in str(plan)


@pytest.mark.parametrize("function", [np.sum, lambda x: x, "db.merge"])
def test_explain_refuses_other_functions(function):
    with pytest.raises(TypeError, match="tpuapps operation"):
        ta.explain(function, np.arange(3))


def test_similar_lengths_share_a_program(framework):
    assert sum(run(n, strategy="matmul").compiled for n in range(1000, 1020)) <= 1
    with ta.profile() as profile:
        ta.map_batches(triple, np.arange(1000))
        before = len(ta.runtime.programs.cache)
        for n in range(1001, 1020):
            np.testing.assert_array_equal(ta.map_batches(triple, np.arange(n)), np.arange(n) * 3)
    assert len(ta.runtime.programs.cache) == before
    assert not any(step.compiled for step in profile.steps[1:])


def triple(x):
    return x * 3


@pytest.mark.parametrize(("level", "words"), [("1", "host on cpu"), ("2", " ms"), ("3", "estimated")])
def test_debug_levels_print_to_standard_error(monkeypatch, capsys, level, words):
    monkeypatch.setenv("TPUAPPS_DEBUG", level)
    SQUARES(np.arange(3))
    assert words in capsys.readouterr().err


def test_mistakes_in_a_new_operation_are_named():
    draft = ta.Operation("test.draft", encode=np.asarray)
    with pytest.raises(ta.UnsupportedError, match="no strategy yet"):
        draft([1])
    with pytest.raises(TypeError, match="Nameless needs a name"):
        draft.register(type("Nameless", (ta.Strategy,), {}))
    draft.register(type("Costless", (Elementwise,), {"cost": lambda *_: None}))
    with ta.config(backend="numpy"), pytest.raises(ta.UnsupportedError, match="`cost` returned None"):
        draft([1])
    draft.register(type("Unwrapped", (Elementwise,), {"split": lambda _, x, budget: [x]}))
    with ta.config(backend="numpy"), pytest.raises(TypeError, match=r"gave ndarray.*ta\.Piece"):
        draft([1])


def test_a_result_or_a_path_in_the_wrong_place_gets_a_short_remedy():
    with pytest.raises(TypeError, match="got a list\\. Pass the function"):
        ta.explain([*range(1000)])
    with pytest.raises(TypeError, match=r"path 'u\.zarr'\. Open it with storage\.open"):
        ta.map_batches(abs, "u.zarr")
