"""Wherever cuDNN's time grows with the declared batch x bound, that stays in proportion.

Dispatch and plan selection are real. Plans are stubs and tensors have no memory, so no GPU is used.
"""

import random
from itertools import accumulate, islice
from types import SimpleNamespace

import pytest
import torch
from harness import request_of
from streams import STREAMS

from benchmarks.workloads import Workload, draw_lengths, workloads
from cudnn_attn import _crossover, _dispatch, _selection, plan_cache
from cudnn_attn._backends import cudnn, triton
from cudnn_attn._backends.cudnn import environment
from cudnn_attn._backends.cudnn.environment import Gpu

pytestmark = pytest.mark.unpoisoned

MEASURED_FREE, CURRENT, UNRELEASED = Gpu(90, 91900), Gpu(90, 92801), Gpu(90, 99900)
PAYING_GPUS = [CURRENT, UNRELEASED, Gpu(80, 91900), Gpu(100, 92801)]
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "causal": True}
LONG = Workload([8192] * 4, **LLAMA)
SKEWED = Workload([16384] + [32] * 500, **LLAMA)
PACKS = [workload for workload in workloads(0, 1).values() if not workload.dense] + [SKEWED]


@pytest.fixture(autouse=True)
def gpu(request, fresh_state, monkeypatch):
    """Makes meta tensors count as tensors on this GPU."""
    simulated = getattr(request, "param", CURRENT)

    def build_stub(spec):
        return SimpleNamespace(from_disk=False, makers=(), bind=lambda request: None)

    def order_by_speed(request):
        return ("triton", "cudnn") if _crossover.triton_is_faster(request) else ("cudnn", "triton")

    monkeypatch.setattr(environment, "gpu", lambda device: simulated)
    monkeypatch.setattr(environment, "obstacle", lambda device: None)
    monkeypatch.setattr(triton, "_obstacle", lambda device: None)
    monkeypatch.setattr(_dispatch, "_by_speed", order_by_speed)
    monkeypatch.setattr(cudnn, "stored", lambda recipe: [])
    for backend in (cudnn, triton):
        monkeypatch.setattr(backend, "build", build_stub)
    return simulated


def select_plans(q_shape, k_shape, options, backend=None):
    """The routes of a forward and its backward."""
    q, k = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (q_shape, k_shape))
    request = request_of(q, k, k, **options)[0]
    return [_selection.route_for(each, backend) for each in (request, request.expected_backward())]


def select_packed_plans(workload, lengths_form, backend=None):
    options = {"causal": workload.causal, "window": (workload.left, None)}
    for suffix, lengths in {"": workload.lengths, "_kv": workload.cross}.items():
        if lengths:
            device = "cpu" if lengths_form == "host" else "meta"
            options[f"cu_seqlens{suffix}"] = torch.tensor([0, *accumulate(lengths)], device=device)
            options[f"max_seqlen{suffix}"] = max(lengths) if lengths_form == "max_seqlen" else None
    return select_plans(*workload.shapes()[:2], options, backend)


def get_backends(routes):
    return [route.entry.need.backend for route in routes]


def compute_rows_per_token(route):
    """Declared query rows for each token, or 0 for a plan whose time does not depend on them."""
    (recipe, sizes), q = route.entry.spec, route.request.q
    if route.entry.need.backend != "cudnn" or recipe.free_bound:
        return 0
    return sizes.sequences * sizes.seqlen_q / (q.batch * q.tokens)


@pytest.mark.parametrize(
    ("gpu", "expected_bounds"),
    [
        (MEASURED_FREE, [2**20, 2**20]),
        (CURRENT, [2**20, 8192]),
        (Gpu(90, 92400), [8192, 8192]),
        (UNRELEASED, [8192, 8192]),
        (Gpu(100, 91900), [8192, 8192]),
    ],
    indirect=["gpu"],
)
def test_a_bound_is_loose_only_where_it_was_measured_to_be_free(gpu, expected_bounds):
    routes = select_packed_plans(LONG, "max_seqlen", "cudnn")
    assert [route.entry.spec.sizes.seqlen_q for route in routes] == expected_bounds


