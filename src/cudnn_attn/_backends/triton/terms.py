"""The host's side of ``scores``: its arguments, and the launches and copies that a mask needs."""

import math

import torch
from torch import Tensor

from ... import _dropout
from ..._kernel import Launcher
from ..._memory import ALIGNMENT, Operand
from ..._request import Mask, Request
from ..._workspace import Regions, region
from .settings import MASK_BLOCK, MOST_TILE_TOKENS, Tiles, read_as

_POINTERS = ("mask", "slopes", "sinks", "seed")
_ENOUGH_BLOCKS = 1024
_FEWEST_TO_SKIP = 256  # queries and keys, for the search for hidden blocks to pay


class ScoringArguments:
    """The fields of a ``scores.Scoring``."""

    def __init__(self, request: Request, open_blocks: Launcher | None, regions: Regions) -> None:
        scores, self._copy, self._search = request.scores, None, None
        of_mask: tuple[int, ...] = (0,) * 5
        of_blocks = 0, 0
        if mask := scores.mask:
            self._copy = _Copy(mask, regions) if _needs_copy(mask) else None
            shape, strides = self._copy.geometry if self._copy else mask[:2]
            of_mask = *strides[:3], shape[3], mask.strides[3] != 0
            if open_blocks and _is_worth_searching(request, mask):
                self._search = _Search(open_blocks, request, mask, regions)
                of_blocks = self._search.strides
        self.values: list[float] = [0] * (len(_POINTERS) + 1)
        self.values += *of_mask, *of_blocks, request.q.heads * scores.slopes_per_sequence
        self.values += request.scale, scores.softcap
        self.values += _dropout.boost(scores.dropout_p), _dropout.threshold(scores.dropout_p)

    def prepare(self, tensors: dict[str, Tensor], scratch: Tensor | None) -> list[float]:
        """``values`` with the addresses of one call, whose mask is made ready."""
        values = self.values.copy()
        if self._copy and scratch is not None:
            tensors = tensors | {"mask": self._copy.make(scratch, tensors["mask"])}
        for i, name in enumerate(_POINTERS):
            if name in tensors:
                values[i] = tensors[name].data_ptr()
        if self._search and scratch is not None:
            values[len(_POINTERS)] = scratch.data_ptr() + self._search.offset
            self._search.run(values)
        return values


def _needs_copy(mask: Mask) -> bool:
    vector = ALIGNMENT // mask.dtype.itemsize
    spaced = mask.strides[3] == 1 and not any(
        n % vector for n in (*mask.strides[:3], mask.shape[3])
    )
    return not (mask.aligned and spaced and read_as(mask.dtype) == mask.dtype)


class _Copy:
    """The mask in whole vectors, and still broadcast. One value for all keys fills a block."""

    def __init__(self, mask: Mask, regions: Regions) -> None:
        self._dtype, vector = read_as(mask.dtype), ALIGNMENT // read_as(mask.dtype).itemsize
        sizes = [n if stride else 1 for n, stride in zip(mask.shape, mask.strides, strict=True)]
        self._source = tuple(map(slice, sizes))
        self._keys = sizes[3] if mask.strides[3] else MOST_TILE_TOKENS
        batch, heads, queries, _ = sizes
        self._operand = Operand(batch, heads, queries, 0, (), True).compact(
            token_major=False, dim=self._keys + -self._keys % vector
        )
        self._offset = regions.reserve(self._operand.elements * self._dtype.itemsize)
        self.geometry = Mask.of((self._operand[:4], self._operand.strides, True), self._dtype)[:2]

    def make(self, scratch: Tensor, mask: Tensor) -> Tensor:
        copy = region(scratch, self._offset, self._operand, "bhsd", self._dtype)
        copy[..., : self._keys] = mask[self._source]
        return copy


def _is_worth_searching(request: Request, mask: Mask) -> bool:
    """One that differs by head is a bias, and costs too much to read once more."""
    large = min(request.q.tokens, request.k.tokens) >= _FEWEST_TO_SKIP
    return large and not mask.strides[1] and mask.strides[3] != 0


class _Search:
    """A byte for each block of the mask, with a spare row and column."""

    def __init__(self, kernel: Launcher, request: Request, mask: Mask, regions: Regions) -> None:
        by_batch, _, by_query, _ = mask.strides
        queries, keys = request.q.tokens if by_query else 1, request.k.tokens
        rows, columns = -(-queries // MASK_BLOCK) + bool(by_query), -(-keys // MASK_BLOCK) + 1
        size = (request.q.batch if by_batch else 1) * rows * columns
        self.offset = regions.reserve(size)
        self.strides = rows * columns * bool(by_batch), columns * bool(by_query)
        self._kernel, self._grid, self._sizes = kernel, (size, 1, 1), (queries, keys, rows)

    def run(self, scoring: list[float]) -> None:
        self._kernel(self._grid, (*scoring, *self._sizes))


class MaskGradient:
    """A small mask has too few blocks to fill the GPU, so they are summed in shares."""

    def __init__(self, kernel: Launcher, tiles: Tiles, request: Request, regions: Regions) -> None:
        def blocks(batch: int, heads: int, queries: int, keys: int) -> int:
            return batch * heads * -(-queries // tiles.rows) * -(-keys // tiles.step)

        assert request.scores.mask is not None
        shape, _, _, dtype = request.scores.mask
        own = blocks(*shape)
        shares = min(blocks(*request.q[:3], request.k.tokens) // own, max(_ENOUGH_BLOCKS // own, 1))
        self._kernel, self._grid, self._shape = kernel, (own, shares, 1), shape
        self._bytes = 4 * shares * math.prod(shape) * (shares > 1 or read_as(dtype) != dtype)
        self._offset = regions.reserve(self._bytes)

    def __call__(self, arguments: list[float], dmask: Tensor, scratch: Tensor) -> None:
        wide = scratch.data_ptr() + self._offset if self._bytes else 0
        self._kernel(self._grid, (*arguments, dmask.data_ptr(), wide, *self._shape))
        if wide:
            shares = scratch[self._offset :][: self._bytes].view(torch.float32)
            dmask.copy_(shares.view(-1, *self._shape).sum(0))
