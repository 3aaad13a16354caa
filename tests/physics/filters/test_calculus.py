import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import assert_close, in_batches, noise
from tpuapps import physics

DX = (0.5, 2.0, 1.5)


@pytest.mark.parametrize("edge_order", [1, 2])
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_against_numpys_gradient(ndim, rank, edge_order):
    field = noise((ndim,) * rank + (5, 4, 3)[:ndim])
    options = {"dx": DX[:ndim], "edge_order": edge_order}
    slopes = np.stack(
        [np.gradient(field, DX[axis], axis=rank + axis, edge_order=edge_order) for axis in range(ndim)]
    )
    assert_close(physics.gradient(field, rank=rank, **options), slopes)
    assert_close(physics.divergence(field, **options), np.einsum("ii...->...", slopes))
    twist = slopes - slopes.swapaxes(0, 1)
    if ndim > 1:
        assert_close(
            physics.curl(field, **options), twist[0, 1] if ndim == 2 else twist[[1, 2, 0], [2, 0, 1]]
        )


def test_boundaries_on_the_frameworks_and_plans(framework, target):
    field = noise((6, 7), np.float32)
    ours = physics.gradient(
        tnp.asarray(field), DX[:2], boundary={0: "periodic", 1: (physics.Dirichlet(3), "neumann")}
    )
    padded = np.column_stack([np.full(6, 3, np.float32), field, field[:, -1]])
    theirs = np.stack([np.roll(field, -1, 0) - np.roll(field, 1, 0), (padded[:, 2:] - padded[:, :-2]) / 4])
    assert isinstance(ours, ta.Array)
    assert_close(np.asarray(ours), theirs)
    assert np.abs(physics.curl(physics.gradient(field))).max() < 1e-6


@pytest.mark.parametrize("boundary", [None, "periodic"])
def test_windows_give_the_same_answer(boundary):
    field, options = noise((2, 31, 43)), {"boundary": boundary, "edge_order": 2}
    assert_close(in_batches(20_000, physics.curl, field, **options), physics.curl(field, **options))


def test_bad_input():
    with pytest.raises(ValueError, match="one component for each grid axis first"):
        physics.curl(np.ones((8, 8, 2)))
    with pytest.raises(ValueError, match="needs 3 cells"):
        physics.gradient([1, 2], edge_order=2)
    with pytest.raises(ValueError, match="spacing dx must be positive"):
        physics.divergence(np.ones((2, 3, 3)), dx=0)


def test_masked_values_are_refused():
    field = np.ma.masked_equal(np.eye(3), 1)
    with pytest.raises(TypeError, match="masked values"):
        physics.gradient(field)
    with pytest.raises(TypeError, match="masked values"):
        physics.curl([field, field])
