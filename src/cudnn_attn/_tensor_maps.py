"""Hopper's tensor maps: kernel parameters by which the copy engine (TMA) moves whole blocks."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

_RANK, _SIZE, _ELEMENT_BYTES = 4, 128, 2
_UINT16, _L2_PROMOTION_128 = 1, 2
_SHAPE_AND_STRIDES = struct.Struct(f"{_RANK}i{_RANK}q")
_UNIT_STEPS = (ctypes.c_uint32 * _RANK)(*[1] * _RANK)


class View(NamedTuple):
    """A tensor of 16-bit elements, with its innermost axis last."""

    argument: int  # the index of its address among the kernel's arguments
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class TensorMap:
    """The memory of one such parameter. A launch copies it, so the next may rewrite it."""

    def __init__(
        self, driver: ctypes.CDLL, driver_version: int, *, block: Sequence[int], swizzle: int
    ) -> None:
        self._driver, self._swizzle, self._old_driver = driver, swizzle, driver_version <= 13010
        self._block = (ctypes.c_uint32 * _RANK)(*reversed(block))
        memory = ctypes.create_string_buffer(2 * _SIZE + _SHAPE_AND_STRIDES.size)
        skip = -ctypes.addressof(memory) % _SIZE
        self._words = (ctypes.c_uint64 * (len(memory) // 8 - _SIZE // 8)).from_buffer(memory, skip)
        sizes = [_SIZE, *[4] * _RANK, *[8] * _RANK]  # Triton adds the shape and the strides
        self.parameters = [
            ctypes.addressof(self._words) + sum(sizes[:i]) for i in range(len(sizes))
        ]
        self._view: View | None = None

    def point_at(self, view: View, address: int) -> int:
        """Returns the driver's status."""
        words, pointer = self._words, ctypes.c_void_p(address)
        if view == self._view:
            return self._driver.cuTensorMapReplaceAddress(words, pointer)
        _, shape, strides = view
        sizes = (ctypes.c_uint64 * _RANK)(*shape[::-1])
        steps = (ctypes.c_uint64 * (_RANK - 1))(*[_ELEMENT_BYTES * n for n in strides[-2::-1]])
        status = self._driver.cuTensorMapEncodeTiled(
            *(words, _UINT16, _RANK, pointer, sizes, steps, self._block, _UNIT_STEPS),
            *(0, self._swizzle, _L2_PROMOTION_128, 0),  # no interleaving, and zeros past the end
        )
        # Up to CUDA 13.1, the driver sets a flag that CUTLASS and Triton clear for small tensors.
        last = sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])
        if self._old_driver and _ELEMENT_BYTES * last + 1 < 128 * 1024:
            words[1] &= ~(1 << 21)
        _SHAPE_AND_STRIDES.pack_into(words, _SIZE, *shape, *strides)
        self._view = None if status else view
        return status
