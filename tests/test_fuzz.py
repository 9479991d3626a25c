"""Generated calls on every backend, between guard bands. ``--fuzz 5000`` makes a long run."""

import copy
from functools import partial

import pytest
import torch
from fuzzing import CALLS_A_FAMILY, Family
from guards import Guards
from harness import KERNELS, request_of, run

from cudnn_attn import UnsupportedError, _dispatch, explain, plan, sdpa
from cudnn_attn._verify.case import make_inputs, make_options
from cudnn_attn._verify.judge import (
    SEED,
    Expected,
    WrongResultError,
    differentiate,
    for_the_reference,
    widened,
)
from cudnn_attn._verify.reference import reference

DEVICE = KERNELS.device
INTERPRETED_ROWS = 250  # the interpreter is slow

pytestmark = [
    pytest.mark.unpoisoned,
    pytest.mark.filterwarnings("ignore::cudnn_attn.FallbackWarning"),
]


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        first, calls = map(metafunc.config.getoption, ("--fuzz-seed", "--fuzz"))
        seeds = range(first, first + -(-calls // CALLS_A_FAMILY))
        metafunc.parametrize("family", list(map(Family, seeds)), ids=list(map(str, seeds)))


def judge(expected, inputs, options, through_lse, results):
    """The suite's rule. Where the scores' gradients mostly cancel, plain attention is no guide."""
    cancelling = [name for name in ("dq", "dk", "dmask") if name in results]
    if cancelling and not any(expected.exact[name].any() for name in cancelling):
        # No query has two keys to choose from, so they are 0 but for the rounding of long sums.
        rounding = 1000 * torch.finfo(results["lse"].dtype).eps
        for name in () if options.get("dropout_p") else cancelling:
            assert (results.pop(name).abs() <= rounding).all(), name
    try:
        expected.check(results)
    except WrongResultError as error:
        if not str(error).startswith(tuple(cancelling)):
            raise
        exact = gradients_given_out(inputs, options, through_lse, results["out"])
        moved = copy.copy(expected)
        moved.exact = expected.exact | {name: exact[name] for name in cancelling}
        moved.check(results)


def gradients_given_out(inputs, options, through_lse, rounded_out):
    """The exact gradients of the scores, for the ``out`` that a backward is handed."""

    def attention(*qkv, **options):
        out, lse = reference(*qkv, **options)
        return out + lse[..., None] * (out.detach() - rounded_out), lse

    options = widened(for_the_reference(inputs, options))
    wide = [x.double() for x in inputs]
    return differentiate(attention, *wide, through_lse=through_lse, **options)


@torch.no_grad()
def infer(inputs, through_lse, **options):
    sdpa(*inputs[:3], **options)
    torch.manual_seed(SEED)
    return {"out": sdpa(*inputs[:3], **options)}  # the second call takes the shortcut


@torch.no_grad()
def run_planned(inputs, through_lse, **options):
    planned = plan(*inputs[:3], return_lse=True, **options)
    workspace = torch.empty(planned.workspace_bytes, dtype=torch.uint8, device=DEVICE)
    torch.manual_seed(SEED)
    return dict(zip(("out", "lse"), planned.run(*inputs[:3], workspace=workspace), strict=True))


def backends_for(case, draw):
    if DEVICE == "cuda":
        return "cudnn", "triton", draw.choice(["torch", None])
    rows = case.batch * case.heads * max(case.tokens, case.tokens_kv or 0)
    return ("torch", "triton") if rows <= INTERPRETED_ROWS else ("torch",)


def test_family(family, request, monkeypatch):
    request.getfixturevalue("general_plans" if family.general_plans else "fresh_state")
    if family.deterministic:
        request.getfixturevalue("deterministic")
    draw, guards = family.draw, Guards(monkeypatch)
    # An unforced call gets one fast backend for its forward and the other for its backward.
    first = draw.random() < 0.5
    monkeypatch.setattr(_dispatch, "triton_is_faster", lambda r: first == (r.backward is None))

    for index in range(CALLS_A_FAMILY):
        case = family.case(420 if DEVICE == "cuda" else 140)
        guards.forget_inputs()
        inputs = [guards.around(x) for x in make_inputs(case, DEVICE, family.dtype, index)]
        clean, through_lse = make_options(case, DEVICE, family.dtype, index), case.through_lse
        options = family.as_people_give_it(case, clean, DEVICE, guards.around)
        expected = Expected(inputs, clean, through_lse=through_lse)
        attend = draw.choice([*[run] * (2 if family.cache else 7), infer, infer, run_planned])
        for backend in backends_for(case, draw):
            print(index, backend, attend.__name__, family.dtype, case)
            call = partial(attend, inputs, through_lse=through_lse, backend=backend, **options)
            with torch.set_grad_enabled(attend is run):
                leaves = inputs[0].detach().requires_grad_(), *inputs[1:3]
                refused = backend and explain(*leaves, **options).reasons[backend]
            if backend == "cudnn" and through_lse and attend is run and not refused:
                refused = not request_of(*inputs[:3], **options)[0].is_empty
            if refused:
                with pytest.raises(UnsupportedError):
                    call()
            else:
                judge(expected, inputs, clean, through_lse, call())
            guards.check()


@pytest.mark.parametrize("offset", [-1, 10])
def test_the_guards_see_a_stray_write(offset, monkeypatch):
    guards = Guards(monkeypatch)
    torch.empty(10, device=DEVICE).zero_()
    guards.check()
    x = torch.empty(10, device=DEVICE)
    x.as_strided((1,), (1,), x.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="stray write"):
        guards.check()
