"""Real processes: gloo over loopback, and NCCL at one rank."""

import os
import re
import subprocess
import sys
from pathlib import Path

import on_ranks
import pytest
import torch

from cudnn_attn import check_errors, distributed
from cudnn_attn.distributed import _by_keys
from cudnn_attn.distributed._ranks import Ranks

ROOT = Path(__file__).parent.parent


def run_checks(names, rank_count, device, output_directory):
    arguments = rank_count, output_directory, device, names
    torch.multiprocessing.spawn(on_ranks.main, arguments, rank_count)
    outcomes = [path.read_text() for path in output_directory.glob("*-[0-9]")]
    assert outcomes == ["ok"] * rank_count * len(names)


@pytest.mark.parametrize(
    ("count", "device"),
    [
        (1, "cpu"),
        (2, "cpu"),
        (3, "cpu"),
        (4, "cpu"),
        pytest.param(1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_passes_every_check(count, device, tmp_path):
    run_checks(list(on_ranks.CHECKS), count, device, tmp_path)


@pytest.mark.smoke
@pytest.mark.gpu
def test_one_rank_runs_both_passes_on_nccl(tmp_path):
    run_checks(["the_bytes_are_those_in_the_docs"], 1, "cuda", tmp_path)


def test_it_needs_a_process_group():
    x = torch.ones(1, 2, 4, 16)
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.sdpa(x, x, x)


@pytest.mark.usefixtures("unseen_lengths")
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("lengths", [[0, 7, 6], [0, 2, 9], [1, 2, 8]])
def test_gathering_does_not_hide_bad_lengths_from_the_device(lengths, rank, monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda self, x: torch.cat([x, x]))
    x, options = torch.ones(4, 3, 16), {"cu_seqlens": lengths, "causal": True}
    assert _by_keys.attend(x, x, x, Ranks(None, rank, 2, 1, 0), options).isnan().all()
    with pytest.raises(ValueError, match="cu_seqlens"):
        check_errors()


def test_the_estimates_in_the_docs_follow_from_the_counted_bytes():
    page = (ROOT / "docs/distributed.md").read_text("utf-8")
    rows = re.findall(r"^\| (\d+)/(\d+) \| (\d+) \| \w+ \| (\d+) \| (\d+) \|$", page, re.M)
    assert len(rows) == 4
    for heads, kv_heads, count, *stated in (map(int, row) for row in rows):
        counted = on_ranks.documented_bytes(count, 2**20 // count, heads, kv_heads, 256, 2)
        assert stated == [round(n / 2**20) for n in counted]


def test_the_example_trains_as_one_process_does():
    def losses(count):
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [ROOT / "examples/long_context.py", "--steps=4", "--tokens=384", "--cpu"]
        command = [sys.executable, *launch, f"--nproc-per-node={count}", *script]
        printed = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        return torch.tensor([float(x) for x in re.findall(rb"loss (\S+)", printed)])

    one = losses(1)
    assert len(one) == 4
    assert one[-1] < one[0]
    torch.testing.assert_close(losses(2), one, rtol=0, atol=2e-4)
