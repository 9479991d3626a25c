"""The dense and the packed function, each with its KV-packed and QKV-packed form."""

from typing import Any

from torch import Tensor

from .. import UnsupportedError, sdpa
from .._lengths import integer_tensor
from . import _conventions


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over ``(B, S, H, D)``. ``return_attn_probs`` adds ``lse``, as ``(B, H, S)``."""
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func``, with ``kv`` as ``(B, S, 2, H, D)``."""
    k, v = _parts("kv", kv, 5)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_func``, with ``qkv`` as ``(B, S, 3, H, D)``."""
    q, k, v = _parts("qkv", qkv, 5)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over ``(T, H, D)``. ``return_attn_probs`` adds ``lse``, as ``(H, T)``.

    With ``block_table``, k and v are ``(pages, page size, H, D)``.
    """
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(q, k, v, *scores, deterministic, return_attn_probs, lengths, block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_varlen_func``, with ``kv`` as ``(T, 2, H, D)``."""
    k, v = _parts("kv", kv, 4)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(q, k, v, *scores, deterministic, return_attn_probs, lengths)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """``flash_attn_varlen_func``, with ``qkv`` as ``(T, 3, H, D)``."""
    q, k, v = _parts("qkv", qkv, 4)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return _attend(q, k, v, *scores, deterministic, return_attn_probs, lengths)


def _parts(name: str, x: Tensor, ndim: int) -> tuple[Tensor, ...]:
    shape = x.shape
    if len(shape) != ndim or shape[-3] != len(name):
        needed = f"({'B, S' if ndim == 5 else 'T'}, {len(name)}, H, D)"
        raise ValueError(f"{name} must have the shape {needed}, got {tuple(shape)}")
    return x.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    with_lse: bool,
    lengths: tuple[Any, ...] | None = None,
    block_table: Tensor | None = None,
) -> Any:
    if with_lse and dropout_p:
        raise UnsupportedError(
            "return_attn_probs with dropout_p asks for the dropout mask, which is never stored"
        )
    of_k: Any
    of_q = of_k = longest_q = longest_k = seqlens_kv = None
    if lengths is not None:
        of_q, of_k, longest_q, longest_k = lengths
        if of_q is None or of_k is None:
            raise TypeError("the varlen functions need cu_seqlens for q and for k, got None")
        if block_table is not None:
            of_k, seqlens_kv = None, integer_tensor("cu_seqlens_k", of_k).diff()
        elif of_k is of_q and q.shape[0] == k.shape[0]:
            of_k = longest_k = None  # self-attention takes sdpa's shortest path
    result = sdpa(
        q,
        k,
        v,
        cu_seqlens=of_q,
        cu_seqlens_kv=of_k,
        max_seqlen=longest_q,
        max_seqlen_kv=longest_k,
        seqlens_kv=seqlens_kv,
        block_table=block_table,
        layout="bshd",
        causal=causal,
        window=_conventions.window(window_size),
        scale=scale,
        softcap=_conventions.softcap(softcap),
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        return_lse=with_lse,
        backend="triton" if deterministic and q.is_cuda else None,  # it adds in a fixed order
    )
    if not with_lse:
        return result
    return result[0], _conventions.head_major(result[1]), q.new_empty(0)
