"""How a tensor lies in memory, described in one axis order whatever the caller's layout."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["bhsd", "bshd", "thd"]
"""The caller's axes: batch, heads, sequence, head dim; ``t`` is the tokens of a packed batch."""

Signature = tuple[tuple[int, ...], tuple[int, ...], bool]
"""A tensor's shape, its strides, and whether it starts on an ``ALIGNMENT`` boundary."""

ALIGNMENT = 16


def signature(x: Tensor) -> Signature:
    return x.shape, x.stride(), x.data_ptr() % ALIGNMENT == 0


class Operand(NamedTuple):
    """The shape and strides of one tensor. A packed tensor has a batch of 1."""

    batch: int
    heads: int
    tokens: int
    dim: int
    strides: tuple[int, ...]  # in the order of the four sizes above
    aligned: bool

    @staticmethod
    def of(described: Signature, layout: Layout) -> "Operand":
        shape, strides, aligned = described
        batch, heads, tokens, dim = to_bhsd(shape, layout)
        by_batch, by_head, by_token, by_dim = to_bhsd(strides, layout)
        # An axis of size 1 may carry any stride. One value for it keeps equal memory equal.
        strides = (
            by_batch if batch > 1 else tokens * heads * dim,
            by_head if heads > 1 else dim,
            by_token if tokens > 1 else heads * dim,
            by_dim if dim > 1 else 1,
        )
        return Operand(batch, heads, tokens, dim, strides, aligned)

    @property
    def elements(self) -> int:
        return self.batch * self.heads * self.tokens * self.dim

    @property
    def token_major(self) -> bool:
        """Whether the heads of a token lie together."""
        return self.heads == 1 or self.tokens == 1 or self.strides[2] >= self.strides[1]

    def is_spaced_by(self, multiple: int) -> bool:
        """Whether it is aligned, with contiguous vectors and such multiples as other strides."""
        by_batch, by_head, by_token, by_dim = self.strides
        return self.aligned and by_dim == 1 and not (by_batch | by_head | by_token) % multiple

    def compact(self, *, token_major: bool, dim: int | None = None) -> "Operand":
        """A fresh allocation of this shape, or of this shape with another head dim."""
        batch, heads, tokens = self[:3]
        dim = self.dim if dim is None else dim
        by_head, by_token = (dim, heads * dim) if token_major else (tokens * dim, dim)
        return Operand(
            batch, heads, tokens, dim, (heads * tokens * dim, by_head, by_token, 1), True
        )

    def geometry(self, layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
        """The shape and the strides on the caller's axes."""
        return _from_bhsd(self[:4], layout), _from_bhsd(self.strides, layout)

    def allocate(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty_strided(*self.geometry(layout), dtype=dtype, device=device)


def with_address(name: str, x: Tensor) -> Tensor:
    """``x``, or a copy of what is not in memory: a collective's result, lazy zeros or negation."""
    if (x.data_ptr() and not x.is_neg()) or not x.numel():
        return x
    check_unwrapped(name, copy := x.clone())
    return copy


def check_unwrapped(name: str, x: Tensor) -> None:
    if x._python_dispatch:  # type: ignore[attr-defined]
        raise TypeError(f"{name} must be a plain tensor, got a {type(x).__name__}: unwrap it")


def check_not_negated(name: str, x: Tensor) -> None:
    """For a tensor that has to be used where it lies."""
    if not torch.compiler.is_dynamo_compiling() and x.is_neg():
        raise ValueError(f"{name} must not be a negated view: call resolve_neg() on it")


def contiguous_and_aligned(x: Tensor) -> Tensor:
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def head_and_token_axes(ndim: int, layout: Layout | None) -> tuple[int, int]:
    return (1, 0) if ndim == 3 else (2, 1) if layout == "bshd" else (1, 2)


def fewest_repeats(count: int, divisor: int) -> int:
    """That make ``count`` a multiple of ``divisor``. The compiler cannot trace ``math.gcd``."""
    repeats = 1
    while count * repeats % divisor:
        repeats += 1
    return repeats


def with_heads_for(shards: int, x: Tensor, axis: int) -> Tensor:
    """k or v, with each head repeated as far as is needed for equal shards."""
    repeats = fewest_repeats(x.shape[axis], shards)
    if repeats == 1:
        return x
    shape = *x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]
    return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)


def sum_heads(parts: Tensor, total: Tensor, layout: Layout) -> None:
    """Write into each head of ``total`` the sum of its run of the heads of ``parts``."""
    parts, total = view_as_bhsd(parts, layout), view_as_bhsd(total, layout)
    torch.sum(parts.unflatten(1, (total.shape[1], -1)), 2, out=total)


def view_as_bhsd(x: Tensor, layout: Layout) -> Tensor:
    if layout == "thd":
        x = x[None]
    return x if layout == "bhsd" else x.transpose(1, 2)


def to_bhsd(axes: Sequence[int], layout: Layout) -> tuple[int, int, int, int]:
    if layout == "thd":
        return 1, axes[1], axes[0], axes[2]
    first, second, third, fourth = axes
    return (first, second, third, fourth) if layout == "bhsd" else (first, third, second, fourth)


def _from_bhsd(axes: Sequence[int], layout: Layout) -> Sequence[int]:
    if layout == "bhsd":
        return axes
    return (axes[2], axes[1], axes[3]) if layout == "thd" else (axes[0], axes[2], axes[1], axes[3])
