"""What this machine shows of its hardware, read from files and variables: no framework, no network."""

import ctypes
import ctypes.util
import functools
import glob
import mmap
import os
import platform
from contextvars import ContextVar
from pathlib import Path

from tpuapps.backends.base import Device

_TPU_VARIABLES = ("TPU_NAME", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_ID", "COLAB_TPU_ADDR")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_FALLBACK_MEMORY = 8 << 30
HUGE_ARRAY_BYTES = 4 << 20  # from this size on, NumPy asks for huge pages

# Set in tasks that share the cores, so that the tasks which they start do not multiply the threads.
core_sharers: ContextVar[int] = ContextVar("tpuapps.core_sharers", default=1)
# Set while a program is compiled under a `memory_limit`.
spares_memory: ContextVar[bool] = ContextVar("tpuapps.spares_memory", default=False)


def variable(name: str) -> str:
    """An environment variable, or "". Every launch reads some, and `os.environ.get` is slow to find none."""
    encoded = getattr(os.environ, "_data", None)
    return "" if encoded is not None and _encoded(name) not in encoded else os.environ.get(name, "")


@functools.cache
def _encoded(name: str) -> str | bytes:
    return os.environ.encodekey(name)


def shows_tpu() -> bool:
    return any(map(variable, _TPU_VARIABLES)) or _has_tpu_files()


@functools.cache
def _has_tpu_files() -> bool:
    if glob.glob("/dev/accel[0-9]*"):
        return True
    # TPUs from v5 on are VFIO devices. So is any card passed to a guest, hence the vendor check.
    vendors = glob.glob("/sys/bus/pci/drivers/vfio-pci/*/vendor")
    return any(_read(path).strip() == _GOOGLE_PCI_VENDOR for path in vendors)


def shows_cuda() -> bool:
    # Every WSL has /dev/dxg, whatever its graphics card, so there only NVIDIA's library tells.
    return any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")))


@functools.cache
def has_system_cudnn() -> bool:
    """Whether CUDA's libraries are installed outside Python, as in NVIDIA's and TensorFlow's images."""
    return ctypes.util.find_library("cudnn") is not None


@functools.cache
def shows_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return shows_cuda() or os.path.exists("/dev/kfd")


def best_kind() -> str:
    return "tpu" if shows_tpu() else "gpu" if shows_gpu() else "cpu"


@functools.cache
def host_memory() -> int:
    """Bytes of main memory, or the container's share where that is less."""
    if not hasattr(os, "sysconf"):
        return _FALLBACK_MEMORY
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = map(_read, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    return min([physical, *(int(text) for text in limits if text.strip().isdigit())])


@functools.cache
def cpu_field(name: str) -> str:
    """A field of the first processor in /proc/cpuinfo, or "" without one."""
    for line in _read("/proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


@functools.cache
def has_huge_pages_on_request() -> bool:
    """Whether Linux gives huge pages only to memory that asks. NumPy's switch for asking holds here too."""
    is_allowed = os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"
    return is_allowed and "[madvise]" in _read("/sys/kernel/mm/transparent_hugepage/enabled")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def request_huge_pages(address: int, nbytes: int) -> None:
    skipped = -address % mmap.PAGESIZE
    _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), mmap.MADV_HUGEPAGE)


def return_freed_memory() -> None:
    """Ask glibc to give back the freed pages that lie between live ones. Other C libraries are not asked."""
    if platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)


def cores() -> int:
    """The cores that this process may use, or this thread's share of them."""
    total = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(total // core_sharers.get(), 1)


def cpu_device(backend: str, index: int = 0) -> Device:
    return Device("cpu", index, cpu_field("model name") or platform.machine(), backend, host_memory())


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
