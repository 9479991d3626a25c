"""Whether a call's tensors and lengths agree in their kinds, shapes and counts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _terms
from ._lengths import Facts, past_the_end
from ._memory import Layout, to_bhsd
from ._request import DTYPES, Form


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        _terms.check_plain_tensor(name, x)


def check_kinds(dtypes: tuple[torch.dtype, ...], devices: tuple[torch.device, ...]) -> None:
    for name, dtype in zip("qkv", dtypes, strict=True):
        if dtype not in DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")
    if not devices[0] == devices[1] == devices[2]:
        raise ValueError("q, k and v must be on one device, got {}, {} and {}".format(*devices))
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError("q, k and v must have one dtype, got {}, {} and {}".format(*dtypes))


def ambiguous_cache(got: str) -> ValueError:
    return ValueError(
        f"cu_seqlens with a 4-D cache is ambiguous, {got}: pass layout='bshd' for "
        "(B, S, H, D) or layout='bhsd' for (B, H, S, D)"
    )


def check_rules(rules: Sequence[tuple[Any, str]], got: Callable[[], str], layout: Layout) -> None:
    for holds, rule in rules:
        if not holds:
            raise ValueError(f"{rule}, {got()}, read as ({', '.join(layout.upper())})")


def check_shapes(
    shapes: Sequence[Sequence[int]], given: Layout | None, form: Form, cached: bool, paged: bool
) -> tuple[Layout, Layout]:
    """Return the layouts of q, and of k and v, in which the shapes agree. They may be symbolic."""

    def got() -> str:
        return "got q {}, k {} and v {}".format(*map(tuple, shapes))

    ranks = set(map(len, shapes))
    if cached and not (len(shapes[0]) in (3, 4) and len(shapes[1]) == len(shapes[2]) == 4):
        raise ValueError(
            f"with cu_seqlens and seqlens_kv, q must be (T, H, D) and k and v a 4-D cache, {got()}"
        )
    if cached and given is None:
        raise ambiguous_cache(got())
    if ranks == {4} and form == "packed" and given is None:
        raise ValueError(
            f"cu_seqlens with 4-D tensors is ambiguous, {got()}: pass layout='bshd' for "
            "(1, T, H, D) or layout='bhsd' for (1, H, T, D)"
        )
    if ranks != {4} and not (cached or (ranks == {3} and form == "packed")):
        raise ValueError(
            f"q, k and v must all be 4-D, or all be (T, H, D) and come with cu_seqlens, {got()}"
        )
    layout: Layout = "thd" if len(shapes[0]) == 3 else given or "bhsd"
    layout_kv: Layout = "thd" if len(shapes[1]) == 3 else given or "bhsd"
    batch, heads, _, dim = to_bhsd(shapes[0], layout)
    k, v = to_bhsd(shapes[1], layout_kv), to_bhsd(shapes[2], layout_kv)
    rules = (
        (
            k[0] == v[0] and (cached or paged or batch == k[0]),
            "q, k and v must have one batch size",
        ),
        (form != "packed" or batch == 1, "with cu_seqlens, the batch size must be 1"),
        (k[1:3] == v[1:3], "k and v must have the same number of heads and of tokens"),
        (dim == k[3], "q and k must have the same head dim"),
        (heads and k[1] and dim and v[3], "head counts and head dims must be at least 1"),
        (heads % (k[1] or 1) == 0, "the heads of q must be a multiple of those of k and v"),
    )
    check_rules(rules, got, layout_kv)
    return layout, layout_kv


def check_count(name: str, described: int | None, sequences: int) -> None:
    if described not in (None, sequences):
        raise ValueError(f"{name} must describe the batch's {sequences} sequences, got {described}")


def check_extent(name: str, extent: int | None, tensor: str, tokens: int) -> None:
    if extent is not None and extent > tokens:
        raise ValueError(past_the_end(name, extent, tensor, tokens))


def check_side(
    facts: Facts,
    promise: int | None,
    name: str,
    promise_name: str,
    tensor: str,
    tokens: int,
    sequences: int,
) -> int:
    """Return a length that no sequence of this side exceeds."""
    described, longest, extent, _ = facts
    check_count(name, described, sequences)
    check_extent(name, extent, tensor, tokens)
    known = tokens if described is None else longest
    if known is None:
        return tokens if promise is None else min(tokens, promise)
    if promise is not None and promise < known:
        raise ValueError(
            f"{promise_name} must be at least the longest length, {known}, got {promise}"
        )
    return known
