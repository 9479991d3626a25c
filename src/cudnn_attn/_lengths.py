"""Sequence lengths, on the host or on a device, and their checking on the host."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ._bounded_dict import BoundedDict
from ._cuda import is_capturing
from ._memory import with_address
from ._streams import acquire, publish

HOST = torch.device("cpu")
# Kernels count tokens, and three times the sequences, in 32 bits.
MOST_TOKENS, MOST_SEQUENCES = 2**31 - 1, 2**29

READABLE = (torch.int32, torch.int64)


def is_traced(x: Tensor) -> bool:
    """Whether ``x`` only stands for values that a later run will have."""
    return torch.compiler.is_dynamo_compiling() or (type(x) is not Tensor and is_fake(x))


def host_tensor(name: str, given: Any, needed: str, dtype: torch.dtype | None = None) -> Tensor:
    """From a list or an array."""
    try:
        try:
            return torch.tensor(_to_lists(given, depth=0), dtype=dtype, device=HOST)
        except TypeError:  # converting each element is slow, and seldom needed
            return torch.tensor(_to_lists(given, depth=2), dtype=dtype, device=HOST)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name} must be {needed}, got a {type(given).__name__} that is neither ({error})"
        ) from None


def _to_lists(given: Any, depth: int) -> Any:
    """Replace arrays and NumPy scalars, of which PyTorch refuses some, ``depth`` levels down."""
    if depth and isinstance(given, list | tuple):
        return [_to_lists(item, depth - 1) for item in given]
    return given.tolist() if hasattr(given, "tolist") else given


def integer_tensor(name: str, given: object) -> Tensor:
    """``given`` as a tensor of integers. A tensor stays where it is."""
    if isinstance(given, Tensor):
        as_it_is = is_traced(given) or (type(given) is Tensor and not given.is_neg())
        values = given if as_it_is else with_address(name, given)
    else:
        values = host_tensor(name, given, "an integer tensor or a list of integers")
        if values.numel() == 0:
            values = values.long()
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    return values


class Facts(NamedTuple):
    """What the host knows of one side's lengths. Of those on a device, it knows only the count."""

    sequences: int | None = None
    longest: int | None = None
    extent: int | None = None  # the rows that a tensor needs to hold them
    typical: int | None = None  # the length of the sequence that the average token is in


_NO_FACTS = Facts()


class Lengths:
    """The lengths of the queries or of the keys: cumulative if packed, else one a sequence.

    On the host they are copied and checked at once. On a device they are never read back.
    """

    borrowed = True  # the caller can still write to values
    lasting = False  # a Packing holds them, so other calls will too
    host: Tensor | None = None
    _seen: Facts | None = None
    _derived: dict[Hashable, Any] | None = None

    def __init__(self, name: str, given: object, *, cumulative: bool) -> None:
        usual = type(given) is Tensor and given.dtype in READABLE
        values: Tensor = given if usual else integer_tensor(name, given)  # type: ignore[assignment]
        shape = values.shape
        if len(shape) != 1 or shape[0] < int(cumulative):
            needed = "(B + 1,), starting at 0" if cumulative else "(B,)"
            raise ValueError(f"{name} must have the shape {needed}, got {tuple(values.shape)}")
        self.cumulative, self.values = cumulative, values
        self.sequences = shape[0] - int(cumulative)
        # Traced values do not exist yet. The operator checks them when it runs.
        if values.is_cpu and not is_traced(values):
            self.values = self.host = values.to(torch.int64, copy=True)
            self.borrowed = False
            self._seen = _check(name, self.host, cumulative)

    @property
    def facts(self) -> Facts:
        return self._seen or Facts(self.sequences)

    def snapshot(self) -> None:
        """Stop following the caller's tensor, which may be rewritten in place."""
        if self.borrowed:
            self.values, self.borrowed = self.values.clone(), False

    def place(self, device: torch.device) -> None:
        """Keep the values on ``device`` from now on."""
        self.values = publish(send(acquire(self.values), device))

    def on(self, device: torch.device) -> Tensor:
        """The values on ``device``, as contiguous int32 or int64."""
        values = acquire(self.values)
        if self.usable_on(device):
            return values
        if device == HOST and self.host is not None:
            return self.host
        if values.device != device:
            values = self.remember("values", device, lambda: send(self.values, device))
        return (values if values.dtype == torch.int32 else values.long()).resolve_neg().contiguous()

    def usable_on(self, device: torch.device) -> bool:
        values = self.values
        readable = values.dtype in READABLE and values.is_contiguous() and not values.is_neg()
        return readable and values.device == device

    def copied_to(self, buffer: Tensor) -> "Lengths":
        """The same lengths, held in an int64 ``buffer``."""
        moved = copy.copy(self)
        source = sendable(acquire(self.values), buffer.device)
        moved.values, moved._derived = buffer.copy_(source, non_blocking=source.is_cpu), None
        return moved

    def remember[T](
        self, key: Hashable, device: torch.device, make: Callable[..., T], *of: Any
    ) -> T:
        """``make(*of)``, once for each key. This is the work that a Packing saves.

        On a GPU, the result must be a tensor.
        """
        if self._derived is None:
            self._derived = BoundedDict()
        on_gpu, value = device.type == "cuda", self._derived.get((key, device))
        if value is not None:
            return acquire(value) if on_gpu else value  # type: ignore[return-value]
        value = make(*of)
        # Captured work has not run, so its result is nothing to keep.
        if not is_capturing(device):
            self._derived[key, device] = publish(value) if on_gpu else value  # type: ignore[arg-type]
        return value


