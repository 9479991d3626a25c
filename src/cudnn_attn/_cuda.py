"""The CUDA state that a launch depends on, and what a GPU can run."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

OLDEST_SM = 80


# The private calls below are several times cheaper than the public ones, and Inductor uses them.
def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch._C._cuda_isCurrentStreamCapturing()


def made_current(device: torch.device) -> AbstractContextManager[None]:
    elsewhere = device.type == "cuda" and device.index != current_gpu()
    return torch.cuda.device(device) if elsewhere else nullcontext()


@cache
def sm(device: torch.device) -> int:
    """The compute capability, as 90 for 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def obstacle(device: torch.device) -> str | None:
    """Why neither fast backend can run on ``device``."""
    if device.type != "cuda" or torch.version.hip:
        return f"needs an NVIDIA GPU, and the tensors are on {device}"
    if sm(device) < OLDEST_SM:
        return f"needs an Ampere GPU (SM 8.0) or later, and {device} is SM {sm(device) / 10}"
    return None


def shared_words(count: int, device: torch.device) -> Tensor:
    """Host memory that kernels on ``device`` can write to, so that the host need never wait."""
    with torch.inference_mode(False), made_current(device):
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
