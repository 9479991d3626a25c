"""The commonest calls, seen before, go straight to their route.

Checking a call takes longer than a small launch. A shortcut is keyed by the value of everything
that the checks read, and lies among the cache's routes so that it goes when its plan does.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ._lengths import READABLE, Lengths, Sequences
from ._memory import ALIGNMENT
from ._ops import needs_gradient
from ._options import WINDOW_SIDES
from ._packing import Packing
from ._request import allows_tf32
from ._terms import Terms, is_readable, wanted_dtype

Found = tuple[Hashable, Sequences, Terms]

_NO_LENGTHS = Sequences()
_NO_TERMS: Terms = {}


def find(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Any,
    seqlens: Any,
    seqlens_kv: Any,
    kv_start: Any,
    block_table: Any,
    sinks: Any,
    max_seqlen: Any,
    layout: Any,
    causal: Any,
    window: Any,
    align: Any,
    scale: Any,
    softcap: Any,
    backend: Any,
) -> Found | None:
    """The key, the lengths and the terms, or None for a call that has to be checked each time."""
    # Types are tested because 1 == 1.0 == True, and because a tensor's value can change.
    plain = (
        (causal is True or causal is False)
        and (scale is None or (type(scale) is float and scale > 1e-20))
        and (softcap is None or type(softcap) is float)
        and (max_seqlen is None or type(max_seqlen) is int)
        and (layout is None or type(layout) is str)
        and (backend is None or type(backend) is str)
        and type(align) is str
        and (
            window is None or (type(window) is tuple and WINDOW_SIDES.issuperset(map(type, window)))
        )
    )
    on_gpu = q.is_cuda
    if not (plain and (on_gpu or q.is_cpu)) or torch._C._is_any_autocast_enabled():
        return None
    facts: Hashable
    if cu_seqlens is None:
        sequences, facts = _NO_LENGTHS, None
    elif type(cu_seqlens) is Packing and (on_gpu or cu_seqlens._lengths.host is not None):
        sequences, facts = cu_seqlens._sequences, cu_seqlens._lengths.facts
    elif type(cu_seqlens) is Tensor and on_gpu and cu_seqlens.is_cuda:
        lengths = Lengths("cu_seqlens", cu_seqlens, cumulative=True)
        sequences, facts = Sequences(lengths, lengths), lengths.sequences
    else:
        return None
    terms, of_rows = _NO_TERMS, None
    if not seqlens is seqlens_kv is kv_start is block_table is sinks is None:
        found = on_gpu and _of_rows(q, k, v, seqlens, seqlens_kv, kv_start, block_table, sinks)
        if not found:
            return None
        terms, of_rows = found
        of_q = of_kv = sequences[0]
        if seqlens is not None:
            of_q = of_kv = Lengths("seqlens", seqlens, cumulative=False)
        if seqlens_kv is not None and seqlens_kv is not seqlens:
            of_kv = Lengths("seqlens_kv", seqlens_kv, cumulative=False)
        sequences = Sequences(of_q, of_kv)
    try:
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT:
            return None
        # fmt: off
        dtype = q.dtype
        key = (
            q.shape, q.stride(), dtype, q.device,
            k.shape, k.stride(), k.dtype, k.device,
            v.shape, v.stride(), v.dtype, v.device,
            facts, of_rows, max_seqlen, layout, causal, window, align, scale, softcap, backend,
            dtype is torch.float32 and allows_tf32(),
            torch._C._get_deterministic_algorithms(), backend and needs_gradient(q, k, v),
        )
        # fmt: on
    except RuntimeError:  # a sparse or nested tensor
        return None
    return key, sequences, terms


def _of_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Any,
    seqlens_kv: Any,
    kv_start: Any,
    block_table: Any,
    sinks: Any,
) -> tuple[Terms, Hashable] | None:
    """The terms and their part of the key, if all are on q's GPU and can be read as they lie."""
    terms, gpu = {}, q.get_device()
    shapes: list[Hashable] = [seqlens is seqlens_kv]
    for x in (seqlens, seqlens_kv, kv_start, block_table):
        if x is None:
            shapes.append(None)
        elif type(x) is Tensor and x.dtype in READABLE and x.get_device() == gpu and not x.is_neg():
            shapes.append(x.shape)
        else:
            return None
    if kv_start is not None:
        if not is_readable("starts", kv_start):
            return None
        terms["starts"] = kv_start
    if block_table is not None:
        if (k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
            return None
        terms["table"] = block_table
    if sinks is not None:
        fixed = isinstance(sinks, Tensor) and not (sinks.requires_grad and torch.is_grad_enabled())
        if not (fixed and sinks.get_device() == gpu and sinks.is_floating_point()):
            return None
        terms["sinks"] = sinks.to(wanted_dtype("sinks", sinks.dtype, q.dtype))
        if not is_readable("sinks", terms["sinks"]):
            return None
        shapes.append(sinks.shape)
    return terms, tuple(shapes)
