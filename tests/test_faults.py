"""Bad lengths that the host does not see: NaN, nothing out of bounds, and one later error."""

import pytest
import torch
from fuzzing import SCORE_OPTIONS, Family
from guards import Guards
from harness import CPU, CUDNN, KERNELS, TORCH_GPU, check_case, inputs_for, run

from cudnn_attn import Packing, UnsupportedError, check_errors, explain, plan, sdpa
from cudnn_attn._request import LENGTH_ARGUMENTS
from cudnn_attn._verify.case import dense, packed

pytestmark = pytest.mark.usefixtures("unseen_lengths")

TARGETS = [CPU.param(), TORCH_GPU.param(), CUDNN.param(pytest.mark.hopper), KERNELS.param()]
SMALL = {"heads": 2, "kv_heads": 1, "dim": 16}
CASE = dense(batch=1, tokens=30, layout="bshd", **SMALL)
GOOD, BAD = [0, 10, 30], [0, 20, 10]

BAD_LENGTHS = [
    ({"cu_seqlens": [0, 20, 10, 30]}, "cu_seqlens must never decrease, got 20 then 10 at index 1"),
    ({"cu_seqlens": [0, -5, 30]}, "cu_seqlens must never decrease, got 0 then -5 at index 0"),
    ({"cu_seqlens": [5, 10, 30]}, "cu_seqlens must start at 0, got 5"),
    ({"cu_seqlens": [5]}, "cu_seqlens must start at 0, got 5"),
    ({"cu_seqlens": [0, 10, 31]}, "within the 30 tokens of q, got 31 at index 2"),
    ({"cu_seqlens": [0, 10, 2**32 + 30]}, f"within the 30 tokens of q, got {2**32 + 30}"),
    ({"cu_seqlens": [0, 9, -(2**63), 9]}, f"never decrease, got 9 then {-(2**63)}"),
    ({"cu_seqlens": [0, 2**63 - 1, -(2**63)]}, f"30 tokens of q, got {2**63 - 1}"),
    ({"cu_seqlens": GOOD, "max_seqlen": 19}, "max_seqlen is 19, but sequence 1 .* has 20 tokens"),
    ({"cu_seqlens": GOOD, "cu_seqlens_kv": [0, 1, 31]}, "cu_seqlens_kv .* of k, got 31"),
    ({"seqlens": [31]}, "seqlens must stay within the 30 tokens of q, got 31 at index 0"),
    ({"seqlens_kv": [-1]}, "seqlens_kv must not be negative, got -1 at index 0"),
    ({"seqlens_kv": [2**32 + 1]}, f"of k, got {2**32 + 1}"),
]


def on(target, **options):
    return {"layout": "bshd", "backend": target.backend} | {
        name: torch.tensor(value, device=target.device) if isinstance(value, list) else value
        for name, value in options.items()
    }


def wait(target):
    if target.device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("lengths", "message"), BAD_LENGTHS, ids=range(len(BAD_LENGTHS)))
