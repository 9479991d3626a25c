"""From a spec to a cuDNN graph, and from the graph to one of cuDNN's own engines."""

from typing import Any

import cudnn
import torch

from ..._errors import UnsupportedError
from ..._request import KEY_SIDE
from .. import Spec
from .placement import GENERAL, RAGGED
from .specs import KEY_TILE, Declared, Recipe

_DTYPES = {torch.float16: cudnn.data_type.HALF, torch.bfloat16: cudnn.data_type.BFLOAT16}
_FLOAT = cudnn.data_type.FLOAT

# Hopper's engines, as composite graphs number them, do not pay for the declared bound. The Ampere
# engine, which Hopper is offered too, is over 1000 times slower at a generous one.
_HOPPER_FORWARD, _HOPPER_BACKWARD = 2, 6

_TENSORS = ("q", "k", "v", "out", "lse", "dout", "dq", "dk", "dv")
_OFFSETS = {name: f"{name}_offsets" for name in _TENSORS}
_OFFSETS |= {"dq": _OFFSETS["q"], "dout": _OFFSETS["out"]}
UIDS = {name: uid for uid, name in enumerate((*_TENSORS, "len_q", "len_kv", *_OFFSETS.values()), 1)}


def operand_names(recipe: Recipe) -> set[str]:
    """The buffers that a launch binds."""
    names = {tensor.name for tensor in recipe.tensors} | {"lse"}
    names |= {_OFFSETS[name] for name in names if _is_ragged(recipe, name)}
    return names if recipe.kind == "dense" else names | {"len_q", "len_kv"}


def _is_ragged(recipe: Recipe, name: str) -> bool:
    return recipe.kind == "packed" or (recipe.kind in RAGGED and name != "lse")


def make_graph(spec: Spec, **target: Any) -> Any:
    """``target`` is a ``handle``, or the ``sm_version`` and ``device_property`` of a GPU."""
    recipe, sizes = spec
    graph = cudnn.pygraph(
        io_data_type=_DTYPES[recipe.dtype],
        intermediate_data_type=_FLOAT,
        compute_data_type=_FLOAT,
        **target,
    )
    tensors = _Tensors(graph, spec)
    q, k, v = map(tensors.input, ("q", "k", "v"))
    options = _options(recipe, tensors)
    if recipe.backward:
        out, dout, lse = map(tensors.input, ("out", "dout", "lse"))
        if recipe.kind == "packed":
            options["max_total_seq_len_q"] = sizes.tokens_q * recipe.fold
            options["max_total_seq_len_kv"] = _declared_keys(spec)
        gradients = graph.sdpa_backward(q=q, k=k, v=v, o=out, dO=dout, stats=lse, **options)
        tensors.outputs(("dq", "dk", "dv"), gradients)
    else:
        if recipe.gpu.is_hopper:
            # Left to choose, newer frontends bar the fast engine over its unwritten rows, which
            # we fill ourselves.
            options["implementation"] = cudnn.attention_implementation.COMPOSITE
        tensors.outputs(("out", "lse"), graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options))
    return graph


def propose_engines(graph: Any, spec: Spec) -> list[int]:
    """Add the usable engines to the graph's plans, best first, and return their ids.

    Only cuDNN's own engines are asked. The frontend would rank its Python engines first, and
    they compile for seconds at each new shape.
    """
    try:
        graph.validate()
        graph.build_operation_graph()
        entries = usable_entries(graph.backend_plan_entries(), spec)
        if not entries:
            raise UnsupportedError("cuDNN has no engine for this graph")
        for entry in entries:
            graph.create_execution_plan(entry.engine_id, entry.knobs)
        graph.check_support()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedError(f"cuDNN declined the graph: {error}") from None
    return [entry.engine_id for entry in entries]


def usable_entries(entries: list[Any], spec: Spec) -> list[Any]:
    if not spec.recipe.free_bound:
        return [entry for entry in entries if entry.engine_id >= 0]
    hopper = _HOPPER_BACKWARD if spec.recipe.backward else _HOPPER_FORWARD
    return [entry for entry in entries if entry.engine_id == hopper]


