"""A built graph, and its launch on one call's tensors."""

import atexit
import threading
from functools import partial

import torch
from torch import Tensor

from ... import _kernel
from ..._cache import plan_cache
from ..._lengths import Sequences
from ..._memory import sum_heads
from ..._request import Request
from ..._workspace import Copies, Regions, allocator, region
from .. import Launch, Spec
from . import sinks
from .builder import load_or_build, out_of_memory_or
from .environment import versions
from .graph import UIDS, operand_names
from .handle import current_handle
from .placement import place
from .split import part_of, run_in_parts
from .table import SequenceTable, TableLayout

# A CUDA graph runs a plan's machine code for as long as it likes, and never says when it is done.
_captured: set["Plan"] = set()

# Newer frontends report every graph that is still alive at exit as a leak.
atexit.register(plan_cache.clear)
atexit.register(_captured.clear)


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, recipe = spec, spec.recipe
        self.graph, self.from_disk = load_or_build(spec)
        self.workspace_bytes: int = self.graph.get_workspace_size()
        self.table = None
        if recipe.kind != "dense":
            self.table = TableLayout(spec.sizes.sequences * recipe.fold, recipe.fold, recipe.device)
        self.makers = *versions(recipe.gpu), *(self.table.makers if self.table else ())
        self.apply_sinks = None
        if recipe.sinks:
            kernel = sinks.kernel_for(recipe.dtype, recipe.backward)
            (self.apply_sinks,), _, compilers = _kernel.load([kernel], recipe.device)
            self.makers += compilers
        self.variant = recipe.kind, recipe.fold > 1, recipe.free_bound
        rows = self.table.rows if self.table else {}
        names = operand_names(recipe)
        self.tensor_uids = [(UIDS[name], name) for name in names if name not in rows]
        self.table_uids = [(UIDS[name], rows[name]) for name in names if name in rows]
        # cuDNN does not promise that two threads can launch one plan at once.
        self.lock = threading.Lock()

    def bind(self, request: Request) -> Launch:
        part = part_of(request)
        launch = _Launch(self, part)
        return launch if part is request else _LaunchInParts(launch, request, part)


class _Launch:
    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request = plan, request
        recipe = plan.spec.recipe
        self._results = ("dq", "dk", "dv") if recipe.backward else ("out", "lse")
        self._operands, staged = place(request, recipe.gpu, recipe.kind, recipe.fold)
        regions = Regions()
        regions.reserve(plan.workspace_bytes)
        self._table = plan.table and SequenceTable(plan.table, request, self._operands)
        self._table_offset = regions.reserve(plan.table.size if plan.table else 0)
        wanted = {name: self._operands[name] for name in staged if name != "lse"}
        self._copies, self._stages = Copies(wanted, request, regions), bool(staged)
        # cuDNN always writes lse, so one that nobody wants needs room too.
        self._stages_lse, lse = "lse" in staged, request.lse
        rows = plan.spec.sizes.sequences * lse.heads if recipe.kind == "decode" else lse.elements
        self._lse_offset = regions.reserve(4 * rows * (self._stages_lse or not recipe.backward))
        self.workspace_bytes = regions.size

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        plan, table, device = self._plan, self._table, self._request.device
        handle = current_handle(device)
        kept = table.kept(sequences) if table and scratch is None else None
        if scratch is None:
            scratch = allocator.allocate(self.workspace_bytes, device)
        base = scratch.data_ptr()
        addresses = {name: x.data_ptr() for name, x in tensors.items()}
        staged = self._stage(tensors, scratch) if self._stages else {}
        for name, copy in staged.items():
            addresses[name] = copy.data_ptr()
        addresses.setdefault("lse", base + self._lse_offset)
        bound = {uid: addresses[name] for uid, name in plan.tensor_uids}

        if table:
            table_address = table.at(kept, base + self._table_offset, sequences)
            for uid, offset in plan.table_uids:
                bound[uid] = table_address + offset

        try:
            with plan.lock:
                # The public execute describes each address afresh, at several microseconds apiece.
                plan.graph._lowered_graph._execute(bound, base, handle.backend_handle)
        except RuntimeError as error:
            raise out_of_memory_or(error, device) from None
        if torch._C._cuda_isCurrentStreamCapturing():
            _captured.add(plan)

        if plan.apply_sinks:
            sinks.apply(plan.apply_sinks, self._request, self._operands, addresses)
        if staged:
            self._unstage(tensors, staged)
        if table:
            table.fill_dead_rows(table_address, sequences, tensors)

    def _stage(self, tensors: dict[str, Tensor], scratch: Tensor) -> dict[str, Tensor]:
        copies = self._copies.make(scratch, tensors, self._results)
        if self._stages_lse and "lse" in tensors:
            wanted = self._operands["lse"]
            copies["lse"] = region(scratch, self._lse_offset, wanted, "bhsd", torch.float32)[..., 0]
            if self._request.backward:
                copies["lse"].copy_(tensors["lse"])
        return copies

    def _unstage(self, tensors: dict[str, Tensor], staged: dict[str, Tensor]) -> None:
        layout = self._request.layout
        for name, copy in staged.items():
            if name not in self._results:
                continue
            result = tensors[name]
            copy = copy[..., : result.shape[-1]]
            if copy.shape == result.shape:
                result.copy_(copy)
            else:  # one gradient for each query head
                sum_heads(copy, result, layout)


class _LaunchInParts:
    def __init__(self, launch: Launch, request: Request, part: Request) -> None:
        self._launch, self._request, self._part = launch, request, part
        self.workspace_bytes = launch.workspace_bytes

    def __call__(
        self, sequences: Sequences, tensors: dict[str, Tensor], scratch: Tensor | None
    ) -> None:
        launch = partial(self._launch, sequences)
        run_in_parts(self._request, self._part, tensors, lambda pieces: launch(pieces, scratch))
