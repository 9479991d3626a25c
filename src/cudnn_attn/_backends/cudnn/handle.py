"""cuDNN handles. One must never serve two threads at once, nor two devices."""

import threading
import weakref
from collections import defaultdict
from typing import Any

import cudnn
import torch

from ..._cuda import current_stream

# A plan may outlive the thread whose handle built it, so handles are passed on, never destroyed.
_idle: defaultdict[int, list[Any]] = defaultdict(list)
_idle_lock = threading.Lock()


class _Lease:
    """A thread's hold on a handle, which ends with the thread."""

    def __init__(self, index: int) -> None:
        # A new thread, such as autograd's, has no CUDA context until something binds one.
        torch.cuda.set_device(index)
        with _idle_lock:
            idle = _idle[index]
            self.handle = idle.pop() if idle else cudnn.create_handle()
        weakref.finalize(self, idle.append, self.handle)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.leases: dict[int, _Lease] = {}


_thread = _ThreadState()


def current_handle(device: torch.device) -> Any:
    """This thread's handle on PyTorch's current stream. A first call makes ``device`` current."""
    lease = _thread.leases.get(device.index)
    if lease is None:
        lease = _thread.leases[device.index] = _Lease(device.index)
    cudnn.set_stream(lease.handle, current_stream(device))
    return lease.handle
