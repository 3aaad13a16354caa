"""The code in docs/programming.md runs as one program. It holds its own comparisons with NumPy."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import tpuapps as ta

GUIDE = Path(__file__).parents[2] / "docs" / "programming.md"


@pytest.fixture
def run_guide(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuapps.runtime.operation._registry", {})  # the example is not one of ours
    program = tmp_path / "guide.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S)), "utf-8")
    return lambda: runpy.run_path(str(program))


def test_the_guide_computes_the_density(backend, run_guide):
    guide = run_guide()
    queries, samples = guide["queries"], guide["samples"]
    expected = multivariate_normal(np.zeros(8), 1.5**2).pdf(queries[:, None] - samples).mean(axis=1)
    np.testing.assert_allclose(guide["density"](queries, samples, 1.5), expected, rtol=1e-4)
    with pytest.raises(ta.UnsupportedError, match="10 bandwidths"):
        guide["density"](queries, samples, 0.1, strategy="matmul")


def test_the_guides_plan_uses_the_matrix_unit(tpu_compiler_present, run_guide):
    pytest.importorskip("jax")
    with ta.config(backend="jax"):
        assert run_guide()["compile_for_tpu"]().uses_matrix_unit
