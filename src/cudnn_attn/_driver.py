"""Machine code, loaded and launched through the CUDA driver."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ._cuda import made_current
from ._tensor_maps import TensorMap, View

_OUT_OF_MEMORY, _INVALID_CONTEXT = 2, 201
_MAX_DYNAMIC_SHARED_BYTES = 8
_ROOM_FOR_CODE = 128 * 2**20
_LAUNCH_CONFIG = "7IPPI0P"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_STREAM_OFFSET = struct.calcsize("7I0P")
# A CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, padding, and 1.
_FOLLOWS_CLOSELY = (ctypes.c_uint64 * 9)(6, 1)
_SPARE_PARAMETERS = "PPPP"  # null pointers, for the unused scratch arguments that Triton appends


@cache
def identity(device: torch.device) -> str:
    """All that decides whether machine code fits a GPU. Identical GPUs share it."""
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name}, SM {gpu.major}.{gpu.minor} x {gpu.multi_processor_count}, "
        f"driver API {_driver_version()}, CUDA {torch.version.cuda}"
    )


def is_short_of_memory(device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] < _ROOM_FOR_CODE


def make_room(device: torch.device) -> None:
    """PyTorch's allocator may be holding, unused, the memory that machine code is loaded into."""
    if is_short_of_memory(device):
        torch.cuda.empty_cache()


class Function:
    """A loaded kernel. It is never unloaded, since a CUDA graph may hold it.

    ``parameters`` has one ``struct`` code for each argument, and an ``M`` for each of ``maps``.
    """

    def __init__(
        self,
        device: torch.device,
        cubin: bytes,
        *,
        name: str,
        parameters: str,
        threads: int,
        shared_bytes: int,
        maps: list[dict[str, Any]],
        follows_closely: bool,
    ) -> None:
        attributes = (ctypes.addressof(_FOLLOWS_CLOSELY), 1) if follows_closely else (0, 0)
        self._index, self._fixed = device.index, (threads, 1, 1, shared_bytes, 0, *attributes)
        driver, module, function = _library(), ctypes.c_void_p(), ctypes.c_void_p()
        with made_current(device):
            torch.cuda.set_device(device)  # binds a context, which a new thread lacks
            make_room(device)
            _check(driver.cuModuleLoadData(ctypes.byref(module), cubin))
            _check(driver.cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
            _check(driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))

        # One buffer holds the launch's configuration and then its arguments.
        layout = _LAUNCH_CONFIG + parameters.replace("M", "")
        self._pack = struct.Struct(layout).pack
        self._buffer = ctypes.create_string_buffer(struct.calcsize(layout + _SPARE_PARAMETERS))
        self._stream = ctypes.c_void_p.from_buffer(self._buffer, _STREAM_OFFSET)
        self._maps = [TensorMap(driver, _driver_version(), **each) for each in maps]
        addresses, before, remaining = [], _LAUNCH_CONFIG, iter(self._maps)
        for code in parameters + _SPARE_PARAMETERS:
            if code == "M":
                addresses += next(remaining).parameters
            else:
                offset, before = struct.calcsize(f"{before}0{code}"), before + code
                addresses.append(ctypes.addressof(self._buffer) + offset)
        self._call = self._buffer, function, (ctypes.c_void_p * len(addresses))(*addresses), None
        self._launch, self._lock = driver.cuLaunchKernelEx, threading.Lock()

    def __call__(
        self, grid: tuple[int, int, int], arguments: Sequence[Any], views: Sequence[View] = ()
    ) -> None:
        """Launch on the current stream. Pointers are given as addresses."""
        self._run(self._pack(*grid, *self._fixed, *arguments), arguments, views)

    def prepared(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> Callable[[], None]:
        return partial(self._run, self._pack(*grid, *self._fixed, *arguments), (), ())

    def _run(self, packed: bytes, arguments: Sequence[Any], views: Sequence[View]) -> None:
        with self._lock:
            self._buffer.raw = packed
            self._stream.value = torch._C._cuda_getCurrentRawStream(self._index)
            if status := (views and self._point(arguments, views)) or self._launch(*self._call):
                if status == _INVALID_CONTEXT:
                    torch.cuda.set_device(self._index)
                    status = self._point(arguments, views) or self._launch(*self._call)
                _check(status)

    def _point(self, arguments: Sequence[Any], views: Sequence[View]) -> int:
        for tensor_map, view in zip(self._maps, views, strict=True):
            if status := tensor_map.point_at(view, arguments[view.argument]):
                return status
        return 0


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _driver_version() -> int:
    version = ctypes.c_int()
    _check(_library().cuDriverGetVersion(ctypes.byref(version)))
    return version.value


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error {status}: {(text.value or b'unknown').decode()}")
