"""Sinks, which follow from ``lse``: one more pass over ``out`` in each direction."""

import torch

from ... import _kernel
from ..._memory import Operand
from ..._request import Request
from .placement import ALIGNED_ELEMENTS

_ROWS = 64


def kernel_for(dtype: torch.dtype, backward: bool) -> _kernel.Kernel:
    pointers = dict.fromkeys(("out.address", "dout.address"), _kernel.TYPES[dtype])
    pointers |= dict.fromkeys(("lse.address", "shares.address", "sinks"), "fp32")
    return _kernel.Kernel(
        f"{__package__}.sink_kernel",
        "apply_sinks",
        tuple(pointers.items()),
        (("ROWS", _ROWS), ("BACKWARD", backward)),
        tuple((name, ALIGNED_ELEMENTS) for name in ("out", "dout", "dim")),
    )


def apply(
    kernel: _kernel.Launcher,
    request: Request,
    operands: dict[str, Operand],
    addresses: dict[str, int],
) -> None:
    """``operands`` and ``addresses`` are the graph's, whose vectors are aligned."""
    out, names = operands["out"], ("out", "dout" if "dout" in operands else "out", "lse")
    arguments = (
        *(n for name in names for n in (addresses[name], *operands[name].strides[:3])),
        *(addresses.get("dsinks", 0), *request.lse.strides[:3]),
        *(addresses["sinks"], out.heads, out.tokens, out.dim),
    )
    kernel((out.batch * out.heads * -(-out.tokens // _ROWS), 1, 1), arguments)
