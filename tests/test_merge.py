import pytest
import torch
from harness import CPU, KERNELS, TRITON, inputs_for

from cudnn_attn import merge, sdpa
from cudnn_attn._verify.case import dense
from cudnn_attn._verify.judge import Expected, differentiate


def in_parts(cuts, backend):
    """Attention over a padded batch, with its keys cut into runs."""

    def attention(q, k, v, seqlens_kv, sinks=None):
        parts = []
        for start, stop in cuts:
            lengths = [min(max(n - start, 0), stop - start) for n in seqlens_kv]
            keys = k[:, :, start:stop], v[:, :, start:stop]
            given = {"sinks": None if start else sinks, "seqlens_kv": lengths}
            parts.append(sdpa(q, *keys, return_lse=True, backend=backend, **given))
        return merge(*zip(*parts, strict=True))

    return attention


@pytest.mark.parametrize(
    "target", [CPU.param(), KERNELS.param(), TRITON._replace(backend=None).param()]
)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_merged_parts_are_attention_over_all_the_keys(with_sinks, target):
    # One sequence has keys in every part, one in the first alone, and one in none.
    sizes = {"batch": 3, "tokens": 30, "tokens_kv": 50, "heads": 2, "kv_heads": 1, "dim": 16}
    case = dense(seqlens_kv=[50, 9, 0], **sizes)
    inputs, options = inputs_for(case, target), dict(case.options)
    if with_sinks:
        options["sinks"] = torch.tensor([0.5, 2], device=target.device, requires_grad=True)
    attention = in_parts([(0, 20), (20, 21), (21, 50)], target.backend)
    results = differentiate(attention, *inputs, through_lse=True, **options)
    Expected(inputs, options, through_lse=True).check(results)


def parts(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(3, 5, 2, 4, dtype=dtype, generator=generator)
    return outs, torch.randn(3, 5, 2, dtype=torch.float64, generator=generator)


def test_its_gradients_are_exact_to_the_second_order():
    inputs = [x.requires_grad_() for x in parts()]
    assert torch.autograd.gradcheck(merge, inputs)
    assert torch.autograd.gradgradcheck(merge, inputs)


def test_an_empty_row_is_ignored_whatever_it_holds():
    outs, lses = parts()
    lses[:, 0], lses[1:, 1] = -torch.inf, -torch.inf
    outs[:, 0], outs[1:, 1] = torch.nan, torch.inf
    out, lse = merge(outs.requires_grad_(), lses.requires_grad_())
    assert out[0].eq(0).all()
    assert lse[0].isneginf().all()
    assert torch.equal(out[1], outs[0, 1])
    assert torch.equal(lse[1], lses[0, 1])
    given = torch.ones_like(out), torch.ones_like(lse)
    for gradient in torch.autograd.grad((out, lse), (outs, lses), given):
        assert gradient.isfinite().all()
        assert not gradient[:, 0].any()
        assert not gradient[1:, 1].any()


def test_large_logs_do_not_overflow_and_a_nan_shows():
    outs, lses = parts(torch.float16)
    lses[0, 4] = torch.nan
    (out, lse), (far_out, far_lse) = merge(outs, lses.float()), merge(outs, lses + 1e4)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(far_out[:4], out[:4])
    torch.testing.assert_close((far_lse[:4] - 1e4).float(), lse[:4])
    assert out[4].isnan().all()


def test_one_part_is_itself_and_it_compiles_whole():
    outs, lses = parts(torch.float32)
    assert all(map(torch.equal, merge([outs[0]], [lses[0]]), (outs[0], lses[0])))
    compiled = torch.compile(merge, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(list(outs), list(lses)), merge(outs, lses))


OUT, LSE = torch.ones(5, 2, 4), torch.ones(5, 2)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one"),
        ([OUT, OUT], [LSE], ValueError, "got 2 outs and 1 lses"),
        ([OUT, OUT], [LSE, LSE.T], ValueError, r"each lse \(5, 2\), got .* \(2, 5\) at index 1"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"each out must have the shape \(5, 2, 4\)"),
        ([OUT, OUT.to("meta")], [LSE, LSE], ValueError, "must all be on cpu"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, "outs must have one dtype"),
        ([OUT], [LSE.int()], TypeError, "lses must be floating point"),
        ([OUT], [None], TypeError, "each of lses must be a torch.Tensor"),
        (3, [LSE], TypeError, "outs must be a list of tensors"),
    ],
)
def test_bad_input_is_named(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge(outs, lses)
