"""``cudnn-attn check``."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import planted
import pytest
import torch
from typer.testing import CliRunner

from cudnn_attn._backends.cudnn import frontend
from cudnn_attn._cli import app, diagnosis, display, flags, rows, survey, workers
from cudnn_attn._cli.environment import Environment, Gpu

HAS_GPU = torch.cuda.is_available()
HEALTHY = Environment(
    *("0.1", "3.12", "Linux", "2.11.0+cu130", "13.0", "580.1", [Gpu("H100", 90)]),
    cudnn="9.19.0",
    cudnn_packages={"nvidia-cudnn-cu13": "9.19.0.56"},
    frontend="1.35.1",
    triton="3.6.0",
)


def command(*arguments, **environment):
    program = [sys.executable, "-m", "cudnn_attn", "check", *arguments]
    return subprocess.run(program, capture_output=True, text=True, env=os.environ | environment)


def test_the_usual_cases_pass_on_the_cpu():
    done = command("--json", "--require", "TORCH", CUDA_VISIBLE_DEVICES="")
    report = json.loads(done.stdout)
    cases = [case for device in report["devices"] for case in device["cases"]]
    assert [case for case in cases if set(survey.statuses([case])) & set(survey.BAD)] == []
    assert (done.returncode, list(report)) == (0, ["environment", "devices"])
    assert report["environment"]["torch"] == torch.__version__
    assert report["environment"]["problems"]
    (device,) = report["devices"]
    assert {case["dtype"] for case in device["cases"]} == set(rows.DTYPES)
    for case in device["cases"]:
        assert case["default"] == {"forward": "torch", "backward": "torch"}
        assert survey.serves("torch", [case])
        assert "needs an NVIDIA GPU" in case["backends"]["cudnn"]["backward"]["detail"]
    assert done.stderr.count("Checking cpu: ") == 10


def test_one_configuration_with_a_required_backend():
    done = command(
        *("--dtype", "BF16", "--heads", "4", "--kv-heads", "2", "--head-dim", "128", "--packed"),
        *("--causal", "--window", "100000,0", "--require", "cudnn", "--timeout", "300"),
    )
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert any(line.startswith("as asked bf16 4/2 128 packed causal 100000,0") for line in lines)
    assert any(line.startswith("with a narrower window") for line in lines)
    assert done.returncode == ("cudnn is required" in done.stdout) == (not HAS_GPU)
    assert not any(status in done.stdout for status in survey.BAD)
    assert lines[-1].startswith("Passed: " if HAS_GPU else "Failed: 4 results match")
    assert ("cudnn serves no case: needs an NVIDIA GPU" in done.stdout) == (not HAS_GPU)
    assert "refused" not in done.stdout


def test_one_configuration_with_every_option():
    done = command(
        *("--softcap", "30", "--alibi", "--sinks", "--mask", "Learned", "--dropout", "0.1"),
        *("--deterministic", "--padded", "--heads", "2", "--json", "--timeout", "300"),
    )
    (case,) = json.loads(done.stdout)["devices"][0]["cases"]
    assert case["options"] == ["softcap", "alibi", "sinks", "attn_mask", "dropout", "deterministic"]
    served = [name for name in case["backends"] if survey.serves(name, [case])]
    assert (served, done.returncode) == (["triton"] * HAS_GPU + ["torch"], 0)


def test_the_table_of_a_gpu_fits_100_columns(capfd):
    cases = list(map(survey._described, rows.suite_rows("bf16", alone=False)))
    for index, case in enumerate(cases):
        refusal = {"status": "refused", "detail": f"reason {index} " * 20}
        outcomes = {"forward": {"status": "ok", "detail": ""}, "backward": refusal}
        case["backends"] = dict.fromkeys(case["backends"], outcomes)
        case["default"] = {"forward": "cudnn", "backward": "triton"}
    display.show_device({"device": "cuda:0", "name": "H100", "cases": cases})
    output = capfd.readouterr().out
    assert max(map(len, output.splitlines())) <= 100
    assert all(case["name"] in output for case in cases)


def test_one_paged_configuration():
    done = command("--page-size", "16", "--packed", "--causal", "--json", "--timeout", "300")
    (case,) = json.loads(done.stdout)["devices"][0]["cases"]
    served = [name for name in case["backends"] if survey.serves(name, [case])]
    assert (case["options"], served) == (["paged"], ["triton"] * HAS_GPU + ["torch"])


def test_it_outlives_a_crash_and_a_hang_and_reports_a_wrong_result(monkeypatch, capfd):
    names = "dense-full", "dense-causal", "padded-causal", "packed-causal", "packed-full"
    monkeypatch.setattr(rows, "_IN_THE_USUAL_DTYPE", names)
    monkeypatch.setattr(rows, "_DETERMINISTIC", ())
    monkeypatch.setattr(rows, "run_pass", planted.run_pass)
    monkeypatch.setattr(workers, "_usual_count", lambda: 1)
    arguments = ["check", "--json", "--device", "cpu", "--dtype", "fp32", "--timeout", "20"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, capfd.readouterr().out) == (1, "")
    (device,) = json.loads(result.stdout)["devices"]
    outcomes = [case["backends"]["torch"] for case in device["cases"]]
    assert [outcome["forward"]["status"] for outcome in outcomes] == ["ok"] * 5
    statuses = [outcome["backward"]["status"] for outcome in outcomes]
    assert statuses == ["crashed", "hung", "crashed", "wrong", "ok"]
    display.show_device(device)
    shown = capfd.readouterr().out
    assert all(text in shown for text in ("ok/hung", "[bold]an illegal address", "dv is off by"))


def test_packages_that_fail_on_import_are_diagnosed_and_sdpa_still_works(tmp_path):
    (tmp_path / "cudnn.py").write_text("raise OSError('no libcudnn')")
    (tmp_path / "triton.py").write_text("raise ImportError('no libtriton')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = command("--json", "--packed", "--heads", "1", "--timeout", "300", PYTHONPATH=path)
    report = json.loads(done.stdout)
    problems = " ".join(problem["problem"] for problem in report["environment"]["problems"])
    assert ("no libcudnn" in problems, "no libtriton" in problems, done.returncode) == (
        True,
        True,
        0,
    )
    (case,) = report["devices"][0]["cases"]
    assert [name for name in case["backends"] if survey.serves(name, [case])] == ["torch"]


@pytest.mark.parametrize(
    ("change", "problem", "fix"),
    [
        ({"gpus": [], "driver": None}, "No NVIDIA GPU", "nvidia-smi"),
        ({"gpus": [], "visible_devices": ""}, "No GPU is visible", "unset CUDA_VISIBLE_DEVICES"),
        ({"gpus": [], "errors": {"gpus": "driver too old"}}, "driver too old", "nvidia-smi"),
        ({"gpus": [], "cuda": None}, "CPU build", "pip install --force-reinstall torch"),
        ({"gpus": [Gpu("T4", 75), Gpu("A10", 86)]}, "older than Ampere", "CUDA_VISIBLE_DEVICES=1"),
        ({"frontend": None}, "frontend is missing", '"nvidia-cudnn-frontend>=1.28'),
        ({"triton": None}, "Triton is missing", '"triton>=3.6"'),
        ({"cudnn": None, "errors": {"cudnn": "no library"}}, "no library", "cu13==9.19.0.56"),
        ({"cudnn": "9.8.0"}, "hides nvidia-cudnn-cu13 9.19", "unset LD_LIBRARY_PATH"),
        (
            {
                "cudnn": "9.10.2",
                "cuda": "12.8",
                "cudnn_packages": {"nvidia-cudnn-cu12": "9.10.2.21"},
            },
            "9.10.2 is loaded, and 9.19.0 or later",
            "pip install --upgrade torch",
        ),
        (
            {
                "cudnn_packages": {
                    "nvidia-cudnn-cu12": "9.20.0.48",
                    "nvidia-cudnn-cu13": "9.19.0.56",
                }
            },
            "both installed",
            "-y nvidia-cudnn-cu12 nvidia-cudnn-cu13 && pip install --force-reinstall --no-deps "
            '"nvidia-cudnn-cu13==9.19',
        ),
    ],
)
def test_a_broken_set_up_is_named_with_its_fix(change, problem, fix, monkeypatch):
    monkeypatch.setattr(frontend, "MAX_PYTHON_MINOR", sys.version_info.minor)
    assert diagnosis.problems(HEALTHY) == []
    (found,) = diagnosis.problems(replace(HEALTHY, **change))
    assert problem in found.problem
    assert fix in found.fix


def test_a_python_without_a_frontend_build_is_named(monkeypatch):
    minor = sys.version_info.minor
    monkeypatch.setattr(frontend, "MAX_PYTHON_MINOR", minor - 1)
    (found,) = diagnosis.problems(replace(HEALTHY, frontend=None))
    assert f"no build of it for Python 3.{minor}" in found.problem
    assert found.fix == "python3.14 -m venv .venv"


@pytest.mark.skipif(HAS_GPU, reason="needs the package installed, and no GPU")
def test_the_advice_names_the_frontends_that_the_package_takes():
    bounds = frontend.FRONTEND_REQUIREMENT.removeprefix("nvidia-cudnn-frontend").split(",")
    required = [line for line in metadata.requires("cudnn-attn") if "frontend" in line]
    assert required
    bounds.append(f"python_version < '3.{frontend.MAX_PYTHON_MINOR + 1}'")
    assert all(bound in line for line in required for bound in bounds)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--window 1024", "LEFT,RIGHT"),
        ("--window -2,0", "LEFT,RIGHT"),
        ("--dtype fp8", "'bf16', 'fp16'"),
        ("--heads 6 --kv-heads 4", "multiple of --kv-heads"),
        ("--heads 0", "--heads"),
        ("--head-dim 100000", "--head-dim"),
        ("--packed --padded", "got both"),
        ("--packed --mask bool", "--mask needs a dense"),
        ("--mask int", "learned"),
        ("--softcap -1", "softcap must be 0"),
        ("--dropout 10", "dropout_p must be between"),
        ("--require flash", "'cudnn', 'triton', 'torch'"),
        ("--device 99", "index of a GPU"),
    ],
)
def test_bad_usage(arguments, cause):
    result = CliRunner().invoke(app, ["check", "--json", *arguments.split()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_flags_as_people_type_them():
    assert set(map(flags.dtype, ("bf16", "BF16", "bfloat16", " torch.bfloat16"))) == {"bf16"}
    assert set(map(flags.window, ("7,-1", "(7, None)", "[7,-1]", "7,"))) == {(7, None)}
    assert flags.backends(["cuDNN,triton", "cudnn"]) == ["cudnn", "triton"]
