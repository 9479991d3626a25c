"""The mask that a model makes once a forward and hands to its layers: lengths, and no matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._dense import ActsAsEagerMask
from ._pack import Pack
from ._padding import may_read, padding_options
from ._pattern import recognise
from ._scope import Scope, state


class Mask(ActsAsEagerMask):
    options: dict[str, Any]  # of sdpa, but for the documents
    band: dict[str, Any] | None = None  # those that apply in each document; None if unknown
    causal = False
    fresh = False  # no keys come before the queries' own
    padding: Tensor | None = None  # the caller's attention_mask
    keep: Tensor | None = None  # which keys are tokens, unless all are; on the host if it may look
    documents: Tensor | None = None  # those that transformers found, numbered
    pack: Pack | None = None  # the documents that were found at the model's entry
    is_scoped = False  # the entry has looked for documents, so the layers do not
    rebuild: Callable[[Pack | None], "Mask"]  # the same mask for a pack
    skip_padding: bool
    last_batch: Any = None  # what the last layer worked out


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    skip_padding: bool = False,
    config: Any = None,
    **unused: Any,
) -> Mask:
    """Takes the arguments of the mask functions in ``transformers.masking_utils``."""
    if isinstance(attention_mask, Mask):  # with a static cache, generate has been here before
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask must be (B, S) or (B, 1, Sq, Skv), got {tuple(attention_mask.shape)}"
        )
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # the cache adds to it in place
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    settings = allow_is_causal_skip, use_vmap, dtype, torch.device(device), skip_padding
    build = partial(_build_mask, sizes, mask_function, attention_mask, *settings)
    scope = None if config is None else state.current.scope
    if scope is not None and scope.match_pack(config, batch_size, q_length):
        mask = bind_pack(build, scope)
    else:
        mask = build(None)
    mask.rebuild, mask.is_scoped = build, scope is not None
    return mask


def bind_pack(build: Callable[[Pack | None], Mask], scope: Scope) -> Mask:
    """Build a mask for the packed tokens of `scope`, which cross-attention leaves unsplit."""
    assert scope.pack is not None
    mask = build(scope.pack)
    if scope.has_cross_attention and mask.band is not None and not mask.causal:
        return build(None)
    scope.masks.append(mask)
    if not mask.fresh:
        scope.pack.reject(scope.model_name, "a pack needs an empty cache")
        return build(None)
    return mask


def _build_mask(
    sizes: tuple[int, int, int, Any, int],
    mask_function: Callable[..., Any],
    attention_mask: Tensor | None,
    allow_is_causal_skip: bool,
    use_vmap: bool,
    dtype: torch.dtype,
    device: torch.device,
    skip_padding: bool,
    pack: Pack | None,
) -> Mask:
    batch_size, q_length, kv_length, q_offset, kv_offset = sizes
    static = isinstance(q_offset, Tensor)
    if pack is not None and not use_vmap:
        # Chunks count from the start of each document, so each is a document of its own.
        unbounded = recognise(mask_function, 0)
        if unbounded and unbounded.chunk and unbounded[:2] == (None, 0):
            pack = pack.split_into_chunks(unbounded.chunk)
            mask_function = masking_utils.causal_mask_function
    ways: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
    keeps = partial(masking_utils.sdpa_mask, *sizes, mask_function, attention_mask, **ways)
    dense = keeps if pack is None else partial(_mask_other_documents, keeps, pack)
    mask = Mask(dense, (batch_size, 1, q_length, kv_length), dtype, device)
    mask.skip_padding, mask.padding, mask.pack = skip_padding, attention_mask, pack

    readable = may_read(mask.device)
    if attention_mask is not None:
        whole = attention_mask.bool().expand(batch_size, -1)
        keep = _cut(whole, kv_offset, kv_length)
        mask.keep = _cut(whole.cpu(), kv_offset, kv_length) if readable else keep
    if static and readable and not (attention_mask is None and pack is None):
        q_offset = int(q_offset)
    past = q_offset - kv_offset  # the key that the first query faces
    counted = not isinstance(past, Tensor)
    mask.fresh = counted and past == 0

    pattern = None if use_vmap else recognise(mask_function, kv_offset + kv_length)
    banded = pattern is not None and not (pattern.left is None and pattern.right is None)
    mask.causal = pattern is not None and pattern.right == 0
    at_the_end = banded and not mask.fresh
    live = past + q_length if at_the_end else kv_length
    fits = not at_the_end or (
        (mask.causal and (not counted or q_length <= live <= kv_length))
        or (counted and live == kv_length)
    )
    if pattern is None or not fits:
        mask.options = {"attn_mask": keeps()}
        return mask

    mask.band = {"window": (pattern.left, pattern.right)}
    if pattern.left is None and not pattern.right:  # the same, and quicker to check
        mask.band = {"causal": True} if mask.causal else {}
    mask.documents = pattern.documents
    mask.options = mask.band | {"align": "bottom_right" if at_the_end else "top_left"}
    # A compiled step must get the same arguments when its cache has filled up.
    if at_the_end and (static or live != kv_length or not allow_is_causal_skip):
        mask.options["seqlens_kv"] = (
            torch.zeros(batch_size, dtype=torch.int64, device=device) + live
        )
    if mask.keep is not None:
        if readable:
            reach = min(q_length, kv_length) if mask.fresh and mask.causal else live
            mask.keep = mask.keep[:, :reach]
            if mask.keep.all():
                mask.keep = None
                return mask
        mask.options |= padding_options(keep, mask.keep if readable else None, not at_the_end)
    return mask


def _mask_other_documents(compute_mask: Callable[[], Tensor], pack: Pack) -> Tensor:
    mask = compute_mask()
    return mask & pack.compute_document_mask(mask.shape[-1], mask.device)


def _cut(padding: Tensor, start: int, width: int) -> Tensor:
    """The keys that a mask does not reach are hidden."""
    part = padding[:, start : start + width]
    missing = width - part.shape[1]
    return torch.nn.functional.pad(part, (0, missing)) if missing else part
