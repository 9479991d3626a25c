"""Whether all ranks passed the same lengths, found without synchronizing with a GPU."""

from typing import Any

import torch
from torch import Tensor

from .. import Packing, _faults
from .._lengths import integer_tensor, send
from .._request import LENGTH_ARGUMENTS
from ._ranks import Ranks

_MODULUS, _MULTIPLIER = 2**31 - 1, 1_103_515_245


def find_mismatch(options: dict[str, Any], ranks: Ranks, device: torch.device) -> Tensor | None:
    """``(1,)``: whether the lengths differ between ranks. None if the host knows that they do not.

    An eager call on the CPU raises. One on a GPU posts the error for a later call to raise.
    """
    given = [(name, options[name]) for name in LENGTH_ARGUMENTS if name in options]
    if ranks.count == 1 or not given:
        return None
    checksums = [send(_compute_checksum(name, x), device) for name, x in given]
    # One number, however many arguments a rank passed.
    gathered = ranks.gather_stacked(_compute_checksum("checksums", torch.cat(checksums)))
    differs = (gathered != gathered[0]).flatten()
    is_mismatch = differs.any(0, keepdim=True)
    if torch.compiler.is_compiling():
        return is_mismatch
    rank = differs.int().argmax(0, keepdim=True)
    fault = _faults.fault_tensor(_faults.RANKS_DIFFER, 0, rank, 0, 0, 0, 0)
    if not _can_read(device):
        _faults.box_of(device).post(fault, is_mismatch)
        return is_mismatch
    if is_mismatch:
        raise ValueError(str(_faults.Fault(*fault.tolist())))
    return None


def fill_nan_if(is_mismatch: Tensor, result: Any) -> Any:
    """``result`` is ``out`` or ``(out, lse)``."""
    if isinstance(result, tuple):
        return tuple([fill_nan_if(is_mismatch, x) for x in result])
    return result * torch.where(is_mismatch[0], torch.nan, 1)  # the gradients become NaN too


def _can_read(device: torch.device) -> bool:
    return device.type != "cuda"


def _compute_checksum(name: str, lengths: Any) -> Tensor:
    """``(1,)``: a hash of the values and their indices, on the device of ``lengths``."""
    values = lengths.cu_seqlens if isinstance(lengths, Packing) else integer_tensor(name, lengths)
    index = torch.arange(1, values.shape[0] + 1, device=values.device)
    mixed = (values.long() % _MODULUS + index * _MULTIPLIER) % _MODULUS
    return (mixed * mixed % _MODULUS * mixed % _MODULUS).sum(0, keepdim=True)
