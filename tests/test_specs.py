"""What a cuDNN plan's key holds, and what it leaves out."""

from dataclasses import replace

import pytest
import torch
from harness import checked_call

from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._backends.cudnn.placement import place
from cudnn_attn._backends.cudnn.specs import make_offer, overflows_the_grid
from cudnn_attn._verify.arrangements import each, in_wider_rows
from cudnn_attn._verify.case import dense, packed
from cudnn_attn._verify.suite import CASES, MIXED

HOPPER = Gpu(90, 91900)


def specs(case, dtype=torch.bfloat16):
    forward = checked_call(case, "cpu", dtype)[0]
    passes = forward, forward.expected_backward()
    return [make_offer(request, HOPPER, free_bound=True).best for request in passes]


def staged(request, which):
    recipe = getattr(make_offer(request, HOPPER, free_bound=True), which).recipe
    return place(request, HOPPER, recipe.kind, recipe.fold).staged


def test_lengths_are_not_in_the_key():
    assert specs(packed([5, 900], causal=True)) == specs(packed([30] * 16, tail=7, causal=True))


def test_whatever_changes_the_graph_changes_the_key():
    changes = [
        {},
        {"causal": True},
        {"window": (5, 0)},
        {"scale": 0.5},
        {"heads": 8},
        {"kv_heads": 1},
        {"dim_v": 96},
        {"arrange": each(in_wider_rows(8))},
    ]
    keys = [spec for change in changes for spec in specs(packed(MIXED, **change))]
    keys += specs(packed(MIXED), torch.float16) + specs(packed(MIXED, MIXED[::-1], causal=True))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("sequences", [1, 17, 259, 1025])
def test_the_batch_is_rounded_finely(sequences):
    forward, _ = specs(packed([1] * sequences, dim=8))
    assert sequences <= forward.sizes.sequences < sequences + max(16, sequences / 8)


@pytest.mark.parametrize("case", [dense(), packed(MIXED), packed(MIXED, MIXED)])
def test_equal_lengths_are_declared_top_left_which_is_faster(case):
    case = replace(case, options=case.options | {"causal": True})
    assert [spec.recipe.band for spec in specs(case)] == [(None, 0, False)] * 2


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("packed-causal", (), ()),
        ("dense-qkv-views", (), ()),
        ("dense-mixed-strides", (), ()),
        ("packed-leading-one-view", (), ()),
        ("trap-qkv-views-gqa", (), ("q",)),
        ("trap-stride-off-alignment", ("q", "k", "v"), ("q", "k", "v")),
        ("packed-dims-128-32", (), ("v", "out", "dout", "dv")),
    ],
)
def test_only_what_cudnn_cannot_read_is_copied(name, forward, backward):
    request = checked_call(CASES[name], "cpu")[0]
    assert staged(request, "best") == forward
    assert staged(request.expected_backward(), "best") == backward


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("dense-mha", (), ()),
        ("dense-causal", (), ("dk", "dv")),
        ("dense-token-major", ("lse",), ("lse",)),
        ("dense-one-query", ("lse",), ("q", "out", "dout", "dq", "dk", "dv")),
    ],
)
def test_a_general_plan_reads_either_memory_order_where_it_lies(name, forward, backward):
    request = checked_call(CASES[name], "cpu")[0]
    assert staged(request, "least") == forward
    assert staged(request.expected_backward(), "least") == backward


@pytest.mark.parametrize(("sequences", "dim"), [(4096, 128), (2048, 256)])
def test_a_generous_bound_overflows_the_grid_for_many_sequences(sequences, dim):
    for count, overflows in ((sequences * 3 // 4, False), (sequences, True)):
        case = packed([0] * (count - 1) + [1], heads=32, dim=dim)
        assert list(map(overflows_the_grid, specs(case))) == [overflows] * 2
