"""The batches that are timed."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Workload:
    lengths: list[int]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    window: int | None = None  # keys a query sees, its own included
    dense: bool = False
    dtype: str = "bfloat16"
    cross: list[int] | None = None  # the keys' lengths, if they are another sequence's

    @property
    def keys(self):
        return self.cross or self.lengths

    @property
    def cu_seqlens(self):
        return _totals(self.lengths)

    def both_sides(self):
        """The running totals of the queries and of the keys, and then the longest of each."""
        of_q = self.cu_seqlens
        return of_q, _totals(self.cross) if self.cross else of_q, max(self.lengths), max(self.keys)

    @property
    def left(self):
        return None if self.window is None else self.window - 1

    def flops(self):
        """Of the forward, for the scores that the mask keeps."""

        def pairs(n, keys):
            reach = min(n, self.window or n)
            return reach * (reach + 1) // 2 + (n - reach) * reach if self.causal else n * keys

        return 4 * self.heads * self.dim * sum(map(pairs, self.lengths, self.keys))

    def traffic(self):
        """The bytes that the forward has to read and write. The backward moves twice as many."""
        return 4 * (sum(self.lengths) * self.heads + sum(self.keys) * self.kv_heads) * self.dim

    def shapes(self):
        """Of q, k, v and dout: (T, H, D), or (B, S, H, D) if dense."""
        q, kv = (
            (*((len(each), each[0]) if self.dense else (sum(each),)), heads, self.dim)
            for each, heads in ((self.lengths, self.heads), (self.keys, self.kv_heads))
        )
        return [q, kv, kv, q]

    def inputs(self):
        return [
            torch.randn(shape, dtype=getattr(torch, self.dtype), device="cuda")
            for shape in self.shapes()
        ]


def _totals(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")


def draw_lengths(seed, tokens, median, sigma, cap):
    """Log-normal lengths that add up to ``tokens``."""
    draw, lengths = random.Random(seed), []
    while tokens:
        lengths.append(min(max(int(draw.lognormvariate(math.log(median), sigma)), 1), cap, tokens))
        tokens -= lengths[-1]
    return lengths


def workloads(seed, size):
    """By name. ``size`` multiplies the tokens of a packed batch and the rows of a dense one."""

    def drawn(tokens, *distribution):
        return draw_lengths(seed, round(tokens * size), *distribution)

    def equal(batch, length):
        return [length] * max(round(batch * size), 1)

    bert = {"heads": 12, "kv_heads": 12, "dim": 64}
    llama = {"heads": 32, "kv_heads": 8, "dim": 128, "causal": True}
    captions = drawn(8192, 60, 0.6, 448)
    sources = draw_lengths(seed + 1, 4096 * len(captions), 600, 0.7, 4096)[: len(captions)]
    return {
        "queries": Workload(drawn(32768, 16, 0.5, 64), **bert),
        "passages": Workload(drawn(32768, 100, 0.7, 512), **bert),
        "chat": Workload(drawn(16384, 200, 1, 2048), **llama),
        "documents": Workload(drawn(32768, 1000, 1, 8192), **llama),
        "long": Workload(equal(4, 8192), **llama),
        "window": Workload(drawn(32768, 4000, 1, 16384), **llama, window=1024),
        "skewed": Workload([round(8192 * size), *drawn(24576, 40, 0.7, 512)], **llama),
        "tiny": Workload(equal(4, 64), **bert),  # bound by the host
        "dense-8192": Workload(equal(4, 8192), **llama, dense=True),
        "dense-4608": Workload(equal(2, 4608), heads=24, kv_heads=24, dim=128, dense=True),
        "dense-1024": Workload(equal(16, 1024), **bert, causal=True, dense=True),
        "dense-197": Workload(equal(256, 197), **bert, dense=True),
        "dense-tiny": Workload(equal(4, 64), **bert, dense=True),
        "dim-32": Workload(drawn(32768, 120, 0.6, 512), 12, 12, 32),
        "dim-80": Workload(drawn(16384, 400, 0.8, 2048), 32, 32, 80, causal=True),
        "dim-96": Workload(equal(8, 2048), 32, 32, 96, causal=True, dense=True),
        "dim-256": Workload(drawn(16384, 600, 0.9, 4096), 8, 4, 256, causal=True),
        "mqa": Workload(drawn(16384, 500, 1, 4096), 48, 1, 128, causal=True),
        "fp16": Workload(drawn(32768, 300, 0.7, 2048), 16, 16, 64, dtype="float16"),
        "cross": Workload(captions, 16, 16, 64, cross=sources),
        "dense-cross": Workload(equal(8, 4096), 10, 10, 64, dense=True, cross=equal(8, 77)),
        "512-tokens": Workload(drawn(512, 80, 0.7, 512), **llama),
        "500k-tokens": Workload(drawn(500_000, 700, 1, 8192), 16, 4, 128, causal=True),
        **{
            # Past 4096 tokens, unfused attention has memory only for a smaller batch.
            f"fp16-{n}": Workload(equal(batch, n), 16, 16, 64, True, dense=True, dtype="float16")
            for n, batch in {1024: 8, 2048: 8, 4096: 8, 8192: 2, 16384: 1}.items()
        },
    }
