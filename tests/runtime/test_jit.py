import collections
import dataclasses
import gc
import os
import weakref

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.processes import run_python
from tpuapps import core
from tpuapps.runtime import programs

RANDOM = np.random.default_rng(0)


def test_numpy_in_gives_numpy_out_and_device_arrays_stay(backend):
    function = ta.jit(lambda a, b: tnp.sum(tnp.tanh(a @ b), axis=1))
    a, b = RANDOM.normal(size=(2, 5, 5))
    on_host, on_device = function(a, b), function(tnp.asarray(a), b)
    assert type(on_host) is np.ndarray
    assert isinstance(on_device, ta.Array)
    assert on_device.device.backend == backend
    np.testing.assert_allclose([on_host, np.asarray(on_device)], [np.tanh(a @ b).sum(1)] * 2, rtol=1e-12)


def test_new_results_are_writable_and_share_nothing(backend):
    x, constant = core.aligned_empty((4096,), float), np.ones(3)
    x[:] = 1
    function = ta.jit(lambda x: (x.copy(), x.copy(), constant))
    for _ in range(2):
        for result in function(x):
            assert (result == 1).all()
            result[:] = 5
    assert (x == 1).all()
    assert (constant == 1).all()


def test_64_bit_values_survive(backend):
    integer, real = ta.jit(lambda n, x: (n + 0, x * 1))(np.array([2**32 + 5]), np.array([1 + 1e-10]))
    assert (integer[0], real[0]) == (2**32 + 5, 1 + 1e-10)


def test_python_numbers_keep_the_arrays_precision(backend):
    assert ta.jit(lambda x, scale: x * scale)(np.ones(2, np.float32), 2.5).dtype == np.float32


def test_nested_arguments_and_results(backend):
    Pair = collections.namedtuple("Pair", "low high")
    result = ta.jit(lambda p, *, d: {"sum": Pair(p.low + d["x"], None)})(Pair(np.ones(1), None), d={"x": 2})
    assert result == {"sum": Pair(3, None)}


def test_static_arguments_by_name_and_position(backend):
    @ta.jit(static_argnames="scale")
    def scaled(x, scale=1):
        return x * scale if scale else x

    x = np.array([3])
    assert [scaled(x, 2)[0], scaled(x, scale=0)[0], scaled(x)[0]] == [6, 3, 3]
    assert scaled(x, 2.0).dtype == np.float64
    with pytest.raises(TypeError, match="'scale' must be hashable"):
        scaled(x, [1])


def test_an_unknown_static_argument_is_refused():
    with pytest.raises(ValueError, match="'y'"):
        ta.jit(lambda x: x, static_argnames=["y"])


def test_one_compilation_for_each_shape(framework, monkeypatch):
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", "")
    function = ta.jit(lambda x: x + 1)
    with ta.profile() as profile:
        for size in (3, 3, 4, 3):
            function(np.zeros(size))
    assert [step.compiled for step in profile.steps] == [True, False, True, False]


def test_the_cache_is_bounded_and_holds_no_arguments(backend, monkeypatch):
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(2))
    function = ta.jit(lambda x: x + 1)
    for size in range(1, 5):
        x = tnp.zeros(size)
        assert function(x).shape == (size,)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert (len(programs.cache), reference()) == (2, None)


def test_jax_keeps_no_trace_of_a_dropped_program(monkeypatch):
    jaxpr = pytest.importorskip("jax.extend.core").Jaxpr
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(1))
    function = ta.jit(lambda x: tnp.where(x > 0, x * 2, tnp.max(x)))

    def traces_after(sizes):
        with ta.config(backend="jax"):
            for size in sizes:
                function(np.ones(size))
        gc.collect()
        return sum(type(value) is jaxpr for value in gc.get_objects())

    before = traces_after(range(7001, 7003))
    assert traces_after(range(7003, 7009)) <= before


