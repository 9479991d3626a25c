"""The Triton kernels that read lengths on the GPU. One binary of each serves every call."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import _faults, _sightings

SKEW = tl.constexpr(_sightings.SKEW)
NO_FAULT = tl.constexpr(2**31 - 1)
BAD_START, BAD_PAGE = tl.constexpr(_faults.BAD_START), tl.constexpr(_faults.BAD_PAGE)


class Given(NamedTuple):
    """One side's lengths. With a ``width`` of 0 there are none, and every row is live."""

    address: tl.tensor
    width: tl.int32
    tokens: tl.int64
    longest: tl.int64


class Pages(NamedTuple):
    """A block table, whose entries are ``width`` bytes wide, and the pool's number of pages."""

    address: tl.tensor
    width: tl.int32
    sequence: tl.int64  # strides
    entry: tl.int64
    pool: tl.int32


class Posts(NamedTuple):
    """Host memory for a ``_faults.Fault``, and for a ``_sightings.Sighting`` unless it is 0."""

    fault: tl.tensor
    sighting: tl.tensor


@triton.jit
def _load(given: Given, index: tl.tensor, mask: tl.tensor) -> Any:
    """Of a ``Given`` or of ``Pages``. With no branch, so that several loads can wait together."""
    narrow = given.address.to(tl.pointer_type(tl.int32)) + index
    wide = given.address.to(tl.pointer_type(tl.int64)) + index
    width = tl.where(mask, given.width, 0)
    return tl.load(narrow, width == 4, 0) + tl.load(wide, width == 8, 0)


@triton.jit
def read_side(given: Given, packed: tl.int32, sequences: tl.int64, index: tl.tensor) -> Any:
    """Where the sequences at ``index`` start, and their lengths. Past the last, they are empty."""
    start = _load(given, tl.minimum(index, sequences), index * 0 + packed != 0)
    real = index < sequences
    length = tl.where(given.width == 0, given.tokens, _load(given, index + packed, real) - start)
    return start, tl.where(real, length, 0)


@triton.jit
def read_starts(starts: Given, sequences: tl.int64, index: tl.tensor) -> Any:
    return _load(starts, index, index < sequences)


@triton.jit
def page_is_bad(pages: Pages, sequence: tl.tensor, entry: tl.tensor, used: tl.tensor) -> Any:
    """And the page."""
    page = _load(pages, sequence * pages.sequence + entry * pages.entry, used)
    return used & ((page < 0) | (page >= pages.pool)), page


@triton.jit
def _is_bad(given: Given, index: tl.tensor, start: tl.tensor, length: tl.tensor) -> Any:
    bad = (length < 0) | (length > given.longest) | (start < 0) | (start > given.tokens - length)
    return bad | ((index == 0) & (start != 0))


@triton.jit
def post(at: tl.tensor, words: tl.tuple) -> None:
    for i in tl.static_range(len(words)):
        tl.store(at + i + tl.arange(0, 1), words[i])


@triton.jit
def _post_fault(
    at: tl.tensor,
    side: tl.constexpr,
    given: Given,
    packed: tl.int32,
    sequences: tl.int64,
    index: tl.tensor,
) -> None:
    start, length = read_side(given, packed, sequences, index + tl.arange(0, 1))
    post(at, (side, packed, index, start, start + length, given.tokens, given.longest))


@triton.jit
def post_bad_page(at: tl.tensor, pages: Pages, sequence: tl.tensor, entry: tl.tensor) -> None:
    page = page_is_bad(pages, sequence, entry, entry >= 0)[1]
    post(at, (BAD_PAGE, 0, sequence, entry, page, pages.pool, 0))


@triton.jit
def faults_of(
    of_q: Given,
    of_kv: Given,
    starts: Given,
    packed: tl.int32,
    packed_kv: tl.int32,
    sequences: tl.int64,
    index: tl.tensor,
) -> Any:
    """``NO_FAULT``, or three times the sequence, plus 1 for the keys or 2 for their start."""
    floor = read_starts(starts, sequences, index)
    found = tl.where((floor < 0) | (floor > starts.tokens), 3 * index + 2, NO_FAULT)
    start, length = read_side(of_kv, packed_kv, sequences, index)
    found = tl.where(_is_bad(of_kv, index, start, length), 3 * index + 1, found)
    start, length = read_side(of_q, packed, sequences, index)
    return tl.where(_is_bad(of_q, index, start, length), 3 * index, found).to(tl.int32)


