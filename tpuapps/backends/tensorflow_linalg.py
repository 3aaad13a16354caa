"""Matrix decompositions as primitives."""

from collections.abc import Callable
from typing import Any

PRIMITIVES: dict[str, Callable[..., Any]] = {}
