"""A call that was seen before skips its checks. One that differs in anything must not."""

import pytest
import torch
from harness import bf16_inputs
from torch.utils.flop_counter import FlopCounterMode

from cudnn_attn import Packing, _api, plan_cache, sdpa
from cudnn_attn._verify.cache_cases import CACHE_CASES
from cudnn_attn._verify.case import Case, with_lengths_on
from cudnn_attn._verify.judge import Expected

pytestmark = pytest.mark.usefixtures("fresh_state")

X = torch.randn(1, 6, 6, 8, generator=torch.Generator().manual_seed(0))
CALL = {"q": X, "k": X, "v": X, "layout": "bshd", "causal": True, "window": (1, 0), "scale": 1.0}


def test_a_repeated_call_is_not_parsed_again_and_counts_as_a_hit(monkeypatch):
    first = sdpa(**CALL)
    monkeypatch.delattr(_api, "parse_batch")
    assert torch.equal(sdpa(**CALL), first)
    assert plan_cache.stats().hits == 1


@pytest.mark.parametrize(
    "change",
    [
        {"q": X.transpose(1, 2)},
        {"v": X[..., :4]},
        {"layout": "bhsd"},
        {"window": (2, 0)},
        {"window": None, "causal": False},
        {"scale": -1.0},
        {"output_scale": 2},
        {"seqlens": [3]},
        {"cu_seqlens": Packing([0, 2, 6])},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_call_that_differs_gets_its_own_result(change):
    alone = sdpa(**CALL | change)
    plan_cache.clear()
    sdpa(**CALL)
    for _ in range(2):
        out = sdpa(**CALL | change)
        assert torch.equal(out, alone)
        assert out.stride() == alone.stride()


@pytest.mark.parametrize(
    "change",
    [
        {"causal": 1.0},
        {"scale": True},
        {"window": (1.0, 0)},
        {"window": (True, False)},
        {"output_scale": True},
        {"dropout_p": False},
        {"max_seqlen": 5},
        {"k": X.double()},
        {"v": X.to("meta")},
    ],
    ids=lambda change: "-".join(change),
)
def test_bad_input_that_equals_good_input_is_still_refused(change):
    sdpa(**CALL)
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        sdpa(**CALL | change)


def test_packings_with_the_same_summary_keep_their_own_lengths():
    for cu_seqlens in ([0, 2, 6], [0, 4, 6]):
        out = sdpa(**CALL, cu_seqlens=Packing(cu_seqlens))
        assert torch.equal(out, sdpa(**CALL, cu_seqlens=cu_seqlens))


def test_autocast_applies_to_a_call_that_was_seen_without_it():
    sdpa(**CALL)
    with torch.autocast("cpu", torch.bfloat16):
        assert sdpa(**CALL).dtype == torch.bfloat16


@pytest.mark.gpu
def test_a_repeated_call_over_a_cache_reads_its_terms_however_they_lie():
    case = CACHE_CASES["mixed-paged-left-padded"]
    inputs, options = bf16_inputs(case), with_lengths_on("cuda", case.options)
    options["sinks"] = torch.tensor([1.0, -1, 2, 0], device="cuda")
    expected = Expected(inputs, case.options | {"sinks": options["sinks"]})
    strided = {name: options[name].repeat_interleave(2)[::2] for name in ("kv_start", "sinks")}
    for change in ({}, {}, *({name: x} for name, x in strided.items())):
        expected.check({"out": sdpa(*inputs[:3], **options | change)})


@pytest.mark.gpu
def test_repeated_padded_calls_keep_each_side_s_lengths_apart():
    inputs = bf16_inputs(Case(tokens=70))
    a, b = torch.tensor([[70, 3], [20, 41]], device="cuda")
    sides = (a, a), (a, b), (b, a), (a, None), (None, a), (b, b)
    for of_q, of_kv in sides * 2:
        options = {"seqlens": of_q, "seqlens_kv": of_kv, "causal": True}
        check_against_lists(inputs, options)


@pytest.mark.gpu
def test_a_repeated_step_reads_the_same_addresses_with_other_widths_and_strides():
    q, k, v, dout = bf16_inputs(Case(batch=4, tokens=1, tokens_kv=16))
    inputs = q[:2], k, v, dout[:2]
    keys = torch.tensor([20, 0, 30, 0], dtype=torch.int32, device="cuda")
    table = torch.tensor([[0, 1], [2, 3]], device="cuda")
    for lengths in (keys[:2], keys.view(torch.int64)) * 2:
        for pages in (table, table.T):
            options = {"seqlens_kv": lengths, "block_table": pages}
            check_against_lists(inputs, options)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_operator_shares_shortcuts_only_with_calls_that_mean_the_same(device):
    q, k = (torch.randn(2, 2, n, 16, device=device) for n in (5, 9))
    lengths = torch.tensor([3, 5], device=device)
    calls = [
        {},
        {"causal": True},
        {"causal": True, "align": "top_left"},
        {"window": (1, 2), "softcap": 1.0},
        {"seqlens_kv": lengths},
        {"seqlens_kv": lengths, "seqlens": lengths},
        {"kv_start": lengths},
        {"sinks": torch.ones(2, device=device)},
    ]
    wanted = [sdpa(q, k, k, return_lse=True, **options)[0] for options in calls]
    for options, out in zip(calls * 2, wanted * 2, strict=True):
        with FlopCounterMode(display=False):  # any dispatch mode takes the operator
            assert torch.equal(sdpa(q, k, k, **options), out)
        assert torch.equal(sdpa(q, k, k, **options), out)


def check_against_lists(inputs, options):
    lists = {
        k: x.tolist() if torch.is_tensor(x) else x for k, x in options.items() if x is not None
    }
    Expected(inputs, lists).check({"out": sdpa(*inputs[:3], **options)})
