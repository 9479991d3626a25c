"""Each contender takes a workload and q, k, v, dout, and returns its ``Passes``.

It returns None for a workload that it is not made for, and raises ImportError if not installed.
"""

import inspect
from functools import partial

import torch
from torch._functorch import config as functorch_config
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from cudnn_attn import Packing, sdpa

from .bare_cudnn import bare_cudnn
from .measure import Passes


def through_autograd(make_attention):
    def contender(workload, q, k, v, dout):
        attention = make_attention(workload)
        if attention is None:
            return None
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = attention(*leaves)
        return Passes(
            forward=lambda: attention(*leaves),
            backward=lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True),
            both=lambda: torch.autograd.grad(attention(*leaves), leaves, dout),
            inference=lambda: attention(q, k, v),
        )

    return contender


def heads_first(attention):
    """Adapts a function of (B, H, S, D) tensors."""
    return lambda *qkv: attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def our_options(w):
    options = {"causal": w.causal, "window": (w.left, None)}
    if w.dense:
        return options | {"layout": "bshd"}
    of_q, of_kv, *_ = w.both_sides()
    return options | {"cu_seqlens": of_q, "cu_seqlens_kv": of_kv if w.cross else None}


@through_autograd
def ours(w):
    return partial(sdpa, **our_options(w))


@through_autograd
def ours_with_max_seqlen(w):
    if w.dense:
        return None
    bounds = {"max_seqlen": max(w.lengths), "max_seqlen_kv": w.cross and max(w.cross)}
    return partial(sdpa, **our_options(w), **bounds)


@through_autograd
def ours_with_packing(w):
    if w.dense:
        return None
    of_q, of_kv = (each and Packing.from_lengths(each, "cuda") for each in (w.lengths, w.cross))
    return partial(sdpa, **our_options(w) | {"cu_seqlens": of_q, "cu_seqlens_kv": of_kv})


@through_autograd
def pytorch(w):
    """scaled_dot_product_attention on dense batches, varlen_attn on packed ones."""
    from torch.nn.attention.varlen import varlen_attn

    if w.dense:
        return heads_first(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=w.causal, enable_gqa=True)
        )
    options = {"window_size": (-1 if w.left is None else w.left, 0 if w.causal else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # implied in PyTorch 2.11
        options["enable_gqa"] = True
    lengths = w.both_sides()
    return lambda *qkv: varlen_attn(*qkv, *lengths, **options)


def block_mask(w):
    of_q, of_kv = (
        torch.repeat_interleave(torch.tensor(each, device="cuda")).int()
        for each in (w.lengths, w.keys)
    )

    def keep(batch, head, i, j):
        seen = of_q[i] == of_kv[j]
        if w.causal:
            seen = seen & (j <= i)
        return seen & (i - j < w.window) if w.window else seen

    # Not compiled: that does not finish for 16,384 tokens.
    return create_block_mask(keep, None, None, len(of_q), len(of_kv))


def compiled(function):
    functorch_config.donated_buffer = False  # the backward is run many times
    return torch.compile(function, dynamic=False)


@through_autograd
def flex(w):
    """The block mask is made beforehand, and is not timed."""
    # It compiles slowly and is far behind on long sequences, and a large pack's mask does not fit.
    if w.dense or max(w.lengths) > 4096 or sum(w.lengths) * sum(w.keys) > 2**30:
        return None
    run, mask = compiled(flex_attention), block_mask(w)
    attention = heads_first(lambda *qkv: run(*qkv, block_mask=mask, enable_gqa=True))
    return lambda *qkv: attention(*(x[None] for x in qkv)).squeeze(0)


def flash_lengths(w):
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    return dict(zip(names, w.both_sides(), strict=True))


@through_autograd
def flash_attention_4(w):
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options = {"causal": w.causal, "window_size": (w.left, 0) if w.window else (None, None)}
    if w.dense:
        return lambda *qkv: flash_attn_func(*qkv, **options)[0]
    options |= flash_lengths(w)
    return lambda *qkv: flash_attn_varlen_func(*qkv, **options)[0]


@through_autograd
def nvidia_op(w):
    from cudnn import sdpa_torch

    options = {"is_causal": w.causal, "window_left": w.window or -1, "return_lse": True}
    if w.dense:
        return heads_first(lambda *qkv: sdpa_torch(*qkv, **options)[0])
    names = "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"
    options |= zip(names, w.both_sides(), strict=True)
    return lambda *qkv: sdpa_torch(*qkv, **options)[0]


@through_autograd
def unfused(w):
    """Two matrix products and a softmax, on the dense fp16 workloads alone."""
    if not w.dense or w.dtype != "float16":
        return None
    n = w.lengths[0]
    hidden = torch.ones(n, n, dtype=torch.bool, device="cuda").triu(1)

    def attention(q, k, v):
        return (q * w.dim**-0.5 @ k.mT).masked_fill_(hidden, -torch.inf).softmax(-1) @ v

    return heads_first(attention)


CONTENDERS = {
    "ours": ours,
    "ours-max-seqlen": ours_with_max_seqlen,
    "ours-packing": ours_with_packing,
    "bare-cudnn": bare_cudnn,
    "pytorch": pytorch,
    "flex": flex,
    "fa4": flash_attention_4,
    "nvidia-op": nvidia_op,
    "unfused": unfused,
}
