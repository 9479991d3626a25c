"""The host's side of ``length_kernels``."""

import torch
from torch import Tensor

from .. import _faults, _sightings
from .._cuda import is_capturing
from .._kernel import Launcher
from .._lengths import Sequences
from .._request import Request

LENGTH_KERNELS = f"{__package__}.length_kernels"
LENGTH_POINTERS = (
    ("of_q.address", "i8"),
    ("of_kv.address", "i8"),
    ("starts.address", "i8"),
    ("posts.fault", "i64"),
    ("posts.sighting", "i64"),
)


class Table:
    """What a kernel works out from one request's lengths.

    The kernel takes a ``Given`` for each side and for ``kv_start``, the addresses of two parts,
    ``Posts``, and then ``arguments``.
    """

    def __init__(
        self,
        request: Request,
        kernel: Launcher,
        programs: int,
        *,
        size: int,
        second_offset: int,
        arguments: tuple[int, ...],
    ) -> None:
        self.size, self._second_offset = size, second_offset
        self._device, self._kernel, self._grid = request.device, kernel, (programs, 1, 1)
        self._limits_q = request.q.tokens, request.longest_q
        self._limits_kv = request.k.tokens, request.longest_kv
        self._faults = _faults.box_of(request.device)
        self._arguments = self._faults.address, _sightings.address_for(request), *arguments
        self._key = repr((self._limits_q, self._limits_kv, arguments))  # text keeps its hash

    def write(self, address: int, sequences: Sequences, starts: Tensor | None = None) -> None:
        of_q, of_kv = sequences
        values_q = values_kv = None if of_q is None else of_q.on(self._device)
        if of_kv is not of_q:
            values_kv = None if of_kv is None else of_kv.on(self._device)
        given: tuple[int, ...] = (
            *located(values_q),
            *self._limits_q,
            *located(values_kv),
            *self._limits_kv,
        )
        given += (*located(starts), self._limits_kv[0], self._limits_kv[0])
        self._kernel(self._grid, (*given, address, address + self._second_offset, *self._arguments))

    def kept(self, sequences: Sequences) -> Tensor | None:
        """The table in memory of its own, written once for all the calls that share a Packing."""
        of_q, of_kv = sequences
        # A CUDA graph has to check the lengths, and post any error, at each replay.
        if of_q is not of_kv or of_q is None or not of_q.lasting or is_capturing(self._device):
            return None
        # A Packing with bad lengths has to post them again once they have been raised.
        key = self._key, self._faults.raised
        return of_q.remember(key, self._device, self._written, sequences)

    def at(
        self, kept: Tensor | None, spare: int, sequences: Sequences, starts: Tensor | None = None
    ) -> int:
        """The address of the table that was ``kept``, or of a new one, written at ``spare``."""
        if kept is not None:
            return kept.data_ptr()
        self.write(spare, sequences, starts)
        return spare

    def _written(self, sequences: Sequences) -> Tensor:
        table = torch.empty(self.size, dtype=torch.uint8, device=self._device)
        self.write(table.data_ptr(), sequences)
        return table


def prepare_posts(device: torch.device) -> None:
    """Allocate what the kernels post to, since the first launch may be a captured one."""
    _faults.box_of(device)
    _sightings.open_board(device)


def reach(request: Request) -> tuple[int, int]:
    """The band's left and right, with an open side as a distance that hides nothing."""
    left, right, _ = request.band
    unbounded = max(request.q.tokens, request.k.tokens)
    return unbounded if left is None else left, unbounded if right is None else right


def located(values: Tensor | None) -> tuple[int, int]:
    return (0, 0) if values is None else (values.data_ptr(), values.element_size())


def located_pages(table: Tensor | None) -> tuple[int, ...]:
    """A ``Pages`` but for its count."""
    return (
        (0, 0, 0, 0) if table is None else (table.data_ptr(), table.element_size(), *table.stride())
    )
