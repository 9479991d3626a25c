"""Whether this machine can run cuDNN attention at all, and on what."""

from functools import cache
from typing import NamedTuple

import torch

from ... import _cuda
from .frontend import FRONTEND_REQUIREMENT, describe_missing_build, import_frontend

OLDEST_CUDNN = 91900


class Gpu(NamedTuple):
    sm: int  # compute capability, as 90 for 9.0
    cudnn_version: int  # as 91900 for 9.19.0

    @property
    def is_hopper(self) -> bool:
        return self.sm == 90


@cache
def gpu(device: torch.device) -> Gpu:
    return Gpu(_cuda.sm(device), import_frontend().backend_version())


def versions(found: Gpu) -> tuple[str, str]:
    return f"cuDNN {dotted(found.cudnn_version)}", f"frontend {import_frontend().__version__}"


def dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@cache
def obstacle(device: torch.device) -> str | None:
    if reason := _cuda.obstacle(device):
        return reason
    try:
        found = gpu(device)
    except Exception as error:  # a broken install can raise anything
        advice = describe_missing_build() or f'pip install "{FRONTEND_REQUIREMENT}"'
        return f"the cuDNN frontend did not load ({error}): {advice}"
    if found.cudnn_version < OLDEST_CUDNN:
        return (
            f"needs cuDNN {dotted(OLDEST_CUDNN)} or later, and {dotted(found.cudnn_version)} is "
            "loaded: run cudnn-attn check"
        )
    return None
