"""Why a call found no plan, in the caller's own terms."""

from collections.abc import Iterable
from typing import NamedTuple

from ._backends import Offer, Sizes
from ._request import Request


class Need(NamedTuple):
    """A request, its backend, and the plans that could serve it."""

    backend: str
    request: Request
    offer: Offer

    @property
    def which(self) -> str:
        return "forward" if self.request.backward is None else "backward"


class Cause(NamedTuple):
    fields: tuple[str, ...]
    text: str


EVICTED = Cause(("capacity",), "evicted earlier: the cache's capacity is too small")


def cause(need: Need, earlier: Iterable[Need]) -> Cause:
    """How ``need`` differs from the closest of the needs that the cached plans were built for."""
    alike = [old for old in earlier if (old.backend, old.which) == (need.backend, need.which)]
    if not alike:
        return Cause((), f"first {need.which} plan of this backend")
    changes = min((_changes(old, need) for old in reversed(alike)), key=_distance)
    if not changes:
        return Cause((), "the shape kept recurring, or deterministic mode changed")
    text = ", ".join(f"{field}: {old} -> {new}" for field, (old, new) in changes.items())
    return Cause(tuple(changes), text)


def summary(request: Request, sizes: Sizes) -> str:
    fields = _fields(request)
    words = [
        f"{request.form} {fields['dtype']} on {request.device}",
        f"{request.q.heads}/{request.k.heads} heads of {request.q.dim}",
        *(["causal"] if fields["causal"] else []),
        *([f"window {fields['window']}"] if fields["window"] else []),
        *request.scores.options,
        *([f"pages of {request.pages.size}"] if request.pages else []),
        *(f"{name} {size}" for name, size in sizes._asdict().items() if size),
    ]
    return ", ".join(words)


def _fields(request: Request) -> dict[str, object]:
    left, right, bottom_right = request.band
    causal = right == 0
    return {
        "device": request.device,
        "dtype": str(request.dtype).removeprefix("torch."),
        "form": request.form,
        "heads": request.q.heads,
        "kv_heads": request.k.heads,
        "head_dim": request.q.dim,
        "head_dim_v": request.v.dim,
        "causal": causal,
        "window": (left, right) if left is not None or right else None,
        "align": "bottom_right" if bottom_right else "top_left",
        "scale": "default" if request.scale == request.q.dim**-0.5 else request.scale,
        "options": " ".join(request.scores.options) or None,
        "attn_mask dtype": request.scores.mask and request.scores.mask.dtype,
        "learned": request.backward and (" ".join(request.backward.learned) or None),
        "cache": "packed queries" if request.cache_layout else None,
        "page size": request.pages and request.pages.size,
        "kv_start": request.left_padded,
        "tf32": request.tf32,
    }


def _changes(old: Need, new: Need) -> dict[str, tuple[object, object]]:
    def differing(a: dict[str, object], b: dict[str, object]) -> dict[str, tuple[object, object]]:
        return {field: (a[field], b[field]) for field in a if a[field] != b[field]}

    if changes := differing(_fields(old.request), _fields(new.request)):
        return changes
    if old.offer.least is None or new.offer.least is None:  # only decoding has a plan of its own
        return differing({"seqlen_q": old.request.q.tokens}, {"seqlen_q": new.request.q.tokens})
    sizes = differing(old.offer.best.sizes._asdict(), new.offer.best.sizes._asdict())
    strides = differing(_strides(old.request), _strides(new.request))
    # Strides change with the sizes. They are the cause only if sizes alone would have fitted.
    resized = old.offer.least.recipe == new.offer.least.recipe
    if sizes and (resized or 1 in (old.request.q.tokens, new.request.q.tokens)):
        return sizes
    return dict(list(strides.items())[:1]) or sizes


def _strides(request: Request) -> dict[str, object]:
    operands = {"q": request.q, "k": request.k, "v": request.v}
    if request.backward is not None:
        operands |= {"out": request.backward.out, "the gradient": request.backward.dout}
    # The token stride comes first, since it does not change with the lengths.
    return {f"token stride of {name}": x.strides[2] for name, x in operands.items()} | {
        f"strides of {name}": f"{x.strides}{'' if x.aligned else ' unaligned'}"
        for name, x in operands.items()
    }


def _distance(changes: dict[str, tuple[object, object]]) -> tuple[bool, int]:
    return not set(changes) <= set(Sizes._fields), len(changes)
