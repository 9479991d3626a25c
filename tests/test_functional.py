"""The adapter for PyTorch's attention, against PyTorch's own."""

import random

import pytest
import torch
from harness import CPU, TRITON
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from cudnn_attn._verify.judge import Expected, differentiate
from cudnn_attn.functional import scaled_dot_product_attention as ours

TARGETS = pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])


@sdpa_kernel(SDPBackend.MATH)
def pytorch(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, **options)


def generated_call(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    heads, queries, keys = draw.choice([1, 3, 6]), draw.randint(1, 20), draw.randint(1, 20)
    leading = [draw.randint(1, 3), draw.randint(1, 3), heads][draw.choice([0, 1, 1, 1, 2, 3]) :]
    options = {"enable_gqa": bool(leading) and draw.random() < 0.4}

    def broadcasting(shape, least):
        shape = [1 if draw.random() < 0.25 else size for size in shape]
        return shape[draw.randint(0, max(len(shape) - least, 0)) * (draw.random() < 0.3) :]

    shapes = [broadcasting(leading, options["enable_gqa"]) for _ in "qkv"]
    if options["enable_gqa"]:
        shapes[0][-1] = heads
        for shape in shapes[1:]:
            shape[-1] = draw.choice([n for n in (1, 2, 3, 6) if heads % n == 0])
    ends = (queries, 16), (keys, 16), (keys, draw.choice([16, 8]))
    qkv = [torch.randn(*a, *b, generator=generator) for a, b in zip(shapes, ends, strict=True)]
    kind = draw.choice([None, "causal", "bool", "float"])
    if kind in ("bool", "float"):
        scores = [*pytorch(*qkv[:2], qkv[1], **options).shape[:-1], keys]
        mask = torch.randn(broadcasting(scores, 2), generator=generator)
        hidden = mask < -0.8
        options["attn_mask"] = ~hidden if kind == "bool" else mask.masked_fill(hidden, -torch.inf)
    options |= {"is_causal": kind == "causal", "scale": draw.choice([None, 0.4])}
    return qkv, options


def with_gradients(attention, qkv, options):
    options = dict(options)
    leaves = [x.detach().requires_grad_() for x in qkv]
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        leaves.append(mask.detach().requires_grad_())
        options["attn_mask"] = leaves[-1]
    out = attention(*leaves[:3], **options)
    dout = torch.arange(out.numel(), device=out.device).sin().view_as(out).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, dout)


