"""From a mask and a layer's keywords to ``sdpa``'s options, once for all the layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _documents
from ._documents import Documents
from ._mask import Mask
from ._pack import Pack, find_pack, mark_starts
from ._padding import may_read
from ._scope import get_split_documents
from ._traits import traits_of

Batch = tuple[dict[str, Any], Documents | None]
"""``sdpa``'s options, and how to rearrange its tensors if they have to be."""


class Layer(NamedTuple):
    """What a layer adds to its mask."""

    position_ids: Any
    cu_seqlens: Any
    own_mask: Tensor | None  # the model has had its hands on the mask
    kind: type
    has_bias: bool


def batch_for(
    mask: Mask, module: torch.nn.Module, keywords: dict[str, Any], has_bias: bool
) -> Batch:
    position_ids, cu_seqlens = keywords.get("position_ids"), keywords.get("cu_seq_lens_q")
    if not mask.fresh:
        if cu_seqlens is not None:
            raise ValueError("cu_seq_lens_q needs an empty cache: pass a padded batch to go on")
        return mask.options if mask.tensor is None else {"attn_mask": mask.tensor}, None
    if mask.last_batch is not None:
        last, batch = mask.last_batch
        if (
            last.position_ids is position_ids
            and last.cu_seqlens is cu_seqlens
            and last.own_mask is mask.tensor
            and last.kind is type(module)
            and last.has_bias == has_bias
        ):
            return batch
    layer = Layer(position_ids, cu_seqlens, mask.tensor, type(module), has_bias)
    batch = _work_out(mask, layer, mask.pack or _find_layer_pack(mask, module, keywords))
    # A compiled checkpoint may change nothing outside it. There, the compiler merges the repeats.
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
        mask.last_batch = layer, batch
    return batch


def _find_layer_pack(mask: Mask, module: torch.nn.Module, keywords: dict[str, Any]) -> Pack | None:
    """The pack in a layer's keywords: it runs outside a model, or the model packs internally."""
    batch, _, queries, keys = mask.shape
    if keywords.get("cu_seq_lens_q") is not None and not (mask.causal or queries == keys):
        raise ValueError("cu_seq_lens_q needs self-attention: pass a padded batch")
    _, _, self_attention, _, _ = traits_of(type(module))
    causal = mask.causal or (mask.band is None and getattr(module, "is_causal", False) is True)
    splits = (
        not mask.is_scoped
        and queries <= keys
        and (causal or (self_attention and mask.band is not None))
        and get_split_documents(getattr(module, "config", None)) is not False
    )
    position_ids = keywords.get("position_ids") if splits else None
    keep = None if mask.keep is None else mask.keep[:, :queries]
    return find_pack((batch, queries), mask.device, position_ids, keywords, keep)


def _work_out(mask: Mask, layer: Layer, pack: Pack | None) -> Batch:
    options = mask.options if layer.own_mask is None else {"attn_mask": layer.own_mask}
    band = mask.band if layer.own_mask is None else None
    *_, self_attention, causal_lm, masked_lm = traits_of(layer.kind)
    _, _, queries, keys = mask.shape
    known = may_read(mask.device)
    device = torch.device("cpu") if known else mask.device
    keep = None if mask.keep is None else mask.keep[:, :queries].to(device)
    language_model = causal_lm if mask.causal else masked_lm and self_attention
    skips = mask.skip_padding and language_model
    document_ids = mask.documents
    if pack is not None and (document_ids is None or pack.cu_seqlens is not None):
        document_ids = pack.starts.cumsum(1)
    starts = None if document_ids is None else mark_starts(document_ids.to(device), keep)
    if starts is None or (known and starts.sum(1).max() <= 1):
        if skips and "seqlens_kv" in options and (queries == keys or (known and queries < keys)):
            options = dict(options)
            options["seqlens"] = options["seqlens_kv"]
            if queries == keys:
                del options["seqlens_kv"]
        return options, None

    # Closing up the padding would move a window, and would leave the padding no results. A pack's
    # is in no document and needs none, but unless the values are known this may be no pack.
    unread = skips or (language_model and known)
    movable = keep is None or (unread and band is not None and "window" not in band)
    if band is not None and movable and queries == keys and not layer.has_bias:
        if pack is not None and pack.cu_seqlens is not None and keep is None and not known:
            documents = Documents(pack.cu_seqlens)
        else:
            documents = _documents.packed(starts, keep, mask.device, known)
        as_they_lie = mask.shape[0] == 1 and keep is None
        options = band | {"cu_seqlens": documents.cu_seqlens, "layout": "bhsd"}
        if pack is not None and pack.max_seqlen is not None:
            options["max_seqlen"] = pack.max_seqlen
        return options, None if as_they_lie else documents
    together = Pack(starts, known).compute_document_mask(keys, mask.device)
    return options | {"attn_mask": combined(options.get("attn_mask"), together)}, None


def combined(mask: Tensor | None, other: Tensor) -> Tensor:
    """Two of ``sdpa``'s masks as one."""
    if mask is None:
        return other
    if mask.dtype == other.dtype == torch.bool:
        return mask & other
    if torch.bool in (mask.dtype, other.dtype):
        keeps, bias = (mask, other) if mask.dtype == torch.bool else (other, mask)
        return bias.where(keeps, -torch.inf)
    return mask + other
