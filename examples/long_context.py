"""Train on packs that are spread over several processes, each of which holds a run of the tokens.

torchrun --standalone --nproc-per-node 2 examples/long_context.py
"""

import argparse
import os
from functools import partial

import torch
from torch import distributed as dist
from torch.nn import functional as F
from train_packed import Model, batches

from cudnn_attn import distributed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=6144, help="a step, over all the ranks")
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    args = parser.parse_args()

    gpu = torch.cuda.is_available() and not args.cpu
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpu else "cpu")
    dist.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    # Every rank draws the same packs, and keeps its own run of each. The lengths stay whole.
    packs = batches(args.tokens - args.tokens % ranks, device)
    for step, (inputs, targets, packing) in zip(range(1, args.steps + 1), packs, strict=False):
        whole = inputs, targets, packing.position_ids()
        inputs, targets, positions = (x.chunk(ranks)[rank] for x in whole)
        attention = partial(distributed.sdpa, cu_seqlens=packing, causal=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
            loss = F.cross_entropy(model(inputs, positions, attention), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        if rank == 0:
            print(f"step {step:3}  loss {mean:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
