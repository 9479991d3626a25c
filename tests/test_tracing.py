"""torch.compile, torch.export, fake tensors and dispatch modes."""

import io
from dataclasses import replace
from unittest import mock

import pytest
import torch
from harness import CPU, CUDNN, EACH_BACKEND
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint, flop_counter

from cudnn_attn import Packing, explain, plan_cache, sdpa
from cudnn_attn._verify.case import cached, dense, make_inputs, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected, differentiate
from cudnn_attn._verify.suite import CASES

pytestmark = pytest.mark.unpoisoned

AUTOMATIC = CUDNN._replace(backend=None)
TARGETS = [CPU.param(), AUTOMATIC.param(pytest.mark.hopper)]
VARIED = [
    *("dense-causal", "dense-qkv-views", "dense-one-query", "dense-no-keys", "dense-dims-64-128"),
    *("padded-causal", "padded-keys-only", "packed-cross-two-sided", "packed-leading-one-bhsd"),
    *("scale-negative", "output-scale", "trap-qkv-views-gqa"),
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def check(attention, case, target, **options):
    """``attention`` returns ``out`` alone, as a model's layer does."""
    inputs = make_inputs(case, target.device, target.dtype)
    results = differentiate(lambda *qkv: (attention(*qkv, **options), inputs[3]), *inputs)
    del results["lse"]
    Expected(inputs, case.options).check(results)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", VARIED)
def test_sdpa_traces_whole(name, target):
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    check(compiled, CASES[name], target, **with_lengths_on(target.device, CASES[name].options))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["padded-causal", "packed-leading-one-bhsd"])
def test_lse_and_lengths_as_lists_trace_too(name, target):
    case = CASES[name]
    inputs = make_inputs(case, target.device, target.dtype)
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    out, lse = compiled(*inputs[:3], return_lse=True, **case.options)
    Expected(inputs, case.options).check({"out": out, "lse": lse})


def test_a_compiled_gradient_flows_through_lse():
    qkv = [
        x.requires_grad_() for x in make_inputs(dense(tokens=3, dim=2), "cpu", torch.float64)[:3]
    ]
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    assert torch.autograd.gradcheck(lambda *qkv: compiled(*qkv, return_lse=True), qkv)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["tensor", "packing", "packing-inside", "bhsd", "bshd"])
def test_inductor_compiles_once_for_all_shapes(form, target):
    def layer(q, k, v, lengths=None, longest=None, layout=None):
        lengths = Packing(lengths) if form == "packing-inside" else lengths
        options = {"causal": True, "window": (40, 0), "scale": 0.2, "layout": layout}
        return sdpa(q * 1, k, v, cu_seqlens=lengths, max_seqlen=longest, **options) * 1

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([50, 20, 30, 7, 9], [300] + [5] * 20, [3, 11], [129, 0, 64]):
        options = {"causal": True, "window": (40, 0), "scale": 0.2}
        if form in ("bhsd", "bshd"):
            case = dense(batch=len(lengths), tokens=sum(lengths), layout=form, **options)
            check(compiled, case, target, layout=form)
            continue
        given = Packing.from_lengths(lengths, target.device)
        given = given if form == "packing" else given.cu_seqlens
        check(compiled, packed(lengths, **options), target, lengths=given, longest=max(lengths))
    assert counter.frame_count == 1


@pytest.mark.parametrize("target", TARGETS)
def test_lengths_rewritten_before_a_compiled_backward_do_not_reach_it(target):
    case = CASES["packed-causal"]
    options = with_lengths_on(target.device, case.options)
    compiled = torch.compile(sdpa, fullgraph=True)

    def attention(*qkv):
        out = compiled(*qkv, **options)
        options["cu_seqlens"].zero_()
        return out

    check(attention, case, target)


@pytest.mark.parametrize("target", TARGETS)
def test_autocast_applies_when_compiled(target):
    qkv = make_inputs(dense(), target.device, torch.float32)[:3]
    with torch.autocast(target.device, torch.bfloat16):
        compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*qkv), sdpa(*qkv))


def test_bad_lengths_on_the_host_raise_when_compiled_code_runs():
    x = torch.ones(6, 1, 8)
    with pytest.raises(ValueError, match="cu_seqlens must never decrease"):
        torch.compile(sdpa, fullgraph=True, backend="aot_eager")(x, x, x, cu_seqlens=[0, 4, 2])


