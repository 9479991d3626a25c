"""One forward and one backward for all backends, and autograd around them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from . import _cuda, _profiler
from ._backends.torch import tiles
from ._derivatives import Final
from ._dispatch import choose
from ._faults import spoil_if_bad
from ._lengths import Sequences
from ._memory import ALIGNMENT, Operand, contiguous_and_aligned, signature, with_address
from ._request import Backward, Mask, Request, new_results, written
from ._selection import Route, find_route, keep_route, route_for
from ._terms import INDICES, Terms, is_readable, learned, new_term_gradients, summed_by_head

Call = tuple[Request, Route | None, Sequences, str | None]  # the last is a forced backend


def needs_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()


def expected_backward(
    request: Request, q: Tensor, k: Tensor, v: Tensor, terms: Terms
) -> Request | None:
    """None if no input needs a gradient."""
    wanted = learned(terms)
    return request.expected_backward(wanted) if wanted or needs_gradient(q, k, v) else None


def forward_route(request: Request, backend: str | None) -> Route | None:
    """None for a call with nothing to launch."""
    if request.is_empty:
        choose(request, backend)
        return None
    return route_for(request, backend)


def attend(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, call: Call, with_lse: bool
) -> tuple[Tensor, Any]:
    """``(out, lse)``, with ``lse`` in ``request.lse_shape``, or None if nothing needs it."""
    if not (needs_gradient(q, k, v) or (terms and learned(terms))):
        return forward(q, k, v, terms, call, with_lse)
    for lengths in call[2]:
        if lengths is not None:
            lengths.snapshot()
    kept = [x.clone() if name in INDICES else x for name, x in terms.items()] if terms else ()
    return _apply(q, k, v, (call, tuple(terms)), *kept)


def forward(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, call: Call, with_lse: bool = True
) -> tuple[Tensor, Any]:
    request, route, sequences, _ = call
    out = q.new_empty_strided(*route.results[0]) if route else new_results(request)[0]
    tensors, lse = {"q": q, "k": k, "v": v, "out": out}, None
    if with_lse:
        lse = tensors["lse"] = request.new_lse()
    if terms:
        tensors |= _readable(terms)
    if route:
        launch(route, sequences, tensors)
    else:
        fill_empty(request, sequences, tensors)
    return out, lse


def infer(
    q: Tensor, k: Tensor, v: Tensor, terms: Terms, route: Route, sequences: Sequences
) -> Tensor:
    """``forward`` at its cheapest, for terms that are readable as they are."""
    shape, strides = route.results[0]
    out = q.new_empty_strided(shape, strides)
    launch(route, sequences, {"q": q, "k": k, "v": v, "out": out, **terms})
    return out


def backward(
    saved: Sequence[Tensor],
    dout: Tensor | None,
    dlse: Tensor | None,
    terms: Terms,
    wanted: tuple[str, ...],
    call: Call,
) -> list[Tensor]:
    """The gradients of q, of k and v unless they are paged, and of the ``wanted`` terms.

    ``saved`` is q, k, v, out and lse.
    """
    q, k, v, out, lse = saved
    request, _, sequences, backend = call
    dout = torch.zeros_like(out) if dout is None else dout
    # Hooks on saved tensors, such as offloading, may hand them back with other strides.
    inputs = q, k, v, out, dout
    memory = [(x.stride(), x.data_ptr() % ALIGNMENT == 0) for x in inputs]
    if (mask := terms.get("mask")) is not None:
        scores = request.scores._replace(mask=Mask.of(signature(mask), mask.dtype))
        request = request._replace(scores=scores)
    deterministic = torch.are_deterministic_algorithms_enabled()
    key = request, backend, deterministic, dlse is None, wanted, *memory
    if (route := find_route(key)) is None:
        of_q, of_k, of_v, of_out, of_dout = [
            Operand.of(signature(x), request.layout_of(name))
            for name, x in zip("qkvqq", inputs, strict=True)
        ]
        of_k, of_v = request.relocated("k", of_k), request.relocated("v", of_v)
        added = Backward(of_out, of_dout, dlse is not None, deterministic, wanted)
        request = request._replace(q=of_q, k=of_k, v=of_v, backward=added)
        route = None if request.is_empty else keep_route(key, route_for(request, backend))

    gradients = (
        [q.new_empty_strided(*geometry) for geometry in route.results]
        if route
        else new_results(request)
    )
    tensors = {"q": q, "k": k, "v": v, "out": out, "dout": dout}
    tensors.update(zip(("dq", "dk", "dv"), gradients, strict=False))
    tensors["lse"] = contiguous_and_aligned(lse)
    if dlse is not None:
        tensors["dlse"] = contiguous_and_aligned(dlse)
    if terms:
        tensors |= _readable(terms) | new_term_gradients(request, wanted)
    if route:
        launch(route, sequences, tensors)
    else:
        fill_empty(request, sequences, tensors)
    for name in wanted:
        gradient = tensors[f"d{name}"]
        gradients.append(summed_by_head(gradient) if name == "sinks" else gradient)
    return gradients


def _readable(terms: Terms) -> dict[str, Tensor]:
    return {
        name: x if is_readable(name, x) else contiguous_and_aligned(x) for name, x in terms.items()
    }


def launch(
    route: Route, sequences: Sequences, tensors: dict[str, Tensor], workspace: Tensor | None = None
) -> None:
    if not _profiler.is_on() and (route.gpu is None or route.gpu == _cuda.current_gpu()):
        route.launch(sequences, tensors, workspace)
        return
    need = route.entry.need
    with _cuda.made_current(need.request.device), _profiler.marked(f"{need.backend} {need.which}"):
        route.launch(sequences, tensors, workspace)


def fill_empty(request: Request, sequences: Sequences, tensors: dict[str, Tensor]) -> None:
    """Write the results of a pass with nothing to launch."""
    if request.scores.sinks and request.sequences and request.q.tokens:
        tiles.run(request, sequences, tensors)  # each live query still has its sink
        return
    results = written(request, tensors).items()
    filled = [x.fill_(-torch.inf if name == "lse" else 0) for name, x in results]
    spoil_if_bad(request, sequences, filled)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, plain: Any, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        call, names = plain
        out, lse = forward(q, k, v, dict(zip(names, tensors, strict=True)), call)
        ctx.call, ctx.names = (call[0], None, *call[2:]), names  # a route would hold its plan
        ctx.save_for_backward(q, k, v, out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph
            return Final.apply(_gradients, ctx, dout, dlse, *ctx.saved_tensors)
        return _gradients(ctx, dout, dlse, *ctx.saved_tensors)


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, *saved: Tensor
) -> tuple[Tensor | None, ...]:
    names, saved = ctx.names, tuple([with_address("a saved tensor", x) for x in saved])
    dout = None if dout is None else with_address("the gradient of out", dout)
    dlse = None if dlse is None else with_address("the gradient of lse", dlse)
    if not names:
        return *backward(saved, dout, dlse, {}, (), ctx.call), None
    terms, wanted = dict(zip(names, saved[5:], strict=True)), ctx.needs_input_grad[4:]
    found = iter(backward(saved[:5], dout, dlse, terms, tuple(compress(names, wanted)), ctx.call))
    unpaged = "table" not in terms
    return tuple(next(found) if made else None for made in (True, unpaged, unpaged, False, *wanted))


# Function.apply first unwraps torch.func's tensors, which have no address and never get this far.
_apply = super(torch.autograd.Function, _Attention).apply
