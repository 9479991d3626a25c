"""Which of a backend's plans serves a request.

The best plan for a shape is a little faster than a general one, and costs a build. So the first
few shapes of a kind get their best plans, later ones share roomy plans, and a shape that keeps
coming back earns its own.
"""

import math
import statistics
import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from . import _proof, _sightings
from ._backends import Offer, Plan, Sizes, Spec, triton
from ._cache import Entry, plan_cache
from ._cuda import is_capturing, made_current
from ._dispatch import BACKENDS, FAST_BACKENDS, route_to_backend
from ._errors import UnsupportedError
from ._misses import Need
from ._request import REMEMBERED_CALLS, Request, result_geometries
from ._threads import release_after_fork

TRIAL_SHAPES = 3  # packs and decode steps seldom keep a shape, and get one trial
RECENT_SHAPES = 16

# A shape earns its plan when the time lost without it is about that of a build. The floor is
# above the number of layers that call with one shape in a step.
FEWEST_USES, MOST_USES, FLOPS_FOR_A_BUILD = 256, 4096, 2e14
STEPS_OF_A_FIXED_SHAPE = 16

_history_lock = release_after_fork(threading.Lock())


@dataclass(slots=True)
class _Tally:
    """How often a shape has come."""

    enough: int
    uses: int = 0


class Route:
    """A cached plan, bound to one request."""

    def __init__(
        self,
        entry: Entry,
        request: Request,
        forced: str | None,
        tally: _Tally,
        review_at: float,
        sighted: int = 0,
    ) -> None:
        self.entry, self.request, self.forced = entry, request, forced
        self.launch = entry.plan.bind(request)
        self.gpu = request.device.index if request.device.type == "cuda" else None
        self.results = result_geometries(request)
        self.tally, self.review_at = tally, review_at  # when a stand-in gives way to the best plan
        self.sighting, self.sighted = _sightings.slot_of(request), sighted

    def rebound(self, request: Request) -> "Route":
        return Route(self.entry, request, self.forced, self.tally, math.inf)


def route_for(request: Request, forced: str | None) -> Route:
    """The plan for one more call, bound to ``request``."""
    key = request, forced, torch.are_deterministic_algorithms_enabled()
    return find_route(key) or _used(keep_route(key, new_route(request, forced)))


def find_route(key: Hashable) -> Route | None:
    """The route that was kept under ``key``, for one more call."""
    route: Route | None = plan_cache._routes.get(key)
    if route is None or route.tally.uses >= route.review_at or route.sighting[0] != route.sighted:
        return None
    return _used(route)


def keep_route(key: Hashable, route: Route) -> Route:
    routes = plan_cache._routes
    if len(routes) >= REMEMBERED_CALLS:
        routes.clear()
    routes[key] = route
    return route


def _used(route: Route) -> Route:
    route.tally.uses += 1
    plan_cache._use(route.entry)
    return route


def new_route(request: Request, forced: str | None, *, insist: bool = False) -> Route:
    """With ``insist``, take the best plan whatever came before."""
    sighted = _sightings.slot_of(request)[0]  # before the choice, since the GPU may write it
    while True:
        backend = route_to_backend(request, forced)
        need = Need(backend.NAME, request, backend.offer(request))
        tally, trial = _note(need)
        earned, best = insist or tally.uses >= tally.enough, need.offer.best
        if not (earned or trial or forced):
            need = _without_a_plan_for_each_shape(need)
        with made_current(request.device):
            spec = _select(need, earned, trial)
            entry = plan_cache._entries.get(spec)
            if entry is None and (plan_cache._freezes or is_capturing(request.device)):
                entry = _stand_in(need, forced)
            try:
                entry = entry or plan_cache._get(spec, need, _build, insist)
            except UnsupportedError:
                continue  # the backend now makes another offer, or gives a reason
        review_at = math.inf if entry.spec == best else tally.uses + tally.enough
        return Route(entry, request, forced, tally, review_at, sighted)


def _build(spec: Spec, need: Need) -> Plan:
    backend = BACKENDS[need.backend]
    try:
        plan = backend.build(spec)
        _proof.require(backend, spec, plan, need)
    except UnsupportedError as error:
        backend.decline(spec, str(error))
        raise
    return plan


def _without_a_plan_for_each_shape(need: Need) -> Need:
    """Where cuDNN has no general plan, as for a backward on Ampere, our own kernels stand in."""
    stuck = need.offer.roomy is None and need.offer.best not in plan_cache._entries
    if (
        stuck
        and not torch.are_deterministic_algorithms_enabled()
        and not triton.reasons(need.request)
    ):
        return Need(triton.NAME, need.request, triton.offer(need.request))
    return need


def covers(entry: Entry, request: Request) -> bool:
    backend = BACKENDS[entry.need.backend]
    return not backend.reasons(request) and backend.covers(entry.spec, request)


def _stand_in(need: Need, forced: str | None) -> Entry | None:
    """Any cached plan that can serve, for when none may be built."""
    if torch.are_deterministic_algorithms_enabled():
        return None
    allowed = {need.backend} if forced else {need.backend, *FAST_BACKENDS}
    entries = [entry for entry in plan_cache._all() if entry.need.backend in allowed]

    def get_rank(entry: Entry) -> tuple[bool, bool, tuple[int, Sizes]]:
        sizes = entry.spec.sizes
        is_oversized = sizes.declared_rows > need.offer.max_declared_rows
        return is_oversized, entry.need.backend != need.backend, _get_size_order(sizes)

    entries.sort(key=get_rank)
    return next((entry for entry in entries if covers(entry, need.request)), None)


