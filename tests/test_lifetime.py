"""Real plans across changing shapes, processes, CUDA graphs and shortages of memory."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch
from harness import CUDNN, bf16_inputs, check_case, run
from streams import STREAMS

from cudnn_attn import PlanMissError, _store, plan, plan_cache, sdpa
from cudnn_attn._verify.case import dense, packed, padded, with_lengths_on
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("fresh_state")]


@pytest.mark.parametrize("backend", ["cudnn", None])
@pytest.mark.parametrize("name", STREAMS)
def test_changing_shapes_are_right_and_take_few_builds(name, backend):
    stream, steps, train, most = STREAMS[name]
    torch.manual_seed(0)
    for step, (q, k, options) in enumerate(islice(stream(0), steps)):
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in (q, k, k, q)]
        given = options | {"backend": backend}
        results = run(inputs, **given) if train else {"out": sdpa(*inputs[:3], **given)}
        if step % (steps // 4) == 7:
            Expected(inputs, options).check(results)
    assert plan_cache.stats().builds <= most


@pytest.mark.parametrize(
    ("largest", "smaller"),
    [
        (packed([300] * 40, window=(200, 0)), packed([70, 9], window=(200, 0))),
        (dense(batch=5, tokens=700, causal=True), dense(batch=2, tokens=192, causal=True)),
        (padded([600] * 3, tokens=600, layout="bshd"), padded([7, 0], tokens=9, layout="bshd")),
    ],
    ids=["packed", "dense", "padded"],
)
@pytest.mark.smoke
def test_frozen_after_the_largest_batch(largest, smaller):
    run(bf16_inputs(largest), backend="cudnn", **largest.options)
    with plan_cache.frozen():
        check_case(smaller, CUDNN._replace(backend=None))  # whichever backend it would prefer
        with pytest.raises(PlanMissError, match="dtype: bfloat16 -> float16"):
            check_case(largest, CUDNN._replace(dtype=torch.float16))


@pytest.mark.parametrize("name", ["dense-causal", "padded-cross-causal", "packed-causal"])
@pytest.mark.smoke
def test_plans_come_back_from_disk_and_a_bad_file_costs_a_rebuild(name, disk):
    def builds_and_loads():
        plan_cache.clear()
        check_case(CASES[name], CUDNN)
        return plan_cache.stats().builds, plan_cache.stats().disk_loads

    assert [builds_and_loads(), builds_and_loads()] == [(2, 0), (0, 2)]
    first, second = disk.glob("*-*.plan")
    first.write_bytes(first.read_bytes()[:-100])
    key, *sizes = second.stem.split("-")
    _store.write(key, b"whole, but no plan", sizes)
    assert [builds_and_loads(), builds_and_loads()] == [(2, 0), (0, 2)]


@pytest.mark.usefixtures("prefer_cudnn")
def test_another_frontend_or_gpu_does_not_load_our_plans(disk, monkeypatch):
    qkv = bf16_inputs(dense())[:3]
    for target, value in [("cudnn.__version__", "0"), ("cudnn_attn._driver.identity", str)]:
        sdpa(*qkv)
        plan_cache.clear()
        monkeypatch.setattr(target, value)
        sdpa(*qkv)
        assert (plan_cache.stats().builds, plan_cache.stats().disk_loads) == (1, 0)


def test_ranks_start_at_once_and_a_later_process_builds_and_compiles_nothing(disk):
    program = """
import json, sys, torch
from cudnn_attn._verify.suite import CASES
from harness import CUDNN, TRITON, check_case
from cudnn_attn import plan_cache
# On a busy machine, autograd's thread can abort a process that exits just after a backward.
torch.autograd.set_multithreading_enabled(False)
for target in (CUDNN, TRITON):
    check_case(CASES["packed-cross-causal"], target)
