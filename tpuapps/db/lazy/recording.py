"""What a function did to the stand-ins for its columns. It has no types yet."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Field:
    """A column of the last step that changed the rows. The levels of its index count from the end."""

    place: int


@dataclass(frozen=True)
class Method:
    """An operator, a member of a Series such as "str.len", or the function of NumPy that is `given`.

    The last operands of a call are its `keywords`.
    """

    name: str
    keywords: tuple[str, ...] = ()
    given: Callable[..., Any] | None = None

    def __call__(self, *operands: Any) -> pd.Series:
        with np.errstate(all="ignore"):
            if self.given:
                result = self.given(*operands)
                return result if isinstance(result, pd.Series) else pd.Series(result)
            member = operator.attrgetter(self.name)(operands[0])
            if isinstance(member, pd.Series):
                return member
            count = len(operands) - len(self.keywords)
            return member(*operands[1:count], **dict(zip(self.keywords, operands[count:], strict=True)))


@dataclass(frozen=True, eq=False)
class Operation:
    """Each operand is recorded too, or a constant."""

    method: Method
    operands: tuple[Any, ...]


Recorded = Field | Operation


def _filled(like: pd.Series, value: Any) -> pd.Series:
    return pd.DataFrame(index=like.index).assign(value=value)["value"]


def constant(value: Any) -> Operation:
    return Operation(Method("constant", given=_filled), (Field(-1), value))


def folding(field: Callable[[Field], Any], apply: Callable[..., Any]) -> Callable[[Any], Any]:
    """A function that works out `apply(method, *operands)` from the fields up, once for each operation."""
    done: dict[Operation, Any] = {}

    def visit(part: Any) -> Any:
        if not isinstance(part, Operation):
            return field(part) if isinstance(part, Field) else part
        if part not in done:
            done[part] = apply(part.method, *map(visit, part.operands))
        return done[part]

    return visit
