"""Ways to move a case's tensors in memory, keeping their values, and a few edits of the values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Move = Callable[[Tensor], Tensor]
MoveAll = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]


def as_given(x: Tensor) -> Tensor:
    return x


def each(move: Move) -> MoveAll:
    return lambda q, k, v: (move(q), move(k), move(v))


def side_by_side(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Views of one (..., Hq + 2 Hkv, D) buffer."""
    return torch.cat([q, k, v], -2).split([x.shape[-2] for x in (q, k, v)], -2)


def interleaved(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Views of one (..., H, 3, D) buffer."""
    return torch.stack([q, k, v], -2).unbind(-2)


def in_wider_rows(extra: int) -> Move:
    return lambda x: torch.nn.functional.pad(x, (0, extra), value=torch.nan)[..., : x.shape[-1]]


def off_alignment(x: Tensor) -> Tensor:
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def axes_swapped(a: int, b: int) -> Move:
    return lambda x: x.transpose(a, b).contiguous().transpose(a, b)


def each_its_own_way(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    return in_wider_rows(8)(q), in_wider_rows(24)(k), v


def heads_broadcast(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    return q, k[:, :1].expand_as(k), v[:, :1].expand_as(v)


def constant(x: Tensor) -> Tensor:
    """The stride-0 gradient of ``out.sum()``."""
    return x.new_ones(()).expand_as(x)


def very_negative_scores(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """Lowers every score by 120. Split evenly, so that neither factor magnifies rounding."""
    factor = (120 * q.shape[-1] ** 0.5) ** 0.5
    q[..., 0], k[..., 0] = factor, -factor
    return q, k, v