print(json.dumps([plan_cache.stats().builds, "cudnn_attn._backends.length_kernels" in sys.modules]))
"""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(Path(__file__).parent)!r})"]
    command[-1] += program
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(subprocess.check_output, [command] * 8))
    assert max(json.loads(output)[0] for output in outputs) >= 2
    assert json.loads(subprocess.check_output(command)) == [0, False]
    assert [path.suffix for path in disk.iterdir()] == [".plan"] * 8


@pytest.mark.usefixtures("prefer_cudnn")
def test_loading_plans_does_not_disturb_other_threads(disk):
    cases = [packed([100, 200], dim=dim) for dim in (32, 64)]
    inputs = [bf16_inputs(case) for case in cases]
    plan_cache.resize(1)

    def work(case, tensors):
        outs = [sdpa(*tensors[:3], **case.options) for _ in range(20)]
        torch.cuda.synchronize()
        return outs

    with ThreadPoolExecutor(2) as pool:
        for case, tensors, outs in zip(cases, inputs, pool.map(work, cases, inputs), strict=True):
            Expected(tensors, case.options).check({"out": torch.stack(outs).amax(0)})
    assert plan_cache.stats().builds == 2


@pytest.mark.parametrize("plans", ["fresh_state", "prefer_cudnn", "general_plans"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (packed([100, 200], causal=True), packed([250, 30], tail=20, causal=True)),
        (packed([100, 200], [150, 150], dim=128), packed([299, 1], [0, 300], dim=128)),
        (padded([200, 200], causal=True), padded([3, 150], causal=True)),
    ],
    ids=["packed", "cross", "padded"],
)
def test_a_captured_step_replays_with_new_lengths_after_the_cache_is_cleared(
    before, after, plans, request
):
    request.getfixturevalue(plans)
    inputs, options = bf16_inputs(before), with_lengths_on("cuda", before.options)
    run(inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(inputs, **options)
    plan_cache.clear()
    for x, new in zip(inputs, bf16_inputs(after), strict=True):
        x.copy_(new)
    for name in set(options) - {"causal"}:
        options[name].copy_(torch.tensor(after.options[name]))
    graph.replay()
    Expected(inputs, after.options).check(results)


@pytest.mark.usefixtures("each_preference")
def test_a_plan_is_captured_with_no_warm_up():
    case = CASES["packed-cross-causal"]
    inputs = bf16_inputs(case)
    planned = plan(*inputs[:3], **with_lengths_on("cuda", case.options))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = planned.run(*inputs[:3])
    graph.replay()
    Expected(inputs, case.options).check({"out": out})


@pytest.mark.parametrize(("warm", "advice"), [(False, "run it once"), (True, "pass a GPU tensor")])
@pytest.mark.usefixtures("each_preference")
def test_a_capture_that_cannot_work_says_what_to_do(warm, advice):
    qkv = bf16_inputs(packed([100, 200]))[:3]
    if warm:
        sdpa(*qkv, cu_seqlens=[0, 100, 300])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=advice):
        sdpa(*qkv, cu_seqlens=[0, 100, 300])


@pytest.mark.usefixtures("prefer_cudnn")
def test_running_out_of_memory_raises_pytorchs_error_and_leaves_the_library_usable():
    case = packed([1000] * 30, heads=8, causal=True)
    inputs = bf16_inputs(case)
    torch.cuda.empty_cache()
    # Room for out and the gradients, and none for the backward's workspace.
    room = torch.cuda.memory_reserved() + 3.5 * inputs[0].nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            run(inputs, **case.options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    check_case(case, CUDNN)


def test_a_build_that_fails_on_a_full_gpu_is_tried_again_later(monkeypatch):
    from cudnn_attn._backends.cudnn import graph

    with monkeypatch.context() as full:
        full.setattr(graph, "_HOPPER_FORWARD", -1)
        full.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1))
        with pytest.raises(torch.OutOfMemoryError):
            check_case(CASES["packed-causal"], CUDNN)
    check_case(CASES["packed-causal"], CUDNN)
    assert all(spec.recipe.free_bound for spec in plan_cache._entries if not spec.recipe.backward)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    check_case(CASES["packed-causal"], CUDNN._replace(device="cuda:1"))
    assert torch.cuda.current_device() == 0
