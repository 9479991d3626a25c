"""Generated calls. A family shares all that plans are tied to, so that it builds only a few."""

import random
from dataclasses import replace
from functools import partial

import torch

from cudnn_attn import Packing
from cudnn_attn._verify import arrangements
from cudnn_attn._verify.case import INDEX_ARGUMENTS, MaskKind, cached, dense, packed, padded

CALLS_A_FAMILY = 10
KERNEL_VARIANTS = 37  # in a thousand families; each takes seconds to compile

DTYPES = [torch.bfloat16] * 5 + [torch.float16] * 4 + [torch.float32, torch.float64]
DIMS = [1, 8, 16, 20, 32, 40, 64, 64, 72, 80, 96, 100, 128, 128, 128, 128, 136, 192, 200, 256]
EDGES = [0, 1, 1, 2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 255, 256, 257]
MOVES = [
    *[arrangements.as_given] * 4,
    *(arrangements.in_wider_rows(extra) for extra in (1, 4, 8, 64)),
    *(arrangements.axes_swapped(*axes) for axes in ((-3, -2), (-3, -2), (-2, -1), (0, 1))),
    arrangements.off_alignment,
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: torch.cat([x, x * torch.nan], -2)[..., : x.shape[-2], :],
]
MASK_MOVES = [*MOVES[:4], *MOVES[8:13]]  # those that add no NaN
SCORE_OPTIONS = ["softcap", "dropout_p", "mask", "slopes", "sinks"]


