"""After ``register()``, models of transformers take ``attn_implementation="cudnn_attn"``."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._hooks import install_hooks
from ._mask import make_mask
from ._scope import SPLIT_DOCUMENTS

__all__ = ["register"]


def register(
    name: str = "cudnn_attn", *, skip_padding: bool = False, split_documents: bool = True
) -> None:
    """Add the implementation to transformers, for the whole process.

    Args:
        name: What to pass as ``attn_implementation``.
        skip_padding: A promise that nothing reads the hidden states of a language model's masked
            tokens. Padding then gets no attention, as with FlashAttention.
        split_documents: Whether ``position_ids`` that restart split a row into documents. If
            False, only ``cu_seq_lens_q`` does.
    """
    if any(part in name for part in ("flash", "sdpa", "flex_attention", "eager", "|", "/")):
        raise ValueError(
            f"transformers reads {name!r} as another implementation: pick another name"
        )
    AttentionInterface.register(name, attention)
    # Without a mask function of the same name, transformers drops the padding.
    AttentionMaskInterface.register(name, partial(make_mask, skip_padding=skip_padding))
    SPLIT_DOCUMENTS[name] = split_documents
    install_hooks()
