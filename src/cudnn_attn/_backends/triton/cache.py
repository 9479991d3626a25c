"""The forward over a KV cache: few queries a sequence, or a pack of them, and keys in any number.

A tile stays in one sequence, so it reads no slot but that sequence's own. Each program reads the
lengths and finds its own piece of the work: a tile, over a share of its keys. A sequence gets
shares in proportion to its work, so one long sequence does not hold up the rest, and the grid
depends on no length. ``merge`` then joins the shares by their ``lse``, and answers for bad input.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..length_kernels import (
    NO_FAULT,
    Given,
    Pages,
    Posts,
    all_valid,
    band_interval,
    faults_of,
    page_is_bad,
    post_bad_page,
    read_side,
    read_starts,
)
from .forward import attend
from .paging import on_a_page
from .scores import Scoring, within_mask
from .tile import (
    ON_A_GPU,
    Rows,
    Side,
    Tile,
    corner,
    is_present,
    moved,
    own_scalars,
    store_own,
    within,
)

_BLOCK = tl.constexpr(128)  # sequences at a time
_GOOD, _BAD_PAGE, _BAD_LENGTH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Batch(NamedTuple):
    packed: tl.int32  # the queries are
    sequences: tl.int32
    heads: tl.int32
    kv_heads: tl.int32
    left: tl.int32
    right: tl.int32
    bottom_right: tl.int32
    slots: tl.int32  # the most shares that all the tiles which have several may add up to
    fewest_keys: tl.int32  # in a share


class Ledger(NamedTuple):
    """What the first kernel leaves for ``merge``."""

    verdicts: tl.tensor  # a byte for each piece
    bad_pages: tl.tensor  # for each piece, a sequence and an entry of its table
    slots: tl.tensor  # for each slot: shares, which of them, batch row, token and tokens


class _Sequence(NamedTuple):
    token: tl.tensor  # of its first query
    rows: tl.tensor  # to write, padding included
    queries: tl.tensor
    keys: tl.tensor
    floor: tl.tensor  # kv_start
    tiles: tl.tensor
    span: tl.tensor  # the most keys that one of them walks


@triton.jit
def _take_turn(T: tl.constexpr) -> None:
    """Wait for the last kernel's results, and let the next kernel be set up meanwhile."""
    if T.overlaps and ON_A_GPU:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _interval(query: tl.tensor, of: _Sequence, batch: Batch) -> Any:
    position = query + (of.keys - of.queries) * batch.bottom_right
    first, end = band_interval(position, of.keys, batch.left, batch.right)
    return tl.maximum(first, of.floor), tl.maximum(end, of.floor), position


@triton.jit
def _read(given: tl.tuple, batch: Batch, index: tl.tensor, TOKENS: tl.constexpr) -> Any:
    """A pack's rows past its last sequence count as one more, with no live query."""
    of_q, of_kv, starts = given
    token, queries = read_side(of_q, batch.packed, batch.sequences, index)
    keys = read_side(of_kv, 0, batch.sequences, index)[1].to(tl.int32)
    floor = tl.minimum(read_starts(starts, batch.sequences, index).to(tl.int32), keys)
    token, queries, tokens = token.to(tl.int32), queries.to(tl.int32), of_q.tokens.to(tl.int32)
    rows = tl.where(index == batch.sequences, tokens - token, queries)
    rows = tl.where(batch.packed != 0, rows, tl.where(index < batch.sequences, tokens, 0))
    of = _Sequence(token, rows, queries, keys, floor, 0, 0)
    span = _interval(queries - 1, of, batch)[1] - _interval(0, of, batch)[0]
    span = tl.where(queries > 0, tl.minimum(span, batch.left + batch.right + TOKENS), 0)
    return _Sequence(token, rows, queries, keys, floor, tl.cdiv(rows, TOKENS), span)


