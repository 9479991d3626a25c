"""From a call's tensors and lengths to a ``Request``, or a clear error. Nothing is launched."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _options, _pages, _terms
from ._agreement import check_kinds, check_shapes, check_side, check_tensors
from ._autocast import autocast_dtype
from ._lengths import MOST_SEQUENCES, MOST_TOKENS, Facts, Lengths, Sequences
from ._memory import Operand, Signature, signature
from ._options import Options
from ._packing import Packing
from ._request import DTYPES, REMEMBERED_CALLS, Form, Pages, Request, allows_tf32, length_names

_Described = tuple[Signature, torch.dtype, torch.device]


class Batch(NamedTuple):
    """A call's lengths and promises, as they were given."""

    form: Form = "dense"
    of_q: Any = None
    of_kv: Any = None
    promise_q: int | None = None
    promise_kv: int | None = None
    cached: bool = False  # packed queries, and keys with a batch axis or pages

    @property
    def names(self) -> tuple[str, str]:
        return length_names(self.form, self.cached)


def parse_batch(
    cu_seqlens: object,
    cu_seqlens_kv: object,
    seqlens: object,
    seqlens_kv: object,
    max_seqlen: object,
    max_seqlen_kv: object,
    kv_start: object,
    block_table: object,
) -> Batch:
    form: Form = "padded"
    of_q, of_kv, cached = seqlens, seqlens_kv, False
    if block_table is not None and seqlens_kv is None:
        raise ValueError("block_table needs seqlens_kv, the number of keys in each sequence")
    if cu_seqlens is not None:
        cached = seqlens_kv is not None
        if seqlens is not None or (cached and cu_seqlens_kv is not None):
            raise ValueError(
                "cu_seqlens describes a packed batch and seqlens a padded one, got both: pass "
                "cu_seqlens with cu_seqlens_kv, or with seqlens_kv for a KV cache, or seqlens "
                "with seqlens_kv"
            )
        if kv_start is not None and not cached:
            raise ValueError("kv_start needs keys with a batch axis or pages, got packed ones")
        form, of_q, of_kv = "packed", cu_seqlens, seqlens_kv if cached else cu_seqlens_kv
    elif cu_seqlens_kv is not None:
        raise ValueError("cu_seqlens_kv needs cu_seqlens too, for the queries")
    elif seqlens is None and seqlens_kv is None and kv_start is None:
        form = "dense"
    promise_q = _options.promised_length("max_seqlen", max_seqlen)
    promise_kv = _options.promised_length("max_seqlen_kv", max_seqlen_kv)
    return Batch(form, of_q, of_kv, promise_q, promise_kv, cached)


def make_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    options: Options,
    terms: _terms.Terms,
    *,
    cast: torch.dtype | None = None,
    any_lengths: bool = False,
) -> tuple[Request, Sequences]:
    """The request, and the lengths of both sides.

    ``cast`` stands in for the dtype of each tensor. With ``any_lengths`` the request does not
    depend on the lengths' values.
    """
    try:
        tensors = [(signature(x), cast or x.dtype, x.device) for x in (q, k, v)]
    except RuntimeError:
        check_tensors(q, k, v)
        raise
    form, of_q, of_kv, promise_q, promise_kv, cached = batch
    lengths_q, lengths_kv = sequences = read_lengths(batch, of_q, of_kv, reports_later(q))
    if not any_lengths and lengths_q is not lengths_kv and _equal_on_the_host(*sequences):
        lengths_q, lengths_kv = sequences = Sequences(lengths_q, lengths_q)
    implied = of_q is not None and of_kv is None
    shared = lengths_q is not None and lengths_q is lengths_kv
    facts_q, facts_kv = sequences.facts
    if shared and promise_kv is None:
        promise_kv = promise_q
    tf32 = tensors[0][1] is torch.float32 and allows_tf32()
    scores = options, _terms.describe(terms), tf32
    call = *tensors, *scores, form, cached, implied, shared, promise_q, promise_kv
    request = _checked_request(*call, facts_q, facts_kv)
    if (request.pages or request.left_padded) and not any_lengths:
        _pages.check_on_the_host(request, sequences, terms)
    if any_lengths and (facts_q.longest is not None or facts_kv.longest is not None):
        request = _checked_request(*call, Facts(facts_q.sequences), Facts(facts_kv.sequences))
    return request, sequences


def reports_later(q: Tensor) -> bool:
    """Only CUDA can report bad lengths later. Elsewhere the host reads them."""
    return q.is_cuda or q.is_meta


def read_lengths(batch: Batch, of_q: object, of_kv: object, on_gpu: bool) -> Sequences:
    """Both sides' lengths. The queries' alone hold for the keys too."""
    name_q, name_kv = batch.names
    lengths = _lengths(name_q, of_q, on_gpu)
    shared = of_kv is None or (of_kv is of_q and not batch.cached)
    return Sequences(lengths, lengths if shared else _lengths(name_kv, of_kv, on_gpu))


def _equal_on_the_host(a: Lengths | None, b: Lengths | None) -> bool:
    return bool(a and b and a.host is not None and b.host is not None and a.host.equal(b.host))


