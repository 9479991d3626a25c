"""K and V as a tile's products read them: in the dtype of ``lse``, with no NaN from elsewhere."""

import torch
from torch import Tensor

from ..._request import Request
from .visibility import Tile, Visibility


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


class SharedKeys:
    """A tile may span sequences, so its weighted sums run over finite values."""

    def __init__(self, request: Request, tensors: dict[str, Tensor]) -> None:
        self._k, self._v = (tensors[name].to(request.lse_dtype) for name in "kv")
        self._summed = finite(self._k if request.backward else self._v)

    def of(self, tile: Tile) -> tuple[Tensor, ...]:
        """k, v, and whichever of them the pass sums over keys."""
        return tuple(x[:, :, 0, tile.keys] for x in (self._k, self._v, self._summed))

    def put_back_nans(self, out: Tensor, visibility: Visibility) -> None:
        """In the queries whose interval holds a NaN or an infinity in ``v``."""
        before = torch.nn.functional.pad((self._v * 0).sum(-1).isnan().cumsum(-1), (1, 0))
        first, end = (
            before.gather(-1, edge[:, None, None].expand(*before.shape[:-1], -1))
            for edge in (visibility.first, visibility.end)
        )
        out.masked_fill_((end > first)[..., None], torch.nan)


class PaddedKeys:
    """As ``SharedKeys``, on the CPU. Each tile converts its own, so the padding is never read."""

    def __init__(self, request: Request, tensors: dict[str, Tensor]) -> None:
        self._request, self._tensors, self._has_non_finite = request, tensors, False

    def of(self, tile: Tile) -> tuple[Tensor, ...]:
        request, index = self._request, (tile.kv_batch, slice(None), 0, tile.keys)
        k, v = (self._tensors[name][index].to(request.lse_dtype) for name in "kv")
        summed = k if request.backward else v
        if summed.sum().isfinite():
            return k, v, summed
        self._has_non_finite = True
        return k, v, finite(summed)

    def put_back_nans(self, out: Tensor, visibility: Visibility) -> None:
        if self._has_non_finite:
            SharedKeys(self._request, self._tensors).put_back_nans(out, visibility)


class CachedKeys:
    """A tile fetches its own, so spare capacity and other pages cost nothing."""

    def __init__(self, request: Request, tensors: dict[str, Tensor]) -> None:
        self._request, self._tensors = request, tensors

    def of(self, tile: Tile) -> tuple[Tensor, ...]:
        request, unseen = self._request, tile.hidden.all(-2)[:, :, 0, :, None]
        if request.pages:
            keys = torch.arange(tile.keys.start, tile.keys.stop, device=request.device)
            pages = self._tensors["table"][tile.kv_batch, keys // request.pages.size]
            place = (
                pages.clamp(0, request.pages.count - 1),
                slice(None),
                0,
                keys % request.pages.size,
            )
            k, v = (self._tensors[name][place].transpose(1, 2) for name in "kv")
        else:
            k, v = (self._tensors[name][tile.kv_batch, :, 0, tile.keys] for name in "kv")
        k, v = k.to(request.lse_dtype), v.to(request.lse_dtype)
        if not unseen.is_cpu or unseen.any():
            k, v = k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
        return k, v, k if request.backward else v

    def put_back_nans(self, out: Tensor, visibility: Visibility) -> None:
        """A sequence's own were never taken out, and may have reached its rows that see nothing."""
        out.masked_fill_((visibility.first >= visibility.end)[:, None, None, :, None], 0)


def make_keys(
    request: Request, tensors: dict[str, Tensor], visibility: Visibility
) -> SharedKeys | PaddedKeys | CachedKeys:
    if visibility.over_cache:
        return CachedKeys(request, tensors)
    return (PaddedKeys if visibility.groups_by_length else SharedKeys)(request, tensors)
