import os

import pytest
import torch
from guards import wrap_allocations

from cudnn_attn import _dispatch, _lengths, _selection, _store, check_errors, plan_cache
from cudnn_attn._backends import cudnn, triton
from cudnn_attn._backends.cudnn import placement

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["CUDNN_ATTN_CACHE_DIR"] = ""  # tests of the disk cache turn it on


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=300, help="how many calls the fuzzer generates")
    parser.addoption("--fuzz-seed", type=int, default=0, help="the fuzzer's first family")


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _poison_fresh_memory(monkeypatch, request):
    """All bits set is NaN in every float type, so an element that nothing writes fails a test."""
    if request.node.get_closest_marker("unpoisoned"):
        return

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is torch.Tensor and not x.is_meta and x.numel():
                x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).fill_(255)
            return x

        return wrapper

    wrap_allocations(monkeypatch, poisoned)


@pytest.fixture(autouse=True)
def _no_fault_is_left_behind():
    yield
    check_errors()


@pytest.fixture(autouse=True)
def _other_workers_get_the_memory_back():
    yield
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def unseen_lengths(monkeypatch):
    """The host does not look at lengths, as if they were on a GPU."""
    initialise = _lengths.Lengths.__init__

    def forget(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        self.host = None

    monkeypatch.setattr(_lengths.Lengths, "__init__", forget)
    monkeypatch.setattr(_lengths, "_check", lambda *given: None)


@pytest.fixture
def fresh_state():
    """No plans, remembered routes, refusals or past warnings, before the test and after it."""

    def reset():
        plan_cache.clear()
        placement.place.cache_clear()
        for memory in (_dispatch._warned, cudnn._declined, triton._declined):
            memory.clear()

    capacity = plan_cache.stats().capacity
    reset()
    yield
    plan_cache.resize(capacity)
    reset()


@pytest.fixture
def prefer_cudnn(fresh_state, monkeypatch):
    """Calls go to cuDNN if it can serve them, however small they are."""
    monkeypatch.setattr(_dispatch, "triton_is_faster", lambda request: False)


@pytest.fixture(params=["cudnn", "triton"])
def each_preference(request, fresh_state, monkeypatch):
    monkeypatch.setattr(_dispatch, "triton_is_faster", lambda _: request.param == "triton")


@pytest.fixture
def general_plans(prefer_cudnn, monkeypatch):
    """Dense and padded calls get the plans that they would once their shapes keep changing."""
    monkeypatch.setattr(_selection, "TRIAL_SHAPES", 0)


@pytest.fixture
def disk(fresh_state, monkeypatch, tmp_path):
    """Turns the disk cache on, and gives its folder, which does not exist yet."""
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    return _store.folder()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
