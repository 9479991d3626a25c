"""The kernel for a float mask's gradient. It runs after dQ, and reads its notes.

Each program owns a block of the mask, and walks all that the block is broadcast to. So the gradient
is never expanded and needs no atomics, at the price of two more matrix products.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .backward import by_queries, notes_at, second_pairs
from .scores import Scoring, own_mask, own_queries
from .tile import (
    Rows,
    Side,
    Tile,
    first_keys,
    is_present,
    load,
    load_own,
    moved,
    place_of,
    tile_at,
    zero_if_valid,
)


class Gradient(NamedTuple):
    """It is written to ``narrow``, or unless ``wide`` is 0, each share of it there."""

    narrow: tl.tensor
    wide: tl.tensor
    batch: tl.int32
    heads: tl.int32
    queries: tl.int32
    keys: tl.int32


class Place(NamedTuple):
    """A block of the scores, or how many there are. The first field varies fastest."""

    column: tl.tensor
    row: tl.tensor
    head: tl.tensor
    batch: tl.tensor


@triton.jit
def _nth(n: tl.tensor, counts: Place) -> Any:
    rows = n // counts.column
    heads = rows // counts.row
    return Place(n % counts.column, rows % counts.row, heads % counts.head, heads // counts.head)


@triton.jit
def _carried(digit: tl.tensor, count: tl.tensor) -> Any:
    return tl.where(digit == count, 0, digit), (digit == count).to(tl.int32)


@triton.jit
def _next(place: Place, counts: Place) -> Any:
    column, carry = _carried(place.column + 1, counts.column)
    row, carry = _carried(place.row + carry, counts.row)
    head, carry = _carried(place.head + carry, counts.head)
    return Place(column, row, head, place.batch + carry)


@triton.jit
def dmask(
    q: Rows,
    k: Rows,
    v: Rows,
    dout: Rows,
    notes: Rows,
    of_q: Side,
    of_kv: Side,
    scoring: Scoring,
    target: Gradient,
    T: tl.constexpr,
) -> None:
    columns, rows = tl.cdiv(target.keys, T.step), tl.cdiv(target.queries, T.rows)
    own = _nth(tl.program_id(0), Place(columns, rows, target.heads, target.batch))
    spread = Place(
        tl.cdiv(of_kv.tokens, T.step) // columns,
        tl.cdiv(of_q.tokens, T.rows) // rows,
        of_q.heads // target.heads,
        of_q.batch // target.batch,
    )
    turns = spread.column * spread.row * spread.head * spread.batch
    share = tl.cdiv(turns, tl.num_programs(1))
    first = tl.program_id(1) * share

    tile = tile_at(of_q, of_kv, own.batch, own.head, own.row * T.rows, None, 0, 1, T.rows)
    mask = own_mask(scoring, tile, own.column * T.step, 1, T.step, T)
    sums = tl.zeros([T.rows, T.step], tl.float32) + zero_if_valid(tile)
    unseen = (tile.stop <= own.column * T.step) | (tile.start >= (own.column + 1) * T.step)
    if unseen & (spread.column * spread.row == 1) & ~is_present(of_q.table):
        turns = 0
    more = _nth(first, spread)
    for _ in tl.range(first, tl.minimum(first + share, turns), num_stages=T.stages):
        batch, head, row = own.batch + more.batch, own.head + more.head, own.row + more.row
        start = (own.column + more.column) * T.step
        found = tile_at(of_q, of_kv, batch, head, row * T.rows, None, 0, 1, T.rows)
        here = moved(found, batch, start, start)
        sums += _of_block(q, k, v, dout, notes, mask, here, of_q, of_kv, scoring, T)
        more = _next(more, spread)

    if target.queries == 1:
        sums = tl.sum(sums, 0)[None, :].broadcast_to(T.rows, T.step)
    if target.keys == 1:
        sums = tl.sum(sums, 1)[:, None].broadcast_to(T.rows, T.step)
    if is_present(target.wide):
        _store(target.wide, sums, own, target, target.keys)
    elif target.keys % 8 == 0:  # said so that Triton stores vectors
        _store(target.narrow, sums, own, target, target.keys // 8 * 8)
    else:
        _store(target.narrow, sums, own, target, target.keys)


@triton.jit
def _store(at: tl.tensor, sums: tl.tensor, own: Place, target: Gradient, keys: tl.tensor) -> None:
    query = own.row * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
    key = own.column * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    plane = (tl.program_id(1).to(tl.int64) * target.batch + own.batch) * target.heads + own.head
    at += (plane * target.queries + query) * keys + key
    tl.store(at, sums.to(at.dtype.element_ty), (query < target.queries) & (key < keys))


@triton.jit
def _of_block(
    q: Rows,
    k: Rows,
    v: Rows,
    dout: Rows,
    notes: Rows,
    mask: tl.tensor,
    tile: Tile,
    of_q: Side,
    of_kv: Side,
    scoring: Scoring,
    T: tl.constexpr,
) -> Any:
    """The gradient of the scores from the tile's start. Its rows are the queries of one head."""
    start, in_pack = tile.start, tile.head % T.pack
    at = notes_at(notes, tile.batch, tile.head - in_pack, tile.token, T.pack)
    at += 2 * (in_pack + tl.arange(0, T.rows) * T.pack)
    base, row_sums = tl.load(at, tile.chosen, 0.0), tl.load(at + 1, tile.chosen, 0.0)
    factor = tl.load(second_pairs(at, notes, of_q), tile.chosen, 0.0)
    head, at_k, at_v = first_keys(k, v, tile, of_q, of_kv, T)
    inside = tl.arange(0, T.step) < of_kv.tokens - start
    blocks = (
        load_own(q, tile, None, 1, T.dim),
        load_own(dout, tile, None, 1, T.dim_v),
        load(k, tile, None, head, start, at_k, inside, 1, T.dim),
        load(v, tile, None, head, start, at_v, inside, 1, T.dim_v),
        mask,
    )
    own = own_queries(scoring, tile, place_of(of_q, tile, 1), of_q, 1, T)
    weights, dscores, _ = by_queries(blocks, base, row_sums, scoring, tile, own, start, T)
    # What is hidden may be NaN, but no product has spread it.
    return tl.where((weights != 0) & tile.chosen[:, None], dscores * factor[:, None], 0.0)
