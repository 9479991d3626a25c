"""Where FlashAttention spells an option or a result in another way than ``sdpa``."""

from typing import Any

import torch
from torch import Tensor


def window(window_size: Any) -> Any:
    """Any negative side is open. What is no pair goes on to ``sdpa``, which says why."""
    if type(window_size) is tuple and window_size == (-1, -1):
        return None
    is_array = getattr(window_size, "shape", None) == (2,)
    if not (is_array or (isinstance(window_size, tuple | list) and len(window_size) == 2)):
        return window_size
    left, right = window_size
    return None if left is None or left < 0 else left, None if right is None or right < 0 else right


def softcap(given: float | None) -> float | None:
    return None if given is None or given <= 0 else given


def head_major(lse: Tensor) -> Tensor:
    """A row that sees no key has ``+inf`` there."""
    return lse.masked_fill(lse.isneginf(), torch.inf).mT.contiguous()
