"""The state of the model whose `forward` is running in this thread.

Masks copy the pack from here, so a checkpointed layer does not need the scope to recompute.
"""

import threading
from typing import Any

import torch

from ._pack import Pack

SPLIT_DOCUMENTS: dict[str, bool] = {}
"""The `split_documents` argument of each registered name."""


def get_split_documents(config: Any) -> bool | None:
    """None if `config` selects another attention implementation."""
    return SPLIT_DOCUMENTS.get(getattr(config, "_attn_implementation", ""))


def is_text_config(config: Any) -> bool:
    """False for a vision or audio tower."""
    return hasattr(config, "vocab_size")


class Scope:
    def __init__(self, model_name: str) -> None:
        self.model_name = model_name  # of the outermost model, which the caller knows
        self.pack: Pack | None = None
        self.masks: list[Any] = []  # those built for `pack`, here or in a nested model
        self.padding: torch.Tensor | None = None  # the attention_mask beside packed position_ids
        self.split_documents = True
        self.has_cross_attention = False
        self.position_ids: Any = None  # already searched for a pack
        self.searches_nested = True  # a nested model's position_ids may come from the caller
        self.foreign_cu_seqlens: Any = None  # left for a text model with another implementation

    def match_pack(self, config: Any, batch_size: int, token_count: int) -> bool:
        """Whether a module with this `config` runs on the pack. Rejects text of another shape."""
        if self.pack is None or not is_text_config(config):
            return False
        if self.pack.starts.shape == (batch_size, token_count):
            return True
        self.pack.reject(self.model_name, "it adds, removes or regroups tokens")
        return False

    def check_layer(
        self,
        module: torch.nn.Module,
        batch_size: int,
        query_count: int,
        key_count: int,
        has_tensor_mask: bool,
    ) -> None:
        """Reject self-attention over the pack whose mask is not derived from one of `masks`."""
        if self.pack is None or self.has_cross_attention or query_count != key_count:
            return
        is_derived = has_tensor_mask and any(mask.tensor is not None for mask in self.masks)
        if not is_derived and self.match_pack(
            getattr(module, "config", None), batch_size, key_count
        ):
            reason = f"{type(module).__name__} gets no mask from transformers.masking_utils"
            self.pack.reject(self.model_name, reason)


class _ScopeHolder:
    def __init__(self) -> None:
        self.scope: Scope | None = None


class _State(threading.local):
    """TorchDynamo cannot trace a ContextVar, and at a graph break it loses a write to a
    thread-local attribute. It does replay a write to an object that the attribute holds.
    """

    def __init__(self) -> None:
        self.current = _ScopeHolder()


state = _State()
