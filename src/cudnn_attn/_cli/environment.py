"""What is installed and what is really loaded."""

import os
import platform
import subprocess
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, metadata

import torch

from .. import _cuda
from .._backends.cudnn.environment import dotted
from .._backends.cudnn.frontend import find_pytorch_cudnn, import_frontend
from .._version import __version__
from .workers import Failure, Worker


@dataclass
class Gpu:
    name: str
    sm: int


@dataclass
class Environment:
    cudnn_attn: str
    python: str
    system: str
    torch: str
    cuda: str | None  # that PyTorch was built for
    driver: str | None = None
    gpus: list[Gpu] = field(default_factory=list)  # that PyTorch can use
    visible_devices: str | None = None
    cudnn: str | None = None
    cudnn_library: str | None = None
    cudnn_packages: dict[str, str] = field(default_factory=dict)
    frontend: str | None = None
    triton: str | None = None
    errors: dict[str, str] = field(default_factory=dict)  # by field, why it has no value


def inspect(worker: Worker) -> Environment:
    """Broken libraries can crash as they load, so the worker loads them."""
    found = Environment(
        *(__version__, platform.python_version(), platform.platform()),
        *(str(torch.__version__), torch.version.cuda, _driver()),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            devices = [torch.device("cuda", index) for index in range(count)]
            found.gpus = [Gpu(torch.cuda.get_device_name(d), _cuda.sm(d)) for d in devices]
        except RuntimeError as error:
            found.errors["gpus"] = str(error)
    if caught and not found.gpus:
        found.errors["gpus"] = str(caught[0].message)
    for name in ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"):
        with suppress(metadata.PackageNotFoundError):
            found.cudnn_packages[name] = metadata.version(name)
    for name, module in (("frontend", "cudnn"), ("triton", "triton")):
        version = worker.call(_version_of, module)
        if isinstance(version, Failure):
            found.errors[name] = version.detail
        else:
            setattr(found, name, version)
    if found.cuda:
        loaded = worker.call(_loaded_cudnn, found.frontend is not None)
        if isinstance(loaded, Failure):
            found.errors["cudnn"] = loaded.detail
        else:
            found.cudnn, found.cudnn_library = loaded
    return found


def _driver() -> str | None:
    """Asked of NVIDIA's own tool, which answers whatever PyTorch's build."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def _version_of(module: str) -> str:
    return str((import_frontend() if module == "cudnn" else import_module(module)).__version__)


def _loaded_cudnn(with_frontend: bool) -> tuple[str, str | None]:
    version = (
        import_frontend().backend_version() if with_frontend else torch.backends.cudnn.version()
    )
    library = find_pytorch_cudnn()
    return dotted(version), None if library is None else str(library)