def build_graph(spec: Spec, handle: Any) -> Any:
    graph = make_graph(spec, handle=handle)
    propose_engines(graph, spec)
    try:
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError as error:
        raise UnsupportedError(f"cuDNN could not build the graph: {error}") from None
    if graph.get_workspace_size() < _least_workspace(spec):
        raise UnsupportedError("this frontend sizes the backward's workspace in an unknown way")
    return graph


def _declared_keys(spec: Spec) -> int:
    """The key total only sizes two buffers of 16-bit values, which the frontend counts as 32."""
    keys = spec.sizes.tokens_kv * spec.recipe.fold
    return keys // 2 + KEY_TILE if spec.recipe.gpu.is_hopper else keys


def _least_workspace(spec: Spec) -> int:
    """What dq in float32 needs, and under GQA dk and dv for each query head."""
    (q, k, v, *_), sizes = spec.recipe.tensors, spec.sizes
    per_head = 4 * sizes.tokens_q * q.dim + 2 * sizes.tokens_kv * (k.dim + v.dim) * (
        q.heads > k.heads
    )
    return per_head * q.heads * spec.recipe.fold * spec.recipe.gpu.is_hopper


def _options(recipe: Recipe, tensors: "_Tensors") -> dict[str, Any]:
    left, right, bottom_right = recipe.band
    options: dict[str, Any] = {"attn_scale": recipe.scale}
    if left is not None:
        options["diagonal_band_left_bound"] = left + 1  # cuDNN counts the token itself
    if right is not None:
        options["diagonal_band_right_bound"] = right
    if bottom_right:
        options["diagonal_alignment"] = cudnn.diagonal_alignment.BOTTOM_RIGHT
    if recipe.kind != "dense":
        options["use_padding_mask"] = True
        options["seq_len_q"] = tensors.vector("len_q", tensors.batch, cudnn.data_type.INT32)
        options["seq_len_kv"] = tensors.vector("len_kv", tensors.batch, cudnn.data_type.INT32)
    return options


class _Tensors:
    """Declares a spec's tensors in a graph."""

    def __init__(self, graph: Any, spec: Spec) -> None:
        self._graph, (self._recipe, self._sizes) = graph, spec
        self.batch = spec.sizes.sequences * spec.recipe.fold
        self._offsets: dict[str, Any] = {}
        self._declared = {tensor.name: tensor for tensor in spec.recipe.tensors}
        heads, rows = self._declared["q"].heads, spec.sizes.seqlen_q
        inner = (1, heads) if spec.recipe.kind == "packed" else (rows, 1)
        self._declared["lse"] = Declared("lse", heads, 1, (heads * rows, *inner))

    def vector(self, name: str, size: int, dtype: Any) -> Any:
        shape, uid = [size, 1, 1, 1], UIDS[name]
        return self._graph.tensor(name=name, uid=uid, dim=shape, stride=[1] * 4, data_type=dtype)

    def input(self, name: str) -> Any:
        shape, strides, dtype = self._geometry(name)
        uid = UIDS[name]
        tensor = self._graph.tensor(name=name, uid=uid, dim=shape, stride=strides, data_type=dtype)
        self._make_ragged(name, tensor)
        return tensor

    def outputs(self, names: tuple[str, ...], tensors: Any) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            shape, strides, dtype = self._geometry(name)
            tensor.set_uid(UIDS[name]).set_output(True)
            tensor.set_dim(shape).set_stride(strides).set_data_type(dtype)
            self._make_ragged(name, tensor)

    def _geometry(self, name: str) -> tuple[list[int], list[int], Any]:
        _, heads, dim, (by_batch, by_head, by_token) = self._declared[name]
        rows = self._sizes.seqlen_kv if name in KEY_SIDE else self._sizes.seqlen_q
        if self._recipe.kind in GENERAL and name != "lse":
            by_batch = rows * by_token
        dtype = _FLOAT if name == "lse" else _DTYPES[self._recipe.dtype]
        return [self.batch, heads, rows, dim], [by_batch, by_head, by_token, 1], dtype

    def _make_ragged(self, name: str, tensor: Any) -> None:
        if _is_ragged(self._recipe, name):
            offsets = _OFFSETS[name]
            if offsets not in self._offsets:
                # int32 offsets would wrap past 2**31 elements.
                self._offsets[offsets] = self.vector(offsets, self.batch + 1, cudnn.data_type.INT64)
            tensor.set_ragged_offset(self._offsets[offsets])
