"""What only a GPU can show: no waiting, no copies, few plans, threads, streams and large sizes."""

import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from harness import CUDNN, TORCH_GPU, TRITON, bf16_inputs, check_case, run

from cudnn_attn import Packing, plan_cache, sdpa
from cudnn_attn._backends.cudnn import placement
from cudnn_attn._verify.case import dense, make_inputs, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

pytestmark = pytest.mark.hopper

ON_GPU = [CUDNN.param(), TRITON.param(), TORCH_GPU.param()]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("target", ON_GPU)
@pytest.mark.parametrize("name", ["dense-causal", "padded-causal", "packed-cross-causal"])
@pytest.mark.smoke
def test_no_call_waits_for_the_gpu(name, target):
    case = CASES[name]
    inputs = make_inputs(case, "cuda", target.dtype)
    forms = [case.options, with_lengths_on("cuda", case.options)]
    if "cu_seqlens" in case.options:
        lengths = forms[1]["cu_seqlens"].diff()
        forms.append(
            forms[1] | {"max_seqlen": lengths.max(), "cu_seqlens": Packing.from_lengths(lengths)}
        )
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run(inputs, backend=target.backend, **options) for options in forms]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = Expected(inputs, case.options)
    for result in results:
        expected.check(result)


@pytest.mark.parametrize(
    "name", ["trap-qkv-views-gqa", "trap-qkv-views-interleaved", "dense-qkv-views"]
)
@pytest.mark.usefixtures("each_preference")
def test_views_of_one_buffer_are_not_copied_in_the_forward(name):
    case = CASES[name]
    q, k, v, _ = inputs = bf16_inputs(case)
    sdpa(q, k, v, **case.options)
    torch.cuda.reset_peak_memory_stats()
    out, lse = sdpa(q, k, v, return_lse=True, **case.options)
    temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert temporary < k.nbytes / 2
    Expected(inputs, case.options).check({"out": out, "lse": lse})


@pytest.mark.usefixtures("each_preference")
def test_a_few_plans_serve_packs_of_any_lengths():
    draw = random.Random(0)
    for _ in range(20):
        case = packed([draw.randrange(120) for _ in range(draw.randint(2, 16))], causal=True)
        inputs = bf16_inputs(case)
        Expected(inputs, case.options).check(run(inputs, **with_lengths_on("cuda", case.options)))
    entries = plan_cache._all()
    for which in ("forward", "backward"):
        offers = [entry.need.offer for entry in entries if entry.need.which == which]
        has_tight_bound = math.isfinite(offers[0].max_declared_rows)
        assert len(offers) <= (3 if has_tight_bound else 1)


@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize("dim", [64, 72])
def test_workspace_follows_the_tokens(dim):
    def peak(lengths):
        plan_cache.clear()
        case = packed(lengths, dim=dim)
        run(bf16_inputs(case), **with_lengths_on("cuda", case.options))
        return plan_cache.stats().peak_workspace_bytes

    few_tokens, one_sequence = peak([2000]), peak([8000])
    assert 0 < one_sequence < 4.2 * few_tokens
    assert peak([6992] + [16] * 63) < 1.1 * one_sequence


@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize("capacity", [256, 1])
def test_threads_on_their_own_streams(capacity):
    plan_cache.resize(capacity)
    cases = [packed([50 + 40 * i, 300], causal=True, dim=128) for i in range(4)]
    inputs = [bf16_inputs(case, seed) for seed, case in enumerate(cases)]
    torch.cuda.synchronize()

    def work(case, tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [run(tensors, **case.options) for _ in range(20 if capacity > 1 else 2)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, cases, inputs))
    for case, tensors, results in zip(cases, inputs, outcomes, strict=True):
        expected = Expected(tensors, case.options)
        for result in results:
            expected.check(result)


@pytest.mark.usefixtures("each_preference")
@pytest.mark.unpoisoned  # the poison's own kernel would give the thread a context
@pytest.mark.parametrize("dim", [64, 128])
def test_a_new_thread_has_a_handle_of_its_own_and_a_context(dim):
    from cudnn_attn._backends.cudnn.handle import current_handle

    inputs = bf16_inputs(dense(dim=dim))
    expected = sdpa(*inputs[:3])
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(sdpa, *inputs[:3]).result(), expected)
        assert pool.submit(current_handle, expected.device).result() is not current_handle(
            expected.device
        )


@pytest.mark.usefixtures("each_preference")
def test_work_goes_to_the_current_stream():
    case = CASES["packed-causal"]
    inputs = bf16_inputs(case)
    options = with_lengths_on("cuda", case.options)
    run(inputs, **options)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        results = run(late, **options)
    torch.cuda.synchronize()
    Expected(inputs, case.options).check(results)


