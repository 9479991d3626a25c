"""What a packed graph's declared batch and bound cost each of cuDNN's engines on this GPU.

The last column gives the constant of ``cudnn_attn._backends.cudnn.bounds``. If it is 0, the pass
ignores the bound.
"""

import os
from itertools import product
from unittest import mock

import torch
from tabulate import tabulate

from cudnn_attn import UnsupportedError, _api
from cudnn_attn._backends import cudnn
from cudnn_attn._backends.cudnn.environment import gpu
from cudnn_attn._backends.cudnn.specs import make_offer
from cudnn_attn._preparation import request_once_prepared
from cudnn_attn._request import new_results

from .measure import environment, gpu_microseconds
from .workloads import Workload

LENGTHS = [4096] * 4
HEADS = [(32, 8, 128), (32, 32, 128), (32, 8, 64), (8, 4, 256)]
DECLARED = [(4, 4096), (4, 16384), (16, 16384), (64, 16384), (16, 1 << 20)]  # batch, bound
# Hopper's forward, Ampere's forward and Hopper's backward, as composite graphs number them.
ENGINES = [("forward", 2), ("forward", 1), ("backward", 6)]


def make_launch(request, sequences, tensors, engine, batch, bound):
    from cudnn_attn._backends.cudnn import graph

    def keep_engine(entries, spec):
        return [entry for entry in entries if entry.engine_id == engine]

    spec = make_offer(request, gpu(request.device), free_bound=False).best
    sizes = spec.sizes._replace(sequences=batch, seqlen_q=bound, seqlen_kv=bound)
    with mock.patch.object(graph, "usable_entries", keep_engine):
        launch = cudnn.build(spec._replace(sizes=sizes)).bind(request)
    return lambda: launch(sequences, tensors, None)


def measure_engine(workload, which, engine):
    """Microseconds for each declared size."""
    q, k, v, dout = workload.inputs()
    options = {"cu_seqlens": workload.cu_seqlens, "causal": True}
    request, sequences = request_once_prepared(q, k, v, *_api._bind(q, k, v, options))
    out, lse = _api.sdpa(q, k, v, return_lse=True, backend="cudnn", **options)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
    if which == "backward":
        request = request.expected_backward()
        tensors.update(zip(("dq", "dk", "dv"), new_results(request), strict=True))
    declared = DECLARED[:-1] if engine == 1 else DECLARED  # Ampere's takes seconds at the last
    calls = {sizes: make_launch(request, sequences, tensors, engine, *sizes) for sizes in declared}
    return gpu_microseconds(calls, rounds=3)


def main():
    os.environ["CUDNN_ATTN_CACHE_DIR"] = ""  # a plan's key does not hold its engine
    print(environment())
    rows = []
    for (which, engine), (heads, kv_heads, dim) in product(ENGINES, HEADS):
        try:
            times = measure_engine(Workload(LENGTHS, heads, kv_heads, dim, True), which, engine)
        except UnsupportedError:
            continue  # this GPU is not offered the engine
        batch, bound = list(times)[-1]
        padding_rows = heads * (batch * bound - sum(LENGTHS))
        rows.append(
            {"pass": which, "engine": engine, "heads": f"{heads}/{kv_heads} x {dim}"}
            | {"{} x {}".format(*sizes): round(time) for sizes, time in times.items()}
            | {"ns a row": 1000 * (times[batch, bound] - times[DECLARED[0]]) / padding_rows}
        )
        torch.cuda.empty_cache()
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
