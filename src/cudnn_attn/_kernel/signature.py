"""A variant of a kernel, and its arguments as one flat list."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch

from .._tensor_maps import View

STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}
TYPES = {torch.bool: "u8", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


class Launcher(Protocol):
    def __call__(
        self, grid: tuple[int, int, int], arguments: Sequence[Any], views: Sequence[View] = ()
    ) -> None:
        """``arguments`` leave out constants and tensor maps, which each have one of ``views``."""

    def prepared(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> Callable[[], None]:
        """A launch that costs less each time that it is made. It takes no tensor maps."""


class Kernel(NamedTuple):
    """One variant of a kernel.

    Scalar arguments take their types from their annotations. One that is annotated with a named
    tuple is passed flat, and its fields are named as ``argument.field``. A field called
    ``map`` is a tensor map of its ``address``, or None.
    """

    module: str
    name: str
    pointers: tuple[tuple[str, str], ...]  # element types; by default all but "i8" are aligned
    constants: tuple[tuple[str, Any], ...] = ()
    multiples: tuple[tuple[str, int], ...] = ()  # what fields, or whole arguments, divide by
    warps: int = 4
    registers: int | None = None  # the most for a thread
    maps: tuple[tuple[str, tuple[int, ...]], ...] = ()  # arguments with a map, and its block
    follows_closely: bool = False  # it may start before the last kernel ends, and waits for it


class Parameter(NamedTuple):
    path: tuple[int, ...]  # the argument's index, and then the field's
    kind: str  # as Triton spells it
    multiple: int = 1
    block: tuple[int, ...] = ()  # of a tensor map


def function_and_parameters(kernel: Kernel) -> tuple[Any, list[Parameter]]:
    import triton.language as tl

    function, found = getattr(import_module(kernel.module), kernel.name), []
    scalars = {tl.int32: "i32", tl.int64: "i64", tl.float32: "fp32"}
    pointers, multiples, blocks = dict(kernel.pointers), dict(kernel.multiples), dict(kernel.maps)
    for index, (argument, annotation) in enumerate(_annotations(function).items()):
        leaves: dict[str, tuple[tuple[int, ...], Any]] = {argument: ((index,), annotation)}
        if hasattr(annotation, "_fields"):
            fields = enumerate(annotation.__annotations__.items())
            leaves = {f"{argument}.{name}": ((index, i), of) for i, (name, of) in fields}
        for name, (path, of) in leaves.items():
            if name == f"{argument}.map" and argument in blocks:
                kind = f"tensordesc<{pointers[f'{argument}.address']}{list(blocks[argument])}>"
                found.append(Parameter(path, kind, block=blocks[argument]))
            elif name == f"{argument}.map":
                found.append(Parameter(path, "constexpr"))
            elif name in pointers:
                multiple = multiples.get(name) or (1 if pointers[name] == "i8" else 16)
                found.append(Parameter(path, f"*{pointers[name]}", multiple))
            else:
                multiple = multiples.get(name) or multiples.get(argument, 1)
                found.append(Parameter(path, scalars[of], multiple))
    return function, found


def _annotations(function: Any) -> dict[str, Any]:
    """Of the arguments that are passed. Constants come after them."""
    import triton.language as tl

    parameters = inspect.signature(function.fn).parameters.values()
    return {
        each.name: each.annotation for each in parameters if each.annotation is not tl.constexpr
    }


def nested(function: Any, flat: list[Any]) -> dict[str, Any]:
    values = iter(flat)
    return {
        name: of(*islice(values, len(of._fields))) if hasattr(of, "_fields") else next(values)
        for name, of in _annotations(function).items()
    }
