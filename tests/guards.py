"""Bands of NaN around each buffer. A stray read spoils a result, and a stray write shows here."""

import os

import torch

from cudnn_attn._workspace import allocator

# In bytes. Under compute-sanitizer there are none, since they would hide a stray read from it.
BAND = 0 if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ else 1 << 16

_empty = torch.empty


def wrap_allocations(monkeypatch, wrap):
    """Each way in which the library gets uninitialised memory goes through ``wrap(allocate)``."""
    for owner, name in (
        (torch, "empty"),
        (torch, "empty_strided"),
        (torch.Tensor, "new_empty_strided"),
    ):
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
    monkeypatch.setattr(allocator, "untyped", allocator.allocate)


class Guards:
    def __init__(self, monkeypatch):
        self._bands, self._inputs = [], []
        wrap_allocations(monkeypatch, self._guarding)

    def around(self, x):
        """An input, moved between bands. It must not be written either."""
        moved, memory = self._rehome(x)
        memory[BAND : len(memory) - BAND] = x.new_empty(0, dtype=torch.uint8).set_(
            x.untyped_storage()
        )
        self._inputs.append((memory, memory.clone()))
        return moved

    def check(self):
        """Of all the inputs, and of what was allocated since the last check."""
        bands, self._bands = self._bands, []
        for kind in ("cpu", "cuda"):
            written = [(band != 255).any() for band in bands if band.device.type == kind]
            written += [(now != was).any() for now, was in self._inputs if now.device.type == kind]
            assert not written or not torch.stack(written).any(), "a stray write"

    def forget_inputs(self):
        self._inputs = []

    def _guarding(self, allocate):
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if x.is_meta or not x.numel():
                return x
            moved, memory = self._rehome(x)
            self._bands += memory[:BAND], memory[len(memory) - BAND :]
            return moved

        return wrapper

    def _rehome(self, x):
        size = x.untyped_storage().nbytes() + 2 * BAND
        memory = _empty(size, dtype=torch.uint8, device=x.device).fill_(255)
        offset = BAND // x.itemsize + x.storage_offset()
        return x.new_empty(0).set_(memory.untyped_storage(), offset, x.shape, x.stride()), memory
