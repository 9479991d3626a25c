"""A derivative that sdpa lacks is an error, and never a zero."""

from functools import partial

import pytest
import torch
from harness import CPU, EACH_BACKEND, TRITON, inputs_for
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint

from cudnn_attn import append_kv, explain, plan, sdpa
from cudnn_attn._verify.case import dense

pytestmark = pytest.mark.unpoisoned

CASE = dense(batch=1, heads=2, kv_heads=2, tokens=8)
EACH_DEVICE = [CPU.param(), TRITON.param()]


def arguments(target):
    q, k, v, _ = inputs_for(CASE, target)
    terms = {"attn_mask": q.new_zeros(1, 1, 8, 8), "sinks": q.new_zeros(2)}
    return {"q": q, "k": k, "v": v, **terms}


class Layer(torch.nn.Module):
    def forward(self, q, k, v, attn_mask, sinks):
        return sdpa(q, k, v, attn_mask=attn_mask, sinks=sinks)


def attention_by(way, given):
    if way == "exported":
        return torch.export.export(Layer(), (), given).module()
    return partial(checkpoint, sdpa, use_reentrant=False) if way == "checkpointed" else sdpa


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize("loss", [torch.sum, torch.norm])  # the first sends a constant gradient
def test_a_gradient_penalty_raises(loss, target):
    q, k, v, _ = inputs_for(CASE, target)
    total = loss(sdpa(q.requires_grad_(), k, v, backend=target.backend))
    (plain,) = torch.autograd.grad(total, q, retain_graph=True)
    (gradient,) = torch.autograd.grad(total, q, create_graph=True)
    assert torch.equal(gradient, plain)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (total + gradient.square().sum()).backward()


@pytest.mark.parametrize("way", ["eager", "checkpointed", "exported"])
@pytest.mark.parametrize("name", ["q", "k", "v", "attn_mask", "sinks"])
@pytest.mark.parametrize("product", [functional.hvp, functional.jvp])
def test_a_product_that_needs_two_backwards_raises(product, name, way):
    given = arguments(CPU)
    attention = attention_by(way, given)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        product(lambda x: attention(**given | {name: x}).sum(), given[name], given[name])


@pytest.mark.parametrize("target", EACH_DEVICE)
@pytest.mark.parametrize("way", ["eager", "exported"])
def test_a_tangent_raises_and_its_absence_does_not(way, target):
    given = arguments(target)
    attention = attention_by(way, given)
    wanted = attention(**given)
    with forward_ad.dual_level():
        assert torch.equal(attention(**given), wanted)
        for name, x in given.items():
            with pytest.raises(NotImplementedError, match="forward-mode"):
                attention(**given | {name: forward_ad.make_dual(x, x)})


def test_slopes_and_appended_keys_take_no_tangent():
    x, slopes, cache = torch.ones(1, 2, 4, 8), torch.ones(2), torch.zeros(2, 1, 2, 4, 8)
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="forward-mode"):
            sdpa(x, x, x, alibi_slopes=forward_ad.make_dual(slopes, slopes))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            append_kv(*cache, forward_ad.make_dual(x, x), x, seqlens_kv=[4])
    assert not cache.any()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap, torch.func.functionalize])
@pytest.mark.parametrize("entry", ["sdpa", "explain", "plan", "run", "append_kv"])
def test_the_transforms_of_torch_func_are_refused(entry, transform):
    x = torch.ones(1, 2, 4, 8)
    calls = {"sdpa": sdpa, "explain": explain, "plan": plan, "run": plan(x, x, x).run}
    calls["append_kv"] = lambda *three: append_kv(x, *(y.detach() for y in three), seqlens_kv=[4])
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda stacked: calls[entry](stacked.view_as(x), x, x))(x[None])
