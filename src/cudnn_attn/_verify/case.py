"""``Case``: one call, described, and the tensors for it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._request import LENGTH_ARGUMENTS
from .arrangements import Move, MoveAll, as_given, each

INDEX_ARGUMENTS = (*LENGTH_ARGUMENTS, "kv_start", "block_table")
_AS_GIVEN = each(as_given)


class MaskKind(NamedTuple):
    """An ``attn_mask`` that hides some keys, whole rows and whole blocks among them."""

    axes: str = "bhqk"  # those that it is not broadcast over
    dtype: torch.dtype | None = None  # by default, that of q
    learned: bool = False


@dataclass(frozen=True)
class Case:
    options: dict[str, Any] = field(default_factory=dict)  # for sdpa and the reference alike
    batch: int = 2
    tokens: int = 200
    tokens_kv: int | None = None
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    dim_v: int | None = None
    arrange: MoveAll = field(default=_AS_GIVEN, repr=False)
    arrange_dout: Move = field(default=as_given, repr=False)
    pages: int = 0  # in the pool; ``tokens_kv`` is then the size of one
    mask: MaskKind | None = None
    arrange_mask: Move = field(default=as_given, repr=False)
    slopes: Literal["per head", "per sequence"] | None = None
    sinks: Literal["fixed", "learned"] | None = None
    through_lse: bool = False  # a gradient arrives there too
    refusals: dict[str, str] = field(default_factory=dict)  # by backend, part of its reason
    fixed_in_cudnn: int | None = None  # the version from which that backend's refusal ends

    @property
    def form(self) -> Literal["dense", "padded", "packed"]:
        if "cu_seqlens" in self.options:
            return "packed"
        return "padded" if set(INDEX_ARGUMENTS) & set(self.options) else "dense"


_SIZES = {attribute.name for attribute in fields(Case)} - {"options"}


def dense(**given: Any) -> Case:
    """Takes the fields of ``Case`` and the options of ``sdpa`` together."""
    options = {name: value for name, value in given.items() if name not in _SIZES}
    return Case(options, **{name: value for name, value in given.items() if name in _SIZES})


def padded(lengths: list[int] | None, lengths_kv: list[int] | None = None, **given: Any) -> Case:
    named = {"seqlens": lengths, "seqlens_kv": lengths_kv}
    given |= {name: value for name, value in named.items() if value is not None}
    return dense(batch=len(lengths or lengths_kv or ()), **given)


def packed(
    lengths: list[int], lengths_kv: list[int] | None = None, *, tail: int = 0, **given: Any
) -> Case:
    given |= {"cu_seqlens": [0, *accumulate(lengths)], "tokens": sum(lengths) + tail}
    if lengths_kv is not None:
        given |= {
            "cu_seqlens_kv": [0, *accumulate(lengths_kv)],
            "tokens_kv": sum(lengths_kv) + tail,
        }
    return dense(batch=1, **given)


def cached(
    lengths: list[int] | int,
    lengths_kv: list[int],
    *,
    pack: bool = False,
    page: int = 0,
    spare: int = 3,
    **given: Any,
) -> Case:
    """Queries over a cache. They are packed, or padded, or with one number for all, dense."""
    each = [lengths] * len(lengths_kv) if isinstance(lengths, int) else lengths
    given.setdefault("layout", "bhsd")
    given.setdefault("tokens_kv", max(lengths_kv, default=0) + spare)
    given["seqlens_kv"] = lengths_kv
    if page:
        table, pages = _block_table(each, lengths_kv, page, given)
        given |= {"block_table": table, "pages": pages, "tokens_kv": page}
    if pack:
        return packed(each, tail=spare, **given)
    if not isinstance(lengths, int):
        given["seqlens"] = lengths
    return dense(batch=len(each), tokens=max(each, default=0), **given)


def _block_table(
    lengths: list[int], lengths_kv: list[int], page: int, options: dict[str, Any]
) -> tuple[list[list[int]], int]:
    """Pages out of order, with a first page that all share. Entries that nothing sees are junk."""
    width = -(-options["tokens_kv"] // page)
    pool = list(range(len(lengths) * width + 1))
    random.Random(0).shuffle(pool)
    table, left = [], (options.get("window") or (None,))[0]
    for index, (queries, keys) in enumerate(zip(lengths, lengths_kv, strict=True)):
        first = options["kv_start"][index] if "kv_start" in options else 0
        if left not in (None, -1) and options.get("align") != "top_left":
            first = max(first, keys - queries - left)
        table.append(
            [
                pool[entry and index * width + entry]
                if queries and first // page <= entry < -(-keys // page)
                else (-1, 2**31 - 1, pool[-1])[entry % 3]
                for entry in range(width)
            ]
        )
    return table, len(pool)


def make_inputs(
    case: Case, device: torch.device | str, dtype: torch.dtype, seed: int = 0
) -> Sequence[Tensor]:
    """q, k, v and dout. Every row outside the sequences is NaN."""
    generator = torch.Generator().manual_seed(seed)
    options = case.options
    tokens_kv = case.tokens if case.tokens_kv is None else case.tokens_kv
    dim_v = case.dim_v or case.dim
    packed_q, has_cache = "cu_seqlens" in options, "seqlens_kv" in options
    live_q = options["cu_seqlens"][-1:] if packed_q else options.get("seqlens", ())
    live_kv = options.get("seqlens_kv", live_q)
    if "cu_seqlens_kv" in options:
        live_kv = options["cu_seqlens_kv"][-1:]
    dead_q = _dead_rows(case.batch, case.tokens, live_q, ())
    rows_kv = len(live_kv) if has_cache else case.batch
    width = len(options["block_table"][0]) if case.pages and rows_kv else 1
    dead_kv = _dead_rows(rows_kv, width * tokens_kv, live_kv, options.get("kv_start", ()))
    if case.pages:
        dead_kv = _dead_in_the_pool(
            case.pages, options["block_table"], dead_kv.view(rows_kv, width, tokens_kv)
        )

    def make(dead: Tensor, heads: int, dim: int, three_axes: bool) -> Tensor:
        x = torch.randn(*dead.shape, heads, dim, generator=generator, dtype=torch.float32)
        x[dead] = torch.nan
        if three_axes:
            x = x[0]
        elif options.get("layout") != "bshd":
            x = x.transpose(1, 2).contiguous()
        return x.to(device, dtype)

    thd = packed_q and (has_cache or "layout" not in options)
    q = make(dead_q, case.heads, case.dim, thd)
    k = make(dead_kv, case.kv_heads, case.dim, thd and not has_cache)
    v = make(dead_kv, case.kv_heads, dim_v, thd and not has_cache)
    dout = make(dead_q, case.heads, dim_v, thd)
    return (*case.arrange(q, k, v), case.arrange_dout(dout))


def _dead_rows(batch: int, tokens: int, lengths: Sequence[int], starts: Sequence[int]) -> Tensor:
    dead = torch.zeros(batch, tokens, dtype=torch.bool)
    for row, length in zip(dead, lengths, strict=False):
        row[length:] = True
    for row, start in zip(dead, starts, strict=False):
        row[:start] = True
    return dead


def _dead_in_the_pool(pages: int, table: list[list[int]], by_entry: Tensor) -> Tensor:
    dead = torch.ones(pages, by_entry.shape[2], dtype=torch.bool)
    for entries, of_sequence in zip(table, by_entry, strict=True):
        for page, slots in zip(entries, of_sequence, strict=True):
            if 0 <= page < pages:
                dead[page] &= slots
    return dead


def make_options(
    case: Case, device: torch.device | str, dtype: torch.dtype, seed: int = 0
) -> dict[str, Any]:
    """The case's options, with its mask, slopes and sinks. Those that are learned require grad."""
    generator = torch.Generator().manual_seed(seed + 1)
    options = dict(case.options)
    if case.mask:
        mask = case.arrange_mask(_make_mask(case, case.mask, dtype, generator).to(device))
        options["attn_mask"] = mask.requires_grad_(case.mask.learned)
    if case.slopes:
        sequences = len(options["cu_seqlens"]) - 1 if case.form == "packed" else case.batch
        shape = (sequences,) * (case.slopes == "per sequence") + (case.heads,)
        exponents = torch.rand(shape, generator=generator, dtype=torch.float32)
        options["alibi_slopes"] = (2 ** (-2 - 6 * exponents)).to(device)
    if case.sinks:
        sinks = 2 + 2 * torch.randn(case.heads, generator=generator, dtype=torch.float32)
        options["sinks"] = sinks.to(device, dtype).requires_grad_(case.sinks == "learned")
    return options


