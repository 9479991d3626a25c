"""Triton kernels, compiled once a machine and launched without Triton.

Importing Triton and finding a kernel in its cache takes a process most of a second, its launcher
needs a C compiler, and each launch costs several times the driver's.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from .. import _cuda, _driver, _store
from .._errors import UnsupportedError
from .._threads import run_on_threads
from .compiler import compile_for, identify_toolchain
from .interpreter import Interpreted
from .signature import TYPES, Kernel, Launcher

__all__ = ["TYPES", "Kernel", "Launcher", "compile_for", "load", "triton_obstacle"]


class Loaded(NamedTuple):
    launchers: list[Launcher]
    from_disk: bool
    compilers: tuple[str, ...]


@cache
def triton_obstacle() -> str | None:
    return None if find_spec("triton") else "needs Triton: pip install triton"


def load(
    kernels: Sequence[Kernel], device: torch.device, *, later: Sequence[Kernel] = ()
) -> Loaded:
    """The kernels on a GPU, or else in Triton's interpreter.

    Missing ones are compiled side by side, and with them those that may be wanted ``later``.
    """
    if device.type != "cuda":
        return Loaded(list(map(Interpreted, kernels)), False, ("Triton's interpreter",))
    found = {kernel: _store.read(_key(kernel, device)) for kernel in kernels}
    missing = [kernel for kernel in kernels if not found[kernel]]
    if missing:
        missing += later
        with suppress(Exception):  # compile_for reports it
            for kernel in missing:  # here, because threads that import at once may deadlock
                import_module(kernel.module)
        jobs = [partial(_compile_and_store, kernel, device) for kernel in missing]
        found |= zip(missing, run_on_threads(jobs), strict=True)
    launchers, compilers = zip(*(_loaded(found[kernel], device) for kernel in kernels), strict=True)
    return Loaded(list(launchers), not missing, tuple(sorted(set(compilers))))


def _key(kernel: Kernel, device: torch.device) -> str:
    return _store.key(_driver.identity(device), identify_toolchain(), kernel)


def _compile_and_store(kernel: Kernel, device: torch.device) -> bytes:
    compiled, gpu = compile_for(kernel, _cuda.sm(device)), _driver.identity(device)
    _store.write(_key(kernel, device), compiled, gpu=gpu, contents=f"Triton kernel {kernel.name}")
    return compiled


@cache
def _loaded(compiled: bytes, device: torch.device) -> tuple[Launcher, str]:
    line, _, cubin = compiled.partition(b"\n")
    launch = json.loads(line)
    compiler = launch.pop("compiler")
    try:
        return _driver.Function(device, cubin, **launch), compiler
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # such as a driver that is older than the compiler
        raise UnsupportedError(f"a kernel from {compiler} did not load: {error}") from error
