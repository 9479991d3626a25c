"""The launch of the kernels in ``cache``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _faults, _kernel
from ..._lengths import Sequences
from ..._memory import Operand
from ..._request import Request, results
from ..._workspace import Regions, allocator
from ..device_lengths import located, located_pages, prepare_posts, reach
from .plan import ROW_FIELDS, Recipe, grid_of, staged_inputs
from .settings import FEW_ROWS, pack_for
from .terms import ScoringArguments
from .variants import kernel_for, merge_for, stride_multiple

# Shared out in proportion to the work. An H100 holds about half of them at once. Smaller pieces
# balance better and cost more to merge, so a few sequences get only that half, or a third if they
# have no pages to wait for.
PROGRAMS, _FEW_SEQUENCES = 768, 8
FEWEST_KEYS = 128
_MOST_ROWS, _ENOUGH_TILES = 64, 256
_REMEMBERED_LAUNCHES = 128  # for each request: one for each layer of a large model

_Launches = tuple[Callable[[], None], Callable[[], None]]


def serves(request: Request) -> bool:
    """Whether a forward takes these kernels. A dense batch's keys have no say, so may grow."""
    if request.backward is not None or request.form == "packed" or request.pages:
        return request.backward is None and request.needs_cache_kernels
    q = request.q
    pack = pack_for(q.heads // request.k.heads)
    if request.same_lengths or q.tokens * pack > _MOST_ROWS:
        return False
    few_tiles = q.batch * q.heads // pack < _ENOUGH_TILES
    # Lengths may be uneven, but only long ones need sharing out. A cache is far longer than a step.
    return few_tiles or (request.form == "padded" and request.k.tokens > 4 * q.tokens)


class CachePlan:
    """It holds a kernel for tiles of few rows and one for tall tiles, since a server mixes both."""

    def __init__(self, recipe: Recipe) -> None:
        device, dtype, self.parts, _ = recipe
        wanted = [
            merge_for(self.parts[0], dtype),
            *(kernel_for(tiles, dtype) for tiles in self.parts),
        ]
        (self.merge, *self.kernels), self.from_disk, self.makers = _kernel.load(wanted, device)
        self.variant, self.stride_multiple = self.parts, stride_multiple(self.parts[0], dtype)
        prepare_posts(device)

    def bind(self, request: Request) -> "_Launch":
        return _Launch(self, request)


class _Launch:
    def __init__(self, plan: CachePlan, request: Request) -> None:
        q, k, count, packed = request.q, request.k, request.sequences, request.form == "packed"
        self._device, self._merge, regions = request.device, plan.merge, Regions()
        pack = plan.parts[0].pack
        # Most of a pack's tiles are full once it has more queries than sequences.
        tall = request.longest_q * pack > FEW_ROWS and (not packed or q.tokens > count)
        tiles, self._kernel = plan.parts[tall], plan.kernels[tall]

        tokens, packs = tiles.rows // pack, q.heads // pack
        slots = PROGRAMS // packs
        if count <= _FEW_SEQUENCES and not tall:
            slots //= 2 if request.pages else 3
        most_tiles = q.tokens // tokens + count + 1 if packed else count * -(-q.tokens // tokens)
        # No more than there can be shares for, since an idle program costs time too.
        slots = max(min(slots, most_tiles * (request.longest_kv // FEWEST_KEYS)), 1)
        self._grid = grid_of(packs, most_tiles + slots)
        pieces = self._grid[1] * self._grid[2]
        self._merge_grid = packs, slots, 4 if tall else 1

        inputs, self._copies = staged_inputs(request, plan.stride_multiple, regions)
        outs = Operand(slots, q.heads, min(tokens, q.tokens), 0, (), True)
        outs, lses = (outs.compact(token_major=True, dim=dim) for dim in (request.v.dim, 1))
        sizes = 4 * outs.elements, 4 * lses.elements, pieces, 8 * pieces, 32 * slots
        self._offsets = list(map(regions.reserve, sizes))
        scoring = ScoringArguments(request, None, regions)
        self._scoring = scoring if request.scores.options else None
        self.workspace_bytes = regions.size
        self._needs_tensor = bool(self._copies or request.scores.mask)

        operands = *inputs.values(), *results(request), request.lse, outs, lses
        self._rows: list[float] = [n for x in operands for n in (0, *x.strides[:3])]
        self._limits = (q.tokens, request.longest_q), (k.tokens, request.longest_kv)
        self._pages = request.pages.count if request.pages else 0
        band = *reach(request), request.band.bottom_right
        self._batch = packed, count, q.heads, k.heads, *band, slots, FEWEST_KEYS
        self._plain = scoring.values
        self._of_merge = _faults.box_of(request.device).address, 0, packed, count, pieces
        self._prepared: dict[tuple[Any, ...], _Launches] = {}

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        device, (of_q, of_kv), lse = self._device, sequences, tensors.get("lse")
        if scratch is None and self._needs_tensor:
            scratch = allocator.allocate(self.workspace_bytes, device)
        if scratch is not None and self._copies:
            tensors = tensors | self._copies.make(scratch, tensors)
        memory = allocator.untyped(self.workspace_bytes, device) if scratch is None else scratch
        # Held until the launch, since either may be a new tensor.
        lengths_q = None if of_q is None else of_q.on(device)
        lengths_kv = None if of_kv is None else of_kv.on(device)
        # fmt: off
        places = (
            tensors["q"].data_ptr(), tensors["k"].data_ptr(), tensors["v"].data_ptr(),
            tensors["out"].data_ptr(), 0 if lse is None else lse.data_ptr(), memory.data_ptr(),
            located(lengths_q), located(lengths_kv), located(tensors.get("starts")),
            located_pages(tensors.get("table")),
            self._scoring and tuple(self._scoring.prepare(tensors, scratch)),
        )
        # fmt: on
        over_cache, merge = self._prepared.get(places) or self._prepare(places)
        over_cache()
        merge()

    def _prepare(self, places: tuple[Any, ...]) -> _Launches:
        """A layer's tensors tend to lie where they lay in the last step."""
        *tensors, base, of_q, of_kv, starts, table, scoring = places
        outs, lses, *ledger = (base + offset for offset in self._offsets)
        rows, (limits_q, limits_kv) = self._rows.copy(), self._limits
        rows[::ROW_FIELDS] = *tensors, outs, lses
        rows += *ledger, *of_q, *limits_q, *of_kv, *limits_kv
        rows += *starts, limits_kv[0], limits_kv[0], *table, self._pages
        if len(self._prepared) >= _REMEMBERED_LAUNCHES:
            self._prepared.clear()
        launches = self._prepared[places] = (
            self._kernel.prepared(self._grid, (*rows, *self._batch, *(scoring or self._plain))),
            self._merge.prepared(self._merge_grid, (*rows[3 * ROW_FIELDS :], *self._of_merge)),
        )
        return launches
