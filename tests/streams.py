"""Shapes that change at every step. Each stream yields the shapes of q and k, and the options."""

import math
import random
from itertools import accumulate


def packs(seed, tokens=(16384, 16384)):
    draw = random.Random(seed)
    while True:
        total = remaining = draw.randint(*tokens)
        lengths = []
        while remaining:
            lengths.append(min(int(draw.lognormvariate(math.log(200), 1)) + 1, 2048, remaining))
            remaining -= lengths[-1]
        options = {"cu_seqlens": [0, *accumulate(lengths)], "causal": True}
        yield (total, 4, 64), (total, 2, 64), options


def dense_batches(seed, layout, padded=False):
    draw = random.Random(seed)
    while True:
        n = draw.randint(512, 2048)
        q, k = ((8, h, n, 64) if layout == "bhsd" else (8, n, h, 64) for h in (4, 2))
        lengths = {"seqlens": [n, *(draw.randint(1, n) for _ in range(7))]} if padded else {}
        yield q, k, {"layout": layout, "causal": True, **lengths}


def growing_keys(first, layout, **options):
    for n in range(first, 10**6):
        q, k = ((2, h, s, 64) if layout == "bhsd" else (2, s, h, 64) for h, s in ((4, 1), (2, n)))
        yield q, k, {"layout": layout, "causal": True, **options}


# The stream for a seed, its steps, whether it trains, and the most builds that it may take.
STREAMS = {
    "packs": (packs, 1000, True, 12),
    "packs-of-any-total": (lambda seed: packs(seed, (4096, 16384)), 1000, True, 12),
    "head-major": (lambda seed: dense_batches(seed, "bhsd"), 1000, True, 24),
    "token-major": (lambda seed: dense_batches(seed, "bshd"), 1000, True, 24),
    "padded": (lambda seed: dense_batches(seed, "bhsd", padded=True), 1000, True, 24),
    "decode": (lambda seed: growing_keys(1 + 1000 * seed, "bhsd"), 4000, False, 8),
    "decode-token-major": (lambda seed: growing_keys(1 + 1000 * seed, "bshd"), 4000, False, 8),
    "decode-window": (lambda seed: growing_keys(1 + seed, "bhsd", window=(500, 0)), 4000, False, 8),
}
