"""Checks of the tensors that a caller hands to ``Plan.run``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._memory import ALIGNMENT, check_not_negated, check_unwrapped
from ._workspace import REGION_ALIGNMENT


class Buffer:
    """What one tensor has to look like."""

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        alignment: int = ALIGNMENT,
    ) -> None:
        self._name, self._alignment = name, alignment
        self._wanted = tuple(shape), tuple(strides), dtype, device

    @staticmethod
    def like(name: str, sample: Tensor) -> "Buffer":
        alignment = 1 if sample.data_ptr() % ALIGNMENT else ALIGNMENT
        return Buffer(name, sample.shape, sample.stride(), sample.dtype, sample.device, alignment)

    def allocate(self) -> Tensor:
        shape, strides, dtype, device = self._wanted
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def address_of(self, x: Tensor) -> int:
        """Raises unless ``x`` fits."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{self._name} must be a torch.Tensor, got {type(x).__name__}")
        found, address = (x.shape, x.stride(), x.dtype, x.device), x.data_ptr()
        if not address:
            check_unwrapped(self._name, x)
        check_not_negated(self._name, x)
        if address % self._alignment == 0 and (found == self._wanted or self._lies_alike(x)):
            return address
        shape, strides, dtype, device = self._wanted
        raise ValueError(
            f"{self._name} must be {dtype} on {device} with the shape {shape} and the strides "
            f"{strides}, at a multiple of {self._alignment} bytes; got {x.dtype} on {x.device} "
            f"with {tuple(x.shape)} and {x.stride()}, at {address:#x}"
        )

    def _lies_alike(self, x: Tensor) -> bool:
        """An axis of size 1, or of an empty tensor, may carry any stride."""
        shape, strides, dtype, device = self._wanted
        if (x.shape, x.dtype, x.device) != (shape, dtype, device):
            return False
        axes = zip(shape, strides, x.stride(), strict=True)
        return 0 in shape or all(size == 1 or wanted == found for size, wanted, found in axes)


def check_no_overlap(outputs: dict[str, tuple[int, int]], inputs: dict[str, Tensor]) -> None:
    """``outputs`` maps each written buffer to its address and its size in bytes."""
    for name, (start, size) in outputs.items():
        for other, (other_start, other_size) in outputs.items():
            if other != name and max(start, other_start) < min(
                start + size, other_start + other_size
            ):
                raise ValueError(f"{name} must not share memory with {other}")
        for other, x in inputs.items():
            axes = [(step * x.itemsize, n) for step, n in zip(x.stride(), x.shape, strict=True)]
            axes = sorted(((step, n) for step, n in axes if step), reverse=True)
            offset = start - x.data_ptr()
            if size and x.numel() and _intersects([*axes, (1, x.itemsize)], offset, offset + size):
                raise ValueError(f"{name} must not share memory with {other}")


def _intersects(axes: Sequence[tuple[int, int]], start: int, stop: int) -> bool:
    """Whether an array at 0, with these strides and sizes, has a byte in ``[start, stop)``."""
    if not axes:
        return start <= 0 < stop
    (stride, size), *inner = axes
    inner_extent = sum(step * (n - 1) for step, n in inner)
    first, last = max(-((inner_extent - start) // stride), 0), min((stop - 1) // stride, size - 1)
    return any(
        _intersects(inner, start - i * stride, stop - i * stride) for i in range(first, last + 1)
    )


def aligned_workspace(given: Tensor, size: int, device: torch.device) -> Tensor:
    """``given`` as bytes, from its first aligned address on."""
    if not isinstance(given, Tensor):
        raise TypeError(f"workspace must be a torch.Tensor, got {type(given).__name__}")
    check_unwrapped("workspace", given)
    if given.nbytes < size or given.device != device or not given.is_contiguous():
        raise ValueError(
            f"workspace must be {size} contiguous bytes on {device} for this call, got "
            f"{given.nbytes} on {given.device} with the strides {given.stride()}"
        )
    if given.dtype != torch.uint8 or given.ndim != 1:
        given = given.view(-1).view(torch.uint8)
    skip = -given.data_ptr() % REGION_ALIGNMENT
    return given[skip:] if skip else given
