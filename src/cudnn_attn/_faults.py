"""Bad lengths that only the GPU can see. It posts them to host memory, where calls look."""

import ctypes
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ._cuda import is_capturing, made_current, shared_words
from ._errors import PlanMissError
from ._lengths import Lengths, Sequences, bad_start, negative_length, past_the_end
from ._request import LENGTH_NAMES, Request
from ._threads import release_after_fork, run_on_threads

BAD_START, BAD_PAGE, TOO_FEW_KEYS = 3, 4, 5
NEW_TOKENS = 6  # the lengths of append_kv are this and the next
RANKS_DIFFER = 8


class Fault(NamedTuple):
    """The first bad sequence of a call."""

    side: int  # 1 for the queries' lengths, 2 for the keys', or one of the above; 0 means no fault
    packed: int
    sequence: int
    start: int
    end: int
    tokens: int
    longest: int

    def __str__(self) -> str:
        side, packed, sequence, start, end, tokens, longest = self
        if side == RANKS_DIFFER:
            return (
                "every rank must pass the lengths of the whole batch, but those of rank "
                f"{sequence} differ from those of rank 0"
            )
        if side == BAD_START:
            return f"kv_start must be from 0 to k's {tokens} tokens, got {end} at index {sequence}"
        if side == BAD_PAGE:
            return (
                f"block_table must name one of the cache's {tokens} pages wherever a sequence has "
                f"keys, got {end} at [{sequence}, {start}]"
            )
        if side == TOO_FEW_KEYS:
            return (
                f"seqlens_kv must count the new tokens too, or be 0 for an idle slot, got {end} "
                f"with {start} new tokens at index {sequence}"
            )
        name = LENGTH_NAMES["packed" if packed else "padded"][side in (2, NEW_TOKENS + 1)]
        if sequence == 0 and start != 0:
            return bad_start(name, start)
        if end < start:
            return negative_length(name, bool(packed), sequence, start, end)
        if end > tokens:
            tensor = {1: "q", NEW_TOKENS + 1: "k_cache"}.get(side, "k")
            return f"{past_the_end(name, end, tensor, tokens)} at index {sequence + packed}"
        promise = ("max_seqlen", "max_seqlen_kv")[side - 1]
        return f"{promise} is {longest}, but sequence {sequence} of {name} has {end - start} tokens"


_SIZE = len(Fault._fields)


class Box:
    """One device's faults: the first is posted by our kernels, the second by PyTorch's."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.raised = device, 0
        self._memory = shared_words(2 * _SIZE, device)
        self.address = self._memory.data_ptr()
        self.words = (ctypes.c_int64 * (2 * _SIZE)).from_address(self.address)
        self._sticky: Tensor | None = None

    def post(self, fault: Tensor, is_bad: Tensor) -> None:
        """PyTorch cannot copy on a condition, so the last fault also stays on the device."""
        if self._sticky is None:
            _refuse_capture(self.device)
            # On the caller's thread it could land in a CUDA graph's private memory.
            (self._sticky,) = run_on_threads([self._new_sticky])
        torch.where(is_bad, fault, self._sticky, out=self._sticky)
        self._memory[_SIZE:].copy_(self._sticky, non_blocking=True)

    def raise_any(self) -> None:
        """Waits first, so that all the layers that got the same lengths make one error."""
        self._wait()
        with _lock:
            faults = [Fault(*self.words[start : start + _SIZE]) for start in (0, _SIZE)]
            fault = next((fault for fault in faults if fault.side), None)
            if fault is None:
                return
            if self._sticky is not None:
                self._sticky.zero_()
                self._wait()
            self.words[0] = self.words[_SIZE] = 0
            self.raised += 1
        raise ValueError(
            f"an earlier call on {self.device} had bad lengths or pages, so its results are NaN, "
            f"or if it was append_kv, it wrote nothing: {fault}"
        )

    def _new_sticky(self) -> Tensor:
        sticky = torch.zeros(_SIZE, dtype=torch.int64, device=self.device)
        self._wait()
        return sticky

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


_boxes: dict[int, Box] = {}  # by Tensor.get_device(), and for good: CUDA graphs hold the address
_lock = release_after_fork(threading.Lock())


def box_of(device: torch.device) -> Box:
    index = device.index if device.type == "cuda" else -1
    if index not in _boxes:
        _refuse_capture(device)
        _boxes.setdefault(index, Box(device))
    return _boxes[index]


def check_errors() -> None:
    """Wait for the GPU, and raise ``ValueError`` if a call since the last error had bad lengths.

    Lengths on the GPU are checked there, so the call that has them cannot raise. Its results are
    NaN, and the error comes from here or from a later eager call on that GPU.
    """
    for box in list(_boxes.values()):
        if is_capturing(box.device):
            raise RuntimeError("check_errors waits for the GPU: call it after the graph's replay")
        box.raise_any()


def raise_posted(q: Tensor) -> None:
    """Raise what the device of ``q`` has posted so far."""
    box = _boxes.get(q.get_device())
    if box and (box.words[0] or box.words[_SIZE]) and not is_capturing(box.device):
        box.raise_any()


def spoil_if_bad(request: Request, sequences: Sequences, results: list[Tensor]) -> None:
    """With PyTorch's operators, check what the host could not, and post any fault."""
    sides = (
        (2, sequences.kv, request.k.tokens, request.longest_kv),
        (1, sequences.q, request.q.tokens, request.longest_q),  # last, to win if they are shared
    )
    for side, lengths, tokens, longest in sides[sides[0][1:] == sides[1][1:] :]:
        if lengths is not None and lengths.host is None and len(lengths.values):
            with made_current(request.device):
                fault, is_bad = _first_fault(lengths, request.device, side, tokens, longest)
                spoil(results, fault, is_bad, request.device)


def spoil(results: list[Tensor], fault: Tensor, is_bad: Tensor, device: torch.device) -> None:
    """If ``is_bad``, which stays on the device, post the fault and fill the results with NaN."""
    box_of(device).post(fault, is_bad)
    for x in results:
        x.masked_fill_(is_bad[0], torch.nan)


def _first_fault(
    lengths: Lengths, device: torch.device, side: int, tokens: int, longest: int
) -> tuple[Tensor, Tensor]:
    values = lengths.on(device).long()
    starts, ends = torch.zeros_like(values), values
    if lengths.cumulative:  # with one more sequence, which is empty
        starts, ends = values, torch.cat([values[1:], values[-1:]])
    bad = (ends < starts) | (ends > tokens) | (ends - starts > longest)
    bad[:1] |= starts[:1] != 0
    first = bad.int().argmax(0, keepdim=True)
    fault = fault_tensor(
        side, lengths.cumulative, first, starts[first], ends[first], tokens, longest
    )
    return fault, bad[first]


def fault_tensor(side: int, packed: int, sequence: Tensor, *others: Tensor | int) -> Tensor:
    """A ``Fault`` on the device of ``sequence``, made without waiting for it."""
    fields = side, packed, sequence, *others
    return torch.cat([x if isinstance(x, Tensor) else sequence.new_full((1,), x) for x in fields])


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise PlanMissError(
            "the checking of lengths cannot be set up during CUDA graph capture: run the call once "
            "before capturing"
        )
