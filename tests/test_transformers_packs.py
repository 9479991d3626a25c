"""Each document of a pack gets the result that it gets alone, or the call raises."""

import copy
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from pack_sweep import PACK_FORMATS, check_pack
from tiny_models import (
    TOKENS,
    assert_close,
    check_documents,
    make_config,
    packed_inputs,
    pair,
    token_ids,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from cudnn_attn import UnsupportedError
from cudnn_attn.transformers import register

pytestmark = [
    pytest.mark.unpoisoned,
    pytest.mark.filterwarnings("ignore:.*(split_documents|never calls cudnn_attn)"),
]

LENGTHS = [9, 12]
POSITION_IDS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
CU_SEQLENS = torch.tensor([0, 9, TOKENS])
INPUT_IDS = token_ids(1, TOKENS)
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def run_alone(model, lengths=LENGTHS, input_ids=INPUT_IDS):
    return torch.cat([model(x)[0] for x in input_ids.split(lengths, 1)], 1)


def compile_model(model, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=fullgraph, backend="aot_eager")


def collect_warnings(function):
    """The adapter's warnings from two calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    return [str(x.message) for x in caught if "cudnn_attn" in str(x.message)]


@pytest.mark.parametrize("pack_format", PACK_FORMATS)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("gpt_bigcode", "persimmon", "modernbert", "distilbert")),
        ("roberta", {}),  # its positions start at 1 + the padding index
        ("llama4_text", {}),  # its chunks count from the start of each document
        ("gemma4_text", SHARED_KV),  # slices its mask
        ("qwen2_5_vl", {}),
    ],
)
def test_a_pack_reaches_every_layer(name, changes, pack_format):
    check_pack(*pair(name, **changes), pack_format)


@pytest.mark.parametrize("logits_to_keep", [0, 3])
def test_shared_kv_layers_on_the_last_tokens(logits_to_keep):
    eager, ours = pair("gemma4_text", AutoModelForCausalLM, **SHARED_KV)
    actual = ours(INPUT_IDS, position_ids=POSITION_IDS, logits_to_keep=logits_to_keep)[0]
    assert_close(actual, run_alone(eager)[:, -logits_to_keep:])


@pytest.mark.parametrize("with_cu_seqlens", [False, True])
def test_qwen_vl_with_the_flattening_collator(with_cu_seqlens):
    eager, ours = pair("qwen2_5_vl", AutoModelForImageTextToText)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_cu_seqlens)
    batch = collate([{"input_ids": x} for x in INPUT_IDS[0].split(LENGTHS)])
    del batch["labels"]
    assert_close(ours(**batch).logits, run_alone(eager))


@pytest.mark.parametrize("axis_count", [3, 4])
def test_mrope_position_ids(axis_count):
    eager, ours = pair("qwen2_5_vl")
    actual = ours(INPUT_IDS, position_ids=POSITION_IDS.expand(axis_count, 1, -1))[0]
    assert_close(actual, run_alone(eager))


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize(
    ("before", "documents", "after"),
    [
        *(([], [[0, 1, 2], [0, 1, 2, 3, 4]], [pad] * 2) for pad in (0, 1, 4, 50)),
        ([], [[0], [0, 1, 2]], [9, 9]),
        ([1, 1], [[0, 1, 2], [0, 1]], []),
        ([], [[2, 3, 4], [2], [2, 3]], [1, 1]),
        ([], [[5, 6, 7], [0, 1, 2]], []),
        ([], [[0, 1, 2, 3], [1, 2, 3]], []),
    ],
)
def test_irregular_position_ids(name, before, documents, after):
    eager, ours = pair(name)
    position_ids = torch.tensor([[*before, *(x for ids in documents for x in ids), *after]])
    input_ids = token_ids(*position_ids.shape)
    actual, start = ours(input_ids, position_ids=position_ids)[0], len(before)
    for ids in documents:
        columns = slice(start, start := start + len(ids))
        expected = eager(input_ids[:, columns], position_ids=position_ids[:, columns])[0]
        assert_close(actual[:, columns], expected)


def test_a_gap_or_a_repeated_id_inside_a_document_does_not_split_it():
    eager, ours = pair("llama")
    input_ids, position_ids = token_ids(1, 8), torch.tensor([[0, 1, 5, 6, 0, 1, 1, 2]])
    documents = zip(input_ids.split(4, 1), position_ids.split(4, 1), strict=True)
    expected = [eager(x, position_ids=ids)[0] for x, ids in documents]
    assert_close(ours(input_ids, position_ids=position_ids)[0], torch.cat(expected, 1))


@pytest.mark.parametrize("pack_format", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("lengths", [[4, 6], [7, 9]])
@pytest.mark.parametrize("vision", ["cudnn_attn", "eager"])
def test_a_pack_does_not_reach_the_vision_tower(lengths, pack_format, vision):
    """The tower has 2 rows of 5 tokens, as many as the first pack."""
    tower = make_config("clip_vision_model", image_size=16)
    eager, ours = pair("llava", vision_config=tower, image_token_index=2)
    ours.set_attn_implementation({"vision_config": vision})
    images, documents = torch.randn(2, 3, 16, 16), token_ids(1, sum(lengths)).split(lengths, 1)
    for document in documents:
        document[:, :4] = 2
    pack = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if pack_format == "cu_seq_lens_q":
        pack["cu_seq_lens_q"] = torch.tensor([0, lengths[0], sum(lengths)])
    expected = [eager(x, image[None])[0] for x, image in zip(documents, images, strict=True)]
    assert_close(ours(torch.cat(documents, 1), images, **pack)[0], torch.cat(expected, 1))


def test_qwen_vl_with_images():
    eager, ours = pair("qwen2_5_vl", image_token_id=2)
    documents = [x.index_fill(1, torch.tensor(1), 2) for x in INPUT_IDS.split(LENGTHS, 1)]
    grid, patches = torch.tensor([[1, 2, 2]]), torch.randn(2, 4, 3 * 2 * 8 * 8)

    def run(model, input_ids, pixel_values, **inputs):
        image_grid_thw = grid.expand(len(pixel_values), -1)
        inputs |= {"mm_token_type_ids": (input_ids == 2).int(), "image_grid_thw": image_grid_thw}
        return model(input_ids, pixel_values=pixel_values.flatten(0, 1), **inputs)[0]

    expected = [run(eager, x, image[None]) for x, image in zip(documents, patches, strict=True)]
    pack = {"cu_seq_lens_q": CU_SEQLENS, "cu_seq_lens_k": CU_SEQLENS, "max_length_q": 12}
    assert_close(run(ours, torch.cat(documents, 1), patches, **pack), torch.cat(expected, 1))


@pytest.mark.parametrize("image_tokens", [slice(10, 14), slice(6, 12)])
def test_image_blocks_stay_in_their_documents(image_tokens):
    eager, ours = pair("gemma3")
    token_types = torch.zeros_like(INPUT_IDS)
    token_types[:, image_tokens] = 1
    documents = zip(INPUT_IDS.split(LENGTHS, 1), token_types.split(LENGTHS, 1), strict=True)
    expected = [eager(x, token_type_ids=types)[0] for x, types in documents]
    actual = ours(INPUT_IDS, position_ids=POSITION_IDS, token_type_ids=token_types)[0]
    assert_close(actual, torch.cat(expected, 1))


def test_cross_attention_is_not_split():
    """The encoder has as many tokens as the pack."""
    eager, ours = pair("whisper")
    features = torch.randn(1, 8, 2 * TOKENS)
    actual = ours(features, decoder_input_ids=INPUT_IDS, decoder_position_ids=POSITION_IDS)[0]
    expected = [eager(features, decoder_input_ids=x)[0] for x in INPUT_IDS.split(LENGTHS, 1)]
    assert_close(actual, torch.cat(expected, 1))


@pytest.mark.parametrize("pack_format", PACK_FORMATS)
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "never calls cudnn_attn") for name in ("bloom", "mpt", "mpnet", "mamba")),
        *((name, "mixes tokens") for name in ("qwen3_next", "lfm2", "jamba", "mobilebert")),
        ("t5", "cross-attention"),
        ("layoutlm", "no mask|never calls"),
    ],
)
def test_a_model_that_would_mix_documents_rejects_a_pack(name, reason, pack_format):
    eager, ours = pair(name)
    with pytest.raises(UnsupportedError, match=f"{type(ours).__name__}.*({reason}).*padded batch"):
        check_pack(eager, ours, pack_format)


def test_a_router_with_a_capacity_rejects_a_pack():
    config = make_config("switch_transformers", num_sparse_encoder_layers=1)
    config._attn_implementation = "cudnn_attn"
    with pytest.raises(UnsupportedError, match="SwitchTransformersEncoderModel"):
        transformers.SwitchTransformersEncoderModel(config)(INPUT_IDS, cu_seq_lens_q=CU_SEQLENS)


def test_scaling_by_a_property_of_the_row_rejects_a_pack():
    with pytest.raises(UnsupportedError, match="attn_temperature_tuning"):
        pair("llama4_text", floor_scale=16)[1](INPUT_IDS, position_ids=POSITION_IDS)
    eager, ours = pair("esm", token_dropout=True)
    check_pack(eager, ours, "cu_seq_lens_q")
    with pytest.raises(UnsupportedError, match="token_dropout"):
        ours(INPUT_IDS.index_fill(1, torch.tensor(3), 2), cu_seq_lens_q=CU_SEQLENS)


def test_cu_seqlens_without_tokens_is_rejected():
    with pytest.raises(UnsupportedError, match="ViTModel got neither"):
        pair("vit")[1](torch.randn(1, 3, 24, 24), cu_seq_lens_q=torch.tensor([0, 4, 10]))


def test_a_compiled_model_rejects_a_pack_by_value():
    eager, ours = pair("lfm2", use_cache=False)
    compiled = compile_model(ours)
    actual = compiled(INPUT_IDS, position_ids=torch.arange(TOKENS)[None])[0]
    assert_close(actual, eager(INPUT_IDS)[0])
    with pytest.raises(RuntimeError, match=r"Lfm2Model.*padded batch"):
        compiled(INPUT_IDS, position_ids=POSITION_IDS)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["bloom", "mpnet"])
def test_a_model_that_never_calls_the_library_warns_once(name, compiled):
    ours = pair(name)[1]
    model = compile_model(ours) if compiled else ours
    (message,) = collect_warnings(lambda: model(INPUT_IDS))
    assert type(ours).__name__ in message


def test_a_fixed_table_of_attention_classes_is_named():
    with pytest.raises(UnsupportedError, match=r'GPTNeo.*AttentionInterface.*="eager"'):
        pair("gpt_neo")


@pytest.mark.parametrize(
    ("name", "how", "warning_count"),
    [("llama", "ones", 1), ("bert", "padded", 1), ("llama", "padded", 0), ("llama", "cache", 0)],
)
def test_an_ambiguous_pack_is_split_and_warns_once(name, how, warning_count):
    models = pair(name)
    messages = collect_warnings(lambda: check_documents(*models, how))
    assert ["split_documents=False" in x for x in messages] == [True] * warning_count


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_split_documents_false(name, compiled):
    register("cudnn_attn_unsplit", split_documents=False)
    eager, ours = pair(name)
    ours.set_attn_implementation("cudnn_attn_unsplit")
    model = compile_model(ours) if compiled else ours
    expected = eager(**packed_inputs("ones", "cpu")[0])[0]
    for how in ("ones", "cache", "no cache"):
        assert_close(model(**packed_inputs(how, "cpu")[0])[0], expected)
    assert collect_warnings(lambda: ours(**packed_inputs("ones", "cpu")[0])) == []
    check_pack(eager, ours, "cu_seq_lens_q")


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_rejects_a_pack(cache):
    ours = pair("gpt_bigcode", AutoModelForCausalLM)[1]
    options = {"cache_implementation": cache, "disable_compile": True, "min_new_tokens": 2}
    with pytest.raises(UnsupportedError, match="cache that holds packed documents"):
        ours.generate(INPUT_IDS, position_ids=POSITION_IDS, max_new_tokens=2, **options)


def test_a_compiled_step_rejects_a_cache_that_a_pack_filled():
    eager, ours = pair("llama")
    compiled, token = compile_model(ours), INPUT_IDS[:, :1]

    @torch.no_grad()
    def run_step(position_ids):
        cache = compiled(INPUT_IDS, position_ids=position_ids)[1]
        return compiled(token, None, None, cache)[0]

    expected = eager(torch.cat([INPUT_IDS, token], 1))[0][:, -1:]
    assert_close(run_step(torch.arange(TOKENS)[None]), expected)
    with pytest.raises(RuntimeError, match="cache that holds packed documents"):
        run_step(POSITION_IDS)


def test_a_pack_needs_an_empty_cache():
    eager, ours = pair("llama")
    cache = transformers.StaticCache(config=ours.config, max_cache_len=50)
    with torch.no_grad():
        assert_close(ours(INPUT_IDS, None, POSITION_IDS, cache)[0], run_alone(eager))
        cache.reset()
        assert_close(ours(INPUT_IDS, None, None, cache)[0], eager(INPUT_IDS)[0])
        with pytest.raises(UnsupportedError, match="empty cache"):
            ours(INPUT_IDS, None, POSITION_IDS, cache)


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
def test_checkpointing_recomputes_with_the_same_pack(reentrant, compiled):
    eager, ours = pair("persimmon")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    if compiled:
        ours.disable_input_require_grads()  # its hook is a graph break
    model = compile_model(ours) if compiled else ours
    actual = model(INPUT_IDS, cu_seq_lens_q=CU_SEQLENS, use_cache=False)[0]
    ours(INPUT_IDS, cu_seq_lens_q=torch.tensor([0, 2, TOKENS]), use_cache=False)
    for states in (actual, run_alone(eager)):
        states.sin().sum().backward()
    assert_close(*(x.get_input_embeddings().weight.grad for x in (ours, eager)))


@pytest.mark.parametrize("name", ["gpt_bigcode", "distilbert", "llama4_text"])
def test_one_compiled_graph_serves_any_pack(name):
    eager, ours = pair(name)
    compiled = compile_model(ours)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in (LENGTHS, [TOKENS], [1, 7, 13]):
            position_ids = torch.cat([torch.arange(n) for n in lengths])[None]
            actual = compiled(INPUT_IDS, position_ids=position_ids)[0]
            assert_close(actual, run_alone(eager, lengths))


def test_a_pack_survives_a_graph_break():
    eager, ours = pair("gpt_bigcode")
    ours.wte.register_forward_hook(torch.compiler.disable(lambda *arguments: None))
    compiled = compile_model(ours, fullgraph=False)
    for lengths in (LENGTHS, [TOKENS], [4, 17]):
        position_ids = torch.cat([torch.arange(n) for n in lengths])[None]
        assert_close(compiled(INPUT_IDS, position_ids=position_ids)[0], run_alone(eager, lengths))


def test_threads_have_their_own_packs():
    eager, ours = pair("gpt_bigcode")
    barrier, packs = threading.Barrier(3, timeout=60), [LENGTHS, [TOKENS], [4, 17]]

    def wait_for_threads(*arguments):
        barrier.wait()

    def run_pack(lengths):
        position_ids = torch.cat([torch.arange(n) for n in lengths])[None]
        return ours(INPUT_IDS, position_ids=position_ids)[0]

    ours.wte.register_forward_hook(wait_for_threads)
    with ThreadPoolExecutor(3) as pool:
        for actual, lengths in zip(pool.map(run_pack, packs), packs, strict=True):
            assert_close(actual, run_alone(eager, lengths))


def test_copies_and_direct_calls_find_the_pack(tmp_path):
    eager, ours = pair("distilbert")
    ours(INPUT_IDS)
    ours.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, attn_implementation="cudnn_attn")
    switched = copy.deepcopy(eager)
    switched.set_attn_implementation("cudnn_attn")
    unpickled = pickle.loads(pickle.dumps(pair("distilbert")[1]))
    for model in (ours.forward, copy.deepcopy(ours), unpickled, loaded, switched):
        assert_close(model(INPUT_IDS, position_ids=POSITION_IDS)[0], run_alone(eager))


def test_other_implementations_are_unaffected():
    eager, ours = pair("gpt_bigcode")
    ours.set_attn_implementation("sdpa")
    pack = {"position_ids": POSITION_IDS, "cu_seq_lens_q": CU_SEQLENS}
    actual = ours(INPUT_IDS, **pack)[0]
    assert_close(actual, eager(INPUT_IDS, **pack)[0])
    assert not torch.allclose(actual, run_alone(eager), atol=1e-2)
    bloom = pair("bloom")[0]
    assert collect_warnings(lambda: bloom(INPUT_IDS, **pack)) == []


def test_a_layer_outside_a_model_reads_its_own_keywords():
    """As in a pipeline stage that calls the layers itself."""
    eager, ours = pair("llama")
    states = ours.embed_tokens(INPUT_IDS)
    mask = transformers.masking_utils.create_causal_mask(ours.config, states, None, None)
    rotary = ours.rotary_emb(states, POSITION_IDS)
    for layer in ours.layers:
        states = layer(states, mask, position_ids=POSITION_IDS, position_embeddings=rotary)
    assert_close(ours.norm(states), run_alone(eager))