class Sequences(NamedTuple):
    """The lengths of a call. None means that every row is live."""

    q: Lengths | None = None
    kv: Lengths | None = None

    @property
    def facts(self) -> tuple[Facts, Facts]:
        q, kv = self
        return _NO_FACTS if q is None else q.facts, _NO_FACTS if kv is None else kv.facts


def send(values: Tensor, device: torch.device, name: str = "lengths") -> Tensor:
    """``values`` on ``device``, without waiting for the GPU. The caller may then rewrite them."""
    if values.is_cpu and values.requires_grad and torch.compiler.is_compiling():
        return values.to(device)  # the snapshot operator has no derivative
    return sendable(values, device, name).to(device, non_blocking=values.is_cpu)


def sendable(values: Tensor, device: torch.device, name: str = "lengths") -> Tensor:
    """The source for an asynchronous copy. A pinned tensor is read only when that copy runs."""
    if not (values.is_cpu and device.type == "cuda"):
        return values
    if torch.compiler.is_compiling():
        return torch.ops.cudnn_attn.snapshot(values)
    if is_capturing(device):
        packing = ", or a Packing made on the GPU before the capture" * (name == "lengths")
        raise RuntimeError(
            f"{name} on the host cannot be captured in a CUDA graph: pass a GPU tensor{packing}"
        )
    return torch.empty_like(values, pin_memory=True).copy_(values)


# The host and the GPU find the same faults, and tell of them in these words.
def bad_start(name: str, start: int) -> str:
    return (
        f"{name} must start at 0, got {start}: it holds the B + 1 running totals of the lengths "
        "(Packing.from_lengths takes the lengths themselves)"
    )


def negative_length(name: str, cumulative: bool, index: int, start: int, end: int) -> str:
    if cumulative:
        return f"{name} must never decrease, got {start} then {end} at index {index}"
    return f"{name} must not be negative, got {end} at index {index}"


def past_the_end(name: str, end: int, tensor: str, tokens: int) -> str:
    return f"{name} must stay within the {tokens} tokens of {tensor}, got {end}"


def _check(name: str, values: Tensor, cumulative: bool) -> Facts:
    if cumulative and values[0] != 0:
        raise ValueError(bad_start(name, int(values[0])))
    # Without the clamp, a difference could wrap round to a good length.
    lengths = values.clamp(min=-1).diff() if cumulative else values
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    if shortest < 0:
        i = int(lengths.argmin())
        start, end = values[i : i + 2].tolist() if cumulative else (0, shortest)
        raise ValueError(negative_length(name, cumulative, i, start, end))
    total, as_floats = int(lengths.sum()), lengths.double()
    typical = round(float(as_floats @ as_floats) / max(total, 1))
    return Facts(len(lengths), longest, total if cumulative else longest, typical)
