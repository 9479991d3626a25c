"""What each adapter adds to the direct call: microseconds on the host, and bytes allocated."""

import torch
from tabulate import tabulate
from transformers import AttentionInterface, AttentionMaskInterface, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention

from cudnn_attn import Packing, append_kv, flash_attn, functional, sdpa
from cudnn_attn.transformers import register

from .measure import environment, host_microseconds, peak_mebibytes


def pairs(device):
    """By name, an adapter's call and the direct one that it stands for."""
    qkv = torch.randn(4, 64, 3, 12, 64, dtype=torch.bfloat16, device=device)
    dense = q, k, v = qkv.unbind(2)
    pack, by_head = [x.flatten(0, 1) for x in dense], [x.transpose(1, 2) for x in dense]
    packing = Packing.from_lengths([64] * 4, device)
    totals, new = packing.cu_seqlens, q[:, :1].clone()
    before = torch.full((4,), 40, dtype=torch.int32, device=device)
    cache = {"seqlens_kv": before + 1, "layout": "bshd"}

    register()
    attention, make_mask = (
        AttentionInterface()["cudnn_attn"],
        AttentionMaskInterface()["cudnn_attn"],
    )
    layer = LlamaAttention(LlamaConfig(hidden_size=64, num_attention_heads=1), 0)
    masks = [make_mask(*shape, device=device) for shape in [(4, 64, 64), (1, 256, 256)]]
    row, ids = [x[None].transpose(1, 2) for x in pack], packing.position_ids()[None]
    return {
        "flash_attn_func": (
            lambda: flash_attn.flash_attn_func(q, k, v),
            lambda: sdpa(q, k, v, layout="bshd"),
        ),
        "flash_attn_qkvpacked_func": (
            lambda: flash_attn.flash_attn_qkvpacked_func(qkv),
            lambda: sdpa(*qkv.unbind(2), layout="bshd"),
        ),
        "flash_attn_varlen_func": (
            lambda: flash_attn.flash_attn_varlen_func(*pack, totals, totals, 64, 64),
            lambda: sdpa(*pack, cu_seqlens=totals, max_seqlen=64),
        ),
        "flash_attn_with_kvcache": (
            lambda: flash_attn.flash_attn_with_kvcache(new, k, v, cache_seqlens=before),
            lambda: sdpa(new, k, v, seqlens_kv=before, layout="bshd"),
        ),
        "flash_attn_with_kvcache, appending": (
            lambda: flash_attn.flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=before),
            lambda: (append_kv(k, v, new, new, **cache), sdpa(new, k, v, **cache)),
        ),
        "scaled_dot_product_attention": (
            lambda: functional.scaled_dot_product_attention(*by_head, is_causal=True),
            lambda: sdpa(*by_head, causal=True),
        ),
        "transformers": (
            lambda: attention(layer, *by_head, masks[0], scaling=0.125),
            lambda: sdpa(*by_head, causal=True, scale=0.125),
        ),
        "transformers, packed": (
            lambda: attention(layer, *row, masks[1], scaling=0.125, position_ids=ids),
            lambda: sdpa(*row, cu_seqlens=packing, layout="bhsd", causal=True, scale=0.125),
        ),
    }


def main():
    print(environment())
    rows = []
    for name, calls in pairs("cuda").items():
        for call in calls:
            call()
        times = host_microseconds(dict(enumerate(calls)), rounds=15)
        ours, direct = map(peak_mebibytes, calls)
        added = {"added us": times[0] - times[1], "added bytes": round((ours - direct) * 2**20)}
        rows.append({"adapter": name, "us": times[0]} | added)
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
