"""``Packing``: the lengths of a packed batch, and the way between it and a padded one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from ._lengths import (
    HOST,
    MOST_TOKENS,
    Lengths,
    Sequences,
    host_tensor,
    integer_tensor,
    is_traced,
    send,
)
from ._streams import acquire, publish


class Packing:
    """A snapshot of the lengths of a packed batch.

    Made once a step and passed to every layer as ``cu_seqlens``, it saves each call its set-up
    work. ``sdpa`` never reads it back from the GPU. The methods whose result has a size that
    depends on the lengths do, once, if the lengths came from there.
    """

    def __init__(self, cu_seqlens: Tensor | Sequence[int]) -> None:
        with _leave_inference_mode():
            self._lengths = Lengths("cu_seqlens", cu_seqlens, cumulative=True)
            self._lengths.snapshot()
        publish(self._lengths.values)
        self._lengths.lasting = True
        self._sequences = Sequences(self._lengths, self._lengths)
        self._mask: Tensor | None = None  # (B, S): where the tokens lie, if not left-aligned
        if (total := self._lengths.facts.extent or 0) > MOST_TOKENS:
            raise ValueError(f"a Packing holds at most {MOST_TOKENS} tokens, got {total}")

    @classmethod
    def from_lengths(
        cls, lengths: Tensor | Sequence[int], device: torch.device | str | int | None = None
    ) -> "Packing":
        """From each sequence's length. ``device`` defaults to where ``lengths`` is."""
        values = Lengths("lengths", lengths, cumulative=False).values
        packing = cls(torch.nn.functional.pad(values.cumsum(0), (1, 0)))
        if device is not None:
            # An allocation resolves "cuda" to the current GPU.
            packing._move_to(torch.empty(0, device=device).device)
        return packing

    @classmethod
    def from_mask(cls, attention_mask: Tensor) -> "Packing":
        """From a ``(B, S)`` mask that is nonzero at the tokens, wherever the padding is."""
        mask = attention_mask
        if not isinstance(mask, Tensor):
            mask = host_tensor("attention_mask", mask, "a tensor or a list of rows")
        if mask.ndim != 2:
            raise ValueError(f"attention_mask must have the shape (B, S), got {tuple(mask.shape)}")
        if (
            mask.is_cpu
            and not is_traced(mask)
            and (other := mask[(mask != 0) & (mask != 1)]).numel()
        ):
            raise ValueError(
                f"attention_mask must be 1 at tokens and 0 at padding, got {other[0].item()}"
            )
        with _leave_inference_mode():
            keep = publish(mask != 0)
        packing = cls.from_lengths(keep.sum(1))
        packing._mask = keep
        return packing

    @classmethod
    def from_position_ids(cls, ids: Tensor | Sequence[int]) -> "Packing":
        """From ``(B, S)`` or ``(S,)`` position ids.

        A sequence starts at each row, and wherever an id is not the last one plus 1.
        """
        given = integer_tensor("ids", ids)
        if given.ndim not in (1, 2):
            raise ValueError(f"ids must have the shape (B, S) or (S,), got {tuple(given.shape)}")
        # The number of sequences is a size, so the host has to know it.
        rows = torch.atleast_2d(given).to(HOST, torch.int64)
        starts = torch.ones_like(rows, dtype=torch.bool)
        starts[:, 1:] = rows.diff() != 1
        packing = cls(torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0])
        packing._move_to(given.device)
        with _leave_inference_mode():
            packing._mask = torch.ones_like(starts)
        return packing

    @property
    def cu_seqlens(self) -> Tensor:
        """A copy of the ``(B + 1,)`` running totals, as int32."""
        # Bad values on the GPU must not wrap round to good ones.
        return self._get_values().clamp(-1, MOST_TOKENS).int()

    def position_ids(self) -> Tensor:
        """Each token's position in its sequence: ``(T,)``, int64."""
        cu_seqlens, total = self._get_values(), None if self._is_traced() else self._total
        starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff(), output_size=total)
        return torch.arange(starts.shape[0], device=starts.device) - starts

    def pack(self, x: Tensor) -> Tensor:
        """``(B, S, ...)`` to ``(T, ...)``, dropping the padding."""
        if self._is_traced():
            return x[self._make_mask(x.shape[1]).to(x.device)]
        batch, width = self._padded_shape
        exact = self._mask is not None
        if x.ndim < 2 or len(x) != batch or (x.shape[1] != width if exact else x.shape[1] < width):
            needed = f"({batch}, {width}{'' if exact else ' or more'}, ...)"
            raise ValueError(f"x must have the shape {needed}, got {tuple(x.shape)}")
        return x.flatten(0, 1).index_select(0, self._slots(x.shape[1], x.device))

    def unpack(self, x: Tensor) -> Tensor:
        """``(T, ...)`` to ``(B, S, ...)``, with zeros as padding.

        ``S`` is that of the mask or the position ids, and otherwise the longest length.
        """
        if self._is_traced():
            mask = self._make_mask(None).to(x.device)
            padded = x.new_zeros(*mask.shape, *x.shape[1:])
            return padded.masked_scatter(mask[(..., *[None] * (x.ndim - 1))], x)
        if x.ndim < 1 or len(x) < self._total:
            raise ValueError(f"x must have the shape ({self._total}, ...), got {tuple(x.shape)}")
        batch, width = self._padded_shape
        padded = x.new_zeros(batch * width, *x.shape[1:])
        padded.index_copy_(0, self._slots(width, x.device), x[: self._total])
        return padded.unflatten(0, (batch, width))

    def __repr__(self) -> str:
        return f"Packing({self._lengths.sequences} sequences on {self._lengths.values.device})"

    def __getstate__(self) -> dict[str, Tensor | None]:
        """The lengths and the mask. What was derived from them holds one device's addresses."""
        mask = None if self._mask is None else acquire(self._mask).clone()
        values = acquire(self._lengths.values).clone()
        return {"cu_seqlens": values, "host_cu_seqlens": self._lengths.host, "mask": mask}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values, host_values, mask = state["cu_seqlens"], state["host_cu_seqlens"], state["mask"]
        Packing.__init__(self, values if host_values is None else host_values)
        self._move_to(values.device)
        self._mask = None if mask is None else publish(mask)

    def _move_to(self, device: torch.device) -> None:
        with _leave_inference_mode():
            self._lengths.place(device)

    def _get_values(self) -> Tensor:
        return acquire(self._lengths.values).long()

    def _is_traced(self) -> bool:
        """Whether sizes that depend on the lengths have to stay symbolic."""
        return torch.compiler.is_compiling() or is_traced(self._lengths.values)

    def _make_mask(self, width: int | None) -> Tensor:
        """``(B, width)``, True at the tokens. The width defaults to the longest length."""
        if self._mask is not None:
            return acquire(self._mask)
        lengths = (self._get_values() if self._is_traced() else self._host.on(HOST)).diff()
        longest = cast(int, torch.nn.functional.pad(lengths, (1, 0)).max().item())
        width = longest if width is None else width
        torch._check(longest <= width)  # a traced call has not compared them yet
        return torch.arange(width, device=lengths.device) < lengths[:, None]

    @cached_property
    def _host(self) -> Lengths:
        if self._lengths.host is not None:
            return self._lengths
        return Lengths("cu_seqlens", self._get_values().cpu(), cumulative=True)

    @property
    def _total(self) -> int:
        return self._host.facts.extent or 0

    @property
    def _padded_shape(self) -> tuple[int, ...]:
        if self._mask is not None:
            return self._mask.shape
        return self._lengths.sequences, self._host.facts.longest or 0

    def _slots(self, width: int, device: torch.device) -> Tensor:
        """Where each token lies among the flattened rows of a padded tensor."""

        def find() -> Tensor:
            with _leave_inference_mode():
                return send(self._make_mask(width).flatten().nonzero()[:, 0], device)

        return self._lengths.remember(("slots", width), device, find)


def _leave_inference_mode() -> AbstractContextManager[object]:
    """Autograd cannot save a tensor that was made in inference mode."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


torch.serialization.add_safe_globals([Packing])
