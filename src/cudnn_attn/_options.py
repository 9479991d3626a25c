"""Options as people write them, turned into plain values or a clear error."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymInt, Tensor

from ._dispatch import BACKENDS
from ._memory import Layout
from ._request import REMEMBERED_CALLS, Band

LAYOUTS: tuple[Layout, ...] = ("bhsd", "bshd")
_IMMUTABLE = frozenset((type(None), bool, int, float, str))
WINDOW_SIDES = frozenset((type(None), int))


class Options(NamedTuple):
    layout: Layout | None
    band: Band
    scale: float | None
    softcap: float = 0
    dropout_p: float = 0
    output_scale: float = 1
    return_lse: bool = False
    backend: str | None = None


def parse(
    window: object,
    layout: object,
    causal: object,
    align: object,
    scale: object,
    softcap: object,
    dropout_p: object,
    output_scale: object,
    return_lse: object,
    backend: object,
) -> Options:
    return Options(
        checked_layout(layout),
        band(causal, window, align),
        None if scale is None else real("scale", scale),
        checked_softcap(softcap),
        checked_dropout_p(dropout_p),
        real("output_scale", output_scale),
        flag("return_lse", return_lse),
        None if backend is None else one_of("backend", backend, tuple(BACKENDS)),
    )


def checked_layout(given: object) -> Layout | None:
    return None if given is None else one_of("layout", given, LAYOUTS)


def checked_softcap(given: object) -> float:
    value = 0 if given is None else real("softcap", given)
    if value and not 1e-20 <= value <= 1e20:  # kernels divide by it in float32
        raise ValueError(f"softcap must be 0 for none, or between 1e-20 and 1e20, got {value}")
    return value


def checked_dropout_p(given: object) -> float:
    value = 0 if given is None else real("dropout_p", given)
    if not 0 <= value <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {value}")
    return value


_parse_once = lru_cache(REMEMBERED_CALLS, typed=True)(parse)


def parse_remembering(window: Any, *others: Any) -> Options:
    """``parse``, skipped for plain values that were seen before."""
    plain = window is None or (type(window) is tuple and WINDOW_SIDES.issuperset(map(type, window)))
    if plain and _IMMUTABLE.issuperset(map(type, others)):
        return _parse_once(window, *others)
    return parse(window, *others)


def one_of[Name: str](name: str, given: object, choices: Sequence[Name]) -> Name:
    if isinstance(given, str):
        spelled = given if given in choices else given.strip().lower().replace("-", "_")
        if spelled in choices:
            return choices[choices.index(spelled)]
    error = ValueError if isinstance(given, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {given!r}")


def flag(name: str, given: Any) -> bool:
    if given is True or given is False:
        return given
    value = _plain(name, given)
    if isinstance(value, bool | SymBool):
        return True if value else False  # noqa: SIM210 - a branch makes the compiler guard on it
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {given!r}")


def real(name: str, given: Any) -> float:
    value = given if type(given) is float else _plain(name, given)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {given!r}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def promised_length(name: str, given: Any) -> int | None:
    # A promise is never needed, so one on the GPU is not worth waiting for.
    if given is None or (isinstance(given, Tensor) and not given.is_cpu):
        return None
    value = _integer(name, given)
    # A traced value may be unknown until the operator runs, which then checks it.
    if not torch.compiler.is_compiling() and value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value


def band(causal: object, window: Any, align: object) -> Band:
    left = right = None
    if window is not None:
        if getattr(window, "shape", None) == (2,):  # a tensor or an array
            window = tuple(window)
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise _window_error(window)
        left, right = map(_window_side, window)
    if flag("causal", causal):
        right = 0
    return Band(left, right, one_of("align", align, ("bottom_right", "top_left")) != "top_left")


def _window_side(given: Any) -> int | None:
    side = -1 if given is None else _integer("each side of window", given)
    if side < -1:
        raise ValueError(f"each side of window must be 0 or more, or -1 or None, got {side}")
    return None if side == -1 else side


def _window_error(window: Any) -> Exception:
    if isinstance(window, tuple | list):
        return ValueError(f"window must be a pair (left, right), got {window!r}")
    n, fewer = (window, window - 1) if type(window) is int else ("n", "n - 1")
    return ValueError(
        f"window must be a pair (left, right), got {window!r}. Libraries disagree on what one "
        f"number counts: write window=({fewer}, 0) for {n} keys with the query's own, or "
        f"window=({n}, 0) for {n} keys before it"
    )


def _integer(name: str, given: Any) -> Any:
    value = given if type(given) is int else _plain(name, given)
    if isinstance(value, bool) or not isinstance(value, int | SymInt):
        raise TypeError(f"{name} must be an integer, got {given!r}")
    return value


def _plain(name: str, given: Any) -> Any:
    """The Python value of a NumPy or PyTorch scalar."""
    if isinstance(given, Tensor) and (given.requires_grad or not given.is_cpu):
        raise TypeError(
            f"{name} must be a plain value, got a tensor that is on the GPU or requires grad"
        )
    return given.item() if getattr(given, "shape", None) in ((), (1,)) else given
