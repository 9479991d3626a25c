"""The named cases for the options that change scores: alone, in every pair, and at their edges."""

from itertools import combinations, cycle, product
from typing import Any

import torch

from .arrangements import axes_swapped, in_wider_rows, off_alignment, very_negative_scores
from .case import Case, MaskKind, dense, packed, padded
from .suite import FORMS, LONGER, MIXED

OPTIONS: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 2.0},
    "alibi": {"slopes": "per sequence"},
    "sinks": {"sinks": "learned"},
    "bool-mask": {"mask": MaskKind("bqk", torch.bool)},
    "bias": {"mask": MaskKind("hqk", learned=True)},
    "dropout": {"dropout_p": 0.25},
    "lse": {"through_lse": True},
    "window": {"window": (50, 20)},
    "dim-20": {"dim": 20},
    "dim-512": {"dim": 512},
}
EVERY_OPTION = OPTIONS["softcap"] | OPTIONS["alibi"] | OPTIONS["sinks"] | OPTIONS["dropout"]


def _takes(form: str, given: dict[str, Any]) -> bool:
    return not ("mask" in given and form.startswith("packed"))


OPTION_CASES: dict[str, Case] = {
    f"{name}-{form}": FORMS[form](causal=index % 2 == 1, **given)
    for (name, given), (index, form) in product(OPTIONS.items(), enumerate(FORMS))
    if _takes(form, given) and name != "window"
}

_forms = cycle(FORMS)
for (first, one), (second, other) in combinations(OPTIONS.items(), 2):
    if not set(one) & set(other):
        both = {"dim": 128} | one | other
        form = next(form for form in _forms if _takes(form, both))
        OPTION_CASES[f"{first}-and-{second}"] = FORMS[form](**both)

_BIAS = MaskKind(learned=True)
_FIXED_SINKS: dict[str, Any] = {"sinks": "fixed"}
_EVERYTHING: dict[str, Any] = EVERY_OPTION | {"mask": _BIAS, "through_lse": True}
_SUNK: dict[str, Any] = {"sinks": "learned", "through_lse": True}

OPTION_CASES |= {
    "all-packed": packed(MIXED, LONGER, tail=5, causal=True, through_lse=True, **EVERY_OPTION),
    "all-padded": padded(MIXED, LONGER, tokens_kv=333, window=(90, 9), **_EVERYTHING),
    "all-seven-heads": padded(MIXED, heads=7, kv_heads=1, **_EVERYTHING),
    "all-two-packs-of-heads": dense(heads=16, kv_heads=1, dim=128, tokens=70, **_EVERYTHING),
    "all-dim-256": padded(MIXED, dim=256, causal=True, **_EVERYTHING),
    "all-decode": padded([1, 0, 1], [700, 3, 0], tokens=1, tokens_kv=700, **_EVERYTHING),
    "all-few-queries": dense(tokens=3, tokens_kv=900, window=(500, 0), **_EVERYTHING),
    "all-no-queries": dense(tokens=0, tokens_kv=5, **_EVERYTHING),
    "all-no-keys": padded([5, 2], [0, 0], tokens=5, tokens_kv=0, **_EVERYTHING),
    "softcap-large": packed(MIXED, softcap=50.0, causal=True),
    "softcap-negative-scale": dense(softcap=3.0, scale=-0.3),
    "softcap-zero-scale": dense(softcap=3.0, scale=0.0),
    "alibi-per-head": packed(MIXED, LONGER, slopes="per head"),
    "alibi-top-left": packed(MIXED, LONGER, slopes="per head", align="top_left"),
    "alibi-one-query": dense(tokens=1, tokens_kv=300, slopes="per head", causal=True),
    "alibi-small-scale": packed(MIXED, slopes="per head", scale=1e-20),
    "sinks-fixed": packed(MIXED, causal=True, **_FIXED_SINKS),
    "sinks-queries-without-keys": packed([4, 200, 150], [0, 300, 0], tail=3, sinks="learned"),
    "sinks-queries-without-keys-padded": padded([4, 190], [0, 200], sinks="learned"),
    "sinks-no-keys-packed": packed([4, 9], [0, 0], layout="bhsd", **_SUNK),
    "sinks-window": packed(MIXED, window=(37, 0), sinks="learned", dim=128),
    "sinks-dim-80": padded(MIXED, layout="bshd", sinks="learned", dim=80),
    "sinks-dim-256": dense(sinks="learned", dim=256, causal=True),
    "sinks-one-query": dense(tokens=1, tokens_kv=300, sinks="learned"),
    "sinks-far-above-the-scores": dense(arrange=very_negative_scores, sinks="learned"),
    "dropout-of-all": packed(MIXED, dropout_p=1.0),
    **{
        f"mask-over-{axes or 'nothing'}": padded(
            [300, 47, 129], [333, 70, 2], tokens=300, tokens_kv=333, mask=_BIAS._replace(axes=axes)
        )
        for axes in ("bhqk", "bqk", "qk", "bk", "bhk", "k", "bq", "hq")
    },
    **{
        f"mask-{name}": dense(tokens=320, tokens_kv=384, mask=mask, arrange_mask=move)
        for name, (mask, move) in {
            "transposed": (_BIAS, axes_swapped(2, 3)),
            "heads-inside": (_BIAS, axes_swapped(1, 2)),
            "off-alignment": (_BIAS, off_alignment),
            "in-wider-rows": (_BIAS, in_wider_rows(8)),
            "expanded": (_BIAS._replace(axes="qk"), lambda x: x.expand(2, 4, -1, -1)),
            "expanded-over-keys": (_BIAS._replace(axes="bq"), lambda x: x.expand(2, 1, -1, 384)),
            "bool-off-alignment": (MaskKind("bqk", torch.bool), off_alignment),
        }.items()
    },
    "mask-of-keys": dense(batch=3, tokens=512, mask=MaskKind("bk", torch.bool)),
    "mask-long-causal": dense(tokens=1024, causal=True, mask=MaskKind("bqk", torch.bool)),
    "mask-fixed": dense(tokens=512, dim=128, mask=MaskKind("qk")),
    "mask-float32": dense(mask=_BIAS._replace(dtype=torch.float32)),
    "mask-float64": dense(mask=_BIAS._replace(dtype=torch.float64)),
    "mask-of-many-windows": dense(batch=70, tokens=49, dim=32, mask=MaskKind("hqk", None, True)),
}
