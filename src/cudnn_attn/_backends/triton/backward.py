"""The backward kernels. They use no atomics, so their results repeat bit for bit.

dQ runs first, and leaves notes about each query for the others: the base of its exponent and its
row sum, and if the options need them, a factor for its weights and its slope.

That factor is for ``natural`` kernels. Near -1e9, ``lse`` rounds to the row's peak and forgets how
many keys share it, so dQ adds the weights up again.
"""

from typing import Any

import triton
import triton.language as tl

from .scores import (
    LOG2_E,
    Own,
    Scoring,
    gain,
    kept_keys,
    kept_queries,
    mask_by_keys,
    own_keys,
    own_mask,
    own_queries,
    power,
    score,
    within_mask,
)
from .tile import (
    Rows,
    Side,
    Tile,
    corner,
    dot,
    find_tile,
    first_keys,
    is_present,
    isolating,
    keys_inside,
    load,
    load_own,
    loop_stop,
    next_pass,
    own_scalars,
    place_of,
    rows_of,
    store_own,
    within,
    zero_if_valid,
    zeros,
)


@triton.jit
def backward(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    dout: Rows,
    dq: Rows,
    dk: Rows,
    dv: Rows,
    lse: Rows,
    dlse: Rows,
    dsinks: Rows,
    notes: Rows,
    of_q: Side,
    of_kv: Side,
    scoring: Scoring,
    T: tl.constexpr,
) -> None:
    if T.part == "dq":
        arguments = q, k, v, out, dout, dq, lse, dlse, dsinks, notes, of_q, of_kv, scoring
        isolating(_dq, arguments, of_q, T.rows // T.pack, T)
    else:
        isolating(_dkv, (q, k, v, dout, dk, dv, notes, of_q, of_kv, scoring), of_kv, T.rows, T)


@triton.jit
def notes_at(
    notes: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor, PACK: tl.constexpr
) -> Any:
    """They lie in pairs, in the order of a tile's rows."""
    return notes.address + 2 * (
        batch * notes.batch + head.to(tl.int64) * notes.head + token.to(tl.int64) * PACK
    )


@triton.jit
def second_pairs(at: tl.tensor, notes: Rows, of_q: Side) -> Any:
    return at + 2 * of_q.batch * notes.batch


@triton.jit
def _store_notes(at: tl.tensor, tile: Tile, first: tl.tensor, second: tl.tensor) -> None:
    pairs = at + 2 * tl.arange(0, first.shape[0])[:, None] + tl.arange(0, 2)[None, :]
    tl.store(pairs, tl.join(first, second), tile.chosen[:, None])


@triton.jit
def _load_notes(at: tl.tensor, available: tl.tensor, COUNT: tl.constexpr) -> Any:
    # Triton has every thread fetch all that it needs of a load that is smaller than the block of
    # threads. Reading the notes twice over makes them share the work.
    TIMES: tl.constexpr = 2 if COUNT == 32 else 1
    index = tl.arange(0, 2 * COUNT * TIMES) % (2 * COUNT)
    found = tl.load(at + index, index // 2 < available, 0.0)
    if TIMES == 2:
        found = found.reshape(2, 2 * COUNT).T.split()[0]
    return found.reshape(COUNT, 2).split()


@triton.jit
def _forward_results(out: Rows, lse: Rows, tile: Tile, resume: tl.tensor, T: tl.constexpr) -> Any:
    logs = tl.load(own_scalars(lse, tile, T.pack), tile.chosen, 0.0)
    return load_own(out, tile, resume, T.pack, T.dim_v), logs


@triton.jit
def by_queries(
    blocks: tl.tuple,
    base: tl.tensor,
    row_sums: tl.tensor,
    scoring: Scoring,
    tile: Tile,
    own: Own,
    start: tl.tensor,
    T: tl.constexpr,
) -> Any:
    """The weights of a block whose rows are queries, its scores' gradients, and softcap's slant."""
    queries, douts, keys, values, mask = blocks
    dots, dweights = dot(queries, keys.T, None, T), dot(douts, values.T, None, T)
    scores, slant = score(dots, mask, own.slope, scoring, tile, own, start, 1, T)
    weights = power(scores * gain(scoring, T) - base[:, None], T)
    if T.dropout:
        dweights *= tl.where(kept_keys(scoring, own, start, keys.shape[0]), scoring.boost, 0.0)
    return weights, weights * (dweights - row_sums[:, None]), slant


@triton.jit
def _dq(
    arguments: tl.tuple,
    index: tl.tensor,
    resume: tl.tensor,
    T: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    q, k, v, out, dout, dq, lse, dlse, dsinks, notes, of_q, of_kv, scoring = arguments
    tile = find_tile(of_q, of_kv, index, resume, T.pack, T.rows, True)
    tile = within_mask(tile, scoring, T.rows // T.pack, T)
    own = own_queries(scoring, tile, place_of(of_q, tile, T.pack), of_q, T.pack, T)
    if T.sinks:
        sinks = tl.load(scoring.sinks + rows_of(tile, T.pack)[0])
    if q.map is not None:  # a mapped load waits for its block, so the others start before it
        outs, logs = _forward_results(out, lse, tile, resume, T)
    queries = load_own(q, tile, resume, T.pack, T.dim)
    douts = load_own(dout, tile, resume, T.pack, T.dim_v)
    if q.map is None:
        outs, logs = _forward_results(out, lse, tile, resume, T)
    base = tl.where(logs == float("-inf"), 0.0, logs if T.natural else logs * LOG2_E)
    row_sums = tl.sum(outs.to(tl.float32) * douts, 1)
    if is_present(dlse.address):
        row_sums -= tl.load(own_scalars(dlse, tile, T.pack), tile.chosen, 0.0)
    at_notes = notes_at(notes, tile.batch, tile.head, tile.token, T.pack)
    _store_notes(at_notes, tile, base, row_sums)
    total = tl.zeros([T.rows], tl.float32)
    if T.sinks:
        total = tl.where(logs == float("-inf"), 0.0, tl.exp(sinks - logs))
        sink_shares = tl.where(logs == float("-inf"), 0.0, -total * row_sums)

    head, at_k, at_v = first_keys(k, v, tile, of_q, of_kv, T)
    sums = zeros(T.rows, T.dim)
    for start in tl.range(tile.start, loop_stop(tile), STEP, num_stages=STAGES):
        inside = keys_inside(tile, start, STEP, T)
        keys = load(k, tile, resume, head, start, at_k, inside, 1, T.dim)
        values = load(v, tile, resume, head, start, at_v, inside, 1, T.dim_v)
        blocks = queries, douts, keys, values, own_mask(scoring, tile, start, T.pack, STEP, T)
        weights, dscores, slant = by_queries(blocks, base, row_sums, scoring, tile, own, start, T)
        if T.natural:
            total += tl.sum(weights, 1)
        sums = dot((dscores * slant).to(keys.dtype), keys, sums, T)
        at_k, at_v = at_k + STEP * k.token, at_v + STEP * v.token

    factor = tl.where(total == 0, 0.0, 1 / total) if T.natural else tl.full([T.rows], 1, tl.float32)
    if T.natural or T.alibi:
        slopes = own.slope.reshape(T.rows) if T.alibi else factor
        _store_notes(second_pairs(at_notes, notes, of_q), tile, factor, slopes)
    if T.sinks and is_present(dsinks.address):
        tl.store(own_scalars(dsinks, tile, T.pack), sink_shares * factor, tile.chosen)
    sums = sums * (factor * scoring.scale)[:, None] + zero_if_valid(tile)
    store_own(dq, tile, resume, sums, T.pack, T.dim)
    return next_pass(tile, resume, sums, v)


@triton.jit
def _dkv(
    arguments: tl.tuple,
    index: tl.tensor,
    resume: tl.tensor,
    T: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    """Where registers are short, the parts "dk" and "dv" each do half of "dkv"."""
    q, k, v, dout, dk, dv, notes, of_q, of_kv, scoring = arguments
    tile = find_tile(of_kv, of_q, index, resume, 1, T.rows, False, T.dim > 64)
    tile = within_mask(tile, scoring, T.rows, T)
    own = own_keys(scoring, tile, of_kv, T)
    kv_head, first_head, heads_here = _share_of_group(tile.head, of_q, of_kv, T)
    read = Tile(tile.batch, kv_head, *tile[2:])
    keys, values = load_own(k, read, resume, 1, T.dim), load_own(v, read, resume, 1, T.dim_v)
    zero = zero_if_valid(tile)
    dk_sums, dv_sums = zeros(T.rows, T.dim) + zero, zeros(T.rows, T.dim_v) + zero
    TOKENS: tl.constexpr = STEP // T.pack
    column = tl.arange(0, STEP)
    for in_share in range(0, heads_here, T.pack):
        head = first_head + in_share
        at_q = corner(q, tile.batch, head, tile.start)
        at_dout = corner(dout, tile.batch, head, tile.start)
        at_notes = notes_at(notes, tile.batch, head, tile.start, T.pack)
        heads = head + column % T.pack
        for start in tl.range(tile.start, loop_stop(tile), TOKENS, num_stages=STAGES):
            inside = within(column, tile.stop - start, T.pack)
            queries = load(q, tile, resume, head, start, at_q, inside, T.pack, T.dim)
            douts = load(dout, tile, resume, head, start, at_dout, inside, T.pack, T.dim_v)
            available = tl.minimum(tile.stop - start, TOKENS) * T.pack
            base, row_sums = _load_notes(at_notes, available, STEP)
            tokens, exists = start + column // T.pack, within(column, of_q.tokens - start, T.pack)
            mask, slopes = mask_by_keys(scoring, tile, heads, tokens, exists, T), 0.0
            if T.natural or T.alibi:
                factor, slopes = _load_notes(second_pairs(at_notes, notes, of_q), available, STEP)
                slopes = slopes[None, :]
            dots, dweights = dot(keys, queries.T, None, T), dot(values, douts.T, None, T)
            scores, slant = score(dots, mask, slopes, scoring, tile, own, start, T.pack, T)
            weights = power(scores * gain(scoring, T) - base[None, :], T)
            if T.natural:
                weights *= factor[None, :]
            used = weights
            if T.dropout:
                kept = kept_queries(scoring, own, of_q, tile.batch, heads, tokens)
                boosts = tl.where(kept, scoring.boost, 0.0)
                used, dweights = tl.where(kept, weights, 0.0), dweights * boosts
            if T.part != "dk":
                dv_sums = dot(used.to(douts.dtype), douts, dv_sums, T)
            if T.part != "dv":
                dscores = weights * (dweights - row_sums[None, :]) * slant
                dk_sums = dot(dscores.to(queries.dtype), queries, dk_sums, T)
            at_q, at_dout = at_q + TOKENS * q.token, at_dout + TOKENS * dout.token
            at_notes += 2 * TOKENS * T.pack
    if T.dropout:
        dv_sums *= scoring.boost
    if T.part != "dv":
        store_own(dk, tile, resume, dk_sums * scoring.scale, 1, T.dim)
    if T.part != "dk":
        store_own(dv, tile, resume, dv_sums, 1, T.dim_v)
    # Whatever spoils dv spoils dk too.
    return next_pass(tile, resume, dv_sums if T.part == "dv" else dk_sums, dout)


@triton.jit
def _share_of_group(program: tl.tensor, of_q: Side, of_kv: Side, T: tl.constexpr) -> Any:
    """A program's KV head, its first query head and how many it has. See ``group_shares``."""
    if T.one_pack:
        return program, program * T.pack, T.pack
    else:
        shares, packs = tl.num_programs(0) // of_kv.heads, of_q.heads // of_kv.heads // T.pack
        first, end = program * packs // shares, (program + 1) * packs // shares
        return program // shares, first * T.pack, (end - first) * T.pack
