"""The ``cudnn`` backend: forward and backward graphs through NVIDIA's cuDNN frontend."""

from typing import TYPE_CHECKING

from ..._bounded_dict import BoundedDict
from ..._errors import UnsupportedError
from ..._kernel import triton_obstacle
from ..._request import Request
from .. import Offer, Sizes, Spec
from . import bounds, environment, store, support
from .specs import Recipe, make_offer, overflows_the_grid
from .split import part_of

if TYPE_CHECKING:
    from .plan import Plan

NAME = "cudnn"

# What cuDNN did not build or got wrong, and why. No rule of ours foresees every GPU and version.
_declined: BoundedDict[Spec | Recipe, str] = BoundedDict()


def reasons(request: Request) -> list[str]:
    if obstacle := environment.obstacle(request.device):
        return [obstacle]
    found = support.reasons(request, environment.gpu(request.device))
    if found or not (_declined or triton_obstacle()):
        return found
    wanted = offer(request).best
    needs_kernels = wanted.recipe.kind != "dense" or wanted.recipe.sinks
    if needs_kernels and (obstacle := triton_obstacle()):
        return [obstacle]
    return [_declined[wanted]] if wanted in _declined else []


def offer(request: Request) -> Offer:
    gpu = environment.gpu(request.device)
    part = part_of(request)
    for free_bound in (bounds.is_bound_free(part, gpu), False):
        found = make_offer(part, gpu, free_bound=free_bound)
        assert found.least is not None
        if not _declined or (found.best not in _declined and found.least.recipe not in _declined):
            if not triton_obstacle() and support.takes_any_lengths(part, gpu):
                return found
            break
    return found._replace(roomy=None)


def estimate_padding_us(request: Request) -> float:
    """The time that a tight bound adds to ``request``, at the sizes that changing packs get."""
    if request.form != "packed" or reasons(request):
        return 0
    best, _, roomy, _ = offer(request)
    return 0 if best.recipe.free_bound else bounds.estimate_padding_us(request, roomy or best.sizes)


def covers(spec: Spec, request: Request) -> bool:
    recipe, gpu = spec.recipe, spec.recipe.gpu
    options = {"free_bound": recipe.free_bound, "may_fold": recipe.fold > 1}
    best, least, *_ = make_offer(part_of(request), gpu, **options)
    assert least is not None
    fits = recipe._replace(band=request.simplified(recipe.band)) == least.recipe
    general = fits and least.sizes.within(spec.sizes) and support.takes_any_lengths(request, gpu)
    return general or spec == best


def stored(recipe: Recipe) -> list[Sizes]:
    return store.sizes_of(recipe)


def build(spec: Spec) -> "Plan":
    from .plan import Plan  # loads the frontend

    if overflows_the_grid(spec):  # the next offer has a tight bound
        raise UnsupportedError("cannot launch so many sequences this long: pass max_seqlen")
    return Plan(spec)


def decline(spec: Spec, reason: str) -> None:
    _declined[spec] = _declined[spec.recipe] = reason
