"""Attention as PyTorch operators, for the compiler, export, fake tensors and dispatch modes.

Eager calls skip them, since an operator costs more than all the rest of a small call. Requests and
plans are found inside the operators, so a new shape or new lengths never cause a new trace.
Exported programs store the schemas: a new argument goes last, and has a default.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _flops, _ops, _shortcut, _terms
from ._agreement import check_kinds, check_shapes
from ._arguments import Batch, check_takes_packing, make_request
from ._derivatives import refuse_twice
from ._lengths import integer_tensor
from ._library import define
from ._memory import Layout, Operand, to_bhsd
from ._options import Options
from ._packing import Packing
from ._request import Band, Form, result_like, wide
from ._selection import find_route, keep_route

_PLAIN = (Tensor, torch.nn.Parameter)

_TERMS = ("mask", "slopes", "sinks", "starts", "table", "seed")


class _Call(NamedTuple):
    """The arguments that both operators end with. Its tensors come first."""

    mask: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    starts: Tensor | None
    table: Tensor | None
    seed: Tensor | None
    lengths_q: Tensor | None
    lengths_kv: Tensor | None
    form: Form
    cached: bool
    max_seqlen: int | None
    max_seqlen_kv: int | None
    layout: Layout | None
    left: int | None
    right: int | None
    bottom_right: bool
    scale: float | None
    softcap: float
    dropout_p: float
    backend: str | None

    @property
    def terms(self) -> dict[str, Tensor]:
        return {name: x for name in _TERMS if (x := getattr(self, name)) is not None}


_TENSORS = _Call._fields.index("form")
_CALL = (
    "Tensor? mask, Tensor? slopes, Tensor? sinks, Tensor? starts, Tensor? table, Tensor? seed, "
    "Tensor? lengths_q, Tensor? lengths_kv, str form, bool cached, SymInt? max_seqlen, "
    "SymInt? max_seqlen_kv, str? layout, SymInt? left, SymInt? right, bool bottom_right, "
    "float? scale, float softcap, float dropout_p, str? backend"
)


def needs_operator(q: Tensor, k: Tensor, v: Tensor, mask: Any, slopes: Any, sinks: Any) -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        or type(q) not in _PLAIN
        or type(k) not in _PLAIN
        or type(v) not in _PLAIN
        or q.is_meta
        or q.is_neg()  # the dispatcher applies a lazy negation, which a kernel would not see
        or k.is_neg()
        or v.is_neg()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or (not mask is slopes is sinks is None and any(map(_is_unusual, (mask, slopes, sinks))))
    )


def _is_unusual(x: object) -> bool:
    return isinstance(x, Tensor) and (type(x) not in _PLAIN or x.is_neg())


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, options: Options, terms: _terms.Terms
) -> tuple[Tensor, Tensor]:
    keep = _ops.needs_gradient(q, k, v) or len(_terms.learned(terms)) > 0
    name_q, name_kv = batch.names
    of_q = as_tensor(name_q, batch.of_q, keep)
    shared = isinstance(batch.of_q, Tensor | Packing) and batch.of_kv is batch.of_q
    of_kv = of_q if shared else as_tensor(name_kv, batch.of_kv, keep)
    terms = _terms.ready(terms, q, options.dropout_p)
    terms |= {name: as_tensor(name, terms[name], keep) for name in _terms.INDICES if name in terms}
    if not torch.compiler.is_compiling():
        _flops.add_to_active_counters(_FLOP_FORMULAS)
    return torch.ops.cudnn_attn.attention(
        *(q, k, v, *[terms.get(name) for name in _TERMS]),
        *(of_q, of_kv, batch.form, batch.cached, batch.promise_q, batch.promise_kv, options.layout),
        *(*options.band, options.scale, options.softcap, options.dropout_p, options.backend),
    )


def as_tensor(name: str, given: Any, keep: bool) -> Any:
    if given is None:
        return None
    if isinstance(given, Packing):
        check_takes_packing(name)
        return given._lengths.values
    if keep and isinstance(given, Tensor):
        return torch.ops.cudnn_attn.snapshot(given)
    return integer_tensor(name, given)


def _unrouted(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> _ops.Call:
    promises = call.max_seqlen, call.max_seqlen_kv
    batch = Batch(call.form, call.lengths_q, call.lengths_kv, *promises, call.cached)
    band = Band(call.left, call.right, call.bottom_right)
    options = Options(call.layout, band, call.scale, call.softcap, call.dropout_p)
    request, sequences = make_request(q, k, v, batch, options, call.terms)
    return request, None, sequences, call.backend


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*others)
    shortcut = _find_shortcut(q, k, v, call)
    if shortcut and (route := find_route(shortcut[0])):
        _, sequences, terms = shortcut
        return _ops.forward(q, k, v, terms, (route.request, route, sequences, call.backend))
    request, _, sequences, backend = _unrouted(q, k, v, call)
    route = _ops.forward_route(request, backend)
    if shortcut and route:
        keep_route(shortcut[0], route)
    return _ops.forward(q, k, v, call.terms, (request, route, sequences, backend))


def _find_shortcut(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> _shortcut.Found | None:
    """That of the eager call which means the same."""
    of_q, of_kv, packed = call.lengths_q, call.lengths_kv, call.form == "packed"
    if packed and not call.cached and of_kv is not None:
        return None
    if not (call.mask is call.slopes is call.seed is None and call.max_seqlen_kv is None):
        return None
    # fmt: off
    return _shortcut.find(
        q, k, v, of_q if packed else None, None if packed else of_q, of_kv, call.starts,
        call.table, call.sinks, call.max_seqlen, call.layout, False, (call.left, call.right),
        "bottom_right" if call.bottom_right else "top_left", call.scale, call.softcap, call.backend,
    )
    # fmt: on


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*others)
    out = _fake_results(q, k, v, call, v.shape[-1], False)[0]
    layout, layout_kv = _layouts(q, k, v, call)
    (batch, heads, tokens, _), packed = to_bhsd(q.shape, layout), call.form == "packed"
    sequences = call.lengths_q.numel() - 1 if packed and call.lengths_q is not None else batch
    sizes = sequences, heads, tokens, to_bhsd(k.shape, layout_kv)[2]
    for name, x in call.terms.items():
        _terms.check_term(
            name, x.shape, x.device, sizes, q.device, packed or call.table is not None
        )
    shape = (tokens, heads) if packed else (batch, heads, tokens)
    return out, q.new_empty(shape, dtype=wide(q.dtype))


def _attention_backward(*arguments: Any) -> list[Tensor]:
    q, k, v, out, lse, dout, dlse, to_mask, to_sinks, *others = arguments
    call, wanted = _Call(*others), ("mask",) * to_mask + ("sinks",) * to_sinks
    saved = q, k, v, out, lse
    return _ops.backward(saved, dout, dlse, call.terms, wanted, _unrouted(q, k, v, call))


def _fake_attention_backward(*arguments: Any) -> list[Tensor]:
    q, k, v, _, _, _, _, to_mask, to_sinks, *others = arguments
    call = _Call(*others)
    learned = [call.terms[name] for name in ("mask",) * to_mask + ("sinks",) * to_sinks]
    gradients = _fake_results(q, k, v, call, q.shape[-1], call.table is None)
    return [*gradients, *(x.new_empty(x.shape) for x in learned)]


def _layouts(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> tuple[Layout, Layout]:
    shapes = q.shape, k.shape, v.shape
    return check_shapes(shapes, call.layout, call.form, call.cached, call.table is not None)


def _fake_results(
    q: Tensor, k: Tensor, v: Tensor, call: _Call, dim: int, with_keys: bool
) -> list[Tensor]:
    """One like q with the head dim ``dim``, and perhaps one like each of k and v."""
    check_kinds((q.dtype, k.dtype, v.dtype), (q.device, k.device, v.device))
    (of_q, of_kv), packed = _layouts(q, k, v, call), call.form == "packed"

    def like(x: Tensor, layout: Layout, packed: bool, dim: int) -> Tensor:
        operand = Operand(*to_bhsd(x.shape, layout), to_bhsd(x.stride(), layout), True)
        return x.new_empty_strided(*result_like(operand, packed, dim).geometry(layout))

    keys = [like(x, of_kv, packed and not call.cached, x.shape[-1]) for x in (k, v) * with_keys]
    return [like(q, of_q, packed, dim), *keys]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + _TENSORS])
    ctx.plain = inputs[3 + _TENSORS :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    call, (to_mask, _, to_sinks) = (*saved[5:], *ctx.plain), ctx.needs_input_grad[3:6]
    found = torch.ops.cudnn_attn.attention_backward(
        *saved[:5], dout, dlse, to_mask, to_sinks, *call
    )
    unpaged, remaining = _Call(*call).table is None, iter(found)
    made = True, unpaged, unpaged, to_mask, False, to_sinks, *[False] * (len(call) - 3)
    return tuple(next(remaining) if each else None for each in made)


def _count_scores(q: Tensor, k: Tensor, v: Tensor, call: _Call) -> int:
    is_packed, is_cache = call.form == "packed", call.cached or call.table is not None
    cu_seqlens = call.lengths_q if is_packed else None
    lengths_kv = call.lengths_kv if is_packed or is_cache else None
    return _flops.count_scores(q, k, _layouts(q, k, v, call), cu_seqlens, lengths_kv, is_cache)


def _count_forward_flops(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: Any) -> int:
    return 2 * _count_scores(q, k, v, _Call(*others)) * (q.shape[-1] + v.shape[-1])


def _count_backward_flops(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: Any) -> int:
    """The scores again, dQ and dK; and dP and dV."""
    call = _Call(*others[-len(_Call._fields) :])
    return 2 * _count_scores(q, k, v, call) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _snapshot(lengths: Tensor) -> Tensor:
    """A copy that the compiler cannot remove: the caller may rewrite lengths before a backward."""
    return lengths.clone(memory_format=torch.contiguous_format)


define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, {_CALL}) -> (Tensor, Tensor)",
    _attention,
    _fake_attention,
    _differentiate,
    _save,
)
define(
    "attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dout, Tensor? dlse, "
    f"bool to_mask, bool to_sinks, {_CALL}) -> Tensor[]",
    _attention_backward,
    _fake_attention_backward,
    refuse_twice,
)
define("snapshot", "(Tensor lengths) -> Tensor", _snapshot, _snapshot)

_FLOP_FORMULAS = {
    torch.ops.cudnn_attn.attention: _count_forward_flops,
    torch.ops.cudnn_attn.attention_backward: _count_backward_flops,
}
