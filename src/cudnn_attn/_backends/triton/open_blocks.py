"""The kernel that finds which blocks of a mask keep anything, so that tiles can skip the rest."""

import triton
import triton.language as tl

from .scores import BLOCK, Scoring, is_hidden, load_mask


@triton.jit
def open_blocks(
    scoring: Scoring, queries: tl.int32, keys: tl.int32, rows: tl.int32, T: tl.constexpr
) -> None:
    columns = tl.cdiv(keys, BLOCK) + 1
    index = tl.program_id(0)
    token = index // columns % rows * BLOCK + tl.arange(0, BLOCK)[:, None]
    start, offset = index % columns * BLOCK, tl.arange(0, BLOCK)[None, :]
    mask = load_mask(scoring, index // columns // rows, 0, token, token < queries, start, offset)
    inside = (token < queries) & (offset < keys - start)
    is_open = tl.max((inside & ~is_hidden(mask, T)).to(tl.int32))
    tl.store(scoring.open_blocks + index, is_open.to(tl.int8))
