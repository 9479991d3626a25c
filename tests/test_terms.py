"""Masks, slopes and sinks: as people give them, at their extremes, and through each interface."""

import numpy as np
import pytest
import torch
from harness import CPU, CUDNN, KERNELS, TORCH_GPU, TRITON, inputs_for, options_for, run
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

from cudnn_attn import check_errors, explain, plan, plan_cache, sdpa
from cudnn_attn._verify.arrangements import axes_swapped, off_alignment
from cudnn_attn._verify.case import MaskKind, dense, packed, padded, with_lengths_on
from cudnn_attn._verify.judge import SEED, Expected, differentiate
from cudnn_attn._verify.option_cases import EVERY_OPTION, OPTION_CASES
from cudnn_attn._verify.reference import reference

TARGETS = [CPU.param(), TORCH_GPU.param(), KERNELS.param()]
WITH_CUDNN = [*TARGETS, CUDNN.param(pytest.mark.hopper)]
FEW = {"heads": 2, "kv_heads": 1, "dim": 16}
SMALL = padded([30, 9], tokens=30, mask=MaskKind("hqk", learned=True), **FEW, **EVERY_OPTION)

X, PACKED = torch.ones(2, 4, 6, 8), torch.ones(6, 4, 8)


@pytest.mark.parametrize("call", [sdpa, explain, plan, "meta"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attn_mask": torch.ones(2, 6)}, ValueError, r"must be 4-D.*\[:, None, None\]"),
        (
            {"attn_mask": torch.ones(2, 6, 4, 6)},
            ValueError,
            r"= \(2, 4, 6, 6\).*got \(2, 6, 4, 6\)",
        ),
        ({"attn_mask": torch.ones(1, 1, 6, 7)}, ValueError, "must broadcast"),
        ({"attn_mask": torch.ones(1, 1, 6, 6).long()}, TypeError, r"attn_mask.bool\(\)"),
        ({"attn_mask": [[True]]}, TypeError, "attn_mask must be a torch.Tensor"),
        (
            {"attn_mask": torch.ones(1, 1, 6, 6), "cu_seqlens": [0, 6]},
            ValueError,
            "dense or padded",
        ),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"\(Hq,\) = \(4,\) or \(B, Hq\) = \(2, 4\)"),
        ({"alibi_slopes": torch.ones(2, 4), "cu_seqlens": [0, 1, 2, 6]}, ValueError, r"\(3, 4\)"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "takes no gradient"),
        ({"alibi_slopes": "steep"}, TypeError, "alibi_slopes must be a tensor or a list"),
        ({"sinks": torch.ones(1, 4, 1, 1)}, ValueError, r"sinks must have the shape \(Hq,\)"),
        ({"sinks": 1.0}, ValueError, r"sinks must have the shape \(Hq,\) = \(4,\), got \(\)"),
        ({"sinks": torch.ones(4).bool()}, TypeError, "sinks must hold real numbers"),
    ],
)
def test_bad_input_is_named_before_any_plan(options, error, message, call):
    x, before = PACKED if "cu_seqlens" in options else X, plan_cache.stats()
    call, x = (sdpa, x.to("meta")) if call == "meta" else (call, x)
    with pytest.raises(error, match=message):
        call(x, x, x, **options)
    assert plan_cache.stats() == before


def test_a_mask_on_another_device_is_refused():
    with pytest.raises(ValueError, match="attn_mask must be on cpu with q, got meta"):
        sdpa(X, X, X, attn_mask=torch.ones(1, 1, 6, 6, device="meta"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["alibi_slopes", "sinks"])
def test_slopes_and_sinks_as_people_give_them(name, target):
    qkv = inputs_for(dense(batch=1, tokens=9, **FEW), target)[:3]
    clean = torch.tensor([1.0, 2.0], device=target.device)
    want = sdpa(*qkv, backend=target.backend, **{name: clean})
    for given in (
        *([1, 2.0], np.array([2, 1])[::-1], clean.cpu().long(), clean.bfloat16(), clean.double()),
        *(off_alignment(clean), torch.stack([clean, -clean], 1)[:, 0]),
    ):
        assert torch.equal(sdpa(*qkv, backend=target.backend, **{name: given}), want)


@pytest.mark.parametrize("kind", [torch.bool, torch.float64])
def test_the_reference_agrees_with_pytorch_given_the_same_scores(kind):
    case = dense(
        tokens=7, tokens_kv=9, kv_heads=4, mask=MaskKind("bqk", kind), slopes="per sequence"
    )
    target = CPU._replace(dtype=torch.float64)
    (q, k, v, _), options = inputs_for(case, target), options_for(case, target)
    mask, sinks = options["attn_mask"], torch.tensor([0.5, -1, 2, 0], dtype=torch.float64)
    bias = torch.zeros(()).where(mask, -torch.inf) if kind == torch.bool else mask
    distance = (torch.arange(7)[:, None] + 2 - torch.arange(9)).abs()
    bias = bias.double() - options["alibi_slopes"][..., None, None] * distance
    # A sink is one more key, with a score of its own and no value.
    bias = torch.cat([bias, sinks.view(4, 1, 1).expand(2, 4, 7, 1)], -1)
    want = F.scaled_dot_product_attention(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)), bias)
    torch.testing.assert_close(reference(q, k, v, sinks=sinks, **options)[0], want)


