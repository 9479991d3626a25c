"""``Request``: exactly what one pass of one call asks for. It is immutable and holds no tensor."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from ._memory import Layout, Operand, Signature

Form = Literal["dense", "padded", "packed"]

# The arguments that hold the lengths of the queries and of the keys.
LENGTH_NAMES = {
    "dense": ("", ""),
    "padded": ("seqlens", "seqlens_kv"),
    "packed": ("cu_seqlens", "cu_seqlens_kv"),
}
LENGTH_ARGUMENTS = (*LENGTH_NAMES["packed"], *LENGTH_NAMES["padded"])


def length_names(form: Form, cached: bool) -> tuple[str, str]:
    return LENGTH_NAMES[form][0], LENGTH_NAMES["padded" if cached else form][1]


KEY_SIDE = ("k", "v", "dk", "dv")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

REMEMBERED_CALLS = 1024
"""How many distinct calls each memo on the way to a plan keeps."""


class Band(NamedTuple):
    """A query at key position ``p`` sees keys ``p - left`` to ``p + right``; None is unbounded.

    Query ``i`` sits at ``p = i``, or with ``bottom_right`` at ``p = i + len_kv - len_q``.
    """

    left: int | None
    right: int | None
    bottom_right: bool

    def simplified(self, tokens_q: int, tokens_kv: int, same_lengths: bool, alibi: bool) -> "Band":
        """The same mask without the parts that hide nothing, since kernels pay for each."""
        left, right, bottom_right = self
        behind, ahead = (tokens_kv, tokens_q) if bottom_right else (tokens_q, tokens_kv)
        if left is not None and left >= behind - 1:
            left = None
        if right is not None and right >= ahead - 1:
            right = None
        uses_positions = left is not None or right is not None or alibi
        return Band(left, right, bottom_right and uses_positions and not same_lengths)


class Mask(NamedTuple):
    """``attn_mask``, on the axes (batch, heads, queries, keys)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 where it is broadcast
    aligned: bool
    dtype: torch.dtype

    @staticmethod
    def of(described: Signature, dtype: torch.dtype) -> "Mask":
        shape, strides, aligned = described
        strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        return Mask(tuple(shape), strides, aligned, dtype)


class Scores(NamedTuple):
    """What a call does to its scores and weights, besides the scale and the band."""

    softcap: float = 0
    dropout_p: float = 0
    mask: Mask | None = None
    alibi: bool = False
    slopes_per_sequence: bool = False
    sinks: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """The arguments that are in use."""
        names = "softcap", "dropout_p", "attn_mask", "alibi_slopes", "sinks"
        values = self.softcap, self.dropout_p, self.mask, self.alibi, self.sinks
        return tuple([name for name, value in zip(names, values, strict=True) if value])


PLAIN = Scores()


class Pages(NamedTuple):
    """A paged cache's pool."""

    count: int  # type: ignore[assignment]
    size: int

    def capacity(self, entries: int) -> int:
        """Of a sequence, whose row of the table has so many entries."""
        return entries * self.size * (self.count > 0)


class Backward(NamedTuple):
    """What a backward pass adds to the forward's request."""

    out: Operand
    dout: Operand
    from_lse: bool  # a gradient arrives through lse too
    deterministic: bool
    learned: tuple[str, ...] = ()  # which of "mask" and "sinks" need a gradient


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    layout: Layout
    form: Form
    q: Operand
    k: Operand
    v: Operand
    sequences: int
    longest_q: int  # no sequence has more queries
    longest_kv: int
    same_lengths: bool  # each sequence is known to have as many keys as queries
    band: Band
    scale: float
    typical_kv: int | None  # Facts.typical: it only guides the choice of a backend
    scores: Scores = PLAIN
    cache_layout: Layout | None = None  # of k and v, if the queries are packed and they are not
    # With pages, k and v have the sizes of an unpaged cache, and a page's stride as the batch's.
    pages: Pages | None = None
    left_padded: bool = False  # there is a kv_start
    tf32: bool = False  # float32 products may be rounded
    backward: Backward | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.sequences and self.q.tokens and self.k.tokens)

    @property
    def needs_cache_kernels(self) -> bool:
        """Whether q and k have no batch axis in common."""
        return self.cache_layout is not None or self.pages is not None

    def in_memory(self, name: str, x: Operand) -> Operand:
        """``x`` with the sizes of its tensor, which for a paged cache are the pool's."""
        if self.pages and name in KEY_SIDE:
            return x._replace(batch=self.pages.count, tokens=self.pages.size)
        return x

    def relocated(self, name: str, x: Operand) -> Operand:
        """q, k or v, lying as ``x`` does."""
        return getattr(self, name)._replace(strides=x.strides, aligned=x.aligned)

    def layout_of(self, name: str) -> Layout:
        return (name in KEY_SIDE and self.cache_layout) or self.layout

    @property
    def lse_dtype(self) -> torch.dtype:
        return wide(self.dtype)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        """Between the backends, ``lse`` is contiguous in the order that cuDNN reads."""
        q = self.q
        return (q.tokens, q.heads) if self.form == "packed" else (q.batch, q.heads, q.tokens)

    @property
    def lse(self) -> Operand:
        q = self.q
        token_major = self.form == "packed" or 1 in (q.heads, q.tokens)
        return q.compact(token_major=token_major, dim=1)

    def simplified(self, band: Band) -> Band:
        """``band`` without the parts that hide nothing at this request's lengths."""
        return band.simplified(self.q.tokens, self.k.tokens, self.same_lengths, self.scores.alibi)

    def new_lse(self) -> torch.Tensor:
        return torch.empty(self.lse_shape, dtype=self.lse_dtype, device=self.device)

    def expected_backward(self, learned: tuple[str, ...] = ()) -> "Request":
        """The backward that usually follows this forward."""
        (out,) = results(self)
        deterministic = torch.are_deterministic_algorithms_enabled()
        return self._replace(backward=Backward(out, out, False, deterministic, learned))


def wide(dtype: torch.dtype) -> torch.dtype:
    """What sums of ``dtype`` are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def results(request: Request) -> tuple[Operand, ...]:
    """What the pass writes besides ``lse``: out; or dq, and unless paged, dk and dv."""
    packed = request.form == "packed"
    if request.backward is None:
        return (result_like(request.q, packed, request.v.dim),)
    keys = () if request.pages else (request.k, request.v)
    of_keys = (result_like(x, packed and not request.cache_layout, x.dim) for x in keys)
    return result_like(request.q, packed, request.q.dim), *of_keys


def result_geometries(request: Request) -> list[tuple[Sequence[int], Sequence[int]]]:
    return [
        x.geometry(request.layout_of(name))
        for name, x in zip("qkv", results(request), strict=False)
    ]


def new_results(request: Request) -> list[torch.Tensor]:
    kind: dict[str, Any] = {"dtype": request.dtype, "device": request.device}
    return [torch.empty_strided(*geometry, **kind) for geometry in result_geometries(request)]


def written(request: Request, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of a launch's tensors that it writes."""
    names = ("dq", "dk", "dv", "dmask", "dsinks") if request.backward else ("out", "lse")
    return {name: tensors[name] for name in names if name in tensors}


def result_like(x: Operand, packed: bool, dim: int) -> Operand:
    """Results keep their input's memory order, whichever backend writes them."""
    return x.compact(token_major=packed or x.token_major, dim=dim)