def test_bad_lengths_give_nan_and_then_one_error(lengths, message, target, monkeypatch):
    guards = Guards(monkeypatch)
    results = run([guards.around(x) for x in inputs_for(CASE, target)], **on(target, **lengths))
    assert all(result.isnan().all() for result in results.values())
    guards.check()
    with pytest.raises(ValueError, match=message):
        check_errors()
    check_errors()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_generated_bad_lengths(seed, target, monkeypatch):
    family, guards = Family(seed), Guards(monkeypatch)
    family.form, family.queries = ("packed", "padded")[seed % 2], ("cross", "few")[seed // 2]
    family.given = {name: x for name, x in family.given.items() if name not in SCORE_OPTIONS}
    family.given |= SMALL | {"dim_v": 16}
    family.cache = False
    for _ in range(10 if target.device == "cuda" else 2):
        case = family.case(40)
        name = family.draw.choice([name for name in LENGTH_ARGUMENTS if name in case.options])
        values = list(case.options[name])
        bad = family.draw.choice([-1, -(2**31), 10**5, 2**31, 2**32, 2**40])
        values[family.draw.randrange(len(values))] = bad
        options = on(target, **case.options | {name: values})
        options["layout"] = case.options.get("layout")
        inputs = [guards.around(x) for x in inputs_for(case, target)]
        try:
            results = run(inputs, **options)
        except UnsupportedError:  # one query and one key
            results = {"out": sdpa(*inputs[:3], **options)}
        assert all(result.isnan().all() for result in results.values())
        guards.check()
        with pytest.raises(ValueError, match=f"{name} .*{bad}"):
            check_errors()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("through", ["sdpa", "a repeated call", "a plan"])
def test_the_next_eager_call_raises_and_the_one_after_works(through, target):
    qkv, good = inputs_for(CASE, target)[:3], on(target, cu_seqlens=GOOD)
    planned, expected = plan(*qkv, **good), sdpa(*qkv, **good)
    calls = {
        "sdpa": lambda: sdpa(*qkv, return_lse=True, **good)[0],
        "a repeated call": lambda: sdpa(*qkv, **good),
        "a plan": lambda: planned.run(*qkv),
    }
    assert planned.run(*qkv, cu_seqlens=on(target, x=BAD)["x"]).isnan().all()
    wait(target)
    assert explain(*qkv, **good).forward == target.backend
    with pytest.raises(ValueError, match=r"an earlier call .* never decrease"):
        calls[through]()
    assert torch.equal(calls[through](), expected)
    check_case(packed([20, 10], **SMALL), target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_bad_packing_is_reported_at_each_use(target):
    qkv, packing = inputs_for(CASE, target)[:3], Packing(torch.tensor(BAD, device=target.device))
    for _ in range(2):
        assert sdpa(*qkv, **on(target, cu_seqlens=packing)).isnan().all()
        with pytest.raises(ValueError, match="never decrease"):
            check_errors()


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_of_many_bad_lengths_is_named(target):
    values = [min(n, 30) for n in range(2500)]
    values[1100], values[2300] = 7, 99
    sdpa(*inputs_for(CASE, target)[:3], **on(target, cu_seqlens=values))
    with pytest.raises(ValueError, match="got 30 then 7 at index 1099"):
        check_errors()


@pytest.mark.parametrize("target", TARGETS)
def test_bad_lengths_in_decoding(target):
    case = dense(batch=1, tokens=1, tokens_kv=400, layout="bshd", **SMALL)
    results = sdpa(*inputs_for(case, target)[:3], return_lse=True, **on(target, seqlens_kv=[401]))
    assert all(result.isnan().all() for result in results)
    with pytest.raises(ValueError, match="400 tokens of k, got 401"):
        check_errors()


@pytest.mark.gpu
@pytest.mark.parametrize("target", TARGETS[1:])
def test_queued_calls_make_one_error_that_good_calls_do_not_erase(target):
    qkv = inputs_for(CASE, target)[:3]
    good, bad = (on(target, cu_seqlens=values) for values in (GOOD, BAD))
    with torch.cuda.stream(torch.cuda.Stream()):
        sdpa(*qkv, **good)
        torch.cuda._sleep(2_000_000_000)
        for options in (bad, bad, good):
            sdpa(*qkv, **options)
    with pytest.raises(ValueError, match="never decrease"):
        check_errors()
    assert sdpa(*qkv, **good).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("target", TARGETS[1:])
def test_each_replay_of_a_graph_checks_its_lengths(target):
    qkv, options = inputs_for(CASE, target)[:3], on(target, cu_seqlens=GOOD)
    expected = sdpa(*qkv, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sdpa(*qkv, **options)
    for _ in range(2):
        options["cu_seqlens"].copy_(torch.tensor(BAD))
        graph.replay()
        with pytest.raises(ValueError, match="never decrease"):
            check_errors()
        assert out.isnan().all()
        options["cu_seqlens"].copy_(torch.tensor(GOOD))
        graph.replay()
        check_errors()
        assert torch.equal(out, expected)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_compiled_call_leaves_its_error_for_check_errors(target):
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert compiled(*inputs_for(CASE, target)[:3], **on(target, cu_seqlens=BAD)).isnan().all()
    with pytest.raises(ValueError, match="never decrease"):
        check_errors()


def test_a_packing_does_not_narrow_bad_values_into_good_ones():
    assert Packing(torch.tensor([0, 2**32 + 5, -(2**32) + 9])).cu_seqlens.tolist() == [
        0,
        2**31 - 1,
        -1,
    ]
