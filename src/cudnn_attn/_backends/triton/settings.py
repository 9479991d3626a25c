"""Tile sizes for each kernel. Nothing is tuned at run time."""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch

from ..._kernel import TYPES
from ..._request import Scores

Part = Literal["forward", "decode", "chunk", "dq", "dkv", "dk", "dv", "dmask"]


MOST_PACKED = 8
MOST_TILE_TOKENS = 128
FEW_ROWS = 16
MASK_BLOCK = 64


class Tiles(NamedTuple):
    """A kernel's constants."""

    part: Part
    dim: int
    dim_v: int
    pack: int  # query heads in one tile
    one_pack: bool  # they are all that share a KV head
    rows: int
    step: int  # rows of the other side in each turn of the loop
    warps: int
    stages: int
    registers: int | None  # a cap, so that more tiles run at once
    mapped: tuple[str, ...] = ()  # the tensors that the copy engine moves
    precision: str | None = None  # of float32 products
    softcap: bool = False
    dropout: bool = False
    mask: str | None = None  # its type
    lowest: float = 0  # the value of a float mask that hides
    alibi: bool = False
    sinks: bool = False
    absorbs: bool = False  # that value swallows any score, so only a row's peak need be tested
    natural: bool = False  # see scores.py
    by_keys: bool = False  # its rows are keys
    page: int = 0  # the keys in one, if they are paged
    overlaps: bool = False  # it is launched before the last kernel ends, and waits for it


# By the largest head dim, and then the part: the fields of Tiles from rows to registers.
_Settings = dict[int, dict[Part, tuple[Any, ...]]]
_WHOLE: tuple[Part, ...] = ("forward", "dq", "dkv")
_HALVED: tuple[Part, ...] = ("forward", "dq", "dk", "dv")

# Measured on an H100, on sequences of 16 to 1000 tokens.
_HOPPER: _Settings = {
    32: {"forward": (64, 32, 4, 3, 80), "dq": (64, 32, 4, 3, 96), "dkv": (64, 32, 4, 3, 168)},
    64: {"forward": (64, 32, 4, 3, 96), "dq": (64, 32, 4, 3, 128), "dkv": (64, 32, 4, 4, 168)},
    128: {"forward": (64, 32, 4, 3, 168), "dq": (64, 32, 4, 2, 168), "dkv": (64, 32, 4, 3, None)},
    256: {
        "forward": (64, 32, 4, 2, None),
        "dq": (128, 32, 8, 3, None),
        "dkv": (64, 64, 8, 2, None),
    },
    512: {"forward": (64, 32, 8, 2, 255), "dq": (64, 32, 8, 1, 255), "dkv": (32, 32, 8, 2, 255)},
}

# Measured likewise, up to 8192 tokens, for the kernels that use the copy engine.
_MAPPED: _Settings = {
    128: {"forward": (64, 32, 4, 3, 168), "dq": (64, 32, 4, 4, None), "dkv": (64, 32, 4, 3, None)},
    256: _HOPPER[256] | {"forward": (64, 32, 4, 3, None)},
}

# With options in the loop, mapped or not. The caps suit one option, and go if there are more.
_WITH_OPTIONS: _Settings = {
    64: {"forward": (64, 32, 4, 3, 128), "dq": (64, 32, 4, 3, 128), "dkv": (64, 32, 4, 3, 168)},
    128: _MAPPED[128],
    256: dict.fromkeys(_HALVED, (64, 32, 4, 3, None)) | {"dq": (128, 32, 8, 3, None)},
    512: _HOPPER[512],
}
_WITH_BOOL_MASK: _Settings = _WITH_OPTIONS | {
    128: _WITH_OPTIONS[128] | {"forward": (64, 64, 4, 3, None)},
    256: _WITH_OPTIONS[256] | {"dq": (128, 32, 8, 2, None)},
}
_WITH_FLOAT_MASK: _Settings = _WITH_BOOL_MASK | {
    64: _WITH_OPTIONS[64] | {"forward": (64, 64, 4, 2, 128)}
}

# Without a cap, ptxas may answer a large spill by dropping to 32 registers.
_HOPPER_FLOAT32: _Settings = {
    64: dict.fromkeys(_WHOLE, (64, 64, 4, 1, 255)) | {"dkv": (64, 32, 4, 1, 255)},
    128: {
        "forward": (64, 32, 4, 1, 255),
        "dq": (128, 32, 8, 1, 255),
        "dk": (128, 32, 8, 1, 255),
        "dv": (64, 32, 4, 2, 255),
    },
    256: dict.fromkeys(_HALVED, (64, 16, 4, 1, 255)),
}

# For other GPUs. These fit in 99 KiB of shared memory, the least that any has from Ampere on.
_SAFE: _Settings = {
    128: dict.fromkeys(_WHOLE, (64, 32, 4, 2, None)),
    256: dict.fromkeys(_WHOLE, (32, 16, 4, 2, None)),
}
_SAFE_FLOAT32: _Settings = {
    64: dict.fromkeys(_WHOLE, (32, 32, 4, 2, 255)),
    128: dict.fromkeys(_HALVED, (16, 16, 4, 2, 255)),
}

_CHUNK = 64, 64, 4, 3, None

