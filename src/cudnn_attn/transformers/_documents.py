"""Rows that hold several documents, as a packed batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Packing


class Documents(NamedTuple):
    """The way from ``(B, H, S, D)`` to ``(T, H, D)`` and back."""

    cu_seqlens: Packing | Tensor
    order: Tensor | None = None  # the rows of the pack, if padding has to move to its end
    slots: Tensor | None = None  # the inverse

    def pack(self, x: Tensor) -> Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows if self.order is None else rows.index_select(0, self.order)

    def unpack(self, rows: Tensor, batch: int) -> Tensor:
        """As ``(B, S, H, D)``."""
        if self.slots is not None:
            rows = rows.index_select(0, self.slots)
        return rows.unflatten(0, (batch, -1))


def packed(starts: Tensor, keep: Tensor | None, device: torch.device, known: bool) -> Documents:
    """Unless the values are ``known``, there is room for a document at each token."""
    starts = starts.flatten()
    index = torch.arange(len(starts), device=starts.device)
    slots, total = index, index[-1] + 1
    moves: list[Any] = []
    if keep is not None:
        live = keep.flatten()
        before, total = live.cumsum(0), live.sum()
        slots = torch.where(live, before - 1, total + index - before)
        moves = [x.to(device) for x in (index.scatter(0, slots, index), slots)]
    if known:
        lengths = torch.cat([slots[starts], total[None]]).diff()
        return Documents(Packing.from_lengths(lengths, device), *moves)
    # A token that starts nothing writes the total into the last entry.
    entries = torch.where(starts, starts.cumsum(0) - 1, len(starts))
    cu_seqlens = total.expand(len(starts) + 1).scatter(0, entries, slots.where(starts, total))
    return Documents(cu_seqlens, *moves)