@pytest.mark.parametrize("seed", range(300))
def test_a_generated_call(seed):
    qkv, options = generated_call(seed)
    qkv = [x.double() for x in qkv]
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        options["attn_mask"] = mask.double()
    torch.testing.assert_close(*(with_gradients(f, qkv, options) for f in (ours, pytorch)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_a_generated_call_on_the_gpu(seed):
    qkv, options = generated_call(seed)
    wanted = with_gradients(pytorch, qkv, options)
    options = {name: x.cuda() if torch.is_tensor(x) else x for name, x in options.items()}
    got = with_gradients(ours, [x.cuda() for x in qkv], options)
    torch.testing.assert_close(got, wanted, check_device=False, rtol=1e-4, atol=1e-4)


@TARGETS
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.smoke
def test_a_causal_bias(bias, target):
    inputs = [torch.randn(2, 2, n, 16).to(target.device, target.dtype) for n in (30, 50, 50, 30)]
    got = differentiate(lambda *qkv: (ours(*qkv, bias(30, 50)), qkv[0]), *inputs)
    del got["lse"]
    mask = bias(30, 50)._materialize(target.device)[None, None]
    Expected(inputs, {"attn_mask": mask}).check(got)


def jagged(lengths, heads, target, gaps=False):
    """The leaf, and a (B, H, j, D) view of it."""
    lengths = torch.tensor(lengths, device=target.device)
    offsets = F.pad((lengths + 2 * gaps).cumsum(0), (1, 0)) + gaps
    values = torch.full((int(offsets[-1]), heads, 16), torch.nan)
    for start, length in zip(offsets.tolist(), lengths.tolist(), strict=False):
        values[start : start + length].normal_()
    values = values.to(target.device, target.dtype).requires_grad_()
    return values, (offsets, lengths if gaps else None)


def nested(values, place):
    return torch.nested.nested_tensor_from_jagged(values, *place).transpose(1, 2)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("target", [CPU.param(), TRITON._replace(dtype=torch.float32).param()])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("gaps", ["", "q", "k", "qk"])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.smoke
def test_jagged_tensors(cross, gaps, causal, target):
    q, of_q = jagged([5, 0, 12], 4, target, "q" in gaps)
    k, of_k = jagged([9, 3, 7] if cross else [5, 0, 12], 2, target, "k" in gaps)
    if not cross and len(gaps) != 1:
        of_k = of_q
    v = (k.detach() * 2).sin().requires_grad_()
    qkv = nested(q, of_q), nested(k, of_k), nested(v, of_k)
    options = {"is_causal": causal, "enable_gqa": True}

    out = ours(*qkv, **options)

    assert out.shape == qkv[0].shape  # with the same ragged size, so that the two can be added
    assert gaps or out.transpose(1, 2).is_contiguous()

    def rows(x, place):
        offsets, lengths = place
        counts = offsets.diff() if lengths is None else lengths
        return [x[i : i + n].transpose(0, 1) for i, n in zip(offsets, counts, strict=False)]

    each = zip(rows(q, of_q), rows(k, of_k), rows(v, of_k), strict=True)
    wanted = torch.cat([pytorch(*one, **options) for one in each], 1)
    got = torch.cat(rows(out.transpose(1, 2).values(), of_q), 1)
    results = [(x, *torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (got, wanted)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.unpoisoned
def test_jagged_tensors_in_other_orders():
    x = torch.nested.nested_tensor([torch.randn(n, 3, 8) for n in (2, 5)], layout=torch.jagged)
    for y in (x, x.transpose(1, 2), x.flatten(2)):
        for got, each in zip(ours(y, y, y).unbind(), y.unbind(), strict=True):
            torch.testing.assert_close(got, pytorch(each, each, each))


def jagged_leaves(*learned):
    offsets = torch.tensor([0, 2, 7])
    return [nested(torch.randn(7, 3, 8), (offsets, None)).requires_grad_(x) for x in learned]


@pytest.mark.unpoisoned
@pytest.mark.parametrize("learned", ["q", "v", "qkv"])
def test_jagged_leaves_get_pytorchs_gradients(learned):
    qkv = jagged_leaves(*(name in learned for name in "qkv"))
    leaves = [x for x in qkv if x.requires_grad]
    got, wanted = (
        torch.autograd.grad(attention(*qkv).values().square().sum(), leaves)
        for attention in (ours, pytorch)
    )
    for x, mine, theirs in zip(leaves, got, wanted, strict=True):
        assert mine.shape == x.shape
        torch.testing.assert_close(mine.values(), theirs.values())


@pytest.mark.unpoisoned
@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_jagged_leaf_as_q_k_and_v_adds_up_its_gradients(checkpointed):
    (x,) = jagged_leaves(True)
    (wanted,) = torch.autograd.grad(pytorch(x, x, x).values().square().sum(), x)
    out = checkpoint(ours, x, x, x, use_reentrant=False) if checkpointed else ours(x, x, x)
    out.values().square().sum().backward()
    torch.testing.assert_close(x.grad.values(), wanted.values())


@pytest.mark.unpoisoned
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_jagged_result_with_no_history_is_a_whole_tensor(mode):
    q, k, v = jagged_leaves(*[mode is not torch.enable_grad] * 3)
    wanted = (pytorch(q, k, v) + q).values()
    with mode():
        out = ours(q, k, v)
        assert not out.requires_grad
        torch.testing.assert_close((out + q).values(), wanted)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("changed", range(4))
def test_a_jagged_tensor_that_changes_before_the_backward_is_noticed(changed):
    qkv = jagged_leaves(True, True, True)
    out = ours(*qkv)
    with torch.no_grad():
        (*qkv, out)[changed].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.values().sum().backward()


@pytest.mark.unpoisoned
@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_jagged_tensors_have_no_second_derivative(loss):
    q, k, v = jagged_leaves(True, True, True)
    (dq,) = torch.autograd.grad(loss(ours(q, k, v).values()), q, create_graph=True)
    (wanted,) = torch.autograd.grad(loss(pytorch(q, k, v).values()), q)
    torch.testing.assert_close(dq.values(), wanted.values())
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(dq.values().sum(), k, allow_unused=True)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    q, k = torch.randn(2, 3, 4, 5, 8), torch.randn(3, 2, 7, 8)
    for mask in (torch.randn(5, 7), causal_lower_right(5, 7)):
        got = compiled(q, k, k, mask, enable_gqa=True)
        torch.testing.assert_close(got, ours(q, k, k, mask, enable_gqa=True))
    x = torch.nested.nested_tensor([torch.randn(n, 3, 8) for n in (2, 5)], layout=torch.jagged)
    x = x.transpose(1, 2)
    torch.testing.assert_close(compiled(x, x, x).values(), ours(x, x, x).values())


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (0, 3, 8), (2, 0, 3, 8), (2, 2, 0, 8)])
def test_empty_inputs(shape):
    x = torch.ones(shape)
    assert ours(x, x, x).shape == shape


X = torch.ones(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, X[:, :2], X[:, :2]), {}, ValueError, "enable_gqa=True"),
        ((X, X[:, :3], X[:, :2]), {"enable_gqa": True}, ValueError, "got 3 and 2 for 4"),
        ((X, X.repeat(2, 1, 1, 1), X), {}, ValueError, "must broadcast"),
        ((X[0, 0, 0], X, X), {}, ValueError, "at least 2 dims"),
        ((X, X, None), {}, TypeError, "NoneType"),
        ((X, X, X, torch.ones(3, 5)), {}, ValueError, "attn_mask must broadcast"),
        ((X, X, X, X[None, ..., :5]), {}, ValueError, "at most 4 dims"),
        ((X[None], X, X, torch.ones(3, 1, 5, 5)), {}, ValueError, "attn_mask must broadcast"),
        ((X, X, X, causal_lower_right(4, 5)), {}, ValueError, r"\(5, 5\) queries and keys"),
        ((X, X, X, causal_lower_right(5, 5)), {"is_causal": True}, ValueError, "is_causal"),
        ((torch.nested.as_nested_tensor(X, layout=torch.jagged), X, X), {}, TypeError, "jagged"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ours(*arguments, **options)
