"""Which backend serves a request, and why not the others."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from ._backends import Backend, cudnn, torch, triton
from ._backends.cudnn import environment
from ._backends.cudnn.frontend import is_frontend_installed
from ._bounded_dict import BoundedDict
from ._crossover import triton_is_faster
from ._errors import FallbackWarning, UnsupportedError, list_reasons
from ._request import Request

BACKENDS: dict[str, Backend] = {cudnn.NAME: cudnn, triton.NAME: triton, torch.NAME: torch}
FAST_BACKENDS = (cudnn.NAME, triton.NAME)

_warned: BoundedDict[str, None] = BoundedDict()


@dataclass(frozen=True)
class Explanation:
    """Which backend a call would use, and why each other one cannot serve it."""

    forward: str
    backward: str | None
    reasons: dict[str, list[str]]

    def __str__(self) -> str:
        refusals = list_reasons(self.reasons)
        return f"forward:  {self.forward}\nbackward: {self.backward or 'not needed'}" + (
            f"\nrefusals:{refusals}" if refusals else ""
        )


def reasons(request: Request) -> dict[str, list[str]]:
    return {name: backend.reasons(request) for name, backend in BACKENDS.items()}


def choose(request: Request, forced: str | None) -> str:
    return _find_supported(request, (forced,) if forced else _by_speed(request), forced)


def _find_supported(request: Request, order: Sequence[str], forced: str | None) -> str:
    for name in order:
        if not BACKENDS[name].reasons(request):
            return name
    which = "forward" if request.backward is None else "backward"
    summary = f"backend={forced!r} cannot serve the {which} of this call:"
    raise UnsupportedError(summary, reasons(request))


def _by_speed(request: Request) -> tuple[str, ...]:
    if request.device.type != "cuda":
        return (torch.NAME,)
    return *(FAST_BACKENDS[::-1] if triton_is_faster(request) else FAST_BACKENDS), torch.NAME


def explanation(request: Request, backward: Request | None, forced: str | None) -> Explanation:
    forward, found = choose(request, forced), reasons(request)
    if backward is None:
        return Explanation(forward, None, found)
    for name, why in reasons(backward).items():
        found[name] += [reason for reason in why if reason not in found[name]]
    return Explanation(forward, choose(backward, forced), found)


def route_to_backend(request: Request, forced: str | None) -> Backend:
    if forced or request.device.type != "cuda":
        return BACKENDS[choose(request, forced)]
    order = _by_speed(request)
    name = _find_supported(request, order, None)
    if name == torch.NAME:
        _warn_once(
            "this attention call runs on the slow 'torch' backend:" + list_reasons(reasons(request))
        )
    # Finding a broken install takes an import, which a call that prefers Triton is spared.
    elif (order[0] == cudnn.NAME or not is_frontend_installed()) and (
        reason := environment.obstacle(request.device)
    ):
        _warn_once(f"attention runs without cuDNN, which is faster on long sequences: {reason}")
    return BACKENDS[name]


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned[message] = None
