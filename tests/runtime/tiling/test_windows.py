"""Windows with halos, and the tiles that read them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps.numpy as tnp
from tests.physics.helpers import examples
from tpuapps.runtime.tiling.windows import HaloTile, Tiling, box


@given(size=st.integers(1, 3000), halo=st.integers(0, 9), periodic=st.booleans(), points=st.integers(40, 600))
@examples(200)
def test_windows_cover_an_axis_once_and_keep_their_halos(size, halo, periodic, points):
    tiling = Tiling.fitting((size,), [halo], [periodic], points)
    extents, windows = tiling.shape, tiling.windows()
    assert len(tiling) == len(windows)
    assert extents[0] + 2 * halo <= points
    assert [cell for window in windows for cell in range(size)[window.region[0]]] == list(range(size))
    for window in windows if len(windows) > 1 else ():
        (start,), (inner,) = window.starts, window.inner
        assert inner.start >= halo or (start == inner.start == 0 and not periodic)
        assert inner.stop + halo <= extents[0] or (start + extents[0] == size and not periodic)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("starts", [(1, 1), (-2, 3), (4, -1), (-6, 0), (0, 7)])
def test_a_tile_continues_its_source_as_numpy_pads_it(backend, starts, periodic):
    grid = np.arange(1, 61).reshape(5, 6, 2)
    padded = np.pad(grid, [(12, 12), (12, 12), (0, 0)], "wrap" if periodic else "constant")
    for source in (grid, tnp.asarray(grid)):
        tile = HaloTile(source, box(starts, (3, 4)), periodic=periodic)
        np.testing.assert_array_equal(tile(), padded[box(np.add(starts, 12), (3, 4))])
