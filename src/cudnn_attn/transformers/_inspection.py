"""What a model's modules say of its support for packs."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from ._pack import Pack
from ._scope import is_text_config

# Layers that move information between tokens, by class name. Convolutions are found by type.
_TOKEN_MIXERS = re.compile(
    "Mamba|Delta(Net|Attention)|(Linear|Lightning)Attention|Recurrent|LSTM|GRU|RNN|N[Gg]ram|Engram"
    "|Indexer|Compressor|^Blt"
)
# The same by attribute: MobileBERT's embeddings, and a router that drops an expert's later tokens.
_TOKEN_MIXING_OPTIONS = "trigram_input", "expert_capacity"
_POSITION_EMBEDDINGS = re.compile(r"embed_positions|position_embeddings?|wpe")


def inspect_model(model: Any) -> tuple[bool, str, int | None, tuple[str, ...]]:
    """A plain tuple, which TorchDynamo can treat as a constant:

    1. Whether any module calls the attention function.
    2. Why the model cannot keep documents apart, or "".
    3. The position id of a document's first token, or None if this model is not to be given any.
    4. The attribute path from the model's config to that of its text model.
    """
    calls_library = any(map(_uses_attention_interface, model.modules()))
    modules = dict(_iterate_text_modules(model))
    nested_models = [x for x in modules.values() if isinstance(x, PreTrainedModel)]
    text_path = _find_text_path(model.config) or ()
    if model.config.is_encoder_decoder and hasattr(model.base_model, "decoder"):
        reason = "cross-attention cannot match the encoder's documents to the decoder's"
        return calls_library, reason, None, text_path
    if nested_models:  # each is inspected when the pack enters it
        return calls_library, "", None, text_path
    tables = [
        x for name, x in modules.items() if _POSITION_EMBEDDINGS.fullmatch(name.split(".")[-1])
    ]
    first_position = None
    if "position_ids" in inspect.signature(model.forward).parameters:
        # RoBERTa and its descendants count from the padding index plus 1.
        padding_index = getattr(tables[0], "padding_idx", None) if tables else None
        first_position = 0 if padding_index is None else padding_index + 1
    mixers = [type(x).__name__ for x in modules.values() if _mixes_tokens(x)]
    reason = ""
    if not any(map(_uses_attention_interface, modules.values())):
        reason = "it does not use transformers' AttentionInterface, so it never calls cudnn_attn"
    elif mixers:
        reason = f"its {mixers[0]} layer mixes tokens outside the attention function"
    elif tables and first_position is None:
        reason = "it takes no position_ids, so its position embeddings cannot restart"
    return calls_library, reason, first_position, text_path


def _iterate_text_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Skips towers, and does not descend into nested models."""
    for name, child in module.named_children():
        config = getattr(child, "config", None)
        if config is None or _find_text_path(config) is not None:
            yield prefix + name, child
            if not isinstance(child, PreTrainedModel):
                yield from _iterate_text_modules(child, f"{prefix}{name}.")


def _find_text_path(config: Any) -> tuple[str, ...] | None:
    for name in getattr(config, "sub_configs", ()):
        is_language_model = re.search("text|llm|vlm|language|thinker", name)
        if is_language_model and (path := _find_text_path(getattr(config, name, None))) is not None:
            return name, *path
    return () if is_text_config(config) else None


def _uses_attention_interface(module: nn.Module) -> bool:
    """Whether the source file of its class, or of a base class, has the attention registry."""
    return any(
        isinstance(value, AttentionInterface)
        for cls in type(module).__mro__
        if not issubclass(PreTrainedModel, cls)
        for value in getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()
    )


def _mixes_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d):
        return module.kernel_size != (1,)
    if isinstance(module, nn.Conv2d):  # a square kernel embeds image patches
        return min(module.kernel_size) == 1 < max(module.kernel_size)
    has_option = any(getattr(module, name, None) for name in _TOKEN_MIXING_OPTIONS)
    return has_option or _TOKEN_MIXERS.search(type(module).__name__) is not None


def check_row_statistics(config: Any, tokens: Tensor, pack: Pack, model_name: str) -> None:
    """Reject the inputs for which a model scales a token by a property of its whole row."""
    if getattr(config, "attn_temperature_tuning", False) and tokens.shape[1] >= config.floor_scale:
        reason = (
            "attn_temperature_tuning scales by the index in a row of floor_scale tokens or more"
        )
        pack.reject(model_name, reason)
    if getattr(config, "token_dropout", False) and tokens.ndim == 2:
        reason = "token_dropout scales embeddings by the row's fraction of mask tokens"
        pack.reject(model_name, reason, (tokens == config.mask_token_id).any())