def test_control_flow(backend):
    def collatz_steps(n):
        def step(state):
            n, count = state
            return ta.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

        return ta.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    def running_sums(x):
        return ta.scan(lambda total, row: (total + tnp.sum(row), {"row": row + total}), 0.0, x, reverse=True)

    assert ta.jit(collatz_steps)(27) == int(collatz_steps(27)) == 111
    total, rows = ta.jit(running_sums)(np.ones((3, 2), np.float32))
    assert (total, total.dtype) == (6, np.float32)
    np.testing.assert_array_equal(rows["row"][:, 0], [5, 3, 1])
    with pytest.raises(TypeError, match=r"got float64\[2\] and returned float64\[1\]"):
        ta.while_loop(lambda x: x[0] < 1, lambda x: x[:1] + 1, np.zeros(2))


def test_a_long_loop_tells_apart_states_that_began_as_one_array(backend):
    def series(one):
        def step(state):
            count, low, high, kept, late = state
            return count + 1, high, low + high, kept, tnp.where(count > 8, late + one, late)

        return ta.while_loop(lambda state: state[0] < 20, step, (0, one, one, one, one))

    assert ta.jit(series)(np.int64(1)) == (20, 10946, 17711, 1, 12)


def test_a_long_loop_that_fills_an_array_changes_no_other(backend):
    def fill(blank):
        def step(state):
            count, filled, current, _ = state
            put = core.dynamic_update_slice
            return count + 1, put(filled, count[None], (count,)), put(current, count[None], (count,)), current

        return ta.while_loop(lambda state: state[0] < 9, step, (np.int64(1), blank, blank, blank))[1:]

    blank = np.zeros(9, np.int64)
    filled, current, before = ta.jit(fill)(blank)
    assert filled.tolist() == current.tolist() == [*range(9)]
    assert before.tolist() == [*range(8), 0]
    assert not blank.any()


def test_float32_products_round_only_when_asked_to(backend):
    def total():
        return ta.jit(lambda a, b: a @ b)(np.array([257, 2049], np.float32), np.ones(2, np.float32))

    assert total() == 2306
    with ta.config(precision="fast"):
        assert total() == (2304 if core.dispatch.emulates_bf16() else 2306)


@pytest.mark.parametrize("precision", ["highest", "fast"])
def test_the_precision_reaches_the_compiler(framework, precision):
    def products(x):
        return x @ x, core.conv(x[None], x[None], precision=None)

    with ta.config(precision=precision):
        text = programs.Call(products, [np.ones((4, 4), np.float32)], {}).stablehlo(tnp.ones(1).device, "tpu")
    lines = [line for line in text.splitlines() if "stablehlo.dot" in line or "stablehlo.convolution" in line]
    assert ["HIGHEST" in line for line in lines] == [precision == "highest"] * 2


def project(rows, labels, weights):
    return {"projected": rows @ weights, "labels": labels + 1}


@given(rows=st.integers(0, 300), on_device=st.booleans())
def test_map_batches_gives_the_unbatched_answer(backend, rows, on_device):
    rows = 70 if on_device else rows  # slicing on a device compiles for each length
    x, labels, weights = RANDOM.normal(size=(rows, 3)), np.arange(rows), RANDOM.normal(size=(3, 2))
    with ta.config(memory_limit=4000):
        result = ta.map_batches(project, tnp.asarray(x) if on_device else x, labels, shared=(weights,))
    assert isinstance(result["labels"], ta.Array if on_device else np.ndarray)
    np.testing.assert_allclose(np.asarray(result["projected"]), x @ weights, atol=1e-14)
    np.testing.assert_array_equal(np.asarray(result["labels"]), labels + 1)


def test_map_batches_counts_what_the_function_makes(backend):
    def spread(rows, centres):
        return tnp.sum(rows[:, None] * centres, axis=1)

    with ta.config(memory_limit="1MB"):
        (step,) = ta.explain(ta.map_batches, spread, np.ones(1000), shared=(np.ones(1000),)).steps
    assert step.batches >= 8
    assert step.peak_bytes <= 10**6


def test_map_batches_refuses_what_is_not_row_wise(backend):
    with pytest.raises(ValueError, match="one row for each row"):
        ta.map_batches(tnp.sum, np.ones(5))
    with pytest.raises(ValueError, match=r"\(5,\), \(4,\)"):
        ta.map_batches(tnp.add, np.ones(5), np.ones(4))
    with pytest.raises(TypeError, match=r"shared=\(b,\)"):
        ta.map_batches(tnp.add, np.ones(5), shared=np.ones(1))


