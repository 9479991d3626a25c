"""Checking a contender's results, and timing contenders in turn."""

import random
import statistics
import timeit
from collections.abc import Callable
from importlib import metadata
from itertools import accumulate, product
from typing import NamedTuple

import torch

from cudnn_attn._backends.cudnn.frontend import import_frontend
from cudnn_attn._verify.judge import differentiate
from cudnn_attn._verify.reference import reference

TOLERANCE = 0.01  # on the norm of the error over that of the result; bfloat16 gives about 0.003
CALLS = 10
CHECKED = ("out", "dq", "dk", "dv")


class Passes(NamedTuple):
    forward: Callable
    backward: Callable
    both: Callable | None  # None if it has only a forward
    inference: Callable  # the forward, of inputs that need no gradient


def environment():
    cudnn = import_frontend()
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"cuDNN {cudnn.backend_version_string()}, frontend {cudnn.__version__}, "
        f"Triton {metadata.version('triton')}"
    )


def make_checker(workload, q, k, v, dout, *, through_lse=False, **options):
    """Checks the first, the longest and the last sequence, on the last KV head, in float32."""
    lengths, group = workload.lengths, workload.heads // workload.kv_heads
    of_q, of_kv = ([0, *accumulate(each)] for each in (lengths, workload.keys))

    def sample(x, i):
        heads, starts = (group, of_q) if x.shape == q.shape else (1, of_kv)
        return x.flatten(0, -3)[starts[i] : starts[i + 1], -heads:].detach().float()

    def sample_option(x, i):
        if not isinstance(x, torch.Tensor):
            return x
        return (x[-group:] if x.ndim == 1 else x[i % len(x), None, -group:]).detach()

    def solve(i):
        given = {name: sample_option(x, i) for name, x in options.items()}
        given |= {"causal": workload.causal, "window": (workload.left, None)}
        inputs = [sample(x, i) for x in (q, k, v, dout)]
        found = differentiate(reference, *inputs, through_lse=through_lse, **given)
        return [found[name] for name in CHECKED]

    chosen = sorted({0, lengths.index(max(lengths)), len(lengths) - 1})
    expected = [torch.cat(parts) for parts in zip(*map(solve, chosen), strict=True)]

    def check(forward, backward, least=0, most=TOLERANCE):
        results = forward(), *backward()
        for name, result, want in zip(CHECKED, results, expected, strict=False):
            error = (torch.cat([sample(result, i) for i in chosen]) - want).norm() / want.norm()
            if not least <= error < most:
                raise ArithmeticError(f"wrong {name}: relative error {error:.2g}")

    return check


def time_in_turn(calls, rounds, repeats=CALLS):
    """Median microseconds a call, by name. Taking turns spreads the card's drift over them all."""
    samples = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        # The card's clock depends on what ran just before, so nobody keeps a neighbour.
        for name in order.sample(list(calls), len(calls)):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            calls[name]()
            start.record()
            for _ in range(repeats):
                calls[name]()
            stop.record()
            stop.synchronize()
            samples[name].append(start.elapsed_time(stop) * 1000 / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def gpu_microseconds(calls, rounds=5):
    """Median time on the GPU alone. The host queues each call while the GPU is kept waiting."""
    events = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _, name in product(range(rounds), calls):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(4_000_000)
        start.record()
        calls[name]()
        stop.record()
        events[name].append((start, stop))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(stop) * 1000 for start, stop in pairs)
        for name, pairs in events.items()
    }


def host_microseconds(calls, rounds):
    """Median time that the host takes to queue a call, without waiting for the GPU."""
    samples = {name: [] for name in calls}
    for _, name in product(range(rounds), calls):
        torch.cuda.synchronize()
        samples[name].append(timeit.timeit(calls[name], number=100) * 1e4)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_mebibytes(call):
    """The most GPU memory that one call adds, its results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def ceilings():
    """The card's FLOP/s in a large matrix product, and its bytes a second in a large copy."""
    n = 8192
    a, b = torch.randn(2, 4, n, n, dtype=torch.bfloat16, device="cuda")
    times = gpu_microseconds({"product": lambda: a[0] @ b[0], "copy": lambda: b.copy_(a)})
    return 2e6 * n**3 / times["product"], 2e6 * a.nbytes / times["copy"]