# These go by the bytes in a head's vector.
_DECODE = {size: (FEW_ROWS, 2**15 // size, 4, 2, None) for size in (256, 512, 1024)}
_DMASK = {
    128: (64, 64, 4, 2, 168),
    256: (128, 64, 8, 2, 255),
    512: (64, 32, 4, 1, 255),
    1024: (64, 16, 4, 1, 255),
}
_SAFE_DMASK = {256: (64, 32, 4, 1, 255), 512: (32, 16, 4, 1, 255)}

# With a mapped q, Triton holds it in registers, which ptxas has miscompiled for other tiles. So
# few head dims are mapped, and the tests run every one.
MAPPED_DIMS = (80, 96, 128, 256)
_MAPS: _Settings = {
    128: {
        "forward": ("q", "k", "v", "out"),
        "dq": ("q", "k", "v", "dout", "dq"),
        "dkv": ("q", "k", "v", "dout", "dk", "dv"),
    },
    256: {
        "forward": ("q", "k", "v"),
        "dq": ("k", "v"),
        "dkv": ("q", "dout"),
        "dk": ("q", "dout"),
        "dv": ("q", "dout"),
    },
}

FULL_PRECISION = "bf16x6"


def read_as(mask: torch.dtype) -> torch.dtype:
    return torch.float32 if mask == torch.float64 else mask


@cache
def pack_for(group: int) -> int:
    """How many of the query heads that share a KV head go into one tile."""
    return max(n for n in range(1, MOST_PACKED + 1) if group % n == 0)


def is_mapped(dim: int, dim_v: int, group: int) -> bool:
    """A block's sides are powers of two."""
    return (
        dim == dim_v
        and dim in MAPPED_DIMS
        and (MOST_PACKED % group == 0 or group % MOST_PACKED == 0)
    )


class Options(NamedTuple):
    """What is compiled in, of a call's ``Scores``."""

    softcap: bool = False
    dropout: bool = False
    mask: torch.dtype | None = None
    alibi: bool = False
    sinks: bool = False

    @staticmethod
    def of(scores: Scores) -> "Options":
        mask = read_as(scores.mask.dtype) if scores.mask else None
        return Options(
            bool(scores.softcap), bool(scores.dropout_p), mask, scores.alibi, scores.sinks
        )

    @property
    def in_the_loop(self) -> int:
        return sum(map(bool, (self.softcap, self.dropout, self.mask, self.alibi)))


NO_OPTIONS = Options()


class Variant(NamedTuple):
    """All that decides a call's machine code."""

    dtype: torch.dtype
    dim: int
    dim_v: int
    group: int  # query heads for each KV head
    hopper: bool
    options: Options = NO_OPTIONS
    tf32: bool = False
    page: int = 0


@cache
def tiles_for(part: Part, variant: Variant) -> Tiles:
    dtype, dim, dim_v, group, hopper, options, tf32, page = variant
    pack, mask, wide = pack_for(group), options.mask, dtype == torch.float32
    adds = mask is not None and mask.is_floating_point
    return Tiles(part, dim, dim_v, pack, pack == group, *_settings(part, variant))._replace(
        precision=("tf32" if tf32 else FULL_PRECISION) if wide else None,
        softcap=options.softcap,
        dropout=options.dropout,
        mask=None if mask is None else TYPES[mask],
        lowest=torch.finfo(mask).min if mask and adds else 0,
        alibi=options.alibi,
        sinks=options.sinks and part in ("forward", "decode", "chunk", "dq"),
        absorbs=mask in (torch.bfloat16, torch.float32),
        natural=wide or adds,
        by_keys=part in ("dkv", "dk", "dv"),
        page=page,
        overlaps=hopper and part in ("decode", "chunk"),
    )


@cache
def backward_parts(variant: Variant) -> tuple[Part, ...]:
    found = _smallest(_table(variant), max(variant.dim, variant.dim_v))
    return tuple(part for part in found if part != "forward")


def largest_head_dim(dtype: torch.dtype, *, hopper: bool) -> int:
    return max(_table(Variant(dtype, 1, 1, 1, hopper)))


def _smallest[T](table: dict[int, T], size: int) -> T:
    return table[min(limit for limit in table if limit >= size)]


def _table(variant: Variant) -> _Settings:
    dtype, dim, dim_v, group, hopper, options, *_ = variant
    if dtype == torch.float32:
        return _HOPPER_FLOAT32 if hopper else _SAFE_FLOAT32
    if not hopper:
        return _SAFE
    if options.mask:
        return _WITH_BOOL_MASK if options.mask == torch.bool else _WITH_FLOAT_MASK
    if options.in_the_loop:
        return _WITH_OPTIONS
    return _MAPPED if is_mapped(dim, dim_v, group) else _HOPPER


def _settings(part: Part, variant: Variant) -> tuple[Any, ...]:
    dtype, dim, dim_v, group, hopper, options, *_ = variant
    largest = max(dim, dim_v)
    maps: tuple[str, ...] = ()
    if part == "decode":
        return _smallest(_DECODE, largest * dtype.itemsize)
    if part == "chunk":
        long_steps = hopper and dtype != torch.float32 and 64 < largest <= 128
        return _CHUNK if long_steps else _settings("forward", variant)[:5]
    if part == "dmask":
        *found, cap = _smallest(_DMASK if hopper else _SAFE_DMASK, largest * dtype.itemsize)
    else:
        *found, cap = _smallest(_table(variant), largest)[part]
        if hopper and dtype != torch.float32 and is_mapped(dim, dim_v, group):
            maps = _smallest(_MAPS, dim)[part]
    return *found, 255 if options.in_the_loop > 1 else cap, maps
