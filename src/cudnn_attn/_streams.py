"""GPU tensors that outlive a call, and so may be read on any stream or by a CUDA graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._cuda import current_stream, is_capturing

_GUARD_ATTRIBUTE = "_cudnn_attn_guard"  # on the tensor, so that a compiled graph passes it along

# By id. A CUDA graph may be replayed at any later time, and does not report its destruction.
_captured_tensors: dict[int, Tensor] = {}


@dataclass(slots=True)
class _Guard:
    written: torch.cuda.Event
    ordered_streams: set[int]  # those whose later work follows that event


def publish(x: Tensor) -> Tensor:
    """Record that the current stream has written ``x``, which nothing may write again."""
    if x.is_cuda and not _is_symbolic(x) and not is_capturing(x.device):
        written = torch.cuda.current_stream(x.device).record_event()
        setattr(x, _GUARD_ATTRIBUTE, _Guard(written, {current_stream(x.device)}))
    return x


def acquire(x: Tensor) -> Tensor:
    """If ``x`` was published, make it safe to read on the current stream, however soon it dies."""
    if torch.compiler.is_dynamo_compiling():
        return x
    guard: _Guard | None = getattr(x, _GUARD_ATTRIBUTE, None)
    if guard is None:
        return x
    device = x.device
    if is_capturing(device):  # torch.cuda.graph has synchronized, and a capture cannot wait
        _captured_tensors[id(x)] = x
    elif (stream_id := current_stream(device)) not in guard.ordered_streams:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(guard.written)
        x.record_stream(stream)
        guard.ordered_streams.add(stream_id)
    return x


def _is_symbolic(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(x) is not Tensor
