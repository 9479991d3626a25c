"""Runs a model's `forward` in a scope that holds the pack its arguments describe."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from .. import UnsupportedError
from ._inspection import check_row_statistics, inspect_model
from ._mask import Mask, bind_pack
from ._once import call_once
from ._pack import VARLEN_KEYWORDS, Pack, describes_tokens, find_pack
from ._scope import Scope, get_split_documents, is_text_config, state

_CROSS_ATTENTION_INPUTS = "encoder_hidden_states", "cross_attention_states", "image_hidden_states"

Arguments = dict[str, Any]


def uses_library(config: Any) -> bool:
    """Whether `config` or one of its sub-configs selects a registered name."""
    return get_split_documents(config) is not None or any(
        uses_library(getattr(config, name, None)) for name in getattr(config, "sub_configs", ())
    )


def run_forward(
    forward: Callable[..., Any],
    parameter_names: tuple[str, ...],
    model: Any,
    args: tuple[Any, ...],
    kwargs: Arguments,
) -> Any:
    positional_names = parameter_names[: len(args)]
    if any(name in kwargs for name in positional_names):
        return forward(model, *args, **kwargs)  # raises Python's TypeError
    arguments = dict(zip(positional_names, args, strict=False)) | kwargs
    parent = state.current.scope
    scope = _make_scope(model, arguments, parent)
    args = (
        *(arguments.pop(name, None) for name in positional_names),
        *args[len(parameter_names) :],
    )
    state.current.scope = scope
    try:
        output = forward(model, *args, **arguments)
    finally:
        state.current.scope = parent
    if scope is not None and scope.pack is not None:
        if not scope.masks:
            reason = "it builds no mask for these tokens with transformers.masking_utils"
            scope.pack.reject(scope.model_name, reason)
        _mark_packed_cache(output, scope.pack)
        _warn_if_ambiguous(model, scope)
    return output


def _make_scope(model: Any, arguments: Arguments, parent: Scope | None) -> Scope | None:
    """Also edits `arguments`, so that only the scope says where the documents are."""
    scope = Scope(type(model).__name__ if parent is None else parent.model_name)
    is_builtin = type(model).__module__.startswith("transformers.")
    calls_library, rejection_reason, first_position, text_path = call_once(inspect_model, model)
    if parent is None and not calls_library:
        call_once(
            _warn,
            model,
            f"{scope.model_name} does not use transformers' AttentionInterface, so it never calls "
            "cudnn_attn and runs its own implementation.",
        )
    text_config = model.config
    for name in text_path:
        text_config = getattr(text_config, name)
    split_documents, tokens = get_split_documents(text_config), _get_tokens(arguments)
    cu_seqlens = arguments.get("cu_seq_lens_q")
    if split_documents is None:
        scope.foreign_cu_seqlens = cu_seqlens
        return scope
    scope.searches_nested = not is_builtin or (
        (parent is None or parent.searches_nested)
        and any(name.endswith("position_ids") and x is not None for name, x in arguments.items())
    )
    if tokens is None or not (is_text_config(text_config) or parent is None):
        if parent is None and not is_builtin:
            return None  # its arguments are unknown, so nested models and layers find the pack
        if cu_seqlens is not None and parent is None:
            raise UnsupportedError(
                f"cu_seq_lens_q describes input_ids or inputs_embeds, and {scope.model_name} got "
                "neither: pass a padded batch"
            )
        if parent is not None and cu_seqlens is parent.foreign_cu_seqlens:
            _remove_varlen_keywords(arguments)
        return scope

    shape = tokens.shape[0], tokens.shape[1]
    scope.split_documents = split_documents
    scope.position_ids = arguments.get("position_ids")
    scope.has_cross_attention = any(arguments.get(x) is not None for x in _CROSS_ATTENTION_INPUTS)
    if parent is not None and parent.match_pack(text_config, *shape):
        scope.pack, scope.masks = parent.pack, parent.masks
    else:
        searches = parent is None or (
            parent.searches_nested and parent.position_ids is not scope.position_ids
        )
        _find_entry_pack(scope, arguments, shape, tokens.device, searches and split_documents)
    _remove_varlen_keywords(arguments)

    if scope.pack is not None:
        check_row_statistics(text_config, tokens, scope.pack, scope.model_name)
        if rejection_reason:
            scope.pack.reject(scope.model_name, rejection_reason)
            scope.pack = None
        elif scope.position_ids is None and first_position is not None:
            position_ids = scope.pack.compute_position_ids() + first_position
            arguments["position_ids"] = position_ids.to(tokens.device)
    return scope


def _find_entry_pack(
    scope: Scope,
    arguments: Arguments,
    shape: tuple[int, int],
    device: torch.device,
    uses_position_ids: bool,
) -> None:
    """Set `scope.pack`, and bind it to any mask that was built before the model was entered."""
    given_mask, cache = arguments.get("attention_mask"), _get_cache(arguments)
    masks = given_mask if isinstance(given_mask, dict) else {"": given_mask}
    padding = None
    for mask in masks.values():
        if isinstance(mask, Mask):
            padding = mask.padding
        elif isinstance(mask, Tensor) and mask.ndim == 2:
            padding = mask
        elif mask is not None:  # the caller decides what attends to what
            if arguments.get("cu_seq_lens_q") is not None:
                raise ValueError(
                    "cu_seq_lens_q cannot be joined with the custom attention_mask that "
                    f"{scope.model_name} got: pass one or the other"
                )
            return
    _check_cache(cache, scope.model_name)
    position_ids = scope.position_ids if uses_position_ids else None
    if arguments.get("cu_seq_lens_q") is None and not describes_tokens(position_ids, shape):
        return
    if padding is not None and padding.shape[1] != shape[1]:
        past_length = 0 if cache is None else cache.get_seq_length()
        index = torch.arange(shape[1], device=padding.device) + past_length
        padding = padding[:, index.clamp(max=padding.shape[1] - 1)]
    pack = scope.pack = find_pack(shape, device, position_ids, arguments, padding)
    if pack is None:
        return
    if any(isinstance(mask, Mask) for mask in masks.values()):
        masks = {
            name: bind_pack(mask.rebuild, scope) if isinstance(mask, Mask) else mask
            for name, mask in masks.items()
        }
        arguments["attention_mask"] = masks if isinstance(given_mask, dict) else masks[""]
    if pack.is_known and pack.cu_seqlens is None:
        scope.padding = padding


def _warn_if_ambiguous(model: Any, scope: Scope) -> None:
    """Parallel context windows and an encoder's sentence pairs restart their positions too."""
    if scope.padding is not None and (scope.padding.all() or scope.masks[0].band == {}):
        call_once(
            _warn,
            model,
            f"{scope.model_name} got an attention_mask and position_ids that restart. cudnn_attn "
            "splits such rows into documents, while sdpa and eager do not. To keep each row as one "
            "sequence, call register(split_documents=False).",
        )


