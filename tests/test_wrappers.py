"""Tensors whose values do not lie at their address, which must never reach a kernel."""

import pytest
import torch
from harness import CPU, CUDNN, KERNELS, TRITON, inputs_for, options_for, run
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

from cudnn_attn import _ops, append_kv, plan, sdpa
from cudnn_attn._verify.case import MaskKind, cached, dense, with_lengths_on

pytestmark = pytest.mark.unpoisoned

TARGETS = [CPU.param(), CUDNN.param(pytest.mark.hopper), TRITON.param()]


@pytest.fixture(autouse=True)
def _every_launch_gets_addresses(monkeypatch):
    """PyTorch's own operators would cope on the CPU."""
    launch = _ops.launch

    def checked(route, sequences, tensors, *others):
        lengths = [side.values for side in sequences if side]
        assert all(x.data_ptr() for x in (*tensors.values(), *lengths))
        launch(route, sequences, tensors, *others)

    monkeypatch.setattr(_ops, "launch", checked)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
@pytest.mark.parametrize("result", [0, 1])
def test_the_lazy_zeros_that_sgn_sends_back(result, target):
    q, k, v, _ = inputs_for(dense(), target)
    results = sdpa(q.requires_grad_(), k, v, return_lse=True, backend=target.backend)
    results[result].sgn().sum().backward()
    assert not q.grad.any()


@pytest.mark.parametrize("target", TARGETS)
def test_a_gradient_and_saved_tensors_that_come_from_a_collective(target):
    inputs = inputs_for(dense(tokens=20), target)
    wanted = run(inputs, backend=target.backend)
    qkv = [x.detach().requires_grad_() for x in inputs[:3]]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, AsyncCollectiveTensor):
        out = sdpa(*qkv, backend=target.backend)
    got = torch.autograd.grad(out, qkv, AsyncCollectiveTensor(inputs[3]))
    assert_same(got, [wanted[name] for name in ("dq", "dk", "dv")])


@pytest.mark.usefixtures("unseen_lengths")
@pytest.mark.parametrize("name", ["seqlens", "seqlens_kv", "kv_start"])
def test_lengths_that_come_from_a_collective(name):
    qkv = inputs_for(dense(batch=2, tokens=20), KERNELS)[:3]
    lengths = torch.tensor([5, 9], device=KERNELS.device)
    both = AsyncCollectiveTensor(lengths), lengths
    assert_same(*(sdpa(*qkv, backend="triton", **{name: x}) for x in both))


def test_other_wrappers_are_refused_by_name():
    x, lengths = torch.ones(1, 2, 4, 8), torch.tensor([3])
    calls = {
        "seqlens": lambda: sdpa(x, x, x, seqlens=TwoTensor(lengths, lengths)),
        "block_table": lambda: append_kv(
            x, x, x, x, seqlens_kv=[4], block_table=TwoTensor(lengths[None], lengths[None])
        ),
        "out": lambda: plan(x, x, x).run(x, x, x, out=TwoTensor(x, x)),
        "workspace": lambda: plan(x, x, x).run(x, x, x, workspace=TwoTensor(x, x)),
        "the gradient of out": lambda: sdpa(x.clone().requires_grad_(), x, x).backward(
            TwoTensor(x, x)
        ),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"^{name} must be a plain tensor, got a TwoTensor"):
            call()


def negated_lazily(x):
    """The same values, over memory that holds their negatives."""
    return torch._neg_view(-x)


FEW = {"heads": 2, "kv_heads": 1, "dim": 16}
SCORED = dense(batch=1, tokens=16, mask=MaskKind("hqk"), slopes="per head", sinks="fixed", **FEW)
PAGED = cached([2, 1], [20, 9], page=4, kv_start=[3, 1], sinks="fixed", **FEW)


@pytest.mark.parametrize("target", [KERNELS, CUDNN.param(pytest.mark.hopper)])
@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "dout"])
def test_an_input_that_is_negated_lazily(index, target):
    inputs = list(inputs_for(dense(batch=1, tokens=20, **FEW), target))
    wanted = run(inputs, backend=target.backend)
    inputs[index] = negated_lazily(inputs[index])
    assert_same(run(inputs, backend=target.backend), wanted)


@pytest.mark.usefixtures("unseen_lengths")
@pytest.mark.parametrize("case", [SCORED, PAGED], ids=["scored", "paged"])
def test_options_that_are_negated_lazily(case):
    qkv = inputs_for(case, KERNELS)[:3]
    options = with_lengths_on(KERNELS.device, options_for(case, KERNELS)) | {"backend": "triton"}
    options["sinks"] = options["sinks"].float()  # so that no cast copies it
    wanted, planned = sdpa(*qkv, **options), plan(*qkv, **options)
    for name, x in options.items():
        if isinstance(x, torch.Tensor):
            negated = {name: negated_lazily(x)}
            assert_same(sdpa(*qkv, **options | negated), wanted)
            if name != "attn_mask":
                assert_same(planned.run(*qkv, **negated), wanted)


def test_appending_keys_and_values_that_are_negated_lazily():
    caches, new = torch.randn(2, 2, 1, 2, 4, 16, device=KERNELS.device)
    append_kv(*caches, *map(negated_lazily, new), seqlens_kv=[4])
    assert_same(caches, new)


@pytest.mark.parametrize("name", ["q", "out", "k_cache", "v_cache"])
def test_a_negated_view_is_refused_where_no_copy_would_do(name):
    x = torch.ones(1, 2, 4, 8)
    call, given = plan(x, x, x).run, {"q": x, "k": x, "v": x}
    if "cache" in name:
        call, given = append_kv, {"k_cache": x, "v_cache": x, "k": x, "v": x, "seqlens_kv": [4]}
    with pytest.raises(ValueError, match=f"^{name} must not be a negated view"):
        call(**given | {name: negated_lazily(x)})
