"""From jagged tensors to their rows and lengths, and back.

Each operator on a jagged tensor takes the host longer than a whole call of ``sdpa``, so they are
used only where autograd or the compiler has to follow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._ops import needs_gradient


def rows_of(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    if torch.compiler.is_compiling():
        return q.values(), k.values(), v.values()
    if needs_gradient(q, k, v):
        return _Rows.apply(q, k, v)
    return q._values.detach(), k._values.detach(), v._values.detach()


def maker_like(x: Any) -> Callable[[Tensor], Tensor]:
    """It turns rows into a jagged tensor, and does not keep those of ``x`` alive."""
    kind, offsets, lengths, ragged = type(x), x.offsets(), x.lengths(), x._ragged_idx
    cache, known = x._metadata_cache, (x._maybe_min_seqlen, x._maybe_max_seqlen)

    def make(rows: Tensor) -> Tensor:
        if rows.requires_grad or torch.compiler.is_compiling():
            return torch.nested.nested_tensor_from_jagged(rows, offsets, lengths, ragged, *known)
        # As PyTorch's own operators do, with no history.
        return kind(rows, offsets, lengths=lengths, _ragged_idx=ragged, _metadata_cache=cache)

    return make


class _Rows(torch.autograd.Function):
    """``values()``, whose own backward takes several operators to learn a tensor's layout."""

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.makers = [maker_like(x) for x in tensors]
        # Views, so that autograd still notices a change in place.
        return tuple(x.values() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(make(x) for make, x in zip(ctx.makers, gradients, strict=True))


def boundaries(q: Any, k: Any) -> tuple[Tensor, Tensor | None]:
    """``cu_seqlens`` and ``cu_seqlens_kv``."""
    if q.lengths() is None and k.lengths() is None:
        same = q.shape[-2] == k.shape[-2] and q._values.shape[-2] == k._values.shape[-2]
        return q.offsets(), None if same else k.offsets()

    # Each gap becomes a sequence whose other side is empty.
    def edges(x: Any) -> tuple[Tensor, Tensor, Tensor]:
        offsets, lengths = x.offsets(), x.lengths()
        ends = offsets[1:] if lengths is None else offsets[:-1] + lengths
        ends = torch.nn.functional.pad(ends, (1, 0))
        return ends[:-1], offsets[:-1], ends[1:]

    (_, start_q, end_q), (before_k, start_k, end_k) = edges(q), edges(k)
    of_q, of_k = (
        torch.nn.functional.pad(torch.stack(each, 1).flatten(), (1, 0))
        for each in ([start_q, start_q, end_q], [before_k, start_k, end_k])
    )
    return of_q, of_k
