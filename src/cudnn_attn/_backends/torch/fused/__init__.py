"""The CPU's fast path: PyTorch's fused kernel on rectangles that each lie within one sequence."""

import torch
from torch import Tensor

from ...._lengths import Sequences
from ...._request import Request, written
from .. import tiles
from ..visibility import Visibility
from . import kernel
from .bias import Biases
from .blocks import Block, Blocks, blocks_for
from .rows import Spaced, Writer

# By the inputs' size in bytes. Past it, weights that are rebuilt from lse are too coarse.
_LARGEST_LSE = {2: 1000, 4: 32, 8: 32}


def serves(request: Request, sequences: Sequences, tensors: dict[str, Tensor]) -> bool:
    scores = request.scores
    if request.device.type != "cpu" or scores.softcap or scores.dropout_p:
        return False
    if any(lengths is not None and lengths.host is None for lengths in sequences):
        return False
    if request.backward is None:
        return True
    if "dlse" in tensors or "dmask" in tensors:
        return False
    largest = float(tensors["lse"].nan_to_num(0, 0, 0).abs_().max())
    return largest <= _LARGEST_LSE[request.dtype.itemsize]


def run(request: Request, sequences: Sequences, tensors: dict[str, Tensor], fresh: bool) -> None:
    """If the results are ``fresh``, and no caller's buffers, they may be given other memory."""
    if "lse" not in tensors:
        tensors = tensors | {"lse": request.new_lse()}
    views = {name: tiles.as_bhsd(name, x, request) for name, x in tensors.items()}
    blocks = blocks_for(request, sequences, tensors.get("starts"))
    owners = tensors if fresh and not blocks.overlap else {}
    biased = bool(request.scores.mask or request.scores.alibi)
    (_backward if request.backward else _forward)(request, blocks, views, owners)
    # It calls a row of NaN empty, by an lse of 0, and multiplies hidden keys by 0.
    doubtful = None if request.backward else _doubtful_rows(views)
    if "sinks" in views:
        _apply_sinks(request, sequences, views)
    results = written(request, views)
    checked = (x for name, x in results.items() if name != "lse" and (blocks.hides or biased))
    if doubtful is not None or any(x.sum().isnan() for x in checked):
        _redo(request, sequences, tensors, doubtful)


def _doubtful_rows(views: dict[str, Tensor]) -> Tensor | None:
    lse = views["lse"]
    if lse.count_nonzero() == lse.numel():
        return None
    ends = (float(end) for name in "qk" for end in views[name].aminmax())
    return None if all(abs(end) < 1e12 for end in ends) else lse == 0  # no score can overflow


def _keys(block: Block, views: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    rows, table = block.keys, views.get("table")
    if table is None:
        return rows.of(views["k"]), rows.of(views["v"])
    assert isinstance(rows, Spaced)
    return rows.of_pages(views["k"], table), rows.of_pages(views["v"], table)


def _forward(
    request: Request, blocks: Blocks, views: dict[str, Tensor], owners: dict[str, Tensor]
) -> None:
    q, out, lse = views["q"], views["out"], views["lse"].squeeze(3)
    biases = Biases(request, views)
    attend = kernel.Forward(q, views["k"], views["v"], request.scale)
    if blocks.queries < request.q.batch * request.q.tokens:
        out.zero_()
        lse.fill_(-torch.inf)
    masked = request.scores.mask is not None
    for wave in blocks.waves:
        inputs = [(x.queries.of(q), *_keys(x, views)) for x in wave]
        writers = [
            (x.queries.writer(out, owner=owners.get("out")), x.queries.writer(lse)) for x in wave
        ]
        for block, qkv, (write_out, write_lse) in zip(wave, inputs, writers, strict=True):
            bias, causal = biases.of(block)
            found, logs = attend(*qkv, bias, causal)
            if masked and bias is not None and not logs.all():
                logs = logs.masked_fill(bias.amax(3).isneginf(), -torch.inf)
            write_out(found)
            write_lse(logs)


def _backward(
    request: Request, blocks: Blocks, views: dict[str, Tensor], owners: dict[str, Tensor]
) -> None:
    lse, biases, adds = views["lse"].squeeze(3), Biases(request, views), blocks.overlap
    if request.scores.mask:
        lse = lse.masked_fill(lse.isneginf(), 0)
    names = [name for name in ("dq", "dk", "dv") if name in views]
    sums = results = [views[name] for name in names]
    if adds and request.dtype != request.lse_dtype:
        sums = [torch.empty_like(x, dtype=request.lse_dtype) for x in results]
    for x, covered in zip(sums, (blocks.queries, blocks.keys, blocks.keys), strict=False):
        if adds or covered < x.shape[0] * x.shape[2]:
            x.zero_()

    def prepared(block: Block) -> tuple[tuple[Tensor, ...], Tensor, list[Writer]]:
        rows = block.queries
        dout, q, out = rows.of(views["dout"]), rows.of(views["q"]), rows.of(views["out"])
        places = zip(names, sums, (rows, block.keys, block.keys), strict=False)
        writers = [at.writer(x, adds=adds, owner=owners.get(name)) for name, x, at in places]
        return (dout, q, *_keys(block, views), out), rows.of(lse), writers

    for wave in blocks.waves:
        for block, (saved, logs, writers) in zip(wave, list(map(prepared, wave)), strict=True):
            found = kernel.backward(saved, logs, *biases.of(block), request.scale)
            for write, values in zip(writers, found, strict=False):
                write(values)
    if sums is not results:
        for x, values in zip(results, sums, strict=True):
            x.copy_(values)


def _apply_sinks(request: Request, sequences: Sequences, views: dict[str, Tensor]) -> None:
    """The ordinary backward is exact once ``out`` and ``lse`` include the sinks."""
    sinks, out, lse = views["sinks"][:, None, None], views["out"], views["lse"]
    if "dsinks" in views:
        row_sums = (views["dout"].to(lse.dtype) * out).sum(3, keepdim=True)
        shares = row_sums.mul_((sinks - lse).exp_()).neg_()
        sees_no_key = lse.isneginf() | (lse == sinks)
        views["dsinks"].copy_(shares.masked_fill_(sees_no_key, 0))
    elif request.backward is None:
        live = Visibility(request, sequences, None).queries.live[:, None, :, None]
        whole = lse.logaddexp(sinks.where(live, -torch.inf))
        out.mul_((lse - whole).exp_().masked_fill_(lse.isneginf(), 0))
        lse.copy_(whole)


def _redo(
    request: Request, sequences: Sequences, tensors: dict[str, Tensor], doubtful: Tensor | None
) -> None:
    """Only what is in doubt changes, so a NaN leaves even the rounding of other rows alone."""
    again = {name: torch.empty_like(x) for name, x in written(request, tensors).items()}
    tiles.run(request, sequences, tensors | again)
    for name, right in again.items():
        x, right = (tiles.as_bhsd(name, each, request) for each in (tensors[name], right))
        wrong = ~x.isfinite() if doubtful is None else ~x.isfinite() | doubtful
        x.copy_(right.where(wrong, x))
