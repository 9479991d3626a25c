"""Time each option, forward plus backward, beside the plain call and the peers that have it."""

import argparse
import json
import sys
from dataclasses import replace
from typing import NamedTuple

import torch
from tabulate import tabulate

from . import arguments
from .measure import environment, make_checker, peak_mebibytes, time_in_turn
from .option_contenders import CONTENDERS, ours
from .workloads import Workload, workloads

ON_PACKS = [
    "sinks",
    "softcap",
    "alibi",
    "dropout",
    "lse",
    "deterministic",
    "float32",
    "dim-100",
    "dim-512",
]
ON_DENSE = ["random-mask", "padding-mask", "bias", "learned-bias", "dropout"]
TRIALS = [f"{name}/{option}" for name in ("chat", "documents") for option in ON_PACKS]
TRIALS += [f"dense-{n}/{option}" for n in (197, 1024, 4608) for option in ON_DENSE]

_CHANGES = {"float32": {"dtype": "float32"}, "dim-100": {"dim": 100}, "dim-512": {"dim": 512}}
_DROPPED = 0.15, 0.6  # the relative error that a dropout of 0.1 causes


class Trial(NamedTuple):
    workload: Workload
    option: str
    options: dict  # for sdpa


def make_trial(name, seed, size):
    workload, option = name.split("/")
    w = replace(workloads(seed, size)[workload], **_CHANGES.get(option, {}))
    w = replace(w, causal=False) if w.dense else w
    batch, n, narrow = len(w.lengths), w.lengths[0], getattr(torch, w.dtype)
    with torch.device("cuda"):
        if option == "random-mask":
            options = {"attn_mask": torch.rand(batch, 1, n, n) > 0.1}
        elif option == "padding-mask":
            lengths = torch.linspace(n, n // 4, batch).view(-1, 1, 1, 1)
            options = {"attn_mask": (torch.arange(n) < lengths).repeat(1, 1, n, 1)}
        elif "bias" in option:
            bias = torch.randn(1, w.heads, n, n, dtype=narrow)
            options = {"attn_mask": bias.requires_grad_(option == "learned-bias")}
        else:
            options = {
                "sinks": {"sinks": torch.randn(w.heads, dtype=narrow, requires_grad=True)},
                "softcap": {"softcap": 5.0},
                "alibi": {"alibi_slopes": 2 ** (torch.arange(1, w.heads + 1) * -8 / w.heads)},
                "dropout": {"dropout_p": 0.1},
            }.get(option, {})
    return Trial(w, option, options)


def make_step(attention, trial, inputs, deterministic):
    """A function that returns ``out`` and the gradients."""
    *qkv, dout = inputs
    qkv = [x.detach().requires_grad_() for x in qkv]
    learned = [x for x in trial.options.values() if getattr(x, "requires_grad", False)]
    given = (dout, dout[..., 0].float()) if trial.option == "lse" else dout

    def step():
        torch.use_deterministic_algorithms(deterministic)
        found = attention(*qkv)
        gradients = torch.autograd.grad(found, qkv + learned, given, retain_graph=True)
        torch.use_deterministic_algorithms(False)
        return found[0] if trial.option == "lse" else found, *gradients

    return step


def run_trial(trial, contenders, rounds):
    torch.compiler.reset()
    inputs = trial.workload.inputs()
    checked = {name: x for name, x in trial.options.items() if name != "dropout_p"}
    check = make_checker(trial.workload, *inputs, through_lse=trial.option == "lse", **checked)
    steps, results = {}, {}
    if trial.option not in _CHANGES:
        plain = trial._replace(option="", options={})
        steps["plain"], results["plain"] = make_step(ours(plain), plain, inputs, False), {}
    for name in contenders:
        try:
            if attention := CONTENDERS[name](trial):
                # FlashAttention has a switch of its own, and FlexAttention needs none.
                deterministic = name == "ours" and trial.option == "deterministic"
                step = make_step(attention, trial, inputs, deterministic)
                out, *gradients = step()
                check(out.detach, gradients.copy, *_DROPPED * (trial.option == "dropout"))
                steps[name], results[name] = step, {"MiB": peak_mebibytes(step)}
        except Exception as error:
            if name == "ours":
                raise
            state = "not installed" if isinstance(error, ImportError) else "failed"
            print(f"  {name} {state}: {error}".splitlines()[0], file=sys.stderr)
            results[name] = {"problem": state}
    repeats = 1 if trial.option in ("float32", "dim-512") else 5
    for name, microseconds in time_in_turn(steps, rounds, repeats).items():
        results[name]["both"] = microseconds
    return results


def table(results):
    rows = []
    for name, row in results.items():
        cells = {who: got.get("problem") or round(got["both"]) for who, got in row.items()}
        peers = [
            got["both"]
            for who, got in row.items()
            if who not in ("plain", "ours") and "both" in got
        ]
        if peers and "ours" in row:
            cells["x best peer"] = round(min(peers) / row["ours"]["both"], 2)
            cells["our MiB"] = round(row["ours"]["MiB"])
        rows.append([name, *map(cells.get, ("plain", *CONTENDERS, "x best peer", "our MiB"))])
    return tabulate(rows, ("trial", "plain", *CONTENDERS, "x best peer", "our MiB"), "github")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("--trials", nargs="+", default=TRIALS, metavar="WORKLOAD/OPTION")
    args = arguments.parse(parser, CONTENDERS, rounds=5, json="benchmark-options.json")

    torch.autograd.set_multithreading_enabled(False)
    results = {}
    for name in args.trials:
        print(f"timing {name}", file=sys.stderr)
        torch.manual_seed(0)
        trial = make_trial(name, args.seed, args.size)
        results[name] = run_trial(trial, args.contenders, args.rounds)
        args.json.write_text(json.dumps(results, indent=2))
    print(f"{environment()}\nMicroseconds for a forward and its backward.\n\n{table(results)}")


if __name__ == "__main__":
    main()
