from itertools import accumulate

import pytest
import torch
from guards import Guards
from harness import KERNELS

from cudnn_attn import Packing, _appending, append_kv, check_errors
from cudnn_attn._backends.triton import append_launch
from cudnn_attn._verify.arrangements import as_given, axes_swapped, in_wider_rows, off_alignment
from cudnn_attn._verify.case import with_lengths_on

NEW, KEYS = [3, 2, 0, 5], [9, 0, 4, 5]  # the second is an idle slot
TABLE = [[-1, 5, 2], [99, -1, 0], [-1, -1, -1], [1, 4, -7]]


@pytest.fixture(params=["host", "kernel"])
def device(request, monkeypatch):
    """Without a GPU, the kernel runs in the interpreter, on lengths that the host has not seen."""
    if request.param == "host":
        return "cpu"
    if KERNELS.device == "cpu":
        monkeypatch.setattr(_appending, "_has_kernel", lambda device: True)
        request.getfixturevalue("unseen_lengths")
    return KERNELS.device


def make(form, paged, layout, device, dtype=torch.float16, dims=(16, 16), new=NEW, keys=KEYS):
    """The four tensors, the options, and the caches as a plain loop leaves them."""
    generator, options = torch.Generator().manual_seed(0), {"seqlens_kv": keys, "layout": layout}
    new = [2] * len(new) if form == "dense" else new
    pool = (6, 4) if paged else (len(new), max(12, *keys))
    caches = [torch.randn(*pool, 3, dim, generator=generator).to(dtype) for dim in dims]
    fresh = [torch.randn(len(new), max(new), 3, dim, generator=generator).to(dtype) for dim in dims]
    wanted = [x.clone() for x in caches]
    for target, source in zip(wanted, fresh, strict=True):
        for b, (count, length) in enumerate(zip(new, keys, strict=True)):
            for i, slot in enumerate(range(length - count, length) if length else ()):
                target[(TABLE[b][slot // 4], slot % 4) if paged else (b, slot)] = source[b, i]
    if form == "packed":
        fresh = [
            torch.cat([*(row[:n] for row, n in zip(x, new, strict=True)), x[0]]) for x in fresh
        ]
        options["cu_seqlens"] = [0, *accumulate(new)]
    elif form == "padded":
        options["seqlens"] = new
    if paged:
        options["block_table"] = TABLE

    def placed(x):
        return (x.transpose(1, 2).contiguous() if layout == "bhsd" and x.ndim == 4 else x).to(
            device
        )

    return list(map(placed, caches + fresh)), options, list(map(placed, wanted))


def assert_holds(tensors, wanted):
    assert all(map(torch.equal, tensors, wanted))


@pytest.mark.unpoisoned
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(
    ("form", "paged"),
    [
        ("dense", False),
        *((form, paged) for form in ("padded", "packed") for paged in (False, True)),
    ],
)
def test_it_writes_the_new_tokens_and_nothing_else(form, paged, layout, device, monkeypatch):
    guards = Guards(monkeypatch)
    for lengths in (with_lengths_on, lambda _, options: options):
        tensors, options, wanted = make(form, paged, layout, device)
        tensors[:2] = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
            for x in tensors[:2]
        ]
        append_kv(*tensors[:2], *map(guards.around, tensors[2:]), **lengths(device, options))
        assert_holds(tensors, wanted)
        guards.check()


@pytest.mark.parametrize(
    ("move", "dtype", "dims"),
    [
        (as_given, torch.float64, (5, 130)),
        (off_alignment, torch.float32, (16, 16)),
        (in_wider_rows(3), torch.bfloat16, (16, 8)),
        (axes_swapped(-1, -2), torch.float16, (16, 16)),
    ],
)
def test_any_dtype_dims_and_strides(move, dtype, dims, device):
    tensors, options, wanted = make("packed", True, "bshd", device, dtype, dims)
    tensors = list(map(move, tensors))
    append_kv(*tensors, **options)
    assert_holds(tensors, wanted)


def test_input_as_people_give_it(device):
    (k_cache, v_cache, k, v), options, wanted = make("packed", True, "bshd", device)
    caches = torch.stack([k_cache, v_cache], 2).unbind(2)
    given = {
        "cu_seqlens": Packing(options["cu_seqlens"]),
        "seqlens_kv": torch.tensor(KEYS, dtype=torch.int16, device=device),
        "block_table": torch.tensor(TABLE, device=device).T.contiguous().T,
    }
    append_kv(*caches, k[None].float(), v[None].float(), layout="BSHD", **given)
    assert_holds(caches, wanted)


@pytest.mark.parametrize("wide", [2, 3], ids=["k", "v"])
def test_either_new_tensor_is_cast(wide, device):
    tensors, options, wanted = make("padded", False, "bhsd", device)
    tensors[wide] = tensors[wide].float()
    append_kv(*tensors, **options)
    assert_holds(tensors, wanted)


@pytest.mark.parametrize("device", ["kernel"], indirect=True)
def test_new_token_counts_compile_nothing_if_the_head_dim_is_not_innermost(device):
    loaded = []
    for count in (3, 5, 7):
        tensors, options, wanted = make("padded", False, "bhsd", device, new=[count], keys=[9])
        append_kv(*tensors[:2], *map(axes_swapped(-1, -2), tensors[2:]), **options)
        assert_holds(tensors, wanted)
        loaded.append(append_launch._loaded.cache_info().currsize)
    assert len(set(loaded)) == 1


@pytest.mark.gpu
def test_more_tokens_than_the_kernel_has_programs():
    new = [7000, 0, 1, 1300]
    tensors, options, wanted = make(
        "packed", False, "bshd", "cuda", new=new, keys=[7001, 3, 0, 1300], dims=(128, 128)
    )
    append_kv(*tensors, **with_lengths_on("cuda", options))
    assert_holds(tensors, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"seqlens_kv": [9, 0, 4, 4]},
            "count the new tokens too.*got 4 with 5 new tokens at index 3",
        ),
        (
            {"seqlens_kv": [9, 0, 13, 5]},
            "seqlens_kv must stay within the 12 tokens of k_cache, got 13",
        ),
        ({"seqlens_kv": [9, -1, 4, 5]}, "seqlens_kv must not be negative"),
        ({"cu_seqlens": [0, 3, 2, 5, 10]}, "cu_seqlens must never decrease"),
        ({"cu_seqlens": [0, 3, 5, 5, 99]}, "cu_seqlens must stay within the 15 tokens of k,"),
        ({"block_table": [*TABLE[:3], [1, 6, 0]]}, r"cache's 6 pages.*got 6 at \[3, 1\]"),
        ({"block_table": [[0, 5, -1], *TABLE[1:]]}, r"got -1 at \[0, 2\]"),
        ({"block_table": [[0, 5, 2**32 + 2], *TABLE[1:]]}, rf"got {2**32 + 2} at \[0, 2\]"),
    ],
)
def test_a_bad_call_writes_nothing(change, message, device):
    tensors, options, _ = make("packed", True, "bhsd", device)
    before = [x.clone() for x in tensors[:2]]
    given = {name: torch.tensor(x, device=device) for name, x in change.items()}
    with pytest.raises(ValueError, match=message):
        (append_kv(*tensors, **with_lengths_on(device, options) | given), check_errors())
    assert_holds(tensors, before)


