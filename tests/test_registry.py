"""Every operation is a tensor program: it runs a TPU's plan, and that plan compiles for a TPU."""

import numpy as np
import pytest

import tpuapps as ta
from benchmarks import _tpu_traps
from tpuapps import core
from tpuapps.bench import selfcheck
from tpuapps.runtime import compilers, explainable, operations
from tpuapps.runtime.compiler_reports import TpuReport
from tpuapps.runtime.programs import Call

OPERATIONS = selfcheck.library_operations()


def test_no_operation_is_left_out():
    assert {name for name in operations() if not name.startswith(("test", "example", "doc"))} <= set(
        OPERATIONS
    )


@pytest.mark.parametrize("name", OPERATIONS)
def test_runs_a_tpu_plan_under_strict(framework, name):
    operation = OPERATIONS[name]
    with ta.config(plan_for="tpu-v5e"):
        with ta.profile() as profile:
            result = operation.run(operation.example())
        outcomes = list(selfcheck.check(operation))
    assert {step.backend for step in profile.steps} == {framework}
    selfcheck.assert_same(result, selfcheck.reference(operation))
    assert [outcome for outcome in outcomes if outcome.status == "FAILED"] == []


@pytest.mark.parametrize("plan_for", ["tpu-v6e", "gpu"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_other_accelerators_plans_give_the_same_answer(name, plan_for):
    operation = OPERATIONS[name]
    with ta.config(backend="numpy", plan_for=plan_for), ta.profile() as profile:
        result = operation.run(operation.example())
    assert operation.strategies[profile.steps[-1].strategy].is_tensor_program
    selfcheck.assert_same(result, selfcheck.reference(operation))


def compiled_plan(operation, plan_for):
    with ta.config(strict=True):
        return ta.explain(
            explainable(lambda: operation.run(operation.example())), plan_for=plan_for, compile=True
        )


@pytest.mark.parametrize("plan_for", ["tpu-v5e", "tpu-v6e"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_compiles_for_a_tpu(tpu_compiler_present, name, plan_for):
    plan = compiled_plan(OPERATIONS[name], plan_for)
    assert [step.device for step in plan.steps] == [plan_for]
    assert plan.estimated_cycles > 0


@pytest.mark.parametrize("plan_for", ["tpu-v5e", "tpu-v6e"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_tpu_is_sent_no_slow_product(name, plan_for, monkeypatch):
    """This reads what the compiler would be sent, so it runs where the compiler is absent too."""
    sent, empty = [], TpuReport("ENTRY %main () -> f32[] {\n}", 0)
    monkeypatch.setattr(compilers, "analyse", lambda program, *_: sent.append(program) or empty)
    compiled_plan(OPERATIONS[name], plan_for)
    assert sent
    assert [trap for program in sent for trap in _tpu_traps.traps(program)] == []


def test_slow_products_are_found(framework):
    def products(x, y):
        image = y[None, :, None]
        return core.dot(x, x, ((1,), (0,))), core.conv(image, y[:3, None, None]), y @ y

    call = Call(products, [np.ones((4, 4)), np.ones(9, np.float32)], {})
    found = list(_tpu_traps.traps(call.stablehlo(ta.devices()[-1], "tpu")))
    assert [text.split()[1] for text in sorted(found)] == ["one-channel", "emulated"]


def test_a_wrong_strategy_is_reported(monkeypatch):
    operation = OPERATIONS["map_batches"]
    monkeypatch.setattr(selfcheck, "reference", lambda _: operation.run(operation.example()) + 1e-6)
    with ta.config(backend="numpy"):
        assert [outcome.status for outcome in selfcheck.check(operation)] == ["FAILED"]
