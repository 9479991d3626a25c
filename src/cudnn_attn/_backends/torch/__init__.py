"""The ``torch`` backend: PyTorch's operators on any device, in memory linear in the tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import UnsupportedError
from ..._lengths import Sequences
from ..._request import Band, Request
from .. import Offer, Sizes, Spec
from . import fused, tiles

NAME = "torch"


class Recipe(NamedTuple):
    """Nothing is compiled. The key follows a GPU plan's, so a CPU can rehearse ``frozen()``."""

    device: torch.device
    dtype: torch.dtype
    backward: bool
    heads_and_dims: tuple[int, ...]
    band: Band
    scale: float
    options: tuple[str, ...]


class Launch(NamedTuple):
    request: Request
    workspace_bytes: int = 0

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        if fused.serves(self.request, sequences, tensors):
            fused.run(self.request, sequences, tensors, fresh=scratch is None)
        else:
            tiles.run(self.request, sequences, tensors)


class Plan:
    from_disk = False
    makers: tuple[str, ...] = ()
    variant = None

    def bind(self, request: Request) -> Launch:
        return Launch(request)


def reasons(request: Request) -> list[str]:
    return []


def offer(request: Request) -> Offer:
    shape = request.q.heads, request.k.heads, request.q.dim, request.v.dim
    backward = request.backward is not None
    scores = request.band, request.scale, request.scores.options
    return Offer(Spec(Recipe(request.device, request.dtype, backward, shape, *scores)))


def covers(spec: Spec, request: Request) -> bool:
    recipe = spec.recipe._replace(band=request.simplified(spec.recipe.band))
    return Spec(recipe) == offer(request).best


def stored(recipe: Recipe) -> list[Sizes]:
    return []


def build(spec: Spec) -> Plan:
    return Plan()


def decline(spec: Spec, reason: str) -> None:
    raise UnsupportedError(reason)  # no backend comes after this one
