"""``sdpa``, ``explain`` and ``plan``."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

from torch import Tensor

from . import _derivatives, _faults, _ops, _options, _sharded, _shortcut, _terms, _traced
from ._agreement import check_tensors
from ._arguments import Batch, make_request, parse_batch
from ._dispatch import Explanation, choose, explanation
from ._memory import check_unwrapped
from ._options import Options
from ._packing import Packing
from ._planned import Plan
from ._preparation import needs_preparing, prepared, request_once_prepared, shaped_as_out
from ._selection import find_route, keep_route

_NUMBERS = (int, float)
_signature = cache(inspect.signature)


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | Sequence[int] | Packing | None = None,
    cu_seqlens_kv: Tensor | Sequence[int] | Packing | None = None,
    max_seqlen: int | None = None,
    max_seqlen_kv: int | None = None,
    seqlens: Tensor | Sequence[int] | None = None,
    seqlens_kv: Tensor | Sequence[int] | None = None,
    kv_start: Tensor | Sequence[int] | None = None,
    block_table: Tensor | Sequence[Sequence[int]] | None = None,
    layout: Literal["bhsd", "bshd"] | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Literal["bottom_right", "top_left"] = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | Sequence[float] | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    # Integers, since a float default makes torch.compile(dynamic=True) start its trace over.
    dropout_p: float = 0,
    output_scale: float = 1,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Scaled dot-product attention over a dense, padded or packed batch, or a KV cache.

    Args:
        q, k, v: ``(B, H, S, D)``, or ``(B, S, H, D)`` with ``layout="bshd"``, or ``(T, H, D)``
            with ``cu_seqlens``. ``k`` and ``v`` may have fewer heads, and ``v`` its own head dim.
        cu_seqlens, cu_seqlens_kv: The ``B + 1`` running totals of a packed batch's lengths.
            ``cu_seqlens`` alone holds for the keys too.
        max_seqlen, max_seqlen_kv: Never needed: a promise that no sequence is longer.
        seqlens, seqlens_kv: The lengths of a right-padded batch. ``seqlens`` alone holds for the
            keys too; with ``seqlens_kv`` alone every query is live.
        kv_start: ``(B,)``: left padding. Earlier keys are hidden.
        block_table: ``(B, max_pages)``: each sequence's pages. ``k`` and ``v`` are then a pool,
            with pages in place of the batch. A cache's queries may be dense, padded or packed.
        causal: A query at key position ``p`` sees the keys up to ``p``.
        window: ``(left, right)`` keeps the keys from ``p - left`` to ``p + right``. ``None`` or
            ``-1`` leaves a side open.
        align: Query ``i`` sits at ``p = i + len_kv - len_q``, or with ``"top_left"`` at ``p = i``.
        scale: Multiplies the scores; ``D ** -0.5`` by default.
        softcap: Turns each score ``s`` into ``softcap * tanh(s / softcap)``.
        attn_mask: 4-D, and broadcasts to ``(B, Hq, Sq, Skv)``. Bool: True keeps. Float: added to
            the scores, and it takes a gradient. Not for packed batches.
        alibi_slopes: ``(Hq,)`` or ``(B, Hq)``. The score of key ``j`` loses ``slope * |p - j|``.
        sinks: ``(Hq,)``: one more logit in each softmax, with no value. It takes a gradient.
        dropout_p: The share of the weights to drop, drawn from PyTorch's generator.
        output_scale: Multiplies ``out``.
        return_lse: Also return the log of each softmax denominator.
        backend: ``"cudnn"``, ``"triton"`` or ``"torch"`` forces one.

    Returns:
        ``out``, shaped as ``q`` with the head dim of ``v``, or ``(out, lse)``. A row that sees no
        key has ``out = 0`` and ``lse = -inf``, or its sink's logit.

    Raises:
        ValueError, TypeError: For bad input, before any launch. ``ValueError`` also reports
            bad lengths that the GPU has since found in an earlier call; see ``check_errors``.
        UnsupportedError: If no allowed backend can serve the call.
        PlanMissError: If the call needs a new plan under ``plan_cache.frozen()`` or during CUDA
            graph capture.
    """
    _derivatives.refuse_tangents(q, k, v, attn_mask, alibi_slopes, sinks)
    traced = _traced.needs_operator(q, k, v, attn_mask, alibi_slopes, sinks)
    if not traced:
        _derivatives.refuse_transforms()
        _faults.raise_posted(q)
    elif _sharded.holds_dtensor(q, k, v):
        # fmt: off
        return _sharded.attend(
            sdpa, q, k, v, cu_seqlens=cu_seqlens, cu_seqlens_kv=cu_seqlens_kv,
            max_seqlen=max_seqlen, max_seqlen_kv=max_seqlen_kv, seqlens=seqlens,
            seqlens_kv=seqlens_kv, kv_start=kv_start, block_table=block_table, layout=layout,
            causal=causal, window=window, align=align, scale=scale, softcap=softcap,
            attn_mask=attn_mask, alibi_slopes=alibi_slopes, sinks=sinks, dropout_p=dropout_p,
            output_scale=output_scale, return_lse=return_lse, backend=backend,
        )
        # fmt: on
    usual = (
        not traced
        and cu_seqlens_kv is attn_mask is alibi_slopes is None
        and max_seqlen_kv is None
        and (type(dropout_p) in _NUMBERS and dropout_p == 0)
        and (type(output_scale) in _NUMBERS and output_scale == 1)
        and return_lse is False
    )
    # fmt: off
    shortcut = usual and _shortcut.find(
        q, k, v, cu_seqlens, seqlens, seqlens_kv, kv_start, block_table, sinks,
        max_seqlen, layout, causal, window, align, scale, softcap, backend,
    )
    # fmt: on
    if shortcut and (route := find_route(shortcut[0])):
        _, sequences, terms = shortcut
        call: _ops.Call = route.request, route, sequences, route.forced
        if _ops.needs_gradient(q, k, v):  # a shortcut's terms never need one
            return _ops.attend(q, k, v, terms, call, False)[0]
        return _ops.infer(q, k, v, terms, route, sequences)

    lengths = cu_seqlens, cu_seqlens_kv, seqlens, seqlens_kv, max_seqlen, max_seqlen_kv
    batch = parse_batch(*lengths, kv_start, block_table)
    scores = window, layout, causal, align, scale, softcap, dropout_p
    parse = _options.parse if traced else _options.parse_remembering
    options = parse(*scores, output_scale, return_lse, backend)
    terms = _terms.parse_terms(attn_mask, alibi_slopes, sinks, kv_start, block_table)
    if traced:
        check_tensors(q, k, v)
    if block_table is not None:
        _refuse_gradient_of_pages(k, v)
    if traced or needs_preparing(q, options):
        q, k, v, options = prepared(q, k, v, options)
    if traced:
        out, lse = _traced.attend(q, k, v, batch, options, terms)
    else:
        request, sequences = make_request(q, k, v, batch, options, terms)
        forced = options.backend
        if forced and (backward := _ops.expected_backward(request, q, k, v, terms)):
            choose(backward, forced)  # refuse now, not in the middle of a step
        route = _ops.forward_route(request, forced)
        if shortcut and route:
            keep_route(shortcut[0], route)
        if terms or options.dropout_p:
            terms = _terms.ready(terms, q, options.dropout_p)
        call = request, route, sequences, forced
        out, lse = _ops.attend(q, k, v, terms, call, options.return_lse)
    if options.output_scale != 1:
        out = out * options.output_scale
    if options.return_lse:
        return out, shaped_as_out(lse, out, batch, options).contiguous()
    return out


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Which backends ``sdpa`` would use for these arguments. Builds and launches nothing."""
    batch, parsed, terms = _bind(q, k, v, options)
    request, _ = request_once_prepared(q, k, v, batch, parsed, terms)
    return explanation(request, _ops.expected_backward(request, q, k, v, terms), parsed.backend)


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Plan:
    """Build now what ``sdpa`` needs for these samples, with the backward if one requires grad.

    The plans go into ``plan_cache``. The result runs the forward into the caller's buffers.
    """
    return Plan(q, k, v, *_bind(q, k, v, options))


def _bind(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Batch, Options, _terms.Terms]:
    """Check some of ``sdpa``'s options, with its defaults for the rest."""
    _derivatives.refuse_transforms()
    check_tensors(q, k, v)
    bound = _signature(sdpa).bind(q, k, v, **options)
    bound.apply_defaults()

    def arguments_of(function: Any) -> tuple[Any, ...]:
        return tuple(bound.arguments[name] for name in _signature(function).parameters)

    terms = _terms.parse_terms(*arguments_of(_terms.parse_terms))
    for name, x in {"q": q, "k": k, "v": v, **terms}.items():
        check_unwrapped(_terms.ARGUMENTS.get(name, name), x)
    batch = parse_batch(*arguments_of(parse_batch))
    if "table" in terms:
        _refuse_gradient_of_pages(k, v)
    return batch, _options.parse_remembering(*arguments_of(_options.parse)), terms


def _refuse_gradient_of_pages(k: Tensor, v: Tensor) -> None:
    if _ops.needs_gradient(k, k, v):
        raise ValueError(
            "a paged cache takes no gradient, got a k or v that requires one: detach it, or call "
            "under torch.no_grad()"
        )
