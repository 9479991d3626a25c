"""Which plans a run of calls asks for. The offers are cuDNN's on Hopper; nothing is built."""

import random
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from harness import request_of
from streams import STREAMS, dense_batches

from cudnn_attn import PlanMissError, _dispatch, _selection, plan_cache
from cudnn_attn._backends import cudnn, triton
from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._backends.cudnn.specs import make_offer

pytestmark = pytest.mark.unpoisoned


@pytest.fixture(autouse=True)
def _planner(fresh_state, monkeypatch):
    on_disk = set()

    def build(spec):
        plan = SimpleNamespace(from_disk=spec in on_disk, makers=(), bind=lambda request: None)
        on_disk.add(spec)
        return plan

    planner = SimpleNamespace(
        NAME="cudnn",
        reasons=lambda request: [],
        offer=lambda request: make_offer(request, Gpu(90, 91900), free_bound=True),
        covers=cudnn.covers,
        stored=lambda recipe: [spec.sizes for spec in on_disk if spec.recipe == recipe],
        build=build,
    )
    monkeypatch.setitem(_dispatch.BACKENDS, "cudnn", planner)


def call(q, k=None, options=None, *, train=False, times=1):
    """The spec of the last pass."""
    q, k = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (q, k or q))
    request = request_of(q, k, k, **options or {})[0]
    for each in [request, request.expected_backward()][: 1 + train] * times:
        spec = _selection.route_for(each, "cudnn").entry.spec
    return spec


def pack(count, length, **options):
    return (
        (count * length, 4, 64),
        None,
        {"cu_seqlens": range(0, count * length + 1, length), **options},
    )


def change_shapes(seed=0, layers=1):
    for step in islice(dense_batches(seed, "bhsd"), 50):
        call(*step, train=True, times=layers)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", STREAMS)
def test_changing_shapes_take_few_builds(name, seed):
    stream, steps, train, most = STREAMS[name]
    for step in islice(stream(seed), steps):
        call(*step, train=train)
    assert 2 <= plan_cache.stats().builds <= most


def test_many_layers_take_no_more_builds_than_one():
    change_shapes(layers=1)
    one = plan_cache.stats().misses
    plan_cache.clear()
    change_shapes(layers=80)
    assert plan_cache.stats().misses == one


def test_a_few_fixed_shapes_get_exact_plans():
    assert [call((2, 4, n, 64)).recipe.kind for n in (100, 200, 300) * 2] == ["dense"] * 6


def test_a_sweep_of_shapes_that_are_each_used_a_lot_gets_exact_plans():
    for n in range(8192, 8200):
        assert call((4, 32, n, 128)).recipe.kind == "dense"
        call((4, 32, n, 128), times=_selection.FEWEST_USES)


def test_a_shape_that_keeps_coming_earns_an_exact_plan():
    change_shapes()
    step = next(dense_batches(1, "bhsd"))
    assert call(*step).recipe.kind == "packed"
    assert call(*step, times=20).recipe.kind == "dense"


def test_a_fixed_shape_gets_its_exact_plan_though_general_ones_would_cover_it():
    call(*pack(16, 100))
    assert call((16, 100, 4, 64), None, {"layout": "bshd"}).recipe.kind == "dense"
    change_shapes()
    plan_cache.clear()
    assert call(*next(dense_batches(1, "bhsd"))).recipe.kind == "dense"


def test_a_small_batch_does_not_take_the_workspace_of_a_huge_one():
    call(*pack(16, 20_000), train=True)
    assert call(*pack(16, 100), train=True).sizes.tokens_q <= 4096


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_ignores_history():
    step = next(dense_batches(1, "bhsd"))
    first = call(*step)
    torch.use_deterministic_algorithms(False)
    change_shapes()
    assert call(*step, times=_selection.MOST_USES + 1) != first
    torch.use_deterministic_algorithms(True)
    assert call(*step, times=_selection.MOST_USES + 1) == first


@pytest.mark.parametrize(
    ("name", "in_another_order"), [("packs-of-any-total", 0), ("head-major", 6), ("decode", 1)]
)
def test_a_second_process_builds_nothing_but_the_trials_of_new_dense_shapes(name, in_another_order):
    stream, steps, train, _ = STREAMS[name]
    steps = list(islice(stream(0), steps))[1:]

    def builds(steps):
        plan_cache.clear()
        for step in steps:
            call(*step, train=train)
        return plan_cache.stats().builds

    assert builds(steps) > 0
    assert builds(steps[:300]) == 0
    assert builds(random.Random(0).sample(steps, 300)) == in_another_order


def test_frozen_serves_smaller_packs_and_names_what_is_too_large():
    largest = call(*pack(200, 300, window=(1000, 0)), train=True)
    with plan_cache.frozen():
        # This window hides nothing here, so on its own it would get a graph without one.
        assert call(*pack(2, 100, window=(1000, 0)), train=True) == largest
        with pytest.raises(PlanMissError, match=r"sequences: 208 -> 320"):
            call(*pack(300, 10, window=(1000, 0)))
        with pytest.raises(PlanMissError, match=r"backward.*tokens_q: 65536 -> 81920"):
            call(*pack(200, 400, window=(1000, 0)), train=True)
        with pytest.raises(PlanMissError, match=r"window: \(1000, 0\) -> \(50, 0\)"):
            call(*pack(200, 300, window=(50, 0)))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_frozen_serves_smaller_dense_batches(layout):
    def shape(batch, n):
        return (
            (batch, 4, n, 64) if layout == "bhsd" else (batch, n, 4, 64),
            None,
            {"layout": layout},
        )

    call(*shape(300, 2048), train=True)
    with plan_cache.frozen():
        builds = plan_cache.stats().builds
        assert call(*shape(300, 2048), train=True).recipe.kind == "dense"
        assert call(*shape(3, 700), train=True).recipe.kind == "packed"
        with pytest.raises(PlanMissError, match="sequences: 300 -> 301"):
            call(*shape(301, 2048))
    with plan_cache.frozen():
        assert plan_cache.stats().builds == builds == 4


def test_where_cudnn_has_no_general_plan_triton_serves_changing_shapes(monkeypatch):
    planner = _dispatch.BACKENDS["cudnn"]
    offer = planner.offer
    monkeypatch.setattr(planner, "offer", lambda request: offer(request)._replace(roomy=None))
    monkeypatch.setattr(_dispatch, "_by_speed", lambda request: ["cudnn"])
    monkeypatch.setattr(triton, "reasons", lambda request: [])
    monkeypatch.setattr(triton, "build", planner.build)
    for n in range(1000, 1050):
        x = torch.empty(2, 4, n, 64, dtype=torch.bfloat16, device="meta")
        _selection.route_for(request_of(x, x, x)[0], None)
    assert [entry.need.backend for entry in plan_cache._all()] == ["cudnn"] * 3 + ["triton"]


def test_the_report_names_the_length_or_the_strides_that_changed():
    call((2, 4, 100, 64))
    call((2, 4, 101, 64), (2, 4, 100, 64))
    assert " seqlen_q: 100 -> 101 " in plan_cache.report().splitlines()[-1]
    call((2, 100, 4, 64), None, {"layout": "bshd"})
    assert " token stride of q: 64 -> 256 " in plan_cache.report().splitlines()[-1]
