"""Tokens a second of whole models of transformers, with each implementation of attention."""

import argparse
import random
import statistics
import sys
import time
from functools import partial

import torch
import transformers
from tabulate import tabulate
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig

from cudnn_attn.transformers import register
from examples.embed_texts import embed
from examples.finetune_packed import train_step

from .workloads import draw_lengths

CONTENDERS = ("cudnn_attn", "sdpa", "flex_attention")
VOCABULARY, NEW_TOKENS, WARM_STEPS = 32000, 64, 3


def llama(layers):
    """The widths of Llama 3.2 1B."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    widths = {"vocab_size": VOCABULARY, "hidden_size": 2048, "intermediate_size": 8192}
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=8192, **heads, **widths)
    return AutoModelForCausalLM, config


def minilm(layers):
    widths = {"vocab_size": VOCABULARY, "hidden_size": 384, "intermediate_size": 1536}
    return AutoModel, BertConfig(num_hidden_layers=layers, num_attention_heads=12, **widths)


def texts(lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return torch.randint(1, VOCABULARY, (sum(lengths),), generator=generator).split(lengths)


def padded(rows, device, side="right"):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def training(model, lengths, pack):
    rows, optimizer = texts(lengths), torch.optim.SGD(model.train().parameters(), lr=0)
    if pack:
        batch = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in rows])
    else:
        batch = padded(rows, "cpu")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return partial(train_step, model, optimizer, batch), sum(lengths)


def embedding(model, lengths, pack):
    """Only we take a pack: to the others, BERT's texts would see each other."""
    rows = texts(lengths)
    if pack and model.config._attn_implementation == "cudnn_attn":
        return partial(embed, model, [row.tolist() for row in rows]), sum(lengths)

    @torch.inference_mode()
    def step():
        batch = padded(rows, model.device)
        keep = batch["attention_mask"][..., None]
        return (model(**batch)[0].float() * keep).sum(1) / keep.sum(1)

    return step, sum(lengths)


def generating(model, lengths, cache):
    batch = padded(texts(lengths), model.device, "left")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options |= {"max_new_tokens": NEW_TOKENS, "cache_implementation": cache}

    def step():
        return model.generate(**batch, **options)[:, -NEW_TOKENS].float()

    return step, len(lengths) * NEW_TOKENS


def trials(size):
    """By name: the model, a step from its lengths, and the lengths from a seed."""

    def drawn(tokens, *distribution):
        return lambda seed: draw_lengths(seed, round(tokens * size), *distribution)

    def equal(batch, length):
        return lambda seed: [max(round(length * size), 2)] * batch

    def prompts(seed):
        return [max(round(n * size), 1) for n in random.Random(seed).sample(range(100, 1000), 16)]

    chat, queries = drawn(8192, 200, 1, 2048), drawn(32768, 16, 0.5, 64)
    return {
        "train-packed": (llama, partial(training, pack=True), chat),
        "train-padded": (llama, partial(training, pack=False), drawn(4096, 200, 1, 2048)),
        "train-fixed": (llama, partial(training, pack=False), equal(4, 2048)),
        "embed-packed": (minilm, partial(embedding, pack=True), queries),
        "embed-padded": (minilm, partial(embedding, pack=False), queries),
        "embed-fixed": (minilm, partial(embedding, pack=False), equal(256, 128)),
        "generate": (llama, partial(generating, cache=None), prompts),
        "generate-static": (llama, partial(generating, cache="static"), equal(16, 512)),
    }


def rates(trial, contenders, steps, layers, device):
    """Each contender's median tokens a second. They take turns, in a shuffled order."""
    describe, make_step, lengths_for = trial
    models, samples = {}, {name: [] for name in contenders}
    for name in contenders:
        torch.manual_seed(0)
        auto, config = describe(layers)
        with device:
            models[name] = auto.from_config(config, attn_implementation=name, dtype=torch.bfloat16)
    for seed in range(WARM_STEPS + steps):
        results = {}
        for name, model in random.Random(seed).sample(list(models.items()), len(models)):
            step, tokens = make_step(model.eval(), lengths_for(seed))
            start = time.perf_counter()
            try:
                results[name] = step().cpu()
            except (RuntimeError, ValueError) as error:
                if name == "cudnn_attn":
                    raise
                print(f"{name} failed: {str(error)[:200]}", file=sys.stderr)
                del models[name], samples[name]
            else:
                samples[name].append(tokens / (time.perf_counter() - start))
        # Random weights leave near ties, which rounding turns into other tokens.
        if make_step.func is not generating:
            first, *others = results.values()
            if any((x - first).norm() > 0.03 * first.norm() for x in others):
                raise ArithmeticError(f"{list(results)} disagree")
    return {name: statistics.median(found[WARM_STEPS:]) for name, found in samples.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=trials(1), default=list(trials(1)))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--size", type=float, default=1, help="multiplies the tokens")
    args = parser.parse_args()
    register()
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    print(
        torch.cuda.get_device_name() if gpu else "CPU", torch.__version__, transformers.__version__
    )
    rows = []
    for name in args.trials:
        found = rates(trials(args.size)[name], args.contenders, args.steps, args.layers, device)
        row = {"trial": name} | {contender: round(rate) for contender, rate in found.items()}
        if {"cudnn_attn", "sdpa"} <= set(found):
            row["x sdpa"] = round(found["cudnn_attn"] / found["sdpa"], 2)
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
