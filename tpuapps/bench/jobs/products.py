"""The exact product of integer matrices."""

import numpy as np

from tpuapps import ops
from tpuapps.bench.harness import Case, Peer, Reference
from tpuapps.bench.jobs import gpu_peers, portion
from tpuapps.bench.limits import MinimumWork

_BITS = 20


def integer_matrices(side: int) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.random.default_rng(0).integers(2**_BITS, size=(2, side, side))
    return a, b


def exact_product(left: np.ndarray, b: np.ndarray, share: float = 1.0) -> Case:
    a = left[: portion(len(left), share)]

    def verify(ours: np.ndarray) -> None:
        """Freivalds' test. Both sides wrap around alike, and odd weights let no lone error pass."""
        assert (ours.shape, ours.dtype) == ((len(a), b.shape[1]), a.dtype), f"it is {ours.dtype}{ours.shape}"
        weights = np.random.default_rng(1).integers(2**62, size=(b.shape[1], 8)) | 1
        np.testing.assert_array_equal(ours @ weights, a @ (b @ weights))

    peers = [
        Peer("NumPy", lambda: lambda: a @ b, is_slow=True),
        gpu_peers.cupy(lambda put: put(a) @ put(b)),
        # PyTorch has no integer product on a GPU. These sums stay below 2⁵³, so float64 is exact.
        gpu_peers.pytorch(lambda put: (put(a).double() @ put(b).double()).long(), "PyTorch, in float64"),
    ]
    return Case(
        f"Exact int64 product, {len(b):,}², values below 2²⁰",
        lambda: ops.matmul(a, b),
        peers,
        np.testing.assert_array_equal,
        work=MinimumWork(2 * a.nbytes + b.nbytes, len(a) * b.size, a.itemsize, is_matrix_product=True),
        reference=Reference("NumPy, by Freivalds' test", verify),
        share=len(a) / len(left),
    )
