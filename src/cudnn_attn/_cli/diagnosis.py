"""What is wrong with a set-up, and the command that mends it."""

from collections.abc import Iterator
from typing import NamedTuple

from .._backends.cudnn.environment import OLDEST_CUDNN, dotted
from .._backends.cudnn.frontend import (
    FRONTEND_REQUIREMENT,
    MAX_PYTHON_MINOR,
    describe_missing_build,
)
from .._cuda import OLDEST_SM
from .environment import Environment


class Problem(NamedTuple):
    problem: str
    fix: str


def problems(found: Environment) -> list[Problem]:
    return [*_of_devices(found), *_of_packages(found), *_of_cudnn(found)]


def _of_devices(found: Environment) -> Iterator[Problem]:
    if not found.gpus and not found.driver:
        yield Problem(
            "No NVIDIA GPU was found, so only the CPU path is checked. If there is one, install "
            "its driver, or start the container with --gpus all, until this lists it.",
            "nvidia-smi",
        )
    if not found.cuda:
        # PyPI's PyTorch has CUDA on Linux alone.
        source = " --index-url https://download.pytorch.org/whl/cu130" * ("Windows" in found.system)
        yield Problem(
            f"PyTorch {found.torch} is a CPU build, or otherwise has no CUDA.",
            f"pip install --force-reinstall torch{source}",
        )
    elif found.driver and not found.gpus:
        if found.visible_devices is not None and "gpus" not in found.errors:
            yield Problem(
                f"No GPU is visible, because CUDA_VISIBLE_DEVICES is {found.visible_devices!r}.",
                "unset CUDA_VISIBLE_DEVICES",
            )
        else:
            yield Problem(
                f"PyTorch, built for CUDA {found.cuda}, finds no GPU with driver {found.driver} "
                f"({found.errors.get('gpus', 'it gives no reason')}). Upgrade the driver until "
                f"this shows CUDA {found.cuda} or later.",
                "nvidia-smi",
            )
    newer = ",".join(str(index) for index, gpu in enumerate(found.gpus) if gpu.sm >= OLDEST_SM)
    for index, gpu in enumerate(found.gpus):
        if gpu.sm < OLDEST_SM:
            yield Problem(
                f"GPU {index} ({gpu.name}, SM {gpu.sm / 10}) is older than Ampere, so it gets the "
                "slow torch backend. Only a newer GPU mends that.",
                f"export CUDA_VISIBLE_DEVICES={newer or '<the index of a newer GPU>'}",
            )


def _of_packages(found: Environment) -> Iterator[Problem]:
    if not found.frontend and (reason := describe_missing_build()):
        yield Problem(
            f"The cuDNN frontend is missing: {reason}. The other backends serve every call.",
            f"python3.{MAX_PYTHON_MINOR} -m venv .venv",
        )
    elif not found.frontend:
        yield Problem(
            f"The cuDNN frontend is missing or broken ({found.errors.get('frontend')}).",
            f'pip install --force-reinstall "{FRONTEND_REQUIREMENT}"',
        )
    if not found.triton:
        package = "triton-windows" if "Windows" in found.system else "triton"
        yield Problem(
            f"Triton is missing or broken ({found.errors.get('triton')}).",
            f'pip install --force-reinstall "{package}>=3.6"',
        )


def _of_cudnn(found: Environment) -> Iterator[Problem]:
    package = f"nvidia-cudnn-cu{(found.cuda or '13').partition('.')[0]}"
    oldest, installed = dotted(OLDEST_CUDNN), found.cudnn_packages.get(package)
    fits = installed is not None and not _is_old(installed)
    # PyTorch pins its cuDNN exactly, so only another PyTorch brings a newer one.
    reinstall = (
        f'pip install --force-reinstall --no-deps "{package}=={installed}"'
        if fits
        else "pip install --upgrade torch"
    )
    if len(found.cudnn_packages) > 1:
        yield Problem(
            f"{' and '.join(found.cudnn_packages)} are both installed, and overwrite each other.",
            f"pip uninstall -y {' '.join(found.cudnn_packages)} && {reinstall}",
        )
    elif "cudnn" in found.errors:
        yield Problem(f"cuDNN did not load ({found.errors['cudnn']}).", reinstall)
    elif found.cudnn and _is_old(found.cudnn):
        loaded = f"cuDNN {found.cudnn} is loaded, and {oldest} or later is needed."
        if fits:
            yield Problem(f"{loaded} It hides {package} {installed}.", "unset LD_LIBRARY_PATH")
        else:
            yield Problem(f"{loaded} Install a build of PyTorch that brings one.", reinstall)


def _is_old(version: str) -> bool:
    major, minor = map(int, version.split(".")[:2])
    return 10000 * major + 100 * minor < OLDEST_CUDNN
