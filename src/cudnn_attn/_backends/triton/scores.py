"""From a block's dot products to its scores, with the options that are compiled in.

Scores are left in a unit that the exponent multiplies out, so a plain call pays nothing for its
scale. In a ``natural`` kernel the unit is 1: a score near -1e9 has to be subtracted from its peak
before anything multiplies it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ... import _dropout
from .settings import MASK_BLOCK
from .tile import ON_A_GPU, Side, Tile, hide, is_present, moved, place_of, rows_of

LOG2_E = tl.constexpr(1.4426950408889634)
BLOCK = tl.constexpr(MASK_BLOCK)
_COPY = tl.constexpr("mov.b32 $0, $1;")
_SPREAD, _SCRAMBLE = tl.constexpr(_dropout.SPREAD), tl.constexpr(_dropout.SCRAMBLE)


class Scoring(NamedTuple):
    mask: tl.tensor
    slopes: tl.tensor
    sinks: tl.tensor
    seed: tl.tensor
    open_blocks: tl.tensor  # 0, or for each block of the mask, whether it keeps anything
    mask_batch: tl.int64  # strides, which are 0 where it is broadcast
    mask_head: tl.int64
    mask_query: tl.int64
    mask_width: tl.int32
    mask_advance: tl.int32  # 0 if it is the same for all keys
    blocks_batch: tl.int32
    blocks_query: tl.int32
    slopes_sequence: tl.int32
    scale: tl.float32
    softcap: tl.float32
    boost: tl.float32
    threshold: tl.int32


class Own(NamedTuple):
    """What the options need of a tile's rows. Each is a column, or 0 where nothing needs it."""

    position: tl.tensor
    slope: tl.tensor
    hashed: tl.tensor
    other_seed: tl.tensor


@triton.jit
def _unit(scoring: Scoring, T: tl.constexpr) -> Any:
    return scoring.softcap if T.softcap else scoring.scale


@triton.jit
def gain(scoring: Scoring, T: tl.constexpr) -> Any:
    """What turns a score into an argument of ``power``."""
    return 1.0 if T.natural else _unit(scoring, T) * LOG2_E


@triton.jit
def power(x: tl.tensor, T: tl.constexpr) -> Any:
    return tl.exp2(x * LOG2_E if T.natural else x)


@triton.jit
def _hashed(index: tl.tensor, word: tl.tensor) -> Any:
    x = (index * _SPREAD + word).to(tl.uint32, bitcast=True)
    x = ((x ^ x >> 16).to(tl.int32, bitcast=True) * _SCRAMBLE).to(tl.uint32, bitcast=True)
    return (x ^ x >> 15 | 1).to(tl.int32, bitcast=True)


