"""Every operation is a tensor program: it runs a TPU's plan, and it compiles for TPUs and GPUs."""

import re

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from benchmarks import _tpu_traps
from tpuapps import core
from tpuapps.bench import selfcheck
from tpuapps.runtime import explainable, operations
from tpuapps.runtime.planning import compilers
from tpuapps.runtime.planning.compiler_reports import TpuReport
from tpuapps.runtime.programs import Call

OPERATIONS = selfcheck.library_operations()
FOR_CPUS_ONLY = [
    (f"physics.{name}", "blocked") for name in ("evolve", "heat", "hotspot", "wave", "wave_shots")
]
STRATEGIES = [
    (name, strategy.name)
    for name, operation in OPERATIONS.items()
    for strategy in operation.strategies.values()
    if strategy.is_tensor_program and (name, strategy.name) not in FOR_CPUS_ONLY
]
# On JAX these call cuSOLVER. The compiler takes such a call on trust, so only a real card can test it.
NEED_A_CARD = {
    f"linalg.{name}" for name in ("cholesky", "cp", "eigh", "inv", "lu", "qr", "solve", "svd", "tucker")
}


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


def compiled_plan(operation, plan_for, strategy="auto"):
    with ta.config(strict=True):
        return ta.explain(
            explainable(lambda: operation.run(operation.example(), strategy)), plan_for=plan_for, compile=True
        )


@pytest.mark.parametrize("plan_for", ["tpu-v5e", "tpu-v6e"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_compiles_for_a_tpu(tpu_compiler_present, name, plan_for):
    plan = compiled_plan(OPERATIONS[name], plan_for)
    assert [step.device for step in plan.steps] == [plan_for]
    assert plan.estimated_cycles > 0


@pytest.mark.parametrize(("name", "strategy"), STRATEGIES)
def test_every_strategy_compiles_for_an_h100(gpu_compiler_present, framework, monkeypatch, name, strategy):
    if strategy == "fused":
        pytest.skip("a kernel's own tests compile it, for the devices that have it")
    reports, analyse = [], compilers.analyse
    monkeypatch.setattr(compilers, "analyse", lambda *args: reports.append(analyse(*args)) or reports[-1])
    plan = compiled_plan(OPERATIONS[name], "gpu-h100", strategy)
    assert [(step.strategy, step.device) for step in plan.steps] == [(strategy, "gpu-h100")]
    assert plan.launches > 0
    calls_a_solver = any(re.search(r'custom_call_target="\w*solver', report.text) for report in reports)
    assert calls_a_solver == (framework == "jax" and name in NEED_A_CARD)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_default_plan_compiles_for_a_t4(gpu_compiler_present, framework, name):
    plan = compiled_plan(OPERATIONS[name], "gpu-t4")
    assert [step.device for step in plan.steps] == ["gpu-t4"]
    assert plan.launches > 0


@pytest.mark.parametrize("plan_for", ["gpu-h100", "tpu-v5e"])
@pytest.mark.parametrize(("name", "strategy"), FOR_CPUS_ONLY)
def test_the_strategies_left_out_refuse_an_accelerator(name, strategy, plan_for):
    with pytest.raises(ta.UnsupportedError, match="has no strategy for this input"):
        compiled_plan(OPERATIONS[name], plan_for, strategy)


@pytest.fixture
def sent_to_a_tpu(monkeypatch):
    """What the compiler would be sent, so that it can be read where the compiler is absent too."""
    sent, empty = [], TpuReport("ENTRY %main () -> f32[] {\n}", 0)
    monkeypatch.setattr(compilers, "analyse", lambda program, *_: sent.append(program) or empty)
    return sent


@pytest.mark.parametrize(("name", "strategy"), STRATEGIES)
def test_every_strategy_is_lowered_for_a_tpu(sent_to_a_tpu, name, strategy):
    with ta.config(backend="jax" if strategy == "fused" else "auto"):
        compiled_plan(OPERATIONS[name], "tpu-v5e", strategy)
    assert sent_to_a_tpu
    assert not any(re.search(r"@(lapack|cusolver)_", program) for program in sent_to_a_tpu)


@pytest.mark.parametrize("plan_for", ["tpu-v5e", "tpu-v6e"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_tpu_is_sent_no_slow_product(sent_to_a_tpu, name, plan_for):
    compiled_plan(OPERATIONS[name], plan_for)
    assert sent_to_a_tpu
    assert [trap for program in sent_to_a_tpu for trap in _tpu_traps.traps(program)] == []


@pytest.mark.parametrize("strategy", ["auto", "matmul", "gather", "sort"])
def test_a_query_sends_a_tpu_no_slow_product(sent_to_a_tpu, strategy):
    table = pd.DataFrame({"k": np.arange(4000) % 50, "g": np.arange(4000) % 7, "v": np.arange(4000)})
    query = "SELECT a.g, b.g, SUM(a.v * b.v), SUM(a.v / 2 * b.v) FROM t a JOIN t b USING (k) GROUP BY ALL"
    ta.explain(ta.db.sql, query, t=table, strategy=strategy, plan_for="tpu-v5e", compile=True)
    assert sent_to_a_tpu
    assert [trap for program in sent_to_a_tpu for trap in _tpu_traps.traps(program)] == []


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