@triton.jit
def _shares(of: _Sequence, density: tl.tensor, batch: Batch) -> Any:
    fair = (of.span.to(tl.float32) * density).to(tl.int32)
    return tl.maximum(tl.minimum(fair, of.span // batch.fewest_keys), 1)


@triton.jit
def _find_piece(given: tl.tuple, batch: Batch, piece: tl.tensor, TOKENS: tl.constexpr) -> Any:
    """The sequence, or -1; the pieces and slots before it; all the slots in use; and the rest."""
    work, faults = tl.zeros([_BLOCK], tl.float32), tl.full([_BLOCK], NO_FAULT, tl.int32)
    for first in range(0, batch.sequences + 1, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        of = _read(given, batch, index, TOKENS)
        work += of.tiles.to(tl.float32) * of.span
        faults = tl.minimum(faults, faults_of(*given, batch.packed, 0, batch.sequences, index))
    total = tl.sum(tl.where(faults == NO_FAULT, work, float("inf")))
    valid, density = total < float("inf"), batch.slots / tl.maximum(total, 1.0)

    # One sum carries two counts: pieces in its low half, and slots in its high half.
    before, passed, sequence = tl.zeros([], tl.int64), tl.zeros([], tl.int64), 0
    for first in range(0, (batch.sequences + 1) * valid.to(tl.int32), _BLOCK):
        of = _read(given, batch, first + tl.arange(0, _BLOCK), TOKENS)
        shares = _shares(of, density, batch)
        pieces = (of.tiles * shares).to(tl.int64)
        counts = pieces | tl.where(shares > 1, pieces << 32, 0)
        earlier = (passed + tl.cumsum(counts, 0)).to(tl.int32) <= piece
        sequence += tl.sum(earlier.to(tl.int32))
        before += tl.sum(tl.where(earlier, counts, 0))
        passed += tl.sum(counts)
    sequence = tl.where(piece < passed.to(tl.int32), sequence, -1)
    slots_before, slots = (before >> 32).to(tl.int32), (passed >> 32).to(tl.int32)
    return sequence, before.to(tl.int32), slots_before, slots, density, valid


@triton.jit
def _tile_of(of: _Sequence, batch: Batch, row: tl.tensor, query: tl.tensor, T: tl.constexpr) -> Any:
    """The tile from the sequence's ``query`` on, and each of its rows' position and liveness."""
    TOKENS: tl.constexpr = T.rows // T.pack
    last, last_live = tl.minimum(query + TOKENS, of.rows) - 1, of.queries - 1
    each = tl.minimum(query + tl.arange(0, T.rows) // T.pack, last)
    first, end, position = _interval(each, of, batch)
    start, clear_stop, _ = _interval(query, of, batch)
    clear_start, stop, _ = _interval(tl.minimum(last, last_live), of, batch)
    live, chosen = each <= last_live, within(tl.arange(0, T.rows), of.rows - query, T.pack)
    # fmt: off
    tile = Tile(
        row, tl.program_id(0) * T.pack, of.token + query, first, tl.where(live, end, 0), chosen,
        start, tl.where(query <= last_live, stop, start),
        clear_start, tl.where(last <= last_live, clear_stop, 0), 0, 0, start,
    )
    # fmt: on
    return tile, position, live


@triton.jit
def _first_bad_entry(
    pages: Pages, sequence: tl.tensor, start: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr
) -> Any:
    found = tl.full([_BLOCK], NO_FAULT, tl.int32)
    entries = tl.where(start < stop, tl.cdiv(stop, PAGE), 0)
    for first in range(start // PAGE, entries, _BLOCK):
        entry = first + tl.arange(0, _BLOCK)
        bad = page_is_bad(pages, sequence, entry, entry < entries)[0]
        found = tl.minimum(found, tl.where(bad, entry, NO_FAULT))
    return tl.min(found)


@triton.jit
def over_cache(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: Rows,
    outs: Rows,
    lses: Rows,
    ledger: Ledger,
    of_q: Given,
    of_kv: Given,
    starts: Given,
    pages: Pages,
    batch: Batch,
    scoring: Scoring,
    T: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = T.rows // T.pack
    _take_turn(T)
    given, piece = (of_q, of_kv, starts), tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    sequence, pieces_before, slot, slots, density, valid = _find_piece(given, batch, piece, TOKENS)
    keeps_books = tl.program_id(0) == 0
    verdict = tl.where(valid, _GOOD, _BAD_LENGTH)
    if sequence >= 0:
        of = _read(given, batch, sequence, TOKENS)
        shares = _shares(of, density, batch)
        nth, slot = piece - pieces_before, slot + piece - pieces_before
        which, query = nth % shares, (of.tiles - 1 - nth // shares) * TOKENS
        whole, position, live = _tile_of(of, batch, sequence * (1 - batch.packed), query, T)
        whole = on_a_page(within_mask(whole, scoring, TOKENS, T), T)
        steps = tl.cdiv(whole.stop - whole.start, T.step).to(tl.int64)
        start = whole.start + (steps * which // shares).to(tl.int32) * T.step
        stop = whole.start + (steps * (which + 1) // shares).to(tl.int32) * T.step
        tile = moved(
            whole,
            whole.batch,
            tl.where(start < stop, start, whole.stop // 16 * 16 + 16),
            tl.minimum(stop, whole.stop),
        )

        sides = (
            Side(0, 0, batch.heads, of_q.tokens.to(tl.int32), 0, 0, 0),
            Side(0, 0, batch.kv_heads, 0, 0, 0, 0),
        )
        place = position, tl.where(live, sequence, -1)
        keys = k, v, sequence, pages
        sums, logs = attend(
            q, keys, tile, None, place, *sides, scoring, which == 0, T, T.step, T.stages
        )
        if shares == 1:
            store_own(out, tile, None, sums, T.pack, T.dim_v)
            if is_present(lse.address):
                tl.store(own_scalars(lse, tile, T.pack), logs, tile.chosen)
        else:
            in_slot = Tile(slot, tile.head, slot * 0, *tile[3:])
            store_own(outs, in_slot, None, sums, T.pack, T.dim_v)
            tl.store(own_scalars(lses, in_slot, T.pack), logs, tile.chosen)
            if keeps_books:
                entry = shares, which, tile.batch, tile.token, tl.minimum(of.rows - query, TOKENS)
                for i in tl.static_range(len(entry)):
                    tl.store(ledger.slots + 8 * slot + i, entry[i])
        if T.page != 0 and keeps_books:
            bad = _first_bad_entry(
                pages, sequence, tl.maximum(tile.start, tile.floor), tile.stop, T.page
            )
            verdict = tl.where(bad == NO_FAULT, _GOOD, _BAD_PAGE)
            tl.store(ledger.bad_pages + piece, sequence.to(tl.int64) << 32 | bad)
    if keeps_books:
        tl.store(ledger.verdicts + piece, verdict.to(tl.int8))
        if (piece >= slots) & (piece < batch.slots):
            tl.store(ledger.slots + 8 * piece, 0)


@triton.jit
def merge(
    out: Rows,
    lse: Rows,
    outs: Rows,
    lses: Rows,
    ledger: Ledger,
    of_q: Given,
    of_kv: Given,
    starts: Given,
    pages: Pages,
    posts: Posts,
    packed: tl.int32,
    sequences: tl.int32,
    pieces: tl.int32,
    T: tl.constexpr,
) -> None:
    """The programs of a tile's slots share out its rows."""
    _take_turn(T)
    at = ledger.slots + 8 * tl.program_id(1)
    shares, which, batch = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    token, tokens = tl.load(at + 3), tl.load(at + 4)
    # Every piece knows of a bad length, but of a bad page only those that read it.
    worst = tl.full([8 * _BLOCK], NO_FAULT, tl.int32)
    for first in range(0, pieces if T.page != 0 else 1, 8 * _BLOCK):
        piece = first + tl.arange(0, 8 * _BLOCK)
        verdicts = tl.load(ledger.verdicts + piece, piece < pieces, _GOOD)
        worst = tl.minimum(worst, tl.where(verdicts != _GOOD, piece, NO_FAULT))
    bad = tl.min(worst)
    if bad != NO_FAULT:
        if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
            lengths_are_good = all_valid(of_q, of_kv, starts, posts, packed, 0, sequences)
            if lengths_are_good != 0:
                found = tl.load(ledger.bad_pages + bad)
                post_bad_page(posts.fault, pages, found >> 32, found.to(tl.int32))
        _spoil(out, lse, tl.where(packed != 0, 1, sequences), of_q.tokens, T)
    elif shares > 0:
        slot, programs = tl.program_id(1) - which, shares * tl.num_programs(2)
        for row in range(which * tl.num_programs(2) + tl.program_id(2), tokens * T.pack, programs):
            head = tl.program_id(0) * T.pack + row % T.pack
            sums, logs = _joined(outs, lses, slot, shares, head, row // T.pack, T.dim_v)
            _store_row(out, lse, batch, head, token + row // T.pack, sums, logs, T.dim_v)


@triton.jit
def _joined(
    outs: Rows,
    lses: Rows,
    slot: tl.tensor,
    shares: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    DIM: tl.constexpr,
) -> Any:
    WIDTH: tl.constexpr = triton.next_power_of_2(DIM)
    COUNT: tl.constexpr = min(8192 // WIDTH, 128)
    column, sums = tl.arange(0, WIDTH)[None, :], tl.zeros([WIDTH], tl.float32)
    peak, total = float("-inf"), 0.0
    for first in range(0, shares, COUNT):
        which = first + tl.arange(0, COUNT)
        at_logs = corner(lses, slot, head, token) + which * lses.batch
        at_sums = corner(outs, slot, head, token) + which[:, None] * outs.batch + column
        logs = tl.load(at_logs, which < shares, float("-inf"))
        parts = tl.load(at_sums, (which < shares)[:, None] & (column < DIM), 0.0)
        higher = tl.maximum(peak, tl.max(logs))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = tl.exp(logs - base), tl.exp(peak - base)
        # A share that the query does not see may hold a NaN from the keys of its neighbours.
        parts = tl.where((logs != float("-inf"))[:, None], parts * weights[:, None], 0.0)
        peak, total, sums = higher, total * decay + tl.sum(weights), sums * decay + tl.sum(parts, 0)
    return sums * tl.where(total == 0, 0.0, 1 / total), peak + tl.log(total)


@triton.jit
def _store_row(
    out: Rows,
    lse: Rows,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    sums: tl.tensor,
    logs: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    column = tl.arange(0, sums.shape[0])
    tl.store(
        corner(out, batch, head, token) + column,
        sums.to(out.address.dtype.element_ty),
        column < DIM,
    )
    if is_present(lse.address):
        tl.store(corner(lse, batch, head, token), logs)


@triton.jit
def _spoil(out: Rows, lse: Rows, batch: tl.tensor, tokens: tl.tensor, T: tl.constexpr) -> None:
    nans = tl.full([triton.next_power_of_2(T.dim_v)], float("nan"), tl.float32)
    first = (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)).to(tl.int64)
    for row in range(first, batch * tokens * T.pack, tl.num_programs(1) * tl.num_programs(2)):
        head, token = tl.program_id(0) * T.pack + row % T.pack, row // T.pack
        _store_row(out, lse, token // tokens, head, token % tokens, nans, float("nan"), T.dim_v)
