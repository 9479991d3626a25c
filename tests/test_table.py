"""The Triton kernels around cuDNN; without a GPU they run in Triton's interpreter."""

import pytest
import torch
from harness import checked_call

from cudnn_attn import check_errors
from cudnn_attn._api import _bind
from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._backends.cudnn.placement import place
from cudnn_attn._backends.cudnn.table import SequenceTable, TableLayout
from cudnn_attn._preparation import shaped_as_out
from cudnn_attn._request import new_results
from cudnn_attn._verify.arrangements import side_by_side
from cudnn_attn._verify.case import make_inputs, packed, padded
from cudnn_attn._verify.judge import RESULTS, Expected
from cudnn_attn._verify.suite import CASES, MASKS

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNEQUAL = ("packed-cross", "padded-cross", "dense-more-queries")


def written(request, sequences, batch, fold=1):
    """The table, the memory that it is written in, and its rows."""
    layout = TableLayout(batch, fold, request.device)
    table = SequenceTable(layout, request, place(request, Gpu(90, 91900), "packed", fold).operands)
    memory = torch.empty(layout.size, dtype=torch.uint8, device=DEVICE)
    table.write(memory.data_ptr(), sequences)
    rows = {
        name: memory[offset:].view(torch.int64 if name.endswith("ts") else torch.int32)[: batch + 1]
        for name, offset in layout.rows.items()
    }
    return table, memory, {name: row.tolist() for name, row in rows.items()}


def test_offsets_follow_each_tensors_stride_and_surplus_sequences_are_empty():
    request, sequences = checked_call(packed([3, 0, 4], [1, 4, 2], arrange=side_by_side), DEVICE)
    rows = written(request, sequences, batch=5)[2]
    assert (rows["len_q"][:5], rows["len_kv"][:5]) == ([3, 0, 4, 0, 0], [1, 4, 2, 0, 0])
    for name, stride in {"q": 512, "out": 256, "lse": 4}.items():
        assert rows[f"{name}_offsets"] == [n * stride for n in (0, 3, 3, 7, 7, 7)]
    rows = written(request.expected_backward(), sequences, batch=5)[2]
    for name, stride in {"k": 512, "v": 512, "dk": 128, "dv": 128}.items():
        assert rows[f"{name}_offsets"] == [n * stride for n in (0, 1, 5, 7, 7, 7)]


def test_folded_heads_become_sequences_that_share_their_keys():
    request, sequences = checked_call(padded([7, 3], tokens=10), DEVICE)
    rows = written(request.expected_backward(), sequences, batch=12, fold=4)[2]
    assert rows["len_q"][:12] == rows["len_kv"][:12] == [7] * 4 + [3] * 4 + [0] * 4
    for name, head in {"q": 640, "out": 640, "lse": 10, "dk": 640, "dv": 640}.items():
        assert rows[f"{name}_offsets"] == [head * min(n, 8) for n in range(13)]
    assert rows["k_offsets"] == rows["v_offsets"] == [640 * min(n // 2, 4) for n in range(13)]


@pytest.mark.parametrize("bad", [-1, 3000, 2**32 + 1500])
def test_one_bad_length_empties_every_sequence(bad):
    request, sequences = checked_call(packed([1] * 2000, dim=8), DEVICE)
    sequences.q.values[1500] = bad
    rows = written(request, sequences, batch=2000)[2]
    with pytest.raises(ValueError, match=f"{bad} at index"):
        check_errors()
    assert rows.pop("valid")[0] == 0
    assert not any(any(row[:2000]) for row in rows.values())


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in CASES if name.endswith(tuple(MASKS)) and name.startswith(UNEQUAL)),
        "packed-empty-sequences",
        "packed-keys-without-queries",
        "packed-leading-one-bhsd",
        "padded-causal",
        "padded-dims-20-36",
        "padded-keys-only",
        "trap-queries-without-keys",
        "trap-rows-past-the-last-sequence",
    ],
)
def test_exactly_the_dead_rows_are_filled(name):
    case = CASES[name]
    inputs = make_inputs(case, DEVICE, torch.float32)
    exact = Expected(inputs, case.options).exact
    forward, sequences = checked_call(case, DEVICE, torch.float16)
    backward = forward.expected_backward()
    fold = 1 if forward.form == "packed" else case.heads
    lse = torch.empty(forward.lse_shape, device=DEVICE)
    fresh = [*new_results(forward), lse, *new_results(backward)]
    tensors = dict(zip(RESULTS, fresh, strict=True))
    for request in (forward, backward):
        table, memory, _ = written(request, sequences, request.sequences * fold, fold)
        table.fill_dead_rows(memory.data_ptr(), sequences, tensors)

    blind, unseen = exact["lse"].isneginf(), (exact["dv"] == 0).all(-1)
    for result, dead in {"out": blind, "dq": blind, "dk": unseen, "dv": unseen}.items():
        assert (tensors[result][dead] == 0).all(), result
        assert tensors[result][~dead].isnan().all(), result
    lse = shaped_as_out(lse, tensors["out"], *_bind(*inputs[:3], case.options)[:2])
    assert lse[blind].isneginf().all()
    assert lse[~blind].isnan().all()
