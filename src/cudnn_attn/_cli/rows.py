"""The calls that the check runs, and the running of one in a worker."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _proof
from .._api import explain, sdpa
from .._cache import plan_cache
from .._errors import UnsupportedError, WrongPlanWarning
from .._verify.cache_cases import CACHE_CASES
from .._verify.case import (
    Case,
    MaskKind,
    cached,
    dense,
    make_inputs,
    make_options,
    packed,
    padded,
    with_lengths_on,
)
from .._verify.judge import SEED, Expected, WrongResultError, differentiate
from .._verify.option_cases import OPTION_CASES
from .._verify.suite import CASES, MIXED

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
PASSES = ("forward", "backward")

# Of the suite's cases, as many as a GPU can compile in a minute.
_IN_THE_USUAL_DTYPE = (
    *("dense-full", "dense-causal", "dense-token-major", "dense-fewer-queries-causal"),
    *("dense-more-queries-two-sided", "dense-one-query-window", "dense-dims-128-128"),
    *("padded-causal", "padded-cross-causal-window", "padded-keys-only"),
    *("padded-cross-dims-128-128", "packed-full", "packed-causal", "packed-causal-window"),
    *("packed-cross-causal", "packed-cross-causal-top-left", "packed-many-short"),
    *("packed-empty-sequences", "packed-mha", "packed-mqa", "packed-dims-80-80"),
    *("packed-dims-128-128", "packed-dims-192-128", "packed-dims-256-256", "scale"),
    *("trap-queries-without-keys", "trap-rows-past-the-last-sequence", "trap-qkv-views-gqa"),
    *("trap-very-negative-lse-192", "trap-pointer-off-alignment", "trap-gradient-of-sum"),
    *("softcap-packed", "alibi-packed-cross", "sinks-packed", "sinks-queries-without-keys"),
    *("bool-mask-dense", "bias-padded-cross", "dropout-packed", "lse-packed", "dim-20-packed"),
    *("dim-512-packed", "decode-token-major", "decode-paged-window", "mixed-paged"),
    "left-padded",
)
_IN_EVERY_DTYPE = ("dense-causal", "packed-causal")
_DETERMINISTIC = ("packed-causal", "bias-padded-cross")
_CASES = CASES | OPTION_CASES | CACHE_CASES

MASKS = {
    "bool": MaskKind("bqk", torch.bool),
    "float": MaskKind("hqk"),
    "learned": MaskKind("hqk", learned=True),
}

# The reference holds several float64 arrays of this many scores.
_MOST_SCORES = {"cuda": 2**26, "cpu": 2**22}
_NARROW_WINDOW, _CHUNK = 37, 70


class Configuration(NamedTuple):
    """A call that is asked for by flags."""

    form: str
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None = None
    dropout_p: float | None = None
    mask: MaskKind | None = None
    slopes: str | None = None
    sinks: str | None = None
    deterministic: bool = False
    page: int | None = None
    tokens: int = 0  # of the longest sequence

    def case(self) -> Case:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        del given["deterministic"]
        form, lengths = given.pop("form"), [self.tokens, 1, self.tokens // 3]
        if self.page:
            queries = 1 if form == "dense" else [min(n, _CHUNK) for n in lengths]
            del given["tokens"]
            return cached(queries, lengths, pack=form == "packed", **given)
        if form == "dense":
            return dense(batch=1, **given)
        if form == "padded":
            return padded(lengths, **given)
        return packed(lengths, **given)


class Row(NamedTuple):
    name: str
    dtype: str
    configuration: Configuration | None = None
    deterministic: bool = False

    @property
    def case(self) -> Case:
        return self.configuration.case() if self.configuration else _CASES[self.name]


class Outcome(NamedTuple):
    status: str  # ok, refused, wrong, crashed or hung
    detail: str = ""


def usual_dtype(device: torch.device) -> str:
    return "bf16" if device.type == "cuda" else "fp32"


def suite_rows(dtype: str, *, alone: bool) -> list[Row]:
    others = [] if alone else [other for other in DTYPES if other != dtype]
    rows = [Row(name, dtype) for name in _IN_THE_USUAL_DTYPE]
    rows += [Row(name, dtype, deterministic=True) for name in _DETERMINISTIC]
    return rows + [Row(name, other) for other in others for name in _IN_EVERY_DTYPE]


def configured_rows(asked: Configuration, dtype: str, device: torch.device) -> list[Row]:
    """Long enough for the window to hide keys or, if the reference cannot be, with a narrow one."""
    reach = max(side or 0 for side in asked.window or (0,))
    most = math.isqrt(_MOST_SCORES[device.type] // asked.heads)
    asked = asked._replace(tokens=min(reach + max(MIXED), most))
    variants = {"as asked": asked}
    if asked.window and reach >= asked.tokens - 1:
        left, right = (side and min(side, _NARROW_WINDOW) for side in asked.window)
        variants["with a narrower window"] = asked._replace(window=(left, right))
    return [Row(name, dtype, each, asked.deterministic) for name, each in variants.items()]


def options_of(row: Row) -> list[str]:
    case = row.case
    used = {
        "softcap": case.options.get("softcap"),
        "alibi": case.slopes,
        "sinks": case.sinks,
        "attn_mask": case.mask,
        "dropout": case.options.get("dropout_p"),
        "kv_start": "kv_start" in case.options,
        "paged": case.pages,
        "lse gradient": case.through_lse,
        "deterministic": row.deterministic,
    }
    return [name for name, value in used.items() if value]


def default_backends(device: torch.device, row: Row) -> tuple[str, str | None]:
    torch.use_deterministic_algorithms(row.deterministic)
    (*qkv, _), options = _inputs(device, row)
    found = explain(qkv[0].detach().requires_grad_(), *qkv[1:], **options)
    return found.forward, found.backward


def run_pass(device: torch.device, row: Row, backend: str, which: str) -> Outcome:
    plan_cache.clear()  # or earlier cases would decide which plan this one gets
    torch.use_deterministic_algorithms(row.deterministic)
    inputs, options = _inputs(device, row)
    options = with_lengths_on(device, options) | {"return_lse": True, "backend": backend}

    def run() -> dict[str, Tensor]:
        torch.manual_seed(SEED)
        if which == "backward":
            return differentiate(sdpa, *inputs, through_lse=row.case.through_lse, **options)
        with torch.no_grad():
            return dict(zip(("out", "lse"), sdpa(*inputs[:3], **options), strict=True))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", WrongPlanWarning)
            results = run()
        if row.deterministic and not all(map(torch.equal, results.values(), run().values())):
            return Outcome("wrong", "two runs differ in deterministic mode")
        _expected(device, row).check(results)
    except UnsupportedError as error:
        reasons = "; ".join(error.reasons[backend])
        return Outcome("wrong" if _proof.FAILED in reasons else "refused", reasons)
    except (WrongResultError, WrongPlanWarning) as error:
        return Outcome("wrong", str(error))
    return Outcome("ok")


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


@lru_cache(1)
def _inputs(device: torch.device, row: Row) -> tuple[Sequence[Tensor], dict[str, Any]]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    given = row.case, device, DTYPES[row.dtype]
    return make_inputs(*given), make_options(*given)


@lru_cache(1)
def _expected(device: torch.device, row: Row) -> Expected:
    return Expected(*_inputs(device, row), through_lse=row.case.through_lse)
