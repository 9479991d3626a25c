"""Train a small byte-level language model on packed pieces of Python's own library.

Two copies start from the same weights and see the same batches. One uses cudnn_attn on the packed
batch, the other plain PyTorch attention under a mask, and their losses are printed side by side.
"""

import argparse
import copy
import random
import sysconfig
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from cudnn_attn import Packing, plan_cache, sdpa

WIDTH, HEADS, KV_HEADS, LAYERS, LONGEST = 128, 4, 2, 2, 512


def packed_attention(packing):
    return lambda q, k, v: sdpa(q, k, v, cu_seqlens=packing, causal=True)


def plain_attention(packing):
    document = (packing.position_ids() == 0).cumsum(0)
    mask = (document[:, None] == document).tril()

    def attention(*qkv):
        q, k, v = (x.transpose(0, 1) for x in qkv)
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
        return out.transpose(0, 1)

    return attention


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        projected = WIDTH // HEADS * (HEADS + 2 * KV_HEADS)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, projected))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, attention):
        heads = self.qkv(x).unflatten(1, (-1, WIDTH // HEADS))
        x = x + self.mix(attention(*heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens, positions, attention):
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, attention)
        return self.head(x)


def batches(tokens, device):
    """Packs of random paragraphs of source code, as (inputs, targets, packing)."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [part for path in sources for part in path.read_bytes().split(b"\n\n")]
    documents = [paragraph[: LONGEST + 1] for paragraph in paragraphs if len(paragraph) > 1]
    draw = random.Random(0)
    while True:
        inputs, targets, lengths = [], [], []
        while len(inputs) < tokens:
            document = draw.choice(documents)[: tokens - len(inputs) + 1]
            inputs += document[:-1]
            targets += document[1:]
            lengths.append(len(document) - 1)
        packing = Packing.from_lengths(lengths, device)
        yield torch.tensor(inputs, device=device), torch.tensor(targets, device=device), packing


def train(steps, tokens, device):
    """Yields each step's losses: with cudnn_attn, and with plain attention."""
    torch.manual_seed(0)
    first = Model().to(device)
    runs = [
        (model, torch.optim.AdamW(model.parameters(), lr=2e-3), attention)
        for model, attention in [(first, packed_attention), (copy.deepcopy(first), plain_attention)]
    ]
    for _, (inputs, targets, packing) in zip(range(steps), batches(tokens, device), strict=False):
        losses = []
        for model, optimizer, attention in runs:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                logits = model(inputs, packing.position_ids(), attention(packing))
                loss = F.cross_entropy(logits, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield losses


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300 if gpu else 100)
    parser.add_argument("--tokens", type=int, default=8192 if gpu else 1024, help="tokens a step")
    args = parser.parse_args()

    print(f"Training on {torch.cuda.get_device_name() if gpu else 'the CPU'}")
    print("step  cudnn_attn  plain PyTorch")
    losses = train(args.steps, args.tokens, "cuda" if gpu else "cpu")
    for step, (ours, plain) in enumerate(losses, 1):
        if step in (1, args.steps) or step % max(args.steps // 10, 1) == 0:
            print(f"{step:4}  {ours:10.4f}  {plain:13.4f}", flush=True)
    print(plan_cache.stats())


if __name__ == "__main__":
    main()
