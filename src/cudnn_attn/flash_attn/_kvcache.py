"""``flash_attn_with_kvcache``: a rotation, ``append_kv`` and ``sdpa``."""

from typing import Any

import torch
from torch import Tensor

from .. import append_kv, sdpa
from .._lengths import READABLE, integer_tensor, is_traced, negative_length
from . import _conventions


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write ``k`` and ``v`` into the cache at ``cache_seqlens``, and attend to it.

    Tensors are ``(B, S, H, D)``, and ``lse`` is ``(B, H, S)``. ``cache_seqlens`` leaves out the new
    tokens, and is not changed. ``num_splits`` is a hint that is not needed. The results take no
    gradient.
    """
    shape, of_cache = q.shape, k_cache.shape
    if len(shape) != 4 or len(of_cache) != 4:
        raise ValueError(
            f"q and k_cache must be (B, S, H, D), got {tuple(shape)} and {tuple(of_cache)}"
        )
    if torch.is_grad_enabled():
        q, k_cache, v_cache = _detached(q), _detached(k_cache), _detached(v_cache)
        k, v = _detached(k), _detached(v)
    batch, window = shape[0], _conventions.window(window_size)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx needs an unpaged cache, got a block_table too")
        block_table = integer_tensor("cache_batch_idx", cache_batch_idx)[:, None]  # a row is a page
    elif block_table is None and of_cache[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    lengths: Any = cache_seqlens
    if (k is None) != (v is None) or (k is not None and lengths is None):
        raise ValueError("to append to the cache, pass all of k, v and cache_seqlens")
    if lengths is None and block_table is not None:
        lengths = _capacity(k_cache, block_table)
    if lengths is not None:
        lengths = _parse_cache_seqlens(lengths, q)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ValueError("to rotate, pass all of rotary_cos, rotary_sin, k and v")
        capacity = _capacity(k_cache, block_table)
        _check_rotary(rotary_cos, rotary_sin, capacity, shape[3])
        local = any(side is not None and side < capacity for side in window or ())
        rotary = lengths.to(q.device), rotary_cos, rotary_sin, rotary_interleaved
        q, k = _rotated(q, bool(causal or local), *rotary), _rotated(k, True, *rotary)
    if k is not None and v is not None:
        lengths = lengths + k.shape[1]
        append_kv(
            k_cache, v_cache, k, v, seqlens_kv=lengths, block_table=block_table, layout="bshd"
        )
    result = sdpa(
        q,
        k_cache,
        v_cache,
        seqlens_kv=lengths,
        kv_start=cache_leftpad,
        block_table=block_table,
        layout="bshd",
        causal=causal,
        window=window,
        scale=softmax_scale,
        softcap=_conventions.softcap(softcap),
        alibi_slopes=alibi_slopes,
        return_lse=return_softmax_lse,
    )
    return (result[0], _conventions.head_major(result[1])) if return_softmax_lse else result


def _parse_cache_seqlens(given: Any, q: Tensor) -> Tensor:
    """One length for each sequence, in a dtype that holds it with the new tokens added.

    A negative length is refused here, since that sum could be 0, which marks an idle slot.
    """
    if isinstance(given, int):
        if given < 0:
            raise ValueError(f"cache_seqlens must not be negative, got {given}")
        return q.new_full((q.shape[0],), given, dtype=torch.int64)
    lengths = given
    if not (isinstance(given, Tensor) and given.ndim and given.dtype in READABLE):
        lengths = integer_tensor("cache_seqlens", given).long().expand(q.shape[0])
    if lengths.is_cpu and not is_traced(lengths) and (lengths < 0).any():
        index = int(lengths.argmin())
        raise ValueError(negative_length("cache_seqlens", False, index, 0, int(lengths.min())))
    return lengths


def _detached(x: Any) -> Any:
    return x.detach() if x is not None and x.requires_grad else x


def _capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    if block_table is None:
        return k_cache.shape[1]
    return k_cache.shape[1] * integer_tensor("block_table", block_table).shape[-1]


def _check_rotary(cos: Tensor, sin: Tensor, capacity: int, dim: int) -> None:
    if not (
        cos.ndim == 2
        and cos.shape == sin.shape
        and len(cos) >= capacity
        and cos.shape[1] <= dim / 2
    ):
        raise ValueError(
            f"rotary_cos and rotary_sin must have one shape, with a row for each of the cache's "
            f"{capacity} slots and at most {dim // 2} columns, got {tuple(cos.shape)} and "
            f"{tuple(sin.shape)}"
        )


def _rotated(
    x: Tensor, advances: bool, first: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """Each row starts at the position ``first``, and stays there unless it ``advances``."""
    positions = first[:, None] + torch.arange(x.shape[1] if advances else 1, device=x.device)
    positions = positions.clamp(0, len(cos) - 1)  # append_kv reports bad lengths
    cos, sin = (table[positions][:, :, None] for table in (cos, sin))
    half = cos.shape[-1]
    real, imaginary = slice(half), slice(half, 2 * half)
    if interleaved:
        real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    wide, turned = x.to(torch.promote_types(x.dtype, torch.float32)), x.clone()
    turned[..., real] = wide[..., real] * cos - wide[..., imaginary] * sin
    turned[..., imaginary] = wide[..., real] * sin + wide[..., imaginary] * cos
    return turned
