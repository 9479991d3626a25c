"""Bad input gets an error that names it; input as people give it gets the clean form's result."""

import numpy as np
import pytest
import torch

from cudnn_attn import Packing, explain, plan_cache, sdpa

torch.manual_seed(0)
DENSE = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)
PACKED = torch.randn(6, 4, 8), torch.randn(6, 2, 8), torch.randn(6, 2, 8)
Q, K, V = DENSE
CU = [0, 2, 6]
SHORT_KEYS = (PACKED[0], PACKED[1][:5], PACKED[2][:5])

BAD_TYPES = [
    ((Q.numpy(), K, V), {}, "q must be a torch.Tensor, got ndarray"),
    ((Q, K.long(), V), {}, "k must be float16.*got torch.int64"),
    ((Q, K, V.half()), {}, "one dtype, got torch.float32, torch.float32 and torch.float16"),
    ((Q, K, V.to_sparse()), {}, "v must be a plain strided tensor"),
    (PACKED, {"cu_seqlens": [0, 2.5, 6]}, "cu_seqlens must hold integers"),
    (PACKED, {"cu_seqlens": torch.tensor([0.0, 6.0])}, "cu_seqlens must hold integers"),
    (PACKED, {"cu_seqlens": "0,6"}, "cu_seqlens must be an integer tensor.*got a str"),
    (PACKED, {"cu_seqlens": [0, 2**70]}, "cu_seqlens must be an integer tensor"),
    (PACKED, {"cu_seqlens": CU, "max_seqlen": 4.5}, "max_seqlen must be an integer"),
    (DENSE, {"seqlens": [True, False]}, "seqlens must hold integers, got torch.bool"),
    (DENSE, {"seqlens": Packing(CU)}, "seqlens takes one length a sequence"),
    (DENSE, {"causal": "false"}, "causal must be True or False"),
    (DENSE, {"return_lse": None}, "return_lse must be True or False"),
    (DENSE, {"window": (1.5, 0)}, "each side of window must be an integer"),
    (DENSE, {"window": (True, 0)}, "each side of window must be an integer"),
    (DENSE, {"scale": "0.5"}, "scale must be a number"),
    (DENSE, {"scale": torch.ones((), requires_grad=True)}, "scale must be a plain value"),
    (DENSE, {"layout": 1}, "layout must be one of"),
    (DENSE, {"is_causal": True}, "is_causal"),
]

BAD_VALUES = [
    ((Q, K.to("meta"), V), {}, "one device, got cpu, meta and cpu"),
    (PACKED, {}, r"all be \(T, H, D\) and come with cu_seqlens, got q \(6, 4, 8\)"),
    ((Q, K[0], V), {}, "must all be 4-D"),
    ((Q, K[:1], V[:1]), {}, "one batch size"),
    ((Q, K, V[:, :, :5]), {}, "k and v must have the same number of heads and of tokens"),
    ((Q, K[..., :4], V), {}, "q and k must have the same head dim"),
    ((Q[:, :3], K, V), {}, r"multiple of those of k and v.*read as \(B, H, S, D\)"),
    ((Q, K[:, :0], V[:, :0]), {}, "at least 1"),
    ([x[:1] for x in DENSE], {"cu_seqlens": CU}, "ambiguous.*layout='bshd'"),
    (DENSE, {"cu_seqlens": CU, "layout": "bhsd"}, "the batch size must be 1"),
    (PACKED, {"cu_seqlens": [2, 4]}, "cu_seqlens must start at 0, got 2"),
    (PACKED, {"cu_seqlens": [0, 4, 3]}, "never decrease, got 4 then 3 at index 1"),
    (PACKED, {"cu_seqlens": [0, 7]}, "within the 6 tokens of q, got 7"),
    (PACKED, {"cu_seqlens": [0, 2**32 + 6]}, "within the 6 tokens of q"),
    (PACKED, {"cu_seqlens": []}, r"shape \(B \+ 1,\)"),
    (PACKED, {"cu_seqlens": [CU]}, r"shape \(B \+ 1,\).*got \(1, 3\)"),
    (PACKED, {"cu_seqlens_kv": CU}, "cu_seqlens_kv needs cu_seqlens"),
    (PACKED, {"cu_seqlens": CU, "seqlens": [2, 4]}, "got both"),
    (PACKED, {"cu_seqlens": CU, "cu_seqlens_kv": [0, 6]}, "cu_seqlens_kv must describe.*2 seq"),
    (PACKED, {"cu_seqlens": CU, "max_seqlen": 3}, "max_seqlen must be at least.*4, got 3"),
    (PACKED, {"cu_seqlens": CU, "max_seqlen_kv": 3}, "max_seqlen_kv must be at least"),
    (PACKED, {"cu_seqlens": CU, "max_seqlen": -1}, "max_seqlen must not be negative"),
    (SHORT_KEYS, {"cu_seqlens": [0, 5]}, "alone means self-attention.*pass cu_seqlens_kv"),
    (SHORT_KEYS, {"cu_seqlens": CU, "cu_seqlens_kv": CU}, "cu_seqlens_kv.*5 tokens of k"),
    (DENSE, {"seqlens": [1, 2, 3]}, "seqlens must describe the batch's 2 sequences, got 3"),
    (DENSE, {"seqlens": [1, -2]}, "seqlens must not be negative, got -2 at index 1"),
    (DENSE, {"seqlens_kv": [1, 7]}, "seqlens_kv must stay within the 6 tokens of k"),
    ((Q[:, :, :3], K, V), {"seqlens": [1, 2]}, "seqlens alone means self-attention"),
    (DENSE, {"window": 128}, r"window=\(127, 0\).*window=\(128, 0\)"),
    (DENSE, {"window": (1, 2, 3)}, "window must be a pair"),
    (DENSE, {"window": (-2, 0)}, "0 or more, or -1 or None, got -2"),
    (DENSE, {"layout": "sbhd"}, "layout must be one of 'bhsd', 'bshd', got 'sbhd'"),
    (DENSE, {"align": "right"}, "align must be one of"),
    (DENSE, {"backend": "flash"}, "backend must be one of"),
    (DENSE, {"scale": float("nan")}, "scale must be finite"),
    (DENSE, {"output_scale": float("inf")}, "output_scale must be finite"),
    (DENSE, {"dropout_p": 1.5}, "dropout_p must be between 0 and 1"),
    (DENSE, {"softcap": -1}, "softcap must be 0 for none, or between"),
]


