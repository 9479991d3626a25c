"""What the kernels share: where a tile lies, what it sees, and how it is read and written.

Each row (a query, or in dK/dV a key) sees one interval of the other side's rows. A tile is a run of
rows, whatever sequences they belong to, and walks the union of their intervals, so short sequences
fill tiles together. Query heads that share a KV head are packed into one tile too.

Neither end of the intervals ever decreases from row to row, so a tile's first and last rows bound
them all. On short sequences the set-up costs as much as the loop: a tile's corner is found in 64
bits, once, and everything within it in 32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..length_kernels import band_interval

DONE = tl.constexpr(2**31 - 1)
ON_A_GPU = tl.constexpr(not triton.knobs.runtime.interpret)
_ROUND_TO_TF32 = tl.constexpr("cvt.rna.tf32.f32 $0, $1;")
_AWAIT_STORES = tl.constexpr("cp.async.bulk.wait_group 0; fence.proxy.async; mov.u32 $0, 0;")


class Rows(NamedTuple):
    """A tensor and its strides. An optional one is absent if its address is 0."""

    address: tl.tensor
    batch: tl.int64
    head: tl.int32
    token: tl.int32
    map: Any  # None, or a tensor map for the first pass: see maps.py


class Strided(NamedTuple):
    """As ``Rows``, for kernels that read no tiles and take any strides."""

    address: tl.tensor
    batch: tl.int64
    head: tl.int64
    token: tl.int64


class Side(NamedTuple):
    """The queries or the keys. Without a table, row ``i`` faces the other's ``i + shift``."""

    table: tl.tensor
    batch: tl.int32
    heads: tl.int32
    tokens: tl.int32
    shift: tl.int32
    behind: tl.int32
    ahead: tl.int32


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor  # of the first row
    token: tl.tensor
    first: tl.tensor  # each row's interval
    end: tl.tensor
    chosen: tl.tensor  # the rows that this pass writes
    start: tl.tensor  # the union of their intervals; bad lengths give a stop of -1
    stop: tl.tensor
    clear_start: tl.tensor  # the intersection
    clear_stop: tl.tensor
    resume: tl.tensor  # the row where the next pass of a redo begins
    salt: tl.tensor  # see find_tile
    floor: tl.tensor  # the start, before it is rounded down for a mask or for pages


@triton.jit
def isolating(
    COMPUTE: tl.constexpr, arguments: tl.tuple, own: Side, TOKENS: tl.constexpr, T: tl.constexpr
) -> None:
    """Run a tile. A weight of 0 times a NaN is NaN, so redo a spoilt one a sequence at a time."""
    index = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    if index < own.batch * tl.cdiv(own.tokens, TOKENS):
        resume = COMPUTE(arguments, index, None, T, T.step, T.stages)
        while resume != DONE:
            # Or the first pass's stores could land after the redo's.
            if len(T.mapped) > 0 and ON_A_GPU:
                tl.inline_asm_elementwise(_AWAIT_STORES, "=r", [], tl.int32, False, 1)
            tl.debug_barrier()
            resume = COMPUTE(arguments, index, resume, T, 16, 1)


@triton.jit
def _pair(own: Side, batch: tl.tensor, token: tl.tensor) -> Any:
    pair = tl.load(own.table + batch.to(tl.int64) * own.tokens + token)
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def place_of(own: Side, tile: Tile, PACK: tl.constexpr) -> Any:
    """The other side's row that each row faces, and its sequence, which is -1 in padding."""
    batch, token = tile.batch, rows_of(tile, PACK)[1]
    position, sequence = token + own.shift, batch + token * 0
    if is_present(own.table):
        position, sequence = _pair(own, own.batch + batch, tl.minimum(token, own.tokens - 1))
    return position, sequence


@triton.jit
def _intervals(
    own: Side, other: Side, batch: tl.tensor, token: tl.tensor, SPARING: tl.constexpr
) -> Any:
    """After an early return Triton keeps one copy of them, which saves registers and costs time."""
    token = tl.minimum(token, own.tokens - 1)
    if SPARING:  # noqa: SIM102 - the return must not exist otherwise, or loops cannot inline this
        if is_present(own.table):
            return _pair(own, batch, token)
    if not SPARING and is_present(own.table):
        first, end = _pair(own, batch, token)
    else:
        first, end = band_interval(token + own.shift, other.tokens, own.behind, own.ahead)
    return first, end


