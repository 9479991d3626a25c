"""``append_kv``: new keys and values, written into a cache in place."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import _derivatives, _faults, _options, _terms, _traced
from ._appending import NAMES, append, check_shapes
from ._arguments import Batch
from ._lengths import integer_tensor
from ._library import define
from ._memory import check_not_negated
from ._packing import Packing


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seqlens_kv: Tensor | Sequence[int],
    seqlens: Tensor | Sequence[int] | None = None,
    cu_seqlens: Tensor | Sequence[int] | Packing | None = None,
    block_table: Tensor | Sequence[Sequence[int]] | None = None,
    layout: Literal["bhsd", "bshd"] | None = None,
) -> None:
    """Write ``k`` and ``v`` into a cache, as each sequence's last tokens below ``seqlens_kv``.

    Args:
        k_cache, v_cache: 4-D, in ``layout``. With ``block_table``, pools of pages.
        k, v: The new tokens: 4-D like the cache, or ``(T, H, D)`` with ``cu_seqlens``. They are
            cast to the cache's dtype.
        seqlens_kv: Each sequence's length, new tokens included, as ``sdpa`` takes it. A sequence
            with 0 is an idle slot, and writes nothing.
        seqlens, cu_seqlens: The new tokens of each sequence, if padded or packed. Otherwise all.

    Raises:
        ValueError, TypeError: For bad input, and nothing is written. Lengths and pages on the GPU
            are checked there; see ``check_errors``.
    """
    tensors = k_cache, v_cache, k, v
    for name, x in zip(NAMES, tensors, strict=True):
        _terms.check_plain_tensor(name, x)
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"append_kv takes no gradient, and {name} requires one: detach it, or call under "
                "torch.no_grad()"
            )
    _derivatives.refuse_tangents(*tensors)
    if seqlens_kv is None:
        raise TypeError("append_kv needs seqlens_kv, the lengths with the new tokens included")
    if seqlens is not None and cu_seqlens is not None:
        raise ValueError(
            "the new tokens are either padded (seqlens) or packed (cu_seqlens), got both"
        )
    packed = cu_seqlens is not None
    batch = _batch(packed, cu_seqlens if packed else seqlens, seqlens_kv)
    given = _options.checked_layout(layout)
    table = None if block_table is None else integer_tensor("block_table", block_table)
    if _traced.needs_operator(k_cache, k, v, v_cache, None, None):
        check_not_negated("k_cache", k_cache)
        check_not_negated("v_cache", v_cache)
        lengths = [
            _traced.as_tensor(*each, False) for each in zip(batch.names, batch[1:3], strict=True)
        ]
        torch.ops.cudnn_attn.append_kv(*tensors, *lengths, table, packed, given)
    else:
        _derivatives.refuse_transforms()
        _faults.raise_posted(k_cache)
        append(tensors, batch, table, given)
        # A kernel writes behind PyTorch's back, and autograd may have saved the old values.
        torch.autograd.graph.increment_version(tensors[:2])


def _batch(packed: bool, of_new: object, of_kv: object) -> Batch:
    return Batch("packed" if packed else "padded", of_new, of_kv, cached=True)


def _operator(*arguments: Any) -> None:
    *tensors, of_new, of_kv, table, packed, layout = arguments
    append(tensors, _batch(packed, of_new, of_kv), table, layout)


def _fake_operator(*arguments: Any) -> None:
    *tensors, _, _, table, packed, layout = arguments
    check_shapes([x.shape for x in tensors], packed, table is not None, layout)


define(
    "append_kv",
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? lengths_new, "
    "Tensor lengths_kv, Tensor? table, bool packed, str? layout) -> ()",
    _operator,
    _fake_operator,
)
