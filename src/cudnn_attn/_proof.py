"""Where the project has not run, the first plan of each kind has to match the reference.

A kind is a small case made in the image of the call, and the variant of the machine code. A plan
that is tied to one shape cannot run that case, so its like is built for it.
"""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _cuda, _driver, _store, _terms
from ._arguments import make_request, parse_batch
from ._backends import Backend, Plan, Sizes, Spec
from ._bounded_dict import BoundedDict
from ._errors import UnsupportedError, WrongPlanWarning
from ._misses import Need, summary
from ._options import Options, band
from ._preparation import shaped_as_out
from ._request import Request, new_results
from ._threads import run_on_threads
from ._verify.case import (
    Case,
    MaskKind,
    cached,
    dense,
    make_inputs,
    make_options,
    packed,
    padded,
    with_lengths_on,
)
from ._verify.judge import Expected, WrongResultError, dropout_seed

# By compute capability, the sets of versions that have passed the whole suite together.
VERIFIED = {
    90: (
        {"cuDNN 9.19.0", "frontend 1.28.0", "Triton 3.6.0"},
        {"cuDNN 9.19.0", "frontend 1.35.1", "Triton 3.6.0"},
        {"cuDNN 9.28.1", "frontend 1.36.0", "Triton 3.9.0"},
    )
}

FAILED = "failed its proof"

_PASSED = "passed"
_LENGTHS, _LONGER = [135, 0, 1, 70], [200, 30, 131, 0]
_MOST_HEADS, _FEW_QUERIES = 256, 64

_verdicts: BoundedDict[str, str] = BoundedDict()
_reported: BoundedDict[str, None] = BoundedDict()


class _LaunchError(Exception):
    """A plan raised in its self-test, so nothing was measured."""


def is_verified(device: torch.device, makers: Sequence[str]) -> bool:
    if device.type != "cuda":
        return True
    return any(stack.issuperset(makers) for stack in VERIFIED.get(_cuda.sm(device), ()))


def require(backend: Backend, spec: Spec, plan: Plan, need: Need) -> None:
    """Raises ``UnsupportedError`` for a plan whose kind is wrong."""
    request, least = need.request, need.offer.least
    if not plan.makers or is_verified(request.device, plan.makers):
        return
    case, gpu = _case_like(request), _driver.identity(request.device)
    key = _store.key(gpu, plan.makers, plan.variant, need.which, request.dtype, case)
    subject = f"{need.backend} {need.which}, {summary(request, Sizes())}"
    verdict = _verdicts.get(key) or (_store.read(key) or b"").decode()
    if not verdict:
        general = least is not None and spec.recipe == least.recipe
        # A new thread has none of the caller's modes, such as autocast, and no graph's memory.
        job = partial(_prove, backend, spec, plan, general, case, request)
        try:
            (verdict,) = run_on_threads([job])
        except _LaunchError as error:
            verdict = str(error)  # it may be transient, so the next process tries again
        else:
            _store.write(key, verdict.encode(), gpu=gpu, contents=f"proof of {subject}: {verdict}")
    _verdicts[key] = verdict
    if verdict == _PASSED:
        return
    if key not in _reported:
        _reported[key] = None
        warnings.warn(
            f"a plan {FAILED} and will not be used: {verdict}. Please report this with the output "
            f"of `cudnn-attn check --json`. The plan: {subject}; {gpu}; {', '.join(plan.makers)}",
            WrongPlanWarning,
            stacklevel=2,
        )
    raise UnsupportedError(f"{FAILED}: {verdict}")