@triton.jit
def find_tile(
    own: Side,
    other: Side,
    index: tl.tensor,
    resume: tl.tensor,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,
    LAST_FIRST: tl.constexpr,
    SPARING: tl.constexpr = False,
) -> Any:
    TOKENS: tl.constexpr = ROWS // PACK
    # Always 0. It stops the compiler from holding registers through the first pass for a redo.
    salt = 0 if resume is None else resume >> 31
    index += salt
    blocks, batch = tl.cdiv(own.tokens, TOKENS), index * 0
    if own.batch > 1:
        batch = index // blocks
    block = index - batch * blocks
    if LAST_FIRST:  # under a causal mask, the longest tiles should not be the last to start
        block = blocks - 1 - block
    head = tl.program_id(0) * PACK + salt
    return tile_at(own, other, batch, head, block * TOKENS, resume, salt, PACK, ROWS, SPARING)


@triton.jit
def tile_at(
    own: Side,
    other: Side,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    resume: tl.tensor,
    salt: tl.tensor,
    PACK: tl.constexpr,
    ROWS: tl.constexpr,
    SPARING: tl.constexpr = False,
) -> Any:
    TOKENS: tl.constexpr = ROWS // PACK
    row = tl.arange(0, ROWS) + salt
    first, end = _intervals(own, other, batch, token + row // PACK, SPARING)
    start, clear_stop = _intervals(own, other, batch, token, SPARING)
    clear_start, stop = _intervals(own, other, batch, token + TOKENS - 1, SPARING)
    chosen, later = within(row, own.tokens - token, PACK), 0
    if resume is not None:
        # Rows whose intervals overlap belong to one sequence. Those with none join any pass.
        pending = chosen & (first < end) & (row >= resume)
        taken = pending & (first < tl.min(tl.where(pending, end, DONE)))
        start, stop = tl.min(tl.where(taken, first, DONE)), tl.max(tl.where(taken, end, 0))
        later = tl.min(tl.where(pending & ~taken, row, DONE))
        start = tl.minimum(start, stop)
        chosen &= taken | (first >= end)
    bounds = start, stop, clear_start, clear_stop
    return Tile(batch, head, token, first, end, chosen, *bounds, later, salt, start)


@triton.jit
def within(row: tl.tensor, tokens: tl.tensor, PACK: tl.constexpr) -> Any:
    """The rows of the first ``tokens`` tokens. Any after the last whole pack are idle."""
    if row.shape[0] % PACK != 0:
        tokens = tl.minimum(tokens, row.shape[0] // PACK)
    return row // PACK < tokens


@triton.jit
def rows_of(tile: Tile, PACK: tl.constexpr) -> Any:
    """Each row's head and token."""
    row = tl.arange(0, tile.end.shape[0]) + tile.salt
    return tile.head + row % PACK, tile.token + row // PACK


@triton.jit
def moved(tile: Tile, batch: tl.tensor, start: tl.tensor, stop: tl.tensor) -> Any:
    # fmt: off
    return Tile(
        batch, tile.head, tile.token, tile.first, tile.end, tile.chosen, start, stop,
        tile.clear_start, tile.clear_stop, tile.resume, tile.salt, tile.floor,
    )
    # fmt: on


@triton.jit
def next_pass(tile: Tile, resume: tl.tensor, sums: tl.tensor, walked: Rows) -> Any:
    """Where to resume. ``sums`` is not finite wherever a stray NaN has reached the results."""
    if resume is None:
        found = tl.full([], DONE, tl.int32)
        # A tile in one sequence reads nothing else, unless it walks whole blocks.
        strays = tile.stop >= 0
        if walked.map is None:
            strays &= tile.clear_start >= tile.clear_stop
        if strays:
            found = tl.where(tl.sum(tl.sum(sums, 1)) * 0 == 0, DONE, 0)
        return found
    else:
        return tile.resume


@triton.jit
def keys_inside(tile: Tile, start: tl.tensor, STEP: tl.constexpr, T: tl.constexpr) -> Any:
    """Which of a step's keys may be read."""
    inside = tl.arange(0, STEP) < tile.stop - start
    if T.mask is not None or T.page != 0:
        inside &= tl.arange(0, STEP) >= tile.floor - start
    return inside


@triton.jit
def loop_stop(tile: Tile) -> Any:
    """A loop that may not run at all makes ptxas serialise its matrix products."""
    stop = tl.maximum(tile.stop, tile.start + 1)
    tl.assume(stop > tile.start)
    return stop


@triton.jit
def is_present(address: tl.tensor) -> Any:
    return address.to(tl.int64) != 0


@triton.jit
def corner(x: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> Any:
    within_row = tl.cast(head, tl.int64) * x.head + tl.cast(token, tl.int64) * x.token
    return x.address + (batch * x.batch + within_row)


@triton.jit
def first_keys(k: Rows, v: Rows, tile: Tile, of_q: Side, of_kv: Side, T: tl.constexpr) -> Any:
    """The KV head of a tile of queries, and where its keys and values start."""
    head = tile.head // (T.pack if T.one_pack else of_q.heads // of_kv.heads)
    return head, corner(k, tile.batch, head, tile.start), corner(v, tile.batch, head, tile.start)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, T: tl.constexpr) -> Any:
    if T.precision == "tf32" and ON_A_GPU:  # the tensor cores would truncate
        a = tl.inline_asm_elementwise(_ROUND_TO_TF32, "=r,r", [a], tl.float32, True, 1)
        b = tl.inline_asm_elementwise(_ROUND_TO_TF32, "=r,r", [b], tl.float32, True, 1)
    return tl.dot(a, b, sums, input_precision=T.precision if ON_A_GPU else None)


@triton.jit
def row_offsets(x: Rows, tile: Tile, ROWS: tl.constexpr, PACK: tl.constexpr) -> Any:
    row = tl.arange(0, ROWS) + tile.salt
    return row // PACK * x.token + row % PACK * x.head


@triton.jit
def own_scalars(x: Rows, tile: Tile, PACK: tl.constexpr) -> Any:
    """The addresses of one value for each of the tile's rows."""
    return corner(x, tile.batch, tile.head, tile.token) + row_offsets(
        x, tile, tile.end.shape[0], PACK
    )


@triton.jit
def _block(
    x: Rows, tile: Tile, at: tl.tensor, chosen: tl.tensor, PACK: tl.constexpr, DIM: tl.constexpr
) -> Any:
    """The addresses of a block whose corner is ``at``, and which of them exist."""
    column = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    addresses = at + (row_offsets(x, tile, chosen.shape[0], PACK)[:, None] + column)
    if column.shape[1] == DIM:
        return addresses, chosen[:, None]
    else:
        return addresses, chosen[:, None] & (column < DIM)


@triton.jit
def _mapped_corner(x: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> Any:
    if x.map.block_shape[1] == 1:
        return batch, head, token, 0
    else:
        return batch, token, head, 0


@triton.jit
def load(
    x: Rows,
    tile: Tile,
    resume: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    at: tl.tensor,
    chosen: tl.tensor,
    PACK: tl.constexpr,
    DIM: tl.constexpr,
) -> Any:
    """The block at ``head`` and ``token``, which is at the address ``at``.

    Rows that are not ``chosen`` are 0, or if it is mapped, whatever the tensor holds.
    """
    if x.map is not None and resume is None:
        block = x.map.load(_mapped_corner(x, tile.batch, head, token))
        return block.reshape(chosen.shape[0], block.shape[3])
    else:
        addresses, inside = _block(x, tile, at, chosen, PACK, DIM)
        return tl.load(addresses, inside, 0.0)


@triton.jit
def load_own(x: Rows, tile: Tile, resume: tl.tensor, PACK: tl.constexpr, DIM: tl.constexpr) -> Any:
    at = corner(x, tile.batch, tile.head, tile.token)
    return load(x, tile, resume, tile.head, tile.token, at, tile.chosen, PACK, DIM)


@triton.jit
def store_own(
    x: Rows,
    tile: Tile,
    resume: tl.tensor,
    values: tl.tensor,
    PACK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    if resume is not None:
        values = tl.where((tile.first < tile.end)[:, None], values, 0.0)
    values = values.to(x.address.dtype.element_ty)
    if x.map is not None and resume is None:
        at = _mapped_corner(x, tile.batch, tile.head, tile.token)
        x.map.store(at, values.reshape(x.map.block_shape))
    else:
        at = corner(x, tile.batch, tile.head, tile.token)
        addresses, inside = _block(x, tile, at, tile.chosen, PACK, DIM)
        tl.store(addresses, values, inside)


@triton.jit
def zero_if_valid(tile: Tile) -> Any:
    return tl.where(tile.stop < 0, float("nan"), 0.0)


@triton.jit
def zeros(ROWS: tl.constexpr, DIM: tl.constexpr) -> Any:
    return tl.zeros([ROWS, max(triton.next_power_of_2(DIM), 16)], tl.float32)


@triton.jit
def hide(scores: tl.tensor, tile: Tile, start: tl.tensor, PACK: tl.constexpr) -> Any:
    """Put -inf outside each row's interval, in columns that begin at the token ``start``."""
    stop = start + scores.shape[1] // PACK
    if (start < tile.clear_start) | (stop > tile.clear_stop):
        column = (tl.arange(0, scores.shape[1]) // PACK)[None, :]
        seen = (column >= (tile.first - start)[:, None]) & (column < (tile.end - start)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
    return scores
