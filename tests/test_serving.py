"""KV caches among bad input, plans, the compiler and CUDA graphs."""

import pytest
import torch
from guards import Guards
from harness import CPU, KERNELS, TORCH_GPU, TRITON, forward, inputs_for, options_for

from cudnn_attn import append_kv, check_errors, explain, plan, plan_cache, sdpa
from cudnn_attn._verify.cache_cases import CACHE_CASES
from cudnn_attn._verify.case import cached, with_lengths_on
from cudnn_attn._verify.judge import Expected, differentiate

FEW = {"heads": 2, "kv_heads": 1, "dim": 16}
TARGETS = [CPU.param(), TORCH_GPU.param(), KERNELS.param()]
AUTOMATIC = TRITON._replace(backend=None)
PAGED = cached([2, 1, 0], [300, 20, 9], pack=True, page=16, causal=True, kv_start=[0, 3, 0], **FEW)

Q, POOL, TABLE = torch.ones(2, 4, 1, 8), torch.ones(5, 2, 4, 8), [[0, 1], [2, 3]]
KEYS = {"seqlens_kv": [5, 3]}
PACKED = {"cu_seqlens": [0, 1, 2], "layout": "bhsd"} | KEYS


@pytest.mark.parametrize("call", [sdpa, explain, plan])
@pytest.mark.parametrize(
    ("q", "k", "options", "error", "message"),
    [
        (Q, POOL, {"block_table": TABLE}, ValueError, "block_table needs seqlens_kv"),
        (Q, POOL, {"block_table": TABLE[:1]} | KEYS, ValueError, r"B = 2, got \(1, 2\)"),
        (
            Q,
            POOL,
            {"block_table": [[0], [2, 3]]} | KEYS,
            TypeError,
            "block_table must be an integer",
        ),
        (
            Q,
            POOL,
            {"block_table": [[0], [1]]} | KEYS,
            ValueError,
            "within the 4 tokens of k, got 5",
        ),
        (Q, POOL, {"block_table": [[0, 5], [2, 3]]} | KEYS, ValueError, r"5 pages.*5 at \[0, 1\]"),
        (
            Q,
            POOL,
            {"block_table": TABLE, "attn_mask": Q[..., :1]} | KEYS,
            ValueError,
            "dense or padded",
        ),
        (
            Q,
            POOL.clone().requires_grad_(),
            {"block_table": TABLE} | KEYS,
            ValueError,
            "takes no gradient",
        ),
        (Q, POOL[:2], {"kv_start": [0, 5]}, ValueError, "from 0 to k's 4 tokens, got 5 at index 1"),
        (Q, POOL[:2], {"kv_start": [-1, 0]}, ValueError, "got -1 at index 0"),
        (
            Q,
            POOL[:2],
            {"kv_start": [0]},
            ValueError,
            r"kv_start must have the shape \(B,\) = \(2,\)",
        ),
        (Q[:, :, 0], POOL, PACKED, ValueError, "a batch row for each of the 2 sequences"),
        (Q[:, :, 0], POOL, PACKED | {"layout": None}, ValueError, "4-D cache is ambiguous"),
        (Q[:, :, 0], POOL[0], PACKED, ValueError, "k and v a 4-D cache"),
        (
            Q[:, :, 0],
            Q[:, :, 0],
            {"cu_seqlens": [0, 2], "kv_start": [0]},
            ValueError,
            "kv_start needs",
        ),
    ],
)
def test_bad_input_is_named(q, k, options, error, message, call):
    with pytest.raises(error, match=message):
        call(q, k, k, **options)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("block_table", (0, 17), -1, r"got -1 at \[0, 17\]"),
        ("block_table", (1, 1), PAGED.pages, rf"{PAGED.pages} pages.*at \[1, 1\]"),
        ("block_table", (0, 0), 2**32 + 1, rf"got {2**32 + 1} at \[0, 0\]"),
        ("seqlens_kv", 1, 305, "seqlens_kv must stay within the 304 tokens of k"),
        ("seqlens_kv", 2, -4, "seqlens_kv must not be negative"),
        ("cu_seqlens", 2, 1, "cu_seqlens must never decrease"),
        ("kv_start", 1, -1, "kv_start must be from 0"),
    ],
)
def test_bad_input_on_the_device_spoils_the_whole_call(
    name, index, value, message, target, unseen_lengths, monkeypatch
):
    monkeypatch.setattr("cudnn_attn._pages.check_on_the_host", lambda *given: None)
    guards, options = Guards(monkeypatch), with_lengths_on(target.device, PAGED.options)
    inputs = list(map(guards.around, inputs_for(PAGED, target)))
    bad = options[name].long()
    bad[index] = value
    results = forward(inputs, backend=target.backend, **options | {name: bad})
    assert all(x.isnan().all() for x in results.values())
    with pytest.raises(ValueError, match=message):
        check_errors()
    guards.check()
    Expected(inputs, PAGED.options).check(forward(inputs, backend=target.backend, **options))


