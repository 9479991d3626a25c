"""Compiles the largest kernels for GPUs that need not be here, and prints their shared memory."""

import json

import torch

from cudnn_attn._backends.cudnn import sinks
from cudnn_attn._backends.cudnn.table import DESCRIBE, FILL
from cudnn_attn._backends.triton import append_launch
from cudnn_attn._backends.triton.intervals import FIND_INTERVALS
from cudnn_attn._backends.triton.settings import Options, Variant, backward_parts, tiles_for
from cudnn_attn._backends.triton.variants import kernel_for, merge_for
from cudnn_attn._kernel import compile_for

EVERY_OPTION = Options(softcap=True, dropout=True, mask=torch.float32, alibi=True, sinks=True)
VARIANTS = [
    (86, torch.bfloat16, 128, EVERY_OPTION),
    (86, torch.float32, 128, Options()),
    (90, torch.bfloat16, 256, Options()),
    (100, torch.bfloat16, 128, Options()),
    (120, torch.bfloat16, 256, Options()),
]

if __name__ == "__main__":
    kernels = [(86, kernel) for kernel in (DESCRIBE, FILL, FIND_INTERVALS)]
    appending = [append_launch.Constants(128, 128, contiguous, 32) for contiguous in (True, False)]
    kernels += [(86, append_launch.kernel_for(2, constants, 8, True)) for constants in appending]
    kernels += [(86, sinks.kernel_for(torch.float16, backward)) for backward in (False, True)]
    paged = tiles_for("decode", Variant(torch.bfloat16, 128, 128, 4, True, page=16))
    kernels += [(90, make(paged, torch.bfloat16)) for make in (kernel_for, merge_for)]
    kernels += [
        (sm, kernel_for(tiles_for(part, variant), dtype))
        for sm, dtype, dim, options in VARIANTS
        for variant in [Variant(dtype, dim, dim, 4, sm == 90, options)]
        for part in (
            "forward",
            "decode",
            "chunk",
            *backward_parts(variant),
            *["dmask"] * bool(variant.options.mask),
        )
    ]
    launches = [(sm, compile_for(kernel, sm).partition(b"\n")[0]) for sm, kernel in kernels]
    print(json.dumps([(sm, json.loads(launch)["shared_bytes"]) for sm, launch in launches]))
