import json
import os
import re
import sys

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.core.dtypes import as_dtype
from tpuapps.runtime.planning import compilers
from tpuapps.runtime.planning.compiler_reports import GpuReport, TpuReport
from tpuapps.runtime.planning.targets import TARGETS

SQUARE = np.ones((512, 512), core.bfloat16)
CARDS = {name for name, target in TARGETS.items() if target.kind == "gpu"}
KINDS = [("TPU", "tpu-v5e"), ("GPU", "gpu-h100")]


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


@pytest.mark.parametrize(
    ("dtype", "precision", "cards"),
    [
        ("int8", None, CARDS),
        ("float16", None, CARDS),
        ("bfloat16", None, CARDS - {"gpu-t4"}),
        ("float32", "fast", CARDS - {"gpu-t4"}),
        ("float32", "highest", set()),
        ("float64", "highest", {"gpu-a100", "gpu-h100"}),
        ("int32", None, set()),
    ],
)
def test_which_products_reach_tensor_cores(gpu_compiler_present, dtype, precision, cards):
    def product(a):
        return core.dot(a, a, dtype=np.int32 if dtype == "int8" else None, precision=precision)

    square = SQUARE.astype(as_dtype(dtype))
    assert {card for card in CARDS if compiled(product, square, plan_for=card).uses_matrix_unit} == cards


def test_tensor_cores_are_reported_where_the_ptx_has_their_instruction(
    gpu_compiler_present, monkeypatch, tmp_path
):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_emitter_re=ptx"
    dumping = f'#!/bin/sh\nXLA_FLAGS="{flags}" exec {compilers.interpreter("gpu")} "$@"\n'
    use_script(monkeypatch, tmp_path, "GPU", dumping)
    reported, found = [], []
    for card, dtype in [*(("gpu-h100", name) for name in ("f2", "f4", "f8", "i4")), ("gpu", "f8")]:
        plan = compiled(lambda a: core.dot(a, a), SQUARE.astype(dtype), plan_for=card)
        reported.append(plan.uses_matrix_unit)
        found.append(any(re.search(r"mma[._]", path.read_text()) for path in tmp_path.glob("*.ptx")))
        for path in tmp_path.glob("*.ptx"):
            path.unlink()
    assert reported == found
    assert set(found) == {True, False}


@pytest.mark.parametrize(("dtype", "expected"), [("float16", True), ("float32", False)])
def test_a_convolution_on_tensor_cores(gpu_compiler_present, framework, dtype, expected):
    x, kernel = np.ones((8, 256, 64), dtype), np.ones((3, 64, 64), dtype)
    assert compiled(core.conv, x, kernel, plan_for="gpu-h100").uses_matrix_unit is expected


def test_a_fused_formula_is_one_launch(gpu_compiler_present, framework):
    plan = compiled(lambda a: tnp.tanh(a) * 2 + a, SQUARE, plan_for="gpu-h100")
    assert (plan.launches, plan.temp_bytes, plan.uses_matrix_unit, plan.estimated_cycles) == (
        1,
        0,
        False,
        None,
    )
    assert "1 kernel launch and 0 B of temporaries, without the matrix unit" in str(plan)


def test_launches_grow_with_the_trips_of_a_loop(gpu_compiler_present, framework):
    def powers(count):
        return compiled(lambda a: core.fori_loop(0, count, lambda _, x: x @ a, a), SQUARE, plan_for="gpu-t4")

    few, more, most = map(powers, (10, 110, 210))
    assert most.launches - more.launches == more.launches - few.launches >= 100
    assert few.temp_bytes >= SQUARE.nbytes


def test_launches_add_up_over_batches(gpu_compiler_present):
    with ta.config(memory_limit="8MB"):
        x = np.ones((8192, 256), np.float32)
        plan = ta.explain(ta.map_batches, tnp.tanh, x, plan_for="gpu-a100", compile=True)
    assert plan.launches == plan.steps[0].batches > 1


def test_a_loop_of_unknown_length_also_launches_its_test():
    text = """
%body (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %a = (f32[8]{0}, s8[0]{0}) custom-call(%x), custom_call_target="potrf"
  %b = f32[8]{0} get-tuple-element(%a), index=0
  ROOT %c = f32[8]{0} fusion(%b), kind=kLoop, calls=%fused
}
%test (y: f32[8]) -> pred[] {
  ROOT %d = pred[] fusion(%y), kind=kLoop, calls=%fused
}
ENTRY %main (z: f32[8]) -> f32[8] {
  %e = f32[8]{0} copy(%z)
  ROOT %f = f32[8]{0} while(%e), condition=%test, body=%body
}"""
    assert GpuReport(text, 0, (9, 0)).launches(iterations=5) == 1 + 5 * 2 + 6


def test_a_grid_compiles_for_four_cards(gpu_compiler_present):
    pytest.importorskip("jax")
    grid = np.ones((1024, 1024), np.float32)
    with ta.config(backend="jax", device="all"):
        plan = compiled(lambda u: core.roll(u, 1, 0) + u, grid, plan_for="gpu-h100")
    assert plan.launches > 1  # one card needs a single kernel, and no exchange


def use_script(monkeypatch, folder, kind, text):
    script = folder / "python"
    script.write_text(text)
    script.chmod(0o755)
    monkeypatch.setenv(f"TPUAPPS_{kind}_PYTHON", str(script))