@pytest.mark.exhaustive
def test_a_second_process_compiles_nothing_and_a_damaged_file_is_replaced(tmp_path):
    pytest.importorskip("jax")
    script = """
        import numpy as np, tpuapps as ta
        with ta.profile() as profile:
            first = ta.map_batches(lambda a, b: a * 2, np.arange(9), np.ones(9, int))
            second = ta.jit(lambda a, b: b * 2)(np.arange(16), np.ones(16, int))[:9]
        print(first.sum(), second.sum(), sum(step.compiled for step in profile.steps))
    """

    def run():
        done = run_python(script, TPUAPPS_BACKEND="jax", TPUAPPS_CACHE_DIR=str(tmp_path))
        assert done.stderr == ""
        return done.stdout

    assert [run(), run()] == ["72 18 2\n", "72 18 0\n"]
    damaged = next(tmp_path.glob("*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run() == "72 18 1\n"


@pytest.mark.exhaustive
def test_single_calls_and_loops_are_not_compiled_again_for_other_values(tmp_path):
    pytest.importorskip("jax")
    script = """
        import os, jax, numpy as np, tpuapps as ta, tpuapps.numpy as tnp
        events = []
        jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
        row = int(os.environ["ROW"])
        host = np.arange(12.0).reshape(4, 3) + row
        x = tnp.asarray(host)
        weights = tnp.sort(-x[row])
        total, _ = ta.scan(lambda carry, line: (carry + line * weights, 0), tnp.zeros(3), x)
        chosen = ta.cond(total[0] < 0, lambda: total * weights, lambda: total)
        assert np.asarray(chosen).tolist() == (host.sum(0) * host[row, ::-1] ** 2).tolist()
        print(sum(name.endswith("backend_compile_duration") for name in events))
    """
    first, second = (
        int(run_python(script, TPUAPPS_BACKEND="jax", TPUAPPS_CACHE_DIR=str(tmp_path), ROW=row).stdout)
        for row in "12"
    )
    assert first > 0
    assert second == 0


def test_single_calls_and_loops_run_while_jax_jit_is_disabled():
    jax = pytest.importorskip("jax")
    with ta.config(backend="jax"), jax.disable_jit():
        x = core.to_device(np.arange(4.0)) * 2
        total = core.fori_loop(0, 3, lambda i, total: total + x, x)
        assert np.asarray(total[1:3]).tolist() == [8, 16]


def test_the_disk_cache_drops_its_least_recently_used_files(tmp_path, monkeypatch):
    cache = pytest.importorskip("tpuapps.backends.jax.disk_cache")
    for name, value in (("_MAX_BYTES", 35), ("_SLACK_BYTES", 10), ("_bytes_until_trim", 0)):
        monkeypatch.setattr(cache, name, value)
    for moment, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (moment, moment))
    cache._trim(tmp_path, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c", "d"]


def test_static_zeros_of_either_sign_get_their_own_programs():
    divide = ta.jit(lambda x, by: x / by, static_argnames="by")
    with ta.config(backend="numpy"):
        assert (divide(np.ones(()), 0.0), divide(np.ones(()), -0.0)) == (np.inf, -np.inf)


def test_map_batches_takes_a_callable_that_has_no_hash(backend):
    @dataclasses.dataclass
    class Scale:
        factor: float

        def __call__(self, rows):
            return rows * self.factor

    scale = Scale(2.0)
    assert ta.map_batches(scale, np.ones(2)).tolist() == [2, 2]
    scale.factor = 3.0
    assert ta.map_batches(scale, np.ones(2)).tolist() == [3, 3]


def test_map_batches_names_a_wrong_kind_of_argument():
    with pytest.raises(TypeError, match="a function and then arrays"):
        ta.map_batches(np.ones(3), tnp.negative)
    with pytest.raises(TypeError, match="toarray"):
        ta.map_batches(tnp.negative, scipy.sparse.csr_array(np.eye(3)))


def test_a_result_on_the_device_shares_nothing_with_a_large_host_argument(framework):
    x = core.aligned_empty((512, 256), np.float32)
    x[:] = 1
    results = ta.jit(lambda x, y: (x, x.reshape(-1), x + y))(x, tnp.zeros((), "float32"))
    x[:] = 2
    assert [np.asarray(result).max() for result in results] == [1, 1, 1]
