"""FlashAttention's way between padded and packed batches. ``Packing`` is this library's own."""

import torch
from torch import Tensor

from .. import Packing


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, but for ``values`` in the rows ``indices``."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of either mask, their flat indices, ``cu_seqlens``, and the longest length.

    The last result counts the tokens of ``attention_mask`` alone.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpadded(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """``unpad_input`` for rows of several sequences, whose lengths are the nonzero entries."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """``(T, ...)`` back to ``(batch, seqlen, ...)``, with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def _unpadded(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != x.shape[:2]:
        raise ValueError(
            f"the mask must have the shape (B, S) = {tuple(x.shape[:2])} of hidden_states, got "
            f"{tuple(kept.shape)}"
        )
    indices = kept.flatten().nonzero()[:, 0]
    longest = int(lengths.max()) if len(lengths) else 0
    cu_seqlens = Packing.from_lengths(lengths).cu_seqlens
    return index_first_axis(x.flatten(0, 1), indices), indices, cu_seqlens, longest
