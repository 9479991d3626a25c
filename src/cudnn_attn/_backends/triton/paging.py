"""Reading a step of keys through a block table.

If the page size is a power of two, steps start on a page or on a multiple of the step. Most of the
arithmetic then leaves the loop.
"""

from typing import Any

import triton
import triton.language as tl

from ..length_kernels import Pages
from .tile import Rows, Tile, moved


@triton.jit
def on_a_page(tile: Tile, T: tl.constexpr) -> Any:
    if T.page != 0 and T.page & (T.page - 1) == 0:
        UNIT: tl.constexpr = min(T.page, T.step)
        tile = moved(tile, tile.batch, tile.start // UNIT * UNIT, tile.stop)
    return tile


@triton.jit
def _entries_and_slots(start: tl.tensor, T: tl.constexpr) -> Any:
    offset, start = tl.arange(0, T.step), tl.cast(start, tl.uint32)
    if T.page & (T.page - 1) != 0:
        key = start + offset.to(tl.uint32)
        return (key // T.page).to(tl.int32), (key % T.page).to(tl.int32)
    elif T.page >= T.step:
        return (start // T.page).to(tl.int32) + offset * 0, (start % T.page).to(tl.int32) + offset
    else:
        return (start // T.page).to(tl.int32) + offset // T.page, offset % T.page


@triton.jit
def find_pages(
    pages: Pages, sequence: tl.tensor, start: tl.tensor, stop: tl.tensor, T: tl.constexpr
) -> Any:
    """The low word of each key's entry. The whole of it is checked elsewhere."""
    words, entry = pages.width // 4, _entries_and_slots(start, T)[0]
    at = pages.address.to(tl.pointer_type(tl.int32)) + sequence * pages.sequence * words
    return tl.load(at + entry * (pages.entry * words), entry < tl.cdiv(stop, T.page), 0)


@triton.jit
def load_paged(
    x: Rows,
    head: tl.tensor,
    page: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    DIM: tl.constexpr,
    T: tl.constexpr,
) -> Any:
    column = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    slot = _entries_and_slots(start, T)[1].to(tl.int64)
    in_page = x.address + (head.to(tl.int64) * x.head + slot * x.token)[:, None] + column
    at = in_page + (page.to(tl.uint32).to(tl.int64) * x.batch)[:, None]
    return tl.load(at, inside[:, None] & (column < DIM), 0.0)
