"""Which backend serves a call, and what the user is told."""

import pickle
import subprocess
import sys

import pytest
import torch
from harness import run

from cudnn_attn import (
    FallbackWarning,
    UnsupportedError,
    _cuda,
    _dispatch,
    explain,
    plan_cache,
    sdpa,
)
from cudnn_attn._backends import cudnn as cudnn_backend
from cudnn_attn._backends import triton as triton_backend
from cudnn_attn._backends.cudnn import environment, frontend
from cudnn_attn._verify.case import make_inputs
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

pytestmark = pytest.mark.usefixtures("fresh_state")

CASE = CASES["packed-causal"]


def test_explain_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    explanation = explain(x, x, x, causal=True)
    assert explanation.reasons == {
        "cudnn": ["needs an NVIDIA GPU, and the tensors are on cpu"],
        "triton": ["needs an NVIDIA GPU, and the tensors are on cpu"],
        "torch": [],
    }
    assert str(explanation).splitlines() == [
        "forward:  torch",
        "backward: torch",
        "refusals:",
        "  cudnn: needs an NVIDIA GPU, and the tensors are on cpu",
        "  triton: needs an NVIDIA GPU, and the tensors are on cpu",
    ]
    with torch.no_grad():
        assert explain(x, x, x).backward is None
    assert plan_cache.stats().misses == 0


def test_a_forced_backend_raises_with_its_reasons():
    x = torch.ones(1, 1, 4, 8)
    with pytest.raises(UnsupportedError, match="cudnn: needs an NVIDIA GPU") as refusal:
        sdpa(x, x, x, backend="cudnn")
    assert refusal.value.reasons == explain(x, x, x).reasons
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (str(copy), copy.reasons) == (str(refusal.value), refusal.value.reasons)


def test_import_and_a_cpu_call_load_nothing_for_the_gpu():
    program = """
import sys, torch, cudnn_attn
x = torch.ones(1, 1, 4, 8)
cudnn_attn.sdpa(x, x, x)
print(sorted({"cudnn", "triton", "transformers"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] False\n"


def check_with_one_warning(inputs, reason):
    expected = Expected(inputs, CASE.options)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        expected.check(run(inputs, **CASE.options))
    messages = [str(w.message) for w in caught if w.category is FallbackWarning]
    assert len(messages) == 1
    # Any further warning is an error in this suite.
    sdpa(*(x.requires_grad_() for x in inputs[:3]), cu_seqlens=[0, 7]).sum().backward()


@pytest.mark.hopper
@pytest.mark.parametrize(("length", "backend"), [(8192, "cudnn"), (16, "triton")])
def test_long_sequences_go_to_cudnn_and_short_ones_to_triton(length, backend):
    x = torch.empty(32768, 16, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    explanation = explain(x, x, x, cu_seqlens=torch.arange(0, 32769, length, device="cuda"))
    assert (explanation.forward, explanation.backward) == (backend, backend)
    assert plan_cache.stats().misses == 0


@pytest.mark.gpu
def test_float64_falls_to_torch_and_warns_once():
    check_with_one_warning(make_inputs(CASE, "cuda", torch.float64), "not torch.float64")


@pytest.mark.hopper
def test_without_triton_a_packed_call_falls_to_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for backend in (cudnn_backend, triton_backend):
        monkeypatch.setattr(backend, "triton_obstacle", backend.triton_obstacle.__wrapped__)
    check_with_one_warning(make_inputs(CASE, "cuda", torch.bfloat16), "needs Triton")


@pytest.mark.gpu
@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize(
    ("has_build", "advice"), [(True, "pip install"), (False, "no build of it for Python")]
)
def test_without_the_frontend_a_call_goes_to_triton_and_warns_once(has_build, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    monkeypatch.setattr(frontend, "MAX_PYTHON_MINOR", sys.version_info.minor - (not has_build))
    for module, name in (
        (environment, "gpu"),
        (environment, "obstacle"),
        (_dispatch, "is_frontend_installed"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    inputs = make_inputs(CASE, "cuda", torch.bfloat16)
    check_with_one_warning(inputs, f"without cuDNN.*frontend did not load.*{advice}")
    assert {entry.need.backend for entry in plan_cache._all()} == {"triton"}


@pytest.mark.hopper
@pytest.mark.usefixtures("prefer_cudnn")
def test_a_cudnn_that_loads_but_does_not_work_leaves_the_call_to_triton(monkeypatch):
    from cudnn_attn._backends.cudnn import builder

    def mixed_up(device):
        raise RuntimeError("CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED")

    monkeypatch.setattr(builder, "current_handle", mixed_up)
    inputs = make_inputs(CASE, "cuda", torch.bfloat16)
    Expected(inputs, CASE.options).check(run(inputs, **CASE.options))
    assert "LOADING_FAILED" in explain(*inputs[:3], **CASE.options).reasons["cudnn"][0]


@pytest.mark.gpu
def test_a_gpu_older_than_ampere_falls_to_torch(monkeypatch):
    monkeypatch.setattr(_cuda, "sm", lambda device: 75)
    monkeypatch.setattr(environment, "obstacle", environment.obstacle.__wrapped__)
    check_with_one_warning(make_inputs(CASE, "cuda", torch.bfloat16), "is SM 7.5")


@pytest.mark.hopper
@pytest.mark.usefixtures("deterministic", "each_preference")
def test_deterministic_mode_repeats_bit_for_bit():
    inputs = make_inputs(CASE, "cuda", torch.bfloat16)
    first, second = run(inputs, **CASE.options), run(inputs, **CASE.options)
    Expected(inputs, CASE.options).check(first)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.hopper
@pytest.mark.usefixtures("prefer_cudnn")
def test_without_hoppers_engine_the_bound_is_tight(monkeypatch):
    from cudnn_attn._backends.cudnn import graph

    monkeypatch.setattr(graph, "_HOPPER_FORWARD", -1)
    monkeypatch.setattr(graph, "_HOPPER_BACKWARD", -1)
    inputs = make_inputs(CASE, "cuda", torch.bfloat16)
    Expected(inputs, CASE.options).check(run(inputs, **CASE.options))
    assert [spec.sizes.seqlen_q for spec in plan_cache._entries] == [256, 256]


@pytest.mark.hopper
@pytest.mark.usefixtures("prefer_cudnn")
def test_a_graph_that_cudnn_declines_moves_to_the_next_backend(monkeypatch):
    monkeypatch.setattr(cudnn_backend.support, "LARGEST_HEAD_DIM", 512)
    case = CASES["dense-dim-320"]
    inputs = make_inputs(case, "cuda", torch.bfloat16)
    Expected(inputs, case.options).check(run(inputs))
    found = explain(*(x.requires_grad_() for x in inputs[:3]))
    assert found.backward == "triton"
    assert "cuDNN" in found.reasons["cudnn"][0]
