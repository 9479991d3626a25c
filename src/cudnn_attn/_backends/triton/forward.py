"""The forward kernel, for dense, padded and packed batches alike."""

from typing import Any

import triton
import triton.language as tl

from .paging import find_pages, load_paged
from .scores import (
    LOG2_E,
    Scoring,
    gain,
    kept_keys,
    own_mask,
    own_queries,
    power,
    score,
    with_sinks,
    within_mask,
)
from .tile import (
    Rows,
    Side,
    Tile,
    dot,
    find_tile,
    first_keys,
    is_present,
    isolating,
    keys_inside,
    load,
    load_own,
    loop_stop,
    moved,
    next_pass,
    own_scalars,
    place_of,
    rows_of,
    store_own,
    zero_if_valid,
    zeros,
)


@triton.jit
def forward(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: Rows,
    of_q: Side,
    of_kv: Side,
    scoring: Scoring,
    T: tl.constexpr,
) -> None:
    isolating(_forward, (q, k, v, out, lse, of_q, of_kv, scoring), of_q, T.rows // T.pack, T)


@triton.jit
def _forward(
    arguments: tl.tuple,
    index: tl.tensor,
    resume: tl.tensor,
    T: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    q, k, v, out, lse, of_q, of_kv, scoring = arguments
    tile = find_tile(of_q, of_kv, index, resume, T.pack, T.rows, True)
    tile = within_mask(tile, scoring, T.rows // T.pack, T)
    keys, place = (k, v, tile.batch, 0), place_of(of_q, tile, T.pack)
    sums, logs = attend(q, keys, tile, resume, place, of_q, of_kv, scoring, True, T, STEP, STAGES)
    store_own(out, tile, resume, sums, T.pack, T.dim_v)
    if is_present(lse.address):
        tl.store(own_scalars(lse, tile, T.pack), logs, tile.chosen)
    return next_pass(tile, resume, sums, v)


@triton.jit
def attend(
    q: Rows,
    source: tl.tuple,
    tile: Tile,
    resume: tl.tensor,
    place: tl.tuple,
    of_q: Side,
    of_kv: Side,
    scoring: Scoring,
    counts_sinks: tl.tensor,
    T: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    """The tile's ``out`` and ``lse``, over the keys from its start to its stop.

    ``source`` is k, v, the tile's batch row in them, and their ``Pages`` if they have any.
    """
    k, v, row, pages = source
    own = own_queries(scoring, tile, place, of_q, T.pack, T)
    if T.sinks:
        sinks = tl.load(scoring.sinks + rows_of(tile, T.pack)[0])
        sinks = tl.where((place[1] >= 0) & counts_sinks, sinks, float("-inf"))
    queries = load_own(q, tile, resume, T.pack, T.dim)
    head, at_k, at_v = first_keys(k, v, moved(tile, row, tile.start, tile.stop), of_q, of_kv, T)
    peak = tl.full([T.rows], float("-inf"), tl.float32)
    total, sums = tl.zeros([T.rows], tl.float32), zeros(T.rows, T.dim_v)
    if T.page != 0:  # a step ahead, so that Triton spends its stages on the keys
        next_page = find_pages(pages, row, tile.start, tile.stop, T)
    for start in tl.range(tile.start, loop_stop(tile), STEP, num_stages=STAGES):
        inside = keys_inside(tile, start, STEP, T)
        if T.page != 0:
            page, next_page = next_page, find_pages(pages, row, start + STEP, tile.stop, T)
            inside &= page.to(tl.uint32) < pages.pool.to(tl.uint32)
            keys = load_paged(k, head, page, start, inside, T.dim, T)
        else:
            keys = load(k, tile, resume, head, start, at_k, inside, 1, T.dim)
        mask = own_mask(scoring, tile, start, T.pack, STEP, T)
        dots = dot(queries, keys.T, None, T)
        scores, _ = score(dots, mask, own.slope, scoring, tile, own, start, 1, T)
        higher = tl.maximum(peak, tl.max(scores, 1) * gain(scoring, T))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = power(scores * gain(scoring, T) - base[:, None], T), power(peak - base, T)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        if T.dropout:
            weights = tl.where(kept_keys(scoring, own, start, STEP), weights, 0.0)
        if T.page != 0:
            values = load_paged(v, head, page, start, inside, T.dim_v, T)
        else:
            values = load(v, tile, resume, head, start, at_v, inside, 1, T.dim_v)
        sums = dot(weights.to(values.dtype), values, sums * decay[:, None], T)
        at_k, at_v = at_k + STEP * k.token, at_v + STEP * v.token
    if T.absorbs:  # only the mask's lowest value gives such a peak
        total = tl.where(peak <= T.lowest, 0.0, total)
    zero = zero_if_valid(tile)
    factor = tl.where(total == 0, zero, 1 / total)
    if T.dropout:
        factor *= scoring.boost
    logs = (peak + tl.log(total) if T.natural else (peak + tl.log2(total)) * (1 / LOG2_E)) + zero
    if T.sinks:
        logs, share_of_keys = with_sinks(logs, sinks)
        factor *= share_of_keys
    return sums * factor[:, None], logs
