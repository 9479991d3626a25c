"""The triton backend. Without a GPU it runs in Triton's interpreter, so the cases are small."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import KERNELS, check_case, run

from cudnn_attn import Packing, explain, plan_cache, sdpa
from cudnn_attn._backends import triton as triton_backend
from cudnn_attn._backends.triton import plan as triton_plan
from cudnn_attn._backends.triton.settings import MAPPED_DIMS
from cudnn_attn._lengths import Lengths
from cudnn_attn._verify.arrangements import constant, each, off_alignment
from cudnn_attn._verify.case import dense, make_inputs, packed, padded, with_lengths_on
from cudnn_attn._verify.judge import RESULTS, Expected, differentiate
from cudnn_attn._verify.reference import reference
from cudnn_attn._verify.suite import CASES, LONGER, MASKS, MIXED

pytest.importorskip("triton")

FEW = {"heads": 1, "kv_heads": 1, "dim": 16}
SMALL = {
    **{
        f"packed-cross-{name}": packed([40, 0, 30, 3], [9, 20, 70, 0], tail=3, **FEW, **mask)
        for name, mask in MASKS.items()
    },
    "dense-fewer-queries": dense(tokens=20, tokens_kv=70, window=(9, 0), **FEW),
    "dense-more-queries": dense(tokens=70, tokens_kv=20, causal=True, layout="bshd", **FEW),
    "padded": padded([70, 0, 25], [33, 9, 40], tokens=70, tokens_kv=40, causal=True, **FEW),
    "split-keys": dense(batch=1, tokens=1, tokens_kv=400, heads=3, kv_heads=1, dim=20),
    "split-keys-window": dense(batch=1, tokens=3, tokens_kv=330, window=(260, 0), **FEW),
    "split-keys-padded": padded(
        [2, 3, 1], [260, 1, 0], tokens=3, tokens_kv=260, causal=True, **FEW
    ),
    "long": packed([150], causal=True, **FEW),
    "packed-heads": packed([9, 12], heads=8, kv_heads=2, dim=16, causal=True),
    "two-packs-of-heads": packed([9, 12], heads=10, kv_heads=1, dim=16),
    "uneven-shares-of-heads": padded([9, 4], heads=33, kv_heads=3, tokens=9, dim=16, dim_v=32),
    "whole-large-groups": dense(batch=1, tokens=5, heads=50, kv_heads=5, dim=16, layout="bshd"),
    "seven-heads": packed([9, 12], heads=7, kv_heads=1, dim=16, causal=True),
    "odd-dims": packed([9, 12], heads=1, kv_heads=1, dim=20, dim_v=3),
    "large-dims": packed([9, 12], heads=1, kv_heads=1, dim=160, dim_v=256),
    "mapped": packed([9, 40], [30, 3], tail=2, heads=4, kv_heads=2, dim=80, causal=True),
    "mapped-padded": padded([40, 3], tokens=45, heads=1, kv_heads=1, dim=256),
    "mapped-two-packs": dense(batch=1, tokens=9, heads=16, kv_heads=1, dim=128, layout="bshd"),
    "staged": packed([9, 12], arrange=each(off_alignment), arrange_dout=constant, **FEW),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_case(name):
    check_case(SMALL[name], KERNELS)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("group", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("dim", MAPPED_DIMS)
def test_every_variant_with_tensor_maps(dim, group, dtype):
    case = packed(MIXED, LONGER, tail=5, heads=2 * group, dim=dim, causal=True)
    check_case(case, KERNELS._replace(dtype=dtype))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        if (case.heads, case.kv_heads, case.dim, case.dim_v) == (4, 2, 64, None)
    ],
)
def test_case_with_tensor_maps(name):
    check_case(replace(CASES[name], dim=128), KERNELS)


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("name", ["packed-heads", "large-dims"])
def test_the_settings_for_other_gpus(name, monkeypatch):
    monkeypatch.setattr(triton_backend, "is_hopper", lambda device: False)
    check_case(SMALL[name], KERNELS)
    if KERNELS.device == "cuda":
        check_case(CASES["packed-dims-256-256" if "dims" in name else "packed-causal"], KERNELS)


@pytest.mark.usefixtures("fresh_state")
def test_more_tiles_than_a_grid_has_rows(monkeypatch):
    monkeypatch.setattr(triton_plan, "_GRID_ROWS", 2)
    check_case(dense(batch=3, tokens=9, **FEW), KERNELS)


@pytest.mark.parametrize(("value", "heads"), [(torch.nan, 1), (torch.inf, 3)])
@pytest.mark.parametrize("tensor", range(4), ids=["q", "k", "v", "dout"])
def test_a_tile_that_spans_a_bad_value_keeps_it_in_its_sequence(tensor, value, heads):
    case = packed([20, 10, 5], tail=2, causal=tensor % 2, **FEW | {"heads": heads})
    inputs = make_inputs(case, KERNELS.device, KERNELS.dtype)
    expected = Expected(inputs, case.options)
    inputs[tensor][25] = value
    results = run(inputs, backend="triton", **case.options)
    assert not results["dq"][20:30].isfinite().all()
    for name in RESULTS:
        results[name][20:30] = expected.exact[name][20:30]
    expected.check(results)


@pytest.mark.parametrize("tensor", range(4), ids=["q", "k", "v", "dout"])
def test_a_mapped_block_that_runs_into_the_next_sequence_takes_nothing_from_it(tensor):
    case = packed([70, 9], heads=1, kv_heads=1, dim=80)
    inputs = make_inputs(case, KERNELS.device, KERNELS.dtype)
    expected = Expected(inputs, case.options)
    inputs[tensor][70:] = torch.nan
    results = run(inputs, backend="triton", **case.options)
    for name in RESULTS:
        results[name][70:] = expected.exact[name][70:]
    expected.check(results)


def test_a_gradient_flows_through_lse():
    def mixed(attention, **fixed):
        def wrapper(*qkv, **options):
            out, lse = attention(*qkv, **options, **fixed)
            return out + lse[..., None].to(out.dtype), lse

        return wrapper

    case = SMALL["packed-heads"]
    inputs = make_inputs(case, KERNELS.device, KERNELS.dtype)
    ours = mixed(sdpa, return_lse=True, backend="triton", **case.options)
    Expected(inputs, case.options, mixed(reference)).check(differentiate(ours, *inputs))


@pytest.mark.usefixtures("fresh_state")
def test_lengths_masks_scales_and_forms_share_one_pair_of_plans():
    for case in (packed([5], **FEW), dense(tokens=3, scale=0.5, **FEW), SMALL["padded"]):
        inputs = make_inputs(case, KERNELS.device, KERNELS.dtype)
        run(inputs, backend="triton", **with_lengths_on(KERNELS.device, case.options))
    assert plan_cache.stats().builds == 2


@pytest.mark.usefixtures("fresh_state")
def test_decoding_has_a_plan_of_its_own_and_the_report_says_why():
    for tokens in (20, 1):
        qkv = make_inputs(dense(tokens=tokens, tokens_kv=20, **FEW), KERNELS.device, KERNELS.dtype)[
            :3
        ]
        sdpa(*qkv, backend="triton")
    assert "seqlen_q: 20 -> 1" in plan_cache.report()


def test_a_packing_makes_each_table_once_and_keeps_masks_apart(monkeypatch):
    reads, read = [], Lengths.on
    monkeypatch.setattr(Lengths, "on", lambda *given: (reads.append(1), read(*given))[1])
    inputs = make_inputs(packed([9, 12], **FEW), KERNELS.device, KERNELS.dtype)
    packing = Packing.from_lengths([9, 12], KERNELS.device)
    for causal in (False, True, False, True):
        results = run(inputs, cu_seqlens=packing, causal=causal, backend="triton")
        Expected(inputs, {"cu_seqlens": [0, 9, 21], "causal": causal}).check(results)
    assert len(reads) == 4


def test_sizes_past_the_kernels_limits_are_refused():
    def reasons(heads, tokens):
        x = torch.empty(16, dtype=KERNELS.dtype, device=KERNELS.device).expand(1, heads, tokens, 16)
        return " ".join(explain(x, x, x).reasons["triton"])

    assert reasons(1, 2**27) == ""
    assert "2**27 tokens" in reasons(1, 2**27 + 1)
    assert "2**24 elements in a token" in reasons(2**20, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="slow, and needs no GPU")
def test_the_kernels_compile_for_other_gpus_and_fit_their_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("offline_kernels.py")
    needs = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    assert len(needs) > 10
    for sm, shared_bytes in needs:
        assert shared_bytes <= (227 if sm in (90, 100) else 99) * 1024
