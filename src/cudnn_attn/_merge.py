"""``merge``: attention over disjoint sets of keys, joined by their ``lse``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._terms import check_plain_tensor


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Turn the ``(out, lse)`` of the same queries over disjoint keys into that over their union.

    Args:
        outs: Tensors of one shape and dtype, or one tensor with them stacked on its first axis.
        lses: One for each, with the shape ``out.shape[:-1]``. Where it is ``-inf``, that ``out``
            is ignored, whatever it holds.

    Returns:
        ``(out, lse)`` in the dtypes that came. Gradients flow to every input from both. A row that
        is empty in every part has ``out = 0`` and ``lse = -inf``.
    """
    parts, logs = _checked("outs", outs), _checked("lses", lses)
    _check_agreement(parts, logs)
    accumulator = torch.promote_types(
        torch.promote_types(parts[0].dtype, logs[0].dtype), torch.float32
    )
    stacked = torch.stack(logs).to(accumulator)
    empty = stacked.isneginf()
    # Those rows take a detour through 0, or their gradients would be NaN.
    all_empty = empty.all(0)
    stacked = stacked.masked_fill(all_empty, 0)
    weights, lse = stacked.softmax(0)[..., None], stacked.logsumexp(0)
    out = torch.where(empty[0, ..., None], 0, parts[0]) * weights[0]
    for index, part in enumerate(parts[1:], 1):
        out = out.addcmul(torch.where(empty[index, ..., None], 0, part), weights[index])
    return out.to(parts[0].dtype), lse.masked_fill(all_empty, -torch.inf).to(logs[0].dtype)


def _checked(name: str, given: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if not isinstance(given, list | tuple) and not (isinstance(given, Tensor) and given.ndim):
        raise TypeError(f"{name} must be a list of tensors, got a {type(given).__name__}")
    tensors = list(given)
    for x in tensors:
        check_plain_tensor(f"each of {name}", x)
        if not x.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {x.dtype}")
        if x.dtype != tensors[0].dtype:
            raise TypeError(f"{name} must have one dtype, got {tensors[0].dtype} and {x.dtype}")
    return tensors


def _check_agreement(outs: list[Tensor], lses: list[Tensor]) -> None:
    if len(outs) != len(lses) or not outs:
        raise ValueError(
            f"merge needs one lse for each out, and at least one, got {len(outs)} outs and "
            f"{len(lses)} lses"
        )
    shape, device = outs[0].shape, outs[0].device
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if not shape or out.shape != shape or lse.shape != shape[:-1]:
            raise ValueError(
                f"each out must have the shape {tuple(shape)} and each lse {tuple(shape[:-1])}, "
                f"got {tuple(out.shape)} and {tuple(lse.shape)} at index {index}"
            )
        if out.device != device or lse.device != device:
            raise ValueError(
                f"outs and lses must all be on {device}, got {out.device} and {lse.device} at "
                f"index {index}"
            )