def use_mock_compiler(monkeypatch, folder, kind, answer):
    """Gives a function that reads the last request, with the surroundings of the process that took it."""
    script = f"""#!{sys.executable}
import json, os, sys
for line in sys.stdin:
    seen = {{**json.loads(line), **os.environ, "network": os.readlink("/proc/self/ns/net")}}
    with open({str(folder / "seen")!r}, "w") as file:
        json.dump(seen, file)
    print({json.dumps(answer)!r}, flush=True)
"""
    use_script(monkeypatch, folder, kind, script)
    return lambda: json.loads((folder / "seen").read_text())


@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_what_the_tpu_compiler_is_asked_and_how_its_answer_is_read(framework, monkeypatch, tmp_path, chip):
    text = """
%body (x: f32[8]) -> f32[8] {
  ROOT %a = f32[8] convolution(%x, %x), backend_config={"estimated_cycles":"7"}
}
%test (y: f32[8]) -> pred[] {
  %b = s32[]{:T(128)} constant(10)
  ROOT %c = pred[] compare(%y, %b), direction=LT, backend_config={"estimated_cycles":"1000"}
}
ENTRY %main (z: f32[8]) -> f32[8] {
  ROOT %d = f32[8] while(%z), condition=%test, body=%body
}"""
    seen = use_mock_compiler(monkeypatch, tmp_path, "TPU", {"text": text, "temp_bytes": 512})
    plan = compiled(lambda a: a @ a, SQUARE, plan_for=f"tpu-{chip}")
    assert (plan.estimated_cycles, plan.temp_bytes, plan.uses_matrix_unit, plan.launches) == (
        70,
        512,
        True,
        None,
    )
    assert str(plan).endswith(
        "The TPU compiler estimates 70 cycles and 512 B of temporaries, on the matrix unit."
    )
    expected = {"platform": "tpu", "topology": f"{chip}:2x2", "shards": 1, "TPU_SKIP_MDS_QUERY": "1"}
    assert expected.items() <= seen().items()
    assert "stablehlo.dot" in seen()["program"] and "card" not in seen()


@pytest.mark.parametrize(("kind", "plan_for"), KINDS)
def test_a_compiler_has_no_network_and_starts_no_device(monkeypatch, tmp_path, kind, plan_for):
    if not compilers._without_network():
        pytest.skip("unshare does not work here")
    seen = use_mock_compiler(monkeypatch, tmp_path, kind, {"text": "ENTRY %main () {\n}", "temp_bytes": 0})
    compiled(lambda a: a + 1, SQUARE, plan_for=plan_for)
    assert seen()["network"] != os.readlink("/proc/self/ns/net")
    assert seen()["JAX_PLATFORMS"] == "cpu"


@pytest.mark.parametrize(("kind", "plan_for"), KINDS)
def test_a_refusal_gives_the_compilers_reason(monkeypatch, tmp_path, kind, plan_for):
    use_mock_compiler(monkeypatch, tmp_path, kind, {"error": "no such type"})
    with pytest.raises(ta.UnsupportedError, match=f"{plan_for} compiler refused.*no such type"):
        compiled(lambda a: a + 1, SQUARE, plan_for=plan_for)


@pytest.mark.parametrize(("kind", "plan_for"), KINDS)
@pytest.mark.parametrize("python", ["/no/such/python", "false"])
def test_a_missing_compiler_says_how_to_get_it(monkeypatch, python, kind, plan_for):
    monkeypatch.setenv(f"TPUAPPS_{kind}_PYTHON", python)
    with pytest.raises(ta.DeviceError, match=f"TPUAPPS_{kind}_PYTHON") as raised:
        compiled(lambda a: a + 1, SQUARE, plan_for=plan_for)
    assert {"TPU": "jax[tpu]", "GPU": "jax[cuda13]"}[kind] in str(raised.value)


def test_this_python_serves_if_it_has_the_cuda_plugin(monkeypatch, tmp_path):
    monkeypatch.delenv("TPUAPPS_GPU_PYTHON", raising=False)
    (tmp_path / "jax_cuda13_plugin.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert compilers.interpreter("gpu") == sys.executable


def test_compiling_needs_an_accelerators_plan():
    with pytest.raises(ValueError, match=r"gpu-h100.*tpu-v5e"):
        compiled(lambda a: a + 1, SQUARE, plan_for="cpu")


@pytest.mark.parametrize(("kind", "plan_for"), KINDS)
def test_a_crash_of_the_compiler_is_not_blamed_on_its_installation(monkeypatch, tmp_path, kind, plan_for):
    use_script(
        monkeypatch, tmp_path, kind, "#!/bin/sh\necho 'Check failed: no such type' >&2\nkill -KILL $$\n"
    )
    with pytest.raises(ta.UnsupportedError, match=f"{kind} compiler crashed.*no such type"):
        compiled(lambda a: a + 1, SQUARE, plan_for=plan_for)


def test_a_fusion_without_a_usable_estimate_counts_nothing():
    fusions = [f'  %f = fusion(), {{"estimated_cycles":"{cycles}"}}' for cycles in (7, 2**64 - 5, 4)]
    assert TpuReport("\n".join(["ENTRY %main () -> f32[] {", *fusions, "}"]), 0).cycles() == 11