def _get_tokens(arguments: Arguments) -> Tensor | None:
    for name in ("input_ids", "inputs_embeds"):
        if isinstance(tokens := arguments.get(name), Tensor) and tokens.ndim >= 2:
            return tokens
    return None


def _get_cache(arguments: Arguments) -> Any:
    """Its parameter's name depends on the model and the version of transformers."""
    caches = [x for x in arguments.values() if isinstance(x, Cache)]
    return caches[0] if caches else None


def _remove_varlen_keywords(arguments: Arguments) -> None:
    """Models pass unknown keywords to every tower and encoder."""
    for name in VARLEN_KEYWORDS:
        arguments.pop(name, None)


def _mark_packed_cache(output: Any, pack: Pack) -> None:
    values = output.values() if isinstance(output, dict) else output
    for value in values if isinstance(output, dict | tuple) else ():
        # A compiled forward has already asserted that a static cache gets no pack.
        if isinstance(value, Cache) and (pack.is_known or not value.is_compileable):
            value._cudnn_attn_pack = pack


def _check_cache(cache: Any, model_name: str) -> None:
    """A new token would attend to every document in a cache that a pack filled."""
    if (pack := getattr(cache, "_cudnn_attn_pack", None)) is not None:
        if cache.get_seq_length() > 0:
            pack.reject(model_name, "it continues from a cache that holds packed documents")
        else:
            cache._cudnn_attn_pack = None


def _warn(model: torch.nn.Module, message: str) -> None:
    warnings.warn(message, stacklevel=1)
