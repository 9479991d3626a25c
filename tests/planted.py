"""Faults for the check's workers to meet. They import this module by name."""

import os
import time

import torch

from cudnn_attn._backends.torch import fused
from cudnn_attn._cli import rows

_run_pass, _backward = rows.run_pass, fused._backward


def run_pass(device, row, backend, which):
    print("noise", flush=True)
    if (backend, which) == ("torch", "backward"):
        if row.name == "dense-full":
            os.abort()
        if row.name == "dense-causal":
            time.sleep(600)
        if row.name == "padded-causal":
            raise RuntimeError("[bold]an illegal address")
    fused._backward = _wrong_backward if row.name == "packed-causal" else _backward
    return _run_pass(device, row, backend, which)


def _wrong_backward(request, blocks, views, owners):
    _backward(request, blocks, views, owners)
    torch.neg_(views["dv"])
