"""`devices --check` must have an outside answer for everything, and must notice what hardware gets wrong."""

import numpy as np
import pytest

import tpuapps as ta
from tpuapps import core
from tpuapps.bench import selfcheck
from tpuapps.bench.references import REFERENCES
from tpuapps.core.primitives import products

OPERATIONS = selfcheck.library_operations()


def failures(name, plan_for=None, cause="AssertionError"):
    with ta.config(backend="numpy", plan_for=plan_for):
        failed = [outcome for outcome in selfcheck.check(OPERATIONS[name]) if outcome.status == "FAILED"]
    assert all(cause in outcome.detail for outcome in failed), failed
    return {outcome.strategy for outcome in failed}


def wrap_kernels(monkeypatch, name, wrapper):
    programs = {key: value for key, value in OPERATIONS[name].strategies.items() if value.is_tensor_program}
    for strategy in programs.values():
        monkeypatch.setitem(vars(strategy), "kernel", wrapper(strategy.kernel))
    return set(programs) - {"fused"}  # NumPy has no such kernels


def test_every_operation_has_a_reference():
    assert set(REFERENCES) == set(OPERATIONS)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_reference_runs_nothing_of_ours(name, monkeypatch):
    known, example = REFERENCES[name], OPERATIONS[name].example
    problems = [example(), *(variant(example()) for variant in known.variants)]
    monkeypatch.delattr(ta.Operation, "run")
    monkeypatch.setattr(ta.Array, "__init__", None)
    for operation in OPERATIONS.values():
        for strategy in operation.strategies.values():
            monkeypatch.setitem(vars(strategy), "kernel", None)
    assert all(known.answer(problem) is not None for problem in problems)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_strategy_agrees_on_a_cpu(name):
    with ta.config(backend="numpy"):
        outcomes = list(selfcheck.check(OPERATIONS[name]))
    assert [one for one in outcomes if one.status != ("n/a" if one.strategy == "fused" else "ok")] == []
    assert [outcome.strategy for outcome in outcomes] == list(OPERATIONS[name].strategies)


@pytest.mark.parametrize("name", ["bio.scores", "linalg.invariants", "ops.semiring_matmul"])
def test_a_kernel_that_is_wrong_on_every_backend_is_reported(name, monkeypatch):
    def one_more(kernel):
        return lambda *args, **options: core.tree.map_leaves(lambda x: x + 1, kernel(*args, **options))

    wrong = wrap_kernels(monkeypatch, name, one_more)
    assert failures(name) == wrong


def test_a_wrong_host_strategy_is_reported(monkeypatch):
    host = OPERATIONS["ops.cumsum"].strategies["host"]
    monkeypatch.setitem(vars(host), "run", lambda problem: np.cumsum(problem.x, 0))
    assert failures("ops.cumsum") == {"host"}


@pytest.mark.parametrize("bits", [8, 11], ids=["bf16", "tf32"])
@pytest.mark.parametrize(
    "name",
    [
        *("map_batches", "ops.matmul", "ops.conv", "ops.cumsum", "ops.semiring_matmul", "linalg.tucker"),
        *("physics.evolve", "physics.filter", "physics.heat", "physics.hotspot", "physics.poisson"),
    ],
)
def test_rounded_products_are_reported(name, bits, monkeypatch):
    def rounded(x):
        """Veltkamp's splitting keeps the leading bits."""
        scaled = x * np.float32(2 ** (24 - bits) + 1)
        return scaled - (scaled - x)

    def prepare(*args, exact=products._prepare):
        a, b, *rest = exact(*args)
        return *(rounded(x) if x.dtype == np.float32 else x for x in (a, b)), *rest

    monkeypatch.setattr(products, "_prepare", prepare)
    assert failures(name, "tpu-v5e") >= {"matmul", "conv", "batches"} & set(OPERATIONS[name].strategies)


@pytest.mark.parametrize(
    "name",
    [
        "map_batches",
        *("graph.minimum_spanning_tree", "graph.pagerank", "graph.shortest_path", "linalg.solve"),
        *(
            "physics.derivatives",
            "physics.poisson",
            *(name for name in OPERATIONS if name.startswith("ops.")),
        ),
    ],
)
def test_narrowing_to_32_bits_is_reported(name, monkeypatch):
    def narrowed(x):
        is_wide = isinstance(x, ta.Array) and x.dtype in (np.int64, np.float64)
        return x.astype(f"{x.dtype.kind}4").astype(x.dtype) if is_wide else x

    def on_narrow_input(kernel):
        return lambda *args, **options: kernel(*core.tree.map_leaves(narrowed, args), **options)

    wrong = wrap_kernels(monkeypatch, name, on_narrow_input)
    assert failures(name, "gpu", "AssertionError") == wrong


@pytest.mark.parametrize("expected", [np.array([0.1]), np.array([2**60 + 1])])
def test_a_narrow_result_earns_no_wider_tolerance(expected):
    with pytest.raises(AssertionError):
        selfcheck.assert_same(expected.astype(np.float32), expected)
