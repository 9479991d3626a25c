"""Runs a case on a backend, and has the results judged."""

from typing import NamedTuple

import pytest
import torch

from cudnn_attn import _api, explain, sdpa
from cudnn_attn._backends.cudnn.frontend import import_frontend
from cudnn_attn._preparation import request_once_prepared
from cudnn_attn._verify.case import make_inputs, make_options, with_lengths_on
from cudnn_attn._verify.judge import SEED, Expected, differentiate


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    def param(self, gpu=pytest.mark.gpu):
        name = f"{self.backend}-{self.device}-{str(self.dtype).removeprefix('torch.')}"
        return pytest.param(self, id=name, marks=[gpu] * (self.device == "cuda"))


CPU = Target("torch", "cpu", torch.float32)
TORCH_GPU = Target("torch", "cuda", torch.float32)
CUDNN = Target("cudnn", "cuda", torch.bfloat16)
TRITON = Target("triton", "cuda", torch.bfloat16)
# Without a GPU, the kernels run in Triton's interpreter.
KERNELS = TRITON if torch.cuda.is_available() else Target("triton", "cpu", torch.float16)
# Off Hopper cuDNN refuses more, which only the tests over EACH_DTYPE allow for.
EACH_BACKEND = [CPU.param(), TORCH_GPU.param(), CUDNN.param(pytest.mark.hopper), TRITON.param()]
EACH_DTYPE = [
    target.param()
    for target in (
        CPU,
        TORCH_GPU,
        CUDNN,
        TRITON,
        CPU._replace(dtype=torch.bfloat16),
        CPU._replace(dtype=torch.float16),
        CPU._replace(dtype=torch.float64),
        CUDNN._replace(dtype=torch.float16),
    )
]


def inputs_for(case, target):
    return make_inputs(case, target.device, target.dtype)


def bf16_inputs(case, seed=0):
    return make_inputs(case, "cuda", torch.bfloat16, seed)


def options_for(case, target):
    return make_options(case, target.device, target.dtype)


def checked_call(case, device, dtype=torch.bfloat16):
    """The request and the lengths that the backends get for a case."""
    q, k, v, _ = make_inputs(case, device, dtype)
    return request_of(q, k, v, **make_options(case, device, dtype))


def request_of(q, k, v, **options):
    return request_once_prepared(q, k, v, *_api._bind(q, k, v, options))


def reasons_for(case, target):
    q, k, v, _ = inputs_for(case, target)
    return explain(q.requires_grad_(), k, v, **options_for(case, target)).reasons[target.backend]


def get_expected_refusal(case, backend, cudnn_version=None):
    """Part of the reason for which ``backend`` refuses ``case`` on Hopper, or None."""
    if backend == "cudnn" and case.fixed_in_cudnn:
        version = cudnn_version or import_frontend().backend_version()
        if version >= case.fixed_in_cudnn:
            return None
    return case.refusals.get(backend)


def run(inputs, **options):
    if options.get("dropout_p"):
        torch.manual_seed(SEED)
    return differentiate(sdpa, *inputs, return_lse=True, **options)


def check_case(case, target):
    """Run with the lengths on the device, and on a GPU with them on the host too."""
    inputs, options = inputs_for(case, target), options_for(case, target)
    expected = Expected(inputs, options, through_lse=case.through_lse)
    options |= {"backend": target.backend, "through_lse": case.through_lse}
    expected.check(run(inputs, **with_lengths_on(target.device, options)))
    if target.device != "cpu" and case.form != "dense":
        expected.check(run(inputs, **options))


@torch.no_grad()
def forward(inputs, **options):
    torch.manual_seed(SEED)
    return dict(zip(("out", "lse"), sdpa(*inputs[:3], return_lse=True, **options), strict=True))


def check_forward(case, target):
    inputs, options = inputs_for(case, target), options_for(case, target)
    expected = Expected(inputs, options)
    for given in (with_lengths_on(target.device, options), options)[: 1 + (target.device != "cpu")]:
        expected.check(forward(inputs, backend=target.backend, **given))
