"""The types and hints that each kernel is compiled with."""

import math
from typing import Any

import torch

from ..._kernel import TYPES, Kernel
from ..._memory import ALIGNMENT
from ..device_lengths import LENGTH_POINTERS
from .maps import block_of
from .settings import Tiles

FORWARD = ("q", "k", "v", "out")
BACKWARD = (*FORWARD, "dout", "dq", "dk", "dv")

# For each part: its module, its function, its tensors in the call's dtype, and those in float32.
_OF_A_BACKWARD = "backward", "backward", BACKWARD, ("lse", "dlse", "dsinks", "notes")
_SIGNATURES = {
    "forward": ("forward", "forward", FORWARD, ("lse",)),
    **dict.fromkeys(("decode", "chunk"), ("cache", "over_cache", FORWARD, ("lse", "outs", "lses"))),
    **dict.fromkeys(("dq", "dkv", "dk", "dv"), _OF_A_BACKWARD),
    "dmask": ("mask_gradient", "dmask", ("q", "k", "v", "dout"), ("notes",)),
}
_OF_A_CACHE = dict(LENGTH_POINTERS) | {
    "pages.address": "i8",
    "ledger.verdicts": "u8",
    "ledger.bad_pages": "i64",
    "ledger.slots": "i32",
}
_BARE = Tiles("forward", 0, 0, 0, False, 0, 0, 0, 0, None)  # for kernels that need little of it
_VECTORS = {name: ALIGNMENT // dtype.itemsize for dtype, name in TYPES.items()}


def stride_multiple(tiles: Tiles, dtype: torch.dtype) -> int:
    return math.gcd(tiles.dim, tiles.dim_v, ALIGNMENT // dtype.itemsize)


def kernel_for(tiles: Tiles, dtype: torch.dtype) -> Kernel:
    module, function, names, floats = _SIGNATURES[tiles.part]
    pointers = {f"{name}.address": TYPES[dtype] for name in names}
    pointers |= {f"{name}.address": "fp32" for name in floats}
    pointers |= _OF_A_CACHE if module == "cache" else {"of_q.table": "i64", "of_kv.table": "i64"}
    if tiles.part == "dmask":
        pointers |= {"target.narrow": tiles.mask or "", "target.wide": "fp32"}
    scoring_pointers, scoring_multiples = _scoring(tiles)
    return Kernel(
        f"{__package__}.{module}",
        function,
        (*pointers.items(), *scoring_pointers),
        (("T", tiles),),
        (*((name, stride_multiple(tiles, dtype)) for name in (*names, "outs")), *scoring_multiples),
        tiles.warps,
        tiles.registers,
        tuple((name, block_of(name, tiles)) for name in tiles.mapped),
        tiles.overlaps,
    )


def merge_for(tiles: Tiles, dtype: torch.dtype) -> Kernel:
    types = {"out": TYPES[dtype], "lse": "fp32", "outs": "fp32", "lses": "fp32"}
    pointers = {f"{name}.address": kind for name, kind in types.items()} | _OF_A_CACHE
    needed: dict[str, Any] = {"dim_v": tiles.dim_v, "pack": tiles.pack, "page": min(tiles.page, 1)}
    return Kernel(
        f"{__package__}.cache",
        "merge",
        tuple(pointers.items()),
        (("T", _BARE._replace(overlaps=tiles.overlaps, **needed)),),
        tuple((name, stride_multiple(tiles, dtype)) for name in ("out", "outs")),
        follows_closely=tiles.overlaps,
    )


def open_blocks_for(tiles: Tiles) -> Kernel:
    """One variant serves each type of mask."""
    of_mask = _BARE._replace(mask=tiles.mask, lowest=tiles.lowest)
    pointers, multiples = _scoring(tiles)
    module = f"{__package__}.open_blocks"
    return Kernel(module, "open_blocks", pointers, (("T", of_mask),), multiples)


def _scoring(tiles: Tiles) -> tuple[tuple[tuple[str, str], ...], tuple[tuple[str, int], ...]]:
    mask = tiles.mask or "u8"
    types = {"mask": mask, "slopes": "fp32", "sinks": "fp32", "seed": "i32", "open_blocks": "i8"}
    spaced = "mask_batch", "mask_head", "mask_query", "mask_width"
    return (
        tuple((f"scoring.{name}", kind) for name, kind in types.items()),
        tuple((f"scoring.{name}", _VECTORS[mask]) for name in spaced),
    )
