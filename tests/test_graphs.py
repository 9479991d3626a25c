"""Real cuDNN graphs go through ``check_support`` with no GPU, in a process of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import get_expected_refusal

from cudnn_attn._verify.suite import CASES

LIBRARIES = os.environ.get("OFFLINE_CUDNN")
OLD_CUDNN_DIRECTORIES = ("nvidia/cudnn/lib", "nvidia/cu13/lib")  # cuDNN 9.28 comes with PyTorch

pytestmark = pytest.mark.skipif(
    not LIBRARIES,
    reason="needs cuDNN 9.19 and CUDA's driver stub: see scripts/offline-cudnn",
)


def run_offline(arguments, *library_directories, **variables):
    """A Python program's JSON output, with CUDA's driver stub and these libraries on its path."""
    directories = (str(Path(LIBRARIES, name)) for name in (*library_directories, "driver"))
    env = os.environ | variables | {"LD_LIBRARY_PATH": os.pathsep.join(directories)}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=env))


@pytest.fixture(
    scope="module",
    params=[(91900, "oldest"), (91900, "installed"), (92801, "installed")],
    ids=lambda stack: "cudnn-{}-{}-frontend".format(*stack),
)
def verdicts(request):
    cudnn_version, frontend = request.param
    directories = OLD_CUDNN_DIRECTORIES if cudnn_version == 91900 else ()
    variables = {"PYTHONPATH": str(Path(LIBRARIES, "frontend"))} if frontend == "oldest" else {}
    found = run_offline([Path(__file__).with_name("offline_graphs.py")], *directories, **variables)
    assert found["cudnn_version"] == cudnn_version
    return found


@pytest.mark.parametrize("name", CASES)
def test_hopper_takes_every_case_that_we_do_not_refuse(name, verdicts):
    passes, cudnn_version = verdicts["90"][name], verdicts["cudnn_version"]
    reasons = " ".join(reason for verdict in passes for reason in verdict["reasons"])
    refusal = get_expected_refusal(CASES[name], "cudnn", cudnn_version)
    assert refusal in reasons if refusal else not reasons
    loose_bounds = True, cudnn_version == 91900
    for verdict, hopper_engine, is_loose in zip(passes, (2, 6), loose_bounds, strict=True):
        for graph in verdict["graphs"]:
            assert graph["declined"] is None
            if graph["kind"] == "packed":
                assert graph["bound"] == 2**20 if is_loose else graph["bound"] <= 12288
                assert set(graph["engines"]) == {hopper_engine}


@pytest.mark.parametrize("sm", ["80", "100", "120"])
def test_other_gpus_take_what_we_do_not_refuse_and_get_a_tight_bound(sm, verdicts):
    offered = [
        graph | {"case": name}
        for name, passes in verdicts[sm].items()
        for verdict in passes
        for graph in verdict["graphs"]
    ]
    assert [graph for graph in offered if graph["declined"]] == []
    assert len(offered) > 100
    assert max(graph["bound"] for graph in offered) <= 2048


def test_the_frontend_uses_pytorchs_cudnn_and_cuda_runtime_whatever_is_on_the_library_path():
    program = """
import json, os, sys, torch
from cudnn_attn._backends.cudnn.frontend import import_frontend
library_path = os.environ["LD_LIBRARY_PATH"]
version = import_frontend().backend_version()
assert os.environ["LD_LIBRARY_PATH"] == library_path
sys.path.append(sys.argv[1])
from offline_graphs import CASES, checked_call, verdicts
(graph,) = verdicts(checked_call(CASES["packed-causal"], "cpu")[0], 90)["graphs"]
with open("/proc/self/maps") as maps:
    mapped = {os.path.dirname(line.split()[-1]) for line in maps if "libcudnn" in line}
runtime = os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"]
print(json.dumps([version, graph["declined"], len(mapped), runtime]))
"""
    found = run_offline(["-c", program, Path(__file__).parent], "nvidia/cudnn/lib")
    assert found == [92801, None, 1, "libcudart.so.13"]
