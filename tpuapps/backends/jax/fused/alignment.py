"""Alignment scores. Each lane has a pair, and a strip of its query's rows stays in registers.

A strip is swept along the target, and hands the next one only its last row, the *edge*: in VMEM on a TPU, and
in main memory on a GPU. Queries are padded at their start, so every last row ends a strip. Cells are kept
less the cost of opening a gap, which the substitution scores have added back.

An edge takes 16 bits a column at any score: a cell differs from its left neighbour by no more than the best
such substitution score, and a gap matters only while it is within the cost of opening one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw
from tpuapps.backends.jax.fused import pallas

_LETTERS = 32
_GAP_BITS = 8
_MASKED_STRIPS = 1 << 19
_INTERPRETED_ROWS = 4
Scores = Callable[[Raw], list[Raw]]
"""From the targets' letters in one column, the score in each row of a strip."""


def _in_lanes(row: Raw, places: Raw) -> Raw:
    """`take_along_axis`, without the five operations in which JAX 0.12 wraps a negative index round."""
    axes = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
    return lax.gather(row, places.reshape(*places.shape, 1), axes, (1, 1), mode="promise_in_bounds")


def _from_profile(profile: Any, strip: Raw, table: Any, shape: tuple[int, ...]) -> Scores:
    """All lanes share a query. `profile[strip, row]` has that row's score against each letter."""
    rows = range(profile.shape[1])
    if len(shape) == 1:
        # The mask shows the compiler that no offset overflows, so that all the rows share one address.
        mask = _MASKED_STRIPS - 1 if profile.shape[0] <= _MASKED_STRIPS else -1
        return lambda letters: [profile[strip & mask, row, letters] for row in rows]
    held = [jnp.broadcast_to(profile[strip, row : row + 1, :], shape) for row in rows]
    return lambda letters: [_in_lanes(row, letters) for row in held]


def _from_table(queries: Any, strip: Raw, table: Any, shape: tuple[int, ...]) -> Scores:
    """Each lane has a query. A TPU holds the table in one register or two, as `_tpu_table` has packed it."""
    own = [queries[strip, row] for row in range(queries.shape[1])]
    if len(shape) == 1:
        starts = [letters * _LETTERS for letters in own]
        return lambda letters: [table[start + letters] for start in starts]
    lower, *others = (jnp.broadcast_to(table[at : at + 1, :], shape) for at in range(table.shape[0]))
    if not others:
        firsts = [_in_lanes(lower, letters + _LETTERS) for letters in own]

        def of_kinds(letters: Raw) -> list[Raw]:
            kinds = _in_lanes(lower, letters)
            return [_in_lanes(lower, first + kinds) for first in firsts]

        return of_kinds
    upper, top_byte = others[0], jnp.full(shape, 24, jnp.int32)
    places = [(letters >= 16, (letters & 15) << 3) for letters in own]

    def scores(letters: Raw) -> list[Raw]:
        word, shift = letters >> 2, (3 - (letters & 3)) << 3
        wanted = [(is_upper, start + word) for is_upper, start in places]
        words = [jnp.where(is_upper, _in_lanes(upper, at), _in_lanes(lower, at)) for is_upper, at in wanted]
        return [(one << shift) >> top_byte for one in words]

    return scores


