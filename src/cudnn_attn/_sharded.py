"""``sdpa`` on DTensors that are sharded by batch or by head: each rank attends to its own part."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _dropout, _options, _terms
from ._agreement import check_tensors
from ._derivatives import refuse_create_graph
from ._lengths import integer_tensor
from ._memory import head_and_token_axes, with_heads_for

_BY_SEQUENCE = ("seqlens", "seqlens_kv", "kv_start")


def holds_dtensor(*tensors: Any) -> bool:
    """Without importing DTensor, which is slow."""
    return any([hasattr(x, "device_mesh") for x in tensors])  # noqa: C419


def attend(sdpa: Callable[..., Any], q: Any, k: Any, v: Any, **options: Any) -> Any:
    check_tensors(q, k, v)
    if not all(holds_dtensor(x) and x.device_mesh == q.device_mesh for x in (q, k, v)):
        raise TypeError("q, k and v must all be DTensors on one mesh, or none of them")
    layout = _options.checked_layout(options["layout"])
    (head, token), (head_kv, token_kv) = (head_and_token_axes(x.ndim, layout) for x in (q, k))
    has_rows = options["cu_seqlens"] is None and options["block_table"] is None
    shards = _Shards(q, head, has_rows)

    def keys(x: Any) -> Tensor:
        if x.shape[head_kv] % shards.by_head:
            x = with_heads_for(shards.by_head, shards.with_all_heads(x), head_kv)
        return shards.local(x, 0, head_kv)

    for name in ("cu_seqlens", "cu_seqlens_kv", "block_table", *_BY_SEQUENCE):
        given, split = options[name], name in _BY_SEQUENCE and shards.by_batch > 1
        if holds_dtensor(given) or (split and given is not None):
            options[name] = shards.local(_sized(name, given, q, split), 0, None)
    mask, slopes, sinks = options["attn_mask"], options["alibi_slopes"], options["sinks"]
    for name, x in _terms.parse_terms(mask, slopes, sinks, None, None).items():
        rows = q.shape[0] if has_rows else x.numel() // q.shape[head]
        sizes = rows, q.shape[head], q.shape[token], k.shape[token_kv]
        _terms.check_term(name, x.shape, q.device, sizes, q.device, not has_rows)
        batch_axis = 0 if x.ndim > 1 and x.shape[0] > 1 else None
        head_axis = min(x.ndim - 1, 1) if x.shape[min(x.ndim - 1, 1)] > 1 else None
        options[_terms.ARGUMENTS[name]] = shards.local(x, batch_axis, head_axis)

    local = q.to_local(), keys(k), keys(v)
    turn = shards.turn if options["dropout_p"] else (0, 1)
    with _dropout.drawing_as(*turn, local[0].device):
        result = sdpa(*local, **options)
    return tuple(map(shards.whole, result)) if options["return_lse"] else shards.whole(result)


def _sized(name: str, given: Any, q: Tensor, split: bool) -> Tensor:
    lengths = given if holds_dtensor(given) else integer_tensor(name, given)
    if split and lengths.shape != q.shape[:1]:
        raise ValueError(
            f"{name} must describe all the {len(q)} sequences of q, got {tuple(lengths.shape)}"
        )
    return lengths


class _Shards:
    """What each dim of q's mesh splits: "batch", "head" or nothing."""

    def __init__(self, q: Any, head: int, has_rows: bool) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._q, self._mesh = q, q.device_mesh
        roles = {Replicate(): "", Shard(head): "head"} | ({Shard(0): "batch"} if has_rows else {})
        if not all(each in roles for each in q.placements):
            raise ValueError(
                f"q must be replicated, or sharded by head (dim {head}) or, if it is dense or "
                f"padded, by batch, got {q.placements}: cudnn_attn.distributed.sdpa splits tokens"
            )
        self._roles = [roles[each] for each in q.placements]
        self.by_batch, self.by_head = (
            math.prod(
                [self._mesh.size(dim) for dim, each in enumerate(self._roles) if each == role]
            )
            for role in ("batch", "head")
        )
        if q.shape[head] % self.by_head:
            raise ValueError(
                f"the {q.shape[head]} heads of q must divide among its {self.by_head} shards"
            )

    @property
    def turn(self) -> tuple[int, int]:
        """This rank's place among those that hold different parts, and their number."""
        index = 0
        for dim, role in enumerate(self._roles):
            if role:
                index = index * self._mesh.size(dim) + self._mesh.get_local_rank(dim)
        return index, self.by_batch * self.by_head

    def with_all_heads(self, x: Any) -> Any:
        return x.redistribute(placements=self._placements(0, None))

    def local(self, x: Any, batch: int | None, head: int | None) -> Tensor:
        """This rank's part of a tensor with those axes. A plain one is the same on all ranks."""
        from torch.distributed.tensor import DTensor, Partial

        if not holds_dtensor(x):
            x = DTensor.from_local(x, self._mesh)
        placements = self._placements(batch, head)
        # Where ranks share it but do different work, its gradient is the sum of theirs.
        of_gradient = [
            Partial() if role and each.is_replicate() else each
            for role, each in zip(self._roles, placements, strict=True)
        ]
        part = x.redistribute(placements=placements).to_local(grad_placements=of_gradient)
        return part.wait() if hasattr(part, "wait") else part

    def whole(self, x: Tensor) -> Any:
        """``out`` or ``lse``, sharded as q is."""
        from torch.distributed.tensor import DTensor

        if x.requires_grad and not torch.compiler.is_compiling():
            x.register_hook(refuse_create_graph)  # PyTorch 2.11's to_local would cut it
        shape = torch.Size((*self._q.shape[:-1], *x.shape[self._q.ndim - 1 :]))
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        return DTensor.from_local(x, self._mesh, self._q.placements, shape=shape, stride=strides)

    def _placements(self, batch: int | None, head: int | None) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        axes = [{"batch": batch, "head": head}.get(role) for role in self._roles]
        return [Replicate() if axis is None else Shard(axis) for axis in axes]
