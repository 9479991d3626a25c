"""sdpa among PyTorch's other features."""

import gc
import weakref

import pytest
import torch
from harness import CPU, EACH_BACKEND, run
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

from cudnn_attn import UnsupportedError, plan_cache, sdpa
from cudnn_attn._verify.arrangements import axes_swapped, off_alignment
from cudnn_attn._verify.case import dense, make_inputs, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected, differentiate
from cudnn_attn._verify.reference import reference
from cudnn_attn._verify.suite import CASES

CASE = CASES["packed-causal"]


def prepared(target, case=CASE):
    inputs = make_inputs(case, target.device, target.dtype)
    options = with_lengths_on(target.device, case.options)
    return inputs, options | {"backend": target.backend}, Expected(inputs, case.options)


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_autocast_casts_the_inputs_and_nothing_inside(target):
    inputs, options, expected = prepared(target._replace(dtype=torch.bfloat16))
    q, k, v, dout = inputs
    with torch.autocast(target.device, torch.bfloat16):
        results = run((q.float(), k.float(), v, dout), **options)
    assert [results[name].dtype for name in ("dq", "dk")] == [torch.float32] * 2
    expected.check(results | {name: results[name].bfloat16() for name in ("dq", "dk")})
    assert torch.equal(results["out"], sdpa(q, k, v, **options))


def test_autocast_leaves_float64():
    x = torch.ones(1, 1, 2, 8, dtype=torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        assert sdpa(x, x, x).dtype == torch.float64


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("lengths", [{}, {"cu_seqlens": [0, 2, 5]}])
def test_gradients_through_out_and_lse(layout, lengths):
    case = dense(batch=1, tokens=5, dim=3, layout=layout, window=(2, 1), **lengths)
    qkv = [x.requires_grad_() for x in make_inputs(case, "cpu", torch.float64)[:3]]
    assert torch.autograd.gradcheck(lambda *x: sdpa(*x, return_lse=True, **case.options), qkv)


@pytest.mark.hopper
@pytest.mark.usefixtures("prefer_cudnn")
def test_a_gradient_of_lse_is_never_dropped_on_the_gpu():
    def mixed(attention):
        def wrapper(*qkv, **options):
            out, lse = attention(*qkv, **options)
            return out + lse[..., None].to(out.dtype), lse

        return wrapper

    inputs = make_inputs(CASE, "cuda", torch.bfloat16)
    ours = mixed(lambda *qkv, **more: sdpa(*qkv, return_lse=True, **CASE.options, **more))
    Expected(inputs, CASE.options, mixed(reference)).check(differentiate(ours, *inputs))
    with pytest.raises(UnsupportedError, match="no gradient of lse"):
        differentiate(lambda *qkv: ours(*qkv, backend="cudnn"), *inputs)


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_lengths_rewritten_before_the_backward_do_not_reach_it(target):
    inputs, options, expected = prepared(target, CASES["packed-cross-causal"])

    def attention(*qkv):
        results = sdpa(*qkv, return_lse=True, **options)
        options["cu_seqlens"].zero_()
        return results

    expected.check(differentiate(attention, *inputs))


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_lengths_rewritten_between_calls_are_read_again(target):
    inputs, options, _ = prepared(target, packed([100, 200], causal=True))
    run(inputs, **options)
    options["cu_seqlens"][1] = 250
    Expected(inputs, packed([250, 50], causal=True).options).check(run(inputs, **options))


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize("name", ["packed-causal", "dense-token-major"])
@pytest.mark.parametrize("move", [axes_swapped(-2, -1), off_alignment], ids=["strides", "offset"])
def test_saved_tensors_may_come_back_elsewhere(move, name, target):
    inputs, options, expected = prepared(target, CASES[name])
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, move):
        expected.check(run(inputs, **options))


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_checkpointing_and_inference_mode(target):
    inputs, options, expected = prepared(target)
    with torch.inference_mode():
        expected.check({"out": sdpa(*inputs[:3], **options)})

    def attention(*qkv):
        return checkpoint(sdpa, *qkv, use_reentrant=False, return_lse=True, **options)

    expected.check(differentiate(attention, *inputs))


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_out_keeps_the_memory_order_of_q(target):
    for name in ("dense-full", "dense-token-major", "padded-full", "packed-full"):
        (q, k, v, _), options, _ = prepared(target, CASES[name])
        out, lse = sdpa(q, k, v, return_lse=True, **options)
        assert out.stride() == q.stride()
        assert lse.is_contiguous()


def test_the_default_device_and_dtype_do_not_matter():
    inputs, _, expected = prepared(CPU)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = run(inputs, **CASE.options)
    finally:
        torch.set_default_dtype(torch.float32)
    expected.check(results)


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("target", EACH_BACKEND)
def test_a_call_keeps_no_tensor_alive(target):
    inputs, options, _ = prepared(target)
    run([x.clone() for x in inputs], **options)  # compiles the Triton kernels
    plan_cache.clear()
    gc.disable()  # a reference cycle would hold GPU memory until some later collection
    try:
        tensors = [*inputs, *run(inputs, **options).values()]
        storages = [weakref.ref(x.untyped_storage()) for x in tensors]
        del inputs, tensors
        # Autograd's thread lets go of one backward's results when it takes up the next.
        torch.ones(1, device=target.device, requires_grad=True).sum().backward()
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


@pytest.mark.parametrize("form", [lambda n: dense(tokens=n), lambda n: packed([n])])
def test_the_torch_backend_makes_no_tensor_quadratic_in_the_tokens(form):
    def largest(tokens):
        case = form(tokens)
        with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            run(make_inputs(case, "cpu", torch.float32), **case.options)
        return max(event.self_cpu_memory_usage for event in seen.events())

    # Below these sizes, the kernel's scratch for each thread is still growing to its limit.
    assert 0 < largest(4096) <= 4 * largest(1024)
