import copy

import continuous_batching
import cupy_arrays
import finetune_packed
import pytest
import torch
from train_packed import train
from transformers import AutoModelForCausalLM

from cudnn_attn import append_kv, sdpa
from cudnn_attn.transformers import register


@pytest.mark.parametrize(
    ("device", "steps", "tokens", "tolerance"),
    [("cpu", 20, 512, 1e-4), pytest.param("cuda", 60, 4096, 5e-3, marks=pytest.mark.hopper)],
)
def test_the_loss_falls_and_follows_plain_attention(device, steps, tokens, tolerance):
    ours, plain = torch.tensor(list(train(steps, tokens, device))).T
    assert ours[-5:].mean() < 0.7 * ours[0]
    torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance)


@pytest.mark.unpoisoned
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_continuous_batching_matches_generation_without_a_cache(device):
    assert continuous_batching.main(12, device) == 0


def test_that_match_depends_on_the_cache(monkeypatch):
    def append_swapped(k_cache, v_cache, k, v, **options):
        append_kv(k_cache, v_cache, v, k, **options)

    monkeypatch.setattr(continuous_batching, "append_kv", append_swapped)
    assert continuous_batching.main(3, "cpu") > 0


@pytest.mark.unpoisoned
@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 1e-3), pytest.param("cuda", 2e-2, marks=pytest.mark.gpu)]
)
def test_fine_tuning_follows_eager_attention(device, tolerance):
    register()

    def losses(name):
        torch.manual_seed(0)
        config = copy.deepcopy(finetune_packed.TINY)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=name).to(device)
        return torch.tensor(list(finetune_packed.finetune(model, 12, 512)))

    ours = losses("cudnn_attn")
    assert ours[-1] < 0.7 * ours[0]
    torch.testing.assert_close(ours, losses("eager"), rtol=0, atol=tolerance)


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_arrays_go_in_and_out_with_no_copy(library, monkeypatch):
    arrays, seen = pytest.importorskip(library), []

    def recording(*qkv, **options):
        seen.extend([*qkv, sdpa(*qkv, **options)])
        return seen[-1]

    monkeypatch.setattr(cupy_arrays, "sdpa", recording)
    q, k, v = arrays.random.standard_normal((3, 30, 2, 16)).astype(arrays.float16)
    out = cupy_arrays.attention(arrays, q, k, v, arrays.asarray([0, 10, 30]), causal=True)
    addresses = [x.data.ptr if library == "cupy" else x.ctypes.data for x in (q, k, v, out)]
    assert addresses == [x.data_ptr() for x in seen]
    assert (out == v)[[0, 10]].all()
