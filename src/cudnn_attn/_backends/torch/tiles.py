"""Attention and its gradients, a tile of queries at a time.

A tile may span sequences and padding, and a hidden weight of 0 times a NaN there would still be
NaN. So each weighted sum runs over finite values, and the NaN is put back where it belongs.
"""

from contextlib import nullcontext

import torch
from torch import Tensor

from ... import _pages
from ..._autocast import autocast_dtype
from ..._faults import spoil_if_bad
from ..._lengths import Sequences
from ..._memory import view_as_bhsd
from ..._request import Request, written
from .keys import finite, make_keys
from .scores import Scoring
from .visibility import Visibility

_BY_QUERY = ("lse", "dlse", "dsinks")
_BY_TOKEN = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")


def run(request: Request, sequences: Sequences, tensors: dict[str, Tensor]) -> None:
    if "lse" not in tensors:
        tensors = tensors | {"lse": request.new_lse()}
    casts = autocast_dtype(request.device)
    with torch.autocast(request.device.type, enabled=False) if casts else nullcontext():
        visibility = Visibility(request, sequences, tensors.get("starts"))
        views = {name: _grouped(name, x, request) for name, x in tensors.items()}
        (_backward if request.backward else _forward)(request, visibility, views)
        results = list(written(request, views).values())
        if request.device.type == "cuda":  # elsewhere the host has checked them
            _pages.spoil_if_bad(request, sequences, tensors, results)
        spoil_if_bad(request, sequences, results)


def _forward(request: Request, visibility: Visibility, tensors: dict[str, Tensor]) -> None:
    scoring = Scoring(request, visibility.queries, tensors)
    q, out, lse = tensors["q"], tensors["out"].zero_(), tensors["lse"]
    lse[:] = -torch.inf if scoring.sinks is None else scoring.sinks
    keys = make_keys(request, tensors, visibility)
    for tile in visibility.tiles():
        k, _, v = keys.of(tile)
        softmax = scoring.softmax(_dots(tile.rows(q).to(k.dtype), k), tile)
        tile.put(out, _sum_over_keys(scoring.drop(softmax.weights, tile), v) / softmax.total)
        tile.put(lse, softmax.lse)
    keys.put_back_nans(out, visibility)


def _backward(request: Request, visibility: Visibility, tensors: dict[str, Tensor]) -> None:
    dtype, scoring = request.lse_dtype, Scoring(request, visibility.queries, tensors)
    keys = make_keys(request, tensors, visibility)
    dq, dsinks = tensors["dq"].zero_(), tensors.get("dsinks")
    names = [name for name in ("dk", "dv", "dmask") if name in tensors]
    sums = {name: tensors[name].new_zeros(tensors[name].shape, dtype=dtype) for name in names}
    if dsinks is not None:
        dsinks[:] = tensors.get("dlse", 0)  # where a query sees no key, its lse is its sink
    for tile in visibility.tiles():
        q, dout = (tile.rows(tensors[name]).to(dtype) for name in ("q", "dout"))
        k, v, finite_k = keys.of(tile)
        # A tile holds whole rows, so nothing has to be rebuilt from the rounded out and lse.
        softmax = scoring.softmax(_dots(q, k), tile)
        weights = softmax.weights.div_(softmax.total)
        dweights = scoring.drop(_dots(dout, v), tile).masked_fill_(tile.hidden, 0)
        row_sums = (weights * dweights).sum(-1, keepdim=True)
        if "dlse" in tensors:
            row_sums -= tile.rows(tensors["dlse"])
        if dsinks is not None and softmax.sink is not None:
            tile.put(dsinks, -softmax.sink / softmax.total * row_sums)
        dscores = dweights.sub_(row_sums).mul_(weights).masked_fill_(tile.hidden, 0)
        if "dmask" in sums:
            dmask = tile.part(scoring.grouped(sums["dmask"]))
            dmask += dscores.sum_to_size(dmask.shape)
        if softmax.slant is not None:
            dscores.mul_(softmax.slant).masked_fill_(tile.hidden, 0)
        tile.put(dq, _sum_over_keys(dscores, finite_k) * request.scale)
        if "dk" in sums:
            # This carries a NaN in dout to the weights of its row, and so to dv.
            scoring.drop(weights, tile).add_((dout * 0).sum(-1, keepdim=True))
            weights.masked_fill_(tile.hidden, 0)
            place = tile.kv_batch, slice(None), 0, tile.keys
            sums["dk"][place].add_(_sum_over_queries(dscores, finite(q)), alpha=request.scale)
            sums["dv"][place].add_(_sum_over_queries(weights, finite(dout)))
    for name, x in sums.items():
        tensors[name].copy_(x)
    if dsinks is not None and scoring.sinks is not None:
        dsinks.masked_fill_(scoring.sinks.isneginf(), 0)


def as_bhsd(name: str, x: Tensor, request: Request) -> Tensor:
    """A view of one of a launch's tensors. Terms stay as they are."""
    if name in _BY_QUERY:
        return view_as_bhsd(x.unsqueeze(-1), "thd" if request.form == "packed" else "bhsd")
    return view_as_bhsd(x, request.layout_of(name)) if name in _BY_TOKEN else x


def _grouped(name: str, x: Tensor, request: Request) -> Tensor:
    """As (batch, KV heads, heads that share one, tokens, dim)."""
    view = as_bhsd(name, x, request)
    return view.unflatten(1, (request.k.heads, -1)) if name in _BY_QUERY + _BY_TOKEN else view


# The heads of a group are folded into the rows of these products, so K and V are never repeated.
def _dots(rows: Tensor, keys: Tensor) -> Tensor:
    return (rows.flatten(2, 3) @ keys.mT).unflatten(2, rows.shape[2:4])


def _sum_over_keys(weights: Tensor, keys: Tensor) -> Tensor:
    return (weights.flatten(2, 3) @ keys).unflatten(2, weights.shape[2:4])


def _sum_over_queries(weights: Tensor, rows: Tensor) -> Tensor:
    return weights.flatten(2, 3).mT @ rows.flatten(2, 3)
