"""Refusals of what autograd would otherwise take for zero, and of ``torch.func``."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_tangents(*given: object) -> None:
    if forward_ad._current_level < 0:
        return
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in given):
        raise NotImplementedError(
            "cudnn_attn has no forward-mode derivative, got a tensor with a tangent"
        )


def refuse_transforms() -> None:
    """Their tensors have no memory of their own for a kernel to read."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "cudnn_attn does not run under the transforms of torch.func: fold vmap's axis into "
            "the batch, and take gradients with torch.autograd.grad"
        )


def refuse_twice(ctx: Any = None, *grad_outputs: Any) -> None:
    raise RuntimeError("cannot differentiate twice: cudnn_attn.sdpa has no second derivative")


def refuse_create_graph(gradient: Tensor | None) -> None:
    """A hook for where the gradient's graph would be cut further on."""
    if torch.is_grad_enabled():
        refuse_twice()


class Final(torch.autograd.Function):
    """``apply(function, *arguments)`` gives gradients that raise if they are differentiated.

    PyTorch's ``once_differentiable`` cuts them off from the saved tensors, so that a Hessian
    comes out as zeros.
    """

    @staticmethod
    def forward(ctx: Any, function: Any, *arguments: Any) -> Any:
        return function(*arguments)

    backward = staticmethod(refuse_twice)
