"""Input that carries more than values: labels, or a gradient that is being recorded."""

import numpy as np
import pandas as pd
import pytest

import tpuapps.numpy as tnp
from tpuapps import linalg, ops, physics

VALUES = np.array([[4.0, 1.0], [2.0, 3.0]])
HEAT = {"dx": 1, "boundary": "neumann", "steps": 1}
# Calls of two square arrays, which meet along all axes, along columns, or along rows.
CALLS = {
    "knn": lambda a, b: linalg.knn(a, b).distances,
    "kmeans": lambda a, b: linalg.kmeans(a, 2, init=b)[0],
    "solve": linalg.solve,
    "eigh": lambda a, b: linalg.eigh(a, b)[0],
    "mode_product": lambda a, b: linalg.mode_product(a, b, 1),
    "matmul": lambda a, b: ops.matmul(a.T, b),
    "semiring_matmul": lambda a, b: ops.semiring_matmul(a.T, b, "min-plus"),
    "conv": ops.conv,
    "correlate": physics.correlate,
    "heat": lambda a, b: physics.heat(a, diffusivity=b, **HEAT),
    "hotspot": lambda a, b: physics.hotspot(a, b, steps=1),
    "evolve": lambda a, b: physics.evolve(a, lambda u, k: u[0, 0] * k[0, 0], 1, args=(b,)),
    "wave": lambda a, b: physics.wave(a, dx=1, duration=0.1, initial=b, order=2, boundary="periodic").u,
    "divergence": lambda a, b: physics.divergence([a, b]),
}


@pytest.mark.parametrize("name", CALLS)
def test_labels_that_disagree_with_positions_are_refused(name):
    xarray = pytest.importorskip("xarray")
    frame = pd.DataFrame(VALUES, ["p", "q"], ["x", "y"])
    field = xarray.DataArray(VALUES, {"y": [0, 1], "x": [5, 6]})
    for labelled, other in ((frame, frame.iloc[::-1, ::-1]), (field, field.T), (field, field[::-1, ::-1])):
        with pytest.raises(ValueError, match="pairs values by position"):
            CALLS[name](labelled, other)
        for agreeing in (labelled, VALUES, pd.DataFrame(VALUES)):
            np.testing.assert_array_equal(CALLS[name](labelled, agreeing), CALLS[name](VALUES, VALUES))


def test_the_native_wave_takes_columns_that_are_contiguous():
    pytest.importorskip("numba")
    options = {"dx": 1, "duration": 0.1, "order": 2, "boundary": "periodic", "strategy": "native"}
    found, expected = (physics.wave(x, initial=x, **options).u for x in (VALUES.T, VALUES.T.copy()))
    np.testing.assert_array_equal(found, expected)


def test_ufuncs_refuse_what_pandas_would_align():
    series = pd.Series([1.0, 2.0], ["p", "q"])
    with pytest.raises(ValueError, match="by position"):
        tnp.subtract(series, series[::-1])
    assert tnp.subtract(series, series).tolist() == [0, 0]
