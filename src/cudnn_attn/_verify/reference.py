"""Attention written as plainly as possible, to check the backends. It shares no code with them."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Sequence[int] | None = None,
    cu_seqlens_kv: Sequence[int] | None = None,
    seqlens: Sequence[int] | None = None,
    seqlens_kv: Sequence[int] | None = None,
    kv_start: Sequence[int] | None = None,
    block_table: Sequence[Sequence[int]] | None = None,
    layout: str = "bhsd",
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    kept: Tensor | None = None,
    output_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """``sdpa``'s ``(out, lse)``, a sequence at a time, in the dtype of the inputs.

    Pass float64 for the true answer, or a narrower dtype for plain PyTorch's error in it. With
    dropout, ``kept`` says which weights stay, by batch row, head, row of q and row of k.
    """
    packed_3d, token_major = q.ndim == 3, q.ndim == 3 or layout == "bshd"
    q, k, v = (
        x.transpose(0, 1)[None] if x.ndim == 3 else x.transpose(1, 2) if layout == "bshd" else x
        for x in (q, k, v)
    )
    if block_table is not None:  # an entry that is out of range is one that nothing sees
        pages = torch.tensor(block_table, device=q.device, dtype=torch.int64).clamp(0, len(k) - 1)
        k, v = (x[pages].transpose(1, 2).flatten(2, 3) for x in (k, v))
    batch, heads, rows, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    left, right = window or (None, None)

    if cu_seqlens is not None and seqlens_kv is not None:
        pairs = enumerate(pairwise(cu_seqlens))
        sequences = [(0, slice(*queries), slice(seqlens_kv[b])) for b, queries in pairs]
    elif cu_seqlens is not None:
        spans = zip(pairwise(cu_seqlens), pairwise(cu_seqlens_kv or cu_seqlens), strict=True)
        sequences = [(0, slice(*queries), slice(*keys)) for queries, keys in spans]
    else:
        len_q = seqlens or [rows] * batch
        len_kv = seqlens_kv or seqlens or [k.shape[2]] * batch
        sequences = [(b, slice(len_q[b]), slice(len_kv[b])) for b in range(batch)]

    out = q.new_zeros(batch, heads, rows, v.shape[3])
    lse = q.new_full((batch, heads, rows), -torch.inf)
    for index, (b, queries, keys) in enumerate(sequences):
        row = b if seqlens_kv is None else index
        own_q, own_k, own_v = q[b, :, queries], k[row, :, keys], v[row, :, keys]
        n, m = own_q.shape[1], own_k.shape[1]
        p = torch.arange(n, device=q.device)[:, None] + (m - n if align == "bottom_right" else 0)
        j = torch.arange(m, device=q.device)
        keep = torch.ones(n, m, dtype=torch.bool, device=q.device)
        if causal:
            keep &= j <= p
        if left not in (None, -1):
            keep &= j >= p - left
        if right not in (None, -1):
            keep &= j <= p + right
        if kv_start is not None:
            keep &= j >= kv_start[index]
        own_k, own_v = (x.masked_fill(~keep.any(0)[:, None], 0) for x in (own_k, own_v))
        own_q = own_q.masked_fill(~keep.any(1)[:, None], 0)
        scores = own_q @ own_k.mT * (dim**-0.5 if scale is None else scale)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if attn_mask is not None:
            mask = attn_mask.expand(batch, heads, rows, k.shape[2])[b, :, queries, keys]
            if mask.dtype == torch.bool:
                keep = keep & mask
            else:
                keep = keep & (mask != -torch.inf) & (mask != torch.finfo(mask.dtype).min)
                scores = scores + mask.to(q.dtype)
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(len(sequences), heads)[index]
            scores = scores - (slopes[:, None, None] * (p - j).abs()).to(q.dtype)
        scores = scores.masked_fill(~keep, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(heads, n, 1)], -1)
        blind = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(blind, 0)
        weights = scores.softmax(-1).masked_fill(blind, 0)[..., :m]
        if kept is not None:
            weights = weights * kept[b, :, queries, keys] / (1 - dropout_p or 1)
        out[b, :, queries] = weights @ own_v
        lse[b, :, queries] = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)

    if token_major:
        out, lse = out.transpose(1, 2), lse.transpose(1, 2)
    if packed_3d:
        out, lse = out[0], lse[0]
    return out * output_scale, lse
