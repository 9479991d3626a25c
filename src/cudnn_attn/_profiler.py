"""Ranges for PyTorch's profiler, made only while it runs."""

from contextlib import AbstractContextManager, nullcontext

import torch

is_on = torch._C._autograd._profiler_enabled


def marked(name: str) -> AbstractContextManager[object]:
    return torch.profiler.record_function(f"cudnn_attn: {name}") if is_on() else nullcontext()
