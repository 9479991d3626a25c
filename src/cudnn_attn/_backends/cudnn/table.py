"""A call's lengths and ragged offsets as cuDNN reads them, made on the GPU."""

import torch
from torch import Tensor

from ... import _kernel
from ..._lengths import Sequences
from ..._memory import Operand
from ..._request import Request, results
from ..device_lengths import LENGTH_POINTERS, Table, prepare_posts, reach

# The rows that kernels.describe_sequences writes: int32, and then int64.
_COUNT_ROWS = ("len_q", "len_kv", "valid")
_OFFSET_ROWS = (
    *("q_starts", "q_offsets", "out_offsets", "lse_offsets"),
    *("kv_starts", "k_offsets", "v_offsets", "dk_offsets", "dv_offsets"),
)
_FILL_ROWS = 32
_MINUS_INFINITY = -(1 << 23)  # as the bits of a float32

DESCRIBE = _kernel.Kernel(
    f"{__package__}.kernels",
    "describe_sequences",
    (*LENGTH_POINTERS, ("counts", "i32"), ("offsets", "i64")),
    warps=8,
)
FILL = _kernel.Kernel(
    f"{__package__}.kernels",
    "fill_dead_rows",
    (
        *(
            ("own_lengths", "i32"),
            ("other_lengths", "i32"),
            ("valid", "i32"),
            ("starts.address", "i8"),
        ),
        *(("a", "i16"), ("b", "i16"), ("sinks", "i32")),
    ),
    (("ROWS", _FILL_ROWS),),
)


class TableLayout:
    """The table of a graph that is declared with ``batch`` sequences, the surplus ones empty."""

    def __init__(self, batch: int, fold: int, device: torch.device) -> None:
        self.fold = fold
        self.pitch = pitch = (batch + 4) // 4 * 4  # batch + 1 entries, in rows aligned to 16 bytes
        self.rows = {name: 4 * pitch * row for row, name in enumerate(_COUNT_ROWS)}
        first = 4 * pitch * len(_COUNT_ROWS)
        self.rows |= {name: first + 8 * pitch * row for row, name in enumerate(_OFFSET_ROWS)}
        self.size = first + 8 * pitch * len(_OFFSET_ROWS)
        (self.describe, self.fill), _, self.makers = _kernel.load((DESCRIBE, FILL), device)
        prepare_posts(device)


class SequenceTable(Table):
    def __init__(self, layout: TableLayout, request: Request, operands: dict[str, Operand]) -> None:
        self._layout, self._request = layout, request
        packed, fold = request.form == "packed", layout.fold
        arguments = [layout.pitch, packed, request.sequences, fold]
        for name in ("q", "out", "lse", "k", "v", "dk", "dv"):
            x = operands.get(name, request.q)
            arguments += x.strides[2 if packed else 0], x.strides[1] * max(x.heads // fold, 1)
        super().__init__(
            request,
            layout.describe,
            min(layout.pitch // 256 + 1, 64),
            size=layout.size,
            second_offset=layout.rows["q_starts"],
            arguments=(*arguments, max(fold // request.k.heads, 1)),
        )

    def fill_dead_rows(
        self, address: int, sequences: Sequences, tensors: dict[str, Tensor]
    ) -> None:
        """Write the results of padding, and of rows that see nothing or that nothing sees.

        cuDNN leaves some of these unwritten. Bad lengths turn every row into NaN.
        """
        request = self._request
        if _all_live(request, sequences):
            return
        if request.backward is None:
            (out,) = results(request)
            second = (0, 0, 0, 0)
            if "lse" in tensors:
                second = tensors["lse"].data_ptr(), 2, request.lse.token_major, _MINUS_INFINITY
            sinks = tensors["sinks"].data_ptr() if request.scores.sinks else 0
            self._fill(address, "q", tensors["out"], out, second, sinks)
        else:
            dq, dk, dv = results(request)
            self._fill(address, "q", tensors["dq"], dq, (0, 0, 0, 0))
            second = tensors["dv"].data_ptr(), dv.dim, dv.token_major, 0
            self._fill(address, "kv", tensors["dk"], dk, second)

    def _fill(
        self,
        address: int,
        side: str,
        first: Tensor,
        x: Operand,
        second: tuple[int, ...],
        sinks: int = 0,
    ) -> None:
        layout, request = self._layout, self._request
        behind, ahead = reach(request)
        other = "kv"
        if side == "kv":  # from a key, the band of queries runs the other way
            other, behind, ahead = "q", ahead, behind
        rows = (f"len_{side}", f"len_{other}", "valid", f"{side}_starts")
        arguments = (
            *[address + layout.rows[name] for name in rows],
            *(8, 0, 0),  # the rest of a Given for the starts
            *(first.data_ptr(), *second, sinks, x.dim, x.token_major),
            *(request.form == "packed", request.sequences, layout.fold, x.heads, x.tokens),
            *(behind, ahead, request.band.bottom_right),
        )
        layout.fill((x.batch * -(-x.tokens // _FILL_ROWS), 1, 1), arguments)


def _all_live(request: Request, sequences: Sequences) -> bool:
    """Whether the host knows that cuDNN writes every row."""
    lengths, q, k = sequences.q, request.q, request.k
    if request.form == "dense":
        unmasked = request.band[:2] == (None, None)
        return unmasked or request.same_lengths or (not request.backward and q.tokens < k.tokens)
    # In self-attention each token sees itself, so only rows outside the sequences are dead.
    if request.form != "packed" or lengths is None or lengths is not sequences.kv:
        return False
    return lengths.facts.extent == q.tokens == k.tokens