@pytest.mark.hopper
@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize("form", ["tensor", "packing", "dense"])
@pytest.mark.smoke
def test_reduce_overhead_replays_with_new_lengths(form):
    def layer(q, k, v, lengths=None):
        return sdpa(q * 1, k, v, cu_seqlens=lengths, causal=True) * 1

    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead", dynamic=form == "dense")
    for step in range(18):
        torch.compiler.cudagraph_mark_step_begin()
        if form == "dense":
            check(compiled, dense(tokens=100 + step // 3, causal=True), AUTOMATIC)
            continue
        lengths = [10 + 9 * step, 290 - 9 * step]
        given = Packing.from_lengths(lengths, "cuda")
        given = given if form == "packing" else given.cu_seqlens
        check(compiled, packed(lengths, causal=True), AUTOMATIC, lengths=given)
    assert not counters["inductor"]["cudagraph_skips"]
    stats = plan_cache.stats()
    assert stats.hits + stats.misses < 2 * 18  # a replay asks for no plan


class Layer(torch.nn.Module):
    def forward(self, q, k, v, cu_seqlens=None):
        return sdpa(q, k, v, cu_seqlens=cu_seqlens, causal=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", ["packed", "dense"])
def test_an_exported_program_is_saved_and_takes_other_shapes(form, strict, target):
    def arguments(case):
        lengths = with_lengths_on(target.device, case.options).get("cu_seqlens")
        return *make_inputs(case, target.device, target.dtype)[:3], lengths

    tokens = torch.export.Dim("tokens", min=2)
    if form == "packed":
        sample, other = packed([30, 20]), CASES["packed-causal"]
        dynamic = [{0: tokens}] * 3 + [{0: torch.export.Dim("totals", min=2)}]
    else:
        sample, other, dynamic = dense(tokens=9), CASES["dense-causal"], [{2: tokens}] * 3 + [None]
    program = torch.export.export(Layer(), arguments(sample), dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    check(lambda *qkv: loaded(*qkv, arguments(other)[3]), other, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["dense-token-major", "padded-cross-causal", "packed-causal"])
def test_opcheck(name, target):
    calls = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "cudnn_attn":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    inputs = [x.nan_to_num() for x in make_inputs(CASES[name], target.device, target.dtype)]
    options = with_lengths_on(target.device, CASES[name].options)
    with Record():
        differentiate(lambda *qkv: sdpa(*qkv, return_lse=True, **options), *inputs)
    assert [operator._opname for operator, _ in calls[-2:]] == ["attention", "attention_backward"]
    for operator, args in calls:
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        if operator._opname == "attention":
            args[:3] = [x.requires_grad_() for x in args[:3]]
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["meta", "fake"])
@pytest.mark.parametrize("name", VARIED)
@pytest.mark.usefixtures("fresh_state")
def test_tensors_without_memory_get_the_real_shapes_and_strides(name, kind):
    def geometry(results):
        return [
            (x.shape, x.dtype, [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1])
            for x in results.values()
            if x.numel()
        ]

    def attention(*qkv):
        return sdpa(*qkv, return_lse=True, **CASES[name].options)

    def like(x, device):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    inputs = make_inputs(CASES[name], "cpu", torch.float16)
    if kind == "meta":
        results = differentiate(attention, *(like(x, "meta") for x in inputs))
    else:
        with FakeTensorMode():
            results = differentiate(attention, *(like(x, "cpu") for x in inputs))
    assert plan_cache.stats().misses == 0
    assert geometry(results) == geometry(differentiate(attention, *inputs))


def test_meta_tensors_get_the_usual_errors():
    x = torch.ones(1, 3, 4, 8, device="meta")
    with pytest.raises(ValueError, match="heads of q must be a multiple"):
        sdpa(x, x[:, :2], x[:, :2])


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.usefixtures("fresh_state")
def test_selective_checkpointing_can_keep_the_attention(target):
    case = CASES["packed-causal"]
    options = with_lengths_on(target.device, case.options) | {"backend": target.backend}
    kept = [torch.ops.cudnn_attn.attention.default]

    def attention(*qkv):
        return checkpoint.checkpoint(
            lambda *qkv: sdpa(*qkv, **options),
            *qkv,
            use_reentrant=False,
            context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(kept),
        )

    check(attention, case, target)
    assert (plan_cache.stats().misses, plan_cache.stats().hits) == (2, 0)


@pytest.mark.parametrize("target", TARGETS)
def test_the_operator_is_dispatched_once_when_compiled_code_runs(target):
    inputs = make_inputs(dense(), target.device, target.dtype)
    compiled = torch.compile(lambda *qkv: sdpa(*qkv, return_lse=True))
    differentiate(compiled, *inputs)
    with mock.patch.object(torch._ops.OpOverload, "redispatch", side_effect=AssertionError):
        Expected(inputs, {}).check(differentiate(compiled, *inputs))


def test_a_wrapper_tensor_gets_the_operator_and_explain_refuses_it():
    q, k, v, other = make_inputs(dense(), "cpu", torch.float32)
    out = sdpa(TwoTensor(q, other), k, v)
    assert torch.equal(out.a, sdpa(q, k, v))
    assert torch.equal(out.b, sdpa(other, k, v))
    with pytest.raises(TypeError, match="q must be a plain tensor, got a TwoTensor"):
        explain(TwoTensor(q, other), k, v)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


def attend_and_unpack(x, cu_seqlens):
    packing = Packing(cu_seqlens)
    return packing.unpack(sdpa(x, x, x, cu_seqlens=packing))


def attend_through_mask(x, cu_seqlens):
    packing = Packing.from_mask(torch.arange(9) < cu_seqlens.diff()[:, None])
    rows = packing.pack(x.expand(2, *x.shape))
    return packing.unpack(sdpa(rows, rows, rows, cu_seqlens=packing))


DATA_DEPENDENT = {
    "max_seqlen": lambda x, c: sdpa(x, x, x, cu_seqlens=c, max_seqlen=c.diff().max().item()),
    "unpack": attend_and_unpack,
    "pack": attend_through_mask,
    "position_ids": lambda x, c: Packing(c).position_ids(),
}


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_sizes_that_depend_on_the_lengths_stay_symbolic(name, tracer):
    function, x, sample = DATA_DEPENDENT[name], torch.randn(9, 2, 8), torch.tensor([0, 4, 9])
    if tracer == "compile":
        traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    else:
        strict = tracer == "strict export"
        traced = torch.export.export(Function(function), (x, sample), strict=strict).module()
    for cu_seqlens in (sample, torch.tensor([0, 7, 8])):
        torch.testing.assert_close(traced(x, cu_seqlens), function(x, cu_seqlens))


def test_causal_may_be_a_comparison_of_symbolic_sizes():
    def attend(x):
        return sdpa(x, x, x, causal=x.shape[2] > 5)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (9, 4, 7):
        x = torch.randn(1, 2, length, 8)
        torch.testing.assert_close(compiled(x), attend(x))


def test_a_packing_from_inference_mode_serves_compiled_training():
    with torch.inference_mode():
        packing = Packing.from_mask(torch.tensor([[1, 1, 0], [1, 1, 1]]))

    def attend(x):
        return packing.unpack(sdpa(x, x, x, cu_seqlens=packing))

    x = torch.randn(5, 2, 8, requires_grad=True)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, attend)))


