"""The suite's cases for softcap, ALiBi, sinks, masks and dropout, on every backend."""

import pytest
import torch
from harness import CPU, CUDNN, KERNELS, TORCH_GPU, TRITON, check_case, reasons_for, run

from cudnn_attn import UnsupportedError
from cudnn_attn._backends.triton import terms
from cudnn_attn._verify.case import (
    MaskKind,
    dense,
    make_inputs,
    make_options,
    packed,
    padded,
    with_lengths_on,
)
from cudnn_attn._verify.option_cases import EVERY_OPTION, OPTION_CASES, OPTIONS

TRITON_FLOAT32 = TRITON._replace(dtype=torch.float32)
ALONE = [f"{name}-padded-cross" for name in OPTIONS if name != "window"]


@pytest.mark.parametrize(
    "target",
    [
        CPU.param(),
        CPU._replace(dtype=torch.bfloat16).param(),
        TORCH_GPU._replace(dtype=torch.float64).param(),
        TRITON.param(pytest.mark.hopper),
    ],
)
@pytest.mark.parametrize("name", OPTION_CASES)
def test_case(name, target):
    check_case(OPTION_CASES[name], target)


@pytest.mark.hopper
@pytest.mark.parametrize("plans", ["fresh_state", "general_plans"])
@pytest.mark.parametrize("name", OPTION_CASES)
def test_cudnn_serves_sinks_and_odd_dims_and_refuses_the_rest(name, plans, request):
    request.getfixturevalue(plans)
    case = OPTION_CASES[name]
    others = case.mask or case.slopes or {"softcap", "dropout_p"} & set(case.options)
    refused = bool(others) or case.dim > 256
    assert bool(reasons_for(case, CUDNN)) == refused
    if refused or (case.through_lse and case.tokens_kv != 0):
        with pytest.raises(UnsupportedError):
            check_case(case, CUDNN)
    else:
        check_case(case, CUDNN)


@pytest.mark.hopper
@pytest.mark.parametrize("name", [*ALONE, "all-packed", "all-padded", "all-decode"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
def test_case_on_triton_in_other_dtypes(name, dtype):
    case, target = OPTION_CASES[name], TRITON._replace(dtype=dtype)
    too_wide = dtype == torch.float32 and case.dim > 256
    assert ("head dims up to 256" in " ".join(reasons_for(case, target))) == too_wide
    check_case(case, TORCH_GPU if too_wide else target)


@pytest.mark.hopper
@pytest.mark.parametrize("name", [*ALONE, "sinks-packed", "all-packed", "mask-of-many-windows"])
def test_deterministic_mode_repeats_bit_for_bit_on_the_fast_backends(name, deterministic):
    case = OPTION_CASES[name]
    check_case(case, TRITON._replace(backend=None))  # falling to torch would warn, and fail
    inputs = make_inputs(case, "cuda", TRITON.dtype)
    options = with_lengths_on("cuda", make_options(case, "cuda", TRITON.dtype))
    first, *others = (run(inputs, through_lse=case.through_lse, **options) for _ in range(4))
    for other in others:
        assert [name for name in first if not torch.equal(first[name], other[name])] == []


FEW = {"heads": 2, "kv_heads": 1, "dim": 16}
BIAS = MaskKind(learned=True)
EVERYTHING = EVERY_OPTION | {"through_lse": True}
SMALL = {
    **{
        name: padded([40, 0, 9], [20, 9, 45], tokens=40, tokens_kv=45, **FEW | OPTIONS[name])
        for name in ("softcap", "alibi", "sinks", "bool-mask", "bias", "dropout")
    },
    "all-packed": packed([30, 4, 9], [9, 0, 40], tail=2, causal=True, **FEW, **EVERYTHING),
    "all-mapped": padded([35, 3], tokens=36, mask=BIAS, **FEW | {"dim": 80}, **EVERYTHING),
    "all-three-heads": dense(batch=1, tokens=30, mask=BIAS, **FEW | {"heads": 3}, **EVERYTHING),
    "all-split-keys": padded(
        [2, 1], [270, 0], tokens=2, tokens_kv=270, mask=BIAS, window=(250, 0), **FEW, **EVERYTHING
    ),
    **{
        f"mask-over-{axes}": dense(
            tokens=70, tokens_kv=72, causal=True, mask=BIAS._replace(axes=axes), **FEW
        )
        for axes in ("qk", "bk", "hq")
    },
    "mask-float64": dense(batch=1, tokens=30, mask=BIAS._replace(dtype=torch.float64), **FEW),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_case_on_the_kernels(name):
    check_case(SMALL[name], KERNELS)


@pytest.mark.parametrize("name", ["softcap", "all-packed"])
def test_small_case_on_the_kernels_in_float32(name):
    check_case(SMALL[name], KERNELS._replace(dtype=torch.float32))


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("axes", ["qk", "bk"])
def test_tiles_skip_the_blocks_that_a_mask_hides(axes, monkeypatch):
    monkeypatch.setattr(terms, "_FEWEST_TO_SKIP", 1)
    case = dense(tokens=140, tokens_kv=200, mask=MaskKind(axes, torch.bool), **FEW | {"heads": 1})
    check_case(case, KERNELS)
    q, k, v, dout = make_inputs(case, KERNELS.device, KERNELS.dtype)
    v[0, :, 128:] = torch.nan  # a tile that read these would show it
    options = make_options(case, KERNELS.device, KERNELS.dtype)
    results = run((q, k, v, dout), backend="triton", **options)
    assert results["out"][0, :, :64].isfinite().all()
    assert results["dq"][0, :, :64].isfinite().all()
