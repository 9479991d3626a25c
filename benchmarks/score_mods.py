"""Options that FlashAttention 4 takes as functions in the CuTe DSL."""

import cutlass
from cutlass import cute


@cute.jit
def unchanged(gradient, score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return gradient


@cute.jit
def add_bias(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
    return score + aux_tensors[0][0, head[0], q_idx[0], kv_idx[0]].to(cutlass.Float32)


def bias(values):
    return {"score_mod": add_bias, "score_mod_bwd": unchanged, "aux_tensors": [values]}


def alibi(heads):
    step = -8 / heads

    @cute.jit
    def add_alibi(score, batch, head, q_idx, kv_idx, seqlen_info, aux_tensors):
        slope = cute.math.exp2((head.to(cutlass.Float32) + 1.0) * step, fastmath=True)
        return score - slope * (q_idx - kv_idx).to(cutlass.Float32)

    return {"score_mod": add_alibi, "score_mod_bwd": unchanged}
