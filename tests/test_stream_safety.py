"""Host arguments and a ``Packing`` stay right on a busy GPU, across streams and in CUDA graphs."""

import pytest
import torch
from harness import bf16_inputs

from cudnn_attn import Packing, append_kv, check_errors, sdpa
from cudnn_attn._verify.case import packed
from cudnn_attn._verify.judge import Expected

pytestmark = [pytest.mark.hopper, pytest.mark.unpoisoned]

LENGTHS = [100, 30, 170]
CASE = packed(LENGTHS, causal=True)


def delay_current_stream():
    torch.cuda._sleep(300_000_000)


def overwrite_freed_memory():
    return [torch.full((64,), 7, device="cuda") for _ in range(64)]


def make_attention(compiled):
    """A call that is warmed up, and its check."""
    inputs = bf16_inputs(CASE)

    def attend(packing):
        return sdpa(*inputs[:3], cu_seqlens=packing, causal=True)

    torch.compiler.reset()
    attention = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    attention(Packing.from_lengths([1, 1, 298], "cuda"))
    expected = Expected(inputs, CASE.options)
    torch.cuda.synchronize()

    def check(out):
        torch.cuda.synchronize()
        expected.check({"out": out})

    return attention, check


def test_a_pinned_block_table_may_be_rewritten_once_the_call_returns():
    cache, new = torch.zeros(2, 1, 4, 16, device="cuda"), torch.ones(1, 1, 1, 16, device="cuda")
    table = torch.tensor([[1]]).pin_memory()
    append_kv(cache, cache, new * 0, new * 0, seqlens_kv=[1], block_table=table)
    delay_current_stream()
    append_kv(cache, cache, new, new, seqlens_kv=[1], block_table=table)
    table.zero_()
    assert cache[:, 0, 0, 0].tolist() == [0, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_pinned_kv_start_may_be_rewritten_once_the_call_returns(compiled):
    torch.compiler.reset()
    x = torch.randn(1, 2, 40, 64, device="cuda", dtype=torch.bfloat16)
    attention = torch.compile(sdpa, fullgraph=True, backend="aot_eager") if compiled else sdpa
    kv_start = torch.tensor([30]).pin_memory()
    expected = attention(x, x, x, kv_start=kv_start)
    torch.cuda.synchronize()
    delay_current_stream()
    actual = attention(x, x, x, kv_start=kv_start)
    kv_start.zero_()
    assert actual.equal(expected)


@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_packing_from_a_busy_stream_serves_another(compiled):
    attention, check = make_attention(compiled)
    with torch.cuda.stream(torch.cuda.Stream()):
        overwrite_freed_memory()
        delay_current_stream()
        packing = Packing.from_lengths(LENGTHS, "cuda")
    check(attention(packing))


@pytest.mark.usefixtures("each_preference")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_packing_may_be_freed_while_another_streams_call_is_queued(compiled):
    attention, check = make_attention(compiled)
    packing = Packing.from_lengths(LENGTHS, "cuda")
    attention(packing)
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_current_stream()
        out = attention(packing)
    del packing
    overwrite_freed_memory()
    check(out)


@pytest.mark.usefixtures("each_preference")
def test_a_captured_packing_may_be_freed_before_the_replay():
    attention, check = make_attention(compiled=False)
    packing = Packing.from_lengths(LENGTHS, "cuda")

    def run_step(packing):
        return packing.pack(packing.unpack(attention(packing)))

    run_step(packing)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run_step(packing)
    del packing
    overwrite_freed_memory()
    graph.replay()
    check(out)


@pytest.mark.usefixtures("each_preference")
def test_each_replay_reports_an_invalid_packing():
    attention, _ = make_attention(compiled=False)
    packing, stream = Packing(torch.tensor([0, 200, 100, 300], device="cuda")), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        attention(packing)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        attention(packing)
    for _ in range(2):
        with pytest.raises(ValueError, match="never decrease"):
            check_errors()
        graph.replay()
    with pytest.raises(ValueError, match="never decrease"):
        check_errors()
