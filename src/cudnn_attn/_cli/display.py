"""The check's report, for people."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from .._dispatch import BACKENDS
from .diagnosis import Problem
from .environment import Environment
from .survey import BAD, statuses

_WIDTH = 100
_STYLES = {"ok": "green", "refused": "yellow"}


def _print(renderable: Any, style: str | None = None, *, wrap: bool = True) -> None:
    # Plain, since the text comes from other programs.
    console = Console(width=_WIDTH, markup=False, emoji=False, highlight=False)
    console.print(renderable, style=style, soft_wrap=not wrap)


def show_environment(found: Environment, problems: list[Problem]) -> None:
    gpus: dict[str, str | None] = {
        f"GPU {i}": f"{gpu.name}, SM {gpu.sm / 10}" for i, gpu in enumerate(found.gpus)
    }
    facts = {
        "cudnn-attn": found.cudnn_attn,
        "Python": f"{found.python} on {found.system}",
        **(gpus or {"GPU": None}),
        "driver": found.driver,
        "CUDA": found.cuda,
        "cuDNN": found.cudnn and " from ".join(filter(None, (found.cudnn, found.cudnn_library))),
        "frontend": found.frontend,
        "PyTorch": found.torch,
        "Triton": found.triton,
    }
    for name, value in facts.items():
        _print(f"{name:11} {value or 'none'}")
    for problem, fix in problems:
        _print(f"\n{problem}", "yellow")
        _print(f"    {fix}", wrap=False)  # a command, which is copied as one line


def show_device(device: dict[str, Any], *, with_shapes: bool = False) -> None:
    """Print one device's table. A named case of the suite needs no columns for its shape."""
    cases, notes = device["cases"], dict[str, int]()
    unused = {name: reason for name in BACKENDS if (reason := _get_sole_refusal(name, cases))}
    backends = [name for name in BACKENDS if name not in unused]

    def format_outcome(backend: str, outcome: dict[str, str]) -> Text:
        status, detail = outcome["status"], outcome["detail"]
        note = f" [{notes.setdefault(f'{backend}: {detail}', len(notes) + 1)}]" if detail else ""
        return Text(status + note, _STYLES.get(status, "bold red"))

    headers = "dtype", *("heads", "dim", "form", "options") * with_shapes, "default", *backends
    columns = Column("case", no_wrap=True), *(Column(name, overflow="fold") for name in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for case in cases:
        is_marked = "deterministic" in case["options"] and not with_shapes
        table.add_row(
            *(case["name"] + " deterministic" * is_marked, case["dtype"]),
            *_format_shape(case) * with_shapes,
            _pair(*(name or "?" for name in case["default"].values())),
            *(
                _pair(*(format_outcome(name, each) for each in case["backends"][name].values()))
                for name in backends
            ),
        )
    _print(f"\n{device['device']}: {device['name']}", "bold")
    for name, reason in unused.items():
        _print(f"{name} serves no case: {reason}")
    _print("Where the passes differ, a cell reads forward/backward. ok: it matched the reference.")
    if len(backends) > 1:
        _print("default: the backend at this small size; long sequences go to cudnn.")
    _print("")
    _print(table)
    for note, number in notes.items():
        _print(f"[{number}] {note}")


def show_verdict(devices: list[dict[str, Any]], has_passed: bool) -> None:
    counts = Counter(status for device in devices for status in statuses(device["cases"]))
    summary = f"{counts['ok']} results match the reference"
    summary += "".join(f", {counts[status]} {status}" for status in BAD if counts[status])
    for backend in dict.fromkeys(name for device in devices for name in device["missing"]):
        summary += f"; {backend} is required, and served no case both ways"
    word, style = ("Passed", "green") if has_passed else ("Failed", "bold red")
    _print(f"\n{word}: {summary}.", style, wrap=False)


@contextmanager
def show_progress(label: str, step_count: int) -> Iterator[Callable[[], None]]:
    """Yields the function that counts a step. A pipe gets a line for each tenth, and no bar."""
    console = Console(stderr=True, highlight=False)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    is_piped, steps = not console.is_terminal, count(1)
    with Progress(*columns, console=console, redirect_stdout=False, disable=is_piped) as progress:
        task = progress.add_task(label, total=step_count)

        def advance() -> None:
            progress.advance(task)
            if is_piped and (step := next(steps)) * 10 % step_count < 10:
                console.print(f"{label}: {step}/{step_count}")

        yield advance


def _get_sole_refusal(backend: str, cases: list[dict[str, Any]]) -> str | None:
    """The reason, if ``backend`` refuses both passes of every case for the same one."""
    results = (outcome for case in cases for outcome in case["backends"][backend].values())
    (status, detail), *others = {(outcome["status"], outcome["detail"]) for outcome in results}
    return detail if status == "refused" and not others else None


def _format_shape(case: dict[str, Any]) -> tuple[Text | str, ...]:
    heads = _pair(case["heads"], case["kv_heads"])
    return heads, _pair(case["head_dim"], case["head_dim_v"]), case["form"], _options(case)


def _pair(first: object, second: object) -> Text:
    parts = [x if isinstance(x, Text) else Text(str(x)) for x in (first, second)]
    return parts[0] if parts[0] == parts[1] else Text("/").join(parts)


def _options(case: dict[str, Any]) -> str:
    sides = ",".join(str(-1 if side is None else side) for side in case["window"] or ())
    return " ".join(filter(None, ("causal" * case["causal"], sides, *case["options"]))) or "none"
