"""A backward that is too large for cuDNN is cut by heads, with no GPU needed to check how."""

import pytest
import torch
from harness import checked_call, request_of

from cudnn_attn import _ops
from cudnn_attn._backends.cudnn import placement, split, support
from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._backends.torch import tiles
from cudnn_attn._request import new_results
from cudnn_attn._verify.case import make_inputs
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

HOPPER = Gpu(90, 91900)


def backward_of(tokens, heads, kv_heads):
    q, k = (torch.empty(1, h, tokens, 128, device="meta").bfloat16() for h in (heads, kv_heads))
    return request_of(q, k, k)[0].expected_backward()


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "part"),
    [
        (2**19, 32, 8, (32, 8)),
        (2**19 + 1, 32, 8, (16, 4)),
        (2**23, 32, 8, (2, 1)),
        (2**20, 28, 4, (14, 2)),
        (2**22, 12, 2, (3, 1)),
    ],
)
def test_parts_fit_and_never_straddle_a_kv_head(tokens, heads, kv_heads, part):
    found = split.part_of(backward_of(tokens, heads, kv_heads))
    assert (found.q.heads, found.k.heads) == part


def test_one_head_that_is_too_large_is_refused():
    assert support.reasons(backward_of(2**24, 2, 1), HOPPER) == []
    assert "2**31" in support.reasons(backward_of(2**24 + 1, 2, 1), HOPPER)[0]


@pytest.mark.usefixtures("fresh_state")
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("name", ["dense-mqa", "padded-cross-causal", "packed-cross-causal"])
def test_the_parts_add_up(name, heads, monkeypatch):
    case = CASES[name]
    elements = case.batch * max(case.tokens, case.tokens_kv or 0) * case.dim
    monkeypatch.setattr(placement, "BACKWARD_ELEMENTS", heads * elements)
    q, k, v, dout = inputs = make_inputs(case, "cpu", torch.float32)
    forward, sequences = checked_call(case, "cpu", torch.float32)
    out, lse = _ops.forward(
        q, k, v, {}, (forward, _ops.forward_route(forward, None), sequences, None)
    )
    request = forward.expected_backward()
    part = split.part_of(request)
    assert part.q.heads == heads

    gradients = dict(zip(("dq", "dk", "dv"), new_results(request), strict=True))
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout} | gradients
    split.run_in_parts(request, part, tensors, lambda pieces: tiles.run(part, sequences, pieces))
    Expected(inputs, case.options).check(gradients)
