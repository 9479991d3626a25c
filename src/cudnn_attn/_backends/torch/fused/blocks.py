"""A call's cuts, gathered by shape into blocks. Each block is one call of the kernel."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from ...._lengths import HOST, Sequences
from ...._request import Request
from .cuts import Shape, cut, rules_for
from .rows import Scattered, Spaced

_ELEMENTS_A_THREAD = 2**18  # of a block's copies and results, so that they stay in the cache
_WORTH_GATHERING = 2**16  # the most elements of q and k that cost less to copy than a call does
_LANES, _WAVE = 16, 256

_Values = tuple[int, ...] | None
_Place = tuple[int, int, int, int, int]  # sequence; q's batch row and token; k's


class Block(NamedTuple):
    shape: Shape
    sequences: list[int]
    queries: Spaced | Scattered
    keys: Spaced | Scattered


class Blocks(NamedTuple):
    # The views of a wave are made together, since Python is slow between calls of the kernel.
    waves: list[list[Block]]
    overlap: bool  # some cuts share queries or keys
    hides: bool  # some cuts hold scores that do not count
    queries: int  # in all cuts
    keys: int


def blocks_for(request: Request, sequences: Sequences, starts: Tensor | None) -> Blocks:
    tensors = *(None if x is None else x.on(HOST) for x in sequences), starts
    values = [None if x is None else tuple(x.tolist()) for x in tensors]
    return _blocks(request, torch.get_num_threads(), *values)


@lru_cache(8)  # the layers of a step repeat its lengths
def _blocks(
    request: Request, threads: int, of_q: _Values, of_kv: _Values, starts: _Values
) -> Blocks:
    packed = request.form == "packed"
    queries = _spans(of_q, packed, request.q.tokens, request.sequences)
    keys = _spans(of_kv, packed and not request.cache_layout, request.k.tokens, request.sequences)
    by_lengths: dict[tuple[int, int, int], list[_Place]] = defaultdict(list)
    for index, (q, k, start) in enumerate(zip(queries, keys, starts or repeat(0), strict=False)):
        if q[2] and k[2]:
            by_lengths[q[2], k[2], start].append((index, q[0], q[1], k[0], k[1]))

    by_shape: dict[Shape, list[_Place]] = defaultdict(list)
    rules, overlap = rules_for(request, threads), False
    for lengths, places in by_lengths.items():
        cuts = cut(*lengths, rules)
        overlap |= len(cuts) > 1
        for shape, query, key in cuts:
            by_shape[shape] += [(i, a, q + query, b, k + key) for i, a, q, b, k in places]

    views: list[Block] = []
    copies: list[list[Block]] = []
    for shape, places in by_shape.items():
        for block in _of_one_shape(request, threads, shape, sorted(places), overlap):
            if request.pages or isinstance(block.keys, Scattered):
                copies.append([block])
            else:
                views.append(block)
    return Blocks(
        [views[start : start + _WAVE] for start in range(0, len(views), _WAVE)] + copies,
        overlap,
        not all(shape.is_full for shape in by_shape),
        sum(shape.queries * len(places) for shape, places in by_shape.items()),
        sum(shape.keys * len(places) for shape, places in by_shape.items()),
    )


def _spans(values: _Values, packed: bool, tokens: int, count: int) -> list[tuple[int, int, int]]:
    """Each sequence's batch row, first token and length."""
    if values is not None and packed:
        return [(0, start, end - start) for start, end in pairwise(values)]
    return [(row, 0, length) for row, length in enumerate(values or [tokens] * count)]


def _of_one_shape(
    request: Request, threads: int, shape: Shape, places: list[_Place], overlap: bool
) -> Iterator[Block]:
    q, k, backward = request.q, request.k, request.backward is not None
    biased = request.scores.alibi or request.scores.mask is not None
    of_q, of_k = shape.queries * q.heads * q.dim, shape.keys * k.heads * k.dim
    packed = request.form == "packed" and not request.cache_layout
    gathers = packed and of_q + of_k <= _WORTH_GATHERING // (4 if backward else 1)
    size = of_q + of_k * (backward or gathers) + biased * shape.queries * shape.keys
    fewest = 1 if biased else -(-threads // k.heads)  # that give each thread a head
    most = 1 if request.pages else max(_ELEMENTS_A_THREAD * threads // size, fewest)
    if request.form == "dense" and not (overlap or request.scores.alibi):
        most = len(places)  # the kernel's results can then be the call's
    for start in range(0, len(places), most):
        slab = places[start : start + most]
        runs = list(_even_runs(slab))
        if gathers and len(runs) > 2:
            yield _scattered(shape, slab, not (biased or backward))
        else:
            yield from (_spaced(shape, run) for run in runs)


def _even_runs(places: list[_Place]) -> Iterator[list[_Place]]:
    """Any two that lie in order are evenly spaced, and so are one view."""
    run, step = places[:1], None
    for a, b in pairwise(places):
        gap = b[1] - a[1], b[2] - a[2], b[3] - a[3], b[4] - a[4]
        if gap == step or (step is None and min(gap) >= 0):
            run.append(b)
            step = gap
        else:
            yield run
            run, step = [b], None
    yield run


def _spaced(shape: Shape, run: Sequence[_Place]) -> Block:
    count, (_, a, q, b, k), after = len(run), run[0], run[len(run) > 1]
    queries = Spaced(count, shape.queries, a, q, after[1] - a, after[2] - q)
    keys = Spaced(count, shape.keys, b, k, after[3] - b, after[4] - k)
    return Block(shape, [place[0] for place in run], queries, keys)


def _scattered(shape: Shape, places: Sequence[_Place], may_pad: bool) -> Block:
    """The kernel is slow on a row's last, partial vector. So the last key may fill it, hidden."""
    sequences, _, of_q, _, of_k = zip(*places, strict=True)
    spare = -shape.keys % _LANES
    spare *= may_pad and spare < min(10, shape.keys) and max(shape[:2]) < 4 * _LANES

    def rows(firsts: tuple[int, ...], length: int, spare: int) -> Scattered:
        offsets = [*range(length), *[length - 1] * spare]
        tokens = array("q", [first + offset for first in firsts for offset in offsets])
        return Scattered(len(firsts), length + spare, torch.frombuffer(tokens, dtype=torch.int64))

    queries = rows(of_q, shape.queries, 0)
    same = of_q == of_k and shape.queries == shape.keys and not spare
    return Block(
        shape, list(sequences), queries, queries if same else rows(of_k, shape.keys, spare)
    )
