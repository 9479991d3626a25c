"""GPU time of each forced backend over many shapes, and what the automatic choice loses to it."""

import argparse
import json
import statistics
from itertools import product
from pathlib import Path

import torch
from tabulate import tabulate

from cudnn_attn import Packing, explain, plan, plan_cache, sdpa
from cudnn_attn._backends.cudnn.bounds import estimate_padding_us

from .measure import environment, gpu_microseconds
from .workloads import Workload, draw_lengths

BACKENDS = ("cudnn", "triton")
PASSES = ("forward", "backward")
HEADS = [(12, 12, 32), (12, 12, 64), (32, 8, 64), (16, 16, 80), (16, 16, 128), (32, 8, 128)]
HEADS += [(28, 4, 128), (16, 1, 128), (8, 4, 256)]


def grid(seed, tokens):
    for (heads, kv_heads, dim), causal in product(HEADS, (False, True)):
        batches = [
            (draw_lengths(seed, tokens, n, 0.7, 8 * n), False) for n in (25, 70, 200, 500, 1500)
        ]
        batches += [([n] * (tokens // n), True) for n in (64, 128, 197, 256, 512, 1024, 4096)]
        batches += [([tokens // 2, *draw_lengths(seed, tokens // 2, 25, 0.7, 200)], False)]
        for lengths, dense in batches:
            yield Workload(lengths, heads, kv_heads, dim, causal, dense=dense)


def options_for(workload):
    """By how the lengths are given."""
    common = {"causal": workload.causal}
    if workload.dense:
        return {"dense": common | {"layout": "bshd"}}
    return {
        "Packing": common | {"cu_seqlens": Packing.from_lengths(workload.lengths, "cuda")},
        "GPU tensor": common | {"cu_seqlens": workload.cu_seqlens},
    }


def measure(workload):
    *qkv, dout = workload.inputs()
    leaves = [x.requires_grad_() for x in qkv]
    forms = options_for(workload)
    options = next(iter(forms.values()))
    plan_cache.clear()
    calls = {}
    for backend in BACKENDS:
        plan(*leaves, backend=backend, **options)
        out = sdpa(*leaves, backend=backend, **options)
        calls[backend, "forward"] = lambda b=backend: sdpa(*leaves, backend=b, **options)
        calls[backend, "backward"] = lambda o=out: torch.autograd.grad(
            o, leaves, dout, retain_graph=True
        )
    times = gpu_microseconds(calls)
    padding_us = dict.fromkeys(PASSES, 0)
    for entry in plan_cache._all():
        if entry.need.backend == "cudnn" and not entry.spec.recipe.free_bound:
            padding_us[entry.need.which] = estimate_padding_us(entry.need.request, entry.spec.sizes)
    for given in forms.values():  # as a model's first layer would, for the later ones
        sdpa(*leaves, backend="triton", **given)
    torch.cuda.synchronize()
    return {
        "workload": vars(workload),
        "microseconds": {which: {b: times[b, which] for b in BACKENDS} for which in PASSES},
        "padding_us": padding_us,
        "chosen": {form: vars(explain(*leaves, **given)) for form, given in forms.items()},
    }


def summary(results):
    losses = {}
    for result, which in product(results, PASSES):
        times, lengths = result["microseconds"][which], result["workload"]["lengths"]
        skewed = ", one long among short" * (max(lengths) > 20 * statistics.mean(lengths))
        for form, chosen in result["chosen"].items():
            loss = times[chosen[which]] / min(times.values()) - 1
            losses.setdefault((form + skewed, which), []).append(loss)
    return [
        {
            "lengths": form,
            "pass": which,
            "shapes": len(found),
            "within 5%": sum(loss <= 0.05 for loss in found),
            "mean loss": f"{statistics.mean(found):.1%}",
            "worst loss": f"{max(found):.0%}",
        }
        for (form, which), found in sorted(losses.items())
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crossover", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--json", type=Path, default=Path("crossover.json"))
    args = parser.parse_args()
    results = [measure(workload) for workload in grid(args.seed, args.tokens)]
    args.json.write_text(json.dumps(results))
    print(environment())
    print(tabulate(summary(results), "keys", "github"))


if __name__ == "__main__":
    main()