def _lengths(name: str, given: object, on_gpu: bool) -> Lengths | None:
    if given is None:
        return None
    if isinstance(given, Packing):
        check_takes_packing(name)
        return given._lengths if on_gpu else given._host
    if isinstance(given, Tensor) and not on_gpu:
        given = given.cpu()
    return Lengths(name, given, cumulative=name.startswith("cu_"))


def check_takes_packing(name: str) -> None:
    if not name.startswith("cu_"):
        raise TypeError(f"{name} takes one length a sequence, got a Packing: use cu_seqlens")


def autocast_target(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives these inputs, or None if it leaves them alone."""
    cast = autocast_dtype(q.device)
    dtypes = q.dtype, k.dtype, v.dtype
    return cast if cast and all(dtype in DTYPES[:3] for dtype in dtypes) else None


@lru_cache(REMEMBERED_CALLS)
def _checked_request(
    of_q: _Described,
    of_k: _Described,
    of_v: _Described,
    options: Options,
    terms: _terms.Described,
    tf32: bool,
    form: Form,
    cached: bool,
    implied: bool,
    shared: bool,
    promise_q: int | None,
    promise_kv: int | None,
    facts_q: Facts,
    facts_kv: Facts,
) -> Request:
    signatures = of_q[0], of_k[0], of_v[0]
    dtypes, devices = (of_q[1], of_k[1], of_v[1]), (of_q[2], of_k[2], of_v[2])
    check_kinds(dtypes, devices)
    table = next((shape for name, (shape, _, _), _, _ in terms if name == "table"), None)
    shapes = [shape for shape, _, _ in signatures]
    layout, layout_kv = check_shapes(shapes, options.layout, form, cached, table is not None)
    q, k, v = map(Operand.of, signatures, (layout, layout_kv, layout_kv))
    count = q.batch if form != "packed" else facts_q.sequences or 0
    for name, (shape, _, _), _, device in terms:
        sizes = count, q.heads, q.tokens, k.tokens
        takes_no_mask = form == "packed" or table is not None
        _terms.check_term(name, shape, device, sizes, devices[0], takes_no_mask)
    pages = None
    if table is not None:
        pages = Pages(k.batch, k.tokens)
        k, v = (x._replace(batch=count, tokens=pages.capacity(table[1])) for x in (k, v))
    elif cached and k.batch != count:
        raise ValueError(
            f"k and v must have a batch row for each of the {count} sequences of cu_seqlens, or "
            f"come with a block_table, got {k.batch} rows"
        )

    name_q, name_kv = length_names(form, cached)
    if layout == layout_kv == "thd":
        _check_not_head_major(q, k, implied, facts_q.extent)
    if implied and q.tokens != k.tokens:
        raise ValueError(
            f"{name_q} alone means self-attention, but q has {q.tokens} tokens and k has "
            f"{k.tokens}: pass {name_kv} too"
        )
    for name, x in (("q", q), ("k", k)):
        if x.batch * x.tokens > MOST_TOKENS:
            raise ValueError(
                f"{name} must hold at most {MOST_TOKENS} tokens in all, got {x.batch * x.tokens}: "
                "split the batch"
            )
    if count > MOST_SEQUENCES:
        raise ValueError(
            f"a batch must hold at most {MOST_SEQUENCES} sequences, got {count}: split it"
        )
    longest_q = check_side(facts_q, promise_q, name_q, "max_seqlen", "q", q.tokens, count)
    longest_kv = check_side(facts_kv, promise_kv, name_kv, "max_seqlen_kv", "k", k.tokens, count)
    unsized = facts_q.sequences is facts_kv.sequences is None
    same_lengths = q.tokens == k.tokens if unsized else shared
    scores = _terms.scores_of(terms, options.softcap, options.dropout_p)
    return Request(
        *(devices[0], dtypes[0], layout, form, q, k, v, count, longest_q, longest_kv, same_lengths),
        options.band.simplified(q.tokens, k.tokens, same_lengths, scores.alibi),
        q.dim**-0.5 if options.scale is None else options.scale,
        *(facts_kv.typical, scores, layout_kv if cached else None, pages),
        *(any(name == "starts" for name, *_ in terms), tf32),
    )


def _check_not_head_major(q: Operand, k: Operand, is_self: bool, total: int | None) -> None:
    """Name the likely cause if packed tensors are invalid, but valid with two axes swapped."""
    is_invalid = (is_self and q.tokens != k.tokens) or (total is not None and total > q.tokens)
    fits_swapped = q.heads == k.heads and q.tokens % (k.tokens or 1) == 0
    if is_invalid and fits_swapped and (total is None or total == q.heads):
        raise ValueError(
            f"packed q, k and v must be (T, H, D), but q {q.tokens, q.heads, q.dim} and k "
            f"{k.tokens, k.heads, k.dim} fit cu_seqlens only as (H, T, D): pass x.transpose(0, 1)"
            + ", or cu_seqlens_kv if the keys have their own lengths"
            * (total is None)
        )
