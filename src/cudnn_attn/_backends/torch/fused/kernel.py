"""PyTorch's fused attention for the CPU, kept from the inputs that it refuses or misreads."""

from functools import cache

import torch
from torch import Tensor

from ...._request import wide

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

FEW_QUERIES = 8
# In bfloat16 its backward rounds the sums for dk and dv after each 64 queries, or from this many
# after each 256. So blocks of this size are rounded the least.
NARROW_QUERIES = 768


@cache
def has_bfloat16() -> bool:
    """Whether this CPU multiplies it. Float16 is always faster as float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Forward:
    """For blocks of these tensors. It gives ``out`` and ``lse``, perhaps in float32."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        self._scale, self._dim = scale, max(q.shape[3], v.shape[3])
        self._grouped = q.shape[1] > k.shape[1]
        native = q.dtype == torch.bfloat16 and has_bfloat16()
        self._dtype = q.dtype if native else wide(q.dtype)
        self._as_they_are = self._dtype == q.dtype and all(
            _is_readable(x, self._dim) for x in (q, k, v)
        )

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool
    ) -> tuple[Tensor, Tensor]:
        if q.shape[2] <= FEW_QUERIES and (self._grouped or k.shape[2] > 4 * FEW_QUERIES):
            return self._of_few_queries(q, k, v, bias)
        if self._as_they_are:
            return _forward(q, k, v, 0.0, causal, attn_mask=bias, scale=self._scale)
        return self._converted(q, k, v, bias, causal, self._dtype)

    def _of_few_queries(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Reading the keys is the cost. So a group's heads become rows, and nothing is widened."""
        (batch, heads, queries, dim), kv_heads = q.shape, k.shape[1]
        if heads == kv_heads and queries == 1 and self._dtype == torch.bfloat16:
            # One row takes a path that is over twice as slow as that for two.
            out, lse = self._converted(q.expand(-1, -1, 2, -1), k, v, bias, False, q.dtype)
            return out[:, :, :1], lse[:, :, :1]
        dtype = self._dtype if k.shape[2] <= 1024 else q.dtype
        if heads == kv_heads:
            return self._converted(q, k, v, bias, False, dtype)
        if bias is not None and bias.shape[1:3] != (1, 1):
            bias = bias.expand(-1, heads, queries, -1)
            bias = bias.reshape(len(bias), kv_heads, -1, bias.shape[3])
        out, lse = self._converted(q.reshape(batch, kv_heads, -1, dim), k, v, bias, False, dtype)
        return out.reshape(batch, heads, queries, -1), lse.reshape(batch, heads, queries)

    def _converted(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        dim_v = v.shape[3]
        q, k, v = (_readable(x, dtype, self._dim) for x in (q, k, v))
        out, lse = _forward(q, k, v, 0.0, causal, attn_mask=bias, scale=self._scale)
        return out[..., :dim_v] if dim_v < self._dim else out, lse


def backward(
    saved: tuple[Tensor, ...], lse: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> list[Tensor]:
    """dq, dk and dv, from dout, q, k, v and out."""
    _, q, k, v, _ = saved
    dims, kv_heads = (q.shape[3], k.shape[3], v.shape[3]), k.shape[1]
    # A triangle's first keys get large gradients, which the later roundings would spoil.
    even = bias is None and not causal and min(q.shape[2], k.shape[2]) >= NARROW_QUERIES
    narrow = even and q.dtype == torch.bfloat16 and has_bfloat16()
    tensors = [_readable(x, q.dtype if narrow else wide(q.dtype), max(dims)) for x in saved]
    tensors.append(lse)
    apart = narrow and kv_heads < q.shape[1]
    if apart:  # or it would round after each head of a group too
        tensors = [x.unflatten(1, (kv_heads, -1)).flatten(0, 1) for x in tensors]
        tensors[2:4] = (x.expand(-1, tensors[1].shape[1], -1, -1) for x in tensors[2:4])
    dq, dk, dv = _backward(*tensors, 0.0, causal, attn_mask=bias, scale=scale)
    if apart:
        dq = dq.reshape(*q.shape[:3], -1)
        dk, dv = (x.sum(1, dtype=torch.float32).unflatten(0, k.shape[:2]) for x in (dk, dv))
    if dims[0] == dims[2]:
        return [dq, dk, dv]
    return [x[..., :dim] for x, dim in zip((dq, dk, dv), dims, strict=True)]


def _is_readable(x: Tensor, dim: int) -> bool:
    """It takes one head dim for all, and silently assumes rows that are whole and apart."""
    _, by_head, by_token, by_dim = x.stride()
    return x.shape[3] == dim and by_dim == 1 and by_token >= dim and by_head >= dim


def _readable(x: Tensor, dtype: torch.dtype, dim: int) -> Tensor:
    if _is_readable(x, dim):
        return x if x.dtype == dtype else x.to(dtype)
    if x.shape[3] == dim:
        return x.new_empty(x.shape, dtype=dtype).copy_(x)
    padded = x.new_zeros((*x.shape[:3], dim), dtype=dtype)
    padded[..., : x.shape[3]] = x
    return padded
