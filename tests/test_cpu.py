"""The CPU's fast path, at the sizes where it cuts, gathers and overlaps."""

import random
from dataclasses import replace

import pytest
import torch
from harness import CPU, check_case, check_forward, checked_call, inputs_for, options_for, run
from torch.profiler import ProfilerActivity, profile

from cudnn_attn import plan, sdpa
from cudnn_attn._backends.torch import fused, tiles
from cudnn_attn._backends.torch.fused import blocks, cuts, kernel
from cudnn_attn._backends.torch.visibility import Visibility
from cudnn_attn._request import Band
from cudnn_attn._verify.arrangements import axes_swapped, each, side_by_side
from cudnn_attn._verify.case import MaskKind, cached, dense, packed, padded
from cudnn_attn._verify.suite import CASES

SMALL = {"heads": 4, "kv_heads": 2, "dim": 16}
SHORT = random.Random(0).choices(range(48), k=400)
BOOL, FLOAT = MaskKind("bqk", torch.bool), MaskKind("hqk")
FUSED = {
    "short": packed(SHORT, **SMALL),
    "short-causal": packed(SHORT, causal=True, sinks="learned", arrange=side_by_side, **SMALL),
    "short-cross": packed(SHORT, [n * 7 % 3 * 13 for n in SHORT], causal=True, **SMALL),
    "short-head-major": packed(SHORT, layout="bhsd", slopes="per sequence", dim_v=8, **SMALL),
    "short-among-long": packed([*SHORT[:200], 300], causal=True, **SMALL),
    "short-padded": padded(SHORT[:90], tokens=50, arrange=each(axes_swapped(0, 2)), **SMALL),
    "whole": dense(layout="bshd", causal=True, sinks="learned", **SMALL),
    "long": dense(batch=1, tokens=2300, causal=True, **SMALL),
    "long-full": dense(batch=1, tokens=1700, **SMALL),
    "one-kv-head": dense(batch=5, tokens=405, heads=2, kv_heads=1, dim=16, causal=True),
    "long-over-a-past": dense(tokens=900, tokens_kv=1500, causal=True, **SMALL),
    "long-masked": dense(tokens=800, mask=FLOAT, slopes="per head", **SMALL),
    "window": packed([900, 40, 700], window=(100, 0), **SMALL),
    "window-two-sided": dense(tokens=600, window=(70, 40), mask=BOOL, **SMALL),
    "window-wide": packed([1700], window=(1100, 0), **SMALL),
    "decode": cached(1, [1500, 0, 3, 1500], causal=True, heads=2, dim=16),
    "decode-grouped": cached(3, [1500, 90], causal=True, kv_start=[7, 0], mask=FLOAT, **SMALL),
    "decode-window": cached(1, [700, 30, 400], window=(64, 0), page=16, **SMALL),
    "prefill-paged": cached([200, 1], [700, 90], causal=True, pack=True, page=5, **SMALL),
}


@pytest.fixture
def no_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "run", lambda *given: pytest.fail("the slow path ran"))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.usefixtures("no_tiles")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "widened bfloat16", "float16"])
@pytest.mark.parametrize("name", FUSED)
def test_case(name, dtype, monkeypatch):
    monkeypatch.setattr(kernel, "has_bfloat16", lambda: dtype == "bfloat16")
    blocks._blocks.cache_clear()
    check_case(FUSED[name], CPU._replace(dtype=getattr(torch, dtype.split()[-1])))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("dense")])
def test_the_tiles_that_stand_in_for_it(name, monkeypatch):
    monkeypatch.setattr(fused, "serves", lambda *given: False)
    check_case(CASES[name], CPU)


@pytest.mark.parametrize("seed", range(40))
def test_cuts_hold_each_visible_score_once(seed):
    draw = random.Random(seed)
    for _ in range(10):
        most = draw.choice([6, 200, 1500])
        queries, keys = draw.randint(1, most), draw.randint(1, most)
        start = draw.choice([0, draw.randint(0, keys)])
        left, right = (draw.choice([None, 0, draw.randrange(most)]) for _ in range(2))
        bottom_right, backward = draw.random() < 0.5, draw.random() < 0.5
        limits = draw.choice([0, 999]), 64, draw.choice([32, 256]), draw.choice([100, cuts.WHOLE])
        rules = cuts.Rules(Band(left, right, bottom_right), backward, True, *limits)
        shift = (keys - queries) * bottom_right
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
        wanted = (ahead >= -(9999 if left is None else left)) & (torch.arange(keys) >= start)
        wanted &= ahead <= (9999 if right is None else right)

        counted, uses = torch.zeros(queries, keys), torch.zeros(queries)
        for (rows, width, low, high, faces), i, j in cuts.cut(queries, keys, start, rules):
            seen = torch.ones(rows, width).triu(-9999 if low is None else low)
            seen = seen.tril(9999 if high is None else high)
            assert seen.any(0).all()
            assert seen.any(1).all()
            assert j + faces == i + shift
            counted[i : i + rows, j : j + width] += seen
            uses[i : i + rows] += 1
        assert counted.equal(wanted.float())
        assert backward or uses.max() <= 1


