"""What an Ampere GPU would run: its graphs, on its engine, which Hopper can run too."""

import pytest
import torch
from harness import CUDNN, check_case

from cudnn_attn import plan_cache, sdpa
from cudnn_attn._backends.cudnn import environment
from cudnn_attn._verify.case import make_inputs, with_lengths_on
from cudnn_attn._verify.judge import Expected
from cudnn_attn._verify.suite import CASES

pytestmark = pytest.mark.hopper

ENGINES = (1, 8), (7,)  # forward, in composite and in unified graphs, and backward
NAMES = [
    name
    for name, case in CASES.items()
    if case.dim == (case.dim_v or 64) == 64
    and not name.endswith(("top-left", "-only", "two-sided", "full"))
    and case.tokens * case.batch
] + ["dense-dims-128-128", "padded-cross-dims-72-72", "packed-dims-256-256"]


@pytest.fixture(autouse=True)
def pinned(prefer_cudnn, monkeypatch):
    from cudnn_attn._backends.cudnn import graph

    def on_ampere(entries, spec):
        return [entry for entry in entries if entry.engine_id in ENGINES[spec.recipe.backward]]

    gpu = environment.gpu(torch.device("cuda", 0))._replace(sm=80)
    monkeypatch.setattr(environment, "gpu", lambda device: gpu)
    monkeypatch.setattr(graph, "usable_entries", on_ampere)


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    case = CASES[name]
    inputs = make_inputs(case, "cuda", CUDNN.dtype)
    # Hopper is not offered this engine for a backward with lengths.
    if case.form == "dense" and not case.refusals:
        check_case(case, CUDNN)
    else:
        options = with_lengths_on("cuda", case.options)
        out, lse = sdpa(*inputs[:3], return_lse=True, backend="cudnn", **options)
        Expected(inputs, case.options).check({"out": out, "lse": lse})
    assert all(spec.sizes.seqlen_q <= 2 * max(case.tokens, 64) for spec in plan_cache._entries)


@pytest.mark.usefixtures("general_plans")
@pytest.mark.parametrize("name", ["dense-causal", "dense-one-query", "padded-cross-causal"])
def test_the_forward_of_changing_shapes(name):
    case = CASES[name]
    inputs = make_inputs(case, "cuda", CUDNN.dtype)
    out, lse = sdpa(*inputs[:3], return_lse=True, backend="cudnn", **case.options)
    Expected(inputs, case.options).check({"out": out, "lse": lse})
    assert {spec.recipe.kind for spec in plan_cache._entries} <= {"packed", "decode"}