@triton.jit
def _query_index(of_q: Side, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> Any:
    return (batch * of_q.heads + head) * of_q.tokens + token


@triton.jit
def own_queries(
    scoring: Scoring, tile: Tile, place: tl.tuple, of_q: Side, PACK: tl.constexpr, T: tl.constexpr
) -> Any:
    """``place`` is what ``place_of`` gives for the rows."""
    head, token = rows_of(tile, PACK)
    position, slope, hashed, other_seed = 0, 0.0, 0, 0
    if T.alibi:
        position, sequence = place
        slope = tl.load(scoring.slopes + tl.maximum(sequence, 0) * scoring.slopes_sequence + head)
        if not T.natural:
            slope /= _unit(scoring, T)
        position, slope = position[:, None], slope[:, None]
    if T.dropout:
        hashed = _hashed(_query_index(of_q, tile.batch, head, token), tl.load(scoring.seed))
        hashed, other_seed = hashed[:, None], tl.load(scoring.seed + 1)
    return Own(position, slope, hashed, other_seed)


@triton.jit
def own_keys(scoring: Scoring, tile: Tile, of_kv: Side, T: tl.constexpr) -> Any:
    _, token = rows_of(tile, 1)
    position, hashed, other_seed = 0, 0, 0
    if T.alibi:
        position = place_of(of_kv, tile, 1)[0][:, None]
    if T.dropout:
        hashed = _hashed(token, tl.load(scoring.seed + 1))[:, None]
        other_seed = tl.load(scoring.seed)
    return Own(position, 0.0, hashed, other_seed)


@triton.jit
def kept_keys(scoring: Scoring, own: Own, start: tl.tensor, COUNT: tl.constexpr) -> Any:
    """Which weights dropout keeps, where the rows are queries."""
    hashed = _hashed(start + tl.arange(0, COUNT), own.other_seed)
    return own.hashed * hashed[None, :] >= scoring.threshold


@triton.jit
def kept_queries(
    scoring: Scoring, own: Own, of_q: Side, batch: tl.tensor, head: tl.tensor, token: tl.tensor
) -> Any:
    hashed = _hashed(_query_index(of_q, batch, head, token), own.other_seed)
    return own.hashed * hashed[None, :] >= scoring.threshold


@triton.jit
def load_mask(
    scoring: Scoring,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
) -> Any:
    """For the queries that ``exists``, the keys at each ``offset`` from ``start``."""
    rows = batch * scoring.mask_batch + head * scoring.mask_head + token * scoring.mask_query
    key = tl.multiple_of(start * scoring.mask_advance, 16) + offset
    return tl.load(scoring.mask + rows + key, exists & (key < scoring.mask_width), 0)


@triton.jit
def own_mask(
    scoring: Scoring,
    tile: Tile,
    start: tl.tensor,
    PACK: tl.constexpr,
    COUNT: tl.constexpr,
    T: tl.constexpr,
) -> Any:
    """Of a tile of queries."""
    if T.mask is None:
        return 0
    else:
        head, token = rows_of(tile, PACK)
        queries = head[:, None], token[:, None], tile.chosen[:, None]
        return load_mask(scoring, tile.batch, *queries, start, tl.arange(0, COUNT)[None, :])


@triton.jit
def mask_by_keys(
    scoring: Scoring,
    tile: Tile,
    head: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
    T: tl.constexpr,
) -> Any:
    """Of a tile of keys, transposed.

    Triton pipelines no transposed load through shared memory unless it cannot see the transpose,
    and then it does not swizzle. Slices of 16 keys keep the bank conflicts few.
    """
    if T.mask is None:
        return 0
    else:
        offset = tl.arange(0, T.rows // 16)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
        queries = head[None, :, None], token[None, :, None], exists[None, :, None]
        mask = load_mask(scoring, tile.batch, *queries, tile.token, offset)
        if ON_A_GPU and T.mask != "fp32":
            IN_A_WORD: tl.constexpr = 4 if T.mask == "u8" else 2
            mask = tl.inline_asm_elementwise(_COPY, "=r,r", [mask], mask.dtype, False, IN_A_WORD)
        return mask.permute(0, 2, 1).reshape(T.rows, head.shape[0])


@triton.jit
def is_hidden(mask: tl.tensor, T: tl.constexpr) -> Any:
    return mask == 0 if T.mask == "u8" else mask.to(tl.float32) <= T.lowest


@triton.jit
def _tanh(x: tl.tensor, T: tl.constexpr) -> Any:
    if not ON_A_GPU:
        return (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32)
    elif T.precision is None:  # good to 11 bits, as float16 is
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:
        return libdevice.tanh(x)


@triton.jit
def score(
    dots: tl.tensor,
    mask: tl.tensor,
    slope: tl.tensor,
    scoring: Scoring,
    tile: Tile,
    own: Own,
    start: tl.tensor,
    PACK: tl.constexpr,
    T: tl.constexpr,
) -> Any:
    """The scores of the columns from the token ``start``, and softcap's derivative there."""
    scores, slant = dots, 1.0
    if T.softcap:
        scores = _tanh(dots * (scoring.scale / scoring.softcap), T)
        slant = 1 - scores * scores
    if T.natural:  # with fma, so that every kernel rounds alike
        bias = 0.0 if T.mask is None or T.mask == "u8" else mask.to(tl.float32)
        scores = tl.fma(scores, _unit(scoring, T), bias)
    if T.alibi:
        column = (tl.arange(0, dots.shape[1]) // PACK).to(tl.float32)[None, :]
        scores = tl.fma(-slope, tl.abs((own.position - start).to(tl.float32) - column), scores)
    if T.mask is not None and not T.absorbs:
        scores = tl.where(is_hidden(mask, T), float("-inf"), scores)
    return hide(scores, tile, start, PACK), slant


@triton.jit
def within_mask(tile: Tile, scoring: Scoring, TOKENS: tl.constexpr, T: tl.constexpr) -> Any:
    """The tile without the blocks at either end that the mask hides."""
    if T.mask is None:
        return tile
    else:
        start, stop = tl.maximum(tile.start, 0), tile.stop
        if is_present(scoring.open_blocks) & (start < stop):
            by_own, by_other = scoring.blocks_query, 1
            if T.by_keys:
                by_own, by_other = 1, scoring.blocks_query
            # A tile lies in two blocks at most, and the table has a spare one on each side.
            own = (tile.token + tl.arange(0, 2) * (TOKENS - 1)) // BLOCK
            at = scoring.open_blocks + tile.batch.to(tl.int64) * scoring.blocks_batch + own * by_own
            first, end = stop, start
            for offset in range(start // BLOCK * BLOCK, stop, 128 * BLOCK):
                token = offset + tl.arange(0, 128)[None, :] * BLOCK
                is_open = tl.load(at[:, None] + token // BLOCK * by_other, token < stop, 0) != 0
                first = tl.minimum(first, tl.min(tl.where(is_open, token, stop)))
                end = tl.maximum(end, tl.max(tl.where(is_open, token + BLOCK, 0)))
            stop = tl.minimum(stop, end)
            start = tl.minimum(tl.maximum(start, first), stop)
        if not T.by_keys:  # so that the mask is read in aligned vectors
            start = start // 16 * 16
        return moved(tile, tile.batch, start, stop)


@triton.jit
def with_sinks(logs: tl.tensor, sinks: tl.tensor) -> Any:
    """The new ``lse``, and what is left of the keys' weight."""
    peak = tl.maximum(logs, sinks)
    peak = tl.where(peak == float("-inf"), 0.0, peak)
    of_keys = tl.exp(logs - peak)
    total = of_keys + tl.exp(sinks - peak)
    return peak + tl.log(total), tl.where(total == 0, 0.0, of_keys / total)