@pytest.mark.parametrize("lengths_form", ["host", "max_seqlen", "device"])
@pytest.mark.parametrize("gpu", PAYING_GPUS, indirect=True)
def test_no_pack_declares_rows_out_of_proportion_to_its_tokens(gpu, lengths_form):
    ratios = [
        compute_rows_per_token(route)
        for workload in PACKS
        for route in select_packed_plans(workload, lengths_form)
    ]
    assert 1 <= max(ratios) <= 32


@pytest.mark.parametrize(("lengths_form", "expected"), [("max_seqlen", 1), ("device", 4)])
def test_a_few_long_sequences_stay_on_cudnn_with_no_empty_ones(lengths_form, expected):
    routes = select_packed_plans(LONG, lengths_form)
    assert get_backends(routes) == ["cudnn", "cudnn"]
    assert compute_rows_per_token(routes[1]) == expected


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (MEASURED_FREE, ["cudnn", "cudnn"]),
        (CURRENT, ["cudnn", "triton"]),
        (Gpu(80, 91900), ["triton", "triton"]),
    ],
    indirect=["gpu"],
)
def test_a_pass_that_would_pay_for_padding_goes_to_triton(gpu, expected):
    assert get_backends(select_packed_plans(SKEWED, "max_seqlen")) == expected
    assert get_backends(select_packed_plans(Workload([8192] * 64, **LLAMA), "device")) == expected


@pytest.mark.parametrize("gpu", [Gpu(80, 91900)], indirect=True)
def test_on_ampere_max_seqlen_decides_the_backend(gpu):
    workload = Workload([1024] * 64, **LLAMA)
    assert get_backends(select_packed_plans(workload, "device"))[0] == "triton"
    assert get_backends(select_packed_plans(workload, "max_seqlen"))[0] == "cudnn"


@pytest.mark.parametrize("gpu", [CURRENT, UNRELEASED], indirect=True)
def test_changing_dense_lengths_share_a_few_plans_with_little_padding(gpu):
    generator, ratios = random.Random(0), []
    for _ in range(300):
        length = generator.randint(4096, 32768)
        routes = select_plans((2, 32, length, 128), (2, 8, length, 128), {"causal": True})
        ratios += map(compute_rows_per_token, routes)
    assert 1 < max(ratios) <= 4
    assert plan_cache.stats().builds <= 16


@pytest.mark.parametrize("lengths_form", ["host", "max_seqlen", "device"])
def test_changing_packs_of_long_documents_share_a_few_plans(lengths_form):
    for seed in range(300):
        workload = Workload(draw_lengths(seed, 32768, 4000, 1, 16384), **LLAMA)
        assert compute_rows_per_token(select_packed_plans(workload, lengths_form)[1]) <= 32
    assert plan_cache.stats().builds <= 12


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [name for name, (_, _, trains, _) in STREAMS.items() if trains])
def test_forced_cudnn_builds_no_more_plans_than_a_stream_allows(name, seed):
    stream, step_count, _, max_builds = STREAMS[name]
    for step in islice(stream(seed), step_count):
        select_plans(*step, "cudnn")
    assert 2 <= plan_cache.stats().builds <= max_builds


def test_frozen_serves_any_pack_of_as_many_tokens_and_sequences():
    assert get_backends(select_packed_plans(LONG, "host")) == ["cudnn", "cudnn"]
    uneven = Workload([32000, 700, 68], **LLAMA)
    with plan_cache.frozen():
        assert select_packed_plans(uneven, "host", "cudnn")[1].entry.spec.sizes.seqlen_q == 32768
        assert compute_rows_per_token(select_packed_plans(LONG, "host")[1]) == 1


def test_frozen_gives_a_small_batch_to_triton_rather_than_an_oversized_plan():
    select_plans((16, 32, 32768, 128), (16, 8, 32768, 128), {"causal": True})
    with plan_cache.frozen():
        routes = select_plans((1, 32, 8192, 128), (1, 8, 8192, 128), {"causal": True})
    assert get_backends(routes) == ["cudnn", "triton"]
