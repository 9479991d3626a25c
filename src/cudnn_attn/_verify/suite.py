"""The named cases that every backend must get right."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .arrangements import (
    axes_swapped,
    constant,
    each,
    each_its_own_way,
    heads_broadcast,
    in_wider_rows,
    interleaved,
    off_alignment,
    side_by_side,
    very_negative_scores,
)
from .case import Case, dense, packed, padded

MIXED = [200, 1, 150, 47, 129]
LONGER = [333, 70, 150, 300, 2]

MASKS: dict[str, dict[str, Any]] = {
    "full": {},
    "causal": {"causal": True},
    "causal-top-left": {"causal": True, "align": "top_left"},
    "causal-window": {"causal": True, "window": (37, None)},
    "two-sided": {"window": (20, 45)},
    "two-sided-top-left": {"window": (20, 45), "align": "top_left"},
    "left-only": {"window": (20, -1)},
    "right-only": {"window": (None, 9)},
}

FORMS: dict[str, Callable[..., Case]] = {
    "dense": dense,
    "dense-fewer-queries": lambda **mask: dense(tokens=70, tokens_kv=333, layout="bshd", **mask),
    "dense-more-queries": lambda **mask: dense(tokens=333, tokens_kv=70, **mask),
    "padded": lambda **mask: padded(MIXED, layout="bshd", **mask),
    "padded-cross": lambda **mask: padded(MIXED, LONGER, tokens_kv=333, **mask),
    "packed": lambda **mask: packed(MIXED, **mask),
    "packed-cross": lambda **mask: packed(MIXED, LONGER, tail=5, **mask),
}

_SKIPS_KEYS: dict[str, Any] = {"refusals": {"cudnn": "D > 192"}, "fixed_in_cudnn": 92501}

CASES = {
    f"{form}-{name}": make(**mask) for form, make in FORMS.items() for name, mask in MASKS.items()
}

CASES |= {
    # Heads, head dims and scales.
    "dense-mha": dense(kv_heads=4),
    "dense-mqa": dense(kv_heads=1, causal=True),
    "dense-many-heads": dense(batch=70, tokens=20, heads=16, kv_heads=8, dim=16, causal=True),
    "dense-one-head": dense(batch=1, heads=1, kv_heads=1),
    "packed-mha": packed(MIXED, kv_heads=4),
    "packed-mqa": packed(MIXED, heads=7, kv_heads=1, causal=True),
    "packed-large-groups": packed(MIXED, tail=3, heads=22, kv_heads=2, causal=True),
    **{
        f"{form}-dims-{dim}-{dim_v}": FORMS[form](dim=dim, dim_v=dim_v, causal=True)
        for form in ("dense", "padded-cross", "packed")
        for dim, dim_v in [
            *((d, d) for d in (8, 20, 72, 80, 128, 160, 256)),
            *((64, 128), (128, 32), (192, 128), (64, 256), (256, 64)),
        ]
    },
    "padded-dims-20-36": padded(MIXED, dim=20, dim_v=36),
    "dense-dim-320": dense(dim=320, refusals={"cudnn": "dims up to 256"}),
    "scale": packed(MIXED, scale=0.3, causal=True),
    "scale-small": packed(MIXED, scale=1e-20, causal=True),
    "scale-zero": packed(MIXED, scale=0.0, causal=True),
    "scale-negative": dense(scale=-0.2, causal=True),
    "output-scale": packed(MIXED, output_scale=-2.5),
    "window-of-one": packed(MIXED, window=(0, 0)),
    "window-past-the-end": packed(MIXED, window=(2**40, 2**40)),
    "window-long": packed([1500, 700], window=(512, 0), heads=2, kv_heads=1, dim=128),
    # Small and empty batches.
    "dense-one-query": dense(tokens=1, tokens_kv=300, heads=8, causal=True),
    "dense-one-query-window": dense(tokens=1, tokens_kv=300, window=(40, 0)),
    "dense-few-queries-many-keys": dense(tokens=3, tokens_kv=9000, causal=True, dim=128),
    "dense-one-key": dense(tokens=70, tokens_kv=1),
    "dense-one-by-one": dense(tokens=1, refusals={"cudnn": "one query and one key"}),
    "dense-no-queries": dense(tokens=0, tokens_kv=5),
    "dense-no-keys": dense(tokens=5, tokens_kv=0),
    "dense-no-batch": dense(batch=0),
    "padded-keys-only": padded(None, [200, 3, 0], tokens=5, tokens_kv=200, causal=True),
    "padded-one-query": padded([1, 0, 1], [200, 3, 0], tokens=1, tokens_kv=200, heads=8),
    "padded-empty-sequences": padded([0, 100, 0], causal=True),
    "packed-empty-sequences": packed([0, 100, 0, 0, 300, 0], causal=True),
    "packed-only-empty-sequences": packed([0, 0], tail=9),
    "packed-no-sequences": packed([], tail=9),
    "packed-no-tokens": packed([0]),
    "packed-a-full-bucket-of-keys": packed([256] * 8, heads=8, causal=True),
    "packed-one-token": packed([1]),
    "packed-keys-without-queries": packed([0, 200, 0], [40, 300, 130]),
    "packed-many-short": packed([1 + i * 7 % 5 for i in range(300)], causal=True),
    # Tensors as people really have them.
    "packed-leading-one-bshd": packed(MIXED, layout="bshd", tail=3),
    "packed-leading-one-bhsd": packed(MIXED, layout="bhsd", tail=3),
    "packed-leading-one-view": packed(MIXED, layout="bhsd", arrange=each(axes_swapped(1, 2))),
    "dense-token-major": dense(arrange=each(axes_swapped(1, 2))),
    "dense-batch-in-the-middle": dense(layout="bshd", arrange=each(axes_swapped(0, 1))),
    "dense-qkv-views": dense(layout="bshd", arrange=side_by_side),
    "dense-mixed-strides": dense(arrange=each_its_own_way),
    "dense-broadcast-heads": dense(arrange=heads_broadcast),
    "dense-dim-not-innermost": dense(arrange=each(axes_swapped(2, 3))),
    "dense-gradient-in-another-order": dense(arrange_dout=axes_swapped(1, 2)),
    "dense-gradient-in-wider-rows": dense(arrange_dout=in_wider_rows(8), causal=True),
    "padded-qkv-views": padded(MIXED, layout="bshd", arrange=side_by_side),
    "padded-gradient-in-another-order": padded(MIXED, arrange_dout=axes_swapped(1, 2)),
    "padded-mixed-strides": padded(MIXED, arrange=each_its_own_way),
    "padded-mixed-orders": padded(MIXED, arrange=lambda q, k, v: (q, axes_swapped(1, 2)(k), v)),
    "padded-batch-in-the-middle": padded(MIXED, layout="bshd", arrange=each(axes_swapped(0, 1))),
    "padded-mha": padded(MIXED, kv_heads=4, causal=True),
    "padded-one-sequence": padded([150], layout="bshd", arrange=side_by_side),
    "padded-one-key": padded([70, 5], [1, 0], tokens=70, tokens_kv=1),
    "packed-huge-token-stride": packed([3, 2], arrange=each(in_wider_rows(2**19))),
    "packed-mixed-strides": packed(MIXED, arrange=each_its_own_way),
    "packed-broadcast-heads": packed(MIXED, arrange=heads_broadcast),
    # Where a plain cuDNN graph is wrong with no error; see docs/cudnn.md.
    "trap-queries-without-keys": packed([4, 200, 150], [0, 300, 0]),
    "trap-queries-without-keys-padded": padded([4, 200], [0, 200]),
    "trap-rows-past-the-last-sequence": packed(MIXED, tail=243, causal=True),
    "trap-qkv-views-gqa": packed(MIXED, arrange=side_by_side, causal=True),
    "trap-qkv-views-mha": packed(MIXED, kv_heads=4, arrange=side_by_side, causal=True),
    "trap-qkv-views-interleaved": packed(MIXED, kv_heads=4, arrange=interleaved),
    "trap-one-query-each-gqa": packed([1, 1], [300, 128], heads=8),
    **{
        f"trap-very-negative-lse-{n}": dense(tokens=n, arrange=very_negative_scores)
        for n in (64, 96, 128, 192, 200, 320)
    },
    "trap-very-negative-lse-padded": padded([64, 192, 100], arrange=very_negative_scores),
    "trap-very-negative-lse-packed": packed([64, 192, 100], arrange=very_negative_scores),
    **{
        f"trap-very-negative-lse-{name}": replace(case, arrange=very_negative_scores)
        for name, case in {
            "causal": dense(tokens=192, causal=True),
            "window": dense(tokens=192, window=(10, 30)),
            "more-queries": dense(tokens=300, tokens_kv=192, causal=True, align="top_left"),
            "fewer-queries": dense(tokens=100, tokens_kv=192, causal=True),
            "odd-queries": dense(tokens=100, tokens_kv=256),
            "one-query": dense(batch=20, tokens=1, tokens_kv=128, kv_heads=4),
            "dim-128": dense(tokens=192, dim=128),
            "dim-256": dense(tokens=192, dim=256),
        }.items()
    },
    "trap-pointer-off-alignment": packed(
        MIXED, arrange=each(off_alignment), arrange_dout=off_alignment
    ),
    "trap-pointer-off-alignment-dense": dense(
        arrange=each(off_alignment), arrange_dout=off_alignment
    ),
    "trap-stride-off-alignment": packed(MIXED, arrange=each(in_wider_rows(3))),
    "trap-stride-off-alignment-dense": dense(arrange=each(in_wider_rows(4))),
    "trap-gradient-of-sum": packed(MIXED, causal=True, arrange_dout=constant),
    "trap-gradient-of-sum-dense": dense(arrange_dout=constant),
    "trap-gradient-token-stride": packed(MIXED, arrange_dout=in_wider_rows(16)),
    "trap-dims-256-128": packed([700, 300], dim=256, dim_v=128, **_SKIPS_KEYS),
    "trap-dims-200-72": packed([700, 300], dim=200, dim_v=72, causal=True, **_SKIPS_KEYS),
    "trap-dims-256-128-padded": padded([700, 300], tokens=700, dim=256, dim_v=128, **_SKIPS_KEYS),
    "trap-dims-256-128-dense": dense(tokens=700, batch=1, dim=256, dim_v=128),
}