def test_the_reference_caps_a_score_before_it_adds_the_mask():
    q, mask = torch.full((1, 1, 1, 4), 3.0), torch.full((1, 1, 1, 1), 7.0)
    lse = reference(q, q, q, softcap=10.0, attn_mask=mask)[1]
    assert lse.item() == pytest.approx(10 * np.tanh(1.8) + 7)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", [-1e9, -2e38])
def test_a_row_whose_every_key_has_a_huge_finite_bias_weighs_them_equally(value, target):
    """As plain float32 does. Such a row's lse has rounded to its peak."""
    inputs = inputs_for(dense(batch=1, tokens=40, **FEW), target)
    mask = torch.zeros(1, 1, 40, 40, device=target.device)
    mask[..., 30:, :] = mask[..., 30:] = value
    mask.requires_grad_()
    results = run(inputs, attn_mask=mask, backend=target.backend)
    plain = differentiate(reference, *(x.float() for x in inputs), attn_mask=mask)
    for name, got in results.items():
        error = (got - plain[name]).abs().max() / plain[name].abs().max()
        assert error < max(2 * torch.finfo(target.dtype).eps, 1e-5), name


@pytest.mark.parametrize("target", WITH_CUDNN)
def test_sinks_at_their_extremes(target):
    inputs = inputs_for(case := packed([30, 4], [20, 0], tail=2, **FEW | {"heads": 3}), target)
    sinks = torch.tensor([-torch.inf, 300, -300], device=target.device, requires_grad=True)
    results = run(inputs, sinks=sinks, backend=target.backend, **case.options)
    Expected(inputs, case.options | {"sinks": sinks}).check(results)
    assert results["lse"][30:34].eq(sinks).all()
    assert results["lse"][34:].isneginf().all()


@pytest.mark.parametrize("target", TARGETS)
def test_a_term_gets_its_gradient_when_nothing_else_needs_one(target):
    (q, k, v, dout), options = inputs_for(SMALL, target), options_for(SMALL, target)
    expected = Expected((q, k, v, dout), options)
    for name, result in (("attn_mask", "dmask"), ("sinks", "dsinks")):
        alone = options | {other: options[other].detach() for other in ("attn_mask", "sinks")}
        alone |= {name: options[name], "backend": target.backend}
        assert explain(q, k, v, **alone).backward == target.backend
        torch.manual_seed(SEED)
        expected.check({result: torch.autograd.grad(sdpa(q, k, v, **alone), alone[name], dout)[0]})


@pytest.mark.parametrize("target", TARGETS)
def test_saved_terms_may_come_back_elsewhere(target):
    def move(x):
        return off_alignment(x) if x.ndim < 4 else axes_swapped(2, 3)(x)

    inputs, options = inputs_for(SMALL, target), options_for(SMALL, target)
    expected = Expected(inputs, options)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, move):
        expected.check(run(inputs, backend=target.backend, **options))


@pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
def test_autocast_leaves_a_float32_mask_its_precision(target):
    narrow = target._replace(dtype=torch.bfloat16)
    inputs, options = (
        inputs_for(SMALL, narrow),
        options_for(SMALL, target._replace(dtype=torch.float32)),
    )
    expected = Expected(inputs, options)
    with torch.autocast(target.device, torch.bfloat16):
        results = run([inputs[0].float(), *inputs[1:]], **options)
    expected.check(results | {"dq": results["dq"].bfloat16()})


@pytest.mark.parametrize("target", WITH_CUDNN)
@pytest.mark.parametrize("form", ["packed", "padded"])
def test_a_nan_in_one_sequence_stays_there_with_every_option(form, target):
    given = FEW | ({"sinks": "fixed"} if target == CUDNN else EVERY_OPTION | {"dropout_p": 0.99})
    case = packed([20, 10], **given) if form == "packed" else padded([20, 10], tokens=20, **given)
    first = slice(20) if form == "packed" else slice(1)
    options = options_for(case, target) | {"backend": target.backend}
    clean = run(inputs_for(case, target), **options)
    for index in range(4):
        inputs = inputs_for(case, target)
        inputs[index][first.stop :] = torch.nan
        results = run(inputs, **options)
        for name in ("out", "lse", "dq", "dk", "dv"):
            torch.testing.assert_close(
                results[name][first], clean[name][first], atol=0.05, rtol=0.02
            )


@pytest.mark.parametrize("target", WITH_CUDNN)
@pytest.mark.parametrize("lengths", [[31, 9], [-1, 9]])
def test_bad_lengths_on_the_device_spoil_every_result(lengths, target, unseen_lengths):
    case = padded([30, 9], tokens=30, sinks="learned", **FEW) if target == CUDNN else SMALL
    options = with_lengths_on(target.device, options_for(case, target) | {"seqlens": lengths})
    results = run(inputs_for(case, target), backend=target.backend, **options)
    assert [name for name, x in results.items() if not x.isnan().all()] == []
    with pytest.raises(ValueError, match="bad lengths"):
        check_errors()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", [CPU.param(), TRITON._replace(backend=None).param()])
