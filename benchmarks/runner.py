"""Preparing, checking and timing the contenders on one workload."""

import sys

import torch

from . import contenders, interfaces
from .measure import make_checker, peak_mebibytes, time_in_turn
from .report import PASSES

CONTENDERS = contenders.CONTENDERS | interfaces.CONTENDERS


def prepare_contenders(workload, names):
    """The passes of the contenders whose results are right, and each one's memory or problem."""
    torch.manual_seed(0)
    torch.compiler.reset()
    # A model hands over to autograd's thread once a step. Here it would be once a call.
    torch.autograd.set_multithreading_enabled(False)
    inputs = workload.inputs()
    check = make_checker(workload, *inputs)
    ready, results = {}, {}
    for name in names:
        try:
            if passes := CONTENDERS[name](workload, *inputs):
                check(passes.forward, passes.backward)
                results[name] = {"MiB": peak_mebibytes(passes.both or passes.forward)}
                ready[name] = passes
        except Exception as error:
            if name.startswith("ours"):
                raise
            state = "not installed" if isinstance(error, ImportError) else "failed"
            print(f"  {name} {state}: {error}".splitlines()[0], file=sys.stderr)
            results[name] = {"problem": state}
    return ready, results


def time_contenders(ready, results, rounds):
    """Add the microseconds of each pass to ``results``, and return them."""
    for which in PASSES:
        calls = {name: getattr(passes, which) for name, passes in ready.items()}
        calls = {name: call for name, call in calls.items() if call}
        for name, microseconds in time_in_turn(calls, rounds).items():
            results[name][which] = microseconds
    return results
