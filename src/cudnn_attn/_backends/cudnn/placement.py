"""How a graph sees a call's tensors, and which of them need a copy to be seen that way."""

from functools import lru_cache
from typing import Literal, NamedTuple

from ..._memory import ALIGNMENT, Operand
from ..._request import REMEMBERED_CALLS, Request, results
from .environment import Gpu

ALIGNED_ELEMENTS = ALIGNMENT // 2  # both dtypes take two bytes
BACKWARD_ELEMENTS = 1 << 31  # how far the backward can address out and dout
PACKED_BACKWARD_DIMS = (64, 128, 256)

Kind = Literal["dense", "masked", "padded", "decode", "packed"]
"""What a graph reads from the GPU: nothing, lengths, or (the last three) lengths and offsets.

A padded batch needs offsets too: with lengths alone, cuDNN lets a NaN in the padding through. The
first three kinds fit one shape. The last two serve any smaller batch, dense and padded ones too;
``decode`` is for one query a sequence.
"""
RAGGED = ("padded", "decode", "packed")
GENERAL = ("decode", "packed")


class Placement(NamedTuple):
    operands: dict[str, Operand]
    staged: tuple[str, ...]


@lru_cache(REMEMBERED_CALLS)
def place(request: Request, gpu: Gpu, kind: Kind, fold: int) -> Placement:
    """``fold`` is how many sequences of the graph each sequence of the call becomes, by heads."""
    given = {"q": request.q, "k": request.k, "v": request.v}
    backward = request.backward
    if backward is None:
        (given["out"],) = results(request)
    else:
        given["out"], given["dout"] = backward.out, backward.dout
        given["dq"], given["dk"], given["dv"] = results(request)
    dim, dim_v = head_dims(request, kind)
    # A head-major tensor has its length in its head stride, which a general graph sheds only by
    # folding. Only Hopper is known to take offsets into a head-major tensor at all.
    any_order = kind not in RAGGED or fold > 1 or (kind == "padded" and gpu.is_hopper)
    # The ragged backward addresses dq and its workspace by q's offsets, and dout by out's.
    like_q = ("q", "out", "dout", "dq") if kind in RAGGED and backward else ()
    q_order = not any_order or (fold == 1 and request.q.token_major)

    operands = {}
    for name, x in given.items():
        wanted = dim if name in ("q", "k", "dq", "dk") else dim_v
        if name in like_q:
            x = x.compact(token_major=q_order, dim=wanted)
        elif name in ("dk", "dv") and fold > x.heads:
            # Each query head gets a gradient of its own, and they are summed afterwards.
            x = x._replace(heads=fold).compact(token_major=False, dim=wanted)
        elif not (
            x.dim == wanted
            and (any_order or x.token_major)
            and x.is_spaced_by(ALIGNED_ELEMENTS)
            and 0 not in x.strides
            and (backward is None or name not in ("out", "dout") or _in_reach(x))
        ):
            x = x.compact(token_major=x.token_major or not any_order, dim=wanted)
        operands[name] = x
    lse = given["lse"] = request.lse
    operands["lse"] = lse.compact(token_major=True) if kind == "packed" and fold == 1 else lse
    staged = [name for name, x in given.items() if operands[name] != x]
    # A decode graph has no offsets for lse, and may write it for its spare sequences.
    return Placement(operands, (*staged, "lse") if kind == "decode" else tuple(staged))


def _in_reach(x: Operand) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(x[:4], x.strides, strict=True))
    return last < BACKWARD_ELEMENTS


def head_dims(request: Request, kind: Kind) -> tuple[int, int]:
    """The head dims to declare. Zeros pad the tensors up to them, and change no result."""
    backward = request.backward is not None
    dims = request.q.dim, request.v.dim
    if kind == "packed" and backward:
        # At any other size, this backward pays for the batch times the whole declared length.
        dim, dim_v = (next((size for size in PACKED_BACKWARD_DIMS if size >= n), n) for n in dims)
        if 128 < dims[0] <= 192 and dim_v <= 128:  # one more pair has a fast path
            dim, dim_v = 192, 128
    else:
        dim, dim_v = (round_up(n, ALIGNED_ELEMENTS) for n in dims)
    return dim, dim_v


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step