def call(
    costs: Raw,
    strips: Raw,
    columns: Raw,
    table: Raw,
    queries: Raw,
    query_lengths: Raw,
    targets: Raw,
    target_lengths: Raw,
    *,
    cell: Callable[..., tuple[Raw, Raw, Raw]],
    mode: str,
    crossed: bool,
    language: str,
    interpret: Any,
) -> Raw:
    """The scores, as (blocks, queries, *lanes). Unless they are `crossed`, each block has its own queries.

    `targets` are (blocks, words, *lanes), with four letters in a word. `strips` and `columns` say how many of
    each hold anything.
    """
    if interpret:  # XLA would take a minute to compile a tall strip for a CPU.
        strips *= queries.shape[2] // _INTERPRETED_ROWS
        queries = queries.reshape(len(queries), -1, _INTERPRETED_ROWS, *queries.shape[3:])
    (blocks, words, *lanes), rows = targets.shape, queries.shape[2]
    shape, count = tuple(lanes), len(queries) if crossed else 1
    starts_anywhere = mode in ("local", "overlap")
    room, is_whole = queries.shape[1], crossed and language == "triton"
    queries = queries.reshape(-1, *queries.shape[2:]) if is_whole else queries

    def body(*refs: Any) -> None:
        costs, strips, columns, table, queries, query_lengths, targets, target_lengths, result, edge = refs
        width, height = columns[pl.program_id(0)], strips[pl.program_id(int(crossed))]
        zeros, opening, extension = (jnp.full(shape, one, jnp.int32) for one in (0, costs[0], costs[1]))
        first = pl.program_id(1) * room if is_whole else 0
        padding, lengths = height * rows - query_lengths[...], target_lengths[...]

        def sweep(strip: Raw, bests: tuple[Raw, Raw]) -> tuple[Raw, Raw]:
            scores_of = (_from_profile if crossed else _from_table)(queries, first + strip, table, shape)
            passed = [strip * rows + row - padding for row in range(rows + 1)]
            corner, *lefts = (
                -opening - (0 if starts_anywhere else jnp.where(one > 0, opening + (one - 1) * extension, 0))
                for one in passed
            )

            def advance(column: Raw, state: Any) -> Any:
                diagonal, lefts, acrosses, best, bottom, packed = state
                ahead = edge[column + 1]  # A GPU waits long for memory, so it asks now.
                row_zero = (
                    -jnp.where(column == 0, costs[0], costs[1]) << _GAP_BITS if mode == "global" else zeros
                )
                packed = jnp.where(strip == 0, row_zero, packed.astype(jnp.int32))
                top = above = diagonal + (packed >> _GAP_BITS)
                down, cells, gaps = above + (packed & (1 << _GAP_BITS) - 1), [], []
                scores = scores_of(targets[column >> 2] >> ((column & 3) << 3) & _LETTERS - 1)
                for left, across, score in zip(lefts, acrosses, scores, strict=True):
                    paired = jnp.maximum(diagonal + score, zeros) if mode == "local" else diagonal + score
                    found, across, down = cell(jnp.maximum, paired, across, left, down, above, extension)
                    diagonal, above = left, found - opening
                    best = jnp.maximum(best, above) if mode == "local" else best
                    cells.append(above)
                    gaps.append(across)
                step, gap = above - lefts[-1], jnp.maximum(down - above, zeros)
                edge[column] = (step << _GAP_BITS | gap).astype(edge.dtype)
                if mode != "local":
                    better = above if mode == "global" else jnp.maximum(bottom, above)
                    bottom = better if mode == "overlap" else jnp.where(column < lengths, better, bottom)
                return top, cells, gaps, best, bottom, ahead

            start = corner, lefts, lefts, bests[0], lefts[-1], edge[0]
            _, lasts, _, best, bottom, _ = lax.fori_loop(jnp.int32(0), width, advance, start)
            # Padding scores zero, so it carries the ends of the shorter targets to the last row or column.
            for last in lasts if mode == "overlap" else ():
                best = jnp.maximum(best, last)
            return best, bottom

        best, bottom = lax.fori_loop(jnp.int32(0), height, sweep, (-opening, -opening))
        result[...] = {"local": best, "overlap": jnp.maximum(best, bottom)}.get(mode, bottom) + opening

    def of_queries(block: Raw, query: Raw) -> tuple[Raw]:
        return (query if crossed else block,)

    results = [jax.ShapeDtypeStruct((blocks, count, *shape), jnp.int32)]
    scratch = []
    if language == "mosaic":
        scratch.append(pallas.tpu().VMEM((4 * words, *shape), jnp.int32))
    else:
        results.append(jax.ShapeDtypeStruct((blocks, count, 4 * words, *shape), jnp.int16))
    return pallas.kernel_call(
        body,
        results,
        language=language,
        interpret=interpret,
        grid=(blocks, count),
        in_specs=[
            *(pallas.scalars(one, language) for one in (costs, strips, columns)),
            pallas.block(table, 0, lambda *_: ()),
            pallas.block(queries, 0, lambda *_: ()) if is_whole else pallas.block(queries, 1, of_queries),
            pallas.block(query_lengths, 1, of_queries),
            *(pallas.block(one, 1, lambda block, _: (block,)) for one in (targets, target_lengths)),
        ],
        out_specs=[pallas.block(one, 2, lambda *place: place) for one in results],
        scratch_shapes=scratch,
        name="alignment",
    )(costs, strips, columns, table, queries, query_lengths, targets, target_lengths)[0]
