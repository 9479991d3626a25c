"""The CPU path beside PyTorch's attention on the padded batch, and a loop of it over sequences."""

import argparse
import platform
import random
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch.nn import functional as F

from cudnn_attn import Packing, sdpa

from .workloads import draw_lengths

TOKENS = 8192
MOST_SCORES = 2**30  # a peer with more in its mask or its padded batch is left out
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.02}  # on the norm of the difference


class Trial(NamedTuple):
    lengths: list[int]
    heads: int = 12
    kv_heads: int = 12
    dim: int = 64
    causal: bool = False
    window: int | None = None  # keys a query sees, its own included
    form: str = "packed"  # or "padded"; or "decode", where the lengths are a cache's


def trials(seed, size):
    def drawn(*distribution):
        return draw_lengths(seed, round(TOKENS * size), *distribution)

    gqa = {"heads": 8, "kv_heads": 2, "dim": 128, "causal": True}
    decode = {"heads": 32, "kv_heads": 8, "dim": 128, "causal": True, "form": "decode"}
    one = [round(TOKENS * size)]
    return {
        "queries": Trial(drawn(16, 0.5, 64)),
        "passages": Trial(drawn(100, 0.7, 512)),
        "passages-padded": Trial(drawn(100, 0.7, 512), form="padded"),
        "chat": Trial(drawn(200, 1, 2048), **gqa),
        "window-256": Trial(one, causal=True, window=256),
        "long": Trial([round(TOKENS * size**0.5)], 8, 8, causal=True),  # its work grows with size
        "decode": Trial(one, **decode),
        "decode-mha": Trial(one, **decode | {"heads": 8}),
        "decode-uneven": Trial(drawn(500, 1, 4096), **decode),
        "decode-window": Trial(one * 4, window=1024, **decode),
    }


def pytorch(trial, q, k, v, keep=None):
    """``keep`` hides keys. Without it, all of a decode step's keys are seen."""
    queries, keys = q.shape[2], k.shape[2]
    causal = trial.causal and queries > 1
    if queries > 1 and (trial.window or (causal and keep is not None)):
        keep, causal = band(queries, trial.window) if keep is None else keep, False
    elif trial.window and keep is None:
        k, v = (x[:, :, max(keys - trial.window, 0) :] for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, keep, is_causal=causal, enable_gqa=True)


def band(tokens, window):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril_().triu_(1 - (window or tokens))


def batch_contenders(trial, dtype):
    """By name: a function, its inputs, and the way from its result to a pack."""
    lengths, packing = trial.lengths, Packing.from_lengths(trial.lengths)
    longest, heads = max(lengths), (trial.heads, trial.kv_heads, trial.kv_heads)
    pack = [torch.randn(sum(lengths), each, trial.dim).to(dtype) for each in heads]
    padded = [packing.unpack(x).transpose(1, 2) for x in pack]
    options = {"causal": trial.causal, "window": trial.window and (trial.window - 1, 0)}

    def unpadded(x):
        return packing.pack(x.transpose(1, 2))

    def loop(*qkv):
        pieces = zip(*(x[None].transpose(1, 2).split(lengths, 2) for x in qkv), strict=True)
        return torch.cat([pytorch(trial, *piece)[0].transpose(0, 1) for piece in pieces])

    def padded_loop(*qkv):
        pieces = zip(*(x.split(1) for x in qkv), lengths, strict=True)
        rows = [
            pytorch(trial, *(x[:, :, :n] for x in row))[0].transpose(0, 1) for *row, n in pieces
        ]
        return packing.unpack(torch.cat(rows)).transpose(1, 2)

    found = {"ours": (partial(sdpa, cu_seqlens=packing.cu_seqlens, **options), pack, torch.clone)}
    if trial.form == "padded":
        found["ours"] = partial(sdpa, seqlens=torch.tensor(lengths), **options), padded, unpadded
        found["loop"] = padded_loop, padded, unpadded
    elif len(lengths) > 1:
        found["loop"] = loop, pack, torch.clone
    if len(lengths) * longest**2 <= MOST_SCORES:
        keep = torch.arange(longest) < torch.tensor(lengths)[:, None, None, None]
        if trial.window or (trial.causal and len(lengths) > 1):
            keep = keep & band(longest, trial.window)
        elif len(lengths) == 1:
            keep = None
        found["padded"] = partial(pytorch, trial, keep=keep), padded, unpadded
    return found


