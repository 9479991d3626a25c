"""Attention over sequences whose tokens are spread over the ranks of a process group."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .. import _dropout, _options, explain
from .._agreement import check_tensors
from .._memory import head_and_token_axes
from . import _by_heads, _by_keys, _length_check
from ._ranks import Ranks

__all__ = ["sdpa"]


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None = None, **options: Any
) -> Any:
    """``cudnn_attn.sdpa``, where the ranks hold equal runs of the tokens, in their order.

    Every rank of ``group`` calls it with the same shapes and options, and runs its backward.
    Lengths describe the whole batch. The results are those of this rank's queries, and the
    gradients of ``sinks`` add up over the ranks.

    Raises:
        ValueError, TypeError: For bad input, before any collective.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before distributed.sdpa")
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group")
    check_tensors(q, k, v)
    options = {name: x for name, x in options.items() if x is not None}
    cached = {"cu_seqlens", "seqlens_kv"} <= set(options)
    if cached or {"attn_mask", "kv_start", "block_table"} & set(options):
        raise ValueError(
            "distributed.sdpa takes a packed, dense or padded batch, and no attn_mask, kv_start "
            f"or KV cache, got {', '.join(options)}"
        )
    axes = head_and_token_axes(q.ndim, _options.checked_layout(options.get("layout")))
    ranks = Ranks(group, dist.get_rank(group), dist.get_world_size(group), *axes)
    if not torch.compiler.is_compiling():
        _check_as_one_batch(q, k, v, ranks, options)
        if q.is_cpu:  # on a GPU, this would wait
            ranks.check_agreement(q, k, v)
    is_mismatch = _length_check.find_mismatch(options, ranks, q.device)
    way = _by_keys if q.shape[ranks.head] % ranks.count else _by_heads
    turn = (ranks.own, ranks.count) if options.get("dropout_p") else (0, 1)
    with _dropout.drawing_as(*turn, q.device):
        result = way.attend(q, k, v, ranks, options)
    return result if is_mismatch is None else _length_check.fill_nan_if(is_mismatch, result)


def _check_as_one_batch(
    q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, options: dict[str, Any]
) -> None:
    """A later error might come on some ranks only, and leave the others waiting."""

    def whole(x: Tensor) -> Tensor:
        shape = [n * ranks.count if axis == ranks.token else n for axis, n in enumerate(x.shape)]
        return x.new_empty(()).expand(shape).requires_grad_(x.requires_grad)

    try:
        explain(whole(q), whole(k), whole(v), **options)
    except ValueError as error:
        raise ValueError(f"{error} (in the whole batch of {ranks.count} ranks)") from None
