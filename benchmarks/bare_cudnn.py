"""cuDNN with no library around it: exact graphs, with every buffer and offset made beforehand.

It shares no code with cudnn_attn, so that a slow choice in our graphs shows against it.
"""

import torch

from .measure import Passes


def bare_cudnn(workload, q, k, v, dout):
    import cudnn

    if workload.cross:
        return None
    handle = cudnn.create_handle()
    cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
    out, dq, dk, dv = map(torch.empty_like, (dout, q, k, v))
    lse = torch.empty(*q.shape[:-1], 1, device="cuda")
    batch, longest, cu_seqlens = len(workload.lengths), max(workload.lengths), workload.cu_seqlens
    float32 = cudnn.data_type.FLOAT
    narrow = cudnn.data_type.HALF if q.dtype == torch.float16 else cudnn.data_type.BFLOAT16

    def build(backward):
        graph = cudnn.pygraph("bare", narrow, float32, float32, handle)
        buffers = {}

        def vector(values):
            tensor = graph.tensor([len(values), 1, 1, 1], [1] * 4, values.dtype)
            buffers[tensor] = values
            return tensor

        def bind(x, tensor=None):
            heads, dim = x.shape[-2:]
            inner = [longest, 1] if x is lse and workload.dense else [dim, heads * dim]
            shape, strides = [batch, heads, longest, dim], [longest * heads * dim, *inner, 1]
            tensor = graph.tensor(shape, strides) if tensor is None else tensor.set_output(True)
            tensor.set_dim(shape).set_stride(strides)
            tensor.set_data_type(float32 if x is lse else narrow)
            if not workload.dense:
                tensor.set_ragged_offset(vector(cu_seqlens.long() * heads * dim))
            buffers[tensor] = x
            return tensor

        options = {"q": bind(q), "k": bind(k), "v": bind(v), "attn_scale": workload.dim**-0.5}
        if workload.causal:
            options["diagonal_band_right_bound"] = 0
        if workload.window:
            options["diagonal_band_left_bound"] = workload.window
        if not workload.dense:
            options["use_padding_mask"] = True
            options |= {name: vector(cu_seqlens.diff()) for name in ("seq_len_q", "seq_len_kv")}
        if backward:
            if not workload.dense:
                options |= {"max_total_seq_len_q": len(q), "max_total_seq_len_kv": len(k)}
            made = graph.sdpa_backward(o=bind(out), dO=bind(dout), stats=bind(lse), **options)
        else:
            composite = cudnn.attention_implementation.COMPOSITE
            made = graph.sdpa(generate_stats=True, implementation=composite, **options)
        for x, tensor in zip((dq, dk, dv) if backward else (out, lse), made, strict=True):
            bind(x, tensor)

        graph.validate()
        graph.build_operation_graph()
        best = graph.backend_plan_entries()[0]
        graph.create_execution_plan(best.engine_id, best.knobs)
        graph.build_plans()
        scratch = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
        result = (dq, dk, dv) if backward else out

        def launch():
            graph.execute(buffers, scratch, handle=handle)
            return result

        return launch

    forward, backward = build(backward=False), build(backward=True)
    return Passes(forward, backward, lambda: (forward(), backward()), forward)
