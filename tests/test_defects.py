"""The table of cuDNN's defects, and each architecture's bound, with no GPU."""

import pytest
import torch
from harness import checked_call

from cudnn_attn import _cuda, _dispatch, explain
from cudnn_attn._backends import cudnn, triton
from cudnn_attn._backends.cudnn import environment
from cudnn_attn._backends.cudnn.defects import DEFECTS
from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._verify import suite
from cudnn_attn._verify.case import dense, make_inputs, packed

FEW = {"heads": 1, "kv_heads": 1, "dim": 8}
CASES = suite.CASES | {f"{n}-sequences": packed([1] * n, **FEW) for n in (4096, 4097, 49152, 49153)}

# For each defect: a case, where it occurs, where it does not, and a case that is always spared.
SAMPLES = [
    (
        "packed-causal",
        [(80, 91900), (89, 93000), (121, 92600)],
        [(90, 91900), (100, 91900)],
        "padded-causal",
    ),
    ("trap-dims-256-128", [(90, 91900), (90, 92500)], [(90, 92501)], "trap-dims-256-128-dense"),
    (
        "dense-dims-64-256",
        [(100, 92301), (103, 92899)],
        [(103, 92300), (100, 92900), (90, 92400)],
        "dense-dims-128-128",
    ),
    (
        "dense-one-query",
        [(100, 91900), (103, 92900), (120, 92000)],
        [(80, 91900), (90, 91900)],
        "dense-few-queries-many-keys",
    ),
    ("padded-causal", [(120, 92501), (121, 91900)], [(120, 92600), (100, 92501)], "dense-causal"),
    (
        "4097-sequences",
        [(100, 92500), (103, 92999)],
        [(100, 92499), (103, 93000), (90, 92800)],
        "4096-sequences",
    ),
    ("49153-sequences", [(80, 91900), (120, 93000)], [(90, 91900)], "49152-sequences"),
]


@pytest.fixture
def pretend(monkeypatch):
    """Both fast backends take CPU tensors for those of a GPU, and cuDNN is preferred."""

    def on(sm, version):
        monkeypatch.setattr(environment, "gpu", lambda device: Gpu(sm, version))

    monkeypatch.setattr(environment, "obstacle", environment.obstacle.__wrapped__)
    monkeypatch.setattr(_cuda, "obstacle", lambda device: None)
    monkeypatch.setattr(_dispatch, "_by_speed", lambda request: ("cudnn", "triton"))
    monkeypatch.setattr(triton, "reasons", lambda request: [])
    return on


def explained(name):
    qkv = make_inputs(CASES[name], "cpu", torch.bfloat16)[:3]
    return explain(*(x.requires_grad_() for x in qkv), **CASES[name].options)


@pytest.mark.parametrize(("defect", "sample"), list(zip(DEFECTS, SAMPLES, strict=True)))
def test_a_listed_case_goes_to_another_backend_with_the_reason(defect, sample, pretend):
    name, affected, spared, other = sample
    for gpu in affected:
        pretend(*gpu)
        assert defect.reason in str(explained(name))
        assert explained(name).backward == "triton"
        assert defect.reason not in str(explained(other))
    for gpu in spared:
        pretend(*gpu)
        assert defect.reason not in str(explained(name))


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        ("dense-causal", (80, 91900)),
        ("dense-causal", (120, 91900)),
        ("trap-dims-256-128-dense", (90, 91900)),
    ],
)
def test_changing_shapes_get_no_general_plan_that_has_the_defect(name, gpu, pretend):
    request = checked_call(CASES[name], "cpu")[0].expected_backward()
    pretend(*gpu)
    assert (cudnn.reasons(request), cudnn.offer(request).roomy) == ([], None)
    pretend(90, 92501)
    assert cudnn.offer(request).roomy


@pytest.mark.parametrize(
    ("gpu", "served", "limit"), [((100, 92800), 4096, 4096), ((80, 91900), 49152, 65535)]
)
@pytest.mark.parametrize("form", ["packed", "dense"])
def test_no_general_plan_declares_more_sequences_than_launch(form, gpu, served, limit, pretend):
    def roomy(count):
        case = (
            packed([2] * count, **FEW) if form == "packed" else dense(batch=count, tokens=2, **FEW)
        )
        return cudnn.offer(checked_call(case, "cpu")[0]).roomy

    pretend(*gpu)
    assert served <= roomy(served).sequences <= limit
    assert roomy(served + 1) is None


@pytest.mark.parametrize(
    ("sm", "bound"), [(80, 256), (86, 256), (89, 256), (90, 2**20), (100, 256), (120, 256)]
)
def test_only_hopper_gets_a_generous_bound(sm, bound, pretend):
    pretend(sm, 92801)
    assert cudnn.offer(checked_call(CASES["packed-causal"], "cpu")[0]).best.sizes[1:3] == (
        bound,
        bound,
    )


def test_an_old_cudnn_is_not_used(pretend):
    pretend(90, 91801)
    found = explained("dense-causal")
    assert (found.forward, found.backward) == ("triton", "triton")
    assert "needs cuDNN 9.19.0 or later, and 9.18.1 is loaded" in found.reasons["cudnn"][0]