CACHE, ONE = torch.zeros(2, 3, 8, 4), torch.ones(2, 3, 1, 4)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ((CACHE, CACHE, ONE, None), {}, TypeError, "v must be a torch.Tensor"),
        ((CACHE, CACHE.half(), ONE, ONE), {}, TypeError, "one floating dtype"),
        ((CACHE, CACHE, ONE.to("meta"), ONE), {}, ValueError, "one device"),
        (
            (CACHE, CACHE, *[ONE.transpose(1, 2)] * 2),
            {},
            ValueError,
            r"cache's heads.*\(B, H, S, D\)",
        ),
        ((CACHE, CACHE, ONE, ONE[..., :2]), {}, ValueError, "head dims"),
        ((CACHE, CACHE, ONE[:1], ONE[:1]), {}, ValueError, "cache's batch size"),
        ((CACHE[:1].expand_as(CACHE), CACHE, ONE, ONE), {}, ValueError, "must not be broadcast"),
        ((CACHE, CACHE, ONE.clone().requires_grad_(), ONE), {}, ValueError, "takes no gradient"),
        ((CACHE, CACHE, *[ONE[:, :, 0]] * 2), {}, ValueError, "with cu_seqlens"),
        ((CACHE, CACHE, *[ONE[:, :, 0]] * 2), {"cu_seqlens": [0, 1, 2]}, ValueError, "ambiguous"),
        (
            (CACHE, CACHE, ONE, ONE),
            {"seqlens": [1, 1], "cu_seqlens": [0, 2]},
            ValueError,
            "got both",
        ),
        ((CACHE, CACHE, ONE, ONE), {"seqlens_kv": [1]}, ValueError, "batch's 2 sequences, got 1"),
        ((CACHE, CACHE, ONE, ONE), {"seqlens_kv": None}, TypeError, "needs seqlens_kv"),
        ((CACHE, CACHE, ONE, ONE), {"block_table": [0, 1]}, ValueError, r"\(B, max_pages\)"),
    ],
)
def test_bad_arguments_are_named(tensors, options, error, message):
    with pytest.raises(error, match=message):
        append_kv(*tensors, **{"seqlens_kv": [1, 1]} | options)
    assert not CACHE.any()


def test_autograd_notices_the_write(device):
    tensors, options, _ = make("padded", False, "bhsd", device, torch.float32)
    loss = (torch.ones_like(tensors[0], requires_grad=True) * tensors[0]).sum()
    append_kv(*tensors, **options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 3, 0, 4)])
def test_nothing_to_append(shape, device):
    cache, new = torch.zeros(shape[0], 3, 8, 4, device=device), torch.ones(shape, device=device)
    append_kv(cache, cache, new, new, seqlens_kv=[3] * shape[0])
    assert not cache.any()
