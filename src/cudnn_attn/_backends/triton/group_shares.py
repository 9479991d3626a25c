"""dK and dV of a few KV heads that each serve many query heads.

A tile of keys walks all the queries of its group, so such tiles are too few and too long to keep
the GPU busy. Several programs then share the group, and their results are added up.
"""

from torch import Tensor

from ..._memory import sum_heads
from ..._request import Request
from ..._workspace import Copies, Regions
from .settings import pack_for

_ENOUGH_HEADS = 8


def shares_for(request: Request) -> int:
    q, k = request.q, request.k
    packs = q.heads // k.heads // pack_for(q.heads // k.heads)
    worth_adding_up = -(-packs * q.tokens // max(k.tokens, 1))  # not with few queries a key
    return max(min(packs, worth_adding_up, _ENOUGH_HEADS // k.heads), 1)


class GroupShares:
    """Stand-ins for dk and dv, with a head for each share."""

    def __init__(self, request: Request, regions: Regions) -> None:
        self._layout, heads = request.layout, request.k.heads * shares_for(request)
        self.operands = {
            name: x._replace(heads=heads).compact(token_major=True)
            for name, x in (("dk", request.k), ("dv", request.v))
        }
        self._copies = Copies(self.operands, request, regions)

    def make(self, scratch: Tensor) -> dict[str, Tensor]:
        return self._copies.make(scratch, {}, unread=self.operands)

    def add_up(self, shares: dict[str, Tensor], results: dict[str, Tensor]) -> None:
        for name in self.operands:
            sum_heads(shares[name], results[name], self._layout)
