"""Programs that XLA's GPU compiler or NVIDIA's libraries would refuse or get wrong."""

import re

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.compiling import compiled_for
from tests.db.query.helpers import assert_like_duckdb
from tpuapps import core, ops
from tpuapps.core.dtypes import as_dtype

HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "complex64": "(?:f32|c64)"}


def rounds_to(dtype, report):
    """Whether a value is narrowed to `dtype`, and then it, and not its source, is widened again."""
    narrowed = re.findall(rf"(\S+) = {HLO_TYPES[dtype]}\S* (?:convert|reduce-precision)\(", report.text)
    return any(f" {use}({name})" in report.text for name in narrowed for use in ("convert", "real"))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("int32", (10, 40, 10)),
        ("int32", (1, 100, 9)),
        ("uint32", (3, 5, 7)),
        ("int64", (10, 40, 10)),
        ("uint64", (17, 33, 2)),
        ("int16", (40, 10, 40)),
        ("uint16", (3, 5, 7)),
        ("int8", (10, 41, 10)),
        ("uint8", (10, 40, 10)),
    ],
)
def test_full_range_integer_products_compile(gpu_compiler_present, framework, dtype, shape):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (random.integers(limits.min, limits.max, sizes, dtype) for sizes in (shape[:2], shape[1:]))
    with compiled_for("gpu-h100"):
        product = ta.jit(ops.matmul)(a, b)  # which, unlike a plain call, pads nothing
    np.testing.assert_array_equal(product, a @ b)


@pytest.mark.parametrize(
    ("source", "narrow", "wide"),
    [
        ("float64", "float32", "float64"),
        ("float32", "bfloat16", "float32"),
        ("float64", "float16", "float64"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float16", "float32"),
        ("int64", "float32", "float64"),
        ("int32", "bfloat16", "float32"),
        ("float64", "complex64", "complex128"),
        ("complex128", "complex64", "complex128"),
    ],
)
def test_a_round_trip_through_a_narrow_type_rounds(gpu_compiler_present, framework, source, narrow, wide):
    def round_trip(x):
        return x.astype(as_dtype(narrow)).astype(wide)

    floats = [1 / 3, 1e-7, 7e4, np.inf, np.nan]  # float16 holds the second as a subnormal, and not the third
    with np.errstate(over="ignore"):
        x = np.array([257, 2**24 + 1] if "int" in source else floats).astype(as_dtype(source))
        expected = round_trip(x)
    with compiled_for("gpu-h100") as reports:
        np.testing.assert_array_equal(ta.jit(round_trip)(x), expected)
    assert rounds_to(narrow, reports[0])


def test_a_card_without_bfloat16_still_rounds_to_it(gpu_compiler_present, framework):
    """There the compiler itself widens the operands of a product."""
    square = ta.jit(lambda x: core.matmul(x.astype(core.bfloat16), x.astype(core.bfloat16), dtype=np.float32))
    with compiled_for("gpu-t4") as reports:
        assert (square(np.full((32, 32), 257, np.float32)) == 32 * 256**2).all()
    assert rounds_to("bfloat16", reports[0])


def test_a_cast_to_float_rounds_in_a_query(gpu_compiler_present, framework):
    table = pd.DataFrame({"x": [0.1, 0.5, 1 / 3]})
    with compiled_for("gpu-h100") as reports:
        assert_like_duckdb("SELECT x, CAST(x AS FLOAT) = x FROM t", {"t": table})
    assert any(rounds_to("float32", report) for report in reports)


@pytest.mark.parametrize("length", [1, 2, 7, 8192])
@pytest.mark.parametrize("name", ["irfft", "hfft", "irfft2", "irfftn"])
def test_real_transforms_ignore_imaginary_parts_at_the_ends(backend, monkeypatch, name, length):
    bind = core.bind

    def bind_like_cufft(primitive, *operands, **parameters):
        """cuFFT's answer is undefined unless the modes that are their own conjugates are real."""
        result = bind(primitive, *operands, **parameters)
        if primitive != "irfft":
            return result
        ends = operands[0][..., :: length // 2] if length % 2 == 0 else operands[0][..., :1]
        return result + core.sum(abs(core.imag(ends)))

    monkeypatch.setattr(core, "bind", bind_like_cufft)
    modes = np.random.default_rng(0).standard_normal((3, 2 * (length // 2 + 1))).view(np.complex128)
    arguments = (length,) if name.endswith("fft") else ((3, length), (0, 1))
    ours = ta.jit(lambda x: getattr(tnp.fft, name)(x, *arguments))(modes)
    np.testing.assert_allclose(ours, getattr(np.fft, name)(modes, *arguments), atol=1e-10)