def _make_mask(
    case: Case, kind: MaskKind, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    keys = case.tokens if case.tokens_kv is None else case.tokens_kv
    sizes = zip("bhqk", (case.batch, case.heads, case.tokens, keys), strict=True)
    shape = [size if axis in kind.axes else 1 for axis, size in sizes]
    values, luck = torch.randn(2, *shape, generator=generator, dtype=torch.float32)
    keep = luck < 1
    if "q" in kind.axes:
        keep[..., 5::23, :] = False
    if "k" in kind.axes:
        keep[:1, :, : shape[2] // 2 + 1, 1 + 3 * keys // 5 :] = False
        keep[-1:, :, shape[2] // 2 :, : keys // 3] = False
    if kind.dtype == torch.bool:
        return keep
    mask = values.to(kind.dtype or dtype).masked_fill(~keep, -torch.inf)
    mask.masked_fill_(~keep & (values > 0), torch.finfo(mask.dtype).min)
    if kind.axes.startswith("b"):  # what belongs to padding may hold anything
        of_q = case.options.get("seqlens", ())
        for row, length in zip(mask, of_q if "q" in kind.axes else (), strict=False):
            row[:, length:] = torch.nan
        of_kv = case.options.get("seqlens_kv", of_q)
        for row, length in zip(mask, of_kv if "k" in kind.axes else (), strict=False):
            row[..., length:] = torch.nan
    return mask


def with_lengths_on(device: torch.device | str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: torch.tensor(value, dtype=torch.int32, device=device)
        if name in INDEX_ARGUMENTS
        else value
        for name, value in options.items()
    }
