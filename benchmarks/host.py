"""Host time of one tiny call, through each way of calling and beside the peers."""

from contextlib import suppress
from functools import partial
from itertools import chain

import torch
from tabulate import tabulate

from cudnn_attn import Packing, functional, plan, sdpa

from .contenders import CONTENDERS, compiled, through_autograd
from .measure import environment, host_microseconds
from .workloads import workloads


def ours(workload, q, k, v, dout):
    """Forward calls with no autograd and no wrapper, by name."""
    forms = {"dense": {"layout": "bshd"}}
    if not workload.dense:
        packing = Packing.from_lengths(workload.lengths, "cuda")
        forms = {
            "Packing": {"cu_seqlens": packing},
            "GPU tensor": {"cu_seqlens": packing.cu_seqlens},
        }
    calls = {
        f"sdpa, {form}": lambda o=options: sdpa(q, k, v, **o) for form, options in forms.items()
    }
    options = list(forms.values())[-1]
    planned, traced = plan(q, k, v, **options), torch.compile(sdpa, fullgraph=True)
    workspace = torch.empty(planned.workspace_bytes, dtype=torch.uint8, device="cuda")
    out = torch.empty_like(dout)
    return calls | {
        "Plan.run": lambda: planned.run(q, k, v, out=out, workspace=workspace),
        "torch.compile": lambda: traced(q, k, v, **options),
        "sdpa, forced to cudnn": lambda: sdpa(q, k, v, backend="cudnn", **options),
    }


def contenders(workload, *inputs):
    """The passes of our calls and of the installed peers, by name."""
    for name in ("ours", "ours-packing", "pytorch", "fa4"):
        with suppress(ImportError):
            if passes := CONTENDERS[name](workload, *inputs):
                yield name, passes


def beside_pytorch(workload, *inputs):
    """Where PyTorch's own machinery takes most of the time: compiled calls, and jagged tensors."""
    if not workload.dense:
        jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=workload.cu_seqlens.long())
        known = {"min_seqlen": min(workload.lengths), "max_seqlen": max(workload.lengths)}
        inputs = [jagged(x, **known) for x in inputs]
    inputs = [x.transpose(1, 2) for x in inputs]
    for name, module in {"adapter": functional, "pytorch": torch.nn.functional}.items():
        attention, way = module.scaled_dot_product_attention, f"{name}, jagged"
        if workload.dense:
            attention, way = compiled(attention), f"{name}, compiled"
        yield way, through_autograd(lambda _, f=attention: f)(workload, *inputs)


def main():
    print(environment())
    for name in ("tiny", "dense-tiny"):
        workload = workloads(0, 1)[name]
        inputs = workload.inputs()
        calls = {(way, "no autograd"): call for way, call in ours(workload, *inputs).items()}
        for way, passes in chain(contenders(workload, *inputs), beside_pytorch(workload, *inputs)):
            calls[way, "no autograd"] = passes.inference
            calls[way, "forward"], calls[way, "backward"] = passes[:2]
        for call in calls.values():
            call()
        rows = {}
        for (way, which), microseconds in host_microseconds(calls, rounds=15).items():
            rows.setdefault(way, {name: way})[which] = round(microseconds)
        print(tabulate(rows.values(), "keys", "github"), end="\n\n")


if __name__ == "__main__":
    main()
