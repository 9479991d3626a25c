"""Embed many short texts with an encoder of transformers, packed so that no layer sees padding."""

import argparse
import sys
from itertools import chain

import torch
from transformers import AutoModel, AutoTokenizer

from cudnn_attn import Packing
from cudnn_attn.transformers import register

SAMPLES = [
    "How do I bake bread?",
    "The train to the airport leaves at six.",
    "A recipe for a sourdough loaf",
    "When does the airport shuttle depart?",
]


@torch.inference_mode()
def embed(model, texts):
    """The mean hidden state of each list of token ids."""
    device, lengths = model.device, torch.tensor([len(text) for text in texts])
    packing = Packing.from_lengths(lengths)
    ids = torch.tensor([list(chain.from_iterable(texts))], device=device)
    states = model(
        input_ids=ids,
        position_ids=packing.position_ids()[None].to(device),  # BERT's start at 0
        token_type_ids=torch.zeros_like(ids),
        cu_seq_lens_q=packing.cu_seqlens,  # left on the host, so that nothing waits for the GPU
    ).last_hidden_state[0]
    return torch.segment_reduce(states.float(), "mean", lengths=lengths.to(device), unsafe=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=SAMPLES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    if len(args.texts) < 2:
        sys.exit("Give at least two texts to compare.")

    register()
    model = AutoModel.from_pretrained(args.model, attn_implementation="cudnn_attn")
    if torch.cuda.is_available():
        model.to("cuda", torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(args.model)(args.texts, truncation=True)["input_ids"]
    vectors = torch.nn.functional.normalize(embed(model, ids))
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)
    for text, other in zip(args.texts, nearest.tolist(), strict=True):
        print(f"{text}\n    is nearest to: {args.texts[other]}")


if __name__ == "__main__":
    main()
