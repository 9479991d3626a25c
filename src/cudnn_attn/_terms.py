"""The tensors of a call besides q, k, v and the lengths: their checks, and their conversion."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._dropout import draw_seed
from ._lengths import READABLE, host_tensor, integer_tensor, send
from ._memory import ALIGNMENT, Signature, signature
from ._request import DTYPES, Mask, Request, Scores, wide

Terms = Mapping[str, Tensor]
"""By the keys of ``ARGUMENTS``, and with dropout its ``seed``."""

ARGUMENTS = {
    "mask": "attn_mask",
    "slopes": "alibi_slopes",
    "sinks": "sinks",
    "starts": "kv_start",
    "table": "block_table",
}
PER_HEAD, INDICES = ("slopes", "sinks"), ("starts", "table")

Described = tuple[tuple[str, Signature, torch.dtype, torch.device], ...]


def parse_terms(
    attn_mask: Any, alibi_slopes: Any, sinks: Any, kv_start: Any, block_table: Any
) -> dict[str, Tensor]:
    """Checks their types, and launches nothing."""
    terms = {}
    if attn_mask is not None:
        terms["mask"] = _mask(attn_mask)
    if alibi_slopes is not None:
        terms["slopes"] = _numbers("alibi_slopes", alibi_slopes)
        if terms["slopes"].requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "alibi_slopes takes no gradient, got a tensor that requires one: detach it, or "
                "pass the learned bias as attn_mask"
            )
    if sinks is not None:
        terms["sinks"] = _numbers("sinks", sinks)
    if kv_start is not None:
        terms["starts"] = integer_tensor("kv_start", kv_start)
    if block_table is not None:
        terms["table"] = integer_tensor("block_table", block_table)
    return terms


def check_plain_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a plain strided tensor, got a nested or sparse one")


def _mask(given: Any) -> Tensor:
    check_plain_tensor("attn_mask", given)
    if given.dtype != torch.bool and given.dtype not in DTYPES:
        raise TypeError(
            f"attn_mask must be bool (True keeps) or float (added to the scores), got "
            f"{given.dtype}: for a mask of ones and zeros, pass attn_mask.bool()"
        )
    return given


def _numbers(name: str, given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        return host_tensor(name, given, "a tensor or a list of numbers", torch.float64)
    check_plain_tensor(name, given)
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, got {given.dtype}")
    return given


def check_term(
    name: str,
    shape: Sequence[int],
    device: torch.device,
    scores: tuple[int, int, int, int],
    home: torch.device,
    takes_no_mask: bool,
) -> None:
    """``scores`` is (sequences, heads, queries, keys) on ``home``. Sizes may be symbolic."""
    sequences, heads = scores[:2]
    if name == "sinks" and not (len(shape) == 1 and shape[0] == heads):
        raise ValueError(f"sinks must have the shape (Hq,) = ({heads},), got {tuple(shape)}")
    if name == "slopes" and not (
        len(shape) in (1, 2) and shape[-1] == heads and _broadcasts(shape[:-1], scores)
    ):
        raise ValueError(
            f"alibi_slopes must have the shape (Hq,) = ({heads},) or (B, Hq) = "
            f"({sequences}, {heads}), got {tuple(shape)}"
        )
    if name == "starts" and not (len(shape) == 1 and shape[0] == sequences):
        raise ValueError(f"kv_start must have the shape (B,) = ({sequences},), got {tuple(shape)}")
    if name == "table" and not (len(shape) == 2 and shape[0] == sequences):
        raise ValueError(
            f"block_table must have the shape (B, max_pages) with B = {sequences}, got "
            f"{tuple(shape)}"
        )
    if name != "mask":
        return
    if takes_no_mask:
        raise ValueError(
            "attn_mask needs a dense or padded batch, got cu_seqlens or block_table too"
        )
    if len(shape) != 4:
        raise ValueError(
            f"attn_mask must be 4-D, since fewer dims are ambiguous, got {tuple(shape)}: pass "
            "attn_mask[:, None, None] for (B, Skv), or attn_mask[None, None] for (Sq, Skv)"
        )
    if not _broadcasts(shape, scores):
        raise ValueError(
            f"attn_mask must broadcast to (B, Hq, Sq, Skv) = {scores} in either layout, got "
            f"{tuple(shape)}"
        )
    if device != home:
        raise ValueError(f"attn_mask must be on {home} with q, got {device}")


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    return all(size == whole or size == 1 for size, whole in zip(shape, full, strict=False))


def describe(terms: Terms) -> Described:
    return tuple([(name, signature(x), x.dtype, x.device) for name, x in terms.items()])


def scores_of(described: Described, softcap: float, dropout_p: float) -> Scores:
    found = {name: (of, dtype) for name, of, dtype, _ in described}
    mask = Mask.of(*found["mask"]) if "mask" in found else None
    slopes = found["slopes"][0][0] if "slopes" in found else None
    per_sequence = slopes is not None and len(slopes) == 2 and slopes[0] > 1
    return Scores(softcap, dropout_p, mask, slopes is not None, per_sequence, "sinks" in found)


def wanted_dtype(name: str, given: torch.dtype, of_q: torch.dtype) -> torch.dtype:
    if name in INDICES:
        return given if given in READABLE else torch.int64
    return wide(of_q)


def is_readable(name: str, x: Tensor) -> bool:
    """Whether kernels can take it with its strides and at its address."""
    if name in ("mask", "table"):
        return True
    aligned = name == "starts" or x.data_ptr() % ALIGNMENT == 0
    return aligned and x.is_contiguous() and not x.is_neg()


def ready(terms: Terms, q: Tensor, dropout_p: float) -> dict[str, Tensor]:
    """As the backends take them: beside q, and in ``wanted_dtype``."""
    made = dict(terms)
    for name in (*PER_HEAD, *INDICES):
        if name in terms:
            x = terms[name].to(wanted_dtype(name, terms[name].dtype, q.dtype))
            made[name] = x if x.device == q.device else send(x, q.device, ARGUMENTS[name])
    if dropout_p:
        made["seed"] = draw_seed(q.device)
    return made


def learned(terms: Terms) -> tuple[str, ...]:
    """Those that autograd will want a gradient for."""
    if not (terms and torch.is_grad_enabled()):
        return ()
    return tuple([name for name, x in terms.items() if x.requires_grad])


def new_term_gradients(request: Request, wanted: Sequence[str]) -> dict[str, Tensor]:
    """What a backward writes for them. ``dsinks`` has each query's share, and is like ``lse``."""
    made = {"dsinks": request.new_lse()} if "sinks" in wanted else {}
    if "mask" in wanted and (mask := request.scores.mask):
        made["dmask"] = torch.empty(mask.shape, dtype=mask.dtype, device=request.device)
    return made


def summed_by_head(shares: Tensor) -> Tensor:
    return shares.sum(0 if shares.ndim == 2 else (0, 2))