@pytest.mark.parametrize("target", TARGETS)
def test_tables_and_starts_as_people_give_them(target):
    inputs = inputs_for(PAGED, target)
    want = forward(inputs, backend=target.backend, **PAGED.options)["out"]
    table, starts = (
        torch.tensor(PAGED.options[name], device=target.device)
        for name in ("block_table", "kv_start")
    )
    for given in (
        {"block_table": table, "kv_start": starts.short()},
        {"block_table": table.int().T.contiguous().T, "kv_start": starts.repeat_interleave(2)[::2]},
        {"block_table": table.clamp(max=999).short().cpu().numpy()},
    ):
        assert torch.equal(
            forward(inputs, backend=target.backend, **PAGED.options | given)["out"], want
        )
    with_a_leading_one = inputs[0].transpose(0, 1)[None], *inputs[1:]
    out = forward(with_a_leading_one, backend=target.backend, **PAGED.options)["out"]
    torch.testing.assert_close(out[0].transpose(0, 1), want)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("page", [0, 16])
def test_a_window_reads_no_key_behind_it(page, target):
    case = cached(2, [300, 90], window=(70, 0), page=page, **FEW)
    q, k, v, dout = inputs = inputs_for(case, target)
    expected = Expected(inputs, case.options)
    for x in (k, v):
        if page:
            x[case.options["block_table"][0][14], :, :4] = torch.nan
        else:
            x[0, :, :228] = torch.nan
    expected.check(forward((q, k, v, dout), backend=target.backend, **case.options))


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", TARGETS)
def test_a_plan_takes_new_tables_and_allocates_nothing(target):
    other = cached(
        [0, 2, 1], [5, 130, 300], pack=True, page=16, causal=True, kv_start=[0, 0, 40], **FEW
    )
    planned = plan(*inputs_for(PAGED, target)[:3], backend=target.backend, **PAGED.options)
    workspace = torch.empty(planned.workspace_bytes, dtype=torch.uint8, device=target.device)
    inputs, names = (
        inputs_for(other, target),
        ("cu_seqlens", "seqlens_kv", "kv_start", "block_table"),
    )
    counts = target == TRITON
    for options in (other.options, with_lengths_on(target.device, other.options)):
        out = torch.full_like(inputs[0], torch.nan)
        before = counts and torch.cuda.memory_stats()["allocation.all.allocated"]
        planned.run(*inputs[:3], out=out, workspace=workspace, **{x: options[x] for x in names})
        assert before == (counts and torch.cuda.memory_stats()["allocation.all.allocated"])
        Expected(inputs, other.options).check({"out": out})


@pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
@pytest.mark.parametrize("name", ["mixed-paged", "mixed-token-major"])
def test_autocast_and_a_negative_scale_over_a_cache(name, target):
    case, narrow = CACHE_CASES[name], target._replace(dtype=torch.bfloat16)
    inputs, options = inputs_for(case, narrow), case.options | {"scale": -0.1}
    wide, expected = [x.float() for x in inputs[:3]], Expected(inputs, options)
    with torch.autocast(target.device, torch.bfloat16):
        expected.check({"out": sdpa(*wide, **options)})
        expected.check({"out": plan(*wide, **options).run(*wide)})


@pytest.mark.unpoisoned
@pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning")
@pytest.mark.parametrize("target", [CPU.param(), AUTOMATIC.param()])
@pytest.mark.parametrize("name", ["mixed-head-major", "mixed-paged-left-padded", "left-padded"])
def test_caches_trace_whole_with_their_gradients(name, target):
    torch.compiler.reset()
    case = CACHE_CASES[name]
    inputs, options = inputs_for(case, target), options_for(case, target)
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    given = with_lengths_on(target.device, options)
    Expected(inputs, options).check(differentiate(compiled, *inputs, return_lse=True, **given))


