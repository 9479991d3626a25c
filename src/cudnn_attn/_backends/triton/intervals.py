"""For padded and packed batches, tables of the interval that each row sees, made on the GPU."""

from ... import _kernel
from ..._request import Request
from ..._workspace import padded
from ..device_lengths import LENGTH_KERNELS, LENGTH_POINTERS, Table, reach

_ROWS = 256
_MOST_PROGRAMS = 256  # each one checks all the lengths

FIND_INTERVALS = _kernel.Kernel(
    LENGTH_KERNELS,
    "find_intervals",
    (*LENGTH_POINTERS, ("table_q", "i64"), ("table_kv", "i64")),
    (("ROWS", _ROWS),),
    warps=8,
)


class IntervalTables(Table):
    """The queries' table, and after it in a backward the keys'."""

    def __init__(self, kernel: _kernel.Launcher, request: Request) -> None:
        backward = request.backward is not None
        rows_q = request.q.batch * request.q.tokens
        rows_kv = request.k.batch * request.k.tokens * backward
        with_places = request.scores.alibi or (request.scores.sinks and not backward)
        row_bytes = 16 if with_places else 8
        self.keys_offset = padded(row_bytes * rows_q)
        arguments = backward, request.form == "packed", request.sequences, *reach(request)
        programs = min(max(rows_q, rows_kv) // _ROWS + 1, _MOST_PROGRAMS)
        super().__init__(
            request,
            kernel,
            programs,
            size=self.keys_offset + row_bytes * rows_kv,
            second_offset=self.keys_offset,
            arguments=(*arguments, request.band.bottom_right, with_places),
        )
