"""The ``triton`` backend: our own kernels, whose tiles span the borders of sequences."""

import os

import torch

from ... import _cuda
from ..._bounded_dict import BoundedDict
from ..._kernel import triton_obstacle
from ..._request import Request, results
from .. import Offer, Sizes, Spec
from . import cache_plan
from .plan import Plan, Recipe, is_in_reach
from .settings import Options, Part, Variant, backward_parts, largest_head_dim, tiles_for

NAME = "triton"

MOST_TOKENS = 1 << 27  # positions, and offsets of up to 8 heads in lse, are 32-bit

_declined: BoundedDict[Spec, str] = BoundedDict()  # what did not compile or was wrong, and why


def reasons(request: Request) -> list[str]:
    if obstacle := _obstacle(request.device) or triton_obstacle():
        return [obstacle]
    q, k, found = request.q, request.k, []
    if request.dtype == torch.float64:
        found.append("takes no float64")
    elif request.device.type == "cpu" and torch.bfloat16 in _dtypes(request):
        found.append("has no bfloat16 in Triton's interpreter")
    largest = largest_head_dim(request.dtype, hopper=is_hopper(request.device))
    if (dim := max(q.dim, request.v.dim)) > largest:
        found.append(f"takes head dims up to {largest} in {request.dtype} on this GPU, not {dim}")
    if request.backward and request.needs_cache_kernels:
        found.append("has no backward for block_table or for packed queries over a cache")
    tokens = max(q.tokens, k.tokens)
    if tokens > MOST_TOKENS:
        found.append("takes 2**27 tokens in a row of the batch")
    elif q.heads * dim * max(tokens, 128) > 2**27 and not _results_in_reach(request):
        found.append("takes 2**24 elements in a token, and 2**28 in a head of a head-major tensor")
    if not found and _declined and (spec := offer(request).best) in _declined:
        found.append(_declined[spec])
    return found


def _dtypes(request: Request) -> tuple[torch.dtype, ...]:
    mask = request.scores.mask
    return request.dtype, *([mask.dtype] if mask else [])


def _results_in_reach(request: Request) -> bool:
    """Inputs that are out of reach are copied to token-major order. Results cannot be."""
    return all(map(is_in_reach, (*results(request), request.q.compact(token_major=True))))


def offer(request: Request) -> Offer:
    return Offer(_spec(request, cache_plan.serves(request)))


def covers(spec: Spec, request: Request) -> bool:
    general = not request.needs_cache_kernels and spec == _spec(request, False)
    return general or spec == offer(request).best


def _spec(request: Request, over_cache: bool) -> Spec:
    q, device = request.q, request.device
    shape = q.dim, request.v.dim, q.heads // request.k.heads
    options = Options.of(request.scores)
    page = request.pages.size if request.pages else 0
    variant = Variant(request.dtype, *shape, is_hopper(device), options, request.tf32, page)
    forward: tuple[Part, ...] = ("decode", "chunk") if over_cache else ("forward",)
    tiles = tuple([tiles_for(part, variant) for part in forward])
    if request.backward is None:
        return Spec(Recipe(device, request.dtype, tiles, ()))
    parts = backward_parts(variant)
    if "mask" in request.backward.learned:
        parts += ("dmask",)
    of_backward = tuple([tiles_for(part, variant) for part in parts])
    return Spec(Recipe(device, request.dtype, of_backward, tiles))


def stored(recipe: Recipe) -> list[Sizes]:
    return []


def build(spec: Spec) -> Plan | cache_plan.CachePlan:
    return (cache_plan.CachePlan if spec.recipe.parts[0].part == "decode" else Plan)(spec.recipe)


def decline(spec: Spec, reason: str) -> None:
    _declined[spec] = reason


def is_hopper(device: torch.device) -> bool:
    """The interpreter counts as one, so that it runs the settings that are most used."""
    return device.type != "cuda" or _cuda.sm(device) == 90


def _obstacle(device: torch.device) -> str | None:
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return None if interpreted else _cuda.obstacle(device)
