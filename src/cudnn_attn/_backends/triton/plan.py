"""Loaded kernels, and their launch on one call's tensors."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _kernel
from ..._lengths import Sequences
from ..._memory import Operand
from ..._request import KEY_SIDE, Request, results
from ..._workspace import Copies, Regions, allocator
from ..device_lengths import prepare_posts, reach
from .group_shares import GroupShares, shares_for
from .intervals import FIND_INTERVALS, IntervalTables
from .maps import view_of
from .settings import MOST_PACKED, MOST_TILE_TOKENS, Tiles
from .terms import MaskGradient, ScoringArguments
from .variants import BACKWARD, FORWARD, kernel_for, open_blocks_for, stride_multiple

_GRID_ROWS = 65535
ROW_FIELDS, _SIDE_FIELDS = 4, 7


class Recipe(NamedTuple):
    """Lengths, strides, masks and the scale are arguments, so none of them causes a compile."""

    device: torch.device
    dtype: torch.dtype
    parts: tuple[Tiles, ...]
    # A backward compiles its forward too. Shorter sequences may want it in the middle of a run.
    later: tuple[Tiles, ...]


def is_in_reach(x: Operand, heads: int = MOST_PACKED) -> bool:
    """Whether the offsets within a tile of so many heads fit in 32 bits."""
    return MOST_TILE_TOKENS * x.strides[2] + heads * x.strides[1] + x.dim < 2**31


def staged_inputs(
    request: Request, multiple: int, regions: Regions
) -> tuple[dict[str, Operand], Copies | None]:
    """The inputs as the kernels see them, and the copies that some of them need for that."""
    inputs = {"q": request.q, "k": request.k, "v": request.v}
    if request.backward:
        inputs |= {"out": request.backward.out, "dout": request.backward.dout}
    wanted = {
        name: request.in_memory(name, x).compact(token_major=True)
        for name, x in inputs.items()
        if not (x.is_spaced_by(multiple) and is_in_reach(x, 1 if name in KEY_SIDE else MOST_PACKED))
    }
    return inputs | wanted, Copies(wanted, request, regions) if wanted else None


class Plan:
    def __init__(self, recipe: Recipe) -> None:
        device, dtype, self.parts, later = recipe
        first = self.parts[0]
        kernels = {"find_intervals": FIND_INTERVALS}
        if first.mask:
            kernels["open_blocks"] = open_blocks_for(first)
        for tiles in self.parts:
            kernels[tiles.part] = kernel_for(tiles, dtype)
        spare = [kernel_for(tiles, dtype) for tiles in later]
        loaded = _kernel.load(list(kernels.values()), device, later=spare)
        launchers, self.from_disk, self.makers = loaded
        self.kernels = dict(zip(kernels, launchers, strict=True))
        self.variant, self.stride_multiple = self.parts, stride_multiple(first, dtype)
        prepare_posts(device)

    def bind(self, request: Request) -> "_Launch":
        return _Launch(self, request)


class _Launch:
    def __init__(self, plan: Plan, request: Request) -> None:
        self._request = request
        q, k, lse, backward = request.q, request.k, request.lse, request.backward
        regions = Regions()
        inputs, self._copies = staged_inputs(request, plan.stride_multiple, regions)
        note_bytes = 16 if plan.parts[0].natural or plan.parts[0].alibi else 8
        self._notes_offset = regions.reserve(note_bytes * lse.elements if backward else 0)
        outputs, kernels = [*results(request), lse], plan.kernels
        self._shares = None
        if backward and shares_for(request) > 1:
            self._shares = GroupShares(request, regions)
            outputs[1:3] = self._shares.operands.values()
        parts = [tiles for tiles in plan.parts if tiles.part != "dmask"]
        grids = [_grid(tiles, request) for tiles in parts]
        self._dmask = None
        if "dmask" in kernels:
            self._dmask = MaskGradient(kernels["dmask"], plan.parts[-1], request, regions)
        scoring = ScoringArguments(request, kernels.get("open_blocks"), regions)
        self._scoring = scoring if request.scores.options else None
        self._tables = (
            None if request.form == "dense" else IntervalTables(kernels["find_intervals"], request)
        )
        self._tables_offset = regions.reserve(self._tables.size if self._tables else 0)
        self.workspace_bytes = regions.size

        # The kernels' arguments, with 0 for each address.
        operands = [*inputs.values(), *outputs]
        if backward:
            operands += lse, lse, lse.compact(token_major=False)
        self._arguments: list[float] = [n for x in operands for n in (0, *x.strides[:3])]
        self._sides = len(self._arguments)
        self._addresses = slice(0, self._sides, ROW_FIELDS)
        left, right = reach(request)
        shift = (k.tokens - q.tokens) * request.band.bottom_right
        self._arguments += 0, q.batch, q.heads, q.tokens, shift, left, right
        self._arguments += 0, k.batch, k.heads, k.tokens, -shift, right, left, *scoring.values
        self._names = BACKWARD if backward else FORWARD
        self._pick = itemgetter(*self._names)
        views = [
            [
                view_of(name, operands[i], ROW_FIELDS * i)
                for i, name in enumerate(self._names)
                if name in tiles.mapped
            ]
            for tiles in parts
        ]
        launchers = [kernels[tiles.part] for tiles in parts]
        self._kernels = list(zip(launchers, grids, views, strict=True))

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        request, tables, arguments = self._request, self._tables, self._arguments.copy()
        kept = tables.kept(sequences) if tables and scratch is None else None
        base, sides, given = 0, self._sides, tensors
        if size := self.workspace_bytes if kept is None else self._tables_offset:
            scratch = allocator.allocate(size, request.device) if scratch is None else scratch
            base = scratch.data_ptr()
            if self._copies:
                tensors = tensors | self._copies.make(scratch, tensors)
            if self._shares:
                tensors = tensors | self._shares.make(scratch)
        if tables:
            spare, starts = base + self._tables_offset, tensors.get("starts")
            address = arguments[sides] = tables.at(kept, spare, sequences, starts)
            arguments[sides + _SIDE_FIELDS] = address + tables.keys_offset
        if self._scoring:
            arguments[sides + 2 * _SIDE_FIELDS :] = self._scoring.prepare(tensors, scratch)

        addresses = [*map(Tensor.data_ptr, self._pick(tensors))]
        addresses.append(tensors["lse"].data_ptr() if "lse" in tensors else 0)
        if request.backward:
            addresses += [tensors[x].data_ptr() if x in tensors else 0 for x in ("dlse", "dsinks")]
            addresses.append(base + self._notes_offset)
        arguments[self._addresses] = addresses
        for kernel, grid, views in self._kernels:
            kernel(grid, arguments, views)
        if self._shares:
            self._shares.add_up(tensors, given)
        if self._dmask and scratch is not None:
            dout = ROW_FIELDS * BACKWARD.index("dout")
            inputs = arguments[: 3 * ROW_FIELDS] + arguments[dout : dout + ROW_FIELDS]
            self._dmask(inputs + arguments[sides - ROW_FIELDS :], tensors["dmask"], scratch)


def _grid(tiles: Tiles, request: Request) -> tuple[int, int, int]:
    x, pack = (request.k, 1) if tiles.by_keys else (request.q, tiles.pack)
    heads = x.heads * shares_for(request) if tiles.by_keys else x.heads // pack
    return grid_of(heads, x.batch * -(-x.tokens // (tiles.rows // pack)))


def grid_of(heads: int, blocks: int) -> tuple[int, int, int]:
    layers = -(-blocks // _GRID_ROWS)
    return heads, -(-blocks // layers), layers