def decode_contenders(trial, dtype):
    """On a head-major cache with a quarter to spare. The loop takes exact slices of it."""
    lengths, longest = torch.tensor(trial.lengths), max(trial.lengths)
    q = torch.randn(len(lengths), trial.heads, 1, trial.dim).to(dtype)
    shape = len(lengths), trial.kv_heads, longest + longest // 4, trial.dim
    inputs = q, *(torch.randn(shape[1:]).to(dtype).expand(shape).clone() for _ in "kv")
    behind = lengths[:, None, None, None] - torch.arange(longest)
    keep = (behind > 0) & (behind <= (trial.window or longest))

    def loop(q, k, v):
        if len(set(trial.lengths)) == 1:
            return pytorch(trial, q, k[:, :, :longest], v[:, :, :longest])
        rows = enumerate(trial.lengths)
        return torch.cat(
            [pytorch(trial, q[b, None], k[b, None, :, :n], v[b, None, :, :n]) for b, n in rows]
        )

    options = {"causal": True, "window": trial.window and (trial.window - 1, 0)}
    functions = {
        "ours": partial(sdpa, seqlens_kv=lengths, **options),
        "loop": loop,
        "padded": lambda q, k, v: pytorch(trial, q, k[:, :, :longest], v[:, :, :longest], keep),
    }
    return {name: (function, inputs, torch.clone) for name, function in functions.items()}


def passes(function, inputs, as_pack, backward):
    """The call to time, and its results in the form that all contenders share."""
    if not backward:
        return partial(function, *inputs), [as_pack(function(*inputs))]
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    packed = as_pack(out)
    (dout,) = torch.autograd.grad(packed, out, packed.detach())

    def both():
        return torch.autograd.grad(function(*leaves), leaves, dout)

    return both, list(map(as_pack, torch.autograd.grad(out, leaves, dout)))


def milliseconds(trial, dtype, backward, seconds):
    """Medians. The contenders take turns for about ``seconds``, and for at least three rounds."""
    contenders = (decode_contenders if trial.form == "decode" else batch_contenders)(trial, dtype)
    calls, wanted = {}, None
    for name, contender in contenders.items():
        calls[name], results = passes(*contender, backward)
        wanted = wanted or results
        pairs = zip(results, wanted, strict=True)
        errors = [float((x.float() - ours).norm() / ours.float().norm()) for x, ours in pairs]
        if not all(error < TOLERANCE[dtype] for error in errors):
            print(f"{name} differs from ours by {errors}, so it is not timed", file=sys.stderr)
            del calls[name]
    samples, order, begun = {name: [] for name in calls}, random.Random(0), time.perf_counter()
    while len(samples["ours"]) < 3 or time.perf_counter() < begun + seconds:
        for name in order.sample(list(calls), len(calls)):
            start = time.perf_counter()
            calls[name]()
            samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def row(name, trial, dtype, seconds):
    """Each pair is the forward, and then the forward and backward together."""
    found = [milliseconds(trial, dtype, False, seconds)]
    if trial.form != "decode":
        found.append(milliseconds(trial, dtype, True, seconds))
    cells = {"trial": name, "dtype": str(dtype).removeprefix("torch.")}
    cells["ms"] = " / ".join(f"{each['ours']:.{2 * (each['ours'] < 10)}f}" for each in found)
    for peer in ("padded", "loop"):
        ratios = [f"{each[peer] / each['ours']:.2f}" for each in found if peer in each]
        cells[f"x {peer}"] = " / ".join(ratios)
    print(cells, file=sys.stderr, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--trials", nargs="+", choices=trials(0, 1), default=list(trials(0, 1)))
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths")
    parser.add_argument("--size", type=float, default=1, help="multiplies the tokens")
    parser.add_argument("--seconds", type=float, default=2, help="of timing, for each figure")
    args = parser.parse_args()
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    print(f"{cpu}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    chosen = trials(args.seed, args.size)
    rows = [
        row(name, chosen[name], getattr(torch, dtype), args.seconds)
        for name in args.trials
        for dtype in args.dtypes
    ]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
