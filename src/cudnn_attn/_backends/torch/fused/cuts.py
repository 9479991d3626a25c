"""One sequence, cut into rectangles of queries and keys in which every query sees a key."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...._request import Band, Request
from . import kernel

WHOLE = 2**31  # more rows than a sequence has


class Shape(NamedTuple):
    """In a rectangle, query ``i`` sees key ``j`` if ``low <= j - i <= high``. None is no limit."""

    queries: int
    keys: int
    low: int | None
    high: int | None
    faces: int  # the key at query 0's position, if ALiBi needs to know

    @property
    def is_full(self) -> bool:
        return self.low is None and self.high is None

    @property
    def is_causal(self) -> bool:
        return self.low is None and self.high == 0


class Cut(NamedTuple):
    shape: Shape
    query: int  # the first
    key: int


class Rules(NamedTuple):
    band: Band
    backward: bool
    alibi: bool
    bias_rows: int  # for each query; 0 if no bias differs from one query to the next
    fewest_keys: int  # that are worth cutting a triangle for
    fewest_queries: int
    most_queries: int


_MOST_BIAS = 2**23  # elements


def rules_for(request: Request, threads: int) -> Rules:
    mask, backward = request.scores.mask, request.backward is not None
    bias_rows = request.q.heads if request.scores.alibi else 0
    if mask and (mask.strides[2] or request.band[:2] != (None, None)):
        bias_rows = max(bias_rows, mask.shape[1])
    narrow = backward and request.dtype == torch.bfloat16 and kernel.has_bfloat16()
    most = kernel.NARROW_QUERIES if narrow else WHOLE
    fewest = 32 * -(-threads // request.q.heads)
    return Rules(
        request.band,
        backward,
        request.scores.alibi,
        bias_rows,
        2**14 // request.q.dim,
        fewest,
        most,
    )


def cut(queries: int, keys: int, start: int, rules: Rules) -> list[Cut]:
    """Keys before ``start`` are hidden. Only a backward may have a query in two cuts."""
    left, right, bottom_right = rules.band
    shift, far = (keys - queries) * bottom_right, queries + keys
    low, high = shift - (far if left is None else left), shift + (far if right is None else right)

    def rectangle(first: int, end: int, since: int = start, until: int = keys) -> Cut:
        since, until = max(first + low, since), min(end + high, until)
        rows, width, origin = end - first, until - since, first - since
        edges = (
            low + origin if low + origin + rows > 1 else None,
            high + origin if high + origin < width - 1 else None,
        )
        return Cut(Shape(rows, width, *edges, (shift + origin) * rules.alibi), first, since)

    first, end = max(start - high, 0), min(keys - low, queries)
    if first >= end or start >= keys:
        return []
    cuts = []
    for rows in _runs(first, end, _rows_in_a_cut(rectangle(first, end).shape, high - low, rules)):
        whole = rectangle(*rows)
        shape = whole.shape
        if rules.backward and shape.low is None and shape.high and shape.keys >= 512:
            # Gradients add up over keys, so neither part needs a mask.
            corner = whole.key + shape.high
            cuts += [rectangle(*rows, until=corner), rectangle(*rows, since=corner)]
        else:
            cuts.append(whole)
    return cuts


def _runs(first: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    """A short remainder joins the run before it."""
    edges = range(first, max(end - step // 4, first + 1), step)
    return zip(edges, [*edges[1:], end], strict=True)


def _rows_in_a_cut(shape: Shape, band: int, rules: Rules) -> int:
    """The kernel is fastest from 768 rows and next from 192, but it pays for all hidden scores.

    Only under its causal flag does it skip any, in steps of 512 keys.
    """
    seen = min(band, shape.keys)
    if shape.is_full or (shape.is_causal and not rules.fewest_keys <= seen < 2048):
        rows = WHOLE
    elif seen >= 1024:
        rows = 768 if seen >= 6144 else 192
    else:
        rows = 64 if seen >= 320 else 32
    if shape.low is None:  # each cut has its own shape, and so must keep the threads busy alone
        rows = max(rows, rules.fewest_queries)
    if rules.bias_rows:
        rows = min(rows, WHOLE if shape.is_full else 768)
        rows = min(rows, max(_MOST_BIAS // (rules.bias_rows * shape.keys), 16))
    return min(rows, rules.most_queries)
