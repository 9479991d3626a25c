"""Which of the two fast backends is faster for a request, judged from what the host knows.

Each backend's time is a weighted sum of counts of its work. The weights are fitted to an H100 by
``benchmarks/fit_crossover.py``. No other GPU has been measured, so they all use these.
"""

import math
from operator import mul
from typing import NamedTuple

from . import _sightings
from ._backends.cudnn import estimate_padding_us
from ._backends.cudnn.placement import PACKED_BACKWARD_DIMS, round_up
from ._backends.cudnn.specs import uses_sinks
from ._backends.triton import cache_plan
from ._backends.triton.group_shares import shares_for
from ._backends.triton.settings import is_mapped, pack_for
from ._request import Request

# By the pass and the largest head dim: microseconds for each of triton's counts, and of cudnn's.
WEIGHTS: dict[tuple[str, int], tuple[tuple[float, ...], ...]] = {
    ("forward", 32): (
        (8.44, 14, 0.732, 0.619, 0),
        (8.7, 12.9, 52.5, 0.196, 0.57, 0, 0, 0),
    ),
    ("forward", 64): (
        (11.2, 42.4, 0.681, 0.765, 0),
        (9.56, 12, 62.3, 0.214, 0.581, 0, 0, 0),
    ),
    ("forward", 128): (
        (10.3, 154, 0.318, 0.993, 0),
        (12.3, 10.6, 83, 0.289, 0.797, 0, 0, 0),
    ),
    ("forward", 256): (
        (14.5, 0, 2.42, 1.99, 0),
        (17.1, 8.6, 175, 0.244, 1.5, 0, 0, 0),
    ),
    ("backward", 32): (
        (7.57, 110, 4.62, 1.14, 7.87),
        (12.6, 48.7, 36.7, 0.793, 1.31, 11.9, 0, 37.1),
    ),
    ("backward", 64): (
        (18.5, 196, 1.75, 1.7, 8.18),
        (18.3, 14.3, 146, 0.696, 1.43, 6.53, 2.94, 0),
    ),
    ("backward", 128): (
        (17.8, 547, 1.8, 2.39, 14.6),
        (24.1, 38.3, 63.4, 0.971, 2.04, 8.43, 1.63, 31.7),
    ),
    ("backward", 256): (
        (46.6, 1220, 0, 7.81, 12.1),
        (44.2, 33.2, 0, 1.22, 6.75, 9.15, 0, 0),
    ),
}

# A tile's loop is serial, however idle the GPU: microseconds for each row that it walks.
_TRITON_WALK, _CUDNN_WALK = 0.018, 0.011
# cuDNN's sinks take a pass of their own: microseconds for each element of q.
_CUDNN_SINKS = 1.5e-6
# How much longer a large head dim's loop takes without the copy engine.
_WITHOUT_MAPS = 1.17
# No call is faster than the host: microseconds for a dense batch, and then for one with lengths.
_TRITON_HOST, _CUDNN_HOST = (22, 30), (33, 65)
# cuDNN has a faster kernel for one query, which shows once K has this many elements.
_HOST_BOUND_DECODE = 1 << 24


class Load(NamedTuple):
    """A request, as a number of like sequences."""

    ragged: bool  # it has lengths
    queries: float  # in the mean sequence
    seen: float  # keys for the average query
    sloped: bool  # a mask makes the rows of a tile see different keys
    walk: float  # the most keys that a query is likely to see


