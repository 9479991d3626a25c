"""Tiny random models of transformers, each run with eager attention and with ours."""

import copy
import inspect
import re

import torch
import transformers
from transformers import AutoConfig, AutoModel

from cudnn_attn import Packing
from cudnn_attn.transformers import register

register()

VOCABULARY, TOKENS = 99, 21
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "out_hidden_size text_hidden_size audio_hidden_size condition_dim codebook_dim",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_key_value_heads num_experts_per_tok eos_token_id sep_token_id",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads rotary_dim "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    8: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "local_attention patch_size query_pre_attn_scalar num_mel_bins hidden_size_per_layer_input",
    6: "sliding_window attention_chunk_size",
    1: "n_group topk_group first_k_dense_replace bos_token_id cls_token_id decoder_start_token_id "
    "num_group n_shared_experts",
    0: "pad_token_id num_kv_shared_layers",
    24: "image_size",
    TOKENS: "max_source_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# Sizes whose default of None builds no model.
_REQUIRED = "head_dim vocab_size num_experts_per_tok n_routed_experts n_shared_experts"
_MROPE_TYPES = re.compile(
    "qwen2(_5)?_(vl|omni)|glm(4v|_image|_ocr)|paddleocr|cosmos3|hy_v4_vl|hunyuan_vl"
)
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 2}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "emu3": {"vocabulary_map": {"<image>": 2}},
    "esm": {"pad_token_id": 0, "mask_token_id": 2},
    "ernie4_5_vl_moe_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_chunk_size": 8, "mamba_d_state": 8},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_tok": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"channel_shrink_ratio": 2, "hidden_size": 48},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "mamba2": {"head_dim": 16, "n_groups": 1},
    "mistral4": {"head_dim": 16},
    "molmo2_adapter": {"vision_feature_layer": [0, 1]},
    "molmo3_adapter": {"vision_feature_layer": [0, 1]},
    "neomme": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"chunk_size": 8, "ssm_state_size": 8},
    "owlv2_text_model": {"max_position_embeddings": 32},
    "owlvit_text_model": {"max_position_embeddings": 32},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "reformer": {"axial_pos_embds": False},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},
    "step3p5": {"sliding_window": 6},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _small(config):
    """The arguments for a tiny copy of ``config``."""
    values = vars(config)
    given = {name: x for name, x in _SMALL.items() if type(values.get(name)) is int}
    given |= {name: _SMALL[name] for name in _REQUIRED.split() if values.get(name, 0) is None}
    if "kv_lora_rank" in given:
        given["num_key_value_heads"] = 4
    if kinds := vars(config).get("layer_types"):
        given["layer_types"] = (list(dict.fromkeys(kinds)) * 2)[:2]
    if _MROPE_TYPES.match(config.model_type) and "vocab_size" in values:
        mrope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        given["rope_parameters"] = values.get("rope_parameters", {}) | mrope
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            given[name] = type(inner)(**_small(inner))
    return given | _OVERRIDES.get(config.model_type, {})


def make_config(model_type, **changes):
    default = AutoConfig.for_model(model_type)
    return type(default)(**_small(default) | changes)


def pair(model_type, auto=AutoModel, device="cpu", **changes):
    """One model with eager attention and one with ours, with equal weights."""
    return make_pair(make_config(model_type, **changes), auto, device)


def make_pair(config, auto=AutoModel, device="cpu"):
    torch.manual_seed(0)
    eager, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name, dtype=torch.float32)
        for name in ("eager", "cudnn_attn")
    )
    with torch.no_grad():
        for x in eager.parameters():  # large enough that each key and each option matters
            x.normal_(std=0.25) if x.ndim > 1 else x.add_(torch.randn_like(x) * 0.25)
    ours.load_state_dict(eager.state_dict())
    return eager.to(device).eval(), ours.to(device).eval()


def token_ids(batch, tokens, device="cpu"):
    generator = torch.Generator().manual_seed(tokens)
    return torch.randint(3, VOCABULARY, (batch, tokens), generator=generator).to(device)


def padding(kind, device="cpu", tokens=TOKENS):
    """Three rows, of which the first is full."""
    keep = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 8], [5]])
    if kind == "left":
        keep = keep.flip(1)
    elif kind == "both":
        keep[1:, :2] = False
    elif kind == "holes":
        keep[1:, 2:4] = False
    elif kind in ("ones", "none"):
        keep[:] = True
    return keep.long().to(device)


