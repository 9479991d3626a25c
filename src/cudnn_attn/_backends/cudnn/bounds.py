"""The cost of a graph's declared sequence length, its bound.

A packed graph declares ``batch x bound`` rows and reads the true lengths on the GPU. Most engines
launch thread blocks for every declared row, so the rows that hold no token still take time.
"""

from ..._request import Request
from .. import Sizes
from .environment import Gpu

FREE_BOUND = 1 << 20

# The cuDNN versions whose Hopper engine takes no longer at FREE_BOUND than at a tight bound.
# Add a version only after `python -m benchmarks.bounds` has shown that: 9.28.1 lost it in one pass.
_FREE_FORWARD_VERSIONS = (91900, 92801)
_FREE_BACKWARD_VERSIONS = (91900,)

# Microseconds that one kernel takes for a padding row of one query head: a third of the total for
# the three helper kernels of Hopper's backward on cuDNN 9.28.1, at head dim 128.
_US_PER_ROW = 0.05e-3


def is_bound_free(request: Request, gpu: Gpu) -> bool:
    """Whether this pass was measured to ignore the bound on ``gpu``."""
    versions = _FREE_FORWARD_VERSIONS if request.backward is None else _FREE_BACKWARD_VERSIONS
    return gpu.is_hopper and gpu.cudnn_version in versions


def estimate_padding_us(request: Request, sizes: Sizes) -> float:
    """The time that an engine spends on the rows that ``sizes`` declares and ``request`` lacks."""
    q, k = request.q, request.k
    padding_q = max(sizes.sequences * sizes.seqlen_q - q.batch * q.tokens, 0)
    if request.backward is None:  # no such engine has been measured, so it is charged the total
        return q.heads * 3 * padding_q * _US_PER_ROW
    # Two kernels pass over the queries, for delta and dQ. Under GQA, a third sums dK and dV.
    padding_kv = max(sizes.sequences * sizes.seqlen_kv - k.batch * k.tokens, 0)
    return q.heads * (2 * padding_q + padding_kv * (q.heads > k.heads)) * _US_PER_ROW
