"""``plan`` and ``Plan.run``."""

import random
from contextlib import nullcontext

import pytest
import torch
from harness import EACH_BACKEND, run

from cudnn_attn import Packing, _bounded_dict, plan, plan_cache, sdpa
from cudnn_attn._buffers import check_no_overlap
from cudnn_attn._verify.case import dense, make_inputs, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

pytestmark = pytest.mark.usefixtures("fresh_state")


def buffers_for(planned, out, lse):
    # One byte in, so that the workspace is as badly aligned as can be.
    workspace = torch.empty(planned.workspace_bytes + 1, dtype=torch.uint8, device=out.device)[1:]
    return {
        "out": torch.full_like(out, torch.nan),
        "lse": torch.full_like(lse, torch.nan),
        "workspace": workspace,
    }


def allocations(target):
    return target.backend != "torch" and torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize(
    "name",
    [
        *(
            "dense-causal",
            "dense-qkv-views",
            "dense-one-query",
            "dense-no-keys",
            "dense-dims-20-20",
        ),
        *("padded-causal", "padded-keys-only", "padded-cross-two-sided"),
        *("packed-causal", "packed-cross-causal", "packed-leading-one-bhsd", "packed-no-sequences"),
        *("scale-negative", "scale-zero", "output-scale", "trap-pointer-off-alignment"),
    ],
)
def test_run_writes_the_callers_buffers_and_allocates_nothing(name, target):
    case = CASES[name]
    inputs = make_inputs(case, target.device, target.dtype)
    expected = Expected(inputs, case.options)
    for options in (case.options, with_lengths_on(target.device, case.options)):
        planned = plan(*inputs[:3], return_lse=True, backend=target.backend, **options)
        plan_cache.clear()
        with plan_cache.frozen():
            out, lse = planned.run(*inputs[:3])
            expected.check({"out": out, "lse": lse})
            given = buffers_for(planned, out, lse)
            before = allocations(target)
            out, lse = planned.run(*inputs[:3], **given)
            assert allocations(target) == before
        assert (out is given["out"], lse is given["lse"]) == (True, True)
        expected.check({"out": out, "lse": lse})


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize(
    "form",
    [
        lambda values, device: values,
        lambda values, device: torch.tensor(values, dtype=torch.int16, device=device),
        lambda values, device: torch.tensor(values, device=device).repeat_interleave(2)[::2],
        lambda values, device: Packing(torch.tensor(values, device=device)),
        lambda values, device: Packing(values),
    ],
    ids=["list", "int16", "strided", "packing", "host-packing"],
)
@pytest.mark.smoke
def test_run_takes_any_lengths(form, target):
    inputs = make_inputs(packed([300]), target.device, target.dtype)
    even = {"cu_seqlens": [0, 100, 200, 300], "cu_seqlens_kv": [0, 100, 200, 300]}
    planned = plan(*inputs[:3], causal=True, backend=target.backend, **even)
    given = buffers_for(planned, inputs[0], inputs[0][..., 0].float())
    for of_q, of_kv in [([0, 1, 290, 290], [0, 20, 21, 300]), ([0, 250], [0, 300])]:
        lengths = {"cu_seqlens": of_q, "cu_seqlens_kv": of_kv}
        options = {name: form(values, target.device) for name, values in lengths.items()}
        before = allocations(target), plan_cache.stats().builds
        planned.run(*inputs[:3], **given, **options)
        assert (allocations(target), plan_cache.stats().builds) == before
        results = {name: given[name] for name in ("out", "lse")}
        Expected(inputs, lengths | {"causal": True}).check(results)


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize("sample", [[0, 300], [0]], ids=["one", "none"])
def test_run_takes_more_sequences_than_the_sample_had(sample, target):
    case = packed([5] * 60)
    inputs = make_inputs(case, target.device, target.dtype)
    planned = plan(*inputs[:3], cu_seqlens=sample, backend=target.backend)
    Expected(inputs, case.options).check({"out": planned.run(*inputs[:3], **case.options)})


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize("name", ["dense-causal", "padded-causal", "packed-causal"])
def test_sdpa_builds_nothing_after_plan(name, target):
    inputs = make_inputs(CASES[name], target.device, target.dtype)
    options = CASES[name].options | {"backend": target.backend}
    plan(*inputs[:3], **options)
    assert plan_cache.stats().builds == 1
    planned = plan(inputs[0].requires_grad_(), *inputs[1:3], **options)
    assert plan_cache.stats().builds == 2
    run(inputs, **options)
    assert (plan_cache.stats().builds, plan_cache.stats().hits) == (2, 2)
    assert not planned.run(*inputs[:3]).requires_grad


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_a_plan_keeps_the_autocast_that_it_was_made_under(target):
    qkv = make_inputs(CASES["packed-causal"], target.device, torch.float32)[:3]
    options = CASES["packed-causal"].options | {"backend": target.backend}
    with torch.autocast(target.device, torch.bfloat16):
        planned, expected = plan(*qkv, **options), sdpa(*qkv, **options)
    assert torch.equal(planned.run(*qkv), expected)


