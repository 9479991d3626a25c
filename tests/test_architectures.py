"""Architectures of transformers, tiny and random, against their eager attention."""

import random
import re
from inspect import signature
from pathlib import Path

import pack_sweep
import pytest
import torch
import transformers
from tiny_models import (
    assert_close,
    check_documents,
    check_forward,
    check_gradients,
    generated,
    inputs_for,
    pair,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.masking_utils import create_chunked_causal_mask

from cudnn_attn import UnsupportedError
from cudnn_attn.transformers import _attention

pytestmark = pytest.mark.unpoisoned

DECODERS = (
    "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3_text gpt_oss deepseek_v3 gpt2 "
    "gpt_neox opt phi3 olmo2 cohere2 starcoder2 llama4_text doge qwen3_next"
)
ENCODERS = "bert roberta distilbert modernbert electra vit dinov2 clip siglip wav2vec2"
ENCODER_DECODERS = "t5 bart t5gemma whisper"
OWN_ATTENTION = "bloom mpt"  # they take the name, and never call it
REFUSED = "deepseek_v32"
AUTO = (
    dict.fromkeys(f"{DECODERS} {OWN_ATTENTION}".split(), AutoModelForCausalLM)
    | dict.fromkeys(ENCODER_DECODERS.split(), AutoModelForSeq2SeqLM)
    | dict.fromkeys([*ENCODERS.split(), "whisper"], AutoModel)
)
PACKED = [*sorted(set(DECODERS.split()) - {"qwen3_next"}), "bert", "electra"]
# Without this, as in transformers 5.17, Llama 4 fails on a static cache with any attention.
CHUNKS_TAKE_BLOCKS = "block_sequence_ids" in signature(create_chunked_causal_mask).parameters
# Each kind of plan is compiled there, so a GPU runs one model of each kind.
ON_THE_GPU = "llama gemma2 gpt_oss deepseek_v3 llama4_text bert modernbert vit t5 whisper"
PAGE = (Path(__file__).parent.parent / "docs/transformers.md").read_text("utf-8")
PACK_SECTION = PAGE.partition("### Packs")[2]
PACK_OUTCOMES = {
    model_type: outcome
    for outcome, names in re.findall(r"^\| (.+?) \| \d+ \| (.+) \|$", PACK_SECTION, re.M)
    for model_type in re.findall("`(.+?)`", names)
}


@pytest.mark.filterwarnings("ignore:.*never calls cudnn_attn")
@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in AUTO]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_THE_GPU.split()],
)
def test_logits_gradients_and_generation(name, device, monkeypatch):
    calls, sdpa = [], _attention.sdpa
    monkeypatch.setattr(_attention, "sdpa", lambda *a, **k: (calls.append(1), sdpa(*a, **k))[1])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager, ours = pair(name, AUTO[name], device)
    for kind in ("none", "right", "left", "both", "holes"):
        check_forward(eager, ours, kind)
    check_gradients(eager, ours, *inputs_for(eager, "right"))
    if AUTO[name] is not AutoModel:
        ways = [("left", None), ("left", "static"), ("none", "static")]
        for kind, cache in ways[: 1 if name == "llama4_text" and not CHUNKS_TAKE_BLOCKS else 3]:
            assert_close(generated(ours, kind, cache), generated(eager, kind, cache))
    assert bool(calls) == (name not in OWN_ATTENTION.split())


@pytest.mark.parametrize("name", PACKED)
def test_packs(name):
    models = pair(name)
    for how in ("positions", "no cache", "totals"):
        check_documents(*models, how)


def test_gemma_3_lets_the_tokens_of_an_image_see_each_other():
    eager, ours = pair("gemma3", mm_tokens_per_image=9)
    inputs, counted = inputs_for(eager, "right")
    kinds = torch.zeros_like(inputs["input_ids"])
    kinds[:, 1:4] = 1
    wanted, got = (model(**inputs, token_type_ids=kinds)[0][counted] for model in (eager, ours))
    assert_close(got, wanted)
    assert not torch.allclose(wanted, eager(**inputs, token_type_ids=kinds * 0)[0][counted])


def test_sparse_attention_is_refused():
    with pytest.raises(UnsupportedError, match="keyword indices"):
        check_forward(*pair(REFUSED), "none")


def test_the_docs_list_these_architectures():
    section = PAGE.partition("## Architectures")[2].partition("### Packs")[0]
    assert {*AUTO, REFUSED, "gemma3"} <= set(re.findall(r"`(\w+)`", section))


@pytest.mark.filterwarnings("ignore:.*split_documents")
@pytest.mark.parametrize("model_type", random.Random(0).sample(sorted(PACK_OUTCOMES), 24))
def test_a_sample_of_the_pack_sweep(model_type):
    outcome = pack_sweep.get_outcome(model_type)  # raises on a wrong result
    if f"transformers {transformers.__version__.rpartition('.')[0]}" in PACK_SECTION:
        assert outcome == PACK_OUTCOMES[model_type]
    elif outcome is None:
        pytest.skip(f"this version of transformers builds no tiny {model_type}")
