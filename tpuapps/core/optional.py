"""Lazy imports of libraries that only some features need."""

import functools
import importlib
import importlib.util
from typing import Any

from tpuapps import versions

_DISTRIBUTIONS = {
    "bs4": "beautifulsoup4",
    "google_crc32c": "google-crc32c",
    "pynvml": "nvidia-ml-py",
    "scoring_matrices": "scoring-matrices",
    "distributed": "dask[distributed]",
    "PIL": "pillow",
}


def require(module: str, purpose: str = "This feature") -> Any:
    """Import `module`, or raise an ImportError that says what to install or upgrade."""
    package = module.partition(".")[0]
    versions.check(package)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        distribution = _DISTRIBUTIONS.get(package, package)
        message = f'{purpose} needs {package}, which is not installed. Run: pip install "{distribution}"'
        raise ModuleNotFoundError(message, name=package) from None


@functools.cache
def is_available(package: str) -> bool:
    """Whether a top-level package could be imported. Does not import it."""
    return importlib.util.find_spec(package) is not None
