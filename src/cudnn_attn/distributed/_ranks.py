"""The collectives, with their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from .._request import DTYPES


class Ranks(NamedTuple):
    group: dist.ProcessGroup | None
    own: int
    count: int  # type: ignore[assignment]
    head: int  # the tensors' axes
    token: int

    def exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        """Each rank gets its part of the axis ``split`` from all, laid along the axis ``join``."""
        if self.count == 1:
            return x
        parts = x.unflatten(split, (self.count, x.shape[split] // self.count)).movedim(split, 0)
        return _Exchange.apply(parts, self.group).movedim(0, join).flatten(join, join + 1)

    def gather(self, x: Tensor) -> Tensor:
        """All the ranks' tokens."""
        return self.gather_stacked(x).movedim(0, self.token).flatten(self.token, self.token + 1)

    def gather_stacked(self, x: Tensor) -> Tensor:
        """Each rank's ``x``, along a new first axis."""
        return _Gather.apply(x, self.group, self.count)

    def check_agreement(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        shapes = [n for x in (q, k, v) for n in (1, *x.shape)[-4:]]
        own = torch.tensor([*shapes, DTYPES.index(q.dtype)], device=q.device)
        everyone = self.gather_stacked(own)
        for rank, other in enumerate(everyone):
            if not other.equal(everyone[0]):
                first, second = (
                    f"{[x[-q.ndim :] for x in row[:-1].view(3, 4).tolist()]} of {DTYPES[row[-1]]}"
                    for row in (everyone[0], other)
                )
                raise ValueError(
                    f"every rank must hold an equal run of the tokens, but q, k and v are {first} "
                    f"on rank 0 and {second} on rank {rank}: pad the batch"
                )


def _exchanged(parts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=group)
    return _filled(received)


def _filled(x: Tensor) -> Tensor:
    """PyTorch 2.11's compiler drops the gradient of a result that was written in place."""
    return x.clone() if torch.compiler.is_compiling() else x


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return _exchanged(parts, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None, count: int) -> Tensor:
        ctx.group, parts = group, x.new_empty(count, *x.shape)
        dist.all_gather(list(parts), x.contiguous(), group=group)
        return _filled(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A reduce-scatter would send as much, and round after each rank.
        return _Exchange.apply(gradient, ctx.group).sum(0), None, None