def inputs_for(model, kind):
    """The arguments of a forward, and which tokens of its first result count."""
    takes, device = inspect.signature(model.forward).parameters, model.device
    keep, inputs = padding(kind, device), {}
    generator = torch.Generator().manual_seed(0)
    if "input_ids" in takes:
        inputs["input_ids"] = token_ids(3, TOKENS, device) * keep
    elif "input_features" in takes:
        inputs["input_features"] = torch.randn(3, 8, 2 * TOKENS, generator=generator).to(device)
    elif "input_values" in takes:
        samples = torch.randn(3, TOKENS * 320 + 80, generator=generator).to(device)
        keep = padding("right", device)
        heard = torch.nn.functional.pad(keep.repeat_interleave(320, 1), (80, 0), value=1)
        return {"input_values": samples, "attention_mask": heard}, keep.bool()
    else:
        return {"pixel_values": torch.randn(3, 3, 24, 24, generator=generator).to(device)}, ...
    if model.config.model_type in ("clip", "siglip"):
        inputs["pixel_values"] = torch.randn(3, 3, 24, 24, generator=generator).to(device)
        return inputs | {"attention_mask": padding("right", device)}, ...
    if kind != "none" and "input_ids" in takes:
        inputs["attention_mask"] = keep
    if "decoder_input_ids" in takes:
        # As many as the encoder's, so that cross-attention looks like self-attention.
        inputs["decoder_input_ids"] = token_ids(3, TOKENS, device).flip(0)
        return inputs, ...
    return inputs, keep.bool()


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted.detach().abs().max()))


def check_forward(eager, ours, kind):
    inputs, counted = inputs_for(eager, kind)
    with torch.no_grad():
        wanted, got = eager(**inputs), ours(**inputs)
    assert_close(got[0][counted], wanted[0][counted])
    if kind in ("right", "none") and getattr(wanted, "pooler_output", None) is not None:
        assert_close(got.pooler_output, wanted.pooler_output)


def check_gradients(eager, ours, inputs, counted):
    def gradients(model):
        out = model(**inputs)[0][counted]
        loss = (out * torch.arange(out.numel(), device=out.device).sin().view_as(out)).sum()
        leaves = [x for x in model.parameters() if x.requires_grad]
        found = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    assert_close(gradients(ours), gradients(eager))


def generated(model, kind, cache, **options):
    """The logits of ten greedy steps."""
    inputs, _ = inputs_for(model, kind)
    inputs.pop("decoder_input_ids", None)
    options = {"disable_compile": "compile_config" not in options} | options
    result = transformers.GenerationMixin.generate(
        model,
        **inputs,
        **options,
        cache_implementation=cache,
        do_sample=False,
        max_new_tokens=10,
        eos_token_id=None,
        pad_token_id=0,
        decoder_start_token_id=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


def packed_inputs(how, device):
    """Rows of several documents, and each document's row and slice."""
    lengths = [[9, 1, 8], [TOKENS], [4, 3]] if how == "padded" else [[9, 1, 11], [TOKENS], [4, 17]]
    positions = torch.zeros(3, TOKENS, dtype=torch.int64)
    keep, places = torch.zeros_like(positions), []
    for row, each in enumerate(lengths):
        start = TOKENS - sum(each) if row == 2 else 0  # that one is padded on the left
        for n in each:
            places.append((row, slice(start, start + n)))
            positions[places[-1]], keep[places[-1]] = torch.arange(n), 1
            start += n
    inputs = {"input_ids": token_ids(3, TOKENS), "position_ids": positions}
    if how in ("padded", "ones"):
        inputs["attention_mask"] = keep
    if how == "totals":
        totals = Packing.from_position_ids(positions).cu_seqlens
        inputs |= {"cu_seq_lens_q": totals, "cu_seq_lens_k": totals}
    inputs = {name: x.to(device) for name, x in inputs.items()}
    return inputs | ({"use_cache": False} if how == "no cache" else {}), places


def check_documents(eager, ours, how, device="cpu"):
    inputs, places = packed_inputs(how, device)
    whole = ours(**inputs)[0]
    got = torch.cat([whole[place] for place in places])
    wanted = torch.cat([eager(inputs["input_ids"][place][None])[0][0] for place in places])
    assert_close(got, wanted)
    gradients = (
        torch.autograd.grad(x.sin().sum(), model.get_input_embeddings().weight)[0]
        for x, model in ((got, ours), (wanted, eager))
    )
    assert_close(*gradients)