@pytest.mark.parametrize("target", TARGETS)
def test_starts_rewritten_before_the_backward_do_not_reach_it(target):
    case = cached(9, [30, 20], kv_start=[11, 0], **FEW)
    inputs, options = inputs_for(case, target), with_lengths_on(target.device, case.options)

    def attention(*qkv):
        results = sdpa(*qkv, return_lse=True, backend=target.backend, **options)
        options["kv_start"].zero_()
        return results

    Expected(inputs, case.options).check(differentiate(attention, *inputs))


def decode_step(pool, q, k, v, cu_seqlens, seqlens_kv, block_table, sinks):
    given = {"cu_seqlens": cu_seqlens, "seqlens_kv": seqlens_kv, "block_table": block_table}
    append_kv(pool[0], pool[1], k, v, layout="bshd", **given)
    return sdpa(q, pool[0], pool[1], layout="bshd", causal=True, sinks=sinks, **given)


@pytest.mark.unpoisoned
@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize(
    ("how", "target"),
    [
        *((how, CPU) for how in ("eager", "compiled")),
        *(
            pytest.param(how, TRITON, marks=pytest.mark.gpu)
            for how in ("eager", "compiled", "captured")
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else x.device,
)
@pytest.mark.smoke
def test_one_step_serves_as_lengths_and_tables_change(how, target):
    """Three slots, each of which in turn idles, prefills and decodes."""
    kind = {"device": target.device, "dtype": target.dtype}
    generator = torch.Generator().manual_seed(0)
    history = torch.randn(3, 3, 200, 2, 32, generator=generator).to(**kind)  # q, k and v
    pool, sinks = torch.full((2, 40, 16, 2, 32), torch.nan, **kind), torch.tensor([1, -1], **kind)
    pages = torch.randperm(39, generator=generator).view(3, 13).int()
    new = torch.zeros(3, 150, 2, 32, **kind)
    indices = [
        torch.zeros(shape, dtype=torch.int32, device=target.device) for shape in (4, 3, (3, 13))
    ]
    torch.compiler.reset()
    step = torch.compile(decode_step, fullgraph=True) if how == "compiled" else decode_step
    step(pool, *new, *indices, sinks)
    if how == "captured":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step(pool, *new, *indices, sinks)
        plan_cache.clear()
    lengths = torch.zeros(3, dtype=torch.int64)
    for counts in torch.tensor([[140, 0, 3], [1, 0, 1], [1, 31, 0], [4, 1, 100], [1, 1, 1]]):
        spans = [
            slice(n, n + count) for n, count in zip(lengths.tolist(), counts.tolist(), strict=True)
        ]
        lengths += counts
        new[:, : counts.sum()] = torch.cat([history[:, b, s] for b, s in enumerate(spans)], 1)
        table = pages.where(torch.arange(13) * 16 < lengths[:, None], -1)
        totals = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        for x, values in zip(indices, (totals, lengths * (counts > 0), table), strict=True):
            x.copy_(values)
        if how == "captured":
            graph.replay()
        else:
            with plan_cache.frozen():
                out = step(pool, *new, *indices, sinks)
        options = {"cu_seqlens": totals.tolist(), "seqlens_kv": lengths.tolist(), "sinks": sinks}
        inputs = new[0], history[1], history[2], new[0]
        Expected(inputs, options | {"layout": "bshd", "causal": True}).check({"out": out})


@pytest.mark.gpu
@pytest.mark.unpoisoned
def test_a_decode_step_never_waits_for_the_gpu():
    pool, new = (
        torch.zeros(shape, device="cuda").half() for shape in ((2, 3, 16, 2, 32), (3, 1, 2, 32))
    )
    host = [0, 1], [20], [[2, 0]]
    on_gpu = [torch.tensor(x, device="cuda") for x in host]
    decode_step(pool, *new, *on_gpu, None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [decode_step(pool, *new, *given, None) for given in (host, on_gpu)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(*outs)


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("heads_outermost", [False, True])
def test_a_pool_of_over_two_to_the_31_elements_is_used_where_it_lies(heads_outermost):
    pages, kind = 140_000, {"device": "cuda", "dtype": torch.bfloat16}
    if heads_outermost:
        pool = torch.empty(4, pages, 2, 16, 128, **kind).permute(2, 1, 3, 0, 4)
    else:
        pool = torch.empty(pages, 2, 16, 4, 128, **kind).transpose(0, 1)
    new = torch.randn(3, 40, 4, 128, **kind)
    out = decode_step(pool, *new, [0, 40], [40], [[pages - 1, 0, pages // 2]], None)
    Expected((*new, new[0]), {"cu_seqlens": [0, 40], "causal": True}).check({"out": out})
    assert plan_cache.stats().peak_workspace_bytes < 2**26
