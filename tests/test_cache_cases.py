"""The suite's cases for KV caches, on every backend."""

import pytest
import torch
from harness import CPU, CUDNN, KERNELS, TORCH_GPU, TRITON, check_case, check_forward, reasons_for

from cudnn_attn._backends.triton import cache_plan
from cudnn_attn._verify.cache_cases import CACHE_CASES
from cudnn_attn._verify.case import MaskKind, cached, dense
from cudnn_attn._verify.option_cases import EVERY_OPTION


def shares_a_batch_axis(case):
    return case.form != "packed" and not case.pages


@pytest.mark.parametrize("target", [CPU.param(), TORCH_GPU.param()])
@pytest.mark.parametrize("name", CACHE_CASES)
def test_case_on_torch(name, target):
    check_case(CACHE_CASES[name], target)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CACHE_CASES
        if name.startswith(("mixed-paged", "mixed-head", "speculative-paged"))
    ],
)
def test_the_torch_backend_needs_no_lengths_on_the_host(name, unseen_lengths):
    check_case(CACHE_CASES[name], CPU)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CACHE_CASES)
def test_case_on_triton(name):
    case = CACHE_CASES[name]
    check_forward(case, TRITON)
    reasons = " ".join(reasons_for(case, TRITON))
    assert ("has no backward" not in reasons) == shares_a_batch_axis(case)
    if not reasons:
        check_case(case, TRITON)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CACHE_CASES)
def test_cudnn_serves_plain_unpaged_caches_and_refuses_the_rest(name):
    case = CACHE_CASES[name]
    plain = shares_a_batch_axis(case) and "kv_start" not in case.options
    assert ("is not used for block_table" not in " ".join(reasons_for(case, CUDNN))) == plain
    if plain:
        check_case(case, CUDNN)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@pytest.mark.parametrize("name", ["decode-paged", "mixed-paged", "mixed-paged-dims-256-256"])
def test_case_on_triton_in_other_dtypes(name, dtype):
    check_forward(CACHE_CASES[name], TRITON._replace(dtype=dtype))


@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("name", ["mixed-head-major-every-option", "decode-paged-every-option"])
def test_a_backward_on_torch_follows_a_forward_on_the_kernels(name):
    check_case(CACHE_CASES[name], TRITON._replace(backend=None))


FEW = {"heads": 2, "kv_heads": 1, "dim": 16}
SMALL = {
    "decode": cached(1, [150, 0, 1, 40], **FEW),
    "decode-paged": cached(1, [150, 0, 40], page=7, layout="bshd", window=(90, 0), **FEW),
    "speculative": cached([3, 0, 2], [140, 9, 1], causal=True, kv_start=[9, 0, 0], **FEW),
    "packed-decode": cached([1, 1, 0], [70, 9, 5], pack=True, spare=0, page=4, **FEW),
    "mixed": cached([40, 0, 1], [100, 9, 130], pack=True, causal=True, **FEW | {"heads": 3}),
    "mixed-paged": cached(
        [35, 1], [30, 140], pack=True, page=16, causal=True, kv_start=[0, 20], **FEW, **EVERY_OPTION
    ),
    "masked": cached(2, [150, 30], kv_start=[21, 3], mask=MaskKind("bqk", torch.bool), **FEW),
}


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("name", SMALL)
def test_small_case_on_the_kernels(name, monkeypatch):
    monkeypatch.setattr(cache_plan, "PROGRAMS", 7)
    monkeypatch.setattr(cache_plan, "FEWEST_KEYS", 16)  # so that some shares get no step at all
    check_forward(SMALL[name], KERNELS)


@pytest.mark.parametrize("mask", [None, MaskKind("hqk", learned=True)], ids=["plain", "masked"])
def test_left_padding_on_the_general_kernels(mask):
    check_case(dense(tokens=50, kv_start=[21, 50], causal=True, mask=mask, **FEW), KERNELS)
