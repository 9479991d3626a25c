"""The kernel that brings sinks to the results of a graph that never saw them."""

from typing import Any

import triton
import triton.language as tl

from ..triton.scores import with_sinks
from ..triton.tile import Strided


@triton.jit
def _offsets(x: Strided, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> Any:
    return batch * x.batch + head * x.head + token * x.token


@triton.jit
def apply_sinks(
    out: Strided,
    dout: Strided,
    lse: Strided,
    shares: Strided,
    sinks: tl.tensor,
    heads: tl.int32,
    tokens: tl.int32,
    dim: tl.int32,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Correct ``out`` and ``lse``, or write each query's share of its sink's gradient."""
    index, blocks = tl.program_id(0), tl.cdiv(tokens, ROWS)
    head, batch = index % heads, index // heads // blocks
    token = index // heads % blocks * ROWS + tl.arange(0, ROWS)
    place, exists = _offsets(lse, batch, head, token), token < tokens
    logs, sink = tl.load(lse.address + place, exists, 0.0), tl.load(sinks + head)
    if not BACKWARD:
        logs, share_of_keys = with_sinks(logs, sink)
    products = tl.zeros([ROWS, 64], tl.float32)
    for first in range(0, dim, 64):
        column = first + tl.arange(0, 64)[None, :]
        inside = exists[:, None] & (column < dim)
        at_out = out.address + _offsets(out, batch, head, token)[:, None] + column
        outs = tl.load(at_out, inside, 0.0).to(tl.float32)
        if BACKWARD:
            at_dout = dout.address + _offsets(dout, batch, head, token)[:, None] + column
            products += outs * tl.load(at_dout, inside, 0.0)
        else:
            tl.store(at_out, (outs * share_of_keys[:, None]).to(at_out.dtype.element_ty), inside)
    if BACKWARD:
        found = -tl.exp(sink - logs) * tl.sum(products, 1)
        at_shares = shares.address + _offsets(shares, batch, head, token)
        tl.store(at_shares, tl.where(logs == float("-inf"), 0.0, found), exists)
    else:
        tl.debug_barrier()  # several threads may read each lse
        tl.store(lse.address + place, logs, exists)