@pytest.mark.parametrize("call", [sdpa, explain])
@pytest.mark.parametrize(
    ("error", "qkv", "options", "message"),
    [pytest.param(TypeError, *row, id=row[2]) for row in BAD_TYPES]
    + [pytest.param(ValueError, *row, id=row[2]) for row in BAD_VALUES],
)
def test_bad_input_is_refused_before_any_plan(call, error, qkv, options, message):
    before = plan_cache.stats()
    with pytest.raises(error, match=message):
        call(*qkv, **options)
    assert plan_cache.stats() == before


@pytest.mark.parametrize(
    "given",
    [
        tuple(CU),
        np.array(CU),
        np.array(CU, dtype=np.uint32),
        np.array(CU[::-1])[::-1],
        torch.tensor(CU, dtype=torch.int32),
        torch.tensor(CU, dtype=torch.uint8),
        torch.tensor([0, 9, 2, 9, 6])[::2],
        [np.int64(n) for n in CU],
        Packing(CU),
    ],
    ids=repr,
)
def test_lengths_in_any_container(given):
    assert torch.equal(sdpa(*PACKED, cu_seqlens=given), sdpa(*PACKED, cu_seqlens=CU))


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ({"layout": "BHSD"}, {}),
        ({"backend": "Torch"}, {}),
        ({"softcap": 0, "dropout_p": 0}, {}),
        ({"window": (-1, None)}, {}),
        ({"max_seqlen": torch.tensor(6), "max_seqlen_kv": np.int32(99)}, {}),
        ({"causal": 1}, {"causal": True}),
        ({"causal": np.True_, "align": "Top-Left"}, {"causal": True, "align": "top_left"}),
        ({"window": [np.int64(2), torch.tensor(1)]}, {"window": (2, 1)}),
        ({"window": (2, 3), "causal": True}, {"window": (2, 0)}),
        ({"scale": 1, "output_scale": np.float32(2)}, {"scale": 1.0, "output_scale": 2.0}),
        ({"scale": torch.tensor(0.5)}, {"scale": 0.5}),
    ],
    ids=repr,
)
def test_options_as_people_write_them(given, clean):
    qkv = Q[:, :, :4], K, V
    assert torch.equal(sdpa(*qkv, **given), sdpa(*qkv, **clean))


def test_a_remembered_call_does_not_let_an_equal_bad_value_through():
    sdpa(*DENSE, window=(1, 0), scale=1.0)
    with pytest.raises(TypeError, match="window"):
        sdpa(*DENSE, window=(1.0, 0), scale=1.0)
    with pytest.raises(TypeError, match="scale"):
        sdpa(*DENSE, window=(1, 0), scale=True)


def test_sizes_past_the_limits_are_refused_before_anything_is_allocated():
    def broadcast(*shape):
        return torch.ones(8).expand(*shape, 8)

    short = broadcast(2, 1, 4)
    with pytest.raises(
        ValueError, match=f"k must hold at most {2**31 - 1} tokens in all, got {2**31}"
    ):
        sdpa(short, broadcast(2, 1, 2**30), broadcast(2, 1, 2**30))
    with pytest.raises(ValueError, match=f"at most {2**29} sequences"):
        sdpa(*[broadcast(2**29 + 1, 1, 1)] * 3)


@pytest.mark.parametrize("cu_seqlens", [[0, 2**63 - 1, -(2**63) + 3], [0, 4, -(2**63)]])
def test_int64_lengths_do_not_wrap_round_to_good_ones(cu_seqlens):
    x = torch.ones(4, 1, 8)
    with pytest.raises(ValueError, match="never decrease"):
        sdpa(x, x, x, cu_seqlens=cu_seqlens)


def test_numpy_scalars_in_lists_and_a_window_as_an_array():
    x, n = torch.randn(1, 2, 9, 8), np.uint64
    actual = sdpa(x, x, x, seqlens_kv=[n(7)], block_table=[[n(0)]], window=np.array([3, 1]))
    assert actual.equal(sdpa(x, x, x, seqlens_kv=[7], block_table=[[0]], window=(3, 1)))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_packed_tensors_with_their_heads_first_are_named(kv_heads):
    q, k = torch.ones(2, 9, 8), torch.ones(kv_heads, 9, 8)
    with pytest.raises(ValueError, match=r"only as \(H, T, D\)"):
        sdpa(q, k, k, cu_seqlens=[0, 4, 9])
