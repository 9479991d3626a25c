"""Getting a spec's graph from the disk cache or from cuDNN, with memory short or not."""

import atexit
import logging
from functools import cache
from typing import Any

import cudnn
import torch

from ... import _driver, _store
from ..._errors import UnsupportedError
from ..._threads import run_on_threads
from .. import Spec
from . import store
from .graph import build_graph
from .handle import current_handle

_log = logging.getLogger("cudnn_attn")
_device_properties = cache(cudnn.create_device_properties)
atexit.register(_device_properties.cache_clear)


def load_or_build(spec: Spec) -> tuple[Any, bool]:
    """The graph, and whether it came from disk."""
    device = spec.recipe.device
    _driver.make_room(device)
    try:
        current_handle(device)  # now, since the first launch may be a captured one
        graph = _load(spec)
        return (_build_on_another_thread(spec), False) if graph is None else (graph, True)
    except UnsupportedError as error:
        raise out_of_memory_or(error, device) from None
    except Exception as error:  # a broken install fails in many ways
        failure = UnsupportedError(f"cuDNN failed ({error}): run cudnn-attn check")
        raise out_of_memory_or(failure, device) from None


def out_of_memory_or(error: RuntimeError, device: torch.device) -> RuntimeError:
    """cuDNN does not say when it failed for lack of memory."""
    if not _driver.is_short_of_memory(device):
        return error
    return torch.OutOfMemoryError(f"CUDA out of memory in cuDNN on {device}: {error}")


def _load(spec: Spec) -> Any:
    payload = store.read(spec)
    if payload is None:
        return None
    # Given a handle, the frontend would warm the plan up in a stream capture of its own, which
    # breaks the launches of other threads.
    graph = cudnn.pygraph(device_property=_device_properties(spec.recipe.device.index))
    try:
        graph.deserialize(list(payload), enforce_precompiled=True)
    except Exception as error:
        _log.info("cuDNN did not accept a plan from disk: %s", error)
        return None
    return graph


def _save(spec: Spec, graph: Any) -> None:
    try:
        if _store.folder() is not None:
            store.write(spec, bytes(graph.serialize()))
    except Exception as error:
        _log.info("cuDNN could not serialize a plan: %s", error)


def _build_on_another_thread(spec: Spec) -> Any:
    """The frontend leaves an exception in a reference cycle, holding every frame of its thread.

    On the caller's thread that would keep the step's tensors until some later collection.
    """

    def build() -> Any:
        graph = build_graph(spec, current_handle(spec.recipe.device))
        _save(spec, graph)
        return graph

    return run_on_threads([build])[0]
