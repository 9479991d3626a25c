"""Where dropout's randomness comes from, and how random it is."""

import pytest
import torch
from harness import CPU, KERNELS, TORCH_GPU, TRITON, inputs_for
from torch.utils.checkpoint import checkpoint

from cudnn_attn import _dropout, plan, sdpa
from cudnn_attn._verify.case import dense

TARGETS = [CPU.param(), TORCH_GPU.param(), KERNELS.param()]
ON_BOTH = [CPU.param(), TRITON.param()]
KEYS = 32


def probe(target):
    """Inputs whose ``out`` is the weights, which are all equal before dropout."""
    q = torch.zeros(1, 2, KEYS, KEYS, device=target.device, dtype=target.dtype)
    return q, q, (q + torch.eye(KEYS, device=target.device, dtype=target.dtype)).requires_grad_()


def attention_on(target, p=0.5):
    return lambda *qkv: sdpa(*qkv, dropout_p=p, backend=target.backend)


def assert_the_backward_drops_the_same(out, v):
    """With the identity as the gradient of ``out``, dv is the transposed weights."""
    (dv,) = torch.autograd.grad(out, v, v.detach())
    assert 0.4 < out.eq(0).float().mean() < 0.6
    assert torch.equal(dv.mT != 0, out != 0)


@pytest.mark.parametrize("target", TARGETS)
def test_it_repeats_from_a_seed_and_changes_with_each_call(target):
    qkv, attention = probe(target), attention_on(target)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append((attention(*qkv), attention(*qkv)))
    assert all(map(torch.equal, runs[0], runs[1]))
    assert not torch.equal(*runs[0])
    assert not torch.equal(runs[0][0], runs[2][0])
    assert set(runs[0][0].unique().tolist()) == {0, 2 / KEYS}
    assert_the_backward_drops_the_same(runs[0][0], qkv[2])


@pytest.mark.parametrize("target", TARGETS)
def test_it_leaves_lse_alone_and_a_call_without_it_draws_nothing(target):
    qkv = inputs_for(dense(batch=1, tokens=20, heads=1, kv_heads=1, dim=16), target)[:3]
    torch.manual_seed(0)
    plain = sdpa(*qkv, dropout_p=0.0, return_lse=True, backend=target.backend)[1]
    drawn = torch.rand(3, device=target.device)
    torch.manual_seed(0)
    assert torch.equal(drawn, torch.rand(3, device=target.device))
    dropped = sdpa(*qkv, dropout_p=0.5, return_lse=True, backend=target.backend)[1]
    torch.testing.assert_close(dropped, plain)


@pytest.mark.parametrize("target", TARGETS)
def test_a_checkpoint_redraws_the_same_mask(target):
    qkv = probe(target)
    out = checkpoint(attention_on(target), *qkv, use_reentrant=False)
    torch.rand(5, device=target.device)
    assert_the_backward_drops_the_same(out, qkv[2])


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", ON_BOTH)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_compiled_call_has_a_new_mask(checkpointed, target):
    def twice(*qkv):
        if checkpointed:
            return [checkpoint(attention, *qkv, use_reentrant=False) for _ in range(2)]
        return attention(*qkv), attention(*qkv)

    torch.compiler.reset()
    qkv, attention, compiled = (
        probe(target),
        attention_on(target),
        torch.compile(twice, fullgraph=True),
    )
    torch.manual_seed(0)
    first, second = compiled(*qkv), compiled(*qkv)
    torch.manual_seed(0)
    assert torch.equal(compiled(*qkv)[0], first[0])
    assert not torch.equal(*first)
    assert not torch.equal(first[0], second[0])
    assert_the_backward_drops_the_same(first[1], qkv[2])


@pytest.mark.gpu
@pytest.mark.unpoisoned
@pytest.mark.parametrize("how", ["sdpa", "plan", "reduce-overhead"])
def test_each_replay_of_a_graph_has_a_new_mask(how):
    q, k, v = qkv = probe(TRITON)
    attention = attention_on(TRITON)
    if how == "plan":
        attention = plan(*qkv, dropout_p=0.5).run
    elif how == "reduce-overhead":
        torch.compiler.reset()
        attention = torch.compile(attention, fullgraph=True, mode=how)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        leaf = v.detach().requires_grad_()
        out = attention(q, k, leaf)
        (dv,) = (out.mT,) if how == "plan" else torch.autograd.grad(out, leaf, v.detach())
        return torch.stack([out.detach(), dv.mT]) != 0

    masks = [step() for _ in range(5)]
    if how != "reduce-overhead":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        masks = [(graph.replay(), captured.clone())[1] for _ in range(5)]
    assert all(torch.equal(*mask) for mask in masks)
    assert len(torch.stack(masks).unique(dim=0)) == 5


def kept(seed, p, heads=1, size=1024):
    words = _dropout.draw_seed(torch.device("cpu"), torch.Generator().manual_seed(seed))
    return _dropout.is_kept(*_dropout.hashes(words, 1, heads, size, size), p)[0]


def standardised(mask, p):
    return (mask.double() - (1 - p)) / (p * (1 - p)) ** 0.5


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_share_that_is_dropped_is_right_in_all_and_in_each_row_and_column(p):
    x = standardised(kept(0, p)[0], p)
    assert abs(x.mean()) * 1024 < 4
    for axis in (0, 1):
        assert 0.85 < (x.mean(axis) * 32).std() < 1.15


@pytest.mark.parametrize("seed", range(3))
def test_no_pattern_joins_neighbours_heads_or_seeds(seed):
    x, other_head = standardised(kept(seed, 0.5, heads=2), 0.5)
    other_seed = standardised(kept(seed + 3, 0.5)[0], 0.5)
    for other, own_shift in ((x, 1), (other_head, 0), (other_seed, 0)):
        at_each_shift = torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(other).conj())
        assert at_each_shift.flatten()[own_shift:].abs().max() / 1024 < 6  # of a million normals
    squares = x * x.roll(1, 0) * x.roll(1, 1) * x.roll((1, 1), (0, 1))
    assert abs(squares.mean()) * 1024 < 4
    assert torch.linalg.matrix_norm(x, 2) < 1.03 * 2 * 32  # as for independent entries
