"""Attention for PyTorch on NVIDIA's cuDNN frontend."""

from ._api import explain, plan, sdpa
from ._cache import CacheStats, plan_cache
from ._dispatch import Explanation
from ._errors import (
    FallbackWarning,
    PlanMissError,
    RebuildWarning,
    UnsupportedError,
    WrongPlanWarning,
)
from ._faults import check_errors
from ._kv_cache import append_kv
from ._merge import merge
from ._packing import Packing
from ._planned import Plan
from ._version import __version__

__all__ = [
    "CacheStats",
    "Explanation",
    "FallbackWarning",
    "Packing",
    "Plan",
    "PlanMissError",
    "RebuildWarning",
    "UnsupportedError",
    "WrongPlanWarning",
    "__version__",
    "append_kv",
    "check_errors",
    "explain",
    "merge",
    "plan",
    "plan_cache",
    "sdpa",
]
