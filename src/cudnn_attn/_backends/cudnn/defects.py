"""Calls that cuDNN accepts and gets wrong on some GPUs and versions. They go to another backend.

Defects that another graph avoids everywhere are in ``specs`` and ``placement``. ``docs/cudnn.md``
lists both kinds.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from ..._request import Request
from .environment import Gpu


class Defect(NamedTuple):
    sm: Container[int]
    cudnn_versions: range
    condition: Callable[[Request], bool]
    reason: str
    source: str

    def affects(self, request: Request, gpu: Gpu) -> bool:
        in_range = gpu.sm in self.sm and gpu.cudnn_version in self.cudnn_versions
        return in_range and self.condition(request)


def _before(version: int) -> range:
    return range(version)


def _since(version: int) -> range:
    return range(version, 10**6)


def _packed_backward(request: Request) -> bool:
    return request.backward is not None and request.form == "packed"


def _skips_key_tiles(request: Request) -> bool:
    ragged_backward = request.backward is not None and request.form != "dense"
    return ragged_backward and request.q.dim > 192 and 64 < request.v.dim <= 128


_SM_8X, _SM_10X, _SM_12X = range(80, 90), range(100, 110), range(120, 130)
_FRONTEND = "nvidia-cudnn-frontend 1.36.0"

DEFECTS = (
    Defect(
        sm=(*_SM_8X, *_SM_12X),
        cudnn_versions=_since(91801),
        condition=_packed_backward,
        reason="has no packed backward in linear memory on SM 8.x and 12.x",
        source=f"{_FRONTEND}, node/scaled_dot_product_flash_attention.h",
    ),
    Defect(
        sm=(90,),
        cudnn_versions=_before(92501),
        condition=_skips_key_tiles,
        reason="has wrong gradients for D > 192 with 64 < Dv <= 128 on SM 9.0 before cuDNN 9.25.1",
        source=f"{_FRONTEND}, sdpa/bwd/backend_guard.py",
    ),
    Defect(
        sm=_SM_10X,
        cudnn_versions=range(92301, 92900),
        condition=lambda request: request.q.dim <= 128 < request.v.dim,
        reason="is wrong for D <= 128 < Dv on SM 10.x from cuDNN 9.23.1 to 9.28",
        source=f"{_FRONTEND}, sdpa/fwd/backend_guard.py",
    ),
    Defect(
        sm=range(100, 130),  # seen on SM 10.0; later versions have other faults in decoding
        cudnn_versions=_since(91900),
        condition=lambda request: request.q.tokens == 1 and request.form != "packed",
        reason="decodes wrongly on Blackwell",
        source=f"github.com/pytorch/pytorch/pull/194927; {_FRONTEND}, sdpa/fwd/backend_guard.py",
    ),
    Defect(
        sm=_SM_12X,  # seen on SM 12.0, whose engine the others share
        cudnn_versions=_before(92600),
        condition=lambda request: request.form != "dense",
        reason="crashes on empty sequences on SM 12.x before cuDNN 9.26",
        source=f"{_FRONTEND}, sdpa/fwd/backend_guard.py",
    ),
    Defect(
        sm=(100, 103),
        cudnn_versions=range(92500, 93000),
        condition=lambda request: request.form != "dense" and request.sequences > 4096,
        reason="launches at most 4096 sequences on SM 10.0 and 10.3 from cuDNN 9.25 to 9.29",
        source=f"{_FRONTEND}, sdpa/fwd/backend_guard.py and sdpa/bwd/backend_guard.py",
    ),
    Defect(
        sm=(*_SM_8X, *_SM_12X),  # seen on SM 8.0 and 8.9, whose engine the others share
        cudnn_versions=_since(91900),
        # A general plan may round any more up to 65,536, which is one too many.
        condition=lambda request: request.form == "packed" and request.sequences > 49152,
        reason="takes at most 49,152 packed sequences on SM 8.x and 12.x",
        source=f"{_FRONTEND}, sdpa/fwd/backend_guard.py",
    ),
)