@triton.jit
def all_valid(
    of_q: Given,
    of_kv: Given,
    starts: Given,
    posts: Posts,
    packed: tl.int32,
    packed_kv: tl.int32,
    sequences: tl.int64,
    SIDE: tl.constexpr = 1,
) -> Any:
    """1 if every length is good, else 0. The first program tells the host what it found."""
    BLOCK: tl.constexpr = 1024
    faults = tl.full([BLOCK], NO_FAULT, tl.int32)
    squares, longest = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, sequences, BLOCK):
        index = first + tl.arange(0, BLOCK)
        found = faults_of(of_q, of_kv, starts, packed, packed_kv, sequences, index)
        faults, keys = (
            tl.minimum(faults, found),
            read_side(of_kv, packed_kv, sequences, index)[1].to(tl.int32),
        )
        squares, longest = squares + keys.to(tl.float32) * keys, tl.maximum(longest, keys)
    fault = tl.min(faults)
    if tl.program_id(0) == 0:
        if fault != NO_FAULT:
            if fault % 3 == 0:
                _post_fault(posts.fault, SIDE, of_q, packed, sequences, fault // 3)
            elif fault % 3 == 1:
                _post_fault(posts.fault, SIDE + 1, of_kv, packed_kv, sequences, fault // 3)
            else:
                floor = read_starts(starts, sequences, fault // 3)
                post(posts.fault, (BAD_START, 0, fault // 3, 0, floor, starts.tokens, 0))
        elif posts.sighting.to(tl.int64) != 0:
            typical = (tl.sum(squares) / of_kv.tokens).to(tl.int64)
            skewed = typical * sequences > SKEW * of_kv.tokens
            post(posts.sighting, (typical * skewed, tl.max(longest), of_kv.tokens, sequences))
    return (fault == NO_FAULT).to(tl.int32)


@triton.jit
def owner_of(given: Given, sequences: tl.int64, row: tl.tensor) -> Any:
    """The last packed sequence that starts at or before each row."""
    owner, remaining = tl.zeros(row.shape, tl.int64), sequences
    while remaining > 1:
        half = remaining // 2
        owner += tl.where(_load(given, owner + half, row >= 0) <= row, half, 0)
        remaining -= half
    return owner


@triton.jit
def band_interval(position: tl.tensor, length: tl.tensor, behind: tl.int32, ahead: tl.int32) -> Any:
    """What a row at ``position`` sees of ``length`` rows on the other side. It may be empty."""
    first, end = position - behind, position + ahead + 1
    return tl.minimum(tl.maximum(first, 0), length), tl.minimum(tl.maximum(end, 0), length)


@triton.jit
def _write_intervals(
    table: tl.tensor,
    own: Given,
    other: Given,
    starts: Given,
    valid: tl.tensor,
    packed: tl.int32,
    sequences: tl.int64,
    behind: tl.int32,
    ahead: tl.int32,
    bottom_right: tl.int32,
    with_places: tl.int32,
    ROWS: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    rows = own.tokens * tl.where(packed != 0, 1, sequences)
    for block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = block * ROWS + tl.arange(0, ROWS).to(tl.int64)
        if packed != 0:
            owner, token = owner_of(own, sequences, row), row
        else:
            owner, token = row // own.tokens, row % own.tokens
        start, length = read_side(own, packed, sequences, owner)
        zero, other_length = read_side(other, packed, sequences, owner)
        position = token - start + (other_length - length) * bottom_right
        first, end = band_interval(position, other_length, behind, ahead)
        floor = read_starts(starts, sequences, owner)
        if OF_KEYS:
            first, end = tl.where(token < floor, 0, first), tl.where(token < floor, 0, end)
        else:
            floor = tl.minimum(floor, other_length)
            first, end = tl.maximum(first, floor), tl.maximum(end, floor)
        padding = token - start >= length
        first, end = tl.where(padding, other_length, first), tl.where(padding, other_length, end)
        pair = tl.where(valid != 0, (zero + end) << 32 | (zero + first), -1)
        tl.store(table + row, pair, row < rows)
        if with_places != 0:
            pair = (
                tl.where(padding | (valid == 0), -1, owner) << 32 | (zero + position) & 0xFFFFFFFF
            )
            tl.store(table + rows + row, pair, row < rows)


@triton.jit
def find_intervals(
    of_q: Given,
    of_kv: Given,
    starts: Given,
    table_q: tl.tensor,
    table_kv: tl.tensor,
    posts: Posts,
    with_keys: tl.int32,
    packed: tl.int32,
    sequences: tl.int64,
    left: tl.int32,
    right: tl.int32,
    bottom_right: tl.int32,
    with_places: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Write the interval that each query sees, and perhaps the one that sees each key.

    ``with_places`` adds a second table to each: the row that it faces, and its sequence or -1.
    """
    valid = all_valid(of_q, of_kv, starts, posts, packed, packed, sequences)
    batch, rest = (starts, valid, packed, sequences), (bottom_right, with_places)
    _write_intervals(table_q, of_q, of_kv, *batch, left, right, *rest, ROWS, False)
    if with_keys != 0:  # from a key, the band runs the other way
        _write_intervals(table_kv, of_kv, of_q, *batch, right, left, *rest, ROWS, True)
