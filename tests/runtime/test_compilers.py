import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.runtime.compiler_reports import TpuReport

SQUARE = np.ones((512, 512), core.bfloat16)


def compiled(function, *args, plan_for="tpu-v5e"):
    return ta.explain(ta.jit(function), *args, plan_for=plan_for, compile=True)


@pytest.mark.parametrize("plan_for", ["tpu-v5e", "tpu-v6e"])
def test_products_use_the_matrix_unit_and_sums_do_not(framework, tpu_compiler_present, plan_for):
    product = compiled(lambda a: a @ a, SQUARE, plan_for=plan_for)
    total = compiled(lambda a: tnp.sum(a + 1), SQUARE, plan_for=plan_for)
    assert (product.uses_matrix_unit, total.uses_matrix_unit) == (True, False)
    assert product.estimated_cycles > total.estimated_cycles > 0
    assert "estimates" in str(product)


def test_loops_are_multiplied_out(framework, tpu_compiler_present):
    def powers(count):
        return compiled(lambda a: core.fori_loop(0, count, lambda _, x: x @ a, a), SQUARE).estimated_cycles

    assert powers(100) / powers(10) == pytest.approx(10, rel=0.1)


def test_batches_add_up(tpu_compiler_present):
    def plan(rows):
        with ta.config(memory_limit="8MB"):
            x = np.ones((rows, 256), np.float32)
            return ta.explain(ta.map_batches, tnp.tanh, x, plan_for="tpu-v5e", compile=True)

    few, many = plan(8192), plan(3 * 8192)
    assert (many.steps[0].batches, many.estimated_cycles) == (
        3 * few.steps[0].batches,
        3 * few.estimated_cycles,
    )


@pytest.mark.parametrize("python", ["/no/such/python", "false"])
def test_a_missing_compiler_says_how_to_get_it(monkeypatch, python):
    monkeypatch.setenv("TPUAPPS_TPU_PYTHON", python)
    with pytest.raises(ta.DeviceError, match=r"jax\[tpu\]"):
        compiled(lambda a: a + 1, SQUARE)


def test_compiling_needs_an_accelerators_plan():
    with pytest.raises(ValueError, match="tpu-v5e"):
        compiled(lambda a: a + 1, SQUARE, plan_for="cpu")


def test_a_crash_of_the_compiler_is_not_blamed_on_its_installation(monkeypatch, tmp_path):
    crashing = tmp_path / "python"
    crashing.write_text("#!/bin/sh\necho 'Check failed: no such type' >&2\nkill -KILL $$\n")
    crashing.chmod(0o755)
    monkeypatch.setenv("TPUAPPS_TPU_PYTHON", str(crashing))
    with pytest.raises(ta.UnsupportedError, match=r"crashed.*no such type"):
        compiled(lambda a: a + 1, SQUARE)


def test_a_fusion_without_a_usable_estimate_counts_nothing():
    fusions = [f'  %f = fusion(), {{"estimated_cycles":"{cycles}"}}' for cycles in (7, 2**64 - 5, 4)]
    assert TpuReport("\n".join(["ENTRY %main () -> f32[] {", *fusions, "}"]), 0).cycles() == 11
