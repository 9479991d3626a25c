"""Which keys each query sees: one interval of rows, whatever the batch form."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..._lengths import HOST, Lengths, Sequences
from ..._request import Request

TILE_QUERIES = 64


_ALL = slice(None)

_Span = tuple[slice, slice, slice, int, int]  # the first fields of a Tile, and its keys' two ends


class Tile(NamedTuple):
    batch: slice  # of q
    kv_batch: slice
    queries: slice
    keys: slice  # holds every key that these queries see
    hidden: Tensor  # (batch or 1, 1, 1, queries, keys)
    owned: Tensor | None  # if other tiles hold these queries too, those that this one answers for

    def part(self, x: Tensor) -> Tensor:
        """The view of a tensor that broadcasts to (batch, ..., queries, keys)."""
        return self.rows(x)[..., self.keys if x.shape[-1] > 1 else _ALL]

    def rows(self, x: Tensor) -> Tensor:
        """The view of a tensor that broadcasts to (batch, ..., queries, any)."""
        batch, queries = (
            own if size > 1 else _ALL
            for own, size in ((self.batch, len(x)), (self.queries, x.shape[-2]))
        )
        return x[batch, ..., queries, :]

    def put(self, x: Tensor, values: Tensor) -> None:
        rows = self.rows(x)
        rows.copy_(values if self.owned is None else values.where(self.owned, rows))


class Queries(NamedTuple):
    """Each broadcasts to (batch, queries)."""

    first: Tensor  # it sees the rows of k from here up to ``end``
    end: Tensor
    position: Tensor  # the row of k that it faces
    sequence: Tensor
    live: Tensor  # it is in a sequence


class Visibility:
    def __init__(self, request: Request, sequences: Sequences, starts: Tensor | None) -> None:
        self._request, self._sequences, self._starts = request, sequences, starts
        self.queries = self._find_queries(request.device)
        self.first, self.end = self.queries[:2]
        known = all(lengths is None or lengths.host is not None for lengths in sequences)
        self._known = known and (starts is None or starts.is_cpu)
        # Each tile then holds one sequence in a batch row, and fetches only the keys that it sees.
        self.over_cache = (
            request.needs_cache_kernels
            or request.left_padded
            or (request.form == "padded" and not request.same_lengths)
        )
        self.groups_by_length = (
            request.form == "padded" and self.first.is_cpu and not self.over_cache
        )

    def tiles(self) -> Iterator[Tile]:
        shared = self._request.cache_layout is not None and not self._known
        for batch, kv_batch, queries, start, stop in self._spans():
            if start < stop:
                tile = Tile(batch, kv_batch, queries, slice(start, stop), self.first, None)
                keys = torch.arange(start, stop, device=self._request.device)
                first, end = (tile.rows(x[:, None, None, :, None]) for x in (self.first, self.end))
                hidden, owned = (keys < first) | (keys >= end), None
                if shared:
                    owned = self.queries.sequence[:, None, None, queries, None] == kv_batch.start
                    hidden |= ~owned
                yield tile._replace(hidden=hidden, owned=owned)

    def _find_queries(self, device: torch.device) -> Queries:
        request = self._request
        tokens_kv = request.k.tokens
        row = torch.arange(request.q.tokens, device=device)[None]

        def values(lengths: Lengths | None, tokens: int) -> Tensor:
            if lengths is None:
                return torch.full((1,), tokens, device=device)
            return lengths.on(device).long().clamp(0, tokens)

        of_q = values(self._sequences.q, request.q.tokens)
        of_kv = values(self._sequences.kv, tokens_kv)
        if request.form == "packed":
            owner = (torch.searchsorted(of_q, row, right=True) - 1).clamp(0, request.sequences - 1)
            len_q, row = of_q.diff()[owner], row - of_q[owner]
            if request.cache_layout:
                len_kv, key_zero = of_kv[owner], of_kv.new_zeros(())
            else:
                len_kv, key_zero = of_kv.diff()[owner], of_kv[owner]
        else:
            len_q, len_kv, key_zero = of_q[:, None], of_kv[:, None], of_kv.new_zeros(())
            owner = torch.arange(request.q.batch, device=device)[:, None]

        left, right, bottom_right = request.band
        unbounded = request.q.tokens + tokens_kv
        position = row + (len_kv - len_q) * bottom_right
        first = (position - (unbounded if left is None else left)).clamp(min=0)
        end = (position + (unbounded if right is None else right) + 1).minimum(len_kv)
        if self._starts is not None:
            first = first.maximum(self._starts[owner])
        live = row < len_q
        sees = live & (first < end)
        # A row that sees nothing gets an interval that widens no tile.
        first, end = (key_zero + first).where(sees, tokens_kv), (key_zero + end).where(sees, 0)
        return Queries(first, end, key_zero + position, owner, live)

    def _spans(self) -> Iterator[_Span]:
        """Each tile's keys are exact if the host knows the lengths, and otherwise a bound."""
        request = self._request
        if self._known:
            first, end, *_ = self.queries if self.first.is_cpu else self._find_queries(HOST)
        behind, ahead = (
            request.longest_q if side is None else min(side, request.longest_q)
            for side in request.band[:2]
        )
        for batch, kv_batch, begin, stop in self._runs():
            for start in range(begin, stop, TILE_QUERIES):
                queries = slice(start, min(start + TILE_QUERIES, stop))
                keys = 0, request.k.tokens
                if self._known:
                    rows = batch if len(first) > 1 else _ALL, queries
                    keys = int(first[rows].min()), int(end[rows].max())
                elif request.same_lengths:
                    keys = max(start - behind, 0), min(queries.stop + ahead, request.k.tokens)
                yield batch, kv_batch, queries, *keys

    def _runs(self) -> Iterator[tuple[slice, slice, int, int]]:
        """Batch rows of q and of k, and the queries there that are cut into tiles."""
        request, of_q = self._request, self._sequences.q
        if self.groups_by_length and of_q:
            yield from _group_by_length(of_q.on(HOST).clamp(0, request.q.tokens).tolist())
            return
        if not (request.cache_layout or (self.over_cache and self._known)):
            yield _ALL, _ALL, 0, request.q.tokens
            return
        bounds = of_q.host.tolist() if self._known and of_q and of_q.host is not None else None
        for index in range(request.sequences):
            own = slice(index, index + 1)
            if request.cache_layout:
                begin, stop = bounds[index : index + 2] if bounds else (0, request.q.tokens)
                yield _ALL, own, begin, stop
            else:
                yield own, own, 0, bounds[index] if bounds else request.q.tokens


def _group_by_length(lengths: list[int]) -> Iterator[tuple[slice, slice, int, int]]:
    """Runs of adjacent batch rows of similar length, so that no tile is mostly padding."""
    start = 0
    for _, group in groupby(lengths, lambda length: (length // TILE_QUERIES).bit_length()):
        group_lengths = list(group)
        rows = slice(start, start + len(group_lengths))
        yield rows, rows, 0, max(group_lengths)
        start = rows.stop
