"""A 30-second speed check: our ratio to PyTorch and FlashAttention 4 on six workloads.

Compiling takes most of the time, so each workload is prepared in a process of its own. Timing
starts once all are ready, one process at a time.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from tabulate import tabulate

from .measure import environment
from .report import PASSES, pair, speed_against
from .runner import prepare_contenders, time_contenders
from .workloads import workloads

WORKLOADS = ("queries", "chat", "documents", "long", "skewed", "dense-4608")
PEERS = ("pytorch", "fa4")

_shared = {}  # the forked processes inherit it, since a lock cannot be pickled


def run_workload(name, contenders, rounds):
    try:
        prepared = prepare_contenders(workloads(0, 1)[name], contenders)
        torch.cuda.synchronize()
    finally:
        _shared["barrier"].wait()
    with _shared["lock"]:
        return time_contenders(*prepared, rounds)


def run_in_parallel(names, contenders, rounds):
    """Each workload's results. The caller must not have initialized CUDA, since this forks."""
    context = multiprocessing.get_context("fork")
    _shared.update(barrier=context.Barrier(len(names)), lock=context.Lock())
    with ProcessPoolExecutor(len(names), context) as pool:
        results = pool.map(partial(run_workload, contenders=contenders, rounds=rounds), names)
        return dict(zip(names, results, strict=True))


def main():
    rows = [
        {"workload": name, "ours, us": pair(map(row["ours"].get, PASSES))}
        | {
            f"x {peer}": row[peer].get("problem") or pair(speed_against(row, [peer]), 2)
            for peer in PEERS
        }
        for name, row in run_in_parallel(WORKLOADS, ("ours", *PEERS), rounds=3).items()
    ]
    print(f"{environment()}\nForward / forward and backward. Above 1 is a win.\n")
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
