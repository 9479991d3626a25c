"""FLOP counts for ``FlopCounterMode``. As PyTorch's do, they ignore masks and padding."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ._lengths import is_traced
from ._memory import Layout, to_bhsd


def add_to_active_counters(formulas: dict[Any, Any]) -> None:
    """Registering ahead of time would import Triton, which PyTorch's counter module does."""
    if (module := sys.modules.get("torch.utils.flop_counter")) is not None:
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
                counter.flop_registry = formulas | counter.flop_registry


def count_scores(
    q: Tensor,
    k: Tensor,
    layouts: Sequence[Layout],
    cu_seqlens: Tensor | None,
    lengths_kv: Tensor | None,
    is_cache: bool,
) -> int:
    """The query-key pairs of all heads. ``lengths_kv`` is cumulative unless ``is_cache``."""
    (batch, heads, queries, _), (_, _, keys, _) = map(to_bhsd, (q.shape, k.shape), layouts)
    given = [x for x in (cu_seqlens, lengths_kv) if x is not None]
    if not given or any(x.is_meta or is_traced(x) for x in given):
        return batch * heads * queries * keys
    # The keys' lengths come last. They are the queries' if only those are given.
    key_counts = given[-1].cpu().long() if is_cache else given[-1].cpu().long().diff()
    query_counts = queries if cu_seqlens is None else cu_seqlens.cpu().diff()
    return heads * int((query_counts * key_counts).sum())
