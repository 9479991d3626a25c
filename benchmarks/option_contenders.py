"""Each takes a ``Trial`` and returns a function of q, k and v, or None if it lacks the option.

The function returns ``out``, or for the ``lse`` option ``(out, lse)``.
"""

import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from cudnn_attn import sdpa

from .contenders import block_mask, compiled, flash_lengths, heads_first, our_options


def ours(t):
    given = our_options(t.workload) | t.options | {"return_lse": t.option == "lse"}
    return lambda *qkv: sdpa(*qkv, **given)


def pytorch(t):
    """Packed batches go to the kernels behind nested tensors, which take no GQA in float32."""
    w, aten = t.workload, torch.ops.aten
    if w.dense:
        return heads_first(lambda *qkv: F.scaled_dot_product_attention(*qkv, **t.options))
    lengths = w.both_sides()
    if t.option == "dropout":
        p = t.options["dropout_p"]
        return lambda *qkv: aten._flash_attention_forward(*qkv, *lengths, p, w.causal, False)[0]
    if t.option not in ("float32", "dim-512"):
        return None

    def attention(q, k, v):
        k, v = (x.repeat_interleave(w.heads // w.kv_heads, 1)[None] for x in (k, v))
        found = aten._efficient_attention_forward(q[None], k, v, None, *lengths, 0, +w.causal, True)
        return found[0].squeeze(0)

    return attention


def flex(t):
    """The block mask is made beforehand, and is not timed."""
    far_behind = not t.workload.dense and max(t.workload.lengths) > 4096
    if far_behind or t.option in ("dropout", "dim-512"):
        return None
    w, given, run = t.workload, t.options, compiled(flex_attention)
    mask, blocks = given.get("attn_mask"), None if w.dense else block_mask(w)
    bias = mask[0] if "bias" in t.option else None
    cap, slopes, sinks = map(given.get, ("softcap", "alibi_slopes", "sinks"))
    score_mod = {
        "softcap": lambda s, b, h, i, j: cap * torch.tanh(s / cap),
        "alibi": lambda s, b, h, i, j: s - slopes[h] * (i - j),
        "bias": lambda s, b, h, i, j: s + bias[h, i, j],
    }.get(t.option.removeprefix("learned-"))
    if "mask" in t.option:
        n = w.lengths[0]
        blocks = create_block_mask(lambda b, h, i, j: mask[b, 0, i, j], len(mask), None, n, n)

    def attention(*qkv):
        qkv = [(x if w.dense else x[None]).transpose(1, 2) for x in qkv]
        wanted = AuxRequest(lse=t.option in ("lse", "sinks"))
        out, aux = run(*qkv, score_mod, blocks, enable_gqa=True, return_aux=wanted)
        if sinks is not None:
            out = out * torch.sigmoid(aux.lse - sinks[:, None]).to(out.dtype)[..., None]
        out = out.transpose(1, 2).squeeze(0)
        return (out, aux.lse.squeeze(0).T) if t.option == "lse" else out

    return attention


def flash_attention_4(t):
    """ALiBi and a fixed bias are score functions, and an odd head dim is padded."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    from . import score_mods

    w, given = t.workload, t.options
    options = {
        "softcap": {"softcap": given.get("softcap")},
        "sinks": {"learnable_sink": given.get("sinks")},
        "alibi": score_mods.alibi(w.heads),
        "bias": score_mods.bias(given.get("attn_mask")),
        "deterministic": {"deterministic": True},
        "lse": {"return_lse": True},
        "dim-100": {"softmax_scale": w.dim**-0.5},
    }.get(t.option)
    if options is None:
        return None
    if w.dense:
        return lambda *qkv: flash_attn_func(*qkv, **options)[0]
    options |= flash_lengths(w)

    def attention(*qkv):
        if w.dim % 8:
            qkv = [F.pad(x, (0, -w.dim % 8)) for x in qkv]
        out, lse = flash_attn_varlen_func(*qkv, causal=w.causal, **options)
        out = out[..., : w.dim] if w.dim % 8 else out
        return (out, lse.T) if t.option == "lse" else out

    return attention


CONTENDERS = {"ours": ours, "pytorch": pytorch, "flex": flex, "fa4": flash_attention_4}
