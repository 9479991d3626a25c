"""The core of the short GPU tier, ``-m smoke``: every kernel and every kind of cuDNN plan."""

import ast
from pathlib import Path
from typing import get_args

import pytest
import torch
from harness import CUDNN, TRITON, check_case, check_forward

from cudnn_attn import _backends, _kernel, append_kv, plan_cache
from cudnn_attn._backends.cudnn.placement import Kind
from cudnn_attn._backends.triton import append_launch
from cudnn_attn._backends.triton.settings import Part
from cudnn_attn._verify.case import MaskKind, cached, dense, packed, padded
from cudnn_attn._verify.option_cases import EVERY_OPTION
from cudnn_attn._verify.suite import CASES, MIXED

# Each case, its plans' fixture, the kinds of those plans, and kernels that it must launch.
CUDNN_CASES = {
    "dense": (CASES["dense-causal"], "fresh_state", {"dense"}, set()),
    "masked": (CASES["dense-more-queries-causal"], "fresh_state", {"masked"}, {"fill_dead_rows"}),
    "padded": (CASES["padded-cross-causal"], "fresh_state", {"padded"}, {"describe_sequences"}),
    "packed": (CASES["packed-cross-causal"], "fresh_state", {"packed"}, {"fill_dead_rows"}),
    "folded-heads": (CASES["dense-causal"], "general_plans", {"packed"}, {"describe_sequences"}),
    "decode": (CASES["dense-one-query"], "general_plans", {"decode", "packed"}, set()),
    "sinks": (packed(MIXED, sinks="learned"), "fresh_state", {"packed"}, {"apply_sinks"}),
}

# Each case and kernels that it must launch. A kernel with several parts is named by its part.
TRITON_CASES = {
    "packed": (CASES["packed-cross-causal"], {"find_intervals", "forward", "dq", "dkv"}),
    "tma": (CASES["packed-dims-128-128"], {"forward", "dq", "dkv"}),
    "tma-dim-256": (CASES["dense-dims-256-256"], {"forward", "dq", "dkv"}),
    "split-group": (CASES["packed-large-groups"], {"dkv"}),
    "every-option": (packed(MIXED, causal=True, **EVERY_OPTION), {"forward", "dq", "dkv"}),
    "learned-mask": (
        dense(tokens=300, mask=MaskKind("qk", learned=True)),
        {"dmask", "open_blocks"},
    ),
    "separate-dk-dv": (padded(MIXED, dim=256, softcap=5.0), {"dk", "dv"}),
    "paged-decode": (cached(1, [700, 0, 40], page=16, dim=128), {"decode", "merge"}),
    "chunked-prefill": (cached([90, 1], [300, 700], pack=True, causal=True), {"chunk", "merge"}),
}


@pytest.fixture
def launched_kernels(fresh_state, monkeypatch):
    """Collects the function name, and the part if it has one, of each kernel that is launched."""
    launched, load = set(), _kernel.load

    class RecordingLauncher:
        def __init__(self, kernel, launcher):
            self._launcher, self._names = launcher, {kernel.name}
            if kernel.name in ("backward", "over_cache"):
                self._names.add(dict(kernel.constants)["T"].part)

        def __call__(self, *arguments):
            launched.update(self._names)
            self._launcher(*arguments)

        def prepared(self, *arguments):
            return lambda: self(*arguments)

    def load_recording(kernels, *arguments, **options):
        loaded = load(kernels, *arguments, **options)
        return loaded._replace(launchers=list(map(RecordingLauncher, kernels, loaded.launchers)))

    monkeypatch.setattr(_kernel, "load", load_recording)
    monkeypatch.setattr(append_launch, "_loaded", append_launch._loaded.__wrapped__)
    return launched


@pytest.mark.smoke
@pytest.mark.hopper
@pytest.mark.parametrize("name", CUDNN_CASES)
def test_cudnn_plan_kind(name, launched_kernels, request):
    case, plans, expected_kinds, expected_kernels = CUDNN_CASES[name]
    request.getfixturevalue(plans)
    check_case(case, CUDNN)
    assert {spec.recipe.kind for spec in plan_cache._entries} == expected_kinds
    assert expected_kernels <= launched_kernels


@pytest.mark.smoke
@pytest.mark.hopper
@pytest.mark.parametrize("name", TRITON_CASES)
def test_triton_kernel(name, launched_kernels):
    case, expected_kernels = TRITON_CASES[name]
    (check_forward if "merge" in expected_kernels else check_case)(case, TRITON)
    assert expected_kernels <= launched_kernels


@pytest.mark.smoke
@pytest.mark.gpu
def test_append_kernel(launched_kernels):
    k_cache, v_cache = torch.zeros(2, 1, 2, 9, 16, device="cuda")
    k, v = torch.randn(2, 1, 2, 3, 16, device="cuda")
    append_kv(k_cache, v_cache, k, v, seqlens_kv=torch.tensor([7], device="cuda"))
    for cache, new in ((k_cache, k), (v_cache, v)):
        assert torch.equal(cache, torch.nn.functional.pad(new, (0, 0, 4, 2)))
    assert launched_kernels == {"append"}


def find_entry_kernels():
    """The names of the Triton functions that no other one refers to."""
    functions = [
        node
        for path in Path(_backends.__file__).parent.rglob("*.py")
        for node in ast.parse(path.read_text("utf-8")).body
        if "triton.jit" in map(ast.unparse, getattr(node, "decorator_list", ()))
    ]
    nodes = (node for function in functions for node in ast.walk(function))
    referenced = {node.id for node in nodes if isinstance(node, ast.Name)}
    return {function.name for function in functions} - referenced


def test_the_tier_lists_every_kernel_and_plan_kind():
    assert set().union(*(row[2] for row in CUDNN_CASES.values())) == set(get_args(Kind))
    listed = {"append"}.union(*(row[-1] for row in (*CUDNN_CASES.values(), *TRITON_CASES.values())))
    assert listed == (find_entry_kernels() - {"backward", "over_cache"}) | set(get_args(Part))
