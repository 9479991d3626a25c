"""Importing the cuDNN frontend so that it uses the same cuDNN and CUDA runtime as PyTorch."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from ..._threads import release_after_fork

FRONTEND_REQUIREMENT = "nvidia-cudnn-frontend>=1.28,<1.37"
MAX_PYTHON_MINOR = 14  # those frontends have no build for a later Python 3

_import_lock = release_after_fork(threading.Lock())


def import_frontend() -> ModuleType:
    """Import the ``cudnn`` package. If the program has imported it already, its choices stand."""
    with _import_lock:
        library = None if "cudnn" in sys.modules else find_pytorch_cudnn()
        if library is None:
            return import_module("cudnn")
        # The frontend reads this at its first CUDA call, and otherwise prefers CUDA 12.
        cuda_major = str(torch.version.cuda).partition(".")[0]
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{cuda_major}")
        if os.environ.get("LD_LIBRARY_PATH"):
            _load_sublibraries(library.parent)
        # As it is imported, it takes the first cuDNN on this path, whichever is loaded already.
        with _prepend_library_path(library.parent):
            return import_module("cudnn")


@cache
def is_frontend_installed() -> bool:
    """Unlike an import, this takes almost no time."""
    return find_spec("cudnn") is not None


def find_pytorch_cudnn() -> Path | None:
    """The cuDNN library that PyTorch is linked to. None if there is none, or off Linux."""
    if sys.platform != "linux":  # Windows resolves a DLL's name to the loaded copy
        return None
    try:
        library = ctypes.CDLL("libcudnn.so.9", os.RTLD_NOLOAD)
    except OSError:
        return None
    symbol_info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file name
    ctypes.CDLL(None).dladdr(library.cudnnGetVersion, symbol_info)
    file_name = symbol_info[0]
    return Path(os.path.abspath(os.fsdecode(file_name))) if file_name else None


def describe_missing_build() -> str | None:
    """Why pip cannot install the frontend for this Python, or None if it can."""
    if (minor := sys.version_info[1]) <= MAX_PYTHON_MINOR:
        return None
    return (
        f"NVIDIA has no build of it for Python 3.{minor}, so cuDNN needs Python "
        f"3.{MAX_PYTHON_MINOR} or earlier"
    )


def _load_sublibraries(directory: Path) -> None:
    """cuDNN opens these by name, which would find another version's on ``LD_LIBRARY_PATH``."""
    for name in ("graph", "engines_*", "heuristic"):  # the others link to the first
        for path in directory.glob(f"libcudnn_{name}.so.9"):
            with suppress(OSError):  # one needs the driver; cuDNN reports that if it is used
                ctypes.CDLL(str(path))


@contextmanager
def _prepend_library_path(directory: Path) -> Iterator[None]:
    original = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, (str(directory), original)))
    try:
        yield
    finally:
        if original is None:
            del os.environ["LD_LIBRARY_PATH"]
        else:
            os.environ["LD_LIBRARY_PATH"] = original
