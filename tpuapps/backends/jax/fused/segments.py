"""Sums and look-ups by segment on a TPU, as products of one-hot tiles that exist only on the chip.

Segments are laid out in lines of 128 lanes, and a *window* is some lines. Each step of the grid *visits* one
window with one block of rows. If there are several windows the ids ascend, so each visit moves on to either
the next block or the next window, and their number is the sum of the two and not the product.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpuapps.backends.base import Raw
from tpuapps.backends.jax.fused import pallas

_LANE_BITS = 7
_LANES = 1 << _LANE_BITS
_BAND_MASK = 255


def _visited_blocks(ids: Raw, block: int, lines: int, windows: int) -> Raw:
    """The block of each visit. Its window is the visit's number less that."""
    later = lax.slice(ids, (0,), ids.shape, (block,))[1:]
    first_visits = jnp.arange(1, len(later) + 1) + jnp.clip(later // (lines * _LANES), 0, windows - 1)
    return jnp.sum(first_visits[:, None] <= jnp.arange(len(later) + windows), axis=0, dtype=jnp.int32)


def _one_hots(ids: Raw, window: Raw, lines: int) -> tuple[Raw, Raw]:
    """For a (1, rows) block: which of the window's lines each row is in, and which lane."""

    def matches(places: Raw, count: int) -> Raw:
        shape = count, ids.shape[1]
        return jnp.broadcast_to(places, shape) == lax.broadcasted_iota(jnp.int32, shape, 0)

    lanes = jnp.where(matches(ids & _LANES - 1, _LANES), 1.0, 0.0)
    return matches((ids >> _LANE_BITS) - window * lines, lines), lanes.astype(jnp.bfloat16)


def _product(left: Raw, lanes: Raw, axis: int) -> Raw:
    axes = ((1,), (axis,)), ((), ())
    return lax.dot_general(left.astype(jnp.bfloat16), lanes, axes, lax.Precision.DEFAULT, jnp.float32)


def _plane(words: Raw, plane: int, planes: int, task: str) -> Raw:
    """A part of each word that bfloat16 holds exactly."""
    if task == "bands":
        power = lax.bitcast_convert_type(words & ~_BAND_MASK, jnp.float32)
        return jnp.where(words & _BAND_MASK == plane, power, 0.0)
    byte = words >> 8 * plane
    return (byte if task == "signed" and plane == planes - 1 else byte & 255).astype(jnp.float32)


def _add(in_line: Raw, lanes: Raw, words: Any, sums: Any, task: str) -> None:
    planes, lines, _ = sums.shape
    parts = [jnp.broadcast_to(_plane(words[...], n, planes, task), in_line.shape) for n in range(planes)]
    found = _product(jnp.concatenate([jnp.where(in_line, part, 0.0) for part in parts]), lanes, 1)
    for plane in range(planes):
        sums[plane] += found[plane * lines : (plane + 1) * lines].astype(sums.dtype)


def _look_up(in_line: Raw, lanes: Raw, table: Any, found: Any) -> None:
    near = _product(table[0].astype(jnp.float32), lanes, 0)
    found[...] += jnp.sum(jnp.where(in_line, near, 0.0), axis=0, keepdims=True).astype(found.dtype)


def call(
    ids: Raw,
    values: Raw,
    *,
    task: str,
    segments: int,
    block: int,
    lines: int,
    planes: int = 1,
    language: str,
    interpret: Any,
) -> Raw:
    """Sums, as (columns, planes, segments), of int32 `values` of (columns, rows). The id −1 drops a row.

    The planes are the bytes of "signed" or "unsigned" words. For "bands" a word is a float32 power of two,
    with its plane in the lowest byte. "look up" gives each row's entry in a (columns, segments) table.
    """
    is_look_up, columns, rows = task == "look up", len(values), len(ids)
    windows = pl.cdiv(segments, lines * _LANES)
    ids = jnp.pad(ids, (0, -rows % block), constant_values=-1)
    blocks = _visited_blocks(ids, block, lines, windows)
    by_row, by_segment = (columns, 1, len(ids)), (columns, planes, windows * lines, _LANES)
    of_block = pl.BlockSpec((None, 1, block), lambda column, visit, blocks: (column, 0, blocks[visit]))
    of_window = pl.BlockSpec(
        (None, planes, lines, _LANES), lambda column, visit, blocks: (column, 0, visit - blocks[visit], 0)
    )

    def body(blocks: Any, ids: Any, given: Any, result: Any) -> None:
        visit = pl.program_id(1)
        here, before = blocks[visit], blocks[jnp.maximum(visit - 1, 0)]

        @pl.when((visit == 0) | (here != before if is_look_up else here == before))
        def _() -> None:
            result[...] = jnp.zeros(result.shape, result.dtype)

        tiles = _one_hots(ids[...], visit - here, lines)
        if is_look_up:
            _look_up(*tiles, given, result)
        else:
            _add(*tiles, given, result, task)

    spare = windows * lines * _LANES - segments if is_look_up else len(ids) - rows
    given = jnp.pad(values, [(0, 0), (0, spare)]).reshape(by_segment if is_look_up else by_row)
    (result,) = pallas.kernel_call(
        body,
        [
            jax.ShapeDtypeStruct(
                by_row if is_look_up else by_segment, jnp.float32 if task == "bands" else jnp.int32
            )
        ],
        language=language,
        interpret=interpret,
        grid=(columns, len(blocks)),
        serial_axes=1,
        prefetched=1,
        in_specs=[
            pl.BlockSpec((1, block), lambda column, visit, blocks: (0, blocks[visit])),
            of_window if is_look_up else of_block,
        ],
        out_specs=[of_block if is_look_up else of_window],
        name="segments",
    )(blocks, ids[None], given)
    return result[:, 0, :rows] if is_look_up else result.reshape(columns, planes, -1)[..., :segments]
