import logging
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cudnn_attn import CacheStats, PlanMissError, RebuildWarning, _cache, plan, plan_cache, sdpa
from cudnn_attn._backends import torch as torch_backend
from cudnn_attn._workspace import allocator

pytestmark = pytest.mark.usefixtures("fresh_state")


def attend(dim=8, tokens=4, **options):
    x = torch.ones(1, 2, tokens, dim)
    return sdpa(x, x, x, **options)


def before_each_build(monkeypatch, action):
    def build(spec):
        action()
        return torch_backend.Plan()

    monkeypatch.setattr(torch_backend, "build", build)


def test_the_least_recently_used_plan_goes_first():
    plan_cache.resize(2)
    for dim in (1, 2, 1, 3, 1, 2):
        attend(dim)
    stats = plan_cache.stats()
    assert (stats.hits, stats.misses, stats.builds, stats.evictions) == (2, 4, 4, 2)
    assert (stats.size, stats.capacity) == (2, 2)
    assert stats.build_seconds > 0
    assert "evicted earlier" in plan_cache.report().splitlines()[-1]

    plan_cache.resize(1)
    attend(2)
    stats = plan_cache.stats()
    assert (stats.builds, stats.evictions, stats.size) == (4, 3, 1)


def test_a_failed_build_leaves_the_cache_usable(monkeypatch):
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):  # noqa: PT012
        before_each_build(broken, lambda: 1 / 0)
        attend()
    attend()
    assert (plan_cache.stats().misses, plan_cache.stats().builds) == (2, 1)


def test_threads_that_want_one_plan_build_it_once(monkeypatch):
    before_each_build(monkeypatch, lambda: time.sleep(0.05))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda tokens: attend(tokens=tokens), range(2, 10)))
    assert (plan_cache.stats().builds, plan_cache.stats().hits) == (1, 7)


def test_a_hit_does_not_wait_for_a_build(monkeypatch):
    attend(1)
    building, hit, waited = threading.Event(), threading.Event(), []
    before_each_build(monkeypatch, lambda: (building.set(), waited.append(hit.wait(10))))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(attend, 2)
        building.wait(10)
        attend(1, tokens=9)
        hit.set()
    assert waited == [True]


def test_sdpa_counts_its_plans_and_clear_forgets_them():
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    for _ in range(3):
        sdpa(x, x, x).sum().backward()
    stats = plan_cache.stats()
    assert (stats.builds, stats.hits, stats.size) == (2, 4, 2)
    plan_cache.clear()
    assert plan_cache.stats() == CacheStats(capacity=stats.capacity)
    sdpa(x, x, x)
    assert plan_cache.stats().builds == 1


def test_the_largest_workspace_is_reported():
    sizes = [allocator.allocate(n, torch.device("cpu")).nbytes for n in (100, 300, 200)]
    assert sizes == [100, 300, 200]
    assert plan_cache.stats().peak_workspace_bytes == 300


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_resize_refuses_a_bad_size(n, error):
    with pytest.raises(error, match="n must be"):
        plan_cache.resize(n)


def test_the_report_has_a_row_a_plan_with_the_field_that_made_it_a_miss():
    for options in ({}, {}, {"causal": True}, {"causal": True, "scale": 0.5}, {"dim": 16}):
        attend(**options)
    rows = [[cell for cell in row.split("  ") if cell] for row in plan_cache.report().splitlines()]
    assert [(row[0], int(row[2]), row[4].strip()) for row in rows[2:]] == [
        ("torch", 2, "first forward plan of this backend"),
        ("torch", 1, "causal: False -> True"),
        ("torch", 1, "scale: default -> 0.5"),
        ("torch", 1, "head_dim: 8 -> 16, head_dim_v: 8 -> 16"),
    ]


def test_frozen_holds_for_every_thread_nests_and_ends():
    attend(tokens=100, window=(10, 0))
    with plan_cache.frozen():
        with plan_cache.frozen():
            attend(tokens=5, window=(10, 0))
        with ThreadPoolExecutor(1) as pool, pytest.raises(PlanMissError, match="head_dim: 8 -> 4"):
            pool.submit(attend, 4, 100, window=(10, 0)).result()
    with pytest.raises(PlanMissError, match="frozen"), plan_cache.frozen():
        attend(4)
    attend(4)
    assert plan_cache.stats().builds == 2


def test_builds_that_keep_coming_warn_once_and_name_the_field(monkeypatch):
    monkeypatch.setattr(_cache, "NAGGING_SECONDS", 0)
    with pytest.warns(RebuildWarning, match="because of scale") as caught:  # noqa: PT031
        for step in range(100):
            attend(scale=1 + step)
    assert len(caught) == 1


def test_builds_that_plan_was_asked_for_do_not_warn(monkeypatch, recwarn):
    monkeypatch.setattr(_cache, "NAGGING_SECONDS", 0)
    x = torch.ones(1, 2, 4, 8)
    for step in range(40):
        plan(x, x, x, scale=1 + step)
    assert not recwarn


def test_builds_that_cost_no_time_do_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(100):
            attend(scale=1 + step)
    assert not caught


def test_builds_are_logged(caplog):
    with caplog.at_level(logging.INFO, "cudnn_attn"):
        for causal in (False, True, True):
            attend(causal=causal)
    assert len(caplog.messages) == 2
    assert "built a torch forward plan" in caplog.messages[1]
    assert "causal: False -> True" in caplog.messages[1]


def test_the_profiler_sees_builds_and_launches_and_costs_nothing_when_off(monkeypatch):
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            sdpa(x, x, x).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    for which in ("forward", "backward"):
        assert counts[f"cudnn_attn: build torch {which}"] == 1
        assert counts[f"cudnn_attn: torch {which}"] == 2
    monkeypatch.delattr(torch.profiler, "record_function")
    sdpa(x, x, x, causal=True).sum().backward()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_that_is_forked_during_a_build_can_build():
    program = """
import os, signal, threading, torch
from cudnn_attn import sdpa
from cudnn_attn._backends import torch as backend
torch.set_num_threads(1)
started, finish, build = threading.Event(), threading.Event(), backend.build
backend.build = lambda spec: (started.set(), finish.wait(), build(spec))[-1]
x = torch.ones(1, 1, 4, 8)
threading.Thread(target=sdpa, args=(x, x, x)).start()
started.wait()
if os.fork() == 0:
    signal.alarm(30)
    backend.build = build
    os._exit(0 if sdpa(x, x, x).equal(x) else 1)
finish.set()
print(os.wait()[1])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"


def test_the_length_and_the_repr_follow_the_plans(fresh_state):
    assert len(plan_cache) == 0
    x = torch.ones(1, 1, 4, 8)
    for _ in range(3):
        sdpa(x, x, x)
    assert len(plan_cache) == 1
    with plan_cache.frozen():
        assert repr(plan_cache) == "<plan_cache: 1 of 256 plans, 2 hits, 1 misses, frozen>"
