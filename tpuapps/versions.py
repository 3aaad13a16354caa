"""The oldest release of each dependency that works. `pip install --no-deps` leaves older ones in place."""

import functools
import importlib.metadata
import re
import sys

# The lower bounds of setup.cfg, by import name. A test keeps the two alike.
OLDEST = {
    "dask": "2025.1",
    "jax": "0.7.2",
    "matplotlib": "3.8.4",
    "ml_dtypes": "0.5.1",
    "numba": "0.61",
    "numpy": "2.1",
    "pandas": "2.2.2",
    "pyarrow": "16",
    "scipy": "1.15",
    "scoring_matrices": "0.3",
    "sqlglot": "30.38",
    "tensorflow": "2.20",
}


@functools.cache
def check(package: str) -> None:
    """Raise an ImportError if `package` is too old. It is not imported, and may be absent."""
    version = _version(package) if package in OLDEST else None
    if version and _release(version) < _release(OLDEST[package]):
        raise ImportError(
            f"tpuapps needs {package} {OLDEST[package]} or newer, but finds {version}. "
            f'Run `pip install "{package}>={OLDEST[package]}"`, then restart Python or the notebook.',
            name=package,
        )


def _version(package: str) -> str | None:
    # After an upgrade, a running notebook still has the release that it had imported.
    if loaded := getattr(sys.modules.get(package), "__version__", None):
        return loaded
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


# These are imported all over the package. The others are checked when a feature first needs them.
for _package in ("numpy", "pandas", "scipy", "ml_dtypes"):
    check(_package)
