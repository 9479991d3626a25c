"""What needs no kernel, done once above the backends: autocast, the scale's sign, lse's shape."""

import torch
from torch import Tensor

from ._arguments import Batch, autocast_target, make_request
from ._lengths import Sequences
from ._memory import Layout
from ._options import Options
from ._request import Request, result_like
from ._terms import Terms


def needs_preparing(q: Tensor, options: Options) -> bool:
    """A quick test, which may say yes when nothing is needed."""
    may_cast = torch._C._is_any_autocast_enabled() or q.is_mps  # which that flag leaves out
    return may_cast or split_scale(options.scale)[0] != 1


def prepared(
    q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Apply autocast, and leave the backends a positive scale."""
    if (cast := autocast_target(q, k, v)) is not None:
        q, k, v = q.to(cast), k.to(cast), v.to(cast)
    factor, scale = split_scale(options.scale)
    if factor != 1 and q.is_floating_point():
        q, options = q * factor, options._replace(scale=scale)
    return q, k, v, options


def split_scale(scale: float | None) -> tuple[float, float | None]:
    """A factor for q, and a positive scale, whose product is ``scale``."""
    # Kernels multiply masked scores of -inf by the scale, in float32. This is no global, because
    # torch.compile(dynamic=True) starts its trace over for each float that it reads from one.
    smallest = 1e-30
    if scale is None or scale >= smallest:
        return 1, scale
    return (-1, -scale) if scale <= -smallest else (scale, 1.0)


def request_once_prepared(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    options: Options,
    terms: Terms,
    *,
    any_lengths: bool = False,
) -> tuple[Request, Sequences]:
    """The request that the backends would get, with compact copies for the inputs that change."""
    cast = autocast_target(q, k, v)
    factor, scale = split_scale(options.scale)
    request, sequences = make_request(
        q, k, v, batch, options._replace(scale=scale), terms, cast=cast, any_lengths=any_lengths
    )
    operands = {"q": request.q, "k": request.k, "v": request.v}
    for (name, operand), x in zip(operands.items(), (q, k, v), strict=True):
        if x.dtype != request.dtype or (name == "q" and factor != 1):
            packed = request.form == "packed" and (name == "q" or not request.cache_layout)
            copy = result_like(request.in_memory(name, operand), packed, operand.dim)
            operands[name] = request.relocated(name, copy)
    return request._replace(q=operands["q"], k=operands["k"], v=operands["v"]), sequences


def shaped_as_out(lse: Tensor, out: Tensor, batch: Batch, options: Options) -> Tensor:
    """A view of the backends' ``lse`` with the shape ``out.shape[:-1]``."""
    if out.ndim == 3:
        return lse
    if batch.form == "packed":
        lse = lse[None]
    return lse.mT if lse_is_transposed(batch, options.layout or "bhsd") else lse


def lse_is_transposed(batch: Batch, layout: Layout) -> bool:
    """Whether the caller has heads and tokens the other way round from the backends' ``lse``."""
    return (batch.form == "packed") == (layout == "bhsd")
