"""``Plan``: a forward that is built ahead of time and runs in the caller's buffers."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from . import _faults, _ops, _pages
from ._arguments import Batch, make_request, read_lengths, reports_later
from ._bounded_dict import BoundedDict
from ._buffers import Buffer, aligned_workspace, check_no_overlap
from ._cache import plan_cache
from ._derivatives import refuse_transforms
from ._dispatch import choose
from ._lengths import Lengths, Sequences
from ._options import Options
from ._planned_terms import PlannedTerms
from ._preparation import lse_is_transposed, request_once_prepared, shaped_as_out, split_scale
from ._request import LENGTH_ARGUMENTS, Request, results
from ._selection import Route, covers, new_route
from ._terms import ARGUMENTS, Terms, ready
from ._workspace import REGION_ALIGNMENT, Copies, Regions, allocator, padded


class Plan:
    """The forward of ``sdpa`` for one set of shapes, strides and options, and any lengths.

    It holds its machine code, so it outlives ``plan_cache.clear()``. It holds the samples' lengths
    and other tensor options too, which ``run`` uses unless it gets others.
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, options: Options, terms: Terms
    ) -> None:
        request, _ = request_once_prepared(q, k, v, batch, options, terms, any_lengths=True)
        self._request, self._batch = request, batch
        self._factor, scale = split_scale(options.scale)
        self._options = options._replace(scale=scale)
        self._inputs = Buffer.like("q", q), Buffer.like("k", k), Buffer.like("v", v)
        shape, strides = results(request)[0].geometry(request.layout)
        self._out = Buffer("out", shape, strides, request.dtype, request.device)
        lse_strides = torch.empty(shape[:-1], device="meta").stride()
        self._lse = Buffer("lse", shape[:-1], lse_strides, request.lse_dtype, request.device)

        # The copies that sdpa would allocate lie in the workspace, after the backend's part.
        self._regions = regions = Regions()
        inputs = {"q": (q, request.q), "k": (k, request.k), "v": (v, request.v)}
        wanted = {
            name: request.in_memory(name, operand)
            for name, (x, operand) in inputs.items()
            if x.dtype != request.dtype or (name == "q" and self._factor != 1)
        }
        self._copies = Copies(wanted, request, regions)
        self._terms = PlannedTerms(terms, request, regions)
        self._lse_in_place = not lse_is_transposed(batch, request.layout)
        self._lse_bytes = request.lse.elements * request.lse_dtype.itemsize
        self._lse_offset = regions.reserve(0 if self._lse_in_place else self._lse_bytes)

        self._requests: dict[Hashable, Request] = BoundedDict()
        self._routes: dict[Request, tuple[Route, int]] = BoundedDict()
        self._disjoint_addresses: dict[Hashable, None] = BoundedDict()  # that were checked
        self._route: Route | None = None
        self._workspace_bytes = 0
        if request.is_empty:
            choose(request, options.backend)
            return
        # The samples' lengths still say which backend is faster.
        sampled, _ = request_once_prepared(q, k, v, batch, options, terms)
        hinted = request._replace(typical_kv=sampled.typical_kv)
        self._route = new_route(hinted, options.backend, insist=True)
        self._workspace_bytes = self._add_route(request, self._route)[1]
        new_route(sampled, options.backend, insist=True)
        if backward := _ops.expected_backward(sampled, q, k, v, terms):
            new_route(backward, options.backend, insist=True)

    @property
    def workspace_bytes(self) -> int:
        """The size of the ``workspace`` that ``run`` takes."""
        return self._workspace_bytes

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        workspace: Tensor | None = None,
        **tensor_options: Any,
    ) -> Any:
        """Run the forward, outside autograd. Given every buffer, it allocates no GPU memory.

        Args:
            q, k, v: With the samples' shapes, strides, dtypes and device.
            out: With the shape, strides and dtype of the ``out`` that ``sdpa`` returns.
            lse: Contiguous, with the shape ``out.shape[:-1]``.
            workspace: Contiguous, of any dtype, and at least ``workspace_bytes`` long.
            tensor_options: Lengths, in the arguments that the samples had them in; and any
                other tensor option of the samples, in its shape.

        Returns:
            ``out``, or ``(out, lse)`` if the plan was made with ``return_lse=True``.
        """
        refuse_transforms()
        addresses: list[int | None] = list(map(Buffer.address_of, self._inputs, (q, k, v)))
        _faults.raise_posted(q)
        request, sequences = self._request_for(q, k, v, tensor_options)
        terms = self._terms.given(tensor_options)
        if request.pages or request.left_padded:
            _pages.check_on_the_host(request, sequences, terms)
        overwritten = [x for x in (out, lse) if x is not None]
        addresses += (
            None if out is None else self._out.address_of(out),
            None if lse is None else self._lse.address_of(lse),
            workspace.data_ptr() if type(workspace) is Tensor else None,
            request.sequences,
        )
        if terms:
            addresses += map(Tensor.data_ptr, terms.values())
        if (layout_key := tuple(addresses)) not in self._disjoint_addresses:
            self._check_disjoint(request, {"q": q, "k": k, "v": v, **terms}, out, lse, workspace)
            self._disjoint_addresses[layout_key] = None
        if out is None:
            out = self._out.allocate()
        if lse is None and self._options.return_lse:
            lse = self._lse.allocate()

        tensors = {"q": q, "k": k, "v": v, "out": out, **terms}
        if out.requires_grad or terms or _ops.needs_gradient(q, k, v):
            tensors = {name: x.detach() for name, x in tensors.items()}
        if request.is_empty and request.scores.sinks:
            self._run_on_sinks_alone(request, sequences, tensors, lse)
        elif request.is_empty:
            # With no kernel to do it, checking the lengths would allocate.
            checked = sequences if workspace is None else Sequences()
            _ops.fill_empty(request, checked, tensors | ({} if lse is None else {"lse": lse}))
        else:
            self._launch(request, sequences, tensors, lse, workspace)
        # Kernels write behind PyTorch's back, and autograd may have saved the old values.
        torch.autograd.graph.increment_version(overwritten)
        return (out, lse) if self._options.return_lse else out

    def _check_disjoint(
        self, request: Request, inputs: Terms, out: Any, lse: Any, workspace: Any
    ) -> None:
        buffers = {"out": out, "lse": lse}
        outputs = {name: (x.data_ptr(), x.nbytes) for name, x in buffers.items() if x is not None}
        if type(workspace) is Tensor and not request.is_empty:
            used_bytes = (self._routes.get(request) or self._route_for_another(request))[1]
            outputs["workspace"] = workspace.data_ptr(), min(used_bytes, workspace.nbytes)
        check_no_overlap(outputs, {ARGUMENTS.get(name, name): x for name, x in inputs.items()})

    def _run_on_sinks_alone(
        self, request: Request, sequences: Sequences, tensors: dict[str, Tensor], lse: Tensor | None
    ) -> None:
        tensors = ready(tensors, tensors["out"], 0) | {"lse": request.new_lse()}
        _ops.fill_empty(request, sequences, tensors)
        if lse is not None:
            lse.copy_(shaped_as_out(tensors["lse"], tensors["out"], self._batch, self._options))

    def _launch(
        self,
        request: Request,
        sequences: Sequences,
        tensors: dict[str, Tensor],
        lse: Tensor | None,
        given: Tensor | None,
    ) -> None:
        route, size = self._routes.get(request) or self._route_for_another(request)
        device, start = request.device, padded(route.launch.workspace_bytes)
        scratch = (
            allocator.allocate(size, device)
            if given is None
            else aligned_workspace(given, size, device)
        )
        if self._copies.wanted:
            tensors |= self._copies.make(scratch[start:], tensors)
        if self._terms.offsets:
            tensors |= self._terms.ready(scratch[start:], tensors)
        if self._factor != 1:
            tensors["q"].mul_(self._factor)
        if lse is not None and self._lse_in_place:
            tensors["lse"] = lse if lse.ndim == len(request.lse_shape) else lse[0]
        elif lse is not None:
            memory = scratch[start + self._lse_offset :][: self._lse_bytes]
            tensors["lse"] = memory.view(request.lse_dtype).view(request.lse_shape)

        if request.form != "dense":
            start += self._regions.size
            of_q = of_kv = self._on_device(sequences.q, scratch, start)
            if sequences.kv is not sequences.q:
                of_kv = self._on_device(sequences.kv, scratch, start + _lengths_bytes(request))
            sequences = Sequences(of_q, of_kv)
        plan_cache._use(route.entry)
        _ops.launch(route, sequences, tensors, scratch)

        if lse is not None and not self._lse_in_place:
            lse.copy_(shaped_as_out(tensors["lse"], tensors["out"], self._batch, self._options))
        if self._options.output_scale != 1:
            tensors["out"].mul_(self._options.output_scale)

    def _on_device(self, lengths: Lengths | None, scratch: Tensor, offset: int) -> Lengths | None:
        if lengths is None or lengths.usable_on(self._request.device):
            return lengths
        return lengths.copied_to(scratch[offset:][: 8 * len(lengths.values)].view(torch.int64))

    def _route_for_another(self, request: Request) -> tuple[Route, int]:
        """Another number of sequences needs another plan, if ours does not cover it."""
        if self._route and covers(self._route.entry, request):
            return self._add_route(request, self._route.rebound(request))
        return self._add_route(request, new_route(request, self._options.backend))

    def _add_route(self, request: Request, route: Route) -> tuple[Route, int]:
        own = self._regions.size + 2 * _lengths_bytes(request)
        slack = REGION_ALIGNMENT  # lets a workspace start anywhere
        self._routes[request] = route, padded(route.launch.workspace_bytes) + own + slack
        return self._routes[request]

    def _request_for(
        self, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]
    ) -> tuple[Request, Sequences]:
        batch, request = self._batch, self._request
        name_q, name_kv = batch.names
        of_q, of_kv = batch.of_q, batch.of_kv
        for name, value in given.items():
            if name == name_q and of_q is not None and value is not None:
                of_q = value
            elif name == name_kv and of_kv is not None and value is not None:
                of_kv = value
            elif name in self._terms.arguments:
                continue
            elif value is not None or name not in (*LENGTH_ARGUMENTS, *ARGUMENTS.values()):
                sampled = [name_q] * (of_q is not None) + [name_kv] * (of_kv is not None)
                sampled += self._terms.arguments
                raise TypeError(
                    f"this plan takes {' and '.join(sampled) or 'no lengths'} at run time, got "
                    f"{name}: pass that to cudnn_attn.plan"
                )
        if batch.form == "dense":
            return request, Sequences()
        sequences = read_lengths(batch, of_q, of_kv, reports_later(q))
        key = sequences.facts, sequences.q is sequences.kv
        if (found := self._requests.get(key)) is None:
            batch = batch._replace(of_q=of_q, of_kv=of_kv)
            found, _ = make_request(
                *(q, k, v, batch, self._options, self._terms.samples),
                cast=request.dtype,
                any_lengths=True,
            )
            copies: dict[str, Any] = {name: getattr(request, name) for name in self._copies.wanted}
            found = self._requests[key] = found._replace(tf32=request.tf32, **copies)
        return found, sequences


def _lengths_bytes(request: Request) -> int:
    """Room for one side's lengths as int64."""
    return padded(8 * (request.sequences + 1) * (request.form != "dense"))
