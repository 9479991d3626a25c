"""Equal runs of tokens in a ``(B, H, S, D)`` or ``(B, H, S)`` tensor, as a batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

Writer = Callable[[Tensor], object]


class Spaced(NamedTuple):
    """Runs that are evenly spaced, and so are one view."""

    runs: int
    length: int
    row: int
    token: int
    row_step: int
    token_step: int

    def of(self, x: Tensor) -> Tensor:
        runs, length, row, token, row_step, token_step = self
        shape, strides = x.shape, x.stride()
        offset: int = x.storage_offset()  # type: ignore[assignment]
        return x.as_strided(
            (runs, shape[1], length, *shape[3:]),
            (row_step * strides[0] + token_step * strides[2], *strides[1:]),
            offset + row * strides[0] + token * strides[2],
        )

    def of_pages(self, pool: Tensor, table: Tensor) -> Tensor:
        """``of`` for one run of a paged cache."""
        size = pool.shape[2]
        first, slot = divmod(self.token, size)
        pages = table[self.row, first : (self.token + self.length - 1) // size + 1]
        if len(pages) == 1:
            found = pool[int(pages)]
        elif pool.stride(2) > pool.stride(1):
            found = pool.transpose(1, 2).index_select(0, pages).flatten(0, 1).transpose(0, 1)
        else:
            found = pool.index_select(0, pages).transpose(0, 1).flatten(1, 2)
        return found[None, :, slot : slot + self.length]

    def writer(self, x: Tensor, *, adds: bool = False, owner: Tensor | None = None) -> Writer:
        """``owner`` is a fresh result that ``x`` views, and that may take the values' memory."""
        if owner is not None and (self.runs, self.length) == (x.shape[0], x.shape[2]):
            return partial(_take_over, x, owner)
        target = self.of(x)
        if not adds:
            return target.copy_
        if self.runs == 1 or self.row_step or self.token_step >= self.length:
            return target.add_
        apart = -(-self.length // self.token_step) if self.token_step else self.runs
        return partial(_add_in_turns, target, min(apart, self.runs))


def _take_over(x: Tensor, owner: Tensor, values: Tensor) -> None:
    memory = values.untyped_storage()
    alike = all(
        n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), values.stride(), strict=True)
    )
    if alike and values.dtype == x.dtype and memory.nbytes() == x.nbytes:
        for view in (x, owner):
            view.set_(memory, 0, view.shape, view.stride())
    else:
        x.copy_(values)


def _add_in_turns(target: Tensor, apart: int, values: Tensor) -> None:
    """Runs that overlap must not be added at once."""
    for first in range(apart):
        target[first::apart].add_(values[first::apart])


class Scattered(NamedTuple):
    """Runs anywhere in a pack, which have to be copied."""

    runs: int
    length: int
    tokens: Tensor

    def of(self, x: Tensor) -> Tensor:
        found = _by_token(x).index_select(0, self.tokens)
        return found.view(self.runs, self.length, *found.shape[1:]).transpose(1, 2)

    def writer(self, x: Tensor, *, adds: bool = False, owner: Tensor | None = None) -> Writer:
        target = _by_token(x)
        write = target.index_add_ if adds else target.index_copy_
        return lambda values: write(
            0, self.tokens, values.transpose(1, 2).flatten(0, 1).to(x.dtype)
        )


def _by_token(x: Tensor) -> Tensor:
    shape, strides = x.shape, x.stride()
    return x.as_strided((shape[2], shape[1], *shape[3:]), (strides[2], strides[1], *strides[3:]))
