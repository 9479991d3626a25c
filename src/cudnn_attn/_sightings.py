"""What the GPU has seen of packs whose lengths the host does not know.

The mean length hides one long sequence among short ones. The kernel that checks a pack posts a
summary, and later calls with the same counts, such as the other layers and the backward, choose
their backend by it. It never affects what a kernel reads, and nothing waits for it.
"""

import ctypes
from typing import Any, NamedTuple

import torch

from ._cuda import shared_words
from ._request import Request

SKEW = 6  # a pack is skewed if its average token is in a sequence this many times the mean length
_SLOTS = 61


class Sighting(NamedTuple):
    typical: int  # as Facts.typical, but 0 unless the pack is skewed
    longest: int
    tokens: int
    sequences: int


_Slot = ctypes.c_int64 * len(Sighting._fields)
_NOTHING = _Slot()
_boards: dict[torch.device, torch.Tensor] = {}  # for good: CUDA graphs hold the addresses


def open_board(device: torch.device) -> None:
    if device not in _boards:
        _boards.setdefault(device, shared_words(_SLOTS * len(Sighting._fields), device))


def address_for(request: Request) -> int:
    """Where a kernel posts its ``Sighting``, or 0 if there is no use for one."""
    unseen = request.form == "packed" and request.typical_kv is None and request.sequences > SKEW
    if not unseen or request.cache_layout or request.device not in _boards:
        return 0
    slot = hash((request.k.tokens, request.sequences)) % _SLOTS
    return _boards[request.device].data_ptr() + slot * ctypes.sizeof(_Slot)


def slot_of(request: Request) -> Any:
    """A live view of the request's ``Sighting``."""
    address = address_for(request)
    return _Slot.from_address(address) if address else _NOTHING


def latest(request: Request) -> Sighting | None:
    found = Sighting(*slot_of(request))
    alike = found.typical and found[2:] == (request.k.tokens, request.sequences)
    return found if alike and not torch.are_deterministic_algorithms_enabled() else None
