"""What the kernel adds to a block's scores: its band, ``attn_mask`` and ALiBi."""

from functools import lru_cache

import torch
from torch import Tensor

from ...._lengths import HOST
from ...._request import Request
from .blocks import Block
from .cuts import Shape
from .kernel import FEW_QUERIES
from .rows import Spaced


class Biases:
    def __init__(self, request: Request, tensors: dict[str, Tensor]) -> None:
        self._request, self._mask, self._slopes = (
            request,
            tensors.get("mask"),
            tensors.get("slopes"),
        )
        self._last: tuple[Shape, Tensor] | None = None  # blocks of one shape come together

    def of(self, block: Block) -> tuple[Tensor | None, bool]:
        """The bias, and whether the kernel's causal flag does the band's work."""
        shape, plain = block.shape, self._mask is None and self._slopes is None
        if spare := block.keys.length - shape.keys:
            return _short_band(shape, spare, self._request.lse_dtype), False
        if plain and shape.is_causal and shape.queries > FEW_QUERIES:
            return None, True
        bias = None if shape.is_full else self._band(shape)
        if self._slopes is not None:
            slopes = self._slopes.view(-1, self._request.q.heads, 1, 1)
            if self._request.scores.slopes_per_sequence:
                slopes = slopes[block.sequences]
            distances = (_offsets(shape) - shape.faces).abs_().to(slopes.dtype)
            bias = distances * -slopes if bias is None else bias.addcmul(distances, -slopes)
        if self._mask is not None:
            bias = self._masked(self._mask, block, bias)
        return bias, False

    def _band(self, shape: Shape) -> Tensor:
        if self._last is None or self._last[0] != shape:
            self._last = shape, _band(shape, self._request.lse_dtype)
        return self._last[1]

    def _masked(self, mask: Tensor, block: Block, bias: Tensor | None) -> Tensor:
        """``attn_mask`` keeps its broadcast axes, but for the keys'."""
        assert self._request.scores.mask is not None
        queries, keys = block.queries, block.keys
        assert isinstance(queries, Spaced)  # a pack takes no mask
        assert isinstance(keys, Spaced)
        by_row, by_head, by_query, by_key = self._request.scores.mask.strides
        step = queries.row_step * by_row + queries.token_step * by_query + keys.token_step * by_key
        sizes = queries.runs, mask.shape[1], queries.length
        strides = step, by_head, by_query
        part = mask.as_strided(
            (*(n if stride else 1 for n, stride in zip(sizes, strides, strict=True)), keys.length),
            (*strides, by_key),
            int(mask.storage_offset())
            + (queries.row * by_row + queries.token * by_query + keys.token * by_key),
        )
        dtype = self._request.lse_dtype
        if mask.dtype == torch.bool:
            kept = torch.zeros((), dtype=dtype, device=HOST) if bias is None else bias
            return kept.where(part, -torch.inf).contiguous()
        part, lowest = part.to(dtype), max(torch.finfo(x).min for x in (mask.dtype, dtype))
        if not part.amin() > lowest:
            part = torch.threshold(part, lowest, -torch.inf)
        if bias is None and part.stride(3) == 1:
            return part
        return (part if bias is None else bias + part).contiguous()


def _band(shape: Shape, dtype: torch.dtype) -> Tensor:
    band = torch.full((1, 1, shape.queries, shape.keys), -torch.inf, dtype=dtype, device=HOST)
    before = None if shape.low is None else band.tril(shape.low - 1)
    band = band.zero_() if shape.high is None else band.triu_(shape.high + 1)
    return band if before is None else band.add_(before)


@lru_cache(64)
def _short_band(shape: Shape, spare: int, dtype: torch.dtype) -> Tensor:
    return torch.nn.functional.pad(_band(shape, dtype), (0, spare), value=-torch.inf)


def _offsets(shape: Shape) -> Tensor:
    """``j - i``."""
    keys, queries = (torch.arange(n, dtype=torch.int32, device=HOST) for n in shape[1::-1])
    return keys - queries[:, None]
