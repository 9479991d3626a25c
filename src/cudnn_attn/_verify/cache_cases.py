"""The named cases for KV caches: padded on either side, paged, and under packed queries."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .arrangements import as_given, axes_swapped, each, in_wider_rows, off_alignment
from .case import Case, MaskKind, cached, dense, padded
from .option_cases import EVERY_OPTION, OPTIONS

KEYS = [700, 0, 1, 333, 64, 1500]

QUERIES: dict[str, dict[str, Any]] = {
    "decode": {"lengths": 1},
    "packed-decode": {"lengths": [1] * 6, "pack": True, "spare": 0},
    "speculative": {"lengths": [4, 0, 1, 3, 4, 2]},
    "long-draft": {"lengths": 13},
    "prefill": {"lengths": [150, 0, 1, 333, 20, 70]},
    "mixed": {"lengths": [1, 0, 1, 333, 20, 70], "pack": True},
}
CACHES: dict[str, dict[str, Any]] = {
    "head-major": {},
    "token-major": {"layout": "bshd"},
    "paged": {"page": 16, "layout": "bshd"},
    "paged-head-major": {"page": 16},
}
_STARTS = [300, 0, 1, 17, 0, 1499]


def one_buffer(axis: int) -> Any:
    def arrange(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        return q, *torch.stack([k, v], axis).unbind(axis)

    return arrange


def _case(queries: str, cache: str, **given: Any) -> Case:
    return cached(lengths_kv=KEYS, **QUERIES[queries] | CACHES[cache] | {"causal": True} | given)


CACHE_CASES: dict[str, Case] = {
    f"{queries}-{cache}": _case(queries, cache) for queries, cache in product(QUERIES, CACHES)
}
_VARIATIONS: dict[str, dict[str, Any]] = {
    "window": {"window": (200, 0)},
    "two-sided": {"window": (40, 3), "causal": False},
    "top-left": {"align": "top_left"},
    "full": {"causal": False},
    "left-padded": {"kv_start": _STARTS},
    "every-option": EVERY_OPTION | {"window": (300, 0), "kv_start": _STARTS},
}
CACHE_CASES |= {
    f"{queries}-{cache}-{name}": _case(queries, cache, **given)
    for queries, cache, (name, given) in product(
        ("decode", "speculative", "mixed"), ("head-major", "paged"), _VARIATIONS.items()
    )
}
CACHE_CASES |= {
    **{
        f"mixed-paged-{name}": _case("mixed", "paged", **OPTIONS[name])
        for name in ("softcap", "alibi", "sinks")
    },
    **{f"mixed-pages-of-{n}": _case("mixed", "paged", page=n) for n in (1, 7, 256, 2048)},
    **{
        f"mixed-paged-dims-{dim}-{dim_v}": _case("mixed", "paged", dim=dim, dim_v=dim_v)
        for dim, dim_v in ((20, 20), (128, 128), (192, 128), (256, 256))
    },
    "decode-paged-dim-128": _case("decode", "paged", dim=128, heads=8),
    "decode-dim-128": _case("decode", "head-major", dim=128, heads=8),
    "speculative-paged-seven-heads": _case("speculative", "paged", heads=7, kv_heads=1),
    "mixed-two-packs-of-heads": _case("mixed", "token-major", heads=16, kv_heads=1),
    "decode-one-long-sequence": cached(1, [20000], heads=2, kv_heads=1),
    "decode-many-sequences": cached(1, [i * 37 % 90 for i in range(299)] + [2000], page=16),
    "mixed-many-sequences": cached(
        [i % 3 for i in range(256)], [i % 50 for i in range(256)], pack=True
    ),
    "decode-all-idle": cached(1, [0, 0], page=16, sinks="fixed"),
    "mixed-no-queries": cached([0, 0], [5, 9], pack=True, spare=0),
    "mixed-no-capacity": cached([2, 1], [0, 0], pack=True, spare=0, sinks="learned"),
    **{
        f"decode-{cache}-one-buffer-{axis}": _case("decode", cache, arrange=one_buffer(axis))
        for cache, axis in product(("token-major", "paged"), (0, 1, 3))
    },
    "mixed-paged-in-wider-rows": _case("mixed", "paged", arrange=each(in_wider_rows(8))),
    "mixed-paged-off-alignment": _case("mixed", "paged", arrange=each(off_alignment)),
    "mixed-dim-not-innermost": _case(
        "mixed", "head-major", arrange=lambda q, k, v: (as_given(q), axes_swapped(2, 3)(k), v)
    ),
    "left-padded": dense(batch=3, kv_start=[0, 77, 200], causal=True),
    "left-padded-full": dense(batch=3, kv_start=[0, 77, 199], layout="bshd", dim=128),
    "left-padded-both-sides": padded([200, 150, 9], kv_start=[3, 77, 20], window=(30, 5)),
    "left-padded-masked": dense(
        batch=3, tokens=300, kv_start=[0, 77, 130], mask=MaskKind("hqk", learned=True)
    ),
    "left-padded-masked-decode": _case(
        "speculative", "head-major", kv_start=_STARTS, mask=MaskKind("bqk", torch.bool)
    ),
}
