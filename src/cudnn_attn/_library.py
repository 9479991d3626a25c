"""Registers the library's operators with PyTorch."""

from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet

from ._derivatives import refuse_tangents

_OWN = torch.library.Library("cudnn_attn", "FRAGMENT")

# Results follow their inputs' memory order, so the compiler must not change that order.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def define(
    name: str, schema: str, real: Any, fake: Any, backward: Any = None, save: Any = None
) -> None:
    name = f"cudnn_attn::{name}"
    torch.library.define(name, schema, tags=_TAGS)
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)
    if backward:
        torch.library.register_autograd(name, backward, setup_context=save)
        for device in ("CPU", "CUDA"):
            _skip_idle_autograd(name, real, device)


def _skip_idle_autograd(name: str, real: Any, device: str) -> None:
    """Compiled graphs need no autograd, whose layer would send each call round once more."""
    key = f"Autograd{device}"
    usual = torch.library.get_kernel(name, key)
    own, below = (DispatchKeySet(getattr(DispatchKey, each)) for each in (key, device))
    plain = (own | below).raw_repr()  # no mode, subclass or transform has a turn

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        refuse_tangents(*arguments)  # PyTorch's layer would drop them
        idle = not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments))
        if idle and keys.raw_repr() == plain:
            return real(*arguments)
        return usual.call_boxed(keys, *arguments)

    _OWN.impl(name, kernel, key, with_keyset=True)
