"""The adapter for FlashAttention 2, against the reference under that library's conventions."""

import inspect
from itertools import product

import pytest
import torch
from harness import CPU, TRITON

from cudnn_attn import UnsupportedError, check_errors, flash_attn
from cudnn_attn._verify.case import dense, make_inputs, packed
from cudnn_attn._verify.judge import Expected, differentiate
from cudnn_attn._verify.reference import reference
from cudnn_attn.flash_attn import bert_padding

TARGETS = pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
SCORES = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
TWO_SIDES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "func": ("q k v", SCORES),
    "kvpacked_func": ("q kv", SCORES),
    "qkvpacked_func": ("qkv", SCORES),
    "varlen_func": (f"q k v {TWO_SIDES}", SCORES | {"block_table": None}),
    "varlen_kvpacked_func": (f"q kv {TWO_SIDES}", SCORES),
    "varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", SCORES),
    "with_kvcache": (
        "q k_cache v_cache",
        dict.fromkeys(("k", "v", "rotary_cos", "rotary_sin", "cache_seqlens", "cache_batch_idx"))
        | dict.fromkeys(("cache_leftpad", "block_table", "softmax_scale"))
        | {"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}
        | {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False},
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_have_the_order_and_the_defaults_of_version_2_8(name):
    required, optional = SIGNATURES[name]
    parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters
    wanted = dict.fromkeys(required.split(), inspect.Parameter.empty) | optional
    assert [(x.name, x.default) for x in parameters.values()] == list(wanted.items())


def as_ours(lse):
    assert lse.is_contiguous()
    assert not lse.isneginf().any()
    return lse.masked_fill(lse.isposinf(), -torch.inf).mT


SPELLINGS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    ({"window_size": [7, -5], "softcap": -1.0}, {"window": (7, None)}),
    ({"window_size": torch.tensor([7, -1])}, {"window": (7, None)}),
    ({"window_size": (5, 9), "causal": True}, {"window": (5, 0)}),
    ({"softcap": 2.0, "deterministic": True}, {"softcap": 2.0}),
]


@TARGETS
@pytest.mark.parametrize(("theirs", "ours"), SPELLINGS)
@pytest.mark.parametrize("stacked", ["", "kv", "qkv"])
@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.smoke
def test_results_and_gradients(varlen, stacked, theirs, ours, target):
    sizes = {"heads": 2 if stacked == "qkv" else 4, "dim": 32}
    keys = None if stacked == "qkv" else [20, 9, 0, 50]  # so that some rows see no key
    case = dense(layout="bshd", tokens=40, tokens_kv=keys and 30, **sizes)
    lengths = []
    if varlen:
        case = packed([30, 0, 4, 41], keys, **sizes)
        lengths = [torch.tensor(x, device=target.device).int() for x in case.options.values()]
        lengths += [41, 50][: len(lengths)]
    slopes = {"alibi_slopes": torch.linspace(0.1, 0.4, case.heads, device=target.device)}
    slopes = slopes if "causal" in ours else {}
    name = f"flash_attn_{'varlen_' * varlen}{stacked and stacked + 'packed_'}func"

    def attention(*qkv):
        apart = 3 - len(stacked)
        tensors = [*qkv[:apart], torch.stack(qkv[apart:], -3)] if stacked else qkv
        function = getattr(flash_attn, name)
        out, lse, weights = function(*tensors, *lengths, **theirs, **slopes, return_attn_probs=True)
        assert weights.numel() == 0
        assert function(*tensors, *lengths, **theirs, **slopes).shape == out.shape
        return out, as_ours(lse)

    inputs = make_inputs(case, target.device, target.dtype)
    Expected(inputs, case.options | ours | slopes).check(differentiate(attention, *inputs))


@TARGETS
def test_dropout_applies_and_its_mask_is_refused(target):
    q = torch.ones(1, 64, 2, 16, device=target.device, dtype=target.dtype)
    assert 0.05 < flash_attn.flash_attn_func(q, q, q, 0.5).float().std() < 0.25
    with pytest.raises(UnsupportedError, match="dropout mask"):
        flash_attn.flash_attn_func(q, q, q, 0.5, return_attn_probs=True)


@pytest.mark.gpu
def test_deterministic_gradients_repeat():
    q, k, v, dout = make_inputs(dense(layout="bshd", tokens=4096), "cuda", torch.bfloat16)
    q.requires_grad_()
    found = [
        torch.autograd.grad(flash_attn.flash_attn_func(q, k, v, deterministic=True), q, dout)[0]
        for _ in range(5)
    ]
    assert all(map(found[0].equal, found))


@TARGETS
def test_packed_queries_over_pages(target):
    q, k, v = (
        torch.randn(shape).to(target.device, target.dtype)
        for shape in [(9, 4, 32), (5, 16, 2, 32), (5, 16, 2, 32)]
    )
    table, of_q, of_k = [[3, 1], [4, 0]], [0, 8, 9], [0, 20, 27]
    given = [torch.tensor(x, device=target.device).int() for x in (of_q, of_k, table)]
    out = flash_attn.flash_attn_varlen_func(
        q, k, v, *given[:2], 8, 20, causal=True, block_table=given[2]
    )
    options = {"cu_seqlens": of_q, "seqlens_kv": [20, 7], "block_table": table}
    Expected([q, k, v, q], options | {"causal": True, "layout": "bshd"}).check({"out": out})
    from_lists = flash_attn.flash_attn_varlen_func(
        q, k, v, of_q, of_k, 8, 20, causal=True, block_table=table
    )
    Expected([q, k, v, q], options | {"causal": True, "layout": "bshd"}).check({"out": from_lists})


def rotated(x, positions, angles, interleaved):
    """By complex multiplication."""
    half = angles.shape[1]
    order = (
        torch.arange(2 * half) if interleaved else torch.arange(2 * half).view(2, -1).T.flatten()
    )
    pairs = torch.view_as_complex(x[..., order].double().unflatten(-1, (-1, 2)).contiguous())
    turned = x.clone()
    factors = (1j * angles[positions].double()).exp()[:, :, None]
    turned[..., order] = torch.view_as_real(pairs * factors).flatten(-2).to(x.dtype)
    return turned


@TARGETS
@pytest.mark.parametrize("place", ["rows", "spare rows", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize(
    ("rotary", "theirs", "ours"),
    [
        (
            None,
            {"cache_leftpad": [2, 0, 5], "causal": True},
            {"kv_start": [2, 0, 5], "causal": True},
        ),
        (True, {"cache_leftpad": [2, 0, 5]}, {"kv_start": [2, 0, 5]}),
        (True, {"causal": True, "num_splits": 4}, {"causal": True}),
        (False, {"window_size": (4, 1), "softcap": 3.0}, {"window": (4, 1), "softcap": 3.0}),
    ],
)
@pytest.mark.smoke
def test_with_kvcache_appends_after_cache_seqlens(rotary, theirs, ours, place, target):
    torch.manual_seed(0)
    before, new = [7, 0, 13], 3
    q, k, v = (torch.randn(3, new, heads, 48).to(target.dtype) for heads in (4, 2, 2))
    table = {"cache_batch_idx": [[4], [0], [2]], "block_table": [[5, 1], [0, 2], [3, 4]]}.get(
        place, [[0], [1], [2]]
    )
    page = 16 // len(table[0])
    caches = torch.randn(2, 3 if place == "rows" else 6, page, 2, 48).to(target.dtype)
    given = {"q": q, "k": k, "v": v, "cache_seqlens": before} | theirs
    if place in ("cache_batch_idx", "block_table"):
        given[place] = torch.tensor(table).squeeze(1)
    if rotary is not None:
        angles = torch.randn(16, 16) * 3
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        given["rotary_interleaved"] = rotary
        positions = torch.tensor(before)[:, None] + torch.arange(new)
        of_q = positions if {"causal", "window"} & set(ours) else positions[:, :1]
        q, k = rotated(q, of_q, angles, rotary), rotated(k, positions, angles, rotary)
    wanted = caches.clone()
    for b, i in product(range(3), range(new)):
        entry, slot = divmod(before[b] + i, page)
        wanted[:, table[b][entry], slot] = torch.stack([k[b, i], v[b, i]])
    given = {
        name: torch.as_tensor(x).to(target.device) if isinstance(x, list | torch.Tensor) else x
        for name, x in given.items()
    }
    caches = caches.to(target.device)

    out, lse = flash_attn.flash_attn_with_kvcache(
        k_cache=caches[0], v_cache=caches[1], return_softmax_lse=True, **given
    )

    torch.testing.assert_close(caches.cpu(), wanted)
    assert given["cache_seqlens"].tolist() == before
    options = {"seqlens_kv": [n + new for n in before], "block_table": table, "layout": "bshd"}
    Expected([q, *wanted, q], options | ours).check({"out": out.cpu(), "lse": as_ours(lse).cpu()})


@pytest.mark.parametrize("lengths", [5, [5, 5], torch.tensor(5), None])
def test_with_kvcache_takes_one_length_or_none_and_gives_no_gradient(lengths):
    q, k, v = torch.randn(3, 2, 8, 2, 16, requires_grad=True)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    live = 8 if lengths is None else 5
    torch.testing.assert_close(out, reference(q, k[:, :live], v[:, :live], layout="bshd")[0])
    assert not out.requires_grad


NEW, TABLE = torch.ones(2, 1, 2, 16), torch.ones(8, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": NEW, "v": NEW}, "all of k, v and cache_seqlens"),
        ({"k": NEW, "cache_seqlens": 1}, "all of k, v and cache_seqlens"),
        ({"rotary_cos": TABLE, "rotary_sin": TABLE}, "to rotate"),
        ({"k": NEW, "v": NEW, "cache_seqlens": 8}, "within the 8 tokens of k_cache, got 9"),
        ({"k": NEW, "v": NEW, "cache_seqlens": -3}, "negative"),
        ({"k": NEW, "v": NEW, "cache_seqlens": -1}, "cache_seqlens must not be negative"),
        ({"k": NEW, "v": NEW, "cache_seqlens": torch.tensor([2, -1])}, "-1 at index 1"),
        (
            {"k": NEW, "v": NEW, "cache_seqlens": 1, "rotary_cos": TABLE, "rotary_sin": TABLE[:4]},
            "8 slots",
        ),
        ({"cache_batch_idx": [0, 1], "block_table": [[0], [1]]}, "unpaged"),
        ({"k": NEW, "v": NEW, "cache_seqlens": 1, "cache_batch_idx": [0, 2]}, "got 2"),
    ],
)
def test_with_kvcache_names_bad_input_and_writes_nothing(options, message):
    cache = torch.zeros(2, 8, 2, 16)
    with pytest.raises(ValueError, match=message):
        (flash_attn.flash_attn_with_kvcache(NEW, cache, cache, **options), check_errors())
    assert not cache.any()


def test_a_stack_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"qkv must have the shape \(B, S, 3, H, D\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(1, 8, 4, 3, 16))


@pytest.mark.unpoisoned
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_functions_compile_whole(dynamic):
    torch.compiler.reset()

    def step(q, cache, lengths, angles):
        out = flash_attn.flash_attn_func(q, q, q, causal=True, window_size=(2, -1))
        rotary = angles.cos(), angles.sin()
        return flash_attn.flash_attn_with_kvcache(out, *cache.unbind(), q, q, *rotary, lengths)

    inputs = torch.randn(2, 4, 2, 16), torch.randn(2, 2, 9, 2, 16), torch.tensor([1, 5])
    inputs = (*inputs, torch.randn(9, 8))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    torch.testing.assert_close(compiled(*(x.clone() for x in inputs)), step(*inputs))


def test_unpadding_and_padding():
    x = torch.arange(8.0).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[[1, 1, 0, 0], [0, 1, 0, 1]], [[0, 0, 1, 0], [0, 0, 0, 0]]])
    rows, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert rows.flatten().tolist() == indices.tolist() == [0, 1, 2, 5, 7]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 3, 5], 3, [2, 2])
    assert cu_seqlens.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(rows, indices, 2, 4)
    assert padded.equal(x * (mask + unused)[..., None])
    assert torch.autograd.grad(padded.sum(), x)[0][..., 0].equal(1.0 * (mask + unused))
    assert bert_padding.unpad_input(x, mask.bool())[1].tolist() == [0, 1, 5, 7]

    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert (indices.tolist(), cu_seqlens.tolist()) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7])
    assert longest == 4
    rows, whole = bert_padding.index_first_axis_residual(x, torch.tensor([1]))
    assert torch.autograd.grad(rows.sum() + whole.sum(), x)[0][:, 0, 0].tolist() == [1, 2]


def test_cache_seqlens_of_a_narrow_dtype_does_not_overflow():
    k_cache, v_cache = torch.zeros(2, 2, 300, 2, 16)
    lengths = torch.tensor([255, 3], dtype=torch.uint8)
    flash_attn.flash_attn_with_kvcache(NEW, k_cache, v_cache, NEW, NEW, cache_seqlens=lengths)
    assert k_cache[:, :, 0, 0].nonzero().tolist() == [[0, 255], [1, 3]]
