"""Time cudnn_attn beside whichever peers are installed, after checking each one's results."""

import argparse
import json
import sys

from . import arguments
from .measure import ceilings, environment
from .report import tables
from .runner import CONTENDERS, prepare_contenders, time_contenders
from .workloads import workloads


def main():
    names = list(workloads(0, 1))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    args = arguments.parse(parser, CONTENDERS, rounds=5, json="benchmark.json")

    report = {"environment": environment(), "seed": args.seed, "size": args.size, "results": {}}
    report["ceilings"] = ceilings()
    for name in args.workloads:
        print(f"timing {name}", file=sys.stderr)
        workload = workloads(args.seed, args.size)[name]
        report["results"][name] = time_contenders(
            *prepare_contenders(workload, args.contenders), args.rounds
        )
        args.json.write_text(json.dumps(report, indent=2))
    print(tables(report))


if __name__ == "__main__":
    main()