def _case_like(request: Request) -> Case:
    """All that shapes the machine code, at lengths that cross a tile and leave rows dead."""
    q, k, (left, right, bottom_right) = request.q, request.k, request.band
    kv_heads = min(k.heads, _MOST_HEADS // 2)
    given: dict[str, Any] = {
        "heads": kv_heads * min(q.heads // k.heads, _MOST_HEADS // kv_heads),
        "kv_heads": kv_heads,
        "dim": q.dim,
        "dim_v": request.v.dim,
        "window": (None if left is None else 37, right and 9),
        "align": "bottom_right" if bottom_right else "top_left",
        **_options_like(request),
    }
    lengths, lengths_kv = _LENGTHS, None if request.same_lengths else _LONGER
    if request.left_padded:
        given["kv_start"] = [19, 5, 0, 0]
    if request.needs_cache_kernels or request.left_padded:
        few = q.tokens <= _FEW_QUERIES and request.form != "packed"
        given |= {"pack": request.form == "packed", "page": request.pages and request.pages.size}
        return cached(
            [min(q.tokens, 2), 0, 1, 1] if few else _LENGTHS, [700, *_LONGER[1:]], **given
        )
    if request.form == "packed":
        return packed(lengths, lengths_kv, tail=3, **given)
    if lengths_kv and q.tokens > k.tokens:
        lengths, lengths_kv = lengths_kv, lengths
    elif lengths_kv and q.tokens <= _FEW_QUERIES:  # decoding has kernels of its own
        lengths, lengths_kv = [min(q.tokens, 2), 0, 1, 1], [700, *lengths_kv[1:]]
    batch = min(q.batch, len(lengths))
    given["layout"] = "bshd" if q.token_major and k.token_major else "bhsd"
    given |= {"tokens": lengths[0], "tokens_kv": lengths_kv and lengths_kv[0]}
    if request.form == "dense":
        return dense(batch=min(batch, 2), **given)
    return padded(lengths[:batch], lengths_kv and lengths_kv[:batch], **given)


def _options_like(request: Request) -> dict[str, Any]:
    scores, learned = request.scores, request.backward.learned if request.backward else ()
    axes = (
        "".join(a for a, step in zip("bhqk", scores.mask.strides, strict=True) if step)
        if scores.mask
        else ""
    )
    given = {
        "softcap": 2.0 if scores.softcap else None,
        "dropout_p": 0.3 if scores.dropout_p else None,
        "mask": scores.mask and MaskKind(axes, scores.mask.dtype, "mask" in learned),
        "slopes": "per sequence" if scores.alibi else None,
        "sinks": ("learned" if "sinks" in learned else "fixed") if scores.sinks else None,
    }
    return {name: value for name, value in given.items() if value}


def _prove(
    backend: Backend, spec: Spec, plan: Plan, general: bool, case: Case, like: Request
) -> str:
    with _apart_from_the_caller(like.device):
        trial = _Trial(case, like)
        if backend.covers(spec, trial.request):
            verdict = trial.verdict_on(plan)
        else:
            best, least, *_ = backend.offer(trial.request)
            verdict = trial.verdict_on(backend.build(least if least and general else best))
        if verdict != _PASSED or like.scores.mask:
            return verdict
        # The same machine code may go on to serve other forms and masks.
        given = {name: getattr(case, name) for name in ("heads", "kv_heads", "dim", "dim_v")}
        given |= _options_like(like) | {"window": (37, 9)}
        in_cache: dict[str, Any] = given | {"page": like.pages and like.pages.size, "pack": True}
        for other in (
            packed(_LENGTHS, _LONGER, tail=3, **given),
            *(cached(lengths, _LONGER, **in_cache) for lengths in (_LENGTHS, [1] * 4)),
        ):
            trial = _Trial(other, like)
            serves = not backend.reasons(trial.request) and backend.covers(spec, trial.request)
            if serves and (verdict := trial.verdict_on(plan)) != _PASSED:
                break
        return verdict


@contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    forbids_waiting = on_gpu and torch.cuda.get_sync_debug_mode()
    if forbids_waiting:
        torch.cuda.set_sync_debug_mode("default")
    try:
        if on_gpu:
            torch.cuda.set_device(device)
            torch.cuda.synchronize()  # so that a fault in the caller's work is not laid on the plan
        # The caller may be autograd's own thread, which is waiting for this one.
        # Anomaly detection is process-wide, and the inputs' padding is NaN on purpose.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
        ):
            yield
    finally:
        if forbids_waiting:
            torch.cuda.set_sync_debug_mode(forbids_waiting)


class _Trial:
    """One pass of a case, launched without the plan cache."""

    def __init__(self, case: Case, like: Request) -> None:
        self._case, self._inputs = case, make_inputs(case, like.device, like.dtype)
        self._given = make_options(case, like.device, like.dtype)
        given = with_lengths_on(like.device, self._given)
        self._batch = parse_batch(*map(given.get, inspect.signature(parse_batch).parameters))
        mask = band(False, given["window"], given.get("align", "bottom_right"))
        weights = given.get("softcap", 0), given.get("dropout_p", 0)
        self._options = Options(given.get("layout"), mask, None, *weights)
        self._terms = terms = _terms.parse_terms(*map(given.get, _terms.ARGUMENTS.values()))
        q, k, v, _ = self._inputs
        forward, self._sequences = make_request(q, k, v, self._batch, self._options, terms)
        self.request = self._forward = forward._replace(tf32=like.tf32)
        if like.backward:
            self.request = self._forward.expected_backward(like.backward.learned)

    def verdict_on(self, plan: Plan) -> str:
        expected, request = Expected(self._inputs, self._given), self.request
        tensors = dict(zip(("q", "k", "v"), self._inputs, strict=False))
        terms = {name: x.detach() for name, x in self._terms.items()}
        tensors |= _terms.ready(terms, tensors["q"], 0)
        if request.scores.dropout_p:
            tensors["seed"] = dropout_seed(request.device)
        (tensors["out"],) = _unwritten(self._forward)
        tensors["lse"] = request.new_lse().fill_(torch.nan)
        lse = shaped_as_out(tensors["lse"], tensors["out"], self._batch, self._options)
        written = {"out": tensors["out"], "lse": lse}
        if request.backward:
            for name, x in written.items():
                x.copy_(expected.exact[name])
            tensors["dout"] = torch.empty_like(tensors["out"]).copy_(self._inputs[3])
            written = dict(zip(("dq", "dk", "dv"), _unwritten(request), strict=True))
            written |= _terms.new_term_gradients(request, request.backward.learned)
            tensors |= written
        try:
            plan.bind(request)(self._sequences, tensors, None)
            if "dsinks" in written:
                written["dsinks"] = _terms.summed_by_head(written["dsinks"]).to(request.dtype)
            expected.check(written)
        except torch.OutOfMemoryError:
            raise
        except WrongResultError as error:
            return str(error)
        except RuntimeError as error:
            raise _LaunchError(str(error).partition("\n")[0] or repr(error)) from None
        return _PASSED


def _unwritten(request: Request) -> list[Tensor]:
    return [x.fill_(torch.nan) for x in new_results(request)]
