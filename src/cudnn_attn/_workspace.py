"""Scratch memory for the length of one launch.

It comes from PyTorch's caching allocator on the current stream. That is safe across streams,
threads and CUDA graphs, and returns the memory to the model; a buffer kept for good is neither.
"""

import threading
from collections.abc import Container

import torch
from torch import Tensor

from ._memory import Layout, Operand
from ._request import Request

REGION_ALIGNMENT = 256


def padded(size: int) -> int:
    return size + -size % REGION_ALIGNMENT


class Regions:
    """Lays out several buffers in one workspace."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        """Return the new region's offset."""
        offset = self.size
        self.size += padded(size)
        return offset


def region(scratch: Tensor, offset: int, x: Operand, layout: Layout, dtype: torch.dtype) -> Tensor:
    """The compact tensor ``x``, lying at ``offset`` in a workspace."""
    memory = scratch[offset : offset + x.elements * dtype.itemsize]
    return memory.view(dtype).as_strided(*x.geometry(layout))


class Copies:
    """Stand-ins, in a workspace, for tensors that a kernel cannot use where they lie."""

    def __init__(self, wanted: dict[str, Operand], request: Request, regions: Regions) -> None:
        self.wanted, self._request = wanted, request
        self._offsets = [
            regions.reserve(x.elements * request.dtype.itemsize) for x in wanted.values()
        ]

    def make(
        self, scratch: Tensor, tensors: dict[str, Tensor], unread: Container[str] = ()
    ) -> dict[str, Tensor]:
        """Each holds its tensor's values, unless ``unread``. Zeros pad a wider head dim."""
        copies = {}
        for (name, wanted), offset in zip(self.wanted.items(), self._offsets, strict=True):
            kind = self._request.layout_of(name), self._request.dtype
            copy = copies[name] = region(scratch, offset, wanted, *kind)
            if name not in unread:
                dim = tensors[name].shape[-1]
                copy[..., :dim] = tensors[name]
                if wanted.dim > dim:
                    copy[..., dim:] = 0
        return copies


class WorkspaceAllocator:
    def __init__(self) -> None:
        self.peak_bytes = 0
        self._lock = threading.Lock()

    def allocate(self, size: int, device: torch.device) -> Tensor:
        # An empty tensor has a null pointer, which cuDNN may refuse.
        buffer = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        if size > self.peak_bytes:
            self._raise_peak(size)
        return buffer

    def untyped(self, size: int, device: torch.device) -> torch.UntypedStorage:
        """In half the time, for a launch that needs only the address."""
        storage = torch.UntypedStorage(size, device=device)
        if size > self.peak_bytes:
            self._raise_peak(size)
        return storage

    def _raise_peak(self, size: int) -> None:
        with self._lock:
            self.peak_bytes = max(self.peak_bytes, size)

    def reset_peak(self) -> None:
        with self._lock:
            self.peak_bytes = 0


allocator = WorkspaceAllocator()