def test_a_training_step_prints_nothing():
    program = """
import torch, cudnn_attn
x = torch.randn(300, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
for backend in ("triton", "cudnn"):
    cudnn_attn.sdpa(x, x, x, cu_seqlens=[0, 100, 250], backend=backend).sum().backward()
kept = cudnn_attn.plan(x, x, x, cu_seqlens=[0, 100, 250], backend="cudnn")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), done.stderr


def check_equal_sequences(inputs, n, form, backend=None, **promise):
    """Run causal sequences of ``n`` tokens each, and judge the first and the last."""
    if form == "packed":
        cu_seqlens = torch.arange(0, len(inputs[0]) + 1, n, dtype=torch.int32, device="cuda")
        results = run(inputs, cu_seqlens=cu_seqlens, causal=True, backend=backend, **promise)
    else:
        batches = [x.unflatten(0, (-1, n)) for x in inputs]
        results = run(batches, layout="bshd", causal=True, backend=backend)
        results = {name: x.flatten(0, 1) for name, x in results.items()}
    assert all(result.sum().isfinite() for result in results.values())
    for rows in (slice(n), slice(-n, None)):
        expected = Expected([x[rows] for x in inputs], {"cu_seqlens": [0, n], "causal": True})
        expected.check({name: result[rows] for name, result in results.items()})


def random_pack(tokens, heads, kv_heads, dim):
    torch.manual_seed(0)
    return [
        torch.randn(tokens, h, dim, device="cuda", dtype=torch.bfloat16)
        for h in (heads, kv_heads, kv_heads, heads)
    ]


@pytest.mark.usefixtures("each_preference")
def test_more_sequences_than_a_cuda_grid_has_rows():
    inputs = random_pack(70_000 * 3, 4, 2, 64)
    check_equal_sequences(inputs, 3, "packed")
    check_equal_sequences(inputs, 3, "dense")
    check_equal_sequences([x[: 65_535 * 3] for x in inputs], 3, "dense")


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize(
    ("sequences", "heads", "dim"),
    [(2**14, 32, 64), (2**12, 32, 256), (3840, 32, 128), (1920, 32, 256)],
)
def test_cudnn_on_both_sides_of_where_its_count_of_tiles_would_wrap(sequences, heads, dim):
    check_equal_sequences(random_pack(sequences * 3, heads, heads, dim), 3, "packed", "cudnn")


@pytest.mark.usefixtures("prefer_cudnn")
def test_the_most_sequences_that_cudnn_takes():
    inputs = random_pack(2**20 * 3, 1, 1, 64)
    check_equal_sequences(inputs, 3, "packed")
    assert {entry.need.backend for entry in plan_cache._all()} == {"triton"}
    check_equal_sequences(inputs, 3, "packed", "cudnn", max_seqlen=3)


@pytest.mark.usefixtures("each_preference")
def test_a_sequence_longer_than_the_usual_bound():
    tokens = 2**20 + 300
    inputs = random_pack(tokens, 2, 1, 64)
    cu_seqlens = torch.tensor([0, tokens], device="cuda")
    results = run(inputs, cu_seqlens=cu_seqlens, window=(50, 0))
    expected = Expected([x[-500:] for x in inputs], {"cu_seqlens": [0, 500], "window": (50, 0)})
    expected.exact, expected.plain_error = (
        {name: x[100:] for name, x in side.items()}
        for side in (expected.exact, expected.plain_error)
    )
    expected.check({name: result[-400:] for name, result in results.items()})


def test_tensors_and_views_past_two_to_the_31_elements():
    """One test, so that parallel workers do not each need 40 GB."""
    for form, backend in product(("packed", "dense"), ("cudnn", "triton")):
        inputs = random_pack(2**19 + 1024, 32, 8, 128)
        assert inputs[0].numel() > 2**31
        check_equal_sequences(inputs, 256, form, backend)
        del inputs
        torch.cuda.empty_cache()
        views = random_pack(2**16, 300, 1, 128)[0][:, :20].split([8, 2, 2, 8], 1)
        assert len(views[0]) * views[0].stride(0) > 2**31
        check_equal_sequences(views, 256, form, backend)
        del views
        torch.cuda.empty_cache()


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("heads_a_launch", [1, 2])
@pytest.mark.parametrize(
    "name", ["dense-mqa", "padded-cross-causal", "packed-leading-one-bhsd", "packed-cross-causal"]
)
def test_a_backward_in_parts(name, heads_a_launch, monkeypatch):
    case = CASES[name]
    elements = case.batch * max(case.tokens, case.tokens_kv or 0) * case.dim
    monkeypatch.setattr(placement, "BACKWARD_ELEMENTS", heads_a_launch * elements)
    check_case(case, CUDNN)
    assert [spec.recipe.tensors[0].heads for spec in plan_cache._entries] == [4, heads_a_launch]
