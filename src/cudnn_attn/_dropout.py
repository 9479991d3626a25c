"""Which weights dropout keeps: a function of a seed and a weight's place, so nothing is stored.

Each query and each key has an odd 32-bit hash, and a weight is kept if the product of the two, as
a signed integer, reaches a threshold. That costs a kernel one multiplication a weight, in any tile
and either orientation. ``triton/scores.py`` is the same function for the kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

SPREAD, SCRAMBLE = -1640531535, -2048144789  # odd, with well-mixed bits


def draw_seed(
    device: torch.device, generator: torch.Generator | None = None, out: Tensor | None = None
) -> Tensor:
    """A word for the queries and one for the keys, drawn on the device so that a replay redraws."""
    low, high = -(2**31), 2**31 - 1
    if generator is None and out is None:  # the overload that the compiler knows
        return torch.randint(low, high, (2,), dtype=torch.int32, device=device)
    return torch.randint(
        low, high, (2,), generator=generator, out=out, dtype=torch.int32, device=device
    )


@contextmanager
def drawing_as(index: int, count: int, device: torch.device) -> Iterator[None]:
    """Ranks that were seeded alike draw unlike masks, and their generators stay in step."""
    for _ in range(index):
        draw_seed(device)
    yield
    for _ in range(index + 1, count):
        draw_seed(device)


def threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def boost(p: float) -> float:
    """What multiplies a weight that is kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def hashes(seed: Tensor, batch: int, heads: int, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """Of the queries, as ``(batch, heads, queries, 1)``, and of the keys."""

    def hashed(count: int, word: Tensor) -> Tensor:
        x = torch.arange(count, device=seed.device).int() * SPREAD + word
        x = (x ^ (x >> 16 & 0xFFFF)) * SCRAMBLE
        return x ^ (x >> 15 & 0x1FFFF) | 1

    of_queries = hashed(batch * heads * queries, seed[0]).view(batch, heads, queries, 1)
    return of_queries, hashed(keys, seed[1])


def is_kept(of_queries: Tensor, of_keys: Tensor, p: float) -> Tensor:
    return of_queries * of_keys >= threshold(p)
