"""What transformers' models give with our attention, against their eager attention."""

import pytest
import tiny_models
import torch
import transformers
from tiny_models import (
    TOKENS,
    assert_close,
    check_documents,
    check_gradients,
    generated,
    inputs_for,
    packed_inputs,
    pair,
)
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModel, AutoModelForCausalLM, CompileConfig, masking_utils

from cudnn_attn import Packing, UnsupportedError, sdpa
from cudnn_attn.transformers import _attention, _documents, _mask, _pattern, register

pytestmark = pytest.mark.unpoisoned

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of ``sdpa``."""
    seen = []

    def recording(*qkv, **options):
        seen.append({name: x for name, x in options.items() if x is not None})
        return sdpa(*qkv, **options)

    monkeypatch.setattr(_attention, "sdpa", recording)
    return seen


@pytest.fixture
def compiler():
    """Compiles whole, and counts the graphs."""
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def pair_that(skips, name, **options):
    """If it ``skips``, ours is promised that nothing reads its padding."""
    eager, ours = pair(name, **options)
    if skips:
        register("cudnn_attn_skipping", skip_padding=True)
        ours.set_attn_implementation("cudnn_attn_skipping")
    return eager, ours


@DEVICES
@pytest.mark.parametrize("how", ["cache", "no cache", "ones", "padded", "totals"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.smoke
def test_packed_documents_do_not_see_each_other(name, how, device, calls):
    check_documents(*pair(name, device=device), how, device)
    if name == "llama" or how != "padded":
        assert all("cu_seqlens" in call and "attn_mask" not in call for call in calls)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_max_length_q_becomes_max_seqlen(as_tensor, compiled, compiler):
    eager, ours = pair("llama")
    if compiled:
        ours.compile(fullgraph=True, backend=compiler)
    ids = tiny_models.token_ids(1, TOKENS)

    def run_pack(lengths, max_length):
        packing = Packing.from_lengths(lengths)
        return ours(
            ids,
            position_ids=packing.position_ids()[None],
            cu_seq_lens_q=packing.cu_seqlens,
            max_length_q=torch.tensor(max_length) if as_tensor else max_length,
        )[0]

    for lengths in ([5, 16], [12, 9], [10, 11]):
        expected = torch.cat([eager(part)[0] for part in ids.split(lengths, 1)], 1)
        assert_close(run_pack(lengths, max(lengths)), expected)
    assert compiler.frame_count <= 2
    if not as_tensor:
        with pytest.raises(ValueError, match=r"max_seqlen must be at least .* 16, got 15"):
            run_pack([5, 16], 15)


@pytest.mark.parametrize(
    ("name", "how"), [("bert", "positions"), ("bert", "totals"), ("modernbert", "totals")]
)
def test_packed_texts_in_an_encoder(name, how, calls):
    check_documents(*pair(name), how)
    assert all("cu_seqlens" in call for call in calls)


@pytest.mark.parametrize(
    "positions",
    [[*range(9), *range(30, 42)], [*range(20, -1, -1)], [(n + 1) // 2 for n in range(TOKENS)]],
    ids=["a gap", "reversed", "repeated"],
)
def test_other_position_ids_split_nothing(positions):
    eager, ours = pair("llama")
    inputs = inputs_for(eager, "ones")[0] | {"position_ids": torch.tensor([positions])}
    assert_close(ours(**inputs)[0], eager(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "kind", "lengths"),
    [
        ("llama", "ones", set()),
        ("llama", "right", {"seqlens"}),
        ("llama", "left", {"kv_start"}),
        ("mistral", "both", {"seqlens", "kv_start"}),
        ("bert", "right", {"seqlens"}),
        ("bert", "holes", {"seqlens", "attn_mask"}),
        ("modernbert", "right", {"seqlens"}),
    ],
)
@pytest.mark.parametrize("skips", [False, True])
def test_padding_becomes_lengths_that_all_layers_share(name, kind, lengths, skips, calls):
    tiny_models.check_forward(*pair_that(skips, name, num_hidden_layers=2), kind)
    if not skips:
        lengths = {"seqlens_kv" if each == "seqlens" else each for each in lengths}
    for call in calls:
        assert set(call) & {"seqlens", "seqlens_kv", "kv_start", "attn_mask"} == lengths
    if name != "modernbert":  # which has a mask for each kind of layer
        assert all(calls[0][each] is calls[1][each] for each in lengths)


@pytest.mark.parametrize("how", ["cache", "totals"])
def test_documents_are_found_once_a_forward(how, monkeypatch):
    found, find = [], _documents.packed
    monkeypatch.setattr(_documents, "packed", lambda *given: (found.append(1), find(*given))[1])
    pair("llama")[1](**packed_inputs(how, "cpu")[0])
    assert len(found) == 1


@DEVICES
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_masked_tokens_get_the_hidden_states_of_eager(name, compiled, device, compiler):
    """ColBERT reads them, and so does a loss whose labels cover the padding."""
    eager, ours = pair(name, device=device)
    if compiled:
        ours.compile(fullgraph=True, backend=compiler)
    for kind in ("right", "holes"):
        inputs = inputs_for(eager, kind)[0]
        assert_close(ours(**inputs)[0], eager(**inputs)[0])
        check_gradients(eager, ours, inputs, ...)


@pytest.mark.parametrize("name", ["siglip", "t5", "bart"])
def test_padding_that_a_model_may_read_is_never_skipped(name, calls):
    tiny_models.check_forward(*pair_that(True, name), "right")
    assert calls
    assert not any("seqlens" in call for call in calls)


@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
@pytest.mark.parametrize("kind", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_prompt_in_chunks(name, kind, cache):
    models = pair(name)
    inputs, counted = inputs_for(models[0], kind)

    @torch.no_grad()
    def in_chunks(model):
        options = {"max_cache_len": 30} if cache is transformers.StaticCache else {}
        past, parts = cache(config=model.config, **options), []
        for start, stop in [(0, 3), (3, 5), (5, 6), (6, 17), (17, TOKENS)]:
            keep = inputs["attention_mask"][:, :stop] if kind != "none" else None
            parts.append(model(inputs["input_ids"][:, start:stop], keep, None, past)[0])
        return torch.cat(parts, 1)[counted]

    assert_close(*map(in_chunks, models[::-1]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_callers_own_4d_mask(dtype):
    eager, ours = pair("llama")
    keep = (torch.rand(3, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    added = torch.zeros(()).where(keep, torch.finfo(torch.float32).min)
    ids = tiny_models.token_ids(3, TOKENS)
    assert_close(ours(ids, keep if dtype == torch.bool else added)[0], eager(ids, added)[0])


def test_a_decoder_that_is_made_bidirectional():
    tiny_models.check_forward(*pair("llama", is_causal=False), "right")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    eager, ours = pair("llama")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, counted = inputs_for(eager, "both")
    for model in (eager, ours):
        model(**inputs)[0][counted].sin().sum().backward()
    assert_close(*(model.get_input_embeddings().weight.grad for model in (ours, eager)))


def test_dropout_applies_only_in_training(calls):
    ours = pair("llama", attention_dropout=0.25)[1]
    for training in (True, False):
        ours.train(training)(tiny_models.token_ids(1, 5))
        assert calls[-1]["dropout_p"] == 0.25 * training


@DEVICES
@pytest.mark.parametrize(
    ("how", "skips"),
    [(how, False) for how in ("cache", "no cache", "padded", "totals")] + [("padded", True)],
)
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_compiled_training_on_packs(name, how, skips, device, compiler):
    eager, ours = pair_that(skips, name, device=device)
    ours.compile(fullgraph=True, backend=compiler)
    check_documents(eager, ours, how, device)
    calls = [
        node
        for node in compiler.graphs[0].graph.nodes
        if "cudnn_attn.attention" in str(node.target)
    ]
    assert len(calls) == 2
    by_lengths = how != "padded" or (skips and name == "llama")
    assert all(call.args[3] is None for call in calls) == by_lengths


@pytest.mark.parametrize(
    ("name", "skips"),
    [(name, False) for name in ("llama", "gemma2", "bert", "t5")]
    + [("llama", True), ("bert", True)],
)
def test_one_compiled_graph_serves_any_padding(name, skips, compiler):
    # PyTorch 2.11 cannot trace T5's cache.
    eager, ours = pair_that(skips, name, use_cache=name != "t5")
    ours.compile(fullgraph=True, backend=compiler)
    for kind in ("right", "left", "holes", "ones"):
        check_gradients(eager, ours, *inputs_for(eager, kind))
    assert compiler.frame_count == 1


@DEVICES
@pytest.mark.parametrize("kind", ["left", "ones"])
@pytest.mark.parametrize(("name", "graphs"), [("llama", 1), ("gemma2", 2)])
def test_compiled_generation_does_not_compile_for_each_token(name, graphs, kind, device, compiler):
    eager, ours = pair(name, AutoModelForCausalLM, device)
    config = CompileConfig(fullgraph=True, backend=compiler, mode=None)
    config._compile_all_devices = True
    config.to_dict = lambda: {"fullgraph": True, "backend": compiler}  # which would copy it
    got = generated(ours, kind, "static", compile_config=config)
    assert_close(got, generated(eager, kind, "static"))
    assert 1 <= compiler.frame_count <= graphs


@pytest.mark.gpu
def test_generation_with_the_default_compiler_and_cuda_graphs():
    eager, ours = pair("llama", AutoModelForCausalLM, "cuda")
    got = generated(ours, "left", "static", disable_compile=False)
    assert_close(got, generated(eager, "left", "static"))


def test_patterns_are_recognised_by_what_they_do():
    m, numbers = masking_utils, torch.zeros(1, 9)
    chunked = m.chunked_causal_mask_function(8, torch.zeros(1))

    def band(function, slots=9):
        return (found := _pattern.recognise(function, slots)) and found[:2]

    assert band(m.sliding_window_causal_mask_function(4)) == (3, 0)
    assert band(m.sliding_window_bidirectional_mask_function(4)) == (4, 4)
    assert band(m.bidirectional_mask_function) == (None, None)
    assert band(lambda b, h, q, k: k <= q) == band(chunked, 8) == (None, 0)
    for other in (
        chunked,
        m.or_masks(m.causal_mask_function, m.blockwise_overlay(numbers)),
        m.and_masks(m.causal_mask_function, m.padding_mask_function(numbers)),
        m.and_masks(*map(m.sliding_window_overlay, (3, 5))),
        lambda b, h, q, k: k <= q - 1,
        lambda b, h, q, k: numbers[b, k] <= numbers[b, q],
        lambda b, h, q, k: numbers[b, k] == (numbers + 1)[b, q],
        lambda b, h, q, k: (k <= q) or (k > q - 2),
    ):
        assert band(other) is None


def test_what_a_model_writes_into_its_mask_is_honoured():
    q = torch.randn(1, 2, 6, 8)
    mask = _mask.make_mask(1, 6, 6)
    mask[..., :3, :3] = 0
    keep = torch.ones(6, 6).tril().bool()
    keep[:3, :3] = True
    got = _attention.attention(torch.nn.Module(), q, q, q, mask)[0]
    torch.testing.assert_close(got.transpose(1, 2), sdpa(q, q, q, attn_mask=keep[None, None]))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({}, {}),
        ({"is_causal": True}, {"causal": True}),
        ({"is_causal": True, "sliding_window": 3}, {"window": (2, 0)}),
        ({"sliding_window": 3}, {"window": (2, 2)}),
    ],
)
def test_without_a_mask_the_flags_decide(flags, options):
    q, k = torch.randn(2, 2, 4, 8), torch.randn(2, 2, 7, 8)
    got = _attention.attention(torch.nn.Module(), q, k, k, None, **flags)[0]
    torch.testing.assert_close(got.transpose(1, 2), sdpa(q, k, k, **options))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"output_attentions": True}, UnsupportedError, "output_attentions"),
        ({"indices": torch.zeros(1)}, UnsupportedError, "keyword indices"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 9, 63]), "cu_seq_lens_k": torch.tensor([0, 8, 63])},
            ValueError,
            "cu_seq_lens_k must equal",
        ),
        ({"cu_seq_lens_q": torch.tensor([0, 9])}, ValueError, "all the 63 tokens"),
        ({"cu_seq_lens_q": torch.tensor([0, 9, 5, 63])}, ValueError, "never decrease"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 63]), "attention_mask": tiny_models.padding("left")},
            ValueError,
            "attention_mask with zeros",
        ),
        (
            {
                "cu_seq_lens_q": torch.tensor([0, 63]),
                "attention_mask": torch.zeros(1, 1, 1, TOKENS),
            },
            ValueError,
            "cannot be joined",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        pair("llama")[1](tiny_models.token_ids(3, TOKENS), **keywords)


def test_a_name_that_transformers_would_misread_is_refused():
    with pytest.raises(ValueError, match="another implementation"):
        register("cudnn_flash")


TEXTS = ["Attention", "The quick brown fox jumps over the lazy dog, and then"]


def pretrained(auto, name, **options):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    names = "eager", "cudnn_attn"
    return tokenizer, *(auto.from_pretrained(name, attn_implementation=each) for each in names)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a download, and no GPU")
def test_gpt2_writes_the_same_text():
    options = {"padding_side": "left", "pad_token": "<|endoftext|>"}
    tokenizer, *models = pretrained(AutoModelForCausalLM, "openai-community/gpt2", **options)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    wanted, got = (model.generate(**inputs, do_sample=False, max_new_tokens=20) for model in models)
    assert tokenizer.batch_decode(got) == tokenizer.batch_decode(wanted)
    assert got.shape[1] == inputs["input_ids"].shape[1] + 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a download, and no GPU")
def test_minilm_gives_the_same_embeddings():
    from embed_texts import embed

    tokenizer, eager, ours = pretrained(AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    keep = inputs["attention_mask"][..., None]
    wanted, padded = ((model(**inputs)[0] * keep).sum(1) / keep.sum(1) for model in (eager, ours))
    assert_close(padded, wanted)
    assert_close(embed(ours, tokenizer(TEXTS)["input_ids"]), wanted)
