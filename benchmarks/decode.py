"""Time attention over a KV cache beside the peers, and beside a copy of the same bytes."""

import argparse
import json
import math
import random
import sys
from dataclasses import dataclass
from itertools import accumulate, cycle

import torch
from tabulate import tabulate
from torch.nn import functional as F

from cudnn_attn import append_kv, sdpa
from cudnn_attn._verify.reference import reference

from . import arguments
from .measure import TOLERANCE, environment, gpu_microseconds, host_microseconds

ROTATED_BYTES = 400e6  # a small cache is one of several, so that none stays in the L2 cache
PEERS = ("pytorch", "fa4", "fa4-paged")


@dataclass(frozen=True)
class Step:
    keys: list[int]
    queries: list[int] | None = None  # packed; otherwise one each
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    @property
    def cache_bytes(self):
        return 4 * sum(self.keys) * self.kv_heads * self.dim


def steps(seed):
    draw = random.Random(seed)

    def uneven(count, median, cap):
        return [min(math.ceil(draw.lognormvariate(math.log(median), 1)), cap) for _ in range(count)]

    return {
        "1x4k": Step([4096]),
        "1x32k": Step([32768]),
        "8x8k": Step([8192] * 8),
        "64x4k": Step([4096] * 64),
        "256x512": Step([512] * 256),
        "64-uneven": Step(uneven(64, 1500, 32768)),
        "one-long": Step([32768, *uneven(63, 300, 2048)]),
        "64-uneven-dim-64": Step(uneven(64, 1500, 32768), heads=64, dim=64),
        "speculative": Step([n + 4 for n in uneven(32, 3000, 32768)], [4] * 32),
        "mixed": Step([*uneven(62, 1500, 32768), 512, 3000], [1] * 62 + [512, 450]),
        "mixed-long-chunks": Step([*uneven(30, 1500, 32768), 2048, 8192], [1] * 30 + [2048] * 2),
    }


class Tensors:
    """One cache, token-major, and the same keys in shuffled pages."""

    def __init__(self, step, page_size):
        count, width = len(step.keys), -(-max(step.keys) // page_size)
        with torch.device("cuda"):
            rows = (sum(step.queries),) if step.queries else (count, 1)
            self.q = torch.randn(*rows, step.heads, step.dim, dtype=torch.bfloat16)
            shape = count, width * page_size, step.kv_heads, step.dim
            self.k, self.v = torch.randn(2, *shape, dtype=torch.bfloat16)
            self.keys = torch.tensor(step.keys, dtype=torch.int32)
            self.totals = step.queries and torch.tensor([0, *accumulate(step.queries)]).int()
            used = torch.arange(width) * page_size < self.keys[:, None]
            order = torch.randperm(int(used.sum()))
        self.table = torch.zeros_like(used, dtype=torch.int32)
        self.table[used] = order.int()
        self.pools = [x.unflatten(1, (width, -1))[used][order.argsort()] for x in (self.k, self.v)]


def ours(step, t, **options):
    options |= {"cu_seqlens": t.totals, "seqlens_kv": t.keys, "layout": "bshd", "causal": True}
    k, v = t.pools if "block_table" in options else (t.k, t.v)
    return lambda: sdpa(t.q, k, v, **options)


def pytorch(step, t):
    """Its own attention on even lengths, and otherwise the FlashAttention 2 inside it."""
    if len(set(step.keys)) == 1 and not step.queries:
        q, k, v = (x[:, : step.keys[0]].transpose(1, 2) for x in (t.q, t.k, t.v))
        return lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)
    rows = torch.arange(len(step.keys) + 1, dtype=torch.int32, device="cuda")
    qkv = [x.flatten(0, -3) for x in (t.q, t.k, t.v)]
    totals = rows if t.totals is None else t.totals, rows * t.k.shape[1]
    longest = max(step.queries or [1]), max(step.keys)
    attention = torch.ops.aten._flash_attention_forward
    return lambda: attention(*qkv, *totals, *longest, 0, True, False, seqused_k=t.keys)[0]


