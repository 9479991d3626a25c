"""What a model's code says of its attention module, worked out once for each class."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

_HANDLED = {
    "dropout",
    "scaling",
    "softcap",
    "s_aux",
    "position_bias",
    "sliding_window",
    "is_causal",
}
# Sparse attention, continuous batching, and the weights. The eager functions do not name these.
_REFUSED = (
    "indices",
    "block_indices",
    "head_mask",
    "read_index",
    "write_index",
    "output_attentions",
)
_OF_SELF_ATTENTION = {
    *("self", "hidden_states", "attention_mask", "position_embeddings", "position_ids"),
    *("past_key_values", "cache", "use_cache", "output_attentions", "kwargs"),
}


Traits = tuple[tuple[str, ...], bool, bool, bool, bool]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def traits_of(module: type) -> Traits:
    """A plain tuple, for the compiler's sake:

    1. The keywords that change the result, and that ``sdpa`` has no option for.
    2. Whether some implementation reads its ``is_causal``, so that it can be believed.
    3. Whether it is self-attention, since it cannot be handed another sequence.
    4. Whether it is in a causal language model, and 5. in a masked one. Those themselves read
       nothing from their padding. Other models do: SigLIP pools its last slot.
    """
    return _read(module)


@cache
def _read(module: type) -> Traits:
    names = vars(sys.modules[module.__module__]) if module.__module__ in sys.modules else {}
    eager = names.get("eager_attention_forward")
    # The first five are the module, q, k, v and the mask.
    parameters = list(inspect.signature(eager).parameters.values())[5:] if eager else []
    named = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    models: list[Any] = [
        x
        for x in names.values()
        if isinstance(x, type) and issubclass(x, PreTrainedModel) and x is not PreTrainedModel
    ]
    unpadding = [model for model in models if model._supports_flash_attn]
    forward = getattr(module, "forward", None)
    return (
        (*_REFUSED, *(name for name in named if name not in _HANDLED)),
        all(model._supports_flash_attn or model._supports_sdpa for model in models),
        forward is not None
        and _OF_SELF_ATTENTION.issuperset(inspect.signature(forward).parameters),
        any(issubclass(model, GenerationMixin) for model in unpadding),
        any(model.__name__.endswith("ForMaskedLM") for model in unpadding),
    )
