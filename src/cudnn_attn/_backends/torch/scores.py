"""From a tile's dot products to its weights, with the call's options.

Tensors here have the axes (batch, KV heads, heads that share one, queries, keys).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import _dropout
from ..._request import Request
from .visibility import Queries, Tile


class Softmax(NamedTuple):
    weights: Tensor  # not yet divided by the total
    total: Tensor  # at least 1
    lse: Tensor
    sink: Tensor | None  # its weight
    slant: Tensor | None  # softcap's derivative


class Scoring:
    def __init__(self, request: Request, queries: Queries, tensors: dict[str, Tensor]) -> None:
        self._request, q = request, request.q
        self._mask = self._slopes = self.sinks = self._hashes = None
        if "mask" in tensors:
            self._mask = self.grouped(tensors["mask"])
        if "slopes" in tensors:
            slopes = tensors["slopes"].view(-1, q.heads)
            per_sequence = request.scores.slopes_per_sequence
            slopes = slopes[queries.sequence].mT if per_sequence else slopes[..., None]
            self._slopes = self.grouped(slopes[..., None])
            self._positions = queries.position[:, None, None, :, None]
        if "sinks" in tensors:
            sinks = tensors["sinks"][:, None].where(queries.live[:, None], -torch.inf)
            self.sinks = self.grouped(sinks[..., None])
        if "seed" in tensors:
            of_q, of_k = _dropout.hashes(tensors["seed"], *q[:3], request.k.tokens)
            self._hashes = self.grouped(of_q), of_k

    def grouped(self, x: Tensor) -> Tensor:
        """A view of what broadcasts to (batch, heads, queries, keys)."""
        return x.unflatten(1, (min(self._request.k.heads, x.shape[1]), -1))

    def softmax(self, dots: Tensor, tile: Tile) -> Softmax:
        """``dots`` is overwritten."""
        scores, slant = self._scores(dots, tile)
        peak = scores.amax(-1, keepdim=True)
        sink = None if self.sinks is None else tile.part(self.sinks)
        if sink is not None:
            peak = peak.maximum(sink)
        peak.masked_fill_(peak.isneginf(), 0)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if sink is not None:
            sink = (sink - peak).exp_()
            total += sink
        # The peak's own weight is 1, so only a row with nothing to weigh has a total below it.
        return Softmax(weights, total.clamp(min=1), peak + total.log(), sink, slant)

    def drop(self, x: Tensor, tile: Tile) -> Tensor:
        """``x``, multiplied in place by each weight's dropout factor."""
        if self._hashes is None:
            return x
        (of_q, of_k), p = self._hashes, self._request.scores.dropout_p
        return x.mul_(_dropout.is_kept(tile.part(of_q), of_k[tile.keys], p)).mul_(_dropout.boost(p))

    def _scores(self, dots: Tensor, tile: Tile) -> tuple[Tensor, Tensor | None]:
        scale, softcap, slant = self._request.scale, self._request.scores.softcap, None
        scores = dots.mul_(scale / (softcap or 1))
        if softcap:
            scores.tanh_()
            slant = 1 - scores.square() if self._request.backward else None
            scores.mul_(softcap)
        if self._mask is not None and (mask := tile.part(self._mask)).dtype == torch.bool:
            scores.masked_fill_(~mask, -torch.inf)
        elif self._mask is not None:
            scores.add_(mask).masked_fill_(mask <= torch.finfo(mask.dtype).min, -torch.inf)
        if self._slopes is not None:
            keys = torch.arange(tile.keys.start, tile.keys.stop, device=dots.device)
            distance = (tile.part(self._positions) - keys).abs_().to(dots.dtype)
            scores.addcmul_(tile.part(self._slopes), distance, value=-1)
        return scores.masked_fill_(tile.hidden, -torch.inf), slant
