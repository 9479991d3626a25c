"""From a mask of the keys that are tokens to ``sdpa``'s lengths."""

from typing import Any

import torch
from torch import Tensor

from .._cuda import is_capturing


def may_read(device: torch.device) -> bool:
    """Whether the host may wait for a tensor's values."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or device.type == "meta":
        return False
    return not is_capturing(device)


def padding_options(keep: Tensor, seen: Tensor | None, ends_may_differ: bool) -> dict[str, Any]:
    """Options that hide the keys where ``keep``, ``(B, S)``, is False.

    ``seen`` is its copy on the host, as far as any query sees, by which the options that hide
    nothing are left out. Unless ``ends_may_differ``, the queries face the last keys, so
    ``seqlens_kv`` is not ours to set.
    """
    values = keep if seen is None else seen
    width = values.shape[1]
    starts = _leading_padding(values)
    ends: Any = width
    lengths = {"kv_start": starts}  # even if all are 0, since a compiled step keeps its arguments
    if ends_may_differ:
        ends = width - _leading_padding(values.flip(1))
        starts = starts.minimum(ends)
        lengths = {"kv_start": starts} if seen is None or starts.any() else {}
        if seen is None or (ends < width).any():
            lengths["seqlens_kv"] = ends
    options = {name: x.to(keep.device) for name, x in lengths.items()}
    if seen is None or not seen.sum(1).equal(ends - starts):
        options["attn_mask"] = keep[:, None, None]
    return options


def _leading_padding(keep: Tensor) -> Tensor:
    return (keep.cumsum(1) == 0).sum(1)