def _select(need: Need, earned: bool, trial: bool) -> Spec:
    best, least, roomy, max_declared_rows = need.offer
    if least is None or roomy is None:
        return best
    if torch.are_deterministic_algorithms_enabled():
        return Spec(least.recipe, roomy)  # plans may round differently, so history has no say
    # An exact plan is worth its build even if a general one is at hand. A pack's best plan is not.
    if best in plan_cache._entries or (trial and best.recipe != least.recipe):
        return best
    # How much a stand-in may waste: empty sequences cost time, and the rest workspace.
    most = Sizes(2 * roomy.sequences, *(4 * size for size in roomy[1:]))
    cached = [entry.spec.sizes for entry in plan_cache._by_recipe.get(least.recipe, ())]

    def smallest(candidates: list[Sizes]) -> Spec | None:
        fitting = [
            sizes
            for sizes in candidates
            if least.sizes.within(sizes)
            and sizes.within(most)
            and sizes.declared_rows <= max_declared_rows
        ]
        return Spec(least.recipe, min(fitting, key=_get_size_order)) if fitting else None

    if not earned and (spec := smallest(cached)):
        return spec
    stored = BACKENDS[need.backend].stored
    if earned or best.sizes in stored(best.recipe):
        return best
    if spec := smallest(stored(least.recipe)):
        return spec
    if trial:
        return best
    # Sizes that came before will come again, in other combinations.
    columns = zip(most, roomy, *cached, strict=True)
    merged = Sizes(*(max(n for n in seen if n <= cap) for cap, *seen in columns))
    # If that is too much padding, keep the longer bounds or the larger batch, or else neither.
    candidates = (
        merged,
        merged._replace(sequences=roomy.sequences),
        merged._replace(seqlen_q=roomy.seqlen_q, seqlen_kv=roomy.seqlen_kv),
    )
    allowed = (sizes for sizes in candidates if sizes.declared_rows <= max_declared_rows)
    return Spec(least.recipe, next(allowed, roomy))


def _get_size_order(sizes: Sizes) -> tuple[int, Sizes]:
    """A sort key that puts the plan with the least padding first."""
    return sizes.declared_rows, sizes


def _note(need: Need) -> tuple[_Tally, bool]:
    """This shape's tally, and whether its kind has had few enough shapes to give it a trial."""
    request, (best, least, *_) = need.request, need.offer
    if least is None:
        return _Tally(MOST_USES), True
    packed = request.form == "packed"
    gains_little = packed or request.q.tokens == 1
    with _history_lock:
        kind = least.recipe, packed
        shapes = _recall(plan_cache._history, kind, OrderedDict(), REMEMBERED_CALLS)
        enough = _enough_uses(request)
        if len(shapes) == RECENT_SHAPES and not gains_little:
            # What passing shapes got says how many layers there are.
            usual = statistics.median_high([other.uses for other in shapes.values()])
            enough = min(enough, STEPS_OF_A_FIXED_SHAPE * max(usual, 1))
        tally = _recall(shapes, best, _Tally(enough), RECENT_SHAPES)
        passing = sum([other.uses < other.enough for other in shapes.values()])
    return tally, passing <= (min(TRIAL_SHAPES, 1) if gains_little else TRIAL_SHAPES)


def _recall(recent: OrderedDict[Any, Any], key: object, fresh: Any, limit: int) -> Any:
    value = recent[key] = recent.pop(key, fresh)
    if len(recent) > limit:
        recent.popitem(last=False)
    return value


def _enough_uses(request: Request) -> int:
    q = request.q
    keys = request.k.tokens / (request.sequences if request.form == "packed" else 1)
    flops = 4 * q.batch * q.heads * q.tokens * keys * q.dim
    return min(max(round(FLOPS_FOR_A_BUILD / flops), FEWEST_USES), MOST_USES)


def _generalize() -> None:
    """Build the plans that cover every batch that is no larger than a cached plan's.

    The largest come first, so that one new plan may serve several.
    """
    for entry in sorted(plan_cache._all(), key=lambda entry: entry.spec.sizes, reverse=True):
        name, request, (_, least, roomy, max_declared_rows) = entry.need
        if least is None or roomy is None:
            continue
        if max_declared_rows < math.inf:
            # cuDNN's plan is slow for a much smaller batch. Triton's has no sizes.
            if not triton.reasons(request):
                _build_unless_covered(triton.NAME, request, triton.offer(request).best)
            if request.form == "packed":
                least = _cover_any_length(entry)
        _build_unless_covered(name, request, least)


def _cover_any_length(entry: Entry) -> Spec:
    """The spec of a packed plan, with bounds that let one sequence hold all of its tokens."""
    name, request, _ = entry.need
    request = request._replace(longest_q=request.q.tokens, longest_kv=request.k.tokens)
    sizes = Sizes(*map(max, entry.spec.sizes, BACKENDS[name].offer(request).best.sizes))
    bounds = max(sizes.seqlen_q, sizes.tokens_q), max(sizes.seqlen_kv, sizes.tokens_kv)
    return Spec(entry.spec.recipe, sizes._replace(seqlen_q=bounds[0], seqlen_kv=bounds[1]))


def _build_unless_covered(backend: str, request: Request, spec: Spec) -> None:
    others = plan_cache._by_recipe.get(spec.recipe, ())
    if not any(spec.sizes.within(other.spec.sizes) for other in others):
        with made_current(request.device), suppress(UnsupportedError):
            plan_cache._get(spec, Need(backend, request, Offer(spec, spec)), _build, True)


plan_cache._before_freezing = _generalize
