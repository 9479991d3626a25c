"""A ``Plan``'s terms and seed, made ready with no allocation."""

from typing import Any

import torch
from torch import Tensor

from ._buffers import Buffer
from ._dropout import draw_seed
from ._lengths import sendable
from ._request import Request
from ._terms import ARGUMENTS, Terms, is_readable, parse_terms, wanted_dtype
from ._workspace import Regions


class PlannedTerms:
    def __init__(self, samples: Terms, request: Request, regions: Regions) -> None:
        self.samples, self.arguments = samples, [ARGUMENTS[name] for name in samples]
        self._device, self._dtype = request.device, request.dtype
        self._mask = Buffer.like("attn_mask", samples["mask"]) if "mask" in samples else None
        sizes = {name: 8 * x.numel() for name, x in samples.items() if name != "mask"}
        self.offsets = {name: regions.reserve(size) for name, size in sizes.items()}
        if request.scores.dropout_p:
            self.offsets["seed"] = regions.reserve(8)

    def given(self, options: dict[str, Any]) -> Terms:
        """The samples, or what ``options`` has in their place."""
        if not self.samples:
            return self.samples
        with torch.no_grad():
            terms = parse_terms(*map(options.get, ARGUMENTS.values()))
        for name, x in terms.items():
            if name == "mask" and self._mask:
                self._mask.address_of(x)
            elif x.shape != (shape := self.samples[name].shape):
                raise ValueError(
                    f"{ARGUMENTS[name]} must have the sample's shape {tuple(shape)}, got "
                    f"{tuple(x.shape)}"
                )
        return {**self.samples, **terms}

    def ready(self, scratch: Tensor, terms: Terms) -> dict[str, Tensor]:
        """The seed, and a copy of each term that the backends cannot take as it is."""
        made = {}
        for name, offset in self.offsets.items():
            if name == "seed":
                made[name] = draw_seed(self._device, out=scratch[offset:][:8].view(torch.int32))
                continue
            x, dtype = terms[name], wanted_dtype(name, terms[name].dtype, self._dtype)
            if not ((x.device, x.dtype) == (self._device, dtype) and is_readable(name, x)):
                memory = scratch[offset:][: x.numel() * dtype.itemsize].view(dtype)
                source = sendable(x, self._device, ARGUMENTS[name])
                made[name] = memory.view(x.shape).copy_(source, non_blocking=source.is_cpu)
        return made