def flash_attention_4(step, t, **options):
    from flash_attn.cute import flash_attn_varlen_func

    options |= {"cu_seqlens_q": t.totals, "max_seqlen_q": max(step.queries or [1])}
    options |= {"seqused_k": t.keys, "max_seqlen_k": max(step.keys), "causal": True}
    k, v = t.pools if "page_table" in options else (t.k, t.v)
    return lambda: flash_attn_varlen_func(t.q, k, v, num_splits=0, **options)[0]


def copy(step, t):
    """It reads half of the cache's bytes and writes as many."""
    target = torch.empty_like(t.pools[0])
    return lambda: target.copy_(t.pools[0])


CONTENDERS = {
    "ours": ours,
    "ours-paged": lambda step, t: ours(step, t, block_table=t.table),
    "pytorch": pytorch,
    "fa4": flash_attention_4,
    "fa4-paged": lambda step, t: flash_attention_4(step, t, page_table=t.table),
    "copy": copy,
}


def check(step, t, out):
    """The first, the longest and the last sequence, in float32."""
    starts = [0, *accumulate(step.queries or [1] * len(step.keys))]
    for i in {0, step.keys.index(max(step.keys)), len(step.keys) - 1}:
        q, got = (x.flatten(0, -3)[starts[i] : starts[i + 1]].float() for x in (t.q, out))
        want, _ = reference(q, *(x[i, : step.keys[i]].float() for x in (t.k, t.v)), causal=True)
        if not (error := (got - want).norm() / want.norm()) < TOLERANCE:
            raise ArithmeticError(f"wrong out: relative error {error:.2g}")


def run_step(step, contenders, page_size, rounds):
    sets = [Tensors(step, page_size) for _ in range(math.ceil(ROTATED_BYTES / step.cache_bytes))]
    calls, results = {}, {}
    for name in contenders:
        try:
            each = [CONTENDERS[name](step, t) for t in sets]
            if name != "copy":
                check(step, sets[0], each[0]())
            turns = cycle(each)
            calls[name] = lambda turns=turns: [next(turns)() for _ in range(8)]
        except Exception as error:
            if name.startswith("ours"):
                raise
            results[name] = "not installed" if isinstance(error, ImportError) else "failed"
            print(f"  {name} {results[name]}: {error}".splitlines()[0], file=sys.stderr)
    return results | {name: time / 8 for name, time in gpu_microseconds(calls, rounds).items()}


def host_times(contenders, page_size, rounds):
    step = Step([64] * 4)
    t = Tensors(step, page_size)
    calls = {name: CONTENDERS[name](step, t) for name in contenders if name != "copy"}
    new, given = t.k[:, :1].clone(), {"seqlens_kv": t.keys, "block_table": t.table}
    calls["append_kv"] = lambda: append_kv(*t.pools, new, new, layout="bshd", **given)
    for call in calls.values():
        call()
    return host_microseconds(calls, rounds)


def table(results):
    rows = []
    for name, row in results.items():
        rows.append(
            {"step": name}
            | {who: x if isinstance(x, str) else round(x, 1) for who, x in row.items()}
        )
        own = [row[who] for who in ("ours", "ours-paged") if who in row]
        peers = [row[who] for who in PEERS if isinstance(row.get(who), float)]
        if peers:
            rows[-1]["x best peer"] = " / ".join(f"{min(peers) / time:.2f}" for time in own)
        if "copy" in row:
            rows[-1]["% of copy"] = " / ".join(f"{100 * row['copy'] / time:.0f}" for time in own)
    return tabulate(rows, "keys", "github")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=steps(0), default=list(steps(0)))
    parser.add_argument("--page-size", type=int, default=16)
    args = arguments.parse(parser, CONTENDERS, rounds=7, json="benchmark-decode.json", sized=False)

    results = {}
    for name in args.steps:
        print(f"timing {name}", file=sys.stderr)
        step = steps(args.seed)[name]
        results[name] = run_step(step, args.contenders, args.page_size, args.rounds)
        args.json.write_text(json.dumps(results, indent=2))
    print(
        f"{environment()}\nMicroseconds on the GPU. Pairs are unpaged / paged.\n\n{table(results)}"
    )
    working = [name for name, time in results[name].items() if isinstance(time, float)]
    host = host_times(working, args.page_size, args.rounds)
    print("\nOn the host:", ", ".join(f"{name} {time:.0f}" for name, time in host.items()))


if __name__ == "__main__":
    main()
