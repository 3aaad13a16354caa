"""The kinds of device that the planner knows, as rates from which strategies estimate their time.

CPU rates are those of two x86 cores. TPU rates come from published peaks and the compiler's estimates, and
GPU rates from published peaks; neither has been fitted to a measurement.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Target:
    """A kind of device. Every rate is per second."""

    name: str
    kind: str
    memory: int | None
    product_rates: Mapping[str, float] = field(compare=False, repr=False)  # multiply-adds, by dtype
    elementwise_rate: float = field(repr=False)
    bandwidth: float = field(repr=False)
    gather_rate: float = field(repr=False)
    scatter_rate: float = field(repr=False)
    sort_rate: float = field(repr=False)
    transfer_rate: float = field(repr=False)

    @property
    def has_matrix_unit(self) -> bool:
        return self.kind != "cpu"

    @property
    def has_native_64_bit(self) -> bool:
        """A TPU emulates 64-bit types; its float64 has 49 bits and the range of float32."""
        return self.kind != "tpu"

    def seconds(
        self,
        *,
        products: float = 0,
        dtype: Any = "float32",
        elementwise: float = 0,
        bytes_moved: float = 0,
        gathered: float = 0,
        scattered: float = 0,
        sorted: float = 0,
        transferred: float = 0,
    ) -> float:
        """Estimate the time of a kernel.

        It makes `products` multiply-adds of `dtype` on the matrix unit and `elementwise` other operations,
        moves bytes to and from the device's memory, gathers, scatters and sorts so many elements, and needs
        so many bytes `transferred` between host and device.
        """
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        arithmetic = products / self.product_rates.get(name, self.product_rates["other"])
        arithmetic += elementwise / self.elementwise_rate
        irregular = gathered / self.gather_rate + scattered / self.scatter_rate + sorted / self.sort_rate
        return max(arithmetic, bytes_moved / self.bandwidth) + irregular + transferred / self.transfer_rate


def _rates(int8: float, bfloat16: float, float32: float, float64: float, other: float) -> dict[str, float]:
    return {
        **{"int8": int8, "bfloat16": bfloat16, "float16": float32, "float32": float32, "float64": float64},
        **{"complex64": float32 / 4, "complex128": float64 / 4, "other": other},
    }


_TARGETS = (
    Target("cpu", "cpu", None, _rates(6e10, 5e10, 7e10, 3.5e10, 2e9),
           elementwise_rate=1e10, bandwidth=1.5e10, transfer_rate=4e9,
           gather_rate=5e8, scatter_rate=5e8, sort_rate=8e6),
    Target("gpu", "gpu", 16 << 30, _rates(2e14, 1e14, 8e12, 3e12, 1e12),
           elementwise_rate=5e12, bandwidth=1e12, transfer_rate=1.2e10,
           gather_rate=2e10, scatter_rate=5e9, sort_rate=1e9),
    Target("tpu-v5e", "tpu", 16 << 30, _rates(1.9e14, 9.5e13, 1.6e13, 2.9e12, 1e12),
           elementwise_rate=3e12, bandwidth=8e11, transfer_rate=1.2e10,
           gather_rate=2e8, scatter_rate=1e8, sort_rate=2e8),
    Target("tpu-v6e", "tpu", 32 << 30, _rates(9e14, 4.5e14, 7.5e13, 1e13, 2e12),
           elementwise_rate=6e12, bandwidth=1.6e12, transfer_rate=2.4e10,
           gather_rate=3e8, scatter_rate=1.5e8, sort_rate=4e8),
)  # fmt: skip
TARGETS = {target.name: target for target in _TARGETS}
CPU = TARGETS["cpu"]
