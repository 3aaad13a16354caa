"""CuPy, PyTorch and cuDF as peers. Like tpuapps, they are timed from host data to host result."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps.bench.harness import Peer, UnfitPeer
from tpuapps.runtime.devices import current_device

# Work in the operators and slices that NumPy, CuPy and PyTorch share. It gets a function that copies a host
# array to wherever the library computes.
ArrayWork = Callable[[Callable[[np.ndarray], Any]], Any]


def _peer(name: str, package: str, prepare: Callable[[int], Callable[[], Any]], is_slow: bool) -> Peer:
    device = current_device()
    absent = "" if device.kind == "gpu" else "the run is not on a GPU"
    return Peer(name, functools.partial(prepare, device.index), (package,), absent=absent, is_slow=is_slow)


def cupy(work: ArrayWork, name: str = "CuPy", is_slow: bool = False) -> Peer:
    def prepare(index: int) -> Callable[[], np.ndarray]:
        import cupy

        def run() -> np.ndarray:
            with cupy.cuda.Device(index) as device:
                result = cupy.asnumpy(work(cupy.array))
                device.synchronize()
            return result

        return run

    return _peer(name, "cupy", prepare, is_slow)


def pytorch(work: ArrayWork, name: str = "PyTorch", is_slow: bool = False) -> Peer:
    def prepare(index: int) -> Callable[[], np.ndarray]:
        import torch

        if not torch.cuda.is_available():
            raise UnfitPeer("this build of PyTorch finds no GPU")

        def run() -> np.ndarray:
            result = work(functools.partial(torch.tensor, device=f"cuda:{index}")).cpu().numpy()
            torch.cuda.synchronize(index)
            return result

        return run

    return _peer(name, "torch", prepare, is_slow)


def cudf(work: Callable[[Any], Any], is_slow: bool = False) -> Peer:
    """`work(cudf)` gives a frame on the device. Copying it to pandas waits for the device."""

    def prepare(_: int) -> Callable[[], Any]:
        import cudf

        return lambda: work(cudf).to_pandas()

    return _peer("cuDF", "cudf", prepare, is_slow)
