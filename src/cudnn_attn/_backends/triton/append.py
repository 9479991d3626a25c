"""The kernel of ``append_kv``. Each program checks the whole call, so a bad one writes nothing."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ... import _faults
from ..length_kernels import (
    NO_FAULT,
    Given,
    Pages,
    Posts,
    all_valid,
    owner_of,
    page_is_bad,
    post,
    post_bad_page,
    read_side,
)
from .tile import Strided

_NEW_TOKENS, _TOO_FEW_KEYS = tl.constexpr(_faults.NEW_TOKENS), tl.constexpr(_faults.TOO_FEW_KEYS)


class Batch(NamedTuple):
    packed: tl.int32
    sequences: tl.int32
    heads: tl.int32
    page_size: tl.int32  # 0 if there are no pages


class Steps(NamedTuple):
    """The innermost strides."""

    k_cache: tl.int64
    v_cache: tl.int64
    k: tl.int64
    v: tl.int64


@triton.jit
def _destination(row: tl.tensor, of_new: Given, of_kv: Given, pages: Pages, batch: Batch) -> Any:
    """For each row of k: its sequence, its slot there, whether it is written, and its page."""
    tokens = of_new.tokens.to(tl.int32)
    sequence, token = row // tokens, row % tokens
    if batch.packed != 0:
        sequence, token = owner_of(of_new, batch.sequences, row).to(tl.int32), row
    start, count = read_side(of_new, batch.packed, batch.sequences, sequence)
    keys = read_side(of_kv, 0, batch.sequences, sequence)[1]
    slot, live = (keys - count + token - start).to(tl.int32), (token - start < count) & (keys > 0)
    entry = slot // tl.maximum(batch.page_size, 1)
    bad, page = page_is_bad(pages, sequence, entry, live & (slot >= 0))
    return sequence, slot, live, page, tl.where(bad, batch.page_size, 0) != 0


@triton.jit
def _copy(
    cache: Strided,
    new: Strided,
    source: tl.tuple,
    target: tl.tuple,
    head: tl.tensor,
    live: tl.tensor,
    steps: tl.tuple,
    DIM: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
) -> None:
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = live[:, None] & (column < DIM)
    of_cache, of_new = column, column
    if not CONTIGUOUS:
        of_cache, of_new = column * steps[0], column * steps[1]
    at = source[0] * new.batch + source[1] * new.token + head * new.head
    values = tl.load(new.address + at[:, None] + of_new, inside)
    at = target[0] * cache.batch + target[1] * cache.token + head * cache.head
    tl.store(cache.address + at[:, None] + of_cache, values, inside)


@triton.jit
def append(
    k_cache: Strided,
    v_cache: Strided,
    k: Strided,
    v: Strided,
    of_new: Given,
    of_kv: Given,
    starts: Given,
    pages: Pages,
    posts: Posts,
    batch: Batch,
    steps: Steps,
    C: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 1024
    given = of_new, of_kv, pages, batch
    valid = all_valid(of_new, of_kv, starts, posts, batch.packed, 0, batch.sequences, _NEW_TOKENS)
    rows = of_new.tokens.to(tl.int32) * tl.where(batch.packed != 0, 1, batch.sequences) * valid
    worst = tl.full([BLOCK], NO_FAULT, tl.int32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        _, slot, live, _, bad_page = _destination(row, *given)
        worst = tl.minimum(worst, tl.where((live & (slot < 0)) | bad_page, row, NO_FAULT))
    bad = tl.min(worst)
    if bad != NO_FAULT:
        if tl.program_id(0) == 0:
            _post_fault(posts.fault, bad, *given)
    else:
        total, stride = rows.to(tl.int64) * batch.heads, tl.num_programs(0) * C.vectors
        for block in range(tl.program_id(0).to(tl.int64) * C.vectors, total, stride):
            vector = tl.minimum(block + tl.arange(0, C.vectors), total - 1)
            _append_vectors(k_cache, v_cache, k, v, vector, *given, steps, C)


@triton.jit
def _append_vectors(
    k_cache: Strided,
    v_cache: Strided,
    k: Strided,
    v: Strided,
    vector: tl.tensor,
    of_new: Given,
    of_kv: Given,
    pages: Pages,
    batch: Batch,
    steps: Steps,
    C: tl.constexpr,
) -> None:
    row, head = (vector // batch.heads).to(tl.int32), vector % batch.heads
    sequence, slot, live, page, _ = _destination(row, of_new, of_kv, pages, batch)
    source, target = (row // of_new.tokens, row % of_new.tokens), (sequence.to(tl.int64), slot)
    if batch.page_size != 0:
        target = page, slot % batch.page_size
    _copy(k_cache, k, source, target, head, live, (steps.k_cache, steps.k), C.dim, C.contiguous)
    _copy(v_cache, v, source, target, head, live, (steps.v_cache, steps.v), C.dim_v, C.contiguous)


@triton.jit
def _post_fault(
    at: tl.tensor, row: tl.tensor, of_new: Given, of_kv: Given, pages: Pages, batch: Batch
) -> None:
    sequence, slot, _, _, _ = _destination(row + tl.arange(0, 1), of_new, of_kv, pages, batch)
    if tl.min(slot) < 0:
        count = read_side(of_new, batch.packed, batch.sequences, sequence)[1]
        keys = read_side(of_kv, 0, batch.sequences, sequence)[1]
        post(at, (_TOO_FEW_KEYS, 0, sequence, count, keys, 0, 0))
    else:
        post_bad_page(at, pages, sequence, slot // batch.page_size)