def test_autograd_notices_that_run_overwrote_a_saved_tensor():
    q, k, v, out = make_inputs(dense(), "cpu", torch.float32)
    loss = (out * torch.ones((), requires_grad=True)).sum()
    plan(q, k, v).run(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


X = torch.ones(6, 2, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": X[:5]}, ValueError, r"q must be .* shape \(6, 2, 8\).* with \(5, 2, 8\)"),
        ({"k": X.double()}, ValueError, "k must be torch.float32.*got torch.float64"),
        ({"v": torch.ones(6, 2, 16)[..., :8]}, ValueError, r"v must be .* strides \(16, 8, 1\)"),
        ({"v": X[None]}, ValueError, "v must be"),
        ({"q": [1]}, TypeError, "q must be a torch.Tensor"),
        ({"out": X}, ValueError, "out must not share memory"),
        ({"out": torch.ones(2, 6, 8).transpose(0, 1)}, ValueError, "out must be .* strides"),
        ({"lse": torch.ones(2, 6)}, ValueError, r"lse must be .* shape \(6, 2\)"),
        ({"workspace": torch.ones(1)}, ValueError, r"workspace must be \d+ contiguous bytes"),
        ({"cu_seqlens": [0, 7]}, ValueError, "within the 6 tokens"),
        ({"seqlens": [6]}, TypeError, "takes cu_seqlens at run time, got seqlens"),
        ({"causal": True}, TypeError, "got causal: pass that to cudnn_attn.plan"),
    ],
)
def test_run_refuses_what_was_not_planned(changes, error, message):
    planned = plan(X, X, X, cu_seqlens=[0, 6])
    with pytest.raises(error, match=message):
        planned.run(**{"q": X, "k": X, "v": X} | changes)


def test_a_plan_keeps_a_bounded_number_of_routes(monkeypatch):
    monkeypatch.setattr(_bounded_dict, "MAX_ENTRIES", 4)
    x = torch.ones(20, 1, 8)
    planned = plan(x, x, x, cu_seqlens=[0, 20])
    for count in [*range(1, 20), 1]:
        assert planned.run(x, x, x, cu_seqlens=[*range(count), 20]).allclose(x)
    assert len(planned._routes) == len(planned._requests) == 4


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize(
    ("name", "other"),
    [("out", "q"), ("lse", "k"), ("workspace", "v"), ("out", "lse"), ("out", "workspace")],
)
def test_run_refuses_buffers_that_partly_overlap_and_writes_nothing(name, other, target):
    memory = torch.ones(6, 2**16, device=target.device, dtype=target.dtype)
    rows = dict(zip(("q", "k", "v", "out", "lse", "workspace"), memory, strict=True))
    rows[name] = rows[other][8:]
    buffers = {key: rows[key][:768].view(6, 2, 64) for key in ("q", "k", "v", "out")}
    buffers |= {
        "lse": rows["lse"].view(torch.float32)[:12].view(6, 2),
        "workspace": rows["workspace"],
    }
    planned = plan(*map(buffers.get, "qkv"), cu_seqlens=[0, 6], backend=target.backend)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} must not share memory with {other}"):
            planned.run(**buffers)
    assert (memory == 1).all()


def test_an_overlap_is_found_exactly_where_a_byte_is_shared():
    generator, memory = random.Random(0), torch.zeros(400, dtype=torch.int16)
    outcomes = set()
    for _ in range(500):
        shape = [generator.randint(1, 4) for _ in range(3)]
        strides = [generator.choice([0, 1, 2, 7, 20, 31]) for _ in range(3)]
        offset, start, size = (generator.randint(1, limit) for limit in (30, 200, 12))
        indices = torch.arange(400).as_strided(shape, strides, offset)
        expected = bool(((2 * indices + 1 >= start) & (2 * indices < start + size)).any())
        outcomes.add(expected)
        with pytest.raises(ValueError, match="share") if expected else nullcontext():
            check_no_overlap(
                {"out": (memory.data_ptr() + start, size)},
                {"q": memory.as_strided(shape, strides, offset)},
            )
    assert outcomes == {False, True}
