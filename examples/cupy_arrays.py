"""Attention on CuPy arrays. They go in and come out through DLPack, with no copy.

DLPack also orders the two libraries' streams. Without a GPU, NumPy stands in for CuPy.
"""

import importlib

import torch

from cudnn_attn import sdpa


def attention(arrays, q, k, v, cu_seqlens, **options):
    """``arrays`` is the module that the inputs come from, and that the result goes to."""
    q, k, v, cu_seqlens = map(torch.from_dlpack, (q, k, v, cu_seqlens))
    return arrays.from_dlpack(sdpa(q, k, v, cu_seqlens=cu_seqlens, **options))


def main():
    arrays = importlib.import_module("cupy" if torch.cuda.is_available() else "numpy")
    q, k, v = arrays.random.standard_normal((3, 300, 8, 64)).astype(arrays.float16)
    out = attention(arrays, q, k, v, arrays.asarray([0, 100, 130, 300]), causal=True)
    print(f"A {arrays.__name__} array of the shape {out.shape}")
    print("Each sequence's first token got its own value:", (out == v)[[0, 100, 130]].all())


if __name__ == "__main__":
    main()
