"""The launch of the kernel in ``append``."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _faults, _kernel
from ..._cuda import is_capturing
from ..._errors import PlanMissError
from ..._memory import ALIGNMENT, Operand
from ..device_lengths import LENGTH_POINTERS, located, located_pages

_TENSORS = ("k_cache", "v_cache", "k", "v")
_ELEMENTS, _MOST_PROGRAMS = 4096, 512  # each program checks the whole call


class Constants(NamedTuple):
    dim: int
    dim_v: int
    contiguous: bool  # every head dim is innermost
    vectors: int  # in each block


def kernel_for(itemsize: int, constants: Constants, multiple: int, aligned: bool) -> _kernel.Kernel:
    pointers = {f"{name}.address": f"i{8 * itemsize}" for name in _TENSORS}
    multiples = dict.fromkeys(pointers, ALIGNMENT if aligned else itemsize)
    multiples |= dict.fromkeys(_TENSORS, multiple)
    pointers |= dict(LENGTH_POINTERS) | {"of_new.address": "i8", "pages.address": "i8"}
    return _kernel.Kernel(
        f"{__package__}.append",
        "append",
        tuple(pointers.items()),
        (("C", constants),),
        tuple(multiples.items()),
        warps=8,
    )


class Launch:
    """``operands`` are the two caches, and then the new keys and values."""

    def __init__(
        self,
        operands: Sequence[Operand],
        itemsize: int,
        device: torch.device,
        *,
        packed: bool,
        sequences: int,
        capacity: int,
        paged: bool,
    ) -> None:
        cache, _, new, _ = operands
        dims = new.dim, operands[3].dim
        vectors = max(_ELEMENTS >> (max(dims) - 1).bit_length(), 1)
        strides = [n for x in operands for n in x.strides[:3]]
        aligned = all(x.aligned for x in operands)
        multiple = math.gcd(ALIGNMENT // itemsize, *strides) if aligned else 1
        steps = [x.strides[3] for x in operands]
        constants = Constants(*dims, set(steps) == {1}, vectors)
        kernel = kernel_for(itemsize, constants, multiple, aligned)
        self._kernel = _loaded(kernel, device)
        blocks = new.batch * new.tokens * new.heads // vectors + 1
        self._grid = min(blocks, _MOST_PROGRAMS), 1, 1
        self._vectors = [n for x in operands for n in (0, *x.strides[:3])]
        self._limits = (new.tokens,) * 2, (capacity,) * 2
        batch = packed, sequences, new.heads, cache.tokens * paged
        self._rest = cache.batch, _faults.box_of(device).address, 0, *batch, *steps

    def __call__(
        self, tensors: Sequence[Tensor], of_new: Tensor | None, of_kv: Tensor, table: Tensor | None
    ) -> None:
        vectors, (limits_new, limits_kv) = self._vectors.copy(), self._limits
        vectors[::4] = map(Tensor.data_ptr, tensors)
        given = *located(of_new), *limits_new, *located(of_kv), *limits_kv, 0, 0, 0, 0
        self._kernel(self._grid, (*vectors, *given, *located_pages(table), *self._rest))


@cache
def _loaded(kernel: _kernel.Kernel, device: torch.device) -> _kernel.Launcher:
    if is_capturing(device):
        raise PlanMissError(
            "append_kv cannot load its kernel during CUDA graph capture: run it once before"
        )
    return _kernel.load([kernel], device).launchers[0]
