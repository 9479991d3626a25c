"""The checks of ``kv_start`` and ``block_table``, with PyTorch's operators on any device."""

import torch
from torch import Tensor

from ._faults import BAD_PAGE, BAD_START, Fault, fault_tensor, spoil
from ._lengths import HOST, Lengths, Sequences
from ._request import Request
from ._terms import Terms


def check_on_the_host(request: Request, sequences: Sequences, terms: Terms) -> None:
    """Raise for whatever can be seen without waiting for a GPU."""
    waits = request.device.type not in ("cuda", "meta")
    seen = {
        name: x.cpu()
        for name, x in terms.items()
        if name in ("starts", "table") and (waits or x.is_cpu)
    }
    if not (
        all(x is None or x.host is not None for x in sequences)
        and ("starts" in seen) == request.left_padded
    ):
        seen.pop("table", None)
    for fault, is_bad in _faults(request, sequences, seen, HOST):
        if is_bad:
            raise ValueError(str(Fault(*fault.tolist())))


def spoil_if_bad(
    request: Request, sequences: Sequences, terms: Terms, results: list[Tensor]
) -> None:
    """Check on the device, and post any fault."""
    for fault, is_bad in _faults(request, sequences, terms, request.device):
        spoil(results, fault, is_bad, request.device)


def _faults(
    request: Request, sequences: Sequences, terms: Terms, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    found, capacity = [], request.k.tokens
    starts = terms["starts"].long() if "starts" in terms else None
    if request.sequences and request.pages and "table" in terms and capacity:
        queries = each_length(sequences.q, request.q.tokens, request.sequences, device)
        keys = each_length(sequences.kv, capacity, request.sequences, device)
        left, right, bottom_right = request.band
        shift = (keys - queries) * bottom_right
        first = keys * 0 if left is None else shift - left
        end = keys if right is None else keys.minimum(shift + queries + right)
        first = first if starts is None else first.maximum(starts)
        found.append(first_bad_page(terms["table"], *request.pages, first, end * (queries > 0)))
    if request.sequences and starts is not None:
        bad = (starts < 0) | (starts > capacity)
        index = bad.int().argmax(0, keepdim=True)
        found.append((fault_tensor(BAD_START, 0, index, 0, starts[index], capacity, 0), bad[index]))
    return found


def each_length(lengths: Lengths | None, tokens: int, count: int, device: torch.device) -> Tensor:
    if lengths is None:
        return torch.full((count,), tokens, device=device)
    values = lengths.on(device).long()
    return values.diff() if lengths.cumulative else values


def first_bad_page(
    table: Tensor, count: int, size: int, first: Tensor, end: Tensor
) -> tuple[Tensor, Tensor]:
    """A fault, and whether it is one, in the pages of each sequence's ``first`` to ``end``."""
    first, end = first.clamp(min=0)[:, None], end[:, None]
    slots = torch.arange(table.shape[1], device=table.device) * size
    table = table.long()
    bad = ((table < 0) | (table >= count)) & (slots + size > first) & (slots < end) & (first < end)
    index = bad.flatten().int().argmax(0, keepdim=True)
    sequence, entry = index // table.shape[1], index % table.shape[1]
    fault = fault_tensor(BAD_PAGE, 0, sequence, entry, table[sequence, entry], count, 0)
    return fault, bad[sequence, entry]
