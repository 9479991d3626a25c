"""``cudnn-attn check``."""

import json
import platform
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer
from typer import Option

from .. import _options
from . import diagnosis, display, environment, flags, rows, survey
from .rows import Configuration
from .workers import MOST_WORKERS, Worker, started_workers

_LARGEST = 1024  # heads or head dim


def _size(help: str) -> Any:
    return Option(min=1, max=_LARGEST, metavar="N", help=help)


def check(
    device: Annotated[str | None, Option(metavar="N", help="One GPU's index, or cpu.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    require: Annotated[
        list[str] | None, Option(metavar="BACKEND", help="Fail unless it serves. May be repeated.")
    ] = None,
    timeout: Annotated[float, Option(min=1, max=86400, help="Seconds until a case has hung.")] = 90,
    dtype: Annotated[str | None, Option(help="bf16, fp16, fp32 or fp64.")] = None,
    heads: Annotated[int | None, _size("Query heads; 8 by default.")] = None,
    kv_heads: Annotated[int | None, _size("KV heads; as many as --heads by default.")] = None,
    head_dim: Annotated[int | None, _size("64 by default.")] = None,
    head_dim_v: Annotated[int | None, _size("The same as --head-dim by default.")] = None,
    packed: Annotated[bool, Option("--packed", help="A packed batch, not a dense one.")] = False,
    padded: Annotated[bool, Option("--padded", help="A padded batch.")] = False,
    causal: Annotated[bool, Option("--causal", help="A causal mask.")] = False,
    window: Annotated[str | None, Option(metavar="LEFT,RIGHT", help="A window.")] = None,
    softcap: Annotated[float | None, Option(metavar="X", help="A cap on the scores.")] = None,
    alibi: Annotated[bool, Option("--alibi", help="ALiBi slopes.")] = False,
    sinks: Annotated[bool, Option("--sinks", help="Learned sinks.")] = False,
    mask: Annotated[str | None, Option(help="An attn_mask: bool, float or learned.")] = None,
    dropout: Annotated[float | None, Option(metavar="P", help="Dropout.")] = None,
    page_size: Annotated[int | None, _size("A paged cache with pages of this size.")] = None,
    deterministic: Annotated[bool, Option("--deterministic", help="Runs must repeat.")] = False,
) -> None:
    """Run attention on every GPU, or else the CPU, and compare it with a reference.

    The flags from --heads on ask for one configuration in place of the usual cases. The exit
    status is 1 for a wrong result, a crash or a missing required backend.
    """
    only = _read("--device", flags.device, device)
    required = _read("--require", flags.backends, require) or []
    dtype, asked = _read("--dtype", flags.dtype, dtype), None
    sides = _read("--window", flags.window, window)
    scores: dict[str, Any] = {
        "softcap": _read("--softcap", _options.checked_softcap, softcap),
        "dropout_p": _read("--dropout", _options.checked_dropout_p, dropout),
        "mask": _read("--mask", flags.mask, mask),
        "slopes": "per head" if alibi else None,
        "sinks": "learned" if sinks else None,
        "deterministic": deterministic,
        "page": page_size,
    }
    shaped = heads, kv_heads, head_dim, head_dim_v, packed, padded, causal, sides
    if any((*shaped, *scores.values())):
        heads, head_dim = heads or 8, head_dim or 64
        if heads % (kv_heads or heads):
            raise typer.BadParameter(
                f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})"
            )
        if packed and padded:
            raise typer.BadParameter("a batch is either --packed or --padded, got both")
        if mask and (packed or page_size):
            raise typer.BadParameter("--mask needs a dense or --padded batch, with no pages")
        form = "packed" if packed else "padded" if padded else "dense"
        shape = heads, kv_heads or heads, head_dim, head_dim_v or head_dim
        asked = Configuration(form, *shape, causal, sides, **scores)

    # One configuration may be large, so only one process makes its reference.
    with started_workers(1 if asked else MOST_WORKERS, timeout) as workers:
        found = environment.inspect(workers[0])
        problems = diagnosis.problems(found)
        if not as_json:
            display.show_environment(found, problems)
        gpus = {torch.device("cuda", index): gpu.name for index, gpu in enumerate(found.gpus)}
        reports: list[dict[str, Any]] = []
        for each in [only] if only else gpus or [torch.device("cpu")]:
            cases = _survey(each, dtype, asked, workers)
            missing = [backend for backend in required if not survey.serves(backend, cases)]
            name = gpus.get(each, platform.machine())
            reports.append({"device": str(each), "name": name, "cases": cases, "missing": missing})
            if not as_json:
                display.show_device(reports[-1], with_shapes=asked is not None)
    has_passed = not any(
        report["missing"] or set(survey.statuses(report["cases"])) & set(survey.BAD)
        for report in reports
    )
    if as_json:
        facts = asdict(found) | {"problems": [problem._asdict() for problem in problems]}
        typer.echo(json.dumps({"environment": facts, "devices": reports}, indent=2))
    else:
        display.show_verdict(reports, has_passed)
    if not has_passed:
        raise typer.Exit(1)


def _read[T](flag: str, parse: Callable[[Any], T], given: object) -> T | None:
    try:
        return None if given is None else parse(given)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _survey(
    device: torch.device, dtype: str | None, asked: Configuration | None, workers: list[Worker]
) -> list[dict[str, Any]]:
    usual = dtype or rows.usual_dtype(device)
    wanted = (
        rows.configured_rows(asked, usual, device)
        if asked
        else rows.suite_rows(usual, alone=bool(dtype))
    )
    with display.show_progress(f"Checking {device}", len(wanted) * survey.STEPS_A_ROW) as advance:
        return survey.survey(device, wanted, workers, advance)
