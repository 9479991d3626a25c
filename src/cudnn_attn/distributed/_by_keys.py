"""Keys are gathered, so each rank attends with all heads for its own run of the queries.

``sdpa`` lines a sequence's last query up with its last key, or its first with its first. So the
keys are cut off where the run ends or begins. Dummy queries lengthen the run as far as the real
ones see.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import Packing, _options, _terms, sdpa
from .._lengths import integer_tensor, send
from .._request import LENGTH_ARGUMENTS, LENGTH_NAMES
from ._ranks import Ranks


class _Run(NamedTuple):
    """A rank's queries with their dummies. The queries beyond them face the keys that are cut."""

    start: int
    stop: int
    cut_before: int
    cut_from: int
    bottom_right: bool


def attend(q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, options: dict[str, Any]) -> Any:
    token, own = ranks.token, q.shape[ranks.token]
    k, v = ranks.gather(k), ranks.gather(v)
    first, queries, keys = ranks.own * own, own * ranks.count, k.shape[token]
    run = _run_from(first, own, queries, keys, options)
    if run.stop - run.start > own:
        q = pad(q, (0, 0) * (q.ndim - 1 - token) + (first - run.start, run.stop - first - own))

    options = options | {"align": "bottom_right" if run.bottom_right else "top_left"}
    begin, end = min(run.cut_before, keys), keys
    if any(name in options for name in LENGTH_ARGUMENTS):
        options = _with_own_lengths(options, run, queries, keys, q.device)
    else:
        end = max(keys - queries + run.cut_from, begin)
        options.pop("max_seqlen_kv", None)
    if "cu_seqlens" not in options:
        k, v = (x.narrow(token, begin, end - begin) for x in (k, v))

    result = sdpa(q, k, v, **options)
    if options.get("return_lse"):
        return tuple([x.narrow(token, first - run.start, own) for x in result])
    return result.narrow(token, first - run.start, own)


def _run_from(first: int, own: int, queries: int, keys: int, options: dict[str, Any]) -> _Run:
    left, right, bottom_right = _options.band(
        options.get("causal", False), options.get("window"), options.get("align", "bottom_right")
    )
    if "cu_seqlens_kv" not in options and "seqlens_kv" not in options and queries == keys:
        bottom_right = right is not None or left is None  # in self-attention, either will do
    if left is None and right is None and "alibi_slopes" not in options:
        return _Run(first, first + own, 0, queries, bottom_right)
    if bottom_right:
        stop = queries if right is None else min(first + own + right, queries)
        return _Run(first, stop, 0, stop, True)
    start = 0 if left is None else max(first - left, 0)
    return _Run(start, first + own, start, queries, False)


def _with_own_lengths(
    options: dict[str, Any], run: _Run, queries: int, keys: int, device: torch.device
) -> dict[str, Any]:
    packed, changed = "cu_seqlens" in options, {}
    name_q, name_kv = LENGTH_NAMES["packed" if packed else "padded"]
    of_q, of_kv = _both_sides(options, name_q, name_kv, queries, device)
    own_q, own_kv = (_packed if packed else _padded)(of_q, of_kv, run)
    # Cutting would hide bad lengths from the GPU's check, so those go on as they came.
    bad = _is_bad(of_q, queries, packed) | _is_bad(of_kv, keys, packed)
    for name, whole, part in ((name_q, of_q, own_q), (name_kv, of_kv, own_kv)):
        changed[name] = torch.where(bad, pad(whole, (0, int(packed))), part)
    terms = _terms.parse_terms(None, options.get("alibi_slopes"), None, None, None)
    if packed and "slopes" in terms and terms["slopes"].ndim == 2 and len(terms["slopes"]) > 1:
        changed["alibi_slopes"] = pad(terms["slopes"], (0, 0, 1, 0))
    implied = {} if name_kv in options else {"max_seqlen_kv": options.get("max_seqlen")}
    return implied | options | changed


def _both_sides(
    options: dict[str, Any], name_q: str, name_kv: str, queries: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """On the host if both are there."""
    given = {name: options[name] for name in (name_q, name_kv) if name in options}
    found = {
        name: (x.cu_seqlens if isinstance(x, Packing) else integer_tensor(name, x)).long()
        for name, x in given.items()
    }
    of_kv = found[name_kv if name_kv in found else name_q]
    of_q = found[name_q] if name_q in found else torch.full_like(of_kv, queries)
    return (
        (of_q, of_kv) if of_q.device == of_kv.device else (send(of_q, device), send(of_kv, device))
    )


def _packed(of_q: Tensor, of_kv: Tensor, run: _Run) -> tuple[Tensor, Tensor]:
    """Keys that are cut go to a neighbour with no queries here. One is added at the front."""
    start, stop, cut_before, cut_from, _ = run
    if cut_before:
        following = torch.cat([of_kv[1:], of_kv[-1:]])
        keys = (of_kv + (cut_before - of_q).clamp(min=0)).minimum(following)
    else:
        keys = (of_kv - (of_q - cut_from).clamp(min=0)).maximum(pad(of_kv[:-1], (1, 0)))
    own = (of_q - start).clamp(0, stop - start)
    return pad(own, (1, 0)), pad(keys, (1, 0))


def _padded(of_q: Tensor, of_kv: Tensor, run: _Run) -> tuple[Tensor, Tensor]:
    start, stop, cut_before, cut_from, _ = run
    keys = of_kv - cut_before - (of_q - cut_from).clamp(min=0)
    return (of_q - start).clamp(0, stop - start), keys.clamp(min=0)


def _is_bad(lengths: Tensor, tokens: int, packed: bool) -> Tensor:
    outside = ((lengths < 0) | (lengths > tokens)).any()
    return outside | (lengths[0] != 0) | (lengths.diff() < 0).any() if packed else outside
