"""One suite for all backends."""

import pytest
import torch
from harness import CPU, CUDNN, EACH_DTYPE, TRITON, check_case, get_expected_refusal, reasons_for

from cudnn_attn import UnsupportedError, plan_cache
from cudnn_attn._verify.suite import CASES


@pytest.mark.usefixtures("fresh_state")  # so that each dense shape gets its exact plan
@pytest.mark.parametrize("target", EACH_DTYPE)
@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    case = CASES[name]
    reasons = reasons_for(case, target)
    if expected_refusal := get_expected_refusal(case, target.backend):
        assert expected_refusal in " ".join(reasons)
    elif target.backend == "torch" or torch.cuda.get_device_capability() == (9, 0):
        assert reasons == []

    if reasons:
        with pytest.raises(UnsupportedError) as refusal:
            check_case(case, target)
        assert set(refusal.value.reasons[target.backend]) & set(reasons)
    else:
        check_case(case, target)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense-causal", "padded-cross-two-sided", "packed-dims-128-128"])
def test_case_on_triton_in_float16(name):
    check_case(CASES[name], TRITON._replace(dtype=torch.float16))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        if (case.heads, case.kv_heads, case.dim) == (4, 2, 64) and not case.dim_v
    ]
    + ["packed-dims-20-20", "packed-dims-128-128", "dense-dims-192-128", "packed-dims-256-256"]
    + ["dense-few-queries-many-keys", "window-long"],
)
def test_case_on_triton_in_float32(name):
    check_case(CASES[name], TRITON._replace(dtype=torch.float32))


@pytest.mark.hopper
@pytest.mark.usefixtures("general_plans")
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        # That backward's general plan has a known defect: see test_defects.
        if case.form != "packed" and not case.refusals and name != "trap-dims-256-128-dense"
    ],
)
def test_case_on_a_general_plan(name):
    check_case(CASES[name], CUDNN)
    assert {spec.recipe.kind for spec in plan_cache._entries} <= {"packed", "decode"}


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("packed", "padded"))])
def test_torch_backend_needs_no_lengths_on_the_host(name, unseen_lengths):
    """The path that a GPU takes, run on the CPU."""
    check_case(CASES[name], CPU)
