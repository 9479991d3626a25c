"""The reference against PyTorch and against results worked out by hand, and the judge itself."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from cudnn_attn._verify.case import make_inputs
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.reference import reference
from cudnn_attn._verify.suite import CASES


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"scale": 0.7}, {"scale": 0.7}),
        ({"causal": True, "align": "top_left"}, {"is_causal": True}),
        ({"causal": True}, {"attn_mask": causal_lower_right(5, 9)}),
    ],
)
def test_matches_pytorch(ours, theirs):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, *shape).double() for shape in [(6, 5, 8), (2, 9, 8), (2, 9, 4)])
    expected = scaled_dot_product_attention(q, k, v, enable_gqa=True, **theirs)
    torch.testing.assert_close(reference(q, k, v, **ours)[0], expected)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"window": (1, 0)}, ["0110", "0011"]),
        ({"window": (0, 1), "align": "top_left"}, ["1100", "0110"]),
        ({"window": (1, 2), "causal": True, "align": "top_left"}, ["1000", "1100"]),
        ({"seqlens": [2], "seqlens_kv": [1], "causal": True}, ["0000", "1000"]),
        ({"seqlens": [1], "seqlens_kv": [3]}, ["1110", "0000"]),
        ({"cu_seqlens": [0, 1, 2], "cu_seqlens_kv": [0, 1, 3]}, ["1000", "0110"]),
    ],
)
def test_which_keys_are_seen(options, rows):
    q, k, v = torch.zeros(1, 1, 2, 1), torch.zeros(1, 1, 4, 1), torch.eye(4)[None, None]
    out, lse = reference(q, k, v, **options)
    assert ["".join(str(int(x > 0)) for x in row) for row in out[0, 0]] == rows
    counts = [row.count("1") for row in rows]
    assert lse[0, 0].tolist() == pytest.approx([math.log(n) if n else -math.inf for n in counts])


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
@pytest.mark.parametrize("fault", [0.2, math.nan])
def test_the_judge_sees_one_wrong_element(name, fault):
    case = CASES["packed-causal"]
    expected = Expected(make_inputs(case, "cpu", torch.bfloat16), case.options)
    result = expected.exact[name].to(torch.float32 if name == "lse" else torch.bfloat16)
    expected.check({name: result})
    result[100, 1] += fault
    with pytest.raises(AssertionError, match=name):
        expected.check({name: result})