@pytest.mark.parametrize(
    ("case", "lengths"),
    [
        (dense(tokens=7, tokens_kv=9, layout="bshd"), [(7, 9)] * 2),
        (packed([3, 8], causal=True), [(3, 3), (8, 8)]),
        (packed([3, 8], [5, 2]), [(3, 5), (8, 2)]),
        (cached([3, 8], [5, 20], pack=True, page=4), [(3, 5), (8, 20)]),
    ],
    ids=["dense", "packed", "cross", "paged"],
)
def test_flop_counts_equal_pytorchs(case, lengths):
    q, k, v, _ = make_inputs(replace(case, dim_v=32), "cpu", torch.float32)
    expected_forward = expected_backward = 0
    for queries, keys in lengths:
        shapes = (1, 4, queries, 64), (1, 4, keys, 64), (1, 4, keys, 32)
        expected_forward += flop_counter.sdpa_flop_count(*shapes)
        expected_backward += flop_counter.sdpa_backward_flop_count((1, 4, queries, 32), *shapes)
    with flop_counter.FlopCounterMode(display=False) as counter:
        out = sdpa(q.requires_grad_(), k, v, **case.options)
        assert counter.get_total_flops() == expected_forward
        out.sum().backward()
    assert counter.get_total_flops() == expected_forward + expected_backward


def test_a_compiled_pack_refuses_rows_that_are_too_short():
    compiled = torch.compile(lambda x, c: Packing(c).pack(x), fullgraph=True, backend="aot_eager")
    x = torch.arange(6).view(2, 3)
    assert compiled(x, torch.tensor([0, 1, 4])).tolist() == [0, 3, 4, 5]
    with pytest.raises(RuntimeError, match="<= 3"):
        compiled(x, torch.tensor([0, 1, 5]))
