"""The first training step of a process, on an empty disk cache and on a warm one."""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch
from tabulate import tabulate

from cudnn_attn import plan_cache

from .contenders import CONTENDERS
from .workloads import workloads


def first_step(name):
    workload = workloads(0, 1)[name]
    inputs = workload.inputs()
    # What any model pays once, whatever its attention: a context, and autograd's imports.
    x = inputs[0].detach().requires_grad_()
    torch.autograd.grad(x * 2, x, inputs[3])
    torch.cuda.synchronize()
    start = time.perf_counter()
    CONTENDERS["ours"](workload, *inputs).backward()
    torch.cuda.synchronize()
    elapsed, stats = time.perf_counter() - start, plan_cache.stats()
    return {"ms": round(elapsed * 1000), "builds": stats.builds, "disk loads": stats.disk_loads}


def main():
    rows = []
    for name in ("chat", "dense-8192"):
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("CUDNN_ATTN_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
            for process in ("first", "second"):
                command = [sys.executable, "-m", __spec__.name, name]
                output = subprocess.check_output(command, env=os.environ | caches)
                rows.append({"workload": name, "process": process, **json.loads(output)})
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(first_step(sys.argv[1])))
    else:
        main()
