"""Settings for the whole suite, the examples in docstrings included."""

import gc
import hashlib
import itertools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# A CPU does not round like a TPU, so the suite runs with default-precision products rounded to bf16.
os.environ.setdefault("TPUAPPS_EMULATE_BF16", "1")
os.environ.setdefault("TPUAPPS_CACHE_DIR", str(Path(__file__).parent / ".pytest_cache" / "programs"))
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever modules are loaded, so examples would depend on test order.
providers._get_local_constants = providers.Constants

# These import a framework, which need not be installed, and hold no examples.
collect_ignore_glob = ["tpuapps/backends/*", "tpuapps/*/native.py", "tpuapps/__main__.py"]

_QUICK_CASES = 2
_COMPILERS = {"gpu_compiler_present", "tpu_compiler_present"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--exhaustive", action="store_true", help="run every case on every backend, and the slow tests too"
    )
    parser.addoption(
        "--tensorflow-every",
        type=int,
        default=1,
        help="of a test's exhaustive cases, TensorFlow runs one in so many",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A test that takes a backend is quick in a few cases, each on one backend. Their names pick them."""
    cases: dict[str, dict[str, list[pytest.Item]]] = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if isinstance(backend := parameters.get("backend") or parameters.get("framework"), str):
            function, _, case = item.nodeid.partition("[")
            cases.setdefault(function, {}).setdefault(function + case.replace(backend, ""), []).append(item)
        if _COMPILERS & set(getattr(item, "fixturenames", ())):
            item.add_marker("exhaustive")
    for by_name in cases.values():
        for rank, name in enumerate(sorted(by_name, key=_shuffled)):
            backends = sorted(by_name[name], key=lambda item: _shuffled(item.nodeid))
            for item in backends[rank < _QUICK_CASES :]:
                item.add_marker("exhaustive")
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    if config.getoption("--exhaustive"):
        left_out &= _spared_tensorflow(cases, config.getoption("--tensorflow-every"))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def _spared_tensorflow(cases: dict[str, dict[str, list[pytest.Item]]], every: int) -> set[pytest.Item]:
    """Each test keeps its first case. TensorFlow has no cache on disk, so it compiles every program anew."""
    return {
        item
        for by_name in cases.values()
        for rank, name in enumerate(sorted(by_name, key=_shuffled))
        for item in by_name[name]
        if rank % every and len(by_name[name]) > 1 and "tensorflow" in item.name
    }


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()


_finished = itertools.count(1)


def pytest_runtest_logfinish() -> None:
    """Spare the collector what has outlived a test. With a framework loaded, a full pass takes a second."""
    if next(_finished) % 200 == 0:
        gc.unfreeze()
    gc.collect()
    gc.freeze()
