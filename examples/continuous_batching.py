"""Continuous batching over a paged KV cache, checked against generation with no cache.

Requests of many lengths join and leave a few slots. Each step packs one token for every request
that is decoding and chunks of the prompts that are not, in tensors whose shapes never change. On a
GPU the step is captured once in a CUDA graph.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import nn

from cudnn_attn import append_kv, sdpa

VOCABULARY, HEADS, KV_HEADS, DIM, LAYERS = 256, 4, 2, 32, 2
SLOTS, STEP_TOKENS = 4, 48
PAGES, PAGE_SIZE, LONGEST = 40, 16, 256


class Model(nn.Module):
    """A small transformer. ``attend(layer, q, k, v)`` is its attention, over ``(T, H, D)``."""

    def __init__(self):
        super().__init__()
        width, layers = HEADS * DIM, range(LAYERS)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LONGEST, width)
        self.qkv = nn.ModuleList(nn.Linear(width, (HEADS + 2 * KV_HEADS) * DIM) for _ in layers)
        self.mix = nn.ModuleList(nn.Linear(width, width) for _ in layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens, positions, attend):
        x = self.tokens(tokens) + self.positions(positions)
        for layer, (qkv, mix) in enumerate(zip(self.qkv, self.mix, strict=True)):
            heads = 4 * qkv(self.norm(x)).unflatten(1, (-1, DIM))
            x = x + mix(attend(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1))
        return self.head(self.norm(x))


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    length: int  # at which it is done
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(self, model, device):
        self.model, self.slots, self.free_pages = model, [None] * SLOTS, list(range(PAGES))
        self.pool = torch.empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, device=device)
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.tokens, self.positions = zeros(2, STEP_TOKENS)
        self.batch = {
            "cu_seqlens": zeros(SLOTS + 1),
            "seqlens_kv": zeros(SLOTS),
            "block_table": zeros(SLOTS, LONGEST // PAGE_SIZE),
        }
        self.run_model()  # with every slot idle, to build the plan
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.run_model()
            self.run_model = graph.replay

    def attend(self, layer, q, k, v):
        k_cache, v_cache = self.pool[layer]
        append_kv(k_cache, v_cache, k, v, layout="bshd", **self.batch)
        return sdpa(q, k_cache, v_cache, layout="bshd", causal=True, **self.batch)

    def run_model(self):
        self.predictions = self.model(self.tokens, self.positions, self.attend).argmax(1)

    def serve(self, requests):
        waiting, steps = deque(requests), 0
        while waiting or any(self.slots):
            self.admit(waiting)
            self.step()
            steps += 1
        return steps

    def admit(self, waiting):
        for slot, request in enumerate(self.slots):
            needed = -(-waiting[0].length // PAGE_SIZE) if waiting else PAGES + 1
            if request is None and needed <= len(self.free_pages):
                self.slots[slot] = waiting.popleft()
                self.slots[slot].pages = [self.free_pages.pop() for _ in range(needed)]

    def step(self):
        counts, tokens, positions = [], [], []
        table = torch.full(self.batch["block_table"].shape, -1)
        for slot, request in enumerate(self.slots):
            room = STEP_TOKENS - len(tokens) - (SLOTS - 1 - slot)  # each later slot keeps one
            chunk = request.tokens[request.cached :][:room] if request else []
            counts.append(len(chunk))
            if request:
                tokens += chunk
                positions += range(request.cached, request.cached + len(chunk))
                request.cached += len(chunk)
                table[slot, : len(request.pages)] = torch.tensor(request.pages)
        ends = list(accumulate(counts))
        self.tokens[: len(tokens)] = torch.tensor(tokens)
        self.positions[: len(tokens)] = torch.tensor(positions)
        self.batch["cu_seqlens"][1:] = torch.tensor(ends)
        self.batch["seqlens_kv"][:] = torch.tensor([r.cached if r else 0 for r in self.slots])
        self.batch["block_table"][:] = table
        self.run_model()

        predictions = self.predictions.tolist()
        for slot, request in enumerate(self.slots):
            if request and request.cached == len(request.tokens):
                request.tokens.append(predictions[ends[slot] - 1])
                if len(request.tokens) == request.length:
                    self.free_pages += request.pages
                    self.slots[slot] = None


def generate_without_a_cache(model, prompt, length, device):
    def attend(layer, q, k, v):
        return sdpa(q, k, v, cu_seqlens=[0, len(q)], causal=True)

    tokens = torch.tensor(prompt, device=device)
    while len(tokens) < length:
        logits = model(tokens, torch.arange(len(tokens), device=device), attend)
        tokens = torch.cat([tokens, logits[-1:].argmax(1)])
    return tokens.tolist()


@torch.no_grad()
def main(count, device):
    """Returns how many requests got other tokens than they do with no cache."""
    torch.manual_seed(0)
    model = Model().to(device)
    prompts = [torch.randint(VOCABULARY, (n,)).tolist() for n in torch.randint(1, 200, (count,))]
    requests = [Request(list(p), len(p) + int(torch.randint(1, 30, ()))) for p in prompts]
    steps = Server(model, device).serve(requests)
    different = sum(
        request.tokens != generate_without_a_cache(model, prompt, request.length, device)
        for prompt, request in zip(prompts, requests, strict=True)
    )
    print(f"{count} requests in {steps} steps on {device}; {different} differ without a cache")
    return different


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    raise SystemExit(main(parser.parse_args().requests, device) > 0)
