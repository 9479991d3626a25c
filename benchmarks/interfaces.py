"""Our other ways of calling, as contenders."""

from functools import partial

import torch

from cudnn_attn import flash_attn, functional, plan, sdpa

from .contenders import compiled, heads_first, our_options, through_autograd
from .measure import Passes


def planned(workload, q, k, v, dout):
    made = plan(q, k, v, **our_options(workload))
    workspace = torch.empty(made.workspace_bytes, dtype=torch.uint8, device=q.device)
    run = partial(made.run, q, k, v, out=torch.empty_like(dout), workspace=workspace)
    return Passes(forward=run, backward=tuple, both=None, inference=run)


@through_autograd
def traced(w):
    options = our_options(w)
    return compiled(lambda q, k, v: sdpa(q, k, v, **options))


@through_autograd
def as_flash_attention(w):
    options = {"causal": w.causal, "window_size": (w.left, 0) if w.window else (-1, -1)}
    if w.dense:
        return partial(flash_attn.flash_attn_func, **options)
    lengths = w.both_sides()
    return lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *lengths, **options)


def as_pytorch(w, *inputs):
    """A pack goes in as jagged tensors, which are made and transposed beforehand."""
    if w.window:
        return None
    attention = partial(
        functional.scaled_dot_product_attention, is_causal=w.causal, enable_gqa=True
    )
    if w.dense:
        return through_autograd(lambda _: heads_first(attention))(w, *inputs)
    of_q, of_kv, *_ = w.both_sides()
    jagged = map(torch.nested.nested_tensor_from_jagged, inputs, (of_q, of_kv, of_kv, of_q))
    passes = through_autograd(lambda _: attention)(w, *(x.transpose(1, 2) for x in jagged))
    # For the check. _values, because the forward is timed too.
    return passes._replace(
        forward=lambda: passes.forward()._values.transpose(0, 1),
        backward=lambda: [x._values.transpose(0, 1) for x in passes.backward()],
    )


@through_autograd
def as_a_layer_of_transformers(w):
    """The mask is made beforehand, as it is once for all the layers of a model."""
    import transformers
    from transformers import masking_utils
    from transformers.models.llama.modeling_llama import LlamaAttention

    from cudnn_attn.transformers import register

    if w.cross and not w.dense:
        return None
    register()
    pattern = masking_utils.bidirectional_mask_function
    if w.causal:
        pattern = masking_utils.causal_mask_function
    if w.window:
        pattern = masking_utils.sliding_window_causal_mask_function(w.window)
    sizes = len(w.lengths), w.lengths[0], w.keys[0]
    lengths = {}
    if not w.dense:
        sizes, lengths = (1, sum(w.lengths), sum(w.lengths)), {"cu_seq_lens_q": w.cu_seqlens}
    make_mask = transformers.AttentionMaskInterface()["cudnn_attn"]
    mask = make_mask(*sizes, mask_function=pattern, device="cuda")
    layer = LlamaAttention(transformers.LlamaConfig(hidden_size=2, num_attention_heads=1), 0)
    attention = partial(transformers.AttentionInterface()["cudnn_attn"], layer)

    def attend(*qkv):
        rows = [(x if w.dense else x[None]).transpose(1, 2) for x in qkv]
        return attention(*rows, mask, **lengths)[0].view_as(qkv[0])

    return attend


CONTENDERS = {
    "ours-plan": planned,
    "ours-compiled": traced,
    "ours-flash": as_flash_attention,
    "ours-functional": as_pytorch,
    "ours-transformers": as_a_layer_of_transformers,
}
