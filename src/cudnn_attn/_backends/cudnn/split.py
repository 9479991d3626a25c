"""A backward that is too large for cuDNN, run a few heads at a time.

Past 2**31 elements of ``out``, cuDNN returns wrong ``dq`` and ``dk`` with no error, whatever the
batch form and even with int64 offsets. The forward has no such limit.
"""

from collections.abc import Callable

from torch import Tensor

from ..._memory import Operand, contiguous_and_aligned, view_as_bhsd
from ..._request import KEY_SIDE, Request, results
from . import placement


def heads_that_fit(request: Request) -> int:
    """The most query heads that one backward launch can take, in equal parts; 0 if not even one."""
    heads = request.q.heads
    tokens = request.q.batch * max(request.q.tokens, request.k.tokens)
    elements = tokens * max(placement.head_dims(request, "packed"))
    group = heads // request.k.heads
    even = (n for n in range(heads, 0, -1) if heads % n == 0 and 0 in (n % group, group % n))
    return next((n for n in even if n * elements <= placement.BACKWARD_ELEMENTS), 0)


def part_of(request: Request) -> Request:
    """The request of each launch: all of ``request``, or a compact copy of some of its heads."""
    if request.backward is None:
        return request
    heads = heads_that_fit(request)
    if heads == request.q.heads:
        return request

    def narrowed(x: Operand, count: int) -> Operand:
        return x._replace(heads=count).compact(token_major=True)

    kv_heads = max(heads * request.k.heads // request.q.heads, 1)
    out = narrowed(request.backward.out, heads)
    return request._replace(
        q=narrowed(request.q, heads),
        k=narrowed(request.k, kv_heads),
        v=narrowed(request.v, kv_heads),
        backward=request.backward._replace(out=out, dout=out),
    )


def run_in_parts(
    request: Request,
    part: Request,
    tensors: dict[str, Tensor],
    launch: Callable[[dict[str, Tensor]], None],
) -> None:
    assert part.backward is not None
    inputs = {"q": part.q, "k": part.k, "v": part.v}
    inputs["out"] = inputs["dout"] = part.backward.out
    gradients = dict(zip(("dq", "dk", "dv"), results(part), strict=True))
    operands = inputs | gradients
    pieces = {
        name: x.allocate(part.layout, part.dtype, part.device) for name, x in operands.items()
    }
    whole, some = (
        {name: view_as_bhsd(source[name], part.layout) for name in operands}
        for source in (tensors, pieces)
    )
    for name in gradients:
        tensors[name].zero_()
    for first in range(0, request.q.heads, part.q.heads):
        first_kv = first * request.k.heads // request.q.heads
        slices = {
            name: whole[name].narrow(1, first_kv if name in KEY_SIDE else first, x.heads)
            for name, x in operands.items()
        }
        for name in inputs:
            some[name].copy_(slices[name])
        lse = tensors["lse"].narrow(1, first, part.q.heads)
        launch(pieces | {"lse": contiguous_and_aligned(lse)})
        for name in gradients:
            slices[name].add_(some[name])  # parts may share a KV head
