"""The peak memory of a process that trains on one causal sequence on the CPU, with each option."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from tabulate import tabulate

from cudnn_attn import sdpa

HEADS, DIM = 8, 64


def options(tokens):
    in_tiles = {
        "softcap": 30.0,
        "dropout_p": 0.1,
        "attn_mask": torch.randn(1, HEADS, 1, tokens, requires_grad=True),
    }
    fused = {
        "alibi_slopes": 2 ** -torch.arange(1.0, HEADS + 1),
        "sinks": torch.zeros(HEADS, requires_grad=True),
        "attn_mask": torch.rand(1, 1, 1, tokens) < 0.9,
    }
    return {
        "plain": {},
        "window": {"window": (1023, 0)},
        "alibi-sinks-mask": fused,
        "every-option": fused | in_tiles,
    }


def measure(name, dtype, tokens):
    q, k, v, dout = (
        torch.randn(1, HEADS, tokens, DIM, dtype=getattr(torch, dtype)) for _ in "1234"
    )
    leaves, start = [x.requires_grad_() for x in (q, k, v)], time.perf_counter()
    sdpa(*leaves, causal=True, **options(tokens)[name]).backward(dout)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB
    seconds = time.perf_counter() - start
    return {"options": name, "dtype": dtype, "MiB": round(peak), "seconds": round(seconds, 1)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_memory", description=__doc__)
    parser.add_argument("--options", nargs="+", choices=options(1), default=list(options(1)))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()
    rows = []
    for name in args.options:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            rows.append(fresh.submit(measure, name, args.dtype, args.tokens).result())
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
