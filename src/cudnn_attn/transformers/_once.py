"""Runs a function once for each model, also while TorchDynamo traces, with no graph break."""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch

_results_by_model: WeakKeyDictionary[torch.nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()


def call_once[T](function: Callable[..., T], model: torch.nn.Module, *args: Hashable) -> T:
    """The cached `function(model, *args)`, which must be a constant such as a plain tuple."""
    return _call_by_id(function, id(model), *args)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_by_id(function: Callable[..., Any], model_id: int, *args: Hashable) -> Any:
    # PyTorch 2.11 passes no module to such a function. The caller keeps the model alive.
    model = ctypes.cast(model_id, ctypes.py_object).value
    results = _results_by_model.setdefault(model, {})
    if (function, args) not in results:
        results[function, args] = function(model, *args)
    return results[function, args]