class Family:
    def __init__(self, seed):
        variant = random.Random(f"{seed // 1000} {seed % KERNEL_VARIANTS}")
        self.dtype, dim = variant.choice(DTYPES), variant.choice(DIMS)
        dim_v = variant.choice([dim, dim, variant.choice(DIMS)])
        group = variant.choice([1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 11, 16])
        chosen = variant.sample(SCORE_OPTIONS, variant.choice([0, 0, 0, 1, 1, 2, 3, 5]))
        mask_dtype = variant.choice([torch.bool, torch.bool, None, None, torch.float32])
        self.page = variant.choice([*[0] * 12, 1, 5, 16, 64]) * ("mask" not in chosen)
        if variant.random() < 0.05:
            dim = dim_v = variant.choice([300, 512])

        self.draw = draw = random.Random(seed)
        kv_heads = draw.choice([1, 2, 3] if group < 8 else [1, 2])
        self.form = draw.choice(["packed", "packed", "padded", "dense"])
        if "mask" in chosen:
            self.form = draw.choice(["padded", "dense"])
        self.queries = draw.choice(["self", "self", "self", "cross", "cross", "few"])
        self.cache = bool(self.page) or draw.random() < 0.15
        self.general_plans = draw.random() < 0.6
        self.deterministic = draw.random() < 0.08
        self.given = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}
        self.given |= self._options() | self._memory() | self._scores(chosen, mask_dtype)

    def _scores(self, chosen, mask_dtype):
        draw = self.draw
        axes = draw.choice(["bhqk", "bqk", "bqk", "hqk", "qk", "bk", "bk", "bhk", "bq"])
        drawn = {
            "softcap": draw.choice([1.5, 5.0, 30.0]),
            "dropout_p": draw.choice([0.1, 0.5]),
            "mask": MaskKind(axes, mask_dtype, mask_dtype != torch.bool and draw.random() < 0.7),
            "slopes": draw.choice(["per head", "per sequence"]),
            "sinks": draw.choice(["fixed", "learned", "learned"]),
        }
        return {name: drawn[name] for name in chosen} | {
            "arrange_mask": draw.choice(MASK_MOVES),
            "through_lse": draw.random() < 0.15,
        }

    def _options(self):
        draw = self.draw
        sides = [draw.choice([None, 0, 1, 63, 64, 128, draw.randrange(200)]) for _ in range(2)]
        layout = draw.choice(["bhsd", "bshd", *[None] * 4 * (self.form == "packed")])
        return {
            "causal": draw.random() < 0.5,
            "window": draw.choice([None, tuple(sides)]),
            "align": draw.choice(["bottom_right", "bottom_right", "top_left"]),
            "scale": draw.choice([*[None] * 8, 0.03, 0.2, -0.1, 0.0]),
            "output_scale": draw.choice([*[1] * 9, -2]),
        } | ({"layout": layout} if layout else {})

    def _memory(self):
        draw = self.draw
        moves = draw.choice([[draw.choice(MOVES)] * 3, draw.choices(MOVES, k=3)])
        return {
            "arrange": lambda *qkv: [move(x) for move, x in zip(moves, qkv, strict=True)],
            "arrange_dout": draw.choice([*MOVES, arrangements.constant]),
        }

    def case(self, longest=420):
        draw = self.draw
        count = draw.choice([1, 1, 2, 2, 3, 4, 5, 7, 17])

        def lengths():
            most = draw.choice([5, 70, longest, longest]) if count < 7 else 40
            edges = [n for n in EDGES if n <= min(most, longest)]
            return [
                draw.choice([draw.choice(edges), draw.randint(0, min(most, longest))])
                for _ in range(count)
            ]

        of_q, of_kv = lengths(), None if self.queries == "self" else lengths()
        spare = draw.choice([0, 0, 1, draw.randrange(min(70, longest))])
        if self.queries == "few":
            most, spare = draw.choice([1, 1, 2, 5]), 0
            of_q, of_kv = [draw.choice([most, most, 0, 1]) for _ in of_q], [3 * n for n in of_kv]
        if self.cache:
            return self._cached(of_q, of_kv or lengths(), spare)
        if self.form == "packed":
            case = packed(of_q, of_kv, tail=spare, **self.given)
        else:
            sizes = {"tokens": max(of_q) + spare, "tokens_kv": of_kv and max(of_kv) + spare}
            if self.form == "dense":
                case = dense(batch=count, **sizes, **self.given)
            else:
                of_q = None if of_kv and draw.random() < 0.3 else of_q
                case = padded(of_q, of_kv, **sizes, **self.given)
        fits_one_buffer = self.queries == "self" and case.dim == case.dim_v
        if fits_one_buffer and case.options.get("layout") != "bhsd" and draw.random() < 0.15:
            return replace(case, arrange=arrangements.side_by_side)
        return case

    def _cached(self, of_q, of_kv, spare):
        given = self.given | {"pack": self.form == "packed", "page": self.page, "spare": spare}
        if self.draw.random() < 0.4:
            given["kv_start"] = [self.draw.choice([0, n, self.draw.randint(0, n)]) for n in of_kv]
        return cached(of_q[0] if self.form == "dense" else of_q, of_kv, **given)

    def as_people_give_it(self, case, options, device, keep):
        """The case's options, with each length in some form. ``keep`` sees each tensor."""
        draw, options = self.draw, dict(options)
        for name in sorted({"attn_mask", "alibi_slopes", "sinks"} & set(options)):
            x = options[name]
            as_list = name != "attn_mask" and not x.requires_grad and draw.random() < 0.3
            options[name] = (
                x.tolist() if as_list else keep(x.detach()).requires_grad_(x.requires_grad)
            )
        tensor = partial(torch.tensor, device=device)
        forms = [
            list,
            lambda values: keep(tensor(values, dtype=torch.int32)),
            lambda values: keep(tensor(values, dtype=torch.int32)),
            lambda values: keep(tensor([0, *values], dtype=torch.int64)[1:]),
            lambda values: keep(tensor([[n, -1] for n in values], dtype=torch.int16)[:, 0]),
        ]
        packings = [Packing, lambda values: Packing(tensor(values))]
        for name in sorted(set(INDEX_ARGUMENTS) & set(options)):
            values, cumulative = options[name], name.startswith("cu_")
            usable = forms[:2] if name == "block_table" else forms + packings * cumulative
            options[name] = draw.choice(usable)(values)
            if "seqlens" in name and draw.random() < 0.3:
                each = torch.tensor(values).diff() if cumulative else values
                promise = "max_seqlen_kv" if name.endswith("kv") else "max_seqlen"
                options[promise] = int(max(each)) + draw.choice([0, 0, 1000])
        return options
