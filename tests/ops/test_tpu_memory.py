"""A TPU may pad a short last axis to 128, which would make an int32 [2²⁵, 4] array 32 times its size."""

import numpy as np

import tpuapps as ta
from tpuapps import ops


def test_a_short_last_axis_keeps_memory_near_the_data(tpu_compiler_present):
    values, ids = np.zeros((2**25, 4), np.int32), np.zeros(2**25, np.int32)
    plan = ta.explain(ops.segment_sum, values, ids, 1024, plan_for="tpu-v5e", compile=True)
    assert plan.uses_matrix_unit
    assert plan.temp_bytes <= 2 * values.nbytes
    assert plan.steps[0].peak_bytes <= 4 * values.nbytes
