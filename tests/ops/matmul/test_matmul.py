"""Matrix products against NumPy's, and against extended precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import INTEGERS, assert_matches, batched, quick, random_array, widened
from tpuapps import ops
from tpuapps.ops.matmul import blocks as _blocks
from tpuapps.ops.matmul import in_place, operation

DTYPES = [*INTEGERS, "bool", "float16", "float32", "float64", "complex64", "complex128"]
PLANS = st.sampled_from(["cpu", "gpu", "tpu-v5e"])


def assert_product(actual, a, b):
    dtype = np.result_type(a, b)
    a, b = (widened(x.astype(dtype)) for x in (a, b))
    with np.errstate(invalid="ignore"):
        expected = a @ b
        scale = np.abs(a) @ np.abs(b) if dtype.kind in "fc" else None
    assert_matches(actual, expected, dtype, scale)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "complex128"])
def test_each_dtype(backend, target, dtype):
    a, b = random_array((13, 70), dtype), random_array((70, 9), dtype, 1)
    assert_product(ops.matmul(a, b, strategy="matmul"), a, b)


@pytest.mark.parametrize("strategy", ["matmul", "host"])
@pytest.mark.parametrize("dtype", DTYPES)
@quick
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=7, max_dims=2),
    st.sampled_from([None, None, "uint8", "int64", "float32"]),
    PLANS,
)
def test_any_shapes_and_dtypes(strategy, dtype, shapes, other, plan_for):
    a, b = (
        random_array(shapes.input_shapes[0], dtype),
        random_array(shapes.input_shapes[1], other or dtype, 1),
    )
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_product(ops.matmul(a, b, strategy=strategy), a, b)


@pytest.mark.exhaustive
@pytest.mark.parametrize("plan_for", ["cpu", "tpu-v5e"])
@pytest.mark.parametrize("inner", [1, 64, 65])
def test_the_largest_values_of_every_bit_count(plan_for, inner):
    with ta.config(backend="numpy", plan_for=plan_for):
        for left in range(64):
            for right in (left, 7, 47 - left % 47):
                signs = np.array([1, -1, 1, -1, 1])[:, None].repeat(inner, 1)
                a, b = signs * (2**left - 1), signs.T * (2**right - 1)
                assert_product(ops.matmul(a, b, bits=(left, right), strategy="matmul"), a, b)


def test_sums_too_long_for_an_int32_accumulator(backend):
    a = np.full((1, 140_000), -128)
    with ta.config(plan_for="tpu-v5e"):
        assert ops.matmul(a, a.T).item() == 140_000 * 128**2


def test_long_float64_sums():
    a = np.abs(random_array(40_000, "float64"))
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert_product(ops.matmul(a, a), a, a)


def test_float64_keeps_its_range_and_special_values_on_a_tpu_plan(backend):
    a = random_array((13, 70), "float64") * 10.0 ** np.linspace(-200, 300, 13)[:, None]
    b = random_array((70, 9), "float64", 1) * 10.0 ** np.linspace(-100, 0, 9)
    a[1, 2], a[2, 3], a[3, :2], a[4] = np.inf, np.nan, (np.inf, -np.inf), 0
    b[2, 0], b[5, 1] = 0, -np.inf
    with ta.config(plan_for="tpu-v5e"):
        assert_product(ops.matmul(a, b), a, b)


@pytest.mark.parametrize("inner, spread, bound", [(60, 9, 3e-16), (4096, 0, 2e-15), (4096, 9, 2e-15)])
def test_float64_error_is_relative_to_the_norms(inner, spread, bound):
    a, b, *scales = (random_array((30, inner), "float64", seed) for seed in range(4))
    a, b = a * np.exp(spread * scales[0]), (b * np.exp(spread * scales[1])).T
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        error = np.abs(ops.matmul(a, b) - widened(a) @ widened(b))
    assert np.all(error <= bound * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0)))


@pytest.mark.parametrize("shapes", [((5, 4), (4, 3)), ((2, 2, 1100), (2, 1100, 3))])
def test_float64_error_is_relative_to_the_terms(backend, shapes):
    random = np.random.default_rng(0)
    grades = 10.0 ** np.linspace(0, 21 if shapes[0][-1] == 4 else 250, shapes[0][-1])
    a, b = random.normal(size=shapes[0]) * grades, random.normal(size=shapes[1]) / grades[:, None]
    a[..., 0, :], b[..., 0], b[..., 0, 1] = grades, 1 / grades, 0
    with ta.config(plan_for="tpu-v5e"):
        product = ops.matmul(a, b, strategy="matmul")
    assert (abs(product - a @ b) <= 2e-15 * (abs(a) @ abs(b))).all()


def test_float32_is_rounded_to_bfloat16_only_on_request(backend, target, monkeypatch):
    monkeypatch.setenv("TPUAPPS_EMULATE_BF16", "1")
    a, b = np.float32([257, 2049]), np.float32([1, 1])
    assert ops.matmul(a, b, strategy="matmul") == 2306
    assert ops.matmul(a, b, precision="fast", strategy="matmul") == 2304


@pytest.mark.parametrize("inner", [50, 2100])
def test_int8_stays_within_its_stated_error(backend, inner):
    a = random_array((8, inner), "float32") * np.float32([0, 1e-9, 1, 1, 1, 1, 1, 1e9])[:, None]
    b = random_array((inner, 8), "float32", 1)
    result = ops.matmul(a, b, precision="int8")
    error = np.abs(result - widened(a) @ widened(b))
    row_step, column_step = np.abs(a).max(1, keepdims=True) / 254, np.abs(b).max(0) / 254
    bound = row_step * np.abs(b).sum(0) + column_step * (np.abs(a).sum(1, keepdims=True) + inner * row_step)
    assert result.dtype == np.float32
    assert np.all(error <= bound)
    assert 1e-4 < np.linalg.norm(error[2]) / np.linalg.norm(result[2]) < 0.03


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_blocks_of_all_three_axes(backend, target, dtype):
    a, b = random_array((40, 70), dtype), random_array((70, 50), dtype, 1)
    limit = 20_000 if dtype == "float64" and target == "cpu" else 50_000
    assert_product(batched(ops.matmul, a, b, strategy="matmul", memory_limit=limit), a, b)


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "blocks"), [(70, 60, 100, 12), (70, 9, 50, 2), (5, 900, 3, 1)]
)
def test_a_cpu_cuts_a_large_right_operand_into_bands(framework, monkeypatch, rows, inner, columns, blocks):
    monkeypatch.setattr(_blocks, "_CPU_BLOCK_BYTES", 2048)
    monkeypatch.setattr(_blocks, "_FEWEST_CPU_ROWS", 48)
    monkeypatch.setattr(_blocks, "_FEWEST_CPU_COLUMNS", 20)
    a, b = random_array((rows, inner), "float32"), random_array((inner, columns), "float32", 1)
    with ta.profile() as profile:
        assert_product(ops.matmul(a, b, strategy="matmul"), a, b)
    assert profile.steps[0].batches == blocks


def test_rows_that_would_collide_in_a_cache_are_padded(framework, monkeypatch):
    monkeypatch.setattr(_blocks, "_COLLIDING_BYTES", 256)
    monkeypatch.setattr(_blocks, "_FEWEST_CPU_COLUMNS", 16)
    a, b = random_array((32, 64), "float32"), random_array((64, 16), "float32", 1)
    assert_product(ops.matmul(a, b, strategy="matmul"), a, b)
    assert ta.explain(ops.matmul, a, b, strategy="matmul").steps[0].peak_bytes == 4 * (48 * 80 + 32 * 16)
    smallest = np.min(a[:, :, None] + b, axis=1)
    np.testing.assert_array_equal(ops.semiring_matmul(a, b, "min-plus", strategy="sweep"), smallest)


class Stored:
    """An array that can only be read in blocks."""

    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.largest_read = 0

    def __getitem__(self, region):
        self.largest_read = max(self.largest_read, self._values[region].nbytes)
        return self._values[region]


@pytest.mark.parametrize("shape", [(90, 60), (90,)])
def test_arrays_on_disk_are_read_and_written_in_blocks(backend, tmp_path, shape):
    a, b = random_array((100, 90), "float64"), random_array(shape, "float64", 1)
    out, stored = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", float, (100, *shape[1:])), Stored(a)
    with ta.config(memory_limit=20_000):
        assert ops.matmul(stored, Stored(b), out=out) is out
    assert stored.largest_read < 20_000
    assert_product(out, a, b)


@pytest.mark.parametrize(
    "left, right",
    [((2, 3, 9), (9, 4)), ((2, 3, 9), (9,)), ((9,), (2, 9, 4)), ((2, 3, 5, 9), (3, 9, 4)), ((9,), (9, 4))],
)
def test_out_of_any_shape_and_layout(left, right):
    a, b = random_array(left, "float64"), random_array(right, "float64", 1)
    out = np.zeros((*(a @ b).shape, 2))[..., 0]
    with ta.config(backend="numpy", memory_limit=200):
        ops.matmul(a, b, out=out)
    assert_product(out, a, b)


def test_out_may_be_an_operand():
    a = random_array((60, 60), "float64")
    out = a.copy()
    with ta.config(backend="numpy", memory_limit=20_000):
        ops.matmul(out, out, out=out)
    assert_product(out, a, a)


def test_inside_a_compiled_function_and_on_the_device(backend, target):
    a, b = random_array((2, 6, 7), "int16").astype(np.int64), random_array((2, 7, 5), "float64")
    exact, accurate = ta.jit(lambda a, b: (ops.matmul(a, a[0].T, bits=(16, 16)), ops.matmul(a, b)))(a, b)
    assert_product(exact, a, a[0].T)
    assert_product(accurate, a, b)
    on_device = ops.matmul(tnp.asarray(b[0].T, dtype=np.float32), np.ones(7, np.float32))
    assert isinstance(on_device, ta.Array)
    assert_product(on_device, b[0].T.astype(np.float32), np.ones(7, np.float32))


@pytest.mark.parametrize("value", [np.int64(-256), np.int64(-(2**63)), np.uint64(2**64 - 1), np.int16(256)])
def test_a_false_promise_of_bits_raises_wherever_the_array_is(value):
    a, needed = np.array([[1], [value]], value.dtype), abs(int(value)).bit_length()

    def product(a, bits=needed - 1):
        return ops.matmul(a, np.ones(1, a.dtype), bits=(bits, 1))

    with ta.config(backend="numpy"):
        for function, x in ((product, tnp.asarray(a)), (product, Stored(a)), (ta.jit(product), a)):
            with pytest.raises(ValueError, match=f"`a` needs {needed}"):
                function(x)
            np.testing.assert_array_equal(function(x, needed), a[:, 0])


def test_a_matrix_is_multiplied_by_a_vector_wherever_it_starts(framework, monkeypatch):
    monkeypatch.setattr(in_place, "LEAST_BYTES", 0)
    memory, b = random_array(5 * 131 + 16, "float32").copy(), random_array(131, "float32", 1)
    for start in range(16):
        a = memory[start:][: 5 * 131].reshape(5, 131)
        assert_product(ops.matmul(a, b, strategy="matmul"), a, b)
    for row, column in ((1, 40), (4, 130), (3, 0)):
        a[row, column] = np.inf
        assert_product(ops.matmul(a, b, strategy="matmul"), a, b)


def test_similar_shapes_share_a_program(framework):
    with ta.profile() as profile:
        for size in range(1000, 1020):
            a = random_array((3, size), "int8").astype(np.float32)
            assert_product(ops.matmul(a, a.T), a, a.T)
    assert sum(step.compiled for step in profile.steps) <= 1


@pytest.mark.parametrize(
    "a, b, options, error, message",
    [
        (np.ones((2, 3)), np.ones((2, 3)), {}, ValueError, "a has 3 columns and b has 2 rows"),
        (np.ones((2, 3, 3)), np.ones((4, 3, 3)), {}, ValueError, "cannot be broadcast"),
        (2.0, np.ones(3), {}, ValueError, "at least one axis"),
        (["a"], ["b"], {}, TypeError, "`a` is not numeric"),
        ([1.0], [1.0], {"precision": "low"}, ValueError, "precision must be"),
        ([1j], [1j], {"precision": "int8"}, TypeError, "needs real values"),
        ([256], [1], {"bits": (8, 8)}, ValueError, "`a` needs 9"),
        ([1], [1], {"bits": 8}, TypeError, "must be a pair"),
        ([[1.0]], [[1.0]], {"out": np.ones(2)}, ValueError, "shape"),
        ([1.0], [1.0], {"strategy": "sort"}, ValueError, "no strategy 'sort'"),
    ],
)
def test_bad_arguments(a, b, options, error, message):
    with pytest.raises(error, match=f"ops.matmul.*{message}"):
        ops.matmul(a, b, **options)


def test_many_tiny_matrices_on_a_tpu_plan(backend):
    a, b = random_array((200, 3, 4), "float32"), random_array((200, 4, 2), "float32", seed=1)
    with ta.config(plan_for="tpu-v5e"):
        actual = ops.matmul(a, b)
    assert_matches(actual, widened(a) @ widened(b), "float32", np.abs(a) @ np.abs(b))


def test_a_stack_that_a_tpu_would_pad_is_cut_up():
    a = random_array((3000, 3, 3), "int16")
    with ta.config(backend="numpy", plan_for="tpu-v5e"), ta.profile() as profile:
        assert_matches(ops.matmul(a, a), a @ a)
    assert profile.steps[0].batches == 3


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_a_cpu_leaves_plain_products_of_any_size_to_blas(dtype):
    large = np.broadcast_to(np.ones((), dtype), (8192, 8192))
    with ta.config(device="cpu"):
        assert [step.strategy for step in ta.explain(ops.matmul, large, large).steps] == ["host"]


@pytest.mark.parametrize("shapes", [[(11, 5), (5, 7)], [(9, 3, 5), (9, 5, 2)], [(0, 5), (5, 7)]])
def test_a_long_product_on_the_host_is_taken_in_parts(monkeypatch, shapes):
    monkeypatch.setattr(operation, "_PRODUCTS_PER_CALL", 70)
    monkeypatch.setattr(operation, "_FEWEST_ROWS", 3)
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype(np.float16) for shape in shapes)
    np.testing.assert_array_equal(ops.matmul(a, b, strategy="host"), a @ b, strict=True)


def test_operands_whose_copies_would_pass_the_limit_are_multiplied_in_batches():
    a, b = np.ones((64, 512), np.float16), np.ones((512, 64), np.float16)
    with ta.config(backend="numpy", memory_limit="100kB"), ta.profile() as profile:
        for strategy in ("auto", "host"):
            np.testing.assert_array_equal(ops.matmul(a, b, strategy=strategy), a @ b)
    assert [(step.strategy, step.batches > 1) for step in profile.steps] == [
        ("matmul", True),
        ("host", False),
    ]
