"""On a GPU or version that has not been verified, plans prove themselves."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from harness import CUDNN, KERNELS, check_case, inputs_for, run

from cudnn_attn import (
    UnsupportedError,
    WrongPlanWarning,
    _cuda,
    _dispatch,
    _proof,
    explain,
    plan,
    plan_cache,
    sdpa,
)
from cudnn_attn._backends import cudnn, triton
from cudnn_attn._verify.case import MaskKind, dense, packed, with_lengths_on
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.option_cases import EVERY_OPTION
from cudnn_attn._verify.suite import CASES

TARGETS = [CUDNN.param(pytest.mark.hopper), KERNELS.param()]
CASE = packed([20, 9], heads=1, kv_heads=1, dim=16, causal=True)
is_verified = _proof.is_verified


@pytest.fixture(autouse=True)
def machine(fresh_state, monkeypatch):
    """An unverified one. ``restart`` forgets all that a new process would."""
    proofs, prove = [], _proof._prove

    def restart():
        plan_cache.clear()
        for owner, name in (
            (_proof, "_verdicts"),
            (_proof, "_reported"),
            (cudnn, "_declined"),
            (triton, "_declined"),
        ):
            monkeypatch.setattr(owner, name, type(getattr(owner, name))())

    restart()
    monkeypatch.setattr(_proof, "is_verified", lambda device, makers: False)
    monkeypatch.setattr(_proof, "_prove", lambda *given: (proofs.append(1), prove(*given))[1])
    return SimpleNamespace(proofs=proofs, restart=restart)


def plant(monkeypatch, target, result, spoil=lambda x: x.mul_(1.1)):
    """Makes the target the first choice, and each of its plans spoil one result."""
    backend = _dispatch.BACKENDS[target.backend]
    build = backend.build

    def build_wrong(spec):
        plan = build(spec)
        bind = plan.bind

        def bind_wrong(request):
            def launch(sequences, tensors, scratch):
                bind(request)(sequences, tensors, scratch)
                if result in tensors and (result[0] == "d") == bool(request.backward):
                    spoil(tensors[result])

            return launch

        plan.bind = bind_wrong
        return plan

    monkeypatch.setattr(backend, "build", build_wrong)
    order = (target.backend, "triton", "torch")
    monkeypatch.setattr(_dispatch, "_by_speed", lambda request: order)


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("result", ["out", "lse", "dk"])
def test_a_wrong_plan_is_never_used(result, target, machine, disk, monkeypatch):
    plant(monkeypatch, target, result)
    inputs = inputs_for(CASE, target)
    expected, leaves = Expected(inputs, CASE.options), [x.requires_grad_() for x in inputs[:3]]
    for process in range(2):
        with pytest.warns(WrongPlanWarning, match=rf"{result} is off by .*check --json.*Triton"):
            expected.check(run(inputs, **CASE.options))
        assert bool(machine.proofs) == (process == 0)
        with warnings.catch_warnings():
            warnings.simplefilter("error", WrongPlanWarning)
            expected.check(run(inputs, **CASE.options))
        found = explain(*leaves, **CASE.options)
        assert (found.forward == target.backend) == (result == "dk")
        assert found.backward != target.backend or result != "dk"
        with pytest.raises(UnsupportedError, match="failed its proof"):
            run(inputs, backend=target.backend, **CASE.options)
        machine.restart()
        machine.proofs.clear()


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_a_plan_that_cannot_launch_fails_but_a_full_gpu_decides_nothing(target, monkeypatch):
    errors = [torch.OutOfMemoryError("full")]

    def fail(x):
        raise errors.pop() if errors else RuntimeError("no kernel image")

    plant(monkeypatch, target, "out", fail)
    inputs = inputs_for(CASE, target)
    with pytest.raises(torch.OutOfMemoryError):
        sdpa(*inputs[:3], **CASE.options)
    with pytest.warns(WrongPlanWarning, match="no kernel image"):
        Expected(inputs, CASE.options).check({"out": sdpa(*inputs[:3], **CASE.options)})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.smoke
def test_a_right_plan_is_proved_once_and_leaves_no_trace(target, machine, disk):
    inputs = inputs_for(CASE, target)
    generators = [torch.get_rng_state, *[torch.cuda.get_rng_state] * (target.device == "cuda")]
    states = [state() for state in generators]
    for _ in range(2):
        with torch.inference_mode(), torch.autocast(target.device, target.dtype):
            sdpa(*inputs[:3], backend=target.backend, **CASE.options)
        check_case(CASE, target)
        assert (len(machine.proofs), plan_cache.stats().size) == (2, 2)
        machine.restart()
    assert all(torch.equal(old, state()) for old, state in zip(states, generators, strict=True))


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_a_launch_error_is_not_stored_as_a_failure(target, machine, disk, monkeypatch):
    errors = [RuntimeError("transient")]

    def fail_once(x):
        if errors:
            raise errors.pop()

    plant(monkeypatch, target, "out", fail_once)
    qkv = inputs_for(CASE, target)[:3]
    with pytest.warns(WrongPlanWarning, match="transient"):
        sdpa(*qkv, **CASE.options)
    machine.restart()
    sdpa(*qkv, **CASE.options)
    assert [entry.need.backend for entry in plan_cache._all()] == [target.backend]


# By name: the getter and the setter of a process-wide mode, and a value for it.
GLOBAL_MODES = {
    "anomaly": (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly, True),
    "float64": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": (torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        True,
    ),
}


@pytest.mark.parametrize("mode", GLOBAL_MODES)
def test_a_self_test_passes_under_a_global_mode_and_leaves_it_set(mode, machine):
    get_mode, set_mode, value = GLOBAL_MODES[mode]
    inputs, original = inputs_for(CASE, KERNELS), get_mode()
    expected = Expected(inputs, CASE.options)
    set_mode(value)
    try:
        results = run(inputs, backend=KERNELS.backend, **CASE.options)
        assert get_mode() == value
    finally:
        set_mode(original)
    expected.check(results)
    assert len(machine.proofs) == 2


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["cudnn", "triton"])
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("dense-causal", "dense-token-major", "dense-more-queries-two-sided", "dense-one-query"),
        *("padded-cross-causal", "padded-keys-only", "packed-cross-left-only", "packed-dims-80-80"),
        *("trap-qkv-views-gqa", "dense-many-heads"),
    ],
)
def test_right_plans_of_each_form_pass(name, general, backend, machine, request):
    if general:
        request.getfixturevalue("general_plans")
    check_case(CASES[name], CUDNN._replace(backend=backend))
    assert len(machine.proofs) == 2


@pytest.mark.hopper
def test_exact_plans_of_one_kind_share_a_proof(machine):
    for tokens in (300, 500):
        check_case(dense(tokens=tokens, causal=True), CUDNN)
    assert (len(machine.proofs), plan_cache.stats().builds) == (2, 4)


@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("target", TARGETS)
def test_no_proof_runs_in_a_capture_or_trips_the_sync_check(target, machine):
    inputs, options = inputs_for(CASE, target), with_lengths_on("cuda", CASE.options)
    options["backend"] = target.backend
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="run it once"):
        sdpa(*inputs[:3], **options)
    assert not machine.proofs
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan(*inputs[:3], **options)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sdpa(*inputs[:3], **options)
    graph.replay()
    assert len(machine.proofs) == 1
    Expected(inputs, CASE.options).check({"out": out})


@pytest.mark.parametrize(
    ("sm", "makers", "verified"),
    [
        (90, ("cuDNN 9.19.0", "frontend 1.35.1", "Triton 3.6.0"), True),
        (90, ("cuDNN 9.28.1", "frontend 1.36.0", "Triton 3.9.0"), True),
        (90, ("cuDNN 9.28.1", "frontend 1.28.0"), False),
        (90, ("cuDNN 9.20.0", "frontend 1.35.1"), False),
        (90, ("Triton 3.7.0",), False),
        (100, ("cuDNN 9.19.0", "frontend 1.35.1"), False),
    ],
)
def test_only_what_the_project_has_run_is_trusted(sm, makers, verified, monkeypatch):
    monkeypatch.setattr(_cuda, "sm", lambda device: sm)
    assert is_verified(torch.device("cuda", 0), makers) == verified


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("with_mask", [False, True])
def test_plans_with_options_pass_their_proofs(with_mask, target, machine):
    given = {"heads": 1, "kv_heads": 1, "dim": 16, "sinks": "learned"}
    if target.backend == "triton":
        given |= EVERY_OPTION | {"mask": MaskKind("qk", learned=True) if with_mask else None}
    check_case(
        dense(batch=1, tokens=30, **given) if with_mask else packed([20, 9], **given), target
    )
    assert len(machine.proofs) >= 2


@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("result", ["dmask", "dsinks"])
def test_a_proof_sees_a_wrong_gradient_of_a_term(result, monkeypatch):
    plant(monkeypatch, KERNELS, result)
    given = {"sinks": "learned", "mask": MaskKind(learned=True), "kv_heads": 1, "dim": 16}
    with pytest.warns(WrongPlanWarning, match=f"{result} is off by"):
        check_case(dense(batch=1, tokens=9, heads=1, **given), KERNELS._replace(backend=None))