@pytest.mark.parametrize("keys", [5, 40])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"sinks": [0.0]}])
def test_a_query_of_nan_is_not_taken_for_an_empty_row(keys, options):
    q, k, v = torch.randn(3, 1, 1, keys, 16)
    q[0, 0, 2] = torch.nan
    for x in sdpa(q, k, v, return_lse=True, **options):
        assert x.isnan().view(keys, -1).all(1).nonzero().tolist() == [[2]]


@pytest.mark.usefixtures("no_tiles")
def test_a_result_whose_sum_overflows_is_not_in_doubt():
    q = torch.full((1, 2, 600, 64), 2.0, dtype=torch.float16)
    torch.testing.assert_close(sdpa(q, q, q, causal=True), q)


@pytest.mark.usefixtures("no_tiles")
def test_an_lse_that_is_really_0():
    v = torch.randn(1, 2, 1, 16)
    out, lse = sdpa(v * 0, v, v, return_lse=True)
    assert out.equal(v)
    assert not lse.any()


@pytest.mark.parametrize("tensor", [1, 2], ids=["k", "v"])
@pytest.mark.parametrize("band", [{"causal": True}, {"window": (9, 0)}])
def test_a_hidden_nan_reaches_no_query(band, tensor):
    inputs = list(torch.randn(4, 1, 2, 100, 16))
    wanted = run(inputs, **band)
    inputs[tensor][:, :, 50] = torch.nan
    got = run(inputs, **band)
    sees = (torch.arange(100) >= 50) & (torch.arange(100) < (60 if "window" in band else 100))
    for name in ("out", "dq"):
        assert got[name][:, :, sees].isnan().all()
        torch.testing.assert_close(got[name][:, :, ~sees], wanted[name][:, :, ~sees])


def test_a_nan_changes_no_bit_of_another_sequence():
    case = packed([30, 70, 30], causal=True, **SMALL)
    inputs = inputs_for(case, CPU)
    wanted = run(inputs, **case.options)
    inputs[2][40] = torch.nan
    for name, x in run(inputs, **case.options).items():
        assert x[:30].equal(wanted[name][:30])
        assert x[100:].equal(wanted[name][100:])


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize("name", ["short-among-long", "window", "decode-grouped"])
def test_results_are_right_and_repeat_at_any_thread_count(name, count, threads):
    threads(count)
    case = FUSED[name]
    check_forward(case, CPU)
    first, second = (run(inputs_for(case, CPU), **options_for(case, CPU)) for _ in range(2))
    assert all(x.equal(second[name]) for name, x in first.items())


def test_lengths_that_are_rewritten_in_place_are_read_again():
    q, lengths = torch.randn(9, 2, 16), torch.tensor([0, 4, 9])
    sdpa(q, q, q, cu_seqlens=lengths)
    lengths[1] = 5  # with the same longest, total and typical length
    torch.testing.assert_close(
        sdpa(q, q, q, cu_seqlens=lengths)[:5], sdpa(*[q[:5]] * 3, cu_seqlens=[0, 5])
    )


@pytest.mark.usefixtures("no_tiles")
@pytest.mark.parametrize("name", ["short", "short-head-major", "whole", "window", "decode"])
def test_a_plan_writes_into_the_callers_buffers(name):
    qkv, options = inputs_for(FUSED[name], CPU)[:3], options_for(FUSED[name], CPU)
    wanted = [x.detach() for x in sdpa(*qkv, return_lse=True, **options)]
    out, lse = (torch.full_like(x, torch.nan) for x in wanted)
    alias = out[:]
    plan(*qkv, return_lse=True, **options).run(*qkv, out=out, lse=lse)
    assert alias.equal(wanted[0])
    assert lse.equal(wanted[1])


def largest_allocation(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as events:
        call()
    return max(
        x.nbytes() for x in events.profiler.kineto_results.events() if x.name() == "[memory]"
    )


@pytest.mark.unpoisoned
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": (500, 0)},
        {"slopes": "per head", "sinks": "learned", "dim_v": 8},
        {"mask": MaskKind("k", torch.bool)},
        {"mask": MaskKind("hk", learned=True), "softcap": 5.0, "dropout_p": 0.1},
    ],
    ids=lambda options: "-".join(options),
)
def test_no_allocation_grows_with_the_square_of_the_tokens(options):
    def largest(tokens):
        case = dense(batch=1, tokens=tokens, heads=1, kv_heads=1, dim=16, causal=True, **options)
        inputs, given = inputs_for(case, CPU), options_for(case, CPU)
        return largest_allocation(lambda: run(inputs, **given))

    assert largest(6144) <= 2.2 * largest(3072)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 32])
def test_a_grouped_cache_is_read_where_it_lies(queries, dtype, monkeypatch):
    monkeypatch.setattr(kernel, "has_bfloat16", lambda: True)
    case = replace(cached(queries, [8000], causal=True, spare=4000), heads=8, dim=128)
    q, k, v, _ = inputs_for(case, CPU._replace(dtype=dtype))
    assert largest_allocation(lambda: sdpa(q, k, v, **case.options)) < k.nbytes / 4


def test_the_tiles_of_a_padded_batch_follow_its_lengths():
    lengths = [20] * 30 + [1000] + [20] * 30
    case = padded(lengths, tokens=1000, heads=1, kv_heads=1, dim=8, softcap=2.0)
    tiles = Visibility(*checked_call(case, "cpu"), None).tiles()
    assert sum(tile.hidden.numel() for tile in tiles) == sum(n * n for n in lengths)
