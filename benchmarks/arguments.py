"""The flags that the benchmarks with contenders share."""

from pathlib import Path

import torch


def parse(parser, contenders, *, rounds, json, sized=True):
    """Add them to the benchmark's own, and stop if there is no GPU."""
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths")
    if sized:
        parser.add_argument("--size", type=float, default=1, help="multiplies the tokens")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--json", type=Path, default=Path(json))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmark needs an NVIDIA GPU.\n")
    return args
