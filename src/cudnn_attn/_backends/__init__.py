"""What a backend is. Each subpackage is one, through its module-level functions."""

import math
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._lengths import Sequences
from .._request import Request


class Sizes(NamedTuple):
    """The sizes that a plan is built for. One that it does not depend on is 0."""

    sequences: int = 0
    seqlen_q: int = 0
    seqlen_kv: int = 0
    tokens_q: int = 0
    tokens_kv: int = 0

    def within(self, other: "Sizes") -> bool:
        return all(map(int.__le__, self, other))

    @property
    def declared_rows(self) -> int:
        """Batch x sequence length, of the queries and the keys together."""
        return self.sequences * (self.seqlen_q + self.seqlen_kv)


class Spec(NamedTuple):
    """The cache key, and all that a builder sees."""

    recipe: Any  # the backend's own named tuple: everything but the sizes
    sizes: Sizes = Sizes()


class Offer(NamedTuple):
    """The plans that could serve a request."""

    best: Spec  # the fastest
    least: Spec | None = None  # any plan with this recipe and no smaller sizes will do too
    roomy: Sizes | None = None  # its sizes once shapes keep changing; None if it cannot be built
    max_declared_rows: float = math.inf  # finite if a larger plan is slower in proportion


class Launch(Protocol):
    """A plan, bound to one request."""

    @property
    def workspace_bytes(self) -> int: ...

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        """Write every element of the pass's results, which come uninitialised.

        A forward reads ``q k v`` and writes ``out``, and ``lse`` if it is there. A backward reads
        ``q k v out lse dout``, and ``dlse`` if the request says so, and writes ``dq dk dv``, and
        ``dmask`` and ``dsinks`` if they are learned. Both read the request's terms. Its device is
        current. Without ``scratch``, the launch allocates what it needs, and the results are
        fresh tensors that nothing else views.
        """


class Plan(Protocol):
    from_disk: bool
    makers: tuple[str, ...]  # what made its machine code, with versions
    variant: Any  # what sets that code apart from other plans for the same call, sizes aside

    def bind(self, request: Request) -> Launch:
        """Do all the work of a launch that needs no tensor."""


class Backend(Protocol):
    NAME: str

    def reasons(self, request: Request) -> list[str]:
        """Why this backend cannot serve ``request``; empty if it can."""

    def offer(self, request: Request) -> Offer: ...

    def covers(self, spec: Spec, request: Request) -> bool:
        """Whether a plan can serve a request that the backend takes, however wastefully."""

    def stored(self, recipe: Any) -> list[Sizes]:
        """The sizes that the disk cache has for a recipe."""

    def build(self, spec: Spec) -> Plan:
        """Load or make the plan, or raise ``UnsupportedError``."""

    def decline(self, spec: Spec, reason: str) -> None:
        """Stop offering a plan that did not build, or was wrong."""
