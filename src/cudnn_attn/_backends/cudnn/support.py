"""What cuDNN cannot do, as reasons. They name no length, so a warning about one comes once."""

import torch

from ..._request import Backward, Request
from .defects import DEFECTS
from .environment import Gpu
from .specs import GRID_ROWS, uses_sinks
from .split import heads_that_fit

LARGEST_HEAD_DIM = 256
MOST_TOKENS, MOST_SEQUENCES = 1 << 27, 1 << 20

# docs/cudnn.md has the evidence.
_OPTIONS = {
    "softcap": "has no softcap with masks or lengths",
    "alibi_slopes": "takes no alibi_slopes",
    "attn_mask": "is not used for attn_mask",
    "dropout_p": "is not used for dropout",
}


def reasons(request: Request, gpu: Gpu) -> list[str]:
    found = []
    if request.dtype not in (torch.float16, torch.bfloat16):
        found.append(f"takes float16 and bfloat16, not {request.dtype}")
    if (dim := max(request.q.dim, request.v.dim)) > LARGEST_HEAD_DIM:
        found.append(f"takes head dims up to {LARGEST_HEAD_DIM}, not {dim}")
    if max(request.q.batch, request.q.heads) > GRID_ROWS:
        found.append(f"takes at most {GRID_ROWS} heads, and as many sequences unless packed")
    if max(request.q.tokens, request.k.tokens) > MOST_TOKENS or request.sequences > MOST_SEQUENCES:
        found.append("takes 2**27 tokens in a row of the batch, and 2**20 sequences")
    found += [_OPTIONS[name] for name in request.scores.options if name in _OPTIONS]
    if request.needs_cache_kernels or request.left_padded:
        return [*found, "is not used for block_table, kv_start or packed queries over a cache"]
    if request.backward is not None:
        found += _backward_reasons(request, request.backward, gpu)
    return found + [defect.reason for defect in DEFECTS if defect.affects(request, gpu)]


def takes_any_lengths(request: Request, gpu: Gpu) -> bool:
    """Whether a general graph can serve ``request``. It has the limits of a packed one."""
    return not reasons(request._replace(form="packed"), gpu)


def _backward_reasons(request: Request, backward: Backward, gpu: Gpu) -> list[str]:
    found = []
    if backward.from_lse:
        found.append("has no gradient of lse")
    if backward.deterministic:
        found.append("has no deterministic backward in linear memory")
    if request.form != "packed" and request.q.tokens == request.k.tokens == 1:
        found.append("has no backward for one query and one key")
    if not heads_that_fit(request):
        found.append("has no backward for more than 2**31 elements in one head")
    elif uses_sinks(request) and heads_that_fit(request) < request.q.heads:
        found.append("has no gradient of sinks past 2**31 elements")
    dims = request.q.dim, request.v.dim
    if request.form == "padded" and gpu.sm // 10 in (8, 12) and dims[0] != dims[1]:
        found.append("has no padded backward for unequal head dims on SM 8.x and 12.x")
    if max(dims) > 128 and not (gpu.is_hopper or (gpu.sm // 10 == 10 and dims == (192, 128))):
        found.append(f"has a backward for head dims up to 128 on SM {gpu.sm / 10}")
    return found
