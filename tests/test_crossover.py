"""Which fast backend a call is judged to be faster on. The times are in docs/performance.md."""

from itertools import accumulate

import pytest
import torch
from harness import checked_call, request_of

from cudnn_attn._crossover import triton_is_faster
from cudnn_attn._verify.suite import CASES

SKEWED = [16384] + [32] * 512


def choices(q, k=None, *, on_gpu=False, **options):
    q, k = (torch.empty(shape, device="meta").bfloat16() for shape in (q, k or q))
    if on_gpu:
        options["cu_seqlens"] = torch.tensor(options["cu_seqlens"], device="meta")
    request = request_of(q, k, k, **options)[0]
    passes = request, request.expected_backward()
    return ["triton" if triton_is_faster(each) else "cudnn" for each in passes]


def pack(lengths, **options):
    tokens, cu_seqlens = sum(lengths), [0, *accumulate(lengths)]
    return choices((tokens, 32, 128), (tokens, 8, 128), cu_seqlens=cu_seqlens, **options)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("length", "expected"),
    [(16, ["triton", "triton"]), (512, ["cudnn", "triton"]), (8192, ["cudnn", "cudnn"])],
)
def test_each_pass_of_a_pack_goes_by_its_lengths(length, expected, on_gpu):
    assert pack([length] * (32768 // length), causal=True, on_gpu=on_gpu) == expected


def test_one_long_sequence_among_short_ones_shows_in_host_lengths_or_in_a_promise():
    assert pack(SKEWED) == pack(SKEWED, on_gpu=True, max_seqlen=16384) == ["cudnn", "cudnn"]


def test_a_narrow_window_makes_long_sequences_short():
    assert pack([8192] * 4, window=(32, 0))[1] == "triton"


def test_one_kv_head_is_judged_as_its_shares_are():
    cu_seqlens = [0, *accumulate([3000, *[500] * 26])]
    one, six = (choices((16000, 48, 128), (16000, n, 128), cu_seqlens=cu_seqlens) for n in (1, 6))
    assert one == six == ["cudnn", "triton"]


def test_a_tiny_call_takes_the_cheaper_launch():
    assert choices((4, 12, 64, 64)) == ["triton", "triton"]


@pytest.mark.parametrize(("batch", "expected"), [(1, "triton"), (64, "cudnn")])
def test_decoding_shares_out_keys_only_where_tiles_are_few(batch, expected):
    assert choices((batch, 32, 1, 128), (batch, 8, 8192, 128))[0] == expected


@pytest.mark.parametrize("name", [name for name in CASES if "-no-" in name])
def test_an_empty_batch_is_judged_without_error(name):
    request = checked_call(CASES[name], "cpu")[0]
    assert triton_is_faster(request)
    assert triton_is_faster(request.expected_backward())
