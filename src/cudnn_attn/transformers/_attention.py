"""The function that each attention layer calls."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .. import UnsupportedError, sdpa
from ._batch import batch_for, combined
from ._mask import Mask, make_mask
from ._scope import state
from ._traits import traits_of


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """From ``(B, H, S, D)`` tensors to ``(B, S, H, D)``. There are no weights to return."""
    refused, has_flags, _, _, _ = traits_of(type(module))
    for name, given in keywords.items():
        if name in refused and given is not None and given is not False:
            raise UnsupportedError(
                f"cudnn_attn cannot serve {type(module).__name__} with the keyword {name}: load "
                'the model with attn_implementation="eager"'
            )
    mask: Any = attention_mask
    cu_seqlens, documents = keywords.get("cu_seq_lens_q"), None
    if mask is None and has_flags:
        mask = _implied_mask(module, query, key, keywords, cu_seqlens is not None)
    batch, _, queries, _ = query.shape
    fits = isinstance(mask, Mask) and mask.shape == (batch, 1, queries, key.shape[2])
    if not (fits and mask.is_scoped) and state.current.scope is not None:
        state.current.scope.check_layer(
            module, batch, queries, key.shape[2], isinstance(mask, Tensor)
        )
    if fits:
        options, documents = batch_for(mask, module, keywords, position_bias is not None)
    elif cu_seqlens is not None:
        raise ValueError(
            f"cu_seq_lens_q cannot be joined with the mask that {type(module).__name__} got: pass "
            "a padded batch"
        )
    else:
        options = _as_given(mask, key)

    if position_bias is not None or "attn_mask" in options:
        given = options.get("attn_mask")
        given = None if given is None else given.to(query.device)
        bias = given if position_bias is None else combined(given, _as_4d(position_bias))
        options = options | {"attn_mask": bias}
    if documents is not None:
        query, key, value = documents.pack(query), documents.pack(key), documents.pack(value)
    dropout = dropout if dropout and module.training else 0
    out = sdpa(
        query, key, value, scale=scaling, softcap=softcap, sinks=s_aux, dropout_p=dropout, **options
    )
    if documents is not None:
        return documents.unpack(out, batch), None
    return out.transpose(1, 2).contiguous(), None


def _implied_mask(
    module: torch.nn.Module, query: Tensor, key: Tensor, keywords: dict[str, Any], packed: bool
) -> Mask | None:
    """A model that makes no mask says what it wants by its flags, as it does to FlashAttention."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    if not (causal or window or packed):
        return None
    function = masking_utils.bidirectional_mask_function
    if causal:
        function = masking_utils.causal_mask_function
    if window:
        overlay = masking_utils.sliding_window_bidirectional_overlay(window - 1)
        if causal:
            overlay = masking_utils.sliding_window_overlay(window)
        function = masking_utils.and_masks(function, overlay)
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    past = keys - queries if causal or window else 0
    return make_mask(batch, queries, keys, past, 0, function, device=query.device)


def _as_given(mask: Any, key: Tensor) -> dict[str, Any]:
    """The eager implementation adds the mask to the scores, whatever its shape."""
    if mask is None:
        return {}
    if isinstance(mask, Mask):
        hides = mask.band != {} or mask.keep is not None or mask.pack is not None
        if not (hides or mask.documents is not None or mask.tensor is not None):
            return {}
        mask = mask.keeps() if mask.tensor is None else mask.tensor
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got a {type(mask).__name__}")
    return {"attn_mask": _as_4d(mask)[..., : key.shape[2]]}


def _as_4d(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.ndim)]
