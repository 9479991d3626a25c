"""The GPU tells later calls of a long sequence that the mean length hides."""

import pytest
import torch
from harness import KERNELS, request_of

from cudnn_attn import _crossover, _dispatch, _sightings, explain, plan_cache, sdpa
from cudnn_attn._verify.case import make_inputs, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected

pytestmark = pytest.mark.usefixtures("fresh_state", "unseen_lengths")

FEW = {"heads": 1, "kv_heads": 1, "dim": 16}
SKEWED, EVEN = packed([100] + [1] * 20, **FEW), packed([6] * 20 + [0], **FEW)


def call(case, **options):
    inputs = make_inputs(case, KERNELS.device, KERNELS.dtype)
    options |= with_lengths_on(KERNELS.device, case.options)
    Expected(inputs, case.options).check({"out": sdpa(*inputs[:3], **options)})
    return request_of(*inputs[:3], **options)[0]


def test_a_skewed_pack_is_posted_for_calls_with_its_counts_until_another_comes():
    request = call(SKEWED, backend="triton")
    assert _sightings.latest(request) == (83, 100, 120, 21)
    assert _crossover.load_of(request.expected_backward())[2::2] == (83, 100)
    assert _sightings.latest(request._replace(sequences=22)) is None
    assert call(EVEN, backend="triton") == request
    assert _sightings.latest(request) is None


def test_deterministic_mode_ignores_it(deterministic):
    assert _sightings.latest(call(SKEWED, backend="triton")) is None


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
def test_a_remembered_route_gives_way(monkeypatch):
    call(EVEN, backend="triton")
    monkeypatch.setattr(
        _dispatch,
        "_by_speed",
        lambda request: ["torch" if _sightings.latest(request) else "triton"],
    )
    for case in (EVEN, SKEWED, SKEWED):
        call(case)
    assert {entry.need.backend: entry.uses for entry in plan_cache._all()} == {
        "triton": 3,
        "torch": 1,
    }


@pytest.mark.hopper
def test_one_long_sequence_among_short_ones_moves_to_cudnn_and_back():
    x = torch.randn(16384, 16, 128, device="cuda", dtype=torch.bfloat16)
    for lengths, backend in (([8192] + [16] * 512, "cudnn"), ([32] * 512 + [0], "triton")):
        cu_seqlens = torch.tensor([0, *lengths], device="cuda").cumsum(0)
        assert explain(x, x, x, cu_seqlens=cu_seqlens).forward != backend
        sdpa(x, x, x, cu_seqlens=cu_seqlens)
        torch.cuda.synchronize()
        assert explain(x, x, x, cu_seqlens=cu_seqlens).forward == backend
