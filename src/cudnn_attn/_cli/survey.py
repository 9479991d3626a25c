"""Every row on every backend of one device, as the data of the report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from .._dispatch import BACKENDS
from . import rows
from .rows import PASSES, Row
from .workers import Failure, Worker, share_out

BAD = ("wrong", "crashed", "hung")
STEPS_A_ROW = len(BACKENDS) * len(PASSES)
_BYTES_A_WORKER = 2 * 2**30


def survey(
    device: torch.device, wanted: list[Row], workers: Sequence[Worker], step: Callable[[], None]
) -> list[dict[str, Any]]:
    cases = {row: _described(row) for row in wanted}

    def run(backend: str, group: list[Row], worker: Worker) -> None:
        for row, which in product(group, PASSES):
            outcome = worker.call(rows.run_pass, device, row, backend, which)
            cases[row]["backends"][backend][which] = outcome._asdict()
            step()
        for row in group if backend == "cudnn" else ():  # where a declined graph is known
            if not isinstance(chosen := worker.call(rows.default_backends, device, row), Failure):
                cases[row]["default"] = dict(zip(PASSES, chosen, strict=True))

    # Rows that share Triton's kernels go to one worker, which compiles them once. They go first.
    groups: defaultdict[tuple[str, Hashable], list[Row]] = defaultdict(list)
    for backend, row in product(sorted(BACKENDS, key="triton".__ne__), wanted):
        case = row.case
        shape = case.dim, case.dim_v or case.dim, case.heads // case.kv_heads
        weights = case.options.get("softcap"), case.options.get("dropout_p")
        kernels = row.dtype, *shape, *weights, case.mask, case.slopes, case.sinks, bool(case.pages)
        groups[backend, kernels if backend == "triton" else row].append(row)
    if device.type == "cuda":
        free = workers[0].call(rows.free_bytes, device)
        workers = workers[: 1 + (0 if isinstance(free, Failure) else free // _BYTES_A_WORKER)]
    share_out(workers, [partial(run, backend, group) for (backend, _), group in groups.items()])
    return list(cases.values())


def statuses(cases: list[dict[str, Any]]) -> list[str]:
    results = (result for case in cases for result in case["backends"].values())
    return [outcome["status"] for result in results for outcome in result.values()]


def serves(backend: str, cases: list[dict[str, Any]]) -> bool:
    """Whether it got both passes of some case right. Of a paged cache, the forward is enough."""
    return any(
        all(case["backends"][backend][which]["status"] == "ok" for which in passes)
        for case in cases
        for passes in [PASSES[:1] if "paged" in case["options"] else PASSES]
    )


def _described(row: Row) -> dict[str, Any]:
    case = row.case
    return {
        "name": row.name,
        "dtype": row.dtype,
        "form": case.form,
        "tokens": case.tokens,
        "heads": case.heads,
        "kv_heads": case.kv_heads,
        "head_dim": case.dim,
        "head_dim_v": case.dim_v or case.dim,
        "causal": case.options.get("causal", False),
        "window": case.options.get("window"),
        "options": rows.options_of(row),
        "default": dict.fromkeys(PASSES),
        "backends": {backend: {} for backend in BACKENDS},
    }
