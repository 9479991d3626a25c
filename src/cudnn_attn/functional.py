"""PyTorch's ``scaled_dot_product_attention``, with its signature and its meanings."""

import math
from typing import Any

import torch
from torch import Tensor

from . import sdpa
from ._jagged import boundaries, maker_like, rows_of
from ._memory import fewest_repeats, with_heads_for

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over ``(..., H, S, D)`` tensors, whose leading dims broadcast, or jagged ones.

    ``is_causal`` is aligned to the top left. ``attn_mask`` may be a ``CausalBias``.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(x).__name__ for x in (query, key, value))
        raise TypeError(f"query, key and value must be tensors, got {kinds}")
    options = {"causal": is_causal, "align": "top_left", "scale": scale, "dropout_p": dropout_p}
    if query.is_nested or key.is_nested or value.is_nested:
        with torch._C.DisableTorchFunctionSubclass():  # it slows the reading of each attribute
            return _jagged(query, key, value, attn_mask, enable_gqa, options)
    if attn_mask is not None and type(attn_mask) is not Tensor:
        attn_mask = _unless_causal_bias(attn_mask, query, key, options)
    return _dense(query, key, value, attn_mask, enable_gqa, options)


def _unless_causal_bias(mask: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> Any:
    """A ``CausalBias`` goes into ``options``."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # which imports the compiler

    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got a {type(mask).__name__}")
    if not isinstance(mask, CausalBias):
        return mask
    if options["causal"]:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    described, given = (mask.seq_len_q, mask.seq_len_kv), (q.shape[-2], k.shape[-2])
    if described != given:
        raise ValueError(f"the CausalBias must be for {given} queries and keys, got {described}")
    options["causal"] = True
    if mask.variant == CausalVariant.LOWER_RIGHT:
        options["align"] = "bottom_right"
    return None


def _dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    if (
        len(of_q) == len(of_k) == len(of_v) == 4
        and of_q[0] == of_k[0] == of_v[0]
        and of_q[1] >= of_k[1] == of_v[1] > 0
        and (enable_gqa or of_q[1] == of_k[1])
        and (mask is None or mask.ndim == 4)
    ):
        return sdpa(q, k, v, attn_mask=mask, **options)

    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ValueError(f"query, key and value must have at least 2 dims, {_got(q, k, v)}")
    ndim = max(q.ndim, k.ndim, v.ndim)
    if mask is not None and mask.ndim > ndim:
        raise ValueError(f"attn_mask must have at most {ndim} dims, got {tuple(mask.shape)}")
    try:
        batch = torch.broadcast_shapes(of_q[:-3], of_k[:-3], of_v[:-3])
    except RuntimeError:
        raise ValueError(f"the batch dims must broadcast, {_got(q, k, v)}") from None
    q, k, v = _broadcast(q, k, v, batch, enable_gqa)
    if mask is not None:
        of_mask = mask.shape[:-3]
        if not all(n in (1, size) for n, size in zip(of_mask[::-1], batch[::-1], strict=False)):
            raise ValueError(
                f"attn_mask must broadcast to the batch {(*batch,)}, got {(*of_mask,)}"
            )
        mask = _as_4d(mask, batch if math.prod(of_mask) != 1 else ())
    if q.shape[1] == 0:  # sdpa takes an empty batch, but needs a head
        out = sdpa(*(x.flatten(0, 1)[:0, None] for x in (q, k, v)), **options)
    else:
        out = sdpa(q, k, v, attn_mask=mask, **options)
    return out.reshape((*batch, *q.shape[1:3], of_v[-1])[-ndim:])


def _got(*tensors: Tensor) -> str:
    return "got query {}, key {} and value {}".format(*(tuple(x.shape) for x in tensors))


def _as_4d(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """A view, unless several batch dims do not lie as one."""
    inner = (1, 1, 1, *x.shape)[-3:]
    if not batch:
        return x.reshape(1, *inner)
    return x.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, batch: tuple[int, ...], enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """In PyTorch one head broadcasts, and under ``enable_gqa`` k and v may differ in heads."""
    q, k, v = (_as_4d(x, batch) for x in (q, k, v))
    of_q, of_k, of_v = q.shape[1], k.shape[1], v.shape[1]
    shared = of_k * fewest_repeats(of_k, of_v) if of_v else 0
    heads = shared if of_q == 1 and not enable_gqa else of_q
    if not all(n in (1, heads) or (enable_gqa and n and heads % n == 0) for n in (of_k, of_v)):
        raise ValueError(
            f"the heads of key and value must be 1 or those of query, or with enable_gqa=True "
            f"divide them, got {of_k} and {of_v} for {of_q}"
        )
    if shared:
        k, v = (with_heads_for(shared, x, 1) for x in (k, v))
    return q if heads == of_q else q.expand(-1, heads, -1, -1), k, v


def _jagged(
    q: Any, k: Any, v: Any, mask: Tensor | None, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    if not (type(q) is type(k) is type(v) and q.layout == torch.jagged):
        raise TypeError(
            "query, key and value must all be dense or all have layout=torch.jagged, got "
            f"{q.layout}, {k.layout} and {v.layout}"
        )
    if mask is not None:
        raise ValueError("jagged tensors take no attn_mask")
    rows = rows_of(q, k, v)
    ragged, ndim = q._ragged_idx, rows[0].ndim + 1
    if any((x._ragged_idx, x._values.ndim + 1) != (ragged, ndim) for x in (k, v)):
        raise ValueError(f"jagged tensors must have one rank and one ragged dim, {_got(q, k, v)}")
    if ragged < ndim - 2:  # a batch dim, to attention
        return maker_like(q)(_dense(*rows, None, enable_gqa, options))
    if ndim not in (3, 4) or ragged != ndim - 2 or k.shape[ragged] != v.shape[ragged]:
        raise ValueError(
            "jagged tensors must be (B, H, j, D) or (B, j, D), and key and value share their "
            f"offsets, {_got(q, k, v)}"
        )
    of_q, of_k = boundaries(q, k)
    rows = _broadcast(*rows, (), enable_gqa)
    out = sdpa(*rows, cu_seqlens=of_q, cu_seqlens_kv=of_k, layout="bhsd", **options)
    return maker_like(q)(out.squeeze(0 if ndim == 4 else (0, 1)))
