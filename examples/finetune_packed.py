"""Fine-tune a Llama-shaped model of transformers on packs, whose documents do not see each other.

Without --model it starts from small random weights. The documents are counting sequences.
"""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, LlamaConfig

from cudnn_attn.transformers import register

TINY = LlamaConfig(
    vocab_size=128,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def documents(draw, tokens):
    """As many as fit, with new lengths each time."""
    while (length := draw.randint(8, 200)) <= tokens:
        first, tokens = draw.randrange(128), tokens - length
        yield {"input_ids": [(first + i) % 128 for i in range(length)]}


def train_step(model, optimizer, batch):
    device = model.device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        loss = model(**{name: x.to(device) for name, x in batch.items()}, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def finetune(model, steps, tokens):
    """Yields each step's loss."""
    # One row a batch. Its position_ids start again at each document, and that is all we need.
    collate, draw = DataCollatorWithFlattening(), random.Random(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    for _ in range(steps):
        yield train_step(model, optimizer, collate(list(documents(draw, tokens)))).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=2048, help="the most in a step, from 200")
    args = parser.parse_args()

    register()
    options = {"attn_implementation": "cudnn_attn", "dtype": torch.float32}
    if args.model:
        model = AutoModelForCausalLM.from_pretrained(args.model, **options)
    else:
        model = AutoModelForCausalLM.from_config(TINY, **options)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    for step, loss in enumerate(finetune(model, args.steps, max(args.tokens, 200)), 1):
        if step == 1 or step % 10 == 0:
            print(f"step {step:4}  loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
