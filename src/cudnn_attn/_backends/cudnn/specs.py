"""From a request to the specs of the graphs that cover it and that cuDNN gets right."""

import math
from typing import NamedTuple

import torch

from ..._request import Band, Request
from .. import Offer, Sizes, Spec
from .bounds import FREE_BOUND
from .environment import Gpu
from .placement import GENERAL, Kind, place, round_up

KEY_TILE = 128
GRID_ROWS = 65535
MOST_FOLDED = 1024  # cuDNN pays for each sequence, and past this many a copy costs less
NEGLIGIBLE_ROWS = 1 << 18  # over all heads; as padding they take at most 20 microseconds


class Declared(NamedTuple):
    """One tensor of a graph. Its batch and length come from the sizes."""

    name: str
    heads: int
    dim: int
    strides: tuple[int, ...]  # batch (0 in a general graph), head, token


class Recipe(NamedTuple):
    device: torch.device
    gpu: Gpu
    dtype: torch.dtype
    backward: bool
    kind: Kind
    fold: int  # the graph has this many sequences for each of the call's, with a share of the heads
    free_bound: bool  # the lengths are generous, so only an engine that ignores them will do
    band: Band
    scale: float
    sinks: bool  # a kernel follows the graph, which never sees them
    tensors: tuple[Declared, ...]


def make_offer(request: Request, gpu: Gpu, *, free_bound: bool, may_fold: bool = True) -> Offer:
    q, k = request.q, request.k
    packed = request.form == "packed"
    decodes = not packed and q.tokens == 1 and request.backward is None
    kind: Kind = "decode" if decodes and 4 * q.batch * k.heads <= GRID_ROWS else "packed"
    fold = 1
    head_major = not (packed or (q.token_major and k.token_major and request.v.token_major))
    if head_major and may_fold and gpu.is_hopper:
        if kind == "decode":
            fold = k.heads
        elif q.batch * q.heads <= MOST_FOLDED:
            fold = q.heads
    free_bound = free_bound and kind == "packed"
    general = _recipe(request, gpu, kind, fold, free_bound)

    tight_bound = kind == "packed" and not free_bound
    if tight_bound:
        least, roomy = (_make_tight_bucket(request, steps) for steps in (4, 2))
    else:
        least, roomy = _make_loose_buckets(request, kind)
    if request.backward is not None:  # the totals size its workspace
        for tokens in (q.batch * q.tokens, k.batch * k.tokens):
            least.append(_bucket(tokens, 2048, 4))
            roomy.append(_bucket(tokens, 4096, 1 if tight_bound else 2))

    best = smallest = Spec(general, Sizes(*least))
    if not packed:
        exact = _recipe(request, gpu, _exact_kind(request), 1, False)
        best = Spec(exact, Sizes(request.sequences, q.tokens, k.tokens))
    max_declared_rows = math.inf
    if tight_bound:
        max_declared_rows = max(3 * smallest.sizes.declared_rows, NEGLIGIBLE_ROWS / q.heads)
    return Offer(best, smallest, Sizes(*roomy), max_declared_rows)


def _make_tight_bucket(request: Request, steps_per_doubling: int) -> list[int]:
    """The batch and both bounds, for an engine whose time grows with their product."""
    # Never 1: a packed GQA graph declared with one query leaves half of lse unwritten.
    return [
        _bucket(request.sequences, 1, steps_per_doubling),
        _bucket(request.longest_q, KEY_TILE, steps_per_doubling),
        _bucket(request.longest_kv, KEY_TILE, steps_per_doubling),
    ]


def _make_loose_buckets(request: Request, kind: Kind) -> tuple[list[int], list[int]]:
    """The smallest and the padded batch and bounds, for decoding or a bound that costs nothing."""
    count = request.sequences
    # Each empty sequence costs time, so the batch is rounded finely.
    fine, coarse = count, _bucket(count, 1, 2)
    if request.form == "packed":
        fine, coarse = _bucket(count, 16, 8), _bucket(count, 32, 4)
    if kind == "decode":
        seqlen_kv = _bucket(request.longest_kv, KEY_TILE)
        return [fine, 1, seqlen_kv], [coarse, 1, max(seqlen_kv, 4096)]
    bounds = _bucket(request.longest_q, FREE_BOUND), _bucket(request.longest_kv, FREE_BOUND)
    return [fine, *bounds], [coarse, *bounds]


def uses_sinks(request: Request) -> bool:
    """A backward needs only the ``out`` and ``lse`` that they shaped, unless they are learned."""
    return "sinks" in request.backward.learned if request.backward else request.scores.sinks


def overflows_the_grid(spec: Spec) -> bool:
    """cuDNN counts a graph's declared tiles in 32 bits. They can be as short as 32 rows."""
    recipe, sizes = spec
    heads = recipe.fold * recipe.tensors[0].heads
    rows = sizes.sequences * heads * max(sizes.seqlen_q, sizes.seqlen_kv)
    return rows >= (2**37 if max(x.dim for x in recipe.tensors) <= 128 else 2**36)


def _recipe(request: Request, gpu: Gpu, kind: Kind, fold: int, free_bound: bool) -> Recipe:
    tensors = []
    for name, x in place(request, gpu, kind, fold).operands.items():
        if name == "lse":
            continue
        heads, strides = x.heads, x.strides[:3]
        if kind in GENERAL:
            heads = max(heads // fold, 1)
            by_head = strides[1] if heads > 1 else x.dim
            one_row = kind == "decode" and name in ("q", "out")
            strides = (0, by_head, heads * by_head if one_row else strides[2])
        tensors.append(Declared(name, heads, x.dim, strides))
    return Recipe(
        *(request.device, gpu, request.dtype, request.backward is not None, kind, fold),
        *(free_bound, request.band, request.scale, uses_sinks(request), tuple(tensors)),
    )


def _exact_kind(request: Request) -> Kind:
    if request.form != "dense":
        return request.form
    return "masked" if _needs_lengths(request) else "dense"


def _needs_lengths(request: Request) -> bool:
    """Whether a dense call has to be told that its sequences are all full."""
    left, right, bottom_right = request.band
    surplus_queries = request.q.tokens > request.k.tokens
    # Some rows may see no key. cuDNN refuses such a graph without a padding mask.
    if surplus_queries and (bottom_right or left is not None):
        return True
    # The backward leaves half a tile past the last key unmasked, and exp(0 - lse) overflows
    # there once lse is below -88. A causal mask hides that half tile by itself.
    half_tile = request.k.tokens % KEY_TILE == KEY_TILE // 2
    overflows = half_tile and (right != 0 or surplus_queries)
    # With one query, dk and dv overflow likewise.
    return request.backward is not None and (overflows or request.q.tokens == 1)


def _bucket(n: int, smallest: int, per_doubling: int = 1) -> int:
    """``n`` rounded up to one of ``per_doubling`` steps between powers of two."""
    n = max(n, 1)
    return round_up(n, max(smallest, (1 << n.bit_length() - 1) // per_doubling))
