"""`einsum`, as a series of products of two operands each."""

import string
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, views
from tpuapps.numpy.manipulation import writable_diagonal
from tpuapps.numpy.products import contract
from tpuapps.numpy.support import placed


@dataclass(frozen=True)
class _Term:
    """An operand, with a letter for each axis."""

    array: Array
    letters: str

    def axes(self, letters: str | list[str]) -> list[int]:
        return [self.letters.index(letter) for letter in letters]

    def keeping(self, needed: str) -> "_Term":
        """Sum over the axes whose letters are not needed."""
        summed = [letter for letter in self.letters if letter not in needed]
        kept = "".join(letter for letter in self.letters if letter in needed)
        return _Term(core.sum(self.array, self.axes(summed), self.array.dtype), kept)


def _as_subscripts(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Turn the form einsum(a, [0, 1], b, [1, 2], [0, 2]) into the one with a string."""
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    alphabet = string.ascii_uppercase + string.ascii_lowercase

    def spell(labels: Any) -> str:
        return "".join("..." if label is Ellipsis else alphabet[label] for label in labels)

    count = len(arguments) // 2
    output = f"->{spell(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spell, arguments[1::2])) + output, arguments[: 2 * count : 2]


def _parse(subscripts: str, shapes: list[tuple[int, ...]]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipses spelled out."""
    # On operands of one element NumPy checks the subscripts and does no work.
    np.einsum(subscripts, *(np.zeros((1,) * len(shape)) for shape in shapes))
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    widths = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(widths)]
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    spelled = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, widths, strict=True)]
    return spelled, output.replace("...", spare)


def _lengths(terms: list[str], shapes: list[tuple[int, ...]]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, length in zip(term, shape, strict=True):
            known = lengths.setdefault(letter, length)
            if length != shape[term.index(letter)] or (known != length and 1 not in (known, length)):
                raise ValueError(f"einsum: the shapes {shapes} do not agree with the subscripts {terms}")
            lengths[letter] = known if length == 1 else length
    return lengths


def _diagonals(array: Array, letters: str) -> _Term:
    """A view of the diagonal over each repeated letter."""
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first = letters.index(letter)
            array = writable_diagonal(array, (first, letters.index(letter, first + 1)))
            letters = letters.replace(letter, "", 2) + letter
    return _Term(array, letters)


def _prepared(array: Array, letters: str, lengths: dict[str, int]) -> _Term:
    term = _diagonals(array, letters)
    return _Term(core.broadcast_to(term.array, [lengths[letter] for letter in term.letters]), term.letters)


def _multiply(left: _Term, right: _Term, needed: str) -> _Term:
    left, right = left.keeping(needed + right.letters), right.keeping(needed + left.letters)
    shared = [letter for letter in left.letters if letter in right.letters]
    paired = [letter for letter in shared if letter in needed]
    summed = [letter for letter in shared if letter not in needed]
    free = [letter for letter in left.letters + right.letters if letter not in shared]
    product = contract(
        left.array,
        right.array,
        (left.axes(summed), right.axes(summed)),
        (left.axes(paired), right.axes(paired)),
    )
    return _Term(product, "".join(paired + free))


@placed
def einsum(*arguments: Any, optimize: Any = "greedy") -> Array:
    """`numpy.einsum`. Operands are always multiplied two at a time, in the order that `optimize` finds.

    >>> print(einsum("ij,j->i", [[1.0, 2.0], [3.0, 4.0]], [10.0, 1.0]))
    [12. 34.]
    """
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    subscripts, operands = _as_subscripts(arguments)
    arrays = [core.asarray(operand) for operand in operands]
    shapes = [array.shape for array in arrays]
    inputs, output = _parse(subscripts, shapes)
    lengths = _lengths(inputs, shapes)
    if len(arrays) == 1 and output and set(inputs[0]) == set(output):
        term = _diagonals(views.base_for(operands[0]), inputs[0])  # with nothing to sum, NumPy gives a view
        return views.transpose(term.array, term.axes(output))
    dtype = core.result_type(*arrays)
    terms = [_prepared(core.astype(x, dtype), term, lengths) for x, term in zip(arrays, inputs, strict=True)]

    path: list[Any] = [range(len(terms))]
    if len(terms) > 2:
        blanks = [np.broadcast_to(False, term.array.shape) for term in terms]
        plain = ",".join(term.letters for term in terms) + "->" + output
        path = np.einsum_path(plain, *blanks, optimize=optimize or "greedy")[0][1:]
    for positions in path:
        product, *factors = [terms[position] for position in positions]
        terms = [term for position, term in enumerate(terms) if position not in positions]
        while factors:
            factor = factors.pop(0)
            product = _multiply(product, factor, output + "".join(term.letters for term in terms + factors))
        terms.append(product)
    result = terms[0].keeping(output)
    return core.transpose(result.array, result.axes(output))
