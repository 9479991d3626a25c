"""Print the tables of a benchmark's JSON file, and draw its chart."""

import argparse
import json
from pathlib import Path

from tabulate import tabulate

from .interfaces import CONTENDERS as INTERFACES
from .workloads import workloads

PASSES = ("forward", "both")
PEERS = ("pytorch", "flex", "fa4", "nvidia-op")
# The least work of each pass, as a multiple of the forward's.
FLOPS, TRAFFIC = {"forward": 1, "both": 3.5}, {"forward": 1, "both": 3}


def pair(values, digits=0):
    return " / ".join(f"{value:.{digits}f}" for value in values)


def speed_against(row, rivals, ours="ours"):
    """For each pass, how many times faster we are than the fastest of the rivals."""
    timed = [row[name] for name in rivals if "forward" in row.get(name, {})]
    passes = [which for which in PASSES if timed and which in row.get(ours, ())]
    return [min(each[which] for each in timed) / row[ours][which] for which in passes]


def tables(report):
    times, efficiency, by_interface = [], [], []
    flops_per_second, bytes_per_second = report["ceilings"]
    drawn = workloads(report["seed"], report["size"])
    for name, row in report["results"].items():
        cells = {
            who: got.get("problem") or pair(map(got.get, PASSES))
            for who, got in row.items()
            if who not in INTERFACES
        }
        times.append({"workload": name, **cells})
        speeds = {who: speed_against(row, PEERS, who) for who in INTERFACES if who in row}
        by_interface.append({"workload": name} | {who: pair(x, 2) for who, x in speeds.items()})
        if "ours" not in row:
            continue
        workload, ours = drawn[name], row["ours"]
        flops = [workload.flops() * FLOPS[which] for which in PASSES]
        traffic = [workload.traffic() * TRAFFIC[which] for which in PASSES]
        seconds = [ours[which] / 1e6 for which in PASSES]
        work = list(zip(flops, traffic, seconds, strict=True))
        floors = [max(f / flops_per_second, b / bytes_per_second) / s for f, b, s in work]
        efficiency.append(
            {
                "workload": name,
                "x best peer": pair(speed_against(row, PEERS), 2),
                "x bare cuDNN": pair(speed_against(row, ["bare-cudnn"]), 2),
                "x unfused": pair(speed_against(row, ["unfused"]), 1),
                "TFLOP/s": pair(f / s / 1e12 for f, _, s in work),
                "% of roofline": pair(100 * floor for floor in floors),
                "MiB": round(ours["MiB"]),
                "MiB of fa4": round(row["fa4"]["MiB"]) if "MiB" in row.get("fa4", {}) else "",
            }
        )
    heading = (
        f"{report['environment']}: {flops_per_second / 1e12:.0f} TFLOP/s, "
        f"{bytes_per_second / 1e12:.2f} TB/s\nForward / forward and backward. Times are in us."
    )
    *first, last = (
        tabulate(rows, "keys", "github", disable_numparse=True)
        for rows in (times, efficiency, by_interface)
    )
    return "\n\n".join([heading, *first, "Speed over the best peer, by interface:", last])


def draw(report, path):
    from matplotlib.figure import Figure

    speeds = {name: speed_against(row, PEERS) for name, row in report["results"].items()}
    speeds = {name: found for name, found in speeds.items() if found}
    figure = Figure(figsize=(7, 0.9 + 0.36 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for index, label in enumerate(("forward", "forward and backward")):
        places = [row + 0.4 * index - 0.2 for row in range(len(speeds))]
        bars = axes.barh(places, [found[index] for found in speeds.values()], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.invert_yaxis()
    axes.set_xlabel(f"Speed over the fastest peer, {report['environment'].partition(',')[0]}")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    loaded = json.loads(args.json.read_text())
    print(tables(loaded))
    if args.chart:
        draw(loaded, args.chart)
