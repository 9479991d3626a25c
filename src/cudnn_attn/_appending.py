"""The checks of an ``append_kv`` call, and its writing: by a kernel, or else by indexing."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _cuda, _faults, _pages, _terms
from ._agreement import ambiguous_cache, check_count, check_extent, check_rules
from ._arguments import Batch, read_lengths
from ._backends.triton import append_launch
from ._kernel import triton_obstacle
from ._lengths import HOST, MOST_TOKENS, Sequences
from ._memory import Layout, Operand, Signature, signature, to_bhsd, view_as_bhsd
from ._request import DTYPES, REMEMBERED_CALLS, Pages

NAMES = ("k_cache", "v_cache", "k", "v")


class _Call(NamedTuple):
    layouts: tuple[Layout, Layout]  # of the cache, and of the new tokens
    capacity: int
    launch: append_launch.Launch | None


def append(
    tensors: Sequence[Tensor], batch: Batch, table: Tensor | None, layout: Layout | None
) -> None:
    k_cache, v_cache, k, v = tensors
    on_gpu = _has_kernel(k_cache.device)
    sequences = read_lengths(batch, batch.of_q, batch.of_kv, on_gpu)
    of_new, of_kv = sequences
    assert of_kv is not None
    dtype = k_cache.dtype
    if not k.dtype == v.dtype == dtype and {k.dtype, v.dtype, dtype}.issubset(DTYPES):
        tensors = k_cache, v_cache, k.to(dtype), v.to(dtype)
    described = tuple([(signature(x), x.dtype, x.device) for x in tensors])
    counts = of_new and of_new.sequences, of_kv.sequences, None if table is None else table.shape
    call = _checked(described, batch.form == "packed", layout, on_gpu, *counts)
    if of_kv.host is not None and (of_new is None or of_new.host is not None):
        seen = None if table is None or (on_gpu and not table.is_cpu) else table.cpu()
        lengths = _checked_on_the_host(tensors, batch, sequences, seen, call)
    if not on_gpu:
        page_size = to_bhsd(k_cache.shape, call.layouts[0])[2]
        places = _places(*lengths, batch.form == "packed", seen, page_size)
        for pool, new in zip(tensors[:2], tensors[2:], strict=True):
            target, source = map(view_as_bhsd, (pool, new), call.layouts)
            target[places[2], :, places[3]] = source[places[0], :, places[1]]
    elif call.launch:
        device = k_cache.device
        if table is not None:
            table = _terms.ready({"table": table}, k_cache, 0)["table"]
        with _cuda.made_current(device):
            call.launch(
                tensors, None if of_new is None else of_new.on(device), of_kv.on(device), table
            )


@cache
def _has_kernel(device: torch.device) -> bool:
    return not (_cuda.obstacle(device) or triton_obstacle())


def check_shapes(
    shapes: Sequence[Sequence[int]], packed: bool, paged: bool, layout: Layout | None
) -> tuple[Layout, Layout]:
    """The layouts of the cache and of the new tokens. The shapes may be symbolic."""

    def got() -> str:
        return "got k_cache {}, v_cache {}, k {} and v {}".format(*map(tuple, shapes))

    ranks = tuple(map(len, shapes))
    if ranks != (4, 4, 4, 4) and not (packed and ranks == (4, 4, 3, 3)):
        raise ValueError(
            f"the caches must be 4-D, and k and v too or (T, H, D) with cu_seqlens, {got()}"
        )
    if packed and layout is None:
        raise ambiguous_cache(got())
    of_cache = layout or "bhsd"
    of_new: Layout = "thd" if len(shapes[2]) == 3 else of_cache
    k_cache, v_cache, k, v = map(to_bhsd, shapes, (of_cache, of_cache, of_new, of_new))
    rules = (
        (
            k_cache[:3] == v_cache[:3] and k[:3] == v[:3],
            "keys and values may differ only in head dim",
        ),
        (k[1] == k_cache[1], "k and v must have the cache's heads"),
        (k[3] == k_cache[3] and v[3] == v_cache[3], "k and v must have their caches' head dims"),
        (not packed or k[0] == 1, "with cu_seqlens, the batch size of k and v must be 1"),
        (packed or paged or k[0] == k_cache[0], "k and v must have the cache's batch size"),
    )
    check_rules(rules, got, of_cache)
    return of_cache, of_new


@lru_cache(REMEMBERED_CALLS)
def _checked(
    described: tuple[tuple[Signature, torch.dtype, torch.device], ...],
    packed: bool,
    layout: Layout | None,
    on_gpu: bool,
    count_new: int | None,
    count_kv: int,
    table: tuple[int, ...] | None,
) -> _Call:
    signatures, dtypes, devices = zip(*described, strict=True)
    if len(set(dtypes)) > 1 or dtypes[0] not in DTYPES:
        raise TypeError(f"{', '.join(NAMES)} must have one floating dtype, got {dtypes}")
    if len(set(devices)) > 1:
        raise ValueError(f"{', '.join(NAMES)} must be on one device, got {devices}")
    of_cache, of_new = check_shapes([x[0] for x in signatures], packed, table is not None, layout)
    operands = list(map(Operand.of, signatures, (of_cache, of_cache, of_new, of_new)))
    pool, _, new, _ = operands
    count = count_new if packed and count_new is not None else new.batch
    counts = {
        "seqlens": count_new,
        "seqlens_kv": count_kv,
        "k_cache": None if table else pool.batch,
    }
    for name, given in counts.items():
        check_count(name, given, count)
    capacity = pool.tokens
    if table is not None:
        _terms.check_term("table", table, HOST, (count, 0, 0, 0), HOST, True)
        capacity = Pages(pool.batch, pool.tokens).capacity(table[1])
    if max(capacity, new.batch * new.tokens) > MOST_TOKENS:
        raise ValueError(
            f"k, and each sequence of the cache, must hold at most {MOST_TOKENS} tokens"
        )
    for name, x in zip(NAMES, operands[:2], strict=False):
        if (
            any(size > 1 and stride == 0 for size, stride in zip(x[:4], x.strides, strict=True))
            and x.elements
        ):
            raise ValueError(f"{name} must not be broadcast, got the strides {x.strides}")
    batch: dict[str, Any] = {
        "packed": packed,
        "sequences": count,
        "capacity": capacity,
        "paged": table is not None,
    }
    launches = on_gpu and count > 0
    launch = (
        append_launch.Launch(operands, dtypes[0].itemsize, devices[0], **batch)
        if launches
        else None
    )
    return _Call((of_cache, of_new), capacity, launch)


def _checked_on_the_host(
    tensors: Sequence[Tensor], batch: Batch, sequences: Sequences, table: Tensor | None, call: _Call
) -> tuple[Tensor, Tensor]:
    """Each sequence's new tokens, and its keys."""
    pages, _, page_size, _ = to_bhsd(tensors[0].shape, call.layouts[0])
    tokens = to_bhsd(tensors[2].shape, call.layouts[1])[2]
    limits = (tokens, "k"), (call.capacity, "k_cache")
    for name, facts, (limit, of) in zip(batch.names, sequences.facts, limits, strict=True):
        check_extent(name, facts.extent, of, limit)
    count = sequences.facts[1].sequences or 0
    new, keys = (_pages.each_length(x, tokens, count, HOST) for x in sequences)
    written = new * (keys > 0)
    if (written > keys).any():
        at = int((written > keys).int().argmax())
        fault = _faults.Fault(_faults.TOO_FEW_KEYS, 0, at, int(new[at]), int(keys[at]), 0, 0)
        raise ValueError(str(fault))
    if table is not None and written.any():
        words, is_bad = _pages.first_bad_page(table, pages, page_size, keys - written, keys)
        if is_bad:
            raise ValueError(str(_faults.Fault(*words.tolist())))
    return new, keys


def _places(
    new: Tensor, keys: Tensor, packed: bool, table: Tensor | None, page_size: int
) -> tuple[Tensor, ...]:
    """Each new token's batch row and token in k, and then in the cache."""
    written = new * (keys > 0)
    sequence = torch.repeat_interleave(written)
    index = torch.arange(len(sequence), device=HOST) - (written.cumsum(0) - written)[sequence]
    slot = (keys - written)[sequence] + index
    source = sequence, index
    if packed:
        source = sequence * 0, (new.cumsum(0) - new)[sequence] + index
    if table is None:
        return *source, sequence, slot
    return *source, table[sequence, slot // page_size].long(), slot % page_size
