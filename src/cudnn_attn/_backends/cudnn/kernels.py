"""The two Triton kernels around a cuDNN launch. One binary of each serves every call."""

import triton
import triton.language as tl

from ..length_kernels import Given, Posts, all_valid, band_interval, owner_of, read_side


@triton.jit
def describe_sequences(
    of_q: Given,
    of_kv: Given,
    starts: Given,
    counts: tl.tensor,
    offsets: tl.tensor,
    posts: Posts,
    pitch: tl.int64,
    packed: tl.int32,
    sequences: tl.int64,
    fold: tl.int32,
    q_step: tl.int64,
    q_head: tl.int64,
    out_step: tl.int64,
    out_head: tl.int64,
    lse_step: tl.int64,
    lse_head: tl.int64,
    k_step: tl.int64,
    k_head: tl.int64,
    v_step: tl.int64,
    v_head: tl.int64,
    dk_step: tl.int64,
    dk_head: tl.int64,
    dv_step: tl.int64,
    dv_head: tl.int64,
    sharing_kv: tl.int32,
) -> None:
    """Write the table. One bad length empties every sequence, so cuDNN stays in bounds.

    An offset is ``step`` times the sequence's first token if packed, else times its index, plus
    ``head`` times its place in the fold.
    """
    BLOCK: tl.constexpr = 256
    valid = all_valid(of_q, of_kv, starts, posts, packed, packed, sequences)
    tl.store(counts + 2 * pitch, valid)

    for first in range(tl.program_id(0) * BLOCK, pitch, tl.num_programs(0) * BLOCK):
        column = first + tl.arange(0, BLOCK)
        inside, owner = column < pitch, column // fold
        at_q, len_q = read_side(of_q, packed, sequences, owner)
        at_kv, len_kv = read_side(of_kv, packed, sequences, owner)
        tl.store(counts + column, len_q * valid, inside)
        tl.store(counts + pitch + column, len_kv * valid, inside)
        at_q = tl.where(packed != 0, at_q, tl.minimum(owner, sequences)) * valid
        at_kv = tl.where(packed != 0, at_kv, tl.minimum(owner, sequences)) * valid
        head = tl.where(owner < sequences, column % fold, 0) * valid
        row = offsets + column
        tl.store(row, at_q, inside)
        tl.store(row + pitch, at_q * q_step + head * q_head, inside)
        tl.store(row + 2 * pitch, at_q * out_step + head * out_head, inside)
        tl.store(row + 3 * pitch, at_q * lse_step + head * lse_head, inside)
        tl.store(row + 4 * pitch, at_kv, inside)
        tl.store(row + 5 * pitch, at_kv * k_step + head // sharing_kv * k_head, inside)
        tl.store(row + 6 * pitch, at_kv * v_step + head // sharing_kv * v_head, inside)
        tl.store(row + 7 * pitch, at_kv * dk_step + head * dk_head, inside)
        tl.store(row + 8 * pitch, at_kv * dv_step + head * dv_head, inside)


@triton.jit
def _fill(
    tensor: tl.tensor,
    token_major: tl.int32,
    halves: tl.int32,
    word: tl.tensor,
    by_head: tl.tensor,
    takes_own: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    dead: tl.tensor,
    heads: tl.int64,
    rows: tl.int64,
) -> None:
    """Repeat a 32-bit word through each dead vector, which is ``halves`` 16-bit units long.

    It is ``word``, or in the rows that ``takes_own``, the head's word of ``by_head``.
    """
    column = tl.arange(0, 64)
    for head in range(heads):
        words = tl.where(takes_own, tl.load(by_head + head, by_head.to(tl.int64) != 0, 0), word)
        value = (words[:, None] >> (column % 2 * 16)[None, :]).to(tl.int16)
        within = tl.where(token_major != 0, row * heads + head, head * rows + row)
        vectors = tensor + (batch * heads * rows + within)[:, None] * halves + column[None, :]
        for first in range(0, halves, 64):
            tl.store(vectors + first, value, dead[:, None] & (column < halves - first)[None, :])


@triton.jit
def fill_dead_rows(
    own_lengths: tl.tensor,
    other_lengths: tl.tensor,
    valid: tl.tensor,
    starts: Given,
    a: tl.tensor,
    b: tl.tensor,
    b_halves: tl.int32,
    b_token_major: tl.int32,
    b_word: tl.int32,
    sinks: tl.tensor,
    a_halves: tl.int32,
    a_token_major: tl.int32,
    packed: tl.int32,
    sequences: tl.int64,
    fold: tl.int32,
    heads: tl.int64,
    rows: tl.int64,
    behind: tl.int64,
    ahead: tl.int64,
    bottom_right: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Write 0 to ``a`` and ``b_word`` to ``b`` in rows whose band misses the other side.

    Those within a sequence get their head's sink in ``b``, unless ``sinks`` is 0.
    """
    blocks = tl.cdiv(rows, ROWS)
    batch = tl.program_id(0).to(tl.int64) // blocks
    row = tl.program_id(0).to(tl.int64) % blocks * ROWS + tl.arange(0, ROWS)
    owner = batch * fold + tl.zeros([ROWS], tl.int64)
    index = row
    if packed != 0:
        owner = owner_of(starts, sequences, row)
        index = row - read_side(starts, packed, sequences, owner)[0]

    own, other = tl.load(own_lengths + owner), tl.load(other_lengths + owner)
    position = index + (other - own) * bottom_right
    first, end = band_interval(position, other, behind, ahead)
    dead = (row < rows) & ((index >= own) | (first == end))
    if tl.max(dead.to(tl.int32)) > 0:
        spoilt = tl.load(valid) - 1  # all bits set, which is NaN in every float type, or none
        sunk = (index < own) & (sinks.to(tl.int64) != 0)  # bad lengths leave no row in a sequence
        place = batch, row, dead, heads, rows
        _fill(a, a_token_major, a_halves, spoilt, sinks, row < 0, *place)
        _fill(b, b_token_major, b_halves, spoilt | b_word, sinks, sunk, *place)