@pytest.mark.parametrize("name", ["all-packed", "all-padded", "all-no-keys", "mask-expanded"])
def test_the_options_trace_whole(name, target):
    torch.compiler.reset()
    case = OPTION_CASES[name]
    inputs, options = inputs_for(case, target), options_for(case, target)
    expected = Expected(inputs, options, through_lse=True)
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    options = with_lengths_on(target.device, options) | {"return_lse": True}
    torch.manual_seed(SEED)
    expected.check(differentiate(compiled, *inputs, through_lse=True, **options))


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", [CPU.param(), TRITON._replace(backend=None).param()])
def test_inductor_compiles_the_options_once_for_all_shapes(target):
    def layer(q, k, v, attn_mask, alibi_slopes, sinks):
        given = {"attn_mask": attn_mask * 1, "alibi_slopes": alibi_slopes, "sinks": sinks}
        return sdpa(q, k, v, softcap=2.0, return_lse=True, **given)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for batch, tokens in ((3, 50), (5, 333), (7, 72)):
        given = EVERY_OPTION | {"dropout_p": 0, "mask": MaskKind("hqk", learned=True)}
        case = dense(batch=batch, tokens=tokens, **given)
        inputs, options = inputs_for(case, target), options_for(case, target)
        del options["dropout_p"], options["softcap"]
        results = differentiate(compiled, *inputs, **options)
        Expected(inputs, options | {"softcap": 2.0}).check(results)
    assert counter.frame_count == 1


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", WITH_CUDNN)
def test_a_plan_takes_new_terms_and_allocates_nothing(target):
    case = padded([30, 9], tokens=30, sinks="fixed", **FEW) if target == CUDNN else SMALL
    inputs, first = inputs_for(case, target), options_for(case, target)
    planned = plan(*inputs[:3], return_lse=True, backend=target.backend, **first)
    new = {name: x.detach().flip(-1) for name, x in first.items() if torch.is_tensor(x)}
    buffers = {"out": torch.empty_like(inputs[0])}
    buffers["lse"] = torch.empty(inputs[0].shape[:-1], device=target.device)
    workspace = torch.empty(planned.workspace_bytes, dtype=torch.uint8, device=target.device)
    counts = target.device == "cuda" and target.backend != "torch"
    for given in ({}, new):
        expected = Expected(inputs, first | given)
        torch.manual_seed(SEED)
        before = counts and torch.cuda.memory_stats()["allocation.all.allocated"]
        planned.run(*inputs[:3], workspace=workspace, **buffers, **given)
        assert before == (counts and torch.cuda.memory_stats()["allocation.all.allocated"])
        expected.check(buffers)
    with pytest.raises(ValueError, match=r"sinks must have the sample's shape \(2,\)"):
        planned.run(*inputs[:3], sinks=[1, 2, 3])


def test_a_plan_refuses_terms_that_its_samples_lacked_or_had_otherwise():
    mask = torch.ones(1, 1, 6, 6)
    with pytest.raises(TypeError, match="this plan takes attn_mask at run time, got sinks"):
        plan(X, X, X, attn_mask=mask).run(X, X, X, sinks=torch.ones(4))
    with pytest.raises(ValueError, match=r"attn_mask must be torch\.float32"):
        plan(X, X, X, attn_mask=mask).run(X, X, X, attn_mask=mask.bool())


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.parametrize("name", ["all-padded", "sinks-packed", "mask-long-causal"])
@pytest.mark.usefixtures("each_preference")
def test_a_step_with_options_never_waits_and_can_be_captured(name):
    case = OPTION_CASES[name]
    inputs, options = inputs_for(case, TRITON), options_for(case, TRITON) | {"dropout_p": 0}
    expected, options = Expected(inputs, options), with_lengths_on("cuda", options)
    run(inputs, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(inputs, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(inputs, **options)
    graph.replay()
    expected.check(results)


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_a_broadcast_mask_and_its_gradient_are_never_expanded():
    def requested(tokens):
        """In all, since a peak would be hidden if what earlier tests left were freed meanwhile."""
        q = torch.ones(4, 4, tokens, 64, device="cuda", dtype=torch.bfloat16)
        mask = torch.zeros(4, 1, 1, tokens, device="cuda", requires_grad=True)
        torch.cuda.reset_accumulated_memory_stats()
        run((q, q, q, q), attn_mask=mask)
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    assert requested(16385) < 4.5 * requested(4097)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_state")
def test_float32_is_rounded_to_tf32_only_while_pytorch_allows_it():
    case = packed([200, 70], causal=True)
    inputs = inputs_for(case, TORCH_GPU)
    exact, options = Expected(inputs, case.options), with_lengths_on("cuda", case.options)
    full = sdpa(*inputs[:3], **options)
    torch.set_float32_matmul_precision("high")
    try:
        rounded = sdpa(*inputs[:3], **options)
        Expected(inputs, case.options).check(run(inputs, **options))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (rounded - full).abs().max() > 1e-4
    exact.check({"out": sdpa(*inputs[:3], **options)})
