"""Wall time of steps whose shapes change, builds included, beside a peer that builds each time."""

import argparse
import gc
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import accumulate

import torch
from tabulate import tabulate
from torch.nn import functional as F

from cudnn_attn import plan_cache, sdpa

from .measure import environment
from .workloads import draw_lengths

HEADS, DIM, TOKENS = (32, 8, 8, 32), 128, 16384  # the heads of q, k, v and dout
LONG_LENGTHS = 4096, 32768
PEER_STEPS = 8


def views(pool, shape_for):
    """q, k, v and dout, contiguous at the start of random memory."""
    shapes = [torch.Size(shape_for(heads)) for heads in HEADS]
    return [x[: shape.numel()].view(shape) for x, shape in zip(pool, shapes, strict=True)]


def training(attention, q, k, v, dout):
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attention(*leaves), leaves, dout)


def pytorch(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def chat(pool, step, peer, fewest_tokens=TOKENS):
    lengths = draw_lengths(step, random.Random(-step).randint(fewest_tokens, TOKENS), 200, 1, 2048)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")

    def attention(*qkv):
        if not peer:
            return sdpa(*qkv, cu_seqlens=cu_seqlens, causal=True)
        from cudnn import sdpa_torch

        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), cu_seqlens)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), max(lengths))
        return sdpa_torch(*qkv, is_causal=True, return_lse=True, **options)[0]

    return training(attention, *views(pool, lambda heads: (sum(lengths), heads, DIM)))


def dense(pool, step, peer, head_major, batch=8, lengths=(512, 2048)):
    n = random.Random(step).randint(*lengths)
    if head_major:
        inputs = views(pool, lambda heads: (batch, heads, n, DIM))
    else:
        inputs = [x.transpose(1, 2) for x in views(pool, lambda heads: (batch, n, heads, DIM))]
    return training(partial(pytorch if peer else sdpa, causal=True), *inputs)


def decode(pool, step, peer):
    q = views(pool, lambda heads: (1, heads, 1, DIM))[0]
    k, v = views(pool, lambda heads: (1, heads, 1000 + step % 15000, DIM))[1:3]
    return partial(pytorch if peer else sdpa, q, k, v, causal=False)


STREAMS = {
    "chat": (chat, 1000),
    "chat-any-total": (partial(chat, fewest_tokens=TOKENS // 4), 1000),
    "dense-head-major": (partial(dense, head_major=True), 1000),
    "dense-token-major": (partial(dense, head_major=False), 1000),
    "dense-long": (partial(dense, head_major=False, batch=1, lengths=LONG_LENGTHS), 200),
    "decode": (decode, 4000),
}


def milliseconds(make_step, steps):
    """Each step's wall time. The first step, which pays for imports and compiling, is left out."""
    times = []
    for index in range(steps + 1):
        step = make_step(index)
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    return times[1:]


def time_stream(name, pool):
    make_step, steps = STREAMS[name]
    plan_cache.clear()
    ours = milliseconds(partial(make_step, pool, peer=False), steps)
    row = {"stream": name, "steps": steps, "builds": plan_cache.stats().builds}
    row |= {"median ms": statistics.median(ours), "mean ms": statistics.mean(ours)}
    row["second half ms"] = statistics.mean(ours[steps // 2 :])
    try:
        peer = statistics.median(milliseconds(partial(make_step, pool, peer=True), PEER_STEPS))
    except ImportError as error:
        print(f"{name}: no peer: {error}", file=sys.stderr)
        return row
    return row | {
        "peer ms": peer,
        "x median": peer / row["median ms"],
        "x mean": peer / row["mean ms"],
    }


def watch_memory(pool, steps):
    """Runs the streams of short steps in turn, and yields the memory in use five times."""
    makers = [make_step for name, (make_step, _) in STREAMS.items() if name != "dense-long"]
    for step in range(1, steps + 1):
        makers[step % len(makers)](pool, step, peer=False)()
        if step % (steps // 5) == 0:
            gc.collect()
            free, total = torch.cuda.mem_get_info()
            with open("/proc/self/statm") as pages:
                resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            sizes = {
                "host": resident,
                "GPU tensors": torch.cuda.memory_allocated(),
                "GPU in all": total - free,
            }
            row = {"step": step, "plans": plan_cache.stats().size}
            yield row | {f"{name} MiB": round(size / 2**20) for name, size in sizes.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    parser.add_argument("--streams", nargs="*", choices=STREAMS, default=list(STREAMS))
    parser.add_argument("--memory-steps", type=int, default=10_000)
    args = parser.parse_args()
    print(environment())
    sizes = [max(LONG_LENGTHS) * heads * DIM for heads in HEADS]
    pool = [torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in sizes]
    rows = []
    for name in args.streams:
        with tempfile.TemporaryDirectory() as os.environ["CUDNN_ATTN_CACHE_DIR"]:
            rows.append(time_stream(name, pool))
    print(tabulate(rows, "keys", "github", floatfmt=".3g"), end="\n\n")
    os.environ["CUDNN_ATTN_CACHE_DIR"] = ""
    print(tabulate(watch_memory(pool, args.memory_steps), "keys", "github"))


if __name__ == "__main__":
    main()
