"""Prints, as JSON, what cuDNN says of each case's graphs on GPUs that are described to it."""

import json
from functools import cache

import cudnn
from harness import checked_call

from cudnn_attn import UnsupportedError
from cudnn_attn._backends import Spec
from cudnn_attn._backends.cudnn import support
from cudnn_attn._backends.cudnn.bounds import is_bound_free
from cudnn_attn._backends.cudnn.environment import Gpu
from cudnn_attn._backends.cudnn.graph import make_graph, propose_engines
from cudnn_attn._backends.cudnn.specs import make_offer
from cudnn_attn._verify.suite import CASES

# An H100, in the fields that cuDNN 9.19 and 9.28 read. Other architectures change only its version.
PROPERTIES = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "driverVer": 13000,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 48 * 1024,
    "maxSharedMemoryPerBlockOptin": 227 * 1024,
    "reservedSharedMemoryPerBlock": 1024,
    "l2CacheSize": 50 * 2**20,
    "totalGlobalMem": 79 * 2**30,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "smCountOrigin": 0,  # the whole device
    "oversizedSharedMemoryPerBlock": 0,
}


@cache
def verdict(spec, sm):
    device = cudnn.create_device_properties(json.dumps(PROPERTIES | {"deviceVer": 10 * sm}))
    graph = make_graph(spec, sm_version=sm, device_property=device)
    found = {"kind": spec.recipe.kind, "bound": spec.sizes.seqlen_q, "declined": None}
    try:
        return found | {"engines": propose_engines(graph, spec)}
    except UnsupportedError as error:
        return found | {"declined": str(error)}


def verdicts(request, sm):
    """Our reasons, or what cuDNN says of the best graph and of the one for changing shapes."""
    gpu = Gpu(sm, cudnn.backend_version())
    reasons, specs = support.reasons(request, gpu), set()
    if not reasons and not request.is_empty:
        best, least, roomy, _ = make_offer(request, gpu, free_bound=is_bound_free(request, gpu))
        specs = {best}
        if request.form != "packed" and support.takes_any_lengths(request, gpu):
            specs.add(Spec(least.recipe, roomy))
    return {"reasons": reasons, "graphs": [verdict(spec, sm) for spec in specs]}


if __name__ == "__main__":
    requests = {name: checked_call(case, "cpu")[0] for name, case in CASES.items()}
    found = {
        sm: {
            name: [verdicts(request, sm), verdicts(request.expected_backward(), sm)]
            for name, request in requests.items()
        }
        for sm in (80, 90, 100, 120)
    }
    print(json.dumps(found | {"cudnn_version": cudnn.backend_version()}))