def triton_is_faster(request: Request) -> bool:
    if cache_plan.serves(request):  # cuDNN shares out keys only in a plan for one exact length
        return True
    if request.q.tokens == 1 and request.form != "packed" and request.backward is None:
        return request.k.elements < _HOST_BOUND_DECODE
    load, backward = load_of(request), request.backward is not None
    of_triton, of_cudnn = WEIGHTS[weight_class(request)]
    triton = sum(map(mul, triton_counts(request, load), of_triton))
    cudnn = sum(map(mul, cudnn_counts(request, load), of_cudnn))
    if uses_sinks(request):
        cudnn += request.q.elements * _CUDNN_SINKS
    triton_walk, cudnn_walk = load.walk * _TRITON_WALK, load.walk * _CUDNN_WALK
    if backward:
        queries_a_key = request.q.tokens / max(request.k.tokens, 1)
        triton_walk += triton_walk * _heads_of_a_tile_of_keys(request) * queries_a_key
        cudnn_walk *= 2 * queries_a_key
    triton = max(triton, triton_walk, _TRITON_HOST[load.ragged])
    cudnn = max(cudnn, cudnn_walk)
    if triton < max(cudnn, _CUDNN_HOST[load.ragged]):
        return True
    return triton < cudnn + estimate_padding_us(request)  # last, since it imports the frontend


def _heads_of_a_tile_of_keys(request: Request) -> float:
    """It walks the queries of each."""
    return request.q.heads / request.k.heads / shares_for(request)


def weight_class(request: Request) -> tuple[str, int]:
    dim = 1 << (max(request.q.dim, request.v.dim) - 1).bit_length()
    return "backward" if request.backward else "forward", min(max(dim, 32), 256)


def load_of(request: Request) -> Load:
    share = max(request.sequences, 1) if request.form == "packed" else 1
    queries, keys = request.q.tokens / share, request.k.tokens / share
    longest: float = request.longest_kv
    if request.typical_kv is not None:
        keys = request.typical_kv
    elif seen_before := _sightings.latest(request):
        keys, longest = seen_before.typical, seen_before.longest
    elif request.form == "packed" and request.longest_kv < request.k.tokens:
        # Lengths vary, and most tokens are in the longer sequences. A promise is usually exact.
        keys = min(max(1.5 * keys, longest**2 / request.k.tokens), longest)
    elif request.form == "packed":
        keys = longest = min(1.5 * keys, longest)
    left, right, _ = request.band
    sloped = left is not None or right is not None
    # Each bounded side hides up to half of the square that the queries share with the keys.
    square = keys * min(request.q.tokens / max(request.k.tokens, 1), 1)
    seen = keys - sum(max(square - side, 0) / 2 for side in (left, right) if side is not None)
    if left is not None and right is not None:
        seen, longest = min(keys, left + right + 1), min(longest, left + right + 1)
    return Load(request.form != "dense", queries, seen, sloped, longest)


def triton_counts(request: Request, load: Load) -> tuple[float, ...]:
    q, group, packed = request.q, request.q.heads // request.k.heads, request.form == "packed"
    tile = 64 // pack_for(group)  # in tokens
    rows = q.batch * q.heads * round_up(q.tokens, tile)
    overhang = tile * (packed or load.sloped / 2)
    walked = load.seen + overhang + 16 if overhang else round_up(math.ceil(load.seen), 32)
    if max(q.dim, request.v.dim) > 64 and not is_mapped(q.dim, request.v.dim, group):
        walked *= _WITHOUT_MAPS
    last_tile = load.walk * _heads_of_a_tile_of_keys(request) * (request.backward is not None)
    return 1, rows / 1e6, request.k.elements / 1e6, rows * walked / 1e6, last_tile / 1e3


def cudnn_counts(request: Request, load: Load) -> tuple[float, ...]:
    q, packed = request.q, request.form == "packed"
    vectors = q.batch * q.heads * q.tokens / 1e6
    tile_rows = max(load.queries + 64, 128) if packed else round_up(q.tokens, 128)
    rows = q.heads * request.sequences * tile_rows / 1e6
    overhang = 64 * (load.sloped + packed)
    walked = max(load.seen + overhang if overhang else round_up(math.ceil(load.seen), 64), 128)
    scores = walked * (vectors if packed else rows)
    helpers = vectors * q.dim * (request.backward is not None)  # the kernels around the main one
    grouped, copied = q.heads > request.k.heads, packed and q.dim not in PACKED_BACKWARD_DIMS
    return (
        1,
        load.ragged,
        rows,
        request.sequences * packed,
        scores,
        helpers,
        helpers * grouped,
        helpers * copied,
    )
