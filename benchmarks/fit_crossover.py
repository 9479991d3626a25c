"""Print the weights of ``cudnn_attn._crossover``, fitted to files from ``benchmarks.crossover``."""

import argparse
import json
from collections import defaultdict
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import nnls

from cudnn_attn import _api, _crossover
from cudnn_attn._preparation import request_once_prepared

from .crossover import PASSES
from .workloads import Workload

COUNTS = {"triton": _crossover.triton_counts, "cudnn": _crossover.cudnn_counts}


def request_for(result, which):
    workload = Workload(**result["workload"])
    q, k, v = (torch.empty(shape, device="meta").bfloat16() for shape in workload.shapes()[:3])
    packed = {"cu_seqlens": [0, *accumulate(workload.lengths)]}
    options = {"causal": workload.causal} | ({"layout": "bshd"} if workload.dense else packed)
    request = request_once_prepared(q, k, v, *_api._bind(q, k, v, options))[0]
    return request if which == "forward" else request.expected_backward()


def fit(results, backend, which):
    """Least squares on the relative error. Shapes where the backends are close count most."""
    requests = [request_for(result, which) for result in results]
    counts = np.array([COUNTS[backend](r, _crossover.load_of(r)) for r in requests], float)
    times = [result["microseconds"][which] for result in results]
    closeness = np.array([min(each.values()) / max(each.values()) for each in times]) ** 2
    measured = np.array([each[backend] for each in times])
    # The cost model adds the time of cuDNN's padding rows separately.
    padding = np.array([result["padding_us"][which] for result in results]) * (backend == "cudnn")
    rows = counts * (closeness / measured)[:, None]
    targets = closeness * (1 - padding / measured)
    scale = rows.max(0).clip(1e-9)
    return tuple(float(f"{weight:.3g}") for weight in nnls(rows / scale, targets)[0] / scale)


def weights(results):
    classes = defaultdict(list)
    for which, result in product(PASSES, results):
        classes[_crossover.weight_class(request_for(result, which))].append(result)
    return {
        (which, dim): tuple(fit(members, backend, which) for backend in COUNTS)
        for (which, dim), members in classes.items()
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_crossover", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    results = [each for path in parser.parse_args().files for each in json.loads(path.read_text())]
    print("WEIGHTS =", weights(results))


if __name__ == "__main__":
    main()
